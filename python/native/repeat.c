// Repeats a context's last run on new arrays of the same kinds and ranks, with no Python code in
// between. For a small model, or a decoder with its many caches, that code would be most of the
// time.
#include <stdint.h>

#include "calls.h"
#include "stable_abi.h"

enum { MOST_INPUTS = 1024, UNSUITED = -2 };

// The items of a plan, which is a tuple. Context._plan_repeat makes it.
enum {
    CALL,       // the address of the `call`, as the last run left it
    ARRAY_TYPE, // of every input and output
    INPUTS,     // a port for each
    OUTPUTS,
    SHAPES,     // a list of the outputs' shapes, which is kept up to date
    SHAPE_OF,   // a function of an array
    ADDRESS_OF, // another; None to use the buffer protocol
    CONDITIONS, // pairs of a function of nothing and its due answer
};

// The items of a port.
enum {
    NAME,
    DEMANDS, // pairs of a function of an array and its due answer
    TYPE,    // a tn_type
    ITEM_SIZE,
    MAKER, // of an array, from its shape
};

static py_object *item(py_object *tuple, ssize_t index) {
    return PyTuple_GetItem(tuple, index);
}

static bool has_type(py_object *object, const py_object *wanted) {
    py_object *type = PyObject_Type(object);
    Py_DecRef(type);
    return type == wanted;
}

// `argument` may be NULL.
static bool answers(py_object *function, py_object *argument, py_object *due) {
    py_object *answer = PyObject_CallFunctionObjArgs(function, argument, NULL);
    bool holds = answer && PyObject_RichCompareBool(answer, due, PY_EQ) == 1;
    Py_DecRef(answer);
    return holds;
}

static bool all_hold(py_object *pairs, py_object *argument) {
    for (ssize_t i = 0, count = PyTuple_Size(pairs); i < count; i += 2)
        if (!answers(item(pairs, i), argument, item(pairs, i + 1))) return false;
    return true;
}

static bool suits(py_object *plan, py_object *port, py_object *array) {
    return array && has_type(array, item(plan, ARRAY_TYPE)) && all_hold(item(port, DEMANDS), array);
}

static bool find_address(py_object *plan, py_object *array, int flags, void **address) {
    py_object *address_of = item(plan, ADDRESS_OF);
    if (address_of != &_Py_NoneStruct) {
        py_object *number = PyObject_CallFunctionObjArgs(address_of, array, NULL);
        if (number) *address = PyLong_AsVoidPtr(number);
        Py_DecRef(number);
        return number;
    }
    py_buffer view;
    if (PyObject_GetBuffer(array, &view, PY_BUF_ND | flags) != 0) return false; // it is not dense
    *address = view.data;
    bool is_aligned = (uintptr_t)view.data % (uintptr_t)view.item_size == 0;
    PyBuffer_Release(&view);
    return is_aligned;
}

// ---- Inputs ----

static bool take_shape(py_object *plan, call *c, py_object *array, const tn_tensor *tensor) {
    py_object *shape = PyObject_CallFunctionObjArgs(item(plan, SHAPE_OF), array, NULL);
    bool fits = shape && PyTuple_Size(shape) == tensor->rank;
    for (int k = 0; fits && k < tensor->rank; k++) {
        int64_t size = PyLong_AsLongLong(item(shape, k));
        fits = size >= 0;
        c->resized |= size != tensor->shape[k];
        ((int64_t *)tensor->shape)[k] = size;
    }
    Py_DecRef(shape);
    return fits;
}

// Takes a reference to each array, since another thread may change `given` during the run.
static bool take_inputs(py_object *plan, call *c, py_object *given, py_object **held) {
    bool by_name = has_type(given, &PyDict_Type);
    if (!by_name && !has_type(given, &PyList_Type)) return false;
    if ((by_name ? PyDict_Size(given) : PyList_Size(given)) != c->input_count) return false;
    for (int i = 0; i < c->input_count; i++) {
        py_object *port = item(item(plan, INPUTS), i);
        held[i] = by_name ? PyDict_GetItem(given, item(port, NAME)) : PyList_GetItem(given, i);
        Py_IncRef(held[i]);
        if (!suits(plan, port, held[i]) || !take_shape(plan, c, held[i], c->inputs[i].tensors) ||
            !find_address(plan, held[i], 0, &c->inputs[i].tensors->data))
            return false;
    }
    return true;
}

