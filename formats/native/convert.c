/* Python objects to C memory and back. */
#include "kernels.h"

static int typed_array(PyObject *object, Py_buffer *buffer, int flags, const char *codes, Py_ssize_t item_size,
                       const char *dtype) {
    if (!object) { /* A later argument was refused. */
        PyBuffer_Release(buffer);
        return 1;
    }
    if (PyObject_GetBuffer(object, buffer, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return 0;
    const char *format = buffer->format ? buffer->format : "B";
    bool aligned = !buffer->len || (uintptr_t)buffer->buf % (size_t)item_size == 0;
    if (buffer->itemsize == item_size && strlen(format) == 1 && strchr(codes, format[0]) && aligned) {
        return Py_CLEANUP_SUPPORTED;
    }
    PyBuffer_Release(buffer);
    PyErr_Format(PyExc_ValueError, "expected an aligned %s array", dtype);
    return 0;
}

int int64_array(PyObject *object, void *buffer) { return typed_array(object, buffer, 0, "lq", 8, "int64"); }

int writable_int64_array(PyObject *object, void *buffer) {
    return typed_array(object, buffer, PyBUF_WRITABLE, "lq", 8, "int64");
}

int writable_float32_array(PyObject *object, void *buffer) {
    return typed_array(object, buffer, PyBUF_WRITABLE, "f", 4, "float32");
}

PyObject *bytearray_of(const Vector *vector) {
    return PyByteArray_FromStringAndSize((const char *)vector->bytes, (Py_ssize_t)vector->size);
}

PyObject *strings_of(const Vector *spans, bool as_text) {
    Py_ssize_t count = (Py_ssize_t)(spans->size / sizeof(Span));
    PyObject *strings = PyList_New(count);
    for (Py_ssize_t i = 0; strings && i < count; i++) {
        Span span = ((const Span *)spans->bytes)[i];
        const char *start = (const char *)span.start;
        Py_ssize_t size = (Py_ssize_t)span_size(span);
        PyObject *string = as_text ? PyUnicode_DecodeUTF8(start, size, NULL) : PyBytes_FromStringAndSize(start, size);
        if (!string || PyList_SetItem(strings, i, string) < 0) Py_CLEAR(strings);
    }
    return strings;
}
