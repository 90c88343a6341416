"""Quantised matmuls and convolutions as products of their codes."""

import re

import ml_dtypes
import numpy as np
import pytest

from support import as_model, expected_outputs, tenon
from support.codes import E4M3, E5M2, check_exactly, forms, powers, rng, small
from support.command import TWIN
from support.devices import GPU
from support.tilings import RETUNED

HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "trt" : 1]>\n'


def layers(rows, depth, width, dtype, zero):
    """Two quantised layers, the second with a quantised residual and a ReLU."""
    weights = np.int8 if np.issubdtype(dtype, np.integer) else E4M3
    model = f"""g (float[{rows}, {depth}] x) => (float[{width}, {rows}] y) {{
        xq = QuantizeLinear(x, s, z)      xd = DequantizeLinear(xq, s, z)
        ud = DequantizeLinear(u, su)      h = Gemm(xd, ud, bias)
        hq = QuantizeLinear(h, t, z)      hd = DequantizeLinear(hq, t, z)
        vd = DequantizeLinear <axis = 0> (v, su)
        p = Gemm <transB = 1> (hd, vd)    sum = Add(p, hd)    r = Relu(sum)
        rq = QuantizeLinear(r, w, z)      turned = Transpose(rq)
        y = DequantizeLinear(turned, w, z) }}"""
    constants = {"u": small(weights, depth, width), "v": small(weights, width, width)}
    constants |= {"su": powers(width), "bias": small("f", width), "z": np.array(zero, dtype)}
    constants |= {"s": np.float32(0.5), "t": np.float32(8), "w": np.float32(16)}
    return model, {"x": small("f", rows, depth) * np.float32(0.75)}, constants


@pytest.mark.parametrize(
    ("label", "rows", "depth", "width", "dtype", "zero", "types"),
    [
        ("mma 64x64", 70, 150, 72, np.uint8, 101, "uint8 x int8"),
        ("mma 32x32", 33, 300, 35, E4M3, 0, "float8_e4m3fn x float8_e4m3fn"),
        ("128x64 teams 1x2", 150, 272, 80, np.int8, -128, "uint8 x int8"),
        ("128x96 teams 1x2", 130, 48, 112, E4M3, 0, "float8_e4m3fn x float8_e4m3fn"),
        ("prompt 64x32", 70, 400, 48, np.uint8, 128, "int8 x int8"),
        ("streaming 8x", 3, 2200, 35, np.uint8, 101, "uint8 x int8"),
        ("streaming 16x", 11, 150, 48, np.int8, 0, "int8 x int8"),
        ("streaming 8x", 1, 300, 32, E4M3, 0, "float8_e4m3fn x float8_e4m3fn"),
        ("prompt 64x16", 9, 32, 32, E5M2, 0, "float8_e5m2 x float8_e4m3fn"),
    ],
)
def test_layers(cuda, label, rows, depth, width, dtype, zero, types):
    problem = layers(rows, depth, width, dtype, zero)
    plan = check_exactly(cuda, *problem, label, f"from {types}", env=forms(label))
    assert "widened" not in plan or cuda.name == "cuda"


