// Finds attention by its data flow: a matmul whose left operand is the softmax of any function of
// another matmul's result. Everything between the two is inlined into one expression over (batch,
// query, key), and since equal expressions are one node, it is a softmax if building the softmax of
// its inner part gives the same node. No spelling of it is assumed.
//
// Quantised operands enter as their codes less the zero points, which 16 bits hold exactly. A
// quantiser of the softmax becomes attention's weighting.
#include <math.h>

#include "passes/codes.h"

// How far a search goes: a residual stream would otherwise lead it through every earlier layer. The
// reduces are the softmax's own, since scores hold none, and a maximum that is taken off before it.
enum { MOST_MAPS = 48, MOST_PRODUCTS = 4, LEAST_REDUCES = 2, MOST_REDUCES = 3 };

// With fewer, padding the keys and values, or going over the keys twice for a weighting, takes
// longer than the scores that it saves.
enum { LEAST_QUERIES = 16 };

// The maps that a value is computed through, and the matmuls that those read.
typedef struct upstream {
    tn_values maps;
    tn_values products;
} upstream;

static bool contains(const tn_values *values, const tn_value *value) {
    for (int i = 0; i < values->count; i++)
        if (values->items[i] == value) return true;
    return false;
}

static upstream search(tn_value *weights) {
    tn_ir *ir = weights->ir;
    upstream found = {0};
    if (tn_is_map(weights)) TN_PUSH(ir->arena, found.maps, weights);
    int reduces = 0;
    for (int m = 0; m < found.maps.count && found.products.count < MOST_PRODUCTS; m++) {
        tn_exprs loads = tn_loads(found.maps.items[m]->producer->body);
        for (int i = 0; i < loads.count; i++) {
            tn_value *value = loads.items[i]->value;
            if (!value->producer || value->fixed) continue;
            if (tn_is_map(value) && found.maps.count < MOST_MAPS && !contains(&found.maps, value) &&
                (!(value->producer->body->holds & TN_HAS_REDUCE) || reduces++ < MOST_REDUCES))
                TN_PUSH(ir->arena, found.maps, value);
            if (value->producer->primitive == TN_MATMUL_NODE &&
                value->producer->inputs.count == 2 && tn_same_dims(value->shape, weights->shape) &&
                !contains(&found.products, value))
                TN_PUSH(ir->arena, found.products, value);
        }
    }
    return reduces < LEAST_REDUCES ? (upstream){0} : found;
}

// Inlines the maps that lead from the product.
typedef struct expansion {
    const upstream *found;
    tn_value *product;
    tn_table
        bodies; // a map's body with its own inputs inlined; the body itself if none leads there
} expansion;

static tn_expr *expand(void *state, tn_expr *x) {
    expansion *e = state;
    if (x->op != TN_LOAD || !contains(&e->found->maps, x->value)) return x;
    tn_expr *body = tn_pointer_get(&e->bodies, x->value);
    if (!body) {
        body = tn_rewrite(x->value->producer->body, TN_HAS_LOAD, expand, e);
        tn_pointer_set(&e->bodies, x->value, body);
    }
    return tn_reads_value(body, e->product) ? tn_substitute(body, tn_load_index(x)) : x;
}

// The probabilities are rounded for the second matmul in any case.
static tn_expr *without_rounding(tn_expr *x) {
    return x->op == TN_NARROW && tn_type_bits((tn_type)x->detail) == 16 ? x->args[0] : x;
}

// x, if it is x less its maximum along the axis; else NULL.
static tn_expr *before_shift(tn_expr *shifted, tn_dim axis) {
    bool shifts =
        shifted->op == TN_SUBTRACT && shifted->args[1] == tn_reduce(TN_MAX, axis, shifted->args[0]);
    return shifts ? shifted->args[0] : NULL;
}

// The scores, if `weights` is all but the last of a softmax over them and one more: the sink.
static tn_expr *match_sunk_softmax(tn_expr *weights, tn_dim key, tn_expr **sink) {
    weights = without_rounding(weights);
    tn_expr *total = weights->op == TN_DIVIDE ? weights->args[1] : NULL;
    if (!total || total->op != TN_REDUCE || total->detail != TN_ADD || total->args[1]->op != TN_EXP)
        return NULL;
    tn_dim keys = key->args[0], own = total->args[0];
    if (own->args[0] != tn_plus(keys, 1)) return NULL;
    tn_dim wider = tn_fresh_axis(own->args[0]);
    tn_expr *power = tn_replace_axis(total->args[1], own, wider);
    tn_expr *all = before_shift(power->args[0], wider);
    if (all && before_shift(all, wider)) all = before_shift(all, wider);
    if (!all || all->holds & TN_HAS_REDUCE ||
        weights->args[0] != tn_replace_axis(power, wider, key))
        return NULL;
    tn_expr *last = tn_replace_axis(all, wider, keys);
    if (last->axes & ~TN_AXIS_BIT(0) || last->holds & TN_HAS_CHECK) return NULL;
    *sink = last;
    return tn_replace_axis(all, wider, key);
}

