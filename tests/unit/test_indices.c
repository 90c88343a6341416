// The simplifier against plain integers. Each random expression is built once symbolically and once
// as a number at each of some points, and the two must agree everywhere.
#include "checks.h"

#include "ir/guards.h"

enum { SYMBOLS = 3, AXES = 2, POINTS = 24, MOST_TERMS = 24, ROUNDS = 4000, LARGEST = 1 << 20 };

typedef struct term {
    tn_dim x;
    int64_t at[POINTS];
} term;

typedef struct world {
    tn_ir *ir;
    uint64_t state;
    int64_t symbols[POINTS][SYMBOLS], axes[POINTS][AXES];
    term terms[MOST_TERMS];
    int count;
} world;

static int64_t below(world *w, int64_t limit) {
    w->state = w->state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(w->state >> 33) % limit;
}

static tn_scalar value_at(const world *w, tn_expr *x, int point) {
    if (x->op == TN_CONSTANT) return x->constant;
    if (x->op == TN_SYMBOL) return (tn_scalar){.integer = w->symbols[point][x->symbol->id]};
    if (x->op == TN_AXIS) return (tn_scalar){.integer = w->axes[point][x->detail]};
    tn_scalar *args = TN_NEW(x->ir->arena, tn_scalar, x->count);
    for (int i = 0; i < x->count; i++) args[i] = value_at(w, x->args[i], point);
    return tn_apply(x, args);
}

static const char *text_of(tn_expr *x) {
    tn_text text = {.arena = x->ir->arena};
    tn_print_expr(&text, x);
    return tn_text_string(&text);
}

static void keep(world *w, term t, const char *how) {
    tn_dim bound = tn_upper_bound(t.x);
    for (int p = 0; p < POINTS; p++) {
        int64_t want = t.at[p];
        if (want > LARGEST || want < -LARGEST) return;
        if (value_at(w, t.x, p).integer != want || want < t.x->low || want > t.x->high ||
            (bound && want > value_at(w, bound, p).integer))
            fail_msg("%s gave %s, which is not %lld or cannot be", how, text_of(t.x),
                     (long long)want);
    }
    w->terms[w->count++] = t;
}

static term constant(const world *w, int64_t value) {
    term t = {.x = tn_size(w->ir, value)};
    for (int p = 0; p < POINTS; p++) t.at[p] = value;
    return t;
}

static term pick(world *w) {
    return below(w, 4) ? w->terms[below(w, w->count)] : constant(w, below(w, 16) - 3);
}

