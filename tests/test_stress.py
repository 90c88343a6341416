"""Engines under load and short of memory, through build/stress.

These are quick slices. With $TENON_FULL_STRESS set, as `make stress` does, every case runs on every
device at full length.
"""

import json
import os
import subprocess

import numpy as np
import pytest

from stress import cases
from support import BUILD, write_case
from support.command import TWIN
from support.devices import GPU

FULL = bool(os.environ.get("TENON_FULL_STRESS"))
CASES = ["small", "layers", "control", "text"]


def on(*quick):
    """The devices and cases of a test: the GPU and `quick`, or in a full run all of them."""
    pairs = [(d, c) for d in ("reference", "cpu", "twin") for c in CASES] if FULL else quick
    on_gpu = [pytest.param("cuda", case, marks=GPU.marks) for case in CASES]
    return pytest.mark.parametrize(("device", "case"), [*pairs, *on_gpu], indirect=["device"])


def stress(device, trial, model, data_sets, *flags, env=None):
    """The records that a trial prints."""
    if not (BUILD / "stress").exists():
        pytest.skip("build/stress is not built (its target is stress)")
    folder = write_case(device.new_path("case"), model, *data_sets)
    env = os.environ | device.env | (env or {})
    if device.name == "twin":
        env |= {"TENON_CUBLASLT": str(TWIN), "TENON_CUDNN": str(TWIN)}
    command = [BUILD / "stress", trial, folder, f"--device={device.flag}", "--neutral=ceiling"]
    result = subprocess.run(
        [*command, *flags], capture_output=True, text=True, env=env, cwd=folder, timeout=3600
    )
    print(f"\n{trial} {' '.join(flags)} on {device.name}\n{result.stdout}", end="")
    assert result.returncode == 0 and not result.stderr, f"{result.args}\n{result.stderr}"
    return [json.loads(line) for line in result.stdout.splitlines()]


@on(("reference", "control"), ("cpu", "layers"), ("twin", "small"))
def test_eight_threads_share_an_engine(device, case):
    calls = 600 if device.name == "cuda" else 120 if FULL else 30
    half = ["--fp16", "--tolerance=0.02"] if (device.name, case) == ("cuda", "layers") else []
    flags = ["--threads=8", f"--calls={calls}", *half]
    [found] = stress(device, "threads", *getattr(cases, case)(24), *flags)
    assert found["right_answers"] == 8 * calls
    assert found["variants_compiled_in_runs"] > 0


@on(("cpu", "control"), ("twin", "small"))
def test_memory_stays_flat(device, case):
    interprets = device.name in ("reference", "twin")
    calls = (20_000 if interprets else 1_000_000) if FULL else 500 if interprets else 10_000
    shapes, env = 500 if FULL else 200, {}
    if (device.name, case) == ("cuda", "layers"):
        # Each new shape adds a plan of cuDNN's until their cache is full, so it must be filled.
        calls, shapes = 1_000_000, 1800
        # Plans then come and go on every thread. With a heap for each, glibc's free space creeps
        # up by as much as the leak that the last check looks for.
        env["MALLOC_ARENA_MAX"] = "1"
    flags = [f"--calls={os.environ.get('TENON_STRESS_CALLS', calls)}"]
    flags += ["--threads=4"] if device.name == "cuda" else []
    rounds = stress(device, "calls", *getattr(cases, case)(shapes), *flags, env=env)
    early, late = rounds[:5], rounds[5:]

    def growth(name):
        return max(record[name] for record in late) - max(record[name] for record in early)

    assert max(growth("device"), growth("driver_objects"), growth("descriptors")) <= 0
    # A library's plans are cached by size, up to 512 of them.
    assert growth("host") <= (1 << 20 if device.flag == "cuda" else 4096)
    if device.name != "cuda":
        assert growth("resident") <= 4 << 20 and growth("card") <= 0
    # A real card is shared with other processes, and NVIDIA's libraries load a kernel when a size
    # first needs it. That is a step in one round, where a leak is one in every round.
    steps = np.diff([record["resident"] for record in rounds[2:]])
    assert np.median(steps) <= 1 << 18


@on(("reference", "control"), ("cpu", "small"), ("twin", "small"))
def test_each_allocation_may_fail(device, case):
    stride = 1 if FULL or device.name in ("reference", "twin") else 5
    stages = stress(device, "allocations", *getattr(cases, case)(3), f"--stride={stride}")
    assert [stage["stage"] for stage in stages] == ["build", "save", "load", "run", "refit"]
    assert all(stage["errors"] > 0 for stage in stages)


@pytest.mark.skipif(not FULL, reason="it is slow; `make stress` runs it")
@pytest.mark.parametrize("device", ["cpu", "twin"], indirect=True)
def test_each_allocation_may_fail_while_compiling_and_tuning(device):
    [build] = stress(device, "allocations", *cases.small(3), "--cold")
    assert build["errors"] > 0


@pytest.mark.parametrize("device", ["reference", "cpu"] if FULL else ["reference"], indirect=True)
def test_each_request_to_an_arena_may_fail(device):
    stride = 1 if FULL else 97
    stages = stress(device, "allocations", *cases.small(3), "--fine", f"--stride={stride}")
    assert all(stage["errors"] > 0 for stage in stages)


@pytest.mark.parametrize("device", ["twin"], indirect=True)
@pytest.mark.parametrize("case", CASES if FULL else ["small"])
def test_a_full_gpu_is_an_error_that_passes(device, case):
    """A real GPU may be shared, so python/test_devices.py asks it for too much instead."""
    model, [largest, other, modest] = getattr(cases, case)(3)
    env = {"TENON_TWIN_MEMORY": str(64 << 20)}
    steps = stress(device, "exhaustion", model, [modest, other, largest], env=env)
    first, last = steps[0], steps[-1]
    assert first["failed_runs"] and first["failed_contexts"] and first["failed_builds"]
    assert not (last["failed_runs"] or last["failed_contexts"] or last["failed_builds"])
