// Networks built through calls. Each call checks and copies all that it is given, and only then
// adds it, so a call that fails leaves the network as it was. Names are checked when the network
// freezes, since nodes may come in any order.
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"
#include "onnx/write.h"

#define REQUIRE(condition, ...) ((condition) ? (void)0 : tn_raise(TN_INVALID_ARGUMENT, __VA_ARGS__))

typedef struct addition {
    tn_network *network;
    const void *what;
    const char *name;
    int opset;
} addition;

// The IR version that ONNX released with an operator set.
static int64_t ir_version_for(int opset) {
    static const int first_opsets[] = {[4] = 9,  [5] = 10,  [6] = 11,  [7] = 12,  [8] = 15,
                                       [9] = 19, [10] = 21, [11] = 23, [12] = 24, [13] = 25};
    int version = 4;
    while (version + 1 < TN_COUNT(first_opsets) && first_opsets[version + 1] <= opset) version++;
    return version;
}

static void create(void *argument) {
    addition *call = argument;
    REQUIRE(call->opset >= 1, "there is no operator set %d; they count from 1", call->opset);
    tn_network *network = call->network = tn_network_new();
    network->ir_version = ir_version_for(call->opset);
    network->producer = "tenon " TN_VERSION;
    TN_PUSH(&network->arena, network->opsets, (tn_onnx_opset){"", call->opset});
}

tn_status tn_network_create(int opset, tn_network **network) {
    if (!network)
        return tn_error(TN_INVALID_ARGUMENT, "tn_network_create needs a place for the network");
    addition call = {.opset = opset};
    tn_status status = tn_protect(create, &call);
    if (status != TN_OK) tn_network_destroy(call.network);
    *network = status == TN_OK ? call.network : NULL;
    return status;
}

static tn_status add(void (*body)(void *), addition call, const char *function) {
    if (!call.network || !call.what)
        return tn_error(TN_INVALID_ARGUMENT, "%s needs a network and something to add", function);
    if (call.network->frozen)
        return tn_error(TN_INVALID_ARGUMENT,
                        "%s cannot change a network that was loaded or has been built", function);
    return tn_protect(body, &call);
}

static const char *copy_name(tn_arena *arena, const char *name) {
    return name ? TN_COPY(arena, char, name, strlen(name) + 1) : "";
}

static void check_rank(int rank, const int64_t *shape, const char *name) {
    if (rank > TN_MAX_RANK)
        tn_raise(TN_UNSUPPORTED, "%s has %d dimensions, and Tenon's limit is %d", name, rank,
                 TN_MAX_RANK);
    REQUIRE(rank <= 0 || shape, "%s has rank %d but no shape", name, rank);
}

static tn_port copy_port(tn_arena *arena, const tn_port *given) {
    tn_port port;
    tn_read_sized(&port, sizeof(port), given, "tn_port");
    REQUIRE(port.name && *port.name, "an input or output needs a name");
    REQUIRE((unsigned)port.kind <= TN_OPTIONAL_SEQUENCE, "%s has no valid kind", port.name);
    REQUIRE(port.type == TN_UNDEFINED || tn_type_bits(port.type), "%s has no valid type",
            port.name);
    if (port.type == TN_UNDEFINED) port.rank = -1;
    REQUIRE(port.rank >= -1, "%s has rank %d", port.name, port.rank);
    check_rank(port.rank, port.shape, port.name);

    int rank = port.rank < 0 ? 0 : port.rank;
    const char **names = TN_NEW(arena, const char *, rank);
    for (int i = 0; i < rank; i++) {
        REQUIRE(port.shape[i] >= -1, "%s has the shape %s; a dimension that varies is -1",
                port.name, tn_format_shape(arena, rank, port.shape));
        names[i] =
            copy_name(arena, port.axis_names && port.shape[i] < 0 ? port.axis_names[i] : NULL);
    }
    port.name = copy_name(arena, port.name);
    port.shape = TN_COPY(arena, int64_t, port.shape, rank);
    port.axis_names = names;
    return port;
}

