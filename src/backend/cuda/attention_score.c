// Finds the terms of attention's score, and prints them and the rest as functions.
#include "backend/cuda/attention.h"
#include "backend/source/spelling.h"

#define ROW_BIT TN_AXIS_BIT(1)
#define KEY_BIT TN_AXIS_BIT(2)

static bool fits_a_float(tn_expr *x) {
    return x->type == TN_FLOAT32 || x->type == TN_BOOL;
}

static bool spans_the_tile(tn_expr *x) {
    return (x->axes & ROW_BIT) && (x->axes & KEY_BIT);
}

// A gather whose address, data aside, follows only the row reads within one row of its table as the
// key varies; and the other way round.
static tn_term_order order_of(tn_expr *x) {
    if (x->op != TN_LOAD_AT || !spans_the_tile(x) || x->args[0]->op != TN_SUM) return TN_IN_PLACE;
    tn_dim offset = x->args[0];
    uint64_t plain = 0;
    bool gathers = false;
    for (int i = 0; i < offset->count; i++) {
        if (spans_the_tile(offset->args[i]))
            gathers = true;
        else
            plain |= offset->args[i]->axes & (ROW_BIT | KEY_BIT);
    }
    if (!gathers) return TN_IN_PLACE;
    return plain == ROW_BIT ? TN_ALONG_KEYS : plain == KEY_BIT ? TN_ALONG_ROWS : TN_IN_PLACE;
}

// What lies under a choice's branches or a reduce may not be evaluated on its own.
static int free_arguments(tn_expr *x) {
    if (x->op == TN_REDUCE || x->op == TN_LOAD_AT) return 0;
    return x->op == TN_CHOOSE ? 1 : x->count;
}

static bool note_gather(void *found, tn_expr *x) {
    *(bool *)found |= fits_a_float(x) && order_of(x) != TN_IN_PLACE;
    return x->holds & TN_HAS_LOAD && free_arguments(x) == x->count;
}

static bool holds_gather(tn_expr *x) {
    bool found = false;
    tn_visit(x, note_gather, &found);
    return found;
}

typedef struct search {
    tn_score *score;
    bool reorders;
} search;

static bool find_terms(void *state, tn_expr *x) {
    const search *s = state;
    tn_score *score = s->score;
    if (!(x->holds & TN_HAS_LOAD) || score->term_count == TN_MOST_TERMS) return false;
    tn_term_order order = s->reorders ? order_of(x) : TN_IN_PLACE;
    bool whole = order != TN_IN_PLACE || !s->reorders || !holds_gather(x);
    if (!(x->axes & TN_GIVEN_BIT) && fits_a_float(x) && whole) {
        for (int i = 0; i < score->term_count; i++)
            if (score->terms[i] == x) return false;
        score->orders[score->term_count] = order;
        score->terms[score->term_count++] = x;
        score->tile_terms += spans_the_tile(x);
        score->gathers |= order != TN_IN_PLACE;
        return false;
    }
    if (x->op == TN_CHOOSE) tn_visit(x->args[0], find_terms, state);
    return free_arguments(x) == x->count;
}

double tn_take_out_scale(tn_expr **score) {
    double taken = 1;
    for (tn_expr *x = *score; x->op == TN_MULTIPLY || x->op == TN_DIVIDE; x = *score) {
        int side = x->op == TN_MULTIPLY && x->args[0]->op == TN_CONSTANT ? 0 : 1;
        if (x->args[side]->op != TN_CONSTANT) break;
        double factor = x->args[side]->constant.real;
        double scale = x->op == TN_MULTIPLY ? taken * factor : taken / factor;
        if (!(scale > 1e-6 && scale <= 1)) break;
        taken = scale;
        *score = x->args[1 - side];
    }
    return taken;
}

tn_spanned tn_quick_parts(const tn_step *step) {
    tn_spanned parts = tn_parts_of_score(step->body, step->domain);
    parts.masked = tn_with_quick_codes(parts.masked);
    parts.plain = tn_with_quick_codes(parts.plain);
    return parts;
}

tn_score tn_split_score(const tn_step *step, bool reorders) {
    tn_spanned parts = tn_quick_parts(step);
    tn_score score = {step->domain, parts.masked, parts.span, .scale = 1};
    score.is_quantized = step->node->weighting != NULL;
    score.plain = parts.span ? parts.plain : tn_given(step->depth->ir, TN_FLOAT32);
    if (!parts.span) score.scale = tn_take_out_scale(&score.body);
    tn_visit(score.body, find_terms, &(search){&score, reorders});
    return score;
}

#define TERM_PARAMETERS                                                                            \
    "tn_index batch, tn_index row, tn_index group, tn_index column, float *values"

