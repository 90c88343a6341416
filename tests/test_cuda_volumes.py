"""Three-dimensional convolutions that read their input's slices in place, on exact integers."""

import re

import numpy as np
import pytest

from support.exact import convolve, integers, wide
from support.tilings import RETUNED, run_tiling

UNTUNED = {"TENON_CUDA_TUNE": "0"}

# The window, strides, dilations and pads.
WINDOWS = {
    "same": ((3, 3, 3), [1, 1, 1], [1, 1, 1], [1, 1, 1, 1, 1, 1]),
    "halving": ((3, 3, 3), [2, 2, 2], [1, 1, 1], [1, 1, 1, 1, 1, 1]),
    "lopsided": ((2, 3, 2), [1, 2, 1], [3, 1, 2], [4, 0, 1, 1, 2, 0]),
    "in time": ((3, 1, 1), [2, 1, 1], [1, 1, 1], [1, 0, 0, 1, 0, 0]),
}


def model_of(window, channels, sides="N, D, 9, 13", kind="float16"):
    """Its input and output have their channels last, so that it needs no other step."""
    _, strides, dilations, pads = WINDOWS[window]
    return f"""g ({kind}[{sides}, {channels}] x) => ({kind}[?, ?, ?, ?, 24] y) {{
        volume = Transpose<perm = [0, 4, 1, 2, 3]>(x)
        sum = Conv<strides = {strides}, dilations = {dilations}, pads = {pads}>(volume, w, bias)
        raised = Relu(sum)
        y = Transpose<perm = [0, 2, 3, 4, 1]>(raised) }}"""


def case_of(window, channels, sides, kind="float16", groups=1):
    """The constants, and an input and its result for each of `sides`."""
    size, strides, dilations, pads = WINDOWS[window]
    w, bias = integers(24, channels // groups, *size, kind=kind), integers(24, kind=kind)
    inputs = [integers(*each, channels, kind=kind) for each in sides]
    sums = [convolve(np.moveaxis(x, -1, 1), w, strides, dilations, pads) for x in inputs]
    results = [np.maximum(np.moveaxis(each, 1, -1) + wide(bias), 0) for each in sums]
    return {"w": w, "bias": bias}, [{"x": x} for x in inputs], results


@pytest.mark.parametrize(
    ("label", "window", "channels"),
    [
        ("mma 64x32", "same", 40),
        ("mma 64x32", "lopsided", 32),
        ("persistent", "halving", 72),
        ("persistent", "in time", 32),
        ("share b 2", "same", 32),
        ("prompt", "lopsided", 64),
        ("halo", "same", 40),
        ("halo", "halving", 32),
        ("halo", "lopsided", 72),
    ],
)
def test_each_template_reads_slices(cuda, label, window, channels):
    sides = [(3, 5, 9, 13), (1, 1, 9, 13), (0, 2, 9, 13)]
    constants, data_sets, results = case_of(window, channels, sides)
    model = model_of(window, channels)
    plan = cuda.inspect(model, constants=constants, env=UNTUNED)
    assert not re.search(r"^ +\d+  map ", plan, re.MULTILINE)
    outputs = run_tiling(cuda, label, model, data_sets, constants)
    for y, expected in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(y, expected)


def test_the_tuner_finds_that_slices_agree_with_plain_loops(cuda):
    constants, [inputs], [result] = case_of("lopsided", 32, [(2, 3, 4, 5)])
    options = {"expected": [[result.astype("f2")]], "flags": ["-v"], "env": RETUNED}
    model = model_of("lopsided", 32, "2, 3, 4, 5")
    log = cuda.check(model, inputs, constants=constants, **options).stderr
    assert " us " in log
    assert "WRONG" not in log


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("channels", "kind"), [(3, "float16"), (32, "float")])
def test_others_are_stacked(device, window, channels, kind):
    constants, data_sets, results = case_of(window, channels, [(2, 4, 9, 13)], kind)
    expected = [[each.astype(data_sets[0]["x"].dtype)] for each in results]
    model = model_of(window, channels, kind=kind)
    device.check(model, *data_sets, constants=constants, expected=expected, env=UNTUNED)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kind", ["float16", "float"])
def test_a_filter_for_each_channel(cuda, window, kind):
    constants, data_sets, results = case_of(
        window, 24, [(3, 5, 9, 13), (1, 1, 9, 13), (0, 2, 9, 13)], kind, groups=24
    )
    model = model_of(window, 24, kind=kind).replace("Conv<", "Conv<group = 24, ")
    expected = [[each.astype(data_sets[0]["x"].dtype)] for each in results]
    cuda.check(model, *data_sets, constants=constants, expected=expected, env=UNTUNED)
    plan = cuda.inspect(model, constants=constants, env=UNTUNED)
    assert " by depthwise " in plan and "; 1 in each run" in plan


def test_ragged_channels_stay_padded_through_a_filter_for_each(cuda):
    model = """g (float16[2, 8, 4, 6, 7] x) => (y) { wider = Conv(x, up)
        each = Conv<group = 54, pads = [1, 1, 1, 1, 1, 1]>(wider, w) y = Conv(each, down) }"""
    x, up, w = integers(2, 8, 4, 6, 7), integers(54, 8, 1, 1, 1), integers(54, 1, 3, 3, 3)
    down, ones = integers(8, 54, 1, 1, 1), [1] * 3
    each = convolve(convolve(x, up, ones, ones, [0] * 6), w, ones, ones, [1] * 6)
    options = {"constants": {"up": up, "w": w, "down": down}, "flags": ["-v"], "env": RETUNED}
    expected = [[convolve(each, down, ones, ones, [0] * 6).astype("f2")]]
    assert "WRONG" not in cuda.check(model, {"x": x}, expected=expected, **options).stderr


def volume_model(nodes, inputs=""):
    return f"""g (float[1, 32, 3, 4, 5] x{inputs}) => (float[1, 8, 3, 4, 5] y) {{
        {nodes}
        y = Conv<pads = [1, 1, 1, 1, 1, 1]>(volume, weights) }}"""


def check_volume(cuda, model, inputs, constants, weights):
    expected = convolve(inputs["x"], weights, [1] * 3, [1] * 3, [1] * 6).astype("f4")
    options = {"expected": [[expected]], "flags": ["--precision", "fp16"], "env": UNTUNED}
    cuda.check(model, inputs, constants=constants, **options)


def test_quantised_weights_are_scaled_several_times(cuda):
    model = volume_model("""codes = QuantizeLinear(x, half, zero)
        volume = DequantizeLinear(codes, half, zero)
        plain = DequantizeLinear(w, half)
        a = Mul(plain, gains) b = Mul(a, half) weights = Mul(b, gains)""")
    w, gains = integers(8, 32, 3, 3, 3).astype("i1"), 2 + integers(8, 1, 1, 1, 1, kind="float")
    constants = {"w": w, "gains": gains, "half": np.float32(0.5), "zero": np.uint8(3)}
    x = integers(1, 32, 3, 4, 5, kind="float")
    check_volume(cuda, model, {"x": x}, constants, w * gains**2 / 4)


def test_data_decides_which_channels_the_weights_have(cuda):
    model = volume_model(
        "volume = Identity(x) weights = Compress<axis = 1>(w, kept)", ", bool[40] kept"
    )
    w, kept = integers(8, 40, 3, 3, 3, kind="float"), np.arange(40) % 5 > 0
    inputs = {"x": integers(1, 32, 3, 4, 5, kind="float"), "kept": kept}
    check_volume(cuda, model, inputs, {"w": w}, w[:, kept])
