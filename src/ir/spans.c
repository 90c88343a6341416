#include "ir/spans.h"

#include <math.h>

tn_expr *tn_span_of_keys(tn_expr *before, tn_expr *after, tn_expr *holes) {
    tn_expr *sign = tn_select(holes, tn_integer(holes->ir, TN_INT64, INT64_MIN), tn_like(after, 0));
    return tn_or(tn_or(before, tn_binary(TN_SHIFT_LEFT, after, tn_like(after, 32))), sign);
}

tn_expr *tn_spanned_score(tn_spanned parts, tn_dims domain) {
    tn_expr *span = parts.span, *field = tn_like(span, TN_MOST_SKIPPED_KEYS);
    tn_expr *before = tn_and(span, field);
    tn_expr *after = tn_and(tn_binary(TN_SHIFT_RIGHT, span, tn_like(span, 32)), field);
    tn_expr *key = tn_cast(tn_axes(domain).at[2], TN_INT64);
    tn_expr *end = tn_subtract(tn_cast(domain.at[2], TN_INT64), after);
    return tn_select(tn_and(tn_less_equal(before, key), tn_less(key, end)),
                     tn_choose(tn_less(span, tn_like(span, 0)), parts.masked, parts.plain),
                     tn_like(parts.plain, -INFINITY));
}

static bool is_choice(tn_expr *x) {
    return x->op == TN_SELECT || x->op == TN_CHOOSE;
}

tn_spanned tn_parts_of_score(tn_expr *score, tn_dims domain) {
    tn_spanned whole = {NULL, score, score};
    if (!is_choice(score) || !is_choice(score->args[1])) return whole;
    tn_expr *const *inner = score->args[1]->args;
    if (inner[0]->op != TN_LESS) return whole;
    tn_spanned parts = {inner[0]->args[0], inner[1], inner[2]};
    bool matches = parts.span->type == TN_INT64 && !(parts.span->axes >> 2) &&
                   parts.plain->axes == TN_GIVEN_BIT && tn_spanned_score(parts, domain) == score;
    return matches ? parts : whole;
}
