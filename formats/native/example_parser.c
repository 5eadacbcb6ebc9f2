/* A record is read in two passes. The first finds each wanted feature's last map entry, in the record's order, which
   varies. The second decodes them in the columns' order, where the processor can predict what comes next.

   It accepts what protobuf accepts, so features that nobody asked for are checked too. It only says that a record is
   bad; Python reads that record again to say why. */
#include "example.h"
#include "wire.h"

enum { KEY = TAG(1, DELIMITED), VALUE = TAG(2, DELIMITED), FIRST_FIELD = TAG(1, DELIMITED) };

/* Appends the values of a BytesList, FloatList or Int64List, or only checks them if `values` is NULL. */
static bool read_list(Span list, Kind kind, Vector *values) {
    for (Field field; list.start < list.end;) {
        if (!read_field(&list, &field)) return false;
        bool read = true;
        if (kind == INT64 && (field.tag == FIRST_FIELD || field.tag == TAG(1, VARINT))) {
            read = read_packed_varints(field.body, values);
        } else if (kind == FLOAT && (field.tag == FIRST_FIELD || field.tag == TAG(1, FIXED32))) {
            size_t size = span_size(field.body);
            read = size % 4 == 0 && (!values || vector_append(values, field.body.start, size));
        } else if (kind == BYTES && field.tag == FIRST_FIELD && values) {
            read = vector_append(values, &field.body, sizeof(Span));
        }
        if (!read) return false;
    }
    return true;
}

/* Sets `kind` to that of the entry's Feature, and appends its values if they are of the `wanted` kind. */
static bool read_entry_value(Span entry, Kind wanted, Vector *values, Kind *kind) {
    size_t size_before = values ? values->size : 0;
    *kind = NO_KIND;
    for (Field feature, list; entry.start < entry.end;) {
        if (!read_field(&entry, &feature)) return false;
        while (feature.tag == VALUE && feature.body.start < feature.body.end) {
            if (!read_field(&feature.body, &list)) return false;
            if ((list.tag & 7) != DELIMITED || list.tag >> 3 > INT64) continue;
            /* Lists of one kind are joined, and another kind replaces them. */
            if (values && (Kind)(list.tag >> 3) != *kind) values->size = size_before;
            *kind = (Kind)(list.tag >> 3);
            if (!read_list(list.body, *kind, *kind == wanted ? values : NULL)) return false;
        }
    }
    return true;
}

static bool check_entry_value(Span entry) {
    Kind kind;
    return read_entry_value(entry, NO_KIND, NULL, &kind);
}

/* The first eight bytes of `name`, filled up with zeros. Memory may be read up to `limit`. */
ALWAYS_INLINE uint64_t head_of(Span name, const uint8_t *limit) {
    size_t size = span_size(name) < 8 ? span_size(name) : 8;
    if (LIKELY(size && limit - name.start >= 8)) return load64(name.start) & UINT64_MAX >> (64 - 8 * size);
    uint64_t head = 0;
    for (size_t i = 0; i < size; i++) head |= (uint64_t)name.start[i] << 8 * i;
    return head;
}

/* The table's cell for `name`: it holds that column, or is empty. */
ALWAYS_INLINE Column **cell_of(const Parser *parser, Span name, uint64_t head) {
    const uint64_t odd = UINT64_C(0x9E3779B97F4A7C15);
    size_t size = span_size(name);
    uint64_t hash = head * odd;
    for (size_t done = 8; done < size; done += 8) {
        hash = (hash ^ hash >> 32 ^ load64(size - done >= 8 ? name.start + done : name.end - 8)) * odd;
    }
    size_t mask = ((size_t)1 << parser->table_bits) - 1;
    for (size_t cell = (size_t)(hash >> (64 - parser->table_bits));; cell = (cell + 1) & mask) {
        const Column *column = parser->table[cell];
        if (!column || LIKELY(column->name_head == head && span_size(column->name) == size &&
                              (size <= 8 || memcmp(column->name.start, name.start, size) == 0))) {
            return &parser->table[cell];
        }
    }
}

bool index_column(Parser *parser, Column *column) {
    column->name_head = head_of(column->name, column->name.end);
    Column **cell = cell_of(parser, column->name, column->name_head);
    if (*cell) return false;
    *cell = column;
    return true;
}

ALWAYS_INLINE bool note_entry(const Parser *parser, Span key, Span fields) {
    Column *column = *cell_of(parser, key, head_of(key, fields.end));
    if (!column) return is_utf8(key) && check_entry_value(fields);
    if (column->found.start && !check_entry_value(column->found)) return false;
    column->found = fields;
    return true;
}

