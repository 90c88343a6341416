// The engine file: what it keeps, what it skips and what it refuses.
#include "varied_model.h"

#include "runtime/engine_file.h"

static const int64_t sizes[] = {2, 300, 1, 8, 300, 4};
static const tn_named_shape shapes[] = {{"x", 3, sizes}, {"c", 0, sizes}, {"x", 3, sizes + 3}};
static const tn_build_options options = {.size = sizeof(options),
                                         .precision = TN_PRECISION_BF16,
                                         .shapes = shapes,
                                         .shape_count = 2,
                                         .architecture = 90,
                                         .deterministic = true,
                                         .unoptimized = true,
                                         .sealed = true,
                                         .min_shapes = shapes,
                                         .min_shape_count = 1,
                                         .max_shapes = shapes + 2,
                                         .max_shape_count = 1};

static tn_engine_file file;

static void destroy(void *network) {
    tn_network_destroy(network);
}

static void read_file(void *path) {
    file = tn_read_engine_file(path);
    tn_defer(&scratch, destroy, file.network);
}

static tn_status read_bytes(tn_bytes bytes) {
    write_bytes("other", bytes);
    return tn_protect(read_file, "other");
}

static tn_bytes write_engine(tn_bytes source) {
    tn_network *network;
    assert_ok(tn_network_parse(source.data, source.size, NULL, &network));
    tn_store *store = tn_store_create(&scratch, "");
    tn_store_put(store, (tn_blob){TN_BLOB_DEVICE_CODE, {1, 2}, text_bytes("code")});
    tn_store_put(store, (tn_blob){TN_BLOB_TUNING, {3, 4}, NOTHING});
    tn_write_engine((tn_engine_target){.path = "engine"}, network, &options, TN_DEVICE_CUDA, store);
    tn_network_destroy(network);
    return tn_map_file(&scratch, "engine");
}

static void assert_shapes(const tn_named_shape *found, int count, const tn_named_shape *expected,
                          int expected_count) {
    assert_int_equal(count, expected_count);
    for (int i = 0; i < expected_count; i++) {
        assert_string_equal(found[i].name, expected[i].name);
        assert_int_equal(found[i].rank, expected[i].rank);
        assert_memory_equal(found[i].shape, expected[i].shape, 8 * (size_t)expected[i].rank);
    }
}

static void assert_whole(void) {
    const tn_build_options *build = &file.build;
    assert_varied(file.network);
    const tn_onnx_tensor *weights = &file.network->graph.initializers.items[0];
    assert_true(weights->mapped && (uintptr_t)weights->data % 64 == 0);
    assert_int_equal(file.device, TN_DEVICE_CUDA);
    assert_int_equal(build->size, sizeof(*build));
    assert_true(build->precision == TN_PRECISION_BF16 && build->architecture == 90);
    assert_true(build->deterministic && build->unoptimized && build->sealed);
    assert_shapes(build->shapes, build->shape_count, shapes, 2);
    assert_shapes(build->min_shapes, build->min_shape_count, shapes, 1);
    assert_shapes(build->max_shapes, build->max_shape_count, shapes + 2, 1);
    assert_int_equal(file.blobs.count, 2);
    assert_int_equal(file.blobs.items[0].kind, TN_BLOB_DEVICE_CODE);
    assert_true(tn_hash_equal(file.blobs.items[0].key, (tn_hash){1, 2}));
    assert_same_bytes(file.blobs.items[0].bytes, text_bytes("code"));
    assert_same_bytes(file.blobs.items[1].bytes, NOTHING);
}

TEST(an_engine_keeps_everything) {
    write_engine(varied_model());
    assert_true(tn_is_engine_file("engine"));
    assert_ok(tn_protect(read_file, "engine"));
    assert_whole();

    tn_write_engine((tn_engine_target){.path = "engine"}, file.network, &(tn_build_options){0},
                    TN_DEVICE_CPU, NULL);
    assert_whole();
    assert_ok(tn_protect(read_file, "engine"));
    assert_varied(file.network);
    assert_true(file.device == TN_DEVICE_CPU && !file.build.sealed && !file.build.shapes &&
                !file.blobs.count);
}

// Never write this file again: it stands for the engines that users have stored.
TEST(a_stored_engine_of_format_1_opens) {
    assert_ok(tn_protect(read_file, TENON_TESTS_FOLDER "/engines/format_1_varied.tenon"));
    assert_whole();
}

TEST(weights_may_end_anywhere_around_a_chunk) {
    enum { TWO_CHUNKS = 2 << 20 };
    uint8_t *data = TN_NEW(&scratch, uint8_t, TWO_CHUNKS);
    for (int i = 0; i < TWO_CHUNKS; i++) data[i] = (uint8_t)(i % 251);
    static const size_t shortfalls[] = {0, 64, 79, 80, 81};
    for (int i = 0; i < TN_COUNT(shortfalls); i++) {
        tn_bytes weights = {data, TWO_CHUNKS - shortfalls[i]};
        write_engine(
            model(field(5, tensor("w", TN_UINT8, (int64_t)weights.size, field(9, weights)))));
        assert_ok(tn_protect(read_file, "engine"));
        assert_memory_equal(file.network->graph.initializers.items[0].data, data, weights.size);
    }
}

