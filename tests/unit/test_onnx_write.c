// Building networks through calls, and saving them.
#include "varied_model.h"

#include "onnx/write.h"

static void destroy(void *network) {
    tn_network_destroy(network);
}

static void freeze(void *network) {
    tn_network_freeze(network);
}

static tn_network *create(int opset) {
    tn_network *network;
    assert_ok(tn_network_create(opset, &network));
    tn_defer(&scratch, destroy, network);
    return network;
}

static tn_network *load(const char *path) {
    tn_network *network;
    assert_ok(tn_network_load(path, &network));
    tn_defer(&scratch, destroy, network);
    return network;
}

static tn_status add_node(tn_network *network, const char *type, const char *from, const char *to,
                          const tn_attribute *attribute) {
    tn_operation added = {.size = sizeof(added),
                          .type = type,
                          .inputs = &from,
                          .input_count = 1,
                          .outputs = &to,
                          .output_count = 1,
                          .attributes = attribute,
                          .attribute_count = attribute != NULL};
    return tn_network_add_operation(network, &added);
}

#define PORT(...) (&(tn_port){.size = sizeof(tn_port), __VA_ARGS__})

TEST(saving_keeps_everything_even_over_the_source) {
    write_bytes("m.onnx", varied_model());
    const tn_network *network = load("m.onnx");
    assert_ok(tn_network_save(network, "m.onnx"));
    assert_varied(network);
    assert_varied(load("m.onnx"));
    assert_int_equal(count_files("."), 1);
}

TEST(a_large_models_weights_go_beside_it) {
    write_bytes("m.onnx", varied_model());
    assert_int_equal(mkdir("out", 0700), 0);
    assert_ok(tn_save_network(load("m.onnx"), "out/large.onnx", 2000));
    assert_varied(load("out/large.onnx"));
    assert_int_equal(tn_map_file(&scratch, "out/large.onnx.data").size, 1216 + 1200);
    assert_true(tn_map_file(&scratch, "out/large.onnx").size < 2000);
}

TEST(tied_weights_are_written_once) {
    write_bytes("m.data", text_bytes(tn_format(&scratch, "%5000d", 1)));
    tn_bytes external = JOIN(entry(13, "location", "m.data"), integer(14, 1));
    write_bytes("m.onnx", model(JOIN(field(5, tensor("a", TN_UINT8, 5000, external)),
                                     field(5, tensor("b", TN_UINT16, 2500, external)))));
    assert_int_equal(tn_split_network(&scratch, load("m.onnx"), "w").weights_size, 5000);
}

TEST(calls_copy_what_they_are_given) {
    tn_network *network = create(21), *branch;
    char name[] = "x";
    int64_t shape[] = {-1, 2}, axes[] = {1, 0};
    tn_string word = {name, 1};
    assert_ok(tn_network_create(21, &branch));
    assert_ok(add_node(branch, "Transpose", "late", "t",
                       &(tn_attribute){"perm", TN_ATTRIBUTE_INTS, 2, axes}));
    assert_ok(tn_network_add_output(branch, PORT(.name = "t")));
    assert_ok(add_node(network, "If", name, "y",
                       &(tn_attribute){"then_branch", TN_ATTRIBUTE_GRAPH, 0, branch}));
    tn_network_destroy(branch);
    assert_ok(add_node(network, "Elu", name, "late",
                       &(tn_attribute){"alpha", TN_ATTRIBUTE_FLOAT, 0, &(float){3}}));
    assert_ok(tn_network_add_input(network,
                                   PORT(.name = name, .type = TN_FLOAT32, .rank = 2, .shape = shape,
                                        .axis_names = (const char *[]){name, NULL})));
    assert_ok(
        tn_network_add_constant(network, "word", &(tn_tensor){.type = TN_STRING, .data = &word}));
    assert_ok(tn_network_add_output(network, PORT(.name = "y")));
    name[0] = '?';
    shape[1] = axes[0] = 9;

    assert_ok(tn_network_save(network, "m.onnx"));
    assert_false(network->frozen);
    const tn_onnx_graph *graph = &load("m.onnx")->graph;
    assert_true(graph->nodes.items[0].attributes.items[0].floats[0] == 3);
    const tn_onnx_graph *inner = graph->nodes.items[1].attributes.items[0].graph;
    assert_int_equal(inner->nodes.items[0].attributes.items[0].integers[0], 1);
    assert_string_equal(graph->inputs.items[0].axis_names[0], "x");
    assert_int_equal(graph->inputs.items[0].shape[1], 2);
    assert_string_equal(((const tn_string *)graph->initializers.items[0].data)->bytes, "x");
    assert_true(graph->outputs.items[0].rank == -1);
}

