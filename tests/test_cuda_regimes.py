"""Maps of open sizes on the cuda back end, far from the sizes that a build expects."""

import re

import numpy as np
import pytest

from support.exact import integers, wide


def softmax(x):
    weights = np.exp(x)
    return weights / weights.sum(-1, keepdims=True)


# The input's shape, the nodes, the same in NumPy, and sizes. Those in a list grow with the GPU.
MAPS = {
    "a sum over nodes": (
        "N, 24",
        "y = ReduceSum<keepdims = 0>(x, first)",
        lambda x: x.sum(0),
        [(1, 24), (300, 24), (1100, 24), ([5000], 24)],
    ),
    "a sum of everything": (
        "N, M",
        "y = ReduceSum<keepdims = 0>(x)",
        lambda x: x.sum(),
        [(1, 1), (5, 4000), ([40], 3001)],
    ),
    "down wide columns": (
        "N, 1200",
        "y = ArgMax<keepdims = 0>(x)",
        lambda x: x.argmax(0),
        [(3, 1200), (40, 1200), (2100, 1200)],
    ),
    "a softmax": (
        "N, L",
        "y = Softmax(x)",
        softmax,
        [(2, 3), (3, 2047), (3, 2048), ([700], 49), (2, 9001)],
    ),
    "a pool": (
        "N, 8, H, W",
        "y = GlobalMaxPool(x)",
        lambda x: x.max((2, 3), keepdims=True),
        [(1, 8, 7, 7), ([90], 8, 7, 7), (1, 8, 50, 50)],
    ),
    "a transpose": (
        "N, 136",
        "y = Transpose(x)",
        lambda x: x.T,
        [(2, 136), ([251], 136)],
    ),
    "an image's channels": (
        "3, H, W",
        "y = Transpose<perm = [1, 2, 0]>(x)",
        lambda x: x.transpose(1, 2, 0),
        [(3, 1, 1), (3, [111], 101), (3, [112], 100)],
    ),
}


def on(cuda, shape):
    growth = 1 if cuda.name == "twin" else 35
    return [size[0] * growth if isinstance(size, list) else size for size in shape]


@pytest.mark.parametrize("name", MAPS)
def test_one_engine_at_sizes_far_apart(cuda, name):
    shape, nodes, in_numpy, sizes = MAPS[name]
    model = f"g (float[{shape}] x) => (y) <int64[1] first = {{0}}> {{ {nodes} }}"
    data_sets = [{"x": integers(*on(cuda, size), kind="float")} for size in sizes]
    dtype = np.int64 if "Arg" in nodes else np.float32
    expected = [[np.asarray(in_numpy(wide(each["x"])), dtype)] for each in data_sets]
    cuda.check(model, *data_sets, expected=expected, rtol=1e-5, atol=0)


def test_a_long_row_gets_a_block_and_only_one_kernel_runs(cuda, tmp_path):
    model = "g (float[N, L] x) => (y) { y = Softmax(x) }"
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    engine, report = cuda.new_path("engine.tenon"), cuda.new_path("report.json")
    cuda.tenon("build", cuda.save(model), "-o", engine, env=env)
    for shape in (2, 5), (2, 5000), on(cuda, ([600], 60)):
        inputs = cuda.save_inputs({"x": integers(*shape, kind="float")})
        cuda.tenon("bench", engine, "--inputs", inputs, "--json", report, "--runs=1")
        assert re.search(r'"launches": 1\b', report.read_text())
    teams = {
        re.search(r"member = threadIdx.x % (\d+)", f.read_text())[1]
        for f in tmp_path.glob("dump/*")
    }
    assert teams == {"32", "512"}