// The scores, if `weights` is their softmax along `key`. Else NULL.
static tn_expr *match_plain_softmax(tn_expr *weights, tn_dim key) {
    weights = without_rounding(weights);
    if (weights->op != TN_DIVIDE || weights->args[0]->op != TN_EXP) return NULL;
    tn_expr *power = weights->args[0], *scores = before_shift(power->args[0], key);
    if (!scores || weights->args[1] != tn_reduce(TN_ADD, key, power)) return NULL;
    if (before_shift(scores, key)) scores = before_shift(scores, key);
    return scores->holds & TN_HAS_REDUCE ? NULL : scores;
}

// The same, perhaps with zeros for a wholly masked row. That is known by its NaNs or by its peak.
static tn_expr *match_softmax(tn_expr *weights, tn_dim key, bool *zero_empty_rows) {
    weights = without_rounding(weights);
    *zero_empty_rows = weights->op == TN_SELECT;
    if (!*zero_empty_rows) return match_plain_softmax(weights, key);
    tn_expr *test = weights->args[0], *yes = weights->args[1], *no = weights->args[2];
    if (tn_is(no, 0) && test == tn_equal(yes, yes)) return match_plain_softmax(yes, key);
    tn_expr *scores = tn_is(yes, 0) ? match_plain_softmax(no, key) : NULL;
    if (!scores) return NULL;
    tn_expr *peak = tn_reduce(TN_MAX, key, scores);
    return test == tn_equal(peak, tn_like(peak, -INFINITY)) ? scores : NULL;
}

// The softmax, and the function of it that the weights are.
typedef struct softmax {
    tn_dim key;
    tn_expr *whole, *scores;
    bool zero_empty_rows;
    tn_expr *weighting; // or NULL
    tn_expr *gain;
    tn_expr *sink; // over the batch; or NULL
} softmax;

static bool find_softmax(void *state, tn_expr *x) {
    softmax *s = state;
    if (s->scores || !(x->holds & TN_HAS_REDUCE)) return false;
    s->whole = x;
    s->scores = match_softmax(x, s->key, &s->zero_empty_rows);
    return true;
}

// The codes of x less their zero point, if that and the scale are constants; else NULL.
static tn_expr *centered_codes(const tn_pass *pass, tn_value *x, tn_expr **scale, tn_type *type) {
    tn_codes codes;
    if (!pass->target->quantizing_attention || !tn_read_codes(x, &codes) ||
        codes.scale->op != TN_CONSTANT || codes.zero->op != TN_CONSTANT)
        return NULL;
    tn_expr *centered = tn_subtract(codes.code, codes.zero);
    if (tn_is_integer(codes.type) && (centered->low < -256 || centered->high > 256)) return NULL;
    *scale = tn_multiply(*scale, codes.scale);
    if (type) *type = codes.type;
    // In floats, an epilogue that makes the codes need not convert them.
    return tn_subtract(tn_cast(codes.code, TN_FLOAT32), tn_cast(codes.zero, TN_FLOAT32));
}

static bool match_weights(const tn_pass *pass, tn_value *weights, expansion *e, softmax *s) {
    tn_dims at = tn_axes(weights->shape);
    tn_expr *given = tn_given(pass->ir, TN_FLOAT32);
    *s = (softmax){at.at[2], .gain = tn_like(given, 1)};
    tn_expr *inlined = tn_rewrite(tn_load(weights, at), TN_HAS_LOAD, expand, e);
    s->scores = match_softmax(inlined, s->key, &s->zero_empty_rows);
    if (s->scores) return true;
    s->scores = match_sunk_softmax(inlined, s->key, &s->sink);
    s->zero_empty_rows = s->scores;
    if (s->scores) return !tn_reads_value(s->sink, e->product);

    tn_type type;
    tn_expr *codes = centered_codes(pass, weights, &s->gain, &type);
    if (!codes || weights->shape.at[1]->high < LEAST_QUERIES) return false;
    codes = tn_rewrite(codes, TN_HAS_LOAD, expand, e);
    tn_visit(codes, find_softmax, s);
    if (!s->scores || s->whole->type != TN_FLOAT32) return false;
    s->weighting = tn_replace(codes, s->whole, given);
    // A row that sees nothing has NaNs, which no integer code holds.
    s->zero_empty_rows |= tn_is_integer(type);
    return s->weighting->axes == TN_GIVEN_BIT && !s->weighting->holds &&
           tn_is(tn_replace(s->weighting, given, tn_like(given, 0)), 0);
}

