"""Work that takes fewer steps than it has operators: stacks, short softmaxes, recurrent states."""

import numpy as np
import pytest

from support.plans import checked_steps, count, whole_numbers

rng = np.random.default_rng(0)


@pytest.mark.parametrize("axis", [1, 2])
def test_every_part_of_a_stack_is_made_in_its_kernel(cuda, axis):
    parts = "".join(f"e{i} = Gather(t{i}, ids) s{i} = Unsqueeze(e{i}, axis) " for i in range(5))
    model = f"""g (int64[N] ids) => (float[N, A, B] y) {{
        {parts} y = Concat<axis = {axis}>(s0, s1, s2, s3, s4) }}"""
    tables = whole_numbers(**{f"t{i}": (11, 24) for i in range(5)}) | {"axis": [axis]}
    data_sets = [{"ids": rng.integers(-11, 11, n)} for n in (70, 1)]
    assert len(checked_steps(cuda, model, tables, *data_sets)) == 1


@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_short_softmax_down_an_outer_axis(device, length):
    model = f"""g (float[N, {length}, 40] x) => (float[N, {length}, 40] y) {{
        y = Softmax<axis = 1>(x) }}"""
    x = 30 * rng.standard_normal((3, length, 40), np.float32)
    x[0, 0], x[1, 1] = -np.inf, 1e30
    assert len(checked_steps(device, model, {}, {"x": x}, tolerance=1e-6, flags=[])) == 1


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_state_is_narrowed_by_the_kernel_that_makes_it(cuda, kind, gates):
    """The layer is too wide to be one kernel."""
    resets = ", linear_before_reset = 1" if kind == "GRU" else ""
    model = f"""g (float[T, B, 8] x, float[2, B, 520] first)
        => (float[T, 2, B, 520] y, float[2, B, 520] last) {{
        y, last = {kind}<hidden_size = 520, direction = "bidirectional"{resets}>
            (x, w, r, "", "", first) }}"""
    weights = whole_numbers(w=(2, 520 * gates, 8), r=(2, 520 * gates, 520))
    weights = {"w": weights["w"] / 8, "r": weights["r"] / 64}
    data_sets = [
        whole_numbers(x=(t, b, 8), first=(2, b, 520)) for t, b in [(9, 3), (1, 1), (40, 2)]
    ]
    steps = checked_steps(cuda, model, weights, *data_sets, tolerance=3e-3)
    assert count(steps, "loop") == 1
    body = [step.primitive for step in steps]
    body = body[body.index("loop") + 1 :]
    assert body[:2] == ["matmul", "map"]
    assert "float16[" in steps[-len(body) + 1].text


def test_a_slice_of_a_table_within_it_and_past_it(device):
    model = """g (float[N] x) => (float[M] y) {
        count = Shape(x) first = Sub(middle, count) end = Add(middle, count)
        y = Slice(table, first, end) }"""
    constants = {"table": np.arange(1000, dtype="f4"), "middle": [600]}
    data_sets = [{"x": np.zeros(n, "f4")} for n in (5, 400, 401, 600, 601, 2000, 0, 7)]
    device.check(model, *data_sets, constants=constants)
    sealed = ["--seal", "--min-shape=x:1", "--max-shape=x:2000"]
    device.check(model, *data_sets[:-2], constants=constants, flags=sealed)
    assert "float32[2*N]" in device.inspect(model, constants=constants)


def test_a_sealed_engine_serves_each_size_around_a_tables_ends(cpu):
    model = """g (float[N] x) => (float[M] y) {
        end = Shape(x) first = Sub(end, window) y = Slice(table, first, end) }"""
    constants = {"table": np.arange(64, dtype="f4"), "window": [128]}
    data_sets = [{"x": np.zeros(n, "f4")} for n in (1, 64, 65, 100, 128, 150)]
    cpu.check(model, *data_sets, constants=constants, flags=["--seal", "--max-shape=x:150"])


def test_a_model_that_always_reaches_past_its_table(cpu):
    model = """g (float[N] x, float[3000] other) => (float[M] y, float[3000] z) {
        end = Shape(x) y = Slice(table, first, end) z = Add(x, other) }"""
    constants = {"table": np.arange(1000, dtype="f4"), "first": [0]}
    cpu.check(model, whole_numbers(x=(3000,), other=(3000,)), constants=constants)


def test_a_group_norm_of_channels_last_data_reads_whole_vectors(cuda):
    model = """g (float[2, 8, 16, 16] x) => (float[2, 64, 16, 16] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w) size = Shape(c) groups = Reshape(c, by_group)
        normed = InstanceNormalization(groups, ones, ones) y = Reshape(normed, size) }"""
    constants = whole_numbers(w=(64, 8, 3, 3)) | {"by_group": [0, 4, -1], "ones": np.ones(4, "f4")}
    folder = cuda.new_path("dump")
    folder.mkdir()
    env = {"TENON_DUMP": str(folder), "TENON_CUDA_TUNE": "0"}
    cuda.inspect(model, constants=constants, flags=["--precision=fp16"], env=env)
    sources = [path.read_text() for path in folder.glob("rows_*")]
    assert sources and all("tn_vector<tn_stored_uint16, 8>" in source for source in sources)
