"""Sums of products of bytes are exact, in every kernel, however long they are."""

import re

import numpy as np
import pytest

from support import as_model, expected_outputs
from support.codes import check_exactly, forms, rng, small

ENDINGS = {
    "int32": "y = Identity(sums)",
    "float": "y = Cast <to = 1> (sums)",
    "int8": "odd = Add(sums, sums)   y = Cast <to = 3> (odd)",
}


def large_weights(*shape):
    """With codes near 200, their raw sums pass 2^24, where float32 would round them."""
    return rng.integers(90, 128, shape, np.int8)


def has_product(plan):
    return re.search(r" (matmul|conv) .* from u?int8 x int8", plan)


@pytest.mark.parametrize("result", ENDINGS)
@pytest.mark.parametrize(
    ("label", "rows", "width"),
    [
        ("mma 64x64", 70, 48),
        ("split 4", 20, 48),
        ("teams", 70, 48),
        ("teams", 70, 37),
        ("prompt", 70, 48),
        ("streaming", 5, 48),
    ],
)
def test_a_long_matmul(cuda, label, rows, width, result):
    model = f"""g (uint8[{rows}, 2048] x) => ({result}[{rows}, {width}] y) {{
        sums = MatMulInteger(x, w, zero)   {ENDINGS[result]} }}"""
    constants = {"w": large_weights(2048, width), "zero": np.uint8(201)}
    inputs = {"x": small(np.uint8, rows, 2048, around=200)}
    for architecture in ("80", "90") if "split" in label else (None,):
        env = forms(label) | ({"TENON_TWIN_ARCH": architecture} if architecture else {})
        assert has_product(check_exactly(cuda, model, inputs, constants, label, env=env))


@pytest.mark.parametrize("flags", [[], ["--precision=fp16"]], ids=["fp32", "fp16"])
@pytest.mark.parametrize("result", ["int32", "float"])
@pytest.mark.parametrize("label", ["mma", "teams", "prompt", "halo"])
def test_a_long_padded_convolution(cuda, label, result, flags):
    """The batch is open, since the halo kernel is offered only for many pixels."""
    model = f"""g (uint8[N, 128, 5, 6] x) => ({result}[N, 16, 5, 6] y) {{
        sums = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero)   {ENDINGS[result]} }}"""
    constants = {"w": large_weights(16, 128, 3, 3), "zero": np.uint8(201)}
    inputs = {"x": small(np.uint8, 1, 128, 5, 6, around=200)}
    plan = check_exactly(cuda, model, inputs, constants, label, env=forms(label), flags=flags)
    assert has_product(plan)


@pytest.mark.parametrize("result", ["int32", "float"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_zero_points_that_come_with_the_run(device, dtype, result):
    kind, around = np.dtype(dtype).name, 200 if dtype == np.uint8 else -100
    model = f"""g ({kind}[2, 9, 4001] a, {kind}[2, 4001, 20] b, {kind} za, {kind}[20] zb)
        => ({result}[2, 9, 20] y) {{ sums = MatMulInteger(a, b, za, zb)   {ENDINGS[result]} }}"""
    shapes = {"a": (2, 9, 4001), "b": (2, 4001, 20), "za": (), "zb": (20,)}
    inputs = {name: small(dtype, *shape, around=around) for name, shape in shapes.items()}
    plan = check_exactly(device, model, inputs, {}, env={"TENON_CUDA_TUNE": "0"})
    assert has_product(plan) or device.name in ("reference", "cpu")


@pytest.mark.parametrize(
    ("window", "channels", "dtype", "zero"),
    [
        ("pads = [1, 1, 1, 1]", 32, np.uint8, 201),
        ("pads = [2, 0, 1, 3], strides = [2, 1], dilations = [1, 2]", 21, np.uint8, 0),
        ("strides = [2, 2]", 15, np.int8, -100),
    ],
)
@pytest.mark.parametrize("zeros", [(), (16,)], ids=["one", "each"])
def test_a_convolution_whose_weights_have_zero_points(device, window, channels, dtype, zero, zeros):
    """ONNX Runtime's dynamic quantiser adds the bias in int32, as here."""
    model = f"""g ({np.dtype(dtype).name}[N, {channels}, 7, W] x) => (int32[N, 16, P, Q] y) {{
        sums = ConvInteger <{window}> (x, w, zx, zw)   y = Add(sums, bias) }}"""
    w = rng.integers(0, 256, (16, channels, 3, 3), np.uint8)
    constants = {"zx": dtype(zero), "bias": small(np.int32, 16, 1, 1)}
    zw = rng.integers(90, 170, zeros).astype(np.uint8)
    inputs = {"x": rng.integers(0, 256, (2, channels, 7, 6)).astype(dtype)}
    options = {"constants": constants | {"w": w, "zw": zw}, "env": {"TENON_CUDA_TUNE": "0"}}
    found = device.run(model, inputs, **options)["y"]
    plain = f"""g (double[N, {channels}, 7, W] x) => (double[N, 16, P, Q] y) {{
        y = Conv <{window}> (x, w) }}"""
    plain = as_model(plain, constants={"w": w.astype("d") - zw.reshape(-1, 1, 1, 1)})
    sums = expected_outputs(plain, {"x": inputs["x"].astype("d") - zero}, "reference")[0]
    np.testing.assert_array_equal(found, sums + constants["bias"])
    assert device.flag != "cuda" or has_product(device.inspect(model, **options))


def test_a_sum_that_int32_could_not_hold_is_widened(device):
    depth = 40_000
    model = f"""g (uint8[2, {depth}] x) => (float[2, 16] y) {{
        xd = DequantizeLinear(x, s)   wd = DequantizeLinear(w, s, z)   y = MatMul(xd, wd) }}"""
    constants = {"w": np.full((depth, 16), 127, np.int8), "s": np.float32(0.5), "z": np.int8(-128)}
    found = device.run(
        as_model(model, constants=constants),
        {"x": np.full((2, depth), 255, np.uint8)},
        env={"TENON_CUDA_TUNE": "0"},
    )
    np.testing.assert_allclose(found["y"], depth * 255 * 255 / 4, rtol=1e-3)


def test_an_open_depth_that_grows_past_that_is_widened(device):
    model = """g (uint8[2, K] a, uint8[K, 16] b) => (float[2, 16] y) {
        ad = DequantizeLinear(a, s)   bd = DequantizeLinear(b, s)   y = MatMul(ad, bd) }"""
    depths = 100, 40_000, 70_000
    device.check(
        model,
        *(
            {"a": np.full((2, k), 255, np.uint8), "b": np.full((k, 16), 255, np.uint8)}
            for k in depths
        ),
        constants={"s": np.float32(0.5)},
        expected=[[np.full((2, 16), k * 255 * 255 / 4, "f")] for k in depths],
        env={"TENON_CUDA_TUNE": "0"},
    )
