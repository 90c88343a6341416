// A resize or a gather treats each channel alike, and a matmul each row, so the two can trade
// places. Where the first makes many rows of few, as in a decoder's upsampling or a graph's edges,
// the matmul goes first. Such an operand may be one part of a concatenation.
#include "passes/codes.h"
#include "passes/parts.h"

enum {
    MOST_OPERATIONS = 256, // that a search of one part looks at
    LAUNCH = 1000,         // in multiplications, for each element that the target works on at once
};

// A part whose element is a weighted sum of rows of `source`.
typedef struct blend {
    tn_dim channel; // within the part
    tn_value *source;
    int axis; // of the source's channels
    int loads, budget;
} blend;

static bool loads_channel(blend *b, tn_expr *load) {
    int axis = -1;
    for (int k = 0; k < load->count; k++) {
        if (!(load->args[k]->axes & b->channel->axes)) continue;
        if (axis >= 0 || load->args[k] != b->channel) return false;
        axis = k;
    }
    if (b->loads++) return load->value == b->source && axis == b->axis;
    b->source = load->value;
    b->axis = axis;
    return true;
}

// Whether x follows from sizes alone, as a resize's weights do.
static bool is_tabulated(tn_expr *x) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *table = loads.items[i]->value;
        if (!table->fixed && !(tn_is_map(table) && !(table->producer->body->holds & TN_HAS_LOAD)))
            return false;
    }
    return true;
}

static bool is_linear(blend *b, tn_expr *x) {
    uint64_t channel = b->channel->axes;
    if (!(x->axes & channel)) return tn_is(x, 0);
    if (--b->budget < 0) return false;
    if (x->op == TN_LOAD) return loads_channel(b, x);
    if (x->op == TN_ADD) return is_linear(b, x->args[0]) && is_linear(b, x->args[1]);
    if (x->op == TN_SELECT)
        return !(x->args[0]->axes & channel) && is_linear(b, x->args[1]) &&
               is_linear(b, x->args[2]);
    return x->op == TN_MULTIPLY && !(x->args[1]->axes & channel) && is_tabulated(x->args[1]) &&
           is_linear(b, x->args[0]);
}

typedef struct product {
    tn_pass *pass;
    const tn_node *node;
    tn_value *joined; // the left operand in a shape of its own, with the channels last
    tn_parts enlarged, others;
    bool stores_blend; // the other product's epilogue has too few warps to wait for several loads
} product;

static bool is_kept(const tn_pass *pass, const tn_value *value) {
    return pass->narrow != TN_FLOAT32 && tn_stays_float32(pass, value);
}

static bool is_private_map(const product *p, const tn_value *value) {
    return tn_is_map(value) && !value->pinned && !value->fixed &&
           value->producer->block == p->node->block && tn_readers(p->pass, value).count == 1 &&
           !is_kept(p->pass, value);
}

static tn_dim rows_of(const tn_value *x, int channel_axis) {
    return tn_volume(x->ir, tn_dims_remove(x->shape, channel_axis));
}

// The part's element over its own channels, if that is a blend of few rows. Else NULL.
static tn_expr *read_blend(const product *p, const tn_part *part, blend *b) {
    tn_dims at = tn_axes(p->joined->shape);
    int last = at.rank - 1;
    tn_dim width = tn_size(p->pass->ir, part->end - part->start);
    *b = (blend){tn_axis(last, width), .budget = MOST_OPERATIONS};
    tn_expr *x =
        tn_substitute(part->element, tn_dims_set(at, last, tn_plus(b->channel, part->start)));
    tn_dim rows = rows_of(p->joined, last);
    if (x->op == TN_LOAD && is_private_map(p, x->value) &&
        tn_multiply(rows, width) == tn_volume(width->ir, x->value->shape))
        x = tn_inline(x->value, tn_load_index(x));
    // A lone gain may be what brings its source into range.
    if (!is_linear(b, x) || !b->source || !tn_is_symbolic(rows) ||
        (b->loads == 1 && x->op != TN_LOAD) || b->source->fixed || is_kept(p->pass, b->source) ||
        b->source->type != p->joined->type || b->source->shape.at[b->axis] != width)
        return NULL;
    // A gather of open sizes may as well pick few rows of many.
    return tn_is(tn_less_equal(tn_times(rows_of(b->source, b->axis), 2), rows), 1) ? x : NULL;
}

