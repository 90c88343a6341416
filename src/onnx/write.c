// The writer mirrors the reader, one function for each message. Every function here runs twice,
// first to measure (see wire.h), so weights go from where they lie to the file with no copy
// between.
#include "onnx/write.h"

#include <string.h>

#include "base/text.h"
#include "onnx/schema.h"
#include "onnx/wire.h"

enum {
    SMALLEST_WEIGHT = 1024,
    PIECE_BYTES = 4 << 20,
    // The first in which an initializer need not be an input too.
    OLDEST_IR_VERSION = 4,
};

typedef struct encoder {
    tn_wire_writer wire;
    const char *location; // of the weights; NULL to keep every tensor inside
    tn_split_model split;
    tn_table offsets; // a weight's tn_bytes to its offset
    tn_table maps;    // of the main graph or function being written, by the names of their parts
} encoder;

// Pieces end on round addresses, so that no page straddles two and escapes eviction. The kernel
// maps pages around each one that is read, so each eviction takes in the piece before too.
static void stream_bytes(tn_bytes bytes, bool mapped, tn_sink *sink, void *argument) {
    for (size_t done = 0, kept = 0; done < bytes.size;) {
        size_t size = PIECE_BYTES - (uintptr_t)(bytes.data + done) % PIECE_BYTES;
        if (size > bytes.size - done) size = bytes.size - done;
        sink(argument, bytes.data + done, size);
        if (mapped) tn_evict_mapped(bytes.data + kept, done + size - kept);
        kept = done;
        done += size;
    }
}

void tn_stream_weights(const tn_split_model *split, tn_sink *sink, void *argument) {
    static const uint8_t zeros[TN_WEIGHT_ALIGNMENT];
    size_t position = 0;
    for (int i = 0; i < split->weights.count; i++) {
        const tn_weight *weight = &split->weights.items[i];
        sink(argument, zeros, weight->offset - position);
        stream_bytes(weight->bytes, weight->mapped, sink, argument);
        position = weight->offset + weight->bytes.size;
    }
}

static void put_if_named(encoder *out, int number, const char *name) {
    if (name && *name) tn_put_name(&out->wire, number, name);
}

static void put_names(encoder *out, int number, const tn_names *names) {
    for (int i = 0; i < names->count; i++) tn_put_name(&out->wire, number, names->items[i]);
}

// Only a map whose parts are still inputs is one.
static void find_maps(encoder *out, const tn_onnx_graph *graph) {
    tn_table inputs = {.arena = out->wire.arena};
    out->maps = inputs;
    for (int i = 0; graph->maps.count && i < graph->inputs.count; i++)
        tn_name_set(&inputs, graph->inputs.items[i].name, graph);
    for (int i = 0; i < graph->maps.count; i++) {
        const tn_onnx_map *map = &graph->maps.items[i];
        if (!tn_name_get(&inputs, map->keys) || !tn_name_get(&inputs, map->values)) continue;
        tn_name_set(&out->maps, map->keys, map);
        tn_name_set(&out->maps, map->values, map);
    }
}

// A map is written in the place of its keys, and nothing in that of its values.
static void put_value_name(encoder *out, int number, const char *name) {
    const tn_onnx_map *map = tn_name_get(&out->maps, name);
    if (!map || !strcmp(name, map->keys)) tn_put_name(&out->wire, number, map ? map->name : name);
}

static void put_external_entry(encoder *out, const char *key, const char *value) {
    int entry = tn_open_message(&out->wire, TENSOR_EXTERNAL_DATA);
    tn_put_name(&out->wire, ENTRY_KEY, key);
    tn_put_name(&out->wire, ENTRY_VALUE, value);
    tn_close_message(&out->wire, entry);
}

static void put_external_data(encoder *out, tn_bytes bytes, bool mapped) {
    tn_arena *arena = out->wire.arena;
    const char *offset = tn_table_get(&out->offsets, &bytes, sizeof(bytes));
    if (!offset) {
        tn_split_model *split = &out->split;
        size_t start = (split->weights_size + TN_WEIGHT_ALIGNMENT - 1) / TN_WEIGHT_ALIGNMENT *
                       TN_WEIGHT_ALIGNMENT;
        TN_PUSH(arena, split->weights, (tn_weight){bytes, mapped, start});
        split->weights_size = start + bytes.size;
        offset = tn_format(arena, "%zu", start);
        tn_table_set(&out->offsets, &bytes, sizeof(bytes), offset);
    }
    put_external_entry(out, "location", out->location);
    put_external_entry(out, "offset", offset);
    put_external_entry(out, "length", tn_format(arena, "%zu", bytes.size));
    tn_put_integer(&out->wire, TENSOR_IS_EXTERNAL, 1);
}

static void to_wire(void *wire, const void *data, size_t size) {
    tn_put_raw(wire, data, size);
}

