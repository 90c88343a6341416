"""Converters of elementwise operators and of reductions."""

import functools
import math
from typing import Any

import torch

from ._convert import CONVERTERS, Graph, Value, converts, require

# ---- One operand ----

_UNARY = "Abs Neg Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sigmoid"
_UNARY += " Erf Reciprocal Relu"


def _unary(kind: str, g: Graph, x: Value) -> Value:
    return g.op(kind, g.cast(x, g.dtype))


def _rounding(kind: str, g: Graph, x: Value) -> Value:
    return g.op(kind, x) if x.dtype.is_floating_point else x


def _class_test(kind: str, g: Graph, x: Value) -> Value:
    return g.test(kind, x if x.dtype.is_floating_point else g.cast(x, torch.float32))


for _kind in _UNARY.split():
    CONVERTERS[f"{_kind.lower()}.default"] = functools.partial(_unary, _kind)
for _kind in ("Floor", "Ceil", "Round"):
    CONVERTERS[f"{_kind.lower()}.default"] = functools.partial(_rounding, _kind)
for _kind in ("IsNaN", "IsInf"):
    CONVERTERS[f"{_kind.lower()}.default"] = functools.partial(_class_test, _kind)


def _truncate(g: Graph, x: Value) -> Value:
    return g.where(g.test("Less", x, 0), g.op("Ceil", x), g.op("Floor", x), x.dtype)


@converts("trunc.default")
def trunc(g: Graph, x: Value) -> Value:
    return _truncate(g, x) if x.dtype.is_floating_point else x


@converts("sign.default")
def sign(g: Graph, x: Value) -> Value:
    if x.dtype.is_floating_point:
        return g.where(g.test("IsNaN", x), 0, g.op("Sign", x), x.dtype)
    return x if x.dtype == torch.bool else g.op("Sign", x)


@converts("rsqrt.default")
def rsqrt(g: Graph, x: Value) -> Value:
    return g.op("Reciprocal", g.op("Sqrt", g.cast(x, g.dtype)))


@converts("log2.default")
def log2(g: Graph, x: Value) -> Value:
    return g.op("Div", g.op("Log", g.cast(x, torch.float64)), math.log(2))


@converts("log10.default")
def log10(g: Graph, x: Value) -> Value:
    return g.op("Div", g.op("Log", g.cast(x, torch.float64)), math.log(10))


# Near 0, where the plain forms lose digits, both go through the hyperbolic tangent.
@converts("log1p.default")
def log1p(g: Graph, x: Value) -> Value:
    x = g.cast(x, g.dtype)
    near = g.op("Mul", g.op("Atanh", g.op("Div", x, g.op("Add", x, 2))), 2)
    far = g.op("Log", g.op("Add", x, 1))
    return g.where(g.test("Less", g.op("Abs", x), 0.5), near, far, x.dtype)


@converts("expm1.default")
def expm1(g: Graph, x: Value) -> Value:
    x = g.cast(x, g.dtype)
    return g.op("Mul", g.op("Tanh", g.op("Mul", x, 0.5)), g.op("Add", g.op("Exp", x), 1))


@converts("gelu.default")
def gelu(g: Graph, x: Value) -> Value:
    return g.op("Gelu", x, approximate=g.keywords["approximate"])


@converts("silu.default")
def silu(g: Graph, x: Value) -> Value:
    return g.op("Mul", x, g.op("Sigmoid", x))


@converts("leaky_relu.default")
def leaky_relu(g: Graph, x: Value, slope: Any) -> Value:
    return g.where(g.test("Greater", x, 0), x, g.op("Mul", x, g.cast(slope, x.dtype)), x.dtype)


@converts("clamp", "hardtanh.default")
def clamp(g: Graph, x: Value, low: Any, high: Any) -> Value:
    x = g.cast(x, g.dtype)
    x = x if low is None else g.op("Max", x, g.cast(low, g.dtype))
    return x if high is None else g.op("Min", x, g.cast(high, g.dtype))


@converts("logical_not.default")
def logical_not(g: Graph, x: Value) -> Value:
    return g.op("Not", g.cast(x, torch.bool))


@converts("bitwise_not.default")
def bitwise_not(g: Graph, x: Value) -> Value:
    return g.op("Not" if x.dtype == torch.bool else "BitwiseNot", x)


# ---- Two operands ----


