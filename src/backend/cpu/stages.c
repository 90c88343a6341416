// A compiler leaves a whole loop scalar for one load that jumps about, so such a load is fetched
// beforehand. If it looks a code up in a table, the codes are made before that, in vectors again.
//
// It also takes as many lanes at once as fill a vector of the loop's narrowest type. With a byte
// among floats that is four vectors of those, and most of a short row is left to the scalar loop
// for the remainder. So bytes are widened to words before such a loop, and narrowed after it.
// So are float16s, to floats and back, since it would not use the processor's conversions in
// vectors.
#include "backend/cpu/stages.h"

// In instructions of arithmetic.
enum { WORTH_FETCHING = 12, WORTH_WIDENING = 5 };

typedef struct staging {
    tn_printer *p;
    tn_stages *stages;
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

static bool jumps_about(const tn_stages *stages, tn_expr *load) {
    return load->axes & TN_GIVEN_BIT || !tn_stride(load->args[0], stages->lanes.axis);
}

static bool is_widened(const tn_stages *stages, tn_expr *x) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count && !stages->whole; i++)
        if (tn_loads_consecutive_bytes(&stages->lanes, loads.items[i])) return true;
    return false;
}

static bool is_narrowed(const tn_stages *stages, const tn_value *output) {
    return !stages->whole && output && is_byte(output->storage);
}

static bool stores_halves(const tn_printer *p, const tn_stages *stages, const tn_value *output) {
    return output && output->storage == TN_FLOAT16 && tn_converts_halves(p, &stages->lanes);
}

