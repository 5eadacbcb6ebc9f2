/* Parsing tf.train.Example records into columns, with no need of the GIL. */
#ifndef FEEDLINE_EXAMPLE_H
#define FEEDLINE_EXAMPLE_H

#include "bytes.h"

/* As `Kind` in kernels/codes.py. The first three are field numbers in a Feature; TEXT is BYTES that must be UTF-8. */
typedef enum { NO_KIND, BYTES, FLOAT, INT64, TEXT } Kind;

enum { ANY_COUNT = -1 };

typedef struct {
    Span name;
    uint64_t name_head; /* its first eight bytes */
    Span found;         /* fields of this feature's map entry in the current record; starts at NULL if it has none */
    Kind kind;
    int64_t count;
    Span fallback;    /* a map entry to read in place of a missing one; starts at NULL if there is no default */
    uint8_t *scalars; /* where the rows go if this is one number a row, else NULL */
    Vector values;    /* int64, float32 or Span */
    Vector offsets;   /* int64, for ANY_COUNT */
} Column;

typedef struct {
    Column *columns;
    size_t column_count;
    Column **table; /* by the hash of the name, with linear probing */
    unsigned table_bits;
} Parser;

static inline size_t value_bytes(Kind kind) { return kind == INT64 ? 8 : kind == FLOAT ? 4 : sizeof(Span); }

/* Enters `column` in the table. False if its name is taken. */
INTERNAL bool index_column(Parser *parser, Column *column);

/* Returns how many records parsed before the first that did not. The columns then hold exactly those. */
INTERNAL size_t parse_records(Parser *parser, const Span *records, size_t count);

#endif
