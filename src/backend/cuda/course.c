#include "backend/cuda/course.h"

#include "backend/cuda/routine.h"

typedef struct history {
    tn_table latest; // by buffer: the dispatch of the last step to have touched it
    const int64_t *hints;
} history;

static tn_dispatch *dispatch_of(const tn_step *step) {
    return (tn_dispatch *)step->code;
}

static const tn_dispatch *latest_at(const history *h, const tn_value *value) {
    return tn_table_get(&h->latest, &value->buffer, sizeof(value->buffer));
}

static void touch(history *h, tn_dispatch *dispatch, tn_values values) {
    for (int i = 0; i < values.count; i++) {
        const tn_value *value = values.items[i];
        if (value->fixed) continue;
        tn_table_set(&h->latest, &value->buffer, sizeof(value->buffer), dispatch);
        dispatch->traffic = tn_add(dispatch->traffic, tn_stored_bytes(value));
    }
}

// Libraries, and kernels that have a block for each tile at once, always go forwards.
static bool can_turn(const tn_step *step) {
    const tn_dispatch *dispatch = dispatch_of(step);
    const tn_candidate *chosen = &dispatch->routines[tn_top_rung(&dispatch->rungs)]->candidate;
    return step->primitive != TN_SCATTER_NODE && !chosen->library &&
           (chosen->kernels.count == 1 || chosen->picks_one) &&
           chosen->kernels.items[0].course_slot;
}

// Whether the largest of the activations that the step reads was last gone through forwards.
static bool follows_forwards(const history *h, const tn_step *step) {
    const tn_dispatch *leader = NULL;
    int64_t most = 0;
    for (int i = 0; i < step->reads.count; i++) {
        const tn_dispatch *latest = latest_at(h, step->reads.items[i]);
        int64_t bytes = tn_evaluate_size(tn_stored_bytes(step->reads.items[i]), h->hints);
        if (!latest || bytes <= most) continue;
        leader = latest;
        most = bytes;
    }
    return leader && !(leader->course & TN_BACKWARDS);
}

// A loop may come back to what it reads, and the caller to an input.
static unsigned spent_bits(const history *h, const tn_step *step) {
    unsigned bits = 0;
    for (int i = 0; i < step->reads.count; i++) {
        const tn_value *value = step->reads.items[i];
        if (value->producer && step->node && step->node->block == value->ir->main &&
            latest_at(h, value) == dispatch_of(step))
            bits |= tn_spent_bit(step, value);
    }
    return bits;
}

void tn_set_courses(tn_arena *arena, tn_steps steps, const int64_t *hints) {
    history h = {{.arena = arena}, hints};
    for (int i = 0; i < steps.count; i++) {
        const tn_step *step = steps.items[i];
        tn_dispatch *dispatch = dispatch_of(step);
        if (step->is_shortcut) continue;
        if (can_turn(step) && follows_forwards(&h, step)) dispatch->course = TN_BACKWARDS;
        dispatch->traffic = tn_size(step->outputs.items[0]->ir, 0);
        touch(&h, dispatch, step->reads);
        touch(&h, dispatch, step->outputs);
    }
    for (int i = 0; i < steps.count; i++)
        dispatch_of(steps.items[i])->course |= spent_bits(&h, steps.items[i]);
}
