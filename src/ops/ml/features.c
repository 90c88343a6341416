// The operators of ai.onnx.ml that prepare features.
#include <math.h>

#include "ops/lookup.h"

static tn_value *numbers_input(tn_lowering *op, int position) {
    tn_value *x = input(op, position);
    if (!tn_is_float(x->type) && !tn_is_integer(x->type))
        fail(op, "%s needs numbers, not %s", op->node->type, tn_type_name(x->type));
    return x;
}

static void lower_array_feature_extractor(tn_lowering *op) {
    tn_value *x = input_of_rank(op, 0, 1, TN_MAX_RANK), *columns = flattened(input(op, 1));
    if (x->shape.rank == 1) x = tn_reshape(x, TN_DIMS(size(op, 1), x->shape.at[0]));
    int last = x->shape.rank - 1;
    tn_dims shape = tn_dims_set(x->shape, last, columns->shape.at[0]), at = tn_axes(shape);
    at.at[last] = tn_index_into(op, x, last, tn_load(columns, TN_DIMS(at.at[last])), shape);
    output(op, 0, tn_map(x->type, shape, tn_load(x, at)));
}

static void lower_binarizer(tn_lowering *op) {
    tn_value *x = numbers_input(op, 0);
    tn_expr *real = tn_cast(element(x), tn_is_float(x->type) ? x->type : TN_FLOAT64);
    tn_expr *above = tn_less(tn_like(real, float_attribute(op, "threshold", 0)), real);
    output(op, 0, tn_map(x->type, x->shape, tn_cast(above, x->type)));
}

// Each input is cut, or padded with zeros, to its stated width.
static void lower_feature_vectorizer(tn_lowering *op) {
    input(op, 0);
    const int64_t *widths = counted_attribute(op, "inputdimensions", op->input_count, -1);
    tn_value **parts = TN_NEW(op->ir->arena, tn_value *, op->input_count);
    for (int i = 0; i < op->input_count; i++) {
        tn_value *x = tn_convert_value(numbers_input(op, i), TN_FLOAT32);
        int first = x->shape.rank > 1;
        x = tn_reshape(x, TN_DIMS(tn_span(op->ir, x->shape, 0, first),
                                  tn_span(op->ir, x->shape, first, x->shape.rank)));
        tn_dims shape = widths[i] < 0 ? x->shape : tn_dims_set(x->shape, 1, size(op, widths[i]));
        parts[i] = tn_map(TN_FLOAT32, shape,
                          tn_load_padded(x, tn_axes(shape), tn_number(op->ir, TN_FLOAT32, 0)));
        require_equal(op, parts[0], 0, parts[i], 0);
    }
    output(op, 0, tn_concat(parts, op->input_count, 1));
}

// A list's entry for each column of x; one entry serves them all.
static tn_expr *per_column(tn_lowering *op, tn_value *list, tn_value *x, tn_type type) {
    if (list->type == TN_STRING) fail(op, "%s needs numbers, not strings", op->node->type);
    return tn_cast(
        list_length(list) == 1 ? tn_load_scalar(list) : load_stretched(op, list, x->shape), type);
}

static void lower_imputer(tn_lowering *op) {
    tn_value *x = numbers_input(op, 0);
    tn_value *imputed = REQUIRED_LIST(op, "imputed_value_floats", "imputed_value_int64s");
    tn_expr *own = element(x), *missing;
    if (imputed->type == TN_INT64) {
        int64_t replaced = integer_attribute(op, "replaced_value_int64", 0);
        missing = tn_equal(tn_cast(own, TN_INT64), tn_integer(op->ir, TN_INT64, replaced));
    } else {
        double replaced = float_attribute(op, "replaced_value_float", 0);
        missing =
            isnan(replaced) ? tn_not(tn_equal(own, own)) : tn_equal(own, tn_like(own, replaced));
    }
    output(op, 0,
           tn_map(x->type, x->shape, tn_select(missing, per_column(op, imputed, x, x->type), own)));
}

static void lower_scaler(tn_lowering *op) {
    tn_value *x = numbers_input(op, 0), *offset = LIST(op, "offset"), *scale = LIST(op, "scale");
    tn_type type = x->type == TN_FLOAT64 ? TN_FLOAT64 : TN_FLOAT32;
    tn_expr *y = tn_cast(element(x), type);
    if (offset) y = tn_subtract(y, per_column(op, offset, x, type));
    if (scale) y = tn_multiply(y, per_column(op, scale, x, type));
    output(op, 0, tn_map(TN_FLOAT32, x->shape, tn_cast(y, TN_FLOAT32)));
}

