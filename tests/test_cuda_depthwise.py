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
    "by rows": ("float16", 8, (13, 11), [1, 1], [1, 1], [6, 5, 6, 5]),
    "by rows, strided": ("float", 6, (17, 19), [2, 3], [1, 1], [8, 9, 3, 0]),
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


# Type, channels, window, dilations, pads, and the image's height and width.
QUADS = {
    "wide": ("float16", 40, (7, 7), [1, 1], [3, 3, 3, 3], (19, 37)),
    "two patches": ("bfloat16", 16, (5, 5), [1, 1], [2, 2, 2, 2], (14, 13)),
    "four patches": ("float16", 8, (7, 7), [1, 1], [3, 3, 3, 3], (7, 7)),
    "even": ("float16", 24, (4, 6), [1, 1], [0, 5, 3, 1], (9, 12)),
    "dilated": ("float16", 8, (5, 5), [2, 3], [4, 0, 1, 7], (12, 21)),
    "large": ("float16", 8, (11, 11), [1, 1], [5, 5, 5, 5], (6, 18)),
}
ON_TENSOR_CORES = {"TENON_CUDA_ONLY": "depthwise mma"}


@pytest.mark.parametrize("form", QUADS)
def test_every_patch_on_tensor_cores(cuda, form):
    kind, channels, size, dilations, pads, (height, width) = QUADS[form]
    w, bias = integers(channels, 1, *size, kind=kind), integers(channels, kind=kind)
    model = f"""g ({kind}[3, {channels}, {height}, {width}] x) => ({kind}[3, {channels}, P, Q] y) {{
        y = Conv<group = {channels}, dilations = {dilations}, pads = {pads}>(x, w, bias) }}"""
    path = cuda.save(model, opset=22, constants={"w": w, "bias": bias})
    x = integers(3, channels, height, width, kind=kind)
    outputs = cuda.new_path("outputs.npz")
    flags = ["--inputs", cuda.save_inputs({"x": x}), "--outputs", outputs, "--verbose"]
    log = cuda.tenon("run", path, *flags, env=ON_TENSOR_CORES).stderr
    assert "depthwise mma" in log
    assert "WRONG" not in log
    assert "dropped" not in log
    expected = convolve(x, w, [1, 1], dilations, pads) + bias.astype(np.float64)[:, None, None]
    np.testing.assert_array_equal(np.load(outputs)["y"], expected)


ANY_IMAGE = """g (float16[N, 16, H, W] x, float16[16, 1, 5, 5] w) => (float16[N, 16, H, W] y) {
    sum = Conv<group = 16, pads = [2, 2, 2, 2]>(x, w)
    y = Add(sum, x) }"""


def test_any_image_on_tensor_cores(cuda):
    env = ON_TENSOR_CORES | {"TENON_CUDA_TUNE": "0"}
    assert "depthwise mma" in cuda.inspect(ANY_IMAGE, env=env)
    shapes = [(2, 16, 17, 35), (1, 16, 1, 1), (3, 16, 2, 30), (0, 16, 4, 4)]
    data_sets = [{"x": integers(*shape), "w": integers(16, 1, 5, 5)} for shape in shapes]
    cuda.check(ANY_IMAGE, *data_sets, rtol=0, atol=0, env=env)


def test_tensor_cores_keep_what_is_not_finite_to_its_windows(cuda):
    x, w = integers(2, 16, 12, 12), integers(16, 1, 5, 5)
    x[0, 3, 4, 5], x[0, 8, 0, 11], x[1, 9, 7, 2] = np.inf, np.nan, -np.inf
    env = ON_TENSOR_CORES | {"TENON_CUDA_TUNE": "0"}
    y = cuda.run(ANY_IMAGE, {"x": x, "w": w}, env=env)["y"]
    with np.errstate(invalid="ignore"):
        expected = convolve(x, w, [1, 1], [1, 1], [2, 2, 2, 2]) + x
    assert np.count_nonzero(~np.isfinite(expected)) == 25 + 9 + 25
    np.testing.assert_array_equal(y, expected)
