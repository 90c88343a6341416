// Values, nodes and symbols, and what can be asked of a node.
#include <stdarg.h>

#include "ir/guards.h"
#include "ir/internal.h"

const char *tn_primitive_name(tn_primitive primitive) {
    static const char *const names[] = {
#define X(primitive, name) #name,
        TN_PRIMITIVES(X)
#undef X
    };
    return names[primitive];
}

tn_ir *tn_ir_create(tn_arena *arena) {
    tn_ir *ir = TN_NEW(arena, tn_ir, 1);
    ir->arena = ir->maps.arena = ir->reads.arena = ir->settled.arena = arena;
    ir->remembered.arena = arena;
    ir->work_left = INT64_MAX;
    ir->main = ir->block = TN_NEW(arena, tn_block, 1);
    return ir;
}

void tn_note_origin(const tn_origin *origin) {
    enum { MOST_SHOWN = 8 };
    int depth = 0;
    for (; origin; origin = origin->parent, depth++) {
        if (depth >= MOST_SHOWN && origin->parent) continue;
        if (depth > MOST_SHOWN) tn_error_note("inside %d more", depth - MOST_SHOWN);
        tn_error_note("%s node %s (%s)%s%s", depth ? "inside" : "at", origin->name, origin->type,
                      *origin->source ? ", from " : "", origin->source);
    }
}

void tn_raise_at(tn_status status, const tn_origin *origin, char *message) {
    char *advice = message;
    while (*advice && *advice != '\n') advice++;
    if (*advice) *advice++ = '\0';
    tn_error(status, "%s", message);
    tn_note_origin(origin);
    if (*advice) tn_error_note("%s", advice);
    tn_reraise(status);
}

