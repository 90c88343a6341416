// Finds which keys each query sees, once for all heads and usually for all layers, so that
// attention neither multiplies the others nor reads its mask; see ir/spans.h.
//
// A mask is whatever the score adds or chooses by, and its values are judged as the model runs. So
// causal masks, windows and padding need no pattern each, and may be inputs. What differs from head
// to head is a bias: attention then works out the whole score within each span.
#include "ir/spans.h"

#include <math.h>

#include "passes/pass.h"

enum { FEW_QUERIES = 16, LEAST_KEYS = 128, LEAST_SCORES_EACH = 16, MOST_MAPS = 24, MOST_COST = 64 };
enum { LONG_CACHE = 1024 };
enum { MOST_LEVELS = 6 }; // of a score, in which biases are sought

// A key whose score a mask lowers by this much has no weight beside one that it leaves alone.
#define HIDING (-65504.0)
// Biases that may come to more than this could themselves be masks, and nothing is skipped.
#define GREATEST_BIAS 16384.0

static bool has_given(tn_expr *x) {
    return x->axes & TN_GIVEN_BIT;
}

// ---- Biases ----

typedef struct biases {
    const tn_pass *pass;
    const tn_node *node;
    tn_expr *bound; // on the size of their sum; NULL if there are none
} biases;

// What a bias has its elements from: the table, if it is gathered from weights.
static tn_value *source_of(tn_value *bias) {
    tn_expr *body = tn_is_map(bias) ? bias->producer->body : NULL;
    bool gathers =
        body && body->op == TN_LOAD && body->value->fixed && body->value->type == bias->type;
    return gathers ? body->value : bias;
}

// Its bound takes a sweep, which must cost little beside the layers that it serves.
static bool is_bias(const biases *b, tn_expr *x) {
    if (x->op != TN_LOAD || x->type != TN_FLOAT32 || x->holds & TN_HAS_CHECK ||
        !tn_varies_with_head(b->node, x))
        return false;
    return source_of(x->value)->fixed || !(x->axes & TN_AXIS_BIT(1)) ||
           tn_readers(b->pass, x->value).count > 1;
}

static tn_expr *greatest_size(tn_value *x) {
    tn_value *sizes = tn_map(TN_FLOAT32, x->shape, tn_unary(TN_ABS, tn_load(x, tn_axes(x->shape))));
    return tn_load_scalar(tn_reduce_axes(sizes, TN_MAX, TN_AXIS_BIT(x->shape.rank) - 1));
}

// The score with zeros for the biases that it adds, or chooses between.
static tn_expr *unbiased(biases *b, tn_expr *x, int levels) {
    if (is_bias(b, x)) {
        tn_expr *size = greatest_size(source_of(x->value));
        b->bound = b->bound ? tn_add(b->bound, size) : size;
        return tn_like(x, 0);
    }
    if (!levels || (x->op != TN_ADD && x->op != TN_SELECT && x->op != TN_CHOOSE)) return x;
    tn_expr *args[3] = {x->args[0]};
    for (int i = x->op != TN_ADD; i < x->count; i++) args[i] = unbiased(b, x->args[i], levels - 1);
    for (int i = 0; i < 2 && x->op == TN_ADD; i++)
        if (tn_is(args[i], 0)) return args[1 - i];
    return tn_with_args(x, args);
}

// ---- Masks ----

// The score without its masks. Adds to `clear` the condition under which they change nothing.
static tn_expr *unmasked(tn_expr *x, tn_expr **clear) {
    if (x->axes == TN_GIVEN_BIT && !(x->holds & TN_HAS_LOAD)) return x;
    if ((x->op == TN_SELECT || x->op == TN_CHOOSE) && !has_given(x->args[0]) &&
        has_given(x->args[1]) != has_given(x->args[2])) {
        bool yes = has_given(x->args[1]);
        *clear = tn_and(*clear, yes ? x->args[0] : tn_not(x->args[0]));
        return unmasked(x->args[yes ? 1 : 2], clear);
    }
    if (x->op == TN_NARROW) return tn_with_args(x, (tn_expr *[]){unmasked(x->args[0], clear)});
    if (x->count != 2 || has_given(x->args[0]) == has_given(x->args[1])) return x;
    int side = has_given(x->args[1]);
    tn_expr *other = x->args[1 - side];
    if (x->op == TN_ADD || (x->op == TN_SUBTRACT && side == 0)) {
        *clear = tn_and(*clear, tn_equal(other, tn_like(other, 0)));
        return unmasked(x->args[side], clear);
    }
    bool keeps_order = x->op == TN_MAX || x->op == TN_MULTIPLY || (x->op == TN_DIVIDE && side == 0);
    if (!keeps_order || other->op != TN_CONSTANT) return x;
    tn_expr *args[2] = {other, other};
    args[side] = unmasked(x->args[side], clear);
    return tn_with_args(x, args);
}

typedef struct expansion {
    uint64_t axes;
    int budget;
} expansion;

static tn_expr *expand(void *state, tn_expr *x) {
    expansion *e = state;
    if (x->op != TN_LOAD || (x->axes & e->axes) != e->axes || !tn_is_map(x->value) ||
        x->value->pinned || x->value->producer->body->holds & (TN_HAS_REDUCE | TN_HAS_CHECK) ||
        --e->budget < 0)
        return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, expand, e);
}

