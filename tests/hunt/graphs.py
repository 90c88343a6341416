"""A random graph at symbolic sizes, with ONNX Runtime's value for each tensor.

A graph grows a node at a time. ONNX Runtime runs each node on every data set, and one that it
refuses is dropped. The inputs are small whole numbers, and only values that are still exact may
meet a step such as a comparison, so that rounding never decides a result.

A value that is not exact has a shadow: the same computation, with noise the size of a rounding
error added at each node. How far the shadow strays is how far a right answer may.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from .oracle import Unfit, as_model, port, run_node

DATA_SETS = 3
MOST_ELEMENTS = 70000
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ["float16", "float32", "float64"])
MASKED = 5000  # a score of this size or more stands for a key that is left out
NOISE = np.random.default_rng(0).uniform(-1, 1, 2 * MOST_ELEMENTS).astype(FLOAT32)

LENGTHS = [
    *[[1, 2, 3, 4, 5, 7], [1, 2, 3, 6, 8, 9, 16, 17], [1, 2, 4, 33, 70, 130]] * 2,
    [1, 2, 15, 31, 32, 64, 65, 257],
    [0, 0, 1, 2, 3, 5],
]


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each data set
    shadows: list | None = None
    error: float = 0  # the shadows' greatest distance

    @property
    def exact(self):
        return self.shadows is None

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shapes(self):
        return [array.shape for array in self.arrays]

    def fixed(self, axis):
        """The size of a dimension that is the same in every data set."""
        sizes = {array.shape[axis] for array in self.arrays}
        if len(sizes) > 1:
            raise Unfit
        return sizes.pop()


def largest(arrays, masked=False):
    sizes = np.abs(np.concatenate(list(arrays), None), dtype=float)
    return float((sizes[sizes < MASKED] if masked else sizes).max(initial=0))


def reads(node):
    """The names that a node reads, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in (a.g for a in node.attribute if a.HasField("g")):
        own = {p.name for p in graph.input} | {name for n in graph.node for name in n.output}
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return names


def needed_for(nodes, values):
    """The nodes that the values are computed by, and the names of all that those read."""
    needed, kept = {value.name for value in values}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1], needed


