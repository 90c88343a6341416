"""Short steps are tuned together, and the pace of their launches changes no result."""

import json
import re

import numpy as np
import pytest

from support.command import TWIN

TUNED = {
    "TENON_CUDA_TUNE": "1",
    "TENON_CUDA_TILINGS": "2",
    "TENON_CUBLASLT": "none",
    "TENON_TWIN_ARCH": "90",
    "TENON_TWIN_CLOCK": "1",
}
on_twin = pytest.mark.parametrize("cuda", ["twin"], indirect=True)
LAYERS, WIDTH = 5, 64
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    f"w{i}": RANDOM.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float16) for i in range(LAYERS)
} | {"gain": RANDOM.uniform(0.5, 1, WIDTH).astype(np.float16)}


def layers(count=LAYERS):
    """From x0 to y."""
    lines = [
        f"p{i} = MatMul(x{i}, w{i}) s{i} = Add(p{i}, x{i})"
        f" x{i + 1} = LayerNormalization(s{i}, gain)"
        for i in range(count)
    ]
    return "\n".join([*lines, f"y = Identity(x{count})"])


def stack(rows, count=LAYERS):
    return f"g (float16[{rows}, 64] x0) => (float16[{rows}, 64] y) {{ {layers(count)} }}"


def rows_of(count):
    return RANDOM.normal(size=(count, WIDTH)).astype(np.float16)


def assert_right(y, x):
    x = x.astype(np.float64)
    for i in range(LAYERS):
        x = x + x @ WEIGHTS[f"w{i}"]
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = x * WEIGHTS["gain"]
    assert np.linalg.norm(y - x) < 2e-3 * np.linalg.norm(x)


def build(cuda, model, engine, constants=WEIGHTS, **env):
    """Returns the log."""
    path, env = cuda.save(model, constants=constants), TUNED | {"TENON_CACHE": ""} | env
    log = cuda.tenon("build", path, "-o", engine, "-v", env=env).stderr
    assert "warning" not in log
    return log


def scene_lengths(log):
    return [int(steps) for steps in re.findall(r"(\d+) steps together", log)]


@pytest.fixture
def engine(tmp_path):
    return tmp_path / "stack.tenon"


def test_an_engine_keeps_what_was_chosen_together(cuda, engine):
    log = build(cuda, stack(24), engine)
    assert scene_lengths(log) == [2 * LAYERS]
    [*_, (alone, together)] = re.findall(r"us \* (.*)|among its neighbours, (.*)", log)

    env = TUNED | {"TENON_CACHE": "", "TENON_NVRTC": "none"}
    again = cuda.tenon("run", engine, "-v", env=env).stderr
    assert not scene_lengths(again) and "warning" not in again
    assert f"{alone or together}, untimed" in again
    x = rows_of(24)
    assert_right(cuda.run(engine, {"x0": x}, env=env)["y"], x)


@on_twin
def test_an_engine_runs_as_it_was_rehearsed(cuda, engine, tmp_path):
    """The twin's made-up times tell tilings, paces and prefetches apart."""
    log = build(cuda, stack(24), engine, TENON_CUDA_TILINGS="6")
    [(before, after, pace)] = re.findall(r"together: ([\d.]+) us, and ([\d.]+) us at a (\w+)", log)
    assert "among its neighbours" in log and pace != "plain" and float(after) < 0.9 * float(before)
    env, report = TUNED | {"TENON_CACHE": "", "TENON_CUDA_TILINGS": "6"}, tmp_path / "bench.json"
    cuda.tenon("bench", engine, "--json", report, "--duration=0.01", env=env)
    median = json.loads(report.read_text())["median_ms"]
    assert 1000 * median == pytest.approx(float(after), abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["cuda"], indirect=True)
def test_a_matmul_is_timed_at_close_sizes_where_its_rows_are_few(cuda, engine):
    model = "g (float16[N, 1024] x) => (float16[N, 32] y) { y = MatMul(x, w) }"
    log = build(cuda, model, engine, {"w": np.ones((1024, 32), np.float16)})
    rows = sorted({int(rows) for rows in re.findall(r"matmul 1x(\d+)x32 over", log)})
    assert rows[:12] == [4, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["cuda"], indirect=True)
def test_a_profile_names_the_kernel_for_the_size_that_ran(cuda, engine):
    model = "g (float16[N, 1024] x) => (float16[N, 32] y) { y = MatMul(x, w) }"
    log = build(cuda, model, engine, {"w": np.ones((1024, 32), np.float16)})
    chosen = dict(re.findall(r"matmul 1x(\d+)x32 over 1024: +[\d.]+ us \* (.*)", log))
    assert chosen["4"] != chosen["1024"]
    for rows in "4", "1024":
        inputs = cuda.save_inputs({"x": np.ones((int(rows), 1024), np.float16)})
        flags = ["--inputs", inputs, "--profile", "--runs=1"]
        assert chosen[rows] in cuda.tenon("bench", engine, *flags, env=TUNED).stdout


