// Several neighbouring elements at once. Whatever would keep the loop over the lanes from being
// straight vector code goes before it, into an array with an entry for each lane: a reduce, a
// choice that all lanes make alike, in CUDA a load from consecutive addresses, and in C such a
// load of bytes or of float16s, if asked.
#include "backend/source/lanes.h"

#include "backend/source/prefetch.h"
#include "backend/source/spelling.h"

// Axis numbers above any that an expression uses.
enum { FIRST_LANE = 60, GROUP = 61, LANE = 62 };

static bool is_aligned(const tn_gathering *g) {
    return g->p->dialect == TN_DIALECT_CUDA && g->lanes.axis->op == TN_AXIS;
}

// Writes x as base + stride * lane, for lanes that start at a multiple of their width.
static bool split(const tn_gathering *g, tn_dim x, tn_dim *base, int64_t *stride) {
    if (x->holds & TN_HAS_REDUCE || x->axes & TN_GIVEN_BIT) return false;
    tn_dim width = tn_size(x->ir, g->lanes.width), lane = tn_axis(LANE, width);
    tn_dim group = tn_axis(GROUP, tn_ceil_quotient(g->lanes.axis->args[0], width));
    x = tn_replace_axis(x, g->lanes.axis, tn_add(tn_multiply(group, width), lane));
    tn_dim step = tn_stride(x, lane);
    if (!step || !tn_known(step, stride)) return false;
    *base = tn_subtract(x, tn_multiply(step, lane));
    return true;
}

bool tn_is_uniform(const tn_gathering *g, tn_expr *condition) {
    if (!(condition->axes & g->varying)) return true;
    if (!is_aligned(g) || condition->holds & TN_HAS_REDUCE) return false;
    if (condition->op == TN_AND || condition->op == TN_OR)
        return tn_is_uniform(g, condition->args[0]) && tn_is_uniform(g, condition->args[1]);
    if ((condition->op != TN_LESS && condition->op != TN_LESS_EQUAL) ||
        condition->args[0]->type != TN_INDEX)
        return false;
    // It is true where `slack` is not negative, and so changes only between groups if that is
    // aligned.
    tn_dim slack = tn_plus(tn_subtract(condition->args[1], condition->args[0]),
                           -(condition->op == TN_LESS)),
           base;
    int64_t stride;
    if (!split(g, slack, &base, &stride)) return false;
    return stride == 0 || ((stride == 1 || stride == -1) &&
                           tn_is_multiple(tn_plus(base, stride < 0), g->lanes.width));
}

const char *tn_emit_for_first_lane(const tn_gathering *g, tn_expr *x) {
    if (!(x->axes & g->varying)) return tn_emit(g->p, x);
    tn_dim first = tn_axis(FIRST_LANE, g->lanes.axis->args[0]);
    tn_bind(g->p, first, g->lanes.first);
    return tn_emit(g->p, tn_replace_axis(x, g->lanes.axis, first));
}

const char *tn_count_of_lanes(tn_printer *p, const tn_lanes *lanes) {
    return lanes->count ? lanes->count : tn_format(p->ir->arena, "%d", lanes->width);
}

static void open_loop(tn_printer *p, const tn_lanes *lanes) {
    const char *count = tn_count_of_lanes(p, lanes);
    const char *kind = p->dialect == TN_DIALECT_CUDA ? "_Pragma(\"unroll\")"
                       : lanes->unrolled             ? "TN_INDEPENDENT TN_UNROLLED"
                                                     : "TN_INDEPENDENT";
    tn_open(p, "%s for (int lane = 0; lane < %s; lane++)", kind, count);
}

static const char *new_array(const tn_gathering *g, tn_type type) {
    const char *name = tn_new_name(g->p, "lanes");
    tn_line(g->p, "%s %s[%d];", tn_c_type(type), name, g->lanes.width);
    return tn_format(g->p->ir->arena, "%s[lane]", name);
}

bool tn_is_held(const tn_lanes *lanes, tn_expr *x) {
    for (int i = 0; i < lanes->held.count; i++)
        if (lanes->held.items[i].expr == x) return true;
    return false;
}

static bool gather(void *state, tn_expr *x);

typedef struct lifting {
    tn_gathering *g;
    uint64_t bound; // the axes of the reduces around this place
} lifting;

// Gathers the reduces that a loop would only repeat.
static bool lift_reduce(void *state, tn_expr *x) {
    const lifting *l = state;
    if (x->op != TN_REDUCE) return x->holds & TN_HAS_REDUCE && x->op != TN_CHOOSE;
    if (!(x->axes & l->bound) && !(x->holds & TN_HAS_CHECK)) gather(l->g, x);
    return false;
}

