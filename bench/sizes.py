"""Time one BERT engine that was built with no shape, beside engines specialised for each size.

It also reports a cold build's time, how long a new process takes to load the engine and answer,
and how long the first call at each size takes. Give it an export with dynamic axes, such as
bert.ts/model.onnx in the folder that `run.py --work` keeps. It needs the Python package.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import common
import tenon

SIZES = "1x1,1x16,1x77,1x512,4x128,8x300,32x33,32x512"
HEADS = ["size", "one engine, ms", "specialised, ms", "ratio", "first call, ms"]


def seconds_for(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([*command, "--quiet"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def inputs_of(size: tuple[int, ...]) -> dict[str, common.Array]:
    tokens = np.random.default_rng(0).integers(1, 30000, size)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def median_ms(engine: tenon.Engine, size: tuple[int, ...]) -> float:
    context, inputs = engine.context(), inputs_of(size)
    runs = max(int(200 / min(context.time(inputs, 5))), 20)
    return statistics.median(context.time(inputs, runs))


def first_call_ms(context: tenon.Context, size: tuple[int, ...]) -> float:
    """By the host's clock, until the outputs are ready on the GPU."""
    inputs = {name: torch.from_numpy(array).cuda() for name, array in inputs_of(size).items()}
    start = time.perf_counter()
    context.run(inputs)
    context.wait()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sizes", default=SIZES, help=f"default: {SIZES}")
    parser.add_argument("--precision", default="fp16")
    common.add_tenon_option(parser)
    options = parser.parse_args()
    sizes = [tuple(map(int, size.split("x"))) for size in options.sizes.split(",")]

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENON_CACHE"] = f"{folder}/cache"
        path = f"{folder}/model.tenon"
        build = [options.tenon, "build", str(options.model), "--precision", options.precision]
        print(f"cold build: {seconds_for([*build, '-o', path]):.1f} s")
        answer = [options.tenon, "run", path, "--cache", ""]
        print(f"load and answer, with no disk cache: {seconds_for(answer):.2f} s")

        general = tenon.load(path)
        context = general.context()
        first_call_ms(context, (2, 50))
        rows = []
        for size in sizes:
            first = first_call_ms(context, size)
            shapes = dict.fromkeys(inputs_of(size), size)
            special = tenon.compile(options.model, precision=options.precision, shapes=shapes)
            times = [median_ms(engine, size) for engine in (general, special)]
            cells = [f"{times[0]:.3f}", f"{times[1]:.3f}", f"{times[0] / times[1]:.2f}"]
            rows.append(["x".join(map(str, size)), *cells, f"{first:.1f}"])
    print(common.markdown_table(HEADS, rows))


if __name__ == "__main__":
    main()
