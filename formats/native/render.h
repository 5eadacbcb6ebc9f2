/* Rendering a picture: resizing part of it, adjusting its colours and storing it as a model wants it.

   Nothing here touches Python or keeps any state, and all processors give the same results. kernels/images.py
   documents the arguments. */
#ifndef FEEDLINE_RENDER_H
#define FEEDLINE_RENDER_H

#include "bytes.h"

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
/* Every processor with AVX2 has F16C. */
#define AVX2 __attribute__((target("avx2,f16c")))
#define HAS_VECTORS() __builtin_cpu_supports("avx2")
#else
#define HAS_VECTORS() false
#endif

enum { MAX_SIDE = 1 << 27, MAX_UNIT = 8, MAX_CHANNELS = 4, MAX_ADJUSTMENTS = 4, MAX_AMOUNT = 1 << 20 };
enum { BRIGHTNESS, CONTRAST, SATURATION, HUE };

/* `length` pixels from `start` on are resized to `scaled`. Of those, `count` from `first` on are kept. */
typedef struct {
    long long start, length, scaled, first, count;
    int flip;
} Axis;

typedef struct {
    int kind;
    float amount;
} Adjustment;

typedef struct {
    Axis down, across;
    long long unit; /* the picture was decoded at 1 / unit of the size that the axes count in */
    size_t channels, num_adjustments, item_size;
    Adjustment adjustments[MAX_ADJUSTMENTS];
    float scales[MAX_CHANNELS], shifts[MAX_CHANNELS];
    bool channels_first, use_vectors;
    uint8_t *out;
} Rendering;

typedef struct {
    size_t first, count;
} Extent;

/* Output i is the sum over k < taps of weights[i * pitch + k] times input starts[i] + k of the extent. */
typedef struct {
    size_t inputs, outputs, taps, pitch;
    size_t *starts;
    int16_t *weights;
    bool copies, flips; /* a filter that only copies has no starts or weights */
} Filter;

typedef struct {
    const uint8_t *corner;
    size_t stride, channels;
    bool use_vectors;
    Filter down, across;
    uint8_t *row; /* the first pass's result, with room for reads that go past its end */
} Resizer;

/* The rows or columns of the decoded picture that rendering reads. */
INTERNAL Extent extent_of(const Axis *axis, long long unit);

/* `corner` is the first pixel of both extents. False if memory ran out; the resizer must be closed either way. */
INTERNAL bool resizer_open(Resizer *resizer, const Rendering *rendering, const uint8_t *corner, size_t stride);
INTERNAL void resizer_close(Resizer *resizer);
/* Row `y` of the result: in `room`, or wherever it lies already. */
INTERNAL const uint8_t *resized_row(const Resizer *resizer, size_t y, uint8_t *room);

/* `planes` holds `size` values for each channel in turn. */
INTERNAL void adjust_colours(const Rendering *rendering, uint8_t *planes, size_t size);

/* False if memory ran out. */
INTERNAL bool render(const Rendering *rendering, const uint8_t *corner, size_t stride);

/* Whether the axes lie inside a picture that was decoded to this size. */
static inline bool fits(const Rendering *rendering, long long height, long long width) {
    return rendering->down.start + rendering->down.length <= height * rendering->unit &&
           rendering->across.start + rendering->across.length <= width * rendering->unit;
}

#endif
