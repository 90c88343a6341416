"""From a functional graph of ATen operators to ONNX's operators.

A size is never computed as the graph computes it. PyTorch has already reduced it to an expression
over symbols, and each symbol is read from the shape of a tensor that has it as a dimension.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from .._arrays import DTYPES
from .._builder import Builder
from .._libraries import torch_on

OPSET = 21
CODES: dict[Any, int] = torch_on(-1).codes
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)


class CannotConvert(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Value:
    """An ONNX tensor. `example` is PyTorch's fake tensor or symbolic number, where it has one."""

    name: str
    dtype: Any
    example: Any = None

    @property
    def rank(self) -> int:
        return self.example.dim()


Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Registers a converter for ATen operators, as "name" for every overload or "name.overload".

    It takes the Graph, and then the operator's positional arguments with their defaults filled in;
    the keyword-only ones are in `graph.keywords`. It returns a Value, or a list of them that may
    leave out the last outputs.
    """

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_of(target: Any) -> Converter | None:
    name = str(target)
    if not name.startswith("aten."):
        return None
    name = name.removeprefix("aten.")
    return CONVERTERS.get(name) or CONVERTERS.get(name.partition(".")[0])


def number_type(number: Any) -> Any:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise CannotConvert(reason)


# sympy's and PyTorch's functions of sizes. Sizes are never negative, so Div rounds down.
_SIZE_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Max", "Min", "Mod", "Pow")},
    **{"CleanDiv": "Div", "PythonMod": "Mod", "PowByNatural": "Pow"},
}


class Graph:
    """Collects ONNX operations. With no builder it only finds out whether a node converts."""

    def __init__(self, builder: Builder | None) -> None:
        self.builder = builder
        self.values: dict[fx.Node, Any] = {}
        self.fed: list[fx.Node] = []  # the placeholders that became inputs
        self._symbols: dict[Any, Callable[[], Value]] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._count = 0
        # The node at hand.
        self.name = "input"
        self.result: Any = None
        self.keywords: dict[str, Any] = {}

    @property
    def dtype(self) -> Any:
        """The type of the node's result, or of the first."""
        return (self.result[0] if isinstance(self.result, list | tuple) else self.result).dtype

    # ---- Operations ----

    def _new_name(self) -> str:
        self._count += 1
        return f"{self.name}/{self._count}"

    def ops(
        self, kind: str, inputs: Iterable[Value | None], types: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        outputs = [Value(self._new_name(), dtype) for dtype in types]
        if self.builder:
            names = [value.name if value else "" for value in inputs]
            self.builder.add_operation(kind, names, [value.name for value in outputs], attributes)
        return outputs

    def op(self, kind: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
        """A list among the inputs is of sizes, and a number has the type of the first Value."""
        like = next((x.dtype for x in inputs if isinstance(x, Value)), torch.int64)
        values = [
            x
            if x is None or isinstance(x, Value)
            else self.sizes(x)
            if isinstance(x, list | tuple | torch.Size)
            else self.cast(x, like)
            for x in inputs
        ]
        return self.ops(kind, values, [dtype or like], **attributes)[0]

    def constant(self, numbers: Any, dtype: Any) -> Value:
        with np.errstate(over="ignore"):
            array = np.array(numbers).astype(DTYPES[CODES[dtype]])
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(self._new_name(), dtype)
            if self.builder:
                self.builder.add_constant(self._constants[key].name, array)
        return self._constants[key]

    def cast(self, x: Any, dtype: Any) -> Value:
        """A Value of this type, from a Value or a number."""
        if isinstance(x, SYMBOLIC):
            x = self.size(x.node.expr)
        if not isinstance(x, Value):
            require(not isinstance(x, complex), "it takes a complex number")
            return self.constant(x, dtype)
        if x.dtype == dtype:
            return x
        return Value(self.op("Cast", x, to=CODES[dtype]).name, dtype, x.example)

    def where(self, condition: Value, yes: Any, no: Any, dtype: Any) -> Value:
        return self.op("Where", condition, self.cast(yes, dtype), self.cast(no, dtype), dtype=dtype)

    def test(self, kind: str, *inputs: Any) -> Value:
        return self.op(kind, *inputs, dtype=torch.bool)

    def full(self, shape: Any, value: Any, dtype: Any) -> Value:
        return self.op("Expand", self.cast(value, dtype), shape)

    def reshape(self, x: Value, shape: Any) -> Value:
        return self.op("Reshape", x, shape, allowzero=1)

    # ---- Sizes ----

    def size(self, expression: Any) -> Value:
        if expression.is_Integer:
            return self.constant(int(expression), torch.int64)
        if expression.is_Symbol:
            if not self.builder:
                return Value("", torch.int64)
            require(expression in self._symbols, f"no tensor has the size {expression}")
            return self._symbols[expression]()
        kind = type(expression).__name__
        require(kind in _SIZE_OPERATORS or kind == "FloorDiv", f"a size is {expression}")
        parts = [self.size(part) for part in expression.args]
        if kind == "FloorDiv":
            if not expression.args[0].is_nonnegative:
                parts[0] = self.op("Sub", parts[0], self.op("Mod", *parts))
            return self.op("Div", *parts)
        return functools.reduce(functools.partial(self.op, _SIZE_OPERATORS[kind]), parts)

    def sizes(self, items: Sequence[Any]) -> Value:
        """A vector of integers, some of which may be symbolic or Values."""
        if all(isinstance(item, int) for item in items):
            return self.constant(list(items), torch.int64)
        parts = [
            self.constant([item], torch.int64)
            if isinstance(item, int)
            else self.reshape(self.cast(item, torch.int64), [1])
            for item in items
        ]
        return self.op("Concat", *parts, axis=0)

    def _dimension(self, tensor: Value, axis: int) -> Value:
        return self.op("Gather", self.op("Shape", tensor, dtype=torch.int64), axis)

    def _learn_symbols(self, value: Value) -> None:
        if isinstance(value.example, SYMBOLIC):
            self._symbols.setdefault(value.example.node.expr, lambda: value)
            return
        for axis, size in enumerate(getattr(value.example, "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                read = functools.cache(functools.partial(self._dimension, value, axis))
                self._symbols.setdefault(size.node.expr, read)

    # ---- Nodes ----

    def feed(self, node: fx.Node) -> Value:
        """Makes a placeholder an input."""
        assert self.builder
        example = node.meta["val"]
        is_tensor = isinstance(example, torch.Tensor)
        value = Value(node.name, example.dtype if is_tensor else number_type(example), example)
        sizes = [str(size) for size in example.shape] if is_tensor else []
        shape = [int(size) if size.isdigit() else size for size in sizes]
        self.builder.add_input(node.name, CODES[value.dtype], shape)
        self.fed.append(node)
        self.values[node] = value
        self._learn_symbols(value)
        return value

    def offer(self, node: fx.Node) -> None:
        """Lets a placeholder that is a number become an input, if no shape has its symbol."""
        expression = node.meta["val"].node.expr
        if expression.is_Symbol:
            self._symbols.setdefault(expression, functools.cache(lambda: self.feed(node)))

    def argument(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node in self.values:
            return self.values[node]
        if isinstance(example, bool | int | float):
            return example
        if isinstance(example, SYMBOLIC):
            expression = example.node.expr
            if expression.is_Integer:
                return int(expression)
            if isinstance(example, torch.SymInt) and self._can_derive(expression):
                return Value(self.size(expression).name, torch.int64, example)
            return self.feed(node) if self.builder else Value("", number_type(example), example)
        require(isinstance(example, torch.Tensor), f"it takes a {type(example).__name__}")
        _check_tensor(example)
        return Value(node.name, example.dtype, example)

    def _can_derive(self, expression: Any) -> bool:
        known = not self.builder or all(s in self._symbols for s in expression.free_symbols)
        return known and is_plain_size(expression)

    def convert(self, node: fx.Node) -> None:
        self.name, self.result = node.name, node.meta.get("val")
        if node.target is operator.getitem:
            source, index = node.args
            require(source in self.values, "its source runs in PyTorch")
            self.values[node] = self.values[source][index]
            return
        converter = converter_of(node.target)
        if not converter:
            if not isinstance(self.result, torch.SymInt):
                raise CannotConvert("Tenon has no conversion for it")
            self.values[node] = Value(
                self.cast(self.result, torch.int64).name, torch.int64, self.result
            )
            return

        given, named = fx.node.map_arg((node.args, node.kwargs), self.argument)
        positional, self.keywords = [], {}
        for index, parameter in enumerate(node.target._schema.arguments):
            default = named.get(parameter.name, parameter.default_value)
            if parameter.kwarg_only:
                self.keywords[parameter.name] = default
            else:
                positional.append(given[index] if index < len(given) else default)
        if isinstance(self.result, torch.Tensor):
            _check_tensor(self.result)
        made = converter(self, *positional)
        if isinstance(made, Value):
            self.values[node] = self._finish(made, self.result)
            return
        used = [user.args[1] for user in node.users if user.target is operator.getitem]
        require(all(index < len(made) for index in used), "an output for training is used")
        self.values[node] = [self._finish(*pair) for pair in zip(made, self.result, strict=False)]

    def _finish(self, made: Value, example: Any) -> Value:
        dtype = example.dtype if isinstance(example, torch.Tensor) else number_type(example)
        value = Value(self.cast(made, dtype).name, dtype, example)
        self._learn_symbols(value)
        return value


def is_plain_size(expression: Any) -> bool:
    kind = type(expression).__name__
    if expression.is_Integer or (expression.is_Symbol and expression.is_integer):
        return True
    return (kind in _SIZE_OPERATORS or kind == "FloorDiv") and all(
        map(is_plain_size, expression.args)
    )


def _check_tensor(example: Any) -> None:
    usable = example.dtype in CODES and not example.dtype.is_complex
    require(usable and example.layout is torch.strided, f"it has a {example.dtype} tensor")
