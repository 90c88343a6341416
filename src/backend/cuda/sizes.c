#include "backend/cuda/sizes.h"

enum { FACTOR = 4, SMALLER_SIZES = 3 };

// Below the one every kernel takes a launch's time, and past the other timing takes too long.
#define FEWEST_OPERATIONS 4e6
#define MOST_OPERATIONS 5e11

typedef struct ladder {
    tn_arena *arena;
    const tn_step *step;
    const tn_ir *ir;
    bool *in_domain; // by symbol
} ladder;

double tn_step_volume(const tn_step *step, const int64_t *symbols) {
    double volume = 1;
    for (int i = 0; i < step->domain.rank; i++)
        volume *= (double)tn_evaluate_size(step->domain.at[i], symbols);
    return volume;
}

static bool mark_symbol(void *in_domain, tn_expr *x) {
    if (x->op == TN_SYMBOL) ((bool *)in_domain)[x->symbol->id] = true;
    return x->holds & TN_HAS_SYMBOL;
}

// Sizes that depend on data are tied to the others in ways that no guard tells.
static bool has_late_sizes(const tn_step *step) {
    unsigned holds = tn_stored_bytes(step->outputs.items[0])->holds;
    if (step->body) holds |= step->body->holds;
    for (int i = 0; i < step->reads.count; i++)
        holds |= tn_stored_bytes(step->reads.items[i])->holds;
    return holds & TN_HAS_LATE_SYMBOL;
}

static bool keeps_guards(const tn_ir *ir, const int64_t *symbols) {
    for (int i = 0; i < ir->guards.count; i++)
        if (!tn_evaluate(ir->guards.items[i], symbols).integer) return false;
    return true;
}

// Doubles the smallest symbol that can be, or halves the largest. False if none can.
static bool move_symbol(const ladder *l, int64_t *symbols, bool up) {
    int chosen = -1;
    for (int i = 0; i < l->ir->symbols.count; i++) {
        const tn_symbol *symbol = l->ir->symbols.items[i];
        int64_t old = symbols[i];
        if (!l->in_domain[i] || old < 1 || old > INT32_MAX) continue;
        if (chosen >= 0 && (up ? old >= symbols[chosen] : old <= symbols[chosen])) continue;
        symbols[i] = up ? old * 2 : old / 2;
        if (symbols[i] >= 1 && symbols[i] >= symbol->low && symbols[i] <= symbol->high &&
            keeps_guards(l->ir, symbols))
            chosen = i;
        symbols[i] = old;
    }
    if (chosen >= 0) symbols[chosen] = up ? symbols[chosen] * 2 : symbols[chosen] / 2;
    return chosen >= 0;
}

// NULL if the volume cannot be at least doubled, or halved.
static const int64_t *next_rung(const ladder *l, const int64_t *from, bool up) {
    int64_t *symbols = TN_COPY(l->arena, int64_t, from, l->ir->symbols.count);
    double start = tn_step_volume(l->step, from), ratio = 1;
    while (ratio < FACTOR * 0.75 && move_symbol(l, symbols, up)) {
        double volume = tn_step_volume(l->step, symbols);
        if (volume <= 0) return NULL;
        ratio = up ? volume / start : start / volume;
    }
    return ratio >= 2 ? symbols : NULL;
}

tn_sizes tn_sizes_to_time(tn_arena *arena, const tn_cuda_device *device, const tn_step *step,
                          const int64_t *hints) {
    tn_sizes sizes = {1, {hints}};
    if (has_late_sizes(step)) return sizes;
    const tn_value *output = step->outputs.items[0];
    ladder l = {arena, step, output->ir, TN_NEW(arena, bool, output->ir->symbols.count)};
    for (int i = 0; i < step->domain.rank; i++)
        tn_visit(step->domain.at[i], mark_symbol, l.in_domain);

    for (const int64_t *at = hints; sizes.count <= SMALLER_SIZES;) {
        at = next_rung(&l, at, false);
        if (!at || tn_step_operations(step, at) < FEWEST_OPERATIONS) break;
        sizes.symbols[sizes.count++] = at;
    }
    // Once the output overflows L2, the GPU is full and the ranking stays as it is.
    for (const int64_t *at = hints; sizes.count < TN_MOST_SIZES;) {
        at = next_rung(&l, at, true);
        if (!at || tn_step_operations(step, at) > MOST_OPERATIONS ||
            tn_evaluate_size(tn_stored_bytes(output), at) > (int64_t)2 * device->cache_bytes)
            break;
        if (tn_step_operations(step, at) >= FEWEST_OPERATIONS) sizes.symbols[sizes.count++] = at;
    }
    return sizes;
}
