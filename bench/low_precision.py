"""Time quantised models beside their fp16 forms on a GPU, and measure FP8's error.

  fp8       8 linear layers of 4096 x 4096 with norms and GELU, at 4096 rows
  int8      ResNet-50 at batch 32, as ONNX Runtime quantises it
  int4      4096 x 11008 matmuls whose weights are not in cache, by rows and block size;
            and a decoder's feed-forward blocks of them
  weights   the same matmuls in one engine for any rows, for each form of quantised weights
  decoder   four layers of a 4-bit language model in one engine for any size: steps and a prompt
  attention one layer of 24 heads over 4096 tokens in FP8, with its softmax and without
  detector, efficientnet, bert
            those workloads, as `tenon quantize` and ONNX Runtime quantise them
  accuracy  one FP8 matmul against float64 on the same codes, by depth; and FP8 attention
  sampler   a cold build of the FP8 planner unrolled to 20,000 nodes

Models and engines stay in --work, and are made only if they are not there.
Exit status: 0 every error is within its bound; 1 one is not.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import common
import quantized_models as models
from common import Array

Row = tuple[str, str, bool]  # what, measured, whether it is right


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device = ["--device", options.device]

    def tenon(self, *words: object) -> subprocess.CompletedProcess[str]:
        command = [self.options.tenon, str(words[0]), *self.device, *map(str, words[1:])]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        return result

    def model(self, name: str, write: Callable[[Path], None]) -> Path:
        path: Path = self.options.work / f"{name}.onnx"
        if not path.exists():
            write(path.with_suffix(".partial.onnx"))
            path.with_suffix(".partial.onnx").rename(path)
        return path

    def engine(self, model: Path, *flags: str) -> Path:
        engine = model.with_suffix(".tenon")
        if not engine.exists() and self.options.stop_after != "models":
            log = self.tenon("build", model, "-o", engine, "--verbose", *flags).stderr
            model.with_suffix(".log").write_text(log)
        return engine

    def time(self, engine: Path, *flags: str) -> dict[str, Any]:
        report = engine.with_suffix(".json")
        self.tenon(
            "bench",
            engine,
            "--duration",
            self.options.duration,
            "--profile",
            "--json",
            report,
            *flags,
        )
        figures: dict[str, Any] = json.loads(report.read_text())
        return figures

    def compare(
        self, what: str, pair: Sequence[Path], inputs: dict[str, Array], bound: float, *flags: str
    ) -> Iterator[Row]:
        """The first model beside the second, both built for fp16."""
        engines = [self.engine(model, "--precision", "fp16", *flags) for model in pair]
        if self.options.stop_after:
            return
        sizes = [f"--shape={name}:{'x'.join(map(str, x.shape))}" for name, x in inputs.items()]
        low, wide = (self.time(engine, *sizes) for engine in engines)
        outputs = [common.run_engine(self.options.tenon, e, inputs, self.device) for e in engines]
        error = common.relative_error(*(next(iter(arrays.values())) for arrays in outputs))
        share = low["weight_bytes"] / max(wide["weight_bytes"], 1)
        memory = f" {share:.2f} of its weight memory," if wide["weight_bytes"] else ""
        measured = (
            f"{wide['median_ms'] / low['median_ms']:.2f} times fp16"
            f" ({low['median_ms']:.4f} and {wide['median_ms']:.4f} ms),"
            f"{memory} {error:.1e} from its output"
        )
        yield what, measured, error <= bound


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def fp8(b: Bench) -> Iterator[Row]:
    names = {"stack_fp8": True, "stack": False}
    pair = [b.model(name, partial(models.write_stack, fp8=low)) for name, low in names.items()]
    yield from b.compare("FP8 stack", pair, {"x0": normal(4096, 4096)}, 0.1)


def int8(b: Bench) -> Iterator[Row]:
    wide = b.model("resnet", models.write_resnet)
    samples = [{"x0": normal(4, 3, 224, 224)}]
    low = b.model(
        "resnet_int8",
        partial(models.quantize_by_onnxruntime, wide, samples=samples, per_channel=True),
    )
    inputs = {"x0": normal(32, 3, 224, 224)}
    yield from b.compare("INT8 ResNet-50", [low, wide], inputs, 0.2, "--shape", "x0:32x3x224x224")


def int4(b: Bench) -> Iterator[Row]:
    for rows, block in [(1, 128), (1, 32), (8, 128), (16, 128), (64, 128), (512, 128), (4096, 128)]:
        count = 6 if rows <= 64 else 1
        write = partial(models.write_matmuls, rows=rows, block=block, count=count)
        pair = [b.model(f"matmul_{rows}_{block}_{n}", partial(write, bits=n)) for n in (4, 16)]
        inputs = {f"x{i}": normal(rows, 4096).astype(np.float16) for i in range(count)}
        yield from b.compare(
            f"{count} 4-bit matmuls, {rows} rows, blocks of {block}", pair, inputs, 2e-3
        )
    write = partial(models.write_gated_blocks, block=32)
    pair = [b.model(f"gated_{n}", partial(write, bits=n)) for n in (4, 16)]
    inputs = {"x0": normal(1, 4096).astype(np.float16)}
    yield from b.compare("3 gated 4-bit blocks, 1 row, blocks of 32", pair, inputs, 2e-3)


def packed_error(b: Bench, form: str, engine: Path, rows: int) -> float:
    """The first matmul's distance from the plain one that its weights stand for."""
    model = b.model(f"one_{form}", partial(models.write_packed, form=form, count=1))
    inputs = {f"x{i}": normal(rows, 4096).astype(np.float16) for i in range(6)}
    found = common.run_engine(b.options.tenon, engine, inputs, b.device)
    plain = common.run_engine(
        b.options.tenon, model, {"x0": inputs["x0"]}, [*b.device, "--no-optimize"]
    )
    return common.relative_error(*(next(iter(arrays.values())) for arrays in (found, plain)))


