/* Plain C helpers for looking at bytes. */
#ifndef FEEDLINE_BYTES_H
#define FEEDLINE_BYTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels need a little-endian processor. Their Python versions run everywhere."
#endif

#if defined(__GNUC__)
#define INTERNAL __attribute__((visibility("hidden")))
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define INTERNAL
#define ALWAYS_INLINE static inline
#define LIKELY(condition) (condition)
#define PREFETCH(address) ((void)(address))
#endif

#define HIGH_BITS UINT64_C(0x8080808080808080)

typedef struct {
    const uint8_t *start, *end;
} Span;

static inline size_t span_size(Span span) { return (size_t)(span.end - span.start); }

static inline uint32_t load32(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static inline uint64_t load64(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* `word` must not be zero. */
static inline unsigned lowest_set_bit(uint64_t word) {
#if defined(__GNUC__)
    return (unsigned)__builtin_ctzll(word);
#else
    unsigned bit = 0;
    while (!(word >> bit & 1)) bit++;
    return bit;
#endif
}

/* Bytes that grow, with no need of the GIL. It starts as all zeros. */
typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
    bool out_of_memory;
} Vector;

INTERNAL bool vector_grow(Vector *vector, size_t extra);

static inline bool vector_reserve(Vector *vector, size_t extra) {
    return LIKELY(vector->capacity - vector->size >= extra) || vector_grow(vector, extra);
}

static inline bool vector_append(Vector *vector, const void *bytes, size_t size) {
    if (!vector_reserve(vector, size)) return false;
    if (size) memcpy(vector->bytes + vector->size, bytes, size);
    vector->size += size;
    return true;
}

INTERNAL bool is_utf8(Span text);

INTERNAL void crc32c_set_up(void);
INTERNAL uint32_t crc32c(const uint8_t *bytes, size_t size);

#endif
