/* The Castagnoli CRC, by the processor's own instruction where it has one. */
#include "kernels.h"

typedef uint32_t (*Checksum)(const uint8_t *bytes, size_t size);

/* tables[k][b] is the remainder of byte b followed by k zero bytes, so that eight bytes go in one step. */
static uint32_t tables[8][256];

static uint32_t by_tables(const uint8_t *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (; size >= 8; bytes += 8, size -= 8) {
        uint64_t word = load64(bytes) ^ crc;
        crc = 0;
        for (int k = 0; k < 8; k++) crc ^= tables[7 - k][word >> 8 * k & 0xFF];
    }
    for (; size; bytes++, size--) crc = crc >> 8 ^ tables[0][(crc ^ *bytes) & 0xFF];
    return ~crc;
}

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>

__attribute__((target("sse4.2"))) static uint32_t by_instruction(const uint8_t *bytes, size_t size) {
    uint64_t crc = UINT32_MAX;
    for (; size >= 8; bytes += 8, size -= 8) crc = _mm_crc32_u64(crc, load64(bytes));
    for (; size; bytes++, size--) crc = _mm_crc32_u8((uint32_t)crc, *bytes);
    return ~(uint32_t)crc;
}

static Checksum fastest(void) { return __builtin_cpu_supports("sse4.2") ? by_instruction : by_tables; }

#elif defined(__GNUC__) && defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))

/* Assembly, because GCC and Clang disagree on how one function turns the intrinsics on. */
static uint32_t by_instruction(const uint8_t *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (; size >= 8; bytes += 8, size -= 8) {
        __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(load64(bytes)));
    }
    for (; size; bytes++, size--) {
        __asm__(".arch_extension crc\n\tcrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"((uint32_t)*bytes));
    }
    return ~crc;
}

#if defined(__APPLE__)
static Checksum fastest(void) { return by_instruction; }
#else
#include <sys/auxv.h>
static Checksum fastest(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32 ? by_instruction : by_tables; }
#endif

#else
static Checksum fastest(void) { return by_tables; }
#endif

static Checksum chosen = by_tables;

void crc32c_set_up(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
            tables[k][byte] = crc;
        }
    }
    chosen = fastest();
}

uint32_t crc32c(const uint8_t *bytes, size_t size) { return chosen(bytes, size); }

static PyObject *checksum_of_argument(PyObject *args, Checksum checksum) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    PyThreadState *thread = release_gil_for((size_t)data.len);
    uint32_t crc = checksum(data.buf, (size_t)data.len);
    regain_gil(thread);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

KERNEL(crc32c) { return checksum_of_argument(args, chosen); }

KERNEL(crc32c_portable) { return checksum_of_argument(args, by_tables); }
