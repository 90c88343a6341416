// Chooses each group's routines: the stored ones, else the fastest, else the first that can be
// built. Where steps are short, their ensemble then chooses again.
#include <math.h>
#include <string.h>

#include "backend/cuda/course.h"
#include "backend/cuda/ensemble.h"

typedef struct compilation {
    tn_cuda_device *device;
    tn_ir *ir;
    tn_steps steps;
    tn_arena *arena;
    int64_t *hints;
    bool tunes;
    TN_VECTOR(tn_group *) groups;
    tn_table groups_by_key;
    tn_ensemble ensemble;
    tn_routines wanted; // for the next batch
    tn_routines built;
} compilation;

// What runs only once, when the engine is built, is not worth timing.
static bool is_worth_timing(const compilation *c, const tn_menu *m) {
    return c->tunes && m->routines.count > 1 && !m->step->outputs.items[0]->fixed &&
           tn_step_volume(m->step, c->hints) > 0;
}

static tn_group *join_group(compilation *c, tn_menu *m) {
    tn_hash key = tn_hash_menu(c->device, m);
    tn_group *g = tn_table_get(&c->groups_by_key, &key, sizeof(key));
    if (!g) {
        g = TN_NEW(c->arena, tn_group, 1);
        g->key = key;
        g->worth_timing = is_worth_timing(c, m);
        g->sizes = (tn_sizes){1, {c->hints}};
        tn_table_set(&c->groups_by_key, &key, sizeof(key), g);
        TN_PUSH(c->arena, c->groups, g);
    }
    TN_PUSH(c->arena, g->menus, m);
    return g;
}

static void add_step(compilation *c, tn_step *step) {
    tn_menu *m = tn_make_menu(c->arena, c->device, step, c->hints);
    tn_group *g = join_group(c, m);
    if (!step->is_shortcut) tn_offer_step(&c->ensemble, g, m);
}

// ---- Choosing ----

static void want(compilation *c, tn_routine *routine) {
    if (!routine || routine->readiness != TN_UNTRIED) return;
    TN_PUSH(c->arena, c->wanted, routine);
    TN_PUSH(c->arena, c->built, routine);
}

// False if nothing was wanted.
static bool build_wanted(compilation *c) {
    tn_routines wanted = c->wanted;
    c->wanted = (tn_routines){0};
    tn_build_routines(c->device, wanted, c->hints);
    return wanted.count > 0;
}

static _Noreturn void fail(const tn_routine *routine) {
    tn_error(routine->failure, "%s", routine->reason);
    if (routine->step->node) tn_note_origin(routine->step->node->origin);
    tn_reraise(routine->failure);
}

static void forgo_tuning(compilation *c) {
    bool matters = false;
    for (int i = 0; i < c->groups.count; i++) {
        matters |= c->groups.items[i]->worth_timing;
        c->groups.items[i]->worth_timing = false;
    }
    if (matters)
        tn_log(c->device->base.hooks, TN_WARNING,
               "no input sizes were found that the model allows, so its kernels are not tuned\n"
               "  give the inputs' shapes to tune them");
}

// Past this many operations, the definition would take most of a second. Attention's repeats work.
static bool can_check(const tn_menu *m, const int64_t *symbols) {
    return tn_step_operations(m->step, symbols) <= (tn_is_product(m->step) ? 1e11 : 5e9);
}

static void open_choices(compilation *c, tn_group *g) {
    tn_menu *m = g->menus.items[0];
    g->open = true;
    memset(g->choices, 0, sizeof(g->choices));
    for (int i = 0; i < m->routines.count; i++) want(c, m->routines.items[i]);
    if (can_check(m, c->hints)) want(c, tn_definition_of(c->device, m));
}

static void want_choices(compilation *c, const tn_group *g, tn_menu *m) {
    for (int size = 0; size < g->sizes.count; size++)
        want(c, tn_routine_at(c->device, m, g->choices[size]));
}

static void build_first_choices(compilation *c) {
    for (int i = 0; i < c->groups.count; i++) {
        tn_group *g = c->groups.items[i];
        tn_menu *m = g->menus.items[0];
        if (g->worth_timing) {
            g->sizes = tn_sizes_to_time(c->arena, c->device, m->step, c->hints);
            if (g->open || !tn_recall_choices(c->device, g)) open_choices(c, g);
        }
        want_choices(c, g, m);
    }
    build_wanted(c);
    for (int i = 0; i < c->groups.count; i++) {
        tn_group *g = c->groups.items[i];
        tn_menu *m = g->menus.items[0];
        for (int size = 0; g->worth_timing && size < g->sizes.count && !g->open; size++)
            if (m->routines.items[g->choices[size]]->readiness != TN_READY) open_choices(c, g);
    }
    build_wanted(c);
}

