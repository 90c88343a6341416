// What protobuf.h's varied model must read as, whatever it has been through.
#pragma once

#include "onnx/network.h"
#include "protobuf.h"

static inline void assert_counting(const tn_onnx_tensor *weights) {
    assert_int_equal(weights->type, TN_FLOAT32);
    assert_int_equal(tn_element_count(weights->rank, weights->shape), 300);
    for (int i = 0; i < 300; i++)
        assert_true(tn_read_element(TN_FLOAT32, weights->data, i).real == i);
}

static inline void assert_varied_attributes(const tn_onnx_attributes *list) {
    const tn_onnx_attribute *attributes = list->items;
    assert_int_equal(list->count, 6);
    assert_true(attributes[0].count == 1 && attributes[0].floats[0] == 0.5F);
    assert_int_equal(attributes[1].count, 3);
    assert_memory_equal(attributes[1].integers, ((int64_t[]){-1, 2, 3}), 24);
    assert_int_equal(attributes[2].count, 3);
    assert_string_equal(attributes[2].strings[2].bytes, "q");
    assert_int_equal(attributes[3].kind, TN_ATTRIBUTE_TENSOR);
    assert_memory_equal(attributes[3].tensor->data, ((int32_t[]){0, 0, -7, 0}), 16);
    assert_int_equal(attributes[4].type->kind, TN_SEQUENCE);
    assert_true(attributes[5].kind == TN_ATTRIBUTE_FLOATS && attributes[5].count == 0);
}

static inline void assert_varied_ports(const tn_onnx_graph *graph) {
    assert_int_equal(graph->inputs.count, 2);
    for (int i = 0; i < 2; i++) {
        const tn_port *port = &graph->inputs.items[i];
        assert_int_equal(port->kind, i ? TN_OPTIONAL_SEQUENCE : TN_TENSOR);
        assert_true(port->type == TN_FLOAT32 && port->rank == 3);
        assert_memory_equal(port->shape, ((int64_t[]){-1, 300, -1}), 24);
        assert_string_equal(port->axis_names[0], "batch");
        assert_string_equal(port->axis_names[2], "");
    }
    assert_true(graph->outputs.items[0].type == TN_UNDEFINED && graph->outputs.items[0].rank == -1);
}

static inline void assert_varied(const tn_network *network) {
    const tn_onnx_graph *graph = &network->graph;
    assert_true(network->frozen);
    assert_int_equal(network->ir_version, 10);
    assert_string_equal(network->producer, "maker 1.0");
    assert_same_bytes(network->annotations, entry(14, "licence", "open"));
    assert_int_equal(tn_opset_version(&network->opsets, ""), 21);
    assert_int_equal(tn_opset_version(&network->opsets, "other"), 0);
    assert_varied_ports(graph);

    assert_int_equal(graph->initializers.count, 3);
    assert_counting(&graph->initializers.items[0]);
    const tn_string *strings = graph->initializers.items[1].data;
    assert_true(strcmp(strings[0].bytes, "ab") == 0 && strings[1].length == 0);
    assert_memory_equal(graph->initializers.items[2].data, ((int32_t[]){0, 0, -7, 0}), 16);

    const tn_onnx_node *call = &graph->nodes.items[0], *branch = &graph->nodes.items[1];
    assert_string_equal(call->name, "call");
    assert_string_equal(call->source, "net.py:12");
    assert_varied_attributes(&call->attributes);
    assert_counting(&branch->attributes.items[0].graph->initializers.items[0]);

    const tn_onnx_function *function = &network->functions.items[1];
    assert_ptr_equal(tn_find_function(network, call), function);
    assert_null(tn_find_function(network, branch));
    assert_int_equal(tn_opset_version(&function->opsets, ""), 20);
    assert_string_equal(function->attribute_names.items[0], "f");
    assert_true(function->defaults.items[0].floats[0] == 2);
    assert_string_equal(function->body.inputs.items[1].name, "b");
    assert_string_equal(function->body.nodes.items[0].attributes.items[0].reference, "g");
}
