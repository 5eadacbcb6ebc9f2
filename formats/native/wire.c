#include "kernels.h"
#include "wire.h"

static bool read_tag(Span *rest, uint32_t *tag) {
    const uint8_t *start = rest->start;
    uint64_t value;
    if (!read_varint(rest, &value) || rest->start - start > MAX_TAG_BYTES) return false;
    *tag = (uint32_t)value;
    return value <= UINT32_MAX && value >> 3 != 0;
}

static bool read_body(Span *rest, uint32_t tag, Span *body, int depth) {
    uint64_t size;
    body->start = rest->start;
    switch (tag & 7) {
    case VARINT:
        if (!read_varint(rest, &size)) return false;
        body->end = rest->start;
        return true;
    case GROUP_START:
        for (uint32_t inner; depth < MAX_GROUP_DEPTH && read_tag(rest, &inner);) {
            if (inner == tag - GROUP_START + GROUP_END) return true;
            if (!read_body(rest, inner, body, depth + 1)) break;
        }
        return false;
    case DELIMITED:
        if (!read_varint(rest, &size)) return false;
        break;
    case FIXED64:
        size = 8;
        break;
    case FIXED32:
        size = 4;
        break;
    default:
        return false;
    }
    if (size > span_size(*rest)) return false;
    *body = (Span){rest->start, rest->start + size};
    rest->start = body->end;
    return true;
}

const uint8_t *read_any_field(Span rest, Field *field) {
    field->body = (Span){rest.start, rest.start};
    return read_tag(&rest, &field->tag) && read_body(&rest, field->tag, &field->body, 0) ? rest.start : NULL;
}

/* Bit i says that byte i of these `words` * 8 ends a varint. */
static inline uint64_t varint_ends(const uint8_t *bytes, size_t words) {
    uint64_t ends = 0;
    for (size_t i = 0; i < words; i++) {
        ends |= (~load64(bytes + 8 * i) & HIGH_BITS) * UINT64_C(0x0002040810204081) >> 56 << 8 * i;
    }
    return ends;
}

/* Decodes from the front of `packed` for as long as its varints are short and whole words can be loaded. Finding all
   the ends first lets the processor work on several values at once, with no branch on their sizes. */
static uint64_t *read_short_varints(Span *packed, uint64_t *out) {
    const uint8_t *at = packed->start;
    while (packed->end - at >= 16) {
        size_t words = (size_t)(packed->end - at) / 8 - 1;
        uint64_t ends = varint_ends(at, words < 8 ? words : 8);
        unsigned used = 0;
        for (; ends; ends &= ends - 1) {
            unsigned stop = lowest_set_bit(ends) + 1;
            if (stop - used > 8) break;
            *out++ = varint_in_word(load64(at + used) & UINT64_MAX >> (64 - 8 * (stop - used)));
            used = stop;
        }
        at += used;
        if (ends || !used) break;
    }
    packed->start = at;
    return out;
}

bool read_packed_varints(Span packed, Vector *values) {
    if (!values) {
        size_t unfinished = 0;
        for (; packed.start < packed.end && unfinished < MAX_VARINT_BYTES; packed.start++) {
            unfinished = (unfinished + 1) * (*packed.start >> 7);
        }
        return unfinished == 0;
    }
    if (packed.start == packed.end) return true;
    if (span_size(packed) > SIZE_MAX / 8 || !vector_reserve(values, 8 * span_size(packed))) return false;
    uint64_t *out = (uint64_t *)(values->bytes + values->size);
    while (packed.start < packed.end) {
        if (span_size(packed) >= 16) out = read_short_varints(&packed, out);
        if (!read_varint(&packed, out++)) return false;
    }
    values->size = (size_t)((uint8_t *)out - values->bytes);
    return true;
}

KERNEL(encode_varints) {
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "O&", int64_array, &buffer)) return NULL;
    const uint64_t *values = buffer.buf;
    Vector packed = {0};
    PyThreadState *thread = release_gil_for((size_t)buffer.len);
    for (Py_ssize_t i = 0; i < buffer.len / 8 && vector_reserve(&packed, MAX_VARINT_BYTES); i++) {
        uint64_t value = values[i];
        for (; value >= 0x80; value >>= 7) packed.bytes[packed.size++] = (uint8_t)(value | 0x80);
        packed.bytes[packed.size++] = (uint8_t)value;
    }
    regain_gil(thread);
    PyObject *result = packed.out_of_memory
                           ? PyErr_NoMemory()
                           : PyBytes_FromStringAndSize((const char *)packed.bytes, (Py_ssize_t)packed.size);
    free(packed.bytes);
    PyBuffer_Release(&buffer);
    return result;
}