// The choice at the largest size serves all that are larger still.
static bool suits_rows(const tn_group *g, const tn_routine *routine, int size) {
    int64_t least = routine->candidate.least_rows, most = routine->candidate.most_rows;
    if (!least && (!most || routine->step->domain.at[1]->high <= most)) return true;
    tn_rungs rungs = tn_rungs_of(routine->step, &g->sizes);
    int64_t rows = tn_evaluate_size(routine->step->domain.at[1], g->sizes.symbols[size]);
    return least ? rows >= least : size != tn_top_rung(&rungs) && rows <= most;
}

// Away from the hints a library makes its own choice, so its ranks are alike. Convolutions take
// long to plan, so there it runs again only if it won.
static bool competes(const tn_group *g, int index, int size) {
    const tn_routine *routine = g->menus.items[0]->routines.items[index];
    const tn_library_call *call = routine->candidate.library;
    if (routine->readiness != TN_READY) return false;
    if (index > 0 && !suits_rows(g, routine, size)) return false;
    if (size == 0 || !call || index == g->choices[0]) return true;
    return call->rank == 0 && routine->step->primitive == TN_MATMUL_NODE;
}

// False if nothing could be timed.
static bool time_size(compilation *c, tn_cuda_queue *queue, tn_group *g, int size) {
    const tn_menu *m = g->menus.items[0];
    const int64_t *symbols = g->sizes.symbols[size];
    tn_routines field = {0};
    for (int i = 0; i < m->routines.count; i++)
        if (competes(g, i, size)) TN_PUSH(c->arena, field, m->routines.items[i]);
    g->choices[size] = competes(g, g->choices[0], size) ? g->choices[0] : 0;
    if (size > 0 && field.count == 1) return true;
    bool checks = m->definition && can_check(m, symbols) &&
                  tn_step_volume(m->step, symbols) <= tn_step_volume(m->step, c->hints);
    double *timed = TN_NEW(c->arena, double, field.count);
    const tn_routine *fastest =
        tn_fastest_routine(queue, field, checks ? m->definition : NULL, symbols, timed);
    if (!fastest) return false;
    double *all = g->milliseconds[size] = TN_NEW(c->arena, double, m->routines.count);
    for (int i = 0, k = 0; i < m->routines.count; i++) {
        all[i] = k < field.count && m->routines.items[i] == field.items[k] ? timed[k++] : INFINITY;
        if (m->routines.items[i] == fastest) g->choices[size] = i;
    }
    return true;
}

// Moves each choice on past the routines that were dropped.
static void skip_dropped(compilation *c, tn_group *g) {
    tn_menu *m = g->menus.items[0];
    for (int size = 0; size < g->sizes.count; size++) {
        int *choice = &g->choices[size];
        if (tn_routine_at(c->device, m, *choice)->readiness != TN_DROPPED) continue;
        for (*choice = 0; tn_routine_at(c->device, m, *choice)->readiness == TN_DROPPED; ++*choice)
            if (!tn_routine_at(c->device, m, *choice + 1))
                fail(tn_routine_at(c->device, m, *choice));
    }
}

static void time_group(compilation *c, tn_cuda_queue *queue, tn_group *g) {
    if (!time_size(c, queue, g, 0)) return;
    for (int size = 1; size < g->sizes.count; size++) time_size(c, queue, g, size);
    skip_dropped(c, g);
    tn_store_choices(c->device, g);
}

static void settle_choices(compilation *c) {
    do {
        for (int i = 0; i < c->groups.count; i++) {
            skip_dropped(c, c->groups.items[i]);
            want_choices(c, c->groups.items[i], c->groups.items[i]->menus.items[0]);
        }
    } while (build_wanted(c));
}

static void time_groups(compilation *c) {
    int total = c->ensemble.open, done = 0;
    for (int i = 0; i < c->groups.count; i++) total += c->groups.items[i]->open;
    if (!total || c->device->base.absent) return;
    tn_cuda_queue *queue = (tn_cuda_queue *)tn_cuda_open_queue(c->arena, &c->device->base);
    queue->base.stream = queue->own_stream;
    for (int i = 0; i < c->groups.count; i++) {
        if (!c->groups.items[i]->open) continue;
        tn_progress(c->device->base.hooks, "tuning", done++, total);
        time_group(c, queue, c->groups.items[i]);
    }
    if (c->ensemble.open) {
        tn_progress(c->device->base.hooks, "tuning", done, total);
        settle_choices(c);
        tn_rehearse_ensemble(&c->ensemble, queue, &c->built);
    }
    tn_progress(c->device->base.hooks, "tuning", total, total);
}

