"""Time a 4-bit decoder's tokens from Python, each waited for, beside the GPU's own time for a step.

With --caches, time the GPU's steps over each form of quantised cache instead, beside a float16 one.
It needs a GPU and PyTorch. The models and their engines stay in --work.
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


def cache(form: str, batch: int, capacity: int) -> torch.Tensor:
    floats = normal(batch, 8, capacity, 32 if form == "INT4" else 64)
    if form == "INT4":
        return torch.randint_like(floats, 256, dtype=torch.uint8)
    if form == "fp16":
        return floats
    return (32 * floats).to(torch.int8 if form == "INT8" else torch.float8_e4m3fn)


def inputs_at(
    past: int, capacity: int, form: str = "fp16", batch: int = 1, tokens: int = 1
) -> Tensors:
    caches = {f"x{i + 2}": cache(form, batch, capacity) for i in range(2 * LAYERS)}
    return {"x0": normal(batch, tokens, 2048), "x1": normal(batch, past + tokens)} | caches


def presents_of(engine: tenon.Engine) -> dict[str, str]:
    return {f"x{i + 2}": port.name for i, port in enumerate(engine.outputs[1:])}


def generate(engine: tenon.Engine, past: int, capacity: int | None) -> Callable[[int], None]:
    """A function that takes one more step. With no capacity, the caches grow."""
    inputs, mask = inputs_at(past, capacity or past), normal(1, past + TOKENS + 1)
    names = presents_of(engine)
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


def engine_for(work: Path, form: str) -> tenon.Engine:
    path = work / f"generation_{form}.tenon"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        models.write_decoder(path.with_suffix(".onnx"), 4, LAYERS, form)
        tenon.compile(path.with_suffix(".onnx"), device="cuda").save(path)
    return tenon.load(path, device="cuda")


def milliseconds_in_place(engine: tenon.Engine, inputs: Tensors, runs: int = 20) -> float:
    """The runs are queued while the GPU is kept busy, so the host's time is not in the figure."""
    out = {new: inputs[old] for old, new in presents_of(engine).items()}
    out[engine.outputs[0].name] = torch.empty_like(inputs["x0"])
    context, rounds = engine.context(), []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(4):
        torch.cuda._sleep(30_000_000)
        start.record()
        for _ in range(runs):
            context.run(inputs, out=out)
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / runs)
    return float(min(rounds))


def compare_caches(work: Path) -> None:
    engines = {form: engine_for(work, form) for form in models.CACHE_FORMS}
    for batch, tokens, past in [
        (1, 1, 100),
        (1, 1, 8000),
        (1, 1, 32000),
        (16, 1, 8000),
        (1, 2048, 0),
    ]:
        wide, *others = (
            milliseconds_in_place(engine, inputs_at(past, 32768, form, batch, tokens))
            for form, engine in engines.items()
        )
        gains = (
            f"{form} {wide / x:.2f}" for form, x in zip(list(engines)[1:], others, strict=True)
        )
        print(f"{batch} x {tokens} after {past}: fp16 takes {wide:.3f} ms; {', '.join(gains)}")


def compare_ways(engine: tenon.Engine) -> None:
    ways = {"growing": None, "in place, of 32,768": 32768}
    for past in (100, 8000):
        middle = past + TOKENS // 2
        floor = statistics.median(engine.context().time(inputs_at(middle, middle)))
        print(f"after {past} tokens, the GPU takes {floor:.3f} ms for a step with a growing cache")
        for way, capacity in ways.items():
            taken = min(mean_milliseconds(generate(engine, past, capacity)) for _ in range(3))
            print(f"  {way}: {taken:.3f} ms a token, {taken / floor:.2f} times that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--caches", action="store_true")
    options = parser.parse_args()
    if options.caches:
        compare_caches(options.work)
    else:
        compare_ways(engine_for(options.work, "fp16"))


if __name__ == "__main__":
    main()
