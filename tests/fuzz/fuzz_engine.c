// An engine file: as it is, and then with its size and checksums repaired, as a stranger could.
// docs/engine-format.md gives the offsets.
#include <string.h>

#include "engines.h"
#include "mutations.h"
#include "runtime/engine_file.h"

enum { HEADER = 64, FILE_SIZE_AT = 16, SECTION_SIZE_AT = 8 };

static void put_checksum(uint8_t *start, size_t span) {
    tn_hash checksum = tn_hash_bytes((tn_hash){0}, start, span - sizeof checksum);
    memcpy(start + span - sizeof checksum, &checksum, sizeof checksum);
}

static void seal(uint8_t *data, size_t size) {
    if (size < HEADER) return;
    memcpy(data + FILE_SIZE_AT, &size, sizeof size);
    put_checksum(data, HEADER);
    for (size_t at = HEADER, span; at + HEADER <= size; at += span) {
        memcpy(&span, data + at + SECTION_SIZE_AT, sizeof span);
        if (span > size) return;
        span = (HEADER + span + sizeof(tn_hash) + HEADER - 1) / HEADER * HEADER;
        if (span > size - at) return;
        put_checksum(data + at, span);
    }
}

static void load(const uint8_t *data, size_t size) {
    tn_runtime_options runtime = start_on(TN_DEVICE_BEST);
    tn_engine *engine;
    if (passes(tn_engine_parse(data, size, &runtime, &engine)))
        use_engine(engine, (tn_bytes){data, size});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    load(data, size);
    uint8_t *copy = memcpy(malloc(size + 1), data, size);
    seal(copy, size);
    if (memcmp(copy, data, size) != 0) load(copy, size);
    free(copy);
    return 0;
}

// ---- Mutating ----

// Changes a shape, drops one, or adds one for each input.
static void change_shapes(tn_network *network, const tn_named_shape **list, int *count) {
    tn_arena *arena = &network->arena;
    TN_VECTOR(tn_named_shape) shapes = {TN_COPY(arena, tn_named_shape, *list, *count), *count,
                                        *count};
    if (!shapes.count || one_in(4)) {
        int64_t open = other_size(2);
        for (int i = 0; i < network->graph.inputs.count; i++) {
            const tn_port *port = &network->graph.inputs.items[i];
            int rank = port->rank < 0 ? below(4) : port->rank;
            int64_t *sizes = TN_NEW(arena, int64_t, rank);
            for (int k = 0; k < rank; k++)
                sizes[k] = k < port->rank && port->shape[k] >= 0 ? port->shape[k] : open;
            TN_PUSH(arena, shapes, (tn_named_shape){port->name, rank, sizes});
        }
    } else if (one_in(4)) {
        shapes.count--;
    } else {
        tn_named_shape *shape = PICK(shapes);
        int64_t *sizes = TN_NEW(arena, int64_t, shape->rank + 1);
        shape->shape = memcpy(sizes, shape->shape, shape->rank * sizeof *sizes);
        int axis = below(shape->rank + 1);
        sizes[axis] = other_integer(sizes[axis]);
        if (axis == shape->rank) shape->rank = below(shape->rank + 2);
    }
    *list = shapes.items;
    *count = shapes.count;
}

static int some_architecture(void) {
    static const int usual[] = {0, 80, 89, 90, 120};
    return one_in(4) ? (int)other_integer(80) : usual[below(TN_COUNT(usual))];
}

static void change_contents(tn_engine_file *file) {
    tn_build_options *build = &file->build;
    tn_network *network = file->network;
    tn_arena *arena = &network->arena;
    switch (below(12)) {
    case 0: file->device = below(TN_DEVICE_REFERENCE + 1); break;
    case 1: build->precision = below(TN_PRECISION_BF16 + 1); break;
    case 2: build->architecture = some_architecture(); break;
    case 3: build->sealed = !build->sealed; break;
    case 4:
        build->deterministic = one_in(2);
        build->unoptimized = one_in(2);
        break;
    case 5:
        build->architecture_count = below(2);
        build->architectures = TN_COPY(arena, int, (int[]){some_architecture()}, 1);
        break;
    case 6:
        build->keep_float32_count = below(2);
        build->keep_float32 =
            TN_COPY(arena, const char *, (const char *[]){one_in(2) ? "*" : "*?1*"}, 1);
        break;
    case 7: change_shapes(network, &build->shapes, &build->shape_count); break;
    case 8: change_shapes(network, &build->min_shapes, &build->min_shape_count); break;
    case 9:
    case 10: change_shapes(network, &build->max_shapes, &build->max_shape_count); break;
    default: mutate_network(network);
    }
}

typedef struct mutation {
    tn_engine_target target;
    size_t size;
    tn_engine_file file;
} mutation;

static void mutate(void *argument) {
    mutation *m = argument;
    tn_engine_file *file = &m->file;
    *file = tn_parse_engine_file((tn_bytes){m->target.memory, m->size});
    change_contents(file);
    size_t size = tn_write_engine(m->target, file->network, &file->build, file->device, NULL);
    if (size <= m->target.capacity) m->size = size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    seed_choices(seed);
    seal(data, size);
    mutation m = {{.memory = data, .capacity = capacity}, .size = size};
    bool changed = one_in(2) && tn_protect(mutate, &m) == TN_OK;
    tn_network_destroy(m.file.network);
    if (changed) return m.size;
    // Bytes that move would put every later section out of place, so most changes stay in a window.
    size_t start = (size_t)below((int)size + 1), length = size - start < 16 ? size - start : 16;
    if (!length || one_in(8)) return LLVMFuzzerMutate(data, size, capacity);
    LLVMFuzzerMutate(data + start, length, length);
    return size;
}
