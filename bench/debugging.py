"""Taps and comparisons on a full-size BERT, with a mask that holds zeros.

    python bench/debugging.py [--device cuda] [--model BERT.onnx] [--length 128]

With no --model it exports BERT-base with random weights, which needs torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

TENON = Path(__file__).resolve().parents[1] / os.environ.get("TENON_BUILD", "build") / "tenon"
NAMES = ["input_ids", "attention_mask"]


def export(path: Path) -> None:
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel(transformers.BertConfig())

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.bert(input_ids=ids, attention_mask=mask)[0]

    ids = torch.ones(2, 16, dtype=torch.int64)
    mask = torch.tril(ids, 12)
    axes = {name: {0: "batch", 1: "length"} for name in NAMES}
    torch.onnx.export(
        Encoder().eval(), (ids, mask), path, input_names=NAMES, dynamic_axes=axes, dynamo=False
    )


def tenon(*words: object) -> str:
    """Runs the command, and says what that took."""
    start = time.monotonic()
    command = [str(TENON), *map(str, words), "--quiet"]
    env = os.environ | {"TENON_PYTHON": sys.executable}
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{' '.join(command)} failed")
    seconds, cpu = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.0f} s, {cpu:.0f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB resident"


def check_taps(model: Path, flags: list[object], folder: Path) -> bool:
    plain = tenon("run", model, *flags, "-o", folder / "plain.npz")
    tapped = tenon("run", model, *flags, "-o", folder / "taps.npz", "--tap", "all")
    outputs, taps = np.load(folder / "plain.npz"), np.load(folder / "taps.npz")
    same = all(outputs[name].tobytes() == taps[name].tobytes() for name in outputs)
    nodes = onnx.load(model, load_external_data=False).graph.node
    missing = {name for node in nodes for name in node.output if name} - set(taps)
    size = (folder / "taps.npz").stat().st_size / 2**20
    print(f"run: {plain}\n--tap all: {tapped}")
    print(f"  {len(taps)} tensors in {size:.0f} MB, {len(missing)} missing; same bits: {same}")
    return same and not missing


def check_comparison(model: Path, flags: list[object], folder: Path, against: str) -> bool:
    cost = tenon("compare", model, *flags, "--against", against, "--json", folder / "found.json")
    found = json.loads((folder / "found.json").read_text())
    own, total = (
        max(float(tensor[key]["max_rel"]) for tensor in found["tensors"] if tensor[key])
        for key in ("own_error", "error")
    )
    print(f"compare --against {against}: {cost}")
    print(f"  wrong node: {found['node']}; worst step {own:.2g}, worst tensor {total:.2g}")
    return bool(found["passed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="best")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--length", type=int, default=128)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = given.model or folder / "bert.onnx"
        if not given.model:
            export(model)
        ids = np.random.default_rng(0).integers(0, 30000, (2, given.length))
        mask = np.ones_like(ids)
        mask[1, given.length // 3 :] = 0
        np.savez(folder / "in.npz", input_ids=ids, attention_mask=mask)
        flags = ["--device", given.device, "--precision", "fp16", "-i", folder / "in.npz"]
        passed = [check_taps(model, flags, folder)]
        for against in "reference", "onnxruntime":
            passed.append(check_comparison(model, flags, folder, against))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
