// A decoder's step does little but read its cache. So attention takes one that is quantised or
// float32 as it lies, and no 16-bit copy is made. A scale is the same for all keys, so the keys'
// goes onto the queries, and the values' onto the results.
#include "passes/codes.h"

enum { MOST_COPIES = 8 }; // between a model's input and the cache that attention reads

// Codes that are made afresh are better left to their maker, which can write them wide.
static bool comes_from_input(const tn_value *x, int *budget) {
    const tn_node *maker = x->producer;
    if (x->fixed || (*budget)-- <= 0) return false;
    if (!maker || (maker->primitive != TN_MAP_NODE && maker->primitive != TN_SCATTER_NODE))
        return true;
    if (maker->primitive == TN_SCATTER_NODE)
        return comes_from_input(maker->inputs.items[0], budget);
    tn_exprs loads = tn_loads(maker->body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value->type == x->type &&
            comes_from_input(loads.items[i]->value, budget))
            return true;
    return false;
}

// The load of the bytes, over an axis of half the length, if `load` takes their nibbles in order.
static tn_expr *bytes_of_nibbles(tn_expr *load, tn_dim column) {
    if (!tn_is_map(load->value) || !tn_is_multiple(column->args[0], 2)) return NULL;
    tn_expr *nibble = tn_inline(load->value, tn_load_index(load));
    tn_exprs loads = tn_loads(nibble);
    tn_expr *byte = loads.count == 1 ? loads.items[0] : NULL;
    if (!byte || byte->value->type != TN_UINT8 || nibble != tn_nibble_of(byte, column)) return NULL;
    tn_dim pair = tn_fresh_axis(tn_quotient(column->args[0], tn_like(column, 2)));
    tn_expr *first = tn_replace_axis(byte, column, tn_times(pair, 2));
    if (first != tn_replace_axis(byte, column, tn_plus(tn_times(pair, 2), 1))) return NULL;
    return tn_replace_axis(first, pair, tn_axis(2, pair->args[0]));
}

// A view of the stored bytes that an operand's codes are; or NULL.
static tn_value *stored_bytes(const tn_value *operand, const tn_codes *codes) {
    tn_expr *load = codes->code->op == TN_CAST ? codes->code->args[0] : codes->code;
    tn_dims shape = operand->shape;
    if (load->op == TN_LOAD && codes->type == TN_UINT4) {
        load = bytes_of_nibbles(load, tn_axes(shape).at[2]);
        shape.at[2] = tn_quotient(shape.at[2], tn_like(shape.at[2], 2));
    }
    int budget = MOST_COPIES;
    if (!load || load->op != TN_LOAD || !comes_from_input(load->value, &budget)) return NULL;
    return tn_map(load->value->type, shape, load);
}

static bool works_in_16_bits(const tn_pass *pass, const tn_node *node) {
    tn_type type = node->inputs.items[0]->type;
    return tn_type_bits(tn_working_type(pass, pass->target->attention_types, type)) == 16;
}

static bool has_one_zero_point(const tn_codes *codes) {
    return !tn_is_integer(codes->type) ||
           (codes->zero->op == TN_CONSTANT && codes->zero->low >= tn_integer_min(codes->type) &&
            codes->zero->high <= tn_integer_max(codes->type));
}

static const char *reason_to_widen(const tn_pass *pass, const tn_node *node, const tn_codes *codes,
                                   tn_value *bytes) {
    const tn_target *target = pass->target;
    tn_view view;
    if (!works_in_16_bits(pass, node)) return "it reads a quantised cache only in 16-bit work";
    if (!(target->cache_types & TN_TYPE_BIT(bytes->type)))
        return tn_format(pass->ir->arena, "this device reads no cache of %s",
                         tn_type_name(codes->type));
    if (node->relative[0] || node->relative[1]) return "it has relative positions";
    if (codes->scale->axes & TN_AXIS_BIT(1)) return "its cache has a scale for each token";
    if (!has_one_zero_point(codes)) return "its cache's zero point is not one constant code";
    if (!tn_is_multiple(bytes->shape.at[2], target->code_alignment) ||
        !tn_find_view(bytes, &view) ||
        !tn_has_aligned_rows(&view, bytes->type, target->code_alignment))
        return "its cache's heads are not aligned rows";
    return NULL;
}

