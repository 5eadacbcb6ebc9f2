/* Records as spans of one buffer. Each span is read once and then checked, since another thread may change it. */
#include "kernels.h"

#include <errno.h>
#include <unistd.h>

static bool fits(const Py_buffer *buffer, int64_t start, int64_t size) {
    return start >= 0 && size >= 0 && start <= buffer->len && size <= buffer->len - start;
}

static PyObject *misfit(void) { return PyErr_Format(PyExc_ValueError, "the spans do not fit their buffers"); }

bool collect_spans(const Py_buffer *data, const Py_buffer *starts, const Py_buffer *sizes, Vector *spans) {
    bool good = starts->len == sizes->len;
    for (Py_ssize_t i = 0; good && i < starts->len / 8; i++) {
        int64_t start = ((const int64_t *)starts->buf)[i], size = ((const int64_t *)sizes->buf)[i];
        if (!(good = fits(data, start, size))) break;
        Span span = {span_of(data).start + start, span_of(data).start + start + size};
        good = vector_append(spans, &span, sizeof span);
    }
    if (!good) spans->out_of_memory ? PyErr_NoMemory() : misfit();
    return good;
}

static PyObject *cut(PyObject *args, bool as_text) {
    Py_buffer data, starts, sizes;
    if (!PyArg_ParseTuple(args, "y*O&O&", &data, int64_array, &starts, int64_array, &sizes)) return NULL;
    Vector spans = {0};
    PyObject *records = collect_spans(&data, &starts, &sizes, &spans) ? strings_of(&spans, as_text) : NULL;
    free(spans.bytes);
    RELEASE_BUFFERS(&data, &starts, &sizes);
    return records;
}

KERNEL(cut_spans) { return cut(args, false); }

KERNEL(decode_spans) { return cut(args, true); }

static bool copy(const Span *spans, size_t count, const Py_buffer *out, const int64_t *places) {
    for (size_t i = 0; i < count; i++) {
        /* In a shuffle buffer, either side lies anywhere in memory. */
        if (i + 2 < count) {
            int64_t place = places[i + 2];
            bool inside = fits(out, place, (int64_t)span_size(spans[i + 2]));
            for (size_t at = 0; inside && at < span_size(spans[i + 2]) && at < 1024; at += 64) {
                PREFETCH(spans[i + 2].start + at);
                PREFETCH((const uint8_t *)out->buf + place + at);
            }
        }
        int64_t place = places[i];
        size_t size = span_size(spans[i]);
        if (!fits(out, place, (int64_t)size)) return false;
        if (size) memmove((uint8_t *)out->buf + place, spans[i].start, size);
    }
    return true;
}

KERNEL(copy_spans) {
    Py_buffer data, starts, sizes, out, places;
    if (!PyArg_ParseTuple(args, "y*O&O&w*O&", &data, int64_array, &starts, int64_array, &sizes, &out, int64_array,
                          &places)) {
        return NULL;
    }
    Vector spans = {0};
    PyObject *result = NULL;
    if (collect_spans(&data, &starts, &sizes, &spans)) {
        PyThreadState *thread = release_gil_for((size_t)(data.len < out.len ? data.len : out.len) / 8);
        bool done = places.len == starts.len && copy((Span *)spans.bytes, spans.size / sizeof(Span), &out, places.buf);
        regain_gil(thread);
        result = done ? Py_NewRef(Py_None) : misfit();
    }
    free(spans.bytes);
    RELEASE_BUFFERS(&data, &starts, &sizes, &out, &places);
    return result;
}

enum { MISFIT = -1, FAILED = -2 };

/* The bytes read, which are fewer than asked for if the file ends first. */
static int64_t read_all(int descriptor, const int64_t *offsets, const int64_t *sizes, Py_ssize_t count, Py_buffer *out) {
    int64_t filled = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        int64_t offset = offsets[i], left = sizes[i];
        if (!fits(out, filled, left) || offset < 0 || offset > INT64_MAX - left) return MISFIT;
        while (left) {
            ssize_t arrived = pread(descriptor, (uint8_t *)out->buf + filled, (size_t)left, (off_t)offset);
            if (arrived < 0 && errno == EINTR) continue;
            if (arrived <= 0) return arrived ? FAILED : filled;
            filled += arrived, offset += arrived, left -= arrived;
        }
    }
    return filled;
}

KERNEL(read_spans) {
    int descriptor;
    Py_buffer offsets, sizes, out;
    if (!PyArg_ParseTuple(args, "iO&O&w*", &descriptor, int64_array, &offsets, int64_array, &sizes, &out)) return NULL;
    int64_t filled = MISFIT;
    Py_BEGIN_ALLOW_THREADS
    if (offsets.len == sizes.len) filled = read_all(descriptor, offsets.buf, sizes.buf, sizes.len / 8, &out);
    Py_END_ALLOW_THREADS
    PyObject *result = filled == FAILED   ? PyErr_SetFromErrno(PyExc_OSError)
                       : filled == MISFIT ? misfit()
                                          : PyLong_FromLongLong(filled);
    RELEASE_BUFFERS(&offsets, &sizes, &out);
    return result;
}
