// PagedAttention: sequences lie end to end, and their keys and values in pages of a shared pool.
// The new ones are scattered into the pool, and each sequence's are then gathered for attention.
#include <string.h>

#include "ops/contrib/cache_codes.h"
#include "ops/contrib/grouped_attention.h"
#include "ops/contrib/ragged.h"

enum { POOLS = 3, OFFSETS = 5, PAST_LENGTHS, PAGES, COSINES, SINES, SLOTS };
enum { NORMS = 12, SCALES = 14, INPUT_COUNT = 17 };

// ---- Where tokens lie ----

typedef struct paging {
    tn_ragged fresh;
    tn_value *past_lengths, *pages;
    tn_dim page_count, page_size;
    tn_dim longest; // of the sequences, with their pasts; at least 1, as fused attention needs
} paging;

static paging read_paging(tn_lowering *op) {
    tn_value *pool = input_of_rank(op, POOLS, 4, 4), *pages = input_of_rank(op, PAGES, 2, 2);
    paging p = {.fresh = tn_read_ragged(op, OFFSETS, input(op, 0)->shape.at[0]),
                .pages = pages,
                .page_count = pool->shape.at[0],
                .page_size = size(op, tn_settle(pool->shape.at[1]))};
    if (tn_is(p.page_size, 0) || !tn_is_integer(pages->type))
        fail(op, "%s needs blocks that hold tokens, and a block_table of integers", op->node->type);
    p.past_lengths = tn_counts_input(op, PAST_LENGTHS, p.fresh.batch);
    require_equal(op, pages, 0, p.past_lengths, 0);

    tn_dim sequence = tn_axis(0, p.fresh.batch),
           room = tn_multiply(pages->shape.at[1], p.page_size);
    tn_expr *past = tn_cast(tn_load(p.past_lengths, TN_DIMS(sequence)), TN_INT64);
    tn_expr *end = tn_add(past, tn_cast(tn_token_count(p.fresh, sequence), TN_INT64));
    end = tn_select(tn_less(past, tn_like(past, 0)), past, end);
    tn_dim longest = tn_read_greatest(end, p.fresh.batch, room);
    tn_demand(
        tn_less_equal(size(op, 0), longest),
        "%s's past_seqlens are negative, or a sequence passes the %s tokens of its block_table",
        op->node->type, tn_dim_text(room));
    p.longest = tn_max(tn_min(longest, room), size(op, 1));
    return p;
}

static tn_dim past_length(paging p, tn_dim sequence) {
    return tn_clamped_index(tn_load(p.past_lengths, TN_DIMS(sequence)), p.longest);
}

// A new token's sequence, and its position there, counting the past.
static tn_dims position_of(paging p, tn_dim token) {
    tn_dims place = tn_token_place(p.fresh, token);
    return tn_dims_set(place, 1, tn_add(place.at[1], past_length(p, place.at[0])));
}

// An index from data, with whether it is one at all.
typedef struct slot {
    tn_dim index;
    tn_expr *exists;
} slot;

static slot slot_among(tn_expr *number, tn_dim count) {
    number = tn_cast(number, TN_INT64);
    return (slot){tn_clamped_index(number, count),
                  tn_and(tn_less_equal(tn_like(number, 0), number),
                         tn_less(number, tn_cast(count, TN_INT64)))};
}

// The pool's row for a position in a sequence. A page outside the pool is not mapped.
static slot row_for(paging p, tn_dims position) {
    tn_dims entry = tn_dims_set(position, 1, tn_quotient(position.at[1], p.page_size));
    tn_expr *number = tn_load_padded(p.pages, entry, tn_number(p.pages->ir, p.pages->type, -1));
    slot row = slot_among(number, p.page_count);
    row.index =
        tn_add(tn_multiply(row.index, p.page_size), tn_remainder(position.at[1], p.page_size));
    return row;
}

// ---- How a pool holds them ----

// The pool of keys (0) or of values (1). It is [pages, page size, heads, width], or holds two codes
// in each byte.
typedef struct pool {
    tn_value *rows;
    tn_cache_format format;
} pool;

