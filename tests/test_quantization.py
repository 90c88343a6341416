"""The operators that make, read and compute on quantised tensors."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from support import as_model

HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "trt" : 1]>\n'
E4M3 = ml_dtypes.float8_e4m3fn
SMALL_FLOATS = {
    "float8e4m3fn": E4M3,
    "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "float8e5m2": ml_dtypes.float8_e5m2,
    "float8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "float4e2m1": ml_dtypes.float4_e2m1fn,
}
INTEGERS = [np.int16, np.uint16, np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4]
INTEGERS += [ml_dtypes.int2, ml_dtypes.uint2]
on_host = pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return rng.uniform(0.02, 0.05, shape).astype(np.float32)


def test_small_floats_agree_with_ml_dtypes_on_every_pattern(device):
    inputs, constants, lines, expected = {}, {"one": np.float32(1)}, [], {}
    for name, dtype in SMALL_FLOATS.items():
        limits = ml_dtypes.finfo(dtype)
        every = np.arange(2**limits.bits, dtype=np.uint8).view(dtype)
        values = every.astype(np.float32)
        finite = np.unique(values[np.isfinite(values)])
        ties = (finite[1:] + finite[:-1]) / 2
        beyond = np.float32([1.03, 1.1, 1.2, 1e3, np.inf]) * finite[-1]
        x = [finite, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), beyond, -beyond]
        x = np.concatenate([*x, [-0.0, np.nan][: 1 + (limits.bits == 8)]], dtype=np.float32)
        inputs[f"x_{name}"] = x
        constants |= {f"every_{name}": every, f"zero_{name}": np.zeros((), dtype)}
        lines.append(f"read_{name} = DequantizeLinear(every_{name}, one)")
        expected[f"read_{name}"] = values
        for saturate in (0, 1):
            y = f"y{saturate}_{name}"
            lines.append(
                f"q{y} = QuantizeLinear <saturate = {saturate}> (x_{name}, one, zero_{name})"
            )
            lines.append(f"{y} = DequantizeLinear(q{y}, one)")
            with np.errstate(all="ignore"):
                limited = np.clip(x, finite[0], finite[-1]) if saturate else x
                expected[y] = limited.astype(dtype).astype(np.float32)
    ports = [", ".join(f"float[{len(v)}] {k}" for k, v in d.items()) for d in (inputs, expected)]
    model = f"g ({ports[0]}) => ({ports[1]}) {{ {' '.join(lines)} }}"
    found = device.run(model, inputs, opset=23, constants=constants)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, name)
        zeros = values == 0
        np.testing.assert_array_equal(np.signbit(found[name][zeros]), np.signbit(values[zeros]))


@on_host
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), "axis = 0"), ((10,), "axis = -1"), ((6, 3), "axis = 1, block_size = 4")],
)
def test_integer_codes_round_halves_to_even_and_saturate(device, shape, attributes):
    constants, lines = {"s": np.exp2(rng.integers(-2, 2, shape)).astype(np.float32)}, []
    for i, dtype in enumerate(INTEGERS):
        constants[f"z{i}"] = codes(dtype, *shape)
        lines.append(f"q{i} = QuantizeLinear <{attributes}> (x, s, z{i})")
        lines.append(f"y{i} = DequantizeLinear <{attributes}> (q{i}, s, z{i})")
    outputs = ", ".join(f"float[6, 10] y{i}" for i in range(len(INTEGERS)))
    x = np.round(floats(6, 10) * 8 * 10.0 ** np.arange(6)[:, None]).astype(np.float32) / 8
    model = f"g (float[6, 10] x) => ({outputs}) {{ {' '.join(lines)} }}"
    device.check(model, {"x": x}, opset=25, constants=constants, oracle="reference", rtol=0, atol=0)


def test_dynamic_quantisation(device):
    model = """g (float[N, 7] x) => (uint8[N, 7] q, float s, uint8 z) {
        q, s, z = DynamicQuantizeLinear(x) }"""
    data = [floats(5, 7), np.abs(floats(900, 7)), -np.abs(floats(1, 7)), np.zeros((2, 7), "f")]
    device.check(model, *({"x": x} for x in data))


def test_integer_matmul_is_exact_beyond_float32(device):
    model = "g (uint8[N, 2048] a) => (int32[N, 16] y) { y = MatMulInteger(a, b, za, zb) }"
    b = rng.integers(100, 128, (2048, 16)).astype(np.int8)
    a = rng.integers(230, 256, (3, 2048)).astype(np.uint8)
    constants = {"b": b, "za": np.uint8(3), "zb": codes(np.int8, 16)}
    expected = (a.astype(np.int32) - 3) @ (b.astype(np.int32) - constants["zb"])
    device.check(model, {"a": a}, constants=constants, expected=[[expected]])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_products(device, dtype):
    t = np.dtype(dtype).name
    model = f"""g ({t}[N, 16, 5, 6] x, {t}[2, N, 32] a)
        => (int32[N, 8, 5, 6] c, {t}[N, 8, 3, 3] qc, int32[2, N, 24] m, {t}[2, N, 24] qm) {{
        c = ConvInteger <pads = [1, 1, 1, 1]> (x, w, z, zw)
        qc = QLinearConv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, s, z, w, sw, zero, sy, z, bias)
        m = MatMulInteger(a, b, z, zb)
        qm = QLinearMatMul(a, s, z, b, sb, zb, sy, z) }}"""
    constants = {"w": codes(np.int8, 8, 16, 3, 3), "b": codes(np.int8, 32, 24)}
    constants |= {"z": dtype(37), "zw": np.int8(-5), "zero": np.int8(0), "zb": codes(np.int8, 24)}
    constants |= {"s": scales(), "sw": scales(8), "sb": scales(24), "sy": np.float32(2)}
    constants["bias"] = codes(np.int16, 8).astype(np.int32)
    inputs = {"x": codes(dtype, 2, 16, 5, 6), "a": codes(dtype, 2, 2, 32)}
    device.check(model, inputs, constants=constants, oracle="reference")


@on_host
@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros"),
    [(4, 96, 32, None), (4, 75, 16, "packed"), (4, 64, 32, "float"), (8, 64, 32, "packed")]
    + [(2, 160, 32, "packed")],
)
def test_matmul_nbits(device, bits, depth, block, zeros):
    blocks = -(-depth // block)
    constants = {"b": codes(np.uint8, 20, blocks, block * bits // 8), "bias": floats(20)}
    constants["s"] = floats(20 * blocks) / 2**bits
    if zeros == "packed":
        constants["z"] = codes(np.uint8, 20, -(-blocks * bits // 8))
    elif zeros:
        constants["z"] = floats(20, blocks) + 8
    model = f"""{HEADER} g (float[2, N, {depth}] a) => (float[2, N, 20] y) {{
        y = com.microsoft.MatMulNBits <K = {depth}, N = 20, bits = {bits}, block_size = {block}>
            (a, b, s, {"z" if zeros else ""}, , bias) }}"""
    device.check(model, {"a": floats(2, 3, depth)}, constants=constants)


def test_gather_block_quantized(reference):
    model = f"""{HEADER} g (int64[2, 3] i) => (float[2, 3, 48] y, float[2, 3, 48] w) {{
        y = com.microsoft.GatherBlockQuantized <block_size = 16> (nibbles, i, s, z)
        w = com.microsoft.GatherBlockQuantized <block_size = 16> (bytes, i, s, packed) }}"""
    constants = {"nibbles": codes(ml_dtypes.int4, 9, 48), "z": codes(ml_dtypes.int4, 9, 3)}
    constants |= {"bytes": codes(np.uint8, 9, 24), "packed": codes(np.uint8, 9, 2)}
    constants["s"] = floats(9, 3)
    reference.check(model, {"i": np.array([[0, 8, -1], [3, -9, 3]])}, constants=constants)


def test_onnxruntime_operator_forms(reference):
    nodes = [
        "QLinearAdd(x, s, z, x, t, z, t, z)",
        "QLinearMul(x, s, z, x, t, z, one, z)",
        "QLinearSigmoid(x, s, z, t, z)",
        "QLinearLeakyRelu <alpha = 0.3> (x, s, z, t, z)",
        "QLinearSoftmax <axis = -1, opset = 13> (x, s, z, fine, zero)",
        "QLinearGlobalAveragePool <channels_last = 1> (x, s, z, t, z)",
        "QLinearAveragePool <kernel_shape = [2, 2]> (x, s, z, t, z)",
        "QLinearConcat <axis = 1> (t, z, x, s, z, x, t, zero)",
        "QGemm <transB = 1, alpha = 0.5> (a, s, z, b, sb, zb, bias, one, z)",
        "QGemm(a, s, z, b, sb, zb)",
        "MatMulIntegerToFloat(a, b, s, sb, z, zb, sb)",
        "DynamicQuantizeMatMul(f, b, sb, zb, sb)",
    ]
    lines = " ".join(f"y{i} = com.microsoft.{node}" for i, node in enumerate(nodes))
    constants = {"s": scales(), "t": scales(), "one": np.float32(1), "fine": np.float32(1 / 256)}
    constants |= {"z": np.uint8(101), "zero": np.uint8(0), "b": codes(np.uint8, 8, 8)}
    constants |= {"sb": scales(8), "zb": codes(np.uint8, 8), "bias": np.arange(8, dtype=np.int32)}
    ports = "uint8[2, 3, 4, 5] x, uint8[4, 8] a, float[4, 8] f"
    model = as_model(f"{HEADER} g ({ports}) => () {{ {lines} }}", constants=constants)
    for i in range(len(nodes)):
        model.graph.output.append(helper.make_tensor_value_info(f"y{i}", 2 if i < 9 else 1, None))
    inputs = {"x": codes(np.uint8, 2, 3, 4, 5), "a": codes(np.uint8, 4, 8), "f": floats(4, 8)}
    reference.check(model, inputs)


GGUF = """q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq4_nl iq4_xs tq1_0
    tq2_0 mxfp4 nvfp4 q1_0 q2_0"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_blocks(reference):
    layouts = pytest.importorskip("onnx.reference.ops.op_dequantize_packed")
    inputs, outputs, lines = {}, [], []
    for name in GGUF.split():
        elements, size = layouts.GGUF_BLOCK_SIZES[layouts.GGUF_FORMATS[f"gguf:{name}"]]
        inputs[name] = codes(np.uint8, 4096 // elements * size)
        inputs[name][:: 2 * size], inputs[name][size :: 4 * size] = 255, 127
        outputs.append(f"float[8, 512] y_{name}")
        attributes = f'format = "gguf:{name}", shape = [8, 512], output_dtype = 1'
        lines.append(f"y_{name} = DequantizePacked <{attributes}> ({name})")
    ports = ", ".join(f"uint8[{len(data)}] {name}" for name, data in inputs.items())
    model = f"g ({ports}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
    reference.check(model, inputs, opset=29, oracle="reference", rtol=0, atol=0)


def to_fp8(x):
    return np.clip(x, -448, 448).astype(E4M3)


def test_transformer_engine_with_constant_and_current_scales(device):
    model = f"""{HEADER} g (float[N, 40] x) => (uint8[N, 40] q, float[N, 40] y, float[N, 40] c) {{
        q = trt.TRT_FP8QuantizeLinear(x, s)
        y = trt.TRT_FP8DequantizeLinear(q, s)
        size = Abs(x)
        peak = ReduceMax <keepdims = 0> (size)
        now = Div(peak, top)
        cq = trt.TRT_FP8QuantizeLinear(x, now)
        c = trt.TRT_FP8DequantizeLinear(cq, now) }}"""
    x, s, top = floats(6, 40), np.float32(0.004), np.float32(448)
    now = np.abs(x).max() / top
    q = to_fp8(x / s)
    expected = [q.view(np.uint8), q.astype("f") * s, to_fp8(x / now).astype("f") * now]
    device.check(model, {"x": x}, constants={"s": s, "top": top}, expected=[expected], rtol=1e-6)


def test_transformer_engine_microscaling(device):
    model = f"""{HEADER} g (float[N, 64] x) => (uint8[N, 64] q, uint8[N, 2] e, float[N, 64] y,
                                                float[N, 64] p) {{
        q, e = trt.TRT_MXFP8DynamicQuantize(x)
        y = trt.TRT_MXFP8DequantizeLinear(q, e)
        padded = Pad(e, pads)
        p = trt.TRT_MXFP8DequantizeLinear(q, padded) }}"""
    x = floats(4, 2, 32) * np.float32([1, 1e-9, 1e12, 0])[:, None, None]
    x[0, 0, 0] = 448
    peaks = np.maximum(np.abs(x).max(-1) / np.float32(448), 2.0**-127)
    exponents = np.ceil(np.log2(peaks.astype(np.float64)))
    q = to_fp8(x / np.exp2(exponents)[..., None])
    y = (q.astype("f") * np.exp2(exponents)[..., None]).astype("f").reshape(4, 64)
    expected = [q.view(np.uint8).reshape(4, 64), (exponents + 127).astype(np.uint8), y, y]
    constants = {"pads": np.array([0, 0, 124, 2])}
    device.check(model, {"x": x.reshape(4, 64)}, constants=constants, expected=[expected], atol=0)


@pytest.mark.parametrize(
    ("node", "scale", "message"),
    [
        ("QuantizeLinear(x, s)", 0, "is 0, and must be a number other than zero"),
        ("QuantizeLinear(x, s)", [1, 1, np.nan], "is nan at element 2"),
        ("QuantizeLinear(x, s)", [1, 1], "has shape [2]; along axis 1 of [4, 3]"),
        ("QuantizeLinear(x, s)", np.ones((4, 3)), "has shape [4, 3]"),
        ("QuantizeLinear <block_size = 2> (x, s)", np.ones((4, 3)), "needs shape [4, 2]"),
        ("QuantizeLinear <axis = 2> (x, s)", [1, 1, 1], "axis 2 is out of range"),
        ("QuantizeLinear <output_dtype = 3> (x, s, z)", 1, "zero point is uint8"),
        ("DequantizeLinear(q, s)", np.nan, "is nan, and must be a number"),
        ("DequantizeLinear(x, s)", 1, "does not take float32"),
        ("QLinearMatMul(q, s, z, b, s, z, s, z)", 0, "must be a number other than zero"),
        ("trt.TRT_FP8QuantizeLinear(x, s)", -1, "is -1, and must be positive"),
        ("trt.TRT_FP8QuantizeLinear(x, s)", [1, 1, 1], "one element"),
        ("trt.TRT_FP8DequantizeLinear(q, s)", 0, "is 0, and must be positive"),
    ],
)
def test_bad_scales_name_the_node(reference, node, scale, message):
    model = f"{HEADER} g (float[4, 3] x, uint8[4, 3] q) => (y) {{ [culprit] y = {node} }}"
    constants = {"s": np.float32(scale), "z": np.uint8(0), "b": codes(np.uint8, 3, 2)}
    error = reference.tenon("run", reference.save(model, constants=constants), status=2).stderr
    assert message in error
    assert "at node culprit" in error


def test_scales_that_the_standard_defines_are_taken(reference):
    model = """g (float[4, 3] x) => (float[4, 3] y) {
        q = QuantizeLinear(x, negative, z)
        y = DequantizeLinear(q, any) }"""
    constants = {"negative": np.float32(-0.1), "z": np.int8(0), "any": np.float32([0, -1, 2])}
    reference.check(model, {"x": floats(4, 3)}, constants=constants)
