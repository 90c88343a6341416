"""Moves that make whole blocks of 16-bit networks, which a GPU's passes join or read in place, and
near misses of them."""

import functools

import numpy as np

from .graphs import FLOAT16
from .layers import activate, convolution, weights
from .moves import dimension, move, partner, window
from .oracle import Unfit


def narrow_move(function):
    """Its new inputs and weights are float16, unless the build lowers the precision."""

    @functools.wraps(function)
    def narrowed(g, x):
        g.real = g.real if g.half else FLOAT16
        return function(g, x)

    return move(floats=True)(narrowed)


def also_output(g, x):
    """Now and then, something beyond the block reads a value inside it."""
    if g.chance(12):
        g.values.append(g.node("Neg", x) if g.chance(2) else x)
    return x


def features(g, x, *sizes):
    """x, if it has as many axes and a fixed count of channels; else a new input."""
    fits = x.rank == len(sizes) and x.dtype == g.real and len({s[1] for s in x.shapes}) == 1
    x = x if fits and g.chance(2) else g.named_input(*sizes)
    if max(array.size for array in x.arrays) > 12000:
        raise Unfit
    return x


def projection(g, x, width):
    y = g.node("MatMul", x, weights(g, x.fixed(-1), width), rounds=True)
    return also_output(g, g.node("Add", y, g.made_up(width)) if g.chance(2) else y)


@narrow_move
def gated_unit(g, x):
    x = features(g, x, *g.choose(["A"], [2, "B"], [1], [70]), g.choose(8, 13, 32))
    width, spelling = g.choose(8, 8, 16, 40, 12), g.choose("apart", "halves", "pairs")
    if spelling == "apart":
        factors = [projection(g, x, width), projection(g, g.choose(x, x, g.node("Neg", x)), width)]
    elif spelling == "halves":
        factors = g.node("Split", projection(g, x, 2 * width), axis=-1, num_outputs=2, outputs=2)
    else:
        both = projection(g, x, 2 * width)
        factors = [g.node("Slice", both, [first], [2 * width], [-1], [2]) for first in (0, 1)]
    gate, other = g.random.sample(factors, 2)
    if g.chance(8):
        gate = g.node("Slice", gate, [-1], [-1000], [g.choose(0, -1)], [-1])
    if g.chance(8):
        other = g.node("Add", other, partner(g, other))
    silu = g.node("Mul", gate, g.node("Sigmoid", gate, rounds=True))
    y = g.node("Mul", also_output(g, g.choose(silu, activate(g, gate))), other)
    return projection(g, y, g.choose(8, 11)) if g.chance(2) else y