def _operands(g: Graph, *operands: Any) -> list[Value]:
    """In the result's type; but in float32 if that would spoil a number, as PyTorch has it."""
    dtype = g.dtype
    if dtype in (torch.float16, torch.bfloat16):
        for x in operands:
            is_number = isinstance(x, int | float)
            if (is_number and not (x == 0 or 1e-4 < abs(x) < 6e4)) or (
                not is_number and not isinstance(x.example, torch.Tensor)
            ):
                dtype = torch.float32
    return [g.cast(x, dtype) for x in operands]


def _arithmetic(kind: str, for_booleans: str, g: Graph, a: Any, b: Any, alpha: Any = 1) -> Value:
    alpha = g.keywords.get("alpha", alpha)
    a, b = _operands(g, a, b)
    if g.dtype == torch.bool:
        return g.op(for_booleans, a, b)
    return g.op(kind, a, b if alpha == 1 else g.op("Mul", b, g.cast(alpha, b.dtype)))


def _logical(kind: str, g: Graph, a: Value, b: Value) -> Value:
    return g.op(kind, g.cast(a, torch.bool), g.cast(b, torch.bool))


def _comparison(kind: str, negated: bool, g: Graph, a: Value, b: Any) -> Value:
    other = b
    if isinstance(b, Value):
        is_tensor = isinstance(b.example, torch.Tensor)
        other = b.example if is_tensor else 0.0 if b.dtype.is_floating_point else 0
    dtype = torch.result_type(a.example, other)
    if dtype == torch.bool or (isinstance(b, int) and not dtype.is_floating_point):
        dtype = torch.int64
    result = g.test(kind, g.cast(a, dtype), g.cast(b, dtype))
    return g.op("Not", result) if negated else result


for _name, _kind, _other in [
    ("add", "Add", "Or"),
    ("sub", "Sub", "Xor"),
    ("mul", "Mul", "And"),
    ("maximum", "Max", "Or"),
    ("minimum", "Min", "And"),
    ("bitwise_and", "BitwiseAnd", "And"),
    ("bitwise_or", "BitwiseOr", "Or"),
    ("bitwise_xor", "BitwiseXor", "Xor"),
]:
    CONVERTERS[_name] = functools.partial(_arithmetic, _kind, _other)
for _kind in ("And", "Or", "Xor"):
    CONVERTERS[f"logical_{_kind.lower()}"] = functools.partial(_logical, _kind)
for _name, _kind in [
    ("eq", "Equal"),
    ("ne", "Equal"),
    ("lt", "Less"),
    ("le", "LessOrEqual"),
    ("gt", "Greater"),
    ("ge", "GreaterOrEqual"),
]:
    CONVERTERS[_name] = functools.partial(_comparison, _kind, _name == "ne")


def _remainder(g: Graph, a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod=1)
    opposed = g.op("Xor", g.test("Less", rest, 0), g.test("Less", b, 0))
    wraps = g.op("And", opposed, g.op("Not", g.test("Equal", rest, 0)))
    return g.where(wraps, g.op("Add", rest, b), rest, a.dtype)


@converts("remainder")
def remainder(g: Graph, a: Any, b: Any) -> Value:
    return _remainder(g, *_operands(g, a, b))


@converts("fmod")
def fmod(g: Graph, a: Any, b: Any) -> Value:
    return g.op("Mod", *_operands(g, a, b), fmod=1)


@converts("div")
def div(g: Graph, a: Any, b: Any) -> Value:
    a, b = _operands(g, a, b)
    mode, is_float = g.keywords.get("rounding_mode"), a.dtype.is_floating_point
    if mode == "floor":
        quotient = g.op("Div", g.op("Sub", a, _remainder(g, a, b)), b)
        if not is_float:
            return quotient
        plain = g.op("Floor", g.op("Div", a, b))
        return g.where(g.test("IsNaN", quotient), plain, g.op("Round", quotient), a.dtype)
    quotient = g.op("Div", a, b)
    return _truncate(g, quotient) if mode == "trunc" and is_float else quotient


@converts("pow")
def power(g: Graph, a: Any, b: Any) -> Value:
    return g.op("Pow", *_operands(g, a, b))


@converts("where.self")
def where(g: Graph, condition: Value, yes: Value, no: Value) -> Value:
    return g.where(g.cast(condition, torch.bool), yes, no, g.dtype)


