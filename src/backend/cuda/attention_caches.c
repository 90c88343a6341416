// Many queries repay a 16-bit copy of a cache, which the fastest kernels need. It lies in
// the workspace of the candidates that make it.
#include "backend/cuda/attention.h"
#include "ir/tensor.h"
#include "schedule/steps.h"

static void widen(const tn_gpu *gpu, const tn_step *step, int side, tn_widened *wide) {
    tn_ir *ir = step->depth->ir;
    tn_dim heads = tn_size(ir, tn_heads_that_share(step)), width = side ? step->width : step->depth;
    tn_dims shape = TN_DIMS(tn_distinct_heads(step, side), step->domain.at[2], width),
            at = tn_axes(shape);
    tn_value *copy = tn_new_value(ir, tn_attention_storage(step), shape);
    tn_step *map = TN_NEW(ir->arena, tn_step, 1);
    *map = (tn_step){TN_MAP_NODE, step->node, .reads = step->reads, .wide = step->wide};
    TN_PUSH(ir->arena, map->outputs, copy);
    tn_dims index = tn_dims_set(at, 0, tn_multiply(at.at[0], heads));
    tn_set_domain(map, shape, tn_attended_element(step, side, index), NULL);
    wide->copies[wide->count] = copy;
    wide->kernels[wide->count++] = tn_cuda_map_kernel(gpu, map);

    tn_dim stack = tn_remainder(tn_quotient(tn_axis(0, step->domain.at[0]), heads), shape.at[0]);
    wide->step->views[1 + side] =
        (tn_view){copy, tn_multiply(stack, tn_span(ir, shape, 1, 3)), {width, tn_size(ir, 1)}};
}

tn_widened tn_widen_caches(const tn_gpu *gpu, const tn_step *step) {
    tn_arena *arena = step->depth->ir->arena;
    tn_widened wide = {.step = TN_COPY(arena, tn_step, step, 1)};
    tn_node *node = TN_COPY(arena, tn_node, step->node, 1);
    wide.step->node = node;
    for (int side = 0; side < 2; side++) {
        if (node->caches[side].bits) widen(gpu, step, side, &wide);
        node->caches[side] = (tn_stored_cache){0};
    }
    return wide;
}

void tn_lead_with_copies(const tn_widened *wide, tn_candidate *candidate) {
    if (!wide->count) return;
    tn_ir *ir = wide->step->depth->ir;
    tn_candidate led = {.label = tn_format(ir->arena, "%s, on a 16-bit copy", candidate->label)};
    led.temporaries.bytes = candidate->workspace ? candidate->workspace : tn_size(ir, 0);
    for (int i = 0; i < wide->count; i++) {
        tn_add_temporary(&led.temporaries, wide->copies[i]);
        TN_PUSH(ir->arena, led.kernels, wide->kernels[i]);
    }
    TN_PUSH(ir->arena, led.kernels, candidate->kernels.items[0]);
    led.workspace = led.temporaries.bytes;
    *candidate = led;
}
