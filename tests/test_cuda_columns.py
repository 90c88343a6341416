"""Reduces that run down columns on the cuda back end, at awkward sizes."""

import re

import numpy as np
import pytest

from support.exact import integers, wide


@pytest.mark.parametrize(("kind", "columns"), [("float16", 40), ("bfloat16", 18), ("float", 9)])
def test_any_number_of_rows(cuda, kind, columns):
    model = f"""g ({kind}[N, R, {columns}] x) => ({kind}[N, {columns}] y) {{
        axes = Constant<value_ints = [1]>()
        y = ReduceSum<keepdims = 0>(x, axes) }}"""
    assert "by columns" in cuda.inspect(model)
    data_sets = [{"x": integers(n, r, columns, kind=kind)} for n, r in [(3, 131), (1, 17), (2, 1)]]
    expected = [[wide(d["x"]).sum(1).astype(d["x"].dtype)] for d in data_sets]
    cuda.check(model, *data_sets, expected=expected, rtol=0, atol=0)


def test_one_reduce_needs_another(cuda):
    model = """g (float[2, 1030, 12] x) => (float[2, 1, 12] spread, int64[2, 1, 12] place) {
        axes = Constant<value_ints = [1]>()
        mean = ReduceMean(x, axes)
        centred = Sub(x, mean)
        spread = ReduceL2(centred, axes)
        place = ArgMax<axis = 1>(x) }"""
    assert "by columns" in cuda.inspect(model)
    x = np.random.default_rng(0).normal(1, 1, (2, 1030, 12)).astype(np.float32)
    cuda.check(model, {"x": x}, rtol=1e-5, atol=0)


def test_a_very_long_reduce_is_split(cuda):
    model = """g (float[40001, 8] x) => (float[8] y) {
        axes = Constant<value_ints = [0]>()
        y = ReduceSum<keepdims = 0>(x, axes) }"""
    assert re.search(r"float32\[\d+, 1, 8\] by columns", cuda.inspect(model))
    cuda.check(model, {"x": integers(40001, 8, kind="float")}, rtol=0, atol=0)


def pool(operator, kind, shape):
    return f"""g ({kind}{list(shape)} x) => ({kind}[{shape[0]}, {shape[2]}] y) {{
        axes = Constant<value_ints = [1]>()
        y = {operator}<keepdims = 0>(x, axes) }}"""


# Vectors of 1 to 8 lanes, in small teams and large, with one batch of terms and with several.
SHAPES = [(2, 33, 64), (1, 49, 12), (3, 197, 18), (2, 785, 9), (1, 2047, 16), (12, 35, 256)]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_row_counts_once_and_in_its_own_column(cuda, shape):
    model, x = pool("ReduceSum", "float16", shape), integers(*shape)
    assert "by columns" in cuda.inspect(model)
    cuda.check(model, {"x": x}, expected=[[wide(x).sum(1).astype("f2")]], rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("int8", "i1"), ("int64", "i8")])
def test_places_past_the_last_row_leave_a_maximum_alone(cuda, kind, dtype):
    x = np.random.default_rng(0).integers(-128, -1, (2, 37, 24)).astype(dtype)
    model = pool("ReduceMax", kind, x.shape)
    assert "by columns" in cuda.inspect(model)
    cuda.check(model, {"x": x}, expected=[[x.max(1)]], rtol=0, atol=0)


def test_an_infinity_in_the_last_row_stays_one(cuda):
    x = integers(1, 37, 16)
    x[0, -1, 3] = np.inf
    expected = [[wide(x).sum(1).astype("f2")]]
    cuda.check(pool("ReduceSum", "float16", x.shape), {"x": x}, expected=expected, rtol=0, atol=0)


@pytest.mark.parametrize("side", [64, 67])
def test_a_large_image_s_pool_is_split_and_its_parts_stay_wide(cuda, side):
    """A part's sum is past float16's range."""
    model = f"""g (float[1, 8, {side}, {side}] x) => (float[1, 16, 1, 1] y) {{
        image = Conv(x, w)    y = GlobalAveragePool(image) }}"""
    x = 512 + 8 * integers(1, 8, side, side, kind="float")
    w = np.tile(np.eye(8, dtype="f4"), (2, 1)).reshape(16, 8, 1, 1)
    options = {"constants": {"w": w}, "flags": ["--precision=fp16"]}
    assert re.search(r"float32\[\d+, 1, 16, 1, 1\] by columns", cuda.inspect(model, **options))
    expected = np.tile(wide(x).mean((2, 3), keepdims=True), (1, 2, 1, 1)).astype("f4")
    cuda.check(model, {"x": x}, expected=[[expected]], rtol=1e-3, atol=0, **options)


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("int64", "w = Cast<to = 11>(t)  y = ArgMin<axis = 0>(w)"),
        ("float", "y = ReduceLogSumExp(t, axes)"),
        ("float", "a = ReduceMean(t, axes)  b = ReduceMax(t, axes)  y = Add(a, b)"),
        ("float", "s = Mul(t, t)  a = ReduceMean(s, axes)  b = ReduceMean(t, axes)  y = Sub(a, b)"),
    ],
)
def test_reduces_of_the_same_terms_keep_their_one_step(cuda, kind, nodes):
    model = f"""g (float[4096, 1] x, float[1, 16] z) => ({kind}[1, 16] y) {{
        axes = Constant<value_ints = [0]>()    d = Sub(x, z)    t = Abs(d)    {nodes} }}"""
    assert "; 1 in each run" in cuda.inspect(model)
