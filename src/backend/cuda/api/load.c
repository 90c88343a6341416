// A library is the file that its variable names. Otherwise it is looked for on the loader's path,
// in the toolkit's folders, and in those of NVIDIA's pip packages, latest version first.
#include "backend/cuda/api/load.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

typedef struct symbol {
    const char *name;
    size_t offset;
} symbol;

typedef struct library {
    const char *title;
    const char *variable;
    const char *stem;
    int latest, oldest; // the numbers after ".so."
    const char *advice;
    const symbol *symbols;
    int symbol_count;
} library;

const char *tn_cuda_setting(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

static void *open_file(const char *path) {
    return dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

// Opens the last match that opens, which is usually the latest version.
static void *open_matching(const char *root, int root_length, const char *below, const char *file) {
    char pattern[PATH_MAX];
    int length = snprintf(pattern, sizeof(pattern), "%.*s/%s/%s", root_length, root, below, file);
    glob_t found;
    if (length >= PATH_MAX || pattern[0] != '/' || glob(pattern, 0, NULL, &found) != 0) return NULL;
    void *handle = NULL;
    for (size_t i = found.gl_pathc; i-- > 0 && !handle;) handle = open_file(found.gl_pathv[i]);
    globfree(&found);
    return handle;
}

static void *open_under(const char *root, const char *below, const char *file) {
    return root ? open_matching(root, (int)strlen(root), below, file) : NULL;
}

// `below` starts from the folder of the loaded file that holds `address`.
static void *open_beside(const void *address, const char *below, const char *file) {
    Dl_info holder;
    const char *slash = dladdr(address, &holder) ? strrchr(holder.dli_fname, '/') : NULL;
    if (!slash) return NULL;
    return open_matching(holder.dli_fname, (int)(slash - holder.dli_fname), below, file);
}

#define PIP_FOLDERS "lib/python3*/*-packages/nvidia/*/lib"

static void *search(const char *file) {
    static const char own_address = 0;
    void *handle = open_file(file);
    if (!handle) handle = open_under(tn_cuda_setting("CUDA_HOME"), "lib*", file);
    if (!handle) handle = open_under("/usr/local", "cuda*/lib*", file);
    if (!handle) handle = open_beside(&own_address, "../nvidia/*/lib", file);
    if (!handle) handle = open_under(tn_cuda_setting("VIRTUAL_ENV"), PIP_FOLDERS, file);
    for (const char *path = tn_cuda_setting("PATH"); path && *path && !handle;) {
        size_t length = strcspn(path, ":");
        if (length) handle = open_matching(path, (int)length, "../" PIP_FOLDERS, file);
        path += length + (path[length] == ':');
    }
    if (!handle) handle = open_under(tn_cuda_setting("HOME"), ".local/" PIP_FOLDERS, file);
    return handle;
}

static void *find(const library *wanted) {
    const char *named = tn_cuda_setting(wanted->variable);
    if (named && strcmp(named, "none") == 0)
        tn_raise(TN_UNAVAILABLE, "%s is turned off, since %s is \"none\"", wanted->title,
                 wanted->variable);
    void *handle = named ? open_file(named) : NULL;
    if (named && !handle)
        tn_raise(TN_UNAVAILABLE, "cannot open %s from %s: %s", wanted->title, wanted->variable,
                 dlerror());
    for (int version = wanted->latest; version >= wanted->oldest && !handle; version--) {
        char file[64];
        snprintf(file, sizeof(file), "%s.so.%d", wanted->stem, version);
        handle = search(file);
    }
    if (handle) return handle;
    tn_error(TN_UNAVAILABLE, "cannot find %s (%s.so.%d)", wanted->title, wanted->stem,
             wanted->latest);
    tn_error_note("%s, or set %s to the file", wanted->advice, wanted->variable);
    tn_reraise(TN_UNAVAILABLE);
}

// Returns an address inside the library.
static void *load(const library *wanted, void *api) {
    void *handle = find(wanted), *address = NULL;
    for (int i = 0; i < wanted->symbol_count; i++) {
        address = dlsym(handle, wanted->symbols[i].name);
        if (!address)
            tn_raise(TN_UNAVAILABLE, "%s lacks %s, so it is too old or another library",
                     wanted->title, wanted->symbols[i].name);
        memcpy((char *)api + wanted->symbols[i].offset, &address, sizeof(address));
    }
    return address;
}

#define SYMBOL(result, name, ...) {#name, offsetof(__typeof__(*api), name)},

void tn_load_driver(tn_driver_api *api) {
    static const symbol symbols[] = {TN_DRIVER_FUNCTIONS(SYMBOL)};
    load(&(library){"NVIDIA's driver", "TENON_CUDA_DRIVER", "libcuda", 1, 1,
                    "install a driver for CUDA 12 or later", symbols, TN_COUNT(symbols)},
         api);
}

void tn_load_nvrtc(tn_nvrtc_api *api, int major) {
    static const symbol symbols[] = {TN_NVRTC_FUNCTIONS(SYMBOL)};
    void *address = load(&(library){"NVRTC", "TENON_NVRTC", "libnvrtc", major, TN_OLDEST_CUDA,
                                    "install the CUDA toolkit or NVIDIA's pip package of NVRTC",
                                    symbols, TN_COUNT(symbols)},
                         api);
    // NVRTC opens this by its bare name, which works off the loader's path only once it is loaded.
    open_beside(address, ".", "libnvrtc-builtins.so.*.*");
}

void tn_load_cublaslt(tn_cublaslt_api *api, int major) {
    static const symbol symbols[] = {TN_CUBLASLT_FUNCTIONS(SYMBOL)};
    load(&(library){"cuBLASLt", "TENON_CUBLASLT", "libcublasLt", major, TN_OLDEST_CUDA,
                    "install the CUDA toolkit or NVIDIA's pip package of cuBLAS", symbols,
                    TN_COUNT(symbols)},
         api);
}

void tn_load_cudnn(tn_cudnn_api *api) {
    static const symbol symbols[] = {TN_CUDNN_FUNCTIONS(SYMBOL)};
    load(&(library){"cuDNN", "TENON_CUDNN", "libcudnn", 9, 9, "install cuDNN 9", symbols,
                    TN_COUNT(symbols)},
         api);
}
