#include "ops/contrib/prepacked.h"

// Along the depth, each four 32-bit words are shuffled among themselves. A word takes every fourth
// pair of codes, with the first of each pair in its lower half.
static tn_dim shuffled_depth(tn_lowering *op, tn_dim k, int bits) {
    tn_dim pairs = size(op, 16 / bits), two = size(op, 2), words = size(op, 4);
    tn_dim run = size(op, 128 / bits), within = tn_remainder(k, run);
    tn_dims digits = tn_unflatten(within, TN_DIMS(pairs, words, two));
    tn_dim place = tn_flatten(op->ir, TN_DIMS(digits.at[1], digits.at[2], digits.at[0]),
                              TN_DIMS(words, two, pairs));
    return tn_add(tn_multiply(tn_quotient(k, run), run), place);
}

// For sm_80, neighbouring columns also take turns, a tile of the depth each.
tn_dims tn_prepacked_index(tn_lowering *op, tn_prepacking order, int bits, tn_dims shape,
                           tn_dims index) {
    if (order == TN_PLAIN_ROWS) return index;
    int64_t tile = order == TN_FOR_SM80 ? 64 : 128 / bits,
            turns = order == TN_FOR_SM80 ? 16 / bits : 1;
    if (!tn_is_multiple(shape.at[0], turns) || !tn_is_multiple(shape.at[1], tile))
        fail(op, "%s's prepacked weights %s are not whole tiles of [%lld, %lld]", op->node->type,
             tn_shape_text(op->ir, shape), (long long)turns, (long long)tile);
    tn_dim k = shuffled_depth(op, index.at[1], bits), depth = size(op, tile),
           group = size(op, turns);
    if (order == TN_FOR_SM90) return TN_DIMS(index.at[0], k);
    tn_dims digits = TN_DIMS(tn_quotient(index.at[0], group), tn_quotient(k, depth),
                             tn_remainder(index.at[0], group), tn_remainder(k, depth));
    tn_dims extents =
        TN_DIMS(tn_quotient(shape.at[0], group), tn_quotient(shape.at[1], depth), group, depth);
    return tn_unflatten(tn_flatten(op->ir, digits, extents), shape);
}
