// A static program is one stretch. Any other has its opening, which ends before the host first
// needs something of the data, and then each run of settled steps.
#include "runtime/stretches.h"

enum { LEAST_STEPS = 3 }; // fewer are launched as quickly as they are replayed

static const tn_buffer *buffer_of(const tn_program *program, const tn_value *value) {
    return &program->buffers.items[value->buffer];
}

// Loops and branches on sizes do, if their workspaces do not follow them.
static bool repeats(const tn_program *program, const tn_step *step) {
    if (tn_makes_host_wait(step) ||
        (step->workspace && step->workspace->holds & TN_HAS_LATE_SYMBOL))
        return false;
    for (int i = 0; i < step->outputs.count; i++)
        if (buffer_of(program, step->outputs.items[i])->home == TN_HOME_OUTPUT &&
            tn_has_late_shape(step->outputs.items[i]))
            return false;
    for (int i = 0; i < TN_COUNT(step->plans) && step->plans[i]; i++)
        for (int s = 0; s < step->plans[i]->steps.count; s++)
            if (!repeats(program, step->plans[i]->steps.items[s])) return false;
    return true;
}

bool tn_is_static(const tn_program *program) {
    const tn_values *results = &program->main.block->results;
    for (int i = 0; i < results->count; i++)
        if (results->items[i]->sequence || tn_has_late_shape(results->items[i])) return false;
    for (int s = 0; s < program->main.steps.count; s++)
        if (!repeats(program, program->main.steps.items[s])) return false;
    return true;
}

// A replay takes nothing from the pool, so no late value may outlive the opening.
static int opening_end(const tn_program *program) {
    const tn_steps *steps = &program->main.steps;
    int end = 0, alive = 0;
    for (int s = 0; s < steps->count && repeats(program, steps->items[s]); s++) {
        const tn_step *step = steps->items[s];
        for (int i = 0; i < step->outputs.count; i++)
            alive += buffer_of(program, step->outputs.items[i])->home == TN_HOME_LATE;
        alive -= step->frees.count;
        if (!alive) end = s + 1;
    }
    return end;
}

void tn_plan_workspaces(const tn_plan *plan, int first, int end) {
    for (int s = first; s < end; s++) {
        tn_step *step = plan->steps.items[s];
        step->plans_workspace = step->workspace != NULL;
        for (int i = 0; i < TN_COUNT(step->plans) && step->plans[i]; i++)
            tn_plan_workspaces(step->plans[i], 0, step->plans[i]->steps.count);
    }
}

static void add_ties(const tn_program *program, tn_stretch *stretch, tn_values values,
                     int *tied_until) {
    for (int i = 0; i < values.count; i++) {
        const tn_buffer *buffer = buffer_of(program, values.items[i]);
        int *until = &tied_until[values.items[i]->buffer];
        if (buffer->home == TN_HOME_SLOT || buffer->home == TN_HOME_WEIGHT ||
            (buffer->home == TN_HOME_LATE && !stretch->first) || *until == stretch->end)
            continue;
        *until = stretch->end;
        TN_PUSH(program->ir->arena, stretch->ties, values.items[i]);
    }
}

static tn_stretch make_stretch(const tn_program *program, int first, int end, int *tied_until) {
    tn_stretch stretch = {.first = first, .end = end, .is_patchable = true};
    TN_ASSERT(program->main.steps.items[end - 1]->fork_end <= end);
    tn_plan_workspaces(&program->main, first, end);
    for (int s = first; s < end; s++) {
        const tn_step *step = program->main.steps.items[s];
        stretch.is_patchable &= !step->frees.count &&
                                (tn_is_settled(program, step) || step->primitive == TN_CHECK_NODE);
        add_ties(program, &stretch, step->reads, tied_until);
        add_ties(program, &stretch, step->outputs, tied_until);
        for (int i = 0; first && i < step->frees.count; i++)
            TN_PUSH(program->ir->arena, stretch.frees, step->frees.items[i]);
    }
    return stretch;
}

static bool is_worth_recording(const tn_steps *steps, int first, int end) {
    for (int s = first; s < end; s++)
        if (steps->items[s]->plans[0]) return true;
    return end - first >= (end - first == steps->count ? 2 : LEAST_STEPS);
}

tn_stretches tn_find_stretches(const tn_program *program) {
    tn_arena *arena = program->ir->arena;
    const tn_steps *steps = &program->main.steps;
    int *tied_until = TN_NEW(arena, int, program->buffers.count);
    int first = 0, end = tn_is_static(program) ? steps->count : opening_end(program);
    tn_stretches stretches = {0};
    while (first < steps->count) {
        if (is_worth_recording(steps, first, end))
            TN_PUSH(arena, stretches, make_stretch(program, first, end, tied_until));
        first = end = end + 1;
        while (end < steps->count && tn_is_settled(program, steps->items[end])) end++;
    }
    return stretches;
}
