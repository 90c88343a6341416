// ONNX Runtime's mixtures of experts. Each token goes through the feed-forward layers of the k
// experts with the highest logits, and their results are added up with weights.
#include <math.h>

#include "ir/order.h"
#include "ops/contrib/expert_inputs.h"

typedef enum activation { RELU, RELU2, GELU, SILU, IDENTITY, SWIGLU, GEGLU } activation;

static const char *const activations[] = {"relu",     "relu2",  "gelu",  "silu",
                                          "identity", "swiglu", "geglu", NULL};

typedef struct mixture {
    tn_lowering *op;
    activation activation;
    int inward_count;
    tn_projection inward[2]; // what is activated, and in a gated unit what that multiplies
    tn_projection outward;
} mixture;

static bool flag(tn_lowering *op, const char *name) {
    int64_t value = integer_attribute(op, name, 0);
    if (value != 0 && value != 1)
        fail(op, "%s's %s is %lld, not 0 or 1", op->node->type, name, (long long)value);
    return value;
}

// ---- An expert ----

// Early gpt-oss models have interleaved columns and a swiglu_fusion of 0.
static mixture read_mixture(tn_lowering *op, int64_t experts, int64_t hidden) {
    mixture m = {.op = op,
                 .activation = (activation)choice_attribute(op, "activation_type", activations)};
    int64_t fusion = integer_attribute(op, "swiglu_fusion", 0);
    bool is_gated = m.activation >= SWIGLU, has_third = tn_has_layer(op, TN_FC3);
    if (fusion < 0 || fusion > 2)
        fail(op, "%s's swiglu_fusion is %lld, not 0, 1 or 2", op->node->type, (long long)fusion);
    if (is_gated && fusion && has_third)
        fail(op, "%s has fc3 weights, and its swiglu_fusion says that fc1 holds those",
             op->node->type);
    if (m.activation == GEGLU && !fusion)
        fail(op, "%s's geglu needs a swiglu_fusion of 1 or 2", op->node->type);
    if (m.activation != SWIGLU && flag(op, "swiglu_limit_after_activation"))
        fail(op, "%s has swiglu_limit_after_activation without swiglu", op->node->type);

    int64_t inner = tn_inner_size(op, experts, hidden);
    tn_layer_form form = {experts, inner, hidden, is_gated && !has_third ? 2 : 1, fusion != 2};
    m.inward_count = form.parts + has_third;
    tn_read_layer(op, TN_FC1, form, m.inward);
    if (has_third) tn_read_layer(op, TN_FC3, form, &m.inward[1]);
    tn_read_layer(op, TN_FC2, (tn_layer_form){experts, hidden, inner, 1, false}, &m.outward);
    return m;
}

static tn_expr *at_most(tn_expr *x, double limit) {
    return limit == INFINITY ? x : tn_min(x, tn_like(x, limit));
}

static tn_expr *swiglu(tn_lowering *op, tn_expr *gate, tn_expr *linear) {
    double limit = float_attribute(op, "swiglu_limit", INFINITY);
    bool limits_after = flag(op, "swiglu_limit_after_activation");
    if (!limits_after) gate = at_most(gate, limit);
    tn_expr *alpha = tn_like(gate, float_attribute(op, "activation_alpha", 1));
    gate = tn_multiply(gate, tn_sigmoid(tn_multiply(gate, alpha)));
    if (limits_after) gate = at_most(gate, limit);
    if (limit != INFINITY) linear = tn_clamp(linear, tn_like(gate, -limit), tn_like(gate, limit));
    return tn_multiply(gate,
                       tn_add(linear, tn_like(gate, float_attribute(op, "activation_beta", 0))));
}

static tn_expr *activated(activation kind, tn_expr *x) {
    tn_expr *positive = tn_max(x, tn_like(x, 0));
    switch (kind) {
    case RELU: return positive;
    case RELU2: return tn_multiply(positive, positive);
    case GELU:
    case GEGLU: return tn_gelu(x, true);
    case SILU: return tn_multiply(x, tn_sigmoid(x));
    default: return x;
    }
}

// Sets `sums` to the elements of x's projections, of one size, and returns their shape.
static tn_dims project(const tn_batches *batches, tn_value *x, const tn_projection *projections,
                       int count, tn_expr **sums) {
    tn_value *products[2] = {0};
    const tn_held_codes *codes[] = {projections[0].codes, projections[count - 1].codes};
    if (codes[0]) tn_multiply_by_codes(batches, x, codes, count, products);
    tn_dims shape = {0};
    for (int i = 0; i < count; i++) {
        const tn_projection *p = &projections[i];
        tn_value *product = products[i] ? products[i] : tn_expert_matmul(batches, x, p->weights);
        shape = product->shape;
        sums[i] = element(product);
        if (p->bias)
            sums[i] =
                tn_add(sums[i], tn_load(p->bias, TN_DIMS(batches->expert, tn_axes(shape).at[2])));
    }
    return shape;
}

static tn_value *feed_forward(const void *state, const tn_batches *batches, tn_value *x) {
    const mixture *m = state;
    tn_expr *sums[2] = {0};
    tn_dims shape = project(batches, x, m->inward, m->inward_count, sums);
    tn_expr *inner = activated(m->activation, sums[0]);
    if (m->activation == SWIGLU)
        inner = swiglu(m->op, sums[0], sums[1]);
    else if (sums[1])
        inner = tn_multiply(inner, sums[1]);
    shape = project(batches, tn_map(x->type, shape, inner), &m->outward, 1, sums);
    return tn_map(batches->lone ? TN_FLOAT32 : x->type, shape, sums[0]);
}

// ---- The weights of a token's choices, each as [tokens, k] ----

