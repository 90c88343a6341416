"""Norms, softmaxes and extremes along an outer axis on the cuda back end."""

import re

import numpy as np
import pytest

from support.exact import TYPES

rng = np.random.default_rng(0)

NORM = """mean = ReduceMean(x, axes) centred = Sub(x, mean) squares = Mul(centred, centred)
    variance = ReduceMean(squares, axes) deviation = Sqrt(variance)"""


def kernels(cuda, model, **options):
    return re.findall(r" by (\w+)", cuda.inspect(model, **options))


def normal(*shape, kind="float"):
    return rng.normal(1, 2, shape).astype(TYPES[kind])


def softmax(x, axis):
    e = np.exp(x.astype("f8") - x.astype("f8").max(axis, keepdims=True))
    return (e / e.sum(axis, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize(
    ("kind", "length"),
    [("float", 2), ("float", 19), ("float16", 33), ("bfloat16", 150), ("float", 1024)],
)
def test_a_softmax_over_channels_is_one_step(cuda, kind, length):
    model = f"g ({kind}[N, {length}, H, W] x) => (y) {{ y = Softmax<axis = 1>(x) }}"
    assert kernels(cuda, model) == ["upright"]
    sizes = [(2, 5, 9), (3, 1, 1), (0, 4, 4), (1, 70 if length < 40 else 2, 33)]
    data_sets = [{"x": normal(n, length, h, w, kind=kind)} for n, h, w in sizes]
    expected = [[softmax(d["x"], 1)] for d in data_sets]
    cuda.check(model, *data_sets, expected=expected)
    flags = [f"--shape=x:2x{length}x5x9"]
    cuda.check(model, data_sets[0], expected=expected[:1], flags=flags)


@pytest.mark.parametrize("shape", [(48, 77), (3, 48, 5, 11), (1, 48, 9, 11)])
def test_a_norm_with_weights_and_a_residual(cuda, shape):
    axis = len(shape) // 4
    model = f"""g (float{list(shape)} a, float{list(shape)} b) => (y) {{ x = Add(a, b) {NORM}
        normed = Div(centred, deviation) scaled = Mul(normed, gain) y = Add(scaled, x) }}"""
    gain = normal(48, *[1] * (len(shape) - axis - 1))
    constants = {"axes": np.int64([axis]), "gain": gain}
    assert kernels(cuda, model, constants=constants) == ["upright"]
    cuda.check(model, {"a": normal(*shape), "b": normal(*shape)}, constants=constants)


def test_three_reduces_of_different_types(cuda):
    model = """g (float[2, 70, 45] x) => (y) { p = LogSoftmax<axis = 1>(x)
        hard = Hardmax<axis = 1>(x) y = Add(p, hard) }"""
    assert kernels(cuda, model) == ["upright"]
    cuda.check(model, {"x": np.rint(normal(2, 70, 45))})


def test_a_second_output(cuda):
    model = """g (float[2, 40, 50] x) => (y, z) { y = Softmax<axis = 1>(x) z = Sqrt(y) }"""
    assert kernels(cuda, model) == ["upright"]
    cuda.check(model, {"x": normal(2, 40, 50)})


def test_a_statistic_that_is_an_output_leaves_a_product_its_epilogue(cuda):
    model = """g (float16[64, 32] a, float16[64, 40] x) => (y, mean) {
        mean = ReduceMean(x, axes) product = MatMul(a, w) y = Sub(product, mean) }"""
    constants = {"axes": np.int64([0]), "w": normal(32, 40, kind="float16") / np.float16(8)}
    assert len(kernels(cuda, model, constants=constants)) == 2
    inputs = {"a": normal(64, 32, kind="float16"), "x": normal(64, 40, kind="float16")}
    cuda.check(model, inputs, constants=constants, atol=2e-2)


def test_a_short_outer_reduce_leaves_a_softmax_its_level_rows(cuda):
    model = """g (float[N, 512] x, float[N, 8, 512] z) => (y) { p = Softmax(x)
        means = ReduceMean(z, axes) mean = Gather<axis = 1>(means, first) y = Add(p, mean) }"""
    constants = {"axes": np.int64([0]), "first": np.int64(0)}
    assert "upright" not in kernels(cuda, model, constants=constants)
    cuda.check(model, {"x": normal(5, 512), "z": normal(5, 8, 512)}, constants=constants)


def test_an_upright_reduce_within_a_short_one_is_shared(cuda):
    model = """g (float[2, 100, 70] x, float[2, 100, 70, 3] z) => (y, most) {
        most = ReduceMax(x, axes) least = ReduceMin(x, axes) floor = Unsqueeze(least, last)
        gaps = Sub(z, floor) sums = ReduceL1<keepdims = 0>(gaps, last) y = Sub(sums, most) }"""
    constants = {"axes": np.int64([1]), "last": np.int64([3])}
    assert kernels(cuda, model, constants=constants)[-1] == "upright"
    cuda.check(model, {"x": normal(2, 100, 70), "z": normal(2, 100, 70, 3)}, constants=constants)


@pytest.mark.parametrize(
    ("nodes", "is_upright"),
    [
        ("p = Softmax(x) y = Transpose<perm = [0, 2, 1]>(p)", False),
        (
            "t = Transpose<perm = [0, 2, 1]>(x) p = Softmax(t) y = Transpose<perm = [0, 2, 1]>(p)",
            True,
        ),
    ],
)
def test_rows_are_upright_only_if_they_are_so_in_memory(cuda, nodes, is_upright):
    model = f"g (float[3, 90, 80] x) => (y) {{ {nodes} }}"
    assert (kernels(cuda, model) == ["upright"]) == is_upright
    cuda.check(model, {"x": normal(3, 90, 80)})


def test_few_long_rows_are_not_left_to_one_block(cuda):
    model = "g (float[1024, 16] x) => (y) { y = Softmax<axis = 0>(x) }"
    assert "upright" not in kernels(cuda, model)


@pytest.mark.parametrize(("shape", "axis"), [((1500, 64), 0), ((1, 70000), 1)])
def test_a_long_norm_stores_only_its_statistics(cuda, shape, axis):
    model = f"g (float{list(shape)} x) => (y) {{ {NORM} y = Div(centred, deviation) }}"
    constants = {"axes": np.int64([axis])}
    plan = cuda.inspect(model, constants=constants)
    assert plan.count(f"float32{list(shape)} by") == 1, plan
    cuda.check(model, {"x": normal(*shape)}, constants=constants)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("float", [0.0, -0.0, 1e-45, -1e-45, np.inf, -np.inf, np.nan, -np.nan]),
        ("float16", [0.0, -0.0, 2.5, -2.5, 65504, -np.inf]),
        ("int32", [-(2**31), 2**31 - 1, 0, -1]),
        ("uint32", [2**32 - 1, 2**31, 0, 1]),
        ("int8", [-128, 127, 0, -1]),
        ("uint8", [255, 128, 0, 1]),
    ],
)
def test_an_extreme_and_its_place_are_found_together(cuda, name, values, operator, last):
    model = f"""g ({name}[N, 300] x) => (int64[300] y) {{
        y = {operator}<keepdims = 0, select_last_index = {last}>(x) }}"""
    values = np.array(values, "float32" if name == "float" else name)
    data_sets = [{"x": rng.choice(values, (n, 300))} for n in (1, 2, 3, 70)]
    find = getattr(np, operator.lower())
    expected = [
        [len(d["x"]) - 1 - find(d["x"][::-1], 0) if last else find(d["x"], 0)] for d in data_sets
    ]
    cuda.check(model, *data_sets, expected=expected)


@pytest.mark.parametrize(("last", "none"), [(0, 2**63 - 1), (1, -(2**63))])
def test_an_empty_axis_has_no_valid_place(device, last, none):
    model = f"g (float[N, 3] x) => (y) {{ y = ArgMax<select_last_index = {last}>(x) }}"
    assert device.run(model, {"x": normal(0, 3)})["y"].tolist() == [[none] * 3]


def test_a_greedy_token_is_two_steps(cuda):
    model = "g (float16[1, 130000] x) => (y) { y = ArgMax<axis = 1>(x) }"
    assert len(kernels(cuda, model)) == 2
    cuda.check(model, {"x": normal(1, 130000, kind="float16")})
