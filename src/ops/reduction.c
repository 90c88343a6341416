// Reductions over whole axes.
#include "ir/order.h"
#include "ir/target.h"
#include "ops/lowering.h"

// The mean of no elements is 0, as in ONNX Runtime.
tn_value *tn_mean(tn_value *x, uint64_t mask) {
    tn_value *sum = tn_reduce_axes(x, TN_ADD, mask);
    tn_dim count = tn_size(x->ir, 1);
    for (int k = 0; k < x->shape.rank; k++)
        if (mask >> k & 1) count = tn_multiply(count, x->shape.at[k]);
    tn_expr *divisor = tn_cast(tn_max(count, tn_like(count, 1)), sum->type);
    return tn_map(sum->type, sum->shape, tn_divide(element(sum), divisor));
}

tn_expr *tn_lp_power(tn_expr *x, double p) {
    if (p == 2) return tn_multiply(x, x);
    x = tn_unary(TN_ABS, x);
    return p == 1 ? x : tn_binary(TN_POWER, x, tn_like(x, p));
}

tn_expr *tn_lp_root(tn_expr *sum, double p) {
    if (p == 2) return tn_unary(TN_SQRT, sum);
    return p == 1 ? sum : tn_binary(TN_POWER, sum, tn_like(sum, 1 / p));
}

static tn_value *each(tn_value *x, tn_expr *body) {
    return tn_map(body->type, x->shape, body);
}

static tn_value *as_float(tn_value *x) {
    return tn_is_float(x->type) ? x : tn_convert_value(x, TN_FLOAT64);
}

static tn_value *sum_of_squares(tn_value *x, uint64_t mask) {
    return tn_reduce_axes(each(x, tn_multiply(element(x), element(x))), TN_ADD, mask);
}

static tn_value *apply(tn_op function, tn_value *x) {
    return each(x, tn_unary(function, element(as_float(x))));
}

// What x stands for, if it loads from a map.
static tn_expr *definition(tn_expr *x) {
    return x->op == TN_LOAD && tn_is_map(x->value) ? tn_inline(x->value, tn_load_index(x)) : x;
}

// With a row's maximum taken out, one of its exponentials is 1, and would swallow the small ones.
// So the ones are counted apart, and one of them is left to log1p.
tn_expr *tn_logarithm(tn_expr *x) {
    tn_expr *sum = x->op == TN_LOAD && tn_is_map(x->value) ? x->value->producer->body : x;
    if (sum == x || sum->op != TN_REDUCE || sum->detail != TN_ADD) return tn_unary(TN_LOG, x);
    tn_expr *term = definition(sum->args[1]);
    if (term->op != TN_EXP) return tn_unary(TN_LOG, x);
    tn_expr *zero = tn_like(x, 0), *is_one = tn_equal(term->args[0], zero);
    tn_expr *parts[] = {tn_cast(is_one, x->type), tn_select(is_one, zero, term)};
    for (int i = 0; i < TN_COUNT(parts); i++)
        parts[i] =
            tn_load(each(x->value, tn_reduce(TN_ADD, sum->args[0], parts[i])), tn_load_index(x));
    tn_expr *excess = tn_add(tn_subtract(parts[0], tn_like(x, 1)), parts[1]);
    return tn_select(tn_less(zero, parts[0]), tn_unary(TN_LOG1P, excess),
                     tn_unary(TN_LOG, parts[1]));
}

// The maximum is taken out first, where it is finite, so that nothing overflows.
static tn_value *log_sum_exp(tn_value *x, uint64_t mask) {
    x = as_float(x);
    tn_value *peak = tn_reduce_axes(x, TN_MAX, mask);
    tn_expr *gap = tn_subtract(element(peak), element(peak)), *zero = tn_like(gap, 0);
    peak = each(peak, tn_select(tn_equal(gap, zero), element(peak), zero));
    tn_expr *power = tn_unary(TN_EXP, tn_subtract(element(x), tn_load_broadcast(peak, x->shape)));
    tn_value *sum = tn_reduce_axes(each(x, power), TN_ADD, mask);
    return each(sum, tn_add(tn_logarithm(element(sum)), element(peak)));
}

typedef enum reduction {
    SUM,
    PRODUCT,
    MINIMUM,
    MAXIMUM,
    MEAN,
    L1,
    L2,
    SUM_SQUARE,
    LOG_SUM,
    LOG_SUM_EXP
} reduction;