static void lower_normalizer(tn_lowering *op) {
    input_of_rank(op, 0, 1, 2);
    tn_value *x = tn_convert_value(numbers_input(op, 0), TN_FLOAT32);
    int p = choice_attribute(op, "norm", (const char *[]){"MAX", "L1", "L2", NULL});
    tn_value *terms = p ? tn_map(TN_FLOAT32, x->shape, tn_lp_power(element(x), p)) : x;
    tn_value *totals = tn_reduce_axes(terms, p ? TN_ADD : TN_MAX, TN_AXIS_BIT(x->shape.rank - 1));
    tn_expr *norm = tn_load_broadcast(totals, x->shape);
    if (p) norm = tn_lp_root(norm, p);
    norm = tn_select(tn_equal(norm, tn_like(norm, 0)), tn_like(norm, 1), norm);
    output(op, 0, tn_map(TN_FLOAT32, x->shape, tn_divide(element(x), norm)));
}

// ---- Categories ----

static void lower_one_hot_encoder(tn_lowering *op) {
    tn_value *x = input(op, 0), *keys = REQUIRED_LIST(op, "cats_strings", "cats_int64s");
    tn_dims shape = tn_dims_append(x->shape, keys->shape.at[0]);
    tn_expr *place = element(tn_find_among(op, x, keys));
    if (!integer_attribute(op, "zeros", 1))
        place = tn_cast(tn_checked(place, keys->shape.at[0]), TN_INT32);
    tn_expr *column = tn_cast(tn_axes(shape).at[x->shape.rank], TN_INT32);
    output(op, 0, tn_map(TN_FLOAT32, shape, tn_cast(tn_equal(place, column), TN_FLOAT32)));
}

static tn_value *default_value(tn_lowering *op, tn_type type) {
    static const tn_string unused = {"_Unused", 7};
    tn_value *given = LIST(op, "default_tensor",
                           type == TN_STRING   ? "default_string"
                           : tn_is_float(type) ? "default_float"
                                               : "default_int64");
    if (given && (given->type == TN_STRING) != (type == TN_STRING))
        fail(op, "%s's default is %s, and its values are %s", op->node->type,
             tn_type_name(given->type), tn_type_name(type));
    if (given) return tn_convert_value(tn_slice(given, 0, size(op, 0), size(op, 1)), type);
    if (type == TN_STRING) return new_list(op, type, 1, &unused);
    return tn_map(type, TN_DIMS(size(op, 1)),
                  tn_number(op->ir, type, tn_is_float(type) ? -0.0 : -1));
}

static void translate(tn_lowering *op, tn_value *keys, tn_value *values) {
    require_equal(op, keys, 0, values, 0);
    values = tn_concat((tn_value *[]){values, default_value(op, values->type)}, 2, 0);
    tn_value *places = tn_find_among(op, input(op, 0), keys);
    output(op, 0,
           tn_map(values->type, places->shape,
                  tn_load(values, TN_DIMS(place_below(element(places), list_length(values))))));
}

static void translate_either_way(tn_lowering *op, tn_value *strings, tn_value *numbers) {
    bool from_strings = input(op, 0)->type == TN_STRING;
    translate(op, from_strings ? strings : numbers, from_strings ? numbers : strings);
}

static void lower_category_mapper(tn_lowering *op) {
    translate_either_way(op, REQUIRED_LIST(op, "cats_strings"), REQUIRED_LIST(op, "cats_int64s"));
}

// The first version goes between strings and their places in one list.
static void lower_label_encoder(tn_lowering *op) {
    tn_value *classes = LIST(op, "classes_strings");
    if (!classes) {
        translate(
            op, REQUIRED_LIST(op, "keys_strings", "keys_int64s", "keys_floats", "keys_tensor"),
            REQUIRED_LIST(op, "values_strings", "values_int64s", "values_floats", "values_tensor"));
        return;
    }
    int64_t count = list_length(classes), *places = TN_NEW(op->ir->arena, int64_t, count);
    for (int64_t i = 0; i < count; i++) places[i] = i;
    translate_either_way(op, classes, new_list(op, TN_INT64, count, places));
}

const tn_operator tn_features_operators[] = {
    {"ai.onnx.ml/ArrayFeatureExtractor", lower_array_feature_extractor, 0},
    {"ai.onnx.ml/Binarizer", lower_binarizer, 0},
    {"ai.onnx.ml/CategoryMapper", lower_category_mapper, 0},
    {"ai.onnx.ml/FeatureVectorizer", lower_feature_vectorizer, 0},
    {"ai.onnx.ml/Imputer", lower_imputer, 0},
    {"ai.onnx.ml/LabelEncoder", lower_label_encoder, 0},
    {"ai.onnx.ml/Normalizer", lower_normalizer, 0},
    {"ai.onnx.ml/OneHotEncoder", lower_one_hot_encoder, 0},
    {"ai.onnx.ml/Scaler", lower_scaler, 0},
    {0},
};
