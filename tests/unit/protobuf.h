// Spells ONNX's messages by their field numbers, sharing nothing with Tenon's own writer.
#pragma once

#include "checks.h"

// The parts end with one that has no data.
static inline tn_bytes join(const tn_bytes *parts) {
    tn_text text = {.arena = &scratch};
    for (int i = 0; parts[i].data; i++) tn_append(&text, parts[i].data, parts[i].size);
    return (tn_bytes){(const uint8_t *)text.bytes, text.length};
}

#define JOIN(...) join((tn_bytes[]){__VA_ARGS__, {NULL, 0}})
#define NOTHING text_bytes("")
#define ARRAY(type, ...)                                                                           \
    ((tn_bytes){(const uint8_t *)(type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})})

static inline tn_bytes varint(uint64_t value) {
    uint8_t *bytes = TN_NEW(&scratch, uint8_t, 10);
    size_t size = 0;
    do {
        bytes[size++] = (uint8_t)(value % 128 + (value >= 128 ? 128 : 0));
        value /= 128;
    } while (value);
    return (tn_bytes){bytes, size};
}

static inline tn_bytes integer(uint64_t number, int64_t value) {
    return JOIN(varint(8 * number), varint((uint64_t)value));
}

static inline tn_bytes single(uint64_t number, float value) {
    return JOIN(varint(8 * number + 5), ARRAY(float, value));
}

static inline tn_bytes field(uint64_t number, tn_bytes value) {
    return JOIN(varint(8 * number + 2), varint(value.size), value);
}

static inline tn_bytes string(uint64_t number, const char *value) {
    return field(number, text_bytes(value));
}

#define MESSAGE(number, ...) field(number, JOIN(__VA_ARGS__))

// Each word of `words`, as a repeated field; "-" is the empty name.
static inline tn_bytes names(uint64_t number, const char *words) {
    tn_bytes all = NOTHING;
    char *rest = tn_format(&scratch, "%s", words);
    for (char *word = strtok_r(rest, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        all = JOIN(all, string(number, strcmp(word, "-") == 0 ? "" : word));
    return all;
}

// The fields of a NodeProto.
static inline tn_bytes operation(const char *type, const char *inputs, const char *outputs) {
    return JOIN(names(1, inputs), names(2, outputs), string(4, type));
}

// These are fields of a GraphProto.
static inline tn_bytes node(const char *type, const char *inputs, const char *outputs) {
    return field(1, operation(type, inputs, outputs));
}

static inline tn_bytes input(const char *name) {
    return field(11, string(1, name));
}

static inline tn_bytes output(const char *name) {
    return field(12, string(1, name));
}

static inline tn_bytes if_node(const char *condition, const char *result, tn_bytes branch) {
    return MESSAGE(1, operation("If", condition, result),
                   MESSAGE(5, string(1, "then_branch"), integer(20, 5), field(6, branch)));
}

// The fields of a TensorProto of rank 1.
static inline tn_bytes tensor(const char *name, tn_type type, int64_t count, tn_bytes data) {
    return JOIN(integer(1, count), integer(2, type), string(8, name), data);
}

static inline tn_bytes entry(uint64_t number, const char *key, const char *value) {
    return MESSAGE(number, string(1, key), string(2, value));
}

static inline tn_bytes model(tn_bytes graph) {
    return JOIN(integer(1, 10), field(7, graph), MESSAGE(8, string(1, ""), integer(2, 21)));
}

// A small model with one of nearly everything.
static inline tn_bytes varied_model(void) {
    float weights[300];
    for (int i = 0; i < TN_COUNT(weights); i++) weights[i] = (float)i;
    tn_bytes raw = field(9, (tn_bytes){(const uint8_t *)weights, sizeof(weights)});
    tn_bytes shape =
        MESSAGE(2, field(1, string(2, "batch")), field(1, integer(1, 300)), field(1, NOTHING));
    tn_bytes type = MESSAGE(1, integer(1, TN_FLOAT32), shape);
    tn_bytes sparse = JOIN(field(1, tensor("sparse", TN_INT32, 1, integer(5, -7))),
                           field(2, tensor("", TN_INT64, 1, integer(7, 2))), integer(3, 4));
    tn_bytes attributes =
        JOIN(MESSAGE(5, string(1, "f"), integer(20, 1), single(2, 0.5F)),
             MESSAGE(5, string(1, "ints"), integer(20, 7), integer(8, -1),
                     field(8, ARRAY(uint8_t, 2, 3))),
             MESSAGE(5, string(1, "strings"), integer(20, 8), names(9, "p - q")),
             MESSAGE(5, string(1, "sparse"), integer(20, 11), field(22, sparse)),
             MESSAGE(5, string(1, "type"), integer(20, 13), field(14, field(4, field(1, type)))),
             MESSAGE(5, string(1, "none"), integer(20, 6)));
    tn_bytes graph =
        JOIN(MESSAGE(1, operation("Scale", "x w", "y"), string(3, "call"), string(7, "local"),
                     string(8, "twice"), string(6, "/app/net.py(12): forward"), attributes),
             if_node("c", "z",
                     JOIN(node("Relu", "y", "r"), output("r"),
                          field(5, tensor("v", TN_FLOAT32, 300, raw)))),
             field(5, tensor("w", TN_FLOAT32, 300, raw)),
             field(5, tensor("s", TN_STRING, 2, names(6, "ab -"))), field(15, sparse),
             MESSAGE(11, string(1, "x"), field(2, type)),
             MESSAGE(11, string(1, "c"), field(2, field(9, field(1, field(4, field(1, type)))))),
             input("w"), output("z"));
    tn_bytes function = JOIN(
        string(1, "Scale"), string(10, "local"), names(4, "a b"), names(5, "o"), string(6, "f"),
        MESSAGE(7, operation("Elu", "a", "o"),
                MESSAGE(5, string(1, "alpha"), integer(20, 1), string(21, "g"))),
        MESSAGE(11, string(1, "g"), integer(20, 1), single(2, 2)),
        MESSAGE(9, string(1, "ai.onnx"), integer(2, 20)));
    return JOIN(string(2, "maker"), string(3, "1.0"), entry(14, "licence", "open"), model(graph),
                MESSAGE(8, string(1, "local"), integer(2, 1)), field(25, function),
                MESSAGE(25, function, string(13, "twice")));
}