def same_size(g, x):
    kernel = [g.choose(1, 3, 3)] * (x.rank - 2)
    return {"kernel_shape": kernel, "pads": [side // 2 for side in kernel * 2]}


@narrow_move
def volume(g, x):
    sides = g.choose("B", 1, 3, 4), g.choose("C", 1, 3), g.choose(2, 4)
    x = features(g, x, g.choose(1, 2, "A"), g.choose(32, 32, 40, 36, 8), *sides)
    for _ in range(g.between(1, 2)):
        options = g.choose(same_size(g, x), window(g, x))
        x = also_output(g, convolution(g, x, g.choose(32, 8, 6), g.choose(*[1] * 5, 2), options))
    return x


def border(g, x):
    """Mostly zeros around the image: fixed, or as many as make a side a multiple."""
    axes = list(range(g.choose(2, 2, 2, 2, 1), x.rank))
    before, after = (g.between(g.choose(0, 0, 0, -1), g.choose(1, 2, 4), len(axes)) for _ in "ab")
    if g.chance(3):
        sides = g.node("Concat", *(dimension(g, x, axis) for axis in axes), axis=0)
        missing = g.node("Mod", g.node("Neg", sides), [g.choose(2, 4, 16)])
        before, after = g.choose((before, missing), (before, missing), (missing, after))
    pads = g.node("Concat", before, after, axis=0)
    mode = g.choose(*["constant"] * 9, "edge")
    return g.node("Pad", x, pads, g.number(g.choose(*[0] * 9, 1)), axes, mode=mode)


@narrow_move
def padded_convolution(g, x):
    sides = g.choose(["B", "C"], ["B", 6], [1, 9], [7, 8], ["B"], [3, 2, 4])
    x = features(g, x, g.choose(1, 2, "A"), g.choose(3, 8, 16), *sides)
    x = g.choose(x, x, g.node("Abs", x), g.node("Slice", x, [1], [99], [-1], [g.between(1, 2)]))
    for _ in range(g.choose(1, 1, 2)):
        x = also_output(g, border(g, x))
    if g.chance(8):
        x = g.node("Transpose", x, perm=[0, 1, *reversed(range(2, x.rank))])
    filters, groups = g.choose((8, 1), (5, 1), [x.fixed(1)] * 2)
    return convolution(g, x, filters, groups, window(g, x))


@narrow_move
def sampled_heads(g, x):
    """Deformable attention: each head samples its own channels of a projection."""
    heads, width, sides = g.between(1, 2), g.choose(16, 24, 17), g.between(1, 4, 2)
    x = g.named_input(g.choose(1, 2, "A"), sides[0] * sides[1], 8)
    x = g.node("Reshape", projection(g, x, heads * width), [0, *sides, heads, width])
    x = g.node("Reshape", g.node("Transpose", x, perm=[0, 3, 4, 1, 2]), [-1, width, *sides])
    x = g.choose(x, x, g.node("Relu", x), g.node("Slice", x, [-1], [-99], [g.axis(x)], [-1]))
    grid = g.node("Mul", g.input([(len(a), 3, 2, 2) for a in x.arrays]), g.number(0.4375))
    y = also_output(g, g.node("GridSample", x, grid, rounds=True))
    return g.choose(y, g.node("ReduceSum", y, [-1]))


def between_products(g, x):
    kind = g.between(0, 7)
    if kind == 0:
        return g.node("MaxPool", x, **same_size(g, x))
    if kind == 1:
        return g.node("Mul", x, g.node("Sigmoid", g.node("GlobalAveragePool", x), rounds=True))
    if kind == 2:
        return g.node("Softmax", x, axis=g.axis(x), rounds=True)
    if kind == 3:
        return g.node("Slice", x, [g.between(0, 1)], [g.choose(-1, 99)], [g.between(1, 3)])
    if kind == 4:
        return g.node("Concat", x, g.node("Abs", x), axis=g.between(1, 3))
    return x


@narrow_move
def ragged_chain(g, x):
    x = features(
        g, x, g.choose(1, 2, "A"), g.choose(8, 16, 19), g.choose("B", 1, 5), g.choose(1, 4)
    )
    for _ in range(g.between(2, 3)):
        channels = x.fixed(1)
        if not channels:
            raise Unfit
        filters, groups = g.choose(*[(g.choose(1, 3, 12, 19, 21, channels), 1)] * 3, [channels] * 2)
        x = convolution(g, x, filters, groups, g.choose(same_size(g, x), window(g, x)))
        x = between_products(g, also_output(g, x))
    return x


@narrow_move
def dense_block(g, x):
    sides = g.choose([8, 8], ["B", 9], [5, 13], [4, 4, 4], [70])
    x = features(g, x, g.choose(1, 1, 2), g.choose(32, 32, 8), *sides)
    parts = [x] if g.chance(4) else []
    for _ in range(g.between(2, 3)):
        joined = g.node("Concat", *g.random.sample(parts, len(parts)), axis=1) if parts else x
        joined = g.node("Relu", joined) if g.chance(8) else also_output(g, joined)
        options = same_size(g, x) if len(parts) < 2 or g.chance(2) else window(g, x)
        y = convolution(g, joined, g.choose(32, 32, 32, 64, 24, 5), 1, options)
        if [s[2:] for s in y.shapes] != [s[2:] for s in x.shapes]:
            break
        parts.append(also_output(g, y))
    return y


def addend(g, x, filters, stride):
    """A projection of x, or of something made from it."""
    for _ in range(g.between(0, 3)):
        x = also_output(g, convolution(g, x, g.choose(8, 16, 72, 12), 1, same_size(g, x)))
    if g.chance(6):
        x = g.node("Concat", x, g.node("Abs", x), axis=1)
    ones = [1] * (x.rank - 2)
    y = g.node("Conv", x, weights(g, filters, x.fixed(1), *ones), strides=stride, rounds=True)
    for operator in "Mul", "Add":
        if g.chance(3):
            y = g.node(operator, y, g.made_up([filters, *ones]))
    return also_output(g, y)


@narrow_move
def summed_branches(g, x):
    sides = g.choose([16, 16], ["B", 20], [5, 13], [130])
    x = features(g, x, g.choose(1, 1, 2), g.choose(8, 16, 12), *sides)
    filters, stride = g.choose(8, 24, 5), [g.choose(1, 1, 2) for _ in sides]
    terms = [addend(g, x, filters, stride) for _ in range(g.between(2, 4))]
    if g.chance(3):
        terms.append(g.choose(g.random.choice(terms), partner(g, terms[0])))
    g.random.shuffle(terms)
    if g.chance(4):
        return g.node("Sum", *terms)
    return functools.reduce(lambda a, b: also_output(g, g.node("Add", a, b)), terms)


@move(2)
def independent_maps(g, x):
    """Each is an output, so that it has a step of its own."""
    for _ in range(g.between(2, 5)):
        y = g.choose(x, g.named_input(*(g.choose(*"ABC", 3, 40) for _ in range(g.between(1, 3)))))
        kind = g.between(0, 4) if y.rank and y.dtype.kind == "f" else 0
        if kind == 1:
            y = g.node("Softmax", y, axis=g.axis(y), rounds=True)
        elif kind == 2:
            y = g.node("Add", g.node("ReduceSum", y, g.axes(y)), partner(g, y))
        elif kind == 3:
            y = g.node("Transpose", y, perm=g.random.sample(range(y.rank), y.rank))
        y = g.node("Less", y, np.ones((), y.dtype), steps=True) if kind == 4 else g.node("Abs", y)
        g.values.append(y)
    return y
