"""Counts of channels that tensor cores do not take, which the products that make them pad."""

import re

import numpy as np
import pytest

from support.codes import E4M3, check_exactly, powers, small

UNTUNED = {"TENON_CUDA_TUNE": "0"}
HOPPER = UNTUNED | {"TENON_TWIN_ARCH": "90"}
HALF = ["--precision", "fp16"]
RANDOM = np.random.default_rng(0)


def randoms(**shapes):
    """Scaled so that a filter keeps the size of its input."""
    return {
        name: np.float32(RANDOM.normal(size=shape) / np.sqrt(np.prod(shape[1:])))
        for name, shape in shapes.items()
    }


def check(cuda, model, x, constants):
    """Returns the kinds of its steps."""
    cuda.check(model, {"x": x}, constants=constants, flags=HALF, atol=1e-2, env=UNTUNED)
    plan = cuda.inspect(model, constants=constants, flags=HALF, env=UNTUNED)
    return re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE)


def image_model(nodes):
    return f"""g (float[N, 9, 7, 16] x) => (float[N, ?, ?, 8] y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        first = Conv(image, into, bias)
        {nodes}
        last = Conv(features, out)
        y = Transpose<perm = [0, 2, 3, 1]>(last) }}"""


BLOCKS = {
    "residual": (
        """a = Sigmoid(first) b = Conv<pads = [1, 1, 1, 1]>(a, square, bias)
           scaled = Mul(b, gains) features = Add(scaled, a)""",
        ["matmul", "conv", "matmul"],
    ),
    "depthwise": (
        """a = Sigmoid(first) b = Conv<group = 19, strides = [2, 2]>(a, each, bias)
           features = Exp(b)""",
        ["matmul", "conv", "matmul"],
    ),
    "pooled": (
        "features = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(first)",
        ["matmul", "map", "matmul"],
    ),
    "excited": (
        """a = Relu(first) mean = GlobalAveragePool(a) few = Conv(mean, squeeze)
           b = Sigmoid(few) c = Conv(b, excite) gate = Sigmoid(c) features = Mul(a, gate)""",
        ["matmul", "map", "matmul", "matmul", "map", "matmul"],
    ),
    # In the padding, these would make an infinity and NaN.
    "logarithm": (
        "a = Abs(first) b = Mul(a, zero) c = Add(b, gains) features = Log(c)",
        ["matmul", "matmul"],
    ),
    "softmax": ("features = Softmax<axis = 1>(first)", None),
    "shifted": ('features = Pad<mode = "wrap">(first, roll)', None),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_no_step_pads_between_products(cuda, block):
    nodes, expected = BLOCKS[block]
    constants = randoms(into=(19, 16, 1, 1), out=(8, 19, 1, 1), square=(19, 19, 3, 3), bias=(19,))
    constants |= randoms(each=(19, 1, 3, 3), squeeze=(5, 19, 1, 1), excite=(19, 5, 1, 1))
    constants |= {"gains": np.float32(RANDOM.uniform(0.5, 1, (19, 1, 1))), "zero": np.float32(0)}
    constants["roll"] = np.int64([0, 2, 0, 0, 0, -2, 0, 0])
    x = np.float32(RANDOM.normal(size=(3, 9, 7, 16)))
    steps = check(cuda, image_model(nodes), x, constants)
    if expected:
        assert [step for step in steps if step != "check"][1:] == expected


def test_a_padded_value_is_also_an_output_and_a_norm_reads_it(cuda):
    model = """g (float[5, 24] x) => (float[5, 13] hidden, float[5, 13] y) {
        first = Gemm<transB = 1>(x, w)
        hidden = Sigmoid(first)
        second = Gemm<transB = 1>(hidden, v)
        sum = Add(second, hidden)
        normal = LayerNormalization(sum, scale)
        y = Gemm<transB = 1>(normal, v) }"""
    constants = randoms(w=(13, 24), v=(13, 13)) | {"scale": np.ones(13, "f4")}
    steps = check(cuda, model, np.float32(RANDOM.normal(size=(5, 24))), constants)
    assert steps.count("matmul") == 3


def test_an_infinite_input_does_not_reach_other_channels_through_the_padding(cuda):
    model = """g (float16[3, 8] x) => (float16[3, 8] y) {
        first = MatMul(x, w)
        y = MatMul(first, v) }"""
    constants = {"w": np.ones((8, 11), "f2"), "v": np.ones((11, 8), "f2")}
    x = np.ones((3, 8), "f2")
    x[1, 2] = np.inf
    y = cuda.run(model, {"x": x}, constants=constants, env=UNTUNED)["y"]
    np.testing.assert_array_equal(y, np.float16([[88] * 8, [np.inf] * 8, [88] * 8]))


def test_a_gated_unit_reads_padded_channels(cuda):
    model = """g (float[5, 24] x) => (float[5, 16] y) {
        first = Gemm<transB = 1>(x, into)
        gate = Gemm<transB = 1>(first, w)
        up = Gemm<transB = 1>(first, v)
        open = Sigmoid(gate)
        y = Mul(open, up) }"""
    constants = randoms(into=(13, 24), w=(16, 13), v=(16, 13))
    steps = check(cuda, model, np.float32(RANDOM.normal(size=(5, 24))), constants)
    assert steps[1:3] == ["matmul", "matmul"]


def test_a_broadcast_that_reaches_no_product_is_not_padded(cuda):
    model = """g (float[5, 24] x, float[50, 1, 1] z) => (float[5, 8] y, float[5, 2] peaks,
            float[50, 2] sums) {
        first = Gemm<transB = 1>(x, into)
        y = Gemm<transB = 1>(first, w)
        scaled = Mul(first, z)
        spread = Exp(scaled)
        peaks = ReduceMax<keepdims = 0>(spread, zero)
        sums = ReduceSum<keepdims = 0>(spread, one) }"""
    constants = randoms(into=(2, 24), w=(8, 2)) | {"zero": np.int64([0]), "one": np.int64([1])}
    assert "[50, 5, 2]" in cuda.inspect(model, constants=constants, flags=HALF, env=UNTUNED)


@pytest.mark.parametrize("few", [4, 19, 24])
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -5), (np.uint8, 120), (E4M3, 0)])
@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared"])
def test_codes_are_padded_by_the_product_that_makes_them(device, few, dtype, zero, shared):
    model = f"""g (float[N, 32] x) => (float[N, 32] y, float[N, C] other) {{
        xq = QuantizeLinear(x, one, zero)   xd = DequantizeLinear(xq, one, zero)
        wd = DequantizeLinear <axis = 1> (w, scales)   p = Gemm(xd, wd, bias)   a = Relu(p)
        q = QuantizeLinear(a, two, zero)    d = DequantizeLinear(q, two, zero)
        vd = DequantizeLinear(v, one)       y = MatMul(d, vd)
        other = Identity({"d" if shared else "x"}) }}"""
    weights = E4M3 if dtype == E4M3 else np.int8
    constants = {"w": small(weights, 32, few), "v": small(weights, few, 32), "scales": powers(few)}
    constants |= {"one": np.float32(1), "two": np.float32(2), "zero": np.array(zero, dtype)}
    constants["bias"] = small("f", few)
    plan = check_exactly(device, model, {"x": small("f", 5, 32)}, constants, env=HOPPER)
    if device.name in ("cuda", "twin"):
        assert re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE).count("map") == 2
