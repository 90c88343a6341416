#include "ops/contrib/grouped_caches.h"

#include "ops/heads.h"

enum { PASTS = 3, LAST_POSITIONS = 5, TOTAL, SCALES = 12, QUERY_COUNTS = 16 };
enum { SCORES = 3 }; // among the outputs

// Sums of a few positions still fit an index.
enum { MOST_POSITIONS = 1 << 29 };

// ---- Where tokens lie ----

static tn_dim count_per_sample(tn_lowering *op, int position, tn_dim batch, int added,
                               tn_dim most) {
    tn_value *counts = flattened(input(op, position));
    tn_expr *count = tn_cast(load_stretched(op, counts, TN_DIMS(batch)), TN_INT64);
    count = tn_add(count, tn_like(count, added));
    return tn_cast(tn_clamp(count, tn_like(count, 0), tn_cast(most, TN_INT64)), TN_INDEX);
}

static int64_t window_of(tn_lowering *op) {
    int64_t window = integer_attribute(op, "local_window_size", -1);
    if (window < 1 || window > MOST_POSITIONS || !integer_attribute(op, "causal", 1))
        fail(op,
             "%s's sliding_window_cache needs causal attention and a local_window_size from 1 "
             "to %d",
             op->node->type, MOST_POSITIONS);
    return window;
}

static tn_dim windowed_capacity(tn_lowering *op) {
    int64_t window = window_of(op);
    if (!optional_input(op, PASTS) || !optional_input(op, PASTS + 1))
        fail(op, "%s's sliding_window_cache needs past_key and past_value", op->node->type);
    tn_value *past = input_of_rank(op, PASTS, 4, 4);
    require_equal(op, past, 2, input_of_rank(op, PASTS + 1, 4, 4), 2);
    tn_demand(tn_less_equal(size(op, window), past->shape.at[2]),
              "%s's sliding_window_cache has %s rows, and needs at least the %lld of its window",
              op->node->type, tn_dim_text(past->shape.at[2]), (long long)window);
    return past->shape.at[2];
}

// The position in a windowed cache's first row, once it has been given `count` tokens. When it is
// full, it makes room by dropping all but the window.
static tn_dim first_held(tn_lowering *op, tn_dim capacity, tn_dim count) {
    tn_dim dropped = tn_max(tn_plus(capacity, 1 - window_of(op)), size(op, 1));
    tn_dim excess = tn_max(tn_subtract(count, capacity), size(op, 0));
    return tn_multiply(tn_ceil_quotient(excess, dropped), dropped);
}

// One token's window is in the present cache. Several may need positions that it has dropped.
static void cover_windows(tn_lowering *op, tn_cache_span *span, tn_dim fresh) {
    span->first = first_held(op, span->capacity, span->end);
    if (fresh->high <= 1) return;
    int64_t before = window_of(op) - 1;
    span->first = tn_min(span->first, tn_max(tn_plus(span->earlier, -before), size(op, 0)));
    span->rows = tn_max(span->capacity, tn_plus(fresh, before));
}

tn_cache_span tn_find_cache_span(tn_lowering *op, const tn_value *q) {
    tn_dim batch = q->shape.at[0], fresh = q->shape.at[2], real = fresh;
    tn_cache_span span = {.is_windowed = integer_attribute(op, "sliding_window_cache", 0) == 1,
                          .total = size_from(tn_load_scalar(input(op, TOTAL))),
                          .first = size(op, 0)};
    if (!span.is_windowed || !optional_input(op, QUERY_COUNTS))
        tn_demand(tn_less_equal(fresh, span.total),
                  "GroupQueryAttention's total_sequence_length is %s, for %s new tokens",
                  tn_dim_text(span.total), tn_dim_text(fresh));
    tn_dim given = optional_input(op, PASTS) ? input_of_rank(op, PASTS, 4, 4)->shape.at[2] : fresh;
    span.capacity = span.rows =
        span.is_windowed ? windowed_capacity(op) : tn_max(tn_max(span.total, fresh), given);
    span.end = count_per_sample(op, LAST_POSITIONS, batch, 1,
                                span.is_windowed ? size(op, MOST_POSITIONS) : span.capacity);
    if (optional_input(op, QUERY_COUNTS))
        real = count_per_sample(op, QUERY_COUNTS, batch, 0, fresh);
    span.earlier = tn_max(tn_subtract(span.end, real), size(op, 0));
    if (span.is_windowed) cover_windows(op, &span, fresh);
    return span;
}

// ---- Updates ----

