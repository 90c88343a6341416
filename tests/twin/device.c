// The twin's GPU, its one context, its memory and its modules.
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "api.h"
#include "fenced.h"
#include "include/twin.h"

enum { MULTIPROCESSORS = 4, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };

static atomic_int lasting_error;
static _Thread_local int context_depth;

int twin_refuse(int error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("twin: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    return error;
}

int cuGetErrorString(int error, const char **text) {
    switch (error) {
    case 0: *text = "no error"; return 0;
#define X(name, number, message)                                                                   \
    case number: *text = (message); return 0;
        TWIN_ERRORS(X)
#undef X
    default: *text = NULL; return TWIN_INVALID_VALUE;
    }
}

// ---- The device ----

static int multiprocessors(void) {
    const char *setting = getenv("TENON_TWIN_MULTIPROCESSORS");
    return setting ? (int)strtol(setting, NULL, 10) : MULTIPROCESSORS;
}

int twin_architecture(void) {
    const char *setting = getenv("TENON_TWIN_ARCH");
    if (!setting || !*setting) return 86;
    return (int)strtol(setting + strcspn(setting, "0123456789"), NULL, 10);
}

int twin_shared_limit(void) {
    int architecture = twin_architecture();
    return (architecture == 80 ? 163 : architecture == 90 || architecture == 100 ? 227 : 99) << 10;
}

// Each loaded module keeps a file open.
int cuInit(unsigned flags) {
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    return flags ? TWIN_INVALID_VALUE : 0;
}

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = 0;
    return ordinal ? TWIN_INVALID_DEVICE : 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Host twin");
    return device ? TWIN_INVALID_DEVICE : 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case TN_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = multiprocessors(); break;
    case TN_CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case TN_CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 1000; break;
    case TN_CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 64; break;
    case TN_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 64 << 10; break;
    case TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = twin_architecture() / 10; break;
    case TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = twin_architecture() % 10; break;
    case TN_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = twin_shared_limit();
        break;
    default: return twin_refuse(TWIN_INVALID_VALUE, "device attribute %d is unknown", attribute);
    }
    return device ? TWIN_INVALID_DEVICE : 0;
}

// ---- The context ----

int twin_context_error(void) {
    if (!context_depth) return twin_refuse(TWIN_INVALID_CONTEXT, "no context is current");
    return lasting_error;
}

int twin_fail_context(void) {
    lasting_error = TWIN_LAUNCH_FAILED;
    return TWIN_LAUNCH_FAILED;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = (void *)&lasting_error;
    return device ? TWIN_INVALID_DEVICE : 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    return device ? TWIN_INVALID_DEVICE : 0;
}

int cuCtxPushCurrent_v2(void *context) {
    if (context != (void *)&lasting_error) return TWIN_INVALID_CONTEXT;
    context_depth++;
    return 0;
}

int cuCtxPopCurrent_v2(void **context) {
    if (!context_depth) return TWIN_INVALID_CONTEXT;
    context_depth--;
    if (context) *context = (void *)&lasting_error;
    return 0;
}

// ---- Memory ----

typedef struct allocation {
    struct allocation *next;
    twin_fenced memory;
    int kind;
} allocation;

static allocation *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_size_t bytes_in_use[DEVICE_MEMORY + 1];

static size_t capacity(int kind) {
    const char *setting = kind == DEVICE_MEMORY ? getenv("TENON_TWIN_MEMORY") : NULL;
    return setting && *setting ? strtoull(setting, NULL, 10) : (size_t)4 << 30;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    *total = capacity(DEVICE_MEMORY);
    *available = *total - bytes_in_use[DEVICE_MEMORY];
    return twin_context_error();
}

static int allocate(void **memory, size_t bytes, int kind) {
    int error = twin_context_error();
    if (error) return error;
    if (!bytes) return twin_refuse(TWIN_INVALID_VALUE, "an allocation of no bytes");
    bool fits = bytes <= capacity(kind) && bytes + bytes_in_use[kind] <= capacity(kind);
    allocation *made = fits ? malloc(sizeof *made) : NULL;
    if (!made) return TWIN_OUT_OF_MEMORY;
    *made = (allocation){.memory = twin_allocate(bytes, 256), .kind = kind};
    *memory = made->memory.start;
    if (!*memory) {
        free(made);
        return TWIN_OUT_OF_MEMORY;
    }
    pthread_mutex_lock(&allocations_lock);
    made->next = allocations;
    allocations = made;
    bytes_in_use[kind] += bytes;
    pthread_mutex_unlock(&allocations_lock);
    return 0;
}