static void put_tensor_fields(encoder *out, const tn_onnx_tensor *tensor) {
    tn_wire_writer *wire = &out->wire;
    for (int i = 0; i < tensor->rank; i++) tn_put_integer(wire, TENSOR_DIMS, tensor->shape[i]);
    tn_put_integer(wire, TENSOR_TYPE, tensor->type);
    put_if_named(out, TENSOR_NAME, tensor->name);
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    tn_bytes bytes = {tensor->data, tn_type_bytes(tensor->type, count)};
    if (tensor->type == TN_STRING) {
        const tn_string *strings = tensor->data;
        for (int64_t i = 0; i < count; i++)
            tn_put_bytes(wire, TENSOR_STRING_DATA, strings[i].bytes, strings[i].length);
    } else if (out->location && bytes.size >= SMALLEST_WEIGHT) {
        put_external_data(out, bytes, tensor->mapped);
    } else {
        int raw = tn_open_message(wire, TENSOR_RAW_DATA);
        stream_bytes(bytes, tensor->mapped && wire->emitting, to_wire, wire);
        tn_close_message(wire, raw);
    }
}

static void put_tensor(encoder *out, int number, const tn_onnx_tensor *tensor) {
    int message = tn_open_message(&out->wire, number);
    put_tensor_fields(out, tensor);
    tn_close_message(&out->wire, message);
}

static void put_port_shape(encoder *out, const tn_port *port) {
    tn_wire_writer *wire = &out->wire;
    int shape = tn_open_message(wire, TYPE_SHAPE);
    for (int i = 0; i < port->rank; i++) {
        int dimension = tn_open_message(wire, SHAPE_DIMENSION);
        if (port->shape[i] >= 0)
            tn_put_integer(wire, DIMENSION_SIZE, port->shape[i]);
        else if (port->axis_names)
            put_if_named(out, DIMENSION_NAME, port->axis_names[i]);
        tn_close_message(wire, dimension);
    }
    tn_close_message(wire, shape);
}

static void put_type(encoder *out, int number, const tn_port *port) {
    tn_wire_writer *wire = &out->wire;
    int opened[6], depth = 0;
    opened[depth++] = tn_open_message(wire, number);
    if (port->kind == TN_OPTIONAL_TENSOR || port->kind == TN_OPTIONAL_SEQUENCE) {
        opened[depth++] = tn_open_message(wire, TYPE_OPTIONAL);
        opened[depth++] = tn_open_message(wire, TYPE_ELEMENT);
    }
    if (port->kind == TN_SEQUENCE || port->kind == TN_OPTIONAL_SEQUENCE) {
        opened[depth++] = tn_open_message(wire, TYPE_SEQUENCE);
        opened[depth++] = tn_open_message(wire, TYPE_ELEMENT);
    }
    opened[depth++] = tn_open_message(wire, TYPE_TENSOR);
    tn_put_integer(wire, TYPE_ELEMENT, port->type);
    if (port->rank >= 0) put_port_shape(out, port);
    while (depth) tn_close_message(wire, opened[--depth]);
}

// `declared`, unless it is NULL, is a type to write in place of the port's.
static void put_port(encoder *out, int number, const tn_port *port, const tn_bytes *declared) {
    const tn_onnx_map *map = tn_name_get(&out->maps, port->name);
    if (map && !strcmp(port->name, map->values)) return;
    int message = tn_open_message(&out->wire, number);
    put_value_name(out, VALUE_NAME, port->name);
    if (map) declared = &map->type;
    if (declared)
        tn_put_bytes(&out->wire, VALUE_TYPE, declared->data, declared->size);
    else if (port->type != TN_UNDEFINED || port->kind != TN_TENSOR || port->rank > 0)
        put_type(out, VALUE_TYPE, port);
    tn_close_message(&out->wire, message);
}

static void put_graph(encoder *out, int number, const tn_onnx_graph *graph);

static int value_field(int kind) {
#define X(spelt, field, read_as, list)                                                             \
    if (kind == (spelt)) return field;
    ATTRIBUTE_KINDS(X)
#undef X
    tn_raise(TN_INTERNAL, "internal error: an attribute has kind %d", kind);
}

static void put_attribute_value(encoder *out, const tn_onnx_attribute *attribute, int index) {
    int field = value_field(attribute->kind);
    if (attribute->floats)
        tn_put_float(&out->wire, field, attribute->floats[index]);
    else if (attribute->integers)
        tn_put_integer(&out->wire, field, attribute->integers[index]);
    else if (attribute->strings)
        tn_put_bytes(&out->wire, field, attribute->strings[index].bytes,
                     attribute->strings[index].length);
    else if (attribute->tensor)
        put_tensor(out, field, &attribute->tensor[index]);
    else if (attribute->graph)
        put_graph(out, field, &attribute->graph[index]);
    else
        put_type(out, field, &attribute->type[index]);
}

