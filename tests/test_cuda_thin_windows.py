"""Convolutions with few channels or filters, which take several pixels as one."""

import numpy as np
import pytest

from support.devices import untuned_on_twin
from support.exact import convolve, integers, wide

HOPPER = {"TENON_TWIN_ARCH": "90"}


def convolution(channels, filters, window, pads, kind="float16", size="N, C, H, W"):
    shape = size.replace("C", str(channels))
    model = f"""g ({kind}[{shape}] x) => (y) {{
        sums = Conv<pads = {pads}>(x, w, bias) y = Relu(sums) }}"""
    w, bias = integers(filters, channels, *window, kind=kind), integers(filters, kind=kind)
    return model, {"w": w, "bias": bias}


def joins(cuda, model, constants, flags=()):
    env = HOPPER | {"TENON_PRINT_IR": "1", "TENON_CUDA_TUNE": "0"}
    printed = cuda.tenon("inspect", cuda.save(model, constants=constants), "-v", *flags, env=env)
    (line,) = (line for line in printed.stderr.splitlines() if "= conv " in line)
    return not line.split("] = ")[0].endswith(f" {len(constants['bias'])}")


@pytest.mark.parametrize(
    ("channels", "filters", "window", "pads"),
    [
        (1, 1, (1, 127), [0, 0, 0, 0]),
        (1, 20, (1, 61), [0, 30, 0, 30]),
        (1, 2, (5, 5), [2, 4, 1, 0]),
        (3, 3, (7, 6), [3, 1, 3, 7]),
        (2, 1, (7, 7), [3, 3, 3, 3]),
    ],
)
def test_at_any_size(cuda, channels, filters, window, pads):
    model, constants = convolution(channels, filters, window, pads)
    assert joins(cuda, model, constants)
    env = HOPPER | (untuned_on_twin(cuda) if filters > 2 else {})
    for size in (2, 7, 127), (1, 9, 128), (3, 7, 301):
        x = integers(size[0], channels, *size[1:])
        y = cuda.run(model, {"x": x}, constants=constants, env=env)["y"]
        sums = convolve(x, constants["w"], [1, 1], [1, 1], pads)
        np.testing.assert_array_equal(
            y, np.maximum(sums + wide(constants["bias"])[:, None, None], 0)
        )


@pytest.mark.parametrize(("channels", "filters", "side"), [(1, 2, 3), (12, 12, 3), (32, 3, 9)])
def test_at_a_size_that_is_whole_runs(cuda, channels, filters, side):
    images, pads = 1 if cuda.name == "twin" else 32, [side // 2] * 4
    x = integers(images, channels, 24, 128)
    model, constants = convolution(channels, filters, (side, side), pads, size=str(x.shape)[1:-1])
    assert joins(cuda, model, constants)
    y = cuda.run(model, {"x": x}, constants=constants, env=HOPPER)["y"]
    sums = convolve(x, constants["w"], [1, 1], [1, 1], pads)
    np.testing.assert_array_equal(y, np.maximum(sums + wide(constants["bias"])[:, None, None], 0))


def test_float32_keeps_a_nan_to_its_windows(cuda):
    model, constants = convolution(1, 1, (1, 33), [0, 0, 0, 0], "float")
    assert joins(cuda, model, constants, ["--precision=fp16"])
    x = integers(1, 1, 2, 200, kind="float")
    x[0, 0, 0, 100] = np.nan
    y = cuda.run(model, {"x": x}, constants=constants, env=HOPPER)["y"]
    assert np.flatnonzero(np.isnan(y)).tolist() == list(range(68, 101))


def test_after_a_reflected_border(cuda):
    images = 1 if cuda.name == "twin" else 32
    model = f"""g (float16[{images}, 3, 24, 128] x) => (y) {{
        padded = Pad<mode = "reflect">(x, pads) y = Conv(padded, w, bias) }}"""
    x, w, bias = integers(images, 3, 24, 128), integers(3, 3, 9, 9), integers(3)
    constants = {"w": w, "bias": bias, "pads": np.int64([0, 0, 4, 4] * 2)}
    assert joins(cuda, model, constants)
    y = cuda.run(model, {"x": x}, constants=constants, env=HOPPER)["y"]
    padded = np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)], "reflect")
    sums = convolve(padded, w, [1, 1], [1, 1], [0] * 4)
    np.testing.assert_array_equal(y, sums + wide(bias)[:, None, None])