static void add_input(void *argument) {
    const addition *call = argument;
    tn_arena *arena = &call->network->arena;
    TN_PUSH(arena, call->network->graph.inputs, copy_port(arena, call->what));
}

static void add_output(void *argument) {
    const addition *call = argument;
    tn_arena *arena = &call->network->arena;
    TN_PUSH(arena, call->network->graph.outputs, copy_port(arena, call->what));
}

static const tn_string *copy_strings(tn_arena *arena, const tn_string *given, int64_t count,
                                     const char *name) {
    tn_string *strings = TN_NEW(arena, tn_string, count);
    for (int64_t i = 0; i < count; i++) {
        REQUIRE(given[i].bytes || !given[i].length, "a string of %s has no bytes", name);
        tn_text copy = {.arena = arena};
        tn_append(&copy, given[i].bytes, given[i].length);
        strings[i] = (tn_string){copy.bytes, copy.length};
    }
    return strings;
}

static tn_onnx_tensor copy_tensor(tn_arena *arena, const tn_tensor *given, const char *name) {
    REQUIRE(tn_type_bits(given->type), "%s has no valid type", name);
    REQUIRE(given->memory == TN_HOST_MEMORY, "%s must be in host memory", name);
    REQUIRE(given->rank >= 0, "%s has rank %d", name, given->rank);
    check_rank(given->rank, given->shape, name);
    int64_t count = tn_element_count(given->rank, given->shape);
    REQUIRE(count >= 0, "%s has the impossible shape %s", name,
            tn_format_shape(arena, given->rank, given->shape));
    REQUIRE(given->data || count == 0, "%s has no data", name);
    tn_onnx_tensor tensor = {.name = "",
                             .type = given->type,
                             .rank = given->rank,
                             .shape = TN_COPY(arena, int64_t, given->shape, given->rank)};
    if (given->type == TN_STRING)
        tensor.data = copy_strings(arena, given->data, count, name);
    else
        tensor.data = tn_duplicate(arena, given->data, tn_type_bytes(given->type, count), 1);
    return tensor;
}

static void add_constant(void *argument) {
    const addition *call = argument;
    tn_arena *arena = &call->network->arena;
    REQUIRE(call->name && *call->name, "a constant needs a name");
    tn_onnx_tensor tensor = copy_tensor(arena, call->what, call->name);
    tensor.name = copy_name(arena, call->name);
    TN_PUSH(arena, call->network->graph.initializers, tensor);
}

// Writing a graph and reading it back is a deep copy, and checks how deep it nests.
static const tn_onnx_graph *copy_subgraph(tn_network *network, const tn_network *inner,
                                          const char *name) {
    int ours = tn_opset_version(&network->opsets, ""),
        theirs = tn_opset_version(&inner->opsets, "");
    REQUIRE(ours == theirs, "subgraph %s uses operator set %d, and its network uses %d", name,
            theirs, ours);
    REQUIRE(inner->functions.count == 0, "subgraph %s has functions; build it through calls", name);
    tn_reader reader = {.arena = &network->arena, .depth = 1};
    tn_onnx_graph graph = tn_read_graph(&reader, tn_encode_graph(reader.arena, &inner->graph));
    REQUIRE(graph.inputs.count == inner->graph.inputs.count &&
                graph.initializers.count == inner->graph.initializers.count,
            "subgraph %s gives a constant's name to an input or another constant", name);
    graph.name = name;
    return TN_COPY(reader.arena, tn_onnx_graph, &graph, 1);
}