static void put_attributes(encoder *out, int number, const tn_onnx_attributes *attributes) {
    for (int i = 0; i < attributes->count; i++) {
        const tn_onnx_attribute *attribute = &attributes->items[i];
        int message = tn_open_message(&out->wire, number);
        tn_put_name(&out->wire, ATTRIBUTE_NAME, attribute->name);
        for (int j = 0; j < attribute->count; j++) put_attribute_value(out, attribute, j);
        tn_put_integer(&out->wire, ATTRIBUTE_KIND, attribute->kind);
        put_if_named(out, ATTRIBUTE_REFERENCE, attribute->reference);
        tn_close_message(&out->wire, message);
    }
}

// As a stack trace of one frame, which reading turns back into the same source.
static void put_source(encoder *out, const char *source) {
    const char *colon = source ? strrchr(source, ':') : NULL;
    if (colon)
        tn_put_name(&out->wire, NODE_DOC_STRING,
                    tn_format(out->wire.arena, "File \"%.*s\", line %s", (int)(colon - source),
                              source, colon + 1));
}

static void put_nodes(encoder *out, int number, const tn_onnx_graph *graph) {
    for (int i = 0; i < graph->nodes.count; i++) {
        const tn_onnx_node *node = &graph->nodes.items[i];
        int message = tn_open_message(&out->wire, number);
        for (int j = 0; j < node->inputs.count; j++)
            put_value_name(out, NODE_INPUT, node->inputs.items[j]);
        put_names(out, NODE_OUTPUT, &node->outputs);
        put_if_named(out, NODE_NAME, node->name);
        put_if_named(out, NODE_TYPE, node->type);
        put_attributes(out, NODE_ATTRIBUTE, &node->attributes);
        put_source(out, node->source);
        put_if_named(out, NODE_DOMAIN, node->domain);
        put_if_named(out, NODE_OVERLOAD, node->overload);
        tn_close_message(&out->wire, message);
    }
}

static void put_graph_fields(encoder *out, const tn_onnx_graph *graph) {
    put_nodes(out, GRAPH_NODE, graph);
    // ONNX's checker insists on a name.
    tn_put_name(&out->wire, GRAPH_NAME, graph->name && *graph->name ? graph->name : "graph");
    for (int i = 0; i < graph->initializers.count; i++)
        put_tensor(out, GRAPH_INITIALIZER, &graph->initializers.items[i]);
    for (int i = 0; i < graph->inputs.count; i++)
        put_port(out, GRAPH_INPUT, &graph->inputs.items[i], NULL);
    for (int i = 0; i < graph->outputs.count; i++)
        put_port(out, GRAPH_OUTPUT, &graph->outputs.items[i],
                 tn_name_get(&graph->zipped, graph->outputs.items[i].name));
}

static void put_graph(encoder *out, int number, const tn_onnx_graph *graph) {
    int message = tn_open_message(&out->wire, number);
    put_graph_fields(out, graph);
    tn_close_message(&out->wire, message);
}

static void put_opsets(encoder *out, int number, const tn_onnx_opsets *opsets) {
    for (int i = 0; i < opsets->count; i++) {
        int message = tn_open_message(&out->wire, number);
        tn_put_name(&out->wire, OPSET_DOMAIN, opsets->items[i].domain);
        tn_put_integer(&out->wire, OPSET_VERSION, opsets->items[i].version);
        tn_close_message(&out->wire, message);
    }
}

static void put_function(encoder *out, const tn_onnx_function *function) {
    const tn_onnx_graph *body = &function->body;
    find_maps(out, body);
    int message = tn_open_message(&out->wire, MODEL_FUNCTION);
    tn_put_name(&out->wire, FUNCTION_NAME, function->name);
    for (int i = 0; i < body->inputs.count; i++)
        put_value_name(out, FUNCTION_INPUT, body->inputs.items[i].name);
    for (int i = 0; i < body->outputs.count; i++)
        tn_put_name(&out->wire, FUNCTION_OUTPUT, body->outputs.items[i].name);
    put_names(out, FUNCTION_ATTRIBUTE_NAME, &function->attribute_names);
    put_nodes(out, FUNCTION_NODE, body);
    put_opsets(out, FUNCTION_OPSET, &function->opsets);
    tn_put_name(&out->wire, FUNCTION_DOMAIN, function->domain);
    put_attributes(out, FUNCTION_DEFAULT, &function->defaults);
    put_if_named(out, FUNCTION_OVERLOAD, function->overload);
    tn_close_message(&out->wire, message);
}

