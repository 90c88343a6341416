// Codes are held in words of up to 32 bits, each with some neighbours along the depth that share a
// scale. Where the target packs weights in panels, a vector is the words of neighbouring columns.
// Elsewhere it is neighbouring words of one column.
//
// A lone row is multiplied straight from the words. For a group of rows they are unpacked into
// scratch memory, by a map that depends on the run's choices and so is never worked out for good.
#include "ops/contrib/expert_codes.h"

#include "ir/target.h"

struct tn_held_codes {
    tn_expert_codes codes;
    int fields;    // in a word
    int64_t panel; // or 0
    // Each is [experts, columns, words or blocks], with the columns padded to whole panels.
    tn_value *words, *scales, *zeros;
};

// ---- Holding ----

static tn_value *held(const tn_held_codes *w, tn_type type, int64_t length, tn_expr *body) {
    tn_ir *ir = body->ir;
    tn_dims shape =
        TN_DIMS(tn_size(ir, w->codes.experts), tn_size(ir, w->codes.columns), tn_size(ir, length));
    tn_value *x = tn_map(type, shape, body);
    if (!w->panel) return x->fixed ? tn_pinned_copy(x, type) : x;
    x = tn_padded_to_multiple(x, 1, w->panel);
    tn_dim width = tn_size(ir, w->panel), panels = tn_quotient(x->shape.at[1], width);
    tn_value *cut = tn_reshape(x, TN_DIMS(shape.at[0], panels, width, shape.at[2]));
    return tn_reshape(tn_move_axis(tn_pinned_copy(tn_move_axis(cut, 2, 3), type), 3, 2), x->shape);
}

static tn_value *held_words(const tn_held_codes *w) {
    tn_ir *ir = w->codes.code->ir;
    int bits = tn_type_bits(w->codes.type), filled = bits * w->fields;
    int64_t count = w->codes.depth / w->fields;
    tn_dim first = tn_times(tn_axis(2, tn_size(ir, count)), w->fields);
    tn_expr *word = tn_integer(ir, TN_UINT32, 0);
    for (int f = 0; f < w->fields; f++) {
        tn_expr *code = tn_substitute(w->codes.code, TN_DIMS(NULL, NULL, tn_plus(first, f)));
        word = tn_or(word,
                     tn_binary(TN_SHIFT_LEFT, tn_cast(code, TN_UINT32), tn_like(word, f * bits)));
    }
    tn_type type = filled > 16 ? TN_UINT32 : filled > 8 ? TN_UINT16 : TN_UINT8;
    return held(w, type, count, tn_cast(word, type));
}

static bool is_fixed(tn_expr *x) {
    tn_exprs loads = x ? tn_loads(x) : (tn_exprs){0};
    for (int i = 0; i < loads.count; i++)
        if (!loads.items[i]->value->fixed) return false;
    return true;
}

const tn_held_codes *tn_hold_codes(const tn_expert_codes *codes) {
    tn_ir *ir = codes->code->ir;
    tn_held_codes *w = TN_NEW(ir->arena, tn_held_codes, 1);
    *w = (tn_held_codes){.codes = *codes, .fields = 32 / tn_type_bits(codes->type)};
    while (codes->depth % w->fields || codes->block % w->fields) w->fields /= 2;
    if (is_fixed(codes->code) && is_fixed(codes->scale) && is_fixed(codes->zero))
        w->panel = ir->target->panel;
    int64_t blocks = (codes->depth + codes->block - 1) / codes->block;
    w->words = held_words(w);
    w->scales = held(w, codes->scale_type, blocks, codes->scale);
    if (codes->zero) w->zeros = held(w, TN_UINT8, blocks, codes->zero);
    return w;
}

// ---- Reading; an index is an expert, a column and a word ----

static tn_dims block_index(const tn_held_codes *w, tn_dims index) {
    tn_dim words = tn_size(w->words->ir, w->codes.block / w->fields);
    return tn_dims_set(index, 2, tn_quotient(index.at[2], words));
}

