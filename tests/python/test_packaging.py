"""The package as pip installs it, in a new environment outside the checkout."""

import os
import subprocess
import sys

import pytest

from helpers import CORE
from support import ROOT

CASE = CORE / "deberta_v3_sign"
SCRIPT = """
import sys, importlib.metadata, numpy as np, onnx, tenon, tenon.trt
assert tenon.__file__.startswith(sys.prefix)
assert tenon.__version__ == importlib.metadata.version("tenon-rt")
def read(name):
    return onnx.numpy_helper.to_array(onnx.load_tensor(f"{sys.argv[1]}/test_data_set_0/{name}.pb"))
engine = tenon.compile(f"{sys.argv[1]}/model.onnx")
outputs = engine.run([read(f"input_{i}") for i in range(len(engine.inputs))])
np.testing.assert_allclose(outputs[engine.outputs[0].name], read("output_0"), 1e-4, 1e-4)
print(sorted(point.group for point in importlib.metadata.distribution("tenon-rt").entry_points))
"""


def run(folder, *command):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_command_and_the_package_run_a_deberta(source, tmp_path):
    """$TENON_OTHER_PYTHON names another version of Python to install for."""
    run(tmp_path, os.environ.get("TENON_OTHER_PYTHON", sys.executable), "-m", "venv", "env")
    python, package = tmp_path / "env/bin/python", f"git+file://{ROOT}"
    if source == "wheel":
        run(tmp_path, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        [package] = tmp_path.glob("tenon_rt-*-py3-none-*.whl")
    run(tmp_path, python, "-m", "pip", "install", "--no-compile", package)
    assert run(tmp_path, "env/bin/tenon", "check", CASE).endswith("1 passed, 0 failed\n")
    groups = "['console_scripts', 'polygraphy.run.plugins', 'torch_dynamo_backends']\n"
    assert run(tmp_path, python, "-c", SCRIPT, CASE) == groups
