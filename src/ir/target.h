// What a back end can do and what it likes, which is all that the passes and the scheduler know of
// it.
#pragma once

#include "base/types.h"

#define TN_TYPE_BIT(type) ((uint32_t)1 << (type))

typedef struct tn_target {
    // The storage types, as TN_TYPE_BITs, in which it takes each primitive. For a narrow float that
    // it lacks, float32 serves; anything else is rewritten in simpler primitives.
    uint32_t matmul_types;
    uint32_t conv_types;
    uint32_t attention_types;
    // Those of the floats whose products its own kernels tile. Below, these are "tiled floats".
    uint32_t tiled_types;
    bool tf32; // it rounds float32 operands to that
    // The 8-bit types that a matmul's and a convolution's first operand may have, and what the
    // depth or the channels of such a product are made a multiple of.
    uint32_t code_types, conv_code_types;
    int code_alignment;
    uint32_t score_code_types; // those that attention's queries and keys may have
    uint32_t cache_types; // and with float32, the caches that 16-bit attention reads as they lie
    int code_run; // how many channels of codes it reads as fast as one; 0 if that makes no odds
    // A convolution of integer codes may have a filter for each channel, with up to this many taps
    // for each pixel of its input.
    int depthwise_code_taps;
    bool groups_codes; // or any groups whose channels are a multiple of `code_alignment`
    // A convolution of codes makes up for its padding in its epilogue, sooner than copy its input.
    bool mends_edges;
    // For a matmul with packed weights: their panel width, or 0 if it has none.
    int packed_panel;
    bool staggers; // their words
    bool unpacks_fp8;
    bool fixed_point; // it multiplies integer ones faster by activations in that
    // Attention's D and E are constants, multiples of `alignment` and at most this.
    int attention_width;
    bool packs_masks;          // attention reads a mask faster as bits
    bool arranges_biases;      // and one bias faster than two, and in rows of whole `alignment`s
    bool skips_masked_keys;    // it knows the spans of spans.h
    int relative_row_bytes;    // up to heads this wide, it takes tables of relative positions
    bool quantizing_attention; // it takes attention's gain, weighting and quantiser
    // In elements: what attention's strides and a convolution's channels are made multiples of.
    int alignment;
    // In bytes, for a matmul of tiled floats whose left operand is in parts; 0 if it takes none.
    int part_bytes;
    // A sum of matmuls becomes one such matmul, of up to this depth.
    int64_t summed_depth;
    // What divides the channels of each part of such a convolution's input.
    int part_channels;
    // Whether such a matmul can have gates.
    bool gates;
    // Whether a convolution of such floats can read some of the channels of a wider image.
    bool slices_channels;
    // With at least this many channels, it can have slices, as can a depthwise one; 0 if none can.
    int sliced_channels;
    // Windows that tile the image stay a convolution, and are not gathered for a matmul, if this
    // divides the channels and their sides are at most `widest_tile`.
    int tiled_channels, widest_tile;
    // The panel width for fixed weights; 0 to have a matmul's stored as [N, K].
    int panel;
    // A convolution with one filter for each channel stays one, with packed weights, if its
    // window covers at most this many pixels. With no panel width, all its channels are one panel.
    int64_t depthwise_window;
    bool depthwise_by_rows; // only a row of a window with no dilation need be so small
    // With at least this many channels, so does one with a few filters for each; 0 if none does.
    int repeated_channels;
    // A convolution's groups are joined until each has this many filters, in these storage types.
    int group_width;
    uint32_t group_types;
    uint32_t joining_types; // those in which it may take several pixels as one
    // The weight of each of 3 taps at each of Winograd's 6 points; NULL if it has no use for them.
    const double (*winograd)[3];
    // It takes a RECURRENCE of up to this many units, in float32 and in 16 bits; 0 if it takes
    // none.
    int recurrent_units, narrow_recurrent_units;
    // Over at most this many pixels, a norm's statistics are not worth a second step.
    int64_t few_pixels;
    // How many elements it works on at once, all cores together.
    int64_t parallelism;
    // Whether maps are fused, into one another and into epilogues.
    bool fuses;
    // A map shares a reduce along an outer axis, as in a softmax over channels, up to this long.
    int64_t upright_length;
    // Arithmetic that it had rather do twice than store, in tn_cost's units; 0 if there is none.
    int recomputed_cost;
    // It finds an extreme and its place in one reduce of 64-bit keys faster than in two.
    bool packs_positions;
    // Whether a map's or a product's step can have a second output.
    bool byproducts;
    // Maps of up to this many elements that do not depend on each other are one step; 0 if none
    // are.
    int64_t bundled_elements;
    // How many steps it may run side by side; 0 is as 1.
    int lanes;
    // Whether a compact computes its own tests, as its `body`.
    bool fuses_compact;
    // Whether 32-bit indices are worth a guard.
    bool prefers_narrow_indices;
} tn_target;

static inline bool tn_is_tiled(const tn_target *target, tn_type storage) {
    return target->tiled_types & TN_TYPE_BIT(storage);
}
