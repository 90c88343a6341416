// A descent tries each role's other routines in turn, and keeps what makes the scene faster. Paired
// kernels gain only once their neighbours leave room too, which no single change brings about, so
// there are two descents: from the routines that are fastest alone, and from those that leave room.
#include "backend/cuda/rehearsal.h"

#include <math.h>

#include "backend/cuda/scene.h"

enum {
    MOST_ROUNDS = 3,
    LEAST_REPLAYS = 50, // that a search makes, whatever its time
};

// A routine that is this many times slower alone than the best is not tried.
#define HOPELESS 1.7
// A change is kept if it takes at most this share of the time; less of a gain may be noise.
#define BETTER 0.997

typedef struct cast {
    int *choices; // by role
    tn_pace pace;
    double milliseconds;
} cast;

typedef struct search {
    tn_rehearsal *rehearsal;
    tn_cuda_device *device;
    tn_routines routines; // all that may run
    tn_menu **menus;      // by role: its first step's
    int *step_counts;     // by role
    tn_scene *scene;
    tn_routine **lineup; // by step
} search;

// One step's gain would be lost in the noise of the whole.
static bool is_contender(const search *s, int role, int index) {
    const tn_role *r = &s->rehearsal->roles.items[role];
    return index == r->choice ||
           (r->milliseconds && s->step_counts[role] > 1 &&
            r->choice < s->menus[role]->routines.count && index < s->menus[role]->routines.count &&
            r->milliseconds[index] < HOPELESS * r->milliseconds[r->choice]);
}

// Infinite if a routine could not be built.
static double time_cast(const search *s, const cast *c) {
    const tn_rehearsal *r = s->rehearsal;
    for (int i = 0; i < r->parts.count; i++) {
        tn_part part = r->parts.items[i];
        s->lineup[i] = tn_routine_at(s->device, part.menu, c->choices[part.role]);
        if (s->lineup[i]->readiness != TN_READY) return INFINITY;
    }
    return tn_time_scene(s->scene, s->lineup, c->pace);
}

static bool keep_if_better(const search *s, cast *c) {
    double milliseconds = time_cast(s, c);
    if (!(milliseconds < BETTER * c->milliseconds)) return false;
    c->milliseconds = milliseconds;
    return true;
}

static bool improve_role(const search *s, cast *c, int role) {
    int first = c->choices[role], best = first;
    for (int i = 0; i < s->menus[role]->routines.count; i++) {
        c->choices[role] = i;
        if (i != first && is_contender(s, role, i) && keep_if_better(s, c)) best = i;
    }
    c->choices[role] = best;
    return best != first;
}

static void improve_pace(const search *s, cast *c) {
    tn_pace first = c->pace, best = first;
    for (c->pace = 0; c->pace < TN_PACE_COUNT; c->pace++)
        if (c->pace != first && keep_if_better(s, c)) best = c->pace;
    c->pace = best;
}

// It ends once every role has been tried since the last change.
static void descend(const search *s, cast *c) {
    double deadline = tn_seconds() + s->rehearsal->seconds / 2;
    int roles = s->rehearsal->roles.count;
    for (int turn = 0, settled = 0;
         turn < MOST_ROUNDS * roles && settled < roles && tn_seconds() < deadline; turn++) {
        if (turn % roles == 0) c->milliseconds = time_cast(s, c);
        settled = improve_role(s, c, turn % roles) ? 1 : settled + 1;
    }
    improve_pace(s, c);
}

static bool leaves_room(const search *s, const tn_routine *routine) {
    return !routine->candidate.library &&
           tn_blocks_by_shared_bytes(&s->device->gpu,
                                     routine->candidate.kernels.items[0].shared_bytes) >= 2;
}

// The fastest alone of the role's routines that leave room for another kernel's block, if any do.
static int roomy_choice(const search *s, int role) {
    const tn_role *r = &s->rehearsal->roles.items[role];
    int best = -1;
    for (int i = 0; r->milliseconds && i < s->menus[role]->routines.count; i++)
        if (is_contender(s, role, i) && leaves_room(s, s->menus[role]->routines.items[i]) &&
            (best < 0 || r->milliseconds[i] < r->milliseconds[best]))
            best = i;
    return best < 0 ? r->choice : best;
}

