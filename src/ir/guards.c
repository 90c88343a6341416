#include "ir/guards.h"

#include <stdarg.h>

#include "ir/internal.h"
#include "ir/region.h"
#include "ir/tensor.h"

// Past this, guards are still recorded but teach nothing, so that building stays linear.
enum { MOST_RESTARTS = 48, MOST_HOPES = 4 };

static _Noreturn void interrupt(tn_ir *ir, tn_interruption why) {
    ir->assumptions->interruption = why;
    tn_raise(TN_INTERNAL, "internal error: the building of the IR was interrupted");
}

// ---- Facts ----

static tn_dim symbol_value(tn_ir *ir, const tn_assumptions *assumptions, int id) {
    const tn_fact *fact = &assumptions->facts[id];
    if (!fact->replaced)
        return tn_intern(
            ir,
            (struct tn_expr){.op = TN_SYMBOL, .type = TN_INDEX, .symbol = ir->symbols.items[id]});
    tn_dim sum = tn_size(ir, fact->constant);
    for (int i = 0; i < fact->multiples.count; i++) {
        tn_multiple multiple = fact->multiples.items[i];
        sum = tn_add_scaled(sum, multiple.factor, symbol_value(ir, assumptions, multiple.symbol));
    }
    return sum;
}

tn_dim *tn_input_symbols(tn_ir *ir, tn_assumptions *assumptions, const char *const *names) {
    ir->assumptions = assumptions;
    assumptions->decisions_used = 0;
    assumptions->interruption = TN_NOT_INTERRUPTED;
    for (int i = 0; i < assumptions->fact_count; i++) {
        const tn_fact *fact = &assumptions->facts[i];
        int64_t hint = fact->hint < fact->low    ? fact->low
                       : fact->hint > fact->high ? fact->high
                                                 : fact->hint;
        tn_symbol symbol = {
            .id = i, .name = names[i], .low = fact->low, .high = fact->high, .hint = hint};
        TN_PUSH(ir->arena, ir->symbols, TN_COPY(ir->arena, tn_symbol, &symbol, 1));
    }
    tn_dim *values = TN_NEW(ir->arena, tn_dim, assumptions->fact_count);
    for (int i = 0; i < assumptions->fact_count; i++) values[i] = symbol_value(ir, assumptions, i);
    return values;
}

static bool is_linear(tn_dim x) {
    if (x->op == TN_SYMBOL) return true;
    for (int i = 0; i < x->count; i++)
        if (x->args[i]->op != TN_SYMBOL) return false;
    return x->op == TN_SUM;
}

static tn_fact *fact_of(tn_dim symbol) {
    return &symbol->ir->assumptions->facts[symbol->symbol->id];
}

// A strided window's size is a quotient, and a bound on that is one on its dividend. NULL if x is
// not of that form.
static tn_dim without_quotient(tn_dim x) {
    if (x->op == TN_QUOTIENT) return x->args[0];
    int64_t divisor;
    if (x->op != TN_SUM || x->count != 1 || x->args[0]->op != TN_QUOTIENT ||
        !tn_known(x->args[0]->args[1], &divisor) || (x->factors[0] != 1 && x->factors[0] != -1))
        return NULL;
    tn_dim bound = tn_times(tn_size(x->ir, x->constant.integer), divisor);
    return tn_add_scaled(tn_plus(bound, x->factors[0] < 0 ? divisor - 1 : 0), x->factors[0],
                         x->args[0]->args[0]);
}

// Learns from x >= 0, if that bounds one symbol.
static bool learn_bound(tn_dim x) {
    for (tn_dim plainer; (plainer = without_quotient(x));) x = plainer;
    if (!is_linear(x) || x->count > 1) return false;
    tn_term term = tn_term_at(x, 0);
    tn_fact *fact = fact_of(term.monomial);
    int64_t constant = x->constant.integer, low = fact->low, high = fact->high;
    if (term.factor > 0)
        low = -tn_floor_divide(constant, term.factor);
    else
        high = tn_floor_divide(constant, -term.factor);
    if (low > high || low < fact->low || high > fact->high) return false;
    bool narrower = low > fact->low || high < fact->high;
    fact->low = low;
    fact->high = high;
    return narrower;
}

