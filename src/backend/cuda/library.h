// MATMUL and CONV steps through NVIDIA's libraries. A library plans for one concrete problem at a
// time, and may decline it.
#pragma once

#include "backend/cuda/device.h"

// All that a plan depends on. It has no padding, so its bytes are its key. Sizes are in elements.
typedef struct tn_problem {
    int64_t input_type, output_type;
    int64_t bias_type;      // TN_UNDEFINED for none
    int64_t residual, relu; // whether to add a tensor like the output, and then to clamp at zero
    int64_t rank;   // which of the library's suggestions; TN_ANY_RANK for the first that works
    int64_t varies; // other sizes will follow, so the library may not compile kernels
    int64_t workspace_limit; // bytes
    struct {
        int64_t batch, rows, columns, depth;
        int64_t strides[2][3]; // of a and of b: between matrices, rows and columns
        int64_t alignment[2];  // of their addresses, in bytes
    } matmul;
    struct {
        int64_t input[4], weights[4], output[4]; // as the CONV node has them
        int64_t pitch;                           // of the input's pixels
        int64_t padding[2], stride[2], dilation[2];
    } conv;
} tn_problem;

enum { TN_ANY_RANK = -1 };

typedef struct tn_operands {
    void *inputs[2], *bias, *residual, *output, *workspace;
} tn_operands;

typedef struct tn_library_kind {
    const char *name;
    int ranks;               // how many of its suggestions are worth timing
    bool widens;             // it makes float32 from 16-bit inputs
    int64_t workspace_limit; // for the sizes that are timed
    int64_t usual_workspace; // what a step whose sizes vary is given at least

    // Loads the library, cheaply, and returns the state that the rest take.
    void *(*open)(tn_arena *arena, const tn_cuda_device *device, int64_t *version);
    // A plan that lasts as `arena` does. Raises TN_UNSUPPORTED to decline. Safe from any thread.
    void *(*plan)(void *state, tn_arena *arena, const tn_problem *problem, int64_t *workspace);
    // Queues the work. One thread at a time.
    void (*run)(void *state, void *plan, const tn_operands *operands, tn_cuda_queue *queue);
} tn_library_kind;

extern const tn_library_kind tn_cublaslt_kind, tn_cudnn_kind;

// ---- A device's libraries, and their plans ----

typedef struct tn_library tn_library;
typedef struct tn_library_plan tn_library_plan;

// The library that serves a primitive, or NULL if it cannot be had. Only while compiling.
tn_library *tn_library_for(tn_cuda_device *device, tn_primitive primitive);
const tn_library_kind *tn_kind_of(const tn_library *library);
int64_t tn_library_version(const tn_library *library);

// The plan for a problem, from a bounded cache; NULL, with the reason as this thread's message, if
// the library declines. The plan stays until it is released or the device closes. Safe from any
// thread.
tn_library_plan *tn_acquire_plan(tn_library *library, const tn_problem *problem);
void tn_release_plan(void *plan);
int64_t tn_plan_workspace(const tn_library_plan *plan);
void tn_run_plan(tn_cuda_queue *queue, tn_library_plan *plan, const tn_operands *operands);

// ---- Calls, as candidates hold them ----

typedef struct tn_library_call {
    tn_library *library;
    const tn_step *step;
    tn_view views[2];        // of the first matrix in the batch
    tn_dim batch_strides[2]; // for a matmul
    const tn_value *bias, *residual, *output;
    bool relu;
    int rank;
    int leading;                // how many of the candidate's kernels run before the call
    tn_temporaries temporaries; // the library's own workspace comes after these
} tn_library_call;

// What a call keeps for the sizes that it was compiled for.
typedef struct tn_call_plan {
    tn_problem problem;
    tn_library_plan *plan; // NULL if the step is empty at those sizes
    int64_t workspace;     // the library's own, at every size
} tn_call_plan;

void tn_library_candidates(tn_cuda_device *device, const tn_step *step, tn_candidates *candidates);

tn_problem tn_call_problem(const tn_library_call *call, const int64_t *symbols);
tn_operands tn_call_operands(const tn_library_call *call, const tn_frame *frame);
