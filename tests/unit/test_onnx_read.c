// Reading and validating models, and what is said about files that are none.
#include "varied_model.h"

#include "onnx/read.h"

static tn_network *network;

static void destroy(void *loaded) {
    tn_network_destroy(loaded);
}

static tn_status keep(tn_status status) {
    assert_int_equal(network != NULL, status == TN_OK);
    tn_defer(&scratch, destroy, network);
    return status;
}

static tn_status parse(tn_bytes bytes) {
    return keep(tn_network_parse(bytes.data, bytes.size, NULL, &network));
}

static tn_status load(const char *path, tn_bytes bytes) {
    write_bytes(path, bytes);
    return keep(tn_network_load(path, &network));
}

static tn_status parse_graph(tn_bytes graph) {
    return parse(model(graph));
}

static void assert_data(tn_bytes expected) {
    const tn_onnx_tensor *read = &network->graph.initializers.items[0];
    size_t size = tn_type_bytes(read->type, tn_element_count(read->rank, read->shape));
    assert_same_bytes((tn_bytes){read->data, size}, expected);
}

TEST(a_varied_model_reads_from_memory_and_from_a_file) {
    assert_ok(parse(varied_model()));
    assert_varied(network);
    assert_false(network->graph.initializers.items[0].mapped);
    assert_ok(load("model.onnx", varied_model()));
    assert_varied(network);
    assert_true(network->graph.initializers.items[0].mapped);
}

static void assert_spelling(tn_type type, int64_t count, tn_bytes data, tn_bytes expected) {
    assert_ok(parse_graph(field(5, tensor("t", type, count, data))));
    assert_data(expected);
}

TEST(typed_fields_become_plain_bytes) {
    assert_spelling(TN_FLOAT32, 2, field(4, ARRAY(float, 1, 2)), ARRAY(float, 1, 2));
    assert_spelling(TN_FLOAT32, 3, JOIN(single(4, 1), field(4, ARRAY(float, 2, 3))),
                    ARRAY(float, 1, 2, 3));
    assert_spelling(TN_COMPLEX128, 1, field(10, ARRAY(double, 1, 2)), ARRAY(double, 1, 2));
    assert_spelling(TN_INT8, 2, JOIN(integer(5, -3), integer(5, 4)), ARRAY(int8_t, -3, 4));
    assert_spelling(TN_FLOAT16, 1, field(5, varint(0x3c00)), ARRAY(uint16_t, 0x3c00));
    assert_spelling(TN_BOOL, 2, JOIN(integer(5, 256), integer(5, 0)), ARRAY(uint8_t, 1, 0));
    assert_spelling(TN_INT4, 3, JOIN(integer(5, 0xf1), integer(5, 2)), ARRAY(uint8_t, 0xf1, 2));
    assert_spelling(TN_INT64, 1, integer(7, INT64_MIN), ARRAY(int64_t, INT64_MIN));
    assert_spelling(TN_UINT32, 1, integer(11, UINT32_MAX), ARRAY(uint32_t, UINT32_MAX));
    assert_spelling(TN_FLOAT32, 0, NOTHING, NOTHING);
}

static tn_status parse_tensor(tn_type type, int64_t count, tn_bytes data) {
    return parse_graph(field(5, tensor("t", type, count, data)));
}

TEST(impossible_tensors_are_refused) {
    assert_fails(parse_tensor(TN_FLOAT32, 2, string(9, "abcd")), TN_INVALID_MODEL,
                 "tensor t holds 4 bytes, but float32 [2] takes 8");
    assert_fails(parse_tensor(TN_INT64, 1LL << 50, NOTHING), TN_INVALID_MODEL, "holds 0 values");
    assert_fails(parse_tensor(TN_STRING, 2, string(6, "a")), TN_INVALID_MODEL, "holds 1 strings");
    assert_fails(parse_tensor(TN_INT8, -1, NOTHING), TN_INVALID_MODEL, "impossible shape [-1]");
    assert_fails(parse_tensor(TN_INT8, 0, integer(1, INT64_MAX)), TN_INVALID_MODEL, "impossible");
    assert_fails(parse_tensor(TN_INT8, 0, string(1, "0123456789abcdef")), TN_UNSUPPORTED,
                 "more than 16");
    assert_fails(parse_tensor(99, 0, NOTHING), TN_UNSUPPORTED, "element type 99");
}

