#include "passes/passes.h"

#include "passes/pass.h"

// Each result is written by a step of the run, to a buffer of its own. Fusion removes the copy.
static void pin_results(tn_ir *ir) {
    for (int i = 0; i < ir->main->results.count; i++) {
        tn_value **result = &ir->main->results.items[i];
        if ((*result)->sequence) continue;
        ir->origin = (*result)->origin;
        *result = tn_pinned_copy(*result, (*result)->type);
        (*result)->fixed = false;
    }
}

void tn_run_passes(tn_ir *ir, const tn_target *target, const tn_build_options *build) {
    static const struct {
        tn_node_visitor *visit;
        bool optional;
    } passes[] = {
        {tn_stack_slices, false},
        {tn_gather_hot_rows, true},
        {tn_multiply_uncast, true},
        {tn_center_codes, true},
        {tn_float_integer_products, true},
        {tn_scale_operands, true},
        {tn_recognize_attention, true},
        {tn_pool_codes, true},
        {tn_tabulate_codes, true},
        {tn_look_up_codes, true},
        {tn_absorb_relative_positions, true},
        {tn_read_quantized_caches, true},
        {tn_open_biases, true},
        {tn_find_spans, true},
        {tn_pack_masks, true},
        {tn_absorb_border, true},
        {tn_merge_windows, true},
        {tn_trim_window, true},
        {tn_convolve_before_repeating, true},
        {tn_unfold_taps, true},
        {tn_widen_thin_windows, true},
        {tn_simplify_convolution, true},
        {tn_scale_long_sums, false},
        {tn_absorb_affine, true},
        {tn_pad_heads, true},
        {tn_expand_thin_matmuls, true},
        {tn_multiply_integers, true},
        {tn_expand_unsupported, false},
        {tn_split_deep_product, true},
        {tn_merge_sibling_matmuls, true},
        {tn_multiply_before_enlarging, true},
        {tn_multiply_codes, true},
        {tn_score_codes, true},
        {tn_join_groups, true},
        {tn_separate_grids, true},
        {tn_follow_layout, true},
        {tn_merge_activated_siblings, true},
        {tn_excite_weights, true},
        {tn_merge_rolls, true},
        {tn_take_moments, true},
        {tn_sweep_in_memory_order, true},
        {tn_split_long_reduce, true},
    };
    tn_precision precision = build->precision;
    bool optimize = !build->unoptimized;
    tn_pass pass = {.ir = ir,
                    .target = target,
                    .wide_for_sums = {.arena = ir->arena},
                    .narrow = precision == TN_PRECISION_FP16   ? TN_FLOAT16
                              : precision == TN_PRECISION_BF16 ? TN_BFLOAT16
                                                               : TN_FLOAT32};
    tn_keep_float32(&pass, build->keep_float32, build->keep_float32_count);
    pin_results(ir);
    tn_remove_dead_nodes(ir);
    for (int i = 0; i < TN_COUNT(passes); i++)
        if (optimize || !passes[i].optional) tn_apply_pass(&pass, passes[i].visit);
    tn_assign_precision(&pass);
    if (optimize) {
        tn_apply_pass(&pass, tn_find_gates);
        tn_apply_pass(&pass, tn_read_float_caches);
        tn_apply_pass(&pass, tn_quantize_attention);
        tn_apply_pass(&pass, tn_widen_channels);
        tn_apply_pass(&pass, tn_pad_ragged_products);
        tn_apply_pass(&pass, tn_multiply_parts);
        tn_apply_pass(&pass, tn_join_addends);
    }
    tn_apply_pass(&pass, tn_prepare_operands);
    if (optimize) {
        tn_apply_pass(&pass, tn_carry_narrow_states);
        tn_apply_pass(&pass, tn_arrange_biases);
        tn_apply_pass(&pass, tn_split_joined_rows);
        tn_apply_pass(&pass, tn_spread_weights);
    }
    tn_apply_pass(&pass, tn_pin_epilogues);
    tn_verify(ir);
}
