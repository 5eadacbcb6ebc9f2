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

KERNEL(split_lines) {
    Py_buffer data;
    unsigned long long max_bytes;
    int final, decode;
    if (!PyArg_ParseTuple(args, "y*Kpp", &data, &max_bytes, &final, &decode)) return NULL;
    Vector spans = {0}, ends = {0};
    PyThreadState *thread = release_gil_for((size_t)data.len);
    bool found = find_lines(span_of(&data), final, &spans, &ends);
    regain_gil(thread);

    Py_ssize_t count = (Py_ssize_t)(spans.size / sizeof(Span));
    PyObject *rejected = found ? PyList_New(0) : PyErr_NoMemory();
    PyObject *lines = rejected ? PyList_New(count) : NULL;
    for (Py_ssize_t row = 0; lines && row < count; row++) {
        PyObject *line = line_object(((Span *)spans.bytes)[row], row, max_bytes, decode, rejected);
        if (!line || PyList_SetItem(lines, row, line) < 0) Py_CLEAR(lines);
    }
    PyObject *result = lines ? Py_BuildValue("NNO", lines, bytearray_of(&ends), rejected) : NULL;
    Py_XDECREF(rejected);
    free(spans.bytes);
    free(ends.bytes);
    PyBuffer_Release(&data);
    return result;
}
