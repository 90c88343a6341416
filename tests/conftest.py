import os
import platform
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("support")
# ONNX Runtime otherwise reaches for the network as soon as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Older sanitizers, such as GCC 12's, guess the extent of a loaded library's thread-local block, and
# guess wrong if it lies 16 bytes into a page, as NVRTC's may. The leak check then crashes. With the
# guess off, the block is checked as any other on the heap.
for options in ("ASAN_OPTIONS", "TSAN_OPTIONS"):
    os.environ[options] = "intercept_tls_get_addr=0:" + os.environ.get(options, "")

from support import Device, find_nvrtc, has_gpu  # noqa: E402
from support.command import TWIN  # noqa: E402

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        if os.environ.get("TENON_REQUIRE_GPU"):
            pytest.fail("there is no GPU")
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the tests out of the user's disk cache. $TENON_TEST_CACHE names one that lasts."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["TENON_CACHE"] = os.environ.get("TENON_TEST_CACHE", str(shared / "cache"))


@pytest.fixture(autouse=True)
def same_numbers(request):
    """A module's generator gives a test the same numbers, whichever tests ran before it."""
    for value in vars(request.module).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = np.random.default_rng(0).bit_generator.state


def make_device(name, folder):
    if name == "twin" and not TWIN.exists():
        pytest.skip("the host twin is not built (its target is tenon_twin)")
    return Device(name, folder)


@pytest.fixture(params=["reference", "cpu", "twin", GPU])
def device(request, tmp_path):
    """Every back end. For some of them: @pytest.mark.parametrize("device", [...], indirect=True)"""
    return make_device(request.param, tmp_path)


@pytest.fixture(params=["twin", GPU])
def cuda(request, tmp_path):
    """The cuda back end, on the host twin and on a GPU."""
    return make_device(request.param, tmp_path)


@pytest.fixture
def cpu(tmp_path):
    return make_device("cpu", tmp_path)


@pytest.fixture(params=["best", "avx2", "portable"])
def isa(request):
    """The environment that picks an instruction set for the cpu device."""
    if request.param == "avx2":
        emulated = "TENON_OTHER_BUILD" in os.environ
        if emulated or "avx512f" not in Path("/proc/cpuinfo").read_text():
            pytest.skip(f"AVX2 is the best set, or is not there, on {platform.machine()}")
    return {} if request.param == "best" else {"TENON_CPU_ISA": request.param}


@pytest.fixture
def reference(tmp_path):
    return make_device("reference", tmp_path)


@pytest.fixture
def nvrtc():
    """The environment in which the command finds NVRTC; skips the test where there is none."""
    if not find_nvrtc():
        pytest.skip("NVRTC is not installed")
    return {"TENON_NVRTC": find_nvrtc()}
