/* Moving rows of varying length. Each index is read once and then checked, since another thread may change it. */
#include "kernels.h"

typedef struct {
    uint8_t *bytes;
    int64_t count, item_bytes;
} Items;

static Items items_of(const Py_buffer *buffer, Py_ssize_t item_bytes) {
    return (Items){buffer->buf, buffer->len / item_bytes, item_bytes};
}

static bool holds(Items items, int64_t start, int64_t count) {
    return start >= 0 && start <= items.count && count <= items.count - start;
}

static bool copy_items(Items target, int64_t to, Items source, int64_t from, int64_t count) {
    if (!holds(target, to, count) || !holds(source, from, count)) return false;
    int64_t size = source.item_bytes;
    if (count) memmove(target.bytes + to * size, source.bytes + from * size, (size_t)(count * size));
    return true;
}

static bool gather(Items values, const int64_t *starts, const int64_t *offsets, Py_ssize_t rows, Items out) {
    for (Py_ssize_t row = 0; row < rows; row++) {
        int64_t start = offsets[row], stop = offsets[row + 1];
        if (start < 0 || stop < start || !copy_items(out, start, values, starts[row], stop - start)) return false;
    }
    return true;
}

static bool pad(Items values, const int64_t *offsets, Py_ssize_t rows, Items out) {
    int64_t width = rows ? out.count / rows : 0;
    for (Py_ssize_t row = 0; row < rows; row++) {
        int64_t start = offsets[row], stop = offsets[row + 1];
        if (start < 0 || stop < start || stop - start > width) return false;
        if (!copy_items(out, row * width, values, start, stop - start)) return false;
    }
    return true;
}

static PyObject *none_or_error(bool done) {
    return done ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the rows do not fit their buffers");
}

KERNEL(gather_rows) {
    Py_buffer values, starts, offsets, out;
    Py_ssize_t item_bytes;
    if (!PyArg_ParseTuple(args, "y*nO&O&w*", &values, &item_bytes, int64_array, &starts, int64_array, &offsets, &out)) {
        return NULL;
    }
    PyThreadState *thread = release_gil_for((size_t)out.len / 8);
    bool done = item_bytes > 0 && offsets.len == starts.len + 8 &&
                gather(items_of(&values, item_bytes), starts.buf, offsets.buf, starts.len / 8,
                       items_of(&out, item_bytes));
    regain_gil(thread);
    RELEASE_BUFFERS(&values, &starts, &offsets, &out);
    return none_or_error(done);
}

KERNEL(pad_rows) {
    Py_buffer values, offsets, out;
    Py_ssize_t item_bytes;
    if (!PyArg_ParseTuple(args, "y*nO&w*", &values, &item_bytes, int64_array, &offsets, &out)) return NULL;
    PyThreadState *thread = release_gil_for((size_t)values.len / 8);
    bool done = item_bytes > 0 && offsets.len > 0 &&
                pad(items_of(&values, item_bytes), offsets.buf, offsets.len / 8 - 1, items_of(&out, item_bytes));
    regain_gil(thread);
    RELEASE_BUFFERS(&values, &offsets, &out);
    return none_or_error(done);
}

/* The items are borrowed, so the row must be locked. */
static bool append_integers(PyObject *row, Vector *joined) {
    if (!PyList_CheckExact(row)) return false;
    for (Py_ssize_t at = 0, count = PyList_Size(row); at < count; at++) {
        PyObject *item = PyList_GetItem(row, at);
        if (!PyLong_CheckExact(item)) return false;
        int overflow;
        int64_t value = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow || !vector_append(joined, &value, sizeof value)) return false;
    }
    return true;
}

KERNEL(join_integers) {
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &rows) || !(rows = PyList_AsTuple(rows))) return NULL;
    Vector joined = {0};
    bool done = true;
    for (Py_ssize_t at = 0; done && at < PyTuple_Size(rows); at++) {
        PyObject *row = PyTuple_GetItem(rows, at);
        BEGIN_LOCKED(row);
        done = append_integers(row, &joined);
        END_LOCKED();
    }
    Py_DECREF(rows);
    PyObject *result = done ? bytearray_of(&joined) : joined.out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
    free(joined.bytes);
    return result;
}