void tn_print_by_groups(tn_printer *p, const char *name, tn_dims domain, tn_expr *x, int lanes) {
    tn_dim size = tn_size(p->ir, 32);
    const tn_dim *extents = domain.at;
    tn_dims at = tn_axes(TN_DIMS(extents[0], extents[1], tn_ceil_quotient(extents[2], size), size));
    tn_dim key = tn_add(tn_multiply(at.at[2], size), at.at[3]);
    tn_expr *body = tn_substitute(tn_cast(x, TN_FLOAT32), TN_DIMS(at.at[0], at.at[1], key));
    tn_begin_function(p, "TN_DEVICE void %s(const tn_arguments *args, " TERM_PARAMETERS ")", name);
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), "values[lane]");
    static const char *const names[] = {"batch", "row", "group"};
    for (int i = 0; i < 3; i++) tn_bind(p, at.at[i], names[i]);
    tn_open_lanes(p, (tn_lanes){.axis = at.at[3], .first = "column", .width = lanes}, &body, 1);
    tn_line(p, "values[lane] = %s;", tn_emit(p, body));
    tn_close(p);
    tn_end_function(p);
}

typedef struct overrun {
    tn_dim key;
    int lanes;
    bool harmless;
} overrun;

// Reading on to the end of a vector is harmless if the key only picks from rows of whole vectors.
static bool check_overrun(void *state, tn_expr *x) {
    overrun *o = state;
    if (!(x->axes & KEY_BIT)) return false;
    if (x->op != TN_LOAD_AT) {
        o->harmless &= x != o->key && x->op != TN_CHECKED && free_arguments(x) == x->count;
        return true;
    }
    tn_dim row = tn_subtract(x->args[0], o->key);
    o->harmless &= !(row->axes & KEY_BIT) && tn_is_multiple(row, o->lanes) &&
                   tn_is_multiple(tn_volume(x->ir, x->value->shape), o->lanes);
    return false;
}

static int lanes_of(const tn_score *score, int which, int most) {
    if (score->orders[which] == TN_ALONG_KEYS) return 1;
    overrun o = {tn_axes(score->domain).at[2], most, true};
    tn_visit(score->terms[which], check_overrun, &o);
    while (!o.harmless && !tn_is_multiple(score->domain.at[2], o.lanes)) o.lanes /= 2;
    return o.lanes;
}

static void print_terms(tn_printer *p, const tn_score *score, int most_lanes) {
    int orders = 0, all_lanes = 0;
    for (int i = 0; i < score->term_count; i++) {
        int lanes = lanes_of(score, i, most_lanes);
        tn_print_by_groups(p, tn_format(p->ir->arena, "term_%d", i), score->domain, score->terms[i],
                           lanes);
        orders |= (int)score->orders[i] << 2 * i;
        all_lanes |= lanes << 4 * i;
    }
    tn_print(&p->text, "constexpr int TERMS = %d, TERM_ORDERS = %d, TERM_LANES = %d;\n",
             score->term_count, orders, all_lanes);
    tn_print(&p->text,
             "TN_DEVICE void term(const tn_arguments *args, int which, " TERM_PARAMETERS ") {\n");
    for (int i = 0; i < score->term_count; i++)
        tn_print(&p->text,
                 "    if (which == %d) term_%d(args, batch, row, group, column, values);\n", i, i);
    tn_print(&p->text, "}\n");
}

void tn_print_exponent_scale(tn_printer *p, const char *name, double scale, bool is_passed) {
    const double log2_e = 1.4426950408889634;
    tn_expr *factor = tn_number(p->ir, TN_FLOAT32, (float)(scale * log2_e));
    tn_print(&p->text, "#define %s (%s)\n", name,
             is_passed ? tn_symbolic_text(p, factor) : tn_literal(factor));
}

void tn_print_span(tn_printer *p, tn_dims domain, tn_expr *span) {
    tn_print(&p->text, "constexpr bool SPANS = %d;\n", span != NULL);
    tn_begin_function(
        p, "TN_DEVICE long long span_of(const tn_arguments *args, tn_index batch, tn_index row)");
    tn_dims at = tn_axes(domain);
    tn_bind(p, at.at[0], "batch");
    tn_bind(p, at.at[1], "row");
    tn_line(p, "return %s;", span ? tn_emit(p, span) : "0");
    tn_end_function(p);
}

static void print_plain_score(tn_printer *p, const tn_score *score) {
    tn_begin_function(p, "TN_DEVICE float plain_score(const tn_arguments *args, float product)");
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), "product");
    tn_line(p, "return %s;", tn_emit(p, score->plain));
    tn_end_function(p);
}

void tn_print_score(tn_printer *p, const tn_score *score, int most_lanes) {
    tn_print_exponent_scale(p, "EXPONENT_SCALE", score->scale, score->is_quantized);
    tn_print_span(p, score->domain, score->span);
    print_plain_score(p, score);
    print_terms(p, score, most_lanes);

    tn_begin_function(p, "TN_DEVICE float score(const tn_arguments *args, tn_index batch, "
                         "tn_index row, tn_index column, float product, const float *terms)");
    static const char *const axis_names[] = {"batch", "row", "column"};
    tn_dims axes = tn_axes(score->domain);
    for (int i = 0; i < 3; i++) tn_bind(p, axes.at[i], axis_names[i]);
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), "product");
    for (int i = 0; i < score->term_count; i++) {
        const char *test = score->terms[i]->type == TN_BOOL ? " != 0.0f" : "";
        tn_bind(p, score->terms[i], tn_format(p->ir->arena, "(terms[%d]%s)", i, test));
    }
    tn_line(p, "return %s;", tn_emit(p, score->body));
    tn_end_function(p);
}
