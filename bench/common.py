"""What the benchmark scripts share: the `tenon` command, errors, medians and tables."""

import argparse
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reaches for the network

# The relative L2 error allowed where both sides compute in float32.
FLOAT32_BOUND = 1e-4


def add_tenon_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).resolve().parent.parent / "build" / "tenon"
    parser.add_argument(
        "--tenon", default=str(default), metavar="PATH", help="the command (default: build/tenon)"
    )


def run_engine(
    tenon: str, engine: Path, inputs: Mapping[str, Any], flags: Sequence[str]
) -> dict[str, Array]:
    """The outputs of one `tenon run`, by way of files beside the engine."""
    given, taken = engine.with_suffix(".inputs.npz"), engine.with_suffix(".outputs.npz")
    np.savez(given, **inputs)
    taken.unlink(missing_ok=True)
    command = [tenon, "run", str(engine), "--inputs", str(given), "--outputs", str(taken), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with np.load(taken) as outputs:
        return dict(outputs)


def error_bound(pytorch_error: float | None) -> float:
    """Twice PyTorch's own error at a lower precision; where there is none, the float32 bound."""
    return 2 * pytorch_error if pytorch_error and math.isfinite(pytorch_error) else FLOAT32_BOUND


def relative_error(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the L2 norm.

    Infinite for a wrong shape, a NaN or any wrong integer, so that no bound lets those pass.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    wide = expected.astype(np.float64)
    error = math.sqrt(np.square(actual - wide).sum() / (np.square(wide).sum() or 1.0))
    return error if math.isfinite(error) else math.inf


def load_output(path: Path) -> Array:
    """The array named "output" in an .npz file."""
    with np.load(path) as arrays:
        output: Array = arrays["output"]
    return output


def host_median_ms(call: Callable[[], object], seconds: float = 2.0) -> float:
    """The median time of a blocking call, after a warm-up, over at least five calls."""
    call()
    times: list[float] = []
    while len(times) < 5 or (sum(times) < seconds and len(times) < 1000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown_table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join([markdown_row(heads), "|" + "---|" * len(heads), *map(markdown_row, rows)])
