"""Reduces that run down columns on the cuda back end, at awkward sizes."""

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
    assert "float32[4, 1, 8] by columns" in cuda.inspect(model)
    cuda.check(model, {"x": integers(40001, 8, kind="float")}, rtol=0, atol=0)
