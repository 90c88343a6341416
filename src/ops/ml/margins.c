// Linear models and support vector machines.
#include <math.h>

#include "ops/host.h"
#include "ops/ml/scores.h"

// The list `name` as rows with an entry for each feature.
static tn_value *feature_rows(tn_lowering *op, const char *name, int64_t rows) {
    int64_t length = list_length(REQUIRED_LIST(op, name));
    tn_value *matrix = tn_list_as_matrix(op, name, rows, rows > 0 ? length / rows : 0);
    require_equal(op, tn_features(op, TN_FLOAT32), 1, matrix, 1);
    return matrix;
}

// Each sample's product with each row.
static tn_value *products(tn_lowering *op, tn_value *rows) {
    return tn_broadcast_matmul(op, tn_features(op, TN_FLOAT32), tn_move_axis(rows, 0, 1));
}

static tn_value *linear_scores(tn_lowering *op, int64_t count) {
    return tn_add_list(op, products(op, feature_rows(op, "coefficients", count)),
                       LIST(op, "intercepts"));
}

static void lower_linear_regressor(tn_lowering *op) {
    tn_value *scores = linear_scores(op, integer_attribute(op, "targets", 1));
    output(op, 0, tn_transform_scores(scores, tn_post_transform(op)));
}

// Two classes may share one row, whose score is the second's.
static void lower_linear_classifier(tn_lowering *op) {
    int64_t rows = list_length(LIST(op, "intercepts"));
    if (!rows) {
        int64_t features = tn_settle(tn_features(op, TN_FLOAT32)->shape.at[1]);
        rows = features ? list_length(REQUIRED_LIST(op, "coefficients")) / features : 0;
    }
    tn_value *scores = linear_scores(op, rows);
    if (rows == 1 && list_length(tn_class_labels(op)) == 2) scores = tn_with_complement(scores, 0);
    tn_output_classes(op, tn_best_column(scores), scores);
}

// ---- Support vector machines ----

// The kernel between each sample and each of `count` support vectors. Distances are summed as they
// are, since the form with a matmul cancels.
static tn_value *kernels(tn_lowering *op, int64_t count) {
    enum { LINEAR, POLY, RBF, SIGMOID };
    int kind = choice_attribute(op, "kernel_type",
                                (const char *[]){"LINEAR", "POLY", "RBF", "SIGMOID", NULL});
    tn_value *vectors = feature_rows(op, "support_vectors", count);
    if (kind == LINEAR) return products(op, vectors);
    tn_value *given = tn_list_as_matrix(op, "kernel_params", 1, 3),
             *x = tn_features(op, TN_FLOAT32);
    tn_expr *gamma = tn_load_flat(given, size(op, 0)), *y;
    tn_dims shape = TN_DIMS(x->shape.at[0], vectors->shape.at[0]), at = tn_axes(shape);
    if (kind == RBF) {
        tn_dim k = tn_fresh_axis(vectors->shape.at[1]);
        tn_expr *gap =
            tn_subtract(tn_load(x, TN_DIMS(at.at[0], k)), tn_load(vectors, TN_DIMS(at.at[1], k)));
        y = tn_unary(TN_EXP, tn_multiply(tn_reduce(TN_ADD, k, tn_multiply(gap, gap)),
                                         tn_unary(TN_NEGATE, gamma)));
    } else {
        y = tn_add(tn_multiply(element(products(op, vectors)), gamma),
                   tn_load_flat(given, size(op, 1)));
        y = kind == POLY ? tn_binary(TN_POWER, y, tn_load_flat(given, size(op, 2)))
                         : tn_unary(TN_TANH, y);
    }
    return tn_map(TN_FLOAT32, shape, y);
}

