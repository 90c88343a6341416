"""The installed library, as a C programmer meets it."""

import os
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest

from support import BUILD, ROOT, expected_outputs

EXAMPLES = ROOT / "examples"
TEXTS = ["hi", "a longer text"]


def output_of(*command, **env):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | env
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that was moved after it was made."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def assert_classifies(program, **env):
    lines = output_of(program, EXAMPLES / "demo.onnx", *TEXTS, **env).splitlines()
    model = onnx.load(EXAMPLES / "demo.onnx")
    for text, line in zip(TEXTS, lines, strict=True):
        [scores] = expected_outputs(model, {"tokens": np.int64([list(text.encode())])})
        np.testing.assert_allclose(np.float32(line.split()[:4]), scores[0], atol=1e-4)


def test_the_command_runs(prefix):
    assert "scores: float32" in output_of(prefix / "bin/tenon", "run", EXAMPLES / "demo.onnx")


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_the_example_builds_through_pkg_config(prefix, tmp_path):
    folder = next(prefix.rglob("tenon.pc")).parent
    flags = output_of("pkg-config", "--cflags", "--libs", "tenon", PKG_CONFIG_PATH=str(folder))
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    output_of("cc", *strict, EXAMPLES / "classify.c", *flags.split(), "-o", tmp_path / "classify")
    assert_classifies(tmp_path / "classify", LD_LIBRARY_PATH=str(folder.parent))


def test_the_example_builds_through_cmake(prefix, tmp_path):
    output_of("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    assert_classifies(tmp_path / "classify")


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_header_is_valid_cxx(prefix):
    header = prefix / "include/tenon/tenon.h"
    assert (
        output_of("c++", "-std=c++11", "-Wall", "-Werror", "-fsyntax-only", "-xc++", header) == ""
    )


def library_symbols(which):
    listing = output_of("nm", "--dynamic", which, BUILD / "libtenon.so")
    return {line.split()[-1].split("@")[0] for line in listing.splitlines()}


def test_the_library_exports_what_the_headers_declare():
    headers = "".join(path.read_text() for path in ROOT.glob("include/tenon/*.h"))
    declared = set(re.findall(r"^TN_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    assert library_symbols("--defined-only") == declared - {"tn_plugin_operators"}  # a plugin's


def test_the_library_needs_libc_alone_and_never_exits_or_prints():
    needed = re.findall(r"NEEDED\s+(\w+)", output_of("objdump", "-p", BUILD / "libtenon.so"))
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "librt", "ld"}
    forbidden = {"abort", "exit", "__assert_fail", "stdout", "stderr", "printf", "puts", "perror"}
    assert library_symbols("--undefined-only") & forbidden == set()
