/* Copying and checksumming a cursor. A training loop may do it at every step, when the processor's caches are cold. */
#include "kernels.h"

enum { MAX_DEPTH = 900 };

static uint32_t absorb(uint32_t checksum, uint32_t tag, uint64_t word) {
    uint8_t bytes[16];
    memcpy(bytes, &checksum, 4);
    memcpy(bytes + 4, &tag, 4);
    memcpy(bytes + 8, &word, 8);
    return crc32c(bytes, sizeof bytes);
}

static PyObject *copy_scalar(PyObject *value, uint32_t *checksum) {
    int overflow = 1;
    long long number = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow) : 0;
    if (!overflow) {
        *checksum = absorb(*checksum, 'i', (uint64_t)number);
        return Py_NewRef(value);
    }
    if (value != Py_None && !PyBool_Check(value) && !PyLong_CheckExact(value) && !PyFloat_CheckExact(value) &&
        !PyUnicode_CheckExact(value)) {
        return PyErr_Format(PyExc_ValueError, "a cursor holds something other than lists and JSON scalars");
    }
    PyObject *text = PyObject_ASCII(value);
    Py_ssize_t size;
    const char *bytes = text ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    if (bytes) *checksum = absorb(*checksum, 's', crc32c((const uint8_t *)bytes, (size_t)size));
    Py_XDECREF(text);
    return bytes ? Py_NewRef(value) : NULL;
}

static PyObject *copy(PyObject *value, uint32_t *checksum, int depth) {
    if (!PyList_Check(value) && !PyTuple_Check(value)) return copy_scalar(value, checksum);
    if (depth == MAX_DEPTH) return PyErr_Format(PyExc_ValueError, "a cursor is nested too deeply");
    PyObject *items = PySequence_List(value);
    if (items) *checksum = absorb(*checksum, 'l', (uint64_t)PyList_Size(items));
    for (Py_ssize_t i = 0; items && i < PyList_Size(items); i++) {
        PyObject *item = copy(PyList_GetItem(items, i), checksum, depth + 1);
        if (!item || PyList_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    return items;
}

KERNEL(copy_cursor) {
    PyObject *cursor;
    unsigned int start;
    if (!PyArg_ParseTuple(args, "OI", &cursor, &start)) return NULL;
    uint32_t checksum = start;
    PyObject *copied = copy(cursor, &checksum, 0);
    return copied ? Py_BuildValue("NI", copied, (unsigned int)checksum) : NULL;
}
