"""Moves whose products can trade places with a resize, a gather or a gain, and near misses."""

import numpy as np

from .blocks import also_output, features, narrow_move, projection
from .layers import activate, convolution, weights
from .moves import partner


def mix_channels(g, x, filters):
    return convolution(g, x, filters, 1, {"kernel_shape": [1] * (x.rank - 2)})


@narrow_move
def upsampling_neck(g, x):
    sides = g.choose([3, 5], ["B", 4], [6, 6], [9])
    x = g.named_input(g.choose(1, 2, "A"), g.choose(32, 40, 13), *sides)
    scales = np.float32([1, 1, *(g.choose(2, 2, 4, 1) for _ in sides)])
    parts = []
    for _ in range(g.between(1, 3)):
        y = mix_channels(g, x, g.choose(32, 24, 5)) if g.chance(2) else x
        y = g.node("Resize", y, None, scales, rounds=True, mode=g.choose("linear", "nearest"))
        y = g.choose(y, y, y, g.node("Abs", y), g.node("Add", y, partner(g, y)))
        parts.append(also_output(g, y))
    joined = also_output(g, g.node("Concat", *parts, axis=g.choose(1, 1, 1, 1, 0)))
    return activate(g, mix_channels(g, joined, g.choose(8, 16, 3, 1)))


@narrow_move
def edge_layer(g, x):
    x = g.named_input(g.choose(3, 7), g.choose(32, 40, 13))
    edges, parts = g.choose([90], [5, 30]), []
    for _ in range(g.between(1, 3)):
        picks = g.constant(np.array(g.between(-3, 2, int(np.prod(edges)))).reshape(edges))
        y = g.node("Gather", projection(g, x, 24) if g.chance(3) else x, picks)
        parts.append(also_output(g, g.choose(y, y, g.node("Neg", y))))
    return projection(g, g.node("Concat", *parts, axis=-1), g.choose(8, 16, 3))


@narrow_move
def excited_block(g, x):
    x = features(g, x, g.choose(1, 2, "A"), 8, *g.choose([23, 24], [600], [5, 5]))
    image = also_output(g, activate(g, mix_channels(g, x, g.choose(8, 16, 12))))
    axes = g.choose(*[list(range(2, x.rank))] * 4, [1], [0, *range(2, x.rank)], [-1])
    gains = g.node("Sigmoid", g.node("ReduceMax", image, axes), rounds=True)
    scaled = also_output(g, g.node("Mul", *g.random.sample([image, gains], 2)))
    return mix_channels(g, scaled, g.choose(8, 8, 16, 5))


@narrow_move
def linear_attention(g, x):
    x = g.named_input(g.choose(1, 2, "A"), g.choose(40, 70, "B"), 8)
    depth = g.choose(8, 16, 5)
    q, k, v = (projection(g, x, width) for width in (depth, depth, g.choose(8, 9, 1)))
    sums = g.node("MatMul", g.node("Transpose", k, perm=[0, 2, 1]), v, rounds=True)
    sums = g.choose(sums, sums, g.node("Transpose", g.node("ReduceSum", k, [1]), perm=[0, 2, 1]))
    y = also_output(g, g.node("MatMul", q, also_output(g, sums), rounds=True))
    return g.choose(y, g.node("MatMul", y, weights(g, y.fixed(-1), 8), rounds=True))
