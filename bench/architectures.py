"""Check that real architectures, from both of PyTorch's exporters, give ONNX Runtime's outputs.

`export` writes each architecture of bench/zoo as a compressed model that carries its inputs. The
tests keep such a folder, in tests/cases/architectures. `check` needs no PyTorch: it builds one
engine for each model, and runs it at each size that ONNX Runtime can run.

Exit status: 0 all matched; 1 some did not; 2 bad usage.
"""

import argparse
import contextlib
import fnmatch
import json
import logging
import lzma
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import common
from common import Array

EXPORTERS = ["torchscript", "dynamo"]
SUFFIX = ".onnx.xz"
KEPT = Path(__file__).resolve().parent.parent / "tests" / "cases" / "architectures"


def chosen(names: Iterable[str], patterns: list[str]) -> list[str]:
    return [n for n in names if any(fnmatch.fnmatch(n, f"{p}*") for p in patterns or [""])]


# ---- The stored form ----


def strip_notes(graph: Any) -> None:
    """Removes the exporters' stack traces, which hold local paths."""
    for item in [graph, *graph.node, *graph.value_info, *getattr(graph, "initializer", [])]:
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        strip_notes(attribute.g)


def store(model: onnx.ModelProto, data_sets: list[dict[str, Array]], path: Path) -> None:
    """Integer inputs are kept whole, and float inputs as their shapes."""
    for graph in [model.graph, *model.functions]:
        strip_notes(graph)
    described = [
        {n: {"shape": x.shape} if x.dtype.kind == "f" else x.tolist() for n, x in inputs.items()}
        for inputs in data_sets
    ]
    onnx.helper.set_model_props(model, {"data_sets": json.dumps(described)})
    path.write_bytes(lzma.compress(model.SerializeToString()))


def load(path: Path) -> tuple[onnx.ModelProto, list[dict[str, Array]]]:
    model, rng = onnx.load_from_string(lzma.decompress(path.read_bytes())), np.random.default_rng(0)

    def array(entry: Any) -> Array:
        is_float = isinstance(entry, dict)
        return rng.standard_normal(entry["shape"], np.float32) if is_float else np.array(entry)

    described = json.loads(model.metadata_props[0].value)
    return model, [{p.name: array(d[p.name]) for p in model.graph.input} for d in described]


def write_case(path: Path, case: Path) -> int:
    """Writes a stored model in ONNX's test layout, and returns its number of data sets.

    An export may hold only for some sizes. The others, which ONNX Runtime refuses, are left out.
    """
    model, data_sets = load(path)
    case.mkdir(parents=True, exist_ok=True)
    onnx.save(model, case / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(case / "model.onnx", options, ["CPUExecutionProvider"])
    count = 0
    for inputs in data_sets:
        try:
            outputs = session.run(None, inputs)
        except Exception:  # its errors have no other base
            continue
        folder = case / f"test_data_set_{count}"
        folder.mkdir(exist_ok=True)
        for side, arrays in [("input", inputs.values()), ("output", outputs)]:
            for i, values in enumerate(arrays):
                onnx.save_tensor(numpy_helper.from_array(values), folder / f"{side}_{i}.pb")
        count += 1
    return count


# ---- Commands ----


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """The exporters print whole graphs, partly from C++."""
    kept = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with open(os.devnull, "w") as nowhere:
        for stream in kept:
            os.dup2(nowhere.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in kept.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


def export_one(name: str, path: Path, scratch: Path) -> None:
    from zoo import ARCHITECTURES

    architecture, exporter = name.split(".")
    made = ARCHITECTURES[architecture]()
    with silence():
        made.export(scratch / "model.onnx", exporter)
    data_sets = [{n: x.numpy() for n, x in inputs.items()} for inputs in made.data_sets]
    draft = scratch / "draft"
    store(onnx.load(scratch / "model.onnx"), data_sets, draft)
    if write_case(draft, scratch / "case") < 2:
        raise ValueError("ONNX Runtime does not run the export at two sizes")
    path.write_bytes(draft.read_bytes())


def export(options: argparse.Namespace) -> int:
    from zoo import ARCHITECTURES

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in chosen((f"{a}.{e}" for a in ARCHITECTURES for e in EXPORTERS), options.names):
        path = options.folder / (name + SUFFIX)
        try:
            with tempfile.TemporaryDirectory(prefix="tenon-architectures-") as scratch:
                export_one(name, path, Path(scratch))
            print(f"{name}: {path.stat().st_size / 1000:.0f} kB", flush=True)
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split())
            print(f"{name}: does not export: {cause[:200]}", flush=True)
    return 0


def check(options: argparse.Namespace) -> int:
    stored = sorted(path.name.removesuffix(SUFFIX) for path in options.folder.glob(f"*{SUFFIX}"))
    names = chosen(stored, options.names)
    if not names:
        print(f"{options.folder} has no such model: `export` makes them", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="tenon-architectures-") as scratch:
        work = options.work or Path(scratch)
        sizes = {name: write_case(options.folder / (name + SUFFIX), work / name) for name in names}
        command = [options.tenon, "check", *names, "--quiet", f"--jobs={options.jobs}"]
        command += ["--device", options.device] if options.device else []
        result = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, text=True)
    if result.returncode not in (0, 1):
        print(result.stdout, end="")
        return 2
    failed = re.findall(r"^FAIL (\S+)", result.stdout, re.MULTILINE)
    cells = {n: "WRONG" if n in failed else f"ok at {count} sizes" for n, count in sizes.items()}
    architectures = sorted({name.split(".")[0] for name in names})
    rows = [[a, *(cells.get(f"{a}.{e}", "-") for e in EXPORTERS)] for a in architectures]
    print(common.markdown_table(["architecture", *EXPORTERS], rows), result.stdout, sep="\n\n")
    return result.returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["export", "check"])
    parser.add_argument(
        "names", nargs="*", default=[], help="such as bert or '*.dynamo'; default: all"
    )
    parser.add_argument("--folder", type=Path, default=KEPT, help="default: the tests' own")
    common.add_tenon_option(parser)
    parser.add_argument("--device", choices=["cuda", "cpu", "reference"])
    parser.add_argument("--jobs", type=int, default=1, help="models to check side by side")
    parser.add_argument("--work", type=Path, help="keep the cases here, in ONNX's test layout")
    options = parser.parse_intermixed_args()
    return (export if options.step == "export" else check)(options)


if __name__ == "__main__":
    sys.exit(main())
