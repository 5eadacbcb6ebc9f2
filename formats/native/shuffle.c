/* The shuffle's inner loops. Their results are part of every seeded order and checkpoint, and must never change. */
#include "kernels.h"

/* As in kernels/python.py. */
static inline uint64_t draw(uint64_t key, uint64_t step) {
    uint64_t z = key + (step + 1) * UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

KERNEL(permute) {
    unsigned long long key;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "KO&", &key, writable_int64_array, &buffer)) return NULL;
    int64_t *values = buffer.buf;
    PyThreadState *thread = release_gil_for((size_t)buffer.len / 4);
    for (Py_ssize_t i = buffer.len / 8 - 1; i > 0; i--) {
        uint64_t j = draw(key, (uint64_t)i) % ((uint64_t)i + 1);
        int64_t value = values[i];
        values[i] = values[j];
        values[j] = value;
    }
    regain_gil(thread);
    PyBuffer_Release(&buffer);
    return Py_NewRef(Py_None);
}

static inline uint64_t slot_at(uint64_t key, uint64_t step, const int64_t *sweep, uint64_t size) {
    return step % 4 == 3 ? (uint64_t)sweep[step / 4 % size] : draw(key, step) % size;
}

static bool exchange(uint64_t key, uint64_t step, const int64_t *sweep, int64_t *slots, uint64_t size, int64_t *cells,
                     uint64_t count) {
    uint64_t vacant = step ? slot_at(key, step - 1, sweep, size) : size - 1;
    for (uint64_t j = 0; j < count; j++) {
        uint64_t drawn = slot_at(key, step + j, sweep, size);
        if (vacant >= size || drawn >= size) return false;
        slots[vacant] = cells[j];
        cells[j] = slots[drawn];
        vacant = drawn;
    }
    return true;
}

KERNEL(exchange) {
    unsigned long long key;
    long long step;
    Py_buffer sweep, slots, cells;
    if (!PyArg_ParseTuple(args, "KLO&O&O&", &key, &step, int64_array, &sweep, writable_int64_array, &slots,
                          writable_int64_array, &cells)) {
        return NULL;
    }
    PyThreadState *thread = release_gil_for((size_t)cells.len / 4);
    bool done = step >= 0 && slots.len > 0 && sweep.len == slots.len &&
                exchange(key, (uint64_t)step, sweep.buf, slots.buf, (uint64_t)slots.len / 8, cells.buf,
                         (uint64_t)cells.len / 8);
    regain_gil(thread);
    RELEASE_BUFFERS(&sweep, &slots, &cells);
    return done ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the step or the sweep does not fit the slots");
}