@pytest.mark.parametrize("label", ["mma 64x64", "128x64 teams 2x2", "prompt 64x32"])
@pytest.mark.parametrize(
    ("dtype", "zeros", "scales", "flipped"),
    [
        (np.uint8, (130, 0, 0), (0.25, 1, 0.5), 0),
        (np.int8, (-8, 12, 6), (0.25, 0.125, 0.5), 0),
        (np.uint8, (117, 99, 40), (0.2137, 0.0713, 0.1531), 0.002),
        (np.int8, (-3, 5, 6), (0.2137, 0.0713, 0.1531), 0.002),
    ],
)
def test_a_sum_of_two_quantised_values(cuda, label, dtype, zeros, scales, flipped):
    """As ONNX Runtime writes a residual block. Some of each quantiser's values saturate."""
    kind = np.dtype(dtype).name
    model = f"""g (int8[200, 48] x, {kind}[200, 64] skip) => ({kind}[200, 64] y) {{
        xd = DequantizeLinear(x, one)    wd = DequantizeLinear(w, one)
        p = MatMul(xd, wd)
        pq = QuantizeLinear(p, s0, z0)   pd = DequantizeLinear(pq, s0, z0)
        sd = DequantizeLinear(skip, s1, z1)
        sum = Add(pd, sd)
        y = QuantizeLinear(sum, s2, z2) }}"""
    constants = {"one": np.float32(1), "w": small(np.int8, 48, 64)}
    for i in range(3):
        constants |= {f"s{i}": np.float32(scales[i]), f"z{i}": np.array(zeros[i], dtype)}
    model, dump = as_model(model, constants=constants), cuda.new_path("kernels")
    inputs = {"x": small(np.int8, 200, 48), "skip": rng.integers(0, 256, (200, 64)).astype(dtype)}
    env = forms(label) | {"TENON_DUMP": str(dump)}
    found = cuda.run(model, inputs, env=env, flags=["--precision=fp16"])["y"]
    off = np.abs(found.astype(int) - expected_outputs(model, inputs, "reference")[0])
    assert off.max() <= 1 and off.mean() <= flipped
    assert any("0x1p+39" in source.read_text() for source in dump.glob("matmul*.cu"))


def test_quantisers_are_fused_into_the_products(cuda):
    model, _, constants = layers(64, 64, 64, np.int8, -128)
    plan = cuda.inspect(model, constants=constants, env=forms("mma"))
    assert "4 in each run" in plan
    assert "matmul    uint8[64, 64] from uint8 x int8" in plan


@pytest.mark.parametrize(("weights", "dtype"), [("w", np.int8), ("w", E4M3), ("wd", np.uint8)])
def test_a_product_of_floats_quantises_its_result(device, weights, dtype):
    model = f"""g (float[20, 32] x) => (float[20, 32] y, float[32, 20] t) {{
        wd = DequantizeLinear(nibbles, one)
        p = MatMul(x, {weights})   q = QuantizeLinear(p, s, z)
        y = DequantizeLinear(q, s, z)
        turned = Transpose(q)   t = DequantizeLinear(turned, s, z) }}"""
    constants = {"w": small("f", 32, 32), "nibbles": small(ml_dtypes.int4, 32, 32)}
    constants |= {"one": np.float32(1), "s": np.float32(0.25), "z": np.array(0, dtype)}
    phrases = [f"matmul    {np.dtype(dtype).name}["] * (device.flag == "cuda")
    env = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    inputs = {"x": small("f", 20, 32)}
    check_exactly(device, model, inputs, constants, *phrases, env=env, flags=["--precision=fp16"])


def test_fp8_runs_in_float16_where_there_is_none(cuda):
    model, inputs, constants = layers(20, 64, 32, E4M3, 0)
    constants["u"] = (constants["u"].astype("f") * 128).astype(E4M3)
    constants |= {"s": np.float32(2**-7), "su": constants["su"] / 128}
    reason = "from float16 (widened: this device has no matmul of float8_e4m3fn by float8_e4m3fn)"
    flags = ["--arch=sm_80", "--precision=fp16"]
    check_exactly(cuda, model, inputs, constants, reason, flags=flags, env={"TENON_CUDA_TUNE": "0"})


@pytest.mark.parametrize(
    ("label", "channels", "window", "zero"),
    [
        ("mma", 24, "pads = [1, 1, 1, 1]", 5),
        ("teams", 64, "pads = [1, 0, 1, 2], dilations = [1, 2]", -128),
        ("teams", 64, "pads = [1, 1, 1, 2]", 0),
        ("prompt", 144, "pads = [1, 1, 1, 1], strides = [2, 2]", 0),
        ("teams", 3, "pads = [1, 1, 1, 1], strides = [2, 2]", -14),
    ],
)
def test_convolutions(cuda, label, channels, window, zero):
    model = f"""g (float[2, {channels}, 9, 7] x) => (float[2, 32, H, W] y) {{
        xq = QuantizeLinear(x, s, z)      xd = DequantizeLinear(xq, s, z)
        wd = DequantizeLinear <axis = 0> (w, sw)
        c = Conv <{window}> (xd, wd, bias)
        cq = QuantizeLinear(c, s, z)      y = DequantizeLinear(cq, s, z) }}"""
    constants = {"w": small(np.int8, 32, channels, 3, 3), "sw": powers(32), "bias": small("f", 32)}
    constants |= {"s": np.float32(0.5), "z": np.int8(zero)}
    inputs = {"x": small("f", 2, channels, 9, 7)}
    check_exactly(cuda, model, inputs, constants, label, "int8 x int8", env=forms(label))


