// The operators of ai.onnx.ml that take or give maps. The reader has made each map that they take
// two inputs: its keys, and its values.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ir/order.h"
#include "ops/host.h"
#include "ops/lookup.h"
#include "ops/text/unicode.h"

static tn_value *keys_input(tn_lowering *op) {
    if (op->input_count != 2)
        fail(op, "%s needs one input, a map that is an input of the model", op->node->type);
    tn_value *keys = input_of_rank(op, 0, 1, 1), *values = input_of_rank(op, 1, 1, 1);
    tn_demand(tn_equal(keys->shape.at[0], values->shape.at[0]),
              "%s's map has %s keys and %s values", op->node->type, tn_dim_text(keys->shape.at[0]),
              tn_dim_text(values->shape.at[0]));
    return keys;
}

// `places` has one up to `count` for each of a map's entries. This gives, for each such place, the
// number of the last entry that has it, counted from 1; or 0.
static tn_value *entries_at(tn_lowering *op, tn_value *places, int64_t count) {
    tn_value *none =
        tn_map(TN_INT32, TN_DIMS(size(op, count + 1)), tn_integer(op->ir, TN_INT32, 0));
    if (tn_is(places->shape.at[0], 0)) return none;
    tn_expr *number = tn_cast(tn_plus(tn_axes(places->shape).at[0], 1), TN_INT32);
    return tn_scatter(none, places->shape, TN_DIMS(place_below(element(places), count + 1)), number,
                      TN_MAX, NULL);
}

// A row of the values that a vector of such numbers names. 0 names zero, or the string `absent`.
static tn_value *row_of(tn_lowering *op, tn_value *values, tn_value *entries, const char *absent) {
    tn_type type = values->type;
    tn_string text = {absent, strlen(absent)};
    tn_value *first = type == TN_STRING
                          ? new_list(op, type, 1, TN_COPY(op->ir->arena, tn_string, &text, 1))
                          : tn_map(type, TN_DIMS(size(op, 1)), tn_number(op->ir, type, 0));
    tn_value *all = tn_concat((tn_value *[]){first, values}, 2, 0);
    tn_dim entry = tn_clamp(tn_cast(element(entries), TN_INDEX), size(op, 0), values->shape.at[0]);
    return tn_reshape(tn_map(type, entries->shape, tn_load(all, TN_DIMS(entry))),
                      TN_DIMS(size(op, 1), entries->shape.at[0]));
}

static void lower_dict_vectorizer(tn_lowering *op) {
    tn_value *keys = keys_input(op);
    tn_value *words =
        REQUIRED_LIST(op, keys->type == TN_STRING ? "string_vocabulary" : "int64_vocabulary");
    int64_t count = list_length(words);
    tn_value *entries = entries_at(op, tn_find_among(op, keys, words), count);
    // A word may be listed twice.
    tn_value *own = new_list(op, TN_INT32, count, tn_own_places(words));
    entries =
        tn_map(TN_INT32, own->shape, tn_load(entries, TN_DIMS(place_below(element(own), count))));
    output(op, 0, row_of(op, input(op, 1), entries, ""));
}

// ---- CastMap, whose text is ONNX Runtime's and not Cast's ----

static void print_values(const void *state, tn_arena *arena, const tn_tensor *x,
                         tn_tensor *output) {
    (void)state;
    tn_string *strings = make_output(arena, output, TN_STRING, x->rank, x->shape);
    for (int64_t i = 0, count = count_of(x); i < count; i++) {
        char text[64]; // the largest float32 has 39 digits
        locale_t old = uselocale(tn_plain_locale());
        snprintf(text, sizeof text, "%f", tn_read_element(x->type, x->data, i).real);
        uselocale(old);
        strings[i] = (tn_string){tn_format(arena, "%s", text), strlen(text)};
    }
}

