// Refitting an engine file. Its kernels and tuning choices are carried over as they are.
#include "runtime/engine.h"
#include "runtime/engine_file.h"

typedef struct file_refit {
    const char *path, *output;
    const tn_named_tensor *weights;
    int count;
    const tn_runtime_options *runtime;

    tn_engine_file file;
    tn_fitting fitted;
    tn_device common;
} file_refit;

// Kernels may hold a small constant's elements, and the range of any integers.
static bool may_change_kernels(const tn_network *before, const tn_network *after) {
    for (int i = 0; i < after->graph.initializers.count; i++) {
        const tn_onnx_tensor *tensor = &after->graph.initializers.items[i];
        if (tensor->data == before->graph.initializers.items[i].data) continue;
        if (!tn_is_float(tensor->type) ||
            tn_type_bytes(tensor->type, tn_element_count(tensor->rank, tensor->shape)) <= 256)
            return true;
    }
    return false;
}

static void adopt_blobs(const file_refit *r, bool host_code) {
    for (int i = 0; i < r->file.blobs.count; i++)
        if ((host_code || r->file.blobs.items[i].kind != TN_BLOB_HOST_CODE) &&
            !tn_store_adopt(r->common.store, r->file.blobs.items[i]))
            tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
}

static void compile_what_changed(void *argument) {
    const file_refit *r = argument;
    tn_fill_store(r->fitted.network, r->file.device, &r->common);
}

static void refit_file(tn_arena *arena, void *argument) {
    file_refit *r = argument;
    tn_runtime_options runtime;
    tn_read_sized(&runtime, sizeof runtime, r->runtime, "tn_runtime_options");
    tn_hooks *hooks = TN_NEW(arena, tn_hooks, 1);
    tn_read_sized(hooks, sizeof *hooks, runtime.hooks, "tn_hooks");
    r->file = tn_read_engine_file(r->path);
    tn_network *network = r->file.network;
    tn_pool *pool =
        tn_pool_create(arena, runtime.threads > 0 ? runtime.threads : tn_available_cores());
    r->fitted =
        tn_fit_weights(network, (tn_fitting){.network = network}, r->weights, r->count, pool);
    r->common = (tn_device){.build = &r->file.build,
                            .hooks = hooks,
                            .store = tn_store_create(arena, runtime.cache),
                            .pool = pool,
                            .gpu = runtime.gpu};
    if (r->fitted.network && may_change_kernels(network, r->fitted.network)) {
        adopt_blobs(r, runtime.trust_host_code);
        tn_status status = tn_protect(compile_what_changed, r);
        if (status != TN_UNAVAILABLE)
            tn_check(status);
        else
            tn_log(hooks, TN_WARNING,
                   "a small or integer weight changed, so opening the engine may compile; that "
                   "could not be done here: %s",
                   tn_last_error());
    }
    adopt_blobs(r, true);
    tn_write_engine((tn_engine_target){.path = r->output},
                    r->fitted.network ? r->fitted.network : network, &r->file.build, r->file.device,
                    r->common.store);
}

tn_status tn_engine_refit_file(const char *path, const tn_named_tensor *weights, int count,
                               const tn_runtime_options *runtime, const char *output) {
    if (!path || !output) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    file_refit r = {path, output, weights, count, .runtime = runtime};
    tn_status status = tn_with_arena(refit_file, &r);
    tn_network_destroy(r.fitted.network);
    tn_network_destroy(r.file.network);
    return status;
}