static tn_value *picked(tn_value *x, tn_value *choices) {
    tn_dims at = tn_axes(choices->shape);
    return tn_map(TN_FLOAT32, choices->shape,
                  tn_load(x, tn_dims_set(at, 1, tn_position(choices, at))));
}

static tn_expr *row_total(tn_value *x, tn_dims shape) {
    return tn_load_broadcast(tn_reduce_axes(x, TN_ADD, TN_AXIS_BIT(1)), shape);
}

// The chosen part of a softmax, which is over `rivals`. The first choice has the peak.
static tn_value *softmax_weights(tn_value *chosen, tn_value *rivals) {
    tn_expr *peak = tn_load(chosen, tn_dims_set(tn_axes(chosen->shape), 1, tn_size(chosen->ir, 0)));
    tn_value *powers =
        tn_map(TN_FLOAT32, rivals->shape, tn_unary(TN_EXP, tn_subtract(element(rivals), peak)));
    tn_expr *power = tn_unary(TN_EXP, tn_subtract(element(chosen), peak));
    return tn_map(TN_FLOAT32, chosen->shape, tn_divide(power, row_total(powers, chosen->shape)));
}

// Each of the two choices has a softmax of its own, over the experts that come within 2% of it and
// were not chosen before it.
static tn_value *sparse_mixer_weights(tn_value *logits, tn_value *choices) {
    tn_dims at = tn_axes(choices->shape);
    tn_dim rival = tn_fresh_axis(logits->shape.at[1]), first = tn_like(rival, 0);
    tn_expr *own = element(picked(logits, choices));
    tn_expr *other = tn_load(logits, tn_dims_set(at, 1, rival));
    tn_expr *margin = tn_multiply(tn_max(tn_unary(TN_ABS, other), own), tn_like(own, 0.02));
    tn_expr *is_taken = tn_and(tn_less(first, at.at[1]),
                               tn_equal(rival, tn_position(choices, tn_dims_set(at, 1, first))));
    tn_expr *is_out = tn_or(tn_less(margin, tn_subtract(own, other)), is_taken);
    tn_expr *power = tn_select(is_out, tn_like(own, 0), tn_unary(TN_EXP, tn_subtract(other, own)));
    return tn_map(TN_FLOAT32, choices->shape,
                  tn_divide(tn_like(own, 1), tn_reduce(TN_ADD, rival, power)));
}

static tn_value *normalized(tn_value *x) {
    tn_expr *total = row_total(x, x->shape), *zero = tn_like(total, 0);
    return tn_map(TN_FLOAT32, x->shape,
                  tn_select(tn_equal(total, zero), zero, tn_divide(element(x), total)));
}

static tn_value *routing_weights(tn_lowering *op, tn_value *logits, tn_value *choices) {
    bool normalizes = flag(op, "normalize_routing_weights");
    tn_value *given = tn_has_codes(op)
                          ? tn_shaped_input(op, 14, "router_weights", logits->type, logits->shape)
                          : NULL;
    if (flag(op, "use_sparse_mixer")) {
        if (!tn_is(choices->shape.at[1], 2) || given)
            fail(op, "%s's sparse mixer needs a k of 2, and no router_weights", op->node->type);
        return sparse_mixer_weights(logits, choices);
    }
    if (given) return normalizes ? normalized(picked(given, choices)) : picked(given, choices);
    tn_value *chosen = picked(logits, choices);
    return softmax_weights(chosen, normalizes ? chosen : logits);
}

// ---- The operator ----

static void lower_mixture(tn_lowering *op) {
    // Unpacking an expert's weights takes about as long as this many rows take to read them.
    enum { FEW_FOR_CODES = 4 };
    const char *name = op->node->type;
    tn_value *x = input_of_rank(op, 0, 2, 3);
    if (x->type != TN_FLOAT32 && x->type != TN_FLOAT16 && x->type != TN_BFLOAT16)
        fail(op, "%s cannot take %s", name, tn_type_name(x->type));
    int last = x->shape.rank - 1;
    int64_t hidden = tn_settle(x->shape.at[last]), k = integer_attribute(op, "k", 1);
    int64_t count = tn_settle(input_of_rank(op, 1, 2, 2)->shape.at[1]);
    if (!hidden) fail(op, "%s's input has shape %s, and so no features", name, shape_text(x));
    if (k < 1 || k > count)
        fail(op, "%s's k is %lld, and it has %lld experts", name, (long long)k, (long long)count);
    tn_dim tokens = tn_span(op->ir, x->shape, 0, last);
    tn_value *logits =
        tn_shaped_input(op, 1, "router_probs", x->type, TN_DIMS(tokens, size(op, count)));
    mixture m = read_mixture(op, count, hidden);

    tn_value *choices = tn_sort_order(logits, 1, size(op, k), true);
    tn_value *weights = routing_weights(op, logits, choices);
    tn_experts experts = {.count = size(op, count),
                          .few = tn_has_codes(op) ? FEW_FOR_CODES : 1,
                          .distinct = true,
                          .work = feed_forward,
                          .state = &m};
    tn_dims shape = TN_DIMS(tokens, size(op, hidden)), at = tn_axes(shape);
    tn_value *results = tn_apply_experts(&experts, tn_reshape(x, shape), choices);
    tn_dim choice = tn_fresh_axis(size(op, k));
    tn_expr *term = tn_multiply(tn_load(results, TN_DIMS(at.at[0], choice, at.at[1])),
                                tn_load(weights, TN_DIMS(at.at[0], choice)));
    output(op, 0, tn_reshape(tn_map(x->type, shape, tn_reduce(TN_ADD, choice, term)), x->shape));
}

const tn_operator tn_mixtures_operators[] = {
    {"com.microsoft/MoE", lower_mixture, false},
    {"com.microsoft/QMoE", lower_mixture, true},
    {0},
};