static void parse_values(const void *state, tn_arena *arena, const tn_tensor *x,
                         tn_tensor *output) {
    tn_type type = *(const tn_type *)state;
    const tn_string *strings = x->data;
    void *numbers = make_output(arena, output, type, x->rank, x->shape);
    tn_text copy = {.arena = arena};
    for (int64_t i = 0, count = count_of(x); i < count; i++) {
        copy.length = 0;
        tn_append(&copy, strings[i].bytes, strings[i].length);
        const char *text = tn_text_string(&copy);
        char *end;
        errno = 0;
        if (type == TN_INT64)
            ((int64_t *)numbers)[i] = strtoll(text, &end, 10);
        else
            ((float *)numbers)[i] = strtof_l(text, &end, tn_plain_locale());
        if (end == text || (type == TN_INT64 && errno == ERANGE))
            tn_raise(TN_INVALID_ARGUMENT, "CastMap cannot read '%.80s' as %s", text,
                     tn_type_name(type));
    }
}

static tn_value *entries_in_order(tn_value *keys) {
    tn_value *order = tn_sort_order(keys, 0, keys->shape.at[0], false);
    tn_expr *position = tn_cast(element(order), TN_INT32);
    return tn_map(TN_INT32, order->shape, tn_add(position, tn_like(position, 1)));
}

static tn_value *entries_by_key(tn_lowering *op, tn_value *keys) {
    int64_t count = integer_attribute(op, "max_map", 1);
    if (count < 1) fail(op, "CastMap's max_map must be positive");
    if (count >= INT32_MAX) unsupported(op, "CastMap's max_map must be below %d", INT32_MAX);
    tn_expr *key = element(keys), *zero = tn_like(key, 0);
    tn_value *negative = tn_map(TN_INT64, keys->shape, tn_cast(tn_less(key, zero), TN_INT64));
    tn_dim negatives = size_from(tn_load_scalar(tn_reduce_axes(negative, TN_ADD, TN_AXIS_BIT(0))));
    tn_demand(tn_equal(negatives, size(op, 0)), "CastMap's SPARSE form takes no negative key");
    return tn_slice(entries_at(op, keys, count), 0, size(op, 0), size(op, count));
}

static void lower_cast_map(tn_lowering *op) {
    static const tn_type types[] = {TN_FLOAT32, TN_STRING, TN_INT64};
    const tn_type *type = &types[choice_attribute(
        op, "cast_to", (const char *[]){"TO_FLOAT", "TO_STRING", "TO_INT64", NULL})];
    bool sparse = choice_attribute(op, "map_form", (const char *[]){"DENSE", "SPARSE", NULL});
    tn_value *keys = keys_input(op), *values = input(op, 1);
    if (keys->type != TN_INT64 || (values->type != TN_FLOAT32 && values->type != TN_STRING))
        fail(op, "CastMap needs a map from int64 to float32 or strings, not from %s to %s",
             tn_type_name(keys->type), tn_type_name(values->type));
    tn_value *entries = sparse ? entries_by_key(op, keys) : entries_in_order(keys);
    if (*type == TN_STRING && values->type != TN_STRING)
        values = host_map(op, (tn_call){.run = print_values}, values, TN_STRING);
    tn_value *row = row_of(op, values, entries, "0.f");
    if (row->type == TN_STRING && *type != TN_STRING)
        row = host_map(op, (tn_call){.run = parse_values, .state = type}, row, *type);
    output(op, 0, tn_convert_value(row, *type));
}

// ---- ZipMap ----

// The keys are the same for every row, so a row of the matrix stands for each map.
static void lower_zip_map(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, 2);
    require_equal(op, x, x->shape.rank - 1,
                  REQUIRED_LIST(op, "classlabels_strings", "classlabels_int64s"), 0);
    output(op, 0, x);
}

const tn_operator tn_maps_operators[] = {
    {"ai.onnx.ml/CastMap", lower_cast_map, 0},
    {"ai.onnx.ml/DictVectorizer", lower_dict_vectorizer, 0},
    {"ai.onnx.ml/ZipMap", lower_zip_map, 0},
    {0},
};