// ---- Applying the choices ----

static void set_dispatch(compilation *c, const tn_group *g, tn_menu *m) {
    tn_dispatch *dispatch = TN_NEW(c->ir->arena, tn_dispatch, 1);
    dispatch->rungs = tn_rungs_of(g->menus.items[0]->step, &g->sizes);
    dispatch->pacing = c->ensemble.pacing;
    want_choices(c, g, m);
    for (int size = 0; size < g->sizes.count; size++) {
        tn_routine *routine = dispatch->routines[size] =
            tn_routine_at(c->device, m, g->choices[size]);
        TN_ASSERT(routine);
        if (!routine->call.problem.varies) continue;
        routine->fallback = tn_definition_of(c->device, m);
        want(c, routine->fallback);
    }
    m->step->code = dispatch;
    m->step->label = dispatch->routines[0]->candidate.label;
    if (m == g->menus.items[0] && !g->open && m->step->primitive != TN_MAP_NODE)
        tn_log(c->device->base.hooks, TN_DEBUG, "%s: %s, untimed", tn_step_title(m->step, NULL),
               m->step->label);
}

static void keep(tn_routine *routine) {
    if (routine->readiness != TN_READY) fail(routine);
    routine->kept = true;
    for (int i = 0; i < routine->candidate.kernels.count; i++)
        routine->kernels[i].module->kept = true;
}

static void apply_choices(compilation *c) {
    for (int i = 0; i < c->groups.count; i++)
        for (int k = 0; k < c->groups.items[i]->menus.count; k++)
            set_dispatch(c, c->groups.items[i], c->groups.items[i]->menus.items[k]);
    build_wanted(c);
    for (int i = 0; i < c->steps.count; i++) {
        tn_step *step = c->steps.items[i];
        tn_dispatch *dispatch = (tn_dispatch *)step->code;
        dispatch->next_weights = tn_weights_after(c->steps, i);
        step->workspace = NULL;
        for (int size = 0; size < dispatch->rungs.count; size++) {
            tn_routine *routine = dispatch->routines[size];
            keep(routine);
            if (routine->fallback) keep(routine->fallback);
            tn_dim bytes = tn_routine_workspace(routine);
            if (bytes) step->workspace = step->workspace ? tn_max(step->workspace, bytes) : bytes;
        }
    }
}

// With no GPU every candidate stays in the engine, so that loading it can tune without a compiler.
static void drop_losers(compilation *c) {
    for (int i = 0; i < c->built.count && !c->device->base.absent; i++) {
        tn_routine *routine = c->built.items[i];
        if (routine->kept) continue;
        tn_release_plan(routine->call.plan);
        routine->call.plan = NULL;
        for (int k = 0; k < routine->candidate.kernels.count; k++)
            tn_drop_module(c->device, routine->kernels[k].module);
    }
}

static void compile(tn_arena *arena, void *argument) {
    compilation *c = argument;
    c->arena = c->groups_by_key.arena = arena;
    const char *tune = tn_cuda_setting("TENON_CUDA_TUNE");
    c->tunes = !c->device->base.build->unoptimized && !(tune && strcmp(tune, "0") == 0);
    c->hints = TN_NEW(arena, int64_t, c->ir->symbols.count);
    for (int i = 0; i < c->ir->symbols.count; i++) c->hints[i] = c->ir->symbols.items[i]->hint;
    bool has_sizes = tn_mend_hints(arena, c->ir, c->hints);

    c->ensemble = (tn_ensemble){arena, c->device, .hints = c->hints};
    double started = tn_seconds();
    for (int i = 0; i < c->steps.count; i++) add_step(c, c->steps.items[i]);
    if (!has_sizes) forgo_tuning(c);
    tn_plan_ensemble(&c->ensemble);
    double printed = tn_seconds();
    build_first_choices(c);
    double built = tn_seconds();
    time_groups(c);
    settle_choices(c);
    apply_choices(c);
    tn_set_courses(arena, c->steps, c->hints);
    drop_losers(c);
    tn_log(c->device->base.hooks, TN_DEBUG,
           "%d steps of %d kinds: %.2f s to print, %.2f s to compile, %.2f s to tune",
           c->steps.count, c->groups.count, printed - started, built - printed,
           tn_seconds() - built);
}

void tn_cuda_compile(tn_device *device, tn_ir *ir, tn_steps steps) {
    tn_check(tn_with_arena(compile, &(compilation){(tn_cuda_device *)device, ir, .steps = steps}));
}
