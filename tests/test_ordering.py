"""CumSum, CumProd, TopK and NonMaxSuppression, at sizes that reach each of their kernels' paths."""

import numpy as np
import pytest

from support.devices import without_twin

rng = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32, limit=5):
    """Few distinct values: sums are exact in any order, and sorting meets ties."""
    return rng.integers(-limit, limit, shape).astype(dtype)


def test_cumsum_at_any_size(device):
    model = """g (float[A, N, B] x) => (float[A, N, B] y, float[A, N, B] z) <int32 axis = {1}> {
        y = CumSum(x, axis)
        z = CumSum<exclusive = 1, reverse = 1>(x, axis)
    }"""
    shapes = [(3, 5, 2), (1, 1, 1), (70, 3, 1), (2, 9000, 1), (2, 700, 3), (2, 90, 300), (2, 0, 3)]
    device.check(model, *({"x": whole_numbers(*shape)} for shape in shapes), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "length", "inner"),
    [
        *[("float", length, 1) for length in (4, 16, 132, 260, 1028, 20004)],
        *[("int64", 300, inner) for inner in (1, 2, 7, 16, 40)],
        *[(name, 520, 1) for name in ("float16", "int32", "double")],
    ],
)
def test_cumsum_of_a_known_length(cuda, name, length, inner):
    model = f"""g ({name}[N, {length}, {inner}] x) => (y) <int32 axis = {{1}}> {{
        y = CumSum(x, axis) }}"""
    x = whole_numbers(3, length, inner, dtype="float32" if name == "float" else name, limit=3)
    cuda.check(model, {"x": x}, expected=[[x.cumsum(1, x.dtype)]], rtol=0, atol=0)


@without_twin
def test_cumulative_types(device):
    model = """g (int64[40] a, float16[3, 3000] b, double[6, 4] c)
        => (int64[40] x, float16[3, 3000] y, double[6, 4] z)
        <int32 first = {0}, int32 last = {-1}> {
        x = CumSum(a, first)
        y = CumSum(b, last)
        z = CumProd<exclusive = 1>(c, first)
    }"""
    a, b, c = 2**55 + np.arange(40), np.ones((3, 3000), np.float16), rng.normal(size=(6, 4))
    products = np.concatenate([np.ones((1, 4)), c.cumprod(0)[:-1]])
    expected = [a.cumsum(), b.cumsum(1, np.float32).astype(np.float16), products]
    device.check(model, {"a": a, "b": b, "c": c}, opset=26, expected=[expected])


def test_top_k_at_any_size_and_k(device):
    model = """g (float[R, N] x, int64[1] k) => (float[R, K] values, int64[R, K] indices) {
        values, indices = TopK(x, k)
    }"""
    sizes = [(3, 7, 2), (300, 5, 5), (2, 1, 1), (2, 100, 0), (0, 9, 3), (3, 1024, 70), (2, 1025, 9)]
    sizes += [(2, 2500, 2500), (1, 9000, 1500), (2, 9300, 3)]
    data_sets = [{"x": whole_numbers(rows, n, limit=n), "k": np.array([k])} for rows, n, k in sizes]
    expected = []
    for inputs in data_sets:
        order = np.argsort(-inputs["x"], axis=1, kind="stable")[:, : inputs["k"][0]]
        expected.append([np.take_along_axis(inputs["x"], order, 1), order])
    device.check(model, *data_sets, expected=expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("float16", [0.0, -0.0, np.inf, -np.inf, 1, -1, 6e-8, 65504]),
        ("double", [-0.0, 0.0, 1 + 1e-15, 1, -1e300, 1e-300, np.inf, -2]),
        ("int8", [-128, 127, 0, -1, 1, 5, -5, 0]),
        ("int64", [-(2**63), 2**63 - 1, 0, -1, 2**53 + 1, 2**53, 7, 0]),
        ("uint64", [2**64 - 1, 2**63, 0, 1, 2**63 - 1, 5, 5, 2**32]),
    ],
)
def test_top_k_orders_every_type(device, name, values):
    model = f"""g ({name}[60, 2] x) => ({name}[60, 2] values, int64[60, 2] indices)
        <int64[1] k = {{60}}> {{ values, indices = TopK<axis = 0, largest = 0>(x, k) }}"""
    x = rng.choice(np.array(values, name), (60, 2))
    order = np.argsort(x, axis=0, kind="stable")
    device.check(model, {"x": x}, expected=[[np.take_along_axis(x, order, 0), order]])


@pytest.mark.parametrize(
    ("name", "k", "lengths"),
    [
        ("float", 300, [300, 2049, 16384, 16385, 70000]),
        ("float16", 1500, [1500, 20000]),
        ("int64", 4096, [4096, 90000]),
        ("uint8", 40, [3000]),
    ],
)
def test_long_rows_are_sifted(cuda, name, k, lengths):
    """The first row is nearly all the key that also pads it, and the second has many ties."""
    model = f"""g ({name}[R, N] x) => ({name}[R, {k}] values, int64[R, {k}] indices)
        <int64[1] k = {{{k}}}> {{ values, indices = TopK<largest = 0>(x, k) }}"""
    dtype = np.dtype("float32" if name == "float" else name)
    data_sets, expected = [], []
    for n in reversed(lengths):
        x = rng.integers(0, 200, (3, n)) if name == "uint8" else rng.normal(size=(3, n))
        x[1] = np.rint(x[1])
        x = (x * 2**50 if name == "int64" else x).astype(dtype)
        x[0, : n - 3] = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
        order = np.argsort(x, axis=1, kind="stable")[:, :k]
        data_sets.append({"x": x})
        expected.append([np.take_along_axis(x, order, 1), order])
    bound = [f"--shape=x:3x{lengths[-1]}"]
    cuda.check(model, *data_sets, expected=expected, rtol=0, atol=0)
    cuda.check(model, data_sets[0], expected=expected[:1], rtol=0, atol=0, flags=bound)
    for flags in [], bound:
        assert "by sifting" in cuda.inspect(model, flags=flags)


