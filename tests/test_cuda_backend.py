"""How the cuda back end finds libraries, keeps what it compiled, and chooses among candidates."""

import json
import re

import numpy as np
import pytest

from support import tenon

LAYER = """g (float16[8, 64] x) => (float16[8, 32] y) {
    sum = MatMul(x, weights)
    y = Relu(sum)
}"""
WEIGHTS = {"weights": np.random.default_rng(0).normal(0, 0.2, (64, 32)).astype(np.float16)}
NO_DRIVER = {"TENON_CUDA_DRIVER": "none"}
FEW_TILINGS = {"TENON_CUDA_TUNE": "1", "TENON_CUDA_TILINGS": "3", "TENON_CUBLASLT": "none"}


def timed_labels(log):
    return re.findall(r"[\d.]+ us [* ] (.*)", log)


@pytest.fixture
def layer(reference):
    return reference.save(LAYER, constants=WEIGHTS)


@pytest.mark.parametrize(
    ("env", "flags", "cause"),
    [
        (NO_DRIVER, [], "there is no GPU"),
        ({"TENON_CUDA_DRIVER": "/absent/libcuda.so"}, [], "/absent/libcuda.so"),
        ({"TENON_CUDA_DRIVER": "libm.so.6"}, [], "lacks cuInit"),
        (NO_DRIVER | {"TENON_NVRTC": "none", "TENON_CACHE": ""}, ["--arch=sm_80"], "TENON_NVRTC"),
        (NO_DRIVER, ["--arch=sm_75"], "sm_80"),
    ],
)
def test_what_is_missing_is_named(layer, tmp_path, env, flags, cause):
    arguments = ["build", layer, "-o", tmp_path / "out.tenon", "--device=cuda", *flags]
    env = env | {"TENON_CACHE": str(tmp_path / "cache")}
    assert cause in tenon(*arguments, env=env, status=2).stderr


def test_an_engine_runs_without_compiling_or_tuning(cuda, layer, tmp_path):
    engine = tmp_path / "layer.tenon"
    env = FEW_TILINGS | {"TENON_CACHE": str(tmp_path / "first")}
    labels = timed_labels(cuda.tenon("build", layer, "-o", engine, "-v", env=env).stderr)
    assert len(labels) >= 2

    env |= {"TENON_CACHE": str(tmp_path / "second"), "TENON_NVRTC": "none"}
    assert not timed_labels(cuda.tenon("run", engine, "-v", env=env).stderr)
    x = np.random.default_rng(1).normal(0, 1, (8, 64)).astype(np.float16)
    expected = np.maximum(x.astype(np.float32) @ WEIGHTS["weights"].astype(np.float32), 0)
    np.testing.assert_allclose(cuda.run(engine, {"x": x}, env=env)["y"], expected, atol=4e-3)

    assert labels[1] in cuda.inspect(layer, env=FEW_TILINGS | {"TENON_CUDA_ONLY": labels[1]})
    assert labels[1] not in cuda.inspect(layer, env=FEW_TILINGS | {"TENON_CUDA_SKIP": labels[1]})


def test_tuning_keeps_to_sizes_that_the_model_allows(cuda, tmp_path):
    """At any other size, the epilogue would read past the end of `r`."""
    model = """g (float16[H, W, 8] x, float16[35, 8] r) => (float16[35, 8] y) {
        shape = Constant<value_ints = [-1, 8]>()
        rows = Reshape(x, shape)
        sum = MatMul(rows, w)
        y = Add(sum, r) }"""
    path = cuda.save(model, constants={"w": np.eye(8, dtype=np.float16)})
    env = FEW_TILINGS | {"TENON_CACHE": ""}
    log = cuda.tenon("build", path, "-o", tmp_path / "out.tenon", "-v", env=env).stderr
    assert "warning" not in log
    assert set(re.findall(r"matmul 1x(\d+)x8 over 8", log)) == {"35"}


def test_a_build_that_finds_no_sizes_to_tune_at_says_so(cuda, tmp_path):
    model = """g (float16[N, 8] x) => (float16[B, 10007, 8] y) {
        shape = Constant<value_ints = [-1, 10007, 8]>()
        sum = MatMul(x, w)
        y = Reshape(sum, shape) }"""
    path = cuda.save(model, constants={"w": np.eye(8, dtype=np.float16)})
    log = cuda.tenon("build", path, "-o", tmp_path / "out.tenon", env=FEW_TILINGS).stderr
    assert "kernels are not tuned" in log


def test_a_replayed_run_counts_its_kernels(cuda, layer, tmp_path):
    report = tmp_path / "bench.json"
    cuda.tenon("bench", layer, "--json", report, env=FEW_TILINGS)
    assert json.loads(report.read_text())["launches"] == 1


def test_sources_are_dumped(cuda, layer, tmp_path):
    cuda.run(layer, env=FEW_TILINGS | {"TENON_DUMP": str(tmp_path / "dump")})
    sources = [path.read_text() for path in (tmp_path / "dump").glob("matmul*.cu")]
    assert sources and all("struct tn_arguments" in source for source in sources)


def test_a_large_upload_arrives_whole(cuda):
    table = np.arange(2_400_001, dtype=np.int32)
    places = np.array([0, 65535, 65536, 1 << 20, (1 << 21) - 1, 1 << 21, 2_400_000])
    model = "g (int32[N] table, int64[7] places) => (int32[7] y) { y = Gather(table, places) }"
    np.testing.assert_array_equal(cuda.run(model, {"table": table, "places": places})["y"], places)


def test_a_row_is_right_when_its_passes_take_vectors_of_different_widths(cuda):
    """The gather narrows the vectors of the store, but not those of the sums or of the weights."""
    random = np.random.default_rng(0)
    model = """g (float[32, 4, 2, 1] x, int64[32, 4, 2, 1] at) => (float[32, 4, 2, 1] y) {
        picked = GatherElements(x, at)
        y = GroupNormalization<num_groups = 2>(picked, gain, shift) }"""
    constants = {"gain": np.float32([1, 2, 3, 4]), "shift": np.float32([5, 6, 7, 8])}
    x, at = random.normal(size=(32, 4, 2, 1)), random.integers(0, 32, (32, 4, 2, 1))
    cuda.check(model, {"x": np.float32(x), "at": at}, constants=constants, atol=1e-4)
