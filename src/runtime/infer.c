// A network's output types and shapes, from its lowering alone.
#include "runtime/engine.h"

typedef struct inference {
    tn_engine engine; // with a network, and no device
    void (*report)(void *user, const tn_port *output);
    void *user;
} inference;

tn_port tn_inferred_output(tn_arena *arena, const tn_engine *engine, const tn_variant *variant,
                           int output) {
    tn_port port = engine->network->graph.outputs.items[output];
    if (!variant || !variant->outputs || variant->decisions.count || port.kind != TN_TENSOR ||
        variant->outputs[output].count == TN_ABSENT)
        return port;
    const tn_result *result = variant->outputs[output].results;
    if (!variant->outputs[output].is_tensor) {
        if (port.type != TN_UNDEFINED) return port;
        port.kind = TN_SEQUENCE;
        if (variant->outputs[output].count) port.type = result->type;
        return port;
    }
    port.type = result->type;
    // A variant for certain sizes, or for one branch, says nothing of the shape at others.
    if (variant->bound || variant->setting) return port;
    int64_t *shape = TN_NEW(arena, int64_t, result->shape.rank);
    const char **names = TN_NEW(arena, const char *, result->shape.rank);
    for (int k = 0; k < result->shape.rank; k++) {
        if (!tn_known(result->shape.at[k], &shape[k])) shape[k] = -1;
        names[k] = port.rank == result->shape.rank ? port.axis_names[k] : "";
    }
    port.rank = result->shape.rank;
    port.shape = shape;
    port.axis_names = names;
    return port;
}

static void infer(tn_arena *arena, void *argument) {
    inference *call = argument;
    tn_engine *engine = &call->engine;
    tn_network_freeze(engine->network);
    tn_check_operators(arena, engine);
    tn_request request = {.inputs = tn_named_shapes(arena, engine, NULL, 0), .lowers_only = true};
    request.real = !tn_open_port(engine, request.inputs);
    const tn_variant *variant = request.inputs && tn_takes_only_tensors(engine)
                                    ? tn_compile_variant(engine, &request)
                                    : NULL;
    for (int i = 0; call->report && i < tn_engine_output_count(engine); i++) {
        tn_port port = tn_inferred_output(arena, engine, variant, i);
        call->report(call->user, &port);
    }
}

tn_status tn_network_infer(tn_network *network, void (*report)(void *user, const tn_port *output),
                           void *user) {
    if (!network) return tn_error(TN_INVALID_ARGUMENT, "the network is NULL");
    inference call = {{.network = network, .fitted.network = network}, report, user};
    tn_status status = tn_with_arena(infer, &call);
    tn_free_variants(call.engine.variants);
    return status;
}
