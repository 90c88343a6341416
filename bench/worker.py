"""The processes that run.py starts: exports, float32 references and the peers.

The one argument is a JSON object, whose "job" names a function here. A worker answers with JSON
lines on its standard output; whatever the frameworks print goes to standard error. A PyTorch peer
says when it is ready and then waits for a line on its standard input, so that all of them can
compile at once and still be timed one at a time.
"""

import copy
import json
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import workloads
from common import Array, host_median_ms, load_output, relative_error

Say = Callable[..., None]
TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16}
COMPILE_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def export(say: Say, name: str, exporter: str, folder: str) -> None:
    """Write folder/model.onnx. The folder appears only once it is whole."""
    partial = Path(folder + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    workloads.export(name, partial / "model.onnx", dynamo=exporter == "dynamo")
    partial.rename(folder)
    say()


def save(path: Path, arrays: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, **arrays)
    partial.rename(path)


def to_array(outputs: Tensor | tuple[Tensor, ...]) -> Array:
    """The first output, which is the one that is checked."""
    tensor = outputs[0] if isinstance(outputs, tuple) else outputs
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def place(
    module: nn.Module, inputs: tuple[Tensor, ...], device: str, precision: str
) -> workloads.Workload:
    """Move a workload (the module in place) to a device and a precision."""
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    dtype = TYPES[precision]
    moved = tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs)
    # Rotary frequencies stay wide, as in a model that transformers loads at this precision.
    # Rounded, they would turn far positions wrongly, and so loosen the bound on Tenon's error.
    wide = {name: x for name, x in module.named_buffers() if name.endswith("inv_freq")}
    module.to(device, dtype)
    for name, x in wide.items():
        owner, _, field = name.rpartition(".")
        setattr(module.get_submodule(owner), field, x.to(device))
    return module, moved


def device_median_ms(call: Callable[[], object], seconds: float = 0.4) -> float:
    """The median of events around each call. Calls queue up, which hides the launch's latency."""

    def measure(count: int) -> float:
        event: Any = torch.cuda.Event
        pairs = [(event(enable_timing=True), event(enable_timing=True)) for _ in range(count)]
        for start, end in pairs:
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in pairs))

    count = min(max(int(1000 * seconds / max(measure(5), 1e-3)), 20), 1000)
    measure(count // 3)  # the card has been idle, so let its clocks rise
    return measure(count)


def compiled(module: nn.Module, mode: str) -> Callable[..., Tensor]:
    """It may tune beside other processes: each choice counts by the least of many timings."""
    from torch._inductor import config

    config.freezing = True
    return torch.compile(module, mode=mode, dynamic=False)


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The same call, as the replay of a CUDA graph."""
    cuda: Any = torch.cuda
    stream = cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        for _ in range(3):
            call()
    cuda.synchronize()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, stream=stream):
        output = call()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def activation_bytes(call: Callable[[], Tensor]) -> int:
    """The most device memory that one call takes, beyond what is held between calls."""
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - held


def pytorch(
    say: Say, name: str, folder: str, device: str, precision: str, threads: int, reference: bool,
    peer: str | None,
) -> None:  # fmt: skip
    """Write a workload's inputs and float32 answer if `reference`, then serve as `peer` if any."""
    torch.set_grad_enabled(False)
    module, inputs = workloads.WORKLOADS[name]()
    files = Path(folder)
    if device == "cpu":
        torch.set_num_threads(threads)

    if reference:
        names = workloads.INPUTS[name.split("_")[0]]
        save(files / "inputs.npz", dict(zip(names, map(to_array, inputs), strict=True)))
        module, inputs = place(module, inputs, device, "fp32")
        expected = to_array(module(*inputs))
        own_error = None
        if precision != "fp32":
            narrow, narrow_inputs = place(copy.deepcopy(module), inputs, device, precision)
            own_error = relative_error(to_array(narrow(*narrow_inputs)), expected)
            del narrow
        save(files / "expected.npz", {"output": expected})
        say(pytorch_error=own_error)
    if peer is None:
        return

    module, inputs = place(module, inputs, device, precision)
    function = module if peer == "eager" else compiled(module, COMPILE_MODES[peer])

    def direct() -> Tensor:
        output: Tensor = function(*inputs)
        return output

    call: Callable[[], Tensor] = direct
    call()  # compiles and tunes
    activations = None
    if device == "cuda":
        activations = activation_bytes(call)
        call = call if peer == "eager" else captured(call)
        call()
        torch.cuda.synchronize()
    say()

    if sys.stdin.readline():
        median_ms = device_median_ms(call) if device == "cuda" else host_median_ms(call)
        error = relative_error(to_array(call()), load_output(files / "expected.npz"))
        say(median_ms=median_ms, error=error, activation_bytes=activations)


def onnxruntime(say: Say, model: str, folder: str, threads: int) -> None:
    """Time ONNX Runtime on the CPU. Its error also shows whether the export is sound."""
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = threads
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = dict(np.load(Path(folder) / "inputs.npz"))
    error = relative_error(session.run(None, inputs)[0], load_output(Path(folder) / "expected.npz"))
    say(median_ms=host_median_ms(lambda: session.run(None, inputs)), error=error)


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def say(**message: object) -> None:
        print(json.dumps(message), file=answers, flush=True)

    torch.set_num_threads(1)  # every process must make the same weights, to the bit
    request = json.loads(sys.argv[1])
    jobs: dict[str, Callable[..., None]] = {
        "export": export,
        "pytorch": pytorch,
        "onnxruntime": onnxruntime,
    }
    jobs[request.pop("job")](say, **request)


if __name__ == "__main__":
    main()
