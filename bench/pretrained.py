"""Check that real pretrained models give their framework's answers on real input.

`write` downloads the models and stores them as cases in ONNX's test layout. `check` needs neither
the network nor PyTorch: it builds one engine for each case, runs every data set through it, and
prints labels, cosines and errors. A data set passes when its labels are PyTorch's and its relative
L2 error is at most 1e-4, or at a lower precision twice PyTorch's own.

Exit status: 0 all passed; 1 some did not; 2 bad usage.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import common
from common import Array

HEADS = ["case", "input", "precision", "error", "bound", "result"]


def load_tensors(data_set: Path, pattern: str) -> dict[str, Array]:
    tensors = [onnx.load_tensor(path) for path in sorted(data_set.glob(pattern))]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def describe_classes(logits: Array, labels: list[str]) -> list[str]:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return [f"{labels[row.argmax()]} {row.max() / row.sum():.4f}" for row in shares]


def describe_tokens(logits: Array, labels: list[str]) -> list[str]:
    """The last twelve tokens that greedy decoding takes."""
    return [repr("".join(labels[token] for token in row[-12:])) for row in logits.argmax(-1)]


def describe_detections(queries: Array, labels: list[str]) -> list[str]:
    def found(query: Array) -> str:
        box = " ".join(f"{side:.3f}" for side in query[-4:])
        return f"{labels[query[:-5].argmax()]} {query[:-5].max():.4f} at {box}"

    return ["; ".join(found(q) for q in image if q[:-5].max() > 0.9) for image in queries]


DESCRIBERS = {
    "classes": describe_classes,
    "tokens": describe_tokens,
    "detections": describe_detections,
}


def sentence_embeddings(hidden: Array, mask: Array) -> Array:
    """The mean over each sentence's tokens, at unit length."""
    sums = (hidden.astype(np.float64) * mask[..., None]).sum(1)
    unit: Array = sums / np.linalg.norm(sums, axis=-1, keepdims=True)
    return unit


def describe(
    about: dict[str, Any], inputs: dict[str, Array], actual: Array, expected: Array
) -> list[str]:
    """What Tenon and PyTorch make of each sample."""
    if about["kind"] in DESCRIBERS:
        labels = [DESCRIBERS[about["kind"]](x, about["labels"]) for x in (actual, expected)]
        return [f"{ours} (PyTorch: {theirs})" for ours, theirs in zip(*labels, strict=True)]
    ours, theirs = (sentence_embeddings(x, inputs["attention_mask"]) for x in (actual, expected))
    return [
        f"cosine with PyTorch's {a @ b:.7f}; with the first sentence {a @ ours[0]:.4f}"
        f" (PyTorch: {b @ theirs[0]:.4f})"
        for a, b in zip(ours, theirs, strict=True)
    ]


def check_case(case: Path, options: argparse.Namespace, engine: Path) -> list[list[str]]:
    about = json.loads((case / "about.json").read_text())
    flags = ["--device", options.device] if options.device else []
    lowering = ["--precision", options.precision] if options.precision else []
    precision = options.precision or "fp32"
    print(f"{case.name} ({about['source']})", flush=True)
    build = [options.tenon, "build", str(case / "model.onnx"), "-o", str(engine)]
    subprocess.run([*build, *flags, *lowering], check=True, stdout=subprocess.DEVNULL)
    rows = []
    for number, facts in enumerate(about["data_sets"]):
        data_set = case / f"test_data_set_{number}"
        inputs = load_tensors(data_set, "input_*.pb")
        [(name, expected)] = load_tensors(data_set, "output_*.pb").items()
        actual = common.run_engine(options.tenon, engine, inputs, flags)[name]
        error = common.relative_error(actual, expected)
        bound = common.error_bound(facts["pytorch_error"].get(precision))
        right = error <= bound
        if right and about["kind"] in ("classes", "tokens"):
            right = np.array_equal(actual.argmax(-1), expected.argmax(-1))
        if math.isfinite(error):
            findings = describe(about, inputs, actual, expected)
            for caption, finding in zip(facts["captions"], findings, strict=True):
                print(f"  {textwrap.shorten(caption, 48):48}  {finding}", flush=True)
        shape = "x".join(map(str, next(iter(inputs.values())).shape))
        result = "ok" if right else "WRONG"
        rows.append([case.name, shape, precision, f"{error:.2e}", f"{bound:.2e}", result])
    return rows


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    found = [path.parent.name for path in sorted(options.folder.glob("*/about.json"))]
    if missing := [name for name in options.cases if name not in found]:
        parser.error(f"{options.folder} has no case {', '.join(missing)}: `write` makes them")
    if not found:
        parser.error(f"{options.folder} has no cases: `write` makes them")
    if shutil.which(options.tenon) is None:
        parser.error(f"{options.tenon} cannot be run: run `make`, or give --tenon")
    rows = []
    for name in options.cases or found:
        with tempfile.TemporaryDirectory(prefix="tenon-pretrained-") as scratch:
            try:
                rows += check_case(options.folder / name, options, Path(scratch) / "model.tenon")
            except subprocess.CalledProcessError as error:
                cause = f"FAILED: tenon {error.cmd[1]}, status {error.returncode}"
                rows.append([name, "-", "-", "-", "-", cause])
    print("\n" + common.markdown_table(HEADS, rows))
    return 0 if all(row[-1] == "ok" for row in rows) else 1


def write(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from pretrained_cases import CASES

    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"{', '.join(unknown)}: not among {', '.join(CASES)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory(prefix="tenon-pretrained-") as scratch:
            case = Path(scratch) / name
            case.mkdir()
            CASES[name](case)
            size = sum(path.stat().st_size for path in case.rglob("*"))
            shutil.copytree(case, options.folder / name, dirs_exist_ok=True)
        print(f"{options.folder / name}: {size / 1e6:.1f} MB", flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["write", "check"])
    parser.add_argument("folder", type=Path, help="holds a folder for each case")
    parser.add_argument(
        "cases",
        nargs="*",
        default=[],
        help="distilbert resnet18 minilm gpt2 whisper detr; default: all",
    )
    common.add_tenon_option(parser)
    parser.add_argument("--device", choices=["cuda", "cpu", "reference"])
    parser.add_argument("--precision", choices=["fp16", "bf16"], help="default: the model's own")
    options = parser.parse_intermixed_args()
    return (write if options.step == "write" else check)(parser, options)


if __name__ == "__main__":
    sys.exit(main())
