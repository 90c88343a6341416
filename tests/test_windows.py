"""Convolutions whose windows merge or come apart, and those with a few filters for each channel."""

import numpy as np
import pytest

from support.plans import checked_steps, count, whole_numbers

FUSING = pytest.mark.parametrize(
    "device", ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
WEIGHTS = whole_numbers(
    w3=(16, 16, 3, 3), v3=(16, 16, 3, 3), w1=(16, 16, 1, 1), w13=(16, 16, 1, 3), w31=(16, 16, 3, 1),
    w2=(16, 16, 2, 2), d5=(16, 1, 5, 5), d3=(16, 1, 3, 3), b=(16,), c=(16,),
)  # fmt: skip
SAME = "pads = [1, 1, 1, 1]"


def products(device, nodes, outputs=""):
    model = f"g (float[N, 16, H, W] x) => (float[N, 16, A, B] y{outputs}) {{ {nodes} }}"
    used = {name: w for name, w in WEIGHTS.items() if f" {name}," in nodes or f" {name})" in nodes}
    data_sets = [whole_numbers(x=shape) for shape in [(2, 16, 9, 7), (1, 16, 3, 5)]]
    return count(checked_steps(device, model, used, *data_sets), "conv", "matmul")


@FUSING
@pytest.mark.parametrize(
    "nodes",
    [
        f"p = Conv<{SAME}>(x, w3, b) q = Conv(x, w1, c) y = Add(q, p)",
        f"p = Conv<{SAME}>(x, w3) q = Conv(x, w1) s = Add(q, x) t = Add(s, p) y = Relu(t)",
        f"""p = Conv<{SAME}, strides = [2, 2]>(x, w3) q = Conv<strides = [2, 2]>(x, w1, c)
        y = Add(p, q)""",
        f"""p = Conv<pads = [0, 1, 0, 1]>(x, w13) q = Conv<pads = [1, 0, 1, 0]>(x, w31, b)
        r = Conv<{SAME}>(x, w3) s = Conv<{SAME}>(x, v3, c) t = Add(p, q) u = Add(t, r)
        y = Add(u, s)""",
        f"p = Conv<{SAME}>(x, w3) q = Conv<pads = [0, 1, 1, 0]>(x, w2) y = Add(p, q)",
        "p = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, w3) q = Conv(x, w1) y = Add(p, q)",
        f"""p = Conv<pads = [2, 2, 2, 2], group = 16>(x, d5, b) q = Conv<{SAME}, group = 16>(x, d3)
        y = Add(p, q)""",
    ],
)
def test_windows_within_another_merge(device, nodes):
    assert products(device, nodes) == 1


@FUSING
@pytest.mark.parametrize(
    ("second", "outputs"),
    [
        ("q = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(x, v3)", ""),
        ("q = Conv<pads = [2, 0, 0, 2]>(x, v3)", ""),
        (f"q = Conv<{SAME}, group = 16>(x, d3)", ""),
        ("r = Relu(x) q = Conv(r, w1)", ""),
        ("r = Conv(x, w1) q = Relu(r)", ""),
        ("q = Conv(x, w1)", ", float[N, 16, H, W] q"),
    ],
)
def test_other_sums_stay_apart(device, second, outputs):
    assert products(device, f"p = Conv<{SAME}>(x, w3) {second} y = Add(p, q)", outputs) == 2


@FUSING
@pytest.mark.parametrize(("filters", "stride", "convs"), [(2, 2, 1), (3, 1, 1), (9, 1, 0)])
def test_a_few_filters_for_each_channel_are_depthwise(device, filters, stride, convs):
    model = f"""g (float[N, 8, H, W] x) => (float[N, {8 * filters}, A, B] y) {{
        r = Relu(x)
        y = Conv<group = 8, pads = [2, 2, 2, 2], strides = [{stride}, {stride}]>(r, w, b)
    }}"""
    weights = whole_numbers(w=(8 * filters, 1, 5, 5), b=(8 * filters,))
    data_sets = [whole_numbers(x=shape) for shape in [(2, 8, 9, 12), (1, 8, 1, 3)]]
    assert count(checked_steps(device, model, weights, *data_sets), "conv") == convs


@pytest.mark.parametrize(
    ("weights", "attributes", "filters"),
    [
        ((2, 16, 5, 7), "pads = [2, 3, 2, 3]", 14),
        ((1, 24, 4, 7), "pads = [0, 12, 0, 1], dilations = [1, 2], strides = [2, 1]", 7),
        ((3, 16, 5, 5), "pads = [0, 1, 4, 1], strides = [1, 2]", 15),
        ((1, 16, 5, 5), "pads = [2, 2, 2, 2]", 25),
    ],
)
def test_the_taps_of_a_few_filters_become_filters(cpu, weights, attributes, filters):
    own, channels = weights[:2]
    constants = whole_numbers(w=weights, b=(own,))
    for height, width in (99, 101), ("H", "W"):
        model = f"""g (float[1, {channels}, {height}, {width}] x) => (float[1, {own}, A, B] y) {{
            z = Conv<{attributes}>(x, w, b) y = Relu(z) }}"""
        sizes = [(99, 101), (5, 5)] if height == "H" else [(99, 101)]
        data_sets = [whole_numbers(x=(1, channels, *size)) for size in sizes]
        steps = checked_steps(cpu, model, constants, *data_sets, flags=())
        (product,) = (step for step in steps if step.primitive in ("conv", "matmul"))
        # Some processors' panels are too narrow for more.
        assert height == "H" or filters > 8 or f", {filters}] from" in product.text


def test_taps_that_cancel_are_summed_in_float32(cpu):
    model = "g (float16[1, 16, 68, 68] x) => (float16[1, 1, 66, 66] y) { y = Conv(x, w) }"
    w = np.tile(np.float16([1, 0, -1]), (1, 16, 3, 1))
    x, y = np.full((1, 16, 68, 68), 8000, np.float16), np.zeros((1, 1, 66, 66), np.float16)
    cpu.check(model, {"x": x}, constants={"w": w}, expected=[[y]], rtol=0, atol=0)
