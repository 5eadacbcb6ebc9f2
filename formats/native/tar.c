/* The usual members of a tar archive, grouped into WebDataset samples. Anything else is left to tar.py. */
#include "kernels.h"

enum { BLOCK = 512, NAME_BYTES = 100, FOLDER_AT = 345, FOLDER_BYTES = 155, MOST_EXTENSION_BYTES = 1 << 20 };

typedef struct {
    /* Its name is `folder`, a slash if there is one, and `name`. */
    Span folder, name, content;
    int64_t end;
} Member;

static Span until_zero(const uint8_t *start, size_t size) {
    const uint8_t *zero = memchr(start, 0, size);
    return (Span){start, zero ? zero : start + size};
}

static bool starts_with(Span text, const char *prefix) {
    return span_size(text) >= strlen(prefix) && !memcmp(text.start, prefix, strlen(prefix));
}

/* Digits that are followed by a zero, perhaps after spaces, or by the field's end. Otherwise -1. */
static int64_t octal(const uint8_t *field, size_t size) {
    int64_t value = 0;
    size_t at = 0;
    while (at < size && (field[at] & 0xF8) == '0') value = 8 * value + (field[at++] & 7);
    if (!at) return -1;
    while (at < size && field[at] == ' ') at++;
    return at == size || !field[at] ? value : -1;
}

/* Takes one sound header and its padded content from `rest`. */
static const uint8_t *take_entry(Span *rest, Span *content) {
    if (span_size(*rest) < BLOCK) return NULL;
    const uint8_t *header = rest->start;
    uint32_t sum = 8 * ' ';
    for (size_t i = 0; i < BLOCK; i++) sum += header[i];
    for (size_t i = 148; i < 156; i++) sum -= header[i];
    int64_t size = octal(header + 124, 12), padded = (size + BLOCK - 1) / BLOCK * BLOCK;
    if (octal(header + 148, 8) != sum || size < 0 || (uint64_t)padded > span_size(*rest) - BLOCK) return NULL;
    *content = (Span){header + BLOCK, header + BLOCK + size};
    rest->start += BLOCK + padded;
    return header;
}

/* False if the records are malformed, or change more than the name. */
static bool read_pax(Span records, Span *name) {
    while (records.start < records.end) {
        size_t size = 0, at = 0, left = span_size(records);
        while (at < left && at < 8 && (uint8_t)(records.start[at] - '0') < 10) size = 10 * size + (records.start[at++] & 15);
        if (size > left || size < at + 2 || records.start[at] != ' ' || records.start[size - 1] != '\n') return false;
        Span record = {records.start + at + 1, records.start + size - 1};
        if (starts_with(record, "path=")) *name = (Span){record.start + 5, record.end};
        else if (starts_with(record, "path") || starts_with(record, "size") || starts_with(record, "GNU.")) return false;
        records.start += size;
    }
    return true;
}

static bool take_member(Span *rest, Member *member) {
    Span none = {rest->start, rest->start};
    member->folder = member->name = none;
    const uint8_t *header = take_entry(rest, &member->content);
    if (header && (header[156] == 'x' || header[156] == 'L')) {
        if (span_size(member->content) > MOST_EXTENSION_BYTES) return false;
        if (header[156] == 'L') member->name = until_zero(member->content.start, span_size(member->content));
        else if (!read_pax(member->content, &member->name)) return false;
        header = take_entry(rest, &member->content);
    }
    if (!header || (header[156] != '0' && header[156])) return false;
    if (!span_size(member->name)) {
        member->name = until_zero(header, NAME_BYTES);
        if (!memcmp(header + 257, "ustar", 6)) member->folder = until_zero(header + FOLDER_AT, FOLDER_BYTES);
    }
    return true;
}

/* Writes the key and then the field to `text`, and gives the key's size: 0 if the name is not a usual one. */
static size_t split_name(const Member *member, Vector *text) {
    text->size = 0;
    size_t folder_size = span_size(member->folder);
    if (!vector_append(text, member->folder.start, folder_size) || !vector_append(text, "/", folder_size > 0) ||
        !vector_append(text, member->name.start, span_size(member->name)) || !text->size) {
        return 0;
    }
    uint8_t *name = text->bytes;
    size_t base = text->size;
    while (base && name[base - 1] != '/') base--;
    const uint8_t *dot = memchr(name + base, '.', text->size - base);
    if (!dot || dot == name + base || (name[0] == '_' && name[1] == '_')) return 0;
    for (size_t at = (size_t)(dot - name); at < text->size; at++) {
        if (name[at] > 127) return 0;
        if ((uint8_t)(name[at] - 'A') < 26) name[at] |= 0x20;
    }
    return (size_t)(dot - name);
}

