// Gives every primitive but a map its operands in the storage and layout that the target reads, by
// a pinned copy where need be. Fusion folds such a copy into the kernel that makes its source, and
// the copy of a fixed value is made once, by the prepare plan.
#include "passes/pass.h"

// One copy for each value and storage, within a block.
static tn_value *stored_copy(tn_pass *pass, tn_value *x, tn_type storage) {
    tn_ir *ir = pass->ir;
    if (!pass->state)
        pass->state = TN_COPY(ir->arena, tn_table, &(tn_table){.arena = ir->arena}, 1);
    // Views that differ only in shape share the copy of their source.
    tn_value *source = tn_is_transparent(x) ? tn_dense_source(x) : NULL;
    if (source && source->type == x->type)
        return tn_reshape(stored_copy(pass, source, storage), x->shape);
    int key[] = {x->id, (int)storage};
    tn_value *copy = tn_table_get(pass->state, key, sizeof key);
    if (copy && tn_in_scope(ir, copy->producer->block)) return copy;
    copy = tn_pinned_copy(x, storage);
    tn_table_set(pass->state, key, sizeof key, copy);
    return copy;
}

static tn_value *dense(tn_pass *pass, tn_value *x, tn_type storage) {
    if (!tn_is_transparent(x)) return x->storage == storage ? x : stored_copy(pass, x, storage);
    const tn_value *stored = tn_dense_source(x);
    return stored && stored->storage == storage ? x : stored_copy(pass, x, storage);
}

// How a primitive that computes in the model's own types takes a value.
static tn_value *as_declared(tn_pass *pass, tn_value *x) {
    if (x->sequence) return x;
    bool packed = tn_type_bits(x->type) < 8;
    return dense(pass, x,
                 !packed                ? x->type
                 : tn_is_float(x->type) ? TN_FLOAT16
                                        : tn_compute_type(x->type));
}

static bool is_strided(tn_value *x, tn_type storage) {
    tn_view view;
    return tn_find_view(x, &view) && view.value->storage == storage && view.strides[0]->low > 0 &&
           view.strides[1]->low > 0 && (tn_is(view.strides[0], 1) || tn_is(view.strides[1], 1));
}

static tn_value *strided(tn_pass *pass, tn_value *x, tn_type storage) {
    return is_strided(x, storage) ? x : stored_copy(pass, x, storage);
}

// A right operand that is copied anyway is turned, if only that gives tiles aligned rows.
static tn_value *strided_for_tiles(tn_pass *pass, tn_value *x, tn_type storage) {
    int alignment = pass->target->alignment;
    if (is_strided(x, storage) || !tn_is_tiled(pass->target, storage) ||
        tn_is_multiple(x->shape.at[2], alignment) || !tn_is_multiple(x->shape.at[1], alignment))
        return strided(pass, x, storage);
    return tn_move_axis(stored_copy(pass, tn_move_axis(x, 1, 2), storage), 1, 2);
}

// A right operand that views a stack of weights, or an input such as a decoder's keys, keeps their
// order when it takes another storage. If it is much of the stack it views a copy of it all, which
// is the one that maps read too.
static tn_value *in_own_order(tn_pass *pass, tn_value *x, tn_type storage) {
    tn_view view;
    if (!tn_is_transparent(x) || !tn_find_view(x, &view) || view.value->producer ||
        view.value->type != x->type || view.value->storage == storage ||
        !(tn_is(view.strides[0], 1) || tn_is(view.strides[1], 1)))
        return x;
    tn_dim whole = tn_volume(pass->ir, view.value->shape);
    if (x->fixed && tn_is(tn_less_equal(whole, tn_times(tn_volume(pass->ir, x->shape), 2)), 1))
        return tn_map(x->type, x->shape,
                      tn_load(stored_copy(pass, view.value, storage),
                              tn_load_index(tn_load(x, tn_axes(x->shape)))));
    if (tn_is(view.strides[1], 1) ||
        (!x->fixed && !tn_is_multiple(x->shape.at[1], pass->target->alignment)))
        return x;
    return tn_move_axis(stored_copy(pass, tn_move_axis(x, 1, 2), storage), 1, 2);
}