// The lanes as a reduce sees them. Its axis may have the number of one that is bound outside it,
// and what was held for that one is then another value.
static tn_lanes lanes_within(const tn_gathering *g, tn_dim axis) {
    tn_lanes lanes = g->lanes;
    lanes.held = (tn_holdings){0};
    for (int i = 0; i < g->lanes.held.count; i++)
        if (!(g->lanes.held.items[i].expr->axes & TN_AXIS_BIT(axis->detail)))
            TN_PUSH(axis->ir->arena, lanes.held, g->lanes.held.items[i]);
    return lanes;
}

void tn_open_reduce(tn_printer *p, tn_dim axis) {
    const char *extent = tn_emit(p, axis->args[0]), *k = tn_new_name(p, "k");
    // Unrolled, the loads of several steps are in flight at once.
    bool unrolls = p->dialect == TN_DIALECT_CUDA && axis->args[0]->high > 8;
    tn_open(p, "%sfor (tn_index %s = 0; %s < %s; %s++)", unrolls ? "_Pragma(\"unroll 8\") " : "", k,
            k, extent, k);
    tn_bind(p, axis, k);
}

static const char *gather_reduce(tn_gathering *g, tn_expr *x) {
    tn_printer *p = g->p;
    tn_dim axis = x->args[0];
    tn_visit(x->args[1], lift_reduce, &(lifting){g, TN_AXIS_BIT(axis->detail)});
    const char *total = new_array(g, x->type);
    open_loop(p, &g->lanes);
    tn_line(p, "%s = %s;", total, tn_literal(tn_identity(p->ir, (tn_op)x->detail, x->type)));
    tn_close(p);
    tn_open_reduce(p, axis);
    if (p->dialect == TN_DIALECT_C) tn_prefetch_gathers(p, &g->lanes, x);
    tn_lanes within = lanes_within(g, axis);
    // Totals that go through memory at each step leave room for fewer rows to be on their way.
    within.unrolled = !within.count && within.width > 16 && within.width <= 128 &&
                      x->args[1]->holds & TN_HAS_CHECK && !(x->args[1]->holds & TN_HAS_REDUCE);
    tn_open_lanes(p, within, &x->args[1], 1);
    tn_line(p, "%s = %s;", total,
            tn_combine_text(p, (tn_op)x->detail, x->type, total, tn_emit(p, x->args[1])));
    tn_close(p);
    tn_close(p);
    return total;
}

static void assign_choice(const tn_gathering *g, tn_expr *x, const char *chosen) {
    tn_printer *p = g->p;
    if (x->op != TN_CHOOSE || tn_is_held(&g->lanes, x) || !tn_is_uniform(g, x->args[0])) {
        tn_open_lanes(p, g->lanes, &x, 1);
        tn_line(p, "%s = %s;", chosen, tn_emit(p, x));
        tn_close(p);
        return;
    }
    const char *condition = tn_emit_for_first_lane(g, x->args[0]);
    for (int side = 1; side <= 2; side++) {
        tn_open(p, "%s", side == 1 ? tn_format(p->ir->arena, "if (%s)", condition) : "else");
        assign_choice(g, x->args[side], chosen);
        tn_close(p);
    }
}

static const char *gather_choice(const tn_gathering *g, tn_expr *x) {
    const char *chosen = new_array(g, x->type);
    assign_choice(g, x, chosen);
    return chosen;
}

bool tn_is_vector(const tn_gathering *g, tn_expr *load) {
    int bytes = tn_type_bits(load->value->storage) / 8, width = g->lanes.width;
    tn_dim base;
    int64_t stride;
    return is_aligned(g) && width > 1 && !(width & (width - 1)) && bytes &&
           split(g, load->args[0], &base, &stride) && stride == 1 &&
           tn_is_multiple(base, width * bytes <= 16 ? width : 16 / bytes);
}

static const char *gather_load(const tn_gathering *g, tn_expr *x) {
    tn_printer *p = g->p;
    int width = g->lanes.width;
    const char *offset = tn_emit_for_first_lane(g, x->args[0]), *name = tn_new_name(p, "vector");
    const char *type =
        tn_format(p->ir->arena, "tn_vector<%s, %d>", tn_c_storage(x->value->storage), width);
    tn_line(p, "const %s %s = *(const %s *)(%s + %s);", type, name, type,
            tn_buffer_name(p, x->value), offset);
    const char *element =
        tn_from_storage(p, x->value->storage, tn_format(p->ir->arena, "%s.at[lane]", name));
    return tn_format(p->ir->arena, "((%s)%s)", tn_c_type(x->type), element);
}

