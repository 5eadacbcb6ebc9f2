/* The usual members of a tar archive, grouped into WebDataset samples. Anything else is left to tar.py. */
#include "kernels.h"

#include <unistd.h>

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
        for (; at < left && at < 8 && (uint8_t)(records.start[at] - '0') < 10; at++) {
            size = 10 * size + (records.start[at] & 15);
        }
        if (size > left || size < at + 2 || records.start[at] != ' ' || records.start[size - 1] != '\n') return false;
        Span record = {records.start + at + 1, records.start + size - 1};
        if (starts_with(record, "path=")) {
            *name = (Span){record.start + 5, record.end};
        } else if (starts_with(record, "path") || starts_with(record, "size") || starts_with(record, "GNU.")) {
            return false;
        }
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

enum { KNOWN_FIELDS = 8, LARGE_BYTES = 1 << 13, STEP_BYTES = 1 << 12 };

typedef struct {
    char *target;
    Span content;
} Hole;

typedef struct {
    PyObject *samples, *key_name;
    /* The last sample, which `samples` owns, and the names of its first fields. The next most likely has the same. */
    PyObject *sample, *fields[KNOWN_FIELDS];
    Vector name, key, ends;
    uint64_t bytes, max_bytes, max_fields;
    Span open_key;
    /* If set, large contents are not in the data. Each gets a `Hole` here, and is read later. */
    Vector *holes;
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
    bool begun = sample && PyDict_SetItem(sample, group->key_name, key) == 0 &&
                 PyList_Append(group->samples, sample) == 0 &&
                 vector_append(&group->key, group->name.bytes, key_size) &&
                 vector_append(&group->ends, &(int64_t){0}, 8);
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
    if (!field) return false;
    if (goes_on ? PyDict_Contains(group->sample, field) : !PyUnicode_Compare(field, group->key_name)) return false;
    if (!goes_on && !begin_sample(group, key_size)) return false;
    bool later = group->holes && size >= LARGE_BYTES;
    PyObject *content = PyBytes_FromStringAndSize(later ? NULL : (const char *)member->content.start, (Py_ssize_t)size);
    bool added = content && PyDict_SetItem(group->sample, field, content) == 0;
    if (added && later) {
        added = vector_append(group->holes, &(Hole){PyBytes_AsString(content), member->content}, sizeof(Hole));
    }
    Py_XDECREF(content);
    group->bytes += size;
    memcpy(group->ends.bytes + group->ends.size - 8, &member->end, 8);
    return added;
}

static PyObject *group_samples(Span data, Grouping group) {
    group.samples = PyList_New(0);
    group.key_name = PyUnicode_InternFromString("__key__");
    Span rest = data;
    for (Member member; group.samples && group.key_name && take_member(&rest, &member);) {
        member.end = rest.start - data.start;
        if (!add_member(&group, &member)) break;
    }
    if (group.name.out_of_memory || group.key.out_of_memory || group.ends.out_of_memory) PyErr_NoMemory();
    if (group.holes && group.holes->out_of_memory) PyErr_NoMemory();
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("ON", group.samples, bytearray_of(&group.ends));
    for (size_t i = 0; i < KNOWN_FIELDS; i++) Py_XDECREF(group.fields[i]);
    Py_XDECREF(group.samples);
    Py_XDECREF(group.key_name);
    free(group.name.bytes);
    free(group.key.bytes);
    free(group.ends.bytes);
    return result;
}

KERNEL(split_tar_samples) {
    Py_buffer data, open_key;
    unsigned long long max_bytes, max_fields;
    if (!PyArg_ParseTuple(args, "y*y*KK", &data, &open_key, &max_bytes, &max_fields)) return NULL;
    Grouping group = {.max_bytes = max_bytes, .max_fields = max_fields, .open_key = span_of(&open_key)};
    PyObject *result = group_samples(span_of(&data), group);
    RELEASE_BUFFERS(&data, &open_key);
    return result;
}

static bool read_exactly(int descriptor, void *target, size_t size, int64_t offset) {
    return pread(descriptor, target, size, (off_t)offset) == (ssize_t)size;
}

/* Reads whole entries to their places in `data`, all but the contents of large files. Returns where they end. */
static size_t read_around_contents(int descriptor, int64_t offset, uint8_t *data, size_t size) {
    size_t whole = 0, loaded = 0;
    while (size - whole >= BLOCK) {
        size_t needed = whole + BLOCK, end = 0;
        if (needed <= loaded) {
            int64_t content = octal(data + whole + 124, 12);
            if (content < 0 || (uint64_t)content > size) break;
            end = needed + ((size_t)content + BLOCK - 1) / BLOCK * BLOCK;
            if (end > size) break;
            if (content < LARGE_BYTES || data[whole + 156] == 'x' || data[whole + 156] == 'L') needed = end;
        }
        if (needed > loaded) {
            size_t stop = size - needed < STEP_BYTES ? size : needed + STEP_BYTES;
            if (!read_exactly(descriptor, data + loaded, stop - loaded, offset + (int64_t)loaded)) return 0;
            loaded = stop;
        } else if ((whole = end) > loaded) {
            loaded = whole;
        }
    }
    return whole;
}

KERNEL(read_tar_samples) {
    int descriptor;
    long long offset, size;
    unsigned long long max_bytes, max_fields;
    if (!PyArg_ParseTuple(args, "iLLKK", &descriptor, &offset, &size, &max_bytes, &max_fields)) return NULL;
    if (offset < 0 || offset > INT64_MAX / 2 || size < 0 || size > 1 << 30) {
        return PyErr_Format(PyExc_ValueError, "the offset or the size is out of range");
    }
    /* Only the pages that hold headers are ever touched. */
    uint8_t *data = malloc((size_t)size + 1);
    if (!data) return PyErr_NoMemory();
    size_t whole;
    Py_BEGIN_ALLOW_THREADS
    whole = read_around_contents(descriptor, offset, data, (size_t)size);
    Py_END_ALLOW_THREADS
    Vector holes = {0};
    Grouping group = {.max_bytes = max_bytes, .max_fields = max_fields, .open_key = {data, data}, .holes = &holes};
    PyObject *result = group_samples((Span){data, data + whole}, group);
    bool filled = true;
    /* No other thread can reach these objects yet. */
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; result && filled && i < holes.size / sizeof(Hole); i++) {
        Hole hole = ((Hole *)holes.bytes)[i];
        filled = read_exactly(descriptor, hole.target, span_size(hole.content), offset + (hole.content.start - data));
    }
    Py_END_ALLOW_THREADS
    if (!filled) {
        Py_DECREF(result);
        result = group_samples((Span){data, data}, group);
    }
    free(holes.bytes);
    free(data);
    return result;
}
