// Gathers a step's candidates from the generators and the libraries.
#include "backend/cuda/menu.h"

#include <string.h>

#include "backend/cuda/order.h"
#include "backend/cuda/recurrence.h"
#include "backend/cuda/regimes.h"
#include "backend/cuda/sample.h"

// Only a map whose sizes are all known is timed.
static void map_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    if (!step->members.count && !tn_has_regimes(step) && tn_can_invent_operands(step)) {
        tn_cuda_map_candidates(gpu, step, candidates);
        return;
    }
    tn_generator *generate =
        step->members.count ? tn_cuda_bundle_candidates : tn_cuda_map_candidates;
    TN_PUSH(step->outputs.items[0]->ir->arena, *candidates,
            tn_for_every_regime(gpu, step, generate));
}

static void scatter_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    if (gpu->deterministic && !step->is_shortcut && tn_scatter_needs_order(step))
        tn_cuda_ordered_scatter_candidates(gpu, step, candidates);
    else
        tn_cuda_map_candidates(gpu, step, candidates);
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
    [TN_RECURRENCE_NODE] = tn_cuda_recurrence_candidates,
    [TN_SCAN_NODE] = tn_cuda_scan_candidates,
    [TN_SORT_NODE] = tn_cuda_sort_candidates,
    [TN_COMPACT_NODE] = tn_cuda_compact_candidates,
    [TN_SUPPRESS_NODE] = tn_cuda_suppress_candidates,
};

// Libraries, and some templates, leave a product's byproduct to a kernel of its own.
static tn_candidate with_byproduct(const tn_gpu *gpu, const tn_step *step, tn_candidate candidate) {
    if (!step->byproduct || !tn_is_product(step)) return candidate;
    for (int i = 0; i < candidate.kernels.count; i++)
        if (candidate.kernels.items[i].writes_byproduct) return candidate;
    TN_PUSH(step->byproduct->ir->arena, candidate.kernels,
            tn_cuda_map_kernel(gpu, tn_byproduct_as_map(step)));
    return candidate;
}

static bool has_definition(const tn_step *step) {
    return tn_is_product(step) || step->primitive == TN_ATTENTION_NODE;
}

tn_routine *tn_definition_of(tn_cuda_device *device, tn_menu *menu) {
    if (!menu->definition && has_definition(menu->step)) {
        tn_candidates candidates = {0};
        tn_cuda_map_candidates(&device->gpu, tn_step_as_map(menu->step), &candidates);
        candidates.items[0].label = "plain loops";
        menu->definition = tn_new_routine(
            device, menu->step, with_byproduct(&device->gpu, menu->step, candidates.items[0]),
            menu->hints);
    }
    return menu->definition;
}

tn_routine *tn_routine_at(tn_cuda_device *device, tn_menu *menu, int index) {
    if (index < menu->routines.count) return menu->routines.items[index];
    return index == menu->routines.count ? tn_definition_of(device, menu) : NULL;
}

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

tn_menu *tn_make_menu(tn_arena *arena, tn_cuda_device *device, tn_step *step,
                      const int64_t *hints) {
    tn_generator *generate =
        tn_runs_on_device(step->primitive) ? generators[step->primitive] : NULL;
    if (!generate) {
        tn_error(TN_UNSUPPORTED, "the cuda device has no kernel for a %s step",
                 tn_primitive_name(step->primitive));
        if (step->node) tn_note_origin(step->node->origin);
        tn_reraise(TN_UNSUPPORTED);
    }
    tn_candidates candidates = {0};
    generate(&device->gpu, step, &candidates);
    if (tn_is_product(step)) tn_library_candidates(device, step, &candidates);
    tn_cuda_streaming_candidates(&device->gpu, step, &candidates);
    filter(&candidates, "TENON_CUDA_SKIP", false, !has_definition(step));
    filter(&candidates, "TENON_CUDA_ONLY", true, 1);
    TN_ASSERT(candidates.count || has_definition(step));

    tn_menu *menu = TN_NEW(arena, tn_menu, 1);
    menu->step = step;
    menu->hints = hints;
    for (int i = 0; i < candidates.count; i++)
        TN_PUSH(arena, menu->routines,
                tn_new_routine(device, step,
                               with_byproduct(&device->gpu, step, candidates.items[i]),
                               menu->hints));
    if (!candidates.count) tn_definition_of(device, menu);
    return menu;
}

static tn_hash hash_size(const tn_menu *menu, tn_hash key, tn_dim x) {
    return tn_hash_integer(key, x ? tn_evaluate_size(x, menu->hints) : -1);
}

static tn_hash hash_routine(const tn_menu *menu, tn_hash key, const tn_routine *routine) {
    key = tn_hash_string(key, routine->candidate.label);
    for (int i = 0; i < routine->candidate.kernels.count; i++) {
        const tn_linked_kernel *linked = &routine->kernels[i];
        key = tn_hash_bytes(key, &linked->module->key, sizeof(tn_hash));
        for (int axis = 0; axis < 3; axis++) key = hash_size(menu, key, linked->kernel->grid[axis]);
    }
    if (!routine->candidate.library) return key;
    key = tn_hash_integer(key, tn_library_version(routine->candidate.library->library));
    return tn_hash_bytes(key, &routine->call.problem, sizeof(tn_problem));
}

// All that a timing depends on.
tn_hash tn_hash_menu(const tn_cuda_device *device, const tn_menu *menu) {
    const tn_step *step = menu->step;
    const int64_t settings[] = {device->overlaps, device->forced_pace, device->gpu.deterministic,
                                device->gpu.tf32, step->outputs.items[0]->fixed};
    tn_hash key = tn_hash_string((tn_hash){0}, device->base.name);
    key = tn_hash_bytes(key, settings, sizeof(settings));
    for (int i = 0; i < step->domain.rank; i++) key = hash_size(menu, key, step->domain.at[i]);
    key = hash_size(menu, hash_size(menu, key, step->depth), step->width);
    for (int i = 0; i < menu->routines.count; i++)
        key = hash_routine(menu, key, menu->routines.items[i]);
    return menu->definition ? hash_routine(menu, key, menu->definition) : key;
}
