/* Protobuf's wire format. Each reader moves `rest` past what it read, and returns false on malformed input. */
#ifndef FEEDLINE_WIRE_H
#define FEEDLINE_WIRE_H

#include "bytes.h"

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, GROUP_START = 3, GROUP_END = 4, FIXED32 = 5 };
enum { MAX_VARINT_BYTES = 10, MAX_TAG_BYTES = 5, MAX_GROUP_DEPTH = 100 };

#define TAG(number, wire_type) ((number) << 3 | (wire_type))

typedef struct {
    uint32_t tag;
    Span body; /* without the length, if it has one */
} Field;

ALWAYS_INLINE bool read_varint(Span *rest, uint64_t *value) {
    *value = 0;
    for (unsigned shift = 0; shift < 7 * MAX_VARINT_BYTES && rest->start < rest->end; shift += 7) {
        uint8_t byte = *rest->start++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

/* The value of a varint of up to eight bytes that lies at the low end of an otherwise empty word. */
ALWAYS_INLINE uint64_t varint_in_word(uint64_t word) {
    word = (word & UINT64_C(0x007F007F007F007F)) | (word & UINT64_C(0x7F007F007F007F00)) >> 1;
    word = (word & UINT64_C(0x00003FFF00003FFF)) | (word & UINT64_C(0x3FFF00003FFF0000)) >> 2;
    return (word & UINT64_C(0x000000000FFFFFFF)) | (word & UINT64_C(0x0FFFFFFF00000000)) >> 4;
}

/* Returns where the field ends, or NULL. `rest` goes by value, so that callers can keep theirs in registers. */
INTERNAL const uint8_t *read_any_field(Span rest, Field *field);

ALWAYS_INLINE bool read_field(Span *rest, Field *field) {
    const uint8_t *at = rest->start;
    size_t size = span_size(*rest);
    /* Nearly every field is delimited, with a one-byte tag and a length of one or two bytes. */
    if (LIKELY(size >= 2 && (at[0] & 0x87) == DELIMITED && at[0] != DELIMITED)) {
        if (LIKELY(at[1] < 0x80)) {
            if (at[1] > size - 2) return false;
            *field = (Field){at[0], {at + 2, at + 2 + at[1]}};
            rest->start = field->body.end;
            return true;
        }
        if (size >= 3 && at[2] < 0x80) {
            size_t length = (at[1] & 0x7Fu) | (size_t)at[2] << 7;
            if (length > size - 3) return false;
            *field = (Field){at[0], {at + 3, at + 3 + length}};
            rest->start = field->body.end;
            return true;
        }
    }
    Field unusual;
    const uint8_t *end = read_any_field(*rest, &unusual);
    if (!end) return false;
    *field = unusual;
    rest->start = end;
    return true;
}

/* Appends packed varints to `values` as int64, or only checks them if that is NULL. */
INTERNAL bool read_packed_varints(Span packed, Vector *values);

#endif
