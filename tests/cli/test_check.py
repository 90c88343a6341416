"""`tenon check` is the judge of most other tests, so it must notice every kind of difference."""

import os
import signal
import subprocess
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from support import BUILD, as_model, write_case

NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
X = {"x": np.float32([1, 2])}


def verdict(device, declared, got, expected, *flags):
    """Checks an Identity that yields `got`. Returns None for a pass, else the report."""
    model = as_model(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}", opset=23)
    case = write_case(device.new_path("case"), model, {"x": got}, expected=[[expected]])
    result = device.tenon("check", case, *flags, status=None)
    counts = result.stdout.splitlines()[-1:]
    assert (result.returncode, counts) in [
        (0, ["1 passed, 0 failed"]),
        (1, ["0 passed, 1 failed"]),
    ], result.stderr
    return result.stdout if result.returncode else None


@pytest.mark.parametrize(
    "declared, dtype, got, near, far",
    [
        ("float", np.float32, 1, 1.00019, 1.00021),
        ("float", np.float32, 1000, 1000.09, 1000.11),
        ("float", np.float32, np.nan, np.nan, 0),
        ("float", np.float32, 0, -0.0, np.nan),
        ("float", np.float32, np.inf, np.inf, -np.inf),
        ("float", np.float32, 3e38, 3e38, np.inf),
        ("double", np.float64, 0, 9e-5, 11e-5),
        ("float16", np.float16, 1, 1.003, 1.005),
        ("bfloat16", ml_dtypes.bfloat16, 1, 1.03, 1.05),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn, 1, 1, 1.125),
        ("float4e2m1", ml_dtypes.float4_e2m1fn, 1, 1, 1.5),
        ("complex64", np.complex64, 1 + 1j, 1 + 1.0001j, 1 - 1j),
        ("int64", np.int64, 2**62, 2**62, 2**62 + 1),
        ("uint64", np.uint64, 2**64 - 1, 2**64 - 1, 2**64 - 2),
        ("int4", ml_dtypes.int4, -8, -8, 0),
        ("bool", np.bool_, True, True, False),
        ("string", object, "ab", "ab", "abc"),
    ],
)
def test_tolerances(reference, declared, dtype, got, near, far):
    arrays = [np.array([got, got, last], dtype) for last in (got, near, far)]
    assert verdict(reference, f"{declared}[N]", arrays[0], arrays[1]) is None
    report = verdict(reference, f"{declared}[N]", arrays[0], arrays[2])
    assert "1 of 3 elements differ" in report and "first at [2]" in report


def test_tolerance_flags_apply_to_floats_alone(reference):
    got, expected = np.float32([100]), np.float32([101])
    assert verdict(reference, "float[N]", got, expected, "--rtol", "0.011") is None
    assert verdict(reference, "float[N]", got, expected, "--atol=1") is None
    assert verdict(reference, "float[N]", got, got + np.float32(1e-5), "--rtol=0", "--atol=0")
    assert verdict(reference, "int64[N]", np.int64([1]), np.int64([2]), "--atol=5")


def test_the_report_locates_the_first_and_the_worst(reference):
    expected = np.float32([[0, 1, 0], [0, 0, -7]])
    report = verdict(reference, "float[N, M]", np.zeros((2, 3), np.float32), expected)
    assert report.splitlines()[1:-1] == [
        "  test_data_set_0, output 'y': 2 of 6 elements differ, by up to 7"
        " (rtol 0.0001, atol 0.0001)",
        "    first at [0, 1]: got 0, expected 1",
        "    worst at [1, 2]: got 0, expected -7",
    ]


ONE, TWO = np.float32([1]), np.float32([1, 2])


@pytest.mark.parametrize(
    "declared, got, expected, message",
    [
        ("float[N]", TWO, TWO[None], "got float32[2], expected float32[1, 2]"),
        ("float[N]", TWO, np.float64(TWO), "got float32[2], expected float64[2]"),
        ("seq(float[N])", [ONE, TWO], [ONE], "got a sequence of 2, expected a sequence of 1"),
        ("seq(float[N])", [ONE, TWO], [ONE, -TWO], "output 'y', element 1: 2 of 2"),
        ("optional(float[N])", None, ONE, "got an empty optional, expected a tensor"),
        ("optional(seq(float[N]))", [], None, "got a sequence of 0, expected an empty optional"),
    ],
)
def test_structure(reference, declared, got, expected, message):
    assert verdict(reference, declared, got, got) is None
    assert message in verdict(reference, declared, got, expected)


def test_every_data_set_counts(reference, tmp_path):
    expected = [[X["x"] if number == 10 else -X["x"]] for number in range(12)]
    case = write_case(tmp_path / "case", NEGATE, *[X] * 12, expected=expected)
    report = reference.tenon("check", case, status=1).stdout
    assert report.count("test_data_set") == 1 and "test_data_set_10" in report


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_broken_case_fails_alone(reference, tmp_path, jobs):
    names = ["good", "deep/good", "truncated", "no_output", "no_input", "extra_output", "no_data"]
    cases = {name: write_case(tmp_path / name, NEGATE, X) for name in names}
    (cases["truncated"] / "model.onnx").write_bytes(as_model(NEGATE).SerializeToString()[:20])
    (cases["no_output"] / "test_data_set_0/output_0.pb").unlink()
    (cases["no_input"] / "test_data_set_0/input_0.pb").unlink()
    onnx.save_tensor(
        onnx.numpy_helper.from_array(ONE), cases["extra_output"] / "test_data_set_0/output_1.pb"
    )
    (cases["no_data"] / "test_data_set_0").rename(cases["no_data"] / "other")

    lines = reference.tenon("check", tmp_path, "--jobs", jobs, status=1).stdout.splitlines()
    assert lines[-1] == "2 passed, 5 failed"
    assert sorted(line for line in lines[:-1] if not line.startswith(" ")) == sorted(
        f"{'PASS' if 'good' in name else 'FAIL'} {case}" for name, case in cases.items()
    )


def test_a_process_that_dies_costs_one_case(tmp_path):
    stuck = write_case(tmp_path / "a", NEGATE, X)
    write_case(tmp_path / "b", NEGATE, X)
    pipe = stuck / "test_data_set_0/input_0.pb"
    pipe.unlink()
    os.mkfifo(pipe)
    command = [BUILD / "tenon", "check", tmp_path, "--device=reference"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        writer = open_when_read(pipe, parent)
        os.kill(child_of(parent.pid), signal.SIGKILL)
        output = parent.communicate()[0]
        os.close(writer)
    assert output == f"FAIL {stuck}\n  the process died: Killed\nPASS {tmp_path}/b\n" + (
        "1 passed, 1 failed\n"
    )


def open_when_read(pipe, process):
    while process.poll() is None:
        try:
            return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            time.sleep(0.01)
    pytest.fail("the command ended before it read its input")


def child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def test_no_case_is_bad_usage(reference, tmp_path):
    assert "holds no case" in reference.tenon("check", tmp_path, status=2).stderr
    assert "no folder" in reference.tenon("check", tmp_path / "absent", status=2).stderr