static tn_expr *scale_at(const tn_held_codes *w, tn_dims index) {
    tn_expr *scale = tn_load(w->scales, block_index(w, index));
    return w->codes.gains ? tn_multiply(scale, tn_load(w->codes.gains, TN_DIMS(index.at[0])))
                          : scale;
}

static tn_expr *shifted(tn_op op, tn_expr *word, tn_dim places) {
    return tn_binary(op, word, tn_cast(places, word->type));
}

// A float32 whose mantissa is `bits`, and in which bit `unit` counts as 1. It is a power of 2 above
// the integer that lies there, and takes a GPU far less time than a conversion would.
static tn_expr *raised(tn_expr *bits, int unit) {
    return tn_decode(tn_or(bits, tn_integer(bits->ir, TN_UINT32, (150 - unit) << 23)), TN_FLOAT32);
}

// A code less its zero point.
static tn_expr *steps_at(const tn_held_codes *w, tn_dims index, tn_dim field) {
    enum { HALF = 16 };
    tn_ir *ir = field->ir;
    int bits = tn_type_bits(w->codes.type);
    tn_expr *word = tn_cast(tn_load(w->words, index), TN_UINT32);
    tn_dim place = tn_times(field, bits);
    if (tn_is_float(w->codes.type)) {
        word = tn_and(shifted(TN_SHIFT_RIGHT, word, place), tn_like(word, (1 << bits) - 1));
        return tn_decode(tn_cast(word, TN_UINT8), w->codes.type);
    }
    // Known fields in the same half of a word share one shift.
    int unit = tn_known(place, NULL) ? (int)place->low % HALF : 0;
    word = tn_and(shifted(TN_SHIFT_RIGHT, word, tn_plus(place, -unit)),
                  tn_like(word, ((1 << bits) - 1) << unit));
    tn_expr *zero = w->zeros ? tn_cast(tn_load(w->zeros, block_index(w, index)), TN_UINT32)
                             : tn_like(word, 1 << (bits - 1));
    return tn_subtract(raised(word, unit),
                       raised(shifted(TN_SHIFT_LEFT, zero, tn_size(ir, unit)), unit));
}

// The count of panels and their width.
static tn_dims panels_of(const tn_held_codes *w) {
    tn_dim width = tn_size(w->words->ir, w->panel);
    return TN_DIMS(tn_quotient(w->words->shape.at[1], width), width);
}

// y is [batches, rows, panels, width].
static tn_value *without_panels(const tn_held_codes *w, tn_value *y) {
    y = tn_reshape(y, TN_DIMS(y->shape.at[0], y->shape.at[1], w->words->shape.at[1]));
    return tn_slice(y, 2, tn_size(y->ir, 0), tn_size(y->ir, w->codes.columns));
}

static tn_value *widened(tn_value *x) {
    return tn_map(TN_FLOAT32, x->shape, element(x));
}

// ---- Lone rows ----

// x as [batches, fields, words]. Where words are read side by side, their terms must lie so too.
static tn_value *by_field(const tn_held_codes *w, tn_value *x) {
    tn_dims shape = TN_DIMS(x->shape.at[0], w->words->shape.at[2], tn_size(x->ir, w->fields));
    x = tn_reshape(widened(x), shape);
    return w->panel ? tn_move_axis(tn_pinned_copy(x, TN_FLOAT32), 1, 2)
                    : tn_pinned_copy(tn_move_axis(x, 1, 2), TN_FLOAT32);
}

static tn_expr *word_sum(const tn_held_codes *w, tn_value *terms, tn_dims index) {
    tn_expr *sum = NULL;
    for (int f = 0; f < w->fields; f++) {
        tn_dim field = tn_size(terms->ir, f), batch = tn_axis(0, terms->shape.at[0]);
        tn_expr *term = tn_multiply(tn_load(terms, TN_DIMS(batch, field, index.at[2])),
                                    steps_at(w, index, field));
        sum = sum ? tn_add(sum, term) : term;
    }
    return sum;
}

