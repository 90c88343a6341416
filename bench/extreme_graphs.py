"""Graphs of any size, for limits.py and the tests: SHAPES grow with a count of nodes, and EXCESSES
are each past a limit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
WIDTH = 64


class Graph:
    """Names each value by a number. Its input is `x`, float32 [N, WIDTH] unless told otherwise."""

    def __init__(self, shape: Sequence[int | str] = ("N", WIDTH), prefix: str = "v") -> None:
        self.model = onnx.ModelProto(ir_version=10, opset_import=OPSETS)
        self.proto = self.model.graph
        self.proto.name = self.prefix = prefix
        self.proto.input.append(helper.make_tensor_value_info("x", FLOAT, shape))
        self.random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.proto.node)

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}{len(self)}"
        node = self.proto.node.add(op_type=operator, input=inputs, output=[name])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"{self.prefix}c{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self.random.standard_normal(shape) / np.sqrt(shape[0]), np.float32)

    def giving(self, *outputs: str) -> onnx.ModelProto:
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return self.model


# ---- Shapes of graph ----


def chain(nodes: int) -> onnx.ModelProto:
    g, y = Graph(), "x"
    while len(g) < nodes:
        y = g("Tanh", g("Add", y, "x"))
    return g.giving(y)


def transformer(nodes: int) -> onnx.ModelProto:
    """Layers as an exporter writes them, each with its own weights."""
    width = 32
    g, y = Graph(("B", "S", width)), "x"
    first_two, heads, flat = g.constant([0, 1]), g.constant([2, width // 2]), g.constant([width])
    scale = g.constant(0.25, np.float32)

    def linear(x: str) -> str:
        return g("Add", g("MatMul", x, g.weight(width, width)), g.weight(width))

    def norm(x: str) -> str:
        return g("LayerNormalization", x, g.weight(width), g.weight(width))

    while len(g) < nodes:
        outer = g("Gather", g("Shape", y), first_two)
        split = g("Concat", outer, heads, axis=0)
        q, k, v = (
            g("Transpose", g("Reshape", linear(y), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = g("MatMul", g("Softmax", g("Mul", g("MatMul", q, k), scale)), v)
        mixed = g("Transpose", mixed, perm=[0, 2, 1, 3])
        y = norm(g("Add", y, linear(g("Reshape", mixed, g("Concat", outer, flat, axis=0)))))
        y = norm(g("Add", y, linear(g("Gelu", linear(y)))))
    return g.giving(y)


def convolutions(nodes: int) -> onnx.ModelProto:
    g, y = Graph(("N", 8, "H", "W")), "x"
    while len(g) < nodes:
        y = g("Relu", g("Add", y, g("Conv", y, g.weight(8, 8, 3, 3), pads=[1] * 4)))
    return g.giving(y)


def _branches(g: Graph, count: int) -> list[str]:
    return [g("Mul", "x", g.weight(WIDTH)) for _ in range(count)]


def fan_out(nodes: int) -> onnx.ModelProto:
    """Every node reads the input and is an output."""
    g = Graph()
    return g.giving(*_branches(g, nodes))


def experts(nodes: int) -> onnx.ModelProto:
    """Matmuls of one input, summed in turn."""
    g, y = Graph(("N", 16)), "x"
    while len(g) < nodes:
        y = g("Add", y, g("Relu", g("MatMul", "x", g.weight(16, 16))))
    return g.giving(y)


def concat(nodes: int) -> onnx.ModelProto:
    g = Graph()
    return g.giving(g("Concat", *_branches(g, nodes), axis=1))


def many_inputs(nodes: int, shape: Sequence[int | str | None] = ("N", WIDTH)) -> onnx.ModelProto:
    g = Graph()
    for i in range(1, nodes):
        g.proto.input.append(helper.make_tensor_value_info(f"x{i}", FLOAT, shape))
    return g.giving(g("Concat", *(port.name for port in g.proto.input), axis=1))


def unnamed_inputs(nodes: int) -> onnx.ModelProto:
    """Nothing says that the inputs have as many rows as one another."""
    return many_inputs(nodes, (None, WIDTH))


def ragged_inputs(nodes: int) -> onnx.ModelProto:
    return many_inputs(nodes, ("N", None))


def appends(nodes: int) -> onnx.ModelProto:
    """A sequence that grows by a tensor at a time."""
    g, y = Graph(), "x"
    sequence = g("SequenceEmpty")
    while len(g) < nodes:
        y = g("Tanh", y)
        sequence = g("SequenceInsert", sequence, y)
    return g.giving(g("ConcatFromSequence", sequence, axis=0, new_axis=1))


def steps(nodes: int) -> onnx.ModelProto:
    """A recurrence unrolled over the rows of its input, with one weight."""
    g = Graph((nodes // 4, "N", 16))
    weight, y = g.weight(16, 16), g("Gather", "x", g.constant(0))
    for step in range(1, nodes // 4):
        y = g("Tanh", g("Add", g("MatMul", y, weight), g("Gather", "x", g.constant(step))))
    return g.giving(y)


def filters(nodes: int) -> onnx.ModelProto:
    """Each size depends on data."""
    g, y = Graph(("N",)), "x"
    zero = g.constant(0, np.float32)
    while len(g) < nodes:
        y = g("Compress", g("Sin", y), g("Greater", y, zero))
    return g.giving(y)


def wide_sum(nodes: int) -> onnx.ModelProto:
    g = Graph()
    return g.giving(g("Sum", *_branches(g, nodes)))


def growing(nodes: int) -> onnx.ModelProto:
    """A Concat for each new column, as an unrolled decoder has."""
    g, y = Graph(("N", 1)), "x"
    for _ in range(nodes):
        y = g("Concat", y, "x", axis=1)
    return g.giving(y)


def shuffles(nodes: int) -> onnx.ModelProto:
    """Views whose indices do not cancel."""
    g, y = Graph(("N", 60)), "x"
    shapes = [g.constant([-1, rows, 60 // rows]) for rows in (4, 6, 15, 5)]
    while len(g) < nodes:
        y = g("Transpose", g("Reshape", y, shapes[len(g) // 2 % 4]), perm=[0, 2, 1])
    return g.giving(y)


def size_arithmetic(nodes: int) -> onnx.ModelProto:
    """A chain of numbers that all follow from the input's shape."""
    g = Graph()
    y = start = g("Cast", g("Shape", "x"), to=FLOAT)
    while len(g) < nodes:
        y = g("Sin", g("Add", y, start))
    return g.giving(y)


