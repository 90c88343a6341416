// The generator is asked again, with the symbols' hints moved to each regime's sizes. What it then
// offers is kept if it differs, and gets an empty grid at all other sizes.
#include "backend/cuda/regimes.h"

#include "backend/cuda/draft.h"
#include "ir/tensor.h"

// In terms of a reduce: what a warp takes, what a block does, and where the two meet.
enum { SHORT_LENGTH = 256, LONG_LENGTH = 8192, LEAST_LONG = 2048 };
// In elements for each multiprocessor: from where launches no longer count, and well beyond that.
enum { LEAST_MANY = 8192, MANY = 65536 };

typedef struct survey {
    const tn_gpu *gpu;
    const tn_step *step;
    tn_generator *generate;
    tn_ir *ir;
    tn_dim length; // the longest of its reduces' open extents; or NULL
    tn_dim size;   // of the largest value of open size that it goes through; or NULL
    tn_candidate expected, all;
    tn_expr *is_left; // no regime has taken these sizes
} survey;

static bool is_open(tn_dim x) {
    return tn_is_symbolic(x) && !tn_known(x, NULL);
}

static bool find_length(void *state, tn_expr *x) {
    survey *s = state;
    tn_dim extent = x->op == TN_REDUCE ? x->args[0]->args[0] : NULL;
    if (extent && is_open(extent) && (!s->length || tn_hint(extent) > tn_hint(s->length)))
        s->length = extent;
    return x->holds & TN_HAS_REDUCE;
}

static void add_size(survey *s, tn_dims shape) {
    tn_dim size = tn_volume(s->ir, shape);
    if (is_open(size)) s->size = s->size ? tn_max(s->size, size) : size;
}

static void measure(survey *s, const tn_step *map) {
    tn_visit(map->body, find_length, s);
    add_size(s, map->domain);
    for (int i = 0; i < map->reads.count && map->body->holds & TN_HAS_REDUCE && !map->tables; i++)
        add_size(s, map->reads.items[i]->shape);
}

bool tn_has_regimes(const tn_step *map) {
    survey s = {.ir = map->body->ir};
    measure(&s, map);
    return s.size || s.length;
}

// ---- Expecting other sizes ----

static bool *symbols_in(tn_ir *ir, tn_dim x) {
    bool *marks = TN_NEW(ir->arena, bool, ir->symbols.count);
    if (x) tn_mark_symbols(x, marks);
    return marks;
}

// Doubles or halves the hints of x's symbols in turn, until x is about `wanted`. Those of `spared`
// stay as they are.
static void expect(tn_dim x, int64_t wanted, tn_dim spared) {
    enum { MOST_ROUNDS = 24 };
    tn_ir *ir = x->ir;
    bool *moves = symbols_in(ir, x), *stays = symbols_in(ir, spared), up = tn_hint(x) < wanted;
    for (int round = 0; round < MOST_ROUNDS; round++) {
        for (int i = 0; i < ir->symbols.count; i++) {
            if (!moves[i] || stays[i]) continue;
            if (up ? tn_hint(x) >= wanted : tn_hint(x) <= wanted) return;
            tn_symbol *symbol = ir->symbols.items[i];
            int64_t moved = up ? symbol->hint * 2 : symbol->hint / 2;
            if (moved >= 1 && moved >= symbol->low && moved <= symbol->high && moved <= INT32_MAX)
                symbol->hint = moved;
        }
    }
}

static tn_candidate generated(const survey *s) {
    tn_candidates offered = {0};
    s->generate(s->gpu, s->step, &offered);
    return offered.items[0];
}

// Kernels whose threads need nothing of one another differ little by the size of their blocks.
static bool are_alike(const tn_kernel *a, const tn_kernel *b) {
    if (strcmp(a->name, b->name) != 0) return false;
    if (strcmp(a->name, "pointwise") != 0)
        return !strcmp(tn_text_string(&a->printer->text), tn_text_string(&b->printer->text));
    double threads = (double)tn_hint(a->grid[0]) * a->threads;
    double others = (double)tn_hint(b->grid[0]) * b->threads;
    return threads < 1.5 * others && others < 1.5 * threads;
}