#define assert_refused(call, text) assert_fails(call, TN_INVALID_ARGUMENT, text)

TEST(bad_calls_change_nothing) {
    tn_network *network = create(18), *none;
    assert_refused(tn_network_create(0, &none), "no operator set 0");
    assert_refused(tn_network_add_input(network, NULL), "something to add");
    assert_refused(tn_network_add_input(network, &(tn_port){.name = "x"}), "size field of tn_port");
    assert_refused(tn_network_add_input(network, PORT(.type = TN_INT8)), "needs a name");
    assert_refused(tn_network_add_input(network, PORT(.name = "x", .type = TN_INT8, .rank = 1)),
                   "no shape");
    assert_refused(tn_network_add_constant(network, "c", &(tn_tensor){.type = TN_INT8}), "no data");
    assert_refused(tn_network_add_constant(
                       network, "c", &(tn_tensor){.type = TN_INT8, .memory = TN_DEVICE_MEMORY}),
                   "host memory");
    assert_refused(add_node(network, NULL, "x", "y", NULL), "needs a type");
    assert_refused(add_node(network, "A", "x", "y", &(tn_attribute){"a", 77, 0, NULL}),
                   "no valid kind");
    assert_refused(
        add_node(network, "A", "x", "y", &(tn_attribute){"a", TN_ATTRIBUTE_INT, 1, NULL}),
        "no valid values");
    assert_refused(
        add_node(network, "A", "x", "y", &(tn_attribute){"a", TN_ATTRIBUTE_GRAPH, 1, create(11)}),
        "operator set 11");
    assert_int_equal(network->graph.nodes.count + network->graph.inputs.count +
                         network->graph.initializers.count,
                     0);
}

TEST(a_failed_freeze_can_be_put_right) {
    tn_network *network = create(18);
    assert_ok(add_node(network, "Relu", "x", "y", NULL));
    assert_fails(tn_protect(freeze, network), TN_INVALID_MODEL, "the value x");
    assert_fails(tn_network_save(network, "m.onnx"), TN_INVALID_MODEL, "the value x");
    assert_int_equal(count_files("."), 0);
    assert_ok(tn_network_add_input(network, PORT(.name = "x")));
    assert_ok(tn_protect(freeze, network));
    assert_refused(add_node(network, "Relu", "y", "z", NULL), "cannot change");
}

TEST(a_long_chain_in_reverse_is_sorted) {
    enum { LENGTH = 100000 };
    tn_network *network = create(18);
    for (int i = LENGTH; i > 0; i--)
        assert_ok(add_node(network, "Relu", tn_format(&scratch, "%d", i - 1),
                           tn_format(&scratch, "%d", i), NULL));
    assert_ok(tn_network_add_input(network, PORT(.name = "0")));
    assert_ok(tn_protect(freeze, network));
    for (int i = 0; i < LENGTH; i++)
        assert_int_equal(strtol(network->graph.nodes.items[i].inputs.items[0], NULL, 10), i);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(saving_keeps_everything_even_over_the_source),
        RUN(a_large_models_weights_go_beside_it),
        RUN(tied_weights_are_written_once),
        RUN(calls_copy_what_they_are_given),
        RUN(bad_calls_change_nothing),
        RUN(a_failed_freeze_can_be_put_right),
        RUN(a_long_chain_in_reverse_is_sorted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
