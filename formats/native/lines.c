/* Cutting bytes into lines at LF and CRLF. */
#include "kernels.h"

static bool find_lines(Span data, bool final, Vector *lines, Vector *ends) {
    for (Span rest = data; rest.start < rest.end;) {
        const uint8_t *feed = memchr(rest.start, '\n', span_size(rest));
        if (!feed && !final) break;
        Span line = {rest.start, feed ? feed : rest.end};
        if (feed && feed > line.start && feed[-1] == '\r') line.end--;
        rest.start = feed ? feed + 1 : rest.end;
        int64_t end = rest.start - data.start;
        if (!vector_append(lines, &line, sizeof line) || !vector_append(ends, &end, sizeof end)) return false;
    }
    return true;
}

static PyObject *line_object(Span line, Py_ssize_t row, uint64_t max_bytes, bool decode, PyObject *rejected) {
    const char *start = (const char *)line.start;
    Py_ssize_t size = (Py_ssize_t)span_size(line);
    if (span_size(line) <= max_bytes) {
        if (!decode) return PyBytes_FromStringAndSize(start, size);
        PyObject *text = PyUnicode_DecodeUTF8(start, size, NULL);
        if (text || !PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) return text;
        PyErr_Clear();
    }
    PyObject *number = PyLong_FromSsize_t(row);
    bool noted = number && PyList_Append(rejected, number) == 0;
    Py_XDECREF(number);
    return noted ? PyBytes_FromStringAndSize(start, size) : NULL;
}

/* Few lines have enough brackets to be too deep, and counting them is far quicker than following strings. */
static bool is_shallow(Span line, uint64_t max_depth) {
    size_t openers = 0;
    for (Span rest = line; rest.start < rest.end;) {
        size_t size = span_size(rest) < 240 ? span_size(rest) : 240;
        uint8_t count = 0;
        for (size_t i = 0; i < size; i++) count += (rest.start[i] | 0x20) == '{';
        openers += count, rest.start += size;
    }
    if (openers <= max_depth) return true;
    int64_t depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < span_size(line); i++) {
        uint8_t byte = line.start[i];
        if (byte == '"') quoted = !quoted;
        else if (quoted) i += byte == '\\';
        else if ((byte | 0x20) == '}') depth--;
        else if ((byte | 0x20) == '{' && ++depth > 0 && (uint64_t)depth > max_depth) return false;
    }
    return true;
}

static bool find_objects(const Vector *spans, uint64_t max_depth, Vector *flags) {
    for (size_t row = 0; row < spans->size / sizeof(Span); row++) {
        Span line = ((const Span *)spans->bytes)[row];
        uint8_t plain = span_size(line) && *line.start == '{' && is_shallow(line, max_depth) && is_utf8(line);
        if (!vector_append(flags, &plain, 1)) return false;
    }
    return true;
}

/* Releases `data`. With `max_depth`, lines that look like JSON objects are not decoded. */
static PyObject *split(Py_buffer *data, uint64_t max_bytes, bool final, bool decode, const uint64_t *max_depth) {
    Vector spans = {0}, ends = {0}, objects = {0};
    PyThreadState *thread = release_gil_for((size_t)data->len);
    bool found = find_lines(span_of(data), final, &spans, &ends);
    if (found && max_depth) found = find_objects(&spans, *max_depth, &objects);
    regain_gil(thread);

    Py_ssize_t count = (Py_ssize_t)(spans.size / sizeof(Span));
    PyObject *rejected = found ? PyList_New(0) : PyErr_NoMemory();
    PyObject *lines = rejected ? PyList_New(count) : NULL;
    for (Py_ssize_t row = 0; lines && row < count; row++) {
        bool as_text = decode && !(max_depth && objects.bytes[row]);
        PyObject *line = line_object(((Span *)spans.bytes)[row], row, max_bytes, as_text, rejected);
        if (!line || PyList_SetItem(lines, row, line) < 0) Py_CLEAR(lines);
    }
    PyObject *result = lines ? Py_BuildValue("NNO", lines, bytearray_of(&ends), rejected) : NULL;
    Py_XDECREF(rejected);
    free(spans.bytes);
    free(ends.bytes);
    free(objects.bytes);
    PyBuffer_Release(data);
    return result;
}

KERNEL(split_lines) {
    Py_buffer data;
    unsigned long long max_bytes;
    int final, decode;
    if (!PyArg_ParseTuple(args, "y*Kpp", &data, &max_bytes, &final, &decode)) return NULL;
    return split(&data, max_bytes, final, decode, NULL);
}

KERNEL(split_json_lines) {
    Py_buffer data;
    unsigned long long max_bytes, max_depth;
    int final;
    if (!PyArg_ParseTuple(args, "y*KpK", &data, &max_bytes, &final, &max_depth)) return NULL;
    return split(&data, max_bytes, final, true, &(uint64_t){max_depth});
}

KERNEL(find_sound_lines) {
    Py_buffer data;
    unsigned long long max_bytes;
    int is_text;
    if (!PyArg_ParseTuple(args, "y*Kp", &data, &max_bytes, &is_text)) return NULL;
    Vector spans = {0}, ends = {0}, sizes = {0};
    PyThreadState *thread = release_gil_for((size_t)data.len);
    bool found = find_lines(span_of(&data), false, &spans, &ends);
    const Span *lines = (const Span *)spans.bytes;
    size_t count = spans.size / sizeof(Span);
    /* One pass over all the lines is far quicker than one for each. */
    bool all_valid = !is_text || !count || is_utf8((Span){lines[0].start, lines[count - 1].end});
    for (size_t row = 0; found && row < count; row++) {
        int64_t size = (int64_t)span_size(lines[row]);
        if ((uint64_t)size > max_bytes || !(all_valid || is_utf8(lines[row]))) break;
        found = vector_append(&sizes, &size, sizeof size);
    }
    regain_gil(thread);
    ends.size = sizes.size;
    PyObject *result = found ? Py_BuildValue("NN", bytearray_of(&ends), bytearray_of(&sizes)) : PyErr_NoMemory();
    free(spans.bytes);
    free(ends.bytes);
    free(sizes.bytes);
    PyBuffer_Release(&data);
    return result;
}
