"""What this machine has."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CC = os.environ.get("TENON_CROSS_CC", "cc")  # compiles for the build that is under test

COUNT_GPUS = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value
"""


@functools.cache
def has_gpu():
    # In a child, so that the driver is never initialised in a process that forks.
    return subprocess.run([sys.executable, "-c", COUNT_GPUS], capture_output=True).returncode == 0


@functools.cache
def find_nvrtc():
    """A name that opens NVRTC, from the toolkit or NVIDIA's pip package, or None."""
    if "TENON_CROSS_CC" in os.environ:  # an emulated build cannot open this machine's libraries
        return None
    names = ["libnvrtc.so.13", "libnvrtc.so.12"]
    names += map(str, Path("/usr/local/cuda/lib64").glob("libnvrtc.so.1[0-9]"))
    names += map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libnvrtc.so.1[0-9]"))
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return name
    return None


@functools.cache
def find_nvdisasm():
    """NVIDIA's disassembler, from its pip package or the toolkit, or None."""
    folders = [*Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin"), "/usr/local/cuda/bin"]
    return shutil.which("nvdisasm", path=os.pathsep.join(map(str, folders)))
