// Chooses how each value is stored, and how carefully its arithmetic is done. Arithmetic inside a
// kernel is never narrower than float32, so lowering the precision only changes what is written to
// memory.
//
// These stay float32: whatever feeds an index, which also rounds as the reference does; attention's
// masks; anything made from a constant that the narrow type cannot hold; sums, and other statistics
// over long axes; maxima and minima that something is tested for being; whole numbers that it would
// round; and what keep.c and ranges.c found.
#include <math.h>

#include "passes/pass.h"

enum {
    FEEDS_INDEX = 1,
    FEEDS_SCORES = 2,
    HUGE = 4,
    STATISTIC = 8,
    SUMS = 16,   // some elements are a ReduceSum's
    SOUGHT = 32, // an extreme that is compared for equality, and must equal one of its terms
};

// Below this many elements, a fixed value costs no memory traffic worth saving.
enum { LARGE = 1 << 16 };

typedef struct analysis {
    tn_pass *pass;
    unsigned char *marks; // by value id
    int count;
    tn_table narrowed; // a constant's narrow copy
} analysis;

static unsigned marks_of(const analysis *a, const tn_value *value) {
    return value->id < a->count ? a->marks[value->id] : 0;
}

static void mark_loads(analysis *a, tn_expr *x, unsigned mark) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *value = loads.items[i]->value;
        // A bias that is rounded by a quantiser's step makes no index of all that is quantised.
        if (value->quantizes) continue;
        if (value->paired || (tn_is_float(value->type) && (value->constant || tn_is_map(value))))
            a->marks[value->id] |= mark;
    }
}

// ---- From readers back to what they read ----

static bool may_round_otherwise(tn_expr *x) {
    return x->type == TN_FLOAT32 &&
           ((x->op >= TN_SQRT && x->op <= TN_ERF) || x->op == TN_MULTIPLY || x->op == TN_DIVIDE ||
            x->op == TN_POWER);
}

static tn_expr *make_exact(void *state, tn_expr *x) {
    (void)state;
    return may_round_otherwise(x) ? tn_with_care(x, TN_EXACT) : x;
}

static tn_expr *exact(analysis *a, tn_expr *x) {
    mark_loads(a, x, FEEDS_INDEX);
    return tn_rewrite(x, 0, make_exact, NULL);
}

static tn_expr *protect_index(void *a, tn_expr *x) {
    bool is_index = x->type == TN_INDEX || x->type == TN_INT64 || x->type == TN_INT32;
    if (x->op != TN_CAST || !is_index || !tn_is_float(x->args[0]->type)) return x;
    return tn_cast(exact(a, x->args[0]), x->type);
}

static void mark_extremes(analysis *a, tn_expr *x) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) {
        const tn_value *value = loads.items[i]->value;
        tn_expr *body = tn_is_map(value) ? value->producer->body : NULL;
        if (body && body->op == TN_REDUCE && (body->detail == TN_MAX || body->detail == TN_MIN))
            a->marks[value->id] |= SOUGHT;
    }
}

static bool find_equalities(void *a, tn_expr *x) {
    if (x->op == TN_EQUAL && tn_is_float(x->args[0]->type)) mark_extremes(a, x);
    return x->holds & TN_HAS_LOAD;
}

static void trace_back(analysis *a, const tn_block *block) {
    for (int i = block->nodes.count - 1; i >= 0; i--) {
        tn_node *node = block->nodes.items[i];
        for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++)
            trace_back(a, node->blocks[b]);
        if (node->offset) node->offset = tn_rewrite(node->offset, 0, protect_index, a);
        if (!node->body) continue;
        unsigned marks = node->primitive == TN_MAP_NODE ? marks_of(a, node->outputs.items[0]) : 0;
        if (marks & FEEDS_SCORES || node->primitive == TN_ATTENTION_NODE)
            mark_loads(a, node->body, FEEDS_SCORES);
        if (marks & SOUGHT) mark_extremes(a, node->body);
        tn_visit(node->body, find_equalities, a);
        node->body = marks & FEEDS_INDEX ? exact(a, node->body)
                                         : tn_rewrite(node->body, 0, protect_index, a);
    }
}

// ---- From values on to their readers ----

typedef struct scan {
    const analysis *a;
    bool huge, long_reduce, counts;
} scan;

static bool is_huge(const tn_pass *pass, double value) {
    return isfinite(value) && fabs(value) > tn_float_max(pass->narrow);
}

bool tn_adds_huge_constant(const tn_pass *pass, tn_expr *x) {
    for (int side = 0; side < 2 && (x->op == TN_ADD || x->op == TN_SUBTRACT); side++) {
        const tn_value *added = x->args[side]->op == TN_LOAD ? x->args[side]->value : NULL;
        if (!added || !added->constant || added->type != TN_FLOAT32 ||
            !(x->args[1 - side]->holds & TN_HAS_LOAD))
            continue;
        int64_t count = tn_volume(x->ir, added->shape)->low;
        for (int64_t i = 0; count < LARGE && i < count; i++)
            if (is_huge(pass, tn_read_element(added->type, added->data, i).real)) return true;
    }
    return false;
}

