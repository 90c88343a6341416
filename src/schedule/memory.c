// Where each stored value lives. Those of the main plan whose sizes are known or bounded when a run
// starts have slots in the scratch memory. The rest come from a pool as they are made, and go back
// after their last use.
#include "schedule/steps.h"

// A bound on a data-dependent size is planned for up to this many bytes.
#define MODEST ((int64_t)256 << 20)

typedef struct planner {
    tn_program *program;
    int *last_use; // by buffer: a step's place in the plan at hand
} planner;

static tn_buffer *buffer_of(const planner *p, const tn_value *value) {
    return &p->program->buffers.items[value->buffer];
}

static void set_homes(planner *p, const tn_values *values, tn_home home) {
    for (int i = 0; i < values->count; i++)
        if (!values->items[i]->sequence) buffer_of(p, values->items[i])->home = home;
}

static int new_slot(tn_program *program, tn_dim capacity, int place) {
    const int64_t absurd = (int64_t)1 << 40; // small enough that a sum of them cannot overflow
    int64_t bytes = tn_hint(capacity);
    TN_PUSH(program->ir->arena, program->slots,
            (tn_slot_plan){place, INT32_MAX,
                           .bytes = bytes < 1        ? 1
                                    : bytes > absurd ? absurd
                                                     : bytes});
    return program->slots.count - 1;
}

static bool loads_base(const tn_step *step) {
    for (int side = 0; side < 2; side++) {
        tn_exprs loads = tn_loads(side ? step->offset : step->body);
        for (int i = 0; i < loads.count; i++)
            if (loads.items[i]->value->buffer == step->inputs.items[0]->buffer) return true;
    }
    return false;
}

// A scatter works in place on a base that nothing else needs afterwards.
static bool takes_over_base(const planner *p, const tn_step *step, int place) {
    if (step->primitive != TN_SCATTER_NODE || step->loads_base) return false;
    const tn_value *base = step->inputs.items[0];
    return buffer_of(p, base)->home == TN_HOME_SLOT && p->last_use[base->buffer] == place;
}

static void place_outputs(planner *p, const tn_step *step, int place) {
    for (int i = 0; tn_runs_on_device(step->primitive) && i < step->outputs.count; i++) {
        tn_buffer *buffer = buffer_of(p, step->outputs.items[i]);
        if (buffer->home != TN_HOME_LATE || !buffer->capacity ||
            (buffer->capacity != buffer->bytes && tn_hint(buffer->capacity) > MODEST))
            continue;
        buffer->home = TN_HOME_SLOT;
        if (takes_over_base(p, step, place)) {
            buffer->slot = buffer_of(p, step->inputs.items[0])->slot;
            p->last_use[step->inputs.items[0]->buffer] = -1;
        } else {
            buffer->slot = new_slot(p->program, buffer->capacity, place);
        }
    }
}

static void release_values(planner *p, tn_step *step, const tn_values *values, int place) {
    for (int i = 0; i < values->count; i++) {
        const tn_buffer *buffer = buffer_of(p, values->items[i]);
        if (p->last_use[values->items[i]->buffer] != place) continue;
        p->last_use[values->items[i]->buffer] = -1;
        if (buffer->home == TN_HOME_SLOT) p->program->slots.items[buffer->slot].last = place;
        if (buffer->home == TN_HOME_LATE)
            TN_PUSH(p->program->ir->arena, step->frees, buffer->value);
    }
}

static void find_mail(planner *p, const tn_step *step, const tn_step *next, int place) {
    if (!tn_runs_on_device(step->primitive) || step->primitive == TN_SCATTER_NODE ||
        next->primitive != TN_READ_NODE)
        return;
    const tn_value *read = next->inputs.items[0];
    tn_buffer *buffer = buffer_of(p, read);
    for (int i = 0; i < step->outputs.count; i++)
        buffer->mailed |= step->outputs.items[i]->buffer == read->buffer &&
                          buffer->home == TN_HOME_LATE && p->last_use[read->buffer] == place + 1 &&
                          buffer->bytes->high <= TN_MAILBOX_BYTES;
}

// A plan frees only what it makes and a loop's parameters, and not its results.
static void plan_lifetimes(planner *p, const tn_plan *plan) {
    bool prepares = plan == &p->program->prepare;
    for (int s = 0; s < plan->steps.count; s++)
        for (int i = 0; i < 2 && plan->steps.items[s]->plans[i]; i++)
            plan_lifetimes(p, plan->steps.items[s]->plans[i]);
    for (int i = 0; !prepares && plan->block->parent && i < plan->block->parameters.count; i++)
        p->last_use[plan->block->parameters.items[i]->buffer] = 0;
    for (int s = 0; s < plan->steps.count; s++) {
        tn_step *step = plan->steps.items[s];
        step->loads_base = step->primitive == TN_SCATTER_NODE && loads_base(step);
        for (int i = 0; i < step->reads.count; i++) {
            int *last = &p->last_use[step->reads.items[i]->buffer];
            if (*last >= 0 || prepares) *last = s;
        }
        for (int i = 0; i < step->outputs.count; i++)
            p->last_use[step->outputs.items[i]->buffer] = s;
    }
    for (int i = 0; !prepares && i < plan->block->results.count; i++)
        p->last_use[plan->block->results.items[i]->buffer] = -1;
    for (int s = 0; s < plan->steps.count; s++) {
        tn_step *step = plan->steps.items[s];
        if (s + 1 < plan->steps.count) find_mail(p, step, plan->steps.items[s + 1], s);
        if (plan == &p->program->main) place_outputs(p, step, s);
        release_values(p, step, &step->reads, s);
        release_values(p, step, &step->outputs, s);
    }
}

void tn_plan_memory(tn_program *program) {
    planner p = {.program = program,
                 .last_use = TN_NEW(program->ir->arena, int, program->buffers.count)};
    for (int i = 0; i < program->buffers.count; i++) {
        tn_buffer *buffer = &program->buffers.items[i];
        buffer->home = TN_HOME_LATE;
        buffer->capacity = buffer->bytes ? tn_upper_bound(buffer->bytes) : NULL;
        p.last_use[i] = -1;
    }
    for (int s = 0; s < program->main.steps.count; s++) {
        const tn_values *reads = &program->main.steps.items[s]->reads;
        for (int i = 0; i < reads->count; i++)
            if (reads->items[i]->fixed) buffer_of(&p, reads->items[i])->home = TN_HOME_WEIGHT;
    }
    set_homes(&p, &program->main.block->parameters, TN_HOME_OUTSIDE);
    set_homes(&p, &program->main.block->results, TN_HOME_OUTPUT);
    plan_lifetimes(&p, &program->prepare);
    plan_lifetimes(&p, &program->main);
}
