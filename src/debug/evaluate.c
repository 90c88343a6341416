#include "debug/evaluate.h"

#include <string.h>

#include "debug/nodes.h"

// Inputs this small are constants of the network, since they may be axes or shapes.
enum { MOST_CONSTANT_ELEMENTS = 64 };

typedef struct attempt {
    const tn_evaluation *e;
    tn_type wide;
    tn_held **inputs; // in the types that this attempt computes in
    tn_held **outputs;
} attempt;

static const tn_held *value_named(const tn_evaluation *e, const char *name) {
    for (int i = 0; i < e->names.count; i++)
        if (!strcmp(e->names.items[i], name)) return e->values[i];
    return NULL;
}

static const tn_held *first_input(const tn_evaluation *e) {
    return value_named(e, tn_name_at(&e->node->inputs, 0));
}

// ---- The network ----

static bool gives_sequence(const tn_evaluation *e, int output) {
    const tn_onnx_node *node = e->node;
    const tn_held *like =
        tn_node_is(node, "Loop") ? value_named(e, tn_name_at(&node->inputs, output + 2))
        : tn_node_is(node, "Identity Optional OptionalGetElement") ? first_input(e)
                                                                   : NULL;
    return like ? like->is_sequence
                : tn_node_is(node, "SequenceEmpty SequenceConstruct SequenceInsert SequenceErase "
                                   "SplitToSequence SequenceMap");
}

static bool is_constant(const tn_held *value) {
    // Folding adds floats in their own type, where a run adds them in float64.
    return !value->is_sequence && value->count == 1 &&
           (value->fixed || !tn_is_float(value->type)) &&
           tn_count_of(value->tensors) <= MOST_CONSTANT_ELEMENTS;
}

static void add_input(tn_network *network, const char *name, const tn_held *value) {
    const tn_tensor *tensor = value->tensors;
    if (is_constant(value)) {
        TN_PUSH(
            &network->arena, network->graph.initializers,
            (tn_onnx_tensor){name, tensor->type, tensor->rank, tensor->shape, tensor->data, false});
        return;
    }
    bool plain = !value->is_sequence && value->count == 1, absent = value->count == TN_ABSENT;
    tn_port port = {.size = sizeof port,
                    .name = name,
                    .kind = value->is_sequence ? absent ? TN_OPTIONAL_SEQUENCE : TN_SEQUENCE
                            : absent           ? TN_OPTIONAL_TENSOR
                                               : TN_TENSOR,
                    .type = value->type,
                    .rank = plain ? tensor->rank : -1,
                    .shape = plain ? tensor->shape : NULL};
    tn_check(tn_network_add_input(network, &port));
}

static void destroy_network(void *network) {
    tn_network_destroy(network);
}

static tn_network *make_network(tn_arena *arena, const attempt *a) {
    const tn_evaluation *e = a->e;
    tn_network *network = tn_network_new();
    tn_defer(arena, destroy_network, network);
    network->ir_version = e->network->ir_version;
    for (int i = 0; i < e->opsets->count; i++)
        TN_PUSH(&network->arena, network->opsets, e->opsets->items[i]);
    for (int i = 0; i < e->network->opsets.count; i++)
        if (!tn_opset_version(e->opsets, e->network->opsets.items[i].domain))
            TN_PUSH(&network->arena, network->opsets, e->network->opsets.items[i]);
    if (tn_has_subgraphs(e->node) || tn_find_function(e->network, e->node)) {
        network->functions = e->network->functions;
        network->function_index = e->network->function_index;
    }
    TN_PUSH(&network->arena, network->graph.nodes, *e->node);
    for (int i = 0; i < e->names.count; i++)
        if (a->inputs[i]) add_input(network, e->names.items[i], a->inputs[i]);
    for (int i = 0; i < e->node->outputs.count; i++) {
        tn_port port = {.size = sizeof port,
                        .name = e->node->outputs.items[i],
                        .kind = gives_sequence(e, i) ? TN_SEQUENCE : TN_TENSOR};
        if (*port.name) tn_check(tn_network_add_output(network, &port));
    }
    // The node comes from a network that was validated, and may read names that were left out.
    network->frozen = true;
    return network;
}

// ---- Running it ----

static void destroy_engine(void *engine) {
    tn_engine_destroy(engine);
}

static void destroy_context(void *context) {
    tn_context_destroy(context);
}

static tn_held *read_output(const attempt *a, tn_context *context, int output) {
    const tn_evaluation *e = a->e;
    const tn_tensor *tensors;
    int count;
    tn_check(tn_context_read_output(context, e->node->outputs.items[output], &tensors, &count));
    const tn_held *like = first_input(e);
    tn_type type = count > 0 ? tensors->type
                   : like    ? like->declared
                             : (tn_type)tn_node_integer(e->node, "dtype", TN_FLOAT32);
    tn_held *value =
        tn_new_held(e->holder, type, count, gives_sequence(e, output) || !count || count > 1);
    for (int i = 0; i < count; i++)
        value->tensors[i] = tn_copy_tensor(&value->arena, &tensors[i], type);
    return value;
}

