"""Measures the Python package and the server's contract on BERT-base.

`export` and `build` make the model and its engine, and the other parts read them. Each figure is
printed beside what it is compared with.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import tenon  # noqa: E402
from common import relative_error  # noqa: E402
from tenon._native import library  # noqa: E402

NAMES = ("input_ids", "attention_mask")
MOST = (8, 128)


def tokens(batch: int, length: int) -> list[np.ndarray]:
    ids = np.random.default_rng(length).integers(1, 30000, (batch, length))
    return [ids, np.ones_like(ids)]


def tensors(given: argparse.Namespace) -> list[Any]:
    import torch

    return [torch.from_numpy(x).to(given.device) for x in tokens(given.batch, 128)]


def bert() -> Any:
    from workloads import WORKLOADS

    return WORKLOADS["bert_1x128"]()[0]


def options(given: argparse.Namespace, batch: int = 0) -> dict[str, Any]:
    return {
        "device": given.device,
        "precision": "fp16" if given.device == "cuda" else None,
        "shapes": dict.fromkeys(NAMES, (batch, 128)) if batch else None,
    }


def built(given: argparse.Namespace) -> tenon.Engine:
    return tenon.load(given.folder / f"bert_{given.batch}.tenon")


def finish() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def export(given: argparse.Namespace) -> None:
    import torch

    inputs = tuple(map(torch.from_numpy, tokens(2, 128)))
    inputs[1][0, -1] = 0
    axes, path = dict.fromkeys(NAMES, {0: "batch", 1: "length"}), given.folder / "partial.onnx"
    names = {"input_names": list(NAMES), "output_names": ["hidden"], "dynamic_axes": axes}
    axes["hidden"] = axes[NAMES[0]]
    torch.onnx.export(bert(), inputs, path, **names, opset_version=20, dynamo=False)
    path.rename(given.folder / "bert.onnx")


def build(given: argparse.Namespace) -> None:
    engine = tenon.compile(given.folder / "bert.onnx", **options(given, given.batch))
    engine.save(given.folder / f"bert_{given.batch}.tenon")


def median_us(call: Callable[[], Any], after: Callable[[], Any], count: int = 500) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        after()
    return 1e6 * statistics.median(times)


def calls(given: argparse.Namespace) -> None:
    """The host's time for one call, against that of tn_context_run alone."""
    engine, inputs = built(given), tensors(given)
    named, context = dict(zip(NAMES, inputs, strict=True)), engine.context()
    _outputs = context.run(named)
    bare = median_us(lambda: library.tn_context_run(context._pointer, 0), finish)
    whole = median_us(lambda: engine.run(named), finish)
    print(
        f"calls: engine.run {whole:.1f} us, tn_context_run {bare:.1f} us: {whole - bare:.1f} more"
    )


def queued_ms(call: Callable[[], Any], count: int = 100) -> float:
    """The time of a call among many that are queued back to back."""

    def many() -> None:
        for _ in range(count):
            call()
        finish()

    return median_us(many, lambda: None, 5) / 1e3 / count


def routes(given: argparse.Namespace) -> None:
    """torch.compile or tenon.torch.compile, against the same model by way of ONNX."""
    import torch

    import tenon.torch

    module, inputs, settings = bert().to(given.device), tensors(given), options(given)
    with torch.no_grad():
        expected = module(*inputs).cpu().numpy()
        if given.ahead:
            compiled = tenon.torch.compile(module, inputs, dynamic_shapes=False, **settings)
        else:
            compiled = torch.compile(module, backend="tenon", options=settings)
        error = relative_error(compiled(*inputs).cpu().numpy(), expected)
        engine = built(given)
        ours, theirs = queued_ms(lambda: compiled(*inputs)), queued_ms(lambda: engine.run(inputs))
    print(
        f"routes, batch {given.batch}: {'tenon.torch.compile' if given.ahead else 'torch.compile'} "
        f"{ours:.3f} ms, ONNX {theirs:.3f} ms: {ours / theirs:.2f} times; error {error:.1e}"
    )


def streams(given: argparse.Namespace) -> None:
    import torch

    engine, inputs = built(given), tensors(given)
    [(name, expected)] = engine.run(inputs).items()
    lanes = [
        (engine.context(), torch.cuda.Stream(), {name: torch.empty_like(expected)})
        for _ in range(4)
    ]
    torch.cuda.synchronize()

    def rate(count: int) -> float:
        def each() -> None:
            for context, stream, out in lanes[:count]:
                with torch.cuda.stream(stream):
                    context.run(inputs, out=out)

        return 1e3 * count / queued_ms(each)

    one, weights = rate(1), lanes[0][0].statistics["weight_bytes"]
    four, after = rate(4), lanes[3][0].statistics
    same = all(torch.equal(out[name], expected) for _, _, out in lanes)
    print(
        f"streams: one {one:.0f}/s, four {four:.0f}/s: {four / one:.2f} times; the same bits: "
        f"{same}; weights {weights / 1e6:.0f} MB then {after['weight_bytes'] / 1e6:.0f} MB, and "
        f"{after['context_bytes'] / 1e6:.1f} MB a context"
    )