def weights(b: Bench) -> Iterator[Row]:
    engines = {
        form: b.engine(b.model(f"packed_{form}", partial(models.write_packed, form=form)))
        for form in ["fp16", *models.PACKED_FORMS]
    }
    if b.options.stop_after:
        return
    sizes = [1, 16, 64, 512, 4096]
    shapes = [[f"--shape=x{i}:{rows}x4096" for i in range(6)] for rows in sizes]
    wide, *others = ([b.time(engine, *flags) for flags in shapes] for engine in engines.values())
    for form, low in zip(models.PACKED_FORMS, others, strict=True):
        gains = [f"{w['median_ms'] / q['median_ms']:.2f}" for w, q in zip(wide, low, strict=True)]
        share = low[0]["weight_bytes"] / wide[0]["weight_bytes"]
        error = packed_error(b, form, engines[form], 16)
        measured = f"{', '.join(gains)} times fp16, {share:.2f} of its weight memory"
        measured += f", {error:.1e} from the unoptimised model"
        yield f"{form} weights at {sizes} rows", measured, error <= 2e-3


def decoder(b: Bench) -> Iterator[Row]:
    pair = [b.model(f"decoder_{n}", partial(models.write_decoder, bits=n)) for n in (4, 16)]
    for batch, tokens, past in [(1, 1, 256), (1, 1, 8192), (16, 1, 512), (1, 512, 1)]:
        inputs = {"x0": normal(batch, tokens, 2048), "x1": normal(batch, past + tokens)}
        inputs |= {f"x{i}": normal(batch, 8, past, 64) for i in range(2, 10)}
        inputs = {name: x.astype(np.float16) for name, x in inputs.items()}
        what = f"4-bit decoder, {batch} x {tokens} tokens after {past}"
        yield from b.compare(what, pair, inputs, 2e-2)


def attention_model(b: Bench, shape: Sequence[int], fp8: str) -> Path:
    write = partial(models.write_attention, fp8=fp8, shape=shape)
    return b.model(f"attention_{shape[1]}_{fp8}", write)


def attention(b: Bench) -> Iterator[Row]:
    shape = (1, 24, 4096, 128)
    inputs = {f"x{i}": x for i, x in enumerate(normal(3, *shape))}
    for fp8 in ("operands", "softmax"):
        pair = [attention_model(b, shape, kind) for kind in (fp8, "nothing")]
        yield from b.compare(f"attention with FP8 {fp8}", pair, inputs, 0.1)


def quantize(b: Bench, way: str, source: Path, sample: dict[str, Array], path: Path) -> None:
    if way in ("int8", "fp8"):
        np.savez(path.with_suffix(".npz"), allow_pickle=False, **sample)
        calibration = ["--calibrate", path.with_suffix(".npz"), "--device", "cpu"]
        b.tenon("quantize", source, "--to", way, "-o", path, *calibration)
    elif way == "dynamic":
        models.quantize_dynamically(source, path)
    else:
        kinds = ["MatMul"] if way == "matmuls" else None
        models.quantize_by_onnxruntime(
            source, path, [sample], per_channel=True, op_types_to_quantize=kinds
        )


