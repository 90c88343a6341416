"""tenon exec, as a script written for trtexec uses it."""

import json
import re

import numpy as np
import pytest

from support import CASES, as_model, tenon

QUICK = ["--duration=0", "--warmUp=0"]
MODEL = as_model("""g (float[N, 3] "in:0", float[N, 3] in_b) => (float[N, 3] y) {
    sum = Add("in:0", in_b)  y = Sqrt(sum) }""")
A, B = np.float32([[1, 2, 3], [4, 5, -9]]), np.float32([[3, 7, 13], [21, 31, 0]])
STATISTICS = r"min = (.+) ms, max = (.+) ms, mean = .+ ms, median = (.+) ms, percentile\(90%\) = "


def run(device, *flags, status=0):
    result = tenon("exec", f"--tenonDevice={device.flag}", *flags, env=device.env, status=status)
    assert result.stdout.splitlines()[-1].startswith("&&&& FAILED" if status else "&&&& PASSED")
    return result


def raw(device, array):
    path = device.new_path("raw.bin")
    array.tofile(path)
    return path


@pytest.mark.parametrize("case", ["embedding_bag_dynamo", "embedding_bag_ts_mean"])
def test_both_embedding_bag_exports_pass_with_no_other_flag(cpu, case):
    output = run(cpu, f"--onnx={CASES}/core/{case}/model.onnx", *QUICK).stdout
    summary = output.split("=== Performance summary ===")[1]
    assert float(re.search(r"Throughput: (\S+) qps", summary)[1]) > 0
    for title in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"):
        least, most, median = map(float, re.search(rf"\] {title}: {STATISTICS}", summary).groups())
        assert 0 <= least <= median <= most
    assert re.search(r"Total Host Walltime: \S+ s\n.*Total GPU Compute Time: \S+ s\n", summary)


def test_an_engine_is_saved_loaded_run_and_exported(device):
    engine, files = device.new_path("model.plan"), {}
    ranges = ["--minShapes=in*:1x3", "--optShapes=in*:4x3", "--maxShapes=in*:8x3"]
    built = run(
        device, f"--onnx={device.save(MODEL)}", *ranges, f"--saveEngine={engine}", "--buildOnly"
    )
    assert "Performance summary" not in built.stdout
    assert (
        "in_b with dimensions 4x3"
        in run(device, f"--loadEngine={engine}", *QUICK, "--noDataTransfers").stdout
    )

    for what in ("Times", "Output", "Profile", "LayerInfo"):
        files[what] = device.new_path(f"{what}.json")
    inner = device.new_path("sum.bin")
    run(
        device,
        *(f"--loadEngine={engine}", "--shapes='in:0':2x3", "--iterations=7", "--infStreams=2"),
        *(f"--loadInputs='in:0':{raw(device, A)},in_b:{raw(device, B)}", *QUICK),
        *(f"--export{what}={path}" for what, path in files.items()),
        *("--markDebug=sum", f"--saveDebugTensors=sum:{inner}"),
    )
    times, [output], profile, layers = (json.loads(path.read_text()) for path in files.values())
    assert len(times) == 14
    for t in times:
        assert t["latencyMs"] == pytest.approx(t["h2dMs"] + t["computeMs"] + t["d2hMs"], rel=1e-4)
        assert t["startH2dMs"] <= t["startComputeMs"] <= t["endComputeMs"] <= t["endD2hMs"]
    assert (output["name"], output["dimensions"]) == ("y", "2x3")
    np.testing.assert_allclose(output["values"], [2, 3, 4, 5, 6, np.nan], 1e-6)
    assert sum(step["percentage"] for step in profile[1:]) == pytest.approx(100, rel=1e-4)
    assert [step["name"] for step in profile[1:]] == [layer["Name"] for layer in layers["Layers"]]
    assert layers["Bindings"] == ["in:0", "in_b", "y"]
    assert inner.read_bytes() == (A + B).tobytes()


def test_reference_outputs_decide_the_status(reference):
    flags = [f"--onnx={reference.save(MODEL)}", "--shapes=in*:1x3", *QUICK]
    flags.append(f"--loadInputs=in*:{raw(reference, np.float32([2, 8, 18]))}")
    near = f"--loadRefOutputs=y:{raw(reference, np.float32([2, 4, 6.01]))}"
    assert "1 of 3 elements differ" in run(reference, *flags, near, status=1).stdout
    run(reference, *flags, near, "--atol=0.1")


def test_a_flag_with_no_meaning_is_noted(reference):
    flags = ["--memPoolSize=workspace:4096", "--useCudaGraph", "--skipInference"]
    notes = run(reference, f"--onnx={reference.save(MODEL)}", *flags).stderr
    assert "--memPoolSize has no effect" in notes and "--useCudaGraph has no effect" in notes


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--saveengine=x", "did you mean --saveEngine?"),
        ("--workspase=1", "did you mean --workspace?"),
        ("model.onnx", "--name=value"),
        ("--iterations", "needs a value"),
        ("--iterations=-1", "a whole number"),
        ("--percentile=101", "from 0 to 100"),
        ("--fp16=1", "takes no value"),
        ("--shapes=x:1x3", "names 'x', which the model does not have"),
        ("--shapes=in_b:1*3", "not a shape"),
        ("--shapes=in_b:1x4", "the model takes [N, 3]"),
        ("--loadInputs=in_b:/dev/null", "has 0 bytes, and 'in_b' takes 12"),
        ("--loadEngine=x", "either --onnx"),
        ("--saveEngine=no/such/folder/x", "cannot write"),
    ],
)
def test_bad_usage_is_explained(reference, flag, message):
    assert (
        message in run(reference, f"--onnx={reference.save(MODEL)}", *QUICK, flag, status=2).stderr
    )
