// Repeats a context's last run on new arrays of the same kind, with no Python code in between. For
// a small model that code would be most of the time.
#include <stdint.h>

#include "calls.h"
#include "stable_abi.h"

enum { MOST_INPUTS = 256 };

// The items of a plan, which is a tuple. Context._plan_repeat makes it.
enum {
    CALL,       // the address of the `call`, as the last run left it
    ARRAY_TYPE, // of every input and output
    INPUTS,     // for each: its name, and pairs of a function of an array and its due answer
    OUTPUTS,    // for each: its name, and a function that makes an array for it
    ADDRESS_OF, // a function of an array; None to use the buffer protocol
    CONDITIONS, // pairs of a function of nothing and its due answer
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
static bool all_hold(py_object *pairs, ssize_t first, py_object *argument) {
    for (ssize_t i = first, count = PyTuple_Size(pairs); i < count; i += 2) {
        py_object *answer = PyObject_CallFunctionObjArgs(item(pairs, i), argument, NULL);
        bool holds = answer && PyObject_RichCompareBool(answer, item(pairs, i + 1), PY_EQ) == 1;
        Py_DecRef(answer);
        if (!holds) return false;
    }
    return true;
}

static bool find_address(py_object *plan, py_object *array, void **address) {
    py_object *address_of = item(plan, ADDRESS_OF);
    if (address_of != &_Py_NoneStruct) {
        py_object *number = PyObject_CallFunctionObjArgs(address_of, array, NULL);
        if (number) *address = PyLong_AsVoidPtr(number);
        Py_DecRef(number);
        return number;
    }
    py_buffer view;
    if (PyObject_GetBuffer(array, &view, PY_BUF_ND) != 0) return false; // it is not dense
    *address = view.data;
    bool is_aligned = (uintptr_t)view.data % (uintptr_t)view.item_size == 0;
    PyBuffer_Release(&view);
    return is_aligned;
}

// Takes a reference to each array, since another thread may change `given` during the run.
static bool take_inputs(py_object *plan, const call *c, py_object *given, py_object **held) {
    bool by_name = has_type(given, &PyDict_Type);
    if (!by_name && !has_type(given, &PyList_Type)) return false;
    if ((by_name ? PyDict_Size(given) : PyList_Size(given)) != c->input_count) return false;
    for (int i = 0; i < c->input_count; i++) {
        py_object *due = item(item(plan, INPUTS), i);
        held[i] = by_name ? PyDict_GetItem(given, item(due, 0)) : PyList_GetItem(given, i);
        Py_IncRef(held[i]);
        if (!held[i] || !has_type(held[i], item(plan, ARRAY_TYPE)) || !all_hold(due, 1, held[i]) ||
            !find_address(plan, held[i], &c->inputs[i].tensors->data))
            return false;
    }
    return true;
}

static py_object *make_outputs(py_object *plan, const call *c) {
    py_object *results = PyDict_New();
    for (int i = 0; results && i < c->output_count; i++) {
        py_object *due = item(item(plan, OUTPUTS), i);
        py_object *array = PyObject_CallFunctionObjArgs(item(due, 1), NULL);
        bool made = array && find_address(plan, array, &c->outputs[i].data) &&
                    PyDict_SetItem(results, item(due, 0), array) == 0;
        Py_DecRef(array);
        if (made) continue;
        Py_DecRef(results);
        results = NULL;
    }
    return results;
}

// Returns the outputs by name; a failed run's status; or None if the plan does not suit.
static py_object *repeat(py_object *plan, py_object *given) {
    const call *c = PyLong_AsVoidPtr(item(plan, CALL));
    py_object *held[MOST_INPUTS], *results = NULL;
    int count = c->input_count <= MOST_INPUTS ? c->input_count : 0;
    for (int i = 0; i < count; i++) held[i] = NULL;
    if (count && take_inputs(plan, c, given, held) && all_hold(item(plan, CONDITIONS), 0, NULL))
        results = make_outputs(plan, c);
    if (results) {
        void *thread = PyEval_SaveThread();
        int status = tnpy_run(c);
        PyEval_RestoreThread(thread);
        if (status != TN_OK) {
            Py_DecRef(results);
            results = PyLong_FromLong(status);
        }
    } else {
        // The ordinary way will meet the same error, and say more about it.
        PyErr_Clear();
        Py_IncRef(results = &_Py_NoneStruct);
    }
    for (int i = 0; i < count; i++) Py_DecRef(held[i]);
    return results;
}

// A function of a run's inputs. The caller holds the GIL.
TN_API py_object *tnpy_repeater(py_object *plan) {
    static py_method method = {"repeat", repeat, PY_METH_O, NULL};
    return PyCFunction_NewEx(&method, plan, NULL);
}
