"""Makes the graph of one seed, runs it, and judges the results."""

import re
import shutil

import numpy as np

import tenon
from support import write_case

from . import (  # noqa: F401 (they add moves)
    assemblies,
    blocks,
    control,
    exchanges,
    layers,
    quantized,
    shared_values,
)
from .graphs import Graph
from .moves import MOVES

MARGIN = 8  # times the distance of an output's shadow


def difference(found, expected, error):
    """What is wrong with an output, if anything. One with no error must be equal."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    allowed = MARGIN * error + 1e-6 if error else 0
    wrong = ~np.isclose(found.astype(float), expected.astype(float), 0, allowed, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"has {found[at]} for {expected[at]} at {list(at)}; "
        f"{wrong.sum()} of {wrong.size} are off by over {allowed:.2g}"
    )


class Trial:
    def __init__(self, seed, moves, favoured=()):
        """Three moves in four are drawn from those that `favoured` names, if it names any."""
        graph = Graph(seed)
        chosen = [move for move in MOVES if move.__name__ in favoured]
        menu = MOVES + chosen * (3 * len(MOVES) // max(len(chosen), 1))
        while not graph.values:
            graph.grow(menu, moves)
        self.model, self.data_sets, self.outputs = graph.finish()
        self.expected = [
            {y.name: y.arrays[i] for y in self.outputs} for i in range(len(self.data_sets))
        ]
        self.options = {"precision": "fp16"} if graph.half else {}
        if graph.chance(3):
            self.options["shapes"] = {name: x.shape for name, x in self.data_sets[0].items()}
        self.kernels = set()

    def _run(self, **options):
        """A GPU replays the sizes that it has seen, so it gets each data set twice."""
        engine = tenon.compile(self.model, **options)
        rounds = 2 if options["device"] == "cuda" else 1
        results = [engine.run(inputs) for inputs in self.data_sets * rounds]
        return engine, results

    def _compare(self, found, expected):
        for number, ours in enumerate(found):
            theirs = expected[number % len(expected)]
            for y in self.outputs:
                error = 0 if y.exact else max(y.error, 1e-30)
                if wrong := difference(ours[y.name], theirs[y.name], error):
                    return f"in run {number}, {y.name} {wrong}"
        return None

    def faults(self, device, **options):
        """A line for each way in which the device, the reference and ONNX Runtime disagree."""
        results, faults = {"ONNX Runtime": self.expected}, []
        try:
            results["unoptimised"] = self._run(device="reference", optimize=False, threads=1)[1]
        except tenon.Error as error:
            faults.append(f"unoptimised: {error}")
        try:
            engine, results[device] = self._run(device=device, **self.options, **options)
            plan = engine.describe()
            self.kernels = set(re.findall(r" by (.+?)(?:  |$)", plan, re.M))
            seconds = re.findall(r"^ +\d+  ([a-z]+) .*?\] \w+\[.*? by (?!bundle)", plan, re.M)
            self.kernels |= {f"{kind} with two outputs" for kind in seconds}
        except tenon.Error as error:
            faults.append(f"{device}: {error}")
        pairs = [(device, "ONNX Runtime"), (device, "unoptimised"), ("unoptimised", "ONNX Runtime")]
        for a, b in pairs:
            if a in results and b in results and (wrong := self._compare(results[a], results[b])):
                faults.append(f"{a} against {b}: {wrong}")
        if faults and self.options:
            faults.append(f"built with {self.options}")
        return faults

    def write(self, folder):
        """As a case for `tenon check`, `tenon compare` and `tenon reduce`."""
        shutil.rmtree(folder, ignore_errors=True)
        expected = [list(outputs.values()) for outputs in self.expected]
        write_case(folder, self.model, *self.data_sets, expected=expected)
