"""Quantised problems whose answers are exact."""

import ml_dtypes
import numpy as np

from support import as_model, expected_outputs

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
rng = np.random.default_rng(0)


def small(dtype, *shape, around=0):
    """Few enough bits that every sum is exact, on FP8 tensor cores too."""
    return (rng.integers(-3, 4, shape) + around).astype(dtype)


def powers(*shape):
    return np.exp2(rng.integers(-2, 1, shape)).astype(np.float32)


def forms(label):
    """Settings under which only the likeliest tiling with this label runs."""
    env = {"TENON_CUDA_ONLY": label, "TENON_CUDA_TILINGS": "999", "TENON_CUDA_TUNE": "0"}
    return env | {"TENON_TWIN_ARCH": "89" if label.startswith("mma") else "90"}


def check_exactly(
    device, model, inputs, constants, *phrases, env=None, flags=(), oracle="reference"
):
    """Asserts the standard's very outputs, from a plan that holds the phrases. Returns the plan."""
    model = as_model(model, constants=constants)
    plan = device.inspect(model, env=env, flags=flags)
    if device.name == "cuda" and "sm_90" not in plan:
        phrases = ()  # they name Hopper's kernels
    for phrase in phrases:
        assert phrase in plan
    expected = expected_outputs(model, inputs, oracle)
    found = device.run(model, inputs, env=env, flags=flags)
    for port, values in zip(model.graph.output, expected, strict=True):
        np.testing.assert_array_equal(found[port.name], values)
    return plan
