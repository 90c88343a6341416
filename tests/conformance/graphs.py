"""Random graphs at symbolic sizes, with ONNX Runtime's outputs. They find the faults that lie
between operators: in the simplifier, in fusion, and in the kernels that are printed.

A graph grows a node at a time. ONNX Runtime runs each node on every data set, and one that it
refuses is dropped. The inputs are small whole numbers, and only values that are still exact may
meet a step such as a comparison, so that rounding never decides a result.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from support import write_case

DATA_SETS = 3
MOST_ELEMENTS = 40000
OPSETS = [helper.make_opsetid("", 21)]


class Unfit(Exception):
    """The node that was tried does not suit its inputs."""


@dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each data set
    exact: bool = True

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dtype(self):
        return self.arrays[0].dtype

    def fixed(self, axis):
        """The size of a dimension that is the same in every data set."""
        if len({array.shape[axis] for array in self.arrays}) > 1:
            raise Unfit
        return self.arrays[0].shape[axis]


def _port(value, shape=None):
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, code, shape)


def _model(graph):
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=10)


def _run_node(node, operands):
    operands = list({value.name: value for value in operands}.values())
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    model = _model(helper.make_graph([node], "node", [*map(_port, operands)], outputs))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        feeds = [{value.name: value.arrays[i] for value in operands} for i in range(DATA_SETS)]
        return zip(*(session.run(None, feed) for feed in feeds), strict=True)
    except Exception as fault:  # it raises a class for each status, with no common base
        raise Unfit from fault


class Graph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.proto = helper.make_graph([], f"seed {seed}", [], [])
        self.inputs, self.values = [], []
        self.names = 0
        lengths = self.choose(
            [1, 2, 3, 4, 5, 7], [1, 2, 3, 6, 8, 9, 16, 17], [1, 2, 4, 33, 70, 130]
        )
        self.symbols = {name: self.random.choices(lengths, k=DATA_SETS) for name in "ABC"}

    def choose(self, *options):
        return self.random.choice(options)

    def between(self, low, high, count=None):
        if count is None:
            return self.random.randint(low, high)
        return [self.random.randint(low, high) for _ in range(count)]

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def axes(self, x):
        return self.random.sample(range(x.rank), self.between(1, x.rank))

    def _name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def made_up(self, shape, dtype=np.float32):
        return np.asarray(self.numbers.integers(-3, 4, shape)).astype(dtype)

    def constant(self, array):
        array = np.asarray(array)
        value = Value(self._name("constant"), [array] * DATA_SETS)
        self.proto.initializer.append(numpy_helper.from_array(array, value.name))
        return value

    def input(self, shapes, dtype=np.float32, names=None):
        """A new input, with a shape for each data set."""
        if max(np.prod(shape) for shape in shapes) > MOST_ELEMENTS:
            raise Unfit
        value = Value(self._name("input"), [self.made_up(shape, dtype) for shape in shapes])
        sizes = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
        self.proto.input.append(_port(value, names or sizes))
        self.inputs.append(value)
        return value

    def new_input(self):
        names = [
            self.choose(*"ABC", 1, 2, 3, 4, 8, 32) for _ in range(self.choose(1, 2, 3, 3, 4, 4))
        ]
        sizes = [self.symbols.get(name, [name] * DATA_SETS) for name in names]
        return self.input(list(zip(*sizes, strict=True)), names=names)

    def node(self, operator, *operands, outputs=1, rounds=False, steps=False, **attributes):
        """An operand that is no Value or None becomes a constant."""
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        present = [x for x in operands if x]
        exact = all(x.exact for x in present)
        if steps and not exact:
            raise Unfit
        names = [self._name(operator) for _ in range(outputs)]
        inputs = [x.name if x else "" for x in operands]
        node = helper.make_node(operator, inputs, names, **attributes)
        results = []
        for name, arrays in zip(names, _run_node(node, present), strict=True):
            whole = arrays[0].dtype.kind != "f"
            result = Value(name, list(arrays), whole or (exact and not rounds))
            limit = 1e5 if result.exact else 100
            for array in arrays:
                sound = array.size <= MOST_ELEMENTS and array.ndim == result.rank <= 6
                if not sound or not np.all(np.abs(array.astype(float)) <= limit):
                    raise Unfit
            results.append(result)
        self.proto.node.append(node)
        return results[0] if outputs == 1 else results

    def grow(self, moves, count):
        for _ in range(count * 20):
            if len(self.values) >= count:
                break
            try:
                fresh = not self.values or self.random.random() < 0.05
                recent = self.values[-self.choose(1, 1, 1, 2, 4, count) :]
                x = self.new_input() if fresh else self.random.choice(recent)
                made = self.random.choice(moves)(self, x)
            except Unfit:
                continue
            # ONNX Runtime gives odd shapes for many operators on empty tensors.
            if all(array.size for array in made.arrays):
                self.values.append(made)

    def write(self, folder):
        """The outputs are some values and every one that is not used; the rest is pruned."""
        read = {name for node in self.proto.node for name in node.input}
        made = {value.name: value for value in self.values if value not in self.inputs}
        outputs = [v for v in made.values() if v.name not in read or self.random.random() < 0.1]
        needed, nodes = {value.name for value in outputs}, []
        for node in reversed(self.proto.node):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.insert(0, node)
        inputs = [port for port in self.proto.input if port.name in needed]
        constants = [tensor for tensor in self.proto.initializer if tensor.name in needed]
        graph = helper.make_graph(nodes, self.proto.name, inputs, [*map(_port, outputs)], constants)
        data_sets = [{x.name: x.arrays[i] for x in self.inputs} for i in range(DATA_SETS)]
        expected = [[y.arrays[i] for y in outputs] for i in range(DATA_SETS)]
        return write_case(folder, _model(graph), *data_sets, expected=expected)
