"""Large maps whose loads are no vectors, on the cuda back end."""

import re

import numpy as np
import pytest

from support.exact import integers
from support.tilings import RETUNED

rng = np.random.default_rng(0)


def large(cuda, count):
    """Enough for these kernels, which go by the multiprocessors."""
    return count if cuda.name == "twin" else 33 * count + 1


def check(cuda, kernel, model, inputs, expected=None, constants=None):
    """That kernel is the likeliest, and right."""
    env = {"TENON_CUDA_TUNE": "0"}
    assert f"by {kernel}" in cuda.inspect(model, constants=constants, env=env)
    cuda.check(model, inputs, expected=expected and [expected], constants=constants, env=env)


def timed_labels(cuda, model, constants=None):
    """Of the candidates that a build finds to agree, and times."""
    log = cuda.tenon("inspect", cuda.save(model, constants=constants), "-v", env=RETUNED).stderr
    assert "warning" not in log
    return re.findall(r" map \S+: +[\d.]+ us . (.*)", log)


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("rows", [3, 7, 67])
def test_pairs_of_points(cuda, kind, rows):
    count = large(cuda, 40000 // rows)
    model = f"""g ({kind}[{rows}, 1, 4] a, {kind}[{count}, 4] b) => (y) {{
        gaps = Sub(a, b) y = ReduceL1<keepdims = 0>(gaps, axes) }}"""
    a, b = integers(rows, 1, 4, kind=kind), integers(count, 4, kind=kind)
    constants = {"axes": np.int64([2])}
    check(cuda, "crosswise", model, {"a": a, "b": b}, [abs(a - b).sum(2)], constants=constants)


def test_an_image_is_resized_from_bytes(cuda):
    height = large(cuda, 150)
    model = f"""g (uint8[1, {2 * height}, 200, 3] x) => (y) {{
        planes = Transpose<perm = [0, 3, 1, 2]>(x) reals = Cast<to = 1>(planes)
        y = Resize<mode = "linear">(reals, , , sizes) }}"""
    x = rng.integers(0, 256, (1, 2 * height, 200, 3), np.uint8)
    constants = {"sizes": np.int64([1, 3, height, 100])}
    check(cuda, "crosswise", model, {"x": x}, constants=constants)
    labels = timed_labels(cuda, model, constants)
    assert {label.split()[0] for label in labels} == {"crosswise", "pointwise"}
    for label in labels:
        cuda.check(model, {"x": x}, constants=constants, env={"TENON_CUDA_ONLY": label})


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[N, 6, 400] x", "MaxPool<kernel_shape = [9], pads = [4, 4]>(x)"),
        ("float[27, 50] x, int64[60000] at", "Gather<axis = 1>(x, at)"),
        ("float[4000, 400] x", "Exp(x)"),
    ],
)
def test_open_sizes_indices_from_data_and_plain_maps_are_not_timed(cuda, inputs, node):
    assert not timed_labels(cuda, f"g ({inputs}) => (y) {{ y = {node} }}")


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_transpose_with_odd_rows_has_two_forms(cuda, kind):
    count = large(cuda, 5)
    model = f"g ({kind}[{count}, 101, 75] x) => (y) {{ y = Transpose<perm = [0, 2, 1]>(x) }}"
    x = integers(count, 101, 75, kind=kind)
    assert timed_labels(cuda, model) == ["transposing", "crosswise 8 along axis 1"]
    env = {"TENON_CUDA_ONLY": "crosswise"}
    cuda.check(model, {"x": x}, expected=[[x.transpose(0, 2, 1)]], env=env)


@pytest.mark.parametrize(("kind", "count"), [("float", 512), ("float16", 515)])
def test_all_points_search_the_same_neighbours(cuda, kind, count):
    model = f"""g ({kind}[2, {count}, 1, 3] a, {kind}[2, 1, 1400, 3] b) => (y) {{
        gaps = Sub(a, b) sums = ReduceL1<keepdims = 0>(gaps, last) y = ReduceMin(sums, last) }}"""
    a, b = integers(2, count, 1, 3, kind=kind), 9 * integers(2, 1, 1400, 3, kind=kind)
    expected = abs(a - b).sum(3).min(2, keepdims=True)
    constants = {"last": np.int64([-1])}
    env = {"TENON_CUDA_ONLY": "columns"}
    cuda.check(model, {"a": a, "b": b}, expected=[[expected]], constants=constants, env=env)
    assert sorted(timed_labels(cuda, model, constants)) == ["columns", "rows"]


