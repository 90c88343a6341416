"""Matmuls that go before the resize or the gather that would multiply their rows."""

import re

import numpy as np
import pytest

from support.devices import GPU
from support.plans import whole_numbers

rng = np.random.default_rng(0)
COMPILED = pytest.mark.parametrize("device", ["cpu", GPU], indirect=True)
FUSING = pytest.mark.parametrize("device", ["cpu", "twin", GPU], indirect=True)


def multiplied_rows(device, model, constants, *data_sets, flags=(), **options):
    """Checks each set exactly, and gives the rows of each matmul at the first one's sizes."""
    shapes = [f"--shape={name}:{'x'.join(map(str, x.shape))}" for name, x in data_sets[0].items()]
    env = {"TENON_CUDA_TUNE": "0", "TENON_PRINT_IR": "1"}
    options |= {"constants": constants, "env": env, "rtol": 0, "atol": 0}
    if len(data_sets) > 1:
        device.check(model, *data_sets, flags=flags, **options)
    log = device.check(model, data_sets[0], flags=["-v", *shapes, *flags], **options).stderr
    return sorted(int(rows) for rows in re.findall(r"\[1, (\d+), \d+\] = matmul", log))


def side_for(device):
    """A GPU needs more work than the others to pay for a further step."""
    return 96 if device.name == "cuda" else 20


@COMPILED
@pytest.mark.parametrize("filters", [3, 24])
def test_a_linear_resize_follows_its_convolution(device, filters):
    model = """g (float[N, 32, H, W] x) => (y) {
        large = Resize<mode = "linear">(x, , scales) sums = Conv(large, w, bias) y = Relu(sums) }"""
    constants = whole_numbers(w=(filters, 32, 1, 1), bias=(filters,))
    constants["scales"] = np.float32([1, 1, 2, 4])
    data_sets = [whole_numbers(x=(n, 32, h, w)) for n, h, w in [(2, 5, 7), (1, 1, 1), (0, 2, 3)]]
    assert multiplied_rows(device, model, constants, *data_sets) == [70]


@FUSING
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_skip_connection_keeps_a_product_of_its_own(device, mode):
    model = f"""g (float[1, 96, H, W] x, float[1, 8, A, B] skip, float[1, 16, A, B] other) => (y) {{
        large = Resize<mode = "{mode}">(x, , scales)
        all = Concat<axis = 1>(skip, large, other) sums = Conv(all, w, bias) y = Relu(sums) }}"""
    constants = whole_numbers(w=(16, 120, 1, 1), bias=(16,)) | {"scales": np.float32([1, 1, 2, 2])}
    n = side_for(device)
    inputs = whole_numbers(x=(1, 96, n, n), skip=(1, 8, 2 * n, 2 * n), other=(1, 16, 2 * n, 2 * n))
    flags = [] if device.name == "cpu" else ["--precision=fp16"]
    assert multiplied_rows(device, model, constants, inputs, flags=flags) == [n * n, 4 * n * n]


@COMPILED
def test_a_graphs_nodes_are_multiplied_before_its_edges_gather_them(device):
    model = """g (float[N, 64] x, float[M, 64] z, int64[E] i, int64[E] j) => (y) {
        senders = Gather(x, i) receivers = Gather(z, j)
        both = Concat<axis = 1>(senders, receivers) y = Gemm(both, w, bias) }"""
    edges = 8 * side_for(device) ** 2
    data_sets = [
        whole_numbers(x=(50, 64), z=(9, 64)) | {k: rng.integers(-9, 9, count) for k in "ij"}
        for count in (edges, 1)
    ]
    constants = whole_numbers(w=(128, 24), bias=(24,))
    assert multiplied_rows(device, model, constants, *data_sets) == [9, 50]


def test_an_index_out_of_range_is_still_an_error(cpu):
    model = """g (float[5, 64] x, int64[4000] i) => (y) {
        [pick] rows = Gather(x, i) y = MatMul(rows, w) }"""
    inputs = whole_numbers(x=(5, 64)) | {"i": np.arange(4000) % 5}
    constants = whole_numbers(w=(64, 8))
    assert multiplied_rows(cpu, model, constants, inputs) == [5]
    inputs["i"][77] = 5
    path = cpu.save(model, constants=constants)
    assert "pick" in cpu.tenon("run", path, "-i", cpu.save_inputs(inputs), status=2).stderr


