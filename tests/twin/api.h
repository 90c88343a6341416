// The functions that the twin exports, which are those that the cuda back end looks up, and what
// their files share.
#pragma once

#include <stdbool.h>

#include "backend/cuda/api/driver.h"
#include "backend/cuda/api/nvrtc.h"

#define TWIN_EXPORT(result, name, ...)                                                             \
    __attribute__((visibility("default"))) result name(__VA_ARGS__);
TN_DRIVER_FUNCTIONS(TWIN_EXPORT)
TN_NVRTC_FUNCTIONS(TWIN_EXPORT)
TWIN_EXPORT(int, cuMemGetInfo_v2, size_t *available, size_t *total) // for tests/stress

// X(name, the driver's number, text)
#define TWIN_ERRORS(X)                                                                             \
    X(INVALID_VALUE, 1, "invalid argument")                                                        \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                           \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                               \
    X(INVALID_IMAGE, 200, "device kernel image is invalid")                                        \
    X(INVALID_CONTEXT, 201, "invalid device context")                                              \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                              \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")                \
    X(NOT_FOUND, 500, "named symbol not found")                                                    \
    X(LAUNCH_FAILED, 719, "unspecified launch failure")                                            \
    X(CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing")                \
    X(CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture")         \
    X(UPDATE_FAILURE, 910, "the graph update was not performed")

enum {
#define X(name, number, text) TWIN_##name = (number),
    TWIN_ERRORS(X)
#undef X
};

// Says why on standard error, and returns `error`.
__attribute__((format(printf, 2, 3))) int twin_refuse(int error, const char *format, ...);

// What a call that needs a context fails with, or 0. After a kernel's fault, every such call fails.
int twin_context_error(void);
int twin_fail_context(void);

int twin_architecture(void);
int twin_shared_limit(void);

// False if the bytes start in one of the driver's allocations and run past its end.
bool twin_within_bounds(const void *start, size_t bytes);

// Queues a host function, with a copy of its argument, as if it were a kernel.
int twin_queue_function(void *stream, void (*run)(const void *), const void *argument,
                        size_t bytes);

// A "cubin" is this, and then a shared object.
typedef struct twin_image {
    char magic[8];
    size_t bytes;
} twin_image;

#define TWIN_MAGIC "TN TWIN"

// A loaded module, which is also its one function.
typedef struct twin_module {
    void *library;
    int file;
    const struct twin_kernel *kernel;
    int shared_limit;
} twin_module;
