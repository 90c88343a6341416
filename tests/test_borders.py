"""Zeros that a Pad puts around an image, which become the convolution's own padding."""

import re

import numpy as np
import pytest

from support.codes import check_exactly, forms, small

UNTUNED = {"TENON_CUDA_TUNE": "0"}


def padded_convolution(attributes, image="N, H, W", mode="constant"):
    return f"""g (float16[{image}, 16] x) => (float16[N, A, B, 16] y) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        padded = Pad <mode = "{mode}"> (image, pads, filler)
        c = Conv <{attributes}> (padded, w)   y = Transpose <perm = [0, 2, 3, 1]> (c) }}"""


def check(device, model, pads, window=(3, 3), groups=1, filler=0, image=(2, 9, 12)):
    """`pads` are top, left, bottom and right. Returns the kinds of the plan's steps."""
    constants = {"pads": np.int64([0, 0, *pads[:2], 0, 0, *pads[2:]]), "filler": np.float16(filler)}
    constants["w"] = small(np.float16, 16, 16 // groups, *window)
    inputs = {"x": small(np.float16, *image, 16)}
    # Not every release of ONNX's own evaluator crops.
    oracle = "reference" if min(pads) >= 0 else "onnxruntime"
    plan = check_exactly(device, model, inputs, constants, env=UNTUNED, oracle=oracle)
    # The step that does the Pad's work names it. A reflection is a view, which no step names.
    assert "padded" in plan or "reflect" in model
    return re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE)


@pytest.mark.parametrize("image", ["2, 9, 12", "N, H, W"])
@pytest.mark.parametrize(
    ("attributes", "pads", "window", "groups"),
    [
        ("strides = [2, 2]", (0, 0, 1, 1), (3, 3), 1),
        ("strides = [2, 2], group = 16", (1, 1, 2, 2), (5, 5), 16),
        ("dilations = [1, 3]", (0, 6, 0, 0), (1, 3), 1),
        ("pads = [1, 0, 0, 2], group = 2", (1, 2, 3, 0), (3, 3), 2),
        ("group = 1", (-2, 1, 1, -3), (3, 3), 1),
    ],
    ids=["same", "depthwise", "causal", "both", "cropped"],
)
def test_a_border_of_zeros(device, attributes, pads, window, groups, image):
    found = check(device, padded_convolution(attributes, image), pads, window, groups)
    if device.name in ("cuda", "twin") and min(pads) >= 0:
        assert found == ["conv"]


@pytest.mark.parametrize(
    ("mode", "filler", "pads"),
    [("constant", 1, (1, 1, 1, 1)), ("reflect", 0, (1, 1, 1, 1)), ("constant", 0, (4, 0, 0, 5))],
    ids=["ones", "reflected", "beyond the window"],
)
def test_other_borders(device, mode, filler, pads):
    check(device, padded_convolution("group = 1", mode=mode), pads, filler=filler)


@pytest.mark.parametrize("image", [(1, 1, 1), (2, 0, 3)])
def test_an_image_that_is_smaller_than_the_window(device, image):
    check(device, padded_convolution("group = 1"), (2, 1, 1, 1), image=image)


def test_around_codes(device):
    model = """g (uint8[2, 16, 7, 6] x) => (float[2, 16, 3, 3] y) {
        xd = DequantizeLinear(x, scale, zero)   padded = Pad(xd, pads)
        wd = DequantizeLinear(w, scale)         y = Conv <strides = [2, 2]> (padded, wd) }"""
    constants = {"scale": np.float32(0.5), "zero": np.uint8(100), "w": small(np.int8, 16, 16, 3, 3)}
    constants["pads"] = np.int64([0, 0, 1, 0, 0, 0, 0, 1])
    check_exactly(device, model, {"x": small(np.uint8, 2, 16, 7, 6, around=100)}, constants)


def test_a_border_that_grows_as_the_image_shrinks(cuda):
    model = """g (float16[1, 64, 2, W] x) => (float16[1, 16, A, B] y) {
        sizes = Shape(x)   missing = Sub(wanted, sizes)   pads = Concat <axis = 0> (none, missing)
        padded = Pad(x, pads)   y = Conv <pads = [1, 1, 1, 1]> (padded, w) }"""
    constants = {"wanted": np.int64([1, 64, 2, 160]), "none": np.zeros(4, np.int64)}
    constants["w"] = small(np.float16, 16, 64, 3, 3)
    inputs = [{"x": small(np.float16, 1, 64, 2, width)} for width in (150, 10)]
    cuda.check(model, *inputs, constants=constants, env=forms("prompt"))


