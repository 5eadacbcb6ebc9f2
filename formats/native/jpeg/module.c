/* The optional extension that links libjpeg-turbo. images/jpeg.py documents its functions. */
#include "../render_kernel.h"
#include "decode.h"

static PyObject *jpeg_size(PyObject *module, PyObject *args) {
    Py_buffer file;
    unsigned height, width;
    if (!PyArg_ParseTuple(args, "y*", &file)) return NULL;
    bool taken = read_jpeg_size(span_of(&file), &height, &width);
    PyBuffer_Release(&file);
    return taken ? Py_BuildValue("II", height, width) : Py_NewRef(Py_None);
}

typedef struct {
    RenderCall call;
    bool done;
} Task;

static bool parse_task(PyObject *args, Task *task) {
    if (PyTuple_Check(args)) return parse_render_call(args, &task->call);
    PyErr_SetString(PyExc_TypeError, "each call must be a tuple");
    return false;
}

static PyObject *render_jpegs(PyObject *module, PyObject *args) {
    Py_ssize_t count = PyTuple_Size(args), parsed = 0;
    Task *tasks = calloc((size_t)count + 1, sizeof(Task));
    if (!tasks) return PyErr_NoMemory();
    while (parsed < count && parse_task(PyTuple_GetItem(args, parsed), tasks + parsed)) parsed++;
    PyObject *result = NULL;
    if (parsed == count) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Task *task = tasks; task < tasks + count; task++) {
            task->done = render_jpeg(span_of(&task->call.source), &task->call.rendering);
        }
        PyEval_RestoreThread(thread);
        result = PyList_New(count);
    }
    for (Py_ssize_t i = 0; i < parsed; i++) {
        if (result) PyList_SetItem(result, i, PyBool_FromLong(tasks[i].done));
        RELEASE_BUFFERS(&tasks[i].call.source, &tasks[i].call.out);
    }
    free(tasks);
    return result;
}

static PyMethodDef methods[] = {
    {"jpeg_size", jpeg_size, METH_VARARGS, NULL},
    {"render_jpegs", render_jpegs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#if defined(Py_GIL_DISABLED)
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "feedline.formats._jpeg",
    .m_doc = "Partial decoding of JPEGs. Use it through feedline.formats.images.jpeg.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&definition); }