static void lower_svm_regressor(tn_lowering *op) {
    int64_t count = integer_attribute(op, "n_supports", 0);
    tn_value *y = count ? tn_broadcast_matmul(op, kernels(op, count),
                                              tn_list_as_matrix(op, "coefficients", count, 1))
                        : products(op, feature_rows(op, "coefficients", 1));
    y = tn_add_list(op, y, LIST(op, "rho"));
    tn_expr *score = element(y);
    if (integer_attribute(op, "one_class", 0))
        y = tn_map(
            y->type, y->shape,
            tn_select(tn_less(tn_like(score, 0), score), tn_like(score, 1), tn_like(score, -1)));
    output(op, 0, tn_transform_scores(y, tn_post_transform(op)));
}

// The place of the pair of classes i < j, among all pairs in order.
static tn_dim pair_number(tn_dim i, tn_dim j, int64_t classes) {
    tn_dim earlier = tn_multiply(i, tn_subtract(tn_like(i, (double)(2 * classes - 1)), i));
    return tn_plus(tn_add(tn_quotient(earlier, tn_like(i, 2)), tn_subtract(j, i)), -1);
}

// [samples, pairs]: positive where the first class of the pair beats the second. A class's vectors
// have a row of coefficients for each other class.
static tn_value *pair_margins(tn_lowering *op, tn_integers counts) {
    int64_t classes = counts.count, *starts = TN_NEW(op->ir->arena, int64_t, classes + 1);
    for (int i = 0; i < classes; i++) {
        if (counts.at[i] < 0 || counts.at[i] > INT32_MAX)
            fail(op, "SVMClassifier's vectors_per_class hold %lld", (long long)counts.at[i]);
        starts[i + 1] = starts[i] + counts.at[i];
    }
    int64_t total = starts[classes], pairs = classes * (classes - 1) / 2, pair = 0;
    tn_list_as_matrix(op, "coefficients", classes - 1, total);
    tn_value *given = LIST(op, "coefficients"), *rho = tn_list_as_matrix(op, "rho", 1, pairs);
    float *weights = TN_NEW(op->ir->arena, float, total *pairs);
    for (int i = 0; i < classes; i++)
        for (int j = i + 1; j < classes; j++, pair++)
            for (int side = 0, own = i, row = j - 1; side < 2; side++, own = j, row = i)
                for (int64_t v = starts[own]; v < starts[own + 1]; v++)
                    weights[v * pairs + pair] =
                        (float)tn_read_element(TN_FLOAT32, given->data, row * total + v).real;
    tn_value *matrix =
        tn_new_constant(op->ir, TN_FLOAT32, 2, (int64_t[]){total, pairs}, weights, false);
    return tn_add_list(op, tn_broadcast_matmul(op, kernels(op, total), matrix), rho);
}

// [samples, classes, classes] from a value for each pair: `first` where the row's class is the
// pair's first, one minus that where it is the second, and zero where the two are the same.
static tn_value *by_both_classes(tn_lowering *op, tn_value *first, int64_t classes) {
    tn_dims shape = TN_DIMS(first->shape.at[0], size(op, classes), size(op, classes));
    tn_dims at = tn_axes(shape);
    tn_dim i = at.at[1], j = at.at[2], pair = pair_number(tn_min(i, j), tn_max(i, j), classes);
    tn_expr *zero = tn_number(op->ir, TN_FLOAT32, 0);
    tn_expr *own = tn_load_padded(first, TN_DIMS(at.at[0], pair), zero);
    own = tn_select(tn_less(i, j), own, tn_subtract(tn_like(own, 1), own));
    return tn_map(TN_FLOAT32, shape, tn_select(tn_equal(i, j), zero, own));
}

