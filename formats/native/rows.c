/* Moving chosen rows of many arrays at once. The row numbers are copied first, since another thread may change them. */
#include "kernels.h"

typedef struct {
    Py_buffer cells, rows;
} Pair;

ALWAYS_INLINE void move(uint8_t *cells, uint8_t *rows, const int64_t *numbers, size_t count, size_t size, bool putting) {
    for (size_t i = 0; i < count; i++) {
        uint8_t *cell = cells + (size_t)numbers[i] * size, *row = rows + i * size;
        memmove(putting ? cell : row, putting ? row : cell, size);
    }
}

/* With a size that the compiler knows, a row is one load and one store. */
ALWAYS_INLINE void move_pair(const Pair *pair, const int64_t *numbers, size_t count, bool putting) {
    uint8_t *cells = pair->cells.buf, *rows = pair->rows.buf;
    size_t size = (size_t)pair->rows.len / count;
    /* The rows will touch most of these cells, and reading them in order brings them into the cache far sooner. */
    if (size <= 16 && (size_t)pair->cells.len <= 32 * count) {
        for (Py_ssize_t at = 0; at < pair->cells.len; at += 64) PREFETCH(cells + at);
    }
    switch (size) {
    case 0: break;
    case 1: move(cells, rows, numbers, count, 1, putting); break;
    case 2: move(cells, rows, numbers, count, 2, putting); break;
    case 4: move(cells, rows, numbers, count, 4, putting); break;
    case 8: move(cells, rows, numbers, count, 8, putting); break;
    default: move(cells, rows, numbers, count, size, putting);
    }
}

static bool fits(const Pair *pair, size_t count, uint64_t highest) {
    size_t size = (size_t)pair->rows.len / count;
    return size * count == (size_t)pair->rows.len && (!size || highest < (size_t)pair->cells.len / size);
}

static bool move_all(const Pair *pairs, size_t pair_count, const int64_t *numbers, size_t count, bool putting) {
    uint64_t highest = 0;
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) highest = (uint64_t)numbers[i] > highest ? (uint64_t)numbers[i] : highest;
    for (size_t i = 0; i < pair_count; i++) {
        if (!fits(&pairs[i], count, highest)) return false;
        bytes += (size_t)pairs[i].rows.len;
    }
    PyThreadState *thread = release_gil_for(bytes / 4);
    for (size_t i = 0; i < pair_count; i++) {
        putting ? move_pair(&pairs[i], numbers, count, true) : move_pair(&pairs[i], numbers, count, false);
    }
    regain_gil(thread);
    return true;
}

static PyObject *move_rows(PyObject *args, bool putting) {
    PyObject *list;
    Py_buffer given;
    if (!PyArg_ParseTuple(args, "O!O&", &PyList_Type, &list, int64_array, &given)) return NULL;
    size_t count = (size_t)given.len / 8, wanted = (size_t)PyList_Size(list), held = 0;
    Vector numbers = {0};
    Pair *pairs = calloc(wanted + 1, sizeof(Pair));
    bool good = pairs && vector_append(&numbers, given.buf, (size_t)given.len);
    if (!good) PyErr_NoMemory();
    while (good && held < wanted) {
        PyObject *pair = PySequence_GetItem(list, (Py_ssize_t)held);
        good = pair && PyArg_Parse(pair, putting ? "(w*y*)" : "(y*w*)", &pairs[held].cells, &pairs[held].rows);
        Py_XDECREF(pair);
        held += good;
    }
    if (good && count && !(good = move_all(pairs, held, (const int64_t *)numbers.bytes, count, putting))) {
        PyErr_SetString(PyExc_ValueError, "the rows do not fit their buffers");
    }
    while (held--) RELEASE_BUFFERS(&pairs[held].cells, &pairs[held].rows);
    free(pairs);
    free(numbers.bytes);
    PyBuffer_Release(&given);
    return good ? Py_NewRef(Py_None) : NULL;
}

KERNEL(put_rows) { return move_rows(args, true); }

KERNEL(take_rows) { return move_rows(args, false); }