# ---- Reductions ----


def _reduce(kind: str, g: Graph, x: Value, dims: Any = None, keep: bool = False) -> Value:
    numeric = g.cast(x, g.dtype)
    if x.rank == 0:
        return numeric
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return g.op(kind, numeric, list(dims), keepdims=int(keep))


def _extreme_position(kind: str, g: Graph, x: Value, dim: Any, keep: bool) -> Value:
    numeric = g.cast(x, torch.uint8) if x.dtype == torch.bool else x
    if dim is None or x.rank == 0:
        flat = g.op(kind, g.reshape(numeric, [-1]), dtype=torch.int64, keepdims=0)
        return g.reshape(flat, [1] * x.rank if keep else [])
    return g.op(kind, numeric, dtype=torch.int64, axis=dim, keepdims=int(keep))


def _extreme(kind: str, g: Graph, x: Value, dim: int, keep: bool) -> list[Value]:
    return [
        _reduce(f"Reduce{kind}", g, x, dim, keep),
        _extreme_position(f"Arg{kind}", g, x, dim, keep),
    ]


for _name, _kind in [("sum", "Sum"), ("mean", "Mean"), ("prod", "Prod")]:
    CONVERTERS[_name] = functools.partial(_reduce, f"Reduce{_kind}")
for _name, _kind in [("max", "Max"), ("min", "Min")]:
    CONVERTERS[f"a{_name}"] = functools.partial(_reduce, f"Reduce{_kind}")
    CONVERTERS[f"{_name}.default"] = CONVERTERS[f"a{_name}"]
    CONVERTERS[f"{_name}.dim"] = functools.partial(_extreme, _kind)
    CONVERTERS[f"arg{_name}"] = functools.partial(_extreme_position, f"Arg{_kind}")


@converts("any")
def any_true(g: Graph, x: Value, dims: Any = None, keep: bool = False) -> Value:
    x = g.cast(x, torch.bool)
    return x if dims == [] else _reduce("ReduceMax", g, x, dims, keep)


@converts("var.correction")
def variance(g: Graph, x: Value, dims: Any) -> Value:
    require(x.rank, "it is of a scalar")
    dims = list(dims or range(x.rank))
    wide = g.cast(x, torch.promote_types(x.dtype, torch.float32))
    centred = g.op("Sub", wide, g.op("ReduceMean", wide, dims))
    total = g.op("ReduceSumSquare", centred, dims, keepdims=int(g.keywords["keepdim"]))
    correction = 1 if g.keywords["correction"] is None else g.keywords["correction"]
    count = g.cast(math.prod(x.example.shape[dim] for dim in dims), wide.dtype)
    return g.op("Div", total, g.op("Max", g.op("Sub", count, correction), 0))


@converts("var_mean.correction")
def variance_and_mean(g: Graph, x: Value, dims: Any) -> list[Value]:
    return [variance(g, x, dims), _reduce("ReduceMean", g, x, dims, g.keywords["keepdim"])]


@converts("cumsum.default")
def cumsum(g: Graph, x: Value, dim: int) -> Value:
    numeric = g.cast(x, g.dtype)
    return g.op("CumSum", numeric, g.constant(dim, torch.int64)) if x.rank else numeric


def _softmax(kind: str, g: Graph, x: Value, dim: int, half_to_float: bool) -> Value:
    require(x.rank, "it is of a scalar")
    return g.op(kind, g.cast(x, g.dtype), axis=dim)


CONVERTERS["_softmax"] = functools.partial(_softmax, "Softmax")
CONVERTERS["_log_softmax"] = functools.partial(_softmax, "LogSoftmax")


@converts("topk.default")
def topk(g: Graph, x: Value, k: Any, dim: int, largest: bool, ordered: bool = True) -> list[Value]:
    require(x.rank and x.dtype != torch.bool, "it is of a scalar or of booleans")
    types = [x.dtype, torch.int64]
    return g.ops("TopK", [x, g.sizes([k])], types, axis=dim, largest=int(largest))


@converts("sort.default", "sort.stable")
def sort(g: Graph, x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    require(x.rank, "it is of a scalar")
    dim, descending = g.keywords.get("dim", dim), g.keywords.get("descending", descending)
    return topk(g, x, x.example.shape[dim], dim, descending)
