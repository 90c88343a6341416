// Ways to run a step on the GPU. Each generator offers the candidates that suit a step; the back
// end compiles them, times them where there is a choice, and keeps the fastest.
#pragma once

#include <string.h>

#include "backend/cuda/temporaries.h"
#include "backend/source/printer.h"

// What generators may assume of the GPU, whether or not one is present.
typedef struct tn_gpu {
    int architecture; // the forms to use: 80, 86, 89, 90, ...
    bool has_wgmma;   // the code is compiled for sm_90a
    int multiprocessors;
    int shared_bytes; // the most that one block may have
    bool deterministic;
    bool lowers_precision; // the build asks for less than the model's own types
    bool tf32;             // and that is tf32
    bool strict_tiles;     // three products on its tensor cores are faster than one without
} tn_gpu;

// A TMA descriptor that the back end encodes at each launch. Innermost dimension first.
typedef struct tn_tensor_map {
    const tn_value *value; // its storage is the element type
    bool pairs;            // unless each element is two of the value's
    bool rounds;           // loads round float32 to tf32
    tn_dim offset;         // in elements, as the strides are
    int rank;
    tn_dim sizes[5];
    tn_dim strides[5]; // strides[0] is 1
    int box[5];
    int steps[5];      // the traversal strides; 0 means 1
    int swizzle_bytes; // 0, 32, 64 or 128
    // With `im2col`, box[0] is the channels and box[1] the pixels of one copy.
    bool im2col;
    tn_dim lower_corner[3], upper_corner[3];
} tn_tensor_map;

// One launch of one NVRTC program, whose source is, in order:
//   TN_ARCH and TN_NAME; #include "warp.cuh"; #include "scalar.h"; `tn_index`;
//   struct tn_arguments { tn_tensor_map maps[]; tn_slot slot[]; }, each map 128 bytes aligned to
//   64; the printer's text, which may #include any embedded template and opens one TN_KERNEL.
// Its caller's buffers are aligned to 16 bytes, and all others to 256. It must keep the rules of
// programmatic dependent launch. A launch with an empty grid is skipped.
typedef struct tn_kernel {
    const char *name; // a C identifier, for profilers
    tn_printer *printer;
    tn_dim grid[3]; // NULL means 1
    int threads;
    int shared_bytes;
    bool writes_byproduct; // it stores its product's second output too
    bool can_share;        // a map's work suits any block of whole warps, so it can go in a bundle
    // About how many of a multiprocessor's cycles one block uses up, if several fit on it; or NULL.
    tn_dim block_cycles;
    bool spreads;   // its blocks may be long, and are to be dealt out evenly
    int cluster[3]; // all 0 for none
    int map_count;
    tn_tensor_map maps[3 + TN_MOST_PARTS];
    // Spare slots that the back end fills, or 0 for none: with the frame's workspace, and with the
    // queue's TN_CUDA_COUNTERS unsigned counters, which are zero and must be left zero.
    int workspace_slot;
    int counters_slot;
    int next_weights_slot; // the first of two, for next_weights.cuh
    int course_slot;       // the cue's course
    int paired_slot;       // whether the pace is TN_PACE_PAIRED
} tn_kernel;

enum {
    TN_PRODUCT_STEP = 64,            // how much of the depth a matmul template takes at a time
    TN_CUDA_COUNTERS = 1 << 12,      // a kernel needs at most four for each multiprocessor
    TN_RESERVED_SHARED_BYTES = 1024, // that the system keeps for each block
};

typedef struct tn_candidate {
    const char *label; // for people, and to store the choice: unique among a step's candidates
    // A call into one of NVIDIA's libraries, which says where among the kernels it runs; or NULL.
    const struct tn_library_call *library;
    TN_VECTOR(tn_kernel) kernels;
    bool picks_one;                // at any size, only one of them has a grid
    tn_dim workspace;              // bytes, or NULL
    tn_temporaries temporaries;    // within that
    int64_t least_rows, most_rows; // of a matmul, that it is worth timing at; 0 for any
} tn_candidate;

// Likeliest first: the first runs where nothing can be timed. Each is right at every size.
typedef TN_VECTOR(tn_candidate) tn_candidates;

static inline bool tn_is_offered(const tn_candidates *candidates, const char *label) {
    for (int i = 0; i < candidates->count; i++)
        if (!strcmp(candidates->items[i].label, label)) return true;
    return false;
}

// Appends to `candidates`, in the IR's arena.
typedef void tn_generator(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates);

// The likeliest kernel for a MAP or SCATTER step.
tn_kernel tn_cuda_map_kernel(const tn_gpu *gpu, const tn_step *step);

tn_generator tn_cuda_map_candidates;       // a MAP with no members, or a SCATTER; at least one
tn_generator tn_cuda_bundle_candidates;    // a MAP with members; one
tn_generator tn_cuda_matmul_candidates;    // MATMUL and CONV; it may offer none
tn_generator tn_cuda_depthwise_candidates; // a CONV with a panel; it may offer none
tn_generator tn_cuda_attention_candidates; // at least one

// For a matmul that may have only a few rows. It goes last, since it knows its place among the
// rest.
tn_generator tn_cuda_streaming_candidates;

static inline bool tn_is_product(const tn_step *step) {
    return step->primitive == TN_MATMUL_NODE || step->primitive == TN_CONV_NODE;
}

static inline int64_t tn_divide_up(int64_t x, int64_t divisor) {
    return (x + divisor - 1) / divisor;
}

// How many blocks with this much shared memory one multiprocessor can hold.
static inline int tn_blocks_by_shared_bytes(const tn_gpu *gpu, int bytes) {
    return (gpu->shared_bytes + TN_RESERVED_SHARED_BYTES) / (bytes + TN_RESERVED_SHARED_BYTES);
}
