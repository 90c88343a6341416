// Orders each map's axes as its largest input has them in memory, leaving a view in the model's
// order. So the work between two convolutions stays channels-last, with no pass that knows about
// channels. A matmul likewise takes its rows in the order they lie in.
#include "passes/pass.h"

enum { MOST_MAPS_AHEAD = 64 };

// Roughly how far the offset moves for each step along an axis, with the others at rest.
static double pace(tn_dim offset, tn_dims shape, int axis) {
    tn_dims origin = shape;
    for (int k = 0; k < shape.rank; k++) origin.at[k] = tn_size(offset->ir, 0);
    int64_t steps = tn_hint(shape.at[axis]) > 2 ? tn_hint(shape.at[axis]) - 1 : 1;
    tn_dim far = tn_substitute(offset, tn_dims_set(origin, axis, tn_size(offset->ir, steps)));
    double distance = (double)tn_hint(far) - (double)tn_hint(tn_substitute(offset, origin));
    return (distance < 0 ? -distance : distance) / (double)steps;
}

// For an axis that acts only through data, as in a resize: the stride of what it picks along.
static double picked_stride(tn_expr *load, int axis) {
    tn_dims shape = load->value->shape;
    int k = 0;
    while (!(load->args[k]->axes & TN_AXIS_BIT(axis))) k++;
    if (!(load->args[k]->holds & TN_HAS_LOAD)) return 0;
    return (double)tn_hint(tn_span(load->ir, shape, k + 1, shape.rank));
}

// The largest value that the body loads with every axis. Of equals, a product is best, since the
// map may then be its epilogue.
static tn_expr *leading_load(tn_expr *body, uint64_t axes) {
    tn_exprs loads = tn_loads(body);
    tn_expr *best = NULL;
    double best_score = 0;
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        tn_value *value = load->value;
        if (value->fixed || (load->axes & axes) != axes) continue;
        double score = (double)tn_hint(tn_volume(body->ir, value->shape));
        if (value->producer && !tn_is_map(value)) score += 0.5;
        if (score <= best_score) continue;
        best = load;
        best_score = score;
    }
    return best;
}

// A map whose axes join some of the reader's, as a group norm's do, could not take its own input's
// order. The reader takes that.
static tn_expr *behind_joined_axes(tn_expr *load, uint64_t axes) {
    if (!tn_is_map(load->value) || load->value->pinned ||
        load->value->producer->body->holds & TN_HAS_REDUCE)
        return load;
    bool joins = false;
    for (int k = 0; k < load->count; k++) joins |= __builtin_popcountll(load->args[k]->axes) > 1;
    tn_expr *behind =
        joins ? leading_load(tn_inline(load->value, tn_load_index(load)), axes) : NULL;
    return behind ? behind : load;
}

static bool sums_rows(const tn_node *reader, const tn_value *value) {
    if (!reader || reader->primitive != TN_MAP_NODE || reader->body->op != TN_REDUCE) return false;
    tn_expr *load = reader->body->args[1];
    return load->op == TN_LOAD && load->value == value &&
           load->args[load->count - 1] == reader->body->args[0];
}

static bool is_normed(const tn_pass *pass, const tn_value *value) {
    tn_nodes readers = tn_readers(pass, value);
    for (int i = 0; i < readers.count; i++)
        if (sums_rows(readers.items[i], value)) return true;
    return false;
}

// Where a norm is to go along the last axis, an input that already runs along it leads its equals.
static tn_expr *lead_for_norms(const tn_pass *pass, const tn_value *value, tn_expr *leader) {
    tn_dim along = tn_axes(value->shape).at[value->shape.rank - 1];
    if (!is_normed(pass, value) || along->op != TN_AXIS || leader->args[leader->count - 1] == along)
        return leader;
    tn_exprs loads = tn_loads(value->producer->body);
    for (int i = 0; i < loads.count; i++) {
        tn_expr *load = loads.items[i];
        if (!load->value->fixed && load->axes == leader->axes &&
            load->args[load->count - 1] == along)
            return load;
    }
    return leader;
}

// Rows that only swap whole axes, as a batch and a sequence. Where they cut an axis into windows,
// what reads the result could not find them by strides.
static bool swaps_axes(tn_expr *load, tn_dim row) {
    bool cuts = false;
    for (int k = 0; k < load->count; k++)
        cuts |= load->args[k]->axes & TN_AXIS_BIT(1) && load->args[k]->op == TN_SUM;
    return row->op == TN_SUM && (!cuts || tn_divisions(row) == 2);
}

// Whether it comes, element for element, to something that needs it in its present order: a result,
// a convolution, or any other primitive but a matmul and attention.
static bool must_keep_order(const tn_pass *pass, const tn_value *value, int *budget) {
    if (value->pinned || --*budget < 0) return true;
    tn_nodes readers = tn_readers(pass, value);
    for (int r = 0; r < readers.count; r++) {
        const tn_node *reader = readers.items[r];
        if (!reader) return true;
        if (reader->primitive == TN_MATMUL_NODE || reader->primitive == TN_ATTENTION_NODE) continue;
        if (reader->primitive != TN_MAP_NODE) return true;
        const tn_value *next = reader->outputs.items[0];
        tn_exprs loads = tn_loads(reader->body);
        for (int i = 0; i < loads.count; i++)
            if (loads.items[i]->value == value && tn_loads_in_place(next, loads.items[i]) &&
                !is_normed(pass, next) && must_keep_order(pass, next, budget))
                return true;
    }
    return false;
}

