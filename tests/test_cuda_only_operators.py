"""What ONNX Runtime has only for CUDA: GemmFloat8, the QOrdered operators and prepacked weights.
NumPy is the oracle of the first two. Scales are powers of two, so that products are exact."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support import tenon
from support.contrib import check_defined, check_fault, model_of, ms, outputs_of, prepacked
from support.nodes import on_a_gpu_and

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
COLUMNS, ROWS, COL32 = range(3)
RNG = np.random.default_rng(0)
f32 = np.float32


def whole(dtype, *shape, most=4):
    return RNG.integers(-most, most + 1, shape).astype("f").astype(dtype)


def hopper_plan(device, case, varying):
    """With all other inputs as weights."""
    operator, inputs, outputs, attributes = case
    model = model_of((operator, inputs, outputs, attributes | {"fixed": inputs}))
    for port in [port for port in model.graph.input if port.name not in varying]:
        model.graph.initializer.append(
            numpy_helper.from_array(np.array(inputs[port.name]), port.name)
        )
        model.graph.input.remove(port)
    return tenon("inspect", "--device=cuda", "--arch=sm_90", device.save(model)).stdout


# ---- GemmFloat8 ----


def scaled_gemm():
    a, b, c = whole(E4M3, 24, 64), whole(E4M3, 32, 64), whole("e", 24, 32)
    attributes = {"transB": 1, "alpha": 0.5, "beta": 2.0, "activation": "RELU"}
    case = ms("GemmFloat8", a, b, c, f32([0.25]), f32(2), dtype=TensorProto.FLOAT16, **attributes)
    return case, np.maximum(a.astype("f") @ b.astype("f").T / 4 + 2 * c, 0).astype("e")


@on_a_gpu_and("reference")
def test_gemm_float8(device):
    a, b, c = whole("f", 5, 32), whole("f", 32, 6), whole("f", 5, 6)
    y, x = a @ b, a @ b / 16
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    codes, one = (a.astype(E5M2), b.astype(E4M3)), f32(1)
    cases = {
        "unscaled": (ms("GemmFloat8", *codes), y),
        "no_beta": (ms("GemmFloat8", a.T, b, c, transA=1), y),
        "halves": (ms("GemmFloat8", a.astype("e"), b.astype("e"), dtype=10), y.astype("e")),
        "gelu": (ms("GemmFloat8", *codes, None, f32(1 / 16), one, activation="GELU"), gelu),
        "saturated": (
            ms("GemmFloat8", *codes, None, one, one, f32(16), dtype=TensorProto.FLOAT8E4M3FN),
            (y * 16).clip(-448, 448).astype(E4M3),
        ),
    }
    check_defined(device, cases)


@on_a_gpu_and("cpu", "twin")
def test_gemm_float8_in_kernels(device):
    check_defined(device, {"scaled": scaled_gemm()}, rtol=0, atol=0)


@pytest.mark.parametrize("varying", [["x0"], ["x0", "x1", "x2", "x3", "x4"]], ids=len)
@pytest.mark.parametrize("count", [2, 5])
def test_gemm_float8_multiplies_codes(reference, varying, count):
    (operator, inputs, *rest), _ = scaled_gemm()
    case = operator, dict(list(inputs.items())[:count]), *rest
    assert "from float8_e4m3fn x float8_e4m3fn" in hopper_plan(reference, case, varying)


# ---- QOrdered ----


def quantized(x, scale):
    return np.rint(x / scale).clip(-128, 127).astype(np.int8)


def by_columns(x):
    return x.swapaxes(-1, -2).reshape(x.shape)


def ordered_matmul():
    a, b, c = whole("b", 2, 24, 64, most=60), whole("b", 64, 32), whole("b", 24, 32, most=99)
    scales, bias = 2 ** whole("f", 32, most=1), whole("f", 32)
    inputs = a, f32(0.25), by_columns(b), scales, f32(2), bias, c, f32(0.5)
    case = ms("QOrderedMatMul", *inputs, order_A=ROWS, order_B=COLUMNS, order_Y=ROWS)
    return case, quantized(a * 0.25 @ (b * scales) + bias + c * 0.5, 2)


def ordered_attention():
    x, weights, biases = whole("b", 2, 6, 8), whole("b", 3, 8, 32), whole("f", 3, 32)
    mask = np.int32(np.arange(6) < np.array([[6], [4]]))
    q, k, v = (
        quantized(x * 0.5 @ w / 4 + bias, 0.25).reshape(2, 6, 2, 16).swapaxes(1, 2) * 0.25
        for w, bias in zip(weights, biases, strict=True)
    )
    shares = np.exp(quantized(q @ k.swapaxes(2, 3), 2) * 2.0 / 4) * mask[:, None, None]
    shares = quantized(shares / shares.sum(3, keepdims=True), 1 / 128) / 128
    inputs = [x, f32(0.5), *f32([0.25] * 3), *by_columns(weights), *f32([0.25] * 3), *biases]
    orders = {"order_input": ROWS, "order_weight": COLUMNS, "order_output": ROWS}
    case = ms("QOrderedAttention", *inputs, *f32([2, 1 / 128, 0.125]), mask, num_heads=2, **orders)
    return case, quantized((shares @ v).swapaxes(1, 2).reshape(2, 6, 32), 0.125)


def ordered():
    codes, step = whole("b", 2, 5, 8, most=127), f32(1 / 32)
    x, (gain, bias) = codes * step, RNG.normal(size=(2, 8)).astype("e")
    normal = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.1)
    rows = {"order_input": ROWS, "order_output": ROWS}
    return {
        "quantize": (ms("QuantizeWithOrder", x, f32(1 / 48), **rows), quantized(x, f32(1 / 48))),
        "to_columns": (
            ms("QuantizeWithOrder", x, step, **rows | {"order_output": COLUMNS}),
            by_columns(codes),
        ),
        "dequantize": (ms("DequantizeWithOrder", codes, step, to=10, **rows), x.astype("e")),
        "gelu": (
            ms("QOrderedGelu", codes, step, step / 2),
            quantized(x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))), step / 2),
        ),
        "norm": (
            ms("QOrderedLayerNormalization", codes, step, gain, bias, step, epsilon=0.1),
            quantized(normal * gain + bias, step),
        ),
        "matmul": ordered_matmul(),
        "attention": ordered_attention(),
    }


def test_ordered_operators(reference):
    check_defined(reference, ordered())


@on_a_gpu_and("cpu")
def test_an_ordered_matmul_multiplies_codes(device):
    case, y = ordered_matmul()
    check_defined(device, {"matmul": (case, y)})
    assert "from int8 x int8" in hopper_plan(device, case, ["x0", "x6"])


# ---- Prepacked weights ----


def nbits(bits, order):
    """The node, and what ONNX Runtime gives for plain rows."""
    x, scales = whole("f", 3, 128), 2 ** whole("f", 16 * 2, most=2)
    rows = RNG.integers(0, 256, (16, 16 * bits), np.uint8)
    sizes = {"K": 128, "N": 16, "bits": bits, "block_size": 64}
    plain, shuffled = (w.reshape(16, 2, -1) for w in (rows, prepacked(rows, bits, 70 + 10 * order)))
    case = ms("MatMulNBits", x, shuffled, scales, weight_prepacked=order, **sizes)
    return case, *outputs_of(ms("MatMulNBits", x, plain, scales, **sizes))


def test_prepacked_weights(reference):
    forms = [(2, 1), (4, 1), (8, 1), (4, 2), (8, 2)]
    check_defined(reference, {f"{bits}_{order}": nbits(bits, order) for bits, order in forms})
    assert "x 4 bits in groups of 64" in hopper_plan(reference, nbits(4, 1)[0], ["x0"])


# ---- Faults ----


def faults():
    gemm, cases = scaled_gemm()[0], {name: case for name, (case, _) in ordered().items()}
    return [
        (gemm, {"transB": 0}, "to equal dimension"),
        (gemm, {"activation": "Relu"}, "not one of"),
        (gemm, {"dtype": TensorProto.INT8}, "cannot give int8"),
        (gemm, {"x3": f32([1, 2])}, "of one element"),
        (cases["matmul"], {"order_A": COL32}, "order_A=2, which is in tiles"),
        (cases["matmul"], {"order_B": 7}, "order_B is 7"),
        (cases["matmul"], {"x3": f32([1, 2])}, "needs shape [32]"),
        (cases["matmul"], {"x0": whole("f", 2, 64)}, "needs int8"),
        (cases["gelu"], {"order_X": ROWS, "order_Y": COL32}, "the order of its output"),
        (cases["attention"], {"unidirectional": 1}, "or unidirectional"),
        (nbits(4, 1)[0], {"weight_prepacked": 3}, "weight_prepacked is 3"),
        (nbits(4, 1)[0], {"K": 100, "x0": whole("f", 3, 100)}, "not whole tiles"),
    ]


@pytest.mark.parametrize(
    "case, changes, words", faults(), ids=lambda x: x if type(x) is str else ""
)
def test_a_fault_is_reported_at_its_node(reference, case, changes, words):
    check_fault(reference, case, words, changes)
