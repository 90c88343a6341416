import os

import pytest

from support import Device
from support.command import TWIN


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("TENON_SLOW_TESTS"):
        pytest.skip("it is slow; `make test-python` runs it")


def _enter(name, monkeypatch, folder):
    if name == "twin" and not TWIN.exists():
        pytest.skip("the host twin is not built (its target is tenon_twin)")
    device = Device(name, folder)
    for variable, value in device.env.items():
        monkeypatch.setenv(variable, value)
    return device.flag


@pytest.fixture(params=["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, monkeypatch, tmp_path):
    """A device's name, for engines in this process. On the host twin it is "cuda"."""
    return _enter(request.param, monkeypatch, tmp_path)