// ---- Outputs ----

// Fails if only a run can tell its shape.
static bool resize_output(py_object *plan, const call *c, int index) {
    py_object *port = item(item(plan, OUTPUTS), index);
    output *out = &c->outputs[index];
    tn_tensor found;
    if (tn_context_output_shape(c->context, out->name, &found) != TN_OK || found.rank < 0 ||
        found.type != PyLong_AsLongLong(item(port, TYPE)))
        return false;
    py_object *shape = PyTuple_New(found.rank);
    bool known = shape;
    out->capacity = (size_t)PyLong_AsLongLong(item(port, ITEM_SIZE));
    for (int k = 0; known && k < found.rank; k++) {
        py_object *size = found.shape[k] < 0 ? NULL : PyLong_FromLongLong(found.shape[k]);
        known = size && PyTuple_SetItem(shape, k, size) == 0;
        out->capacity *= (size_t)found.shape[k];
    }
    return shape && PyList_SetItem(item(plan, SHAPES), index, shape) == 0 && known;
}

static int resize_outputs(py_object *plan, call *c) {
    void *thread = PyEval_SaveThread();
    int status = tnpy_prepare(c);
    PyEval_RestoreThread(thread);
    for (int i = 0; status == TN_OK && i < c->output_count; i++)
        if (!resize_output(plan, c, i)) status = UNSUITED;
    c->resized = status != TN_OK;
    return status;
}

// `out` is a dict of the caller's arrays, or NULL.
static bool place_outputs(py_object *plan, const call *c, py_object *out, py_object *results) {
    ssize_t unused = out ? PyDict_Size(out) : 0;
    bool placed = true;
    for (int i = 0; placed && i < c->output_count; i++) {
        py_object *port = item(item(plan, OUTPUTS), i);
        py_object *shape = PyList_GetItem(item(plan, SHAPES), i);
        py_object *array = out ? PyDict_GetItem(out, item(port, NAME)) : NULL;
        Py_IncRef(array);
        if (array) {
            placed = suits(plan, port, array) && answers(item(plan, SHAPE_OF), array, shape);
            unused--;
        } else {
            array = PyObject_CallFunctionObjArgs(item(port, MAKER), shape, NULL);
        }
        placed = placed && array &&
                 find_address(plan, array, PY_BUF_WRITABLE, &c->outputs[i].data) &&
                 PyDict_SetItem(results, item(port, NAME), array) == 0;
        Py_DecRef(array);
    }
    return placed && !unused;
}

// ---- Running ----

static int run(py_object *plan, call *c, py_object *out, py_object *results) {
    int status = c->resized || c->may_switch ? resize_outputs(plan, c) : TN_OK;
    if (status != TN_OK) return status;
    if (!place_outputs(plan, c, out, results)) return UNSUITED;
    void *thread = PyEval_SaveThread();
    status = tnpy_run(c);
    PyEval_RestoreThread(thread);
    return status;
}

// Takes the inputs, and None or the arrays for some outputs. Returns the outputs by name; a failed
// run's status; or None if the plan does not suit.
static py_object *repeat(py_object *plan, py_object *arguments) {
    call *c = PyLong_AsVoidPtr(item(plan, CALL));
    py_object *held[MOST_INPUTS], *out = item(arguments, 1), *results = PyDict_New();
    int count = c->input_count <= MOST_INPUTS ? c->input_count : 0, status = UNSUITED;
    for (int i = 0; i < count; i++) held[i] = NULL;
    if (count && results && out && (out == &_Py_NoneStruct || has_type(out, &PyDict_Type)) &&
        all_hold(item(plan, CONDITIONS), NULL) && take_inputs(plan, c, item(arguments, 0), held))
        status = run(plan, c, out == &_Py_NoneStruct ? NULL : out, results);
    PyErr_Clear(); // the ordinary way will meet the same error, and say more about it
    for (int i = 0; i < count; i++) Py_DecRef(held[i]);
    if (status == TN_OK) return results;
    Py_DecRef(results);
    if (status != UNSUITED) return PyLong_FromLongLong(status);
    Py_IncRef(&_Py_NoneStruct);
    return &_Py_NoneStruct;
}

// A function of a run's inputs and its `out`. The caller holds the GIL.
TN_API py_object *tnpy_repeater(py_object *plan) {
    static py_method method = {"repeat", repeat, PY_METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, plan, NULL);
}