static tn_status parse_sparse(int64_t rows, int64_t row, int64_t column) {
    tn_bytes indices =
        tensor("", TN_INT64, 1, JOIN(integer(1, 2), integer(7, row), integer(7, column)));
    return parse_graph(MESSAGE(15, field(1, tensor("t", TN_UINT8, 1, integer(5, 9))),
                               field(2, indices), integer(3, rows), integer(3, 3)));
}

TEST(sparse_coordinates_are_checked) {
    assert_ok(parse_sparse(2, 1, 1));
    assert_data(ARRAY(uint8_t, 0, 0, 0, 0, 9, 0));
    assert_fails(parse_sparse(2, 0, 3), TN_INVALID_MODEL, "index 3 along an extent of 3");
    assert_fails(parse_sparse(1LL << 40, 0, 0), TN_UNSUPPORTED, "more than 4 GB");
}

TEST(attributes_may_omit_their_kind_or_their_zero) {
    assert_ok(
        parse_graph(MESSAGE(1, operation("A", "", "y"), MESSAGE(5, string(1, "old"), integer(3, 4)),
                            MESSAGE(5, string(1, "zero"), integer(20, 2)))));
    const tn_onnx_attribute *read = network->graph.nodes.items[0].attributes.items;
    assert_true(read[0].kind == TN_ATTRIBUTE_INT && read[0].integers[0] == 4);
    assert_true(read[1].count == 1 && read[1].integers[0] == 0);
    assert_fails(parse_graph(MESSAGE(1, operation("A", "", "y"),
                                     MESSAGE(5, string(1, "body"), integer(20, 5)))),
                 TN_INVALID_MODEL, "attribute body has no value");
}

static tn_bytes external(const char *location, const char *offset) {
    return model(field(5, tensor("w", TN_UINT8, 3,
                                 JOIN(entry(13, "location", location), entry(13, "offset", offset),
                                      integer(14, 1)))));
}

TEST(external_data_is_found_and_checked) {
    assert_fails(load("m.onnx", external("m.data", "2")), TN_IO_ERROR, "m.data is missing");
    write_bytes("m.data", text_bytes("01234"));
    assert_ok(load("m.onnx", external("./m.data", "2")));
    assert_data(text_bytes("234"));
    tn_bytes bytes = external("m.data", "1");
    assert_ok(keep(tn_network_parse(bytes.data, bytes.size, ".", &network)));
    assert_data(text_bytes("123"));
    assert_fails(parse(bytes), TN_INVALID_ARGUMENT, "no folder was given");
    assert_fails(load("m.onnx", external("m.data", "3")), TN_INVALID_MODEL, "m.data is truncated");
    assert_fails(load("m.onnx", external("m.data", "-1")), TN_INVALID_MODEL, "no valid offset");
    assert_fails(load("m.onnx", external("m.data", "18446744073709551616")), TN_INVALID_MODEL,
                 "no valid offset");
    write_bytes("m.data", text_bytes("version https://git-lfs.github.com/spec/v1\n"));
    assert_fails(load("m.onnx", bytes), TN_INVALID_MODEL, "m.data is a Git LFS pointer");
}

TEST(external_data_stays_in_the_models_folder) {
    assert_int_equal(mkdir("in", 0700) | mkdir("inner", 0700), 0);
    write_bytes("inner/other", text_bytes("abc"));
    assert_int_equal(symlink("../inner/other", "in/link") | symlink("../inner", "in/door"), 0);
    const char *locations[] = {"../inner/other", "a/../../absent", "link", "door/other",
                               tn_format(&scratch, "%s/inner/other", (char *)*state)};
    for (int i = 0; i < TN_COUNT(locations); i++)
        assert_fails(load("in/m.onnx", external(locations[i], "0")), TN_INVALID_MODEL,
                     "outside the model's folder");
}