static cast first_cast(tn_arena *arena, const search *s, tn_pace pace) {
    const tn_rehearsal *r = s->rehearsal;
    cast c = {.choices = TN_NEW(arena, int, r->roles.count), .pace = pace};
    for (int i = 0; i < r->roles.count; i++)
        c.choices[i] = pace == TN_PACE_PAIRED ? roomy_choice(s, i) : r->roles.items[i].choice;
    c.milliseconds = time_cast(s, &c);
    return c;
}

static void adopt(const search *s, const cast *c, double before) {
    tn_rehearsal *r = s->rehearsal;
    const tn_hooks *hooks = s->device->base.hooks;
    tn_log(hooks, TN_DEBUG, "%d steps together: %.1f us, and %.1f us at a %s pace", r->parts.count,
           before * 1000, c->milliseconds * 1000, tn_pace_name(c->pace));
    r->pace = c->pace;
    for (int i = 0; i < r->roles.count; i++) {
        if (c->choices[i] == r->roles.items[i].choice) continue;
        r->roles.items[i].choice = c->choices[i];
        tn_log(hooks, TN_DEBUG, "%s: among its neighbours, %s",
               tn_step_title(s->menus[i]->step, r->symbols),
               s->menus[i]->routines.items[c->choices[i]]->candidate.label);
    }
}

static void run_search(tn_arena *arena, void *argument) {
    search *s = argument;
    const tn_rehearsal *r = s->rehearsal;
    tn_steps steps = {0};
    for (int i = 0; i < r->parts.count; i++) TN_PUSH(arena, steps, r->parts.items[i].menu->step);
    s->lineup = TN_NEW(arena, tn_routine *, steps.count);
    s->scene = tn_stage_scene(arena, r->queue, steps, s->routines, r->symbols);
    if (!s->scene) {
        tn_log(s->device->base.hooks, TN_WARNING,
               "the GPU has too little memory left to tune %d steps together\n  the engine will "
               "try again when it is opened",
               steps.count);
        return;
    }

    // A scene that cannot run, or is far slower than was reckoned, keeps the choices made alone.
    cast alone = first_cast(arena, s, TN_PACE_PLAIN);
    if (alone.milliseconds > 1000 * r->seconds / LEAST_REPLAYS) return;
    cast paired = first_cast(arena, s, TN_PACE_PAIRED);
    double before = alone.milliseconds = time_cast(s, &alone);
    improve_pace(s, &alone);
    descend(s, &alone);
    descend(s, &paired);
    alone.milliseconds = time_cast(s, &alone);
    paired.milliseconds = time_cast(s, &paired);
    adopt(s, paired.milliseconds < alone.milliseconds ? &paired : &alone, before);
}

bool tn_rehearse(tn_arena *arena, tn_rehearsal *rehearsal, tn_routines *built) {
    search s = {.rehearsal = rehearsal,
                .device = rehearsal->queue->device,
                .menus = TN_NEW(arena, tn_menu *, rehearsal->roles.count),
                .step_counts = TN_NEW(arena, int, rehearsal->roles.count)};
    for (int i = 0; i < rehearsal->parts.count; i++) {
        tn_part part = rehearsal->parts.items[i];
        if (!s.step_counts[part.role]++) s.menus[part.role] = part.menu;
    }
    for (int i = 0; i < rehearsal->parts.count; i++) {
        tn_part part = rehearsal->parts.items[i];
        for (int k = 0; k <= part.menu->routines.count; k++) {
            if (!is_contender(&s, part.role, k)) continue;
            tn_routine *routine = tn_routine_at(s.device, part.menu, k);
            TN_PUSH(arena, s.routines, routine);
            if (routine->readiness == TN_UNTRIED) TN_PUSH(arena, *built, routine);
        }
    }
    tn_build_routines(s.device, s.routines, s.menus[0]->hints);
    tn_check(tn_with_arena(run_search, &s));
    return s.scene != NULL;
}