// One sample's probabilities from the pairwise ones, r: the second method of Wu, Lin and Weng
// (2004), which minimises p'Qp one coordinate at a time. It stops where LIBSVM does.
static void couple(int64_t k, const float *r, double *q, float *result) {
    double *p = q + k * k, *qp = p + k;
    for (int64_t i = 0; i < k; i++) {
        double diagonal = 0;
        for (int64_t j = 0; j < k; j++) {
            q[i * k + j] = -(double)r[j * k + i] * r[i * k + j];
            diagonal += (double)r[j * k + i] * r[j * k + i];
        }
        q[i * k + i] = diagonal;
        p[i] = 1 / (double)k;
    }
    for (int64_t step = 0; step < 100 * k; step++) {
        double objective = 0, worst = 0;
        for (int64_t i = 0; i < k; i++) {
            qp[i] = 0;
            for (int64_t j = 0; j < k; j++) qp[i] += q[i * k + j] * p[j];
            objective += p[i] * qp[i];
        }
        for (int64_t i = 0; i < k; i++) worst = fmax(worst, fabs(qp[i] - objective));
        int64_t own = step % k;
        if (!own && worst < 0.005 / (double)k) break;
        double change = (objective - qp[own]) / q[own * k + own];
        p[own] += change;
        for (int64_t i = 0; i < k; i++) p[i] /= 1 + change;
    }
    for (int64_t i = 0; i < k; i++) result[i] = (float)p[i];
}

static void couple_all(const void *state, tn_arena *arena, const tn_tensor *x, tn_tensor *output) {
    (void)state;
    int64_t k = x->shape[1];
    float *results = make_output(arena, output, TN_FLOAT32, 2, x->shape);
    double *room = TN_NEW(arena, double, k *(k + 2));
    for (int64_t i = 0; i < x->shape[0]; i++)
        couple(k, (const float *)x->data + i * k * k, room, results + i * k);
}

static tn_value *probabilities(tn_lowering *op, tn_value *margins, int64_t classes) {
    tn_dims shape = margins->shape;
    tn_expr *slope = load_stretched(op, REQUIRED_LIST(op, "prob_a"), shape);
    tn_expr *shift = load_stretched(op, REQUIRED_LIST(op, "prob_b"), shape);
    tn_expr *p =
        tn_sigmoid(tn_unary(TN_NEGATE, tn_add(tn_multiply(element(margins), slope), shift)));
    p = tn_clamp(p, tn_like(p, 1e-7), tn_like(p, 1 - 1e-7));
    tn_value *pairwise = by_both_classes(op, tn_map(TN_FLOAT32, shape, p), classes);
    return tn_new_output(op->ir, host_call(op, (tn_call){.run = couple_all}, 1, &pairwise),
                         TN_FLOAT32, tn_dims_range(pairwise->shape, 0, 2));
}

static void lower_svm_classifier(tn_lowering *op) {
    tn_integers counts = integers_attribute(op, "vectors_per_class");
    if (counts.count < 1) {
        tn_value *rows = feature_rows(op, "coefficients", list_length(tn_class_labels(op)));
        tn_value *rho = tn_slice(REQUIRED_LIST(op, "rho"), 0, size(op, 0), size(op, 1));
        tn_value *scores = tn_add_list(op, products(op, rows), rho);
        tn_output_classes(op, tn_best_column(scores), scores);
        return;
    }
    tn_value *margins = pair_margins(op, counts);
    tn_expr *wins = tn_less(tn_number(op->ir, TN_FLOAT32, 0), element(margins));
    tn_value *votes = by_both_classes(
        op, tn_map(TN_FLOAT32, margins->shape, tn_cast(wins, TN_FLOAT32)), counts.count);
    votes = tn_reshape(tn_reduce_axes(votes, TN_ADD, TN_AXIS_BIT(2)),
                       tn_dims_range(votes->shape, 0, 2));
    tn_output_classes(op, tn_best_column(votes),
                      LIST(op, "prob_a")  ? probabilities(op, margins, counts.count)
                      : counts.count == 2 ? tn_with_complement(margins, 0)
                                          : margins);
}

const tn_operator tn_margins_operators[] = {
    {"ai.onnx.ml/LinearClassifier", lower_linear_classifier, 0},
    {"ai.onnx.ml/LinearRegressor", lower_linear_regressor, 0},
    {"ai.onnx.ml/SVMClassifier", lower_svm_classifier, 0},
    {"ai.onnx.ml/SVMRegressor", lower_svm_regressor, 0},
    {0},
};