TEST(a_hugging_face_caches_links_work) {
    assert_int_equal(mkdir("blobs", 0700), 0);
    assert_int_equal(mkdir("snapshots", 0700), 0);
    assert_int_equal(mkdir("snapshots/1", 0700), 0);
    tn_bytes bytes = external("m.data", "0");
    write_bytes("blobs/a", bytes);
    write_bytes("blobs/b", text_bytes("abc"));
    assert_int_equal(symlink("../../blobs/a", "snapshots/1/m.onnx"), 0);
    assert_int_equal(symlink("../../blobs/b", "snapshots/1/m.data"), 0);
    assert_ok(keep(tn_network_load("snapshots/1/m.onnx", &network)));
    assert_data(text_bytes("abc"));
    assert_ok(keep(tn_network_parse(bytes.data, bytes.size, "snapshots/1", &network)));

    assert_int_equal(mkdir("snapshots/1/onnx", 0700), 0);
    assert_int_equal(symlink("../../../blobs/a", "snapshots/1/onnx/m.onnx"), 0);
    assert_int_equal(symlink("../../../blobs/b", "snapshots/1/onnx/m.data"), 0);
    assert_ok(keep(tn_network_load("snapshots/1/onnx/m.onnx", &network)));
    assert_data(text_bytes("abc"));

    // Another repository's blobs are outside like any other file.
    assert_int_equal(mkdir("other", 0700), 0);
    assert_int_equal(mkdir("other/blobs", 0700), 0);
    write_bytes("other/blobs/b", text_bytes("abc"));
    assert_int_equal(unlink("snapshots/1/m.data"), 0);
    assert_int_equal(symlink("../../other/blobs/b", "snapshots/1/m.data"), 0);
    assert_fails(keep(tn_network_load("snapshots/1/m.onnx", &network)), TN_INVALID_MODEL,
                 "outside the model's folder");
}

TEST(blobs_that_a_hugging_face_cache_shares_work) {
    const char *folders[] = {"hub",
                             "hub/blobs",
                             "hub/blobs/ab",
                             "hub/repository",
                             "hub/repository/blobs",
                             "hub/repository/snapshots",
                             "hub/repository/snapshots/1"};
    for (int i = 0; i < TN_COUNT(folders); i++) assert_int_equal(mkdir(folders[i], 0700), 0);
    write_bytes("hub/blobs/ab/abcd", text_bytes("abc"));
    assert_int_equal(symlink("../../blobs/ab/abcd", "hub/repository/blobs/b"), 0);
    assert_int_equal(symlink("../../blobs/b", "hub/repository/snapshots/1/m.data"), 0);
    const char *path = "hub/repository/snapshots/1/m.onnx";
    tn_bytes bytes = external("m.data", "0");
    assert_fails(load(path, bytes), TN_INVALID_MODEL, "outside the model's folder");

    write_bytes("hub/blobs/.huggingface-shared-blobs", text_bytes("1\n"));
    assert_ok(load(path, bytes));
    assert_data(text_bytes("abc"));
    assert_string_equal(tn_network_data_file(network, 0), "hub/repository/snapshots/1/m.data");
    assert_null(tn_network_data_file(network, 1));

    // Only a snapshot may lead there.
    assert_int_equal(symlink("blobs/b", "hub/repository/m.data"), 0);
    assert_fails(load("hub/repository/m.onnx", bytes), TN_INVALID_MODEL,
                 "outside the model's folder");
}

#define assert_called(bytes, text) assert_fails(load("f", bytes), TN_INVALID_MODEL, text)