// A size: positive, and free of axes.
static term pick_size(world *w) {
    for (int tries = 0; tries < 8; tries++) {
        term t = pick(w);
        if (t.x->low > 0 && !t.x->axes) return t;
    }
    return constant(w, 2 + below(w, 11));
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

#define DERIVE(expression, value)                                                                  \
    do {                                                                                           \
        t.x = expression;                                                                          \
        for (int p = 0; p < POINTS; p++) t.at[p] = value;                                          \
        keep(w, t,                                                                                 \
             tn_format(w->ir->arena, "%s of a = %s, b = %s, d = %s", #expression, text_of(a.x),    \
                       text_of(b.x), text_of(d.x)));                                               \
    } while (0)

static void grow(world *w) {
    term a = pick(w), b = pick(w), d = pick_size(w), t;
    switch (below(w, 10)) {
    case 0: DERIVE(tn_add(a.x, b.x), a.at[p] + b.at[p]); break;
    case 1: DERIVE(tn_subtract(a.x, b.x), a.at[p] - b.at[p]); break;
    case 2: DERIVE(tn_multiply(a.x, d.x), a.at[p] * d.at[p]); break;
    case 3: DERIVE(tn_min(a.x, b.x), a.at[p] < b.at[p] ? a.at[p] : b.at[p]); break;
    case 4: DERIVE(tn_max(a.x, b.x), a.at[p] > b.at[p] ? a.at[p] : b.at[p]); break;
    case 5:
        DERIVE(tn_select(tn_less(a.x, b.x), d.x, a.x), a.at[p] < b.at[p] ? d.at[p] : a.at[p]);
        break;
    case 6:
        DERIVE(tn_flatten(w->ir, TN_DIMS(a.x, b.x), TN_DIMS(d.x, d.x)),
               a.at[p] * d.at[p] + b.at[p]);
        break;
    case 7:
        DERIVE(tn_remainder(a.x, d.x), a.at[p] - floor_quotient(a.at[p], d.at[p]) * d.at[p]);
        break;
    default: DERIVE(tn_quotient(a.x, d.x), floor_quotient(a.at[p], d.at[p]));
    }
}

// An axis runs over a product of sizes, as one does after a reshape.
static void add_axis(world *w, int number) {
    term a = pick_size(w), b = pick_size(w), t = {.x = tn_axis(number, tn_multiply(a.x, b.x))};
    for (int p = 0; p < POINTS; p++) {
        int64_t extent = a.at[p] * b.at[p];
        t.at[p] = w->axes[p][number] = p % 3 ? below(w, extent) : extent - 1;
    }
    keep(w, t, "an axis");
}

TEST(simplifying_keeps_every_value) {
    for (int round = 0; round < ROUNDS; round++) {
        tn_arena arena = {0};
        world w = {.ir = tn_ir_create(&arena), .state = (uint64_t)round};
        tn_fact facts[SYMBOLS];
        for (int s = 0; s < SYMBOLS; s++)
            facts[s] =
                (tn_fact){.low = below(&w, 4) > 0, .high = below(&w, 2) ? INT32_MAX : 9, .hint = 4};
        tn_assumptions assumptions = {.arena = &scratch, .fact_count = SYMBOLS, .facts = facts};
        const tn_dim *symbols =
            tn_input_symbols(w.ir, &assumptions, (const char *[]){"A", "B", "C"});
        for (int s = 0; s < SYMBOLS; s++) {
            term t = {.x = symbols[s]};
            for (int p = 0; p < POINTS; p++)
                t.at[p] = w.symbols[p][s] = facts[s].low + below(&w, 9);
            keep(&w, t, "a symbol");
        }
        for (int i = 0; i < 3; i++) grow(&w);
        for (int axis = 0; axis < AXES; axis++) add_axis(&w, axis);
        for (int i = w.count; i < MOST_TERMS; i++) grow(&w);
        tn_arena_release(&arena);
    }
}

// The ends of these ranges multiply past 2^63.
TEST(a_proof_does_not_overflow) {
    tn_ir *ir = tn_ir_create(&scratch);
    tn_fact fact = {.low = 1, .high = INT32_MAX, .hint = 4}, facts[] = {fact, fact, fact};
    tn_assumptions assumptions = {.arena = &scratch, .fact_count = 3, .facts = facts};
    const tn_dim *s = tn_input_symbols(ir, &assumptions, (const char *[]){"B", "L", "P"});
    tn_dim row = tn_times(tn_add(s[1], s[2]), 2);
    assert_int_equal(tn_quotient(tn_axis(0, tn_multiply(s[0], row)), row)->op, TN_QUOTIENT);
}

TEST(an_axis_of_at_most_one_element_keeps_its_stride) {
    tn_ir *ir = tn_ir_create(&scratch);
    tn_fact facts[] = {{.low = 0, .high = 1, .hint = 1}};
    tn_assumptions assumptions = {.arena = &scratch, .fact_count = 1, .facts = facts};
    tn_dim row = tn_axis(0, *tn_input_symbols(ir, &assumptions, (const char *[]){"B"}));
    tn_dim offset = tn_add(tn_axis(1, tn_size(ir, 16)), tn_times(row, 16));
    assert_true(tn_is(tn_stride(offset, row), 16));
}

// Each reduce holds all those before it, as in a chain of softmaxes, so there are 2^40 paths.
TEST(a_shared_reduce_is_costed_once) {
    tn_ir *ir = tn_ir_create(&scratch);
    tn_expr *total = tn_cast(tn_axis(0, tn_size(ir, 8)), TN_FLOAT32);
    int expected = tn_cost(total);
    for (int i = 0; i < 40; i++) {
        tn_dim axis = tn_fresh_axis(tn_size(ir, 8));
        total =
            tn_add(total, tn_reduce(TN_MAX, axis, tn_multiply(tn_cast(axis, TN_FLOAT32), total)));
        int work = 8 * (expected + 3);
        expected += 1 + (work < 1 << 20 ? work : 1 << 20);
        assert_int_equal(tn_cost(total), expected);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(simplifying_keeps_every_value),
        RUN(a_proof_does_not_overflow),
        RUN(a_shared_reduce_is_costed_once),
        RUN(an_axis_of_at_most_one_element_keeps_its_stride),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
