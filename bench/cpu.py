"""Time Tenon's cpu device beside ONNX Runtime, in turn and in one run.

    speed    whole inferences, at each count of threads; embedding_bag's peer is PyTorch
    calls    a model of ten small nodes, through Python and the C API
    startup  BERT-base: a cold build, a cached load, and peak memory

Models are written to FOLDER unless they are there. The tenon package must be importable.
Exit status: 0 the outputs agree; 1 they do not; 2 bad usage.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import common
from large_build import measure

HERE = Path(__file__).resolve().parent
DENSE = ["bert_1x128", "deberta_1x128", "resnet50_1", "vit_1", "mobilenet_1"]
OTHERS = ["embedding_bag", "minilm_int8", "lstm_1x128", "lstm_16x128", "group_norm_1"]

Call = Callable[[], Any]


def model_path(folder: Path, name: str) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # In a process of its own, which takes PyTorch's threads and memory away with it.
        script = "import sys, pathlib, cpu_models; cpu_models.write(pathlib.Path(sys.argv[1]))"
        subprocess.run([sys.executable, "-Wignore", "-c", script, path], check=True, cwd=HERE)
    return path


def inputs_of(model: Path) -> dict[str, common.Array]:
    with np.load(model.with_suffix(".npz")) as arrays:
        return dict(arrays)


def tenon_call(model: Path, threads: int, dynamic: bool = False) -> Call:
    import tenon

    inputs = inputs_of(model)
    shapes = None if dynamic else {name: x.shape for name, x in inputs.items()}
    engine = tenon.compile(model, device="cpu", threads=threads, shapes=shapes)
    return lambda: engine.run(inputs)


def peer_call(model: Path, threads: int, dynamic: bool = False) -> Call:
    inputs = inputs_of(model)
    if model.stem == "embedding_bag":
        import torch

        torch.set_num_threads(threads)
        table = max(onnx.load(model).graph.initializer, key=lambda x: math.prod(x.dims))
        weights = torch.tensor(onnx.numpy_helper.to_array(table))
        indices, offsets = map(torch.from_numpy, inputs.values())
        return lambda: [torch.nn.functional.embedding_bag(indices, weights, offsets, mode="sum")]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    for port in [] if dynamic else onnx.load(model).graph.input:
        for dim, size in zip(port.type.tensor_type.shape.dim, inputs[port.name].shape, strict=True):
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, size)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def time_in_turn(
    calls: list[Call], options: argparse.Namespace, threads: int, repeats: int = 1
) -> list[float]:
    """The median seconds of each call. A turn is at least one call, and about 0.1 s."""
    clock = time.thread_time if options.processor_time and threads == 1 else time.perf_counter
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(options.rounds):
        for call, own in zip(calls, times, strict=True):
            if threads > 1:
                time.sleep(0.1)  # for the other side's threads to stop spinning
            turn: list[float] = []
            while sum(turn) < 0.1:
                start = clock()
                for _ in range(repeats):
                    call()
                turn.append(clock() - start)
            own.append(statistics.median(turn) / repeats)
    return [statistics.median(own) for own in times]


def run_c(source: str, flags: list[str], arguments: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="tenon-bench-") as scratch:
        program = Path(scratch) / "program"
        subprocess.run(["cc", "-O3", HERE / source, "-o", program, *flags], check=True)
        return [float(word) for word in subprocess.check_output([program, *arguments]).split()]


def core_peak() -> float:
    """One core's FLOP/s in multiply-adds just now: a shared host's speed drifts."""
    return 1e9 * run_c("fma_peak.c", ["-march=native", "-ffp-contract=fast"], [])[0]


def operations(model: Path, options: argparse.Namespace) -> float:
    """In the model's products as it defines them, whatever Winograd's method saves."""
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        shapes = [f"--shape={k}:{'x'.join(map(str, x.shape))}" for k, x in inputs_of(model).items()]
        command = [options.tenon, "bench", str(model), "--device=cpu", *shapes, "--runs=1"]
        command += ["--inputs", str(model.with_suffix(".npz")), "--profile", "--json", report.name]
        subprocess.run(command, check=True, capture_output=True)
        steps = json.loads(Path(report.name).read_text())["steps"]
    return sum(step["operations"] for step in steps)


def error_bound(model: Path, expected: common.Array) -> float:
    """Once one activation rounds to another code, all that follow differ by quantisation's noise.

    So a quantised model's bound is the peer's own distance from the model in float32. That
    catches only gross faults: see agrees_given_codes.
    """
    unquantised = model.with_suffix(".float32.npy")
    if not unquantised.exists():
        return common.FLOAT32_BOUND
    return common.relative_error(np.load(unquantised), expected)


def agrees_given_codes(model: Path, dynamic: bool) -> bool:
    """The strict check of a quantised model: each layer reads the codes that the peer's read.

    The output is then held to float32's bound, and Tenon's own codes to rare steps of one.
    """
    import onnxruntime

    import tenon

    proto, inputs = onnx.load(model), inputs_of(model)
    graph, declare = proto.graph, onnx.helper.make_tensor_value_info
    codes = [node.output[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    graph.output.extend(declare(name, onnx.TensorProto.UINT8, None) for name in codes)
    output = graph.output[0].name
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    expected = dict(zip([output, *codes], session.run([output, *codes], inputs), strict=True))
    for node in graph.node:
        node.input[:] = [f"{name}.given" if name in codes else name for name in node.input]
    for name in codes:
        graph.input.append(declare(f"{name}.given", onnx.TensorProto.UINT8, expected[name].shape))
        inputs[f"{name}.given"] = expected[name]
    shapes = None if dynamic else {name: x.shape for name, x in inputs.items()}
    found = tenon.compile(proto.SerializeToString(), device="cpu", shapes=shapes).run(inputs)
    steps = np.concatenate([abs(found[k].astype(int) - expected[k]).ravel() for k in codes])
    error = common.relative_error(found[output], expected[output])
    print(
        f"\nGiven the peer's codes, {model.stem}'s error is {error:.1e}, and "
        f"{np.count_nonzero(steps)} of its {steps.size} codes differ, by at most {steps.max()}."
    )
    return bool(max(error, steps.mean()) <= common.FLOAT32_BOUND and steps.max() <= 1)


def speed(options: argparse.Namespace) -> bool:
    heads = ["model", "threads", "Tenon, ms", "peer, ms", "speed-up", "of the peak", "error"]
    print(common.markdown_table(heads, []), flush=True)
    right = True
    ratios: dict[int, list[float]] = {threads: [] for threads in options.threads}
    for name in options.models or DENSE + OTHERS:
        model = model_path(options.folder, name)
        work = operations(model, options) if name in DENSE else 0
        for threads in options.threads:
            calls = [side(model, threads, options.dynamic) for side in (tenon_call, peer_call)]
            expected = np.asarray(calls[1]()[0])
            bound, exact = error_bound(model, expected), model.with_suffix(".exact.npy")
            if exact.exists():  # only the peer rounds its activations to 8 bits
                peer_error = common.relative_error(expected, np.load(exact))
                expected, bound = np.load(exact), peer_error
            error = common.relative_error(next(iter(calls[0]().values())), expected)
            right &= error <= bound
            peak = core_peak() if work else 0
            ours, theirs = time_in_turn(calls, options, threads)
            share = "-"
            if work:
                ratios[threads].append(theirs / ours)
                peak = max(peak, core_peak()) * threads
                share = f"{work / ours / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
            figures = [f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}"]
            row = [name, str(threads), *figures, share, f"{error:.1e}"]
            if exact.exists():
                row[-1] += f"; the peer's is {peer_error:.1e}"
            print(common.markdown_row(row), flush=True)
    for threads, own in ratios.items():
        if len(own) == len(DENSE):
            mean = statistics.geometric_mean(own)
            print(f"\nWith {threads}, the five dense models' geometric mean is {mean:.2f}.")
    if "minilm_int8" in (options.models or OTHERS):
        right &= agrees_given_codes(model_path(options.folder, "minilm_int8"), options.dynamic)
    return right


def calls(options: argparse.Namespace) -> bool:
    model = model_path(options.folder, "ten_nodes")
    pair = [tenon_call(model, 1), peer_call(model, 1)]
    times = {"Python": time_in_turn(pair, options, 1, repeats=200)}
    if options.onnxruntime:
        build, prefix = Path(options.tenon).resolve().parent, options.onnxruntime.resolve()
        header = next((prefix / "include").rglob("onnxruntime_c_api.h"))
        flags = [f"-I{HERE.parent / 'include'}", f"-I{header.parent}"]
        for folder, library in [(build, "tenon"), (prefix / "lib", "onnxruntime")]:
            flags += [f"-L{folder}", f"-Wl,-rpath,{folder}", f"-l{library}"]
        times["C"] = run_c("small_calls.c", flags, [str(model)])
    rows = [
        [way, f"{ours * 1e6:.2f}", f"{theirs * 1e6:.2f}", f"{theirs / ours:.2f}"]
        for way, (ours, theirs) in times.items()
    ]
    print(common.markdown_table(["through", "Tenon, us", "ONNX Runtime, us", "speed-up"], rows))
    return common.relative_error(pair[0]()["output"], pair[1]()[0]) <= common.FLOAT32_BOUND


# Opens a model, prints how long that took by the clock and in processor time, and runs it.
OPENING = """
import os, sys, time, numpy, {0}
inputs, path, threads = dict(numpy.load(sys.argv[1])), sys.argv[2], int(sys.argv[3])
start = time.perf_counter(), time.process_time()
{1}
print(time.perf_counter() - start[0], time.process_time() - start[1], file=open(sys.argv[4], "w"))
{2}
"""
TENON_LOAD = ("tenon", "e = tenon.load(path, threads=threads)", "e.run(inputs)")
TENON_COMPILE = ("tenon", "e = tenon.compile(path, device='cpu', threads=threads)", "e.run(inputs)")
PEER_SESSION = (
    "onnxruntime as o",
    "s = o.SessionOptions(); s.intra_op_num_threads = threads; e = o.InferenceSession(path, s)",
    "e.run(None, inputs)",
)


def startup(options: argparse.Namespace) -> bool:
    model, threads = model_path(options.folder, "bert_1x128"), str(options.threads[-1])
    with tempfile.TemporaryDirectory(prefix="tenon-bench-") as scratch:
        os.environ["TENON_CACHE"] = f"{scratch}/cache"
        engine, said = Path(scratch) / "bert.tenon", Path(scratch) / "seconds"
        build = [options.tenon, "build", str(model), "-o", str(engine), "--device=cpu"]
        figures = {"cold `tenon build`": [measure([*build, "--threads", threads])]}
        for _ in range(min(options.rounds, 5)):
            for what, lines, path in [
                ("cached `tenon.load`", TENON_LOAD, engine),
                ("cached `tenon.compile`", TENON_COMPILE, model),
                ("ONNX Runtime's session", PEER_SESSION, model),
            ]:
                arguments = map(str, [model.with_suffix(".npz"), path, threads, said])
                peak = measure([sys.executable, "-c", OPENING.format(*lines), *arguments])[2]
                wall, processor = map(float, said.read_text().split())
                figures.setdefault(what, []).append((wall, processor, peak))
    medians = {what: np.median(own, axis=0) for what, own in figures.items()}
    rows = [[k, f"{v[0]:.2f}", f"{v[1]:.2f}", f"{v[2] / 1e6:.0f}"] for k, v in medians.items()]
    print(common.markdown_table(["what", "seconds", "processor seconds", "peak MB"], rows))
    return True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in (speed, calls, startup)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument(
        "models",
        nargs="*",
        default=[],
        help="any of workloads.py or cpu_models.py, with _int8 added to quantise it; "
        f"default: {' '.join(DENSE + OTHERS)}",
    )
    common.add_tenon_option(parser)
    parser.add_argument(
        "--threads",
        type=lambda text: [int(word) for word in text.split(",")],
        default=[1, 2],
        help="default: 1,2",
    )
    parser.add_argument("--rounds", type=int, default=9, help="turns for each side (default: 9)")
    parser.add_argument("--dynamic", action="store_true", help="tell neither the inputs' shapes")
    parser.add_argument(
        "--processor-time",
        action="store_true",
        help="at one thread, count only the thread's own time: for a busy machine",
    )
    parser.add_argument(
        "--onnxruntime",
        type=Path,
        metavar="PREFIX",
        help="holds its include and lib folders, for `calls` through the C API",
    )
    options = parser.parse_intermixed_args()
    options.folder = options.folder.resolve()
    return 0 if parts[options.part](options) else 1


if __name__ == "__main__":
    sys.exit(main())
