"""What the Python package's tests share."""

import os
import subprocess
import sys

import numpy as np
import onnx
from onnx import numpy_helper

from support import CASES, ROOT, as_model

CORE = CASES / "core"


def read_case(name, number=0):
    """A core case's model path, with one data set's inputs and outputs by name."""
    path = CORE / name / "model.onnx"
    graph = onnx.load(path, load_external_data=False).graph

    def arrays(role, ports):
        files = (CORE / name / f"test_data_set_{number}/{role}_{i}.pb" for i in range(len(ports)))
        tensors = (numpy_helper.to_array(onnx.load_tensor(file)) for file in files)
        return {port.name: tensor for port, tensor in zip(ports, tensors, strict=True)}

    return path, arrays("input", graph.input), arrays("output", graph.output)


def assert_close(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, tolerance, tolerance, err_msg=name)
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype), name


def dense_layer(seed=0, width=96):
    """y = Relu(x @ w + b), and its weights."""
    random = np.random.default_rng(seed)
    weights = {
        "w": random.standard_normal((8, width), np.float32),
        "b": random.standard_normal(width, np.float32),
    }
    text = f"""g (float[N, 8] x) => (float[N, {width}] y) {{
        product = MatMul(x, w)  total = Add(product, b)  y = Relu(total) }}"""
    return as_model(text, constants=weights), weights


def dense_output(x, weights):
    return {"y": np.maximum(x @ weights["w"] + weights["b"], 0)}


def rows(count, seed=1):
    return np.random.default_rng(seed).standard_normal((count, 8), np.float32)


def run_python(*arguments, env=None, status=0, timeout=600):
    """Runs Python with the checkout's package, asserts its exit status, and returns its output."""
    folders = [ROOT / "python", ROOT / "tests", ROOT / "tests/python"]
    path = {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | path | (env or {}),
        timeout=timeout,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr
