"""The sweeps of tests/conformance. The reference device runs all of the standard's cases and every
type; the others, which compile, run an even sample. `make conformance` runs them whole.
"""

import subprocess

import onnx
import pytest

from conformance import known, standard, walk
from conformance.results import failures
from conformance.suites import SUITES

# One case in so many.
STRIDES = {
    "standard": {"reference": 1, "cpu": 97, "twin": 761, "cuda": 1},
    "types": {"reference": 1, "cpu": 59, "cuda": 1},
    "edges": {"reference": 1, "cpu": 31, "cuda": 1},
}


def assert_passes(device, cases):
    assert cases
    failed = failures(device, cases)
    faults = sorted(failed.keys() - known.may_fail())
    assert not faults, "\n".join(f"{name}\n{failed[name]}" for name in faults)


@pytest.mark.parametrize(
    "suite, device",
    [
        pytest.param(suite, device, marks=pytest.mark.gpu if device == "cuda" else [])
        for suite, devices in STRIDES.items()
        for device in devices
    ],
    indirect=["device"],
)
def test_sweep(device, suite):
    assert_passes(device, SUITES[suite]()[:: STRIDES[suite][device.name]])


def test_models_converted_from_pytorch(reference):
    try:
        cases = standard.converted_cases()
    except subprocess.CalledProcessError:
        pytest.skip(f"pip cannot fetch {standard.CONVERTED_RELEASE}, which holds them")
    assert_passes(reference, cases)


def test_few_cases_are_known_to_fail():
    names = {case.name for case in SUITES["standard"]()}
    defined = {name for name in known.may_fail() if known.FAILURES[name] != known.UNDEFINED}
    assert len(names & defined) <= 0.005 * len(names)


def test_the_walk_holds_every_operator():
    walked = {folder.name for folder in walk.walk_cases()}
    operators = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert operators - walked == {"ImageDecoder"}