@pytest.mark.parametrize(("count", "kernel"), [(64, "rows"), (8192, "columns")])
def test_a_search_takes_several_points_at_once_only_if_that_fills_the_gpu(cuda, count, kernel):
    model = f"""g (float16[1, {count}, 1, 3] a, float16[1, 1, 30000, 3] b) => (y) {{
        gaps = Sub(a, b) sums = ReduceL1<keepdims = 0>(gaps, last) y = ReduceMin(sums, last) }}"""
    env = {"TENON_TWIN_MULTIPROCESSORS": "132", "TENON_CUDA_TUNE": "0"}
    assert f"by {kernel}" in cuda.inspect(model, constants={"last": np.int64([-1])}, env=env)


def test_forms_may_differ_where_a_sum_cancels(cuda):
    model = """g (float[2, 512, 1, 3] a, float[2, 1, 1400, 3] b) => (y) {
        gaps = Sub(a, b) sums = ReduceL1<keepdims = 0>(gaps, last)
        mean = ReduceMean(sums, last) centred = Sub(sums, mean) y = ReduceSum(centred, last) }"""
    assert sorted(timed_labels(cuda, model, {"last": np.int64([-1])})) == ["columns", "rows"]


def test_a_window_with_a_second_output(cuda):
    count = large(cuda, 400)
    model = f"""g (float[1, {count}, 100] x) => (y, z) {{
        y = MaxPool<kernel_shape = [7], pads = [3, 3]>(x) z = Exp(y) }}"""
    assert cuda.inspect(model).count(" by ") == 1
    check(cuda, "crosswise", model, {"x": rng.standard_normal((1, count, 100), np.float32)})


def test_open_sizes(cuda):
    model = "g (float[N, 6, W] x) => (y) { y = MaxPool<kernel_shape = [9], pads = [4, 4]>(x) }"
    sizes = [(large(cuda, 20), 400), (large(cuda, 7000), 1), (0, 5), (2, 3)]
    cuda.check(model, *({"x": rng.standard_normal((n, 6, w), np.float32)} for n, w in sizes))


def test_an_index_out_of_range_is_still_an_error(cuda):
    count = large(cuda, 1500)
    model = f"g (float[27, 50] x, int64[{count}] at) => (y) {{ y = Gather<axis = 1>(x, at) }}"
    inputs = {"x": integers(27, 50, kind="float"), "at": rng.integers(-50, 50, count)}
    cuda.check(model, inputs, expected=[[inputs["x"][:, inputs["at"]]]])
    inputs["at"][-1] = 50
    result = cuda.tenon("run", cuda.save(model), "--inputs", cuda.save_inputs(inputs), status=2)
    assert "Gather" in result.stderr


@pytest.mark.parametrize(("kind", "width"), [("float", 3), ("float16", 2), ("double", 5)])
def test_short_rows_of_computed_parts(cuda, kind, width):
    count = large(cuda, 2001)
    model = f"""g ({kind}[{count}, {width}] x) => (y) {{
        s = Sin(x) c = Cos(x) t = Tanh(x) e = Exp(x) y = Concat<axis = 1>(x, s, c, t, e) }}"""
    x = rng.normal(size=(count, width)).astype("float32" if kind == "float" else kind)
    expected = np.hstack([x, np.sin(x), np.cos(x), np.tanh(x), np.exp(x)])
    check(cuda, "short_rows", model, {"x": x}, [expected])


def test_padding_pixels_to_a_vector_needs_no_short_rows(cuda):
    model = f"g (float16[{large(cuda, 9000)}, 3] x) => (y) {{ y = Pad(x, pads) }}"
    options = {"constants": {"pads": np.int64([0, 0, 0, 5])}, "env": {"TENON_CUDA_TUNE": "0"}}
    assert "by pointwise" in cuda.inspect(model, **options)
