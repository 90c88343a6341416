"""The fuzz targets, on those of their seeds that are quick to make. `make fuzz` fuzzes."""

import dataclasses
import subprocess

import pytest

from fuzz import model_seeds
from fuzz.targets import TARGETS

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
