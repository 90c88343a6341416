"""Assignments to slices, which exporters write as scatters at the indices of a Range."""

import re

import numpy as np
import pytest

from support.exact import integers

NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3}
CONSTANTS = {name: np.int64(number) for name, number in NUMBERS.items()} | {"last": np.int64([-1])}


def floats(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def scatters(device, model, constants):
    return len(re.findall(r"^ +\d+  scatter ", device.inspect(model, constants=constants), re.M))


def rows_from(start, step):
    """x[start::step] = -x[start::step], as PyTorch's exporters have it."""
    return f"""g (float[N, 5] x) => (float[N, 5] y) {{
        size = Shape(x) count = Gather(size, zero) rows = Range({start}, count, {step})
        old = Gather(x, rows) new = Neg(old) at = Unsqueeze(rows, last)
        y = ScatterND(x, at, new) }}"""


@pytest.mark.parametrize(("start", "step"), [("zero", "one"), ("one", "one"), ("two", "three")])
def test_rows_of_any_count(device, start, step):
    data_sets = [{"x": floats(rows, 5)} for rows in (9, 1, 2, 3, 70)]
    device.check(rows_from(start, step), *data_sets, constants=CONSTANTS)


@pytest.mark.parametrize("start", ["zero", "one"])
def test_most_rows_of_an_open_count_take_no_scatter(cpu, start):
    assert not scatters(cpu, rows_from(start, "one"), CONSTANTS)


def at_table(at, base="x"):
    updates = (*at.shape[:-1], *(6, 90)[at.shape[-1] :])
    model = f"""g (float[6, 90] x, float{list(updates)} new) => (float[6, 90] y) {{
        r = Abs(x) y = ScatterND({base}, at, new) }}"""
    return model, {"x": floats(6, 90), "new": -floats(*updates)}


def grid(rows, columns):
    return np.stack(np.meshgrid(rows, columns, indexing="ij"), -1).astype(np.int64)


def spoilt(at):
    at[-1, -1] = 0
    return at


@pytest.mark.parametrize(
    ("at", "is_slice"),
    [
        (grid(range(1, 6), range(10, 90)), True),
        (grid(range(0, 6, 2), range(1, 90, 2)), True),
        (grid(range(1, 6), range(10, 90)).swapaxes(0, 1), True),
        (grid([4], range(90)), True),
        (np.int64([[1], [2], [3]]), True),
        (spoilt(grid(range(1, 6), range(10, 90))), False),
        (grid(range(5, 0, -1), range(90)), False),
        (grid(range(6), range(-80, 5)), False),
        (np.stack([np.arange(6)] * 2, -1), False),
    ],
)
def test_indices_that_were_folded_into_a_table(device, at, is_slice):
    model, inputs = at_table(at, "r")
    device.check(model, inputs, constants={"at": at})
    assert scatters(device, model, {"at": at}) == (not is_slice)


@pytest.mark.parametrize(("base", "count"), [("x", 1), ("r", 0)])
def test_a_small_slice_joins_the_map_that_makes_its_base(device, base, count):
    at = grid(range(6), range(2, 4))
    model, inputs = at_table(at, base)
    device.check(model, inputs, constants={"at": at})
    assert scatters(device, model, {"at": at}) == count


def test_a_long_chain_of_small_slices_is_written_in_place(cpu):
    steps = "".join(f"x{i + 1} = ScatterND(x{i}, at{i}, new) " for i in range(20))
    model = f"g (float[64, 5] x, float[1, 5] new) => (float[64, 5] x20) {{ x0 = Abs(x) {steps} }}"
    constants = {f"at{i}": np.int64([[3 * i]]) for i in range(20)}
    cpu.check(model, {"x": floats(64, 5), "new": -floats(1, 5)}, constants=constants)
    assert scatters(cpu, model, constants) == 12


def test_a_slice_past_the_end_is_an_error(device):
    at = grid(range(6), range(10, 91))
    model, inputs = at_table(at)
    path = device.save(model, constants={"at": at})
    result = device.tenon("run", path, "--inputs", device.save_inputs(inputs), status=2)
    assert "out of range" in result.stderr and "ScatterND" in result.stderr


def test_scatter_elements_along_a_range(device):
    model = """g (int32[4, 9] x, int32[4, 6] new) => (int32[4, 9] y) {
        y = ScatterElements<axis = 1>(x, at, new) }"""
    constants = {"at": np.tile(np.arange(2, 8), (4, 1))}
    inputs = {"x": floats(4, 9).astype(np.int32), "new": -floats(4, 6).astype(np.int32)}
    device.check(model, inputs, constants=constants)
    assert not scatters(device, model, constants)


def test_attention_whose_scores_are_assigned_to_is_fused(cuda):
    model = """g (float[2, 40, 16] q, float[2, 16, 40] k, float[2, 40, 16] v,
        float[2, 39, 39] bias) => (float[2, 40, 16] y) {
        s = MatMul(q, k) inner = Slice(s, starts, ends, axes) new = Add(inner, bias)
        t = ScatterND(s, at, new) p = Softmax(t) y = MatMul(p, v) }"""
    at = np.stack(np.meshgrid(range(2), range(1, 40), range(1, 40), indexing="ij"), -1)
    constants = {"at": at, "starts": [1, 1], "ends": [40, 40], "axes": [1, 2]}
    shapes = {"q": (2, 40, 16), "k": (2, 16, 40), "v": (2, 40, 16), "bias": (2, 39, 39)}
    inputs = {name: integers(*shape, kind="float") for name, shape in shapes.items()}
    options = {"constants": constants, "flags": ["--precision=fp16"]}
    cuda.check(model, inputs, rtol=2e-3, atol=2e-3, **options)
    assert re.search(r"^ +\d+  attention ", cuda.inspect(model, **options), re.M)


def test_a_loop_writes_its_slices_in_place(cpu):
    model = """g (float[T, 5] x, float[C, 5] new, int64 trips) => (float[T, 5] y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[T, 5] old)
            => (bool on, float[T, 5] next) {
            size = Shape(new) count = Gather(size, zero)
            first = Mul(i, count) end = Add(first, count)
            rows = Range(first, end, one) at = Unsqueeze(rows, last) next = ScatterND(old, at, new)
            on = Identity(go) }> }"""
    inputs = {"x": floats(40, 5), "new": -floats(4, 5), "trips": np.int64(9)}
    cpu.check(model, inputs, constants=CONSTANTS)
    assert scatters(cpu, model, CONSTANTS) == 1


def test_assigned_sums_stay_float32(device):
    model = """g (float[32, 4096] x, float[32, 4] base) => (float[32, 4] y, float[4] top) {
        own = Abs(base) sums = ReduceSum(x, last) all = ScatterElements<axis = 1>(own, at, sums)
        top = ReduceMax<keepdims = 0>(all, rows) y = Div(all, top) }"""
    constants = {"last": [1], "rows": [0], "at": np.ones((32, 1), np.int64)}
    inputs = {"x": 40 + integers(32, 4096, kind="float"), "base": floats(32, 4)}
    device.check(model, inputs, constants=constants, flags=["--precision=fp16"], rtol=2e-3)


@pytest.mark.parametrize("rows", ["4", "N"])
def test_a_shape_with_one_size_replaced_needs_no_wait(cpu, rows):
    model = f"""g (float[{rows}, 1] x, float[3] like) => (y) <int64[1] second = {{1}}> {{
        size = Shape(x) count = Shape(like) wider = ScatterElements(size, second, count)
        y = Expand(x, wider) }}"""
    cpu.check(model, {"x": floats(4, 1), "like": floats(3)})
    assert "waits" not in cpu.inspect(model)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_scatter_between_transposes_moves_only_its_updates(device, batch):
    model = f"""g (float[{batch}, 3, T, 8] cache, float[S, {batch}, 3, 8] new, int64[S, 1] at)
        => (y) {{
        turned = Transpose<perm = [2, 0, 1, 3]>(cache) changed = ScatterND(turned, at, new)
        y = Transpose<perm = [1, 2, 0, 3]>(changed) }}"""
    inputs = {"cache": floats(batch, 3, 9, 8), "new": -floats(2, batch, 3, 8)}
    device.check(model, inputs | {"at": np.int64([[-2], [4]])})
    assert "; 1 in each run" in device.inspect(model)
