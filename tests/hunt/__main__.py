"""Runs random graphs on one device: `make hunt DEVICE=cpu HUNT='--seeds 0:1000'`."""

import argparse
import collections
import logging
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import tenon
from support import BUILD, Device, as_model

from .moves import MOVES
from .trial import Trial

PATIENCE = 300  # seconds for one graph
Process = multiprocessing.get_context("fork").Process
TINY_CC = "tcc -D_Pragma(x)= -D__builtin_prefetch(...)="


def operators_of(graph):
    inner = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return {node.op_type for node in graph.node}.union(*map(operators_of, inner))


def work(given, pipe):
    """Tries each seed that it is sent, and sends back what it found."""
    device = Device(given.device, BUILD)
    os.environ.update(device.env)
    logging.getLogger("tenon").addFilter(lambda note: "sizes that were guessed" not in note.msg)
    # Compiled CPU code is seldom met twice. An engine that stays open keeps the GPU's context.
    options = {"threads": given.threads} | ({"cache": ""} if device.flag == "cpu" else {})
    idle = as_model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    seed = pipe.recv()
    try:
        _open = tenon.compile(idle, device=device.flag, **options)
    except tenon.Unavailable as error:
        pipe.send(SystemExit(f"error: {error}"))
        return
    while True:
        trial = Trial(seed, given.moves, given.favour)
        if given.keep:
            trial.write(given.keep / f"graph_{seed}")
        faults = trial.faults(device.flag, **options)
        pipe.send((faults, operators_of(trial.model.graph) | trial.kernels))
        seed = pipe.recv()


class Worker:
    """A process of its own, so that a crash or a hang costs one seed."""

    def __init__(self, given):
        self.pipe, far_end = multiprocessing.Pipe()
        self.process = Process(target=work, args=(given, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def begin(self, seed):
        self.seed, self.began = seed, time.monotonic()
        self.pipe.send(seed)

    def end(self):
        self.process.kill()
        self.process.join()

    def outcome(self):
        """Its seed's faults and what the graph held, or None while it is at work."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return [f"the process ended with {self.process.exitcode}"], ()
        late = time.monotonic() - self.began > PATIENCE
        return ([f"there was no answer in {PATIENCE} s"], ()) if late else None


def outcomes(given):
    """Each seed with its outcome, until they or the time run out."""
    seeds, deadline, workers = iter(given.seeds), time.monotonic() + given.seconds, []

    def employ(worker=None):
        if (seed := next(seeds, None)) is not None:
            workers.append(worker or Worker(given))
            workers[-1].begin(seed)
        elif worker:
            worker.end()

    try:
        for _ in range(given.jobs):
            employ()
        while workers and time.monotonic() < deadline:
            wait([worker.pipe for worker in workers], 0.5)
            for worker in list(workers):
                if outcome := worker.outcome():
                    if isinstance(outcome, SystemExit):
                        raise outcome
                    yield worker.seed, *outcome
                    workers.remove(worker)
                    # A fault may have spoiled the process's memory, or its GPU context.
                    if outcome[0]:
                        worker.end()
                    employ(None if outcome[0] else worker)
    finally:
        for worker in workers:
            worker.end()


def crashes_the_oracle(seed, given):
    """Whether a process dies of making the graph, before Tenon has done anything."""
    process = Process(target=Trial, args=(seed, given.moves, given.favour))
    process.start()
    process.join()
    return process.exitcode < 0


def seed_list(text):
    parts = [[int(end) for end in part.split(":")] for part in text.split(",")]
    return [seed for part in parts for seed in (range(*part) if len(part) > 1 else part)]


def read_arguments():
    parser = argparse.ArgumentParser(prog="hunt", description=__doc__)
    add = parser.add_argument
    add("device", choices=["reference", "cpu", "twin", "cuda"])
    add("--seeds", type=seed_list, default="0:1000", help="such as 0:1000,1234")
    add("--moves", type=int, default=4, help="a graph's size; a move is one node or a layer")
    names = sorted({move.__name__ for move in MOVES})
    add("--favour", nargs="+", default=(), choices=names, metavar="MOVE", help="draw these most")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--threads", type=int, default=1, help="of each engine")
    add("--seconds", type=float, default=float("inf"), help="stop after this long")
    add("--first", action="store_true", help="stop at the first graph that fails")
    add("--tcc", action="store_true", help="compile the CPU's kernels with TinyCC, which is quick")
    add("--keep", type=Path, metavar="FOLDER", help="write each graph there, as a case")
    add("--census", action="store_true", help="count the graphs with each operator and kernel")
    return parser.parse_args()


def main():
    given = read_arguments()
    os.environ.setdefault("TENON_CACHE", str(BUILD / "hunt" / "kernels"))
    if given.device == "twin":
        os.environ.setdefault("TENON_CUDA_TUNE", "0")  # its timings take minutes
    if given.tcc:
        os.environ["CC"] = TINY_CC
    done, failed, census = 0, 0, collections.Counter()
    for seed, faults, held in outcomes(given):
        if not held and crashes_the_oracle(seed, given):
            print(f"SKIP {seed}: ONNX Runtime crashes while the graph is made", flush=True)
            continue
        done += 1
        census.update(held)
        if faults:
            failed += 1
            print(
                f"FAIL {seed}", *(f.replace("\n", "\n  ") for f in faults), sep="\n  ", flush=True
            )
            if given.first:
                break
        if done % 500 == 0:
            print(f"{done} so far", flush=True)
    if given.census:
        print(", ".join(f"{name} {count}" for name, count in census.most_common()))
    seconds = sum(os.times()[:4])
    print(f"{done} of {len(given.seeds)} graphs run, {failed} failed, in {seconds:.0f} CPU-seconds")
    return 1 if failed else 0


sys.exit(main())
