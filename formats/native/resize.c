/* Resizing part of an image with a triangle filter, which widens when it shrinks so that nothing aliases.

   The sums are of integers, so all processors give the same pixels. */
#include "render.h"

enum { WEIGHT_BITS = 14, WHOLE = 1 << WEIGHT_BITS };
/* Vector loops take this many taps at once, and read this many bytes for them. */
enum { TAP_GROUP = 4, GROUP_BYTES = TAP_GROUP * MAX_CHANNELS };

/* Positions count in steps of 1 / (2 * scaled * unit) of an input pixel, which makes them all whole. */
typedef struct {
    int64_t first, end, pixel, reach, taps;
} Triangle;

static Triangle triangle_of(const Axis *axis, int64_t unit) {
    int64_t first = axis->start / unit, end = (axis->start + axis->length + unit - 1) / unit;
    int64_t pixel = 2 * axis->scaled * unit, reach = 2 * axis->length > pixel ? 2 * axis->length : pixel;
    int64_t taps = (2 * reach + pixel - 1) / pixel;
    return (Triangle){first, end, pixel, reach, taps < end - first ? taps : end - first};
}

static int64_t centre_of(const Axis *axis, const Triangle *triangle, int64_t output) {
    return 2 * axis->scaled * axis->start + (2 * output + 1) * axis->length - triangle->pixel / 2;
}

static int64_t first_tap(const Triangle *triangle, int64_t centre) {
    int64_t low = centre < triangle->reach ? 0 : (centre - triangle->reach) / triangle->pixel + 1;
    int64_t highest = triangle->end - triangle->taps;
    return low < triangle->first ? triangle->first : low > highest ? highest : low;
}

static bool only_copies(const Axis *axis, int64_t unit) { return unit == 1 && axis->scaled == axis->length; }

Extent extent_of(const Axis *axis, long long unit) {
    if (only_copies(axis, unit)) return (Extent){(size_t)(axis->start + axis->first), (size_t)axis->count};
    Triangle triangle = triangle_of(axis, unit);
    int64_t low = first_tap(&triangle, centre_of(axis, &triangle, axis->first));
    int64_t high = first_tap(&triangle, centre_of(axis, &triangle, axis->first + axis->count - 1));
    return (Extent){(size_t)low, (size_t)(high + triangle.taps - low)};
}

static bool make_filter(Filter *filter, const Axis *axis, int64_t unit) {
    Extent extent = extent_of(axis, unit);
    Triangle triangle = triangle_of(axis, unit);
    int64_t taps = triangle.taps, pitch = (taps + TAP_GROUP - 1) / TAP_GROUP * TAP_GROUP, outputs = axis->count;
    *filter = (Filter){.inputs = extent.count, .outputs = (size_t)outputs, .taps = (size_t)taps, .pitch = (size_t)pitch,
                       .copies = only_copies(axis, unit), .flips = axis->flip};
    if (filter->copies) return true;
    filter->starts = malloc((size_t)outputs * sizeof(size_t));
    filter->weights = calloc((size_t)(outputs * pitch), sizeof(int16_t));
    if (!filter->starts || !filter->weights) return false;
    for (int64_t i = 0; i < outputs; i++) {
        int64_t centre = centre_of(axis, &triangle, axis->first + (axis->flip ? outputs - 1 - i : i));
        int64_t low = first_tap(&triangle, centre), total = 0, sum = 0, given = 0;
        filter->starts[i] = (size_t)low - extent.first;
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t k = 0; k < taps; k++) {
                int64_t height = triangle.reach - llabs((low + k) * triangle.pixel - centre);
                *(pass ? &sum : &total) += height > 0 ? height : 0;
                if (!pass) continue;
                /* Rounding the running sum makes the weights add up to exactly WHOLE. */
                int64_t due = (int64_t)((double)sum / (double)total * WHOLE + 0.5);
                filter->weights[i * pitch + k] = (int16_t)(due - given);
                given = due;
            }
        }
    }
    return true;
}

/* The first pass: fills `job->row` from byte `x` on with a blend of the image's rows at `in`. */
static void blend_rows(const Resizer *job, const uint8_t *in, const int16_t *weights, size_t x) {
    enum { PIECE = 256 };
    for (size_t size = job->across.inputs * job->channels; x < size; x += PIECE) {
        size_t count = size - x < PIECE ? size - x : PIECE;
        int32_t sums[PIECE];
        for (size_t i = 0; i < count; i++) sums[i] = WHOLE / 2;
        for (size_t k = 0; k < job->down.taps; k++) {
            for (size_t i = 0; i < count; i++) sums[i] += weights[k] * in[k * job->stride + x + i];
        }
        uint8_t *restrict row = job->row + x;
        for (size_t i = 0; i < count; i++) row[i] = (uint8_t)(sums[i] >> WEIGHT_BITS);
    }
}

