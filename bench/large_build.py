"""Build a 1.1 GB model for the CPU from a cold cache, and report the time and the peak memory.

The model is a DeBERTa-v3 with mDeBERTa's vocabulary of 251,000 words and seeded random weights,
exported at opset 13 with dynamic axes. It is written to MODEL unless it is there already, with
PyTorch's answers beside it. One engine must then give those answers at every size.

Exit status: 0 the outputs are right; 1 they are not, or `tenon` failed; 2 bad usage.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import common

VOCABULARY = 251_000
SIZES = [(1, 128), (3, 17), (2, 300)]  # past 128, relative positions fall into logarithmic buckets


def answers_path(model: Path, batch: int, length: int) -> Path:
    return model.with_name(f"{model.stem}_{batch}x{length}.npz")


def export(model: Path) -> None:
    import torch

    import workloads

    module, inputs = workloads.seeded(workloads.deberta, 2, 128, VOCABULARY)
    axes = workloads.INPUTS["deberta"]
    model.parent.mkdir(parents=True, exist_ok=True)
    for batch, length in SIZES:
        ids, mask = workloads.padded_tokens(batch, length, VOCABULARY)
        with torch.no_grad():
            output = module(ids, mask)
        path = answers_path(model, batch, length)
        np.savez(path, input_ids=ids.numpy(), attention_mask=mask.numpy(), output=output.numpy())
    partial = model.with_suffix(".partial")
    torch.onnx.export(
        module, inputs, partial, input_names=list(axes), output_names=["output"],
        opset_version=13, dynamo=False, dynamic_axes=axes | {"output": workloads.TEXT},
    )  # fmt: skip
    partial.rename(model)


def resident_bytes(process: int) -> int:
    """The memory that a process and its descendants, such as the C compiler, hold now."""
    total = 0
    with suppress(OSError):  # it may end at any moment
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        total = pages * os.sysconf("SC_PAGESIZE")
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(command: list[str]) -> tuple[float, float, int]:
    """A command's wall-clock seconds, processor seconds and peak resident bytes."""
    start = time.monotonic()
    process = os.posix_spawnp(command[0], command, os.environ)
    peak = 0
    while True:
        ended, status, usage = os.wait4(process, os.WNOHANG)
        if ended:
            break
        peak = max(peak, resident_bytes(process))
        time.sleep(0.02)
    seconds = time.monotonic() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    # Samples can miss a short peak; the kernel's figure is exact, but for the largest process only.
    return seconds, usage.ru_utime + usage.ru_stime, max(peak, 1024 * usage.ru_maxrss)


def build_and_check(tenon: str, model: Path, flags: list[str], scratch: Path) -> bool:
    os.environ["TENON_CACHE"] = str(scratch / "cache")
    engine = scratch / "model.tenon"
    seconds, processor_seconds, peak = measure(
        [tenon, "build", str(model), "-o", str(engine), *flags]
    )
    size = model.stat().st_size
    rows = [
        ["file", f"{size / 1e9:.2f} GB"],
        ["cold build", f"{seconds:.1f} s ({processor_seconds:.1f} s of processor time)"],
        ["peak resident memory", f"{peak / 1e9:.2f} GB, {peak / size:.2f} times the file"],
    ]
    print(*(": ".join(row) for row in rows), sep="\n", flush=True)
    right = True
    for batch, length in SIZES:
        inputs = dict(np.load(answers_path(model, batch, length)))
        expected = inputs.pop("output")
        actual = common.run_engine(tenon, engine, inputs, flags)["output"]
        error = common.relative_error(actual, expected)
        within = error <= common.FLOAT32_BOUND
        right &= within
        verdict = "ok" if within else "WRONG"
        rows.append([f"relative L2 error at {batch}x{length}", f"{error:.2e}, {verdict}"])
    print("\n" + common.markdown_table(["what", "measured"], rows))
    return right


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="where the .onnx file is kept")
    common.add_tenon_option(parser)
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--export-only", action="store_true", help="stop once MODEL is there")
    options = parser.parse_args()
    if not options.export_only and shutil.which(options.tenon) is None:
        parser.error(f"{options.tenon} cannot be run: run `make`, or give --tenon")

    if not options.model.exists():
        # In a process of its own: a child's peak memory starts from its parent's.
        exporter = multiprocessing.Process(target=export, args=(options.model,))
        exporter.start()
        exporter.join()
        if exporter.exitcode:
            return 1
    if not all(answers_path(options.model, *size).exists() for size in SIZES):
        parser.error(f"{options.model} has no answers beside it; give a new path to export to")
    if options.export_only:
        return 0
    flags = ["--device", "cpu"] + (["--threads", str(options.threads)] if options.threads else [])
    with tempfile.TemporaryDirectory(prefix="tenon-large-") as scratch:
        try:
            return 0 if build_and_check(options.tenon, options.model, flags, Path(scratch)) else 1
        except subprocess.CalledProcessError as error:
            print(f"tenon {error.cmd[1]} failed with status {error.returncode}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
