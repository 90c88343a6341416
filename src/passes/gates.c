// A gated unit, such as SwiGLU, multiplies functions of two projections of one input. With their
// columns interleaved, one matmul has both factors at hand, and stores only what they make.
#include "passes/pass.h"

enum { MOST_VALUES = 48 };

// One of the two factors: `function` of a column of a product.
typedef struct factor {
    tn_expr *function;
    const tn_node *product;
    tn_dim column; // of the last axis of the unit
} factor;

typedef struct unit {
    const tn_pass *pass;
    tn_value *result;
    TN_VECTOR(const tn_value *) within; // the products, and the maps from them to the result
} unit;

static bool is_within(const unit *u, const tn_value *value) {
    for (int i = 0; i < u->within.count; i++)
        if (u->within.items[i] == value) return true;
    return value == u->result;
}

// Takes in the maps that the result is made of, as far back as there are any.
static tn_expr *expand(void *state, tn_expr *x) {
    unit *u = state;
    tn_value *value = x->op == TN_LOAD ? x->value : NULL;
    if (!value || !value->producer || value->producer->block != u->result->producer->block ||
        value->pinned || value->fixed || u->within.count >= MOST_VALUES)
        return x;
    TN_PUSH(x->ir->arena, u->within, value);
    if (!tn_is_map(value) || value->producer->body->holds & TN_HAS_REDUCE) return x;
    return tn_rewrite(tn_inline(value, tn_load_index(x)), TN_HAS_LOAD, expand, u);
}

static bool is_closed(const unit *u) {
    for (int i = 0; i < u->within.count; i++) {
        tn_nodes readers = tn_readers(u->pass, u->within.items[i]);
        for (int r = 0; r < readers.count; r++) {
            const tn_node *reader = readers.items[r];
            if (!reader || reader->primitive != TN_MAP_NODE ||
                !is_within(u, reader->outputs.items[0]))
                return false;
        }
    }
    return true;
}

static bool is_projection(const unit *u, const tn_value *value) {
    const tn_node *node = value->producer;
    if (!is_within(u, value) || node->primitive != TN_MATMUL_NODE || tn_is_gated(node) ||
        value->type != u->result->type || value->storage != u->result->storage ||
        node->inputs.items[0]->type != value->type)
        return false;
    // Kept sums of narrowed operands have no gated form.
    if (value->storage == TN_FLOAT32 && tn_narrow_type(u->pass, node->origin) != TN_FLOAT32)
        return false;
    for (int i = 1; i < node->inputs.count; i++)
        if (!node->inputs.items[i]->fixed) return false;
    return tn_is(value->shape.at[0], 1);
}

// False unless x is a function of one projection, in the unit's own row.
static bool read_factor(const unit *u, tn_expr *x, factor *f) {
    tn_exprs loads = tn_loads(x);
    if (loads.count != 1 || !is_projection(u, loads.items[0]->value)) return false;
    tn_ir *ir = x->ir;
    tn_expr *load = loads.items[0];
    tn_dims shape = load->value->shape, rows = u->result->shape;
    int last = --rows.rank;
    f->product = load->value->producer;
    f->function = tn_replace(x, load, tn_given(ir, TN_FLOAT32));
    f->column = tn_subtract(tn_flatten(ir, tn_load_index(load), shape),
                            tn_multiply(tn_flatten(ir, tn_axes(rows), rows), shape.at[2]));
    return f->function->axes == TN_GIVEN_BIT && !f->function->holds &&
           tn_volume(ir, rows) == shape.at[1] && f->column->axes == TN_AXIS_BIT(last) &&
           !f->column->holds && f->column->low >= 0 && f->column->high < shape.at[2]->low;
}

// Whether the unit reads some columns several times, each of which would be multiplied anew.
static bool repeats_columns(const unit *u, const tn_node *first, const tn_node *second) {
    int64_t columns = first->outputs.items[0]->shape.at[2]->low;
    if (second != first) columns += second->outputs.items[0]->shape.at[2]->low;
    return columns / 2 < u->result->shape.at[u->result->shape.rank - 1]->low;
}

// The factors' weights (input 1) or biases (input 2), column by column in turn.
static tn_value *interleaved(const unit *u, const factor factors[2], int input, tn_type type,
                             tn_dims shape) {
    tn_ir *ir = u->pass->ir;
    tn_dims at = tn_axes(shape), own = tn_axes(u->result->shape);
    tn_dim column = at.at[at.rank - 1], two = tn_size(ir, 2);
    own.at[own.rank - 1] = tn_quotient(column, two);
    tn_expr *sides[2];
    for (int side = 0; side < 2; side++) {
        const tn_values *inputs = &factors[side].product->inputs;
        at.at[at.rank - 1] = tn_substitute(factors[side].column, own);
        sides[side] =
            input < inputs->count ? tn_load(inputs->items[input], at) : tn_number(ir, type, 0);
    }
    tn_expr *is_first = tn_equal(tn_remainder(column, two), tn_size(ir, 0));
    return tn_map(type, shape, tn_choose(is_first, sides[0], sides[1]));
}

