// Tenon's own matmul and convolution kernels. matmul.c reads a step as a product and picks tilings
// for it, matmul_tilings.c lists those and estimates their times, and matmul_kernel.c prints each
// one. matmul_halo.c and matmul_streaming.c offer templates that are outside the tilings.
#pragma once

#include "backend/cuda/candidate.h"

// A convolution's input as the kernel sees it. The axes are the window's, and an image is a volume
// of one slice.
typedef struct tn_conv_geometry {
    tn_dim volumes, in[3], out[3], padding[3];
    int axes;         // 3 if it has slices, else 2
    int64_t channels; // of a group
    tn_window window;
    // In elements, of pixels, lines and images.
    tn_dim strides[3];
} tn_conv_geometry;

static inline int64_t tn_taps_of(const tn_conv_geometry *conv) {
    return conv->window.size[0] * conv->window.size[1] * conv->window.size[2];
}

// A MATMUL or CONV step that the templates can run. They move 8-bit codes in pairs, as if those
// were 16-bit elements, so the depth, channels, strides and offsets here count pairs. A float32
// counts as two.
typedef struct tn_product {
    const tn_step *step;
    tn_ir *ir;
    tn_dim batch, m, n, k;
    bool is_conv;
    int64_t group_filters; // of a convolution in groups, which no tile straddles; else 0
    bool of_codes;
    bool of_floats; // of 32 bits
    bool strict;    // and tensor cores must not round those
    int group;      // of packed weights; else 0
    bool quantized; // its operands or its output are codes
    bool exact; // its sums are, or are float32's own, so its epilogue rounds as the standard does
    tn_dim offsets[2]; // of a and b
    tn_conv_geometry conv;
    bool a_m_major, b_n_major; // the operand lies along that, and not along the depth
    tn_dim a_stride, b_stride; // the strides that are not 1
    int epilogue_cost;         // instructions for each result
    bool gated;                // each pair of its `n` columns makes one result
    int output_bytes;          // for each column

    // For the copy engine, if `steps` is not 0: the steps of the depth, and the convolution's form.
    int steps;
    tn_conv_geometry copied_conv;
    // Results can leave through it.
    bool copies_output;
    // Rows of results may start anywhere in a sector of memory.
    bool ragged;
    // The epilogue's load of a tensor that lies as the output does and is as wide, or NULL.
    tn_expr *residual;
} tn_product;

// The columns that are cut into tiles together: a group's, or all.
static inline tn_dim tn_tiled_columns(const tn_product *product) {
    return product->group_filters ? tn_size(product->ir, product->group_filters) : product->n;
}

// False if no template can run the step.
bool tn_read_product(const tn_gpu *gpu, const tn_step *step, tn_product *product);

// Each has a template, such as matmul_mma.cuh. The last is for packed weights alone.
typedef enum tn_matmul_form {
    TN_FORM_MMA,
    TN_FORM_PERSISTENT,
    TN_FORM_PROMPT,
    TN_FORM_UNPACKING,
} tn_matmul_form;

// A template and its parameters, which it describes.
typedef struct tn_tiling {
    tn_matmul_form form;
    int m, n;
    int stages, a_stages;
    int split;
    int share_a, share_b;
    int warps_m, warps_n;
    int teams, groups, slots;
    int warp_bytes;   // of shared memory, through which each warp's results leave
    int units;        // of packed weights: how many scales a column has in a step,
    int column_bytes; // and the bytes of those and its codes
    bool strict;      // as its product is
    double cycles;    // an estimate, for ranking
} tn_tiling;

typedef TN_VECTOR(tn_tiling) tn_tilings;

// The tilings that fit the GPU, fastest first for a product of this many `rows`.
tn_tilings tn_rank_tilings(const tn_gpu *gpu, const tn_product *product, int64_t rows);

// Whether it suits the paired pace: it takes at most one block and half of each multiprocessor.
bool tn_tiling_pairs(const tn_gpu *gpu, const tn_product *product, int64_t rows,
                     const tn_tiling *tiling);

int tn_tiling_threads(const tn_tiling *tiling);
int tn_tiling_shared_bytes(const tn_tiling *tiling);
int tn_tiling_resident_blocks(const tn_gpu *gpu, const tn_tiling *tiling);
int tn_tiling_slab_columns(const tn_product *product, const tn_tiling *tiling);
const char *tn_tiling_label(tn_arena *arena, const tn_tiling *tiling);

// Adds what tensor cores multiply to the name and the label, unless that is 16-bit floats.
void tn_name_operands(const tn_product *product, tn_kernel *kernel, tn_candidate *candidate);

// An operand's map, from one that counts in the templates' elements.
tn_tensor_map tn_operand_map(const tn_product *product, tn_tensor_map map);

// If the left operand is in parts: makes maps[0] the first one's, and appends the others'.
void tn_add_part_maps(const tn_product *product, tn_kernel *kernel);

tn_candidate tn_tiled_candidate(const tn_gpu *gpu, const tn_product *product,
                                const tn_tiling *tiling);

// For a template outside the tilings: a kernel whose text holds what matmul.cuh needs. Its epilogue
// takes up to `lanes` columns at a time, and is given the product's residual.
tn_kernel tn_begin_product(const tn_product *product, const tn_tiling *tiling, int lanes);

// The same with no residual, and with the wgmma for the tiling's `n`, TN_B and TN_NEXT_WEIGHTS.
tn_kernel tn_begin_wgmma_conv(const tn_gpu *gpu, const tn_product *product, const tn_tiling *tiling,
                              int lanes);

// Appends up to `most` candidates from matmul_halo.cuh, likeliest first, if the product suits it.
void tn_offer_halos(const tn_gpu *gpu, const tn_product *product, int most,
                    tn_candidates *candidates);
