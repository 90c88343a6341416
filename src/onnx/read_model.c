// ModelProto and all inside it but tensors: one function for each message. Unknown fields are
// skipped, and so is value_info, which is only a hint.
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "base/text.h"
#include "onnx/read.h"
#include "onnx/schema.h"

static const char *read_domain(tn_reader *reader, const tn_field *field) {
    const char *domain = tn_field_name(reader->arena, field);
    return strcmp(domain, "ai.onnx") == 0 ? "" : domain;
}

static tn_port untyped_port(const char *name) {
    static const int64_t no_shape[1];
    static const char *const no_names[1] = {""};
    return (tn_port){.size = sizeof(tn_port),
                     .name = name,
                     .rank = -1,
                     .shape = no_shape,
                     .axis_names = no_names};
}

// Paddle2ONNX and others write these for any size that they do not know.
static bool is_placeholder(const char *name) {
    return !strcmp(name, "?") || !strcmp(name, "-1") || !strcmp(name, "None");
}

static void read_port_shape(tn_reader *reader, tn_bytes message, tn_port *port) {
    int64_t shape[TN_MAX_RANK];
    const char *names[TN_MAX_RANK];
    int rank = 0;
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number != SHAPE_DIMENSION) continue;
        if (rank == TN_MAX_RANK)
            tn_raise(TN_UNSUPPORTED, "%s has more than %d dimensions", port->name, TN_MAX_RANK);
        int64_t size = -1;
        const char *name = "";
        tn_bytes dimension = tn_field_bytes(&field);
        for (tn_field part; tn_next_field(&dimension, &part);) {
            if (part.number == DIMENSION_SIZE) size = tn_field_integer(&part);
            if (part.number == DIMENSION_NAME) name = tn_field_name(reader->arena, &part);
        }
        shape[rank] = size < 0 ? -1 : size;
        names[rank++] = size < 0 && !is_placeholder(name) ? name : "";
    }
    port->rank = rank;
    port->shape = TN_COPY(reader->arena, int64_t, shape, rank);
    port->axis_names = TN_COPY(reader->arena, const char *, (const void *)names, rank);
}

static void read_tensor_type(tn_reader *reader, tn_bytes message, tn_port *port) {
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number == TYPE_ELEMENT)
            port->type = tn_known_type(tn_field_integer(&field), port->name);
        if (field.number == TYPE_SHAPE) read_port_shape(reader, tn_field_bytes(&field), port);
    }
}

// The last field with this number; NULL data if there is none.
static tn_bytes find_message(tn_bytes message, int number) {
    tn_bytes found = {0};
    for (tn_field field; tn_next_field(&message, &field);)
        if (field.number == number) found = tn_field_bytes(&field);
    return found;
}

// A port can say optional, then sequence, then tensor. Other nestings leave the type undefined.
static tn_port read_type(tn_reader *reader, tn_bytes message, const char *name) {
    tn_port port = untyped_port(name);
    tn_bytes optional = find_message(message, TYPE_OPTIONAL);
    if (optional.data) {
        port.kind = TN_OPTIONAL_TENSOR;
        message = find_message(optional, TYPE_ELEMENT);
    }
    tn_bytes sequence = find_message(message, TYPE_SEQUENCE);
    // A sequence of maps is what ZipMap gives, and Tenon gives the matrix of their values.
    if (sequence.data && !find_message(find_message(sequence, TYPE_ELEMENT), TYPE_MAP).data) {
        port.kind = optional.data ? TN_OPTIONAL_SEQUENCE : TN_SEQUENCE;
        message = find_message(sequence, TYPE_ELEMENT);
    }
    read_tensor_type(reader, find_message(message, TYPE_SPARSE_TENSOR), &port);
    read_tensor_type(reader, find_message(message, TYPE_TENSOR), &port);
    return port;
}