// Learns from x == 0, if that gives one symbol as a sum of others with no negative part.
static bool learn_equation(tn_dim x) {
    if (!is_linear(x)) return false;
    if (x->count <= 1) return learn_bound(x) + learn_bound(tn_times(x, -1));
    tn_assumptions *assumptions = x->ir->assumptions;
    for (int i = x->count - 1; i >= 0; i--) {
        tn_dim value = tn_exact_quotient(tn_add_scaled(x, -x->factors[i], x->args[i]),
                                         tn_size(x->ir, -x->factors[i]));
        if (!value || value->low < 0) continue;
        tn_fact *fact = fact_of(x->args[i]);
        fact->replaced = true;
        fact->constant = value->constant.integer;
        for (int j = 0; j < tn_term_count(value); j++) {
            tn_term term = tn_term_at(value, j);
            if (term.monomial)
                TN_PUSH(assumptions->arena, fact->multiples,
                        (tn_multiple){term.factor, term.monomial->symbol->id});
        }
        return true;
    }
    return false;
}

// Learns from a == b where b is a minimum or a maximum that holds a.
static bool learn_clamp(tn_dim a, tn_dim b) {
    if ((b->op != TN_MIN && b->op != TN_MAX) || (b->args[0] != a && b->args[1] != a)) return false;
    tn_dim slack = tn_subtract(b->args[b->args[0] == a], a);
    return learn_bound(b->op == TN_MIN ? slack : tn_times(slack, -1));
}

static bool learn(tn_expr *condition) {
    if (condition->op == TN_AND) return learn(condition->args[0]) || learn(condition->args[1]);
    bool negated = condition->op == TN_NOT;
    tn_expr *test = negated ? condition->args[0] : condition;
    if (test->count != 2 || test->args[0]->type != TN_INDEX) return false;
    tn_dim a = test->args[0], b = test->args[1], gap = tn_subtract(b, a);
    if (test->op == TN_LESS) return learn_bound(tn_plus(gap, -1));
    if (test->op == TN_LESS_EQUAL) return learn_bound(gap);
    if (test->op != TN_EQUAL) return false;
    if (!negated) return learn_equation(gap) || learn_clamp(a, b) || learn_clamp(b, a);
    if (gap->high == 0) gap = tn_times(gap, -1);
    return gap->low == 0 && learn_bound(tn_plus(gap, -1));
}

// ---- Guards ----

// Whether a guard settles the condition already, and how.
static bool recall(tn_expr *condition, bool *answer) {
    tn_expr *known = tn_pointer_get(&condition->ir->settled, condition);
    if (known) condition = known;
    *answer = tn_is(condition, 1);
    return condition->op == TN_CONSTANT;
}

// The current origin, to outlive this attempt.
static const tn_origin *lasting_origin(const tn_ir *ir) {
    if (!ir->origin) return NULL;
    tn_arena *arena = ir->assumptions->arena;
    tn_origin kept = {.name = tn_format(arena, "%s", ir->origin->name),
                      .type = tn_format(arena, "%s", ir->origin->type),
                      .source = tn_format(arena, "%s", ir->origin->source)};
    return TN_COPY(arena, tn_origin, &kept, 1);
}

static void guard(tn_expr *condition) {
    tn_ir *ir = condition->ir;
    if (ir->assumptions->restarts < MOST_RESTARTS && learn(condition)) {
        ir->assumptions->restarts++;
        ir->assumptions->teacher = lasting_origin(ir);
        interrupt(ir, TN_LEARNED);
    }
    TN_PUSH(ir->arena, ir->guards, condition);
    tn_pointer_set(&ir->settled, condition, tn_boolean(ir, true));
    tn_pointer_set(&ir->settled, tn_not(condition), tn_boolean(ir, false));
}

void tn_hope(tn_expr *condition) {
    tn_assumptions *assumptions = condition->ir->assumptions;
    if (assumptions->sealed || assumptions->hopes == MOST_HOPES ||
        condition->holds != TN_HAS_INPUT_SYMBOL || !tn_hint(condition) || !learn(condition))
        return;
    assumptions->hopes++;
    assumptions->guessed |= !assumptions->real;
    interrupt(condition->ir, TN_LEARNED);
}

static bool is_late(tn_expr *x) {
    TN_ASSERT(tn_is_symbolic(x));
    return x->holds & TN_HAS_LATE_SYMBOL;
}

static bool ask_the_data(tn_expr *condition) {
    tn_ir *ir = condition->ir;
    tn_way *way = ir->assumptions->way;
    for (int i = 0; way && i < way->asked; i++)
        if (way->questions[i] == condition) return way->answers[i];
    tn_dim number = tn_cast(condition, TN_INDEX);
    if (!way || way->block != ir->block || way->asked == TN_MOST_FORKS ||
        tn_pointer_get(&ir->settled, number))
        return tn_settle(number);
    int place = way->asked++;
    way->questions[place] = condition;
    if (place < way->count) {
        // This way has worked the condition out for a second time.
        tn_require(way->answers[place] ? condition : tn_not(condition));
        return way->answers[place];
    }
    way->forks[place] = tn_new_region(ir, TN_IF_NODE);
    ir->block = way->block = way->forks[place]->blocks[0];
    return way->answers[place] = true;
}

