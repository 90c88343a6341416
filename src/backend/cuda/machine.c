// What this machine offers, as text: NVIDIA's driver and libraries, found as an engine finds them.
#include <dlfcn.h>
#include <string.h>

#include "backend/cuda/api/load.h"
#include "base/text.h"
#include "base/threads.h"

typedef struct survey {
    tn_text text;
    int cuda_major;
    char **result;
} survey;

static const char *file_holding(const void *address) {
    Dl_info holder;
    return dladdr(address, &holder) && holder.dli_fname ? holder.dli_fname : "?";
}

static void survey_driver(void *argument) {
    survey *s = argument;
    tn_driver_api driver;
    tn_load_driver(&driver);
    int version = 0, count = 0, result = driver.cuInit(0);
    const char *reason = "unknown error";
    if (result != 0) driver.cuGetErrorString(result, &reason);
    if (result != 0) tn_raise(TN_UNAVAILABLE, "cuInit failed: %s", reason);
    driver.cuDriverGetVersion(&version);
    driver.cuDeviceGetCount(&count);
    if (version / 1000 == TN_OLDEST_CUDA) s->cuda_major = TN_OLDEST_CUDA;
    tn_print(&s->text, "for CUDA %d.%d, %s", version / 1000, version % 1000 / 10,
             file_holding((void *)driver.cuInit));
    for (int gpu = 0; gpu < count; gpu++) {
        char name[256] = "";
        int handle = 0, major = 0, minor = 0;
        driver.cuDeviceGet(&handle, gpu);
        driver.cuDeviceGetName(name, (int)sizeof name - 1, handle);
        driver.cuDeviceGetAttribute(&major, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                    handle);
        driver.cuDeviceGetAttribute(&minor, TN_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                    handle);
        tn_print(&s->text, "\nGPU %-7d%s (sm_%d%d)", gpu, name, major, minor);
    }
}

static void survey_nvrtc(void *argument) {
    survey *s = argument;
    tn_nvrtc_api nvrtc;
    tn_load_nvrtc(&nvrtc, s->cuda_major);
    tn_print(&s->text, "%s", file_holding((void *)nvrtc.nvrtcCreateProgram));
}

static void survey_cublaslt(void *argument) {
    survey *s = argument;
    tn_cublaslt_api cublaslt;
    tn_load_cublaslt(&cublaslt, s->cuda_major);
    size_t version = cublaslt.cublasLtGetVersion();
    tn_print(&s->text, "%zu.%zu, %s", version / 10000, version / 100 % 100,
             file_holding((void *)cublaslt.cublasLtGetVersion));
}

static void survey_cudnn(void *argument) {
    survey *s = argument;
    tn_cudnn_api cudnn;
    tn_load_cudnn(&cudnn);
    size_t version = cudnn.cudnnGetVersion();
    tn_print(&s->text, "%zu.%zu, %s", version / 10000, version / 100 % 100,
             file_holding((void *)cudnn.cudnnGetVersion));
}

static void print_absence(tn_text *text, const char *consequence) {
    tn_print(text, "missing, %s\n  ", consequence);
    tn_print(text, "%s", tn_last_error());
}

static void describe(tn_arena *arena, void *argument) {
    static const struct {
        const char *title, *consequence;
        void (*survey)(void *);
    } parts[] = {
        {"driver", "so nothing runs on a GPU", survey_driver},
        {"NVRTC", "so only GPU engines that were built elsewhere run", survey_nvrtc},
        {"cuBLASLt", "so a GPU uses Tenon's own matmuls, and float32 ones may be slow",
         survey_cublaslt},
        {"cuDNN", "so a GPU uses Tenon's own convolutions, and float32 ones may be slow",
         survey_cudnn},
    };
    survey *s = argument;
    s->text.arena = arena;
    tn_print(&s->text, "%-11s%s, %s\n", "library", TN_VERSION, file_holding(parts));
    tn_print(&s->text, "%-11s%d\n", "cores", tn_available_cores());
    for (int i = 0; i < TN_COUNT(parts); i++) {
        tn_print(&s->text, "%-11s", parts[i].title);
        if (tn_protect(parts[i].survey, s) != TN_OK) print_absence(&s->text, parts[i].consequence);
        tn_print(&s->text, "\n");
    }
    *s->result = strdup(s->text.bytes);
    if (!*s->result) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
}

tn_status tn_describe_machine(char **text) {
    if (!text) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    return tn_with_arena(describe, &(survey){.cuda_major = TN_LATEST_CUDA, .result = text});
}
