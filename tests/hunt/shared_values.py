"""Moves that make a value with several readers, one of which may run in its maker's kernel, and
near misses of that."""

import numpy as np

from .blocks import features, narrow_move, projection, same_size
from .layers import activate, affine, convolution
from .moves import move, normalize, partner
from .quantized import quantized_convolution, requantize


def view(g, x):
    """Mostly x itself, or a run of its last axis."""
    kind = g.between(0, 11)
    if kind < 2:
        return g.node("Slice", x, [g.choose(0, 8, 16, 3)], [g.choose(16, 24, 99, -1)], [-1])
    if kind == 2:
        return g.node("Slice", x, [g.between(0, 1)], [99], [g.axis(x)], [g.between(1, 2)])
    if kind == 3:
        return g.node("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))
    return g.node("Flatten", x, axis=g.axis(x)) if kind == 4 else x


def light_reader(g, x):
    x, kind = view(g, x), g.between(0, 4)
    if kind == 0 and x.exact:
        return requantize(g, x)[0]
    if kind == 1:
        return g.node("Cast", g.node("Abs", x), to=g.choose(1, 10))
    if kind == 2:
        return g.node(g.choose("Add", "Mul", "Max"), x, partner(g, x))
    return activate(g, g.node("Neg", x))


def with_readers(g, x):
    """Makes x an output, with a few maps of it or of each other."""
    values = [x]
    for _ in range(g.between(1, 3)):
        values.append(light_reader(g, g.choose(x, *values)))
    g.values += values[:-1]
    g.kept += values
    return values[-1]


@narrow_move
def shared_product(g, x):
    if g.chance(2):
        x = features(g, x, *g.choose(["A"], [2, "B"], [1], [70]), g.choose(8, 13, 32))
        width = g.choose(8, 24, 32, 40, 33)
        return with_readers(g, affine(g, projection(g, x, width), width))
    x = features(g, x, g.choose(1, 2, "A"), g.choose(8, 16), g.choose("B", 1, 5), g.choose(1, 7))
    y = convolution(g, x, g.choose(8, 24, 32, 12), 1, same_size(g, x))
    return with_readers(g, g.node("Transpose", y, perm=[0, 2, 3, 1]))


@narrow_move
def preactivated_layers(g, x):
    """Each layer reads an activation of a sum, which goes on to the next sum as it is."""
    width = g.choose(32, 32, 40, 12)
    x = features(g, x, g.choose(1, 2), width, g.choose("B", 4), g.choose(1, 5))
    for _ in range(g.between(2, 3)):
        y = g.node("Relu", g.node("Add", x, g.made_up((x.fixed(1), 1, 1))))
        # At these widths a CPU takes floats by Winograd's method, whose results are not exact.
        if y.exact and (y.fixed(1) % 16 == 0 or g.chance(2)):
            y = requantize(g, y)[0]
        x = g.node("Add", quantized_convolution(g, y, x.fixed(1)), x)
    return x


@move(least_rank=1, floats=True)
def shared_map(g, x):
    y = g.node(g.choose("Add", "Mul"), x, partner(g, x))
    kind = g.between(0, 3)
    if kind == 0:
        y = g.node("ReduceMax", y, g.axes(y))
    elif kind == 1:
        y = g.node("Softmax", y, axis=g.choose(-1, g.axis(y)), rounds=True)
    return with_readers(g, y)


@move(least_rank=1, floats=True)
def kept_statistics(g, x):
    """A sum before its norm, or a mean before its variance."""
    if g.chance(2):
        first = g.node("Add", x, partner(g, x))
        y = view(g, first)
        y = normalize(g, "LayerNormalization", y, g.made_up(y.fixed(-1)))
    else:
        axes = np.int64(g.axes(x))
        first = g.node(g.choose("ReduceMean", "ReduceMax"), x, axes, rounds=True)
        centred = g.node("Sub", g.choose(x, x, x, partner(g, x)), first)
        name = g.choose("ReduceSumSquare", "ReduceL1", "ReduceMax")
        y = g.node(name, centred, g.choose(axes, axes, axes, g.axes(x)))
    g.values.append(first)
    g.kept.append(first)
    return with_readers(g, y) if g.chance(3) else y
