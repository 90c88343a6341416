"""Elementwise operators and reductions at the awkward values of each type: zeros, infinities, NaN,
subnormals, ties, and the ends of the integers. NumPy gives the expected outputs.

Each operator meets them as data, and as constants that the simplifier sees.
"""

import itertools
import math
import warnings

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import write_case

from .cache import cached
from .walk import allowed_types

REALS = [0, 1e-30, 1e-4, 0.5, 1, 1.5, 2, 2.5, 3, 0.7, 11, 50, 100, 3000, 1e20, np.inf]


def _erf(x):
    return np.vectorize(math.erf)(x)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _truncated_quotient(a, b):
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _shift(direction):
    return direction, {"direction": "LEFT" if direction is np.left_shift else "RIGHT"}


# By a case's name, which starts with the operator's: the function, and any attributes.
UNARY = {
    **{name: getattr(np, name.lower()) for name in ["Abs", "Ceil", "Floor", "Round", "Sign"]},
    **{name: getattr(np, name.lower()) for name in ["Exp", "Expm1", "Log", "Log1p", "Sqrt"]},
    **{name: getattr(np, name.lower()) for name in ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"]},
    **{
        f"A{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    "BitwiseNot": np.invert,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": _erf,
    "Gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Swish": lambda x: x * _sigmoid(x),
}
BINARY = {
    "Add": np.add,
    "BitShift-left": _shift(np.left_shift),
    "BitShift-right": _shift(np.right_shift),
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _truncated_quotient,
    "Equal": np.equal,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mod-truncated": (np.fmod, {"fmod": 1}),
    "Mul": np.multiply,
    "Pow": np.power,
    "Sub": np.subtract,
}
# Over every pair of values.
REDUCTIONS = {
    "ArgMax": (lambda x: np.argmax(x, 0), {"keepdims": 0}),
    "ArgMin": (lambda x: np.argmin(x, 0), {"keepdims": 0}),
    "ReduceLogSumExp": lambda x: np.logaddexp(*x)[None],
    "ReduceMax": lambda x: x.max(0, keepdims=True),
    "ReduceMin": lambda x: x.min(0, keepdims=True),
    "ReduceProd": lambda x: x.prod(0, x.dtype, keepdims=True),
    "ReduceSum": lambda x: x.sum(0, x.dtype, keepdims=True),
}


def _is_float(dtype):
    return "float" in dtype.name


def _awkward(dtype):
    if _is_float(dtype):
        limits = ml_dtypes.finfo(dtype)
        sizes = [*REALS, float(limits.max), float(limits.smallest_subnormal)]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, limits.bits - 1, limits.bits, 100, 2**31, 2**32 + 1, 2**53 + 1]
    numbers += [-n for n in numbers] + [limits.min, limits.min + 1, limits.max - 1, limits.max]
    return np.array(sorted({n for n in numbers if limits.min <= n <= limits.max}), dtype)


def _computed(function, dtype, *operands):
    """A float is worked out in float64, and rounded once."""
    result = function(*(x.astype(np.float64) if _is_float(dtype) else x for x in operands))
    return result.astype(dtype) if result.dtype.kind == "f" else result


class _Case:
    def __init__(self, name, entry):
        self.function, self.attributes = entry if isinstance(entry, tuple) else (entry, {})
        self.operator = name.split("-")[0]
        self.graph = helper.make_graph([], name, [], [])
        self.inputs, self.expected = {}, []

    def types(self):
        schema = onnx.defs.get_schema(self.operator)
        types = allowed_types(schema)[schema.inputs[0].type_str]
        return [t for t in types if t.kind in "iu" or (_is_float(t) and t.itemsize > 1)]

    def port(self, name, array):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, code, array.shape)

    def add(self, operands, label="", constants=(), axes=None):
        """`constants` holds the positions of the operands that are no inputs."""
        stem = f"{operands[0].dtype.name}{label}"
        names = [f"{stem}.x{i}" for i in range(len(operands))]
        for position, (name, array) in enumerate(zip(names, operands, strict=True)):
            if position in constants:
                self.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                self.graph.input.append(self.port(name, array))
                self.inputs[name] = array
        if axes:
            names.append(f"{stem}.axes")
            self.graph.initializer.append(numpy_helper.from_array(np.array(axes), names[-1]))
        self.graph.node.append(helper.make_node(self.operator, names, [stem], **self.attributes))
        self.expected.append(_computed(self.function, operands[0].dtype, *operands))
        self.graph.output.append(self.port(stem, self.expected[-1]))

    def write(self, folder):
        opsets = [helper.make_opsetid("", onnx.defs.onnx_opset_version())]
        model = helper.make_model(self.graph, opset_imports=opsets)
        write_case(folder / self.graph.name, model, self.inputs, expected=[self.expected])


def _add_unary(case, values):
    case.add([values])
    case.add([values], " folded", constants=[0])


def _add_binary(case, values):
    whole = not _is_float(values.dtype)
    seconds = values[(values >= 0) | (case.operator != "Pow") | (not whole)]
    if whole and case.operator in ("Div", "Mod"):
        seconds = seconds[seconds != 0]  # the standard leaves that open
    case.add([values[:, None], seconds])
    if values.dtype.name not in ("float32", "int32", "int64", "uint64"):
        return
    for number, second in enumerate(seconds):
        if second in (0, 0.5, 1, -1, 2, 3) or abs(float(second)) > (1e9 if whole else 1e38):
            case.add([values, seconds[number : number + 1]], f" with {second}", constants=[1])


def _add_reduction(case, values):
    pairs = np.array(list(itertools.product(values, repeat=2)), values.dtype).T
    case.add([pairs], axes=[0] if case.operator.startswith("Reduce") else None)


def _write_cases(folder):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for table, add in [
            (UNARY, _add_unary),
            (BINARY, _add_binary),
            (REDUCTIONS, _add_reduction),
        ]:
            for name, entry in table.items():
                case = _Case(name, entry)
                if onnx.defs.has(case.operator):
                    for dtype in case.types():
                        add(case, _awkward(dtype))
                    case.write(folder)


def edge_folders():
    return sorted(cached("edges", _write_cases, __file__).iterdir())