TEST(any_changed_or_missing_byte_is_noticed) {
    tn_bytes whole = write_engine(varied_model());
    uint8_t *bytes = TN_COPY(&scratch, uint8_t, whole.data, whole.size);
    for (size_t i = 1; i < whole.size; i++) {
        assert_fails(read_bytes((tn_bytes){bytes, i}), TN_INVALID_MODEL, "other is truncated");
        bytes[i] ^= 1 << i % 8;
        const char *verdict = i < 8 ? "other is not a Tenon engine" : "other is damaged";
        assert_fails(read_bytes((tn_bytes){bytes, whole.size}), TN_INVALID_MODEL, verdict);
        bytes[i] ^= 1 << i % 8;
    }
    assert_fails(read_bytes(JOIN(whole, text_bytes("x"))), TN_INVALID_MODEL, "follows its end");
}

static tn_bytes checksummed(tn_bytes bytes) {
    tn_hash sum = tn_hash_bytes((tn_hash){0}, bytes.data, bytes.size);
    return JOIN(bytes, ARRAY(uint64_t, sum.low, sum.high));
}

// These two follow docs/engine-format.md.
static tn_bytes section(uint32_t kind, uint32_t blob_kind, tn_bytes contents) {
    static const uint8_t zeros[64];
    return checksummed(JOIN(ARRAY(uint32_t, kind, blob_kind), ARRAY(uint64_t, contents.size),
                            (tn_bytes){zeros, 48}, contents,
                            (tn_bytes){zeros, (48 - contents.size) % 64}));
}

static tn_bytes engine(uint64_t version, tn_bytes sections) {
    return JOIN(checksummed(JOIN(text_bytes("\x89TENON\r\n"),
                                 ARRAY(uint64_t, version, 64 + sections.size, '9', 0, 0))),
                sections);
}

TEST(what_a_later_release_adds_is_skipped) {
    tn_bytes network = JOIN(section(2, 0, NOTHING), section(1, 0, varied_model()));
    tn_bytes later_options = section(3, 0, JOIN(string(50, "new"), integer(4, 89)));
    tn_bytes sections =
        JOIN(section(99, 0, text_bytes("new")), section(4, 99, NOTHING), network, later_options);
    assert_ok(read_bytes(engine(1, sections)));
    assert_varied(file.network);
    assert_true(file.build.architecture == 89 && file.blobs.count == 0);

    assert_fails(read_bytes(engine(2, sections)), TN_UNSUPPORTED, "engine format 2, from Tenon 9,");
    assert_fails(read_bytes(engine(1, JOIN(network, section(3, 0, integer(2, 77))))),
                 TN_UNSUPPORTED, "precision option is 77");
    assert_fails(read_bytes(engine(1, network)), TN_INVALID_MODEL, "a section is missing");
    assert_fails(read_bytes(engine(1, JOIN(sections, network))), TN_INVALID_MODEL, "twice");
}

TEST(an_engine_that_names_no_device_opens_on_the_best) {
    tn_network *network;
    tn_port x = {.size = sizeof x, .name = "x", .type = TN_FLOAT32, .rank = -1};
    assert_ok(tn_network_create(21, &network));
    tn_defer(&scratch, destroy, network);
    assert_ok(tn_network_add_input(network, &x));
    assert_ok(tn_network_add_output(network, &x));
    tn_write_engine((tn_engine_target){.path = "engine"}, network, &(tn_build_options){0},
                    TN_DEVICE_BEST, NULL);
    tn_engine *opened;
    tn_runtime_options runtime = {.size = sizeof runtime, .cache = ""};
    assert_ok(tn_engine_load("engine", &runtime, &opened));
    assert_int_not_equal(tn_engine_device(opened), TN_DEVICE_BEST);
    tn_engine_destroy(opened);
}

TEST(other_files_are_not_engines) {
    assert_fails(read_bytes(NOTHING), TN_INVALID_MODEL, "other is empty");
    assert_fails(read_bytes(text_bytes("ftrt")), TN_INVALID_MODEL, "a TensorRT engine");
    assert_fails(read_bytes(varied_model()), TN_INVALID_MODEL, "tenon build");
    assert_false(tn_is_engine_file("other") || tn_is_engine_file("absent") ||
                 tn_is_engine_file(".") || tn_is_engine_file(NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(an_engine_keeps_everything),
        RUN(a_stored_engine_of_format_1_opens),
        RUN(weights_may_end_anywhere_around_a_chunk),
        RUN(any_changed_or_missing_byte_is_noticed),
        RUN(what_a_later_release_adds_is_skipped),
        RUN(an_engine_that_names_no_device_opens_on_the_best),
        RUN(other_files_are_not_engines),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
