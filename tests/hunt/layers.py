"""Moves that make what the passes look for, in several spellings, and near misses of it."""

import numpy as np

from .moves import dimension, mirrored, move, partner, window
from .oracle import Unfit


def weights(g, *shape):
    """Small enough that a product is about as large as its input."""
    return g.made_up(shape) / g.number(2 ** round(np.log2(4 * max(shape[0], 1)) / 2))


def affine(g, y, shape):
    """Gains and shifts for each column, which can join the weights; or for something else."""
    for _ in range(g.between(0, 3)):
        other = g.choose(*[g.made_up(shape)] * 4, g.made_up(()), partner(g, y))
        y = g.node(g.choose("Add", "Add", "Mul", "Mul", "Sub"), *g.random.sample([y, other], 2))
    return y


def activate(g, y):
    name = g.choose("Identity", "Relu", "Relu", "Gelu", "HardSwish", "Sigmoid")
    return g.node(name, y, rounds=name not in ("Identity", "Relu"))


@move(3, least_rank=1, floats=True)
def dense(g, x):
    width = g.choose(x.fixed(-1), 1, 5, 8, 24, 64)
    y = g.node("MatMul", x, g.made_up((x.fixed(-1), width)))
    y = activate(g, affine(g, y, width))
    return g.node("Add", y, x) if width == x.fixed(-1) and g.chance(2) else y


@move(2, least_rank=1, floats=True)
def siblings(g, x):
    parts = []
    for _ in range(g.between(2, 3)):
        width = g.choose(8, 8, 16, 24, 5)
        y = g.node("MatMul", x, g.made_up((x.fixed(-1), width)))
        parts.append(g.node("Add", y, g.made_up(width)) if g.chance(2) else y)
    return g.node("Concat", *parts, axis=-1)


# ---- Attention ----


def positions(g, x, axis):
    return g.node("Range", 0, g.node("Gather", g.node("Shape", x), axis), 1)


def distances(g, scores):
    queries = g.node("Unsqueeze", positions(g, scores, -2), [1])
    return g.node("Sub", positions(g, scores, -1), queries)


def with_mask(g, scores):
    """The scores, and whether a whole row may be -infinity."""
    kind = g.choose("none", "none", "bias", "causal", "causal", "given")
    if kind == "none":
        return scores, False
    if kind == "bias":
        return g.node("Add", scores, partner(g, scores)), False
    if kind == "causal":
        kept, low = g.node("LessOrEqual", distances(g, scores), g.between(0, 1)), -1e4
    else:
        first = g.choose(-1, -2, 0)
        kept, low = (
            g.node("Less", g.input([s[first:] for s in scores.shapes]), g.number(2)),
            -np.inf,
        )
    low = g.number(g.choose(low, -np.inf))
    if g.chance(2):
        return g.node("Where", kept, scores, low, masked=True), kind == "given"
    mask = g.node("Where", kept, g.number(0), low, masked=True)
    return g.node("Add", scores, mask, masked=True), kind == "given"


def with_relative_positions(g, scores, q):
    reach = g.choose(2, 5)
    table = g.node("MatMul", q, weights(g, q.fixed(-1), 2 * reach + 1))
    index = distances(g, scores)
    if g.chance(4):
        index = g.node("Add", index, positions(g, scores, -1))
    index = g.node("Add", g.node("Clip", index, -reach, reach), reach)
    index = g.node("Expand", index, g.node("Shape", scores))
    return g.node("Add", scores, g.node("GatherElements", table, index, axis=-1))


def soften(g, scores, may_be_empty):
    loose = {"masked": True, "rounds": True}
    if g.chance(2):
        y = g.node("Softmax", scores, axis=g.choose(*[-1] * 7, -2), **loose)
    else:
        top = g.node("ReduceMax", scores, [g.choose(*[-1] * 7, -2)], masked=True)
        powers = g.node("Exp", g.node("Sub", scores, top, masked=True), **loose)
        total = g.node("ReduceSum", powers, [g.choose(*[-1] * 7, -2)], masked=True)
        total = g.node("Add", total, g.number(1), masked=True) if g.chance(8) else total
        y = g.node("Div", powers, total, **loose)
    if may_be_empty or g.chance(4):
        y = g.node("Where", g.node("IsNaN", y), g.number(g.choose(0, 0, 0, 1)), y)
    return g.node("Mul", y, partner(g, y)) if g.chance(10) else y


def attend(g, q, k, v):
    place = g.choose("scores", "scores", "operands", "divisor", "capped")
    if place == "operands":
        q, k = (g.node("Mul", x, g.number(0.25)) for x in (q, k))
    scores = g.node("MatMul", q, mirrored(g, k))
    if g.chance(6):
        scores = with_relative_positions(g, scores, q)
    if place == "divisor":
        scores = g.node("Div", scores, g.number(g.choose(12, -16)), rounds=True)
    elif place != "operands":
        scores = g.node("Mul", scores, g.number(0.0625))
    if place == "capped":
        scores = g.node("Mul", g.node("Tanh", scores, rounds=True), g.number(3))
    return g.node("MatMul", soften(g, *with_mask(g, scores)), v)


@move(3, least_rank=2, floats=True)
def attention(g, x):
    lengths = g.symbols[g.choose(*"ABC")]
    shapes = [(*s[:-2], n, s[-1]) for s, n in zip(x.shapes, lengths, strict=True)]
    return attend(g, x, *g.choose((x, x), (g.input(shapes), g.input(shapes))))