bool tn_stages_halves(const tn_printer *p, const tn_stages *stages, tn_expr *x,
                      const tn_value *output) {
    tn_exprs loads = tn_loads(x);
    for (int i = 0; i < loads.count; i++)
        if (tn_widens_halves(p, &stages->lanes, loads.items[i])) return true;
    return stores_halves(p, stages, output);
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

// Whether the load is from a table with a byte for each code, which vectors can look up.
static bool permutes(const tn_printer *p, tn_expr *load) {
    tn_expr *code = p->permutes_bytes ? code_looked_up(load) : NULL;
    return code && is_byte(load->value->storage) &&
           tn_is(tn_volume(p->ir, load->value->shape), 256) &&
           load->args[0] == tn_plus(tn_cast(code, TN_INDEX), -tn_integer_min(code->type));
}

typedef struct search {
    const tn_printer *p;
    const tn_stages *stages;
    bool found;
} search;

static bool find_lookup(void *state, tn_expr *x) {
    search *s = state;
    if (!can_enter(s->stages, x)) return false;
    tn_expr *code = x->op == TN_LOAD_AT ? code_looked_up(x) : NULL;
    s->found |= code && (code->op != TN_LOAD_AT || permutes(s->p, x));
    return x->op != TN_LOAD_AT;
}

static bool looks_up_codes(const tn_printer *p, const tn_stages *stages, tn_expr *x) {
    search s = {p, stages, false};
    tn_visit(x, find_lookup, &s);
    return s.found;
}

bool tn_needs_stages(const tn_printer *p, const tn_stages *stages, tn_expr *x,
                     const tn_value *output) {
    if (stages->lanes.axis->op != TN_AXIS) return false;
    bool converts = is_narrowed(stages, output) || is_widened(stages, x);
    return looks_up_codes(p, stages, x) || (converts && arithmetic_of(x) >= WORTH_WIDENING);
}

// ---- Printing ----

static const char *new_array(tn_printer *p, const tn_lanes *lanes, tn_type type) {
    const char *name = tn_new_name(p, "staged");
    tn_line(p, "%s %s[%d];", is_byte(type) ? "int" : tn_c_type(type), name,
            lanes->width < 16 && p->permutes_bytes && is_byte(type) ? 16 : lanes->width);
    return name;
}

static const char *fill_array(tn_printer *p, const tn_lanes *lanes, tn_expr *x) {
    const char *array = new_array(p, lanes, x->type);
    tn_open_lanes(p, *lanes, &x, 1);
    tn_line(p, "%s[lane] = %s;", array, tn_emit(p, x));
    tn_close(p);
    return array;
}

static void compute_apart(tn_printer *p, tn_lanes *lanes, tn_expr *x) {
    const char *array = fill_array(p, lanes, x);
    TN_PUSH(p->ir->arena, lanes->held, (tn_held){x, tn_format(p->ir->arena, "%s[lane]", array)});
}

static bool stage_load(void *state, tn_expr *x);

static void stage_code(staging *s, tn_expr *load) {
    tn_expr *code = code_looked_up(load);
    if (!code || code->op == TN_LOAD_AT || tn_is_held(&s->stages->lanes, code)) return;
    tn_visit(code, stage_load, s);
    compute_apart(s->p, &s->stages->lanes, code);
}

static void stage_permutation(staging *s, tn_expr *load) {
    tn_printer *p = s->p;
    tn_lanes *lanes = &s->stages->lanes;
    tn_expr *code = code_looked_up(load);
    tn_visit(code, stage_load, s);
    const char *array = fill_array(p, lanes, code);
    tn_line(p, "tn_look_up_bytes(%s, %s, %d, %d, %s);", array, tn_buffer_name(p, load->value),
            (int)tn_integer_min(code->type), load->value->storage == TN_INT8,
            tn_count_of_lanes(p, lanes));
    TN_PUSH(p->ir->arena, lanes->held, (tn_held){load, tn_format(p->ir->arena, "%s[lane]", array)});
}

static bool stage_load(void *state, tn_expr *x) {
    staging *s = state;
    tn_lanes *lanes = &s->stages->lanes;
    if (!can_enter(s->stages, x) || tn_is_held(lanes, x)) return false;
    if (x->op != TN_LOAD_AT) return true;
    if (permutes(s->p, x)) {
        stage_permutation(s, x);
    } else if (jumps_about(s->stages, x)) {
        stage_code(s, x);
        compute_apart(s->p, lanes, x);
    }
    return false;
}

void tn_open_stages(tn_printer *p, tn_stages *stages, tn_expr *const *exprs, int count,
                    const tn_value *output) {
    for (int i = 0; i < count && stages->lanes.axis->op == TN_AXIS; i++) {
        tn_expr *x = exprs[i];
        staging s = {p, stages};
        bool needed = tn_needs_stages(p, stages, x, output);
        stages->lanes.widens |= needed && !stages->whole;
        if (stores_halves(p, stages, output))
            stages->reals = new_array(p, &stages->lanes, TN_FLOAT32);
        if (x->op == TN_LOAD_AT && !permutes(p, x)) {
            stage_code(&s, x);
            continue;
        }
        if (arithmetic_of(x) >= WORTH_FETCHING || looks_up_codes(p, stages, x))
            tn_visit(x, stage_load, &s);
        if (needed && is_narrowed(stages, output))
            stages->words = new_array(p, &stages->lanes, TN_INT32);
    }
    tn_open_lanes(p, stages->lanes, exprs, count);
}

void tn_close_stages(tn_printer *p, const tn_stages *stages, tn_expr *x, const tn_value *output,
                     const char *target) {
    // Storing rounds in any case.
    if (stages->reals && x->op == TN_NARROW && x->detail == TN_FLOAT16 && !x->saturate &&
        x->type == TN_FLOAT32)
        x = x->args[0];
    const char *result = tn_emit(p, x), *array = stages->words ? stages->words : stages->reals;
    if (array)
        tn_line(p, "%s[lane] = %s;", array, result);
    else
        tn_line(p, "(%s)[lane] = %s;", target, tn_to_storage(p, output, result));
    tn_close(p);
    if (array)
        tn_line(p, "tn_narrow_%s(%s, %s, %s);", stages->words ? "words" : "float16", target, array,
                tn_count_of_lanes(p, &stages->lanes));
}