// A mask over queries and keys is now seldom read, so one that is cheap to compute from smaller
// things is not stored.
static tn_expr *with_masks_inlined(tn_expr *score) {
    expansion e = {TN_AXIS_BIT(1) | TN_AXIS_BIT(2), MOST_MAPS};
    tn_expr *inlined = tn_rewrite(score, TN_HAS_LOAD, expand, &e);
    tn_exprs loads = tn_loads(inlined);
    for (int i = 0; i < loads.count; i++)
        if ((loads.items[i]->axes & e.axes) == e.axes) return score;
    return tn_cost(inlined) <= tn_cost(score) + MOST_COST ? inlined : score;
}

// `clear`, and the `change` that the masks make, are over a query's place and `key`. A query with
// no clear key takes all keys, unless every score is -infinity.
static tn_expr *measure_span(tn_expr *clear, tn_expr *change, tn_dim key) {
    tn_type type = key->high < INT32_MAX ? TN_INT32 : TN_INT64;
    tn_expr *keys = tn_cast(key->args[0], type), *place = tn_cast(key, type);
    tn_expr *most = tn_like(keys, TN_MOST_SKIPPED_KEYS), *zero = tn_like(keys, 0);
    tn_expr *hidden = tn_less_equal(change, tn_like(change, HIDING));
    tn_expr *count = tn_reduce(TN_ADD, key, tn_cast(clear, type));
    tn_expr *empty = tn_reduce(TN_AND, key, tn_equal(change, tn_like(change, -INFINITY)));
    tn_expr *skips = tn_or(tn_less(zero, count), empty);
    tn_expr *margins[2] = {place, tn_subtract(tn_subtract(keys, place), tn_like(keys, 1))};
    for (int i = 0; i < 2; i++) {
        tn_expr *least = tn_reduce(TN_MIN, key, tn_select(hidden, most, margins[i]));
        margins[i] = tn_cast(tn_select(skips, tn_min(least, tn_min(keys, most)), zero), TN_INT64);
    }
    tn_expr *settled = tn_add(tn_cast(count, TN_INT64), tn_add(margins[0], margins[1]));
    return tn_span_of_keys(margins[0], margins[1], tn_less(settled, tn_cast(keys, TN_INT64)));
}

static bool count_edge(void *count, tn_expr *x) {
    const uint64_t tile = TN_AXIS_BIT(1) | TN_AXIS_BIT(2);
    bool compares = x->op == TN_LESS || x->op == TN_LESS_EQUAL;
    *(int *)count +=
        (compares || x->op == TN_ABS) && (x->axes & tile) == tile && !(x->holds & TN_HAS_LOAD);
    return (x->axes & tile) == tile;
}

// A causal mask compares the key with the query once, or is a stored triangle. A window compares
// twice, or takes the distance's size.
static bool is_triangular(tn_expr *clear, const tn_value *spans) {
    int edges = 0;
    tn_visit(clear, count_edge, &edges);
    return clear->axes & TN_AXIS_BIT(1) && (edges ? edges == 1 : spans->fixed);
}

// A decoder's step over a long cache may well leave most of it unused.
static bool is_worth_a_step(const tn_pass *pass, tn_dims domain) {
    if (domain.at[2]->high >= LONG_CACHE) return true;
    return domain.at[1]->high > FEW_QUERIES && domain.at[2]->high >= LEAST_KEYS &&
           tn_volume(pass->ir, domain)->high >= LEAST_SCORES_EACH * pass->target->parallelism;
}

void tn_find_spans(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_ATTENTION_NODE || !pass->target->skips_masked_keys ||
        node->relative[0] || node->relative[1])
        return;
    tn_ir *ir = pass->ir;
    tn_dims domain = tn_domain_of_scores(node);
    if (!is_worth_a_step(pass, domain)) return;
    biases b = {.pass = pass, .node = node};
    tn_expr *bare = unbiased(&b, node->body, MOST_LEVELS);
    tn_expr *masked = with_masks_inlined(b.bound ? bare : node->body),
            *clear = tn_boolean(ir, true);
    tn_expr *plain = unmasked(masked, &clear);
    if (plain->axes != TN_GIVEN_BIT || plain->holds & TN_HAS_LOAD ||
        !(clear->axes & TN_AXIS_BIT(2)) || masked->holds & TN_HAS_CHECK)
        return;
    tn_expr *given = tn_given(ir, TN_FLOAT32), *zero = tn_like(given, 0);
    tn_expr *usual = tn_min(tn_replace(plain, given, zero), zero);
    tn_expr *change = tn_subtract(tn_replace(masked, given, zero), usual);

    tn_dim heads = node->sizes.items[0], key = tn_fresh_axis(domain.at[2]);
    tn_dims shape = TN_DIMS(tn_quotient(domain.at[0], heads), domain.at[1]);
    tn_dims own = tn_axes(tn_dims_append(shape, heads));
    tn_dims index = TN_DIMS(tn_add(tn_multiply(own.at[0], heads), own.at[2]), own.at[1], key);
    tn_expr *span = measure_span(tn_substitute(clear, index), tn_substitute(change, index), key);
    if (span->axes & TN_AXIS_BIT(2)) return;
    if (b.bound)
        span = tn_select(tn_less_equal(b.bound, tn_like(b.bound, GREATEST_BIAS)), span,
                         tn_like(span, 0));
    tn_dims at = tn_axes(domain);
    tn_value *spans = tn_map(TN_INT64, shape, span);
    node->triangular = is_triangular(clear, spans);
    span = tn_load(spans, TN_DIMS(tn_quotient(at.at[0], heads), at.at[1]));
    if (b.bound) {
        span =
            tn_or(span, tn_span_of_keys(tn_like(span, 0), tn_like(span, 0), tn_boolean(ir, true)));
        masked = node->body;
    }
    node->body = tn_spanned_score((tn_spanned){span, masked, plain}, domain);
}
