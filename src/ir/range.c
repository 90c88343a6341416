// The numeric range of each integer expression, from its arguments' ranges. The ends of int64 stand
// for no bound, and a uint64 that may pass INT64_MAX has none.
#include "ir/internal.h"

typedef struct range {
    int64_t low, high;
} range;

static const range unbounded = {INT64_MIN, INT64_MAX};

int64_t tn_saturating_add(int64_t a, int64_t b) {
    int64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? (a < 0 ? INT64_MIN : INT64_MAX) : sum;
}

int64_t tn_saturating_multiply(int64_t a, int64_t b) {
    int64_t product;
    if (!__builtin_mul_overflow(a, b, &product)) return product;
    return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
}

int64_t tn_floor_divide(int64_t a, int64_t b) {
    return b <= 0 ? 0 : a / b - (a % b < 0);
}

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t greatest(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static range range_of(tn_expr *x) {
    return (range){x->low, x->high};
}

static range of_type(tn_type type) {
    if (type == TN_INDEX || type == TN_UINT64 || !tn_has_range(type)) return unbounded;
    return (range){tn_integer_min(type), tn_integer_max(type)};
}

static range either(range a, range b) {
    return (range){least(a.low, b.low), greatest(a.high, b.high)};
}

static range sum(range a, range b) {
    bool no_low = a.low == INT64_MIN || b.low == INT64_MIN;
    bool no_high = a.high == INT64_MAX || b.high == INT64_MAX;
    return (range){no_low ? INT64_MIN : tn_saturating_add(a.low, b.low),
                   no_high ? INT64_MAX : tn_saturating_add(a.high, b.high)};
}

static int64_t end_product(int64_t a, int64_t b) {
    if (a == 0 || b == 0) return 0;
    bool endless = a == INT64_MIN || a == INT64_MAX || b == INT64_MIN || b == INT64_MAX;
    if (endless) return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    return tn_saturating_multiply(a, b);
}

static range product(range a, range b) {
    int64_t ends[] = {end_product(a.low, b.low), end_product(a.low, b.high),
                      end_product(a.high, b.low), end_product(a.high, b.high)};
    return (range){least(least(ends[0], ends[1]), least(ends[2], ends[3])),
                   greatest(greatest(ends[0], ends[1]), greatest(ends[2], ends[3]))};
}

static range scaled(range a, int64_t factor) {
    return product(a, (range){factor, factor});
}

static range quotient(range x, range divisor) {
    int64_t small = greatest(divisor.low, 1), large = greatest(divisor.high, 1);
    return (range){x.low == INT64_MIN ? x.low : tn_floor_divide(x.low, x.low < 0 ? small : large),
                   x.high == INT64_MAX ? x.high
                                       : tn_floor_divide(x.high, x.high < 0 ? large : small)};
}

static range below(tn_dim extent) {
    return (range){0, extent->high == INT64_MAX ? INT64_MAX : greatest(extent->high, 1) - 1};
}

static range compared(tn_op op, range a, range b, tn_type type) {
    const range no = {0, 0}, yes = {1, 1}, open = {0, 1};
    if (!tn_has_range(type) || (type == TN_UINT64 && (a.low < 0 || b.low < 0))) return open;
    if (op == TN_EQUAL) return a.high < b.low || b.high < a.low ? no : open;
    if (op == TN_LESS) return a.high < b.low ? yes : a.low >= b.high ? no : open;
    return a.high <= b.low ? yes : a.low > b.high ? no : open;
}

// The range as a mathematical integer, before any wrapping to the type.
static range exact_range(tn_expr *x) {
    range a = x->count > 0 ? range_of(x->args[0]) : unbounded;
    range b = x->count > 1 ? range_of(x->args[1]) : unbounded;
    bool wraps = x->type == TN_UINT64 && (a.low < 0 || b.low < 0);
    range total = {x->constant.integer, x->constant.integer};
    switch (x->op) {
    case TN_CONSTANT: return total;
    case TN_SYMBOL: return (range){x->symbol->low, x->symbol->high};
    // Never one point: some terms with the axis would fold to constants, and then fail to cancel.
    case TN_AXIS: return either(below(x->args[0]), (range){0, 1});
    case TN_CHECKED: return below(x->args[1]);
    case TN_LOAD:
    case TN_LOAD_AT: return (range){x->value->low, x->value->high};
    case TN_SUM:
        for (int i = 0; i < x->count; i++)
            total = sum(total, scaled(range_of(x->args[i]), x->factors[i]));
        return total;
    case TN_PRODUCT:
        for (int i = 1; i < x->count; i++) a = product(a, range_of(x->args[i]));
        return a;
    case TN_QUOTIENT: return quotient(a, b);
    case TN_REMAINDER:
        return (range){0, least(below(x->args[1]).high, a.low >= 0 ? a.high : INT64_MAX)};
    case TN_ADD: return sum(a, b);
    case TN_SUBTRACT: return sum(a, scaled(b, -1));
    case TN_MULTIPLY: return product(a, b);
    case TN_NEGATE: return scaled(a, -1);
    case TN_MIN: return wraps ? unbounded : (range){least(a.low, b.low), least(a.high, b.high)};
    case TN_MAX:
        return wraps ? unbounded : (range){greatest(a.low, b.low), greatest(a.high, b.high)};
    case TN_ABS: return a.low == INT64_MIN ? unbounded : (range){0, greatest(-a.low, a.high)};
    case TN_DIVIDE: return a.low >= 0 && b.low > 0 ? quotient(a, b) : unbounded;
    case TN_MODULO: return a.low >= 0 && b.low > 0 ? (range){0, b.high - 1} : unbounded;
    case TN_EQUAL:
    case TN_LESS:
    case TN_LESS_EQUAL: return compared(x->op, a, b, x->args[0]->type);
    case TN_CAST: return a;
    case TN_NARROW:
        return tn_fits(x->args[0], (tn_type)x->detail) ? a : of_type((tn_type)x->detail);
    case TN_SELECT:
    case TN_CHOOSE: return either(b, range_of(x->args[2]));
    default: return unbounded;
    }
}

static bool fits(range values, tn_type type) {
    if (type == TN_INDEX) return true;
    return values.low >= tn_integer_min(type) && values.high <= tn_integer_max(type);
}

bool tn_fits(tn_expr *x, tn_type type) {
    if (!tn_has_range(x->type) || !tn_has_range(type)) return false;
    if (x->type == TN_UINT64 && x->low < 0) return type == TN_UINT64;
    return fits(range_of(x), type);
}

void tn_derive_range(struct tn_expr *x) {
    range result = tn_has_range(x->type) ? exact_range(x) : unbounded;
    bool arithmetic =
        x->op == TN_ADD || x->op == TN_SUBTRACT || x->op == TN_MULTIPLY || x->op == TN_NEGATE;
    bool may_wrap = arithmetic && (result.low == INT64_MIN || result.high == INT64_MAX);
    if (tn_has_range(x->type) && (may_wrap || !fits(result, x->type))) result = of_type(x->type);
    x->low = result.low;
    x->high = result.high;
}
