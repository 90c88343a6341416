"""Time a 4-bit decoder's tokens from Python, each waited for, beside the GPU's own time for a step.

It needs a GPU and PyTorch. The model and its engine stay in --work.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import quantized_models as models
import tenon

LAYERS, TOKENS = 8, 200
Tensors = dict[str, torch.Tensor]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def inputs_at(past: int, capacity: int) -> Tensors:
    caches = {f"x{i + 2}": normal(1, 8, capacity, 64) for i in range(2 * LAYERS)}
    return {"x0": normal(1, 1, 2048), "x1": normal(1, past + 1)} | caches


def generate(engine: tenon.Engine, past: int, capacity: int | None) -> Callable[[int], None]:
    """A function that takes one more step. With no capacity, the caches grow."""
    inputs, mask = inputs_at(past, capacity or past), normal(1, past + TOKENS + 1)
    names = dict(zip(list(inputs)[2:], (port.name for port in engine.outputs[1:]), strict=True))
    out = {new: inputs[old] for old, new in names.items()} if capacity else None

    def step(token: int) -> None:
        inputs["x1"] = mask[:, : past + token + 1]
        outputs = engine.run(inputs, out=out)
        inputs.update((old, outputs[new]) for old, new in names.items())

    return step


def mean_milliseconds(step: Callable[[int], None]) -> float:
    start = time.perf_counter()
    for token in range(TOKENS):
        step(token)
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / TOKENS * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    path = parser.parse_args().work / "generation.tenon"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        models.write_decoder(path.with_suffix(".onnx"), 4, LAYERS)
        tenon.compile(path.with_suffix(".onnx"), device="cuda").save(path)
    engine = tenon.load(path, device="cuda")
    ways = {"growing": None, "in place, of 32,768": 32768}
    for past in (100, 8000):
        middle = past + TOKENS // 2
        floor = statistics.median(engine.context().time(inputs_at(middle, middle)))
        print(f"after {past} tokens, the GPU takes {floor:.3f} ms for a step with a growing cache")
        for way, capacity in ways.items():
            taken = min(mean_milliseconds(generate(engine, past, capacity)) for _ in range(3))
            print(f"  {way}: {taken:.3f} ms a token, {taken / floor:.2f} times that")


if __name__ == "__main__":
    main()
