#include "backend/cuda/sizes.h"

#include <math.h>
#include <string.h>

enum { FACTOR = 4, MOST_SHRINKAGE = 64, BATCH_WEIGHT = 32 };

// Below the one every kernel takes a launch's time, and past the other timing takes too long.
#define FEWEST_OPERATIONS 4e6
#define MOST_OPERATIONS 5e11

typedef struct ladder {
    tn_arena *arena;
    const tn_step *step;
    const tn_ir *ir;
    bool *in_domain; // by symbol
    bool *is_length; // of attention's queries or keys
    tn_exprs checks; // what holds of late sizes in any run, and involves the domain
    TN_VECTOR(const tn_symbol *) bounded;
} ladder;

double tn_step_volume(const tn_step *step, const int64_t *symbols) {
    double volume = 1;
    for (int i = 0; i < step->domain.rank; i++)
        volume *= (double)tn_evaluate_size(step->domain.at[i], symbols);
    return volume;
}

// Whether the symbols keep the first `count` guards.
static bool keeps_guards(const tn_ir *ir, int count, const int64_t *symbols) {
    for (int i = count - 1; i >= 0; i--)
        if (!tn_evaluate(ir->guards.items[i], symbols).integer) return false;
    return true;
}

// Moves one of a guard's symbols, as little as may be, until it holds along with those before it.
static bool move_until_kept(const tn_ir *ir, int guard, const bool *involved, int64_t *symbols) {
    enum { FARTHEST = 4096 };
    for (int64_t move = 1; move <= FARTHEST; move = move > 0 ? -move : 1 - move) {
        for (int i = 0; i < ir->symbols.count; i++) {
            const tn_symbol *symbol = ir->symbols.items[i];
            if (!involved[i]) continue;
            symbols[i] += move;
            if (symbols[i] >= symbol->low && symbols[i] <= symbol->high &&
                keeps_guards(ir, guard + 1, symbols))
                return true;
            symbols[i] -= move;
        }
    }
    return false;
}

// A product of sizes may fit only once all but one of them are small.
static bool mend_guard(tn_arena *arena, const tn_ir *ir, int guard, int64_t *symbols) {
    bool *involved = TN_NEW(arena, bool, ir->symbols.count);
    tn_mark_symbols(ir->guards.items[guard], involved);
    if (move_until_kept(ir, guard, involved, symbols)) return true;
    for (int i = 0; i < ir->symbols.count; i++)
        if (involved[i]) symbols[i] = ir->symbols.items[i]->low;
    return move_until_kept(ir, guard, involved, symbols);
}

bool tn_mend_hints(tn_arena *arena, const tn_ir *ir, int64_t *hints) {
    int64_t *symbols = TN_COPY(arena, int64_t, hints, ir->symbols.count);
    for (int i = 0; i < ir->guards.count; i++)
        if (!tn_evaluate(ir->guards.items[i], symbols).integer &&
            !mend_guard(arena, ir, i, symbols))
            return false;
    for (int i = 0; i < ir->symbols.count; i++) hints[i] = symbols[i];
    return true;
}

// Long sequences are where attention's kernels differ most, so its batch grows later.
static int64_t weighed(const ladder *l, const int64_t *symbols, int symbol, bool up) {
    bool is_batch = l->step->primitive == TN_ATTENTION_NODE && !l->is_length[symbol];
    return symbols[symbol] * (up && is_batch ? BATCH_WEIGHT : 1);
}

static bool allows(const ladder *l, const int64_t *symbols) {
    for (int i = 0; i < l->checks.count; i++)
        if (!tn_evaluate(l->checks.items[i], symbols).integer) return false;
    for (int i = 0; i < l->bounded.count; i++) {
        const tn_symbol *late = l->bounded.items[i];
        if (symbols[late->id] > tn_evaluate_size(late->bound, symbols)) return false;
    }
    return keeps_guards(l->ir, l->ir->guards.count, symbols);
}