bool tn_ask(tn_expr *condition, bool likely) {
    bool answer;
    if (recall(condition, &answer)) return answer;
    if (is_late(condition)) return ask_the_data(condition);
    tn_assumptions *assumptions = condition->ir->assumptions;
    assumptions->guessed |= !assumptions->real;
    answer = assumptions->real ? tn_hint(condition) : likely;
    guard(answer ? condition : tn_not(condition));
    return answer;
}

static tn_node *new_check(tn_expr *condition) {
    tn_node *node = tn_new_node(condition->ir, TN_CHECK_NODE, 0, NULL);
    TN_PUSH(condition->ir->arena, node->sizes, condition);
    return node;
}

typedef struct explanation {
    tn_node *check;
    tn_text *message;
} explanation;

static bool explain_symbol(void *state, tn_expr *x) {
    explanation *why = state;
    if (x->op != TN_SYMBOL) return true;
    int place = why->check->sizes.count;
    tn_print(why->message, ", %s %s is {%d}", place > 1 ? "and" : "where", x->symbol->name, place);
    TN_PUSH(x->ir->arena, why->check->sizes, x);
    return false;
}

bool tn_require(tn_expr *condition) {
    tn_ir *ir = condition->ir;
    bool answer;
    if (recall(condition, &answer)) return answer;
    if (!is_late(condition)) {
        if (ir->assumptions->real && !tn_hint(condition)) return false;
        guard(condition);
        return true;
    }
    tn_text message = {.arena = ir->arena};
    tn_print(&message, "the sizes found in this run do not fit: it is not true that ");
    tn_print_expr(&message, condition);
    explanation why = {new_check(condition), &message};
    tn_visit(condition, explain_symbol, &why);
    why.check->message = message.bytes;
    return true;
}

bool tn_open_demand(tn_expr *condition) {
    bool answer;
    if (recall(condition, &answer) || !is_late(condition)) return !tn_require(condition);
    condition->ir->open_check = new_check(condition);
    return true;
}