// The operand stays the same view, since that tells how its heads lie.
static tn_value *without_scale(const tn_pass *pass, tn_value *operand, tn_expr **scale) {
    tn_expr *load = tn_load(operand, tn_axes(operand->shape));
    tn_expr *codes = load->op == TN_LOAD ? centered_codes(pass, load->value, scale, NULL) : NULL;
    if (!codes) return operand;
    tn_value *bare = tn_map(operand->type, load->value->shape, codes);
    return tn_map(operand->type, operand->shape, tn_load(bare, tn_load_index(load)));
}

// Takes a factor that is the same everywhere out of an operand, and into `scale`.
static tn_value *unscaled(tn_value *operand, tn_expr **scale) {
    tn_expr *load = tn_load(operand, tn_axes(operand->shape));
    if (load->op != TN_LOAD || !tn_is_map(load->value)) return operand;
    tn_expr *body = tn_inline(load->value, tn_load_index(load));
    if ((body->op != TN_MULTIPLY && body->op != TN_DIVIDE) || body->args[0]->op != TN_LOAD ||
        !tn_is_symbolic(body->args[1]))
        return operand;
    *scale = tn_binary(body->op, *scale, body->args[1]);
    return unscaled(tn_map(operand->type, operand->shape, body->args[0]), scale);
}

static bool find_heads(void *state, tn_expr *x) {
    if (x->op == TN_REMAINDER && x->args[0]->op == TN_AXIS && x->args[0]->detail == 0 &&
        tn_exact_quotient(x->args[0]->args[0], x->args[1]))
        *(tn_dim *)state = x->args[1];
    return true;
}

tn_dims tn_domain_of_scores(const tn_node *attention) {
    tn_value *const *in = attention->inputs.items;
    return TN_DIMS(in[0]->shape.at[0], in[0]->shape.at[1], in[1]->shape.at[1]);
}

bool tn_varies_with_head(const tn_node *attention, tn_expr *x) {
    tn_dim heads = attention->sizes.items[0], head = tn_axis(3, heads);
    tn_dim sample = tn_axis(0, tn_quotient(attention->inputs.items[0]->shape.at[0], heads));
    return tn_substitute(x, TN_DIMS(tn_add(tn_multiply(sample, heads), head)))->axes & head->axes;
}

static bool is_read_in_order(const tn_pass *pass, const tn_value *output) {
    tn_nodes readers = tn_readers(pass, output);
    const tn_node *reader = readers.count == 1 ? readers.items[0] : NULL;
    return reader && reader->primitive == TN_MAP_NODE &&
           tn_dense_source(reader->outputs.items[0]) == output;
}

// The output is laid out as the queries are, since the next projection wants what the last one
// gave. Where they do not tell, there is one sample or one head.
static tn_dim heads_of(const tn_pass *pass, tn_value *q, const tn_value *output) {
    tn_dim heads = NULL;
    tn_visit(tn_load(q, tn_axes(q->shape)), find_heads, &heads);
    if (heads) return heads;
    return is_read_in_order(pass, output) ? tn_size(q->ir, 1) : q->shape.at[0];
}

static bool is_supported(const tn_pass *pass, const tn_value *q, const tn_value *v) {
    const tn_target *target = pass->target;
    tn_type type = tn_working_type(pass, target->attention_types, q->type);
    int64_t widths[2];
    if (!type || type != tn_working_type(pass, target->attention_types, v->type) ||
        !tn_known(q->shape.at[2], &widths[0]) || !tn_known(v->shape.at[2], &widths[1]))
        return false;
    for (int i = 0; i < 2; i++)
        if (widths[i] > target->attention_width ||
            (widths[i] % target->alignment && q->shape.at[1]->high < LEAST_QUERIES))
            return false;
    return true;
}

