// Walks over expressions: substitution, rewriting and visiting. All rebuild through the
// constructors, so the result is simplified.
#include "ir/internal.h"

tn_dims tn_load_index(tn_expr *load) {
    tn_dims index = {.rank = load->count};
    for (int k = 0; k < load->count; k++) index.at[k] = load->args[k];
    return index;
}

static tn_dim polynomial_with_args(tn_expr *x, tn_expr *const *args) {
    tn_dim result = tn_size(x->ir, x->op == TN_SUM ? x->constant.integer : 1);
    for (int i = 0; i < x->count; i++)
        result = x->op == TN_SUM ? tn_add_scaled(result, x->factors[i], args[i])
                                 : tn_multiply_indices(result, args[i]);
    return result;
}

static tn_dim checked_at(const tn_origin *origin, tn_expr *index, tn_dim extent) {
    const tn_origin *current = index->ir->origin;
    index->ir->origin = origin;
    tn_dim result = tn_checked(index, extent);
    index->ir->origin = current;
    return result;
}

// Only where a quotient and its remainder both go: half a join hides the digits from the
// divisor.
static tn_dim dividend(tn_dim x) {
    tn_dim joined = tn_join_digits(x);
    return joined != x && tn_divisions(joined) + 2 <= tn_divisions(x) ? joined : x;
}

tn_expr *tn_with_args(tn_expr *x, tn_expr *const *args) {
    int same = 0;
    while (same < x->count && args[same] == x->args[same]) same++;
    if (same == x->count) return x;

    tn_dims index = {.rank = x->count};
    switch (x->op) {
    case TN_AXIS: return tn_axis(x->detail, args[0]);
    case TN_SUM:
    case TN_PRODUCT: return polynomial_with_args(x, args);
    case TN_QUOTIENT: return tn_quotient(dividend(args[0]), args[1]);
    case TN_REMAINDER: return tn_remainder(dividend(args[0]), args[1]);
    case TN_CHECKED: return checked_at(x->origin, args[0], args[1]);
    case TN_CAST: return tn_cast(args[0], x->type);
    case TN_NARROW: return tn_narrow(args[0], (tn_type)x->detail, x->saturate);
    case TN_ENCODE: return tn_encode(args[0], (tn_type)x->detail);
    case TN_DECODE: return tn_decode(args[0], (tn_type)x->detail);
    case TN_SELECT: return tn_select(args[0], args[1], args[2]);
    case TN_CHOOSE: return tn_choose(args[0], args[1], args[2]);
    case TN_REDUCE: return tn_reduce((tn_op)x->detail, args[0], args[1]);
    case TN_LOAD_AT: return tn_load_at(x->value, args[0]);
    case TN_LOAD:
        for (int k = 0; k < x->count; k++) index.at[k] = args[k];
        return tn_load(x->value, index);
    default: break;
    }
    tn_expr *result = x->count == 1 ? tn_unary(x->op, args[0]) : tn_binary(x->op, args[0], args[1]);
    return x->care && result->op == x->op ? tn_with_care(result, x->care) : result;
}

// x over its arguments as `change` gives them. The side of a choice that is not taken is left
// alone.
static tn_expr *map_args(tn_expr *x, tn_rewriter *change, void *state) {
    tn_expr *few[TN_MAX_RANK];
    tn_expr **args = x->count <= TN_COUNT(few) ? few : TN_NEW(x->ir->arena, tn_expr *, x->count);
    for (int i = 0; i < x->count; i++) {
        args[i] = change(state, x->args[i]);
        if (i == 0 && (x->op == TN_SELECT || x->op == TN_CHOOSE) && args[0]->op == TN_CONSTANT)
            return change(state, x->args[args[0]->constant.integer ? 1 : 2]);
    }
    return tn_with_args(x, args);
}

// ---- Substitution ----

// One set of replacements. Each reduce opens another, for its own axis.
typedef struct scope {
    struct scope *outer;
    uint64_t own; // the axes that this scope replaces
    uint64_t all; // and those of the scopes around it
    tn_dim replacements[64];
    tn_memo memo;
} scope;

