// Puts a kernel's source together, and compiles it to a cubin with NVRTC. The store's key leaves
// out NVRTC's version, so that a hit needs no NVRTC; a cubin that the driver refuses is made again.
#include "backend/cuda/module.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/embedded.h"

enum { PLAIN_SHARED_BYTES = 48 << 10, PORTABLE_CLUSTER = 8, PRELUDE_BYTES = 1024 };

typedef struct tn_compiler {
    tn_cuda_device *device;
    tn_table modules;
    tn_hash seed; // all but the source that a cubin is made from
    const char *options[3];
    TN_VECTOR(const char *) header_names, header_texts;

    pthread_mutex_t lock; // for the rest
    bool loaded;
    tn_nvrtc_api nvrtc;
} tn_compiler;

static void unload(const tn_cuda_device *device, tn_module *module) {
    if (module->handle) device->driver.cuModuleUnload(module->handle);
    *module = (tn_module){.key = module->key};
}

static void close_compiler(void *argument) {
    tn_compiler *compiler = argument;
    for (size_t i = 0; i < compiler->modules.capacity; i++)
        if (compiler->modules.entries[i].key)
            unload(compiler->device, compiler->modules.entries[i].value);
    pthread_mutex_destroy(&compiler->lock);
}

static tn_compiler *open_compiler(tn_cuda_device *device) {
    tn_arena *arena = &device->arena;
    tn_compiler *compiler = TN_NEW(arena, tn_compiler, 1);
    compiler->device = device;
    compiler->modules.arena = arena;
    pthread_mutex_init(&compiler->lock, NULL);
    tn_defer(arena, close_compiler, compiler);

    compiler->options[0] = tn_format(arena, "--gpu-architecture=sm_%d%s", device->architecture,
                                     device->gpu.has_wgmma ? "a" : "");
    compiler->options[1] = "--std=c++17";
    compiler->options[2] = "--device-as-default-execution-space";
    for (int i = 0; i < TN_COUNT(compiler->options); i++)
        compiler->seed = tn_hash_string(compiler->seed, compiler->options[i]);
    for (const tn_embedded_file *file = tn_embedded_files; file->name; file++) {
        TN_PUSH(arena, compiler->header_names, file->name);
        TN_PUSH(arena, compiler->header_texts, file->text);
        compiler->seed = tn_hash_string(tn_hash_string(compiler->seed, file->name), file->text);
    }
    // A stand-in for the driver may run code of another kind.
    const char *driver = tn_cuda_setting("TENON_CUDA_DRIVER");
    if (driver && !device->base.absent) compiler->seed = tn_hash_string(compiler->seed, driver);
    return compiler;
}

// What comes before the printer's text.
static void print_prelude(char prelude[PRELUDE_BYTES], const tn_gpu *gpu, const tn_kernel *kernel) {
    char maps[64] = "";
    if (kernel->map_count)
        snprintf(maps, sizeof(maps), "tn_tensor_map maps[%d]; ", kernel->map_count);
    int length =
        snprintf(prelude, PRELUDE_BYTES,
                 "#define TN_ARCH %d\n"
                 "#define TN_NAME %s\n"
                 "#include \"warp.cuh\"\n"
                 "#include \"scalar.h\"\n"
                 "typedef %s tn_index;\n"
                 "struct alignas(64) tn_tensor_map { unsigned char bytes[%d]; };\n"
                 "struct tn_arguments { %stn_slot slot[%d]; };\n\n",
                 gpu->architecture, kernel->name, kernel->printer->wide ? "long long" : "int",
                 TN_TENSOR_MAP_BYTES, maps, kernel->printer->signature.count);
    TN_ASSERT(length < PRELUDE_BYTES);
}

tn_module *tn_module_of(tn_cuda_device *device, const tn_kernel *kernel) {
    if (!device->compiler) device->compiler = open_compiler(device);
    tn_compiler *compiler = device->compiler;
    char prelude[PRELUDE_BYTES];
    print_prelude(prelude, &device->gpu, kernel);
    tn_hash key = tn_hash_string(tn_hash_string(compiler->seed, prelude),
                                 tn_text_string(&kernel->printer->text));
    tn_module *module = tn_table_get(&compiler->modules, &key, sizeof(key));
    if (!module) {
        module = TN_NEW(&device->arena, tn_module, 1);
        module->key = key;
        tn_table_set(&compiler->modules, &key, sizeof(key), module);
    }
    return module;
}

typedef struct build {
    tn_cuda_device *device;
    tn_module *module;
    const tn_kernel *kernel;
    const char *file_name;
    tn_text source;
    void *program;
    tn_bytes cubin;
} build;

static void dump_source(tn_arena *arena, void *argument) {
    const build *job = argument;
    const char *folder = tn_cuda_setting("TENON_DUMP");
    mkdir(folder, 0777);
    tn_output_file *file = tn_create_file(arena, tn_format(arena, "%s/%s", folder, job->file_name));
    tn_write_file(file, job->source.bytes, job->source.length);
    tn_commit_file(file, false);
}

static void load_nvrtc(void *argument) {
    tn_compiler *compiler = argument;
    if (!compiler->loaded) tn_load_nvrtc(&compiler->nvrtc, compiler->device->cuda_major);
    compiler->loaded = true;
}