TEST(other_files_are_named_for_what_they_are) {
    assert_called(NOTHING, "f is empty");
    assert_called(text_bytes("hello, world\n"), "f is not an ONNX model");
    assert_called(tensor("t", TN_INT8, 1, string(9, "a")), "f is not an ONNX model");
    assert_called(text_bytes("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
    assert_called(text_bytes("PK\3\4 archive/data.pkl"), "f is a PyTorch checkpoint");
    assert_called(text_bytes("\x80\2\x8a\nl"), "f is a PyTorch checkpoint");
    assert_called(text_bytes("ftrt\1"), "f is a TensorRT engine");
    assert_called(text_bytes("\x89TENON\r\n"), "f is a Tenon engine");
    assert_called(JOIN(ARRAY(uint64_t, 16), text_bytes("{\"w\":{\"dtype\":")), "safetensors");
    tn_bytes whole = model(JOIN(input("x"), output("x")));
    for (size_t size = 2; size < whole.size; size++)
        assert_called(((tn_bytes){whole.data, size}), "f is truncated");
}

static const char *source_of(const char *trace) {
    return tn_trace_source(&scratch, text_bytes(trace));
}

TEST(a_nodes_source_is_the_models_innermost_line) {
    const char *python = "File \"/app/top.py\", line 1, in forward\n    f(x)\n"
                         "  File \"/app/modeling.py\", line 212, in forward\n    g(x)\n"
                         "  File \"/lib/torch/nn/linear.py\", line 9, in forward\n";
    assert_ok(parse_graph(MESSAGE(1, operation("A", "", "y"), entry(9, "namespace", "a"),
                                  entry(9, "pkg.torch.onnx.stack_trace", python))));
    assert_string_equal(network->graph.nodes.items[0].source, "modeling.py:212");
    assert_string_equal(source_of("/lib/torch/a.py(1): f\n/app/b.py(2): g\n/app/c.py(3): h"),
                        "b.py:2");
    assert_string_equal(source_of("C:\\lib\\torch\\a.py(1): f"), "a.py:1");
    assert_string_equal(source_of("Adds two tensors; see a.py(above)"), "");
}

static const char *order(const tn_onnx_graph *graph) {
    tn_text text = {.arena = &scratch};
    for (int i = 0; i < graph->nodes.count; i++) tn_print(&text, "%s ", graph->nodes.items[i].type);
    return tn_text_string(&text);
}

TEST(nodes_follow_what_they_and_their_subgraphs_read) {
    tn_bytes inner = if_node("x", "i", JOIN(node("E", "d", "e"), node("D", "a", "d"), output("b")));
    assert_ok(parse_graph(JOIN(input("x"), if_node("x", "y", inner), node("B", "a -", "b -"),
                               node("A", "x", "- a"), node("C", "x", "c"))));
    assert_string_equal(order(&network->graph), "A B If C ");
    const tn_onnx_graph *branch = network->graph.nodes.items[2].attributes.items[0].graph;
    assert_string_equal(order(branch->nodes.items[0].attributes.items[0].graph), "D E ");
}

TEST(subgraphs_may_shadow_and_keep_their_names_to_themselves) {
    tn_bytes shadowing = JOIN(node("A", "x", "x"), node("B", "x", "y"), output("y"));
    assert_ok(parse_graph(JOIN(input("x"), if_node("x", "y", shadowing), node("C", "y", "z"))));
    assert_string_equal(order(&network->graph), "If C ");
    assert_fails(parse_graph(JOIN(input("x"), if_node("x", "z", shadowing), node("C", "y", "w"))),
                 TN_INVALID_MODEL,
                 "the value y is not an input, an initializer or any node's output\n  at the C "
                 "node that makes w");
}

#define assert_invalid(graph, text) assert_fails(parse_graph(graph), TN_INVALID_MODEL, text)

TEST(broken_graphs_are_refused) {
    assert_invalid(output("y"), "the graph's output y");
    assert_invalid(JOIN(input("x"), node("A", "", "x")), "x is defined twice");
    assert_invalid(JOIN(node("A", "b", "a"), node("B", "a", "b")), "cycle");
    assert_invalid(if_node("", "y", output("y")), "cycle");
    assert_invalid(node("", "", "y"), "names no operator");
    assert_invalid(field(11, field(1, ARRAY(uint8_t, 'a', 0, 'b'))), "zero byte");
    tn_bytes axis = MESSAGE(5, string(1, "axis"), integer(3, 1));
    assert_invalid(MESSAGE(1, operation("A", "", "y"), axis, axis), "axis is given twice");
}

static tn_bytes function_calling(int number, int callee) {
    return MESSAGE(25, string(1, tn_format(&scratch, "F%d", number)),
                   field(7, operation(tn_format(&scratch, "F%d", callee), "", "y")));
}

TEST(nesting_and_recursion_are_bounded) {
    tn_bytes graph = NOTHING, functions = NOTHING;
    for (int i = 0; i < TN_MAX_NESTING; i++) {
        graph = if_node("", "y", graph);
        functions = JOIN(functions, function_calling(i + 1, i));
    }
    assert_ok(parse(JOIN(model(graph), functions)));
    assert_fails(parse_graph(if_node("", "y", graph)), TN_UNSUPPORTED, "nest more than");
    assert_fails(parse(JOIN(model(NOTHING), functions, function_calling(0, -1))), TN_UNSUPPORTED,
                 "call one another more than");
    assert_fails(parse(JOIN(model(NOTHING), function_calling(1, 2), function_calling(2, 1))),
                 TN_INVALID_MODEL, "calls itself");
    assert_fails(parse(JOIN(model(NOTHING), function_calling(1, 2), function_calling(1, 3))),
                 TN_INVALID_MODEL, "defined twice");
}

static void destroy_proto(void *proto) {
    tn_proto_destroy(proto);
}

static tn_proto *parse_proto(tn_bytes bytes, tn_kind kind) {
    tn_proto *proto;
    assert_ok(tn_proto_parse(bytes.data, bytes.size, kind, &proto));
    tn_defer(&scratch, destroy_proto, proto);
    return proto;
}

TEST(data_files_hold_tensors_sequences_and_optionals) {
    tn_bytes one = tensor("t", TN_INT16, 2, field(9, ARRAY(int16_t, 5, 6)));
    tn_bytes sequence = JOIN(string(1, "list"), field(3, one), field(3, one));
    const tn_proto *proto = parse_proto(one, TN_TENSOR);
    assert_string_equal(proto->name, "t");
    assert_true(proto->count == 1 && ((int16_t *)proto->tensors[0].data)[1] == 6);
    assert_int_equal(parse_proto(sequence, TN_SEQUENCE)->count, 2);
    assert_int_equal(parse_proto(NOTHING, TN_SEQUENCE)->count, 0);
    assert_int_equal(parse_proto(field(3, one), TN_OPTIONAL_TENSOR)->count, 1);
    assert_int_equal(parse_proto(field(5, NOTHING), TN_OPTIONAL_SEQUENCE)->count, 0);
    assert_true(parse_proto(integer(2, 3), TN_OPTIONAL_SEQUENCE)->count == TN_ABSENT);
    proto = parse_proto(JOIN(string(1, "maybe"), field(5, sequence)), TN_OPTIONAL_SEQUENCE);
    assert_true(proto->count == 2 && strcmp(proto->name, "maybe") == 0);
    tn_proto *refused;
    assert_fails(tn_proto_parse(sequence.data, sequence.size, TN_OPTIONAL_TENSOR, &refused),
                 TN_INVALID_MODEL, "more than one");
    assert_fails(tn_proto_parse(NULL, 0, TN_TENSOR, &refused), TN_INVALID_MODEL, "no element type");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(a_varied_model_reads_from_memory_and_from_a_file),
        RUN(typed_fields_become_plain_bytes),
        RUN(impossible_tensors_are_refused),
        RUN(sparse_coordinates_are_checked),
        RUN(attributes_may_omit_their_kind_or_their_zero),
        RUN(external_data_is_found_and_checked),
        RUN(external_data_stays_in_the_models_folder),
        RUN(a_hugging_face_caches_links_work),
        RUN(blobs_that_a_hugging_face_cache_shares_work),
        RUN(other_files_are_named_for_what_they_are),
        RUN(a_nodes_source_is_the_models_innermost_line),
        RUN(nodes_follow_what_they_and_their_subgraphs_read),
        RUN(subgraphs_may_shadow_and_keep_their_names_to_themselves),
        RUN(broken_graphs_are_refused),
        RUN(nesting_and_recursion_are_bounded),
        RUN(data_files_hold_tensors_sequences_and_optionals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
