// Lanes of bytes in CUDA, four to a register. Left to itself, the compiler takes three instructions
// to get at each, and a kernel that moves bytes then waits for those and not for memory.
#include "backend/source/lanes.h"

// ---- Bytes as floats ----

static bool is_byte_vector(const tn_gathering *g, tn_expr *x) {
    return x->op == TN_LOAD_AT && (x->value->storage == TN_INT8 || x->value->storage == TN_UINT8) &&
           g->lanes.width % 4 == 0 && !tn_is_held(&g->lanes, x) && tn_is_vector(g, x);
}

// One instruction sets a byte into the float 1.5 * 2^23, of which it is then the units. x is either
// a byte's conversion, or that float spelled in bits. NULL if it is neither.
static const char *gather_real_bytes(const tn_gathering *g, tn_expr *x) {
    if (x->type != TN_FLOAT32 || (x->op != TN_CAST && x->op != TN_DECODE)) return NULL;
    tn_expr *load = x->args[0];
    int64_t bits = 0x4b400000;
    if (x->op == TN_DECODE) {
        if (x->detail != TN_FLOAT32 || load->op != TN_XOR || !tn_known(load->args[1], &bits) ||
            (bits & ~0x80) != 0x4b400000 || load->args[0]->op != TN_CAST)
            return NULL;
        load = load->args[0]->args[0];
        if (load->type != TN_UINT8) return NULL;
        if (load->op == TN_CAST) load = load->args[0];
    }
    if (!is_byte_vector(g, load)) return NULL;
    tn_printer *p = g->p;
    bool flips = x->op == TN_CAST ? load->value->storage == TN_INT8 : bits & 0x80;
    const char *offset = tn_emit_for_first_lane(g, load->args[0]), *name = tn_new_name(p, "words");
    tn_line(p, "const auto %s = *(const tn_vector<unsigned, %d> *)(%s + %s);", name,
            g->lanes.width / 4, tn_buffer_name(p, load->value), offset);
    const char *raised = tn_format(
        p->ir->arena,
        "tn_float32_to_float(tn_pick_bytes(%s.at[lane / 4]%s, 0x4b400000, 0x7650 + lane %% 4))",
        name, flips ? " ^ 0x80808080" : "");
    return x->op == TN_DECODE
               ? raised
               : tn_format(p->ir->arena, "(%s - (0x1.8p23f + %d))", raised, flips ? 128 : 0);
}

// ---- The greatest of some bytes, as in a quantised pool ----

// The load that a nest of such reduces ends in, behind `*condition` if that is set. Else NULL.
static tn_expr *pooled_bytes(const tn_gathering *g, tn_expr *x, tn_expr **condition) {
    if (x->type != TN_INT32) return NULL;
    for (; x->op == TN_REDUCE; x = x->args[1])
        if (x->detail != TN_MAX || !tn_is_symbolic(x->args[0]->args[0])) return NULL;
    if (x->op == TN_CHOOSE && tn_is(x->args[2], INT32_MIN) && tn_is_uniform(g, x->args[0])) {
        *condition = x->args[0];
        x = x->args[1];
    }
    return x->op == TN_CAST && is_byte_vector(g, x->args[0]) ? x->args[0] : NULL;
}

// Two lanes share a register, each in the high byte of a half, and one instruction serves both.
static const char *gather_peaks(const tn_gathering *g, tn_expr *x, tn_expr *load,
                                tn_expr *condition) {
    tn_printer *p = g->p;
    tn_arena *arena = p->ir->arena;
    bool is_signed = load->value->storage == TN_INT8;
    const char *least = is_signed ? "0x80808080" : "0", *sign = is_signed ? "signed" : "unsigned";
    const char *peaks = tn_new_name(p, "peaks"), *seen = tn_new_name(p, "seen");
    int words = g->lanes.width / 4, depth = 0;
    const char *each = tn_format(arena, "_Pragma(\"unroll\") for (int i = 0; i < %d; i++)", words);
    tn_line(p, "unsigned %s[%d][2];", peaks, words);
    tn_line(p, "bool %s = false;", seen);
    tn_line(p, "%s %s[i][0] = %s[i][1] = %s;", each, peaks, peaks, least);
    for (; x->op == TN_REDUCE; x = x->args[1], depth++) tn_open_reduce(p, x->args[0]);
    tn_line(p, "tn_vector<unsigned, %d> words;", words);
    tn_line(p, "%s words.at[i] = %s;", each, least);
    tn_open(p, "if (%s)", condition ? tn_emit_for_first_lane(g, condition) : "true");
    const char *offset = tn_emit_for_first_lane(g, load->args[0]);
    tn_line(p, "words = *(const tn_vector<unsigned, %d> *)(%s + %s);", words,
            tn_buffer_name(p, load->value), offset);
    tn_line(p, "%s = true;", seen);
    tn_close(p);
    for (int odd = 0; odd < 2; odd++)
        tn_line(p, "%s %s[i][%d] = tn_max_%s_pairs(%s[i][%d], words.at[i] << %d);", each, peaks,
                odd, sign, peaks, odd, odd ? 0 : 8);
    while (depth--) tn_close(p);
    return tn_format(arena,
                     "(%s ? (%s char)(%s[lane / 4][lane %% 2] >> (lane %% 4 / 2 * 16 + 8)) : %s)",
                     seen, sign, peaks, "(int)0x80000000");
}

const char *tn_gather_bytes(const tn_gathering *g, tn_expr *x) {
    if (x->op != TN_REDUCE) return gather_real_bytes(g, x);
    tn_expr *condition = NULL, *load = pooled_bytes(g, x, &condition);
    return load ? gather_peaks(g, x, load, condition) : NULL;
}