/* The second pass: fills `out` from pixel `x` on with blends of the pixels of `job->row`. */
static void blend_columns(const Resizer *job, uint8_t *restrict out, size_t x) {
    size_t channels = job->channels, taps = job->across.taps;
    for (; x < job->across.outputs; x++) {
        const uint8_t *in = job->row + job->across.starts[x] * channels;
        const int16_t *weights = job->across.weights + x * job->across.pitch;
        int32_t sums[MAX_CHANNELS] = {WHOLE / 2, WHOLE / 2, WHOLE / 2, WHOLE / 2};
        for (size_t k = 0; k < taps; k++, in += channels) {
            for (size_t c = 0; c < MAX_CHANNELS; c++) sums[c] += weights[k] * in[c];
        }
        for (size_t c = 0; c < channels; c++) out[x * channels + c] = (uint8_t)(sums[c] >> WEIGHT_BITS);
    }
}

/* Takes the place of the second pass in a row that is flipped and not resized. */
ALWAYS_INLINE void mirror_pixels(const uint8_t *in, uint8_t *restrict out, size_t width, size_t channels, size_t x) {
    for (; x < width; x++) memcpy(out + x * channels, in + (width - 1 - x) * channels, channels);
}

#if defined(AVX2)
/* The AVX2 passes do as much as fits their vectors, and return where the plain loops must go on. */

AVX2 static size_t rows_by_avx2(const Resizer *job, const uint8_t *in, const int16_t *weights) {
    size_t size = job->across.inputs * job->channels, taps = job->down.taps, stride = job->stride;
    if (size < 32) return 0;
    uint8_t *row = job->row;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(WHOLE / 2);
    for (size_t x = 0; x < size; x += 32) {
        if (x > size - 32) x = size - 32;
        __m256i sums[4] = {half, half, half, half};
        for (size_t k = 0; k < taps; k += 2) {
            const uint8_t *at = in + k * stride + x;
            __m256i upper = _mm256_loadu_si256((const __m256i *)at);
            __m256i lower = k + 1 < taps ? _mm256_loadu_si256((const __m256i *)(at + stride)) : zero;
            __m256i pair = _mm256_set1_epi32((int32_t)load32((const uint8_t *)(weights + k)));
            __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
            sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(left, zero), pair));
            sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(left, zero), pair));
            sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(right, zero), pair));
            sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(right, zero), pair));
        }
        for (int i = 0; i < 4; i++) sums[i] = _mm256_srai_epi32(sums[i], WEIGHT_BITS);
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
        _mm256_storeu_si256((__m256i *)(row + x), bytes);
    }
    return size;
}

/* The sums of output pixel `x` in the lower half of a vector, and of the next in the upper half. */
AVX2 ALWAYS_INLINE __m256i pixel_pair(const Resizer *job, size_t x, size_t channels, size_t pitch) {
    /* Shuffles that put each channel of two neighbouring pixels side by side, as 16-bit numbers. */
    __m256i near = _mm256_add_epi16(_mm256_set1_epi32((int32_t)(0x80008000u + (channels << 16))),
                                    _mm256_setr_epi16(0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1, 1, 2, 2, 3, 3));
    __m256i far = _mm256_add_epi16(near, _mm256_set1_epi16((int16_t)(2 * channels)));
    const uint8_t *first = job->row + job->across.starts[x] * channels;
    const uint8_t *second = job->row + job->across.starts[x + 1] * channels;
    const int16_t *weights = job->across.weights + x * pitch;
    __m256i sums = _mm256_set1_epi32(WHOLE / 2);
    for (size_t k = 0; k < pitch; k += TAP_GROUP, first += TAP_GROUP * channels, second += TAP_GROUP * channels) {
        __m256i pixels = _mm256_loadu2_m128i((const __m128i *)second, (const __m128i *)first);
        __m256i group = _mm256_blend_epi32(_mm256_set1_epi64x((int64_t)load64((const uint8_t *)(weights + k))),
                                           _mm256_set1_epi64x((int64_t)load64((const uint8_t *)(weights + pitch + k))),
                                           0xF0);
        __m256i a = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, near), _mm256_shuffle_epi32(group, 0x00));
        __m256i b = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, far), _mm256_shuffle_epi32(group, 0x55));
        sums = _mm256_add_epi32(sums, _mm256_add_epi32(a, b));
    }
    return _mm256_srai_epi32(sums, WEIGHT_BITS);
}

