"""Moves that put a tensor together from parts: assignments, stacks, shifts and summed windows."""

import functools

import numpy as np

from .blocks import also_output, features, narrow_move
from .layers import positions, weights
from .moves import dimension, move, partner
from .oracle import Unfit


def some_places(g, x, axis):
    """A slice of an axis's positions, from a Range or from a table."""
    start, end, step = g.choose(0, 0, 1, 2, -2), g.choose(99, 99, -1, 3), g.choose(1, 1, 1, 2)
    if len({shape[axis] for shape in x.shapes}) == 1 and g.chance(2):
        places = np.arange(x.shapes[0][axis])[start:end:step]
        return g.constant(np.ascontiguousarray(g.choose(places, places, places, places[::-1])))
    return g.node("Slice", positions(g, x, axis), [start], [end], [0], [step])


@move(2, least_rank=1)
def assign_slices(g, x):
    for _ in range(g.between(1, 3)):
        lists = [some_places(g, x, axis) for axis in range(g.between(1, min(x.rank, 2)))]
        if len(lists) == 2:
            lists[0] = g.node("Unsqueeze", lists[0], [1])
            shape = g.node("Shape", g.node("Add", *lists))
            lists = [g.node("Expand", places, shape) for places in lists]
        at = g.node("Concat", *(g.node("Unsqueeze", places, [-1]) for places in lists), axis=-1)
        old = g.node("GatherND", x, at)
        x = also_output(g, g.node("ScatterND", x, at, g.node("Add", old, partner(g, old))))
    return x


@move(most_rank=4)
def stack_parts(g, x):
    axis = g.between(0, x.rank)
    parts = [g.node("Mul", x, g.made_up((), x.dtype)) for _ in range(g.between(3, 6))]
    parts = [g.node("Unsqueeze", also_output(g, part), [axis]) for part in parts]
    return g.node("Concat", *parts, axis=axis)


@move(least_rank=2, most_rank=4)
def shift_rows(g, x):
    """Transformer-XL's, whose rows may be too short for it."""
    lead = g.node("Shape", x, end=-2)
    rows, columns = dimension(g, x, -2), dimension(g, x, -1)
    if any(0 in shape for shape in x.shapes):
        raise Unfit
    padded = g.node("Pad", x, g.choose([1, 0], [0, 1]), None, [-1])
    tall = g.node("Reshape", padded, g.node("Concat", lead, [-1], rows, axis=0))
    cut = g.node("Slice", tall, *g.choose(([1], [9999]), ([0], [-1])), [-2])
    y = g.node("Reshape", cut, g.node("Concat", lead, rows, columns, axis=0))
    return g.node("Slice", y, [0], g.choose(rows, [1], [2], [-1]), [-1])


@narrow_move
def summed_windows(g, x):
    sides = g.choose([6, 7], ["B", 5], [9])
    x = features(g, x, g.choose(1, 2, "A"), g.choose(8, 16, 3), *sides)
    channels, rank = x.fixed(1), x.rank - 2
    groups, strides = g.choose(1, 1, channels), [g.choose(1, 1, 2)] * rank
    filters, terms = channels * g.choose(1, 1, 2), []
    for _ in range(g.between(2, 4)):
        kernel = [g.choose(1, 3, 3, 5) for _ in range(rank)]
        dilation, lean = g.choose(1, 1, 1, 2), g.choose(0, 0, 0, 1)
        reach = [side // 2 * dilation for side in kernel]
        pads = [r + min(lean, r) for r in reach] + [r - min(lean, r) for r in reach]
        w = weights(g, filters, channels // groups, *kernel)
        options = {
            "group": groups,
            "strides": strides,
            "pads": pads,
            "dilations": [dilation] * rank,
        }
        y = g.node("Conv", x, w, g.choose(None, g.made_up(filters)), rounds=True, **options)
        terms.append(also_output(g, y))
    if g.chance(3):
        terms.insert(g.between(0, 2), partner(g, terms[0]))
    return functools.reduce(lambda a, b: also_output(g, g.node("Add", a, b)), terms)
