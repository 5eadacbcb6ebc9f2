#include "kernels.h"

#define METHOD(name) {#name, kernel_##name, METH_VARARGS, NULL},

static PyMethodDef methods[] = {
    EACH_KERNEL(METHOD)
    {NULL, NULL, 0, NULL},
};

/* The kernels' only state is the checksum's tables, which are filled before any of them runs. */
static PyModuleDef_Slot slots[] = {
#if defined(Py_GIL_DISABLED)
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "feedline.formats._native",
    .m_doc = "The C kernels. Use them through feedline.formats.kernels.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__native(void) {
    crc32c_set_up();
    return PyModuleDef_Init(&definition);
}
