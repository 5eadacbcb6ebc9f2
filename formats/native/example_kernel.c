/* The Python side of parse_examples: arguments in, columns out. */
#include "kernels.h"
#include "example.h"

static bool refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return false;
}

static bool span_of_bytes(PyObject *object, Span *span) {
    char *start;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &start, &size) < 0) return false;
    *span = (Span){(uint8_t *)start, (uint8_t *)start + size};
    return true;
}

static bool read_spec(PyObject *spec, Column *column) {
    if (!PyTuple_Check(spec) || PyTuple_Size(spec) != 4) return refuse("a spec is (name, kind, count, default)");
    Py_ssize_t name_size;
    const uint8_t *name = (const uint8_t *)PyUnicode_AsUTF8AndSize(PyTuple_GetItem(spec, 0), &name_size);
    if (!name) return false;
    column->name = (Span){name, name + name_size};
    long kind = PyLong_AsLong(PyTuple_GetItem(spec, 1));
    if (kind == -1 && PyErr_Occurred()) return false;
    column->count = PyLong_AsLongLong(PyTuple_GetItem(spec, 2));
    if (column->count == -1 && PyErr_Occurred()) return false;
    if (kind < BYTES || kind > TEXT || column->count < ANY_COUNT) return refuse("a spec has a bad kind or count");
    column->kind = (Kind)kind;
    int64_t zero = 0;
    if (column->count == ANY_COUNT && !vector_append(&column->offsets, &zero, sizeof zero)) {
        PyErr_NoMemory();
        return false;
    }
    PyObject *fallback = PyTuple_GetItem(spec, 3);
    return fallback == Py_None || span_of_bytes(fallback, &column->fallback);
}

static bool set_up(Parser *parser, PyObject *specs) {
    size_t count = (size_t)PyTuple_Size(specs);
    /* A sparse table, because each collision is a mispredicted branch in every record. */
    parser->table_bits = 4;
    while (((size_t)1 << parser->table_bits) < 8 * count) parser->table_bits++;
    parser->table = calloc((size_t)1 << parser->table_bits, sizeof(Column *));
    parser->columns = calloc(count + 1, sizeof(Column));
    if (!parser->table || !parser->columns) {
        PyErr_NoMemory();
        return false;
    }
    parser->column_count = count;
    for (size_t i = 0; i < count; i++) {
        if (!read_spec(PyTuple_GetItem(specs, (Py_ssize_t)i), &parser->columns[i])) return false;
        if (!index_column(parser, &parser->columns[i])) return refuse("two specs have one name");
    }
    return true;
}

static void tear_down(Parser *parser) {
    for (size_t i = 0; i < parser->column_count; i++) {
        free(parser->columns[i].values.bytes);
        free(parser->columns[i].offsets.bytes);
    }
    free(parser->columns);
    free(parser->table);
}

/* Gives each scalar column of this kind its row of `matrix`. */
static bool place_scalars(Parser *parser, Kind kind, const Py_buffer *matrix, Py_ssize_t records) {
    if (matrix->ndim != 2 || matrix->shape[1] < (records ? records : 1)) return refuse("a scalar matrix is too small");
    Py_ssize_t used = 0;
    for (size_t i = 0; i < parser->column_count; i++) {
        Column *column = &parser->columns[i];
        if (column->kind != kind || column->count != 1) continue;
        if (used == matrix->shape[0]) return refuse("a scalar matrix is too small");
        column->scalars = (uint8_t *)matrix->buf + used++ * matrix->shape[1] * matrix->itemsize;
    }
    return true;
}

static PyObject *column_object(const Column *column) {
    bool numeric = column->kind == INT64 || column->kind == FLOAT;
    PyObject *values = numeric ? bytearray_of(&column->values) : strings_of(&column->values, column->kind == TEXT);
    if (!values) return NULL;
    PyObject *offsets = column->count == ANY_COUNT ? bytearray_of(&column->offsets) : Py_NewRef(Py_None);
    return Py_BuildValue("NN", values, offsets);
}

static PyObject *column_objects(const Parser *parser) {
    PyObject *columns = PyList_New(0);
    for (size_t i = 0; columns && i < parser->column_count; i++) {
        const Column *column = &parser->columns[i];
        bool out_of_memory = column->values.out_of_memory || column->offsets.out_of_memory;
        if (column->scalars && !out_of_memory) continue;
        PyObject *pair = out_of_memory ? PyErr_NoMemory() : column_object(column);
        if (!pair || PyList_Append(columns, pair) < 0) Py_CLEAR(columns);
        Py_XDECREF(pair);
    }
    return columns;
}

static PyObject *parse(Parser *parser, PyObject *records) {
    size_t count = (size_t)PyTuple_Size(records), usable = 0, total_bytes = 0;
    Span *spans = malloc((count + 1) * sizeof(Span));
    if (!spans) return PyErr_NoMemory();
    for (; usable < count; usable++) {
        if (!span_of_bytes(PyTuple_GetItem(records, (Py_ssize_t)usable), &spans[usable])) {
            PyErr_Clear(); /* It is not bytes, which makes it a bad record like any other. */
            break;
        }
        total_bytes += span_size(spans[usable]);
    }
    PyThreadState *thread = release_gil_for(total_bytes);
    size_t rows = parse_records(parser, spans, usable);
    regain_gil(thread);
    free(spans);
    PyObject *columns = column_objects(parser);
    return columns ? Py_BuildValue("nN", (Py_ssize_t)rows, columns) : NULL;
}

KERNEL(parse_examples) {
    PyObject *list, *specs, *result = NULL;
    Py_buffer ints, floats;
    if (!PyArg_ParseTuple(args, "O!O!O&O&", &PyList_Type, &list, &PyTuple_Type, &specs, writable_int64_array, &ints,
                          writable_float32_array, &floats)) {
        return NULL;
    }
    /* Our own references keep the records alive if another thread changes the list. */
    PyObject *records = PyList_AsTuple(list);
    Parser parser = {0};
    if (records && set_up(&parser, specs) && place_scalars(&parser, INT64, &ints, PyTuple_Size(records)) &&
        place_scalars(&parser, FLOAT, &floats, PyTuple_Size(records))) {
        result = parse(&parser, records);
    }
    tear_down(&parser);
    Py_XDECREF(records);
    PyBuffer_Release(&ints);
    PyBuffer_Release(&floats);
    return result;
}
