/* The Python side of parse_examples: arguments in, columns out. */
#include "kernels.h"
#include "example.h"

static bool refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return false;
}

static bool no_memory(void) {
    PyErr_NoMemory();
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
    if (column->count == ANY_COUNT && !vector_append(&column->offsets, &zero, sizeof zero)) return no_memory();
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
    if (!parser->table || !parser->columns) return no_memory();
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

/* `rows` is how many records the caller has. `spans` may hold fewer. */
static PyObject *parse(const Vector *spans, Py_ssize_t rows, PyObject *specs, Py_buffer *ints, Py_buffer *floats) {
    Parser parser = {0};
    PyObject *result = NULL;
    if (set_up(&parser, specs) && place_scalars(&parser, INT64, ints, rows) &&
        place_scalars(&parser, FLOAT, floats, rows)) {
        const Span *records = (const Span *)spans->bytes;
        size_t count = spans->size / sizeof(Span), total_bytes = 0;
        for (size_t i = 0; i < count; i++) total_bytes += span_size(records[i]);
        PyThreadState *thread = release_gil_for(total_bytes);
        size_t parsed = parse_records(&parser, records, count);
        regain_gil(thread);
        PyObject *columns = column_objects(&parser);
        result = columns ? Py_BuildValue("nN", (Py_ssize_t)parsed, columns) : NULL;
    }
    tear_down(&parser);
    return result;
}

/* The spans of the records before the first that is not bytes, which is a bad record like any other. */
static bool leading_spans(PyObject *records, Vector *spans) {
    Span span;
    for (Py_ssize_t i = 0; i < PyTuple_Size(records) && span_of_bytes(PyTuple_GetItem(records, i), &span); i++) {
        if (!vector_append(spans, &span, sizeof span)) return no_memory();
    }
    PyErr_Clear();
    return true;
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
    Vector spans = {0};
    if (records && leading_spans(records, &spans)) result = parse(&spans, PyTuple_Size(records), specs, &ints, &floats);
    free(spans.bytes);
    Py_XDECREF(records);
    RELEASE_BUFFERS(&ints, &floats);
    return result;
}

KERNEL(parse_example_spans) {
    PyObject *specs, *result = NULL;
    Py_buffer data, starts, sizes, ints, floats;
    if (!PyArg_ParseTuple(args, "y*O&O&O!O&O&", &data, int64_array, &starts, int64_array, &sizes, &PyTuple_Type, &specs,
                          writable_int64_array, &ints, writable_float32_array, &floats)) {
        return NULL;
    }
    Vector spans = {0};
    if (collect_spans(&data, &starts, &sizes, &spans)) result = parse(&spans, starts.len / 8, specs, &ints, &floats);
    free(spans.bytes);
    RELEASE_BUFFERS(&data, &starts, &sizes, &ints, &floats);
    return result;
}