bool tn_has_aligned_rows(const tn_view *view, tn_type storage, int alignment) {
    return view->value->storage == storage && view->strides[0]->low > 0 &&
           tn_is(view->strides[1], 1) && tn_is_multiple(view->strides[0], alignment) &&
           tn_is_multiple(view->offset, alignment);
}

bool tn_find_aligned_view(const tn_pass *pass, tn_value *x, tn_type storage, tn_view *view) {
    return tn_find_view(x, view) && tn_has_aligned_rows(view, storage, pass->target->alignment);
}

static tn_value *aligned_rows(tn_pass *pass, tn_value *x, tn_type storage) {
    tn_view view;
    return tn_find_aligned_view(pass, x, storage, &view) ? x : stored_copy(pass, x, storage);
}

bool tn_find_channel_slice(const tn_pass *pass, tn_value *x, tn_type storage, tn_view *view) {
    int bits = tn_type_bits(storage);
    int alignment = bits == 8 ? pass->target->code_alignment : pass->target->alignment;
    if (!pass->target->slices_channels || (bits != 8 && !tn_is_tiled(pass->target, storage)) ||
        !tn_find_pixels(x, view))
        return false;
    if (tn_is_transparent(view->value)) view->value = tn_dense_source(x);
    return tn_has_aligned_rows(view, storage, alignment) && tn_known(view->offset, NULL) &&
           tn_known(view->strides[0], NULL) && view->strides[0]->low >= x->shape.at[3]->high &&
           tn_is_multiple(x->shape.at[3], alignment);
}

// A convolution's input, which may be some of the channels of a wider image.
static tn_value *pixels(tn_pass *pass, tn_value *x, tn_type storage) {
    tn_view view;
    bool is_slice = tn_is_transparent(x) && !tn_dense_source(x) &&
                    tn_find_channel_slice(pass, x, storage, &view);
    return is_slice ? x : dense(pass, x, storage);
}

// A [B, K, N] operand in the node's panels of columns, each of which lies as [K / run, panel, run].
static tn_value *packed(tn_pass *pass, const tn_node *node, tn_value *b, tn_type storage) {
    tn_ir *ir = pass->ir;
    tn_dim width = tn_size(ir, node->panel);
    tn_dim each = tn_ceil_quotient(b->shape.at[2], width);
    tn_dims shape = TN_DIMS(tn_multiply(b->shape.at[0], each), b->shape.at[1], width),
            at = tn_axes(shape);
    tn_dims place = tn_is(b->shape.at[0], 1)
                        ? TN_DIMS(tn_size(ir, 0), at.at[0])
                        : tn_unflatten(at.at[0], TN_DIMS(b->shape.at[0], each));
    tn_dims index =
        TN_DIMS(place.at[0], at.at[1], tn_add(tn_multiply(place.at[1], width), at.at[2]));
    tn_value *panels = tn_map(b->type, shape, tn_load_padded(b, index, tn_number(ir, b->type, 0)));
    if (tn_is_float(storage) && !tn_is_float(b->type)) panels = tn_convert_value(panels, storage);
    if (tn_panel_run(node) == 1) return stored_copy(pass, panels, storage);
    tn_dim run = tn_size(ir, tn_panel_run(node));
    panels = tn_reshape(panels, TN_DIMS(shape.at[0], tn_quotient(shape.at[1], run), run, width));
    return tn_reshape(stored_copy(pass, tn_move_axis(panels, 2, 3), storage), shape);
}

// Such as the weights of a recurrent layer's two directions. Panels would swell narrow matrices,
// and ones that repeat.
static bool is_stack_for_panels(const tn_pass *pass, tn_value *b) {
    tn_view view;
    tn_dim volume = tn_volume(pass->ir, b->shape);
    return pass->target->panel && b->fixed && tn_known(volume, NULL) && volume->low > 0 &&
           b->shape.at[2]->low >= pass->target->panel && tn_find_view(b, &view) &&
           tn_volume(pass->ir, view.value->shape)->low >= volume->low;
}

