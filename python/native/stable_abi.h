// The part of Python's stable ABI that this library calls, which the interpreter provides.
#pragma once

#include <sys/types.h>

typedef struct py_object py_object;

// PyMethodDef
typedef struct py_method {
    const char *name;
    py_object *(*function)(py_object *self, py_object *argument);
    int flags;
    const char *documentation;
} py_method;
enum { PY_METH_VARARGS = 1, PY_EQ = 2, PY_BUF_WRITABLE = 1, PY_BUF_ND = 8 };

// Py_buffer
typedef struct py_buffer {
    void *data;
    py_object *owner;
    ssize_t bytes, item_size;
    int is_read_only, rank;
    void *rest[5];
} py_buffer;

extern py_object _Py_NoneStruct; // NOLINT
extern py_object PyDict_Type, PyList_Type;

int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *thread);
void Py_IncRef(py_object *object);
void Py_DecRef(py_object *object); // ignores NULL
void PyErr_Clear(void);
py_object *PyErr_NoMemory(void);

py_object *PyCapsule_New(void *pointer, const char *name, void (*destructor)(py_object *capsule));
int PyCapsule_IsValid(py_object *capsule, const char *name);
void *PyCapsule_GetPointer(py_object *capsule, const char *name);
py_object *PyCFunction_NewEx(py_method *method, py_object *self, py_object *module);

py_object *PyObject_Type(py_object *object);
py_object *PyObject_CallFunctionObjArgs(py_object *function, ...);
int PyObject_RichCompareBool(py_object *first, py_object *second, int comparison);
int PyObject_GetBuffer(py_object *object, py_buffer *view, int flags);
void PyBuffer_Release(py_buffer *view);

py_object *PyLong_FromLongLong(long long number);
long long PyLong_AsLongLong(py_object *number);
void *PyLong_AsVoidPtr(py_object *number);
py_object *PyDict_New(void);
int PyDict_SetItem(py_object *dict, py_object *key, py_object *value);
ssize_t PyDict_Size(py_object *dict);
ssize_t PyList_Size(py_object *list);
ssize_t PyTuple_Size(py_object *tuple);
py_object *PyTuple_New(ssize_t size);

// These take over the reference to `value`.
int PyList_SetItem(py_object *list, ssize_t index, py_object *value);
int PyTuple_SetItem(py_object *tuple, ssize_t index, py_object *value);

// These lend their results.
py_object *PyDict_GetItem(py_object *dict, py_object *key);
py_object *PyList_GetItem(py_object *list, ssize_t index);
py_object *PyTuple_GetItem(py_object *tuple, ssize_t index);