static void check_nvrtc(const tn_nvrtc_api *nvrtc, const char *call, int result) {
    if (result)
        tn_raise(TN_DEVICE_ERROR, "%s failed: %s", call, nvrtc->nvrtcGetErrorString(result));
}
#define NVRTC(call, ...) check_nvrtc(nvrtc, #call, nvrtc->call(__VA_ARGS__))

static void destroy_program(void *argument) {
    build *job = argument;
    job->device->compiler->nvrtc.nvrtcDestroyProgram(&job->program);
}

static void compile(tn_arena *arena, build *job) {
    tn_compiler *compiler = job->device->compiler;
    pthread_mutex_lock(&compiler->lock);
    tn_status status = tn_protect(load_nvrtc, compiler);
    pthread_mutex_unlock(&compiler->lock);
    tn_check(status);

    const tn_nvrtc_api *nvrtc = &compiler->nvrtc;
    NVRTC(nvrtcCreateProgram, &job->program, job->source.bytes, job->file_name,
          compiler->header_names.count, compiler->header_texts.items, compiler->header_names.items);
    tn_defer(arena, destroy_program, job);
    job->device->base.compiler_calls++;
    int result =
        nvrtc->nvrtcCompileProgram(job->program, TN_COUNT(compiler->options), compiler->options);
    size_t size = 0;
    if (result != 0) {
        NVRTC(nvrtcGetProgramLogSize, job->program, &size);
        char *log = TN_NEW(arena, char, size + 1);
        NVRTC(nvrtcGetProgramLog, job->program, log);
        tn_raise(TN_DEVICE_ERROR, "nvrtcCompileProgram failed for %s with %s: %s\n%.2000s",
                 job->file_name, compiler->options[0], nvrtc->nvrtcGetErrorString(result), log);
    }
    NVRTC(nvrtcGetCUBINSize, job->program, &size);
    char *cubin = TN_NEW(arena, char, size + 1);
    NVRTC(nvrtcGetCUBIN, job->program, cubin);
    tn_blob blob = {TN_BLOB_DEVICE_CODE, job->module->key, {(const uint8_t *)cubin, size}};
    job->cubin = tn_store_put(job->device->base.store, blob);
    if (!job->cubin.data) tn_raise(TN_OUT_OF_MEMORY, "there is no memory left for a kernel");
}

static void load(void *argument) {
    const build *job = argument;
    tn_module *module = job->module;
    unload(job->device, module);
    if (!job->device->base.absent) {
        void *handle = NULL;
        TN_DRIVER(job->device, cuModuleLoadData, &handle, job->cubin.data);
        module->handle = handle;
        TN_DRIVER(job->device, cuModuleGetFunction, &module->function, handle, job->kernel->name);
    }
    module->ready = true;
}

static void build_module(tn_arena *arena, void *argument) {
    build *job = argument;
    const tn_kernel *kernel = job->kernel;
    int slots = kernel->printer->signature.count;
    if (kernel->map_count * TN_TENSOR_MAP_BYTES + slots * (int)sizeof(tn_slot) > TN_ARGUMENT_BYTES)
        tn_raise(TN_UNSUPPORTED, "a kernel has %d arguments, which is more than CUDA takes", slots);

    char prelude[PRELUDE_BYTES];
    print_prelude(prelude, &job->device->gpu, kernel);
    job->source.arena = arena;
    tn_print(&job->source, "%s%s", prelude, tn_text_string(&kernel->printer->text));
    job->file_name = tn_format(arena, "%s_%016" PRIx64 ".cu", kernel->name, job->module->key.low);
    if (tn_cuda_setting("TENON_DUMP")) tn_check(tn_with_arena(dump_source, job));

    job->cubin = tn_store_get(job->device->base.store, TN_BLOB_DEVICE_CODE, job->module->key);
    if (job->cubin.data) {
        tn_status status = tn_protect(load, job);
        if (status == TN_OUT_OF_MEMORY) tn_reraise(status);
        if (status == TN_OK) return;
    }
    compile(arena, job);
    load(job);
}

void tn_build_module(tn_cuda_device *device, tn_module *module, const tn_kernel *kernel) {
    tn_check(tn_with_arena(build_module, &(build){device, module, .kernel = kernel}));
}

void tn_allow_launch(const tn_cuda_device *device, tn_module *module, const tn_kernel *kernel) {
    if (device->base.absent) return;
    int bytes = kernel->spreads ? device->gpu.shared_bytes : kernel->shared_bytes;
    if (bytes > PLAIN_SHARED_BYTES && bytes > module->shared_bytes) {
        TN_DRIVER(device, cuFuncSetAttribute, module->function,
                  TN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
        module->shared_bytes = bytes;
    }
    int blocks = 1;
    for (int i = 0; i < 3; i++) blocks *= kernel->cluster[i] ? kernel->cluster[i] : 1;
    if (blocks > PORTABLE_CLUSTER)
        TN_DRIVER(device, cuFuncSetAttribute, module->function,
                  TN_CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
}

void tn_drop_module(tn_cuda_device *device, tn_module *module) {
    if (module->kept || !module->ready) return;
    tn_store_forget(device->base.store, TN_BLOB_DEVICE_CODE, module->key);
    unload(device, module);
}
