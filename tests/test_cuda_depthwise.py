"""The cuda back end's depthwise template at awkward sizes, on integers whose sums are exact."""

import numpy as np
import pytest

from support.exact import convolve, integers

# Type, channels, window, strides, dilations and pads.
FORMS = {
    "same": ("float16", 40, (3, 3), [1, 1], [1, 1], [1, 1, 1, 1]),
    "strided": ("bfloat16", 12, (5, 5), [2, 2], [1, 1], [1, 1, 2, 2]),
    "wide": ("float16", 6, (7, 7), [1, 1], [1, 1], [3, 3, 3, 3]),
    "lopsided": ("float", 7, (2, 3), [3, 2], [2, 3], [0, 4, 3, 1]),
    "a line": ("float", 8, (1, 9), [1, 1], [1, 1], [0, 8, 0, 0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_tile_that_is_timed(cuda, form):
    """The tuner compares each candidate with plain loops, and warns of any that differs."""
    kind, channels, size, strides, dilations, pads = FORMS[form]
    w, bias = integers(channels, 1, *size, kind=kind), integers(channels, kind=kind)
    model = f"""g ({kind}[N, {channels}, H, W] x) => ({kind}[N, {channels}, P, Q] y) {{
        sum = Conv<group = {channels}, strides = {strides}, dilations = {dilations}, pads = {pads}>
            (x, w, bias)
        y = Relu(sum) }}"""
    path = cuda.save(model, opset=22, constants={"w": w, "bias": bias})
    x = integers(3, channels, 13, 18, kind=kind)
    outputs = cuda.new_path("outputs.npz")
    flags = ["--inputs", cuda.save_inputs({"x": x}), "--outputs", outputs, "--verbose"]
    log = cuda.tenon("run", path, f"--shape=x:3x{channels}x13x18", *flags).stderr
    assert " depthwise " in log
    assert "WRONG" not in log
    assert "dropped" not in log
    expected = convolve(x, w, strides, dilations, pads) + bias.astype(np.float64)[:, None, None]
    np.testing.assert_array_equal(np.load(outputs)["y"], np.maximum(expected, 0))


def test_any_image_with_given_weights_and_a_residual(cuda):
    model = """g (float[N, 8, H, W] x, float[8, 1, 3, 3] w) => (float[N, 8, H, W] y) {
        sum = Conv<group = 8, pads = [1, 1, 1, 1]>(x, w)
        y = Add(sum, x) }"""
    env = {"TENON_CUDA_TUNE": "0"}
    assert "depthwise" in cuda.inspect(model, env=env)
    shapes = [(2, 8, 9, 11), (1, 8, 1, 1), (3, 8, 2, 30)]
    data_sets = [
        {"x": integers(*s, kind="float"), "w": integers(8, 1, 3, 3, kind="float")} for s in shapes
    ]
    cuda.check(model, *data_sets, rtol=0, atol=0, env=env)
