#include "backend/cuda/ensemble.h"

#include <math.h>

#include "backend/cuda/scene.h"

enum { MOST_STEPS = 192, LEAST_TIMED_STEPS = 4 };

#define SECONDS 2.0 // that the scenes share

void tn_offer_step(tn_ensemble *e, tn_group *group, tn_menu *menu) {
    if (!e->device->overlaps || e->steps.count == MOST_STEPS || !tn_can_stage(menu->step)) return;
    int role = 0;
    while (role < e->groups.count && e->groups.items[role] != group) role++;
    if (role == e->groups.count) TN_PUSH(e->arena, e->groups, group);
    TN_PUSH(e->arena, e->steps, menu->step);
    TN_PUSH(e->arena, e->parts, (tn_part){menu, role});
    e->key = tn_hash_bytes(e->key, &group->key, sizeof(tn_hash));
}

// The step that does the most among the first `length`; NULL if too few of them have a choice.
static const tn_step *find_lead(const tn_ensemble *e, int length) {
    const tn_step *lead = NULL;
    int timed = 0;
    for (int i = 0; i < length; i++) {
        const tn_step *step = e->steps.items[i];
        if (!e->groups.items[e->parts.items[i].role]->worth_timing) continue;
        timed++;
        if (!lead || tn_step_operations(step, e->hints) > tn_step_operations(lead, e->hints))
            lead = step;
    }
    return timed >= LEAST_TIMED_STEPS ? lead : NULL;
}

static tn_hash pace_key(const tn_ensemble *e, int size) {
    return tn_hash_bytes(e->key, &e->pacing->rungs.volumes[size], sizeof(double));
}

static bool recall_pace(const tn_ensemble *e, int size) {
    for (tn_pace pace = 0; pace < TN_PACE_COUNT; pace++) {
        if (!tn_is_stored_choice(e->device, pace_key(e, size), tn_pace_name(pace))) continue;
        e->pacing->paces[size] = pace;
        return true;
    }
    return false;
}

void tn_plan_ensemble(tn_ensemble *e) {
    const tn_step *lead = find_lead(e, e->steps.count);
    if (!lead) return;
    e->sizes = tn_sizes_to_time(e->arena, e->device, lead, e->hints);
    for (int size = 0; size < e->sizes.count; size++) {
        int length = tn_scene_length(e->arena, e->device, e->steps, e->sizes.symbols[size]);
        e->lengths[size] = find_lead(e, length) ? length : 0;
        e->scenes += e->lengths[size] > 0;
        for (int i = 0; i < e->lengths[size]; i++) e->cast += e->parts.items[i].role == e->cast;
    }
    if (!e->cast) return;
    e->pacing = TN_NEW(lead->outputs.items[0]->ir->arena, tn_pacing, 1);
    *e->pacing = (tn_pacing){.lead = lead, .rungs = tn_rungs_of(lead, &e->sizes)};
    for (int size = 0; size < e->sizes.count; size++)
        if (e->lengths[size] && !recall_pace(e, size)) e->open = true;
    // A choice that was made among other steps holds only among them.
    for (int role = 0; role < e->cast; role++) {
        tn_group *group = e->groups.items[role];
        group->key = tn_hash_bytes(group->key, &e->key, sizeof(tn_hash));
        group->open = e->open && group->worth_timing;
    }
}

// Which of the group's choices a run at these sizes uses.
static int size_near(const tn_group *group, const int64_t *symbols) {
    const tn_step *step = group->menus.items[0]->step;
    tn_rungs rungs = tn_rungs_of(step, &group->sizes);
    return tn_rung_for(&rungs, step, symbols);
}

// A routine that was dropped at another size is not to be tried.
static tn_role role_of(const tn_group *group, int size) {
    const tn_routines *routines = &group->menus.items[0]->routines;
    for (int i = 0; group->milliseconds[size] && i < routines->count; i++)
        if (routines->items[i]->readiness != TN_READY) group->milliseconds[size][i] = INFINITY;
    return (tn_role){group->milliseconds[size], group->choices[size]};
}

static bool rehearse_size(const tn_ensemble *e, tn_cuda_queue *queue, int size,
                          tn_routines *built) {
    tn_rehearsal r = {
        .queue = queue, .symbols = e->sizes.symbols[size], .seconds = SECONDS / e->scenes};
    for (int i = 0; i < e->lengths[size]; i++) {
        tn_part part = e->parts.items[i];
        const tn_group *group = e->groups.items[part.role];
        TN_PUSH(e->arena, r.parts, part);
        if (part.role == r.roles.count)
            TN_PUSH(e->arena, r.roles, role_of(group, size_near(group, r.symbols)));
    }
    if (!tn_rehearse(e->arena, &r, built)) return false;
    for (int role = 0; role < r.roles.count; role++) {
        tn_group *group = e->groups.items[role];
        group->choices[size_near(group, r.symbols)] = r.roles.items[role].choice;
    }
    e->pacing->paces[size] = r.pace;
    return true;
}

// The hints go last, since one choice may serve several sizes. The paces are stored only if all
// went well, so that a shortage is not remembered.
void tn_rehearse_ensemble(tn_ensemble *e, tn_cuda_queue *queue, tn_routines *built) {
    bool whole = true;
    for (int size = e->sizes.count; size--;)
        if (e->lengths[size]) whole &= rehearse_size(e, queue, size, built);
    for (int role = 0; role < e->cast; role++)
        if (e->groups.items[role]->open)
            whole &= tn_store_choices(e->device, e->groups.items[role]);
    for (int size = 0; whole && size < e->sizes.count; size++)
        if (e->lengths[size])
            tn_store_choice(e->device, pace_key(e, size), tn_pace_name(e->pacing->paces[size]));
}