static bool is_as_expected(const survey *s, const tn_candidate *own) {
    bool alike = own->kernels.count == s->expected.kernels.count;
    for (int i = 0; alike && i < own->kernels.count; i++)
        alike = are_alike(&own->kernels.items[i], &s->expected.kernels.items[i]);
    return alike;
}

static void add_kernels(survey *s, const tn_candidate *own, tn_expr *condition) {
    for (int i = 0; i < own->kernels.count; i++) {
        tn_kernel kernel = own->kernels.items[i];
        kernel.grid[0] = tn_only_if(tn_and(s->is_left, condition), kernel.grid[0]);
        TN_PUSH(s->ir->arena, s->all.kernels, kernel);
    }
    s->is_left = tn_and(s->is_left, tn_not(condition));
}

// A `size` of 0 leaves the other symbols as they are.
static void add_regime(survey *s, tn_expr *condition, int64_t length, int64_t size) {
    if (tn_is(condition, 0)) return;
    tn_ir *ir = s->ir;
    int64_t *hints = TN_NEW(ir->arena, int64_t, ir->symbols.count);
    for (int i = 0; i < ir->symbols.count; i++) hints[i] = ir->symbols.items[i]->hint;
    if (s->length) expect(s->length, length, NULL);
    if (s->size && tn_hint(s->size) < size) expect(s->size, size, s->length);
    tn_candidate own = generated(s);
    if (!is_as_expected(s, &own)) add_kernels(s, &own, condition);
    for (int i = 0; i < ir->symbols.count; i++) ir->symbols.items[i]->hint = hints[i];
}

static tn_expr *is_at_least(tn_dim x, int64_t least) {
    return tn_less_equal(tn_size(x->ir, least), x);
}

// Whether the length is short, and far from the one that is expected.
static tn_expr *is_another_short_length(tn_dim length) {
    enum { FAR = 4 };
    int64_t hint = tn_hint(length);
    if (hint >= LEAST_LONG) return tn_boolean(length->ir, true);
    return is_at_least(length, hint < SHORT_LENGTH / FAR ? FAR * hint : LEAST_LONG);
}

// Whether the reduces are so few that each may as well have a block, though a warp would do.
static tn_expr *leaves_gpu_idle(const survey *s) {
    if (!s->size) return tn_boolean(s->ir, false);
    return tn_and(is_at_least(s->length, 2 * SHORT_LENGTH),
                  tn_less_equal(s->size, tn_times(s->length, s->gpu->multiprocessors)));
}

tn_candidate tn_for_every_regime(const tn_gpu *gpu, const tn_step *step, tn_generator *generate) {
    tn_ir *ir = step->outputs.items[0]->ir;
    survey s = {gpu, step, generate, ir, .is_left = tn_boolean(ir, true)};
    for (int i = 0; i < step->members.count; i++) measure(&s, step->members.items[i]);
    if (!step->members.count) measure(&s, step);
    s.expected = generated(&s);
    s.all.label = s.expected.label;
    s.all.picks_one = !step->members.count;

    int64_t least_many = (int64_t)gpu->multiprocessors * LEAST_MANY;
    tn_expr *is_many = s.size && tn_hint(s.size) < least_many ? is_at_least(s.size, least_many)
                                                              : tn_boolean(ir, false);
    if (s.length) {
        tn_expr *is_long = tn_or(is_at_least(s.length, LEAST_LONG), leaves_gpu_idle(&s));
        if (tn_hint(s.length) < LEAST_LONG) add_regime(&s, is_long, LONG_LENGTH, 0);
        is_many = tn_and(tn_not(is_long), tn_or(is_many, is_another_short_length(s.length)));
    }
    add_regime(&s, is_many, SHORT_LENGTH, (int64_t)gpu->multiprocessors * MANY);
    add_kernels(&s, &s.expected, tn_boolean(ir, true));
    return s.all;
}
