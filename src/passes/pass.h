// How a pass works. It meets the live nodes in order, each already reading the replacements made so
// far. It may change the node, or build new nodes, which go before it, and replace its outputs.
// What ends up unread is removed afterwards.
#pragma once

#include "ir/target.h"
#include "ir/tensor.h"

typedef struct tn_pass {
    tn_ir *ir;
    const tn_target *target;
    tn_type narrow;         // what float32 work is stored as
    bool *float32_results;  // by id: the origins whose results stay float32 all the same
    tn_table kept_weights;  // the constants that do
    tn_table wide_for_sums; // the origins whose work is float32 only since it is whole numbers
    void *state;            // the pass's own

    tn_table replacements;
    TN_VECTOR(tn_nodes) readers; // by value id, as the pass began
} tn_pass;

// In multiplications, that take as long: to write an element, and to read one as well.
enum { TN_WRITE_COST = 200, TN_COPY_COST = 350 };

typedef void tn_node_visitor(tn_pass *pass, tn_node *node);

void tn_apply_pass(tn_pass *pass, tn_node_visitor *visit);

// The replacement has the same shape and type.
void tn_replace_value(tn_pass *pass, tn_value *old, tn_value *replacement);

// The nodes that read a value. Where it is a block's result, one of them is NULL.
tn_nodes tn_readers(const tn_pass *pass, const tn_value *value);

// Whether x is fixed, and varies with nothing but the column of `product`, a load.
bool tn_goes_with_column(tn_expr *x, tn_expr *product);

bool tn_reads_value(tn_expr *x, const tn_value *value);

// Attention's batch, queries and keys.
tn_dims tn_domain_of_scores(const tn_node *attention);

// Whether a part of its score differs from head to head, as a bias does and a mask does not.
bool tn_varies_with_head(const tn_node *attention, tn_expr *x);

// Whether a size is at most `most`. An open one is guarded, so that a greater one gets a variant of
// its own.
bool tn_keeps_within(tn_dim size, int64_t most);

// Gives a value that the pass has made the readers of the one that it replaces.
void tn_inherit_readers(tn_pass *pass, const tn_value *heir, const tn_value *value);

// For a pass whose state is a table, which starts empty.
tn_table *tn_pass_table(tn_pass *pass);

// A copy of a node at the end of the current block, with no outputs yet.
tn_node *tn_clone_node(tn_ir *ir, const tn_node *node);

// Removes what nothing reads, and moves the fixed nodes to the front of the main block.
void tn_remove_dead_nodes(tn_ir *ir);

// What the float32 work of an ONNX node is stored as.
tn_type tn_narrow_type(const tn_pass *pass, const tn_origin *origin);

// Whether a float32 value is to be stored as that, though the precision is lower.
bool tn_stays_float32(const tn_pass *pass, const tn_value *value);

// Whether x adds a tensor with an element beyond the narrow type, as a mask has.
bool tn_adds_huge_constant(const tn_pass *pass, tn_expr *x);

// The storage in which a target with these `types` does work of `type`, for the current origin;
// TN_UNDEFINED if it cannot.
tn_type tn_working_type(const tn_pass *pass, uint32_t types, tn_type type);

// Whether it is of that storage, and its rows are dense and start at multiples of `alignment`.
bool tn_has_aligned_rows(const tn_view *view, tn_type storage, int alignment);

// The passes, in the order they run.
void tn_keep_float32(tn_pass *pass, const char *const *patterns, int count);
tn_node_visitor tn_stack_slices;
tn_node_visitor tn_multiply_uncast;
tn_node_visitor tn_center_codes;
tn_node_visitor tn_float_integer_products;
tn_node_visitor tn_scale_operands;
tn_node_visitor tn_recognize_attention;
tn_node_visitor tn_pool_codes;
tn_node_visitor tn_tabulate_codes;
tn_node_visitor tn_look_up_codes;
tn_node_visitor tn_gather_hot_rows;
tn_node_visitor tn_absorb_relative_positions;
tn_node_visitor tn_read_quantized_caches;
tn_node_visitor tn_open_biases;
tn_node_visitor tn_find_spans;
tn_node_visitor tn_pack_masks;
tn_node_visitor tn_absorb_border;
tn_node_visitor tn_merge_windows;
tn_node_visitor tn_trim_window;
tn_node_visitor tn_convolve_before_repeating;
tn_node_visitor tn_unfold_taps;
tn_node_visitor tn_widen_thin_windows;
tn_node_visitor tn_simplify_convolution;
tn_node_visitor tn_scale_long_sums;
tn_node_visitor tn_absorb_affine;
tn_node_visitor tn_pad_heads;
tn_node_visitor tn_expand_thin_matmuls;
tn_node_visitor tn_multiply_integers;
tn_node_visitor tn_expand_unsupported;
tn_node_visitor tn_split_deep_product;
tn_node_visitor tn_merge_sibling_matmuls;
tn_node_visitor tn_multiply_before_enlarging;
tn_node_visitor tn_multiply_codes;
tn_node_visitor tn_score_codes;
tn_node_visitor tn_join_groups;
tn_node_visitor tn_separate_grids;
tn_node_visitor tn_follow_layout;
tn_node_visitor tn_merge_activated_siblings;
tn_node_visitor tn_excite_weights;
tn_node_visitor tn_merge_rolls;
tn_node_visitor tn_take_moments;
tn_node_visitor tn_sweep_in_memory_order;
tn_node_visitor tn_split_long_reduce;
void tn_assign_precision(tn_pass *pass);
tn_node_visitor tn_find_gates;
tn_node_visitor tn_read_float_caches;
tn_node_visitor tn_quantize_attention;
tn_node_visitor tn_widen_channels;
tn_node_visitor tn_pad_ragged_products;
tn_node_visitor tn_multiply_parts;
tn_node_visitor tn_join_addends;
tn_node_visitor tn_prepare_operands;
tn_node_visitor tn_carry_narrow_states;
tn_node_visitor tn_arrange_biases;
tn_node_visitor tn_split_joined_rows;
tn_node_visitor tn_spread_weights;
tn_node_visitor tn_pin_epilogues;

// Whether a [B, rows, columns] value is a view in this storage whose rows are contiguous and
// aligned.
bool tn_find_aligned_view(const tn_pass *pass, tn_value *x, tn_type storage, tn_view *view);

// Whether an image is so, with a whole number of chunks of another's channels, or all of them.
bool tn_find_channel_slice(const tn_pass *pass, tn_value *x, tn_type storage, tn_view *view);

// A convolution as a matmul over its patches.
tn_value *tn_conv_by_matmul(const tn_node *conv);
// Whether each channel has one filter of its own.
bool tn_is_depthwise(const tn_node *conv);
// Whether it is so, with a window that the target's kernel for those takes.
bool tn_takes_depthwise(const tn_target *target, const tn_node *conv);
// A convolution as a map with a reduce.
tn_value *tn_conv_by_map(const tn_pass *pass, const tn_node *conv);
