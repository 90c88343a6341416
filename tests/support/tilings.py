"""Runs a product by a chosen one of the cuda back end's tilings."""

import pytest

from support.exact import wide

# Times the candidates afresh, whatever the cache holds and the caller's environment says.
RETUNED = {"TENON_CUDA_TUNE": "1", "TENON_CACHE": ""}


def run_tiling(cuda, label, model, data_sets, constants, flags=()):
    """The output for each data set, from the likeliest tiling whose label holds `label`."""
    hopper = not label.startswith("mma")
    env = {"TENON_CUDA_ONLY": label, "TENON_CUDA_TILINGS": "999", "TENON_CUDA_TUNE": "0"}
    env["TENON_TWIN_ARCH"] = "90" if hopper else "80"
    path = cuda.save(model, constants=constants)
    plan = cuda.inspect(path, flags=flags, env=env)
    if label not in plan and cuda.name != "twin" and not runs_on_hopper(cuda):
        pytest.skip("this GPU cannot run that tiling")
    assert label in plan
    return [wide(cuda.run(path, inputs, flags=flags, env=env)["y"]) for inputs in data_sets]


def runs_on_hopper(cuda):
    model = "g (float16[64, 64] a, float16[64, 64] b) => (float16[64, 64] y) { y = MatMul(a, b) }"
    return "wgmma" in cuda.inspect(model, env={"TENON_CUDA_ONLY": "wgmma"})


def rows_for(cuda, label, rows):
    """A persistent block must get several tiles, and a GPU has many more blocks than the twin."""
    return rows * 33 if cuda.name != "twin" and ("teams" in label or "share b" in label) else rows