static bool is_sum(tn_expr *x) {
    if (x->op == TN_LOAD && tn_is_map(x->value)) x = x->value->producer->body;
    return x->op == TN_REDUCE && x->detail == TN_ADD;
}

// Such whole numbers are about to be scaled.
static bool has_sums_of_codes(tn_expr *x) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++)
        if (tn_is_product_node(loads.items[i]->value->producer)) return true;
    return false;
}

static bool scan_node(void *state, tn_expr *x) {
    scan *s = state;
    if (!tn_is_float(x->type) || x->op == TN_EXP || x->op == TN_TANH || x->op == TN_ERF)
        return false;
    if (x->op == TN_CONSTANT) s->huge |= is_huge(s->a->pass, x->constant.real);
    s->huge |= tn_adds_huge_constant(s->a->pass, x);
    if (x->op == TN_LOAD) s->huge |= marks_of(s->a, x->value) & HUGE;
    if (x->op == TN_REDUCE) s->long_reduce |= x->args[0]->args[0]->high > 16;
    if (x->op == TN_CAST && !tn_is_float(x->args[0]->type) && !has_sums_of_codes(x)) {
        int64_t exact = s->a->pass->narrow == TN_FLOAT16 ? 2048 : 256;
        s->counts |= x->args[0]->low < -exact || x->args[0]->high > exact;
    }
    // A clamp to huge limits makes nothing huge, and nor does a mean's division by its count.
    bool is_mean = x->op == TN_DIVIDE && is_sum(x->args[0]);
    if ((x->op == TN_MIN || x->op == TN_MAX || is_mean) && x->args[1]->op == TN_CONSTANT) {
        tn_visit(x->args[0], scan_node, s);
        return false;
    }
    return true;
}

// Whether it takes some of its elements from sums as they are, as an assignment to a slice may.
static bool passes_on_sums(const analysis *a, tn_expr *x) {
    if (x->op == TN_CHOOSE) return passes_on_sums(a, x->args[1]) || passes_on_sums(a, x->args[2]);
    return x->op == TN_LOAD && marks_of(a, x->value) & SUMS;
}

static unsigned forward_marks(const analysis *a, tn_expr *body) {
    scan s = {.a = a};
    tn_visit(body, scan_node, &s);
    tn_exprs loads = tn_loads(body);
    // However short a norm's row is, the sum of its squares may be beyond the narrow type.
    if ((body->op == TN_REDUCE && is_sum(body) && body->args[1]->op == TN_LOAD) ||
        passes_on_sums(a, body))
        return (s.huge ? HUGE : 0) | STATISTIC | SUMS;
    int statistics = s.counts, others = 0;
    for (int i = 0; i < loads.count; i++) {
        const tn_value *value = loads.items[i]->value;
        if (value->paired || marks_of(a, value) & STATISTIC)
            statistics++;
        else
            others +=
                !value->fixed && (tn_is_float(value->type) || tn_is_product_node(value->producer));
    }
    return (s.huge ? HUGE : 0) | (s.long_reduce || (statistics && !others) ? STATISTIC : 0);
}

static bool is_large(const tn_value *value) {
    return tn_hint(tn_volume(value->ir, value->shape)) >= LARGE;
}

static tn_expr *narrow_constant(void *state, tn_expr *x) {
    analysis *a = state;
    if (x->op != TN_LOAD || !x->value->constant || x->value->type != TN_FLOAT32 ||
        marks_of(a, x->value) || !is_large(x->value) || tn_stays_float32(a->pass, x->value))
        return x;
    tn_value *copy = tn_pointer_get(&a->narrowed, x->value);
    if (!copy) {
        copy = tn_pinned_copy(x->value, a->pass->narrow);
        tn_pointer_set(&a->narrowed, x->value, copy);
    }
    return tn_load(copy, tn_load_index(x));
}

static bool loads_narrowed(tn_expr *x) {
    return x->op == TN_LOAD && x->value->type == TN_FLOAT32 && x->value->storage != TN_FLOAT32;
}

// A rough sine fails past some million turns. Such an angle is out of this one's reach, or else
// noise.
static bool is_coarse_angle(tn_expr *x) {
    if (x->op != TN_LOAD) return false;
    tn_expr *body = tn_is_map(x->value) ? x->value->producer->body : x;
    return x->value->type == TN_FLOAT16 || loads_narrowed(x) ||
           (body->op == TN_MULTIPLY &&
            (loads_narrowed(body->args[0]) || loads_narrowed(body->args[1])));
}

