// Einsum, as products of two operands at a time. Each letter is a label, and so is each dimension
// that an ellipsis stands for; a set of labels is a bit mask.
#include <ctype.h>

#include "ops/lowering.h"

enum { LETTERS = 52, MOST_LABELS = 64 };

typedef struct labels {
    int count;
    int at[TN_MAX_RANK];
} labels;

// A value, and the label of each of its dimensions.
typedef struct term {
    tn_value *value;
    labels labels;
} term;

typedef struct einsum {
    tn_lowering *op;
    const char *equation;
    int ellipsis; // how many labels the longest has
    tn_dim extents[MOST_LABELS];
} einsum;

static _Noreturn void fail_equation(const einsum *e, const char *fault) {
    fail(e->op, "Einsum's equation '%s' %s", e->equation, fault);
}

// ---- Labels ----

static void append_label(const einsum *e, labels *list, int label) {
    if (list->count == TN_MAX_RANK || label >= MOST_LABELS)
        fail_equation(e, "has too many dimensions");
    list->at[list->count++] = label;
}

static uint64_t label_set(labels list) {
    uint64_t set = 0;
    for (int k = 0; k < list.count; k++) set |= TN_AXIS_BIT(list.at[k]);
    return set;
}

// Those of `list` that are in `set`, each once.
static labels among(labels list, uint64_t set) {
    labels chosen = {0};
    for (int k = 0; k < list.count; k++) {
        if (set >> list.at[k] & 1) chosen.at[chosen.count++] = list.at[k];
        set &= ~TN_AXIS_BIT(list.at[k]);
    }
    return chosen;
}

static labels joined(const einsum *e, labels front, labels back) {
    for (int k = 0; k < back.count; k++) append_label(e, &front, back.at[k]);
    return front;
}

static tn_dims shape_of(const einsum *e, labels list) {
    tn_dims shape = {.rank = list.count};
    for (int k = 0; k < list.count; k++) shape.at[k] = e->extents[list.at[k]];
    return shape;
}

// ---- Parsing ----

// Reads up to a comma, an arrow or the end. `rank` is the operand's, or -1 for the output. An
// ellipsis is labelled from its right end, as it broadcasts.
static labels parse_labels(einsum *e, const char **cursor, int rank) {
    labels before = {0}, after = {0};
    bool dotted = false;
    for (const char *at = *cursor; *at && *at != ',' && *at != '-'; *cursor = ++at) {
        if (*at == ' ') continue;
        if (!dotted && at[0] == '.' && at[1] == '.' && at[2] == '.') {
            dotted = true;
            at += 2;
        } else if (isascii(*at) && isalpha(*at)) {
            append_label(e, dotted ? &after : &before, *at < 'a' ? *at - 'A' : *at - 'a' + 26);
        } else {
            fail_equation(e, "is malformed");
        }
    }
    int hidden = rank < 0 ? (dotted ? e->ellipsis : 0) : rank - before.count - after.count;
    if (hidden < 0 || (hidden && !dotted)) fail_equation(e, "does not fit its inputs' ranks");
    if (hidden > e->ellipsis) e->ellipsis = hidden;
    while (hidden--) append_label(e, &before, LETTERS + hidden);
    return joined(e, before, after);
}

// Without an arrow, the output is the ellipsis and then the letters that appear once.
static labels parse_output(einsum *e, const char *cursor, const term *terms) {
    uint64_t seen = 0, repeated = 0;
    for (int i = 0; i < e->op->input_count; i++)
        for (int k = 0; k < terms[i].labels.count; k++) {
            repeated |= seen & TN_AXIS_BIT(terms[i].labels.at[k]);
            seen |= TN_AXIS_BIT(terms[i].labels.at[k]);
        }
    labels list = {0};
    if (!*cursor) {
        for (int k = e->ellipsis - 1; k >= 0; k--) append_label(e, &list, LETTERS + k);
        for (int letter = 0; letter < LETTERS; letter++)
            if ((seen & ~repeated) >> letter & 1) append_label(e, &list, letter);
        return list;
    }
    if (*cursor == ',') fail_equation(e, "has more terms than there are inputs");
    if (cursor[1] != '>') fail_equation(e, "is malformed");
    cursor += 2;
    list = parse_labels(e, &cursor, -1);
    if (*cursor) fail_equation(e, "is malformed");
    if (among(list, seen).count != list.count)
        fail_equation(e, "has an output label that is repeated, or in no input");
    return list;
}

static void measure(einsum *e, term t) {
    for (int k = 0; k < t.labels.count; k++) {
        tn_dim *extent = &e->extents[t.labels.at[k]], own = t.value->shape.at[k];
        *extent = *extent ? tn_broadcast_dims(*extent, own) : own;
        if (!*extent)
            fail_equation(e, tn_format(own->ir->arena, "does not fit dimension %d of its input %s",
                                       k, shape_text(t.value)));
    }
}

// ---- Contraction ----

