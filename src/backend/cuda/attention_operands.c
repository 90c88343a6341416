// What every attention kernel is told of its operands.
#include "backend/cuda/attention.h"
#include "backend/cuda/codes.h"

static bool note_rounding(void *found, tn_expr *x) {
    bool rounds = x->op == TN_RINT || (x->op == TN_NARROW && tn_type_bits((tn_type)x->detail) <= 8);
    *(bool *)found |= rounds && x->axes & TN_GIVEN_BIT;
    return x->axes & TN_GIVEN_BIT;
}

tn_expr *tn_with_quick_codes(tn_expr *x) {
    bool rounds = false;
    tn_visit(x, note_rounding, &rounds);
    return rounds ? tn_code_epilogue(x, TN_FLOAT32, false) : x;
}

typedef struct scaling {
    tn_expr *scaled; // the given times a positive constant
    bool has_others; // that read the given
} scaling;

static bool find_scaling(void *state, tn_expr *x) {
    scaling *s = state;
    if (!s->scaled && x->op == TN_MULTIPLY && x->args[0]->op == TN_GIVEN &&
        x->args[1]->op == TN_CONSTANT && x->args[1]->constant.real > 0)
        s->scaled = x;
    s->has_others |= x->op == TN_GIVEN;
    return x != s->scaled;
}

// A quantiser starts with a factor, which a kernel can join with its normaliser. Takes that out,
// and returns it.
static tn_expr *take_out_first_factor(tn_expr **weighting) {
    tn_expr *given = tn_given((*weighting)->ir, TN_FLOAT32);
    scaling s = {0};
    tn_visit(*weighting, find_scaling, &s);
    if (!s.scaled || s.has_others) return tn_like(given, 1);
    *weighting = tn_replace(*weighting, s.scaled, given);
    return s.scaled->args[1];
}

// A last rounding to E4M3FN is left to pack_weighted, which takes two at a time.
static void print_weighting(tn_printer *p, const tn_node *node) {
    tn_expr *given = tn_given(p->ir, TN_FLOAT32);
    tn_expr *x = node->weighting ? tn_with_quick_codes(node->weighting) : given;
    tn_print(&p->text, "#define WHOLE_SHARE (%s)\n",
             tn_symbolic_text(p, take_out_first_factor(&x)));
    bool rounds = x->op == TN_NARROW && x->saturate && x->detail == TN_FLOAT8_E4M3FN;
    tn_print(&p->text, "constexpr bool WEIGHTS = %d, FLOAT8_WEIGHTS = %d;\n#define GAIN (%s)\n",
             node->weighting != NULL, rounds, tn_symbolic_text(p, tn_like(given, node->gain)));
    tn_begin_function(p, "TN_DEVICE float weighting(const tn_arguments *args, float share)");
    tn_bind(p, given, "share");
    tn_line(p, "return %s;", tn_emit(p, rounds ? x->args[0] : x));
    tn_end_function(p);
}

// The code of a result, from its bits.
static void print_quantizer(tn_printer *p, const tn_step *step) {
    tn_expr *quantizer = step->node->quantizer;
    tn_print(&p->text, "#define QUANTIZES %d\ntypedef %s result_element;\n", quantizer != NULL,
             quantizer ? "unsigned char" : "element");
    if (!quantizer) return;
    tn_begin_function(p, "TN_DEVICE unsigned char quantize(const tn_arguments *args, "
                         "unsigned short bits)");
    tn_bind(p, tn_given(p->ir, TN_FLOAT32), tn_from_storage(p, tn_attention_storage(step), "bits"));
    tn_line(p, "return %s;", tn_emit_stored(p, step->outputs.items[0], quantizer));
    tn_end_function(p);
}

static void print_sinks(tn_printer *p, const tn_step *step) {
    tn_dim batch = tn_axis(0, step->domain.at[0]);
    tn_print(&p->text, "#define SINKS %d\n", step->bias != NULL);
    if (!step->bias) return;
    tn_begin_function(p, "TN_DEVICE float sink_of(const tn_arguments *args, tn_index batch)");
    tn_bind(p, batch, "batch");
    tn_line(p, "return %s;",
            tn_emit(p, tn_load_at(step->bias, tn_remainder(batch, tn_sink_count(step->node)))));
    tn_end_function(p);
}