@pytest.mark.parametrize(
    ("between", "outputs", "scales"),
    [
        ("Relu(large)", "y", [1, 1, 2, 2]),
        ("Add(large, one)", "y", [1, 1, 2, 2]),
        ("Identity(large)", "y, large", [1, 1, 2, 2]),
        ("Identity(large)", "y", [1, 2, 2, 2]),
    ],
    ids=["not linear", "shifted", "read twice", "channels too"],
)
def test_what_cannot_trade_places(cpu, between, outputs, scales):
    model = f"""g (float[1, {32 // scales[1]}, 6, 6] x) => ({outputs}) {{
        large = Resize<mode = "linear">(x, , scales) next = {between} y = Conv(next, w) }}"""
    constants = whole_numbers(w=(8, 32, 1, 1)) | {"scales": np.float32(scales)}
    inputs = whole_numbers(x=(1, 32 // scales[1], 6, 6))
    constants["one"] = np.float32(1)
    assert multiplied_rows(cpu, model, constants, inputs, oracle="reference") == [144]


@pytest.mark.parametrize(
    ("work", "rows"), [("Gather(x, i)", "E"), ('Resize<mode = "linear">(x, , scales)', "N")]
)
def test_open_sizes_must_prove_that_rows_multiply(cpu, work, rows):
    model = f"g (float[N, 256] x, int64[E] i) => (y) {{ many = {work} y = MatMul(many, w) }}"
    constants = whole_numbers(w=(256, 512)) | {"scales": np.float32([4, 1])}
    assert re.search(
        rf"matmul +float32\[(1, )?{rows}, 512\]", cpu.inspect(model, constants=constants)
    )


def test_a_part_that_repeats_one_vector(cpu):
    model = """g (float[64] x, float[3000, 8] z) => (y) {
        rows = Expand(x, shape) all = Concat<axis = 1>(rows, z) y = MatMul(all, w) }"""
    constants = whole_numbers(w=(72, 24)) | {"shape": [3000, 64]}
    inputs = whole_numbers(x=(64,), z=(3000, 8))
    assert multiplied_rows(cpu, model, constants, inputs) == [1, 3000]


def test_a_gain_that_brings_its_source_into_range_comes_first(cpu):
    model = """g (float[50, 1, 64] x, float[50, 40, 1] gain) => (y) {
        rows = Mul(x, gain) y = MatMul(rows, w) }"""
    inputs = whole_numbers(x=(50, 1, 64), gain=(50, 40, 1))
    inputs = {"x": inputs["x"] * 2**17, "gain": inputs["gain"] / 2**17}
    constants = whole_numbers(w=(64, 24))
    assert multiplied_rows(cpu, model, constants, inputs, flags=["--precision=fp16"]) == [2000]


def test_a_bias_cancels_before_the_sums_are_rounded(cpu):
    model = """g (float[1, 64, 8, 8] x) => (y) {
        large = Resize<mode = "linear">(x, , scales) y = Conv(large, w, bias) }"""
    constants = {"w": np.ones((8, 64, 1, 1), "f4"), "bias": np.full(8, -6400, "f4")}
    constants["scales"] = np.float32([1, 1, 2, 2])
    inputs = {"x": whole_numbers(x=(1, 64, 8, 8))["x"] + 100}
    assert multiplied_rows(cpu, model, constants, inputs, flags=["--precision=fp16"]) == [64]


def test_an_infinite_bias_masks_a_class(cpu):
    model = """g (float[1, 32, 4, 4] x) => (y) {
        large = Resize<mode = "linear">(x, , scales) y = Conv(large, w, bias) }"""
    constants = whole_numbers(w=(3, 32, 1, 1)) | {"bias": np.float32([1, -np.inf, 0])}
    constants["scales"] = np.float32([1, 1, 2, 2])
    assert multiplied_rows(cpu, model, constants, whole_numbers(x=(1, 32, 4, 4))) == [16]