static const char *find_name(tn_reader *reader, tn_bytes message, int number) {
    tn_field field = {.type = TN_WIRE_BYTES, .bytes = find_message(message, number)};
    return field.bytes.size ? tn_field_name(reader->arena, &field) : "";
}

static tn_port read_port(tn_reader *reader, tn_bytes message) {
    return read_type(reader, find_message(message, VALUE_TYPE),
                     find_name(reader, message, VALUE_NAME));
}

// Notes an input that is a map to single elements, whatever shape exporters declare for those.
static void read_map(tn_reader *reader, tn_bytes message, tn_onnx_graph *graph) {
    tn_bytes type = find_message(message, VALUE_TYPE), entries = find_message(type, TYPE_MAP);
    if (!entries.data) return;
    tn_onnx_map map = tn_named_map(reader->arena, find_name(reader, message, VALUE_NAME));
    tn_port value = read_type(reader, find_message(entries, MAP_VALUE), map.name);
    for (tn_field field; tn_next_field(&entries, &field);)
        if (field.number == MAP_KEY)
            map.key_type = tn_known_type(tn_field_integer(&field), map.name);
    map.value_type = value.type;
    map.type = type;
    if (map.key_type && value.type && value.kind == TN_TENSOR)
        TN_PUSH(reader->arena, graph->maps, map);
}

static void read_zipped(tn_reader *reader, tn_bytes message, tn_onnx_graph *graph) {
    tn_bytes type = find_message(message, VALUE_TYPE);
    tn_bytes element = find_message(find_message(type, TYPE_SEQUENCE), TYPE_ELEMENT);
    if (find_message(element, TYPE_MAP).data)
        tn_name_set(&graph->zipped, find_name(reader, message, VALUE_NAME),
                    TN_COPY(reader->arena, tn_bytes, &type, 1));
}

typedef struct attribute_form {
    int spelt;
    int field;
    int kind;
    bool list;
} attribute_form;

static const attribute_form attribute_forms[] = {
#define X(spelt, field, kind, list) {spelt, field, kind, list},
    ATTRIBUTE_KINDS(X)
#undef X
};

// Old files leave the kind out, and then the field that holds the value tells it.
static const attribute_form *find_form(tn_bytes message, const char *name) {
    const attribute_form *declared = NULL, *implied = NULL;
    for (tn_field field; tn_next_field(&message, &field);) {
        int64_t spelt = field.number == ATTRIBUTE_KIND ? tn_field_integer(&field) : 0;
        for (int i = 0; i < TN_COUNT(attribute_forms); i++) {
            if (attribute_forms[i].spelt == spelt) declared = &attribute_forms[i];
            if (attribute_forms[i].field == field.number) implied = &attribute_forms[i];
        }
    }
    if (!declared && !implied)
        tn_raise(TN_INVALID_MODEL, "attribute %s has neither a known kind nor a value", name);
    return declared ? declared : implied;
}

typedef struct attribute_values {
    TN_VECTOR(float) floats;
    TN_VECTOR(int64_t) integers;
    TN_VECTOR(tn_string) strings;
    TN_VECTOR(tn_onnx_tensor) tensors;
    TN_VECTOR(tn_onnx_graph) graphs;
    TN_VECTOR(tn_port) types;
} attribute_values;

