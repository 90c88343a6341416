// A byte that is a function of one other, as a quantiser's after a dequantiser is, is worked out
// here for each code. If it only clamps, as around a reshape or a pool, that is all that is left of
// it. If it is costly, as an activation is, it becomes a table.
#include "passes/pass.h"

enum {
    MOST_CODES = 257,  // a byte's, and one more for a pool's empty window
    MOST_COST = 256,   // of one map
    CHEAP_COST = 24,   // enough to dequantise and quantise again
    MOST_SOURCES = 16, // that a search for a common one passes through
};

// Some elements as a function of others, which are codes.
typedef struct function {
    tn_expr *source;    // the load of those
    tn_scalar *results; // for each code from the least
    int cost;
    int depth; // how many quantisers lie between its source and the furthest
} function;

static int codes_of(tn_expr *source) {
    return (int)(source->value->high - source->value->low + 1);
}

static bool holds_codes(const tn_value *x) {
    return (x->type == TN_INT8 || x->type == TN_UINT8 || x->type == TN_INT32) && !x->fixed &&
           x->low >= -MOST_CODES && x->high <= MOST_CODES && x->low <= x->high &&
           x->high - x->low < MOST_CODES;
}

static tn_scalar *new_results(tn_expr *source) {
    return TN_NEW(source->ir->arena, tn_scalar, codes_of(source));
}

// What the pass has found for a load's value, at that load's index. False if it has nothing.
static bool recall(tn_pass *pass, tn_expr *load, function *f) {
    const function *known = tn_pointer_get(tn_pass_table(pass), load->value);
    if (!known) return false;
    *f = *known;
    f->source = tn_substitute(known->source, tn_load_index(load));
    return f->source->op == TN_LOAD && f->source->value == known->source->value;
}

static bool read_load(tn_pass *pass, tn_expr *load, function *f) {
    if (load->holds & (TN_HAS_CHECK | TN_HAS_REDUCE)) return false;
    bool known = recall(pass, load, f);
    if (!holds_codes(load->value)) return known;
    *f = (function){load, new_results(load), .depth = known ? f->depth + 1 : 0};
    for (int i = 0; i < codes_of(load); i++) f->results[i].integer = load->value->low + i;
    return true;
}

// Makes f a function of its source's source.
static bool step_back(tn_pass *pass, function *f) {
    function inner;
    if (!recall(pass, f->source, &inner)) return false;
    tn_scalar *results = new_results(inner.source);
    for (int i = 0; i < codes_of(inner.source); i++) {
        int64_t place = inner.results[i].integer - f->source->value->low;
        if (place < 0 || place >= codes_of(f->source)) return false;
        results[i] = f->results[place];
    }
    *f = (function){inner.source, results, f->cost + inner.cost, inner.depth};
    return true;
}

// The nearest one will do. A further one would have to be stored as well.
static bool find_common_source(tn_pass *pass, function *parts, int count) {
    for (int steps = 0; steps < MOST_SOURCES; steps++) {
        function *deepest = parts;
        bool agree = true;
        for (function *f = parts; f < parts + count; f++) {
            agree &= f->source == parts->source;
            if (f->depth > deepest->depth) deepest = f;
        }
        if (agree) return true;
        if (!step_back(pass, deepest)) return false;
    }
    return false;
}

// ---- Working a map out ----

typedef struct evaluation {
    tn_expr *source;
    tn_table results; // of each expression so far
} evaluation;

// NULL if x depends on anything but the loads.
static tn_scalar *results_of(evaluation *e, tn_expr *x) {
    tn_scalar *results = tn_pointer_get(&e->results, x), *args[3], given[3];
    if (results) return results;
    bool is_constant = x->op == TN_CONSTANT;
    if (!is_constant && (x->type == TN_INDEX || !(x->holds & TN_HAS_LOAD) || x->op == TN_REDUCE))
        return NULL;
    for (int k = 0; k < x->count; k++)
        if (!(args[k] = results_of(e, x->args[k]))) return NULL;
    results = new_results(e->source);
    for (int i = 0; i < codes_of(e->source); i++) {
        for (int k = 0; k < x->count; k++) given[k] = args[k][i];
        results[i] = is_constant ? x->constant : tn_apply(x, given);
    }
    tn_pointer_set(&e->results, x, results);
    return results;
}

static bool work_out(tn_pass *pass, const tn_value *value, function *f) {
    enum { MOST_LOADS = 4 };
    tn_expr *body = value->producer->body;
    tn_exprs loads = tn_loads(body);
    function parts[MOST_LOADS];
    if (!loads.count || loads.count > MOST_LOADS || tn_cost(body) > MOST_COST) return false;
    for (int i = 0; i < loads.count; i++)
        if (!read_load(pass, loads.items[i], &parts[i])) return false;
    if (!find_common_source(pass, parts, loads.count)) return false;
    evaluation e = {parts->source, {.arena = pass->ir->arena}};
    *f = (function){parts->source, .cost = tn_cost(body), .depth = parts->depth};
    for (int i = 0; i < loads.count; i++) {
        tn_pointer_set(&e.results, loads.items[i], parts[i].results);
        f->cost += parts[i].cost;
    }
    if (f->cost > MOST_COST) f->cost = MOST_COST;
    f->results = results_of(&e, tn_narrow(body, value->type, false));
    return f->results;
}

// ---- Restating it ----

// NULL unless that is all that it does.
static tn_expr *as_clamp(const function *f, tn_type type) {
    int count = codes_of(f->source);
    int64_t first = f->source->value->low;
    int64_t low = f->results[0].integer, high = f->results[count - 1].integer;
    if (low > high) return NULL;
    for (int64_t code = first; code < first + count; code++)
        if (f->results[code - first].integer != (code < low ? low : code > high ? high : code))
            return NULL;
    tn_expr *x = f->source;
    if (low > first || high < first + count - 1)
        x = tn_clamp(tn_cast(x, TN_INT32), tn_integer(x->ir, TN_INT32, low),
                     tn_integer(x->ir, TN_INT32, high));
    return tn_cast(x, type);
}

static tn_expr *as_table(const function *f, tn_type type) {
    tn_ir *ir = f->source->ir;
    int64_t count = codes_of(f->source);
    void *data = tn_allocate(ir->arena, tn_type_bytes(type, count), 1);
    for (int i = 0; i < count; i++) tn_write_element(type, data, i, f->results[i]);
    tn_dim place = tn_plus(tn_cast(f->source, TN_INDEX), -f->source->value->low);
    return tn_load(tn_new_constant(ir, type, 1, &count, data, false), TN_DIMS(place));
}

void tn_tabulate_codes(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MAP_NODE || !pass->target->fuses) return;
    tn_value *value = node->outputs.items[0];
    bool is_byte = value->type == TN_INT8 || value->type == TN_UINT8;
    function f;
    if (value->fixed || value->pinned || tn_is_transparent(value) ||
        !(is_byte || tn_is_float(value->type)) || !work_out(pass, value, &f))
        return;
    tn_expr *body = is_byte ? as_clamp(&f, value->type) : NULL;
    if (!body && is_byte && f.cost > CHEAP_COST) body = as_table(&f, value->type);
    tn_value *made = body ? tn_map(value->type, value->shape, body) : value;
    tn_replace_value(pass, value, made);
    if (made != f.source->value && !tn_is_transparent(made))
        tn_pointer_set(tn_pass_table(pass), made, TN_COPY(pass->ir->arena, function, &f, 1));
}
