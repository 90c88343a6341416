// The library looks the driver's functions up with dlsym, and is given versions of those that make
// and destroy things which go through the ledger.
#include "driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/api/driver.h"
#include "ledger.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier)
void *__real_dlsym(void *library, const char *name);

static tn_driver_api real;
static int (*get_memory_info)(size_t *free, size_t *total);
static void *context;

static void check(int result, const char *call) {
    if (result) give_up("%s failed with CUDA error %d", call, result);
}
#define DRIVER(call, ...) check(real.call(__VA_ARGS__), #call)

static void open_driver(void) {
    const char *named = getenv("TENON_CUDA_DRIVER");
    void *library = dlopen(named ? named : "libcuda.so.1", RTLD_LAZY);
    if (!library) give_up("%s", dlerror());
#define X(result, name, ...) *(void **)&real.name = __real_dlsym(library, #name);
    TN_DRIVER_FUNCTIONS(X)
#undef X
    *(void **)&get_memory_info = __real_dlsym(library, "cuMemGetInfo_v2");
    DRIVER(cuInit, 0);
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
}

void enter_gpu(const trial *t) {
    if (t->runtime.device != TN_DEVICE_CUDA) return;
    if (!context) open_driver();
    DRIVER(cuCtxPushCurrent_v2, context);
}

void *create_stream(void) {
    void *stream = NULL;
    if (context) DRIVER(cuStreamCreate, &stream, TN_CU_STREAM_NON_BLOCKING);
    return stream;
}

void destroy_stream(void *stream) {
    if (stream) DRIVER(cuStreamDestroy_v2, stream);
}

int64_t gpu_bytes_in_use(void) {
    size_t available = 0, total = 0;
    if (context) check(get_memory_info(&available, &total), "cuMemGetInfo");
    return (int64_t)(total - available);
}

void *take_gpu_memory(size_t bytes) {
    void *memory = NULL;
    return context && real.cuMemAlloc_v2(&memory, bytes) == 0 ? memory : NULL;
}

void give_gpu_memory(void *memory) {
    if (memory) DRIVER(cuMemFree_v2, memory);
}

// ---- What the library is given ----

// X(name, parameters, arguments). The first parameter receives what is made.
#define MAKERS(X)                                                                                  \
    X(cuMemAlloc_v2, (void **made, size_t bytes), (made, bytes))                                   \
    X(cuMemHostAlloc, (void **made, size_t bytes, unsigned flags), (made, bytes, flags))           \
    X(cuStreamCreate, (void **made, unsigned flags), (made, flags))                                \
    X(cuEventCreate, (void **made, unsigned flags), (made, flags))                                 \
    X(cuModuleLoadData, (void **made, const void *image), (made, image))                           \
    X(cuGraphInstantiateWithFlags, (void **made, void *graph, unsigned long long flags),           \
      (made, graph, flags))

// clang-format off
#define DESTROYERS(X)                                                                              \
    X(cuMemFree_v2) X(cuMemFreeHost) X(cuStreamDestroy_v2) X(cuEventDestroy_v2) X(cuModuleUnload)  \
    X(cuGraphExecDestroy) X(cuGraphDestroy)
// clang-format on

#define X(name, parameters, arguments)                                                             \
    static int counted_##name parameters {                                                         \
        int result = refuses() ? TN_CUDA_ERROR_OUT_OF_MEMORY : real.name arguments;                \
        count_driver_objects(result == 0);                                                         \
        return result;                                                                             \
    }
MAKERS(X)
#undef X

#define X(name)                                                                                    \
    static int counted_##name(void *object) {                                                      \
        int result = real.name(object);                                                            \
        count_driver_objects(-(result == 0));                                                      \
        return result;                                                                             \
    }
DESTROYERS(X)
#undef X

static int counted_cuStreamEndCapture(void *stream, void **graph) {
    int result = real.cuStreamEndCapture(stream, graph);
    count_driver_objects(result == 0);
    return result;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier)
void *__wrap_dlsym(void *library, const char *name) {
#define ONE(function)                                                                              \
    if (!strcmp(name, #function)) return (void *)counted_##function;
#define X(function, parameters, arguments) ONE(function)
    MAKERS(X)
    DESTROYERS(ONE)
    ONE(cuStreamEndCapture)
    return __real_dlsym(library, name);
}
