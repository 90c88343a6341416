"""Sorts of enough items for the cuda back end's radix kernels."""

import numpy as np
import pytest

rng = np.random.default_rng(0)


def enough(cuda):
    return 9000 if cuda.name == "twin" else 300000


def keys(name, rows, length):
    """Rows in turn: all different, with many ties, nearly all the key that pads, and all alike."""
    dtype = np.dtype("float32" if name == "float" else name)
    x = rng.normal(size=(rows, length))
    x[1::4], x[3::4] = np.rint(x[1::4] * 2) ** 2, 5
    if dtype.kind != "f":
        x[::4] = np.clip(x[::4], -3.9, 3.9) * 2.0 ** (8 * dtype.itemsize - 3)
    x = x.astype(dtype)
    x[2::4, 3:] = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
    return x


@pytest.mark.parametrize("name", ["float", "float16", "int8", "int64", "double"])
def test_any_size_and_k(cuda, name):
    model = f"""g ({name}[R, N] x, int64[1] k) => (int64[R, K] order) {{
        values, order = TopK<largest = 0>(x, k) }}"""
    data_sets, expected = [], []
    for length, k in [(1025, 1025), (2048, 1500), (4097, 4097), (9001, 1024), (9001, 1023)]:
        x = keys(name, max(enough(cuda) // length + 1, 4), length)
        data_sets.append({"x": x, "k": np.int64([k])})
        expected.append([np.argsort(x, axis=1, kind="stable")[:, :k]])
    cuda.check(model, *data_sets, expected=expected)


@pytest.mark.parametrize("length", [257, 512, 1000, 2047, 4096, 20000, 140000, 1100000])
def test_a_known_size_needs_no_other_kernel(cuda, tmp_path, length):
    if length > 10**6 and cuda.name == "twin":
        pytest.skip("too slow on the twin")
    rows = enough(cuda) // length + 1
    model = f"""g (float[{rows}, {length}] x) => (order) <int64[1] k = {{{length}}}> {{
        values, order = TopK(x, k) }}"""
    x = np.nan_to_num(keys("float", rows, length), nan=-np.inf)
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    order = cuda.run(model, {"x": x}, env=env)["order"]
    np.testing.assert_array_equal(order, np.argsort(-x, axis=1, kind="stable"))
    assert {"radix" in path.name for path in tmp_path.glob("dump/sort*")} == {True}


def test_a_deterministic_scatter_keeps_the_last_update(cuda):
    model = (
        """g (float[700] x, int64[N, 1] at, float[N] new) => (y) { y = ScatterND(x, at, new) }"""
    )
    count = enough(cuda)
    x, at = np.zeros(700, np.float32), rng.integers(0, 690, (count, 1))
    new, expected = np.arange(count, dtype=np.float32), x.copy()
    np.maximum.at(expected, at[:, 0], new)
    inputs = {"x": x, "at": at, "new": new}
    cuda.check(model, inputs, expected=[[expected]], rtol=0, atol=0, flags=["--deterministic"])
