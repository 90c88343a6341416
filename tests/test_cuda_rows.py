"""Norms of many rows on the cuda back end, whose teams hold the weights and take rows in turns."""

import numpy as np
import pytest


def many(cuda, rows):
    """A GPU has many more multiprocessors than the twin."""
    return rows if cuda.name == "twin" else rows * 37


@pytest.mark.parametrize(
    ("kind", "rows", "width", "turns"),
    [
        ("float16", 41, 768, 1),
        ("float16", 131, 768, 2),
        ("float16", 128, 520, 2),
        ("float16", 1001, 72, 2),
        ("float", 67, 1100, 2),
        ("float16", 35, 4096, 2),
    ],
)
def test_a_norm_of_a_sum(cuda, tmp_path, kind, rows, width, turns):
    shape, dtype = [many(cuda, rows), width], np.float32 if kind == "float" else np.float16
    model = f"""g ({kind}{shape} x, {kind}{shape} other) => ({kind}{shape} y) {{
        sum = Add(x, other) y = LayerNormalization(sum, scale, shift) }}"""
    random = np.random.default_rng(0)
    x, other = random.normal(1, 1, [2, *shape]).astype(dtype)
    scale, shift = random.standard_normal((2, width)).astype(dtype)
    total = x.astype(np.float64) + other
    expected = (total - total.mean(1)[:, None]) / np.sqrt(total.var(1)[:, None] + 1e-5)
    dump = tmp_path / "dump"
    dump.mkdir()
    tolerance = 1e-5 if kind == "float" else 2e-3
    cuda.check(
        model,
        {"x": x, "other": other},
        constants={"scale": scale, "shift": shift},
        expected=[[(expected * scale + shift).astype(dtype)]],
        rtol=tolerance,
        atol=tolerance,
        flags=["--cache", ""],
        env={"TENON_DUMP": str(dump)},
    )
    (source,) = dump.glob("rows*")
    assert f"turn < {turns};" in source.read_text()


@pytest.mark.parametrize("width", [30001, 70000])
def test_a_softmax_of_many_rows_too_long_to_hold(cuda, width):
    shape = [many(cuda, 9), width]
    model = f"g (float{shape} x) => (float{shape} y) {{ y = LogSoftmax(x) }}"
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = x - np.log(np.exp(x.astype(np.float64)).sum(1, keepdims=True))
    np.testing.assert_allclose(cuda.run(model, {"x": x})["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("width", [40, 1000, 5001, 30000])
def test_reduces_share_a_sweep_unless_one_needs_another(cuda, width):
    shape = [many(cuda, 33), width]
    model = f"""g (float{shape} x) => (y) {{
        top = ReduceMax(x, last) bottom = ReduceMin(x, last) below = Sub(top, x)
        gaps = ReduceSum(below, last) span = Sub(top, bottom) y = Add(span, gaps) }}"""
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    y = cuda.run(model, {"x": x}, constants={"last": np.int64([1])})["y"]
    np.testing.assert_array_equal(y[:, 0], np.ptp(x, 1) + (x.max(1)[:, None] - x).sum(1))


def test_the_range_of_a_row_reads_it_once(cuda, tmp_path):
    model = f"""g (float[{many(cuda, 33)}, 30000] x) => (y) {{
        top = ReduceMax(x, last) bottom = ReduceMin(x, last) y = Sub(top, bottom) }}"""
    x = np.random.default_rng(0).standard_normal((many(cuda, 33), 30000), np.float32)
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    y = cuda.run(model, {"x": x}, constants={"last": np.int64([1])}, env=env)["y"]
    np.testing.assert_array_equal(y[:, 0], np.ptp(x, 1))
    (source,) = tmp_path.glob("dump/rows*")
    assert source.read_text().count("= *(const tn_vector") == 1


@pytest.mark.parametrize("width", [9, 21])
def test_many_short_rows_make_large_blocks(cuda, tmp_path, width):
    shape = [many(cuda, 9001), width]
    model = f"g (float{shape} x) => (y) {{ y = Softmax(x) }}"
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    powers = np.exp(x.astype(np.float64))
    y = cuda.run(model, {"x": x}, env=env)["y"]
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=2e-6)
    (source,) = tmp_path.glob("dump/rows*")
    assert "TN_KERNEL(512," in source.read_text()
