"""Pools and filters whose windows run along the rows in memory, against NumPy."""

import numpy as np
import pytest

from support.exact import convolve, integers


def windows(x, size, strides, dilations, pads, outside):
    rank = len(size)
    borders = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    x = np.pad(x, borders, constant_values=outside)
    spans = [(taps - 1) * step + 1 for taps, step in zip(size, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    return views[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


@pytest.mark.parametrize(
    ("shape", "size", "strides", "dilations", "pads"),
    [
        ((2, 2, 9, 301), [3, 3], [2, 2], [1, 1], [1, 1, 1, 1]),
        ((1, 2, 5, 700), [2, 4], [1, 1], [1, 2], [0, 3, 1, 2]),
        ((1, 1, 6, 90), [1, 5], [1, 3], [1, 2], [0, 4, 0, 4]),
        ((2, 3, 20, 21), [9, 7], [1, 1], [1, 1], [4, 3, 4, 3]),
        ((1, 1, 30, 45), [19, 17], [2, 1], [1, 2], [9, 2, 0, 16]),
        ((1, 2, 6, 7, 22), [3, 4, 18], [1, 1, 2], [1, 1, 1], [1, 2, 3, 1, 0, 3]),
    ],
)
def test_maxima_and_means(device, shape, size, strides, dilations, pads):
    window = f"kernel_shape = {size}, strides = {strides}, dilations = {dilations}, pads = {pads}"
    x = np.random.default_rng(0).integers(-900, 100, shape).astype(np.float32)
    taps = tuple(range(-len(size), 0))
    expected = [
        windows(x, size, strides, dilations, pads, -np.inf).max(taps),
        np.nanmean(windows(x, size, strides, dilations, pads, np.nan), taps),
    ]
    for sizes in str(list(shape)), f"[{', '.join('NCDHW'[: len(shape)])}]":
        model = f"""g (float{sizes} x) => (peaks, means) {{
            peaks = MaxPool<{window}>(x) means = AveragePool<{window}>(x) }}"""
        device.check(model, {"x": x}, expected=[expected], rtol=2e-7, atol=0)


@pytest.mark.parametrize(("filters", "size"), [(1, (1, 33)), (2, (3, 3)), (3, (4, 2))])
def test_a_few_filters_over_one_channel(cpu, filters, size):
    model = f"""g (float[2, 1, 9, 400] x) => (float[2, {filters}, H, W] y) {{
        y = Conv<pads = [1, 2, 0, 1], strides = [2, 1], dilations = [1, 2]>(x, w, b) }}"""
    x, w = integers(2, 1, 9, 400, kind="float"), integers(filters, 1, *size, kind="float")
    constants = {"w": w, "b": integers(filters, kind="float")}
    y = convolve(x, w, [2, 1], [1, 2], [1, 2, 0, 1]) + constants["b"][:, None, None]
    cpu.check(model, {"x": x}, constants=constants, expected=[[np.float32(y)]], rtol=0, atol=0)
    assert "convolution" not in cpu.inspect(model, constants=constants)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("side", [3, 9])
def test_a_peak_equals_its_element_at_a_lower_precision(device, side, precision):
    """As where keypoints are picked. The peaks have several readers, and so are stored."""
    window = f"kernel_shape = [{side}, {side}], pads = {[side // 2] * 4}"
    model = f"""g (float[1, 4, 30, 40] x) => (same, places, best, rest) {{
        peaks, places = MaxPool<{window}>(x) same = Equal(x, peaks) best = ArgMax<axis = 1>(x)
        rest = GlobalMaxPool(peaks) }}"""
    x = np.random.default_rng(0).standard_normal((1, 4, 30, 40), np.float32)
    peaks = windows(x, [side] * 2, [1, 1], [1, 1], [side // 2] * 4, -np.inf).max((-1, -2))
    found = device.run(model, {"x": x}, flags=[f"--precision={precision}"])
    np.testing.assert_array_equal(found["same"], x == peaks)
    np.testing.assert_array_equal(x.ravel()[found["places"]], peaks)
    np.testing.assert_array_equal(found["best"][:, 0], x.argmax(1))