@pytest.mark.parametrize("channels", [16, 64, 144])
def test_convolutions_that_fetch_their_codes_once(cuda, channels):
    model = f"""g (float[N, {channels}, 21, 18] x) => (float[N, 32, 21, 18] y) {{
        xq = QuantizeLinear(x, s, z)      xd = DequantizeLinear(xq, s, z)
        wd = DequantizeLinear <axis = 0> (w, sw)
        c = Conv <pads = [1, 1, 1, 1]> (xd, wd, bias)
        cq = QuantizeLinear(c, t, z)      y = DequantizeLinear(cq, t, z) }}"""
    constants = {"w": small(np.int8, 32, channels, 3, 3), "sw": powers(32), "bias": small("f", 32)}
    constants |= {"s": np.float32(0.5), "t": np.float32(2), "z": np.int8(0)}
    inputs = {"x": small("f", 2, channels, 21, 18)}
    check_exactly(cuda, model, inputs, constants, "halo", "int8 x int8", env=forms("halo"))


def test_batches_with_zero_points_and_scales_on_both_sides(device):
    model = """g (uint8[B, 5, K] a, uint8[B, K, 7] b, float[5] sa, uint8[7] zb)
        => (float[B, 5, 7] y) {
        ad = DequantizeLinear(a, sa, za)
        bd = DequantizeLinear <axis = 2> (b, sb, zb)
        y = MatMul(ad, bd) }"""
    inputs = {"a": small(np.uint8, 3, 5, 21, around=200), "b": small(np.uint8, 3, 21, 7, around=9)}
    inputs |= {"sa": powers(5), "zb": small(np.uint8, 7, around=9)}
    constants = {"za": small(np.uint8, 5, around=200), "sb": powers(7)}
    phrases = ["uint8 x int8"] * (device.flag == "cuda")
    check_exactly(device, model, inputs, constants, *phrases, env={"TENON_CUDA_TUNE": "0"})


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("wd = DequantizeLinear <axis = 0> (w, each) y = MatMul(xd, wd)", "varies along the depth"),
        ("wd = Cast <to = 1> (x) t = Transpose(wd) y = MatMul(xd, t)", "second operand is not"),
    ],
)
def test_a_fallback_gives_its_reason(cuda, nodes, reason):
    model = f"""g (float[16, 16] x) => (float[16, 16] y) {{
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)  {nodes} }}"""
    constants = {"s": np.float32(0.5), "z": np.int8(0), "w": small(np.int8, 16, 16)}
    constants["each"] = powers(16)
    check_exactly(cuda, model, {"x": small("f", 16, 16)}, constants, reason)