static tn_value *reduce(reduction kind, tn_value *x, uint64_t mask) {
    switch (kind) {
    case SUM: return tn_reduce_axes(x, TN_ADD, mask);
    case PRODUCT: return tn_reduce_axes(x, TN_MULTIPLY, mask);
    case MINIMUM: return tn_reduce_axes(x, TN_MIN, mask);
    case MAXIMUM: return tn_reduce_axes(x, TN_MAX, mask);
    case MEAN: return tn_mean(x, mask);
    case L1: return tn_reduce_axes(each(x, tn_unary(TN_ABS, element(x))), TN_ADD, mask);
    case L2: return apply(TN_SQRT, sum_of_squares(x, mask));
    case SUM_SQUARE: return sum_of_squares(x, mask);
    case LOG_SUM: return apply(TN_LOG, tn_reduce_axes(x, TN_ADD, mask));
    default: return log_sum_exp(x, mask);
    }
}

static void output_reduced(tn_lowering *op, tn_value *reduced, tn_type type, uint64_t mask) {
    reduced = tn_map(type, reduced->shape, tn_cast(element(reduced), type));
    tn_dims shape = reduced->shape;
    for (int k = shape.rank - 1; k >= 0 && !integer_attribute(op, "keepdims", 1); k--)
        if (mask >> k & 1) shape = tn_dims_remove(shape, k);
    output(op, 0, tn_reshape(reduced, shape));
}

static void lower_reduce(tn_lowering *op) {
    tn_value *x = input(op, 0);
    tn_integers axes = integers_argument(op, 1, "axes");
    uint64_t mask = axis_mask(op, axes, x->shape.rank);
    if (!mask && !integer_attribute(op, "noop_with_empty_axes", 0))
        mask = axis_range(0, x->shape.rank);
    output_reduced(op, reduce((reduction)op->row->detail, x, mask), x->type, mask);
}

// The greatest of numbers that have an element's key above its position.
static tn_value *find_extreme_key(tn_value *x, tn_op extreme, int axis, bool last) {
    tn_expr *term = element(x);
    if (extreme == TN_MIN) term = tn_unary(tn_is_float(term->type) ? TN_NEGATE : TN_NOT, term);
    tn_expr *key = tn_cast(tn_order_key(term), TN_UINT64);
    tn_expr *position = tn_cast(tn_axes(x->shape).at[axis], TN_UINT32);
    key = tn_or(tn_binary(TN_SHIFT_LEFT, key, tn_like(key, 32)),
                tn_cast(last ? position : tn_not(position), TN_UINT64));
    tn_value *best = tn_reduce_axes(each(x, key), TN_MAX, TN_AXIS_BIT(axis));
    position = tn_cast(element(best), TN_UINT32);
    position = tn_cast(last ? position : tn_not(position), TN_INT64);
    tn_expr *is_empty = tn_equal(x->shape.at[axis], tn_size(x->ir, 0));
    return each(
        best, tn_select(is_empty, tn_identity(x->ir, last ? TN_MAX : TN_MIN, TN_INT64), position));
}

// Where along an axis the first or last extreme is; NaN counts as one.
static tn_value *find_extreme(tn_value *x, tn_op extreme, int axis, bool last) {
    if (x->ir->target->packs_positions && !x->ir->unoptimized && tn_type_bits(x->type) <= 32 &&
        x->shape.at[axis]->high <= UINT32_MAX)
        return find_extreme_key(x, extreme, axis, last);
    tn_value *best = tn_reduce_axes(x, extreme, TN_AXIS_BIT(axis));
    tn_expr *is_best = tn_or(tn_equal(element(x), tn_load_broadcast(best, x->shape)),
                             tn_not(tn_equal(element(x), element(x))));
    tn_op pick = last ? TN_MAX : TN_MIN;
    tn_expr *position = tn_cast(tn_axes(x->shape).at[axis], TN_INT64);
    tn_value *positions = each(x, tn_select(is_best, position, tn_identity(x->ir, pick, TN_INT64)));
    return tn_reduce_axes(positions, pick, TN_AXIS_BIT(axis));
}

static void lower_arg_extreme(tn_lowering *op) {
    tn_value *x = input(op, 0);
    int axis = axis_attribute(op, 0, x->shape.rank);
    bool last = integer_attribute(op, "select_last_index", 0);
    output_reduced(op, find_extreme(x, (tn_op)op->row->detail, axis, last), TN_INT64,
                   TN_AXIS_BIT(axis));
}