// Doubles the smallest symbol that can be, or halves the largest. False if none can.
static bool move_symbol(const ladder *l, int64_t *symbols, bool up) {
    int chosen = -1;
    for (int i = 0; i < l->ir->symbols.count; i++) {
        const tn_symbol *symbol = l->ir->symbols.items[i];
        int64_t old = symbols[i];
        if (!l->in_domain[i] || old < 1 || old > INT32_MAX) continue;
        int64_t lead =
            chosen < 0 ? 0 : weighed(l, symbols, i, up) - weighed(l, symbols, chosen, up);
        if (chosen >= 0 && (up ? lead >= 0 : lead <= 0)) continue;
        symbols[i] = up ? old * 2 : old / 2;
        if (symbols[i] >= 1 && symbols[i] >= symbol->low && symbols[i] <= symbol->high &&
            allows(l, symbols))
            chosen = i;
        symbols[i] = old;
    }
    if (chosen >= 0) symbols[chosen] = up ? symbols[chosen] * 2 : symbols[chosen] / 2;
    return chosen >= 0;
}

// The rows of a matmul; 0 for any other step.
static int64_t rows_at(const ladder *l, const int64_t *symbols) {
    return l->step->primitive == TN_MATMUL_NODE ? tn_evaluate_size(l->step->domain.at[1], symbols)
                                                : 0;
}

// Such a matmul has kernels for 1, 2, 8 and 16 rows, and is mostly run at those.
static bool is_packed(const tn_step *step) {
    return step->primitive == TN_MATMUL_NODE && step->node->packing.group;
}

// NULL if the volume cannot be about doubled, or halved.
static const int64_t *next_rung(const ladder *l, const int64_t *from, bool up) {
    int64_t *symbols = TN_COPY(l->arena, int64_t, from, l->ir->symbols.count);
    double start = tn_step_volume(l->step, from), ratio = 1;
    int64_t rows = rows_at(l, from), lower = up ? rows : rows / 2;
    int first = is_packed(l->step) ? 1 : TN_FIRST_CLOSE_ROWS;
    int factor = lower >= first && 2 * lower <= TN_LAST_CLOSE_ROWS ? 2 : FACTOR;
    while (ratio < factor * 0.75 && move_symbol(l, symbols, up)) {
        double volume = tn_step_volume(l->step, symbols);
        if (volume <= 0) return NULL;
        ratio = up ? volume / start : start / volume;
    }
    return ratio >= factor / 2.0 && ratio >= 1.5 ? symbols : NULL;
}

// Adds `to`, and where the rungs are closest, the sizes halfway there too.
static void add_rung(const ladder *l, const int64_t *from, const int64_t *to, tn_sizes *sizes) {
    sizes->symbols[sizes->count++] = to;
    int64_t *half = TN_NEW(l->arena, int64_t, l->ir->symbols.count);
    for (int i = 0; i < l->ir->symbols.count; i++) half[i] = from[i] + (to[i] - from[i]) / 2;
    if (sizes->count == TN_MOST_SIZES || !allows(l, half)) return;
    int64_t rows = rows_at(l, half);
    if (rows > TN_FIRST_CLOSEST_ROWS && rows < TN_LAST_CLOSE_ROWS && rows != rows_at(l, from) &&
        rows != rows_at(l, to))
        sizes->symbols[sizes->count++] = half;
}

bool tn_is_timed_at_a_guess(const tn_step *step) {
    return tn_has_late_sizes(step) && step->node->block != step->outputs.items[0]->ir->main;
}

static void note_check(ladder *l, tn_expr *condition, bool *involved) {
    int count = l->ir->symbols.count;
    memset(involved, 0, (size_t)count);
    tn_mark_symbols(condition, involved);
    bool matters = false;
    for (int i = 0; i < count; i++) matters |= involved[i] && l->in_domain[i];
    if (matters) TN_PUSH(l->arena, l->checks, condition);
}

