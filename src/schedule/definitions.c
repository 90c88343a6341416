// Matmul, convolution and attention steps restated as map steps, for a back end that declines one
// or checks its faster ways against it.
#include <math.h>

#include "ir/tensor.h"
#include "schedule/steps.h"

static tn_step *as_map(const tn_step *step, tn_dims shape, tn_expr *body) {
    tn_step *map = TN_COPY(body->ir->arena, tn_step, step, 1);
    map->primitive = TN_MAP_NODE;
    map->byproduct = NULL;
    map->outputs.count = 1;
    tn_set_domain(map, shape, body, NULL);
    return map;
}

// For a product step, whose columns are `result` before any gates.
static tn_step *product_as_map(const tn_step *step, tn_expr *result) {
    if (!tn_is_gated(step->node)) return as_map(step, step->domain, result);
    tn_dims shape = step->outputs.items[0]->shape, at = tn_axes(shape);
    tn_expr *factors[2];
    for (int side = 0; side < 2; side++) {
        tn_dims index = tn_dims_set(at, 2, tn_plus(tn_times(at.at[2], 2), side));
        factors[side] = tn_replace(step->node->gates[side], tn_given(result->ir, TN_FLOAT32),
                                   tn_substitute(result, index));
    }
    return as_map(step, shape, tn_multiply(factors[0], factors[1]));
}

static tn_expr *load_view(const tn_view *view, tn_dim row, tn_dim column) {
    return tn_load_at(view->value,
                      tn_add(view->offset, tn_add(tn_multiply(row, view->strides[0]),
                                                  tn_multiply(column, view->strides[1]))));
}

// Only what the step reads is in memory, so a level is chosen among constants, bit by bit.
static tn_expr *level_of(tn_expr *code, const float *levels, int count) {
    if (count == 1) return tn_number(code->ir, TN_FLOAT32, levels[0]);
    int half = count / 2;
    return tn_select(tn_equal(tn_and(code, tn_like(code, half)), tn_like(code, 0)),
                     level_of(code, levels, half), level_of(code, levels + half, half));
}

static tn_expr *unscaled(const tn_packing *packing, tn_expr *code, tn_expr *zero) {
    switch (packing->kind) {
    case TN_PACKED_LEVELS: return level_of(code, packing->levels, TN_LEVEL_COUNT);
    case TN_PACKED_FLOAT_BYTES: return tn_decode(tn_cast(code, TN_UINT8), TN_FLOAT8_E4M3FN);
    case TN_PACKED_BYTES: zero = tn_like(zero, 128); break;
    default: break;
    }
    return tn_subtract(tn_cast(code, TN_FLOAT32), tn_cast(zero, TN_FLOAT32));
}

static tn_expr *load_packed(const tn_step *step, tn_dim k, tn_dim column) {
    const tn_packing *packing = &step->node->packing;
    tn_value *b = step->views[1].value;
    tn_ir *ir = b->ir;
    int bits = tn_code_bits(packing->kind);
    tn_dim group = tn_size(ir, packing->group), two = tn_size(ir, 2), each = tn_size(ir, 32 / bits);
    tn_dim panel = b->shape.at[3], word = tn_quotient(tn_remainder(k, group), each);
    tn_dims index = TN_DIMS(tn_quotient(column, panel), tn_quotient(k, group), word,
                            tn_remainder(tn_add(column, tn_times(word, packing->stagger)), panel));
    tn_expr *codes = tn_load_at(b, tn_flatten(ir, index, b->shape));
    index.at[2] = tn_quotient(group, each);
    index.at[3] = tn_remainder(column, panel);
    tn_expr *last = tn_load_at(b, tn_flatten(ir, index, b->shape));
    tn_expr *mask = tn_like(last, tn_zero_mask(packing->kind));
    tn_dim shift = tn_add(tn_times(tn_quotient(tn_remainder(k, each), two), bits),
                          tn_times(tn_remainder(k, two), 16));
    tn_expr *code = tn_and(tn_binary(TN_SHIFT_RIGHT, codes, tn_cast(shift, TN_UINT32)),
                           tn_like(codes, (1 << bits) - 1));
    return tn_multiply(unscaled(packing, code, tn_and(last, mask)),
                       tn_decode(tn_and(last, tn_not(mask)), TN_FLOAT32));
}