def whole_model(b: Bench, workload: str, ways: Sequence[str]) -> Iterator[Row]:
    """With seeded weights, quantising may cost much. The bound follows what it costs on the CPU."""
    import workloads

    names = workloads.INPUTS[workload.split("_")[0]]
    inputs = dict(zip(names, (x.numpy() for x in workloads.WORKLOADS[workload]()[1]), strict=True))
    sample = {name: x[:2] for name, x in inputs.items()}
    shapes = [f"--shape={name}:{'x'.join(map(str, x.shape))}" for name, x in inputs.items()]
    wide = b.model(workload, partial(workloads.export, workload, dynamo=False))

    def on_the_cpu(model: Path) -> Array:
        kept = model.with_suffix(".npy")
        if not kept.exists():
            outputs = common.run_engine(b.options.tenon, model, sample, ["--device", "cpu"])
            np.save(kept, next(iter(outputs.values())))
        return np.asarray(np.load(kept))

    for way in ways:
        low = b.model(f"{workload}_{way}", partial(quantize, b, way, wide, sample))
        bound = 1.5 * common.relative_error(on_the_cpu(low), on_the_cpu(wide)) + 0.01
        yield from b.compare(f"{workload}, {way}", [low, wide], inputs, bound, *shapes)


def detector(b: Bench) -> Iterator[Row]:
    return whole_model(b, "detector_8", ["int8", "everything"])


def efficientnet(b: Bench) -> Iterator[Row]:
    return whole_model(b, "efficientnet_8", ["int8", "everything"])


def bert(b: Bench) -> Iterator[Row]:
    return whole_model(b, "bert_32x128", ["fp8", "int8", "matmuls", "dynamic"])


def rounded(x: Array, limit: float) -> Array:
    scale = np.float32(limit / models.FP8_MAX)
    codes = np.clip(x / scale, -models.FP8_MAX, models.FP8_MAX).astype(ml_dtypes.float8_e4m3fn)
    return np.asarray(codes.astype(np.float64) * float(scale))


def attention_accuracy(b: Bench) -> Iterator[Row]:
    shape = (1, 2, 4096, 128)
    inputs = {f"x{i}": x for i, x in enumerate(normal(3, *shape))}
    q, k, v = (rounded(x[0, 0], models.ATTENTION_LIMIT) for x in inputs.values())
    powers = np.exp(q[:256] @ k.T * shape[3] ** -0.5)
    shares = powers / powers.sum(1, keepdims=True)
    for fp8, weights, bound in [("operands", shares, 5e-3), ("softmax", rounded(shares, 1), 4e-2)]:
        engine = b.engine(attention_model(b, shape, fp8), "--precision", "fp16")
        if b.options.stop_after:
            continue
        (found,) = common.run_engine(b.options.tenon, engine, inputs, b.device).values()
        error = common.relative_error(found[0, 0, :256], weights @ v)
        yield f"attention with FP8 {fp8}", f"{error:.1e} from float64", error <= bound


def accuracy(b: Bench) -> Iterator[Row]:
    limit = 7.0
    yield from attention_accuracy(b)
    for depth in (1024, 4096, 16384):
        weights, x = normal(depth, 2048), normal(2048, depth)
        write = partial(models.write_fp8_matmul, rows=len(x), weights=weights, limit=limit)
        engine = b.engine(b.model(f"fp8_matmul_{depth}", write))
        for kind, given in [] if b.options.stop_after else [("normal", x), ("positive", np.abs(x))]:
            (found,) = common.run_engine(b.options.tenon, engine, {"x0": given}, b.device).values()
            error = common.relative_error(
                found[:64], rounded(given[:64], limit) @ rounded(weights, limit)
            )
            yield (
                f"FP8 matmul, depth {depth}, {kind} inputs",
                f"{error:.1e} from float64",
                error <= 5e-3,
            )


def sampler(b: Bench) -> Iterator[Row]:
    model = b.model("sampler", models.write_sampler)
    if b.options.stop_after:
        return
    start = time.monotonic()
    log = b.tenon("build", model, "-o", model.with_suffix(".tenon"), "--cache=", "--verbose").stderr
    seconds = time.monotonic() - start
    model.with_suffix(".log").write_text(log)
    kinds = re.search(r"\d+ steps (of|in) \d+ \w+", log)
    weights = b.time(model.with_suffix(".tenon"))["weight_bytes"]
    details = f"{kinds[0]}, " if kinds else ""
    yield (
        "20,000-node sampler",
        f"built in {seconds:.1f} s: {details}{weights} bytes of weights",
        True,
    )


PARTS = {
    part.__name__: part
    for part in (
        fp8,
        int8,
        int4,
        weights,
        decoder,
        attention,
        detector,
        efficientnet,
        bert,
        accuracy,
        sampler,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    common.add_tenon_option(parser)
    parser.add_argument("--work", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--duration", type=float, default=1, help="seconds for each timing")
    parser.add_argument("--stop-after", choices=["models", "engines"], help="time nothing")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    options.work.mkdir(parents=True, exist_ok=True)
    right = True
    for name in options.parts or PARTS:
        for what, measured, within in PARTS[name](Bench(options)):
            print(f"{what}: {measured}{'' if within else ', WRONG'}", flush=True)
            right &= within
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