void tn_fail(tn_ir *ir, const char *format, ...) {
    tn_text message = {.arena = ir->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_vprint(&message, format, arguments);
    va_end(arguments);
    tn_raise_at(TN_INVALID_MODEL, ir->origin, message.bytes);
}

void tn_refuse(tn_ir *ir, const char *format, ...) {
    tn_text message = {.arena = ir->arena};
    va_list arguments;
    va_start(arguments, format);
    tn_vprint(&message, format, arguments);
    va_end(arguments);
    tn_raise_at(TN_UNSUPPORTED, ir->origin, message.bytes);
}

void tn_spend(tn_ir *ir, int64_t work) {
    if ((ir->work_left -= work) < 0)
        tn_refuse(ir, "the model takes the compiler too much work for its size\n"
                      "loops within loops and long formulas for sizes can do this");
}

tn_origin *tn_new_origin(tn_ir *ir, const char *name, const char *type, const char *source) {
    tn_origin origin = {ir->origins.count, name, type, source, .parent = ir->origin};
    tn_origin *kept = TN_COPY(ir->arena, tn_origin, &origin, 1);
    TN_PUSH(ir->arena, ir->origins, kept);
    return kept;
}

tn_dim tn_new_symbol(tn_node *definer, tn_ir *ir, int64_t low, tn_dim bound) {
    tn_symbol *symbol = TN_NEW(ir->arena, tn_symbol, 1);
    int64_t hint = bound ? tn_hint(bound) - tn_hint(bound) / 2 : 64;
    *symbol = (tn_symbol){.id = ir->symbols.count,
                          .name = tn_format(ir->arena, "n%d", ir->symbols.count),
                          .low = low,
                          .high = bound && bound->high >= low ? bound->high : INT64_MAX,
                          .hint = hint > low ? hint : low,
                          .definer = definer,
                          .bound = bound};
    TN_PUSH(ir->arena, ir->symbols, symbol);
    TN_PUSH(ir->arena, definer->symbols, symbol);
    tn_dim x = tn_intern(ir, (struct tn_expr){.op = TN_SYMBOL, .type = TN_INDEX, .symbol = symbol});
    tn_upper_bound(x); // is remembered, so that a chain of bounds is never followed to its end
    return x;
}

bool tn_in_scope(const tn_ir *ir, const tn_block *block) {
    for (const tn_block *open = ir->block; open; open = open->parent)
        if (open == block) return true;
    return false;
}

// ---- Making values ----

// At the least that its sizes can be, or at a caller's. Even an empty tensor's strides must not
// overflow.
static void check_volume(tn_ir *ir, tn_dims shape) {
    bool real = ir->assumptions && ir->assumptions->real;
    int64_t sizes[TN_MAX_RANK];
    for (int k = 0; k < shape.rank; k++) {
        tn_dim x = shape.at[k];
        sizes[k] = !x                                           ? 1
                   : real && !(x->holds & ~TN_HAS_INPUT_SYMBOL) ? tn_evaluate_size(x, NULL)
                                                                : x->low;
        if (sizes[k] < 1) sizes[k] = 1;
    }
    if (!shape.rank || tn_element_count(shape.rank, sizes) >= 0) return;
    // An input belongs to no node. If it fitted in the last attempt, a node has made it grow.
    const tn_origin *blamed =
        ir->origin || !ir->assumptions ? ir->origin : ir->assumptions->teacher;
    tn_raise_at(TN_UNSUPPORTED, blamed,
                tn_format(ir->arena, "a tensor of shape %s would have more than 2^%d elements",
                          tn_shape_text(ir, shape), TN_MAX_ELEMENTS_LOG2));
}

tn_value *tn_new_value(tn_ir *ir, tn_type type, tn_dims shape) {
    check_volume(ir, shape);
    bool ranged = tn_has_range(type) && type != TN_UINT64;
    tn_value *value = TN_NEW(ir->arena, tn_value, 1);
    *value = (tn_value){.ir = ir,
                        .id = ir->values.count,
                        .type = type,
                        .storage = type,
                        .shape = shape,
                        .name = "",
                        .origin = ir->origin,
                        .low = ranged ? tn_integer_min(type) : INT64_MIN,
                        .high = ranged ? tn_integer_max(type) : INT64_MAX,
                        .buffer = -1};
    TN_PUSH(ir->arena, ir->values, value);
    return value;
}

tn_node *tn_new_node(tn_ir *ir, tn_primitive primitive, int count, tn_value *const *inputs) {
    tn_node *node = TN_NEW(ir->arena, tn_node, 1);
    *node = (tn_node){.primitive = primitive, .origin = ir->origin, .block = ir->block};
    for (int i = 0; i < count; i++)
        if (inputs[i]) TN_PUSH(ir->arena, node->inputs, inputs[i]);
    TN_PUSH(ir->arena, ir->block->nodes, node);
    return node;
}

typedef struct summary {
    unsigned holds;
    tn_hash hash;
} summary;

static void summarise(void *state, tn_expr *x) {
    summary *s = state;
    s->holds |= x->holds;
    s->hash = tn_hash_integer(s->hash, (int64_t)x->hash);
}

static void find_if_fixed(tn_ir *ir, const tn_node *node, tn_value *value) {
    if (!tn_runs_on_device(node->primitive)) return;
    summary s = {0};
    tn_visit_node(node, summarise, &s);
    // A check inside a region must fail only if the region runs.
    if (s.holds & TN_HAS_SYMBOL || (s.holds & TN_HAS_CHECK && node->block != ir->main)) return;
    tn_values reads = tn_node_reads(ir, node);
    for (int i = 0; i < reads.count; i++)
        if (!reads.items[i]->fixed) return;

    for (int i = 0; i < node->inputs.count; i++)
        s.hash = tn_hash_bytes(s.hash, &node->inputs.items[i]->fingerprint, sizeof(tn_hash));
    int64_t traits[] = {node->primitive,   node->combine,         node->descending,
                        node->panel,       value->type,           node->outputs.count,
                        value->shape.rank, node->zero_empty_rows, node->relative[0]};
    s.hash = tn_hash_bytes(s.hash, traits, sizeof traits);
    value->fingerprint = tn_hash_bytes(s.hash, &node->window, sizeof node->window);
    value->fixed = true;
}

tn_value *tn_new_output(tn_ir *ir, tn_node *node, tn_type type, tn_dims shape) {
    tn_value *value = tn_new_value(ir, type, shape);
    value->producer = node;
    // Writing part of a byte would race, so packed elements get a byte or more each.
    if (tn_type_bits(type) < 8)
        value->storage = tn_is_float(type) ? TN_FLOAT16 : tn_compute_type(type);
    TN_PUSH(ir->arena, node->outputs, value);
    find_if_fixed(ir, node, value);
    return value;
}

static void find_range(tn_value *value, int64_t count) {
    const int64_t worth_reading = 1 << 20;
    if (!tn_has_range(value->type) || value->type == TN_UINT64 || !count || count > worth_reading)
        return;
    value->low = INT64_MAX;
    value->high = INT64_MIN;
    for (int64_t i = 0; i < count; i++) {
        int64_t element = tn_read_element(value->type, value->data, i).integer;
        if (element < value->low) value->low = element;
        if (element > value->high) value->high = element;
    }
}

tn_value *tn_new_constant(tn_ir *ir, tn_type type, int rank, const int64_t *shape, const void *data,
                          bool lasting) {
    tn_dims dims = {.rank = rank};
    for (int k = 0; k < rank; k++) dims.at[k] = tn_size(ir, shape[k]);
    int64_t count = tn_element_count(rank, shape);
    TN_ASSERT(count >= 0);
    size_t bytes = tn_type_bytes(type, count);

    // A small constant goes by its contents, so that an exporter's many copies of it are one value.
    tn_hash key = tn_hash_integer(tn_hash_bytes((tn_hash){0}, shape, rank * sizeof *shape), type);
    key = lasting && bytes > 256 ? tn_hash_integer(key, (int64_t)(intptr_t)data)
                                 : tn_hash_bytes(tn_hash_integer(key, 0), data, bytes);
    tn_value *value = tn_table_get(&ir->maps, &key, sizeof key);
    if (value) return value;

    value = tn_new_value(ir, type, dims);
    value->data = data;
    value->constant = value->fixed = true;
    value->fingerprint = key;
    find_range(value, count);
    tn_table_set(&ir->maps, &key, sizeof key, value);
    return value;
}

// ---- Reading ----

tn_dim tn_stored_bytes(const tn_value *value) {
    tn_dim count = tn_volume(value->ir, value->shape);
    int bits = tn_type_bits(value->storage);
    if (bits >= 8) return tn_times(count, bits / 8);
    if (8 % bits) return tn_ceil_quotient(tn_times(count, bits), tn_size(value->ir, 8));
    return tn_ceil_quotient(count, tn_size(value->ir, 8 / bits));
}

bool tn_same_dims(tn_dims a, tn_dims b) {
    if (a.rank != b.rank) return false;
    for (int k = 0; k < a.rank; k++)
        if (a.at[k] != b.at[k]) return false;
    return true;
}

static void visit_dims(tn_dims dims, void (*visit)(void *, tn_expr *), void *state) {
    for (int k = 0; k < dims.rank; k++)
        if (dims.at[k]) visit(state, dims.at[k]);
}

void tn_visit_node(const tn_node *node, void (*visit)(void *state, tn_expr *x), void *state) {
    if (node->body) visit(state, node->body);
    if (node->offset) visit(state, node->offset);
    visit_dims(node->domain, visit, state);
    for (int i = 0; i < node->sizes.count; i++) visit(state, node->sizes.items[i]);
    for (int i = 0; i < node->outputs.count; i++) {
        visit_dims(node->outputs.items[i]->shape, visit, state);
        if (node->outputs.items[i]->length) visit(state, node->outputs.items[i]->length);
    }
}

typedef struct reading {
    tn_ir *ir;
    tn_values values;
    tn_table seen; // filled only once the values are too many to search
} reading;

static bool has_read(reading *r, const tn_value *value) {
    enum { FEW = 16 };
    for (int i = 0; i < r->values.count && i < FEW; i++)
        if (r->values.items[i] == value) return true;
    if (tn_pointer_get(&r->seen, value)) return true;
    if (r->values.count >= FEW) tn_pointer_set(&r->seen, value, value);
    return false;
}

static void add_read(reading *r, tn_value *value) {
    if (!has_read(r, value)) TN_PUSH(r->ir->arena, r->values, value);
}

static void add_loads(void *state, tn_expr *x) {
    if (!(x->holds & TN_HAS_LOAD)) return;
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++) add_read(state, loads.items[i]->value);
}

static void add_node_reads(reading *r, const tn_node *node) {
    for (int i = 0; i < node->inputs.count; i++) add_read(r, node->inputs.items[i]);
    tn_visit_node(node, add_loads, r);
    for (int b = 0; b < TN_COUNT(node->blocks) && node->blocks[b]; b++) {
        // What a block defines counts as seen, and so is left out.
        const tn_block *block = node->blocks[b];
        for (int i = 0; i < block->parameters.count; i++)
            tn_pointer_set(&r->seen, block->parameters.items[i], block);
        for (int i = 0; i < block->nodes.count; i++) {
            const tn_node *inner = block->nodes.items[i];
            add_node_reads(r, inner);
            for (int j = 0; j < inner->outputs.count; j++)
                tn_pointer_set(&r->seen, inner->outputs.items[j], block);
        }
        for (int i = 0; i < block->results.count; i++) add_read(r, block->results.items[i]);
    }
}

tn_values tn_node_reads(tn_ir *ir, const tn_node *node) {
    reading r = {.ir = ir, .seen.arena = ir->arena};
    add_node_reads(&r, node);
    return r.values;
}