def refit(given: argparse.Namespace) -> None:
    import onnx

    engine, inputs = built(given), tokens(given.batch, 128)
    context, model = engine.context(), onnx.load(given.folder / "bert.onnx")
    [before] = context.run(inputs).values()
    weights = {}
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            weights[tensor.name] = onnx.numpy_helper.to_array(tensor) * np.float32(1.02)
            tensor.raw_data = weights[tensor.name].tobytes()
    compiled, start, busy = context.statistics["compiler_calls"], time.time(), time.process_time()
    engine.refit(weights)
    seconds, busy = time.time() - start, time.process_time() - busy
    [after] = context.run(inputs).values()
    [expected] = tenon.compile(model, **options(given, given.batch)).run(inputs).values()
    print(
        f"refit: {seconds:.2f} s ({busy:.2f} s of CPU) for "
        f"{sum(x.nbytes for x in weights.values()) / 1e6:.0f} MB, "
        f"{context.statistics['compiler_calls'] - compiled} compiler calls; from a fresh build "
        f"{relative_error(after, expected):.1e}, and {relative_error(before, expected):.1e} before"
    )


def seal(given: argparse.Namespace) -> None:
    """Builds as a machine with no GPU would."""
    os.environ["TENON_CUDA_DRIVER"] = "none"
    most = dict.fromkeys(NAMES, MOST)
    engine = tenon.compile(
        given.folder / "bert.onnx", seal=True, max_shapes=most, arch=given.arch, **options(given)
    )
    engine.save(given.folder / "sealed.tenon")


def sealed(given: argparse.Namespace) -> None:
    """Serves requests of random sizes with NVRTC, the C compiler and the disk cache hidden."""
    checked = [(1, 1), (3, 77), MOST]
    if os.environ.get("TENON_NVRTC") != "none":
        hidden = {"TENON_NVRTC": "none", "CC": "/nonexistent", "TENON_CACHE": ""}
        command = [sys.executable, __file__, str(given.folder), "sealed"]
        subprocess.run(command, env=os.environ | hidden, check=True)
        engine = built(given)
        with np.load(given.folder / "sealed.npz") as found:
            pairs = zip(found.values(), checked, strict=True)
            errors = [relative_error(y, *engine.run(tokens(*size)).values()) for y, size in pairs]
        print(f"sealed: at most {max(errors):.1e} from the unsealed engine")
        return
    start = time.time()
    engine = tenon.load(given.folder / "sealed.tenon", device="cuda")
    context, loaded = engine.context(), time.time() - start
    context.run(tokens(1, 1))
    before, random, times = context.statistics, np.random.default_rng(0), []
    for _ in range(10000):
        inputs, start = tokens(*(int(random.integers(most)) + 1 for most in MOST)), time.time()
        context.run(inputs)
        times.append(1e3 * (time.time() - start))
    counts = {key: context.statistics[key] - before[key] for key in ("allocations", "variants")}
    worst, greatest = engine.scratch_size / 1e6, context.scratch_size(tokens(*MOST)) / 1e6
    counts["compiler_calls"] = context.statistics["compiler_calls"]
    print(
        f"sealed: loaded in {loaded:.1f} s; over 10,000 requests {json.dumps(counts)}, median "
        f"{np.median(times):.2f} ms, p99 {np.percentile(times, 99):.2f} ms; scratch "
        f"{worst:.0f} MB at worst, and {greatest:.0f} MB at the greatest size"
    )
    outputs = [y for size in checked for y in context.run(tokens(*size)).values()]
    np.savez(given.folder / "sealed.npz", *outputs)
    try:
        context.run(tokens(1, MOST[1] + 1))
    except tenon.InvalidArgument as error:
        print(f"sealed: {error}")


def main() -> None:
    parts = {f.__name__: f for f in (export, build, calls, routes, streams, refit, seal, sealed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the model and its engines")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--device", default="cuda", help="streams, seal and sealed need cuda")
    parser.add_argument("--arch", nargs="+", default=["sm_90"], help="for seal, which runs alone")
    parser.add_argument("--batch", type=int, default=1, help="of sequences of 128 tokens")
    parser.add_argument("--ahead", action="store_true", help="routes times tenon.torch.compile")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        parts[name](given)


if __name__ == "__main__":
    main()