tn_value *tn_log_softmax(tn_value *x, uint64_t mask) {
    tn_expr *peak = tn_load_broadcast(tn_reduce_axes(x, TN_MAX, mask), x->shape);
    tn_expr *shifted = tn_subtract(element(x), peak);
    tn_value *sum = tn_reduce_axes(each(x, tn_unary(TN_EXP, shifted)), TN_ADD, mask);
    tn_value *logarithm = each(sum, tn_logarithm(element(sum)));
    return tn_map(x->type, x->shape, tn_subtract(shifted, tn_load_broadcast(logarithm, x->shape)));
}

typedef enum distribution { SOFTMAX, LOG_SOFTMAX, HARDMAX } distribution;

static tn_value *distribute(distribution kind, tn_value *x, int axis) {
    uint64_t mask = TN_AXIS_BIT(axis);
    if (kind == SOFTMAX) return tn_softmax(x, mask);
    if (kind == HARDMAX) {
        tn_expr *first = tn_load_broadcast(find_extreme(x, TN_MAX, axis, false), x->shape);
        tn_expr *is_first = tn_equal(tn_cast(tn_axes(x->shape).at[axis], TN_INT64), first);
        return tn_map(x->type, x->shape, tn_cast(is_first, x->type));
    }
    return tn_log_softmax(x, mask);
}

// Before opset 13, these take all the dimensions from the axis on as one.
static void lower_distribution(tn_lowering *op) {
    tn_value *x = input(op, 0), *rows = x;
    int rank = x->shape.rank, axis = axis_attribute(op, op->opset < 13 ? 1 : -1, rank);
    if (op->opset < 13)
        rows = tn_reshape(x, tn_dims_append(tn_dims_range(x->shape, 0, axis),
                                            tn_span(op->ir, x->shape, axis, rank)));
    output(op, 0, tn_reshape(distribute((distribution)op->row->detail, rows, axis), x->shape));
}

// No one maximum suits every prefix, so a scan of exponentials would overflow or vanish. Instead
// each pass joins several earlier results, which multiplies the span that a result covers.
static void lower_log_cum_sum_exp(tn_lowering *op) {
    enum { JOINED = 8, USUAL_LENGTH = 4096 };
    tn_value *x = input(op, 0), *sums = x;
    int rank = x->shape.rank, axis = axis_attribute(op, 0, rank);
    tn_dims shape = tn_dims_append(x->shape, size(op, JOINED)), at = tn_axes(shape);
    for (int64_t span = 1; tn_ask(tn_less(size(op, span), shape.at[axis]), span < USUAL_LENGTH);
         span *= JOINED) {
        tn_dims index = tn_dims_range(at, 0, rank);
        index.at[axis] = tn_subtract(at.at[axis], tn_times(at.at[rank], span));
        tn_expr *earlier = tn_load_padded(sums, index, tn_identity(op->ir, TN_MAX, sums->type));
        sums = tn_reshape(log_sum_exp(tn_map(sums->type, shape, earlier), TN_AXIS_BIT(rank)),
                          x->shape);
    }
    output(op, 0, tn_convert_value(sums, x->type));
}

const tn_operator tn_reduction_operators[] = {
    {"ArgMax", lower_arg_extreme, TN_MAX},
    {"ArgMin", lower_arg_extreme, TN_MIN},
    {"Hardmax", lower_distribution, HARDMAX},
    {"LogCumSumExp", lower_log_cum_sum_exp, 0},
    {"LogSoftmax", lower_distribution, LOG_SOFTMAX},
    {"ReduceL1", lower_reduce, L1},
    {"ReduceL2", lower_reduce, L2},
    {"ReduceLogSum", lower_reduce, LOG_SUM},
    {"ReduceLogSumExp", lower_reduce, LOG_SUM_EXP},
    {"ReduceMax", lower_reduce, MAXIMUM},
    {"ReduceMean", lower_reduce, MEAN},
    {"ReduceMin", lower_reduce, MINIMUM},
    {"ReduceProd", lower_reduce, PRODUCT},
    {"ReduceSum", lower_reduce, SUM},
    {"ReduceSumSquare", lower_reduce, SUM_SQUARE},
    {"Softmax", lower_distribution, SOFTMAX},
    {0},
};