static tn_expr *load_right(const tn_step *step, tn_dim k, tn_dim column) {
    tn_value *b = step->views[1].value;
    if (step->node->packing.group) return load_packed(step, k, column);
    if (step->node->panel) {
        tn_dim width = tn_size(b->ir, step->node->panel);
        tn_dim run = tn_size(b->ir, tn_panel_run(step->node));
        tn_dims index = TN_DIMS(tn_quotient(column, width), tn_quotient(k, run),
                                tn_remainder(column, width), tn_remainder(k, run));
        tn_dims shape = TN_DIMS(b->shape.at[0], tn_quotient(b->shape.at[1], run), width, run);
        tn_dim place = tn_flatten(b->ir, index, shape), offset = step->views[1].offset;
        return tn_load_at(b, offset ? tn_add(place, offset) : place);
    }
    if (step->primitive == TN_MATMUL_NODE) return load_view(&step->views[1], k, column);
    return tn_load_at(b, tn_add(tn_multiply(column, step->depth), k));
}

// Of a matmul's row, or of a convolution's pixel.
static tn_expr *load_left(const tn_step *step, tn_dim row, tn_dim k) {
    if (!step->parts.count) return load_view(&step->views[0], row, k);
    tn_expr *element = tn_number(k->ir, TN_FLOAT32, 0);
    for (const tn_left_part *part = step->parts.items; part < step->parts.items + step->parts.count;
         part++) {
        tn_dim within = tn_plus(k, -part->start);
        element = tn_choose(tn_inside(within, tn_size(k->ir, part->width)),
                            load_view(&part->view, row, within), element);
    }
    return element;
}

static tn_expr *load_patch(const tn_step *step, tn_dim row, tn_dim k, tn_dim column) {
    const tn_node *node = step->node;
    const tn_window *window = &node->window;
    const tn_value *x = node->inputs.items[0];
    tn_ir *ir = x->ir;
    tn_dim groups = tn_size(ir, window->groups);
    tn_dims index = tn_unflatten(row, tn_dims_range(node->outputs.items[0]->shape, 0, 3));
    tn_slicing slicing = tn_slicing_of(node);
    int64_t taps = window->size[0] * window->size[1] * slicing.taps;
    tn_dim width = tn_quotient(step->depth, tn_size(ir, taps));
    tn_dims tap =
        tn_unflatten(k, TN_DIMS(tn_size(ir, window->size[0]), tn_size(ir, window->size[1]),
                                tn_size(ir, slicing.taps), width));
    tn_dims image = tn_unflatten(index.at[0], TN_DIMS(slicing.volumes, slicing.out));
    tn_dim slice = tn_subtract(
        tn_add(tn_times(image.at[1], slicing.stride), tn_times(tap.at[2], slicing.dilation)),
        slicing.padding);
    tn_expr *inside = tn_inside(slice, slicing.in);
    index.at[0] = tn_add(tn_multiply(image.at[0], slicing.in), slice);
    for (int i = 0; i < 2; i++) {
        index.at[i + 1] = tn_subtract(tn_add(tn_times(index.at[i + 1], window->stride[i]),
                                             tn_times(tap.at[i], window->dilation[i])),
                                      node->sizes.items[i]);
        inside = tn_and(inside, tn_inside(index.at[i + 1], x->shape.at[i + 1]));
    }
    tn_dim group = tn_quotient(column, tn_quotient(step->domain.at[2], groups));
    tn_expr *element = load_left(step, tn_flatten(ir, index, tn_dims_range(x->shape, 0, 3)),
                                 tn_add(tn_multiply(group, width), tap.at[3]));
    return tn_choose(inside, element, tn_like(element, 0));
}

