// Makes the biases that attention reads for each query and key cheaper to read.
#include "ir/spans.h"
#include "passes/pass.h"

// ---- A bias that is made of smaller ones is worked out by attention ----

enum { MOST_MAPS = 8 };

static bool spans_the_tile(tn_expr *x) {
    return x->axes & TN_AXIS_BIT(1) && x->axes & TN_AXIS_BIT(2);
}

static double size_of(const tn_value *x) {
    return (double)tn_hint(tn_volume(x->ir, x->shape));
}

// Such as positions under a padding mask, or times a gate for each query.
static tn_expr *open_bias(void *budget, tn_expr *x) {
    if (x->op != TN_LOAD || !spans_the_tile(x) || !tn_is_map(x->value) || x->value->pinned ||
        x->value->fixed || x->value->type != TN_FLOAT32)
        return x;
    tn_expr *body = tn_inline(x->value, tn_load_index(x));
    if (body->op != TN_ADD && body->op != TN_MULTIPLY && body->op != TN_SELECT) return x;
    double floats = 0;
    for (int i = 0; i < body->count; i++) {
        tn_expr *part = body->args[i];
        if (part->op == TN_CONSTANT) continue;
        if (part->op != TN_LOAD || tn_loads(part).count > 1) return x;
        if (part->type == TN_FLOAT32 && spans_the_tile(part)) floats += size_of(part->value);
    }
    if (!floats || floats > size_of(x->value) || --*(int *)budget < 0) return x;
    return tn_rewrite(body, TN_HAS_LOAD, open_bias, budget);
}

void tn_open_biases(tn_pass *pass, tn_node *node) {
    if (node->primitive == TN_ATTENTION_NODE && pass->target->arranges_biases)
        node->body = tn_rewrite(node->body, TN_HAS_LOAD, open_bias, &(int){MOST_MAPS});
}

// ---- Two fixed biases become one, as a window's mask and its heads' positions ----

enum { LARGEST_SUM = 1 << 20 }; // in elements, so that it stays in the cache

static bool is_fixed_bias(tn_expr *x) {
    if (x->op != TN_LOAD || !x->value->fixed || !spans_the_tile(x)) return false;
    // A condition around the load may be all that keeps it in range.
    for (int k = 0; k < x->count; k++)
        if (!tn_is(tn_inside(x->args[k], x->value->shape.at[k]), 1)) return false;
    return true;
}

static int64_t tiles_in(tn_expr *bias) {
    return tn_hint(tn_span(bias->ir, bias->value->shape, 0, bias->count - 2));
}

// A load of the sum from a table, or NULL unless it repeats along the batch within a modest one.
static tn_expr *load_sum(tn_dims domain, tn_expr *a, tn_expr *b) {
    tn_ir *ir = a->ir;
    int64_t tile;
    if (!tn_known(tn_span(ir, domain, 1, 3), &tile) ||
        (double)tiles_in(a) * (double)tiles_in(b) * (double)tile > LARGEST_SUM)
        return NULL;
    int64_t tiles = tiles_in(a) * tiles_in(b);
    if (!tiles || !tn_is_multiple(domain.at[0], tiles)) return NULL;
    tn_dim period = tn_size(ir, tiles);
    tn_dim round = tn_axis(3, tn_quotient(domain.at[0], period));
    tn_dim batch = tn_add(tn_multiply(round, period), tn_axis(0, period));
    tn_expr *sum = tn_substitute(tn_add(a, b), TN_DIMS(batch));
    if (sum->axes & round->axes) return NULL;
    tn_value *table = tn_map(TN_FLOAT32, tn_dims_set(domain, 0, period), sum);
    if (!table->fixed) return NULL;
    tn_dims at = tn_axes(domain);
    return tn_load(table, tn_dims_set(at, 0, tn_remainder(at.at[0], period)));
}

static tn_expr *add_biases_first(void *domain, tn_expr *x) {
    if (x->op != TN_ADD || x->type != TN_FLOAT32 || x->care) return x;
    for (int i = 0; i < 4; i++) {
        tn_expr *last = x->args[i / 2], *inner = x->args[1 - i / 2];
        if (inner->op != TN_ADD || !is_fixed_bias(last) || !is_fixed_bias(inner->args[i % 2]))
            continue;
        tn_expr *sum = load_sum(*(const tn_dims *)domain, inner->args[i % 2], last);
        if (sum) return tn_add(inner->args[1 - i % 2], sum);
    }
    return x;
}

// ---- A bias that is stored anyway gets rows of keys, in whole vectors ----

typedef struct padding {
    tn_pass *pass;
    tn_dim query, key;
} padding;

// A fixed value is prepared once. A map that several layers read is made once for all of them.
static bool is_stored_anyway(const tn_pass *pass, const tn_value *bias) {
    if (bias->fixed) return true;
    tn_nodes readers = tn_readers(pass, bias);
    int layers = 0;
    for (int i = 0; i < readers.count; i++)
        layers += readers.items[i] && readers.items[i]->primitive == TN_ATTENTION_NODE;
    return tn_is_map(bias) && !bias->pinned && layers > 1;
}

static tn_expr *load_padded_rows(void *state, tn_expr *x) {
    const padding *p = state;
    int last = x->count - 1, alignment = p->pass->target->alignment;
    if (x->op != TN_LOAD || last < 1 || !(x->axes & p->query->axes)) return x;
    int axis = last;
    while (axis >= 0 && x->args[axis] != p->key) axis--;
    tn_value *bias = x->value;
    if (axis < 0 || tn_type_bits(bias->storage) < 8 || !is_stored_anyway(p->pass, bias) ||
        (tn_is(tn_span(x->ir, bias->shape, axis + 1, last + 1), 1) &&
         tn_is_multiple(bias->shape.at[axis], alignment)))
        return x;
    // What lay after the keys, such as the heads of an embedding, comes first.
    int order[TN_MAX_RANK], key[] = {bias->id, axis};
    tn_dims index = {.rank = x->count};
    for (int k = 0; k <= last; k++) {
        order[k] = (axis + 1 + k) % x->count;
        index.at[k] = x->args[order[k]];
    }
    tn_table *copies = tn_pass_table(p->pass);
    tn_value *copy = tn_table_get(copies, key, sizeof key);
    if (!copy || !tn_in_scope(x->ir, copy->producer->block)) {
        copy = tn_padded_to_multiple(tn_transpose(bias, order), last, alignment);
        copy = tn_pinned_copy(copy, bias->storage);
        tn_table_set(copies, key, sizeof key, copy);
    }
    return tn_load(copy, index);
}

void tn_arrange_biases(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_ATTENTION_NODE || !pass->target->arranges_biases) return;
    tn_dims domain = tn_domain_of_scores(node);
    // Spans spare attention most of its mask, but none of a bias.
    if (tn_parts_of_score(node->body, domain).span && !tn_varies_with_head(node, node->body))
        return;
    tn_dims at = tn_axes(domain);
    node->body = tn_rewrite(node->body, TN_HAS_LOAD, add_biases_first, &domain);
    node->body =
        tn_rewrite(node->body, TN_HAS_LOAD, load_padded_rows, &(padding){pass, at.at[1], at.at[2]});
}
