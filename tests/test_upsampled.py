"""Work on enlarged images that is done before they have grown."""

import re

import numpy as np
import pytest

from support.exact import convolve, integers

FUSING = pytest.mark.parametrize(
    "device", ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
ENVIRONMENT = {"TENON_CUDA_TUNE": "0", "TENON_PRINT_IR": "1"}


def convolved_pixels(device, factors, window, pads, stride=1, rest="y = Relu(sums)"):
    """Checks two sizes on one engine, and gives the first one's count of pixels in the product."""
    model = f"""g (float[N, 128, H, W] x) => (float[N, 24, A, B] y) {{
        large = Resize(x, , scales)
        sums = Conv<pads = {pads}, strides = [{stride}, {stride}]>(large, w, bias) {rest} }}"""
    w, bias = integers(24, 128, *window, kind="float"), integers(24, kind="float")
    constants = {"w": w, "bias": bias, "scales": np.float32([1, 1, *factors])}
    data_sets, expected = [], []
    for shape in (1, 128, 23, 26), (2, 128, 2, 3):
        x = integers(*shape, kind="float")
        large = x.repeat(factors[0], 2).repeat(factors[1], 3)
        sums = convolve(large, w, [stride] * 2, [1, 1], pads) + bias[:, None, None]
        data_sets.append({"x": x})
        expected.append([np.maximum(sums, 0).astype(np.float32)])
    settings = {"constants": constants, "env": ENVIRONMENT, "rtol": 0, "atol": 0}
    device.check(model, *data_sets, expected=expected, **settings)
    flags = ["--verbose", "--shape=x:1x128x23x26"]
    log = device.check(model, data_sets[0], expected=expected[:1], flags=flags, **settings)
    (sizes,) = re.findall(r"float32\[([\d, ]+), \d+\] = (?:conv|matmul)", log.stderr)
    return np.prod([int(size) for size in sizes.split(",")])


@FUSING
@pytest.mark.parametrize(
    ("factors", "window", "pads", "pixels"),
    [
        ((2, 2), (3, 5), [1, 2, 1, 2], 24 * 26),
        ((2, 2), (3, 5), [0, 0, 0, 0], 22 * 24),
        ((3, 2), (4, 3), [2, 1, 2, 2], 24 * 27),
        ((4, 4), (5, 1), [2, 0, 3, 0], 24 * 26),
        ((1, 2), (1, 5), [0, 2, 0, 2], 23 * 26),
        ((2, 2), (1, 3), [1, 1, 0, 1], 24 * 27),
        ((2, 3), (1, 1), [0, 0, 0, 0], 23 * 26),
    ],
)
def test_each_pixel_is_convolved_once(device, factors, window, pads, pixels):
    assert convolved_pixels(device, factors, window, pads) == pixels


@FUSING
def test_a_result_with_two_readers(device):
    rest = "twice = Add(sums, sums) same = Sub(twice, sums) y = Relu(same)"
    assert convolved_pixels(device, (2, 2), (3, 5), [1, 2, 1, 2], rest=rest) == 24 * 26


@FUSING
def test_strides_and_uneven_phases_leave_the_convolution_as_it_is(device):
    assert convolved_pixels(device, (2, 2), (3, 4), [1, 1, 1, 1]) == 46 * 51
    assert convolved_pixels(device, (2, 2), (3, 5), [1, 2, 1, 2], stride=2) == 23 * 26


def test_a_gpu_takes_three_by_three_windows_too(cuda):
    assert convolved_pixels(cuda, (2, 2), (3, 3), [1, 1, 1, 1]) == 24 * 27


@FUSING
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_class_scores_are_widened_before_they_grow_tall(device, mode):
    model = f"""g (float[1, 5, 37, 45] x) => (float[1, 5, 450, 470] y) {{
        y = Resize<mode = "{mode}">(x, , , sizes) }}"""
    constants, inputs = (
        {"sizes": np.int64([1, 5, 450, 470])},
        {"x": integers(1, 5, 37, 45, kind="float")},
    )
    options = {"constants": constants, "env": ENVIRONMENT}
    plain = device.run(model, inputs, flags=["--no-optimize"], **options)["y"]
    log = device.check(
        model, inputs, expected=[[plain]], rtol=0, atol=1e-6, flags=["-v"], **options
    )
    assert "float32[1, 5, 37, 470]" in log.stderr
