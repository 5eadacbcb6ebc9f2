/* What the kernels share in talking to Python. kernels/python.py documents each kernel. */
#ifndef FEEDLINE_KERNELS_H
#define FEEDLINE_KERNELS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "bytes.h"

/* Getting the GIL back from a busy thread takes up to 5 ms, so work of a few microseconds keeps it. */
static inline PyThreadState *release_gil_for(size_t work_bytes) {
    return work_bytes >= 32768 ? PyEval_SaveThread() : NULL;
}

static inline void regain_gil(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

/* Between these, no other thread can change a list, as long as no Python code runs. The GIL does the same. */
#if defined(Py_GIL_DISABLED)
#define BEGIN_LOCKED Py_BEGIN_CRITICAL_SECTION
#define END_LOCKED Py_END_CRITICAL_SECTION
#else
#define BEGIN_LOCKED(object) {
#define END_LOCKED() }
#endif

static inline Span span_of(const Py_buffer *buffer) {
    const uint8_t *start = buffer->len ? buffer->buf : (const uint8_t *)"";
    return (Span){start, start + buffer->len};
}

static inline void release_buffers(Py_buffer **buffers) {
    while (*buffers) PyBuffer_Release(*buffers++);
}
#define RELEASE_BUFFERS(...) release_buffers((Py_buffer *[]){__VA_ARGS__, NULL})

/* "O&" converters to a Py_buffer of a C-contiguous array, which the caller releases. */
INTERNAL int int64_array(PyObject *object, void *buffer);
INTERNAL int writable_int64_array(PyObject *object, void *buffer);
INTERNAL int writable_float32_array(PyObject *object, void *buffer);

INTERNAL PyObject *bytearray_of(const Vector *vector);
/* A list of bytes, or of str, from a vector of Spans. */
INTERNAL PyObject *strings_of(const Vector *spans, bool as_text);
/* Appends a Span of `data` for each start and size, or sets an exception. */
INTERNAL bool collect_spans(const Py_buffer *data, const Py_buffer *starts, const Py_buffer *sizes, Vector *spans);

#define KERNEL(name) INTERNAL PyObject *kernel_##name(PyObject *module, PyObject *args)
#define EACH_KERNEL(apply) \
    apply(crc32c) \
    apply(crc32c_portable) \
    apply(split_tfrecords) \
    apply(frame_tfrecord) \
    apply(split_prefixed) \
    apply(split_lines) \
    apply(split_json_lines) \
    apply(find_sound_lines) \
    apply(split_tar_samples) \
    apply(read_tar_samples) \
    apply(parse_number_rows) \
    apply(parse_examples) \
    apply(parse_example_spans) \
    apply(cut_spans) \
    apply(decode_spans) \
    apply(copy_spans) \
    apply(read_spans) \
    apply(encode_varints) \
    apply(gather_rows) \
    apply(pad_rows) \
    apply(put_rows) \
    apply(take_rows) \
    apply(join_integers) \
    apply(render_image) \
    apply(render_image_portable) \
    apply(mirror_image) \
    apply(copy_cursor) \
    apply(permute) \
    apply(exchange)
#define DECLARE_KERNEL(name) KERNEL(name);
EACH_KERNEL(DECLARE_KERNEL)

#endif