def test_a_convolution_that_is_kept_in_float32_keeps_its_input(device):
    model = """g (float[1, 16, 6, 6] x) => (float[1, 16, 6, 6] y) {
        large = Mul(x, x)   padded = Pad(large, pads)   y = Conv(padded, w) }"""
    constants = {"pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]), "w": small("f", 16, 16, 3, 3)}
    inputs, flags = {"x": small("f", 1, 16, 6, 6) * 256}, ["--precision=fp16", "--keep-fp32=y"]
    device.check(model, inputs, constants=constants, flags=flags, atol=1)


@pytest.mark.parametrize(
    ("operator", "weights"),
    [
        ("Conv <group = 16>", (16, 1, 3, 3)),
        ("Conv <group = 2>", (16, 8, 3, 3)),
        ("Conv", (8, 16, 3, 3)),
        ("Conv", (8, 16, 1, 1)),
        ("ConvTranspose <strides = [2, 2]>", (16, 8, 3, 3)),
    ],
)
def test_pads_that_are_an_input_leave_the_count_of_channels_open(device, operator, weights):
    model = f"""g (float16[2, 13, 4, 5] x, int64[8] pads) => (float16[N, C, A, B] y) {{
        padded = Pad(x, pads)   y = {operator} (padded, w) }}"""
    inputs = {"x": small(np.float16, 2, 13, 4, 5), "pads": np.int64([0, 1, 1, 1, 0, 2, 1, 0])}
    constants = {"w": small(np.float16, *weights)}
    device.check(model, inputs, constants=constants, env=UNTUNED | {"TENON_TWIN_ARCH": "90"})


@pytest.mark.parametrize(
    ("attributes", "groups", "image", "window"),
    [
        ("dilations = [6, 6], pads = [12, 12, 12, 12]", 1, (5, 6), None),
        ("dilations = [6, 3], pads = [12, 6, 12, 6]", 1, (7, 4), "3, 3"),
        ("pads = [2, 2, 2, 2], group = 16", 16, (1, 2), "1, 3"),
        ("strides = [2, 2], pads = [2, 2, 2, 2]", 1, (2, 3), "2, 5"),
        ("dilations = [2, 2], pads = [5, 1, 2, 7]", 1, (2, 3), "2, 2"),
    ],
)
def test_taps_that_meet_only_padding_are_dropped(device, attributes, groups, image, window):
    model = f"g (float16{[2, 16, *image]} x) => (y) {{ y = Conv <{attributes}> (x, w) }}"
    constants = {"w": small(np.float16, 16, 16 // groups, 5, 5)}
    inputs, env = {"x": small(np.float16, 2, 16, *image)}, UNTUNED | {"TENON_PRINT_IR": "1"}
    options = {"constants": constants, "oracle": "reference", "rtol": 0, "atol": 0}
    log = device.check(model, inputs, flags=["-v"], env=env, **options).stderr
    if device.flag == "cuda" and groups == 1:
        assert f"[16, {window}, 16]" in log if window else "= conv" not in log


@pytest.mark.parametrize(("side", "pads"), [(2, [3, 3, 3, 3]), (1, [4, 4, 1, 1])])
def test_taps_of_codes_that_meet_only_padding(device, side, pads):
    model = f"""g (uint8[2, 16, {side}, {side}] x) => (y) {{
        y = ConvInteger <pads = {pads}, dilations = [3, 3]> (x, w, zero) }}"""
    constants = {"zero": np.uint8(100), "w": small(np.uint8, 16, 16, 2 + side // 2, 2, around=9)}
    inputs = {"x": small(np.uint8, 2, 16, side, side, around=100)}
    device.check(model, inputs, constants=constants, env=UNTUNED)


def test_an_operand_that_is_all_border(device):
    model = """g (int32[6, 4] x, int32[4, 16] w) => (y) {
        zeros = Pad(x, pads)   y = MatMul(zeros, w) }"""
    inputs = {"x": small(np.int32, 6, 4), "w": small(np.int32, 4, 16)}
    expected = [[np.zeros((6, 16), np.int32)]]
    device.check(model, inputs, constants={"pads": [0, -4, 0, 4]}, expected=expected, env=UNTUNED)