static tn_onnx_attribute copy_attribute(tn_network *network, const tn_attribute *given) {
    tn_arena *arena = &network->arena;
    REQUIRE(given->name && *given->name, "an attribute needs a name");
    const char *name = copy_name(arena, given->name);
    int count = given->kind >= TN_ATTRIBUTE_FLOATS ? given->count : 1;
    REQUIRE(count == 0 || (count > 0 && given->values), "attribute %s has no valid values", name);
    tn_onnx_attribute attribute = {
        .name = name, .kind = given->kind, .reference = "", .count = count};
    switch (given->kind) {
    case TN_ATTRIBUTE_FLOAT:
    case TN_ATTRIBUTE_FLOATS: attribute.floats = TN_COPY(arena, float, given->values, count); break;
    case TN_ATTRIBUTE_INT:
    case TN_ATTRIBUTE_INTS:
        attribute.integers = TN_COPY(arena, int64_t, given->values, count);
        break;
    case TN_ATTRIBUTE_STRING:
    case TN_ATTRIBUTE_STRINGS:
        attribute.strings = copy_strings(arena, given->values, count, name);
        break;
    case TN_ATTRIBUTE_TENSOR: {
        tn_onnx_tensor tensor = copy_tensor(arena, given->values, name);
        attribute.tensor = TN_COPY(arena, tn_onnx_tensor, &tensor, 1);
        break;
    }
    case TN_ATTRIBUTE_GRAPH: attribute.graph = copy_subgraph(network, given->values, name); break;
    default: tn_raise(TN_INVALID_ARGUMENT, "attribute %s has no valid kind", name);
    }
    return attribute;
}

static tn_names copy_names(tn_arena *arena, const char *const *given, int count, const char *type,
                           const char *what) {
    REQUIRE(count == 0 || (count > 0 && given), "a %s operation has no valid list of %s", type,
            what);
    tn_names names = {0};
    for (int i = 0; i < count; i++) TN_PUSH(arena, names, copy_name(arena, given[i]));
    return names;
}

// Calls name no version for other domains: ONNX's machine learning operators get their latest.
static void import_domain(tn_network *network, const char *domain) {
    enum { ML_OPSET = 5 };
    if (tn_opset_version(&network->opsets, domain)) return;
    TN_PUSH(&network->arena, network->opsets,
            (tn_onnx_opset){copy_name(&network->arena, domain),
                            strcmp(domain, "ai.onnx.ml") == 0 ? ML_OPSET : 1});
}

static void import_domains(tn_network *network, const tn_onnx_node *node) {
    import_domain(network, node->domain);
    for (int i = 0; i < node->attributes.count; i++) {
        const tn_onnx_graph *graph = node->attributes.items[i].graph;
        for (int j = 0; graph && j < graph->nodes.count; j++)
            import_domains(network, &graph->nodes.items[j]);
    }
}

static void add_operation(void *argument) {
    const addition *call = argument;
    tn_network *network = call->network;
    tn_arena *arena = &network->arena;
    tn_operation given;
    tn_read_sized(&given, sizeof(given), call->what, "tn_operation");
    REQUIRE(given.type && *given.type, "an operation needs a type, such as Conv");
    REQUIRE(given.attribute_count == 0 || (given.attribute_count > 0 && given.attributes),
            "a %s operation has no valid list of attributes", given.type);
    if (given.domain && strcmp(given.domain, "ai.onnx") == 0) given.domain = NULL;
    tn_onnx_node node = {
        .name = copy_name(arena, given.name),
        .type = copy_name(arena, given.type),
        .domain = copy_name(arena, given.domain),
        .overload = "",
        .source = "",
        .inputs = copy_names(arena, given.inputs, given.input_count, given.type, "inputs"),
        .outputs = copy_names(arena, given.outputs, given.output_count, given.type, "outputs"),
    };
    for (int i = 0; i < given.attribute_count; i++)
        TN_PUSH(arena, node.attributes, copy_attribute(network, &given.attributes[i]));
    import_domains(network, &node);
    TN_PUSH(arena, network->graph.nodes, node);
}

tn_status tn_network_add_input(tn_network *network, const tn_port *input) {
    return add(add_input, (addition){.network = network, .what = input}, __func__);
}

tn_status tn_network_add_output(tn_network *network, const tn_port *output) {
    return add(add_output, (addition){.network = network, .what = output}, __func__);
}

tn_status tn_network_add_constant(tn_network *network, const char *name, const tn_tensor *value) {
    return add(add_constant, (addition){.network = network, .what = value, .name = name}, __func__);
}

tn_status tn_network_add_operation(tn_network *network, const tn_operation *operation) {
    return add(add_operation, (addition){.network = network, .what = operation}, __func__);
}
