"""Attention on Hopper multiplies FP8 queries and keys as they are."""

import re

import numpy as np
import pytest

from support import as_model, expected_outputs
from support.codes import E4M3, E5M2, rng, small

NAMES = {E4M3: "float8e4m3fn", E5M2: "float8e5m2", np.int8: "int8"}
ENV = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
ON_CODES = r"attention .* from float8\w+ x float8\w+, values in \w+ by attention pipeline"


@pytest.fixture
def hopper(cuda):
    if "sm_90" not in cuda.inspect("g (float[1] x) => (y) { y = Relu(x) }", env=ENV):
        pytest.skip("the GPU is no Hopper")
    return cuda


def enough_heads(cuda):
    return 2 if cuda.name == "twin" else 64


def attention(heads, depth, types=(E4M3, E4M3), rows=70, keys=300, width=16, scale="s", batch="B"):
    """Each head is a strided view."""
    ports = f"""{NAMES[types[0]]}[{batch}, {rows}, {heads}, {depth}] q,
        {NAMES[types[1]]}[{batch}, {keys}, {heads}, {depth}] k,
        float[{batch}, {keys}, {heads}, {width}] v"""
    text = f"""g ({ports}{", float given" * (scale == "given")}) => (y) {{
        qd = DequantizeLinear(q, {scale})   queries = Transpose <perm = [0, 2, 1, 3]> (qd)
        kd = DequantizeLinear(k, s)         keys = Transpose <perm = [0, 2, 3, 1]> (kd)
        values = Transpose <perm = [0, 2, 1, 3]> (v)
        r = MatMul(queries, keys)   p = Softmax(r)   y = MatMul(p, values) }}"""
    return as_model(text, constants={"s": np.float32(0.125)})


def check(
    cuda, depth, types=(E4M3, E4M3), precision="fp16", width=16, only="", rows=70, heads=None
):
    """The codes are small whole numbers, whose sums are exact."""
    heads = heads or enough_heads(cuda)
    model = attention(heads, depth, types, rows, width=width)
    inputs = {
        "q": rng.integers(-6, 7, (2, rows, heads, depth)).astype(types[0]),
        "k": rng.integers(-6, 7, (2, 300, heads, depth)).astype(types[1]),
        "v": rng.integers(-8, 9, (2, 300, heads, width)).astype("f") / 8,
    }
    q, k, v = (x.astype("d").swapaxes(1, 2) for x in inputs.values())
    powers = np.exp(q @ k.swapaxes(2, 3) / 64)
    flags = [f"--precision={precision}", f"--shape=q:2x{rows}x{heads}x{depth}"]
    settings = {"env": ENV | {"TENON_CUDA_ONLY": only}, "flags": flags}
    np.testing.assert_allclose(
        cuda.run(model, inputs, **settings)["y"],
        powers / powers.sum(3, keepdims=True) @ v,
        atol=1e-3 if precision == "fp16" else 8e-3,
    )
    plan = cuda.inspect(model, **settings)
    assert re.search(ON_CODES, plan)
    return plan


@pytest.mark.parametrize(("depth", "width"), [(16, 8), (48, 72), (80, 80), (160, 40), (256, 256)])
def test_head_sizes(hopper, depth, width):
    check(hopper, depth, width=width)


def test_ragged_heads_are_padded_for_many_queries(hopper):
    check(hopper, 20, width=8, rows=2048, heads=2)


@pytest.mark.parametrize("types", [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)])
def test_both_kinds_of_code(hopper, types):
    check(hopper, 48, types, precision="bf16")


