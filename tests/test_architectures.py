"""Tiny exports of real architectures, against ONNX Runtime. bench/architectures.py makes them, and
runs all of them on any device."""

import os
import subprocess
import sys

from support import BUILD, CASES, ROOT
from support.nodes import on_a_gpu_and

STORED = sorted(path.name.split(".")[:2] for path in (CASES / "architectures").iterdir())
# Compiling is what takes the time, so the printed kernels get one of each kind.
FEW = [
    "llama.torchscript",
    "roberta.dynamo",
    "swin.torchscript",
    "detr.torchscript",
    "graph_attention",
    "crnn.torchscript",
]


def check(device, names):
    command = [sys.executable, ROOT / "bench" / "architectures.py", "check", *names]
    command += ["--device", device.flag, "--tenon", BUILD / "tenon", "--work", device.folder]
    # Tuning them one after another would take minutes.
    command += [f"--jobs={os.cpu_count()}"] if device.flag == "cuda" else []
    result = subprocess.run(command, env=os.environ | device.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.count("ok at")


@on_a_gpu_and("reference")
def test_every_architecture(device):
    assert len({architecture for architecture, _ in STORED}) >= 25
    assert check(device, []) == len(STORED)


def test_some_of_each_kind_compiled(cpu):
    assert check(cpu, FEW) >= len(FEW)