// Codes run along the depth, in aligned rows.
static tn_value *rows_of_codes(tn_pass *pass, tn_value *x) {
    tn_view view;
    bool usable =
        tn_find_view(x, &view) && tn_has_aligned_rows(&view, x->type, pass->target->code_alignment);
    return usable ? x : stored_copy(pass, x, x->type);
}

static void prepare_code_matmul(tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    in[0] = rows_of_codes(pass, in[0]);
    bool has_weights = in[1]->fixed && tn_is(in[1]->shape.at[0], 1);
    node->panel = has_weights || is_stack_for_panels(pass, in[1]) ? pass->target->panel : 0;
    in[1] = node->panel ? packed(pass, node, in[1], in[1]->type)
                        : tn_move_axis(rows_of_codes(pass, tn_move_axis(in[1], 1, 2)), 1, 2);
}

static void prepare_matmul(tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    tn_type storage = tn_working_type(pass, pass->target->matmul_types, in[0]->type);
    if (tn_multiplies_codes(node)) {
        prepare_code_matmul(pass, node);
        return;
    }
    if (node->packing.group) {
        in[0] = dense(pass, in[0], storage);
        return;
    }
    bool has_weights = in[1]->fixed && pass->target->fuses &&
                       (tn_is(in[1]->shape.at[0], 1) || is_stack_for_panels(pass, in[1]));
    // Tensor cores are fed whole chunks of the depth.
    if (has_weights && tn_is_tiled(pass->target, storage) && tn_known(in[0]->shape.at[2], NULL))
        for (int i = 0; i < 2; i++)
            in[i] = tn_padded_to_multiple(in[i], 2 - i, pass->target->alignment);
    for (int i = 0; i < node->inputs.count; i++)
        if (tn_is_left_input(i))
            in[i] = (node->part_alignment ? aligned_rows : strided)(pass, in[i], storage);
    if (!has_weights) {
        in[1] = strided_for_tiles(pass, in_own_order(pass, in[1], storage), storage);
    } else if (pass->target->panel) {
        node->panel = pass->target->panel;
        in[1] = packed(pass, node, in[1], storage);
    } else {
        // A small constant folds through these views, and may then need its copy after all.
        in[1] = tn_move_axis(dense(pass, tn_move_axis(in[1], 1, 2), storage), 1, 2);
        in[1] = strided(pass, in[1], storage);
    }
}

static int conv_panel(const tn_target *target, const tn_node *node) {
    int64_t groups = node->window.groups;
    if (groups == 1) return target->panel;
    if (!target->depthwise_window || !tn_is_depthwise(node)) return 0;
    return target->panel ? target->panel : groups <= INT32_MAX ? (int)groups : 0;
}

static void prepare_conv(tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    tn_type storage = tn_working_type(pass, pass->target->conv_types, in[0]->type);
    bool codes = tn_multiplies_codes(node);
    for (int i = 0; i < 2 && node->window.groups == 1 && pass->target->fuses; i++)
        in[i] = tn_padded_to_multiple(in[i], 3, pass->target->alignment);
    for (int i = 0; i < node->inputs.count; i++)
        if (tn_is_left_input(i)) in[i] = pixels(pass, in[i], codes ? in[i]->type : storage);
    node->panel = conv_panel(pass->target, node);
    // A processor sums a depthwise convolution's codes as floats.
    if (codes)
        storage = pass->target->panel && node->panel && node->window.groups > 1 ? TN_FLOAT32
                                                                                : in[1]->type;
    if (node->panel) {
        tn_dims rows = TN_DIMS(tn_size(pass->ir, 1), in[1]->shape.at[0],
                               tn_span(pass->ir, in[1]->shape, 1, 4));
        in[1] = packed(pass, node, tn_move_axis(tn_reshape(in[1], rows), 1, 2), storage);
    } else {
        in[1] = dense(pass, in[1], storage);
    }
}

