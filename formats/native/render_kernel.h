/* The arguments that `render_image` and the JPEG extension share. */
#ifndef FEEDLINE_RENDER_KERNEL_H
#define FEEDLINE_RENDER_KERNEL_H

#include "kernels.h"
#include "render.h"

typedef struct {
    Py_buffer source, out;
    Rendering rendering;
} RenderCall;

/* Checks all but that the axes fit the source. On success, the caller releases both buffers. */
INTERNAL bool parse_render_call(PyObject *args, RenderCall *call);

#endif
