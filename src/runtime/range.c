// An engine's declared range of shapes: the variants that cover it, and the most memory that any
// size in it takes.
#include <string.h>

#include "runtime/context.h"

static tn_request range_request(tn_arena *arena, const tn_engine *engine) {
    const tn_build_options *build = &engine->build;
    tn_request request = {
        .inputs = tn_named_shapes(arena, engine, build->max_shapes, build->max_shape_count),
        .least = tn_named_shapes(arena, engine, build->min_shapes, build->min_shape_count),
        .real = true};
    const tn_port *port = tn_open_port(engine, request.inputs);
    if (port || !request.inputs)
        tn_raise(TN_INVALID_ARGUMENT, "a sealed engine needs a greatest shape for input '%s'",
                 port ? port->name : "");
    if (!request.least)
        tn_raise(TN_INVALID_ARGUMENT,
                 "a sealed engine needs a least shape for each input of unknown rank");
    for (int i = 0; i < engine->network->graph.inputs.count; i++) {
        const tn_tensor *low = request.least[i].tensors, *high = request.inputs[i].tensors;
        bool ordered = low->rank == high->rank;
        for (int k = 0; ordered && k < low->rank; k++)
            ordered = (low->shape[k] < 0 ? 1 : low->shape[k]) <= high->shape[k];
        if (!ordered)
            tn_raise(TN_INVALID_ARGUMENT,
                     "the least shape of input '%s' is not within its greatest",
                     engine->network->graph.inputs.items[i].name);
    }
    request.most = request.inputs;
    return request;
}

// ---- Covering the range ----

// A variant is compiled at the greatest sizes, and its guards may leave out others: mostly a size
// of 1, which broadcasts or is squeezed. So the edges of the range are probed, and each that no
// variant serves gets its own.
typedef struct probe {
    tn_engine *engine;
    tn_request range;
    int input, axis; // that moves, with all of its name; an input of -1 moves every axis
    int step;        // from the least size; -1 for one below the greatest
} probe;

static bool moves(const probe *p, int input, int axis) {
    if (p->input < 0 || (input == p->input && axis == p->axis)) return true;
    const tn_port *ports = p->engine->network->graph.inputs.items;
    if (axis >= ports[input].rank || p->axis >= ports[p->input].rank) return false;
    const char *name = ports[input].axis_names[axis];
    return *name && !strcmp(name, ports[p->input].axis_names[p->axis]);
}

static void serve_probe(tn_arena *arena, void *argument) {
    const probe *p = argument;
    int count = p->engine->network->graph.inputs.count;
    tn_input_shape *inputs = TN_NEW(arena, tn_input_shape, count);
    for (int i = 0; i < count; i++) {
        tn_tensor *tensor = TN_COPY(arena, tn_tensor, p->range.most[i].tensors, 1);
        int64_t *shape = TN_COPY(arena, int64_t, tensor->shape, tensor->rank);
        for (int k = 0; k < tensor->rank; k++) {
            int64_t least = p->range.least[i].tensors->shape[k];
            if (least < 0) least = 1;
            if (least < shape[k] && moves(p, i, k))
                shape[k] = p->step < 0 ? shape[k] - 1 : least + p->step;
        }
        tensor->shape = shape;
        inputs[i] = (tn_input_shape){1, tensor};
    }
    for (const tn_variant *v = tn_newest_variant(p->engine); v; v = v->next)
        if (v->setting == p->range.setting &&
            tn_variant_serves(p->engine, v, inputs, TN_NEW(arena, int64_t, v->input_symbol_count)))
            return;
    tn_request request = p->range;
    request.inputs = inputs;
    tn_compile_variant(p->engine, &request);
}

static void try_probes(probe p) {
    for (p.step = -1; p.step <= 1; p.step++) {
        tn_status status = tn_with_arena(serve_probe, &p);
        // The model itself may refuse these sizes.
        if (status != TN_INVALID_MODEL && status != TN_INVALID_ARGUMENT) tn_check(status);
    }
}

void tn_compile_range(tn_arena *arena, tn_engine *engine, tn_setting setting) {
    tn_request range = range_request(arena, engine);
    range.setting = setting;
    const tn_variant *first = tn_compile_variant(engine, &range);
    if (!engine->build.sealed) return;
    if (!first->outputs)
        tn_raise(TN_UNSUPPORTED, "the model cannot be sealed, since its data decides a tensor's "
                                 "rank or its program\n  build it unsealed, and warm it up");
    for (int i = 0; i < engine->network->graph.inputs.count; i++)
        for (int k = 0; k < range.most[i].tensors->rank; k++)
            try_probes((probe){engine, range, i, k, 0});
    try_probes((probe){engine, range, -1, 0, 0});
}

// ---- The most memory ----

typedef struct query {
    tn_engine *engine;
    size_t *bytes;
} query;

static void find_most_scratch(tn_arena *arena, void *argument) {
    const query *q = argument;
    *q->bytes = 0;
    for (const tn_variant *v = q->engine->variants; v; v = v->next) {
        size_t bytes = tn_most_scratch(arena, v->program);
        if (bytes > *q->bytes) *q->bytes = bytes;
    }
}

tn_status tn_engine_scratch_size(tn_engine *engine, size_t *bytes) {
    if (!engine || !bytes) return tn_error(TN_INVALID_ARGUMENT, "an argument is NULL");
    pthread_mutex_lock(&engine->lock);
    bool is_bounded = engine->variants != NULL;
    for (int i = 0; !engine->build.sealed && i < tn_engine_input_count(engine); i++) {
        const tn_port *port = tn_engine_input(engine, i);
        is_bounded &= port->rank >= 0 && tn_element_count(port->rank, port->shape) >= 0;
    }
    tn_status status = is_bounded ? tn_with_arena(find_most_scratch, &(query){engine, bytes})
                                  : tn_error(TN_INVALID_ARGUMENT,
                                             "the engine serves every size, so its scratch memory "
                                             "has no worst case\n  seal it, or ask a context");
    pthread_mutex_unlock(&engine->lock);
    return status;
}