// Sorts the parts into those whose product goes first and the others, and says whether that pays.
static bool choose_parts(product *p) {
    tn_ir *ir = p->pass->ir;
    tn_dims at = tn_axes(p->joined->shape);
    int last = at.rank - 1, loads = 0;
    double rows = (double)tn_hint(rows_of(p->joined, last)), saved = 0;
    double columns = (double)tn_hint(p->node->outputs.items[0]->shape.at[2]);
    tn_parts parts = tn_find_parts(tn_inline(p->joined, at), at.at[last]);
    for (const tn_part *part = parts.items; part < parts.items + parts.count; part++) {
        blend b;
        if (!read_blend(p, part, &b)) {
            TN_PUSH(ir->arena, p->others, *part);
            continue;
        }
        double width = (double)(part->end - part->start);
        saved += rows * width * (columns + TN_COPY_COST) -
                 (double)tn_hint(rows_of(b.source, b.axis)) * columns * (width + TN_COPY_COST);
        loads += b.loads;
        TN_PUSH(ir->arena, p->enlarged, *part);
    }
    p->stores_blend = p->others.count && loads > 1;
    // A blend's work goes by its results.
    if (loads > 1) saved -= rows * columns * (TN_WRITE_COST + (p->stores_blend ? TN_COPY_COST : 0));
    if (p->others.count) saved -= rows * columns * TN_WRITE_COST / 2;
    int steps = p->enlarged.count - 1 + (p->others.count > 0);
    return p->enlarged.count && p->others.count <= TN_MOST_PARTS &&
           saved > steps * (double)p->pass->target->parallelism * LAUNCH;
}

// The source's rows times their weights, with the columns last.
static tn_value *multiply_source(const blend *b, tn_value *weights) {
    tn_value *rows = tn_move_axis(b->source, b->axis, b->source->shape.rank - 1);
    tn_dims matrix = TN_DIMS(rows_of(b->source, b->axis), weights->shape.at[1]);
    return tn_reshape(tn_matmul(tn_reshape(rows, matrix), weights),
                      tn_dims_set(rows->shape, rows->shape.rank - 1, weights->shape.at[2]));
}

typedef struct exchange {
    const blend *blend;
    tn_value *sums; // of its source's rows
    tn_dim column;
} exchange;

static tn_expr *load_sum(void *state, tn_expr *x) {
    const exchange *e = state;
    if (x->op != TN_LOAD || !(x->axes & e->blend->channel->axes)) return x;
    return tn_load(e->sums,
                   tn_dims_append(tn_dims_remove(tn_load_index(x), e->blend->axis), e->column));
}

// The enlarged parts' share of the product, in the shape of the operand's rows. A bias may cancel
// most of their sums, so those are not rounded, unless the blend is.
static tn_value *blend_products(const product *p) {
    tn_value *const *in = p->node->inputs.items;
    tn_type wide = tn_wide_type(p->joined->type);
    tn_dims shape = tn_dims_set(p->joined->shape, p->joined->shape.rank - 1, in[1]->shape.at[2]);
    tn_dim column = tn_axes(shape).at[shape.rank - 1];
    tn_expr *total = NULL;
    for (int i = 0; i < p->enlarged.count; i++) {
        blend b;
        tn_expr *element = read_blend(p, &p->enlarged.items[i], &b);
        TN_ASSERT(element);
        tn_value *sums = multiply_source(&b, tn_weights_of_part(in[1], &p->enlarged.items[i]));
        if (!p->stores_blend) sums = tn_pinned_copy(tn_convert_value(sums, wide), wide);
        element = tn_rewrite(element, TN_HAS_LOAD, load_sum, &(exchange){&b, sums, column});
        total = total ? tn_add(total, element) : element;
    }
    if (p->node->inputs.count > 2 && !p->others.count)
        total = tn_add(total, tn_load(in[2], TN_DIMS(column)));
    return tn_map(p->stores_blend || !p->others.count ? p->joined->type : wide, shape, total);
}