static void read_attribute_value(tn_reader *reader, const tn_field *field, const char *name,
                                 attribute_values *values) {
    tn_arena *arena = reader->arena;
    switch (field->number) {
    case ATTRIBUTE_FLOAT:
    case ATTRIBUTE_FLOATS: {
        tn_bytes run = tn_field_run(field, TN_WIRE_FIXED32);
        for (size_t at = 0; at < run.size; at += sizeof(float)) {
            float value;
            memcpy(&value, run.data + at, sizeof(value));
            TN_PUSH(arena, values->floats, value);
        }
        break;
    }
    case ATTRIBUTE_INT:
    case ATTRIBUTE_INTS:
        for (tn_bytes run = tn_field_run(field, TN_WIRE_VARINT); run.size;)
            TN_PUSH(arena, values->integers, (int64_t)tn_take_varint(&run));
        break;
    case ATTRIBUTE_STRING:
    case ATTRIBUTE_STRINGS: TN_PUSH(arena, values->strings, tn_field_string(arena, field)); break;
    case ATTRIBUTE_TENSOR:
    case ATTRIBUTE_TENSORS:
        TN_PUSH(arena, values->tensors, tn_read_tensor(reader, tn_field_bytes(field)));
        break;
    case ATTRIBUTE_SPARSE_TENSOR:
    case ATTRIBUTE_SPARSE_TENSORS:
        TN_PUSH(arena, values->tensors, tn_read_sparse_tensor(reader, tn_field_bytes(field)));
        break;
    case ATTRIBUTE_GRAPH:
    case ATTRIBUTE_GRAPHS:
        TN_PUSH(arena, values->graphs, tn_read_graph(reader, tn_field_bytes(field)));
        break;
    default: TN_PUSH(arena, values->types, read_type(reader, tn_field_bytes(field), name)); break;
    }
}

// Writers that follow proto3 leave out a zero or an empty string.
static void supply_zero(tn_onnx_attribute *attribute) {
    static const float zero_float = 0;
    static const int64_t zero_integer = 0;
    static const tn_string empty = {"", 0};
    switch (attribute->kind) {
    case TN_ATTRIBUTE_FLOAT: attribute->floats = &zero_float; break;
    case TN_ATTRIBUTE_INT: attribute->integers = &zero_integer; break;
    case TN_ATTRIBUTE_STRING: attribute->strings = &empty; break;
    default: tn_raise(TN_INVALID_MODEL, "attribute %s has no value", attribute->name);
    }
    attribute->count = 1;
}

static tn_onnx_attribute read_attribute(tn_reader *reader, tn_bytes message) {
    tn_onnx_attribute attribute = {.name = find_name(reader, message, ATTRIBUTE_NAME),
                                   .reference = find_name(reader, message, ATTRIBUTE_REFERENCE)};
    const attribute_form *form = find_form(message, attribute.name);
    attribute.kind = form->kind;
    if (*attribute.reference) return attribute;

    attribute_values values = {0};
    for (tn_field field; tn_next_field(&message, &field);)
        if (field.number == form->field)
            read_attribute_value(reader, &field, attribute.name, &values);
    attribute.count = values.floats.count + values.integers.count + values.strings.count +
                      values.tensors.count + values.graphs.count + values.types.count;
    attribute.floats = values.floats.items;
    attribute.integers = values.integers.items;
    attribute.strings = values.strings.items;
    attribute.tensor = values.tensors.items;
    attribute.graph = values.graphs.items;
    attribute.type = values.types.items;
    if (!form->list && attribute.count > 1)
        tn_raise(TN_INVALID_MODEL, "attribute %s has %d values in place of one", attribute.name,
                 attribute.count);
    if (!form->list && attribute.count == 0) supply_zero(&attribute);
    return attribute;
}

static tn_onnx_node read_node(tn_reader *reader, tn_bytes message) {
    tn_arena *arena = reader->arena;
    tn_onnx_node node = {.name = "", .type = "", .domain = "", .overload = "", .source = ""};
    tn_bytes trace = {0}, doc_string = {0};
    for (tn_field field; tn_next_field(&message, &field);) {
        switch (field.number) {
        case NODE_INPUT: TN_PUSH(arena, node.inputs, tn_field_name(arena, &field)); break;
        case NODE_OUTPUT: TN_PUSH(arena, node.outputs, tn_field_name(arena, &field)); break;
        case NODE_NAME: node.name = tn_field_name(arena, &field); break;
        case NODE_TYPE: node.type = tn_field_name(arena, &field); break;
        case NODE_DOMAIN: node.domain = read_domain(reader, &field); break;
        case NODE_OVERLOAD: node.overload = tn_field_name(arena, &field); break;
        case NODE_ATTRIBUTE:
            TN_PUSH(arena, node.attributes, read_attribute(reader, tn_field_bytes(&field)));
            break;
        case NODE_DOC_STRING: doc_string = tn_field_bytes(&field); break;
        case NODE_METADATA:
            if (!trace.size)
                trace = tn_entry_value(tn_field_bytes(&field), "pkg.torch.onnx.stack_trace");
            break;
        default: break;
        }
    }
    node.source = tn_trace_source(arena, trace.size ? trace : doc_string);
    return node;
}

