// Hands memory to other libraries as DLPack capsules. They may let go of one on any thread, while
// an exception is in flight, or as Python ends: no place for a ctypes callback.
#include <stdlib.h>
#include <tenon/tenon.h>

#include "stable_abi.h"

// DLTensor
typedef struct description {
    void *data;
    int32_t device_type, device;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} description;

// DLManagedTensor, followed by its shape and strides
typedef struct managed {
    description tensor;
    py_object *owner;
    void (*deleter)(struct managed *self);
    int64_t sizes[];
} managed;

// A consumer renames the capsule when it takes over the tensor.
static const char untaken[] = "dltensor";

static void let_go(managed *self) {
    if (Py_IsInitialized()) {
        int state = PyGILState_Ensure();
        Py_DecRef(self->owner);
        PyGILState_Release(state);
    }
    free(self);
}

static void destroy_capsule(py_object *capsule) {
    if (PyCapsule_IsValid(capsule, untaken)) let_go(PyCapsule_GetPointer(capsule, untaken));
}

// A capsule of a dense tensor, which keeps `owner` alive. The caller holds the GIL.
TN_API py_object *tnpy_export(const description *tensor, py_object *owner) {
    managed *made = malloc(sizeof *made + 2 * sizeof(int64_t) * (size_t)tensor->rank);
    if (!made) return PyErr_NoMemory();
    *made = (managed){*tensor, owner, let_go};
    made->tensor.shape = made->sizes;
    made->tensor.strides = made->sizes + tensor->rank;
    for (int64_t k = tensor->rank - 1, stride = 1; k >= 0; stride *= tensor->shape[k--]) {
        made->tensor.shape[k] = tensor->shape[k];
        made->tensor.strides[k] = stride;
    }
    Py_IncRef(owner);
    py_object *capsule = PyCapsule_New(made, untaken, destroy_capsule);
    if (!capsule) let_go(made);
    return capsule;
}