// A stray write is found too late for any caller to report it, so it ends the process.
static int release(void *memory, int kind) {
    if (!context_depth) return twin_context_error();
    if (!memory) return 0;
    pthread_mutex_lock(&allocations_lock);
    allocation **link = &allocations;
    while (*link && ((*link)->memory.start != memory || (*link)->kind != kind))
        link = &(*link)->next;
    allocation *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&allocations_lock);
    if (!found) return twin_refuse(TWIN_INVALID_VALUE, "%p is freed but not allocated", memory);
    if (!twin_release(found->memory)) {
        twin_refuse(0, "something wrote outside an allocation of %zu bytes", found->memory.bytes);
        abort();
    }
    bytes_in_use[kind] -= found->memory.bytes;
    free(found);
    return 0;
}

// The kind of memory at an address, or 0; and how many bytes follow it there.
static int find(const void *at, size_t *room) {
    int kind = 0;
    *room = SIZE_MAX;
    pthread_mutex_lock(&allocations_lock);
    for (const allocation *a = allocations; a && !kind; a = a->next) {
        size_t offset = (uintptr_t)at - (uintptr_t)a->memory.start;
        if (offset >= a->memory.bytes) continue;
        kind = a->kind;
        *room = a->memory.bytes - offset;
    }
    pthread_mutex_unlock(&allocations_lock);
    return kind;
}

bool twin_within_bounds(const void *start, size_t bytes) {
    size_t room;
    find(start, &room);
    return bytes <= room;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
    return allocate(memory, bytes, DEVICE_MEMORY);
}

int cuMemFree_v2(void *memory) {
    return release(memory, DEVICE_MEMORY);
}

int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    (void)flags;
    return allocate(memory, bytes, HOST_MEMORY);
}

int cuMemFreeHost(void *memory) {
    return release(memory, HOST_MEMORY);
}

int cuPointerGetAttribute(void *value, int attribute, const void *memory) {
    size_t room;
    int kind = find(memory, &room);
    if (attribute != TN_CU_POINTER_ATTRIBUTE_MEMORY_TYPE || !kind) return TWIN_INVALID_VALUE;
    *(unsigned *)value = (unsigned)kind;
    return 0;
}

// ---- Modules ----

int cuModuleLoadData(void **module, const void *image) {
    int error = twin_context_error();
    if (error) return error;
    twin_image head;
    memcpy(&head, image, sizeof head);
    if (memcmp(head.magic, TWIN_MAGIC, sizeof head.magic) != 0) return TWIN_INVALID_IMAGE;
    twin_module *made = calloc(1, sizeof *made);
    if (!made) return TWIN_OUT_OF_MEMORY;
    made->shared_limit = 48 << 10;
    made->file = memfd_create("kernel", MFD_CLOEXEC);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", made->file);
    if (write(made->file, (const char *)image + sizeof head, head.bytes) == (ssize_t)head.bytes)
        made->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (made->library) made->kernel = dlsym(made->library, "twin_kernel_entry");
    if (!made->kernel) {
        const char *why = dlerror();
        twin_refuse(0, "cannot load a kernel: %s", why ? why : "its file cannot be written");
        cuModuleUnload(made);
        return TWIN_INVALID_IMAGE;
    }
    *module = made;
    return 0;
}

int cuModuleUnload(void *module) {
    twin_module *loaded = module;
    if (loaded->library) dlclose(loaded->library);
    close(loaded->file);
    free(loaded);
    return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = module;
    return strcmp(((twin_module *)module)->kernel->name, name) ? TWIN_NOT_FOUND : 0;
}

int cuFuncSetAttribute(void *function, int attribute, int value) {
    if (attribute == TN_CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return 0;
    if (attribute != TN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return twin_refuse(TWIN_INVALID_VALUE, "function attribute %d is unknown", attribute);
    if (value > twin_shared_limit())
        return twin_refuse(TWIN_INVALID_VALUE, "a block cannot have %d shared bytes", value);
    ((twin_module *)function)->shared_limit = value;
    return 0;
}
