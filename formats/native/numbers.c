/* Rows of a CSV file that hold nothing but plain numbers. Arrow copies each cell first, which takes longer. */
#include "kernels.h"

#include <math.h>

enum { MOST_DIGITS = 19, MOST_FIFTHS = 27, MOST_TENS = 22 };

static const double tens[MOST_TENS + 1] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                           1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

ALWAYS_INLINE bool take(Span *rest, uint8_t byte) {
    bool there = rest->start < rest->end && *rest->start == byte;
    rest->start += there;
    return there;
}

/* Appends the digits to `value`, which wraps around if they are too many, and counts them. */
ALWAYS_INLINE int64_t take_digits(Span *rest, uint64_t *value) {
    const uint8_t *first = rest->start;
    for (uint8_t digit; rest->start < rest->end && (digit = *rest->start - '0') < 10; rest->start++) {
        *value = 10 * *value + digit;
    }
    return rest->start - first;
}

/* `digits` / 10^`places`, rounded once. The quotient has at least 63 bits, and its last notes any remainder. */
static double divided(uint64_t digits, int places) {
    uint64_t fifths = 1;
    for (int i = 0; i < places; i++) fifths *= 5;
    int up = __builtin_clzll(digits), down = __builtin_clzll(fifths);
    unsigned __int128 numerator = (unsigned __int128)(digits << up) << 63;
    uint64_t divisor = fifths << down, quotient = (uint64_t)(numerator / divisor);
    bool exact = (unsigned __int128)quotient * divisor == numerator;
    return ldexp((double)(quotient | !exact), down - up - 63 - places);
}

ALWAYS_INLINE bool take_number(Span *rest, bool is_float, uint8_t *out) {
    bool negative = take(rest, '-');
    uint64_t digits = 0;
    int64_t count = 0, exponent = 0;
    if (!take(rest, '0') && !(count = take_digits(rest, &digits))) return false;
    if (!is_float) {
        memcpy(out, &(uint64_t){negative ? -digits : digits}, 8);
        return count < MOST_DIGITS;
    }
    if (take(rest, '.')) {
        const uint8_t *point = rest->start;
        while (!count && take(rest, '0')) continue;
        count += take_digits(rest, &digits);
        if (!(exponent = point - rest->start)) return false;
    }
    if (take(rest, 'e') || take(rest, 'E')) {
        bool small = !take(rest, '+') && take(rest, '-');
        uint64_t size = 0;
        if ((uint64_t)(take_digits(rest, &size) - 1) > 2) return false;
        exponent += small ? -(int64_t)size : (int64_t)size;
    }
    bool short_enough = digits <= UINT64_C(1) << 53;
    if (count > MOST_DIGITS || exponent < -MOST_FIFTHS || exponent > (short_enough ? MOST_TENS : 0)) return false;
    /* Where both sides are exact as doubles, the processor rounds once. */
    double value = !digits                                  ? 0
                   : !short_enough || exponent < -MOST_TENS ? divided(digits, (int)-exponent)
                   : exponent < 0                           ? (double)digits / tens[-exponent]
                                                            : (double)digits * tens[exponent];
    memcpy(out, &(double){negative ? -value : value}, 8);
    return true;
}

ALWAYS_INLINE bool ends_field(Span rest, uint8_t delimiter) {
    return rest.start == rest.end || *rest.start == delimiter || *rest.start == '\n' || *rest.start == '\r';
}

static bool read_rows(Span rest, uint8_t delimiter, Span kinds, size_t rows, uint8_t *values, uint8_t *gaps) {
    for (size_t row = 0; row < rows; row++) {
        if (rest.start == rest.end) return false;
        size_t cell = row;
        for (const uint8_t *kind = kinds.start; kind < kinds.end; kind++) {
            if (kind > kinds.start && !take(&rest, delimiter)) return false;
            if (*kind != 'i' && *kind != 'f') {
                while (!ends_field(rest, delimiter) && *rest.start != '"') rest.start++;
                continue;
            }
            if ((gaps[cell] = ends_field(rest, delimiter))) memset(values + 8 * cell, 0, 8);
            else if (!take_number(&rest, *kind == 'f', values + 8 * cell)) return false;
            cell += rows;
        }
        if (rest.start < rest.end && !(take(&rest, '\r'), take(&rest, '\n'))) return false;
    }
    return rest.start == rest.end;
}

KERNEL(parse_number_rows) {
    Py_buffer data;
    char delimiter;
    PyObject *kinds;
    Py_ssize_t rows, columns = 0;
    if (!PyArg_ParseTuple(args, "y*cSn", &data, &delimiter, &kinds, &rows)) return NULL;
    const uint8_t *first = (const uint8_t *)PyBytes_AsString(kinds);
    Span fields = {first, first + PyBytes_Size(kinds)};
    for (const uint8_t *kind = first; kind < fields.end; kind++) columns += *kind == 'i' || *kind == 'f';
    PyObject *values = NULL, *gaps = NULL, *result = NULL;
    /* Each cell but the last takes a byte at least, which bounds the memory. */
    if (!columns || rows < 0 || rows > (data.len + 1) / columns || !memchr(",;|\t :", delimiter, 6)) {
        result = Py_NewRef(Py_None);
    } else if ((values = PyByteArray_FromStringAndSize(NULL, 8 * rows * columns)) &&
               (gaps = PyByteArray_FromStringAndSize(NULL, rows * columns))) {
        uint8_t *numbers = (uint8_t *)PyByteArray_AsString(values), *flags = (uint8_t *)PyByteArray_AsString(gaps);
        PyThreadState *thread = release_gil_for((size_t)data.len);
        bool plain = read_rows(span_of(&data), (uint8_t)delimiter, fields, (size_t)rows, numbers, flags);
        regain_gil(thread);
        result = plain ? PyTuple_Pack(2, values, gaps) : Py_NewRef(Py_None);
    }
    Py_XDECREF(values);
    Py_XDECREF(gaps);
    PyBuffer_Release(&data);
    return result;
}
