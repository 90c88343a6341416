"""The cases that build/stress runs. Each function gives a model, and `count` sets of inputs for it.

The first few sets need every variant between them, and hold the largest sizes. Each model has a
weight, `ceiling`, that is never reached, and that is too large for a kernel to hold.
"""

import itertools

import numpy as np

from support import as_model

WIDTH = 72


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


def with_weights(text, **shapes):
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    return as_model(text, constants=weights | {"ceiling": np.full(WIDTH, 1000, np.float32)})


def sizes(first, ranges, count):
    """`first`, and then the rest of the product of the ranges in a mixed order."""
    rest = [size for size in itertools.product(*ranges) if size not in first]
    order = np.random.default_rng(0).permutation(len(rest))
    assert count <= len(first) + len(rest)
    return (first + [rest[i] for i in order])[:count]


def small(count):
    """Few kernels, since the twin is slow to compile them."""
    text = f"""g (float[A, B, 8] x, float[C, D, 8] z) => (float[?, ?, {WIDTH}] y) {{
        sum = Add(x, z)
        product = MatMul(sum, weights)
        y = Min(product, ceiling)
    }}"""
    chosen = sizes([(4, 64, 4), (4, 64, 1)], [range(1, 5), range(1, 65), [0, 1]], count)
    sets = [{"x": normal(a, b, 8), "z": normal(c or a, b, 8)} for a, b, c in chosen]
    return with_weights(text, weights=(8, WIDTH)), sets


def layers(count):
    """A convolution, attention and a linear layer, which a GPU replays as one graph."""
    text = f"""g (float[N, 8, H, W] image, float[M, 1, 16] style) => (float[N, {WIDTH}] y)
        <int64[3] flat = {{0, 16, -1}}, int64[1] second = {{1}}> {{
        convolved = Conv<pads = [1, 1, 1, 1]>(image, filters)
        active = Relu(convolved)
        keys = Reshape(active, flat)
        values = Transpose<perm = [0, 2, 1]>(keys)
        queries = Add(values, style)
        scores = MatMul(queries, keys)
        shares = Softmax(scores)
        attended = MatMul(shares, values)
        pooled = ReduceMean<keepdims = 0>(attended, second)
        product = MatMul(pooled, weights)
        y = Min(product, ceiling)
    }}"""
    largest = (8, 8, 8) if count <= 1000 else (10, 10, 12)  # the interpreters are slow on these
    ranges = [*(range(1, most + 1) for most in largest), [0, 1]]
    chosen = sizes([(*largest, 0), (*largest, 1)], ranges, count)
    sets = [{"image": normal(n, 8, h, w), "style": normal(m or n, 1, 16)} for n, h, w, m in chosen]
    return with_weights(text, filters=(16, 8, 3, 3), weights=(16, WIDTH)), sets


def control(count):
    """A loop, a branch, a sequence, a sort, and sizes and a rank that the data decides."""
    text = """g (float[N] x, int64 trips) => (seq(float[?]) pieces, float[?] top, int64[?] shape)
        <float none = {0}, bool yes = {1}, int64 two = {2}> {
        limit = ReduceMax<keepdims = 0>(ceiling)
        bounded = Min(x, limit)
        positive = Greater(bounded, none)
        kept = Compress(bounded, positive)
        empty = SequenceEmpty()
        grown, pieces = Loop(trips, yes, kept, empty) <body = step (
            int64 i, bool on, float[?] row, seq(float[?]) list
        ) => (bool again, float[?] next, seq(float[?]) longer) {
            again = Identity(on)
            early = Less(i, two)
            next = If(early) <
                then_branch = a () => (float[?] joined) { joined = Concat<axis = 0>(row, x) },
                else_branch = b () => (float[?] negated) { negated = Neg(row) }>
            longer = SequenceInsert(list, next)
        }>
        length = Shape(grown)
        top, places = TopK(grown, length)
        squeezed = Squeeze(kept)
        shape = Shape(squeezed)
    }"""
    chosen = sizes([(200, 5), (1, 1), (2, 2)], [range(1, 201), range(1, 6)], count)
    sets = [{"x": normal(n), "trips": np.array(trips)} for n, trips in chosen]
    for inputs in sets[1:3]:
        inputs["x"] = np.abs(inputs["x"])
    return with_weights(text), sets


def text(count):
    """Strings, which are made and kept on the host."""
    source = r"""g (string[N] words, int64[M] numbers)
        => (string[?, ?] parts, bool[?] even, float[?] bounded) {
        digits = Cast<to = 8>(numbers)
        joined = StringConcat(words, digits)
        parts, counts = StringSplit(joined)
        even = RegexFullMatch<pattern = ".*[02468]">(joined)
        parsed = Cast<to = 1>(digits)
        limit = ReduceMax<keepdims = 0>(ceiling)
        bounded = Min(parsed, limit)
    }"""
    chosen = sizes([(300, 0), (300, 1)], [range(1, 301), [0, 1]], count)
    sets = [
        {
            "words": np.array(["é " * (i % 4) + "x" for i in range(n)], object),
            "numbers": np.arange(m or n),
        }
        for n, m in chosen
    ]
    return with_weights(source), sets