void tn_close_demand(tn_ir *ir, const char *format, ...) {
    tn_node *check = ir->open_check;
    ir->open_check = NULL;
    tn_text message = {.arena = ir->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_vprint(&message, format, arguments);
    va_end(arguments);
    if (!check) tn_raise_at(TN_INVALID_MODEL, ir->origin, message.bytes);
    check->message = message.bytes;
}

tn_dim tn_broadcast_dims(tn_dim a, tn_dim b) {
    tn_dim one = tn_like(a, 1);
    if (a == b || b == one) return a;
    if (a == one) return b;
    if (is_late(a) || is_late(b)) {
        tn_expr *fits = tn_or(tn_equal(a, b), tn_or(tn_equal(a, one), tn_equal(b, one)));
        if (tn_is(fits, 0)) return NULL;
        tn_demand(fits, "a dimension of %s cannot broadcast with one of %s", tn_dim_text(a),
                  tn_dim_text(b));
        return tn_select(tn_equal(b, one), a,
                         tn_select(tn_equal(a, one), b, a->id < b->id ? a : b));
    }
    if (tn_ask(tn_equal(a, b), true)) return a->id < b->id ? a : b;
    if (tn_ask(tn_equal(a, one), true)) return b;
    return tn_ask(tn_equal(b, one), true) ? a : NULL;
}

// ---- Decisions ----

// Gives each of `count` dimensions a value, with one decision for all those that depend on data.
static void settle_all(tn_ir *ir, const tn_dim *dims, int count, int64_t *values) {
    tn_assumptions *assumptions = ir->assumptions;
    tn_exprs open = {0};
    for (int i = 0; i < count; i++) {
        if (tn_known(dims[i], NULL) || tn_pointer_get(&ir->settled, dims[i])) continue;
        if (is_late(dims[i])) {
            TN_PUSH(ir->arena, open, dims[i]);
            continue;
        }
        tn_dim value = tn_size(ir, tn_hint(dims[i]));
        assumptions->guessed |= !assumptions->real;
        guard(tn_equal(dims[i], value));
        tn_pointer_set(&ir->settled, dims[i], value);
    }
    if (open.count) {
        if (ir->block != ir->main) interrupt(ir, TN_NESTED_DECISION);
        tn_node *node = tn_new_node(ir, TN_DECIDE_NODE, 0, NULL);
        node->sizes = open;
        if (assumptions->decisions_used + open.count > assumptions->decision_count)
            interrupt(ir, TN_UNDECIDED);
        node->assumed = TN_COPY(ir->arena, int64_t,
                                assumptions->decisions + assumptions->decisions_used, open.count);
        assumptions->decisions_used += open.count;
        for (int i = 0; i < open.count; i++)
            tn_pointer_set(&ir->settled, open.items[i], tn_size(ir, node->assumed[i]));
    }
    for (int i = 0; i < count; i++)
        if (!tn_known(dims[i], &values[i]))
            tn_known(tn_pointer_get(&ir->settled, dims[i]), &values[i]);
}

int64_t tn_settle(tn_dim x) {
    int64_t value;
    settle_all(x->ir, &x, 1, &value);
    return value;
}

static int settled_count(tn_value *x) {
    int64_t count = tn_settle(tn_volume(x->ir, x->shape));
    if (count > TN_MAX_ARGUMENT_LENGTH)
        tn_refuse(x->ir, "an argument of %lld elements is too long: the limit is %d",
                  (long long)count, TN_MAX_ARGUMENT_LENGTH);
    return (int)count;
}

static tn_dim *read_sizes(tn_value *x, int count) {
    tn_ir *ir = x->ir;
    typedef struct reading {
        const tn_block *block;
        tn_dim *sizes;
    } reading;
    const reading *before = tn_pointer_get(&ir->reads, x);
    if (before && tn_in_scope(ir, before->block)) return before->sizes;

    tn_dims shape = TN_DIMS(tn_size(ir, count));
    tn_value *wide =
        tn_map(TN_INT64, shape, tn_cast(tn_load_flat(x, tn_axes(shape).at[0]), TN_INT64));
    tn_node *node = tn_new_node(ir, TN_READ_NODE, 1, &wide);
    reading made = {ir->block, TN_NEW(ir->arena, tn_dim, count)};
    tn_dim bound = wide->high < INT32_MAX ? tn_size(ir, wide->high) : NULL;
    for (int i = 0; i < count; i++) made.sizes[i] = tn_new_symbol(node, ir, wide->low, bound);
    tn_pointer_set(&ir->reads, x, TN_COPY(ir->arena, reading, &made, 1));
    return made.sizes;
}

// A shape is often put together from data and from known sizes, which should stay known.
static tn_expr *see_through(void *state, tn_expr *x) {
    int *budget = state;
    if (x->op != TN_LOAD || !tn_is_map(x->value) || x->axes ||
        x->value->producer->body->holds & TN_HAS_REDUCE || --*budget < 0)
        return x;
    return tn_rewrite(tn_inline(x->value, tn_load_index(x)), TN_HAS_LOAD, see_through, budget);
}

tn_dim *tn_sizes_of(tn_value *x, int *count) {
    tn_ir *ir = x->ir;
    if (!tn_has_range(x->type))
        tn_fail(ir, "an argument is %s, where integers are needed", tn_type_name(x->type));
    int length = settled_count(x);
    if (count) *count = length;
    tn_dim *sizes = TN_NEW(ir->arena, tn_dim, length), *read = NULL;
    for (int i = 0; i < length; i++) {
        tn_expr *element = tn_load_flat(x, tn_size(ir, i));
        int budget = length > 1 && length <= 2 * TN_MAX_RANK ? 16 : 0;
        sizes[i] = tn_cast(tn_rewrite(element, TN_HAS_LOAD, see_through, &budget), TN_INDEX);
        if (tn_is_symbolic(sizes[i])) continue;
        if (!read) read = read_sizes(x, length);
        sizes[i] = read[i];
    }
    return sizes;
}

tn_dim tn_read_count(tn_value *count, tn_dim bound) {
    return tn_new_symbol(tn_new_node(count->ir, TN_READ_NODE, 1, &count), count->ir, 0, bound);
}

tn_scalar *tn_settle_elements(tn_value *x, int *count) {
    tn_ir *ir = x->ir;
    int length = settled_count(x);
    if (count) *count = length;
    tn_value *bits = x;
    if (tn_is_float(x->type)) {
        tn_dims shape = TN_DIMS(tn_size(ir, length));
        tn_expr *wide = tn_cast(tn_load_flat(x, tn_axes(shape).at[0]), TN_FLOAT64);
        bits = tn_map(TN_INT64, shape, tn_cast(tn_encode(wide, TN_FLOAT64), TN_INT64));
    }
    int64_t *values = TN_NEW(ir->arena, int64_t, length);
    if (!x->constant) settle_all(ir, tn_sizes_of(bits, NULL), length, values);
    tn_scalar *elements = TN_NEW(ir->arena, tn_scalar, length);
    for (int i = 0; i < length; i++)
        elements[i] =
            x->constant ? tn_read_element(x->type, x->data, i) : (tn_scalar){.integer = values[i]};
    return elements;
}
