#include "bytes.h"

bool vector_grow(Vector *vector, size_t extra) {
    uint8_t *bytes = NULL;
    size_t capacity = 0;
    if (extra < SIZE_MAX / 4 && vector->size < SIZE_MAX / 4) {
        capacity = 2 * vector->size + extra + 64;
        bytes = realloc(vector->bytes, capacity);
    }
    if (!bytes) {
        vector->out_of_memory = true;
        return false;
    }
    vector->bytes = bytes;
    vector->capacity = capacity;
    return true;
}

/* As strict as Python: no overlong forms, no surrogates, nothing past U+10FFFF. */
bool is_utf8(Span text) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    while (text.start < text.end) {
        while (span_size(text) >= 16 && !((load64(text.start) | load64(text.start + 8)) & HIGH_BITS)) text.start += 16;
        if (span_size(text) >= 8) {
            uint64_t high = load64(text.start) & HIGH_BITS;
            text.start += high ? lowest_set_bit(high) / 8 : 8;
            if (!high) continue;
        }
        if (text.start == text.end) break;
        uint8_t lead = *text.start;
        if (lead < 0x80) {
            text.start++;
            continue;
        }
        size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
        if (lead < 0xC0 || lead > 0xF4 || span_size(text) < size) return false;
        uint32_t point = lead & (0x7Fu >> size);
        for (size_t i = 1; i < size; i++) {
            if ((text.start[i] & 0xC0) != 0x80) return false;
            point = point << 6 | (text.start[i] & 0x3F);
        }
        if (point < smallest[size] || point > 0x10FFFF || (point >= 0xD800 && point <= 0xDFFF)) return false;
        text.start += size;
    }
    return true;
}