// The kernel addresses a cache in elements of 16 bits, whatever it holds.
static tn_dim in_elements(const tn_step *step, int operand, tn_dim count) {
    int bits = operand == 1 || operand == 2 ? step->node->caches[operand - 1].bits : 0;
    return !bits ? count : bits == 32 ? tn_times(count, 2) : tn_quotient(count, tn_like(count, 2));
}

static void print_caches(tn_printer *p, const tn_step *step) {
    for (int side = 0; side < 2; side++) {
        tn_stored_cache codes = step->node->caches[side];
        tn_type type = step->views[1 + side].value->storage;
        tn_print(&p->text,
                 "struct %s_format { static constexpr int BITS = %d, ZERO = %d; "
                 "static constexpr bool SIGNED = %d, FLOAT8 = %d; };\n",
                 side ? "value" : "key", codes.bits ? codes.bits : 16, codes.zero, type == TN_INT8,
                 type == TN_FLOAT8_E4M3FN);
    }
}

static void print_gains(tn_printer *p, const tn_step *step) {
    tn_print(&p->text, "#define GAINS %d\n", step->gains != NULL);
    if (!step->gains) return;
    tn_dim bytes = tn_min(tn_stored_bytes(step->gains), tn_size(p->ir, 32 << 10));
    tn_print(&p->text, "#define PREFETCH_GAINS() tn_prefetch_small(args->slot[%d].pointer, %s)\n",
             tn_value_slot(p, step->gains), tn_symbolic_text(p, bytes));
    tn_dims at = tn_axes(TN_DIMS(step->domain.at[0], step->width));
    tn_begin_function(
        p, "TN_DEVICE float gain_of(const tn_arguments *args, tn_index batch, tn_index column)");
    tn_bind(p, at.at[0], "batch");
    tn_bind(p, at.at[1], "column");
    tn_line(p, "return %s;", tn_emit(p, tn_gain_of(step, at.at[0], at.at[1])));
    tn_end_function(p);
}

void tn_print_attention_operands(const tn_gpu *gpu, tn_printer *p, const tn_step *step, int heads) {
    static const char *const names[][3] = {{"QUERIES", "QUERY", "query_offset"},
                                           {"KEYS", "KEY", "key_offset"},
                                           {"VALUES", "VALUE", "value_offset"},
                                           {"RESULTS", "RESULT", "result_offset"}};
    bool floats = tn_attends_in_floats(step);
    tn_print(&p->text, "typedef unsigned %s element;\nconstexpr bool FLOATS = %d, STRICT = %d;\n",
             floats ? "int" : "short", floats, floats && !gpu->tf32);
    print_weighting(p, step->node);
    print_quantizer(p, step);
    print_sinks(p, step);
    print_caches(p, step);
    print_gains(p, step);
    for (int i = 0; i < 4; i++) {
        const tn_view *view = &step->views[i];
        int slot = tn_value_slot(p, view->value);
        const char *stride = tn_symbolic_text(p, in_elements(step, i, view->strides[0]));
        tn_print(&p->text,
                 "#define %s ((%s *)args->slot[%d].pointer)\n"
                 "#define %s_STRIDE ((tn_index)(%s))\n",
                 names[i][0], i < 3 ? "element" : "result_element", slot, names[i][1], stride);
        tn_print_index_function(p, names[i][2], in_elements(step, i, view->offset));
    }
    const char *stack_count =
        tn_symbolic_text(p, tn_quotient(step->domain.at[0], tn_size(p->ir, heads)));
    const char *query_count = tn_symbolic_text(p, step->domain.at[1]);
    const char *key_count = tn_symbolic_text(p, step->domain.at[2]);
    tn_print(&p->text,
             "#define STACK_COUNT ((tn_index)(%s))\n"
             "#define QUERY_COUNT ((tn_index)(%s))\n"
             "#define KEY_COUNT ((tn_index)(%s))\n"
             "constexpr int DEPTH = %d, WIDTH = %d, HEADS = %d;\n"
             "constexpr bool BFLOAT16 = %d, ZERO_EMPTY_ROWS = %d;\n",
             stack_count, query_count, key_count, (int)tn_hint(step->depth),
             (int)tn_hint(step->width), heads, tn_attention_storage(step) == TN_BFLOAT16,
             step->node->zero_empty_rows);
}