// For the tokens x, which are [tokens, heads, width].
static pool read_pool(tn_lowering *op, int which, tn_value *x) {
    tn_value *rows = input_of_rank(op, POOLS + which, 4, 4);
    const char *held = string_attribute(op, which ? "v_cache_dtype" : "k_cache_dtype", "");
    if (!strcmp(held, "float4e2m1"))
        unsupported(op, "Tenon does not run %s with a cache of %s", op->node->type, held);
    tn_cache_format format = {rows->type,
                              tn_cache_scales(op, which, SCALES, tn_dims_remove(x->shape, 0)),
                              !strcmp(held, "int4")};
    if (!tn_cache_suits(format, x->type))
        fail(op, "%s's cache of %s does not suit its quant_type and cache_dtype, for %s",
             op->node->type, tn_type_name(rows->type), tn_type_name(x->type));
    for (int k = 0; k < 2; k++) require_equal(op, rows, k, input(op, POOLS), k);
    require_equal(op, rows, 2, x, 1);
    tn_dim width = tn_cached_width(format, x->shape.at[2]);
    tn_demand(tn_equal(rows->shape.at[3], width), "%s cannot keep heads of %s in the cache %s",
              op->node->type, tn_dim_text(x->shape.at[2]), shape_text(rows));
    return (pool){rows, format};
}

static tn_dims pool_index(paging p, slot row, tn_dim head, tn_dim place) {
    return TN_DIMS(tn_quotient(row.index, p.page_size), tn_remainder(row.index, p.page_size), head,
                   place);
}

static pool written(tn_lowering *op, paging p, int which, tn_value *x) {
    pool into = read_pool(op, which, x);
    x = tn_to_cache(op, into.format, x, 1);
    tn_dims at = tn_axes(x->shape);
    slot row = row_for(p, position_of(p, at.at[0]));
    if (optional_input(op, SLOTS))
        row = slot_among(tn_load(tn_counts_input(op, SLOTS, p.fresh.tokens), TN_DIMS(at.at[0])),
                         tn_multiply(p.page_count, p.page_size));
    into.rows = tn_scatter(into.rows, x->shape, pool_index(p, row, at.at[1], at.at[2]), element(x),
                           TN_GIVEN, row.exists);
    output(op, 1 + which, into.rows);
    return into;
}

// The row that holds a key, if its sequence has that key.
static slot row_of_key(paging p, tn_dim sequence, tn_dim key) {
    slot row = row_for(p, TN_DIMS(sequence, key));
    tn_dim end = tn_add(past_length(p, sequence), tn_token_count(p.fresh, sequence));
    row.exists = tn_and(row.exists, tn_less(key, end));
    return row;
}

// Each sequence's heads. The pool's other rows may hold anything, so zeros stand in for them.
static tn_value *gathered(paging p, pool from, tn_type type, tn_dim width) {
    tn_dims shape = TN_DIMS(p.fresh.batch, from.rows->shape.at[2], p.longest, width);
    tn_dims at = tn_axes(shape);
    slot row = row_of_key(p, at.at[0], at.at[2]);
    tn_expr *x =
        tn_load_cached(from.format, from.rows, pool_index(p, row, at.at[1], at.at[3]), at.at[1]);
    return tn_map(type, shape, tn_cast(tn_choose(row.exists, x, tn_like(x, 0)), type));
}

// ---- The new tokens, as the heads of one long sample ----

static tn_value *split_input(tn_lowering *op, int position, int64_t heads) {
    tn_value *x = float_input(op, position, 2, 2);
    require_equal(op, x, 0, input(op, 0), 0);
    return tn_split_heads(op, tn_reshape(x, tn_dims_insert(x->shape, 0, size(op, 1))), heads);
}

// A latent cache has no values: they are the start of each key.
static void split_inputs(tn_lowering *op, bool is_latent, tn_value *x[3]) {
    int64_t shared = tn_head_count(op, "kv_num_heads");
    int64_t heads[] = {tn_head_count(op, "num_heads"), shared, shared}, first = 0;
    if (is_latent && (optional_input(op, 2) || optional_input(op, POOLS + 1)))
        fail(op, "%s takes no values with a LATENT cache", op->node->type);
    bool is_packed = !is_latent && !optional_input(op, 1) && !optional_input(op, 2);
    tn_value *all = is_packed ? split_input(op, 0, heads[0] + 2 * shared) : NULL;
    for (int i = 0; i < 3 - is_latent; first += heads[i++]) {
        x[i] = all ? tn_slice(all, 1, size(op, first), size(op, heads[i]))
                   : split_input(op, i, heads[i]);
        require_equal(op, x[0], 3, x[i], 3);
    }
}

