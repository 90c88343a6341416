// A script is what a recording launches, in order. Running the same steps against it finds the few
// kernels whose arguments or grids differ, and changes those where they stand in the graph. That
// takes a fraction of the time of a capture.
#pragma once

#include "backend/cuda/device.h"

typedef struct tn_script_line tn_script_line;

struct tn_script {
    tn_arena *arena;
    TN_VECTOR(tn_script_line) lines;
    // While it is patched, and nothing is queued.
    void *executable;
    int next;
    bool failed;
};

static inline bool tn_is_patching(const tn_cuda_queue *queue) {
    return queue->script && queue->script->executable;
}

// Launches a kernel, whose one parameter is `arguments`, and adds it to any script that is being
// written. If one is being patched, it does only that.
void tn_queue_kernel(tn_cuda_queue *queue, const tn_launch_config *config, void *function,
                     void *arguments, size_t bytes);

// Comes before work that cannot be patched, such as a copy or a library's call: `kind` and `facts`
// are all that tells it from other work. False if it is not to be queued.
bool tn_admit_work(tn_cuda_queue *queue, const void *kind, const void *facts, size_t bytes);

// Whether the scripts differ only in grids, arguments and facts. Then one can take the other's
// nodes.
bool tn_scripts_match(const tn_script *a, const tn_script *b);
void tn_inherit_nodes(tn_script *fresh, const tn_script *old);
