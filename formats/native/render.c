/* Takes each resized row, while it is in the processor's cache, to its place in the result. */
#include "render.h"

/* Each has room for one row of all channels, but `planes`, which holds a whole picture whose colours are adjusted. */
typedef struct {
    uint8_t *pixels, *by_channel, *planes;
    float *scales, *shifts, *floats;
} Scratch;

/* The nearest float16, and of two the even one. */
static uint16_t half_of(float number) {
    uint32_t bits = load32((const uint8_t *)&number), sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (size >= (127 + 16) << 23) return (uint16_t)(sign | 0x7C00);
    if (size >= (127 - 14) << 23) return (uint16_t)(sign | (size - ((127 - 15) << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
    /* The last bit of a float near 0.5 is worth as much as that of these smallest halves, so adding rounds them. */
    float sum = (sign ? -number : number) + 0.5f;
    return (uint16_t)(sign | (load32((const uint8_t *)&sum) & 0x7FF));
}

#if defined(AVX2)
AVX2 static size_t halves_by_avx2(const float *floats, size_t count, uint16_t *out) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        _mm_storeu_si128((__m128i *)(out + i), _mm256_cvtps_ph(_mm256_loadu_ps(floats + i), _MM_FROUND_TO_NEAREST_INT));
    }
    return i;
}
#endif

ALWAYS_INLINE void normalize(const uint8_t *restrict values, size_t count, const float *restrict scales,
                             const float *restrict shifts, float *restrict out) {
    for (size_t i = 0; i < count; i++) out[i] = (float)values[i] * scales[i] + shifts[i];
}

/* Stores `count` values, which begin at `column` of the scales and shifts, from item `place` of the result on. */
ALWAYS_INLINE void store(const Rendering *rendering, const Scratch *scratch, const uint8_t *values, size_t count,
                         size_t column, size_t place) {
    void *out = rendering->out + place * rendering->item_size;
    if (rendering->item_size == 1) {
        if (out != values) memcpy(out, values, count);
        return;
    }
    float *floats = rendering->item_size == sizeof(float) ? out : scratch->floats;
    normalize(values, count, scratch->scales + column, scratch->shifts + column, floats);
    if (floats == out) return;
    size_t i = 0;
#if defined(AVX2)
    if (rendering->use_vectors) i = halves_by_avx2(floats, count, out);
#endif
    for (; i < count; i++) ((uint16_t *)out)[i] = half_of(floats[i]);
}

/* Both have a loop for three channels, of which the compiler can make vectors. */
ALWAYS_INLINE void split_channels(const uint8_t *restrict pixels, size_t width, size_t channels,
                                  uint8_t *restrict planes, size_t apart) {
    if (channels == 3) {
        for (size_t x = 0; x < width; x++) {
            for (size_t c = 0; c < 3; c++) planes[c * apart + x] = pixels[3 * x + c];
        }
        return;
    }
    for (size_t c = 0; c < channels; c++) {
        for (size_t x = 0; x < width; x++) planes[c * apart + x] = pixels[channels * x + c];
    }
}

ALWAYS_INLINE void join_channels(const uint8_t *restrict planes, size_t apart, size_t width, size_t channels,
                                 uint8_t *restrict pixels) {
    if (channels == 3) {
        for (size_t x = 0; x < width; x++) {
            for (size_t c = 0; c < 3; c++) pixels[3 * x + c] = planes[c * apart + x];
        }
        return;
    }
    for (size_t c = 0; c < channels; c++) {
        for (size_t x = 0; x < width; x++) pixels[channels * x + c] = planes[c * apart + x];
    }
}

ALWAYS_INLINE void render_rows(const Rendering *rendering, const Resizer *resizer, const Scratch *scratch) {
    size_t height = resizer->down.outputs, width = resizer->across.outputs, channels = rendering->channels;
    size_t size = height * width, row_size = width * channels;
    for (size_t y = 0; scratch->planes && y < height; y++) {
        split_channels(resized_row(resizer, y, scratch->pixels), width, channels, scratch->planes + y * width, size);
    }
    if (scratch->planes) adjust_colours(rendering, scratch->planes, size);
    for (size_t y = 0; y < height; y++) {
        if (rendering->channels_first) {
            uint8_t *planes = scratch->planes ? scratch->planes + y * width : scratch->by_channel;
            size_t apart = scratch->planes ? size : width;
            if (!scratch->planes) split_channels(resized_row(resizer, y, scratch->pixels), width, channels, planes, apart);
            for (size_t c = 0; c < channels; c++) {
                store(rendering, scratch, planes + c * apart, width, c * width, c * size + y * width);
            }
        } else {
            uint8_t *room = rendering->item_size == 1 ? rendering->out + y * row_size : scratch->pixels;
            if (scratch->planes) join_channels(scratch->planes + y * width, size, width, channels, room);
            store(rendering, scratch, scratch->planes ? room : resized_row(resizer, y, room), row_size, 0, y * row_size);
        }
    }
}

#if defined(AVX2)
AVX2 static void render_by_avx2(const Rendering *rendering, const Resizer *resizer, const Scratch *scratch) {
    render_rows(rendering, resizer, scratch);
}
#endif

static void render_with(const Rendering *rendering, const Resizer *resizer, const Scratch *scratch) {
    size_t width = resizer->across.outputs, channels = rendering->channels;
    for (size_t c = 0; rendering->item_size > 1 && c < channels; c++) {
        for (size_t x = 0; x < width; x++) {
            size_t column = rendering->channels_first ? c * width + x : x * channels + c;
            scratch->scales[column] = rendering->scales[c];
            scratch->shifts[column] = rendering->shifts[c];
        }
    }
#if defined(AVX2)
    if (rendering->use_vectors) {
        render_by_avx2(rendering, resizer, scratch);
        return;
    }
#endif
    render_rows(rendering, resizer, scratch);
}

bool render(const Rendering *rendering, const uint8_t *corner, size_t stride) {
    size_t row_size = (size_t)rendering->across.count * rendering->channels, floats = row_size * sizeof(float);
    Scratch scratch = {
        .pixels = malloc(row_size),
        .by_channel = malloc(row_size),
        .planes = rendering->num_adjustments ? malloc((size_t)rendering->down.count * row_size) : NULL,
        .scales = malloc(floats),
        .shifts = malloc(floats),
        .floats = malloc(floats),
    };
    Resizer resizer;
    bool ready = resizer_open(&resizer, rendering, corner, stride) && scratch.pixels && scratch.by_channel &&
                 (scratch.planes || !rendering->num_adjustments) && scratch.scales && scratch.shifts && scratch.floats;
    if (ready) render_with(rendering, &resizer, &scratch);
    resizer_close(&resizer);
    void *held[] = {scratch.pixels, scratch.by_channel, scratch.planes, scratch.scales, scratch.shifts, scratch.floats};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
    return ready;
}