static tn_value *rotated(tn_lowering *op, paging p, tn_value *x) {
    if (!integer_attribute(op, "do_rotary", 0)) return x;
    tn_rotation r = {float_input(op, COSINES, 2, 2), float_input(op, SINES, 2, 2),
                     .interleaved = integer_attribute(op, "rotary_interleaved", 0)};
    tn_dim rows = r.cosines->shape.at[0];
    tn_demand(tn_less_equal(p.longest, rows),
              "%s has a sequence of %s tokens, and its cos_cache has %s rows", op->node->type,
              tn_dim_text(p.longest), tn_dim_text(rows));
    r.width = tn_times(r.cosines->shape.at[1], 2);
    r.row = tn_min(position_of(p, tn_axes(x->shape).at[2]).at[1], tn_plus(rows, -1));
    int64_t offset = integer_attribute(op, "rotary_offset", 0);
    if (!offset) return tn_rotate_heads(op, x, r);
    if (offset < 0 || offset > tn_settle(x->shape.at[3]))
        fail(op, "%s's rotary_offset is %lld, for the heads %s", op->node->type, (long long)offset,
             shape_text(x));
    tn_value *rest = tn_slice(x, 3, size(op, offset), tn_plus(x->shape.at[3], -offset));
    tn_value *parts[] = {tn_slice(x, 3, size(op, 0), size(op, offset)),
                         tn_rotate_heads(op, rest, r)};
    return tn_concat(parts, 2, 3);
}

// [tokens, heads, width]
static tn_value *by_token(tn_value *x) {
    return tn_move_axis(tn_reshape(x, tn_dims_remove(x->shape, 0)), 0, 1);
}

static tn_dim value_width(tn_lowering *op, bool is_latent, tn_dim width) {
    int64_t given = integer_attribute(op, "v_head_size", 0);
    if (!given || given == tn_settle(width)) return width;
    if (!is_latent || given < 0 || given > tn_settle(width) || !attribute(op, "scale"))
        fail(op, "%s's v_head_size of %lld needs a LATENT cache of wider heads, and a scale",
             op->node->type, (long long)given);
    return size(op, given);
}

// ---- Attention ----

static void mask_scores(tn_lowering *op, paging p, tn_scores *s) {
    tn_dim place = tn_add(s->query, past_length(p, s->batch));
    tn_expr *allowed = row_of_key(p, s->batch, s->key).exists;
    if (integer_attribute(op, "is_causal", 1))
        allowed = tn_and(allowed, tn_less_equal(s->key, place));
    int64_t window = integer_attribute(op, "local_window_size", -1);
    if (window > 0 && window < INT32_MAX / 2)
        allowed = tn_and(allowed, tn_less(tn_plus(place, -window), s->key));
    tn_mask_scores(s, allowed);
}

static void refuse_extensions(tn_lowering *op) {
    if (op->input_count > INPUT_COUNT)
        unsupported(op, "Tenon does not run %s with a scale for each token", op->node->type);
    if (strcmp(string_attribute(op, "qk_rotation", "NONE"), "NONE") != 0 ||
        strcmp(string_attribute(op, "v_rotation", "NONE"), "NONE") != 0)
        unsupported(op, "Tenon does not run %s with a rotated cache", op->node->type);
}

static void lower_paged_attention(tn_lowering *op) {
    refuse_extensions(op);
    bool is_latent =
        choice_attribute(op, "kv_cache_layout", (const char *[]){"SEPARATE", "LATENT", NULL});
    tn_value *x[3];
    split_inputs(op, is_latent, x);
    tn_type type = x[0]->type;
    tn_dim width = x[0]->shape.at[3];
    paging p = read_paging(op);
    for (int i = 0; i < 2; i++)
        x[i] =
            by_token(rotated(op, p, tn_normalized_heads(op, x[i], NORMS + i, "qk_norm_epsilon")));
    pool keys = written(op, p, 0, x[1]);
    pool values = is_latent ? keys : written(op, p, 1, by_token(x[2]));

    tn_value *q = tn_move_axis(tn_pad_sequences(p.fresh, x[0], p.fresh.longest), 1, 2);
    tn_scores scores = tn_score_heads(op, q, gathered(p, keys, type, width));
    tn_cap_scores(op, &scores);
    mask_scores(op, p, &scores);
    tn_value *v = gathered(p, values, type, value_width(op, is_latent, width));
    tn_value *y = tn_attend(op, tn_weights_with_sink(op, &scores), v, type);
    output(op, 0, tn_join_sequences(p.fresh, tn_join_heads(y)));
}

const tn_operator tn_paged_attention_operators[] = {
    {"com.microsoft/PagedAttention", lower_paged_attention, 0},
    {0},
};
