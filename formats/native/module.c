#include "kernels.h"

#define METHOD(name) {#name, kernel_##name, METH_VARARGS, NULL},

static PyMethodDef methods[] = {
    EACH_KERNEL(METHOD)
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "feedline.formats._native",
    .m_doc = "The C kernels. Use them through feedline.formats.kernels.",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_set_up();
    return PyModule_Create(&definition);
}