static tn_value *multiply_others(const product *p) {
    tn_value *const *in = p->node->inputs.items, *operands[2][TN_MOST_PARTS];
    for (int i = 0; i < p->others.count; i++) {
        operands[0][i] = tn_value_of_part(p->joined, &p->others.items[i]);
        operands[1][i] = tn_weights_of_part(in[1], &p->others.items[i]);
    }
    tn_value *left = tn_concat(operands[0], p->others.count, p->joined->shape.rank - 1);
    tn_value *right = tn_concat(operands[1], p->others.count, 1);
    left = tn_reshape(left, tn_dims_set(in[0]->shape, 2, right->shape.at[1]));
    tn_node *clone = tn_clone_node(p->pass->ir, p->node);
    clone->inputs.items[0] = left;
    clone->inputs.items[1] = right;
    const tn_value *old = p->node->outputs.items[0];
    return tn_new_output(p->pass->ir, clone, old->type, old->shape);
}

// The left operand, with its rows as its maker has them. NULL unless it takes them all, in order.
static tn_value *unflattened(const product *p, tn_value *a) {
    tn_dims at = tn_axes(a->shape);
    tn_expr *load = tn_load(a, at);
    if (load->op != TN_LOAD || !is_private_map(p, load->value) || load->value->type != a->type ||
        (load->value != a && tn_readers(p->pass, a).count != 1) || load->count < 2)
        return NULL;
    int axis = 0;
    while (axis < load->count && load->args[axis] != at.at[2]) axis++;
    if (axis == load->count) return NULL;
    tn_dims rows = tn_dims_remove(load->value->shape, axis);
    tn_dims shape = tn_dims_append(rows, load->value->shape.at[axis]), own = tn_axes(shape);
    if (shape.at[rows.rank] != a->shape.at[2] || tn_volume(a->ir, rows) != a->shape.at[1] ||
        tn_flatten(a->ir, tn_dims_remove(tn_load_index(load), axis), rows) != at.at[1])
        return NULL;
    tn_dims index = tn_dims_insert(tn_dims_range(own, 0, rows.rank), axis, own.at[rows.rank]);
    return tn_map(a->type, shape, tn_inline(load->value, index));
}

void tn_multiply_before_enlarging(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || !pass->target->fuses) return;
    tn_value *const *in = node->inputs.items, *old = node->outputs.items[0];
    tn_codes codes;
    if (!in[1]->fixed || !tn_is(old->shape.at[0], 1) || !tn_is_float(old->type) ||
        tn_type_bits(old->type) < 16 || in[0]->type != old->type ||
        !tn_known(in[0]->shape.at[2], NULL) || in[0]->shape.at[2]->low < 2 || is_kept(pass, old))
        return;
    product p = {.pass = pass, .node = node};
    p.joined = unflattened(&p, in[0]);
    if (!p.joined || !choose_parts(&p) || tn_read_weights(in[1], &codes)) return;

    tn_value *result = blend_products(&p);
    if (p.stores_blend) {
        result = tn_pinned_copy(result, result->type);
        result->arrangement = TN_ARRANGED_RESULT;
    }
    if (p.others.count) {
        tn_value *others = tn_reshape(multiply_others(&p), result->shape);
        tn_dims at = tn_axes(result->shape);
        result = tn_map(old->type, result->shape, tn_add(tn_load(others, at), tn_load(result, at)));
    }
    result->origin = old->origin;
    tn_replace_value(pass, old, tn_reshape(result, old->shape));
}
