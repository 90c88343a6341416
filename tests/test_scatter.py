"""The scatter operators: every reduction, duplicate indices, and indices out of range."""

import numpy as np
import pytest

rng = np.random.default_rng(0)
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", ["float", "float16", "int8", "int64", "bool"])
def test_every_reduction_with_duplicates(device, name):
    outputs = ", ".join(f"{name}[4, 3] by_{reduction}" for reduction in UFUNCS)
    nodes = "\n".join(f'by_{r} = ScatterND<reduction = "{r}">(x, at, updates)' for r in UFUNCS)
    model = f"g ({name}[4, 3] x, int64[9, 1] at, {name}[9, 3] updates) => ({outputs}) {{{nodes}}}"
    dtype = "float32" if name == "float" else name
    x, updates = (rng.integers(-2, 3, (rows, 3)).astype(dtype) for rows in (4, 9))
    at = rng.integers(-3, 3, (9, 1))
    expected = [x.copy() for _ in UFUNCS]
    for result, ufunc in zip(expected, UFUNCS.values(), strict=True):
        ufunc.at(result, at[:, 0], updates)
    device.check(model, {"x": x, "at": at, "updates": updates}, expected=[expected])


def test_scatter_elements_at_any_size(device):
    model = """g (float[R, C] x, int32[A, B] at, float[A, B] updates)
        => (float[R, C] y, float[R, C] z) {
        y = ScatterElements<axis = -1>(x, at, updates)
        z = Add(x, y)
    }"""

    def inputs(rows, count):
        at = np.argsort(rng.random((rows, 9)))[:, :count].astype(np.int32)
        return {"x": floats(4, 9), "at": at - 9 * (at % 2), "updates": floats(rows, count)}

    device.check(model, inputs(4, 9), inputs(3, 2), inputs(4, 0))


def test_scatter_of_opset_9(reference):
    model = """g (float[3, 2] x, int64[1, 2] at, float[1, 2] u) => (float[3, 2] y) {
        y = Scatter(x, at, u)
    }"""
    reference.check(
        model, {"x": floats(3, 2), "at": np.array([[2, 0]]), "u": floats(1, 2)}, opset=9
    )


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(device, mode):
    model = f"""g (float[2, 3, 6, 4] cache, float[2, 3, N, 4] update, int64[2] starts)
        => (float[2, 3, 6, 4] y) {{ y = TensorScatter<mode = "{mode}">(cache, update, starts) }}"""
    starts = np.array([4, 0] if mode == "linear" else [5, 2**33])
    inputs = {"cache": floats(2, 3, 6, 4), "update": floats(2, 3, 2, 4), "starts": starts}
    expected = inputs["cache"].copy()
    for batch, step in np.ndindex(2, 2):
        expected[batch, :, (starts[batch] + step) % 6] = inputs["update"][batch, :, step]
    device.check(model, inputs, opset=24, expected=[[expected]])


def test_deterministic_scatter_applies_updates_in_order(device):
    model = """g (float[7] x, int64[N] at, float[N] updates) => (float[7] sums, float[7] last) {
        sums = ScatterElements<reduction = "add">(x, at, updates)
        last = ScatterElements(x, at, updates)
    }"""
    data_sets = [
        {"x": floats(7), "at": rng.integers(-7, 7, n), "updates": floats(n) ** 9}
        for n in (20, 3000)
    ]
    device.check(model, *data_sets, rtol=0, atol=0, flags=["--deterministic"])


def test_an_index_out_of_range_is_named(device):
    model = """g (float[4] x, int64[2, 1] at, float[2] u) => (float[4] y) {
        [put] y = ScatterND(x, at, u)
    }"""
    inputs = device.save_inputs({"x": floats(4), "at": np.array([[1], [77]]), "u": floats(2)})
    message = device.tenon("run", device.save(model), "--inputs", inputs, status=2).stderr
    assert "77" in message
    assert "put" in message


def test_the_mean_neither_overflows_nor_rounds_up(cpu):
    model = """<ir_version: 10, opset_import: ["" : 29]>
    g (int64[3] x, int64[4] places, int64[4] updates) => (int64[3] y) {
        y = ScatterElements<reduction = "mean">(x, places, updates)
    }"""
    top = 2**63 - 1
    inputs = {"x": [top, -1, 5], "places": [0, 1, 0, 1], "updates": [top, -3, top - 1, 0]}
    inputs = {name: np.array(values) for name, values in inputs.items()}
    cpu.check(model, inputs, expected=[[np.array([top - 1, -2, 5])]])


@pytest.mark.parametrize("width", [4, 24, 30])
@pytest.mark.parametrize(
    ("kind", "reduction"), [("float", "add"), ("float16", "none"), ("uint8", "none")]
)
def test_whole_rows_are_scattered_in_runs(cuda, kind, reduction, width):
    model = f"""g ({kind}[N, {width}] base, int64[E, 1] rows, {kind}[E, {width}] updates) => (y) {{
        y = ScatterND<reduction = "{reduction}">(base, rows, updates) }}"""
    random, dtype = np.random.default_rng(0), "float32" if kind == "float" else kind
    base, updates = (random.integers(0, 9, (n, width)).astype(dtype) for n in (700, 301))
    rows = random.choice(700, (301, 1), replace=reduction == "add") - 700
    expected = base.copy()
    if reduction == "add":
        np.add.at(expected, rows[:, 0], updates)
    else:
        expected[rows[:, 0]] = updates
    inputs = {"base": base, "rows": rows, "updates": updates}
    y = cuda.run(model, inputs, env={"TENON_TWIN_ARCH": "90"})["y"]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("name", ["float", "double", "int32", "int64"])
@pytest.mark.parametrize("places", [(1, 1), (257, 1), (32, 12)])
def test_many_updates_to_few_places(cuda, name, places):
    rows, width = places
    model = f"""g ({name}[{rows}, {width}] x, int64[N, 1] at, {name}[N, {width}] new) => (y) {{
        y = ScatterND<reduction = "add">(x, at, new) }}"""
    assert "by tallies" in cuda.inspect(model)
    rng, dtype = np.random.default_rng(0), "float32" if name == "float" else name
    data_sets, expected = [], []
    for count in 0, 5, 40001:
        x, new = (rng.integers(-9, 9, (n, width)).astype(dtype) for n in (rows, count))
        data_sets.append({"x": x.copy(), "at": rng.integers(-rows, rows, (count, 1)), "new": new})
        np.add.at(x, data_sets[-1]["at"][:, 0], new)
        expected.append([x])
    cuda.check(model, *data_sets, expected=expected, rtol=0, atol=0)


def test_many_updates_keep_the_signs_of_zeros(cuda):
    model = """g (float[3] x, int64[N, 1] at, float[N] new) => (y) {
        y = ScatterND<reduction = "add">(x, at, new) }"""
    assert "by tallies" in cuda.inspect(model)
    inputs = {"x": np.float32([-0.0] * 3), "at": np.int64([[0], [0], [1]])}
    y = cuda.run(model, inputs | {"new": np.float32([2, -2, -0.0])})["y"]
    assert y.tobytes() == np.float32([0.0, -0.0, -0.0]).tobytes()