// A column's sum, scaled once for each `run` of words.
static tn_expr *column_sum(const tn_held_codes *w, tn_value *terms, tn_dim expert, tn_dim column,
                           int64_t run) {
    tn_dim length = tn_size(terms->ir, run);
    tn_dim outer = tn_fresh_axis(tn_quotient(w->words->shape.at[2], length));
    tn_dim inner = tn_fresh_axis(length), first = tn_times(outer, run);
    tn_expr *sum = word_sum(w, terms, TN_DIMS(expert, column, tn_add(first, inner)));
    return tn_reduce(
        TN_ADD, outer,
        tn_multiply(tn_reduce(TN_ADD, inner, sum), scale_at(w, TN_DIMS(expert, column, first))));
}

static tn_value *lone_product(const tn_held_codes *w, tn_dim expert, tn_value *terms) {
    tn_ir *ir = terms->ir;
    tn_dims rows = TN_DIMS(terms->shape.at[0], tn_size(ir, 1));
    if (!w->panel) {
        tn_dims shape = tn_dims_append(rows, w->words->shape.at[1]);
        return tn_map(TN_FLOAT32, shape, column_sum(w, terms, expert, tn_axes(shape).at[2], 1));
    }
    tn_dims shape = tn_dims_join(rows, panels_of(w));
    tn_dim column = tn_flatten(ir, tn_dims_range(tn_axes(shape), 2, 4), panels_of(w));
    int64_t run = w->codes.depth % w->codes.block ? 1 : w->codes.block / w->fields;
    tn_value *sums = tn_map(TN_FLOAT32, shape, column_sum(w, terms, expert, column, run));
    return without_panels(w, tn_pinned_copy(sums, TN_FLOAT32));
}

// ---- Groups of rows ----

static tn_expr *weight_at(const tn_held_codes *w, const tn_batches *batches, tn_dim column,
                          tn_dim word, tn_dim field) {
    tn_dims index = TN_DIMS(batches->expert, column, word);
    tn_expr *weight = tn_multiply(steps_at(w, index, field), scale_at(w, index));
    return tn_choose(batches->chosen, weight, tn_like(weight, 0));
}

static tn_value *grouped_product(const tn_held_codes *w, const tn_batches *batches, tn_value *x) {
    tn_dim count = x->shape.at[0], depth = x->shape.at[2];
    tn_dim words = w->words->shape.at[2], fields = tn_size(x->ir, w->fields);
    if (!w->panel) {
        tn_dims shape = TN_DIMS(count, w->words->shape.at[1], words, fields), at = tn_axes(shape);
        tn_value *b = tn_map(x->type, shape, weight_at(w, batches, at.at[1], at.at[2], at.at[3]));
        return tn_matmul(x, tn_move_axis(tn_reshape(b, TN_DIMS(count, shape.at[1], depth)), 1, 2));
    }
    // Each panel is a matrix of its own, in the type that such a target multiplies.
    tn_dim panels = panels_of(w).at[0], width = panels_of(w).at[1];
    tn_dims shape = TN_DIMS(count, panels, words, fields, width), at = tn_axes(shape);
    tn_dim column = tn_add(tn_multiply(at.at[1], width), at.at[4]);
    tn_value *b = tn_map(TN_FLOAT32, shape, weight_at(w, batches, column, at.at[2], at.at[3]));
    b = tn_reshape(b, TN_DIMS(count, panels, depth, width));
    x = tn_reshape(widened(x), tn_dims_insert(x->shape, 1, tn_size(x->ir, 1)));
    tn_value *y = tn_matmul(tn_expand(x, tn_dims_set(x->shape, 1, panels)), b);
    return without_panels(w, tn_move_axis(y, 1, 2));
}

void tn_multiply_by_codes(const tn_batches *batches, tn_value *x,
                          const tn_held_codes *const *weights, int count, tn_value **products) {
    // Panels share one copy of the rows.
    if (weights[0]->panel && !batches->lone) x = tn_pinned_copy(widened(x), TN_FLOAT32);
    tn_value *terms = NULL;
    for (int i = 0; i < count; i++) {
        const tn_held_codes *w = weights[i];
        if (batches->lone && (!terms || !tn_is(terms->shape.at[1], w->fields)))
            terms = by_field(w, x);
        products[i] =
            terms ? lone_product(w, batches->expert, terms) : grouped_product(w, batches, x);
    }
}
