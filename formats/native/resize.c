/* Resizing part of an image with a triangle filter, which widens when it shrinks so that nothing aliases.

   The sums are of integers, so all processors give the same pixels. */
#include "kernels.h"

enum { WEIGHT_BITS = 14, WHOLE = 1 << WEIGHT_BITS, MAX_SIDE = 1 << 27, MAX_UNIT = 8, MAX_CHANNELS = 4 };
/* Vector loops take this many taps at once, and read this many bytes for them. */
enum { TAP_GROUP = 4, GROUP_BYTES = TAP_GROUP * MAX_CHANNELS };

/* Output i is the sum over k < taps of weights[i * pitch + k] times input first + starts[i] + k. */
typedef struct {
    size_t first, inputs, outputs, taps, pitch;
    size_t *starts;
    int16_t *weights;
} Filter;

typedef struct {
    const uint8_t *image;
    uint8_t *out;
    size_t stride, channels;
    Filter down, across;
    uint8_t *row; /* the first pass's result, with room for reads that go past its end */
} Job;

/* Positions count in steps of 1 / (2 * outputs * unit) of an input pixel, which makes them all whole. */
static bool make_filter(Filter *filter, int64_t start, int64_t length, int64_t unit, int64_t outputs) {
    int64_t first = start / unit, end = (start + length + unit - 1) / unit, pixel = 2 * outputs * unit;
    int64_t reach = 2 * length > pixel ? 2 * length : pixel, taps = (2 * reach + pixel - 1) / pixel;
    if (taps > end - first) taps = end - first;
    int64_t pitch = (taps + TAP_GROUP - 1) / TAP_GROUP * TAP_GROUP;
    *filter = (Filter){(size_t)first, (size_t)(end - first), (size_t)outputs, (size_t)taps, (size_t)pitch,
                       malloc((size_t)outputs * sizeof(size_t)), calloc((size_t)(outputs * pitch), sizeof(int16_t))};
    if (!filter->starts || !filter->weights) return false;
    for (int64_t i = 0; i < outputs; i++) {
        int64_t centre = 2 * outputs * start + (2 * i + 1) * length - pixel / 2;
        int64_t low = centre < reach ? 0 : (centre - reach) / pixel + 1, total = 0, sum = 0, given = 0;
        low = low < first ? first : low > end - taps ? end - taps : low;
        filter->starts[i] = (size_t)(low - first);
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t k = 0; k < taps; k++) {
                int64_t height = reach - llabs((low + k) * pixel - centre);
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
static void blend_rows(const Job *job, const uint8_t *in, const int16_t *weights, size_t x) {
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
static void blend_columns(const Job *job, uint8_t *restrict out, size_t x) {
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

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>

/* The AVX2 passes do as much as fits their vectors, and return where the plain loops must go on. */
#define AVX2 __attribute__((target("avx2")))

AVX2 static size_t rows_by_avx2(const Job *job, const uint8_t *in, const int16_t *weights) {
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
AVX2 ALWAYS_INLINE __m256i pixel_pair(const Job *job, size_t x, size_t channels, size_t pitch) {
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
AVX2 ALWAYS_INLINE size_t columns_of(Job job, uint8_t *restrict out, size_t channels, size_t pitch) {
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

AVX2 static size_t columns_by_avx2(const Job *job, uint8_t *out) {
    /* Colour that shrinks by two at most is the usual case, and constants let its loops unroll. */
    if (job->channels == 3 && job->across.pitch == TAP_GROUP) return columns_of(*job, out, 3, TAP_GROUP);
    return columns_of(*job, out, job->channels, job->across.pitch);
}
#endif

static void resize(const Job *job) {
    for (size_t y = 0; y < job->down.outputs; y++) {
        const uint8_t *in =
            job->image + (job->down.first + job->down.starts[y]) * job->stride + job->across.first * job->channels;
        const int16_t *weights = job->down.weights + y * job->down.pitch;
        uint8_t *out = job->out + y * job->across.outputs * job->channels;
#if defined(AVX2)
        if (__builtin_cpu_supports("avx2")) {
            blend_rows(job, in, weights, rows_by_avx2(job, in, weights));
            blend_columns(job, out, columns_by_avx2(job, out));
            continue;
        }
#endif
        blend_rows(job, in, weights, 0);
        blend_columns(job, out, 0);
    }
}

static bool is_image(const Py_buffer *buffer) {
    return buffer->ndim == 3 && buffer->itemsize == 1 && buffer->len && buffer->shape[0] <= MAX_SIDE &&
           buffer->shape[1] <= MAX_SIDE && buffer->shape[2] <= MAX_CHANNELS;
}

static bool lies_within(long long start, long long length, long long end) {
    return start >= 0 && length > 0 && start < end && length <= end - start;
}

static PyObject *run(const Py_buffer *image, const long long *box, long long unit, const Py_buffer *out) {
    if (!is_image(image) || !is_image(out) || image->shape[2] != out->shape[2] || unit < 1 || unit > MAX_UNIT ||
        !lies_within(box[0], box[2], image->shape[0] * unit) || !lies_within(box[1], box[3], image->shape[1] * unit)) {
        return PyErr_Format(PyExc_ValueError, "the box or the output does not fit the image");
    }
    size_t channels = (size_t)image->shape[2];
    Job job = {.image = image->buf, .out = out->buf, .channels = channels};
    job.stride = (size_t)image->shape[1] * channels;
    PyThreadState *thread = release_gil_for((size_t)(image->len + out->len));
    bool ready = make_filter(&job.down, box[0], box[2], unit, out->shape[0]) &&
                 make_filter(&job.across, box[1], box[3], unit, out->shape[1]) &&
                 (job.row = calloc(job.across.inputs * channels + GROUP_BYTES, 1));
    if (ready) resize(&job);
    void *held[] = {job.down.starts, job.down.weights, job.across.starts, job.across.weights, job.row};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
    regain_gil(thread);
    return ready ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

KERNEL(resize_image) {
    PyObject *source, *target, *result = NULL;
    long long box[4], unit;
    if (!PyArg_ParseTuple(args, "O(LLLL)LO", &source, box, box + 1, box + 2, box + 3, &unit, &target)) return NULL;
    Py_buffer image, out;
    if (PyObject_GetBuffer(source, &image, PyBUF_C_CONTIGUOUS) < 0) return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) == 0) {
        result = run(&image, box, unit, &out);
        PyBuffer_Release(&out);
    }
    PyBuffer_Release(&image);
    return result;
}
