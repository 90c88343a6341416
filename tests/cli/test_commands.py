"""build, bench and inspect, and what run does with no inputs."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from support import BUILD, ROOT, expected_outputs, tenon

DEMO = ROOT / "examples" / "demo.onnx"


def tokens(batch, length):
    return {"tokens": np.random.default_rng(length).integers(0, 256, (batch, length))}


def assert_runs_demo(device, engine, inputs, tolerance=1e-5):
    [expected] = expected_outputs(onnx.load(DEMO), inputs)
    np.testing.assert_allclose(device.run(engine, inputs)["scores"], expected, atol=tolerance)


def test_an_engine_stands_alone_and_serves_other_sizes(device, tmp_path):
    model, engine = tmp_path / "model.onnx", tmp_path / "my engine.tenon"
    shutil.copy(DEMO, model)
    result = device.tenon("build", model, "-o", engine, "--shape", "tokens:2x8")
    assert f"for {device.flag}" in result.stdout
    model.unlink()
    assert_runs_demo(device, engine, tokens(2, 8))
    assert_runs_demo(device, engine, tokens(3, 5))
    assert device.run(engine)["scores"].shape == (2, 4)


def test_an_engine_runs_on_another_device(cpu, reference, tmp_path):
    cpu.tenon("build", DEMO, "-o", tmp_path / "demo.tenon")
    assert_runs_demo(reference, tmp_path / "demo.tenon", tokens(2, 3))


def test_an_engine_keeps_its_options(cpu, tmp_path):
    engine = tmp_path / "demo.tenon"
    cpu.tenon("build", DEMO, "-o", engine, "--precision=fp16")
    assert "fp16" in cpu.inspect(engine)
    assert "--precision has no effect" in cpu.tenon("run", engine, "--precision=bf16").stderr
    assert_runs_demo(cpu, engine, tokens(2, 3), tolerance=1e-2)


def test_a_sealed_engine_serves_its_range_alone(device, tmp_path):
    engine = tmp_path / "demo.tenon"
    limits = ["--min-shape=tokens:1x2", "--max-shape=tokens:4x16"]
    device.tenon("build", DEMO, "-o", engine, "--seal", *limits)
    assert_runs_demo(device, engine, tokens(1, 2))
    assert_runs_demo(device, engine, tokens(4, 16))
    for outside in (tokens(1, 1), tokens(5, 8)):
        result = device.tenon("run", engine, "-i", device.save_inputs(outside), status=2)
        assert "tokens" in result.stderr


@pytest.mark.parametrize("flag", ["--no-optimize", "--deterministic", "--threads=3", "--cache="])
def test_flags_that_keep_the_results(cpu, flag):
    cpu.check(DEMO, tokens(2, 7), flags=[flag])


def test_made_up_inputs_follow_shapes_and_the_seed(reference):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[A, B] x, float[C] z) => (float[A, B] y, float[C] w) { y = Neg(x) w = Neg(z) }""")
    model.graph.node[0].input[0] = model.graph.input[0].name = "x:0"
    first, again, other = (
        reference.run(model, flags=["--shape=x:0:3x5,z:7", f"--seed={seed}"]) for seed in (1, 1, 2)
    )
    assert (first["y"].shape, first["w"].shape) == ((3, 5), (7,))
    assert np.array_equal(first["y"], again["y"]) and not np.array_equal(first["y"], other["y"])


def test_bench(device, tmp_path):
    figures_path, trace_path = tmp_path / "figures.json", tmp_path / "trace.json"
    flags = ["--shape=tokens:1x4", "--runs=7", "--duration=0", "--profile"]
    result = device.tenon("bench", DEMO, *flags, "--json", figures_path, "--trace", trace_path)
    figures = json.loads(figures_path.read_text())
    assert (figures["device"], figures["runs"]) == (device.flag, 7)
    assert 0 < figures["min_ms"] <= figures["median_ms"] <= figures["p99_ms"] <= figures["max_ms"]
    assert isinstance(figures["launches"], int) and figures["launches"] > 0
    assert isinstance(figures["device_bytes"], int) and figures["device_bytes"] > 0
    assert figures["build_s"] > 0

    kernels = [step["kernel"] for step in figures["steps"]]
    assert kernels and all(kernel in result.stdout for kernel in kernels)
    assert [event["name"] for event in json.loads(trace_path.read_text())["traceEvents"]] == kernels


def test_a_profile_counts_each_buffer_once(reference, tmp_path):
    model = reference.save("g (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }")
    path = tmp_path / "figures.json"
    reference.tenon("bench", model, "--duration=0", "--profile", "--json", path)
    assert [step["bytes"] for step in json.loads(path.read_text())["steps"]] == [2 * 8 * 8 * 4]


def test_json_survives_any_node_name(reference, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> g (float[4] x) => (float[4] y) { y = Exp(x) }'
    )
    model.graph.node[0].name = 'a "b" \\ é'
    path = tmp_path / "figures.json"
    reference.tenon("bench", reference.save(model), "--duration=0", "--profile", "--json", path)
    assert any('a "b" \\ é' in step["nodes"] for step in json.loads(path.read_text())["steps"])


def test_json_to_a_redirected_standard_output_keeps_what_was_printed(tmp_path):
    log = tmp_path / "log"
    flags = ["--device=reference", "--duration=0", "--json=/dev/stdout"]
    with log.open("w") as stream:
        subprocess.run([BUILD / "tenon", "bench", DEMO, *flags], stdout=stream, check=True)
    assert log.read_text().startswith("device") and '"median_ms"' in log.read_text()


def test_inspect(cpu):
    text = cpu.inspect(DEMO)
    for word in ("tokens", "int64", "batch", "scores", "LayerNormalization", "engine for CPU"):
        assert word in text


def test_the_default_device_is_the_best_present(tmp_path):
    result = tenon("build", DEMO, "-o", tmp_path / "demo.tenon", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "for cpu" in result.stdout


def test_the_command_finds_the_library_beside_it(tmp_path):
    for name in ("tenon", "libtenon.so"):
        shutil.copy(BUILD / name, tmp_path)
    libraries = subprocess.check_output(["ldd", tmp_path / "tenon"], text=True)
    assert f"libtenon.so => {tmp_path}/libtenon.so" in libraries
