// Rewrites each matmul and convolution that the target does not take, or would waste its tiles
// on, in simpler primitives.
#include "passes/codes.h"

enum { WIDEST_VECTOR = 4 };

static tn_value *matmul_by_map(const tn_node *node) {
    tn_value *a = node->inputs.items[0], *b = node->inputs.items[1],
             *product = node->outputs.items[0];
    tn_dims at = tn_axes(product->shape);
    tn_dim k = tn_fresh_axis(a->shape.at[2]);
    tn_expr *sum = tn_reduce(TN_ADD, k,
                             tn_multiply(tn_load(a, TN_DIMS(at.at[0], at.at[1], k)),
                                         tn_load(b, TN_DIMS(at.at[0], k, at.at[2]))));
    if (node->inputs.count > 2)
        sum = tn_add(sum, tn_load_broadcast(node->inputs.items[2], product->shape));
    return tn_map(product->type, product->shape, sum);
}

static bool is_thin(const tn_value *product) {
    return product->shape.at[1]->high <= WIDEST_VECTOR ||
           product->shape.at[2]->high <= WIDEST_VECTOR;
}

static bool is_quantized(const tn_node *node) {
    tn_codes codes;
    return tn_read_weights(node->inputs.items[1], &codes);
}

// Many products of a few elements' depth with a vector, or nearly one, as in a dynamic convolution
// or a transform of points. The rows of a product with one computed column count as many too.
static bool is_many_vectors(const tn_value *product, tn_dim depth) {
    enum { DEEPEST = 16, FEWEST = 256 };
    bool by_weights = product->producer->inputs.items[1]->fixed || is_quantized(product->producer);
    int rows = tn_is(product->shape.at[2], 1) && !by_weights;
    return tn_hint(tn_span(product->ir, product->shape, 0, 1 + rows)) >= FEWEST &&
           depth->high <= DEEPEST && is_thin(product);
}

// A vector times weights that data picks, as a token's experts, need not copy those first.
static bool picks_weights(const tn_pass *pass, const tn_node *node) {
    for (int side = 0; side < 2; side++) {
        tn_value *matrix = node->inputs.items[side];
        tn_expr *load = tn_load(matrix, tn_axes(matrix->shape));
        if (!tn_is(node->outputs.items[0]->shape.at[2 - side], 1) || load->op != TN_LOAD ||
            matrix->fixed || !tn_is_map(load->value) || load->value->pinned ||
            tn_readers(pass, load->value).count != 1)
            continue;
        tn_expr *pick = tn_inline(load->value, tn_load_index(load));
        if (pick->op != TN_LOAD || !pick->value->fixed) continue;
        bool by_batch = true;
        for (int k = 0; k < pick->count; k++)
            by_batch &= !(pick->args[k]->holds & TN_HAS_LOAD) || !(pick->args[k]->axes >> 1);
        if (by_batch) return true;
    }
    return false;
}

// An outer product, or a mixing of colours or of heads, is nearly all padding to a tensor core.
static bool is_shallow(const tn_pass *pass, const tn_value *product, tn_dim depth) {
    int alignment = pass->target->alignment;
    return depth->high <= WIDEST_VECTOR && depth->high < alignment &&
           (depth->high == 1 || product->shape.at[2]->high <= alignment) &&
           tn_hint(tn_volume(pass->ir, product->shape)) >= pass->target->parallelism &&
           !is_quantized(product->producer);
}

void tn_expand_thin_matmuls(tn_pass *pass, tn_node *node) {
    if (node->primitive != TN_MATMUL_NODE || !pass->target->fuses) return;
    tn_value *product = node->outputs.items[0];
    tn_dim depth = node->inputs.items[0]->shape.at[2];
    if (tn_is_float(product->type) && tn_type_bits(product->type) > 8 &&
        (is_many_vectors(product, depth) || is_shallow(pass, product, depth) ||
         picks_weights(pass, node)))
        tn_replace_value(pass, product, matmul_by_map(node));
}

// A depth that may be 0, as a slice's or a selection's may, is padded with zeros to a whole chunk
// or more.
static void deepen(const tn_pass *pass, tn_node *node) {
    tn_value **in = node->inputs.items;
    tn_dim depth = in[0]->shape.at[2], one = tn_size(pass->ir, 1);
    const tn_value *product = node->outputs.items[0];
    if (depth->low > 0 || depth->high < 1 || is_thin(product) || !pass->target->fuses ||
        !tn_working_type(pass, pass->target->matmul_types, product->type))
        return;
    int chunk = pass->target->alignment;
    depth = tn_times(tn_ceil_quotient(tn_max(depth, one), tn_size(pass->ir, chunk)), chunk);
    for (int side = 0; side < 2; side++) {
        tn_dims shape = tn_dims_set(in[side]->shape, 2 - side, depth);
        tn_expr *zero = tn_number(pass->ir, in[side]->type, 0);
        in[side] = tn_map(in[side]->type, shape, tn_load_padded(in[side], tn_axes(shape), zero));
    }
}

void tn_expand_unsupported(tn_pass *pass, tn_node *node) {
    bool is_conv = node->primitive == TN_CONV_NODE;
    if ((!is_conv && node->primitive != TN_MATMUL_NODE) || tn_multiplies_codes(node)) return;
    if (!is_conv) deepen(pass, node);
    tn_value *output = node->outputs.items[0];
    // A sum of nothing is no work for a tensor core, and the back ends need not think of it.
    const tn_value *b = node->inputs.items[1];
    bool may_be_empty = b->shape.at[is_conv ? 3 : 1]->low < 1;
    bool needs_map = may_be_empty || tn_type_bits(output->type) == 8;
    bool has_matmul = !needs_map && tn_working_type(pass, pass->target->matmul_types, output->type);
    if (!is_conv && !has_matmul)
        tn_replace_value(pass, output, matmul_by_map(node));
    else if (is_conv &&
             (needs_map || !tn_working_type(pass, pass->target->conv_types, output->type)))
        tn_replace_value(pass, output,
                         has_matmul ? tn_conv_by_matmul(node) : tn_conv_by_map(pass, node));
}