@on_twin
def test_a_library_may_decline_a_scene(cuda, engine):
    model = f"""g (float[N, 64] x0) => (float[64, 64] gram) {{
        {layers()}
        turned = Transpose(y)
        gram = MatMul(turned, y) }}"""
    env = {"TENON_CUBLASLT": str(TWIN), "TENON_TWIN_DEEPEST": "300"}
    build(cuda, model, engine, {name: np.float32(w) for name, w in WEIGHTS.items()}, **env)
    gram = cuda.run(engine, {"x0": np.float32(rows_of(512))}, env=TUNED | env)["gram"]
    assert np.trace(gram / np.outer(*[np.float32(WEIGHTS["gain"])] * 2)) == pytest.approx(
        512 * 64, rel=1e-3
    )


def test_a_long_reduction_makes_no_scene(cuda, engine):
    model = f"""g (float16[4096, 64] x0) => (float16[4096] far) {{
        {layers()}
        first = Constant<value_ints = [0]>()
        second = Constant<value_ints = [1]>()
        both = Constant<value_ints = [1, 2]>()
        across = Unsqueeze(y, first)
        down = Unsqueeze(y, second)
        apart = Sub(across, down)
        far = ReduceMax<keepdims = 0>(apart, both) }}"""
    assert not scene_lengths(build(cuda, model, engine))


@on_twin
def test_too_little_memory_for_a_scene_is_said(cuda, engine):
    weights = {f"w{i}": RANDOM.normal(size=(128, 128)).astype(np.float16) for i in range(11)}
    lines = [f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Relu(p{i})" for i in range(11)]
    model = f"g (float16[8, 128] x0) => (float16[8, 128] x11) {{ {' '.join(lines)} }}"
    env = TUNED | {"TENON_CACHE": "", "TENON_TWIN_MEMORY": "467000"}
    log = cuda.tenon("build", cuda.save(model, constants=weights), "-o", engine, env=env).stderr
    assert "too little memory left to tune 11 steps together" in log


def test_sizes_that_vary_are_right_between_the_scenes(cuda, engine):
    fewer = {"TENON_CUDA_ONLY": "prompt"} if cuda.name == "twin" else {}
    assert len(scene_lengths(build(cuda, stack("N"), engine, **fewer))) > 1
    for rows in 1, 77, 700:
        x = rows_of(rows)
        assert_right(cuda.run(engine, {"x0": x}, env=TUNED | fewer)["y"], x)


def test_a_scene_leaves_out_what_depends_on_data(cuda, engine):
    model = f"""g (float16[9, 64] table, int64[24] at, bool[24] wanted)
            => (float16[24, 64] y, float16[K, 64] z) {{
        x0 = Gather(table, at)
        {layers()}
        some = Compress<axis = 0>(y, wanted)
        z = MatMul(some, w0) }}"""
    [length] = scene_lengths(build(cuda, model, engine))
    assert 2 * LAYERS - 1 <= length <= 2 * LAYERS + 1
    table, at, wanted = rows_of(9), RANDOM.integers(0, 9, 24), RANDOM.random(24) < 0.5
    outputs = cuda.run(engine, {"table": table, "at": at, "wanted": wanted}, env=TUNED)
    assert_right(outputs["y"], table[at])
    expected = outputs["y"][wanted].astype(np.float32) @ WEIGHTS["w0"]
    np.testing.assert_allclose(outputs["z"], expected, atol=4e-3)


@pytest.mark.parametrize(("count", "env"), [(3, {}), (LAYERS, {"TENON_CUDA_PDL": "0"})])
def test_nothing_is_rehearsed_where_steps_are_few_or_cannot_overlap(cuda, engine, count, env):
    log = build(cuda, stack(24, count), engine, **env)
    assert "us *" in log and not scene_lengths(log)


@pytest.mark.parametrize("label", ["prompt 64x32", "prompt 64x64", "persistent"])
def test_every_pace_gives_the_same_bits(cuda, label):
    env = TUNED | {"TENON_CUDA_TUNE": "0", "TENON_CUDA_TILINGS": "999", "TENON_CUDA_ONLY": label}
    path, x = cuda.save(stack(131), constants=WEIGHTS), rows_of(131)
    assert label in cuda.inspect(path, env=env)
    plain, *others = (
        cuda.run(path, {"x0": x}, env=env | {"TENON_CUDA_PACE": pace})["y"]
        for pace in ("plain", "roomy", "paired")
    )
    assert_right(plain, x)
    np.testing.assert_array_equal(others, [plain, plain])


def test_an_unknown_pace_is_refused(cuda):
    path = cuda.save(stack(24), constants=WEIGHTS)
    refusal = cuda.tenon("run", path, env={"TENON_CUDA_PACE": "brisk"}, status=2).stderr
    assert "TENON_CUDA_PACE is 'brisk'" in refusal