enum { KNOWN_FIELDS = 8 };

typedef struct {
    PyObject *samples, *key_name;
    /* The last sample, which `samples` owns, and the names of its first fields. The next most likely has the same. */
    PyObject *sample, *fields[KNOWN_FIELDS];
    Vector name, key, ends;
    uint64_t bytes, max_bytes, max_fields;
    Span open_key;
} Grouping;

static PyObject *field_name(Grouping *group, size_t number, const char *start, Py_ssize_t size) {
    PyObject **known = &group->fields[number % KNOWN_FIELDS];
    Py_ssize_t known_size = 0;
    const char *text = *known ? PyUnicode_AsUTF8AndSize(*known, &known_size) : NULL;
    if (!text || known_size != size || memcmp(text, start, (size_t)size)) {
        Py_XDECREF(*known);
        *known = PyUnicode_FromStringAndSize(start, size);
    }
    return *known;
}

static bool begin_sample(Grouping *group, size_t key_size) {
    PyObject *key = PyUnicode_DecodeUTF8((const char *)group->name.bytes, (Py_ssize_t)key_size, "surrogateescape");
    PyObject *sample = key ? PyDict_New() : NULL;
    group->key.size = group->bytes = 0;
    bool begun = sample && PyDict_SetItem(sample, group->key_name, key) == 0 && PyList_Append(group->samples, sample) == 0 &&
                 vector_append(&group->key, group->name.bytes, key_size) && vector_append(&group->ends, &(int64_t){0}, 8);
    group->sample = sample;
    Py_XDECREF(key);
    Py_XDECREF(sample);
    return begun;
}

/* False if the member is left to the caller, or on an error. */
static bool add_member(Grouping *group, const Member *member) {
    size_t key_size = split_name(member, &group->name), size = span_size(member->content);
    if (!key_size) return false;
    Span last = group->sample ? (Span){group->key.bytes, group->key.bytes + group->key.size} : group->open_key;
    bool goes_on = key_size == span_size(last) && !memcmp(group->name.bytes, last.start, key_size);
    if (goes_on && !group->sample) return false;
    size_t count = goes_on ? (size_t)PyDict_Size(group->sample) : 1;
    if (size + (goes_on ? group->bytes : 0) > group->max_bytes || count > group->max_fields) return false;
    const char *start = (const char *)group->name.bytes + key_size + 1;
    PyObject *field = field_name(group, count, start, (Py_ssize_t)(group->name.size - key_size - 1));
    if (!field || (goes_on ? PyDict_Contains(group->sample, field) : !PyUnicode_Compare(field, group->key_name))) return false;
    if (!goes_on && !begin_sample(group, key_size)) return false;
    PyObject *content = PyBytes_FromStringAndSize((const char *)member->content.start, (Py_ssize_t)size);
    bool added = content && PyDict_SetItem(group->sample, field, content) == 0;
    Py_XDECREF(content);
    group->bytes += size;
    memcpy(group->ends.bytes + group->ends.size - 8, &member->end, 8);
    return added;
}

KERNEL(split_tar_samples) {
    Py_buffer data, open_key;
    unsigned long long max_bytes, max_fields;
    if (!PyArg_ParseTuple(args, "y*y*KK", &data, &open_key, &max_bytes, &max_fields)) return NULL;
    Grouping group = {.max_bytes = max_bytes, .max_fields = max_fields, .open_key = span_of(&open_key)};
    group.samples = PyList_New(0);
    group.key_name = PyUnicode_InternFromString("__key__");
    Span rest = span_of(&data);
    for (Member member; group.samples && group.key_name && take_member(&rest, &member);) {
        member.end = rest.start - span_of(&data).start;
        if (!add_member(&group, &member)) break;
    }
    if (group.name.out_of_memory || group.key.out_of_memory || group.ends.out_of_memory) PyErr_NoMemory();
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("ON", group.samples, bytearray_of(&group.ends));
    for (size_t i = 0; i < KNOWN_FIELDS; i++) Py_XDECREF(group.fields[i]);
    Py_XDECREF(group.samples);
    Py_XDECREF(group.key_name);
    free(group.name.bytes);
    free(group.key.bytes);
    free(group.ends.bytes);
    RELEASE_BUFFERS(&data, &open_key);
    return result;
}