@pytest.mark.parametrize(
    ("name", "k"), [("float", 5), ("float16", 32), ("int64", 20), ("uint8", 1)]
)
def test_a_few_of_many_are_selected(cuda, name, k):
    """Ties are many, and some rows hold nothing but the key that also pads them."""
    model = f"""g ({name}[R, N] x) => ({name}[R, {k}] values, int64[R, {k}] indices)
        <int64[1] k = {{{k}}}> {{ values, indices = TopK<largest = 0>(x, k) }}"""
    dtype = np.dtype("float32" if name == "float" else name)
    data_sets, expected = [], []
    for rows, n in [(6, 32), (5, 33), (3, 1024), (2, 1027), (2, 9300), (0, 50)]:
        x = rng.integers(0, 200, (rows, n))
        x = (x * (2**32 - 7) - 2**38 if name == "int64" else x).astype(dtype)
        x[:1, : n - 3] = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
        order = np.argsort(x, axis=1, kind="stable")[:, :k]
        data_sets.append({"x": x})
        expected.append([np.take_along_axis(x, order, 1), order])
    cuda.check(model, *data_sets, expected=expected, rtol=0, atol=0)
    assert "by selection" in cuda.inspect(model)


def test_top_k_takes_nan_as_largest(device):
    model = "g (float[5] x) => (int64[3] i) <int64[1] k = {3}> { v, i = TopK(x, k) }"
    x = np.array([1, -np.nan, np.inf, np.nan, 2], np.float32)
    device.check(model, {"x": x}, expected=[[np.array([1, 3, 2])]])


def test_top_k_refuses_too_large_a_k(reference):
    model = "g (float[5] x, int64[1] k) => (float[K] v) { v, i = TopK(x, k) }"
    inputs = reference.save_inputs({"x": np.zeros(5, np.float32), "k": np.array([6])})
    result = reference.tenon("run", reference.save(model), "--inputs", inputs, status=2)
    assert "TopK" in result.stderr


def detections(batches, classes, count, most, score=0.0):
    centres = rng.uniform(0, 4 * count**0.5, (batches, count, 2))
    # Corners come in either order, and a few boxes have no area.
    reach = rng.integers(-1, 8, (batches, count, 2))
    return {
        "boxes": np.concatenate([centres - reach, centres + reach], 2).astype(np.float32),
        "scores": (rng.integers(1, 500, (batches, classes, count)) / 500).astype(np.float32),
        "most": np.array([most]),
        "overlap": np.array([0.3], np.float32),
        "score": np.array([score], np.float32),
    }


def test_suppression_at_any_size(device):
    model = """g (float[B, N, 4] boxes, float[B, C, N] scores, int64[1] most, float[1] overlap,
        float[1] score) => (int64[T, 3] taken) {
        taken = NonMaxSuppression(boxes, scores, most, overlap, score)
    }"""
    crowded = detections(1, 1, 2100, 100)
    crowded["boxes"] %= 9
    crowded["overlap"][0] = 0.1
    device.check(
        model,
        detections(2, 3, 50, 10, score=0.5),
        detections(1, 1, 1, 5),
        detections(2, 2, 20, 0),
        detections(1, 2, 20, 5, score=1),
        detections(1, 1, 0, 5),
        detections(1, 2, 2200, 2**63 - 1, score=0.02),
        detections(1, 1, 1500, 700),
        detections(1, 1, 250, 250),
        crowded,
    )


def test_suppression_follows_a_chain_of_centred_boxes(device):
    model = """g (float[1, 70, 4] boxes, float[1, 1, 70] scores) => (int64[T, 3] taken)
        <int64[1] most = {100}> {
        taken = NonMaxSuppression<center_point_box = 1>(boxes, scores, most)
    }"""
    boxes = np.array([[[i, 0, 1.5, 1] for i in range(70)]], np.float32)
    scores = -np.arange(70, dtype=np.float32).reshape(1, 1, 70)
    expected = np.array([[0, 0, i] for i in range(0, 70, 2)])
    device.check(model, {"boxes": boxes, "scores": scores}, expected=[[expected]])


@pytest.mark.parametrize("largest", [0, 1])
def test_a_few_of_a_long_row_with_nans_and_infinities(cpu, largest):
    model = f"""g (float[4, 700] x) => (float[4, 5] values, int64[4, 5] indices)
        <int64[1] k = {{5}}> {{ values, indices = TopK<largest = {largest}>(x, k) }}"""
    x = whole_numbers(4, 700, limit=100)
    x[0, [300, 699]] = x[1, :400] = np.nan
    x[2, [100, 500]], x[2, [200, 600]] = np.inf, -np.inf
    keys = np.where(np.isnan(x), 2000, np.clip(x, -1000, 1000))
    order = np.argsort(-keys if largest else keys, axis=1, kind="stable")[:, :5]
    cpu.check(model, {"x": x}, expected=[[np.take_along_axis(x, order, 1), order]])


def test_many_items_are_merged_two_runs_at_a_time(cuda):
    model = """g (float[49, 5400] x) => (values, indices) <int64[1] k = {5400}> {
        values, indices = TopK<largest = 0>(x, k) }"""
    x = whole_numbers(49, 5400, limit=2000)
    np.testing.assert_array_equal(cuda.run(model, {"x": x})["indices"], x.argsort(1, kind="stable"))
