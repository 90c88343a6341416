"""Moves that put other moves inside an If, a Loop or a Scan."""

import numpy as np
from onnx import helper

from .graphs import DATA_SETS, needed_for
from .moves import MOVES, dimension, move
from .oracle import Unfit, port


def wander(g, x, accepts=lambda y: True):
    """A few moves on from x, each of which gives something acceptable."""
    count = g.between(1, 2)
    for _ in range(8):
        try:
            y = g.apply(g.random.choice(MOVES), x)
        except Unfit:
            continue
        if accepts(y):
            x, count = y, count - 1
        if not count:
            break
    return x


def subgraph(g, parameters, make):
    """A graph of the nodes that `make` adds, and the values that it returns."""
    outer, g.nodes, known = g.nodes, [], len(g.values)
    try:
        results = [g.node("Identity", y) for y in make()]
        nodes = needed_for(g.nodes, results)[0]
    finally:
        g.nodes = outer
        del g.values[known:]
    inputs = [port(x.name, x.dtype, None if x.rank else []) for x in parameters]
    outputs = [port(y.name, y.dtype, [None] * y.rank) for y in results]
    return helper.make_graph(nodes, g.name("body"), inputs, outputs), results


def rounding(values):
    return {"rounds": not all(y.exact for y in values), "error": max(y.error for y in values)}


def parameter(g, like):
    x = g.value("parameter", like.arrays)
    x.shadows, x.error = like.shadows, like.error
    return x


def bounded(g, y):
    """Keeps every iteration's values in the range that the first one's were tried in."""
    return g.node("Clip", y, np.asarray(-3, y.dtype), np.asarray(3, y.dtype))


def next_state(g, state):
    def suits(y):
        return (y.shapes, y.dtype) == (state.shapes, state.dtype) and y.exact == state.exact

    return bounded(g, wander(g, state, suits))


def question(g, x):
    if x.rank and (g.chance(2) or not x.exact):
        return g.node("Less", dimension(g, x, g.axis(x)), [g.between(2, 5)])
    total = g.node("ReduceSum", x, keepdims=0)
    return g.node("Less", total, np.asarray(g.between(-1, 1), x.dtype), steps=True)


def require_rows(x, axis):
    """Not too many, and no empty ones: those can crash ONNX Runtime's loops."""
    if any(shape[axis] > 40 or 0 in shape for shape in x.shapes):
        raise Unfit


@move(3)
def branch(g, x):
    def make():
        return [g.node("CastLike", y := wander(g, x), x, steps=y.dtype.kind != x.dtype.kind)]

    (then, a), (otherwise, b) = subgraph(g, [], make), subgraph(g, [], make)
    options = {"then_branch": then, "else_branch": otherwise} | rounding(a + b)
    return g.node("If", question(g, x), **options)


@move(3, least_rank=1)
def loop(g, x):
    require_rows(x, 0)
    start = bounded(g, x)
    number = g.value("iteration", [np.asarray(0)] * DATA_SETS)
    going, state = g.value("going", [np.asarray(True)] * DATA_SETS), parameter(g, start)
    by_rows = g.chance(2)

    def make():
        if by_rows:
            return going, state, wander(g, g.node("Gather", start, number))
        counted = g.node("Add", state, g.node("CastLike", number, state))
        after = next_state(g, g.choose(state, bounded(g, counted)))
        if g.chance(4):
            return g.node("Squeeze", question(g, after)), after, after
        return going, after, g.node("ReduceSum", after, g.axes(after))

    body, results = subgraph(g, [number, going, state], make)
    rows = g.node("Gather", g.node("Shape", x), 0)
    trips = rows if by_rows else g.choose(1, 2, 3, g.node("Min", rows, 4))
    last, stacked = g.node("Loop", trips, True, start, body=body, outputs=2, **rounding(results))
    return stacked if by_rows else g.choose(last, stacked)


@move(2, least_rank=2)
def scan(g, x):
    x, axis = bounded(g, x), g.between(0, x.rank - 1)
    require_rows(x, axis)
    start = g.node("Gather", x, 0, axis=axis)
    state, element = parameter(g, start), parameter(g, start)

    def make():
        after = bounded(g, g.node(g.choose("Add", "Max", "Sub"), state, element))
        after = next_state(g, after) if x.exact else after
        return after, wander(g, g.choose(after, element))

    body, results = subgraph(g, [state, element], make)
    options = {f"scan_{end}_directions": [g.between(0, 1)] for end in ("input", "output")}
    options |= {"body": body, "num_scan_inputs": 1, "scan_input_axes": [axis]}
    return g.choose(*g.node("Scan", start, x, outputs=2, **options, **rounding(results)))
