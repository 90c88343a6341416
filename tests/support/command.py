"""Runs the tenon command that was built in $TENON_BUILD (default: build)."""

import itertools
import os
import re
import shlex
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx

from .cases import OPSET, as_model, write_case

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TENON_BUILD", "build")
CASES = ROOT / "tests" / "cases"
TWIN = BUILD / "libtenon_twin.so"


def tenon(*arguments, status=0, env=None, cwd=None, timeout=900):
    """Runs the command, asserts its exit status (unless None), and returns the finished process."""
    command = [str(BUILD / "tenon"), *map(str, arguments)]
    if arguments and arguments[0] in ("run", "check") and "cuda" in arguments:
        command[:0] = shlex.split(os.environ.get("TENON_TEST_WRAPPER", ""))
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
    )
    assert status is None or result.returncode == status, (
        f"{' '.join(command)} ended with {result.returncode}\n{result.stdout}{result.stderr}"
    )
    # A kernel that a test asks for must not give way to another.
    if "TENON_CUDA_ONLY" in (env or {}):
        assert not re.search("^warning: .*: dropped ", result.stderr, re.MULTILINE), result.stderr
    return result


class Device:
    """One of reference, cpu, twin and cuda, with a folder for a test's files.

    A model is a path, a ModelProto, or text in ONNX's syntax; `opset` and `constants` are as for
    as_model. `flags` are further arguments for the command.
    """

    def __init__(self, name, folder):
        self.name = name
        self.folder = folder
        self.flag = "cuda" if name == "twin" else name
        self.env = {}
        if name == "twin":
            self.env = {
                "TENON_CUDA_DRIVER": str(TWIN),
                "TENON_NVRTC": str(TWIN),
                "TENON_CUBLASLT": "none",
                "TENON_CUDNN": "none",
                "TENON_CACHE": os.environ["TENON_CACHE"] + "-twin",
            }
        self._numbers = itertools.count()

    def tenon(self, command, *arguments, env=None, **options):
        """Runs one of tenon's commands on this device."""
        env = self.env | (env or {})
        return tenon(command, "--device", self.flag, *arguments, env=env, **options)

    def new_path(self, name):
        return self.folder / f"{next(self._numbers)}-{name}"

    def save(self, model, opset=OPSET, constants=None):
        """The path of a file that holds the model."""
        if isinstance(model, Path):
            return model
        path = self.new_path("model.onnx")
        onnx.save(as_model(model, opset, constants), path)
        return path

    def check_cases(self, *folders, rtol=None, atol=None, flags=(), env=None):
        """Asserts that `tenon check` passes every one of the cases."""
        tolerances = [f"--{k}={v}" for k, v in (("rtol", rtol), ("atol", atol)) if v is not None]
        result = self.tenon("check", *folders, *tolerances, *flags, env=env)
        assert result.stdout.splitlines()[-1] == f"{len(folders)} passed, 0 failed"
        return result

    def check(
        self,
        model,
        *data_sets,
        opset=OPSET,
        constants=None,
        expected=None,
        oracle="onnxruntime",
        **options,
    ):
        """Asserts that one engine gives the oracle's outputs for each dictionary of inputs.

        See write_case for `expected` and `oracle`, and check_cases for the other options.
        """
        model = as_model(onnx.load(model) if isinstance(model, Path) else model, opset, constants)
        case = self.new_path("case")
        write_case(case, model, *data_sets, expected=expected, oracle=oracle)
        return self.check_cases(case, **options)

    def run(self, model, inputs=None, *, opset=OPSET, constants=None, flags=(), env=None):
        """The outputs of `tenon run`, by name. With no inputs, Tenon makes some up."""
        outputs = self.new_path("outputs.npz")
        arguments = [self.save(model, opset, constants), "--outputs", outputs, *flags]
        if inputs:
            arguments += ["--inputs", self.save_inputs(inputs)]
        self.tenon("run", *arguments, env=env)
        with np.load(outputs) as arrays:
            return dict(arrays)

    def inspect(self, model, *, opset=OPSET, constants=None, flags=(), env=None):
        """What `tenon inspect` prints."""
        return self.tenon("inspect", self.save(model, opset, constants), *flags, env=env).stdout

    def save_inputs(self, inputs):
        """The path of an .npz file of the inputs, a sequence's elements under name/0, name/1..."""
        arrays = {}
        for name, value in inputs.items():
            if isinstance(value, list):
                arrays |= {f"{name}/{index}": element for index, element in enumerate(value)}
            else:
                arrays[name] = value
        path = self.new_path("inputs.npz")
        with zipfile.ZipFile(path, "w") as archive:
            for name, value in arrays.items():
                array = np.asarray(value)
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, _in_numpy_type(array))
        return path


def _in_numpy_type(array):
    """The array in a type that .npy can name; the command converts it back to the input's."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array