// The term's element for a map whose dimensions are labelled by `order`.
static tn_expr *labelled_element(const einsum *e, term t, labels order) {
    tn_dims at = tn_axes(shape_of(e, order)), index = t.value->shape;
    for (int k = 0; k < t.labels.count; k++)
        for (int j = 0; j < order.count; j++)
            if (order.at[j] == t.labels.at[k]) index.at[k] = at.at[j];
    return tn_load(t.value, tn_broadcast_index(t.value->shape, shape_of(e, t.labels), index));
}

static tn_value *arranged(const einsum *e, term t, labels order) {
    return tn_map(t.value->type, shape_of(e, order), labelled_element(e, t, order));
}

// Takes diagonals, and sums over the labels that are not in `kept`.
static term reduced(const einsum *e, term t, uint64_t kept) {
    labels staying = among(t.labels, kept), order = joined(e, staying, among(t.labels, ~kept));
    tn_value *x = arranged(e, t, order);
    if (staying.count == order.count) return (term){x, order};
    tn_value *sum = tn_reduce_axes(x, TN_ADD, axis_range(staying.count, order.count));
    return (term){tn_reshape(tn_convert_value(sum, x->type), shape_of(e, staying)), staying};
}

// The term as [batch..., rows, columns].
static tn_value *as_matrices(const einsum *e, term t, labels batch, labels rows, labels columns) {
    tn_ir *ir = e->op->ir;
    tn_dims matrix = TN_DIMS(tn_volume(ir, shape_of(e, rows)), tn_volume(ir, shape_of(e, columns)));
    return tn_reshape(arranged(e, t, joined(e, joined(e, batch, rows), columns)),
                      tn_dims_join(shape_of(e, batch), matrix));
}

static term contracted(const einsum *e, term a, term b, uint64_t kept) {
    a = reduced(e, a, kept | label_set(b.labels));
    b = reduced(e, b, kept | label_set(a.labels));
    uint64_t shared = label_set(a.labels) & label_set(b.labels);
    labels batch = among(a.labels, shared & kept), depth = among(a.labels, shared & ~kept);
    labels rows = among(a.labels, ~shared), columns = among(b.labels, ~shared);
    labels order = joined(e, joined(e, batch, rows), columns);
    if (!depth.count || (!rows.count && !columns.count)) {
        order = joined(e, order, depth);
        tn_expr *product =
            tn_multiply(labelled_element(e, a, order), labelled_element(e, b, order));
        term sum =
            reduced(e, (term){tn_map(product->type, shape_of(e, order), product), order}, kept);
        return (term){tn_convert_value(sum.value, a.value->type), sum.labels};
    }
    tn_value *product = tn_broadcast_matmul(e->op, as_matrices(e, a, batch, rows, depth),
                                            as_matrices(e, b, batch, depth, columns));
    return (term){tn_reshape(product, shape_of(e, order)), order};
}

// The labels that the output or a term other than two of them has.
static uint64_t needed(const term *terms, int count, int first, int second, uint64_t output) {
    for (int i = 0; i < count; i++)
        if (i != first && i != second) output |= label_set(terms[i].labels);
    return output;
}

// The term whose product with the first is expected to be smallest.
static int best_partner(const einsum *e, const term *terms, int count, uint64_t output) {
    int best = 1;
    double least = 0;
    for (int i = 1; i < count; i++) {
        uint64_t left = (label_set(terms[0].labels) | label_set(terms[i].labels)) &
                        needed(terms, count, 0, i, output);
        double volume = 1;
        for (int label = 0; label < MOST_LABELS; label++)
            if (left >> label & 1) volume *= (double)tn_hint(e->extents[label]);
        if (i > 1 && volume >= least) continue;
        best = i;
        least = volume;
    }
    return best;
}

static void lower_einsum(tn_lowering *op) {
    einsum e = {.op = op,
                .equation =
                    required_attribute(op, "equation", TN_ATTRIBUTE_STRING)->strings->bytes};
    int count = op->input_count;
    term *terms = TN_NEW(op->ir->arena, term, count + 1);
    const char *cursor = e.equation;
    for (int i = 0; i == 0 || i < count; i++) {
        if (i && *cursor++ != ',') fail_equation(&e, "has fewer terms than there are inputs");
        terms[i] = (term){input(op, i), parse_labels(&e, &cursor, input(op, i)->shape.rank)};
        measure(&e, terms[i]);
    }
    labels wanted = parse_output(&e, cursor, terms);
    uint64_t kept = label_set(wanted);
    for (; count > 1; count--) {
        int i = best_partner(&e, terms, count, kept);
        terms[0] = contracted(&e, terms[0], terms[i], needed(terms, count, 0, i, kept));
        terms[i] = terms[count - 1];
    }
    output(op, 0, arranged(&e, reduced(&e, terms[0], kept), wanted));
}

const tn_operator tn_einsum_operators[] = {
    {"Einsum", lower_einsum, 0},
    {0},
};