/* Four pixels at a time. Each step writes 16 bytes, and the next overwrites the spare ones. */
AVX2 ALWAYS_INLINE size_t columns_of(Resizer job, uint8_t *restrict out, size_t channels, size_t pitch) {
    /* After packing, the pixels lie four bytes apart, in the order 0, 2, 1, 3. */
    uint8_t order[16] = {0};
    for (size_t i = 0; i < 4; i++) {
        for (size_t c = 0; c < channels; c++) order[i * channels + c] = (uint8_t)(i % 2 * 8 + i / 2 * 4 + c);
    }
    __m128i compact = _mm_loadu_si128((const __m128i *)order);
    size_t x = 0;
    for (; x * channels + sizeof order <= job.across.outputs * channels; x += 4) {
        __m256i words =
            _mm256_packs_epi32(pixel_pair(&job, x, channels, pitch), pixel_pair(&job, x + 2, channels, pitch));
        __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128((__m128i *)(out + x * channels), _mm_shuffle_epi8(bytes, compact));
    }
    return x;
}

AVX2 static size_t columns_by_avx2(const Resizer *job, uint8_t *out) {
    /* Colour that shrinks by two at most is the usual case, and constants let its loops unroll. */
    if (job->channels == 3 && job->across.pitch == TAP_GROUP) return columns_of(*job, out, 3, TAP_GROUP);
    return columns_of(*job, out, job->channels, job->across.pitch);
}

/* Five pixels of three bytes at a time. The sixteenth byte is overwritten by the next step. */
AVX2 static size_t mirror_by_avx2(const uint8_t *in, uint8_t *out, size_t width) {
    uint8_t order[16] = {0};
    for (size_t i = 0; i < 15; i++) order[i] = (uint8_t)(13 - i / 3 * 3 + i % 3);
    __m128i backwards = _mm_loadu_si128((const __m128i *)order);
    size_t x = 0;
    for (const uint8_t *end = in + 3 * width; x + 5 < width; x += 5, end -= 15) {
        __m128i pixels = _mm_loadu_si128((const __m128i *)(end - sizeof order));
        _mm_storeu_si128((__m128i *)(out + 3 * x), _mm_shuffle_epi8(pixels, backwards));
    }
    return x;
}

#define DONE_BY(job, pass) ((job)->use_vectors ? (pass) : 0)
#else
#define DONE_BY(job, pass) 0
#endif

const uint8_t *resized_row(const Resizer *job, size_t y, uint8_t *room) {
    const Filter *down = &job->down, *across = &job->across;
    const uint8_t *row = job->row;
    if (down->copies) {
        row = job->corner + (down->flips ? down->outputs - 1 - y : y) * job->stride;
    } else {
        const uint8_t *in = job->corner + down->starts[y] * job->stride;
        const int16_t *weights = down->weights + y * down->pitch;
        blend_rows(job, in, weights, DONE_BY(job, rows_by_avx2(job, in, weights)));
    }
    if (!across->copies) {
        if (down->copies) memcpy(job->row, row, across->inputs * job->channels);
        blend_columns(job, room, DONE_BY(job, columns_by_avx2(job, room)));
    } else if (!across->flips) {
        return row;
    } else if (job->channels == 3) {
        mirror_pixels(row, room, across->outputs, 3, DONE_BY(job, mirror_by_avx2(row, room, across->outputs)));
    } else if (job->channels == 1) {
        mirror_pixels(row, room, across->outputs, 1, 0);
    } else {
        mirror_pixels(row, room, across->outputs, job->channels, 0);
    }
    return room;
}

bool resizer_open(Resizer *job, const Rendering *rendering, const uint8_t *corner, size_t stride) {
    *job = (Resizer){.corner = corner, .stride = stride, .channels = rendering->channels,
                     .use_vectors = rendering->use_vectors};
    return make_filter(&job->down, &rendering->down, rendering->unit) &&
           make_filter(&job->across, &rendering->across, rendering->unit) &&
           (job->row = calloc(job->across.inputs * job->channels + GROUP_BYTES, 1));
}

void resizer_close(Resizer *job) {
    void *held[] = {job->down.starts, job->down.weights, job->across.starts, job->across.weights, job->row};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
}