static void run_network(tn_arena *arena, void *argument) {
    const attempt *a = argument;
    const tn_evaluation *e = a->e;
    tn_runtime_options runtime = {
        .size = sizeof runtime, .device = TN_DEVICE_REFERENCE, .threads = e->threads, .cache = ""};
    tn_build_options build = {.size = sizeof build, .unoptimized = true};
    tn_engine *engine;
    tn_check(tn_engine_build(make_network(arena, a), &build, &runtime, &engine));
    tn_defer(arena, destroy_engine, engine);
    tn_context *context;
    tn_check(tn_context_create(engine, NULL, &context));
    tn_defer(arena, destroy_context, context);
    for (int i = 0; i < e->names.count; i++)
        if (a->inputs[i] && !is_constant(a->inputs[i]))
            tn_check(tn_context_set_input_list(context, e->names.items[i], a->inputs[i]->tensors,
                                               a->inputs[i]->count));
    tn_check(tn_context_run(context, NULL));
    for (int i = 0; i < e->node->outputs.count; i++)
        a->outputs[i] = *e->node->outputs.items[i] ? read_output(a, context, i) : NULL;
}

// ---- Types ----

// The type to give an input in. An operator that only moves elements takes them as they are.
static tn_type input_type(const attempt *a, const tn_held *value) {
    const tn_onnx_node *node = a->e->node;
    if (a->e->wide && tn_node_is(node, "Cast Gather Shape Size Reshape Transpose Slice Expand "
                                       "Squeeze Unsqueeze Identity"))
        return value->type;
    bool widens = a->wide && tn_can_widen(value->declared) && value->declared != TN_FLOAT64;
    return widens ? a->wide : value->declared;
}

// Whether the types of its inputs are part of what it means.
static bool minds_types(const tn_onnx_node *node) {
    return tn_has_subgraphs(node) || tn_node_is_random(node) || strstr(node->type, "Quantize") ||
           strstr(node->type, "QLinear") || tn_node_attribute(node, "dtype") ||
           tn_node_is(node, "Cast CastLike BitCast ConstantOfShape");
}

static tn_status run_attempt(tn_arena *arena, const tn_evaluation *e, tn_type wide,
                             tn_held **outputs) {
    attempt a = {e, wide, TN_NEW(arena, tn_held *, e->names.count), outputs};
    for (int i = 0; i < e->names.count; i++)
        if (e->values[i])
            a.inputs[i] = tn_hold_as(e->holder, e->values[i], input_type(&a, e->values[i]));
    tn_status status = tn_with_arena(run_network, &a);
    for (int i = 0; i < e->names.count; i++) tn_drop(a.inputs[i]);
    return status;
}

// A first output has the type of the floats that the node reads, if they agree and it names no
// other. The rest, such as a norm's statistics, are made again in the model's types to see.
static void declare_types(tn_arena *arena, const tn_evaluation *e, tn_held **outputs) {
    tn_type first = TN_UNDEFINED;
    bool is_plain = !tn_node_attribute(e->node, "output_dtype");
    for (int i = 0; i < e->names.count; i++) {
        if (!e->values[i] || !tn_can_widen(e->values[i]->declared)) continue;
        if (!first) first = e->values[i]->declared;
        is_plain &= e->values[i]->declared == first;
    }
    tn_held **plain = NULL;
    for (int i = 0; i < e->node->outputs.count && first; i++) {
        if (!outputs[i] || !tn_can_widen(outputs[i]->type)) continue;
        if ((i || !is_plain) && !plain && !tn_node_is(e->node, "Split")) {
            plain = TN_NEW(arena, tn_held *, e->node->outputs.count);
            tn_check(run_attempt(arena, e, TN_UNDEFINED, plain));
        }
        outputs[i]->declared = plain ? plain[i]->type : first;
    }
    for (int i = 0; plain && i < e->node->outputs.count; i++) tn_drop(plain[i]);
}

static bool is_discontinuous(const tn_onnx_node *node, const tn_held *output) {
    return !tn_can_widen(output->type) ? !tn_node_is(node, "Shape Size")
                                       : tn_node_is(node, "Floor Ceil Round Sign Mod Hardmax "
                                                          "Shrink ThresholdedRelu") ||
                                             strstr(node->type, "Quantize");
}

static bool draws(const tn_evaluation *e) {
    if (!tn_node_is(e->node, "Dropout")) return tn_node_is_random(e->node);
    const tn_held *training = value_named(e, tn_name_at(&e->node->inputs, 2));
    return training && training->count == 1 && tn_count_of(training->tensors) &&
           tn_real_at(training->tensors, 0) != 0;
}

static void pass_on_traits(const tn_evaluation *e, tn_held *output) {
    output->random = draws(e);
    output->fixed = !output->random;
    for (int i = 0; i < e->names.count; i++) {
        const tn_held *input = e->values[i];
        if (!input) continue;
        output->random |= input->random;
        output->fixed &= input->fixed;
        output->fragile |= input->fragile || (!input->fixed && tn_can_widen(input->type) &&
                                              is_discontinuous(e->node, output));
    }
    if (tn_node_is(e->node, "Shape Size")) output->random = output->fragile = false;
}

static void evaluate(tn_arena *arena, void *argument) {
    const attempt *a = argument;
    const tn_evaluation *e = a->e;
    // Not every operator takes every float type.
    if (e->wide && !minds_types(e->node) && run_attempt(arena, e, e->wide, a->outputs) == TN_OK)
        declare_types(arena, e, a->outputs);
    else
        tn_check(run_attempt(arena, e, TN_UNDEFINED, a->outputs));
    for (int i = 0; i < e->node->outputs.count; i++)
        if (a->outputs[i]) pass_on_traits(e, a->outputs[i]);
}

void tn_evaluate_node(const tn_evaluation *evaluation, tn_held **outputs) {
    tn_check(tn_with_arena(evaluate, &(attempt){.e = evaluation, .outputs = outputs}));
}