@pytest.mark.parametrize("rows", [128, 192, 256])
def test_codes_are_read_where_they_lie(hopper, rows):
    plan = check(hopper, 64, only=f"pipeline {rows}x")
    assert f"pipeline {rows}x" in plan and not re.search("map +float8", plan)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"types": (np.int8, np.int8)}, "this device has no attention on int8"),
        ({"types": (E4M3, np.int8)}, "this device has no attention on int8"),
        ({"rows": 20}, "its queries or keys may be few"),
        ({"keys": "N"}, "its queries or keys may be few"),
        ({"scale": "given"}, "a scale is not one constant"),
        ({"heads": 1}, "it has too few queries to fill the device"),
        ({"depth": 24}, "its codes would take a copy"),
        ({"keys": 2**26}, "an operand is too large"),
    ],
)
def test_wider_attention_says_why(hopper, changes, reason):
    model = attention(**{"heads": 8 * enough_heads(hopper), "depth": 32, "batch": 1} | changes)
    plan = hopper.inspect(model, env=ENV, flags=["--precision=fp16"])
    assert re.search(
        rf"from float16 (x \w+, values in \w+ \(queries |\()widened: {reason}\) by att", plan
    )


@pytest.mark.parametrize("length", [40, 256])
@pytest.mark.parametrize("joined", [False, True])
def test_projections_write_the_operands(hopper, joined, length):
    """One quantiser follows all three, or each has its own."""
    batch = enough_heads(hopper) // 2
    quantized = (
        "{0}q = QuantizeLinear({0}, {1}, z)   {0}d = DequantizeLinear({0}q, {1}, z)\n".format
    )
    nodes = "xd = DequantizeLinear(x, s)\n"
    if joined:
        nodes += f"""wd = DequantizeLinear(w, s)   a = MatMul(xd, wd)   {quantized("a", "s")}
            qd, kd, vd = Split <axis = 2, num_outputs = 3> (ad)\n"""
    for name, scale in () if joined else zip("qkv", "stu", strict=True):
        nodes += f"w{name}d = DequantizeLinear(w{name}, s)   {name} = MatMul(xd, w{name}d)\n"
        nodes += quantized(name, scale)
    for name, order in {"q": "1, 3", "k": "3, 1", "v": "1, 3"}.items():
        nodes += f"{name}h = Reshape({name}d, heads)\n"
        nodes += f"{name}t = Transpose <perm = [0, 2, {order}]> ({name}h)\n"
    weights = {"w": 192} if joined else {"wq": 64, "wk": 64, "wv": 64}
    constants = {name: small(E4M3, 32, width) for name, width in weights.items()}
    constants |= {"s": np.float32(2**-3), "t": np.float32(2**-4), "u": np.float32(2**-5)}
    constants |= {"z": np.array(0, E4M3), "heads": np.array([0, 0, 2, 32])}
    text = f"""g (float8e4m3fn[{batch}, {length}, 32] x) => (y) {{ {nodes}
        r = MatMul(qt, kt)   p = Softmax(r)   y = MatMul(p, vt) }}"""
    model, inputs = as_model(text, constants=constants), {"x": small(E4M3, batch, length, 32)}
    settings = {"env": ENV, "flags": ["--precision=fp16"]}
    [expected] = expected_outputs(model, inputs, "reference")
    np.testing.assert_allclose(hopper.run(model, inputs, **settings)["y"], expected, atol=2e-3)
    plan = hopper.inspect(model, **settings)
    assert bool(re.search(ON_CODES, plan)) == (length == 256 and not joined)
    assert " map " not in plan.split(" attention ")[0]


@pytest.mark.parametrize("length", ["3072", "N"])
def test_a_window_of_a_cache_is_widened_alone(cuda, length):
    model = f"""g (float[4, 1, 32] q, float8e4m3fn[4, {length}, 32] cache) => (y)
        <int64[1] first = {{-1024}}, int64[1] end = {{{2**63 - 1}}}, int64[1] axis = {{1}}> {{
        recent = Slice(cache, first, end, axis)   v = DequantizeLinear(recent, s)
        k = Transpose <perm = [0, 2, 1]> (v)   r = MatMul(q, k)
        p = Softmax(r)   y = MatMul(p, v) }}"""
    plan = cuda.inspect(
        model, constants={"s": np.float32(0.5)}, env=ENV, flags=["--precision=fp16"]
    )
    assert " attention " in plan and f"float16[4, {length}, 32]" not in plan
