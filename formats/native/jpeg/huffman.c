/* A JPEG's table lists its symbols by the length of their codes, which count up and gain a bit with each length. */
#include "huffman.h"

bool build_codes(HuffmanTable *table, const JHUFF_TBL *source) {
    table->source = source;
    memset(table->short_codes, 0, sizeof table->short_codes);
    for (unsigned length = 1, code = 0, symbols = 0; length <= LONGEST_CODE; length++, code *= 2) {
        if (code + source->bits[length] >= 1u << length || symbols + source->bits[length] > 256) return false;
        for (unsigned i = 0; i < source->bits[length]; i++, code++, symbols++) {
            unsigned copies = 1u << LOOKAHEAD >> length;
            for (unsigned k = 0; k < copies; k++) {
                table->short_codes[code * copies + k] = (Code){(uint8_t)length, source->huffval[symbols]};
            }
        }
    }
    return true;
}

void build_strides(HuffmanTable *table) {
    for (unsigned start = 0; start < 1 << LOOKAHEAD; start++) {
        unsigned bits = 0, advance = 0;
        while (bits < LOOKAHEAD && advance < DCTSIZE2 - 16) {
            Code code = table->short_codes[start << bits & ((1 << LOOKAHEAD) - 1)];
            if (!code.length || bits + code.length > LOOKAHEAD) break;
            bits += code.length + (code.symbol & 15u);
            advance += advance_of(code.symbol);
        }
        table->stride_bits[start] = (uint8_t)bits;
        table->stride_advances[start] = (uint8_t)(bits ? advance : TOO_LONG);
    }
}

Code find_code(const JHUFF_TBL *source, uint64_t bits) {
    for (unsigned length = 1, code = 0, symbols = 0; length <= LONGEST_CODE; length++) {
        unsigned place = (unsigned)(bits >> (64 - length)) - code;
        if (place < source->bits[length]) return (Code){(uint8_t)length, source->huffval[symbols + place]};
        symbols += source->bits[length];
        code = 2 * (code + source->bits[length]);
    }
    return (Code){0, 0};
}

unsigned code_for(const JHUFF_TBL *source, unsigned symbol, unsigned *length) {
    unsigned code = 0, symbols = 0;
    for (*length = 1; *length <= LONGEST_CODE; ++*length, code *= 2) {
        for (unsigned i = 0; i < source->bits[*length]; i++, code++) {
            if (source->huffval[symbols++] == symbol) return code;
        }
    }
    return *length = 0;
}

bool complete_dc_table(JHUFF_TBL *source) {
    unsigned symbols = 0, used = 0, length;
    for (length = 1; length <= LONGEST_CODE; length++) {
        symbols += source->bits[length];
        used += (unsigned)source->bits[length] << (LONGEST_CODE - length);
    }
    for (unsigned size = 0; size < DC_SIZES; size++) {
        code_for(source, size, &length);
        if (length) continue;
        /* No code may be all ones. */
        if (++used >= 1 << LONGEST_CODE || symbols >= UINT8_MAX) return false;
        source->bits[LONGEST_CODE]++;
        source->huffval[symbols++] = (UINT8)size;
    }
    return true;
}
