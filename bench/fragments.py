"""Times the fragments of fragment_models.py on the GPU, beside PyTorch eager and torch.compile.

All work is float32. Everything is compiled side by side, and then timed one at a time. The speed-up
is over the faster peer, and the error is Tenon's relative L2 distance from PyTorch eager.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo import config
from torch._dynamo.exc import TorchDynamoException

from common import add_tenon_option, relative_error, run_engine
from fragment_models import FRAGMENTS
from worker import captured, compiled, device_median_ms, to_array

SECONDS = 0.05  # of each timing


class Wrapper(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def export(name: str, path: Path) -> dict[str, Tensor]:
    """Writes the model, and returns its inputs."""
    torch.manual_seed(0)
    inputs = {f"x{i}": make() for i, make in enumerate(FRAGMENTS[name].inputs)}
    torch.onnx.export(
        Wrapper(FRAGMENTS[name].function),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        opset_version=20,
        dynamo=False,
    )
    return inputs


def tenon_ms(tenon: str, engine: Path) -> float:
    report, inputs = engine.with_suffix(".json"), engine.with_suffix(".inputs.npz")
    flags = [f"--inputs={inputs}", f"--json={report}", f"--duration={SECONDS}", "-q"]
    subprocess.run([tenon, "bench", engine, *flags], check=True, stdout=subprocess.DEVNULL)
    return float(json.loads(report.read_text())["median_ms"])


class Contest:
    """A fragment, compiled by everyone and checked."""

    def __init__(self, name: str, commands: list[str], folder: Path) -> None:
        fragment, model = FRAGMENTS[name], folder / f"{name}.onnx"
        inputs = export(name, model)
        self.name, self.commands = name, commands
        self.inputs = [x.cuda() for x in inputs.values()]  # kept, for the graphs to read
        self.peers: list[Callable[[], Tensor]] = [partial(fragment.function, *self.inputs)]
        expected = to_array(self.peers[0]())
        if fragment.captures:
            self.peers = [captured(self.peers[0])]
            fused = partial(compiled(Wrapper(fragment.function), "default"), *self.inputs)
            try:
                self.peers.append(captured(fused))
            except TorchDynamoException:
                print(f"torch.compile fails on {name}", file=sys.stderr)
        self.engines = [folder / f"{name}-{i}.tenon" for i in range(len(commands))]
        arrays = {key: np.asarray(x) for key, x in inputs.items()}
        self.errors = []
        for tenon, engine in zip(commands, self.engines, strict=True):
            subprocess.run([tenon, "build", model, "-o", engine, "--device=cuda", "-q"], check=True)
            output = run_engine(tenon, engine, arrays, ["-q"])["output"]
            self.errors.append(relative_error(output, expected))

    def timed_row(self) -> str:
        own, *others = map(tenon_ms, self.commands, self.engines)
        peers = [device_median_ms(peer, SECONDS) for peer in self.peers]
        cells = [f"{1000 * ms:9.1f}" for ms in [own, *peers]] + [" " * 9] * (2 - len(peers))
        cells += [f"{min(peers) / own:9.2f}", f"{self.errors[0]:9.1e}"]
        return " ".join([f"{self.name:24}", *cells, *(f"{1000 * ms:9.1f}" for ms in others)])


def work(names: list[str], commands: list[str], folder: Path, barrier: Any, lock: Any) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    config.recompile_limit = len(FRAGMENTS)  # to dynamo, all are one Wrapper
    contests = []
    try:
        for name in names:
            contests.append(Contest(name, commands, folder))
    finally:
        barrier.wait()
        with lock:
            for contest in contests:
                print(contest.timed_row(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns for the fragments")
    add_tenon_option(parser)
    parser.add_argument("--other", metavar="PATH", help="another build's command, to time as well")
    given = parser.parse_args()
    names = [name for name in FRAGMENTS if any(fnmatch.fnmatch(name, p) for p in given.names)]
    if not names:
        parser.error(f"no fragment matches; they are {', '.join(FRAGMENTS)}")
    commands = [given.tenon, *filter(None, [given.other])]
    heads = ["Tenon µs", "eager", "compile", "speed-up", "error", *["other"] * (len(commands) - 1)]
    print(" " * 24, *(f"{head:>9}" for head in heads), flush=True)

    jobs = min(len(names), len(os.sched_getaffinity(0)), 16)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        spawn.Manager() as manager,
        ProcessPoolExecutor(jobs, spawn) as pool,
    ):
        shared = (commands, Path(folder), manager.Barrier(jobs), manager.Lock())
        for job in [pool.submit(work, names[i::jobs], *shared) for i in range(jobs)]:
            job.result()


if __name__ == "__main__":
    main()
