// Attention multiplies quantised queries and keys as codes, where the target can and that pays. Its
// values stay in 16 bits: a long sum of weights that are all positive would lose too much in the
// accumulators of FP8 tensor cores. Attention that stays wider than its codes says why.
#include "passes/codes.h"

// The kernel for codes is one for throughput. It has to have a query for every so many elements
// that the device works on at once.
enum { LEAST_KEYS = 256, ELEMENTS_PER_QUERY = 32 };

// With fewer, a copy of an operand takes longer than the codes save.
enum { QUERIES_FOR_A_COPY = 2048 };

// That kernel reaches 32 GiB into a value.
#define MOST_ELEMENTS ((int64_t)1 << 33)

static bool is_bare(const tn_codes *codes) {
    return tn_is(codes->scale, 1) && tn_is(codes->zero, 0);
}

// A view stays the same view, since that tells how its heads lie.
static tn_value *codes_of(tn_value *operand) {
    tn_expr *load = tn_load(operand, tn_axes(operand->shape));
    tn_codes codes;
    if (load->op == TN_LOAD && load->value != operand && tn_read_codes(load->value, &codes) &&
        is_bare(&codes)) {
        tn_value *source = codes_of(load->value);
        return tn_map(source->type, operand->shape, tn_load(source, tn_load_index(load)));
    }
    bool is_quantized = tn_read_codes(operand, &codes);
    TN_ASSERT(is_quantized);
    return tn_map(codes.type, operand->shape, tn_cast(codes.code, codes.type));
}

// What an operand is a view of, or else the operand.
static const tn_value *source_of(tn_value *operand) {
    tn_expr *load = tn_load(operand, tn_axes(operand->shape));
    return load->op == TN_LOAD ? load->value : operand;
}

static const char *reason_in_sizes(const tn_pass *pass, tn_value *const in[3]) {
    tn_dims queries = in[0]->shape;
    if (queries.at[1]->low < TN_MANY_QUERIES || in[1]->shape.at[1]->low < LEAST_KEYS)
        return "its queries or keys may be few";
    if (tn_hint(tn_span(pass->ir, queries, 0, 2)) < pass->target->parallelism / ELEMENTS_PER_QUERY)
        return "it has too few queries to fill the device";
    const tn_value *values = source_of(in[2]);
    if (queries.at[1]->low < QUERIES_FOR_A_COPY &&
        (values == source_of(in[0]) || values == source_of(in[1]) ||
         !tn_is_multiple(queries.at[2], pass->target->code_alignment)))
        return "its codes would take a copy";
    for (int i = 0; i < 3; i++)
        if (!tn_keeps_within(tn_volume(pass->ir, in[i]->shape), MOST_ELEMENTS) ||
            !tn_keeps_within(tn_volume(pass->ir, source_of(in[i])->shape), MOST_ELEMENTS))
            return "an operand is too large";
    return NULL;
}

static const char *reason_to_widen(const tn_pass *pass, const tn_node *node, tn_codes codes[2]) {
    tn_value *const *in = node->inputs.items;
    if (!tn_read_codes(in[1], &codes[1])) return "its keys are not quantised";
    for (int side = 0; side < 2; side++)
        if (!(pass->target->score_code_types & TN_TYPE_BIT(codes[side].type)))
            return tn_format(pass->ir->arena, "this device has no attention on %s",
                             tn_type_name(codes[side].type));
    if (!is_bare(&codes[0]) || !is_bare(&codes[1])) return "a scale is not one constant";
    if (node->relative[0] || node->relative[1]) return "it has relative positions";
    return reason_in_sizes(pass, in);
}

void tn_score_codes(tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    tn_codes codes[2];
    if (node->primitive != TN_ATTENTION_NODE || !tn_read_codes(in[0], &codes[0])) return;
    node->fallback = reason_to_widen(pass, node, codes);
    for (int side = 0; side < 2 && !node->fallback; side++)
        in[side] = tn_padded_to_multiple(codes_of(in[side]), 2, pass->target->code_alignment);
}
