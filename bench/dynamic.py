"""Times loops and data-dependent shapes beside PyTorch eager, and how a loop's time grows.

Each figure is the median of the device's own clock around whole calls, with inputs resident.
"""

import argparse
import fnmatch
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from common import Array, host_median_ms, markdown_row, relative_error
from worker import device_median_ms

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))

import tenon  # noqa: E402


@dataclass
class Workload:
    model: onnx.ModelProto
    inputs: dict[str, Array]
    weights: dict[str, Array]
    peer: Callable[..., Tensor]  # takes the inputs and then the weights
    answer: Callable[..., Tensor] | None = None  # if the peer computes something else


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>\n' + text)


def normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def bags(rows: int) -> tuple[dict[str, Array], Array]:
    random = np.random.default_rng(0)
    sizes = random.integers(1, 64, 4096)
    inputs = {"indices": random.integers(1, rows, sizes.sum()), "offsets": sizes.cumsum() - sizes}
    return inputs, np.resize(normal(1_000_003), (rows, 128))  # quick, and no two rows are alike


def pytorch_bag(indices: Tensor, offsets: Tensor, table: Tensor) -> Tensor:
    return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum")


def embedding_bag(case: str, rows: int) -> Workload:
    """One of the tests' exports, with a table of the benchmark's size."""
    model = onnx.load(ROOT / "tests" / "cases" / "core" / case / "model.onnx")

    def widen(graph: onnx.GraphProto) -> None:
        del graph.value_info[:]
        for tensor in graph.initializer:
            if tensor.dims == [1, 8]:  # an empty bag's row
                tensor.CopyFrom(numpy_helper.from_array(np.zeros((1, 128), "f"), tensor.name))
        for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
            widen(attribute.g)

    widen(model.graph)
    model.graph.initializer.remove(next(t for t in model.graph.initializer if t.dims == [50, 8]))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    inputs, table = bags(rows)
    return Workload(model, inputs, {"bag.weight": table}, pytorch_bag)


RAGGED_SQUARES = """g (int64[N] indices, int64[B] offsets, float[N, 1] scales)
    => (float[B, 128] y)
    <int64[1] zero = {0}, int64[1] one = {1}> {
    total = Shape(indices)
    cuts = Concat<axis = 0>(offsets, total)
    bags = Size(offsets)
    y = Loop(bags, "") <body = bag (int64 i, bool go) => (bool more, float[128] sum) {
        more = Identity(go)
        place = Reshape(i, one)
        next = Add(place, one)
        start = Gather(cuts, place)
        end = Gather(cuts, next)
        own = Slice(indices, start, end, zero)
        weights = Slice(scales, start, end, zero)
        rows = Gather(table, own)
        squares = Mul(rows, rows)
        weighted = Mul(squares, weights)
        sum = ReduceSum<keepdims = 0>(weighted, zero)
    }>
}"""


def ragged_squares(rows: int) -> Workload:
    """The peer is PyTorch's plain sum of the same rows, which is less work."""
    inputs, table = bags(rows)
    inputs["scales"] = normal(len(inputs["indices"]), 1)

    def answer(indices: Tensor, offsets: Tensor, scales: Tensor, table: Tensor) -> Tensor:
        places = torch.arange(len(indices), device=indices.device)
        return pytorch_bag(places, offsets, table[indices].square() * scales)

    def peer(indices: Tensor, offsets: Tensor, _: Tensor, table: Tensor) -> Tensor:
        return pytorch_bag(indices, offsets, table)

    return Workload(parse(RAGGED_SQUARES), inputs, {"table": table}, peer, answer)


def nonzero(rows: int, columns: int) -> Workload:
    model = parse("g (float[R, C] x) => (int64[N, 2] y) { t = NonZero(x) y = Transpose(t) }")
    return Workload(model, {"x": np.maximum(normal(rows, columns), 0)}, {}, torch.nonzero)


SUPPRESSION = """g (float[N, 4] boxes, float[N] scores) => (int64[K] y)
    <int64[1] one = {0}, int64[2] two = {0, 1}, int64[1] all = {9223372036854775807},
     float[1] overlap = {0.5}, int64 last = {2}> {
    b = Unsqueeze(boxes, one)
    s = Unsqueeze(scores, two)
    taken = NonMaxSuppression(b, s, all, overlap)
    y = Gather<axis = 1>(taken, last)
}"""


def suppression(count: int) -> Workload:
    from torchvision.ops import nms

    random = np.random.default_rng(0)
    corners = 1000 * random.random((count, 2), np.float32)
    boxes = np.hstack([corners, corners + 20 + 180 * random.random((count, 2), np.float32)])
    inputs = {"boxes": boxes, "scores": (random.permutation(count) / count).astype(np.float32)}
    return Workload(parse(SUPPRESSION), inputs, {}, partial(nms, iou_threshold=0.5))


