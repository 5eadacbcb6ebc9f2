/* Flipping an image from left to right, which NumPy does one pixel at a time. */
#include "kernels.h"

static inline void mirror_row(uint8_t *out, const uint8_t *in, size_t width, size_t pixel) {
    for (size_t x = 0; x < width; x++) memcpy(out + x * pixel, in + (width - 1 - x) * pixel, pixel);
}

static void mirror_row_of_triples(uint8_t *out, const uint8_t *in, size_t width) {
    /* Four bytes move in one instruction, and the next pixel overwrites the spare one. The ends have no room for it. */
    memcpy(out, in + (width - 1) * 3, 3);
    for (size_t x = 1; x + 1 < width; x++) memcpy(out + x * 3, in + (width - 1 - x) * 3, 4);
    memcpy(out + (width - 1) * 3, in, 3);
}

static bool mirror(const Py_buffer *image, const Py_buffer *out) {
    if (image->ndim != 3 || image->len != out->len) return false;
    if (!image->len) return true;
    Py_ssize_t width = image->shape[1], pixel = image->shape[2] * image->itemsize;
    if (width > 1 && image->strides[1] != pixel) return false;
    if (image->shape[2] > 1 && image->strides[2] != image->itemsize) return false;
    for (Py_ssize_t y = 0; y < image->shape[0]; y++) {
        uint8_t *to = (uint8_t *)out->buf + y * width * pixel;
        const uint8_t *from = (const uint8_t *)image->buf + y * image->strides[0];
        /* A constant size lets the compiler drop the call to memcpy. */
        switch (pixel) {
            case 1: mirror_row(to, from, (size_t)width, 1); break;
            case 3: mirror_row_of_triples(to, from, (size_t)width); break;
            case 4: mirror_row(to, from, (size_t)width, 4); break;
            case 12: mirror_row(to, from, (size_t)width, 12); break;
            default: mirror_row(to, from, (size_t)width, (size_t)pixel);
        }
    }
    return true;
}

KERNEL(mirror_image) {
    PyObject *source;
    Py_buffer image, out;
    if (!PyArg_ParseTuple(args, "Ow*", &source, &out)) return NULL;
    if (PyObject_GetBuffer(source, &image, PyBUF_STRIDES) < 0) {
        PyBuffer_Release(&out);
        return NULL;
    }
    PyThreadState *thread = release_gil_for((size_t)out.len / 8);
    bool done = mirror(&image, &out);
    regain_gil(thread);
    RELEASE_BUFFERS(&image, &out);
    return done ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the image's rows do not fit its target");
}