static tn_expr *substitute(void *state, tn_expr *x);

static tn_expr *substitute_in_reduce(scope *outer, tn_expr *x) {
    uint64_t free = 0;
    for (int k = 0; k < 63; k++)
        if (x->axes & TN_AXIS_BIT(k))
            free |= outer->all & TN_AXIS_BIT(k) ? outer->replacements[k]->axes : TN_AXIS_BIT(k);
    free &= ~TN_GIVEN_BIT;
    tn_dim old = x->args[0];
    tn_dim axis = tn_axis(free ? 64 - __builtin_clzll(free) : 0, substitute(outer, old->args[0]));

    scope inner = {.outer = outer, .own = TN_AXIS_BIT(old->detail)};
    inner.all = outer->all | inner.own;
    for (int k = 0; k < 63; k++) inner.replacements[k] = outer->replacements[k];
    inner.replacements[old->detail] = axis;
    return tn_reduce((tn_op)x->detail, axis,
                     tn_end_memo(&inner.memo, substitute(&inner, x->args[1])));
}

static tn_expr *substitute(void *state, tn_expr *x) {
    scope *s = state;
    while (s && !(x->axes & s->own)) s = s->outer;
    if (!s) return x;
    if (x->op == TN_AXIS && (s->all & TN_AXIS_BIT(x->detail))) return s->replacements[x->detail];
    tn_expr *result = tn_memo_get(&s->memo, x);
    if (result) return result;
    result = x->op == TN_REDUCE ? substitute_in_reduce(s, x) : map_args(x, substitute, s);
    tn_memo_set(&s->memo, x, result);
    return result;
}

tn_expr *tn_substitute(tn_expr *x, tn_dims index) {
    scope s = {0};
    for (int k = 0; k < index.rank; k++) {
        s.replacements[k] = index.at[k];
        if (index.at[k]) s.own = s.all |= TN_AXIS_BIT(k);
    }
    return tn_end_memo(&s.memo, substitute(&s, x));
}

tn_expr *tn_replace_axis(tn_expr *x, tn_dim axis, tn_dim replacement) {
    if (axis->op != TN_AXIS) return x;
    scope s = {.own = TN_AXIS_BIT(axis->detail), .all = TN_AXIS_BIT(axis->detail)};
    s.replacements[axis->detail] = replacement;
    return tn_end_memo(&s.memo, substitute(&s, x));
}

// ---- Rewriting ----

typedef struct rewriting {
    unsigned holds;
    tn_rewriter *rewrite;
    void *state;
    tn_memo memo;
} rewriting;

static tn_expr *rewrite_node(void *state, tn_expr *x) {
    rewriting *r = state;
    // What an axis holds in its extent does not show from outside.
    bool ragged = x->axes && x->ir->has_ragged_axes;
    if (r->holds && !(x->holds & r->holds) && !ragged) return x;
    tn_expr *result = tn_memo_get(&r->memo, x);
    if (result) return result;
    result = r->rewrite(r->state, map_args(x, rewrite_node, r));
    tn_memo_set(&r->memo, x, result);
    return result;
}

tn_expr *tn_rewrite(tn_expr *x, unsigned holds, tn_rewriter *rewrite, void *state) {
    rewriting r = {.holds = holds, .rewrite = rewrite, .state = state};
    return tn_end_memo(&r.memo, rewrite_node(&r, x));
}

static tn_expr *keep(void *state, tn_expr *x) {
    (void)state;
    return x;
}

tn_expr *tn_replace(tn_expr *x, tn_expr *old, tn_expr *replacement) {
    rewriting r = {.holds = old->holds, .rewrite = keep};
    tn_memo_set(&r.memo, old, replacement);
    return tn_end_memo(&r.memo, rewrite_node(&r, x));
}

// ---- Visiting ----

static void visit_node(tn_expr *x, tn_visitor *visit, void *state, tn_memo *seen) {
    if (tn_memo_get(seen, x)) return;
    tn_memo_set(seen, x, x);
    if (!visit(state, x)) return;
    for (int i = 0; i < x->count; i++) visit_node(x->args[i], visit, state, seen);
}