static bool is_consecutive(const tn_lanes *lanes, tn_expr *load) {
    if (lanes->axis->op != TN_AXIS || load->axes & TN_GIVEN_BIT) return false;
    tn_dim stride = tn_stride(load->args[0], lanes->axis);
    return stride && tn_is(stride, 1);
}

bool tn_loads_consecutive_bytes(const tn_lanes *lanes, tn_expr *load) {
    tn_type storage = load->value->storage;
    return (storage == TN_INT8 || storage == TN_UINT8) && is_consecutive(lanes, load);
}

bool tn_converts_halves(const tn_printer *p, const tn_lanes *lanes) {
    return p->converts_halves && lanes->axis->op == TN_AXIS && lanes->width >= 4 &&
           lanes->axis->args[0]->high >= 4;
}

bool tn_widens_halves(const tn_printer *p, const tn_lanes *lanes, tn_expr *load) {
    return load->value->storage == TN_FLOAT16 && tn_converts_halves(p, lanes) &&
           is_consecutive(lanes, load);
}

static const char *gather_halves(const tn_gathering *g, tn_expr *load) {
    tn_printer *p = g->p;
    const char *offset = tn_emit_for_first_lane(g, load->args[0]), *name = tn_new_name(p, "reals");
    tn_line(p, "float %s[%d];", name, g->lanes.width);
    tn_line(p, "tn_widen_float16(%s, %s + %s, %s);", name, tn_buffer_name(p, load->value), offset,
            tn_count_of_lanes(p, &g->lanes));
    return tn_format(p->ir->arena, "%s[lane]", name);
}

static const char *gather_words(const tn_gathering *g, tn_expr *load) {
    tn_printer *p = g->p;
    const char *offset = tn_emit_for_first_lane(g, load->args[0]), *name = tn_new_name(p, "words");
    tn_line(p, "int %s[%d];", name, g->lanes.width);
    tn_line(p, "tn_widen_%s(%s, %s + %s, %s);", tn_type_name(load->value->storage), name,
            tn_buffer_name(p, load->value), offset, tn_count_of_lanes(p, &g->lanes));
    tn_type type = tn_type_bits(load->type) > 8 ? load->type : TN_INT32;
    return tn_format(p->ir->arena, "((%s)%s[lane])", tn_c_type(type), name);
}

static const char *gather_any(tn_gathering *g, tn_expr *x) {
    if (x->op == TN_LOAD_AT && g->lanes.widens && tn_loads_consecutive_bytes(&g->lanes, x))
        return gather_words(g, x);
    if (x->op == TN_LOAD_AT && tn_widens_halves(g->p, &g->lanes, x)) return gather_halves(g, x);
    if (x->op == TN_REDUCE && !(x->args[0]->args[0]->axes & g->varying)) return gather_reduce(g, x);
    if (x->op == TN_CHOOSE && tn_is_uniform(g, x->args[0])) return gather_choice(g, x);
    if (x->op == TN_CHOOSE) tn_visit(x->args[0], gather, g);
    bool loads = x->op == TN_LOAD_AT && tn_type_bits(x->type) <= 64 && tn_is_vector(g, x);
    return loads ? gather_load(g, x) : NULL;
}

static bool gather(void *state, tn_expr *x) {
    tn_gathering *g = state;
    if (!(x->axes & g->varying) || x->op == TN_AXIS || tn_is_held(&g->lanes, x)) return false;
    const char *text = tn_gather_bytes(g, x);
    if (!text) text = gather_any(g, x);
    if (text) TN_PUSH(x->ir->arena, g->lanes.held, (tn_held){x, text});
    return !text && x->op != TN_REDUCE && x->op != TN_CHOOSE;
}

void tn_open_lanes(tn_printer *p, tn_lanes lanes, tn_expr *const *exprs, int count) {
    tn_gathering g = {p, lanes, TN_GIVEN_BIT};
    if (lanes.axis->op == TN_AXIS) g.varying |= TN_AXIS_BIT(lanes.axis->detail);
    g.lanes.held.capacity = lanes.held.count; // so that adding to them leaves the caller's alone
    for (int i = 0; i < count; i++) tn_hoist(p, exprs[i], g.varying);
    for (int i = 0; i < count; i++) tn_visit(exprs[i], gather, &g);

    open_loop(p, &lanes);
    const char *position = tn_new_name(p, "i");
    tn_line(p, "const tn_index %s = %s + lane;", position, lanes.first);
    tn_bind(p, lanes.axis, position);
    for (int i = 0; i < g.lanes.held.count; i++)
        tn_bind(p, g.lanes.held.items[i].expr, g.lanes.held.items[i].text);
}
