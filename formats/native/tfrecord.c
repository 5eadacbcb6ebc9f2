/* TFRecord framing: a length, its checksum, the payload, its checksum. */
#include "kernels.h"

enum { LENGTH_BYTES = 8, HEADER_BYTES = 12, FRAME_BYTES = 16 };

/* As `Stop` in kernels/codes.py. */
typedef enum { INCOMPLETE, BAD_LENGTH, BAD_PAYLOAD, TOO_LONG } Stop;

static uint32_t masked_crc(const uint8_t *bytes, size_t size) {
    uint32_t crc = crc32c(bytes, size);
    return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

static Stop find_records(Span data, uint64_t max_bytes, Vector *ends) {
    for (Span rest = data; span_size(rest) >= HEADER_BYTES;) {
        if (masked_crc(rest.start, LENGTH_BYTES) != load32(rest.start + LENGTH_BYTES)) return BAD_LENGTH;
        uint64_t length = load64(rest.start);
        if (length > max_bytes) return TOO_LONG;
        if (span_size(rest) < FRAME_BYTES || length > span_size(rest) - FRAME_BYTES) break;
        Span payload = {rest.start + HEADER_BYTES, rest.start + HEADER_BYTES + length};
        if (masked_crc(payload.start, (size_t)length) != load32(payload.end)) return BAD_PAYLOAD;
        rest.start += FRAME_BYTES + length;
        int64_t end = rest.start - data.start;
        if (!vector_append(ends, &end, sizeof end)) break;
    }
    return INCOMPLETE;
}

KERNEL(split_tfrecords) {
    Py_buffer data;
    unsigned long long max_bytes;
    if (!PyArg_ParseTuple(args, "y*K", &data, &max_bytes)) return NULL;
    Vector ends = {0};
    PyThreadState *thread = release_gil_for((size_t)data.len);
    Stop stop = find_records(span_of(&data), max_bytes, &ends);
    regain_gil(thread);

    PyObject *result = ends.out_of_memory ? PyErr_NoMemory() : Py_BuildValue("Ni", bytearray_of(&ends), (int)stop);
    free(ends.bytes);
    PyBuffer_Release(&data);
    return result;
}

KERNEL(frame_tfrecord) {
    Py_buffer payload;
    if (!PyArg_ParseTuple(args, "y*", &payload)) return NULL;
    PyObject *framed = PyBytes_FromStringAndSize(NULL, payload.len + FRAME_BYTES);
    if (framed) {
        uint8_t *out = (uint8_t *)PyBytes_AsString(framed);
        uint64_t length = (uint64_t)payload.len;
        PyThreadState *thread = release_gil_for((size_t)length);
        memcpy(out, &length, LENGTH_BYTES);
        memcpy(out + HEADER_BYTES, span_of(&payload).start, (size_t)length);
        uint32_t length_crc = masked_crc(out, LENGTH_BYTES);
        uint32_t payload_crc = masked_crc(out + HEADER_BYTES, (size_t)length);
        memcpy(out + LENGTH_BYTES, &length_crc, sizeof length_crc);
        memcpy(out + HEADER_BYTES + length, &payload_crc, sizeof payload_crc);
        regain_gil(thread);
    }
    PyBuffer_Release(&payload);
    return framed;
}
