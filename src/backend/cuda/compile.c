// Chooses each step's routines. Steps whose candidates and sizes are alike form a group, which
// makes one choice for each size that it is timed at: the stored one, else the fastest, else the
// first that can be built.
#include <string.h>

#include "backend/cuda/order.h"
#include "backend/cuda/routine.h"

static void map_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_arena *arena = step->outputs.items[0]->ir->arena;
    tn_kernel kernel = tn_cuda_map_kernel(gpu, step);
    tn_candidate candidate = {.label = kernel.name};
    TN_PUSH(arena, candidate.kernels, kernel);
    TN_PUSH(arena, *candidates, candidate);
}

static void scatter_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    if (gpu->deterministic && tn_scatter_needs_order(step))
        tn_cuda_ordered_scatter_candidates(gpu, step, candidates);
    else
        map_candidates(gpu, step, candidates);
}

static void conv_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    (step->node->panel ? tn_cuda_depthwise_candidates : tn_cuda_matmul_candidates)(gpu, step,
                                                                                   candidates);
}

static tn_generator *const generators[TN_READ_NODE] = {
    [TN_MAP_NODE] = map_candidates,
    [TN_SCATTER_NODE] = scatter_candidates,
    [TN_MATMUL_NODE] = tn_cuda_matmul_candidates,
    [TN_CONV_NODE] = conv_candidates,
    [TN_ATTENTION_NODE] = tn_cuda_attention_candidates,
    [TN_SCAN_NODE] = tn_cuda_scan_candidates,
    [TN_SORT_NODE] = tn_cuda_sort_candidates,
    [TN_COMPACT_NODE] = tn_cuda_compact_candidates,
    [TN_SUPPRESS_NODE] = tn_cuda_suppress_candidates,
};

// One step's routines, likeliest first.
typedef struct menu {
    tn_step *step;
    tn_routines routines;
    tn_routine *definition; // the step as a map, once it is needed
} menu;

typedef struct group {
    tn_hash key;
    TN_VECTOR(menu *) menus; // the first stands for all
    tn_sizes sizes;
    int choices[TN_MOST_SIZES]; // indices into the routines, whose count means the definition
    bool open;                  // the choices are to be made by timing
} group;

typedef struct compilation {
    tn_cuda_device *device;
    tn_ir *ir;
    tn_steps steps;
    tn_arena *arena;
    int64_t *hints;
    bool tunes;
    TN_VECTOR(group *) groups;
    tn_table groups_by_key;
    tn_routines wanted; // for the next batch
    tn_routines built;
} compilation;

static bool is_product(const tn_step *step) {
    return step->primitive == TN_MATMUL_NODE || step->primitive == TN_CONV_NODE;
}

static bool has_definition(const tn_step *step) {
    return is_product(step) || step->primitive == TN_ATTENTION_NODE;
}

static tn_routine *definition_of(compilation *c, menu *m) {
    if (!m->definition && has_definition(m->step)) {
        tn_candidates candidates = {0};
        map_candidates(&c->device->gpu, tn_step_as_map(m->step), &candidates);
        candidates.items[0].label = "plain loops";
        m->definition = tn_new_routine(c->device, m->step, candidates.items[0], c->hints);
    }
    return m->definition;
}

// NULL past the last resort.
static tn_routine *routine_at(compilation *c, menu *m, int index) {
    if (index < m->routines.count) return m->routines.items[index];
    return index == m->routines.count ? definition_of(c, m) : NULL;
}

// ---- Menus and groups ----

// Keeps the candidates whose labels do, or do not, hold a setting's text, if at least `least`
// remain.
static void filter(tn_candidates *candidates, const char *setting, bool holding, int least) {
    const char *text = tn_cuda_setting(setting);
    int kept = 0;
    for (int i = 0; text && i < candidates->count; i++)
        if ((strstr(candidates->items[i].label, text) != NULL) == holding)
            candidates->items[kept++] = candidates->items[i];
    if (text && kept >= least) candidates->count = kept;
}