@pytest.mark.parametrize(
    ("label", "kind", "rows", "depth", "block", "dtype"),
    [
        ("8x32 split 8", "float16", 1, 1120, 32, ml_dtypes.int4),
        ("8x32 split 8 warps 24", "float16", 3, 1408, 128, ml_dtypes.uint4),
        ("8x32 split 16 warps 32", "float16", 1, 736, 32, ml_dtypes.int4),
        ("16x32", "float", 11, 200, 64, ml_dtypes.uint4),
        ("64x128 split 2", "float16", 70, 384, 128, ml_dtypes.uint4),
        ("32x32", "float", 20, 96, 96, ml_dtypes.int4),
        ("diagonal nibbles 1 by 32 warps 12", "float16", 1, 32, 32, ml_dtypes.int4),
        ("diagonal nibbles 1 by 32 warps 8", "float16", 1, 16480, 32, ml_dtypes.uint4),
        ("diagonal nibbles 2", "float16", 2, 4288, 64, ml_dtypes.int4),
        ("diagonal nibbles 2", "float16", 2, 1000, 128, ml_dtypes.uint4),
        ("staged nibbles 5", "float16", 5, 4704, 32, ml_dtypes.uint4),
        ("staged nibbles 8", "float16", 8, 256, 128, ml_dtypes.int4),
        ("staged nibbles 11 by 32 warps 12", "float16", 11, 200, 64, ml_dtypes.uint4),
        ("staged nibbles 16 by 32 warps 8", "float16", 16, 6464, 64, ml_dtypes.int4),
        ("unpacking 32x64", "float16", 70, 1696, 32, ml_dtypes.int4),
        ("unpacking 48x128", "float16", 50, 200, 64, ml_dtypes.uint4),
        ("unpacking 256x128", "float16", 260, 64, 64, ml_dtypes.int4),
        ("unpacking 64x192", "float16", 40, 384, 128, ml_dtypes.uint4),
        ("unpacking 144x256", "float16", 150, 96, 32, ml_dtypes.uint4),
    ],
)
def test_four_bit_weights(cuda, label, kind, rows, depth, block, dtype):
    model = f"""g ({kind}[{rows}, {depth}] x) => ({kind}[{rows}, 45] y) {{
        wd = DequantizeLinear <axis = 0, block_size = {block}> (w, s, z)
        p = Gemm(x, wd, bias)
        y = Relu(p) }}"""
    real, blocks = {"float": np.float32, "float16": np.float16}[kind], -(-depth // block)
    w, z = (rng.integers(0, 16, (n, 45)).astype(np.uint8).view(dtype) for n in (depth, blocks))
    constants = {"w": w, "z": z, "s": powers(blocks, 45).astype(real), "bias": small(real, 45)}
    x = rng.integers(-1, 2, (rows, depth)).astype(real)
    check_exactly(cuda, model, {"x": x}, constants, label, "x 4 bits", env=forms(label))


@pytest.mark.parametrize(
    ("label", "precision", "block"),
    [("unpacking 32x256", "fp16", 128), ("unpacking 48x128", "bf16", 32)],
)
def test_four_bit_weights_for_any_number_of_rows(cuda, label, precision, block):
    """A block takes several tiles, and the second product has a residual and a quantiser."""
    model = f"""g (float[N, 128] x) => (float[N, 328] y, int8[N, 128] q) {{
        wd = DequantizeLinear <axis = 0, block_size = {block}> (w, s)    y = MatMul(x, wd)
        vd = DequantizeLinear <axis = 0, block_size = {block}> (v, t)    p = MatMul(x, vd)
        sum = Add(p, x)   q = QuantizeLinear(sum, half, z) }}"""
    constants = {"w": small(ml_dtypes.int4, 128, 328), "s": powers(128 // block, 328)}
    constants |= {"v": small(ml_dtypes.int4, 128, 128), "t": powers(128 // block, 128)}
    constants |= {"half": np.float32(0.5), "z": np.int8(3)}
    flags = [f"--precision={precision}"]
    for rows in 1, 2500 if cuda.name == "cuda" else 100:
        inputs = {"x": rng.integers(-1, 2, (rows, 128)).astype("f")}
        plan = check_exactly(cuda, model, inputs, constants, label, env=forms(label), flags=flags)
    assert plan.count("x 4 bits") == 2


@pytest.mark.parametrize(
    ("label", "panels", "precision"),
    [
        ("diagonal nibbles 1 by", 3, "fp16"),
        ("diagonal nibbles 2 by", 2, "fp16"),
        ("staged nibbles 1 by", 3, "bf16"),
        ("staged nibbles 2 by", 4, "bf16"),
        ("staged nibbles 8 by", 4, "fp16"),
        ("staged nibbles 16 by", 3, "bf16"),
    ],
)
def test_four_bit_kernels_for_few_rows_are_right_at_any_number(cuda, label, panels, precision):
    """A block takes several panels, and the last block has fewer."""
    width = 32 * panels * (131 if cuda.name == "cuda" else 3) + 5
    model = f"""g (float[N, 160] x) => (float[N, {width}] y) {{
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s, z)   y = MatMul(x, wd) }}"""
    constants = {"w": small(ml_dtypes.int4, 160, width), "z": small(ml_dtypes.int4, 5, width)}
    constants["s"] = powers(5, width)
    for rows in 1, int(label.split()[2]) + 1:
        inputs = {"x": rng.integers(-1, 2, (rows, 160)).astype("f")}
        flags = [f"--precision={precision}"]
        plan = check_exactly(cuda, model, inputs, constants, label, env=forms(label), flags=flags)
    assert cuda.name == "cuda" or f"{label} {32 * panels} " in plan


def four_bit_error(cuda, x, w, zero, scale, precision):
    """Each output's distance from float64, by the likeliest kernel for two rows; and the output."""
    model = """g (float[2, 1024] x) => (float[2, 64] y) {
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s, z)   y = MatMul(x, wd) }"""
    x = x.astype({"fp16": np.float16, "bf16": ml_dtypes.bfloat16}[precision]).astype("f")
    constants = {"w": w.astype(ml_dtypes.uint4), "z": np.full((32, 64), zero, ml_dtypes.uint4)}
    model = as_model(model, constants=constants | {"s": np.full((32, 64), scale, "f")})
    settings = {"env": forms("nibbles"), "flags": [f"--precision={precision}"]}
    plan = cuda.inspect(model, **settings)
    assert ("diagonal" in plan) == ("sm_90" in plan and precision == "fp16")
    expected = x.astype("d") @ (w - zero) * scale
    return np.abs(cuda.run(model, {"x": x}, **settings)["y"] - expected), expected


@pytest.mark.parametrize(("size", "scale"), [(1, 1), (1e-6, 1e-20), (1e4, 1e20)])
def test_zero_points_taken_off_afterwards_lose_little(cuda, size, scale):
    """Positive rows and high zero points make the most to cancel."""
    x = rng.uniform(0, 4 * size, (2, 1024)) * np.where(np.arange(1024) % 29, 0.01, 1)
    error, expected = four_bit_error(cuda, x, rng.integers(13, 16, (1024, 64)), 14, scale, "fp16")
    assert np.linalg.norm(error) <= 2**-12 * np.linalg.norm(expected)


@pytest.mark.parametrize(("precision", "outlier"), [("fp16", 1e3), ("fp16", 6e4), ("bf16", 1e37)])
def test_an_outlier_at_a_zero_weight_leaves_little_behind(cuda, precision, outlier):
    x, w = rng.normal(0, 0.05, (2, 1024)), rng.integers(0, 16, (1024, 64))
    x[0, 5], x[1, 7], w[5], w[7] = outlier, outlier, 8, 8
    error, expected = four_bit_error(cuda, x, w, 8, 1, precision)
    assert error.max() <= (2**-13 * outlier if precision == "fp16" else 1e-4)


def test_four_bit_weights_are_timed_at_each_few_rows_that_have_a_kernel(cuda):
    model = """g (float16[N, 2048] x) => (float16[N, 1024] y) {
        wd = DequantizeLinear <axis = 0, block_size = 128> (w, s)   y = MatMul(x, wd) }"""
    constants = {"w": small(ml_dtypes.int4, 2048, 1024), "s": powers(16, 1024).astype("e")}
    path, engine = cuda.save(model, constants=constants), cuda.new_path("model.tenon")
    flags = ["-o", engine, "--verbose", "--seal", "--max-shape=x:16x2048"]
    env = RETUNED | {"TENON_TWIN_ARCH": "90", "TENON_CUDA_ONLY": "8x32 split 8 warps 16"}
    log = cuda.tenon("build", path, *flags, env=env).stderr
    assert {int(rows) for rows in re.findall(r"matmul 1x(\d+)x1024", log)} == {1, 2, 4, 8, 16}


@pytest.mark.parametrize("scale", [1e-6, 4e-3, 4e3])
def test_four_bit_weights_lose_about_what_float16_weights_do(cuda, scale):
    model = """g (float[32, 128] x) => (float[32, 64] y) {
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s)   y = MatMul(x, wd) }"""
    w, s = rng.integers(-8, 8, (128, 64)), (rng.uniform(1, 2, (4, 64)) * scale).astype("f")
    x, weights = small("f", 32, 128), w * s.repeat(32, 0)
    model = as_model(model, constants={"w": w.astype(ml_dtypes.int4), "s": s})
    found = cuda.run(model, {"x": x}, env=forms("unpacking"), flags=["--precision=fp16"])["y"]
    rounding = np.linalg.norm(x @ (weights.astype(np.float16) - weights))
    assert np.linalg.norm(found - x @ weights) <= 2 * rounding


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("precision", "after"), [("fp16", "Reciprocal"), ("bf16", "Sign")])
def test_every_four_bit_kernel_that_is_timed(cuda, precision, after, rows):
    """The tuner compares each with plain loops, and these epilogues magnify any rounding."""
    model = f"""g (float[{rows}, 192] x) => (float[{rows}, 72] y) {{
        wd = DequantizeLinear <axis = 0, block_size = 64> (w, s)
        p = MatMul(x, wd)   y = {after}(p) }}"""
    constants = {"w": small(ml_dtypes.int4, 192, 72), "s": powers(3, 72)}
    path, engine = cuda.save(model, constants=constants), cuda.new_path("model.tenon")
    flags = ["-o", engine, f"--precision={precision}", "--verbose"]
    log = cuda.tenon("build", path, *flags, env=RETUNED | {"TENON_TWIN_ARCH": "90"}).stderr
    assert " nibbles " in log
    hoppers = " unpacking " if rows > 16 else " diagonal " if precision == "fp16" else " staged "
    assert hoppers in log or "sm_90" not in cuda.inspect(model, constants=constants)
    assert "WRONG" not in log
    assert "dropped" not in log


def test_a_four_bit_matmul_prefetches_within_the_next_weights(cuda):
    model = """g (float[11, 96] x) => (float[11, 45] y) {
        first = DequantizeLinear <axis = 0, block_size = 32> (w, s)
        second = DequantizeLinear <axis = 0, block_size = 32> (v, t)
        hidden = MatMul(x, first)
        y = MatMul(hidden, second) }"""
    constants = {"w": small(ml_dtypes.int4, 96, 64), "s": powers(3, 64)}
    constants |= {"v": small(ml_dtypes.int4, 64, 45), "t": powers(2, 45)}
    inputs = {"x": small("f", 11, 96)}
    plan = check_exactly(cuda, model, inputs, constants, "16x32", env=forms("16x32"))
    assert plan.count("x 4 bits") == 2


def test_four_bit_weights_keep_float32_activations_whole(cuda):
    model = f"""{HEADER} g (float[N, 64] a) => (float[N, 40] y) {{
        y = com.microsoft.MatMulNBits <K = 64, N = 40, bits = 4, block_size = 32> (a, b, s) }}"""
    constants = {
        "b": rng.integers(0, 256, (40, 2, 16), np.uint8),
        "s": rng.normal(size=(40, 2)).astype(np.float16).astype("f"),  # which packing keeps whole
    }
    env = {"TENON_CUDA_TUNE": "0"}
    assert "float32 x 4 bits in groups of 32" in cuda.inspect(model, constants=constants, env=env)
    inputs = {"a": rng.normal(size=(5, 64)).astype("f") / 32}
    cuda.check(model, inputs, constants=constants, rtol=5e-6, atol=2e-6, env=env)


def test_four_bit_weights_for_many_rows_through_the_library(cuda):
    model = """g (float[256, 64] x) => (float[256, 40] y) {
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s)   y = MatMul(x, wd) }"""
    constants = {"w": small(ml_dtypes.int4, 64, 40), "s": powers(2, 40)}
    env = {"TENON_CUDA_ONLY": "cuBLASLt", "TENON_CUDA_TUNE": "0"}
    if cuda.name == "twin":
        env["TENON_CUBLASLT"] = str(TWIN)
    inputs = {"x": small("f", 256, 64)}
    check_exactly(cuda, model, inputs, constants, "groups of 32 by cuBLASLt", env=env)


@pytest.mark.parametrize(("architecture", "dtype"), [(80, np.int8), (89, E4M3), (90, np.int8)])
def test_nvrtc_compiles_each_architecture_s_forms(nvrtc, reference, architecture, dtype):
    model, _, constants = layers(128, 64, 64, dtype, 0)
    path, env = reference.save(model, constants=constants), nvrtc | {"TENON_CUDA_TUNE": "0"}
    result = tenon("inspect", path, f"--arch=sm_{architecture}", env=env)
    assert "warning" not in result.stderr
    assert "plain loops" not in result.stdout and "widened" not in result.stdout


@pytest.mark.parametrize("device", ["cpu", "twin", GPU], indirect=True)
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -3), (np.uint8, 101)])
def test_a_result_near_a_half_gets_the_standards_code(device, dtype, zero):
    """Sums are whole and the scales' ratio is all but a half, so each odd sum is all but a tie."""
    model = """g (int8[64, 32] x) => (float[64, 64] y) {
        xd = DequantizeLinear(x, s)   wd = DequantizeLinear(w, one)
        p = MatMul(xd, wd)            biased = Add(p, bias)
        q = QuantizeLinear(biased, t, z)
        y = DequantizeLinear(q, one, z) }"""
    s, t = np.float32(0.3), np.float32(0.6)
    x, w, bias = small(np.int8, 64, 32), small(np.int8, 32, 64), small("f", 64) * s
    constants = {"s": s, "t": t, "one": np.float32(1), "w": w, "bias": bias, "z": dtype(zero)}
    found = device.run(as_model(model, constants=constants), {"x": x}, env=forms("mma"))["y"]
    expected = np.rint(((x.astype("f") @ w.astype("f")) * s + bias) / t)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 128), (np.int8, -7)])