// Whether the views among `operands` are surely no smaller, together, than what they view.
static bool take_all(tn_values operands, const tn_value *source) {
    tn_ir *ir = source->ir;
    tn_dim taken = tn_size(ir, 0);
    for (int i = 0; i < operands.count; i++) {
        tn_value *x = operands.items[i];
        tn_expr *load = tn_load(x, tn_axes(x->shape));
        if (load->op == TN_LOAD && load->value == source && x->type == operands.items[2]->type)
            taken = tn_add(taken, tn_volume(ir, x->shape));
    }
    return tn_is(tn_less_equal(tn_volume(ir, source->shape), taken), 1);
}

static bool repeats(const tn_value *view, const tn_value *source) {
    tn_dim whole = tn_volume(view->ir, source->shape);
    tn_dim times =
        whole->high > 0 ? tn_exact_quotient(tn_volume(view->ir, view->shape), whole) : NULL;
    return times && times->low > 1;
}

// A view of 8-bit floats becomes the same view of a wider copy of them all, which the kernel that
// makes them can write. So does one that repeats its heads, if they need another storage.
static tn_value *converted(tn_pass *pass, tn_values operands, tn_value *x, tn_type storage) {
    tn_expr *load = tn_load(x, tn_axes(x->shape));
    tn_view view;
    if (load->op != TN_LOAD ||
        !(tn_type_bits(load->value->type) == 8 ||
          (load->value->type == x->type && load->value->storage != storage &&
           repeats(x, load->value))) ||
        !tn_find_aligned_view(pass, x, load->value->storage, &view) ||
        !take_all(operands, load->value))
        return x;
    tn_value *copy = stored_copy(pass, load->value, storage);
    return tn_map(x->type, x->shape, tn_load(copy, tn_load_index(load)));
}

// Unless it is quantised, attention's output has its values' storage.
static void prepare_attention(tn_pass *pass, tn_node *node) {
    tn_values given = node->inputs;
    given.items = TN_COPY(pass->ir->arena, tn_value *, given.items, given.count);
    for (int floats = node->has_sinks + node->has_gains; floats > 0; floats--) {
        int last = --given.count;
        node->inputs.items[last] = dense(pass, given.items[last], TN_FLOAT32);
    }
    tn_type type = given.items[node->caches[1].bits ? 0 : 2]->type;
    tn_type storage = tn_working_type(pass, pass->target->attention_types, type);
    for (int i = 0; i < given.count; i++) {
        tn_value *x = given.items[i];
        if ((i == 1 || i == 2) && node->caches[i - 1].bits) continue;
        node->inputs.items[i] =
            tn_type_bits(x->type) == 8
                ? rows_of_codes(pass, x)
                : aligned_rows(pass, converted(pass, given, x, storage), storage);
    }
    if (!node->quantizer) node->outputs.items[0]->storage = storage;
}

void tn_prepare_operands(tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    if (node->primitive == TN_MATMUL_NODE || node->primitive == TN_CONV_NODE) {
        (node->primitive == TN_MATMUL_NODE ? prepare_matmul : prepare_conv)(pass, node);
        if (node->inputs.count > 2) in[2] = dense(pass, in[2], tn_sum_type(node));
    } else if (node->primitive == TN_ATTENTION_NODE) {
        prepare_attention(pass, node);
    } else if (node->primitive == TN_RECURRENCE_NODE) {
        in[0] = as_declared(pass, in[0]);
        in[1] = dense(pass, in[1], tn_working_type(pass, pass->target->matmul_types, in[1]->type));
    } else if (node->primitive == TN_COMPACT_NODE && pass->target->fuses_compact) {
        node->domain = in[0]->shape;
        node->body = tn_load(in[0], tn_axes(node->domain));
        node->inputs.count = 0;
    } else {
        for (int i = 0; i < node->inputs.count; i++) in[i] = as_declared(pass, in[i]);
    }
    for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++) {
        tn_block *block = pass->ir->block = node->blocks[b];
        for (int i = 0; i < block->results.count; i++)
            block->results.items[i] = as_declared(pass, block->results.items[i]);
        pass->ir->block = node->block;
    }
}
