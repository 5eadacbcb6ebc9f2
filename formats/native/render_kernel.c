/* `render_image`: checking its arguments, so that render.c need not. */
#include "render_kernel.h"

#include <math.h>

static bool refuse(const char *what) {
    PyErr_Format(PyExc_ValueError, "cannot render an image with %s", what);
    return false;
}

static bool lies_within(long long start, long long length, long long end) {
    return start >= 0 && length > 0 && start < end && length <= end - start;
}

static bool parse_axis(PyObject *numbers, Axis *axis) {
    if (!PyArg_ParseTuple(numbers, "LLLLLp", &axis->start, &axis->length, &axis->scaled, &axis->first, &axis->count,
                          &axis->flip)) {
        return false;
    }
    return (lies_within(axis->start, axis->length, MAX_SIDE) && axis->scaled <= MAX_SIDE &&
            lies_within(axis->first, axis->count, axis->scaled)) || refuse("this axis");
}

static bool parse_adjustments(PyObject *pairs, Rendering *rendering) {
    rendering->num_adjustments = (size_t)PyTuple_Size(pairs);
    if (rendering->num_adjustments > MAX_ADJUSTMENTS) return refuse("so many adjustments");
    for (size_t i = 0; i < rendering->num_adjustments; i++) {
        Adjustment *next = rendering->adjustments + i;
        if (!PyArg_Parse(PyTuple_GetItem(pairs, (Py_ssize_t)i), "(if)", &next->kind, &next->amount)) return false;
        if (next->kind < BRIGHTNESS || next->kind > HUE || !(fabsf(next->amount) <= MAX_AMOUNT)) {
            return refuse("this adjustment");
        }
    }
    return true;
}

static bool parse_affine(PyObject *pairs, Rendering *rendering) {
    size_t count = rendering->item_size == 1 ? 0 : rendering->channels;
    if ((size_t)PyTuple_Size(pairs) != count) return refuse("this many scales");
    for (size_t c = 0; c < count; c++) {
        float *scale = rendering->scales + c, *shift = rendering->shifts + c;
        if (!PyArg_Parse(PyTuple_GetItem(pairs, (Py_ssize_t)c), "(ff)", scale, shift)) return false;
        if (!isfinite(*scale) || !isfinite(*shift)) return refuse("this scale");
    }
    return true;
}

static bool parse_out(const Py_buffer *out, Rendering *rendering) {
    if (out->ndim != 3 || (out->itemsize != 1 && out->itemsize != 2 && out->itemsize != 4)) return refuse("this output");
    const Py_ssize_t *sides = out->shape + rendering->channels_first;
    rendering->channels = (size_t)out->shape[rendering->channels_first ? 0 : 2];
    rendering->item_size = (size_t)out->itemsize;
    rendering->out = out->buf;
    return (sides[0] == rendering->down.count && sides[1] == rendering->across.count && rendering->channels >= 1 &&
            rendering->channels <= MAX_CHANNELS && (uintptr_t)out->buf % rendering->item_size == 0) ||
           refuse("this output");
}

bool parse_render_call(PyObject *args, RenderCall *call) {
    PyObject *source, *down, *across, *adjustments, *affine, *out;
    Rendering *rendering = &call->rendering;
    int channels_first;
    if (!PyArg_ParseTuple(args, "OLO!O!O!O!pO", &source, &rendering->unit, &PyTuple_Type, &down, &PyTuple_Type, &across,
                          &PyTuple_Type, &adjustments, &PyTuple_Type, &affine, &channels_first, &out) ||
        !parse_axis(down, &rendering->down) || !parse_axis(across, &rendering->across) ||
        !parse_adjustments(adjustments, rendering)) {
        return false;
    }
    if (rendering->unit < 1 || rendering->unit > MAX_UNIT) return refuse("this unit");
    rendering->channels_first = channels_first;
    rendering->use_vectors = HAS_VECTORS();
    if (PyObject_GetBuffer(out, &call->out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0) return false;
    if (parse_out(&call->out, rendering) && parse_affine(affine, rendering) &&
        PyObject_GetBuffer(source, &call->source, PyBUF_C_CONTIGUOUS) == 0) {
        return true;
    }
    PyBuffer_Release(&call->out);
    return false;
}

static bool render_array(const Py_buffer *image, const Rendering *rendering, size_t out_bytes) {
    if (image->ndim != 3 || image->itemsize != 1 || (size_t)image->shape[2] != rendering->channels || !image->len ||
        !fits(rendering, image->shape[0], image->shape[1])) {
        return refuse("axes or channels that do not fit it");
    }
    size_t stride = (size_t)image->shape[1] * rendering->channels;
    size_t corner = extent_of(&rendering->down, rendering->unit).first * stride +
                    extent_of(&rendering->across, rendering->unit).first * rendering->channels;
    PyThreadState *thread = release_gil_for((size_t)image->len + out_bytes);
    bool done = render(rendering, (const uint8_t *)image->buf + corner, stride);
    regain_gil(thread);
    return done || PyErr_NoMemory();
}

static PyObject *render_image(PyObject *args, bool portable) {
    RenderCall call;
    if (!parse_render_call(args, &call)) return NULL;
    if (portable) call.rendering.use_vectors = false;
    bool done = render_array(&call.source, &call.rendering, (size_t)call.out.len);
    RELEASE_BUFFERS(&call.source, &call.out);
    return done ? Py_NewRef(Py_None) : NULL;
}

KERNEL(render_image) { return render_image(args, false); }

KERNEL(render_image_portable) { return render_image(args, true); }
