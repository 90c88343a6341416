"""Matmuls that would waste tensor cores as they stand: ragged, shallow, or of picked weights."""

import numpy as np
import pytest

from support.plans import checked_steps, count, whole_numbers

rng = np.random.default_rng(0)


def on_tensor_cores(steps):
    return ["plain loops" not in step.text for step in steps if step.primitive == "matmul"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(37, 40), (40, 33), (3, 35), (43, 45)])
def test_two_activations_are_padded_to_whole_chunks(cuda, depth, columns, transposed):
    b = (2, columns, depth) if transposed else (2, depth, columns)
    model = f"""g (float[2, 34, {depth}] a, float{list(b)} b) => (float[2, 34, {columns}] y) {{
        p = Abs(a) q = Transpose<perm = {[0, 2, 1] if transposed else [0, 1, 2]}>(b)
        r = Neg(q) y = MatMul(p, r) }}"""
    steps = checked_steps(cuda, model, {}, whole_numbers(a=(2, 34, depth), b=b))
    assert on_tensor_cores(steps) == [True]


def test_a_softmax_writes_its_own_padding_at_any_length(cuda):
    model = """g (float[2, 40, N] s, float[2, N, 48] v) => (float[2, 40, 48] y) {
        p = Softmax(s) y = MatMul(p, v) }"""
    data_sets = [whole_numbers(s=(2, 40, n), v=(2, n, 48)) for n in (37, 1, 64, 130)]
    steps = checked_steps(cuda, model, {}, *data_sets, tolerance=2e-3)
    assert on_tensor_cores(steps) == [True]
    assert count(steps, "map") <= 2


def test_padding_keeps_an_infinity_to_its_own_row_and_column(cuda):
    model = """g (float[1, 33, 35] a, float[1, 35, 36] b, float[1, 32, 33] c)
        => (float[1, 33, 36] p, float[1, 32, 36] y) {
        r = Abs(a) p = MatMul(r, b) q = MatMul(a, b) y = MatMul(c, q) }"""
    inputs = {"a": np.ones((1, 33, 35), "f4"), "b": np.ones((1, 35, 36), "f4")}
    inputs["b"][0, 34, 35] = np.inf
    checked_steps(cuda, model, {}, inputs | {"c": np.ones((1, 32, 33), "f4")})


@pytest.mark.parametrize(("columns", "matmuls"), [(4, 0), (24, 1)])
def test_a_shallow_product_is_a_map_if_it_is_narrow_too(cuda, columns, matmuls):
    model = f"g (float[40000, 3] x) => (float[40000, {columns}] y) {{ y = MatMul(x, w) }}"
    steps = checked_steps(cuda, model, whole_numbers(w=(3, columns)), whole_numbers(x=(40000, 3)))
    assert count(steps, "matmul") == matmuls