class Graph:
    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.values = [], []
        self.kept = []  # values that are outputs even if others are made from them
        self.named, self.inputs, self.constants = {}, {}, {}
        self.names = 0
        self.real = FLOAT32  # the type of new inputs and weights
        self.half = self.chance(5)  # whether it is to be built with precision fp16
        lengths = self.choose(*LENGTHS)
        self.symbols = {name: self.random.choices(lengths, k=DATA_SETS) for name in "ABC"}
        self.has_empties = 0 in lengths
        # Tenon takes a model that only empty inputs can satisfy for a mistake.
        for sizes in self.symbols.values():
            sizes[1] = sizes[1] or 2

    # ---- Chance ----

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, one_in):
        return self.random.randrange(one_in) == 0

    def between(self, low, high, count=None):
        if count is None:
            return self.random.randint(low, high)
        return [self.random.randint(low, high) for _ in range(count)]

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def axes(self, x):
        return self.random.sample(range(x.rank), self.between(1, x.rank))

    def made_up(self, shape, dtype=None):
        return np.asarray(self.numbers.integers(-3, 4, shape)).astype(dtype or self.real)

    # ---- Values ----

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def value(self, stem, arrays):
        value = Value(self.name(stem), list(arrays))
        self.named[value.name] = value
        return value

    def number(self, number):
        return np.asarray(number, self.real)

    def constant(self, array):
        value = self.value("constant", [np.asarray(array)] * DATA_SETS)
        self.constants[value.name] = value.arrays[0]
        return value

    def input(self, shapes, dtype=None, names=None):
        """A new input, with a shape for each data set."""
        if max(math.prod(shape) for shape in shapes) > MOST_ELEMENTS:
            raise Unfit
        value = self.value("input", [self.made_up(shape, dtype) for shape in shapes])
        sizes = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
        self.inputs[value.name] = names or sizes
        return value

    def named_input(self, *names, dtype=None):
        """A new input whose dimensions are numbers, or the symbols A, B and C."""
        sizes = [self.symbols.get(name, [name] * DATA_SETS) for name in names]
        return self.input(list(zip(*sizes, strict=True)), dtype, names)

    def new_input(self):
        rank = self.choose(1, 2, 3, 3, 4, 4, 5)
        dtype = self.choose(*[FLOAT32] * 8, FLOAT16, FLOAT64, np.int32, np.int64)
        sizes = [self.choose(*"ABC", 1, 2, 3, 4, 8, 32) for _ in range(rank)]
        return self.named_input(*sizes, dtype=dtype)

    # ---- Rounding ----

    def is_narrow(self, x):
        return self.half or x.dtype == FLOAT16

    def _rounding(self, x):
        """A float32's is generous, since long sums and Winograd's method lose several bits."""
        return 2.0**-10 if self.is_narrow(x) else 2.0**-18

    def _noise(self, like):
        start = self.random.randrange(MOST_ELEMENTS)
        return NOISE[start : start + like.size].reshape(like.shape)

    def blur(self, x, shadows, masked=False, error=0):
        """Makes x inexact."""
        size = largest(x.arrays, masked)
        error += self._rounding(x) * size
        x.shadows = [np.asarray(a + error * self._noise(a), a.dtype) for a in shadows]
        if masked:
            return
        x.error = max(largest(a - b for a, b in zip(x.arrays, x.shadows, strict=True)), error)
        if not size <= 300 or not x.error <= 0.02 * max(size, 1):
            raise Unfit

    def _shadow_of(self, x):
        if x.exact:
            return x.arrays
        return [
            np.asarray(a * (1 + self._rounding(x) * self._noise(a)), a.dtype) for a in x.shadows
        ]

    # ---- Nodes ----

    def _evaluate(self, node, arrays_of):
        """For each output, its arrays. Plain names let like nodes share a session."""
        plain = type(node)()
        plain.CopyFrom(node)
        plain.input[:] = [name and f"x{i}" for i, name in enumerate(node.input)]
        plain.output[:] = [f"y{i}" for i in range(len(node.output))]
        sources = {name: name for name in reads(node)[sum(map(bool, node.input)) :]}
        sources |= {new: old for new, old in zip(plain.input, node.input, strict=True) if old}
        arrays = {name: arrays_of(self.named[source]) for name, source in sources.items()}
        feeds = [{name: each[i] for name, each in arrays.items()} for i in range(DATA_SETS)]
        return list(zip(*run_node(plain, feeds), strict=True))

    def node(
        self,
        operator,
        *operands,
        outputs=1,
        rounds=False,
        steps=False,
        masked=False,
        error=0,
        **attributes,
    ):
        """An operand that is no Value or None becomes a constant.

        rounds: its result is inexact even where it looks whole. steps: it needs exact operands.
        masked: it may hold huge values, infinities and NaN. error: what arises inside it.
        """
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [x.name if x else "" for x in operands]
        node = helper.make_node(operator, names, ["y"] * outputs, **attributes)
        exact = all(self.named[name].exact for name in reads(node))
        if steps and not exact:
            raise Unfit
        results = [self.value(operator, a) for a in self._evaluate(node, lambda x: x.arrays)]
        shadows = None
        for i, y in enumerate(results):
            node.output[i] = y.name
            if not all(a.size <= MOST_ELEMENTS and a.ndim == y.rank <= 6 for a in y.arrays):
                raise Unfit
            real = y.dtype.kind == "f"
            if real and (rounds or not exact or any((a != np.rint(a)).any() for a in y.arrays)):
                shadows = shadows or (None if exact else self._evaluate(node, self._shadow_of))
                self.blur(y, shadows[i] if shadows else y.arrays, masked, error)
            elif not largest(y.arrays, masked) <= (2048 if real and self.is_narrow(y) else 1e5):
                raise Unfit
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def apply(self, move, x):
        real = self.real
        try:
            self.real = x.dtype if x.dtype.kind == "f" else FLOAT32
            y = move(self, x)
        finally:
            self.real = real
        filled = [array.size > 0 for array in y.arrays]
        if not (any(filled) if self.has_empties else all(filled)):
            raise Unfit
        return y

    def grow(self, moves, count):
        for _ in range(count * 20):
            if len(self.values) >= count:
                break
            try:
                fresh = not self.values or self.chance(20)
                recent = self.values[-self.choose(1, 1, 1, 2, 4, count) :]
                x = self.new_input() if fresh else self.random.choice(recent)
                with np.errstate(all="ignore"):
                    made = self.apply(self.random.choice(moves), x)
            except Unfit:
                continue
            if made.name not in self.inputs and made not in self.values:
                self.values.append(made)

    def finish(self):
        """The model, its inputs for each data set, and its outputs: a few values, and every one
        that no other is made from."""
        outputs = []
        for value in reversed(self.values):
            is_end = value.name not in needed_for(self.nodes, outputs)[1]
            if value not in outputs and (is_end or value in self.kept or self.chance(10)):
                outputs.insert(0, value)
        nodes, needed = needed_for(self.nodes, outputs)
        inputs = [self.named[name] for name in self.inputs if name in needed]
        graph = helper.make_graph(
            nodes,
            f"seed_{self.seed}",
            [port(x.name, x.dtype, self.inputs[x.name]) for x in inputs],
            [port(y.name, y.dtype) for y in outputs],
            [numpy_helper.from_array(a, n) for n, a in self.constants.items() if n in needed],
        )
        data_sets = [{x.name: x.arrays[i] for x in inputs} for i in range(DATA_SETS)]
        return as_model(graph), data_sets, outputs