static void put_model(encoder *out, const tn_network *network) {
    tn_put_integer(&out->wire, MODEL_IR_VERSION,
                   network->ir_version < OLDEST_IR_VERSION ? OLDEST_IR_VERSION
                                                           : network->ir_version);
    put_if_named(out, MODEL_PRODUCER, network->producer);
    tn_put_raw(&out->wire, network->annotations.data, network->annotations.size);
    find_maps(out, &network->graph);
    put_graph(out, MODEL_GRAPH, &network->graph);
    put_opsets(out, MODEL_OPSET, &network->opsets);
    for (int i = 0; i < network->functions.count; i++)
        put_function(out, &network->functions.items[i]);
}

tn_split_model tn_split_network(tn_arena *arena, const tn_network *network, const char *location) {
    encoder out = {.wire.arena = arena, .location = location, .offsets.arena = arena};
    put_model(&out, network);
    tn_start_emitting(&out.wire, NULL, arena);
    put_model(&out, network);
    out.split.model = (tn_bytes){out.wire.memory, out.wire.position};
    return out.split;
}

tn_bytes tn_encode_graph(tn_arena *arena, const tn_onnx_graph *graph) {
    encoder out = {.wire.arena = arena};
    put_graph_fields(&out, graph);
    tn_start_emitting(&out.wire, NULL, arena);
    put_graph_fields(&out, graph);
    return (tn_bytes){out.wire.memory, out.wire.position};
}

static void put_proto(encoder *out, const char *name, tn_kind kind, const tn_tensor *tensors,
                      int count) {
    // A container says what it holds: nothing, tensors or a sequence.
    enum { ELEMENT_KIND = 2, TENSORS = 1, SEQUENCES = 3 };
    if (kind != TN_TENSOR) {
        put_if_named(out, CONTAINER_NAME, name);
        tn_put_integer(&out->wire, ELEMENT_KIND,
                       count == TN_ABSENT             ? 0
                       : kind == TN_OPTIONAL_SEQUENCE ? SEQUENCES
                                                      : TENSORS);
    }
    if (kind == TN_OPTIONAL_SEQUENCE && count != TN_ABSENT) {
        int message = tn_open_message(&out->wire, CONTAINER_SEQUENCE);
        put_proto(out, "", TN_SEQUENCE, tensors, count);
        tn_close_message(&out->wire, message);
        return;
    }
    for (const tn_tensor *t = tensors; t < tensors + (count > 0 ? count : 0); t++) {
        tn_onnx_tensor tensor = {
            kind == TN_TENSOR ? name : "", t->type, t->rank, t->shape, t->data, false};
        if (kind == TN_TENSOR)
            put_tensor_fields(out, &tensor);
        else
            put_tensor(out, CONTAINER_TENSOR, &tensor);
    }
}

void tn_save_proto(tn_arena *arena, const char *path, const tn_port *port, const tn_tensor *tensors,
                   int count) {
    encoder out = {.wire.arena = arena};
    put_proto(&out, port->name, port->kind, tensors, count);
    tn_output_file *file = tn_create_file(arena, path);
    tn_start_emitting(&out.wire, file, NULL);
    put_proto(&out, port->name, port->kind, tensors, count);
    tn_commit_file(file, false);
}

typedef struct saving {
    const tn_network *network;
    const char *path;
    size_t largest_model;
} saving;

static void to_file(void *file, const void *data, size_t size) {
    tn_write_file(file, data, size);
}

static void save(tn_arena *arena, void *argument) {
    const saving *call = argument;
    // A network under construction belongs to one thread, and sorting changes nothing that it
    // means.
    tn_network_validate((tn_network *)call->network);
    encoder out = {.wire.arena = arena};
    put_model(&out, call->network);
    tn_output_file *file = tn_create_file(arena, call->path);
    if (out.wire.position <= call->largest_model) {
        tn_start_emitting(&out.wire, file, NULL);
        put_model(&out, call->network);
    } else {
        const char *path = tn_format(arena, "%s.data", call->path), *slash = strrchr(path, '/');
        tn_split_model split = tn_split_network(arena, call->network, slash ? slash + 1 : path);
        tn_write_file(file, split.model.data, split.model.size);
        tn_output_file *weights = tn_create_file(arena, path);
        tn_stream_weights(&split, to_file, weights);
        // Both are whole on the disk before either takes an old file's place.
        tn_flush_file(file, true);
        tn_commit_file(weights, true);
    }
    tn_commit_file(file, true);
}

tn_status tn_save_network(const tn_network *network, const char *path, size_t largest_model) {
    if (!network || !path)
        return tn_error(TN_INVALID_ARGUMENT, "tn_network_save needs a network and a path");
    return tn_with_arena(save, &(saving){network, path, largest_model});
}

tn_status tn_network_save(const tn_network *network, const char *path) {
    // Protobuf's libraries stop at 2 GB, and some a little before.
    return tn_save_network(network, path, INT32_MAX - (1 << 20));
}
