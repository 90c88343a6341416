"""Measure how compile time grows with a graph, and what a refusal past a limit costs.

Times are CPU time, the C compiler's included, from an empty cache. Memory is the peak resident size
of the largest process.

Exit status: 0 all is within its bound; 1 something is not; 2 bad usage.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

import common
from extreme_graphs import EXCESSES, SHAPES

MOST_SECONDS, MOST_MEGABYTES = 2, 500  # for a refusal
MOST_EXCESS = 1.5  # of the growth in time, over the growth in nodes

# A child starts with its parent's peak, so a small process measures it.
MEASURE = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"""


@dataclass
class Build:
    status: int
    seconds: float
    megabytes: float
    message: str


def build(options: argparse.Namespace, model: onnx.ModelProto) -> Build:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        path.write_bytes(model.SerializeToString())
        command = [options.tenon, "build", str(path), "-o", f"{folder}/model.tenon"]
        command += ["--device", options.device]
        command += ["--arch", "sm_90"] if options.device == "cuda" else []
        env = os.environ | {"TENON_CACHE": folder, "TENON_CUDA_TUNE": "0"}
        done = subprocess.run(
            [sys.executable, "-Sc", MEASURE, *command], env=env, capture_output=True, text=True
        )
    status, seconds, megabytes = done.stdout.split()[-3:]
    return Build(int(status), float(seconds), float(megabytes), done.stderr.strip())


def scaling(options: argparse.Namespace, name: str) -> bool:
    small, large = (build(options, SHAPES[name](n)) for n in (options.nodes // 10, options.nodes))
    if small.status or large.status:
        print(f"{name:16} failed: {small.message or large.message}")
        return False
    growth = large.seconds / small.seconds
    print(
        f"{name:16} {small.seconds:6.2f} s, then {large.seconds:6.2f} s and "
        f"{large.megabytes:5.0f} MB: {growth:4.1f} times"
    )
    return growth <= 10 * MOST_EXCESS


def refusal(options: argparse.Namespace, name: str) -> bool:
    make, expected = EXCESSES[name]
    done = build(options, make())
    first_line = done.message.partition("\n")[0]
    print(f"{name:16} {done.seconds:5.2f} s {done.megabytes:4.0f} MB  {first_line}")
    cheap = done.seconds < MOST_SECONDS and done.megabytes < MOST_MEGABYTES
    return done.status > 0 and expected in done.message and cheap


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["scaling", "refusals"])
    parser.add_argument("names", nargs="*", help="graphs of extreme_graphs.py (default: all)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "reference"])
    parser.add_argument("--nodes", type=int, default=100_000, help="compared with a tenth as many")
    common.add_tenon_option(parser)
    options = parser.parse_args()
    measure, known = (scaling, SHAPES) if options.part == "scaling" else (refusal, EXCESSES)
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown graphs: {', '.join(unknown)}; there are {', '.join(known)}")
    passed = [measure(options, name) for name in options.names or known]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
