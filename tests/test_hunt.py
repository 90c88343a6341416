"""A slice of the hunt over random graphs. `make hunt` runs more."""

import os
import subprocess
import sys

import numpy as np
import pytest

from hunt import planted
from hunt.trial import Trial, difference
from support import BUILD, ROOT

COUNTS = {"reference": 40, "cpu": 12, "twin": 1, "cuda": 16}


def hunt(*arguments, **settings):
    command = [sys.executable, "-m", "hunt", *arguments, "--jobs=1"]
    settings |= {"TENON_BUILD": str(BUILD), "PYTHONPATH": f"{ROOT}/tests:{ROOT}/python"}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)


def test_random_graphs(device):
    count = COUNTS[device.name]
    result = hunt(device.name, f"--seeds=0:{count}")
    assert f"{count} of {count} graphs run, 0 failed" in result.stdout, result


def test_a_device_that_cannot_run_ends_the_hunt():
    result = hunt("cpu", CC="no-such-compiler")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("needs a C compiler") == 1


def test_a_favoured_move_is_drawn_most():
    graphs = [Trial(seed, 1, ["sampled_heads"]).model.graph for seed in range(20)]
    assert sum("GridSample" in {node.op_type for node in graph.node} for graph in graphs) > 10


def test_a_seed_always_gives_the_same_graph():
    assert Trial(7, 6).model == Trial(7, 6).model != Trial(8, 6).model


def test_only_rounding_is_forgiven():
    right = np.float32([1, 2])
    assert not difference(right + 1e-5, right, error=1e-5)
    assert difference(right + 1e-5, right, error=0)
    assert difference(right + 1e-3, right, error=1e-5)
    assert difference(right * np.nan, right, error=1e-5)
    assert difference(right[None], right, error=1e-5)


@pytest.mark.parametrize("name", planted.FAULTS)
def test_a_fault_can_still_be_planted(name):
    assert planted.spoiled_source(name) != (planted.PASSES / f"{name}.c").read_text()


def test_a_model_that_only_an_empty_input_fits_needs_its_shape(reference):
    model = reference.save(
        "g (float[1, C, 2] x) => (float[1, 1, 2] y) { y = Conv(x, w, b) }",
        constants={"w": np.zeros((1, 0, 1), np.float32), "b": np.float32([5])},
    )
    assert "do not fit the channels" in reference.tenon("run", model, status=2).stderr
    inputs = {"x": np.zeros((1, 0, 2), np.float32)}
    assert reference.run(model, inputs, flags=["--shape", "x:1x0x2"])["y"].tolist() == [[[5, 5]]]
