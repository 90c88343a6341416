"""A matmul whose depth may be 0 is still a matmul."""

import numpy as np
import pytest

rng = np.random.default_rng(0)
ENV = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}


def whole_numbers(*shape):
    return rng.integers(-3, 4, shape).astype("f")


def check(device, model, data_sets, expected, precision):
    settings = {"env": ENV, "flags": [f"--precision={precision}"]}
    device.check(model, *data_sets, expected=expected, rtol=0, atol=0, **settings)
    assert device.name == "reference" or " matmul " in device.inspect(model, **settings)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_slice_of_an_open_length(device, precision):
    model = """g (float[2, N, 24] x) => (y)
        <int64[1] first = {1}, int64[1] end = {9223372036854775807}, int64[1] axis = {1}> {
        rest = Slice(x, first, end, axis)   turned = Transpose <perm = [0, 2, 1]> (rest)
        y = MatMul(turned, rest) }"""
    arrays = [whole_numbers(2, length, 24) for length in (70, 1, 2, 9, 10)]
    expected = [[x[:, 1:].swapaxes(1, 2) @ x[:, 1:]] for x in arrays]
    check(device, model, [{"x": x} for x in arrays], expected, precision)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_that_data_selects(device, precision):
    model = """g (float[20, 50] a, float[50, 24] b, bool[50] keep, float[24] bias) => (y) {
        left = Compress <axis = 1> (a, keep)   right = Compress <axis = 0> (b, keep)
        y = Gemm(left, right, bias) }"""
    given = {"a": whole_numbers(20, 50), "b": whole_numbers(50, 24), "bias": whole_numbers(24)}
    picks = [rng.permutation(50) < count for count in (17, 0, 1, 50, 8)]
    expected = [[given["a"][:, keep] @ given["b"][keep] + given["bias"]] for keep in picks]
    check(device, model, [given | {"keep": keep} for keep in picks], expected, precision)
