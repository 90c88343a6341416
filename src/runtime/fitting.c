// A refitted network is a shallow copy of its base, with its own list of initializers.
#include "runtime/fitting.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/text.h"

typedef struct tn_shared_bytes {
    atomic_int references;
    void *data;
} tn_shared_bytes;

typedef struct change {
    tn_network *base;
    tn_fitting current, made;
    const tn_named_tensor *weights;
    int count;
    tn_pool *pool;
    bool differs;
} change;

const tn_port *tn_network_input(const tn_network *network, int index) {
    if (!network || index < 0 || index >= network->graph.inputs.count) return NULL;
    return &network->graph.inputs.items[index];
}

bool tn_network_weight(const tn_network *network, int index, tn_named_tensor *weight) {
    if (!network || !weight || index < 0 || index >= network->graph.initializers.count)
        return false;
    const tn_onnx_tensor *tensor = &network->graph.initializers.items[index];
    *weight = (tn_named_tensor){
        tensor->name,
        {tensor->type, tensor->rank, tensor->shape, (void *)tensor->data, TN_HOST_MEMORY}};
    return true;
}

// ---- Checking ----

static bool is_real(tn_type type) {
    return type == TN_FLOAT16 || type == TN_BFLOAT16 || type == TN_FLOAT32 || type == TN_FLOAT64;
}

static void check_weight(tn_arena *arena, const tn_onnx_tensor *old, const tn_tensor *given) {
    if (given->rank < 0 || given->rank > TN_MAX_RANK || (given->rank && !given->shape))
        tn_raise(TN_INVALID_ARGUMENT, "weight '%s' has no valid shape", old->name);
    bool same = given->rank == old->rank;
    for (int k = 0; same && k < old->rank; k++) same = given->shape[k] == old->shape[k];
    if (!same)
        tn_raise(TN_INVALID_ARGUMENT, "weight '%s' has shape %s, but the engine's has %s",
                 old->name, tn_format_shape(arena, given->rank, given->shape),
                 tn_format_shape(arena, old->rank, old->shape));
    if (given->type != old->type && !(is_real(given->type) && is_real(old->type)))
        tn_raise(TN_INVALID_ARGUMENT, "weight '%s' is %s, but the engine's is %s", old->name,
                 tn_type_name(given->type), tn_type_name(old->type));
    if (given->memory != TN_HOST_MEMORY ||
        (!given->data && tn_element_count(old->rank, old->shape)))
        tn_raise(TN_INVALID_ARGUMENT, "weight '%s' has no data in host memory", old->name);
}

// For each initializer, the tensor that replaces it, or NULL.
static const tn_tensor **match_weights(tn_arena *arena, const change *c) {
    const tn_onnx_tensor *olds = c->current.network->graph.initializers.items;
    int old_count = c->current.network->graph.initializers.count;
    tn_table by_name = {.arena = arena};
    for (int i = 0; i < old_count; i++) tn_name_set(&by_name, olds[i].name, &olds[i]);
    if (c->count < 0 || (c->count && !c->weights))
        tn_raise(TN_INVALID_ARGUMENT, "the list of weights is NULL or has a negative length");

    const tn_tensor **matches = TN_NEW(arena, const tn_tensor *, old_count);
    for (const tn_named_tensor *given = c->weights; given < c->weights + c->count; given++) {
        if (!given->name) tn_raise(TN_INVALID_ARGUMENT, "a weight's name is NULL");
        const tn_onnx_tensor *old = tn_name_get(&by_name, given->name);
        if (!old) {
            tn_error(TN_INVALID_ARGUMENT, "the engine has no weight named '%s'", given->name);
            tn_error_note("weights go by the names of the ONNX model's initializers");
            tn_reraise(TN_INVALID_ARGUMENT);
        }
        if (matches[old - olds])
            tn_raise(TN_INVALID_ARGUMENT, "weight '%s' is given twice", given->name);
        check_weight(arena, old, &given->tensor);
        matches[old - olds] = &given->tensor;
    }
    return matches;
}

// ---- Copying ----

static void drop_bytes(void *argument) {
    tn_shared_bytes *shared = argument;
    if (--shared->references) return;
    free(shared->data);
    free(shared);
}

