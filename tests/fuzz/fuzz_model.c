// An ONNX file, from reading through compiling to a run. Its producer's name picks the back end and
// the options.
#include <string.h>

#include "base/hash.h"
#include "engines.h"
#include "mutations.h"
#include "onnx/write.h"

static const struct {
    tn_device_kind device;
    tn_build_options build;
} settings[] = {
    {TN_DEVICE_REFERENCE, {0}},
    {TN_DEVICE_REFERENCE, {0}},
    {TN_DEVICE_REFERENCE, {.unoptimized = true}},
    {TN_DEVICE_REFERENCE, {.precision = TN_PRECISION_BF16}},
    {TN_DEVICE_CPU, {0}},
    {TN_DEVICE_CPU, {0}},
    {TN_DEVICE_CUDA, {.architecture = 80, .deterministic = true}},
    {TN_DEVICE_CUDA, {.architecture = 90, .precision = TN_PRECISION_FP16}},
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    tn_network *network;
    if (!passes(tn_network_parse(data, size, NULL, &network))) return 0;
    char *text;
    if (passes(tn_network_describe(network, &text))) tn_text_destroy(text);

    int choice = (unsigned char)network->producer[0] % TN_COUNT(settings);
    tn_build_options build = settings[choice].build;
    build.size = sizeof build;
    tn_runtime_options runtime = start_on(settings[choice].device);
    tn_engine *engine;
    if (passes(tn_engine_build(network, &build, &runtime, &engine)))
        use_engine(engine, (tn_bytes){data, size});
    tn_network_destroy(network);
    return 0;
}

typedef struct mutation {
    tn_network *network, *other;
    uint8_t *target;
    size_t capacity, size;
} mutation;

static void mutate(tn_arena *arena, void *argument) {
    mutation *m = argument;
    if (m->other)
        graft_network(m->network, m->other);
    else
        mutate_network(m->network);
    if (one_in(4)) m->network->producer = tn_format(arena, "%d", below(TN_COUNT(settings)));
    tn_bytes model = tn_split_network(arena, m->network, NULL).model;
    if (model.size > m->capacity) return;
    memcpy(m->target, model.data, m->size = model.size);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    seed_choices(seed);
    mutation m = {.target = data, .capacity = capacity};
    if (!one_in(4) && tn_network_parse(data, size, NULL, &m.network) == TN_OK)
        tn_with_arena(mutate, &m);
    tn_network_destroy(m.network);
    return m.size ? m.size : LLVMFuzzerMutate(data, size, capacity);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size, const uint8_t *other,
                                 size_t other_size, uint8_t *target, size_t capacity,
                                 unsigned seed) {
    seed_choices(seed);
    mutation m = {.target = target, .capacity = capacity};
    if (one_in(4) && tn_network_parse(data, size, NULL, &m.network) == TN_OK &&
        tn_network_parse(other, other_size, NULL, &m.other) == TN_OK)
        tn_with_arena(mutate, &m);
    tn_network_destroy(m.network);
    tn_network_destroy(m.other);
    return m.size;
}
