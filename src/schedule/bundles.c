// A short map takes little more than the time between two launches. So where several follow each
// other, those that need nothing of one another become one step.
#include "schedule/steps.h"

enum {
    MOST_MEMBERS = 8,
    LONGEST_RUN = 64, // of maps that are put in order together
};

// Whatever may fail, or give an index, keeps its own step and so its place. Bytes are codes.
static bool can_join(const tn_target *target, const tn_step *step) {
    return step->primitive == TN_MAP_NODE && !step->wide && !(step->body->holds & TN_HAS_CHECK) &&
           (!tn_is_integer(step->body->type) || tn_type_bits(step->outputs.items[0]->type) == 8) &&
           tn_step_trips(step, NULL) <= (double)target->bundled_elements;
}

bool tn_feeds(const tn_step *maker, const tn_step *reader) {
    for (int i = 0; i < reader->reads.count; i++)
        for (int k = 0; k < maker->outputs.count; k++)
            if (reader->reads.items[i]->buffer == maker->outputs.items[k]->buffer) return true;
    return false;
}

static void add_member(tn_step *bundle, const tn_step *member) {
    tn_ir *ir = member->body->ir;
    TN_PUSH(ir->arena, bundle->members, member);
    for (int i = 0; i < member->outputs.count; i++)
        TN_PUSH(ir->arena, bundle->outputs, member->outputs.items[i]);
    bundle->domain.at[0] = tn_add(bundle->domain.at[0], tn_volume(ir, member->domain));
    if (bundle->reads.count < 64) bundle->tables |= member->tables << bundle->reads.count;
    for (int i = 0; i < member->reads.count; i++)
        TN_PUSH(ir->arena, bundle->reads, member->reads.items[i]);
    for (int i = 0; i < member->origins.count; i++)
        TN_PUSH(ir->arena, bundle->origins, member->origins.items[i]);
}

static tn_step *bundle_of(tn_ir *ir, tn_step *const *members, int count) {
    if (count == 1) return members[0];
    tn_step *bundle = TN_NEW(ir->arena, tn_step, 1);
    *bundle = (tn_step){TN_MAP_NODE, members[0]->node, .domain = TN_DIMS(tn_size(ir, 0))};
    for (int i = 0; i < count; i++) add_member(bundle, members[i]);
    return bundle;
}

// Appends the maps to the plan in waves, each of which reads only from those before it.
static void add_waves(tn_ir *ir, tn_plan *plan, tn_step *const *maps, int count) {
    int waves[LONGEST_RUN] = {0}, last = 0;
    for (int i = 0; i < count; i++) {
        for (int k = 0; k < i; k++)
            if (waves[k] >= waves[i] && tn_feeds(maps[k], maps[i])) waves[i] = waves[k] + 1;
        if (waves[i] > last) last = waves[i];
    }
    for (int wave = 0; wave <= last; wave++) {
        tn_step *members[MOST_MEMBERS];
        for (int i = 0, found = 0; i < count; i++) {
            if (waves[i] == wave) members[found++] = maps[i];
            if (!found || (found < MOST_MEMBERS && i + 1 < count)) continue;
            TN_PUSH(ir->arena, plan->steps, bundle_of(ir, members, found));
            found = 0;
        }
    }
}

static void bundle_plan(tn_program *program, const tn_target *target, tn_plan *plan) {
    tn_arena *arena = program->ir->arena;
    tn_steps old = plan->steps;
    plan->steps = (tn_steps){0};
    for (int first = 0, count; first < old.count; first += count) {
        for (count = 0; first + count < old.count && count < LONGEST_RUN; count++)
            if (!can_join(target, old.items[first + count])) break;
        if (count)
            add_waves(program->ir, plan, old.items + first, count);
        else
            TN_PUSH(arena, plan->steps, old.items[first + count++]);
    }
    for (int s = 0; s < plan->steps.count; s++) {
        tn_step *step = plan->steps.items[s];
        for (int i = 0; i < TN_COUNT(step->plans) && step->plans[i]; i++)
            bundle_plan(program, target, step->plans[i]);
        if (tn_runs_on_device(step->primitive)) TN_PUSH(arena, program->device_steps, step);
    }
}

void tn_bundle_maps(tn_program *program, const tn_target *target) {
    if (!target->fuses || !target->bundled_elements) return;
    tn_steps old = program->device_steps;
    program->device_steps = (tn_steps){0};
    for (int i = 0; i < old.count; i++)
        if (old.items[i]->outputs.items[0]->fixed)
            TN_PUSH(program->ir->arena, program->device_steps, old.items[i]);
    bundle_plan(program, target, &program->main);
}
