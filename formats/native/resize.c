/* Resizing part of an image with a triangle filter, which widens when it shrinks so that nothing aliases.

   Weights are integers, and every sum stays below 2^24, where floats are exact. So all processors give the same pixels. */
#include "kernels.h"

enum { WEIGHT_BITS = 14, WHOLE = 1 << WEIGHT_BITS, MAX_SIDE = 1 << 27, MAX_UNIT = 8, LANES = 4 };

/* Output i is the sum over k < taps of weights[i * taps + k] times input first + starts[i] + k. */
typedef struct {
    size_t first, inputs, outputs, taps;
    size_t *starts;
    float *weights;
} Filter;

typedef struct {
    const uint8_t *image;
    uint8_t *out;
    size_t stride, channels;
    Filter down, across;
    float *tall, *wide; /* one row after the first pass, and after the second */
} Job;

/* Positions count in steps of 1 / (2 * outputs * unit) of an input pixel, which makes them all whole. */
static bool make_filter(Filter *filter, int64_t start, int64_t length, int64_t unit, int64_t outputs) {
    int64_t first = start / unit, end = (start + length + unit - 1) / unit, pixel = 2 * outputs * unit;
    int64_t reach = 2 * length > pixel ? 2 * length : pixel, taps = (2 * reach + pixel - 1) / pixel;
    if (taps > end - first) taps = end - first;
    *filter = (Filter){(size_t)first, (size_t)(end - first), (size_t)outputs, (size_t)taps,
                       malloc((size_t)outputs * sizeof(size_t)), malloc((size_t)(outputs * taps) * sizeof(float))};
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
                filter->weights[i * taps + k] = (float)(due - given);
                given = due;
            }
        }
    }
    return true;
}

ALWAYS_INLINE int32_t rounded(float sum) { return ((int32_t)sum + WHOLE / 2) >> WEIGHT_BITS; }

ALWAYS_INLINE void blend_rows(const Job *job, size_t row, float *restrict tall) {
    size_t size = job->across.inputs * job->channels, last = job->down.taps - 1;
    const float *weights = job->down.weights + row * job->down.taps;
    const uint8_t *restrict in =
        job->image + (job->down.first + job->down.starts[row]) * job->stride + job->across.first * job->channels;
    memset(tall, 0, size * sizeof(float));
    for (size_t k = 0; k < last; k++, in += job->stride) {
        float weight = weights[k];
        for (size_t x = 0; weight && x < size; x++) tall[x] += weight * in[x];
    }
    float weight = weights[last];
    for (size_t x = 0; x < size; x++) tall[x] = (float)rounded(tall[x] + weight * in[x]);
}

/* Each pixel is worked on as LANES channels. The next pixel overwrites those that are spare. */
ALWAYS_INLINE void blend_columns(const Job *job, size_t taps, const float *restrict tall, float *restrict wide) {
    size_t channels = job->channels, outputs = job->across.outputs;
    const size_t *starts = job->across.starts;
    const float *weights = job->across.weights;
    for (size_t x = 0; x < outputs; x++, weights += taps, wide += channels) {
        const float *in = tall + starts[x] * channels;
#if defined(__GNUC__)
        float sums __attribute__((vector_size(LANES * sizeof(float)))) = {0};
        for (size_t k = 0; k < taps; k++, in += channels) {
            __typeof__(sums) values;
            memcpy(&values, in, sizeof values);
            sums += weights[k] * values;
        }
#else
        float sums[LANES] = {0};
        for (size_t k = 0; k < taps; k++, in += channels) {
            for (size_t lane = 0; lane < LANES; lane++) sums[lane] += weights[k] * in[lane];
        }
#endif
        memcpy(wide, &sums, sizeof sums);
    }
}

ALWAYS_INLINE void resize(const Job *job) {
    size_t size = job->across.outputs * job->channels, taps = job->across.taps;
    for (size_t row = 0; row < job->down.outputs; row++) {
        blend_rows(job, row, job->tall);
        /* The usual counts, spelled out so that their loops are unrolled. */
        if (taps == 2) blend_columns(job, 2, job->tall, job->wide);
        else if (taps == 3) blend_columns(job, 3, job->tall, job->wide);
        else if (taps == 4) blend_columns(job, 4, job->tall, job->wide);
        else blend_columns(job, taps, job->tall, job->wide);
        uint8_t *restrict out = job->out + row * size;
        const float *restrict wide = job->wide;
        for (size_t x = 0; x < size; x++) out[x] = (uint8_t)rounded(wide[x]);
    }
}

#if defined(__GNUC__) && defined(__x86_64__)
__attribute__((target("avx2,fma"))) static void resize_with_avx2(const Job *job) { resize(job); }

static void resize_fastest(const Job *job) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) resize_with_avx2(job);
    else resize(job);
}
#else
static void resize_fastest(const Job *job) { resize(job); }
#endif

static bool is_image(const Py_buffer *buffer) {
    return buffer->ndim == 3 && buffer->itemsize == 1 && buffer->len && buffer->shape[0] <= MAX_SIDE &&
           buffer->shape[1] <= MAX_SIDE && buffer->shape[2] <= LANES;
}

static bool lies_within(long long start, long long length, long long end) {
    return start >= 0 && length > 0 && start < end && length <= end - start;
}

static PyObject *run(const Py_buffer *image, const long long *box, long long unit, const Py_buffer *out) {
    if (!is_image(image) || !is_image(out) || image->shape[2] != out->shape[2] || unit < 1 || unit > MAX_UNIT ||
        !lies_within(box[0], box[2], image->shape[0] * unit) || !lies_within(box[1], box[3], image->shape[1] * unit)) {
        PyErr_SetString(PyExc_ValueError, "the box or the output does not fit the image");
        return NULL;
    }
    size_t channels = (size_t)image->shape[2];
    Job job = {.image = image->buf, .out = out->buf, .stride = (size_t)image->shape[1] * channels, .channels = channels};
    PyThreadState *thread = release_gil_for((size_t)(image->len + out->len));
    bool ready = make_filter(&job.down, box[0], box[2], unit, out->shape[0]) &&
                 make_filter(&job.across, box[1], box[3], unit, out->shape[1]) &&
                 (job.tall = calloc(job.across.inputs * channels + LANES, sizeof(float))) &&
                 (job.wide = calloc(job.across.outputs * channels + LANES, sizeof(float)));
    if (ready) resize_fastest(&job);
    void *held[] = {job.down.starts, job.down.weights, job.across.starts, job.across.weights, job.tall, job.wide};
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