static void find_checks(ladder *l) {
    bool *involved = TN_NEW(l->arena, bool, l->ir->symbols.count);
    for (int i = 0; i < l->ir->symbols.count; i++)
        if (l->ir->symbols.items[i]->bound) TN_PUSH(l->arena, l->bounded, l->ir->symbols.items[i]);
    for (int n = 0; n < l->ir->main->nodes.count; n++) {
        const tn_node *node = l->ir->main->nodes.items[n];
        tn_expr *const *sizes = node->sizes.items;
        if (node->primitive == TN_CHECK_NODE) note_check(l, sizes[0], involved);
        if (node->primitive != TN_DECIDE_NODE || !node->assumed) continue;
        for (int i = 0; i < node->sizes.count; i++)
            note_check(
                l, tn_equal(sizes[i], tn_integer(sizes[i]->ir, sizes[i]->type, node->assumed[i])),
                involved);
    }
}

tn_sizes tn_sizes_to_time(tn_arena *arena, const tn_cuda_device *device, const tn_step *step,
                          const int64_t *hints) {
    tn_sizes sizes = {1, {hints}};
    if (tn_is_timed_at_a_guess(step)) return sizes;
    const tn_value *output = step->outputs.items[0];
    int count = output->ir->symbols.count;
    ladder l = {arena, step, output->ir, TN_NEW(arena, bool, count),
                .is_length = TN_NEW(arena, bool, count)};
    for (int i = 0; i < step->domain.rank; i++) {
        tn_mark_symbols(step->domain.at[i], l.in_domain);
        if (i > 0) tn_mark_symbols(step->domain.at[i], l.is_length);
    }

    if (tn_has_late_sizes(step)) find_checks(&l);
    if (!allows(&l, hints)) return sizes;

    double least = is_packed(step) ? 0 : tn_step_volume(step, hints) / MOST_SHRINKAGE;
    for (const int64_t *at = hints, *next;
         sizes.count < TN_MOST_SIZES && tn_step_volume(step, at) > 1.5 * least; at = next) {
        next = next_rung(&l, at, false);
        if (!next || tn_step_operations(step, next) < FEWEST_OPERATIONS) break;
        add_rung(&l, at, next, &sizes);
    }
    // Once the output overflows L2, the GPU is full and the ranking stays as it is.
    for (const int64_t *at = hints, *next; sizes.count < TN_MOST_SIZES; at = next) {
        next = next_rung(&l, at, true);
        if (!next || tn_step_operations(step, next) > MOST_OPERATIONS ||
            tn_evaluate_size(tn_stored_bytes(output), next) > (int64_t)2 * device->cache_bytes)
            break;
        if (tn_step_operations(step, next) >= FEWEST_OPERATIONS) add_rung(&l, at, next, &sizes);
    }
    return sizes;
}

tn_rungs tn_rungs_of(const tn_step *step, const tn_sizes *sizes) {
    tn_rungs rungs = {.count = sizes->count};
    for (int i = 0; i < sizes->count; i++)
        rungs.volumes[i] = tn_step_volume(step, sizes->symbols[i]);
    return rungs;
}

int tn_rung_at(const tn_rungs *rungs, double volume) {
    int above = -1, nearest = 0;
    double least = INFINITY;
    for (int i = 0; i < rungs->count; i++) {
        double own = rungs->volumes[i];
        if (own >= volume && own <= 2 * volume && (above < 0 || own < rungs->volumes[above]))
            above = i;
        double apart = own > volume ? own / volume : volume / own;
        if (apart < least) least = apart, nearest = i;
    }
    return above < 0 ? nearest : above;
}

int tn_top_rung(const tn_rungs *rungs) {
    int top = 0;
    for (int i = 1; i < rungs->count; i++)
        if (rungs->volumes[i] > rungs->volumes[top]) top = i;
    return top;
}

int tn_rung_for(const tn_rungs *rungs, const tn_step *step, const int64_t *symbols) {
    return rungs->count == 1 ? 0 : tn_rung_at(rungs, tn_step_volume(step, symbols));
}