def _loop(g: Graph, trips: str, body: Graph, result: str, carried: str) -> str:
    """A Loop whose body calls what it carries `x`."""
    number = helper.make_tensor_value_info("i", INT64, [])
    body.proto.input.insert(0, helper.make_tensor_value_info("go", BOOL, []))
    body.proto.input.insert(0, number)
    body.giving(body("Identity", "go"), result)
    return g("Loop", trips, "", carried, body=body.proto)


def loops(nodes: int) -> onnx.ModelProto:
    g, y = Graph(), "x"
    rows = g("Gather", g("Shape", "x"), g.constant(0))
    for _ in range(nodes // 3):
        body = Graph(prefix="b")
        y = _loop(g, rows, body, body("Tanh", "x"), y)
    return g.giving(y)


def branches(nodes: int) -> onnx.ModelProto:
    g, y = Graph(), "x"
    zero = g.constant(0, np.float32)
    for _ in range(nodes // 5):
        sides = {}
        for side, operator in ("then_branch", "Tanh"), ("else_branch", "Sin"):
            body = Graph(prefix="b")
            del body.proto.input[:]
            sides[side] = body.giving(body(operator, y)).graph
        y = g("If", g("Less", g("ReduceSum", y, keepdims=0), zero), **sides)
    return g.giving(y)


SHAPES: dict[str, Callable[[int], onnx.ModelProto]] = {
    make.__name__: make
    for make in (
        *(chain, transformer, convolutions, fan_out, experts, concat, wide_sum, growing),
        *(many_inputs, unnamed_inputs, ragged_inputs, appends, steps, filters),
        *(shuffles, size_arithmetic, loops, branches),
    )
}

# ---- Past the limits ----


def nested_ifs(depth: int) -> onnx.ModelProto:
    """Each level adds its number to x if that is more than x's sum, and else goes deeper."""
    model = Graph()
    total = model("ReduceSum", "x", keepdims=0)
    graph = model.proto
    for level in range(depth):
        limit = model.constant(level, np.float32)
        graph.node.add(op_type="Less", input=[total, limit], output=[f"c{level}"])
        node = graph.node.add(op_type="If", input=[f"c{level}"], output=[f"y{level}"])
        graph.output.add(name=f"y{level}")
        done, graph = (
            node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            for name in ("then_branch", "else_branch")
        )
        done.node.add(op_type="Add", input=["x", limit], output=[f"t{level}"])
        done.output.add(name=f"t{level}")
    graph.node.add(op_type="Neg", input=["x"], output=["last"])
    graph.output.add(name="last")
    return model.model


def nested_loops(depth: int) -> onnx.ModelProto:
    body = Graph(prefix="innermost")
    result = body("Tanh", "x")
    for level in range(depth):
        g = Graph(prefix=f"level{level}_")
        result, body = _loop(g, g.constant(1), body, result, "x"), g
    return body.giving(result)


def calls(depth: int, times: int, innermost: str = "Tanh") -> onnx.ModelProto:
    """Function k calls function k + 1 so many times."""
    g = Graph()
    result = g("f0", "x")
    g.proto.node[0].domain = "local"
    for level in range(depth):
        callee = f"f{level + 1}" if level + 1 < depth else innermost
        domain = "local" if callee.startswith("f") else ""
        nodes = [
            helper.make_node(callee, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(times)
        ]
        function = helper.make_function("local", f"f{level}", ["v0"], [f"v{times}"], nodes, OPSETS)
        g.model.functions.append(function)
    return g.giving(result)


def long_name(length: int) -> onnx.ModelProto:
    """A function that is called 2^15 times has an input with a name of this length."""
    model = calls(16, 2)
    innermost = model.functions[-1]
    innermost.input[0] = innermost.node[0].input[0] = "v" * length
    return model


def filled(*shape: int) -> onnx.ModelProto:
    """The input times a constant of this shape, which takes work to make."""
    g = Graph((1,))
    value = numpy_helper.from_array(np.ones(1, np.float32))
    ones = g("ConstantOfShape", g.constant(shape), value=value)
    return g.giving(g("Mul", "x", g("CumSum", ones, g.constant(0))))


def long_sum(count: int) -> onnx.ModelProto:
    g = Graph((1,))
    numbers = g("Expand", g.weight(128), g.constant([count // 128, 128]))
    return g.giving(g("Mul", "x", g("ReduceSum", numbers)))


def expanded(*shape: int) -> onnx.ModelProto:
    g = Graph((1,))
    return g.giving(g("Size", g("Expand", "x", g.constant(shape))))


def doublings(count: int) -> onnx.ModelProto:
    g, y = Graph((1,)), "x"
    for _ in range(count):
        y = g("Concat", y, y, axis=0)
    return g.giving(g("Shape", y))


def strided_slices(count: int) -> onnx.ModelProto:
    """Each size is a formula in the one before."""
    g, y = Graph(("N",)), "x"
    start, end, axis, step = (g.constant([number]) for number in (0, 2**62, 0, 3))
    for _ in range(count):
        y = g("Slice", g("Concat", y, y, axis=0), start, end, axis, step)
    return g.giving(y)


def many_nodes(count: int) -> onnx.ModelProto:
    g = Graph()
    one = onnx.GraphProto(node=[helper.make_node("Neg", ["x"], [""])])
    g.proto.MergeFromString(one.SerializeToString() * count)
    return g.giving("x")


# Each with what its refusal says.
EXCESSES: dict[str, tuple[Callable[[], onnx.ModelProto], str]] = {
    "nesting": (lambda: nested_ifs(101), "subgraphs nest more than 100 deep"),
    "nested_loops": (lambda: nested_loops(25), "too much work for its size"),
    "rank": (lambda: expanded(*[1] * 17), "17 dimensions; the limit is 16"),
    "nodes": (lambda: many_nodes(1_000_001), "more than 1000000 nodes"),
    "recursion": (lambda: calls(3, 1, "f0"), "function f0 calls itself"),
    "call_depth": (lambda: calls(101, 1), "more than 100 deep"),
    "expansion": (lambda: calls(90, 2), "more than 1000000 nodes"),
    "names": (lambda: long_name(2**20), "take more than 1 GiB"),
    "folded_bytes": (lambda: filled(2**16, 2**16), "constants that the model computes"),
    "folded_work": (lambda: long_sum(2**44), "2^41 operations"),
    "elements": (lambda: expanded(2**32, 2**32), "more than 2^56 elements"),
    "formula": (lambda: strided_slices(5000), "formula more than 4096 levels deep"),
    "doubling": (lambda: doublings(70), "more than 2^56 elements"),
}