static menu *make_menu(compilation *c, tn_step *step) {
    tn_generator *generate =
        tn_runs_on_device(step->primitive) ? generators[step->primitive] : NULL;
    if (!generate) {
        tn_error(TN_UNSUPPORTED, "the cuda device has no kernel for a %s step",
                 tn_primitive_name(step->primitive));
        if (step->node) tn_note_origin(step->node->origin);
        tn_reraise(TN_UNSUPPORTED);
    }
    tn_candidates candidates = {0};
    generate(&c->device->gpu, step, &candidates);
    if (is_product(step)) tn_library_candidates(c->device, step, &candidates);
    filter(&candidates, "TENON_CUDA_SKIP", false, !has_definition(step));
    filter(&candidates, "TENON_CUDA_ONLY", true, 1);
    TN_ASSERT(candidates.count || has_definition(step));

    menu *m = TN_NEW(c->arena, menu, 1);
    m->step = step;
    for (int i = 0; i < candidates.count; i++)
        TN_PUSH(c->arena, m->routines,
                tn_new_routine(c->device, step, candidates.items[i], c->hints));
    if (!candidates.count) definition_of(c, m);
    return m;
}

static tn_hash hash_size(const compilation *c, tn_hash key, tn_dim x) {
    return tn_hash_integer(key, x ? tn_evaluate_size(x, c->hints) : -1);
}

static tn_hash hash_routine(const compilation *c, tn_hash key, const tn_routine *routine) {
    key = tn_hash_string(key, routine->candidate.label);
    for (int i = 0; i < routine->candidate.kernels.count; i++) {
        const tn_linked_kernel *linked = &routine->kernels[i];
        key = tn_hash_bytes(key, &linked->module->key, sizeof(tn_hash));
        for (int axis = 0; axis < 3; axis++) key = hash_size(c, key, linked->kernel->grid[axis]);
    }
    if (!routine->candidate.library) return key;
    key = tn_hash_integer(key, tn_library_version(routine->candidate.library->library));
    return tn_hash_bytes(key, &routine->call.problem, sizeof(tn_problem));
}

// All that a timing depends on.
static tn_hash hash_menu(const compilation *c, const menu *m) {
    const tn_cuda_device *device = c->device;
    const tn_step *step = m->step;
    const int64_t settings[] = {device->overlaps, device->gpu.deterministic,
                                device->base.build->precision == TN_PRECISION_TF32,
                                step->outputs.items[0]->fixed};
    tn_hash key = tn_hash_string((tn_hash){0}, device->base.name);
    key = tn_hash_bytes(key, settings, sizeof(settings));
    for (int i = 0; i < step->domain.rank; i++) key = hash_size(c, key, step->domain.at[i]);
    key = hash_size(c, hash_size(c, key, step->depth), step->width);
    for (int i = 0; i < m->routines.count; i++) key = hash_routine(c, key, m->routines.items[i]);
    return m->definition ? hash_routine(c, key, m->definition) : key;
}