@pytest.mark.parametrize(
    "device", ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize(("vector", "product"), [("40, 1", "w, x"), ("1, 40", "x, w")])
def test_a_token_reads_its_expert_where_that_lies(device, vector, product):
    model = f"""g (float[T, {vector}] x, int64[T] picks) => (float[T, {vector}] y) {{
        w = Gather(experts, picks) y = MatMul({product}) }}"""
    shape = [int(size) for size in vector.split(",")]
    data_sets = [whole_numbers(x=(n, *shape)) | {"picks": rng.integers(-5, 5, n)} for n in (7, 1)]
    steps = checked_steps(device, model, whole_numbers(experts=(5, 40, 40)), *data_sets)
    assert not any("40, 40]" in step.text for step in steps)


def attention_layer(width, joined, outputs=""):
    """Three heads, from one projection or from three."""
    size = 3 * width
    projections = (
        "all = MatMul(x, w) sums = Add(all, b) q, k, v = Split<axis = 2, num_outputs = 3>(sums)"
        if joined
        else "p = MatMul(x, wq) q = Add(p, bq) k = MatMul(x, wk) v = MatMul(x, wv)"
    )
    model = f"""g (float16[B, L, 24] x) => (float16[B, L, 24] y{outputs}) {{ {projections}
        split = Constant<value_ints = [0, 0, 3, {width}]>()
        whole = Constant<value_ints = [0, 0, {size}]>()
        q1 = Reshape(q, split) k1 = Reshape(k, split) v1 = Reshape(v, split)
        q2 = Transpose<perm = [0, 2, 1, 3]>(q1) k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
        v2 = Transpose<perm = [0, 2, 1, 3]>(v1) s = MatMul(q2, k2) t = Softmax(s) m = MatMul(t, v2)
        n = Transpose<perm = [0, 2, 1, 3]>(m) o = Reshape(n, whole) y = MatMul(o, wo) }}"""
    shapes = {"w": (24, 3 * size), "b": (3 * size,)}
    if not joined:
        shapes = {"wq": (24, size), "wk": (24, size), "wv": (24, size), "bq": (size,)}
    shapes["wo"] = (size, 24)
    return model, {name: (w / 8).astype("f2") for name, w in whole_numbers(**shapes).items()}


def sentences():
    return [{"x": whole_numbers(x=(b, n, 24))["x"].astype("f2")} for b, n in [(2, 37), (1, 16)]]


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("width", [26, 5])
def test_ragged_heads_are_padded_in_the_weights(cuda, width, joined):
    steps = checked_steps(cuda, *attention_layer(width, joined), *sentences(), tolerance=4e-3)
    assert [step.primitive for step in steps] == ["matmul", "attention", "matmul"]


def test_ragged_keys_that_are_also_an_output(cuda):
    layer = attention_layer(26, False, ", float16[B, L, 78] k")
    assert count(checked_steps(cuda, *layer, *sentences(), tolerance=4e-3), "attention") == 1


def test_a_bias_for_each_head_joins_its_product(cuda):
    model = """g (float[N, 24] x) => (float[N, 3, 8] y, float[N, 24] z) {
        split = Constant<value_ints = [0, 3, 8]>() p = MatMul(x, w) q = Reshape(p, split)
        r = Add(q, b) s = MatMul(x, v) y = Softmax<axis = 2>(r) z = Softmax(s) }"""
    weights = whole_numbers(w=(24, 24), v=(24, 24), b=(3, 8))
    steps = checked_steps(cuda, model, weights, whole_numbers(x=(50, 24)), tolerance=2e-3)
    assert count(steps, "matmul") == 1


@pytest.mark.parametrize("shape", [(3, 8), (24,)])
def test_a_bias_beyond_float16_stays_out_of_its_product(device, shape):
    model = f"""g (float[N, 16] x) => (float[N, {str(list(shape))[1:]} y) {{
        p = MatMul(x, w) r = Reshape(p, split) s = Add(r, b) y = Softmax(s) }}"""
    constants = whole_numbers(w=(16, 24)) | {"split": [0, *shape]}
    constants["b"] = -1e6 * (1 + np.arange(24, dtype="f4").reshape(shape))
    checked_steps(device, model, constants, whole_numbers(x=(5, 16)))


def test_the_models_own_slice_of_heads_is_no_padding(cuda):
    model = """g (float[1, 2, 20, 16] q, float[1, 2, 16, 20] k, float[1, 2, 20, 16] v)
        => (float[1, 20, 8] y) { s = MatMul(q, k) p = Softmax(s) o = MatMul(p, v)
        cut = Slice(o, first, end, last) t = Transpose<perm = [0, 2, 1, 3]>(cut)
        r = Reshape(t, whole) y = MatMul(r, w) }"""
    constants = {"first": [0], "end": [10], "last": [3], "whole": [1, 20, 20]}
    inputs = whole_numbers(q=(1, 2, 20, 16), k=(1, 2, 16, 20), v=(1, 2, 20, 16))
    inputs["v"][..., 12] = np.inf
    checked_steps(cuda, model, constants | whole_numbers(w=(20, 8)), inputs, tolerance=4e-3)


def test_a_shallow_product_of_codes_still_multiplies_them(cuda):
    model = """g (int8[20000, 4] x, int8[4, 8] w) => (float[20000, 8] y) <float s = {0.5}> {
        a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b) }"""
    x, w = (rng.integers(-9, 9, shape, np.int8) for shape in [(20000, 4), (4, 8)])
    steps = checked_steps(cuda, model, {}, {"x": x, "w": w})
    assert any("int8 x int8" in step.text for step in steps)