@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (xd)",
        "MaxPool <kernel_shape = [2, 2], dilations = [12, 1], pads = [2, 0, 2, 0]> (xd)",
        "GlobalMaxPool(xd)",
    ],
    ids=["padded", "some windows empty", "global"],
)
def test_a_maximum_is_taken_among_the_codes(device, pool, dtype, zero):
    model = f"""g ({np.dtype(dtype).name}[N, 8, 9, 7] x) => (float[N, 8, H, W] y) {{
        xd = DequantizeLinear(x, s, z)   y = {pool} }}"""
    path = device.save(model, constants={"s": np.float32(0.3), "z": np.array(zero, dtype)})
    inputs = {"x": rng.integers(0, 256, (3, 8, 9, 7)).astype(dtype)}
    log = device.tenon("inspect", path, "--verbose", env={"TENON_PRINT_IR": "1"}).stderr
    assert "int32[N, 8," in log
    plain = device.run(path, inputs, flags=["--no-optimize"])["y"]
    np.testing.assert_array_equal(device.run(path, inputs)["y"], plain)


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(-3)])
def test_a_quantiser_needs_no_conversion_that_keeps_its_loop_scalar(cpu, tmp_path, zero):
    model = f"g (float[64] x) => ({zero.dtype.name}[64] y) {{ y = QuantizeLinear(x, s, z) }}"
    x = np.linspace(-50, 90, 64, dtype=np.float32)
    x[:2] = np.inf, -np.inf
    env, constants = {"TENON_DUMP": str(tmp_path)}, {"s": np.float32(0.3), "z": zero}
    y = cpu.run(model, {"x": x}, constants=constants, env=env, flags=["--cache", ""])["y"]
    limits = np.iinfo(zero.dtype)
    expected = np.clip(np.rint(x / constants["s"]) + zero, limits.min, limits.max)
    np.testing.assert_array_equal(y, expected)
    source = "".join(path.read_text() for path in tmp_path.glob("cpu-*.c"))
    assert f"= tn_lower_to_int(tn_raised_{zero.dtype.name}(" in source
    assert "char)tn_truncate(" not in source


@pytest.mark.parametrize(("precision", "label"), [("fp16", "diagonal"), ("bf16", "staged")])
def test_nvrtc_compiles_hopper_s_four_bit_kernels(nvrtc, reference, precision, label):
    model = """g (float[N, 160] x) => (float[N, 40] y) {
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s)   y = MatMul(x, wd) }"""
    constants = {"w": small(ml_dtypes.int4, 160, 40), "s": powers(5, 40)}
    path = reference.save(model, constants=constants)
    env = nvrtc | {"CUDA_VISIBLE_DEVICES": "", "TENON_CUDA_ONLY": label}
    result = tenon("inspect", path, "--arch=sm_90", f"--precision={precision}", env=env)
    assert f"{label} nibbles" in result.stdout
    assert "dropped" not in result.stderr