tn_expr *tn_gain_of(const tn_step *step, tn_dim batch, tn_dim column) {
    tn_dim rows =
        tn_span(batch->ir, step->node->inputs.items[step->node->inputs.count - 1]->shape, 0, 2);
    return tn_load_at(step->gains,
                      tn_add(tn_multiply(tn_remainder(batch, rows), step->width), column));
}

tn_expr *tn_attended_element(const tn_step *step, int side, tn_dims index) {
    tn_stored_cache codes = step->node->caches[side];
    tn_view view = step->views[1 + side];
    view.offset = tn_substitute(view.offset, TN_DIMS(index.at[0]));
    tn_dim column = index.at[2];
    tn_expr *x = load_view(&view, index.at[1],
                           tn_quotient(column, tn_like(column, codes.bits == 4 ? 2 : 1)));
    if (!codes.bits) return x;
    if (codes.bits == 32) return tn_narrow(x, tn_attention_storage(step), false);
    x = tn_cast(codes.bits == 4 ? tn_nibble_of(x, column) : x, TN_FLOAT32);
    return tn_subtract(x, tn_like(x, codes.zero));
}

int tn_heads_that_share(const tn_step *step) {
    enum { MOST_HEADS = 64 };
    tn_ir *ir = step->depth->ir;
    tn_dim batches = step->domain.at[0];
    for (int heads = MOST_HEADS; heads > 1; heads--) {
        if (!tn_is_multiple(batches, heads)) continue;
        tn_dim size = tn_size(ir, heads);
        tn_dim first = tn_times(tn_axis(0, tn_quotient(batches, size)), heads);
        tn_dims batch = TN_DIMS(tn_add(first, tn_axis(1, size)));
        uint64_t axes = tn_substitute(step->views[1].offset, batch)->axes |
                        tn_substitute(step->views[2].offset, batch)->axes;
        if (!(axes & TN_AXIS_BIT(1))) return heads;
    }
    return 1;
}

tn_dim tn_distinct_heads(const tn_step *step, int side) {
    tn_dim sharing = tn_size(step->depth->ir, tn_heads_that_share(step));
    tn_dim batches = step->domain.at[0], heads = step->node->sizes.items[0];
    tn_dim sample = tn_axis(0, tn_quotient(batches, heads));
    tn_dim batch = tn_add(tn_multiply(sample, heads), tn_axis(1, heads));
    bool repeats =
        tn_is_multiple(heads, sharing->low) &&
        !(tn_substitute(step->views[1 + side].offset, TN_DIMS(batch))->axes & TN_AXIS_BIT(0));
    return tn_quotient(repeats ? heads : batches, sharing);
}

// Attention's score over the step's own domain.
static tn_expr *score_of(const tn_step *step) {
    tn_dims at = tn_axes(step->domain);
    tn_dim d = tn_fresh_axis(step->depth);
    tn_dim distance = tn_add(tn_subtract(at.at[2], at.at[1]), tn_plus(step->domain.at[1], -1));
    tn_expr *sides[2] = {load_view(&step->views[0], at.at[1], d),
                         tn_attended_element(step, 0, TN_DIMS(at.at[0], at.at[2], d))};
    tn_expr *term = tn_multiply(sides[0], sides[1]);
    for (int side = 0; side < 2; side++) {
        const tn_view *table = &step->views[TN_FIRST_TABLE_VIEW + side];
        if (table->value)
            term = tn_add(term, tn_multiply(sides[side], load_view(table, distance, d)));
    }
    tn_expr *product = tn_reduce(TN_ADD, d, term);
    return step->body ? tn_replace(step->body, tn_given(d->ir, TN_FLOAT32), product) : product;
}