// An input with an initializer is a constant. Of two initializers with one name, which some
// converters write, the later holds.
static void settle_initializers(tn_arena *arena, tn_onnx_graph *graph) {
    tn_table places = {.arena = arena};
    int kept = 0;
    for (int i = 0; i < graph->initializers.count; i++) {
        tn_onnx_tensor tensor = graph->initializers.items[i];
        tn_onnx_tensor *place = tn_name_get(&places, tensor.name);
        if (!place) place = &graph->initializers.items[kept++];
        *place = tensor;
        tn_name_set(&places, tensor.name, place);
    }
    graph->initializers.count = kept;
    kept = 0;
    for (int i = 0; i < graph->inputs.count; i++)
        if (!tn_name_get(&places, graph->inputs.items[i].name))
            graph->inputs.items[kept++] = graph->inputs.items[i];
    graph->inputs.count = kept;
}

// Counts them before any is read, so that too many cost no memory.
static void count_nodes(tn_reader *reader, tn_bytes message, int number) {
    for (tn_field field; tn_next_field(&message, &field);)
        if (field.number == number && ++reader->nodes > TN_MAX_NODES)
            tn_raise(TN_UNSUPPORTED, "the model has more than %d nodes", TN_MAX_NODES);
}

tn_onnx_graph tn_read_graph(tn_reader *reader, tn_bytes message) {
    if (reader->depth++ > TN_MAX_NESTING)
        tn_raise(TN_UNSUPPORTED, "subgraphs nest more than %d deep", TN_MAX_NESTING);
    tn_arena *arena = reader->arena;
    tn_onnx_graph graph = {.name = "", .zipped.arena = arena};
    count_nodes(reader, message, GRAPH_NODE);
    for (tn_field field; tn_next_field(&message, &field);) {
        switch (field.number) {
        case GRAPH_NAME: graph.name = tn_field_name(arena, &field); break;
        case GRAPH_NODE:
            TN_PUSH(arena, graph.nodes, read_node(reader, tn_field_bytes(&field)));
            break;
        case GRAPH_INITIALIZER:
            TN_PUSH(arena, graph.initializers, tn_read_tensor(reader, tn_field_bytes(&field)));
            break;
        case GRAPH_SPARSE_INITIALIZER:
            TN_PUSH(arena, graph.initializers,
                    tn_read_sparse_tensor(reader, tn_field_bytes(&field)));
            break;
        case GRAPH_INPUT:
            TN_PUSH(arena, graph.inputs, read_port(reader, tn_field_bytes(&field)));
            if (reader->depth == 1) read_map(reader, tn_field_bytes(&field), &graph);
            break;
        case GRAPH_OUTPUT:
            TN_PUSH(arena, graph.outputs, read_port(reader, tn_field_bytes(&field)));
            read_zipped(reader, tn_field_bytes(&field), &graph);
            break;
        default: break;
        }
    }
    settle_initializers(arena, &graph);
    reader->depth--;
    return graph;
}

