"""An output's memory may be an input's."""

import numpy as np
import pytest

import tenon
from support import as_model, expected_outputs

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def normal(*shape, dtype=np.float32):
    return rng.normal(0, 0.5, shape).astype(dtype)


def view(array, shape, start=0):
    address = array.address + start * array.dtype.itemsize
    return tenon.DeviceArray(array._handle, array._code, shape, address)


def resident(engine, value):
    """A copy in the memory of the engine's device."""
    array, context = engine.empty(value.shape, value.dtype), engine.context()
    memory = array._handle.memory
    tenon._native.library.tn_context_copy(
        context._pointer, array.address, memory, value.ctypes.data, 0, value.nbytes, None
    )
    context.wait()
    return array


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(x, z)",
        "y = Transpose(x)",
        "y = MatMul(x, z)",
        "t = Transpose(x) y = Add(x, t)",
        "y = Softmax<axis = 0>(x)",
        "y = CumSum<reverse = 1>(x, one)",
        "y = Relu(z) t = MatMul(y, y) u = MatMul(t, x)",
        "y = Relu(x) u = Transpose(x)",
        "at = ArgMax(z) top = ReduceMax<axes = [0]>(z) y = ScatterElements(x, at, top)",
    ],
)
def test_results_are_those_of_separate_buffers(target, nodes):
    outputs = "y, u" if " u = " in nodes else "y"
    text = f"g (float[64, 64] x, float[64, 64] z) => ({outputs}) <int64 one = {{1}}> {{ {nodes} }}"
    model = as_model(text, opset=17)
    engine, inputs = tenon.compile(model, device=target), {"x": normal(64, 64), "z": normal(64, 64)}
    expected = expected_outputs(model, inputs)
    for shift in (0, 0, 0, 68):
        both = resident(engine, np.concatenate([inputs["x"], inputs["z"]]))
        given = {"x": view(both, (64, 64)), "z": inputs["z"]}
        results = engine.run(given, out={"y": view(both, (64, 64), shift)})
        for result, due in zip(results.values(), expected, strict=True):
            found = result if isinstance(result, np.ndarray) else result.numpy()
            np.testing.assert_allclose(found, due, atol=1e-4)


def test_a_scatter_into_its_input_needs_no_memory(target):
    model = """g (float[2, 4096, 16] cache, float[2, 1, 16] row, int64[2] at) => (updated) {
        updated = TensorScatter(cache, row, at) }"""
    engine, due = tenon.compile(as_model(model, opset=24), device=target), normal(2, 4096, 16)
    context, cache = engine.context(), resident(engine, due)
    for step in range(4):
        row, at = normal(2, 1, 16), np.array([step, 90 + step])
        context.run([cache, row, at], out={"updated": cache})
        due[[0, 1], at] = row[:, 0]
    np.testing.assert_array_equal(cache.numpy(), due)
    assert context.statistics["context_bytes"] < due.nbytes


def grouped_query(kind):
    angles = normal(1200, 16) * 4
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    text = f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g ({kind}[B, S, 256] x, {kind}[B, 2, P, 32] keys, {kind}[B, 2, P, 32] values,
           int32[B] last, bool[T] mask) => (y, new_keys, new_values) {{
        size = Size(mask) total = Cast<to = 6>(size)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (x, , , keys, values, last, total, cos, sin) }}"""
    dtype = np.float16 if kind == "float16" else np.float32
    return as_model(text, constants={name: x.astype(dtype) for name, x in tables.items()}), dtype


@pytest.mark.parametrize(
    ("kind", "capacity", "bind"), [("float", 40, 0), ("float16", 1100, 0), ("float16", 1100, 1)]
)
def test_a_cache_in_place_has_only_its_new_rows_written(target, kind, capacity, bind):
    model, dtype = grouped_query(kind)
    sizes = {"x": (2, 1, 256), "keys": (2, 2, capacity, 32), "mask": (capacity,)}
    engine = tenon.compile(model, device=target, shapes=sizes if bind else None)
    oracle = tenon.compile(model, device="reference")
    due = {name: normal(*sizes["keys"], dtype=dtype) for name in ("keys", "values")}
    caches = {name: resident(engine, value) for name, value in due.items()}
    ends = np.int32([3, capacity - 9])
    for count in (1, 1, 1, 1, 1) if bind else (4, 1, 1, 1, 1, 1):
        ends += count
        given = {"x": normal(2, count, 256, dtype=dtype), "last": ends - 1}
        given["mask"] = np.ones(capacity if bind else ends.max(), bool)
        y = np.empty((2, count, 128), dtype)
        engine.run(given | caches, out={"y": y} | {f"new_{n}": x for n, x in caches.items()})
        apart = oracle.run(given | due)
        np.testing.assert_allclose(y, apart["y"], atol=2e-3)
        for name, value in due.items():
            for sample, end in enumerate(ends):
                value[sample, :, :end] = apart[f"new_{name}"][sample, :, :end]
            np.testing.assert_allclose(caches[name].numpy(), value, atol=2e-3)


def test_a_cache_that_grows_within_one_buffer(target):
    model, _ = grouped_query("float")
    engine, oracle = (tenon.compile(model, device=device) for device in (target, "reference"))
    due = {name: normal(1, 2, 5, 32) for name in ("keys", "values")}
    room = {n: resident(engine, np.resize(value, 2 * 12 * 32)) for n, value in due.items()}
    for past in range(5, 11):
        given = {"x": normal(1, 1, 256), "last": np.int32([past]), "mask": np.ones(past + 1, bool)}
        grown = {f"new_{name}": view(x, (1, 2, past + 1, 32)) for name, x in room.items()}
        engine.run(given | {n: view(x, (1, 2, past, 32)) for n, x in room.items()}, out=grown)
        apart = oracle.run(given | due)
        due = {name: apart[f"new_{name}"] for name in due}
        for name, value in due.items():
            np.testing.assert_allclose(grown[f"new_{name}"].numpy(), value, atol=1e-5)
