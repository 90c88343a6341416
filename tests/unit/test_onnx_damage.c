// Cut and corrupted models, mostly for the sanitizers' eyes. Each must be refused with a reason, or
// else be a network that can be written and read again.
#include "protobuf.h"

#include <glob.h>

#include "onnx/write.h"

static tn_bytes encode(tn_arena *arena, const tn_network *network) {
    return tn_split_network(arena, network, NULL).model;
}

static void assert_stable(tn_arena *arena, void *network) {
    tn_bytes first = encode(arena, network);
    tn_network *again;
    assert_ok(tn_network_parse(first.data, first.size, NULL, &again));
    assert_same_bytes(encode(arena, again), first);
    tn_network_destroy(again);
}

static bool survives(const uint8_t *bytes, size_t size, const char *folder) {
    tn_network *network;
    tn_error(TN_OK, "%s", "");
    tn_status status = tn_network_parse(bytes, size, folder, &network);
    if (status == TN_OK) {
        assert_ok(tn_with_arena(assert_stable, network));
    } else {
        assert_true(status == TN_INVALID_MODEL || status == TN_UNSUPPORTED ||
                    status == TN_IO_ERROR);
        assert_true(*tn_last_error());
    }
    tn_network_destroy(network);
    return status == TN_OK;
}

// Tries about `places` places, or with 0 every bit.
static void sweep(tn_bytes whole, const char *folder, size_t places) {
    uint8_t *bytes = TN_COPY(&scratch, uint8_t, whole.data, whole.size);
    assert_true(survives(bytes, whole.size, folder));
    size_t step = places ? (8 * whole.size / places) | 1 : 1;
    for (size_t bit = 0; bit < 8 * whole.size; bit += step) {
        if (places || bit % 8 == 0) survives(bytes, bit / 8, folder);
        bytes[bit / 8] ^= 1 << bit % 8;
        survives(bytes, whole.size, folder);
        bytes[bit / 8] ^= 1 << bit % 8;
    }
}

TEST(every_bit_of_a_varied_model) {
    sweep(varied_model(), ".", 0);
}

TEST(places_in_every_case) {
    glob_t found;
    assert_int_equal(glob(TENON_TESTS_FOLDER "/cases/*/*/model.onnx", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *path = found.gl_pathv[i];
        tn_bytes whole = tn_map_file(&scratch, path);
        *strrchr(path, '/') = 0;
        sweep(whole, path, whole.size > 20000 ? 40 : 300);
    }
    globfree(&found);
}

TEST(every_bit_of_a_data_file) {
    tn_bytes sequence = JOIN(field(3, tensor("a", TN_STRING, 2, names(6, "p q"))),
                             field(3, tensor("b", TN_FLOAT32, 1, single(4, 1))),
                             field(3, tensor("c", TN_INT4, 3, string(9, "ab"))));
    tn_bytes whole = field(5, sequence);
    for (size_t bit = 0; bit < 8 * whole.size; bit++) {
        uint8_t *bytes = TN_COPY(&scratch, uint8_t, whole.data, whole.size);
        bytes[bit / 8] ^= 1 << bit % 8;
        for (tn_kind kind = TN_TENSOR; kind <= TN_OPTIONAL_SEQUENCE; kind++) {
            tn_proto *proto;
            tn_status status = tn_proto_parse(bytes, whole.size, kind, &proto);
            assert_true(proto ? status == TN_OK && proto->count <= 3
                              : status == TN_INVALID_MODEL || status == TN_UNSUPPORTED);
            tn_proto_destroy(proto);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RUN(every_bit_of_a_varied_model),
        RUN(places_in_every_case),
        RUN(every_bit_of_a_data_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
