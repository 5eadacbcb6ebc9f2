/* Records that each follow a 32-bit length, as inside a RecordIO chunk. */
#include "kernels.h"

enum { PREFIX_BYTES = 4 };

KERNEL(split_prefixed) {
    Py_buffer data;
    unsigned long long max_bytes;
    if (!PyArg_ParseTuple(args, "y*K", &data, &max_bytes)) return NULL;
    Vector payloads = {0};
    Span rest = span_of(&data);
    while (span_size(rest) >= PREFIX_BYTES) {
        size_t length = load32(rest.start);
        if (length > max_bytes || length > span_size(rest) - PREFIX_BYTES) break;
        Span payload = {rest.start + PREFIX_BYTES, rest.start + PREFIX_BYTES + length};
        if (!vector_append(&payloads, &payload, sizeof payload)) break;
        rest.start = payload.end;
    }
    PyObject *records = payloads.out_of_memory ? PyErr_NoMemory() : strings_of(&payloads, false);
    PyObject *result = records ? Py_BuildValue("Nn", records, data.len - (Py_ssize_t)span_size(rest)) : NULL;
    free(payloads.bytes);
    PyBuffer_Release(&data);
    return result;
}
