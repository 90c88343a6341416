"""The reference interpreter's loops over many elements, held against NumPy."""

import numpy as np
import pytest

rng = np.random.default_rng(0)


def test_integer_products_wrap(reference):
    a, b = (rng.integers(-(2**31), 2**31, s, np.int32) for s in [(2, 70, 131), (2, 37, 131)])
    model = """g (int32[2, 70, 131] a, int32[2, 37, 131] b) => (int32[2, 70, 37] y) {
        t = Transpose <perm = [0, 2, 1]> (b)   y = MatMul(a, t) }"""
    assert "matmul" in reference.inspect(model)
    y = reference.run(model, {"a": a, "b": b})["y"]
    np.testing.assert_array_equal(y, a @ b.transpose(0, 2, 1))


def test_an_integer_convolution(reference):
    model = """g (uint8[1, 8, 300] x, uint8[6, 4, 5] w, uint8 z) => (int32[1, 6, 300] y) {
        y = ConvInteger <group = 2, dilations = [3], pads = [6, 6]> (x, w, z) }"""
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in [(1, 8, 300), (6, 4, 5)])
    reference.check(model, {"x": x, "w": w, "z": np.array(77, np.uint8)})


@pytest.mark.parametrize("shape", [(3, 300), (300, 3), (2, 128, 5)])
def test_choices_that_change_within_a_run(reference, shape):
    x = rng.standard_normal(shape).astype("f")
    model = "g (float[{}] x) => (y) {{ y = Pad(x, pads) }}".format(", ".join(map(str, shape)))
    pads = np.array([2] * len(shape) + [1] * len(shape))
    y = reference.run(model, {"x": x}, constants={"pads": pads})["y"]
    np.testing.assert_array_equal(y, np.pad(x, (2, 1)))


def test_long_reduces_take_every_term_and_keep_nan(reference):
    x = rng.integers(-999, 999, (3, 300)).astype("f")
    x[1, 200] = np.nan
    model = """g (float[3, 300] x) => (least, most, total) <int64[1] last = {1}> {
        least = ReduceMin(x, last)   most = ReduceMax(x, last)   total = ReduceSum(x, last) }"""
    found = reference.run(model, {"x": x})
    for name, reduce in [("least", np.min), ("most", np.max), ("total", np.sum)]:
        np.testing.assert_array_equal(found[name], reduce(x, 1, keepdims=True))
