"""The fuzz targets, on those of their seeds that are quick to make. `make fuzz` fuzzes."""

import dataclasses
import subprocess

import numpy as np
import pytest
from onnx import numpy_helper

from fuzz import model_seeds
from fuzz.targets import TARGETS
from support import as_model

QUICK_SEEDS = {
    "model": lambda: model_seeds.serialized(model_seeds.case_models()),
    "engine": model_seeds.stored_engines,
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds(name, tmp_path):
    target = TARGETS[name]
    dataclasses.replace(target, seeds=QUICK_SEEDS.get(name, target.seeds)).write_seeds(tmp_path)
    seeds = list(tmp_path.iterdir())
    result = subprocess.run([target.program, *seeds], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-4000:]
    assert seeds and result.stdout == f"replayed {len(seeds)}\n"


def test_guesses_at_sizes_may_be_the_largest_integer(tmp_path):
    bodies = [
        "y = Unique(x)",
        "n = NonZero(x)  y = Cast <to = 1> (n)",
        "y = Softmax(x)",
        "y = Conv <pads = [1, 1, 1, 1]> (x, w)",
    ]
    for i, body in enumerate(bodies):
        model = as_model(f"g (float[?, 32, {2**51}, ?] x) => (float y) {{ {body} }}")
        model.graph.output[0].ClearField("type")
        model.graph.initializer.append(numpy_helper.from_array(np.ones((32, 32, 3, 3), "f"), "w"))
        for digit in "0123456789":  # picks the back end and its options
            model.producer_name = digit
            (tmp_path / f"{i}_{digit}").write_bytes(model.SerializeToString())
    result = subprocess.run(
        [TARGETS["model"].program, *tmp_path.iterdir()], capture_output=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout == f"replayed {10 * len(bodies)}\n"