// Most of a copy's time goes to page faults, which huge pages spare.
static tn_shared_bytes *new_bytes(tn_arena *holder, size_t size) {
    const size_t huge_page = 2 << 20, alignment = size >= huge_page ? huge_page : 64;
    tn_shared_bytes *shared = calloc(1, sizeof *shared);
    if (!shared) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    shared->references = 1;
    tn_defer(holder, drop_bytes, shared);
    if (posix_memalign(&shared->data, alignment, size ? size : 1) != 0)
        tn_raise(TN_OUT_OF_MEMORY, "out of host memory: cannot allocate %.1f MB",
                 (double)size / 1e6);
    if (alignment == huge_page) madvise(shared->data, size, MADV_HUGEPAGE);
    return shared;
}

static bool has_same_elements(const tn_onnx_tensor *old, const tn_tensor *given) {
    int64_t count = tn_element_count(old->rank, old->shape);
    if (!count) return true;
    if (old->type != TN_STRING)
        return given->type == old->type &&
               !memcmp(old->data, given->data, tn_type_bytes(old->type, count));
    const tn_string *first = old->data, *second = given->data;
    for (int64_t i = 0; i < count; i++)
        if (first[i].length != second[i].length ||
            (first[i].length && memcmp(first[i].bytes, second[i].bytes, first[i].length) != 0))
            tn_raise(TN_UNSUPPORTED, "weight '%s' holds strings, which cannot be refitted",
                     old->name);
    return true;
}

enum { PIECE_BYTES = 512 << 10 };

typedef struct copying {
    char *target;
    const char *source;
    size_t size;
} copying;

static void copy_piece(void *argument, int64_t piece, int worker) {
    (void)worker;
    const copying *c = argument;
    size_t start = (size_t)piece * PIECE_BYTES, left = c->size - start;
    memcpy(c->target + start, c->source + start, left < PIECE_BYTES ? left : PIECE_BYTES);
}

static tn_shared_bytes *replace(tn_arena *holder, tn_pool *pool, tn_onnx_tensor *tensor,
                                const tn_tensor *given) {
    int64_t count = tn_element_count(tensor->rank, tensor->shape);
    size_t size = tn_type_bytes(tensor->type, count);
    tn_shared_bytes *shared = new_bytes(holder, size);
    if (given->type == tensor->type) {
        tn_parallel(pool, (int64_t)((size + PIECE_BYTES - 1) / PIECE_BYTES), copy_piece,
                    &(copying){shared->data, given->data, size});
    } else if (tn_convert(given->type, given->data, tensor->type, shared->data, count) != TN_OK) {
        tn_error_note("in weight '%s'", tensor->name);
        tn_reraise(TN_INVALID_ARGUMENT);
    }
    tensor->data = shared->data;
    tensor->mapped = false;
    return shared;
}

static void drop_network(void *network) {
    tn_network_destroy(network);
}

static void fit(tn_arena *arena, void *argument) {
    change *c = argument;
    const tn_tensor **matches = match_weights(arena, c);
    tn_network *network = c->made.network = tn_network_new();
    *network = *c->current.network;
    network->arena = (tn_arena){0};
    network->references = 1;
    tn_arena *holder = &network->arena;
    tn_defer(holder, drop_network, tn_network_retain(c->base));

    int count = network->graph.initializers.count;
    tn_onnx_tensor *tensors = network->graph.initializers.items =
        TN_COPY(holder, tn_onnx_tensor, network->graph.initializers.items, count);
    tn_shared_bytes **owners = c->made.owners = TN_NEW(holder, tn_shared_bytes *, count);
    for (int i = 0; i < count; i++) {
        if (matches[i] && !has_same_elements(&tensors[i], matches[i])) {
            owners[i] = replace(holder, c->pool, &tensors[i], matches[i]);
            c->differs = true;
        } else if (c->current.owners && c->current.owners[i]) {
            owners[i] = c->current.owners[i];
            owners[i]->references++;
            tn_defer(holder, drop_bytes, owners[i]);
        }
    }
}

tn_fitting tn_fit_weights(tn_network *base, tn_fitting current, const tn_named_tensor *weights,
                          int count, tn_pool *pool) {
    change c = {.pool = pool, .base = base, .current = current, .weights = weights, .count = count};
    tn_status status = tn_with_arena(fit, &c);
    if (status == TN_OK && c.differs) return c.made;
    tn_network_destroy(c.made.network);
    tn_check(status);
    return (tn_fitting){0};
}