// One for each head, if that is all that they vary with.
static tn_value *sinks_of(tn_expr *sink, tn_dim batch) {
    tn_ir *ir = sink->ir;
    tn_dim one = tn_size(ir, 1), period = sink->axes ? batch : one;
    tn_visit(sink, find_heads, &period);
    tn_dim sample = tn_axis(0, tn_quotient(batch, period)), head = tn_axis(2, period);
    tn_expr *own = tn_substitute(sink, TN_DIMS(tn_add(tn_multiply(sample, period), head)));
    if (own->axes & sample->axes) own = tn_substitute(sink, TN_DIMS(tn_axis(2, period = batch)));
    return tn_map(TN_FLOAT32, TN_DIMS(one, one, period), tn_cast(own, TN_FLOAT32));
}

static tn_value *build_attention(const tn_pass *pass, tn_value *product, const tn_node *mixing,
                                 softmax s) {
    tn_value *v = mixing->inputs.items[1], *sides[2];
    tn_ir *ir = v->ir;
    tn_expr *given = tn_given(ir, TN_FLOAT32), *scale = tn_like(given, 1);
    for (int i = 0; i < 2; i++)
        sides[i] =
            without_scale(pass, unscaled(product->producer->inputs.items[i], &scale), &scale);
    tn_value *q = sides[0], *k = tn_move_axis(sides[1], 1, 2);
    v = without_scale(pass, v, &s.gain);
    tn_expr *scores =
        tn_replace(s.scores, tn_load(product, tn_axes(product->shape)), tn_multiply(given, scale));
    if (tn_reads_value(scores, product)) return NULL;

    tn_dim batch = q->shape.at[0], heads = heads_of(pass, q, mixing->outputs.items[0]);
    tn_value *operands[] = {q, k, v, s.sink ? sinks_of(s.sink, batch) : NULL};
    for (int i = 0; i < 3; i++)
        operands[i] = tn_padded_to_multiple(operands[i], 2, pass->target->alignment);
    tn_node *node = tn_new_node(ir, TN_ATTENTION_NODE, 4, operands);
    node->has_sinks = s.sink;
    node->body = scores;
    node->zero_empty_rows = s.zero_empty_rows;
    node->weighting = s.weighting;
    node->width = (int)v->shape.at[2]->low;
    node->gain = (float)s.gain->constant.real;
    TN_PUSH(ir->arena, node->sizes, heads);
    tn_dims shape = TN_DIMS(tn_quotient(batch, heads), q->shape.at[1], heads, v->shape.at[2]);
    tn_value *padded =
        tn_new_output(ir, node, v->type, tn_dims_set(shape, 3, operands[2]->shape.at[2]));
    tn_value *output = tn_map(v->type, shape, tn_load(padded, tn_axes(shape)));
    return tn_reshape(tn_move_axis(output, 2, 1), TN_DIMS(batch, q->shape.at[1], v->shape.at[2]));
}

// A slice of an open length may be empty, and then gets a variant of its own.
static bool has_keys(const tn_value *weights) {
    return tn_keeps_within(tn_times(weights->shape.at[2], -1), -1);
}

// Where attention takes quantisers only in 16 bits, products of codes serve float32 work better.
static bool wants_codes(const tn_pass *pass, const tn_value *product, const tn_node *mixing,
                        const softmax *s) {
    tn_value *const *scored = product->producer->inputs.items, *v = mixing->inputs.items[1];
    tn_codes codes;
    return pass->target->quantizing_attention &&
           tn_working_type(pass, pass->target->attention_types, v->type) == TN_FLOAT32 &&
           (s->weighting || (tn_read_codes(scored[0], &codes) && tn_read_codes(scored[1], &codes)));
}

void tn_recognize_attention(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || node->inputs.count != 2) return;
    tn_value *weights = node->inputs.items[0], *v = node->inputs.items[1];
    if (weights->fixed) return;
    upstream found = search(weights);
    for (int i = 0; i < found.products.count; i++) {
        expansion e = {&found, found.products.items[i], {.arena = pass->ir->arena}};
        if (!is_supported(pass, e.product->producer->inputs.items[0], v) ||
            (tn_narrow_type(pass, e.product->origin) != tn_narrow_type(pass, node->origin) &&
             pass->target->attention_types != TN_TYPE_BIT(TN_FLOAT32)))
            continue;
        softmax s;
        if (!match_weights(pass, weights, &e, &s) || !tn_reads_value(s.scores, e.product)) continue;
        if (wants_codes(pass, e.product, node, &s) || !has_keys(weights)) return;
        tn_value *attention = build_attention(pass, e.product, node, s);
        if (!attention) continue;
        tn_replace_value(pass, node->outputs.items[0], attention);
        return;
    }
}