def lstm(steps: int, batch: int, width: int) -> Workload:
    model = parse(f"""g (float[T, B, {width}] x) => (float[T, B, {width}] y)
        <int64[1] one = {{1}}> {{
        all = LSTM<hidden_size = {width}>(x, w, r)
        y = Squeeze(all, one)
    }}""")
    module = torch.nn.LSTM(width, width, bias=False)

    def in_onnx_order(weight: Tensor) -> Array:
        return weight.detach().reshape(4, width, width)[[0, 3, 1, 2]].reshape(1, -1, width).numpy()

    def peer(x: Tensor, *_: Tensor) -> Tensor:
        if module.weight_ih_l0.device != x.device:
            module.to(x.device)
        output: Tensor = module(x)[0]
        return output

    weights = {"w": in_onnx_order(module.weight_ih_l0), "r": in_onnx_order(module.weight_hh_l0)}
    return Workload(model, {"x": normal(steps, batch, width)}, weights, peer)


def workloads(rows: int) -> dict[str, Callable[[], Workload]]:
    return {
        "embedding_bag_torchscript": partial(embedding_bag, "embedding_bag_ts_sum", rows),
        "embedding_bag_dynamo": partial(embedding_bag, "embedding_bag_dynamo", rows),
        "ragged_squares": partial(ragged_squares, rows),
        "nonzero_100x64": partial(nonzero, 100, 64),
        "nonzero_4096x4096": partial(nonzero, 4096, 4096),
        "nms_10000": partial(suppression, 10_000),
        "lstm_100x16x256": partial(lstm, 100, 16, 256),
    }


def build(work: Workload, path: Path, device: str, dynamic: bool) -> Any:
    if not path.exists():
        for name, array in work.weights.items():
            work.model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(work.model, path)
    shapes = None if dynamic else {name: array.shape for name, array in work.inputs.items()}
    return tenon.compile(path, device=device, shapes=shapes)


def compare(work: Workload, engine: Any, device: str) -> list[str]:
    tensors = [torch.from_numpy(a).to(device) for a in (work.inputs | work.weights).values()]
    expected = (work.answer or work.peer)(*tensors).cpu().numpy()
    context = engine.context()
    (output,) = context.run(work.inputs).values()
    ours = statistics.median(context.time(work.inputs, 300 if device == "cuda" else 10))
    theirs = (device_median_ms if device == "cuda" else host_median_ms)(lambda: work.peer(*tensors))
    figures = f"{ours:.4f}", f"{theirs:.4f}", f"{theirs / ours:.2f}"
    error = relative_error(output, expected)
    return [*figures, str(context.statistics["launches"]), f"{error:.1e}"]


APPENDING = """g (int64 n, float[4] x) => (float[N, 4] scanned, float[M] joined)
    <int64 last = {-1}> {
    start = SequenceConstruct(x)
    list, scanned = Loop(n, "", start) <body = b (int64 i, bool go, seq(float[4]) s)
        => (bool more, seq(float[4]) t, float[4] v) {
        more = Identity(go)
        u = SequenceAt(s, last)
        v = Cos(u)
        t = SequenceInsert(s, v)
    }>
    joined = ConcatFromSequence<axis = 0>(list)
}"""


def growth(device: str) -> str:
    context = tenon.compile(parse(APPENDING), device=device).context()
    short, long = (
        statistics.median(context.time({"n": np.array(n), "x": normal(4)}, 3))
        for n in (10_000, 100_000)
    )
    return f"10,000 appends: {short:.1f} ms; 100,000: {long:.1f} ms, or {long / short:.1f} times"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="workloads, as patterns, or growth")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dynamic", action="store_true", help="do not specialise for the sizes")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the embedding table")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep the models there, for reuse")
    parser.add_argument("--build-only", action="store_true", help="time nothing")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False

    def wanted(name: str) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in options.names)

    print(markdown_row(["workload", "Tenon ms", "PyTorch ms", "ratio", "launches", "error"]))
    with tempfile.TemporaryDirectory() as temporary:
        for name, make in workloads(options.rows).items():
            if not wanted(name):
                continue
            work = make()
            path = Path(options.work or temporary) / f"{name}-{options.rows}.onnx"
            path.parent.mkdir(parents=True, exist_ok=True)
            engine = build(work, path, options.device, options.dynamic)
            if not options.build_only:
                print(markdown_row([name, *compare(work, engine, options.device)]), flush=True)
    if wanted("growth") and not options.build_only:
        print(growth(options.device))


if __name__ == "__main__":
    main()