static tn_onnx_opset read_opset(tn_reader *reader, tn_bytes message) {
    const char *domain = "";
    int64_t version = 0;
    for (tn_field field; tn_next_field(&message, &field);) {
        if (field.number == OPSET_DOMAIN) domain = read_domain(reader, &field);
        if (field.number == OPSET_VERSION) version = tn_field_integer(&field);
    }
    if (version < 0 || version > INT_MAX)
        tn_raise(TN_INVALID_MODEL, "operator set \"%s\" has the impossible version %" PRId64,
                 domain, version);
    return (tn_onnx_opset){domain, (int)version};
}

static tn_onnx_function read_function(tn_reader *reader, tn_bytes message) {
    tn_arena *arena = reader->arena;
    tn_onnx_function function = {.name = "", .domain = "", .overload = ""};
    tn_onnx_graph *body = &function.body;
    count_nodes(reader, message, FUNCTION_NODE);
    reader->depth++;
    for (tn_field field; tn_next_field(&message, &field);) {
        switch (field.number) {
        case FUNCTION_NAME: function.name = tn_field_name(arena, &field); break;
        case FUNCTION_DOMAIN: function.domain = read_domain(reader, &field); break;
        case FUNCTION_OVERLOAD: function.overload = tn_field_name(arena, &field); break;
        case FUNCTION_INPUT:
            TN_PUSH(arena, body->inputs, untyped_port(tn_field_name(arena, &field)));
            break;
        case FUNCTION_OUTPUT:
            TN_PUSH(arena, body->outputs, untyped_port(tn_field_name(arena, &field)));
            break;
        case FUNCTION_NODE:
            TN_PUSH(arena, body->nodes, read_node(reader, tn_field_bytes(&field)));
            break;
        case FUNCTION_ATTRIBUTE_NAME:
            TN_PUSH(arena, function.attribute_names, tn_field_name(arena, &field));
            break;
        case FUNCTION_DEFAULT:
            TN_PUSH(arena, function.defaults, read_attribute(reader, tn_field_bytes(&field)));
            break;
        case FUNCTION_OPSET:
            TN_PUSH(arena, function.opsets, read_opset(reader, tn_field_bytes(&field)));
            break;
        default: break;
        }
    }
    reader->depth--;
    body->name = function.name;
    return function;
}

void tn_read_model(tn_reader *reader, tn_bytes bytes, tn_network *network) {
    tn_arena *arena = reader->arena;
    tn_text annotations = {.arena = arena};
    const char *producer_version = "";
    bool has_graph = false;
    const uint8_t *start = bytes.data;
    for (tn_field field; tn_next_field(&bytes, &field); start = bytes.data) {
        switch (field.number) {
        case MODEL_IR_VERSION: network->ir_version = tn_field_integer(&field); break;
        case MODEL_PRODUCER: network->producer = tn_field_name(arena, &field); break;
        case MODEL_PRODUCER_VERSION: producer_version = tn_field_name(arena, &field); break;
        case MODEL_GRAPH:
            if (has_graph) tn_raise(TN_INVALID_MODEL, "the model has two main graphs");
            has_graph = true;
            network->graph = tn_read_graph(reader, tn_field_bytes(&field));
            break;
        case MODEL_OPSET:
            TN_PUSH(arena, network->opsets, read_opset(reader, tn_field_bytes(&field)));
            break;
        case MODEL_FUNCTION:
            TN_PUSH(arena, network->functions, read_function(reader, tn_field_bytes(&field)));
            break;
        case MODEL_DOMAIN:
        case MODEL_VERSION:
        case MODEL_DOC_STRING:
        case MODEL_METADATA: tn_append(&annotations, start, (size_t)(bytes.data - start)); break;
        default: break;
        }
    }
    if (*producer_version)
        network->producer = tn_format(arena, "%s %s", network->producer, producer_version);
    // Before operator sets were named, there was only the first.
    if (network->opsets.count == 0) TN_PUSH(arena, network->opsets, (tn_onnx_opset){"", 1});
    network->annotations = (tn_bytes){(const uint8_t *)annotations.bytes, annotations.length};
    tn_split_maps(network);
    tn_network_freeze(network);
}