def tokens(g, x):
    """x, if it can be taken for a batch of sequences; else a new one."""
    if x.rank == 3 and len({shape[-1] for shape in x.shapes}) == 1:
        return x
    return g.named_input(g.choose(1, 2, "A"), g.choose("B", "B", "C", 32), g.choose(4, 8, 16))


@move(3, floats=True)
def attention_with_heads(g, x):
    x = tokens(g, x)
    width, key_heads, sharing = g.choose(4, 8, 8, 16, 24), g.between(1, 2), g.choose(1, 1, 2)

    def project(heads):
        y = g.node("MatMul", x, weights(g, x.fixed(-1), heads * width))
        y = g.node("Add", y, g.made_up(heads * width)) if g.chance(2) else y
        return g.node("Transpose", g.node("Reshape", y, [0, 0, heads, width]), perm=[0, 2, 1, 3])

    def repeat(y):
        y = g.node("Expand", g.node("Unsqueeze", y, [2]), [1, 1, sharing, 1, 1])
        sizes = g.node("Concat", [0, key_heads * sharing], dimension(g, y, 3), [width], axis=0)
        return g.node("Reshape", y, sizes)

    q, k, v = project(key_heads * sharing), project(key_heads), project(key_heads)
    if g.chance(4):
        shapes = [(*s[:2], n, width) for s, n in zip(k.shapes, g.symbols["C"], strict=True)]
        k, v = (g.node("Concat", g.input(shapes), y, axis=2) for y in (k, v))
    if g.chance(4):
        y = g.node("Attention", q, k, v, is_causal=int(k.shapes == q.shapes), rounds=True)
    else:
        y = attend(g, q, repeat(k), repeat(v))
    y = g.node("Transpose", y, perm=[0, 2, 1, 3])
    return g.node("Reshape", y, [0, 0, key_heads * sharing * width])


@move(floats=True)
def recurrent(g, x):
    x, width, ways = tokens(g, x), g.choose(3, 8), g.between(1, 2)
    name, gates = g.choose(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    w, r = (g.made_up((ways, gates * width, n)) / 8 for n in (x.fixed(-1), width))
    bias = g.choose(None, g.made_up((ways, 2 * gates * width)) / 4)
    direction = "bidirectional" if ways == 2 else g.choose("forward", "reverse")
    options = {"hidden_size": width, "direction": direction, "outputs": 2, "rounds": True}
    if 0 in np.ravel(x.shapes):
        raise Unfit  # ONNX Runtime aborts
    return g.choose(*g.node(name, x, w, r, bias, **options))


# ---- Convolutions ----


def image(g, x, *channels):
    if x.rank == 4 and len({shape[1] for shape in x.shapes}) == 1 and g.chance(2):
        return x
    sides = [g.choose("B", "C", 5, 8, 14) for _ in range(2)]
    x = g.named_input(g.choose(1, 1, 2), g.choose(*channels), *sides)
    if max(array.size for array in x.arrays) > 8000:
        raise Unfit
    return x


def convolution(g, x, filters, groups, options):
    shape = (filters, x.fixed(1) // groups, *options["kernel_shape"])
    kernel = weights(g, int(np.prod(shape[1:])), filters).T.reshape(shape)
    bias = g.choose(None, g.made_up(filters))
    y = g.node("Conv", x, kernel, bias, group=groups, rounds=True, **options)
    if g.chance(3):
        gain, shift, mean = (g.made_up(filters) for _ in range(3))
        y = g.node("BatchNormalization", y, gain, shift, mean, np.abs(mean) + 1, rounds=True)
    y = activate(g, affine(g, y, (filters, 1, 1)))
    return g.node("Add", y, x) if y.shapes == x.shapes and g.chance(2) else y


@move(3, floats=True)
def depthwise(g, x):
    x, side, stride = image(g, x, 3, 8, 16, 20, 40), g.choose(3, 3, 5, 7), g.choose(1, 1, 2)
    square = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4, "strides": [stride] * 2}
    channels = x.fixed(1)
    return convolution(
        g, x, channels * g.choose(1, 1, 1, 2), channels, g.choose(square, window(g, x))
    )


@move(3, floats=True)
def convolution_block(g, x):
    x, side = image(g, x, 1, 3, 8, 12, 16), g.between(1, 4)
    groups = g.choose(*(n for n in (1, 1, 2, 4) if x.fixed(1) % n == 0))
    patches = {"kernel_shape": [side] * 2, "strides": [side] * 2}
    options = g.choose(patches, window(g, x), window(g, x))
    return convolution(g, x, groups * g.choose(2, 3, 4, 8), groups, options)


@move(floats=True)
def wide_convolution(g, x):
    """Large enough for Winograd's method. It is slow on the reference, so it is rare."""
    if not g.chance(4):
        raise Unfit
    shapes = [(1, 32, g.between(9, 13), g.between(13, 15)), (1, 32, 3, 5), (2, 32, 4, 3)]
    options = {"kernel_shape": [3, 3], "pads": g.choose([1] * 4, [1] * 4, g.between(0, 1, 4))}
    return convolution(g, g.input(shapes), g.choose(32, 35), 1, options)