static tn_expr *make_rough(void *state, tn_expr *x) {
    (void)state;
    bool costly = x->op == TN_DIVIDE || x->op == TN_EXP || x->op == TN_ERF || x->op == TN_TANH ||
                  x->op == TN_SQRT ||
                  ((x->op == TN_SIN || x->op == TN_COS) && is_coarse_angle(x->args[0]));
    if (x->type != TN_FLOAT32 || !costly || x->care) return x;
    if (x->op == TN_DIVIDE && x->args[1]->op == TN_CONSTANT &&
        isnormal((float)(1 / x->args[1]->constant.real)))
        return tn_multiply(x->args[0], tn_like(x, 1 / x->args[1]->constant.real));
    return tn_with_care(x, TN_ROUGH);
}

// ---- In tf32, which keeps tiny numbers and exact quotients, only a GELU is rough ----

// What x adds 1 to; or NULL.
static tn_expr *incremented(tn_expr *x) {
    if (x->op != TN_ADD) return NULL;
    return tn_is(x->args[0], 1) ? x->args[1] : tn_is(x->args[1], 1) ? x->args[0] : NULL;
}

static const tn_node *only_reader(const tn_pass *pass, const tn_node *node) {
    tn_nodes readers = tn_readers(pass, node->outputs.items[0]);
    const tn_node *reader = readers.count == 1 ? readers.items[0] : NULL;
    return reader && reader->primitive == TN_MAP_NODE ? reader : NULL;
}

// For one that is written out: its Erf, or the division before that.
static bool is_in_gelu(const tn_pass *pass, const tn_node *node) {
    if (node->body->op == TN_DIVIDE && node->body->args[1]->op == TN_CONSTANT)
        node = only_reader(pass, node);
    const tn_node *sum = node && node->body->op == TN_ERF ? only_reader(pass, node) : NULL;
    return sum && incremented(sum->body);
}

static tn_expr *make_gelu_rough(void *state, tn_expr *x) {
    tn_expr *term = incremented(x);
    return term && term->op == TN_ERF ? tn_rewrite(x, 0, make_rough, state) : x;
}

// ---- Storage ----

static tn_type smallest_integer(const tn_value *value) {
    const tn_type types[] = {TN_INT8, TN_INT16, TN_INT32};
    for (int i = 0; i < TN_COUNT(types); i++)
        if (value->low >= tn_integer_min(types[i]) && value->high <= tn_integer_max(types[i]) &&
            tn_type_bits(types[i]) < tn_type_bits(value->storage))
            return types[i];
    return value->storage;
}

static void choose_storage(tn_pass *pass, tn_node *node) {
    analysis *a = pass->state;
    bool lowers = tn_narrow_type(pass, node->origin) != TN_FLOAT32;
    if (node->primitive == TN_RECURRENCE_NODE &&
        (lowers || tn_type_bits(node->inputs.items[0]->type) == 16))
        node->body = tn_rewrite(node->body, 0, make_rough, NULL);
    if (node->primitive > TN_ATTENTION_NODE) return;
    tn_value *value = node->outputs.items[0];
    bool narrows = lowers && value->type == TN_FLOAT32 && !tn_stays_float32(pass, value);
    if (node->primitive != TN_MAP_NODE) {
        // Sums of codes, whose operands have another type, are too large for a narrow one.
        if (narrows && node->inputs.items[0]->type == TN_FLOAT32) value->storage = pass->narrow;
    } else if (tn_is_integer(value->type) && !value->pinned) {
        value->storage = smallest_integer(value);
    } else if (lowers && value->type == TN_FLOAT32) {
        bool is_long_sum = node->origin && pass->ir->scaling_origins[node->origin->id];
        a->marks[value->id] |= is_long_sum ? STATISTIC | SUMS : forward_marks(a, node->body);
        // A target that fuses nothing stores what others keep in registers, and so must not round
        // it.
        bool follows = value->arrangement && node->body->op == TN_LOAD &&
                       node->body->value->storage == pass->narrow;
        bool saves = pass->target->fuses && (!value->pinned || follows) &&
                     (!value->fixed || is_large(value));
        if (narrows && saves && !a->marks[value->id]) value->storage = pass->narrow;
    }
    if (!node->body || value->fixed) return;
    if (lowers && !tn_is_transparent(value) && !tn_stays_float32(pass, value))
        node->body = tn_rewrite(node->body, TN_HAS_LOAD, narrow_constant, a);
    if (lowers || tn_type_bits(value->type) == 16)
        node->body = tn_rewrite(node->body, 0, make_rough, NULL);
    else if (pass->target->tf32)
        node->body =
            tn_rewrite(node->body, 0, is_in_gelu(pass, node) ? make_rough : make_gelu_rough, NULL);
}

void tn_assign_precision(tn_pass *pass) {
    tn_ir *ir = pass->ir;
    analysis a = {pass,
                  TN_NEW(ir->arena, unsigned char, ir->values.count),
                  ir->values.count,
                  {.arena = ir->arena}};
    trace_back(&a, ir->main);
    pass->state = &a;
    tn_apply_pass(pass, choose_storage);
}
