// A compiler leaves a whole loop scalar for one load that jumps about, so such a load is fetched
// beforehand. If it looks a code up in a table, the codes are made before that, in vectors again.
//
// It also takes as many lanes at once as fill a vector of the loop's narrowest type. With a byte
// among floats that is four vectors of those, and most of a short row is left to the scalar loop
// for the remainder. So bytes are widened to words before such a loop, and narrowed after it.
#include "backend/cpu/stages.h"

// In instructions of arithmetic.
enum { WORTH_FETCHING = 12, WORTH_WIDENING = 5 };

typedef struct staging {
    tn_printer *p;
    tn_stages *stages;
    bool fetches;
} staging;

static bool is_byte(tn_type type) {
    return type == TN_INT8 || type == TN_UINT8;
}

static bool varies(const tn_stages *stages, tn_expr *x) {
    return x->axes & (TN_AXIS_BIT(stages->lanes.axis->detail) | TN_GIVEN_BIT);
}

// What lies in a choice or a reduce might not be evaluated for each lane.
static bool can_enter(const tn_stages *stages, tn_expr *x) {
    return varies(stages, x) && x->op != TN_CHOOSE && x->op != TN_REDUCE;
}

static tn_dim stride_of(const tn_stages *stages, tn_expr *load) {
    tn_dim offset = load->args[0];
    return offset->axes & TN_GIVEN_BIT ? NULL : tn_stride(offset, stages->lanes.axis);
}

static bool is_widened(const tn_stages *stages, tn_expr *load) {
    tn_dim stride = stride_of(stages, load);
    return !stages->whole && is_byte(load->value->storage) && stride && tn_is(stride, 1);
}

static bool is_narrowed(const tn_stages *stages, const tn_value *output) {
    return !stages->whole && output && is_byte(output->storage);
}

// The byte that a load's offset is made of, but for a constant; or NULL.
static tn_expr *code_looked_up(tn_expr *load) {
    tn_expr *x = load->args[0];
    if (x->op == TN_SUM && x->count == 1) x = x->args[0];
    while (x->op == TN_CAST && !is_byte(x->type)) x = x->args[0];
    return is_byte(x->type) ? x : NULL;
}

static tn_expr *without_loads(void *state, tn_expr *x) {
    (void)state;
    return x->op == TN_LOAD_AT ? tn_given(x->ir, x->type) : x;
}

static int arithmetic_of(tn_expr *x) {
    return tn_cost(tn_rewrite(x, TN_HAS_LOAD, without_loads, NULL));
}

typedef struct survey {
    const tn_stages *stages;
    bool widens, looks_up;
} survey;

static bool survey_load(void *state, tn_expr *x) {
    survey *s = state;
    if (!can_enter(s->stages, x)) return false;
    if (x->op != TN_LOAD_AT) return true;
    tn_expr *code = code_looked_up(x);
    s->widens |= is_widened(s->stages, x);
    s->looks_up |= code && code->op != TN_LOAD_AT;
    return false;
}

static survey survey_of(const tn_stages *stages, tn_expr *x) {
    survey s = {.stages = stages};
    if (stages->lanes.axis->op == TN_AXIS) tn_visit(x, survey_load, &s);
    return s;
}

bool tn_needs_stages(const tn_stages *stages, tn_expr *x, const tn_value *output) {
    if (stages->lanes.axis->op != TN_AXIS) return false;
    survey s = survey_of(stages, x);
    return s.looks_up ||
           ((s.widens || is_narrowed(stages, output)) && arithmetic_of(x) >= WORTH_WIDENING);
}

// ---- Printing ----

static const char *count_of(tn_printer *p, const tn_lanes *lanes) {
    return lanes->count ? lanes->count : tn_format(p->ir->arena, "%d", lanes->width);
}

static const char *new_array(tn_printer *p, const tn_lanes *lanes, tn_type type) {
    const char *name = tn_new_name(p, "staged");
    tn_line(p, "%s %s[%d];", is_byte(type) ? "int" : tn_c_type(type), name, lanes->width);
    return name;
}

static void hold(tn_printer *p, tn_lanes *lanes, tn_expr *x, const char *array) {
    TN_PUSH(p->ir->arena, lanes->held, (tn_held){x, tn_format(p->ir->arena, "%s[lane]", array)});
}

static void compute_apart(tn_printer *p, tn_lanes *lanes, tn_expr *x) {
    const char *array = new_array(p, lanes, x->type);
    tn_open_lanes(p, *lanes, &x, 1);
    tn_line(p, "%s[lane] = %s;", array, tn_emit(p, x));
    tn_close(p);
    hold(p, lanes, x, array);
}

static void widen(tn_printer *p, tn_lanes *lanes, tn_expr *load) {
    const char *array = new_array(p, lanes, TN_INT32);
    tn_open(p, "%s", "");
    tn_bind(p, lanes->axis, lanes->first);
    const char *offset = tn_emit(p, load->args[0]);
    tn_line(p, "tn_widen_%s(%s, %s + %s, %s);", tn_type_name(load->value->storage), array,
            tn_buffer_name(p, load->value), offset, count_of(p, lanes));
    tn_close(p);
    hold(p, lanes, load, array);
}

static bool stage_load(void *state, tn_expr *x);

static void stage_code(staging *s, tn_expr *load) {
    tn_expr *code = code_looked_up(load);
    if (!code || code->op == TN_LOAD_AT || tn_is_held(&s->stages->lanes, code)) return;
    tn_visit(code, stage_load, s);
    compute_apart(s->p, &s->stages->lanes, code);
}

static bool stage_load(void *state, tn_expr *x) {
    staging *s = state;
    tn_lanes *lanes = &s->stages->lanes;
    if (!can_enter(s->stages, x) || tn_is_held(lanes, x)) return false;
    if (x->op != TN_LOAD_AT) return true;
    if (is_widened(s->stages, x)) {
        widen(s->p, lanes, x);
    } else if (s->fetches && !stride_of(s->stages, x)) {
        stage_code(s, x);
        compute_apart(s->p, lanes, x);
    }
    return false;
}

void tn_open_stages(tn_printer *p, tn_stages *stages, tn_expr *const *exprs, int count,
                    const tn_value *output) {
    for (int i = 0; i < count && stages->lanes.axis->op == TN_AXIS; i++) {
        tn_expr *x = exprs[i];
        staging s = {p, stages,
                     arithmetic_of(x) >= WORTH_FETCHING || survey_of(stages, x).looks_up};
        if (!s.fetches && !tn_needs_stages(stages, x, output)) continue;
        if (x->op == TN_LOAD_AT) {
            stage_code(&s, x);
            continue;
        }
        tn_visit(x, stage_load, &s);
        if (is_narrowed(stages, output)) stages->words = new_array(p, &stages->lanes, TN_INT32);
    }
    tn_open_lanes(p, stages->lanes, exprs, count);
}

void tn_close_stages(tn_printer *p, const tn_stages *stages, tn_expr *x, const tn_value *output,
                     const char *target) {
    const char *result = tn_emit(p, x);
    if (stages->words)
        tn_line(p, "%s[lane] = %s;", stages->words, result);
    else
        tn_line(p, "(%s)[lane] = %s;", target, tn_to_storage(p, output, result));
    tn_close(p);
    if (stages->words)
        tn_line(p, "tn_narrow_words(%s, %s, %s);", target, stages->words,
                count_of(p, &stages->lanes));
}