// The same for packed weights, whose words each belong to one column.
static tn_value *interleaved_words(const unit *u, const factor factors[2], tn_dim columns) {
    tn_ir *ir = u->pass->ir;
    const tn_packing *packing = &factors[0].product->packing;
    tn_dims shape = factors[0].product->inputs.items[1]->shape, own = tn_axes(u->result->shape);
    tn_dim panel = shape.at[3], two = tn_size(ir, 2), none = tn_size(ir, 0);
    shape.at[0] = tn_ceil_quotient(columns, panel);
    tn_dims at = tn_axes(shape);
    tn_dim turn = tn_select(tn_less(at.at[2], tn_size(ir, tn_code_words(packing))),
                            tn_times(at.at[2], packing->stagger), none);
    tn_dim column =
        tn_add(tn_multiply(at.at[0], panel), tn_remainder(tn_subtract(at.at[3], turn), panel));
    own.at[own.rank - 1] = tn_quotient(tn_min(column, tn_plus(columns, -1)), two);
    tn_expr *sides[2];
    for (int side = 0; side < 2; side++) {
        tn_dim source = tn_substitute(factors[side].column, own);
        sides[side] = tn_load(factors[side].product->inputs.items[1],
                              TN_DIMS(tn_quotient(source, panel), at.at[1], at.at[2],
                                      tn_remainder(tn_add(source, turn), panel)));
    }
    tn_expr *word = tn_choose(tn_equal(tn_remainder(column, two), none), sides[0], sides[1]);
    return tn_pinned_copy(tn_map(TN_UINT32, shape, word), TN_UINT32);
}

static bool are_packed_alike(const tn_packing *a, const tn_packing *b) {
    bool alike = a->group == b->group && a->kind == b->kind;
    for (int i = 0; alike && a->levels && i < TN_LEVEL_COUNT; i++)
        alike = a->levels[i] == b->levels[i];
    return alike;
}

static tn_value *gated_product(const unit *u, const factor factors[2]) {
    tn_ir *ir = u->pass->ir;
    const tn_node *first = factors[0].product;
    tn_value *a = first->inputs.items[0], *result = u->result;
    tn_dim width = result->shape.at[result->shape.rank - 1], columns = tn_times(width, 2);
    ir->origin = first->origin;
    const tn_value *b = first->inputs.items[1];
    tn_value *inputs[3] = {
        a, first->packing.group
               ? interleaved_words(u, factors, columns)
               : interleaved(u, factors, 1, b->type, tn_dims_set(b->shape, 2, columns))};
    bool biased = first->inputs.count > 2 || factors[1].product->inputs.count > 2;
    if (biased) inputs[2] = interleaved(u, factors, 2, TN_FLOAT32, TN_DIMS(columns));
    tn_node *node = tn_new_node(ir, TN_MATMUL_NODE, 2 + biased, inputs);
    for (int side = 0; side < 2; side++) node->gates[side] = factors[side].function;
    node->fallback = first->fallback;
    node->packing = first->packing;
    node->panel = first->panel;
    tn_value *product = tn_new_output(ir, node, result->type, tn_dims_set(a->shape, 2, width));
    product->storage = result->storage;
    product->origin = result->origin;
    return product;
}

void tn_find_gates(tn_pass *pass, tn_node *node) {
    if (!pass->target->gates || node->primitive != TN_MAP_NODE || node->body->op != TN_MULTIPLY)
        return;
    unit u = {pass, .result = node->outputs.items[0]};
    tn_dims shape = u.result->shape;
    if (!tn_is_float(u.result->type) || !tn_is_tiled(pass->target, u.result->storage) ||
        u.result->fixed || !shape.rank || !tn_known(shape.at[shape.rank - 1], NULL) ||
        !tn_is_multiple(shape.at[shape.rank - 1], pass->target->alignment))
        return;
    factor factors[2];
    for (int side = 0; side < 2; side++)
        if (!read_factor(&u, tn_rewrite(node->body->args[side], TN_HAS_LOAD, expand, &u),
                         &factors[side]))
            return;
    const tn_node *first = factors[0].product, *second = factors[1].product;
    bool is_one_factor = first == second && factors[0].column == factors[1].column;
    if (is_one_factor || first->inputs.items[0] != second->inputs.items[0] ||
        !are_packed_alike(&first->packing, &second->packing) ||
        repeats_columns(&u, first, second) || !is_closed(&u))
        return;
    tn_replace_value(pass, u.result, tn_reshape(gated_product(&u, factors), shape));
}
