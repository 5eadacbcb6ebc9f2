/* Passing over the Huffman codes of a JPEG's blocks without decoding their values, several codes at a step. */
#ifndef FEEDLINE_JPEG_HUFFMAN_H
#define FEEDLINE_JPEG_HUFFMAN_H

#include <stdio.h>

#include <jpeglib.h>

#include "../bytes.h"

enum { LOOKAHEAD = 11, LONGEST_CODE = 16, DC_SIZES = 12 };
/* A reader looks this far beyond the start of a block at most. */
enum { MOST_BLOCK_BYTES = 320 };

typedef struct {
    uint8_t length, symbol; /* a length of 0 stands for no code */
} Code;

/* An advance that is past any block stands for a code that is too long. The end of the block adds to an advance. */
enum { TOO_LONG = DCTSIZE2, ENDS_BLOCK = 2 * DCTSIZE2 };

typedef struct {
    const JHUFF_TBL *source;
    Code short_codes[1 << LOOKAHEAD];
    /* A stride is all the codes within the next LOOKAHEAD bits: what they take with their values, and how many
       coefficients they advance by. */
    uint8_t stride_bits[1 << LOOKAHEAD], stride_advances[1 << LOOKAHEAD];
} HuffmanTable;

/* The next bits are the upper `count` of `bits`. The bytes are a scan's, without their stuffing. */
typedef struct {
    const uint8_t *next;
    uint64_t bits;
    unsigned count;
} BitReader;

/* False if the table is not a prefix code. Only tables for AC coefficients need strides. */
INTERNAL bool build_codes(HuffmanTable *table, const JHUFF_TBL *source);
INTERNAL void build_strides(HuffmanTable *table);
/* The code that `bits` start with, from the uppermost on. */
INTERNAL Code find_code(const JHUFF_TBL *source, uint64_t bits);
/* The code for a symbol, in the lowest bits. A length of 0 means that it has none. */
INTERNAL unsigned code_for(const JHUFF_TBL *source, unsigned symbol, unsigned *length);
/* Gives a DC table a code for every size, and leaves the codes that it has as they are. False if there is no room. */
INTERNAL bool complete_dc_table(JHUFF_TBL *source);

ALWAYS_INLINE uint64_t load_big_endian(const uint8_t *bytes) {
    return (uint64_t)bytes[0] << 56 | (uint64_t)bytes[1] << 48 | (uint64_t)bytes[2] << 40 | (uint64_t)bytes[3] << 32 |
           (uint64_t)bytes[4] << 24 | (uint64_t)bytes[5] << 16 | (uint64_t)bytes[6] << 8 | (uint64_t)bytes[7];
}

/* Leaves at least 56 bits. No code with its value takes more than 31, so enough always remain to look at the next. */
ALWAYS_INLINE void refill(BitReader *reader) {
    reader->bits |= load_big_endian(reader->next) >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
}

ALWAYS_INLINE void drop_bits(BitReader *reader, unsigned count) {
    refill(reader);
    reader->bits <<= count;
    reader->count -= count;
}

ALWAYS_INLINE Code next_code(const HuffmanTable *table, const BitReader *reader) {
    Code code = table->short_codes[reader->bits >> (64 - LOOKAHEAD)];
    return LIKELY(code.length) ? code : find_code(table->source, reader->bits);
}

/* An AC symbol is a run of zeros and the size of the value after them. Without a value, it is 16 zeros or the end. */
ALWAYS_INLINE unsigned advance_of(unsigned symbol) { return symbol & 15 || symbol == 0xF0 ? symbol / 16 + 1 : ENDS_BLOCK; }

/* Adds a block's DC difference to `dc`. Both functions return false at bits that are no code. */
ALWAYS_INLINE bool read_dc(const HuffmanTable *table, BitReader *reader, int64_t *dc) {
    Code code = next_code(table, reader);
    if (!code.length || code.symbol >= DC_SIZES) return false;
    refill(reader);
    int64_t value = (int64_t)(reader->bits << code.length >> 1 >> (63 - code.symbol)), range = 1 << code.symbol;
    *dc += 2 * value < range ? value - (range - 1) : value;
    reader->bits <<= code.length + code.symbol;
    reader->count -= code.length + code.symbol;
    return true;
}

ALWAYS_INLINE bool skip_ac(const HuffmanTable *table, BitReader *reader) {
    for (unsigned done = 1; done < DCTSIZE2;) {
        size_t stride = reader->bits >> (64 - LOOKAHEAD);
        /* A full block has no code for its end, so the later codes of a stride that fills it are the next block's. */
        if (LIKELY(!((done + table->stride_advances[stride]) & DCTSIZE2))) {
            done += table->stride_advances[stride];
            drop_bits(reader, table->stride_bits[stride]);
        } else {
            Code code = next_code(table, reader);
            if (!code.length) return false;
            done += advance_of(code.symbol);
            drop_bits(reader, code.length + (code.symbol & 15u));
        }
    }
    return true;
}

#endif