static void scale_queries(tn_node *node, tn_expr *scale) {
    tn_value *q = node->inputs.items[0];
    if (tn_is(scale, 1)) return;
    node->inputs.items[0] =
        tn_map(q->type, q->shape, tn_multiply(tn_load(q, tn_axes(q->shape)), scale));
}

// They are a weight unless they vary with the sample.
static void scale_results(tn_node *node, tn_expr *scale) {
    if (scale->op == TN_CONSTANT) {
        node->gain *= (float)scale->constant.real;
        return;
    }
    tn_dims output = node->outputs.items[0]->shape;
    tn_dims shape = TN_DIMS(output.at[0], output.at[2], output.at[3]), at = tn_axes(shape);
    tn_dim batch = tn_add(tn_multiply(at.at[0], shape.at[1]), at.at[1]);
    scale = tn_substitute(scale, TN_DIMS(batch, tn_like(batch, 0), at.at[2]));
    if (!(scale->axes & TN_AXIS_BIT(0))) shape.at[0] = tn_like(batch, 1);
    TN_PUSH(scale->ir->arena, node->inputs, tn_map(TN_FLOAT32, shape, scale));
    node->has_gains = true;
}

// Heads that share their keys may have become rows of queries. Many queries that are codes are left
// for tn_score_codes.
static bool may_decode(const tn_pass *pass, const tn_node *node) {
    enum { MOST_ROWS = 128, KEYS_FOR_A_ROW = 8 };
    if (node->primitive != TN_ATTENTION_NODE || !pass->target->cache_types) return false;
    tn_value *const *in = node->inputs.items;
    int64_t rows = in[0]->shape.at[1]->low;
    tn_codes codes;
    return rows < TN_MANY_QUERIES ||
           (rows <= MOST_ROWS && in[1]->shape.at[1]->high >= KEYS_FOR_A_ROW * rows &&
            !tn_read_codes(in[0], &codes));
}

void tn_read_quantized_caches(tn_pass *pass, tn_node *node) {
    if (!may_decode(pass, node)) return;
    for (int side = 0; side < 2; side++) {
        tn_value **operand = &node->inputs.items[1 + side];
        tn_codes codes;
        tn_value *bytes = tn_read_codes(*operand, &codes) ? stored_bytes(*operand, &codes) : NULL;
        if (!bytes) continue;
        const char *reason = reason_to_widen(pass, node, &codes, bytes);
        if (reason) {
            node->fallback = reason;
            continue;
        }
        *operand = bytes;
        node->caches[side] = (tn_stored_cache){codes.type == TN_UINT4 ? 4 : 8,
                                               tn_is(codes.zero, 0) ? 0 : (int)codes.zero->low};
        (side ? scale_results : scale_queries)(node, codes.scale);
    }
}

// ---- Float32 ----

// Where a cache grows, the step that copies it can write it in 16 bits too.
static bool is_kept_in_float32(const tn_value *x) {
    int budget = MOST_COPIES;
    if (x->type != TN_FLOAT32) return false;
    if (!tn_is_map(x)) {
        while (x->producer && x->producer->primitive == TN_SCATTER_NODE && budget-- > 0)
            x = x->producer->inputs.items[0];
        return !x->producer && !x->fixed;
    }
    tn_exprs loads = tn_loads(x->producer->body);
    for (int i = 0; i < loads.count; i++)
        if (loads.items[i]->value->is_cache) return true;
    return false;
}

void tn_read_float_caches(tn_pass *pass, tn_node *node) {
    tn_value *const *in = node->inputs.items;
    if (!may_decode(pass, node) || !works_in_16_bits(pass, node) || node->relative[0] ||
        node->relative[1] || in[0]->shape.at[1] == in[1]->shape.at[1])
        return;
    for (int side = 0; side < 2; side++) {
        tn_view view;
        if (!tn_is_multiple(in[1 + side]->shape.at[2], pass->target->code_alignment) ||
            !tn_find_view(in[1 + side], &view) || !is_kept_in_float32(view.value) ||
            !tn_has_aligned_rows(&view, view.value->storage, pass->target->alignment))
            continue;
        view.value->storage = TN_FLOAT32;
        node->caches[side].bits = 32;
    }
}