static void follow_rows(tn_pass *pass, const tn_node *node) {
    tn_ir *ir = pass->ir;
    tn_value *a = node->inputs.items[0], *product = node->outputs.items[0];
    tn_dims at = tn_axes(a->shape);
    if (a->fixed || !tn_is_transparent(a) || !tn_is(a->shape.at[0], 1) || a->shape.at[2]->low < 1)
        return;
    tn_expr *load = tn_load(a, at);
    if (load->op != TN_LOAD || load->value->type != a->type ||
        tn_volume(ir, load->value->shape) != tn_volume(ir, a->shape))
        return;
    tn_dim start = tn_subtract(tn_flatten(ir, tn_load_index(load), load->value->shape), at.at[2]);
    tn_dim row = tn_exact_quotient(start, a->shape.at[2]);
    if (!row || row->axes != TN_AXIS_BIT(1) || !swaps_axes(load, row)) return;
    if (must_keep_order(pass, product, &(int){MOST_MAPS_AHEAD})) return;
    tn_value *in_order = tn_reshape(load->value, a->shape);
    tn_node *clone = tn_clone_node(ir, node);
    clone->inputs.items[0] = in_order;
    tn_value *result = tn_new_output(ir, clone, product->type, product->shape);
    result->origin = product->origin;
    tn_dims index = tn_dims_set(tn_axes(product->shape), 1, row);
    tn_replace_value(pass, product, tn_map(product->type, product->shape, tn_load(result, index)));
}

static bool is_arranged_already(const tn_value *copy) {
    tn_expr *load = copy->producer->body;
    tn_dim last = tn_axes(copy->shape).at[copy->shape.rank - 1];
    if (load->op != TN_LOAD || last->op != TN_AXIS || load->value->fixed) return false;
    tn_dim stride = tn_stride(tn_flatten(copy->ir, tn_load_index(load), load->value->shape), last);
    return stride && tn_is(stride, 1);
}

// Whether it joins pieces, as a decoder's cache does, of which one lies in the order that the model
// wants the whole in.
static bool extends_a_result(const tn_pass *pass, tn_value *value, uint64_t axes) {
    if (value->producer->body->op != TN_CHOOSE) return false;
    tn_nodes readers = tn_readers(pass, value);
    bool is_result = false, has_piece = false;
    for (int i = 0; i < readers.count; i++) {
        const tn_node *reader = readers.items[i];
        is_result |= reader && reader->primitive == TN_MAP_NODE &&
                     reader->outputs.items[0]->pinned &&
                     reader->body == tn_load(value, tn_axes(value->shape));
    }
    tn_exprs loads = tn_loads(value->producer->body);
    for (int i = 0; i < loads.count; i++)
        has_piece |= !loads.items[i]->value->producer && loads.items[i]->axes == axes &&
                     tn_same_dims(tn_load_index(loads.items[i]), tn_axes(value->shape));
    return is_result && has_piece;
}

void tn_follow_layout(tn_pass *pass, tn_node *node) {
    if (node->primitive == TN_MATMUL_NODE) follow_rows(pass, node);
    if (node->primitive != TN_MAP_NODE) return;
    tn_value *value = node->outputs.items[0];
    if (value->arrangement == TN_ARRANGED_OPERAND && is_arranged_already(value))
        tn_replace_value(pass, value, tn_map(value->type, value->shape, node->body));
    if (value->fixed || value->pinned || tn_is_transparent(value)) return;
    tn_dims shape = value->shape;
    int moving[TN_MAX_RANK], count = 0;
    uint64_t axes = 0;
    for (int k = 0; k < shape.rank; k++) {
        if (tn_is(shape.at[k], 1)) continue;
        moving[count++] = k;
        axes |= TN_AXIS_BIT(k);
    }
    tn_expr *load = count > 1 ? leading_load(node->body, axes) : NULL;
    if (!load || extends_a_result(pass, value, axes)) return;
    load = lead_for_norms(pass, value, behind_joined_axes(load, axes));

    // An insertion sort of the axes that are not 1, slowest first. Those that are 1 stay in place.
    tn_dim offset = tn_flatten(pass->ir, tn_load_index(load), load->value->shape);
    int order[TN_MAX_RANK];
    double paces[TN_MAX_RANK];
    bool moved = false;
    for (int k = 0; k < shape.rank; k++) order[k] = k;
    for (int i = 0; i < count; i++) {
        int axis = moving[i], place = i;
        paces[axis] = pace(offset, shape, axis);
        if (paces[axis] == 0) paces[axis] = picked_stride(load, axis);
        if (paces[axis] == 0) return;
        for (; place > 0 && paces[order[moving[place - 1]]] < paces[axis]; place--, moved = true)
            order[moving[place]] = order[moving[place - 1]];
        order[moving[place]] = axis;
    }
    if (!moved) return;

    tn_dims stored_shape = shape, old_index = shape, new_index = shape;
    for (int k = 0; k < shape.rank; k++) {
        stored_shape.at[k] = shape.at[order[k]];
        old_index.at[order[k]] = tn_axis(k, stored_shape.at[k]);
        new_index.at[k] = tn_axis(order[k], stored_shape.at[k]);
    }
    tn_value *stored = tn_map(value->type, stored_shape, tn_substitute(node->body, old_index));
    if (!*stored->name) stored->name = value->name;
    tn_replace_value(pass, value, tn_map(value->type, shape, tn_load(stored, new_index)));
}
