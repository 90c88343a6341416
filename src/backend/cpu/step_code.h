// What the cpu back end keeps for each step: compile.c makes it, and launch.c runs it.
#pragma once

#include "backend/backend.h"
#include "backend/cpu/isa.h"
#include "backend/source/printer.h"

typedef struct tn_cpu_device {
    tn_device common;
    const tn_isa *isa;
    const tn_code_set *codes; // or NULL
} tn_cpu_device;

typedef struct tn_cpu_queue {
    tn_queue common;
    // The last matmul's weights, and the way that it went through them. Weights that are used again
    // at once, as in a recurrent network, go the other way, and start with what is still in cache.
    const void *weights;
    bool backwards;
} tn_cpu_queue;

// The generated functions that a step may have. A view's offset is TN_CPU_OFFSET + its number.
enum {
    TN_CPU_BODY,
    TN_CPU_SPAN,
    TN_CPU_OFFSET,
    TN_CPU_FUNCTIONS = TN_CPU_OFFSET + TN_FIRST_TABLE_VIEW + 2
};

typedef void tn_cpu_kernel(const void *arguments, int64_t first, int64_t end);

typedef struct tn_cpu_code {
    tn_signature signature;
    // TN_CPU_BODY is a tn_cpu_kernel if there are `units`, and otherwise an epilogue or a score
    // map.
    void *functions[TN_CPU_FUNCTIONS];
    tn_dim units;
    tn_dim elements; // that a kernel computes, at about `cost` instructions each
    int cost;
    bool takes_codes;
    const tn_matrix_unit *matrices; // for those; or NULL
    const tn_value *residual;       // floats that an epilogue loads just as it stores, or NULL
    size_t scratch_size;            // for each worker
} tn_cpu_code;

void tn_cpu_compile(tn_device *device, tn_ir *ir, tn_steps steps);
void tn_cpu_launch(tn_queue *queue, const tn_step *step, const tn_frame *frame);