void tn_visit(tn_expr *x, tn_visitor *visit, void *state) {
    tn_memo seen = {0};
    visit_node(x, visit, state, &seen);
    tn_end_memo(&seen, x);
}

static bool collect_load(void *state, tn_expr *x) {
    if (x->op == TN_LOAD || x->op == TN_LOAD_AT) TN_PUSH(x->ir->arena, *(tn_exprs *)state, x);
    return x->holds & TN_HAS_LOAD || x->op == TN_AXIS;
}

tn_exprs tn_loads(tn_expr *x) {
    tn_exprs loads = {0};
    tn_visit(x, collect_load, &loads);
    return loads;
}

typedef struct costing {
    int cost;
    tn_memo *reduces; // the cost of each so far; one may lie within many others
} costing;

static int cost_of(tn_expr *x, tn_memo *reduces);

static int reduce_cost(tn_expr *x, tn_memo *reduces) {
    tn_dim known = tn_memo_get(reduces, x);
    if (known) return (int)known->constant.integer;
    int64_t trips = tn_hint(x->args[0]->args[0]);
    int64_t work = tn_saturating_multiply(trips > 1 ? trips : 1, cost_of(x->args[1], reduces) + 1);
    int cost = work < 1 << 20 ? (int)work : 1 << 20;
    tn_memo_set(reduces, x, tn_size(x->ir, cost));
    return cost;
}

int tn_own_cost(tn_expr *x) {
    if ((x->op == TN_SIN || x->op == TN_COS) && x->care == TN_ROUGH) return 7;
    bool transcendental = (x->op >= TN_SQRT && x->op <= TN_ERF) || x->op == TN_POWER;
    bool divides = x->op == TN_DIVIDE || x->op == TN_MODULO;
    return transcendental ? 12 : divides ? 6 : x->type == TN_INDEX && x->op == TN_SUM ? 0 : 1;
}

static bool add_cost(void *state, tn_expr *x) {
    costing *c = state;
    if (tn_is_symbolic(x) || x->op == TN_AXIS || x->op == TN_GIVEN) return false;
    if (x->op == TN_REDUCE) {
        c->cost += reduce_cost(x, c->reduces);
        return false;
    }
    c->cost += tn_own_cost(x);
    return true;
}

static int cost_of(tn_expr *x, tn_memo *reduces) {
    costing c = {.reduces = reduces};
    tn_visit(x, add_cost, &c);
    return c.cost;
}

int tn_cost(tn_expr *x) {
    tn_memo reduces = {0};
    int cost = cost_of(x, &reduces);
    tn_end_memo(&reduces, x);
    return cost;
}

static bool mark_symbol(void *marks, tn_expr *x) {
    if (x->op == TN_SYMBOL) ((bool *)marks)[x->symbol->id] = true;
    return x->holds & TN_HAS_SYMBOL;
}

void tn_mark_symbols(tn_expr *x, bool *marks) {
    tn_visit(x, mark_symbol, marks);
}

bool tn_has_late_symbols_of(tn_expr *x, tn_expr *other) {
    if (!(other->holds & TN_HAS_LATE_SYMBOL)) return true;
    const tn_ir *ir = x->ir;
    bool *own = TN_NEW(ir->arena, bool, ir->symbols.count);
    bool *wanted = TN_NEW(ir->arena, bool, ir->symbols.count);
    tn_mark_symbols(x, own);
    tn_mark_symbols(other, wanted);
    for (int i = 0; i < ir->symbols.count; i++)
        if (wanted[i] && !own[i] && ir->symbols.items[i]->definer) return false;
    return true;
}

static bool find_choice(void *found, tn_expr *x) {
    *(bool *)found |= x->op == TN_CHOOSE;
    return x->holds & TN_HAS_LOAD;
}

bool tn_chooses(tn_expr *x) {
    bool found = false;
    tn_visit(x, find_choice, &found);
    return found;
}