/* For any entry but a key and then one value. */
static bool note_unusual_entry(const Parser *parser, Span entry) {
    Span key = {entry.start, entry.start}, rest = entry;
    bool has_unknown_field = false;
    for (Field field; rest.start < rest.end;) {
        if (!read_field(&rest, &field)) return false;
        if (field.tag == KEY) {
            key = field.body;
            if (!is_utf8(key)) return false;
        }
        has_unknown_field |= field.tag != KEY && field.tag != VALUE;
    }
    /* Protobuf keeps such an entry out of the map. */
    return has_unknown_field ? check_entry_value(entry) : note_entry(parser, key, entry);
}

static bool note_features(const Parser *parser, Span features) {
    for (Field entry, key, value; features.start < features.end;) {
        if (!read_field(&features, &entry)) return false;
        if (entry.tag != FIRST_FIELD) continue;
        Span rest = entry.body;
        if (LIKELY(read_field(&rest, &key) && key.tag == KEY)) {
            Span after_key = rest;
            if (LIKELY(read_field(&rest, &value) && value.tag == VALUE && rest.start == rest.end)) {
                if (!note_entry(parser, key.body, after_key)) return false;
                continue;
            }
        }
        if (!note_unusual_entry(parser, entry.body)) return false;
    }
    return true;
}

/* Reads one number as writers encode it: the tags and lengths of a value, a list and a packed run, then 1 to 8 bytes.
   False for any other encoding. */
ALWAYS_INLINE bool read_plain_scalar(const Column *column, size_t row) {
    Span fields = column->found;
    if (!fields.start) return false;
    uint64_t size = span_size(fields) - 6;
    if (size - 1 >= 8) return false;
    uint64_t list_tag = TAG(column->kind, DELIMITED);
    uint64_t tags = VALUE | list_tag << 16 | (uint64_t)FIRST_FIELD << 32;
    uint64_t lengths = (size + 4) << 8 | (size + 2) << 24 | size << 40;
    /* These loads reach back, never forward: the entry's own tag and length come before `fields`. */
    if (load64(fields.start - 2) >> 16 != (tags | lengths)) return false;
    uint64_t word = load64(fields.end - 8) >> (64 - 8 * size);
    if (column->kind == FLOAT) {
        memcpy(column->scalars + 4 * row, &word, 4);
        return size == 4;
    }
    uint64_t value = varint_in_word(word);
    memcpy(column->scalars + 8 * row, &value, 8);
    return (word & HIGH_BITS) == HIGH_BITS >> 8 >> (64 - 8 * size);
}

static bool read_column(Column *column, size_t row) {
    Vector *values = &column->values;
    size_t size_before = values->size, width = value_bytes(column->kind);
    Kind wanted = column->kind == TEXT ? BYTES : column->kind, kind = NO_KIND;
    if (column->found.start && !read_entry_value(column->found, wanted, values, &kind)) return false;
    if (kind == NO_KIND && column->fallback.start && !read_entry_value(column->fallback, wanted, values, &kind)) {
        return false;
    }
    if (kind != wanted && (kind != NO_KIND || column->count != ANY_COUNT)) return false;
    for (size_t at = size_before; column->kind == TEXT && at < values->size; at += sizeof(Span)) {
        if (!is_utf8(*(Span *)(values->bytes + at))) return false;
    }
    if (column->count == ANY_COUNT) {
        int64_t offset = (int64_t)(values->size / width);
        return vector_append(&column->offsets, &offset, sizeof offset);
    }
    if ((values->size - size_before) / width != (uint64_t)column->count) return false;
    if (column->scalars) {
        memcpy(column->scalars + width * row, values->bytes, width);
        values->size = 0;
    }
    return true;
}

static bool parse_record(Parser *parser, Span record, size_t row) {
    for (Field field; record.start < record.end;) {
        if (!read_field(&record, &field)) return false;
        if (field.tag == FIRST_FIELD && !note_features(parser, field.body)) return false;
    }
    for (Column *column = parser->columns, *end = column + parser->column_count; column < end; column++) {
        if (!(column->scalars && LIKELY(read_plain_scalar(column, row))) && !read_column(column, row)) return false;
        column->found.start = NULL;
    }
    return true;
}

static void keep_rows(Column *column, size_t rows) {
    if (column->scalars) return;
    size_t kept = rows * (size_t)column->count;
    if (column->count == ANY_COUNT) {
        kept = (size_t)((int64_t *)column->offsets.bytes)[rows];
        column->offsets.size = (rows + 1) * sizeof(int64_t);
    }
    column->values.size = kept * value_bytes(column->kind);
}

size_t parse_records(Parser *parser, const Span *records, size_t count) {
    size_t row = 0;
    for (; row < count; row++) {
        /* After a shuffle the records lie anywhere in memory. */
        Span ahead = records[row + 2 < count ? row + 2 : row];
        for (size_t at = 0; at < span_size(ahead) && at < 1024; at += 64) PREFETCH(ahead.start + at);
        if (!parse_record(parser, records[row], row)) break;
    }
    for (size_t i = 0; i < parser->column_count; i++) keep_rows(&parser->columns[i], row);
    return row;
}
