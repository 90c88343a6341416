// A module is one kernel's compiled program. Kernels that print the same source share one, which
// lasts as the device does. Only compiling changes modules.
#pragma once

#include "backend/cuda/device.h"

typedef struct tn_module {
    tn_hash key;
    void *function;
    bool ready; // it is loaded; or with no GPU, stored
    bool kept;  // a step runs it
    void *handle;
    int shared_bytes; // the most that launches may ask for so far
} tn_module;

// The module for a kernel, which need not be ready.
tn_module *tn_module_of(tn_cuda_device *device, const tn_kernel *kernel);

// Makes a module ready, from the store or else by NVRTC. Threads may do so for different modules at
// once.
void tn_build_module(tn_cuda_device *device, tn_module *module, const tn_kernel *kernel);

// Allows a ready module the shared memory and the clusters that `kernel` is launched with.
void tn_allow_launch(const tn_cuda_device *device, tn_module *module, const tn_kernel *kernel);

// Unloads a module, and leaves it out of the engine's file, unless it is kept.
void tn_drop_module(tn_cuda_device *device, tn_module *module);

// The size of a kernel's tn_arguments may not pass this.
enum { TN_ARGUMENT_BYTES = 32704 };
