#include "ops/lookup.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/host.h"

static tn_value *as_list(tn_lowering *op, const tn_onnx_attribute *a) {
    int64_t count = a->count;
    switch (a->kind) {
    case TN_ATTRIBUTE_FLOAT:
    case TN_ATTRIBUTE_FLOATS:
        return tn_new_constant(op->ir, TN_FLOAT32, 1, &count, a->floats, true);
    case TN_ATTRIBUTE_INT:
    case TN_ATTRIBUTE_INTS: return tn_new_constant(op->ir, TN_INT64, 1, &count, a->integers, true);
    case TN_ATTRIBUTE_STRING:
    case TN_ATTRIBUTE_STRINGS:
        return tn_new_constant(op->ir, TN_STRING, 1, &count, a->strings, true);
    case TN_ATTRIBUTE_TENSOR:
        count = tn_element_count(a->tensor->rank, a->tensor->shape);
        return tn_new_constant(op->ir, a->tensor->type, 1, &count, a->tensor->data, true);
    default: fail(op, "%s's attribute '%s' is of the wrong kind", op->node->type, a->name);
    }
}

tn_value *tn_list_attribute(tn_lowering *op, bool required, const char *const *names) {
    tn_text wanted = {.arena = op->ir->arena};
    for (int i = 0; names[i]; i++) {
        const tn_onnx_attribute *found = attribute(op, names[i]);
        tn_value *list = found && found->count ? as_list(op, found) : NULL;
        if (list_length(list)) return list;
        tn_print(&wanted, "%s'%s'", i ? " or " : "", names[i]);
    }
    if (required) fail(op, "%s needs the attribute %s", op->node->type, wanted.bytes);
    return NULL;
}

// ---- By hashing, on the host ----

typedef struct dictionary {
    tn_table places; // from a key's bytes to its int32 place
    int32_t count;
} dictionary;

// The bytes that stand for an element. They may lie in `room`.
static tn_string key_bytes(tn_type type, const void *data, int64_t index, tn_scalar *room) {
    *room = tn_read_element(type, data, index);
    if (tn_is_float(type)) room->real = isnan(room->real) ? NAN : room->real + 0.0;
    tn_string key = {(const char *)room, sizeof room->integer};
    if (type == TN_STRING) memcpy(&key, room->raw, sizeof key);
    return key.length ? key : (tn_string){"", 0};
}

static const dictionary *new_dictionary(const tn_value *keys) {
    tn_arena *arena = keys->ir->arena;
    dictionary *d = TN_NEW(arena, dictionary, 1);
    *d = (dictionary){{.arena = arena}, (int32_t)list_length(keys)};
    int32_t *places = TN_NEW(arena, int32_t, d->count);
    for (int32_t i = 0; i < d->count; i++) {
        tn_scalar room;
        tn_string key = key_bytes(keys->type, keys->data, i, &room);
        places[i] = i;
        tn_table_set(&d->places, key.bytes, key.length, &places[i]);
    }
    return d;
}

static void find_places(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *output) {
    const dictionary *d = state;
    int32_t *places = make_output(arena, output, TN_INT32, x->rank, x->shape);
    for (int64_t i = 0, count = count_of(x); i < count; i++) {
        tn_scalar room;
        tn_string key = key_bytes(x->type, x->data, i, &room);
        const int32_t *place = tn_table_get(&d->places, key.bytes, key.length);
        places[i] = place ? *place : d->count;
    }
}

const int32_t *tn_own_places(const tn_value *keys) {
    int64_t count = list_length(keys);
    tn_tensor all = {keys->type, 1, &count, (void *)keys->data, TN_HOST_MEMORY}, places;
    find_places(new_dictionary(keys), keys->ir->arena, &all, &places);
    return places.data;
}

// ---- By bisection, on the device ----

static int compare_keys(const void *left, const void *right, void *state) {
    const tn_value *keys = state;
    tn_scalar a = tn_read_element(keys->type, keys->data, *(const int32_t *)left);
    tn_scalar b = tn_read_element(keys->type, keys->data, *(const int32_t *)right);
    if (tn_is_float(keys->type)) return (a.real > b.real) - (a.real < b.real);
    return (a.integer > b.integer) - (a.integer < b.integer);
}

static tn_expr *bisect(tn_lowering *op, tn_expr *x, const tn_value *keys) {
    int32_t count = (int32_t)list_length(keys), distinct = 0, place_of_nan = count;
    const int32_t *last = tn_own_places(keys);
    int32_t *places = TN_NEW(op->ir->arena, int32_t, count);
    for (int32_t i = 0; i < count; i++) {
        if (tn_is_float(keys->type) && isnan(tn_read_element(keys->type, keys->data, i).real))
            place_of_nan = i;
        else if (last[i] == i)
            places[distinct++] = i;
    }
    tn_expr *missing = tn_select(tn_equal(x, x), tn_integer(op->ir, TN_INT32, count),
                                 tn_integer(op->ir, TN_INT32, place_of_nan));
    if (!distinct) return missing;
    qsort_r(places, (size_t)distinct, sizeof *places, compare_keys, (void *)keys);
    void *ordered = tn_allocate(op->ir->arena, tn_type_bytes(keys->type, distinct), 1);
    for (int32_t i = 0; i < distinct; i++)
        tn_write_element(keys->type, ordered, i,
                         tn_read_element(keys->type, keys->data, places[i]));
    tn_value *sorted = new_list(op, keys->type, distinct, ordered);

    tn_expr *low = tn_integer(op->ir, TN_INT32, 0);
    for (int32_t left = distinct; left > 1; left -= left / 2) {
        tn_expr *middle = tn_add(low, tn_integer(op->ir, TN_INT32, left / 2));
        tn_expr *key = tn_load(sorted, TN_DIMS(place_below(middle, distinct)));
        low = tn_select(tn_less_equal(key, x), middle, low);
    }
    tn_dims at = TN_DIMS(place_below(low, distinct));
    return tn_select(tn_equal(tn_load(sorted, at), x),
                     tn_load(new_list(op, TN_INT32, distinct, places), at), missing);
}

tn_value *tn_find_among(tn_lowering *op, tn_value *x, const tn_value *keys) {
    if (x->type == TN_STRING && keys->type == TN_STRING)
        return host_map(op, (tn_call){.run = find_places, .state = new_dictionary(keys)}, x,
                        TN_INT32);
    for (int i = 0; i < 2; i++) {
        tn_type type = i ? x->type : keys->type;
        if (!tn_is_float(type) && !tn_is_integer(type))
            fail(op, "%s cannot look %s up among keys of %s", op->node->type, tn_type_name(x->type),
                 tn_type_name(keys->type));
    }
    return tn_map(TN_INT32, x->shape, bisect(op, tn_cast(element(x), keys->type), keys));
}