static void join_group(compilation *c, menu *m) {
    tn_hash key = hash_menu(c, m);
    group *g = tn_table_get(&c->groups_by_key, &key, sizeof(key));
    if (!g) {
        g = TN_NEW(c->arena, group, 1);
        g->key = key;
        g->sizes = (tn_sizes){1, {c->hints}};
        tn_table_set(&c->groups_by_key, &key, sizeof(key), g);
        TN_PUSH(c->arena, c->groups, g);
    }
    TN_PUSH(c->arena, g->menus, m);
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

// What runs only once, when the engine is built, is not worth timing.
static bool is_worth_timing(const compilation *c, const menu *m) {
    return c->tunes && m->routines.count > 1 && !m->step->outputs.items[0]->fixed &&
           tn_step_volume(m->step, c->hints) > 0;
}

static void forgo_tuning(compilation *c) {
    bool matters = false;
    for (int i = 0; i < c->groups.count; i++)
        matters |= is_worth_timing(c, c->groups.items[i]->menus.items[0]);
    if (matters)
        tn_log(c->device->base.hooks, TN_WARNING,
               "no input sizes were found that the model allows, so its kernels are not tuned\n"
               "  give the inputs' shapes to tune them");
    c->tunes = false;
}

static tn_hash key_at(const group *g, int size) {
    double volume = tn_step_volume(g->menus.items[0]->step, g->sizes.symbols[size]);
    return tn_hash_bytes(g->key, &volume, sizeof(volume));
}

// A stored choice is the routine's label. Returns -1 if there is none.
static int recall_choice(const compilation *c, const group *g, int size) {
    tn_bytes stored = tn_store_get(c->device->base.store, TN_BLOB_TUNING, key_at(g, size));
    const tn_routines *routines = &g->menus.items[0]->routines;
    for (int i = 0; stored.data && i < routines->count; i++) {
        const char *label = routines->items[i]->candidate.label;
        if (strlen(label) == stored.size && memcmp(label, stored.data, stored.size) == 0) return i;
    }
    return -1;
}

static void store_choice(const compilation *c, const group *g, int size) {
    const char *label = g->menus.items[0]->routines.items[g->choices[size]]->candidate.label;
    tn_store_put(
        c->device->base.store,
        (tn_blob){TN_BLOB_TUNING, key_at(g, size), {(const uint8_t *)label, strlen(label)}});
}

// Past this many operations, the definition would take most of a second. Attention's repeats work.
static bool can_check(const menu *m, const int64_t *symbols) {
    return tn_step_operations(m->step, symbols) <= (is_product(m->step) ? 1e11 : 5e9);
}

static void open_choices(compilation *c, group *g) {
    menu *m = g->menus.items[0];
    g->open = true;
    memset(g->choices, 0, sizeof(g->choices));
    for (int i = 0; i < m->routines.count; i++) want(c, m->routines.items[i]);
    if (can_check(m, c->hints)) want(c, definition_of(c, m));
}

static void want_choices(compilation *c, const group *g, menu *m) {
    for (int size = 0; size < g->sizes.count; size++) want(c, routine_at(c, m, g->choices[size]));
}

static void build_first_choices(compilation *c) {
    for (int i = 0; i < c->groups.count; i++) {
        group *g = c->groups.items[i];
        menu *m = g->menus.items[0];
        if (is_worth_timing(c, m)) {
            g->sizes = tn_sizes_to_time(c->arena, c->device, m->step, c->hints);
            for (int size = 0; size < g->sizes.count && !g->open; size++)
                if ((g->choices[size] = recall_choice(c, g, size)) < 0) open_choices(c, g);
        }
        want_choices(c, g, m);
    }
    build_wanted(c);
    for (int i = 0; i < c->groups.count; i++) {
        group *g = c->groups.items[i];
        menu *m = g->menus.items[0];
        for (int size = 0; is_worth_timing(c, m) && size < g->sizes.count && !g->open; size++)
            if (m->routines.items[g->choices[size]]->readiness != TN_READY) open_choices(c, g);
    }
    build_wanted(c);
}

// Away from the hints a library makes its own choice, so its ranks are alike. Convolutions take
// long to plan, so there it runs again only if it won.
static bool competes(const group *g, int index, int size) {
    const tn_routine *routine = g->menus.items[0]->routines.items[index];
    const tn_library_call *call = routine->candidate.library;
    if (routine->readiness != TN_READY) return false;
    if (size == 0 || !call || index == g->choices[0]) return true;
    return call->rank == 0 && routine->step->primitive == TN_MATMUL_NODE;
}

// False if nothing could be timed.
static bool time_size(compilation *c, tn_cuda_queue *queue, group *g, int size) {
    const menu *m = g->menus.items[0];
    const int64_t *symbols = g->sizes.symbols[size];
    tn_routines field = {0};
    for (int i = 0; i < m->routines.count; i++)
        if (competes(g, i, size)) TN_PUSH(c->arena, field, m->routines.items[i]);
    g->choices[size] = g->choices[0];
    if (size > 0 && field.count == 1) return true;
    bool checks = m->definition && can_check(m, symbols) &&
                  tn_step_volume(m->step, symbols) <= tn_step_volume(m->step, c->hints);
    const tn_routine *fastest =
        tn_fastest_routine(queue, field, checks ? m->definition : NULL, symbols);
    for (int i = 0; i < m->routines.count; i++)
        if (m->routines.items[i] == fastest) g->choices[size] = i;
    return fastest != NULL;
}

// Moves each choice on past the routines that were dropped.
static void skip_dropped(compilation *c, group *g) {
    menu *m = g->menus.items[0];
    for (int size = 0; size < g->sizes.count; size++) {
        int *choice = &g->choices[size];
        if (routine_at(c, m, *choice)->readiness != TN_DROPPED) continue;
        for (*choice = 0; routine_at(c, m, *choice)->readiness == TN_DROPPED; ++*choice)
            if (!routine_at(c, m, *choice + 1)) fail(routine_at(c, m, *choice));
    }
}

static void time_group(compilation *c, tn_cuda_queue *queue, group *g) {
    const menu *m = g->menus.items[0];
    if (!time_size(c, queue, g, 0)) return;
    for (int size = 1; size < g->sizes.count; size++) time_size(c, queue, g, size);
    skip_dropped(c, g);
    // What won for want of a compiler must not outlast that want.
    for (int i = 0; i < m->routines.count; i++)
        if (m->routines.items[i]->failure == TN_UNAVAILABLE) return;
    for (int size = 0; size < g->sizes.count; size++)
        if (g->choices[size] < m->routines.count) store_choice(c, g, size);
}

static void time_groups(compilation *c) {
    int total = 0, done = 0;
    for (int i = 0; i < c->groups.count; i++) total += c->groups.items[i]->open;
    if (!total || c->device->base.absent) return;
    tn_cuda_queue *queue = (tn_cuda_queue *)tn_cuda_open_queue(c->arena, &c->device->base);
    queue->base.stream = queue->own_stream;
    for (int i = 0; i < c->groups.count; i++) {
        if (!c->groups.items[i]->open) continue;
        tn_progress(c->device->base.hooks, "tuning", done++, total);
        time_group(c, queue, c->groups.items[i]);
    }
    tn_progress(c->device->base.hooks, "tuning", total, total);
}

static void settle_choices(compilation *c) {
    do {
        for (int i = 0; i < c->groups.count; i++) {
            skip_dropped(c, c->groups.items[i]);
            want_choices(c, c->groups.items[i], c->groups.items[i]->menus.items[0]);
        }
    } while (build_wanted(c));
}

// ---- Applying the choices ----

static void set_dispatch(compilation *c, const group *g, menu *m) {
    tn_dispatch *dispatch = TN_NEW(c->ir->arena, tn_dispatch, 1);
    dispatch->count = g->sizes.count;
    want_choices(c, g, m);
    for (int size = 0; size < g->sizes.count; size++) {
        tn_routine *routine = dispatch->routines[size] = routine_at(c, m, g->choices[size]);
        TN_ASSERT(routine);
        dispatch->volumes[size] = tn_step_volume(g->menus.items[0]->step, g->sizes.symbols[size]);
        if (!routine->call.problem.varies) continue;
        routine->fallback = definition_of(c, m);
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
        const tn_dispatch *dispatch = step->code;
        step->workspace = NULL;
        for (int size = 0; size < dispatch->count; size++) {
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

    double started = tn_seconds();
    for (int i = 0; i < c->steps.count; i++) join_group(c, make_menu(c, c->steps.items[i]));
    if (!has_sizes) forgo_tuning(c);
    double printed = tn_seconds();
    build_first_choices(c);
    double built = tn_seconds();
    time_groups(c);
    settle_choices(c);
    apply_choices(c);
    drop_losers(c);
    tn_log(c->device->base.hooks, TN_DEBUG,
           "%d steps of %d kinds: %.2f s to print, %.2f s to compile, %.2f s to tune",
           c->steps.count, c->groups.count, printed - started, built - printed,
           tn_seconds() - built);
}

void tn_cuda_compile(tn_device *device, tn_ir *ir, tn_steps steps) {
    tn_check(tn_with_arena(compile, &(compilation){(tn_cuda_device *)device, ir, .steps = steps}));
}
