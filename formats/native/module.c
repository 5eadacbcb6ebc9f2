#include "kernels.h"

#define METHOD(name) {#name, kernel_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(crc32c),
    METHOD(crc32c_portable),
    METHOD(split_tfrecords),
    METHOD(frame_tfrecord),
    METHOD(split_prefixed),
    METHOD(split_lines),
    METHOD(parse_examples),
    METHOD(parse_example_spans),
    METHOD(cut_spans),
    METHOD(copy_spans),
    METHOD(read_spans),
    METHOD(encode_varints),
    METHOD(gather_rows),
    METHOD(pad_rows),
    METHOD(resize_image),
    METHOD(mirror_image),
    METHOD(copy_cursor),
    METHOD(permute),
    METHOD(exchange),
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