static tn_step *attention_as_map(const tn_step *step) {
    tn_dims shape = step->node->outputs.items[0]->shape, at = tn_axes(shape);
    tn_dim batch = tn_add(tn_multiply(at.at[0], shape.at[2]), at.at[2]);
    tn_dim key = tn_fresh_axis(step->domain.at[2]);
    tn_expr *score = tn_substitute(score_of(step), TN_DIMS(batch, at.at[1], key));
    tn_expr *most = tn_reduce(TN_MAX, key, score);
    tn_expr *weight = tn_unary(TN_EXP, tn_subtract(score, most));
    tn_expr *value = tn_attended_element(step, 1, TN_DIMS(batch, key, at.at[3]));
    tn_expr *total = tn_reduce(TN_ADD, key, weight), *weighting = step->node->weighting;
    if (step->bias) {
        tn_expr *sink = tn_load_at(step->bias, tn_remainder(batch, tn_sink_count(step->node)));
        total = tn_add(total, tn_unary(TN_EXP, tn_subtract(sink, most)));
    }
    if (weighting)
        weight = tn_replace(weighting, tn_given(total->ir, TN_FLOAT32), tn_divide(weight, total));
    tn_expr *mixed = tn_reduce(TN_ADD, key, tn_multiply(weight, value));
    mixed =
        tn_multiply(weighting ? mixed : tn_divide(mixed, total), tn_like(mixed, step->node->gain));
    if (step->gains) mixed = tn_multiply(mixed, tn_gain_of(step, batch, at.at[3]));
    if (step->node->zero_empty_rows)
        mixed = tn_select(tn_equal(most, tn_like(most, -INFINITY)), tn_like(most, 0), mixed);
    if (step->node->quantizer)
        mixed = tn_replace(step->node->quantizer, tn_given(mixed->ir, TN_FLOAT32),
                           tn_narrow(mixed, tn_attention_storage(step), false));
    return as_map(step, shape, mixed);
}

tn_step *tn_step_as_map(const tn_step *step) {
    if (step->primitive == TN_ATTENTION_NODE) return attention_as_map(step);
    tn_dims at = tn_axes(step->domain);
    tn_dim k = tn_fresh_axis(step->depth);
    tn_expr *left = step->primitive == TN_CONV_NODE ? load_patch(step, at.at[1], k, at.at[2])
                                                    : load_left(step, at.at[1], k);
    tn_expr *right = load_right(step, k, at.at[2]);
    tn_type type = tn_is_integer(left->type) ? TN_INT32 : left->type;
    tn_expr *sum = tn_reduce(TN_ADD, k, tn_multiply(tn_cast(left, type), tn_cast(right, type)));
    if (type == TN_INT32) sum = tn_cast(sum, tn_sum_type(step->node));
    if (step->bias) sum = tn_add(sum, tn_load_at(step->bias, at.at[2]));
    return product_as_map(
        step,
        step->body ? tn_replace(step->body, tn_given(k->ir, tn_sum_type(step->node)), sum) : sum);
}

tn_step *tn_epilogue_as_map(const tn_step *step, tn_expr *epilogue) {
    tn_ir *ir = epilogue->ir;
    tn_expr *sum =
        tn_load_at(step->outputs.items[0], tn_flatten(ir, tn_axes(step->domain), step->domain));
    return product_as_map(step, tn_replace(epilogue, tn_given(ir, TN_FLOAT32), sum));
}

tn_step *tn_byproduct_as_map(const tn_step *step) {
    tn_ir *ir = step->byproduct->ir;
    tn_dims shape = tn_dims_set(step->domain, 2, step->byproduct_width);
    tn_dim offset = tn_plus(tn_flatten(ir, tn_axes(shape), step->domain), step->byproduct_start);
    tn_step *map = as_map(step, shape,
                          tn_replace(step->byproduct, tn_given(ir, TN_FLOAT32),
                                     tn_load_at(step->outputs.items[0], offset)));
    map->outputs.items = step->outputs.items + 1;
    return map;
}