static tn_cache_format read_format(tn_lowering *op, int which, tn_value *past, tn_value *x) {
    tn_dims head = TN_DIMS(x->shape.at[1], x->shape.at[3]);
    tn_cache_format format = {.type = past ? past->type : x->type,
                              .scales = tn_cache_scales(op, which, SCALES, head)};
    if (!format.scales) return format;
    if (!past) fail(op, "%s needs a past to give its quantised cache a type", op->node->type);
    int64_t bits = integer_attribute(op, "kv_cache_bit_width", 8);
    format.has_nibbles = bits == 4;
    if ((bits != 4 && bits != 8) || !tn_cache_suits(format, x->type))
        fail(op,
             "%s has a cache of %s with a kv_cache_bit_width of %lld; it takes 8 for int8 or "
             "float8e4m3fn, and 4 for uint8",
             op->node->type, tn_type_name(past->type), (long long)bits);
    return format;
}

// The position of x's first token. A layer that reads another's cache brings none.
static tn_dim first_new(tn_lowering *op, tn_cache_span span, const tn_value *x) {
    tn_dim length = x->shape.at[2];
    bool is_own = length == input(op, 0)->shape.at[1] || tn_ask(tn_less(size(op, 0), length), true);
    return is_own ? span.earlier : span.end;
}

// The scheduler knows this form, and writes only x where the past and the present are one buffer.
static tn_value *appended(tn_lowering *op, tn_cache_span span, tn_value *past, tn_value *x) {
    tn_dims shape = tn_dims_set(x->shape, 2, span.capacity), at = tn_axes(shape);
    tn_expr *zero = tn_number(op->ir, x->type, 0), *old = zero;
    tn_dim start = first_new(op, span, x);
    if (past) {
        old = tn_choose(tn_less(at.at[2], start), tn_load_padded(past, at, zero), zero);
        past->is_cache = true;
    }
    // A padding token's rows are kept, but for what even a weight of 0 could pass on: NaN, and
    // what is infinite in float16.
    if (tn_is_float(x->type) && x->shape.at[2]->high > 1) {
        tn_dim position = tn_add(start, tn_axes(x->shape).at[2]);
        tn_expr *is_finite = tn_less_equal(tn_unary(TN_ABS, element(x)),
                                           tn_like(element(x), tn_float_max(TN_FLOAT16)));
        x = tn_map(x->type, x->shape,
                   tn_select(tn_or(tn_less(position, span.end), is_finite), element(x), zero));
    }
    return tn_map(x->type, shape,
                  tn_load_padded(x, tn_dims_set(at, 2, tn_subtract(at.at[2], start)), old));
}

// The rows of a windowed past and of x, side by side from the span's first position.
static tn_value *staged(tn_lowering *op, tn_cache_span span, tn_value *past, tn_value *x) {
    tn_dims shape = tn_dims_set(x->shape, 2, span.rows), at = tn_axes(shape);
    tn_expr *zero = tn_number(op->ir, x->type, 0);
    tn_dim position = tn_add(at.at[2], span.first), start = first_new(op, span, x);
    tn_dim old_row = tn_subtract(position, first_held(op, span.capacity, start));
    tn_expr *old = tn_load_padded(past, tn_dims_set(at, 2, old_row), zero);
    tn_expr *any = tn_load_padded(x, tn_dims_set(at, 2, tn_subtract(position, start)), old);
    return tn_map(x->type, shape, tn_choose(tn_less(position, span.end), any, zero));
}

// What a windowed cache keeps of its staged rows.
static tn_value *retained(tn_lowering *op, tn_cache_span span, tn_value *rows) {
    tn_dim dropped = tn_subtract(first_held(op, span.capacity, span.end), span.first);
    if (tn_is(dropped, 0) && span.rows == span.capacity) return rows;
    tn_dims shape = tn_dims_set(rows->shape, 2, span.capacity), at = tn_axes(shape);
    at.at[2] = tn_add(at.at[2], dropped);
    return tn_map(rows->type, shape, tn_load_padded(rows, at, tn_number(op->ir, rows->type, 0)));
}

// What the codes stand for, in x's type. Rows past the end show only where scores are an output.
static tn_value *widened(tn_lowering *op, tn_cache_span span, tn_cache_format format,
                         tn_value *rows, const tn_value *x) {
    tn_dims shape = tn_dims_set(x->shape, 2, span.rows), at = tn_axes(shape);
    tn_expr *meaning = tn_load_cached(format, rows, at, at.at[1]);
    if (wants_output(op, SCORES))
        meaning = tn_choose(tn_less(tn_add(at.at[2], span.first), span.end), meaning,
                            tn_like(meaning, 0));
    return tn_map(x->type, shape, meaning);
}

tn_value *tn_update_cache(tn_lowering *op, tn_cache_span span, int which, tn_value *x) {
    tn_value *past = optional_input(op, PASTS + which);
    tn_cache_format format = read_format(op, which, past, x);
    tn_value *added = tn_to_cache(op, format, x, 1);
    tn_after_past(op, past, added); // for its checks
    tn_value *rows = (span.is_windowed ? staged : appended)(op, span, past, added);
    output(op, 1 + which, span.is_windowed ? retained(op, span, rows) : rows);
    return format.scales ? widened(op, span, format, rows, x) : rows;
}
