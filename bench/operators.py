"""Times single operators at the sizes that real models give them.

The peer is ONNX Runtime on the CPU, with as many threads, and PyTorch eager on the GPU. All work is
float32, and the error is Tenon's relative L2 distance from ONNX Runtime.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from common import add_tenon_option, host_median_ms, relative_error

RANDOM = np.random.default_rng(0)
Arrays = dict[str, Any]


@dataclass
class Operator:
    call: str  # in ONNX's text syntax
    in_torch: Callable[..., Any]  # of the torch module, then the inputs and the constants by name
    inputs: Arrays
    constants: Arrays = field(default_factory=dict)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def regions(count: int, extent: int) -> np.ndarray:
    corners = RANDOM.uniform(0, extent * 0.7, (count, 2))
    return np.hstack([corners, corners + RANDOM.uniform(4, 28, (count, 2))]).astype(np.float32)


def resize(mode: str, shape: tuple[int, ...], size: int, antialias: bool = False) -> Operator:
    name = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}[mode]
    return Operator(
        f'Resize<mode = "{mode}", axes = [2, 3], antialias = {int(antialias)}>(x, , , sizes)',
        lambda t, x, sizes: t.nn.functional.interpolate(x, size, mode=name, antialias=antialias),
        {"x": normal(*shape)},
        {"sizes": np.array([size, size])},
    )


def vision_operators() -> Any:
    import torchvision

    return torchvision.ops


OPERATORS: dict[str, Callable[[], Operator]] = {
    "resize_nearest": lambda: resize("nearest", (1, 256, 40, 40), 80),
    "resize_linear": lambda: resize("linear", (1, 21, 128, 128), 512),
    "resize_cubic": lambda: resize("cubic", (1, 384, 37, 37), 64),
    "resize_antialias": lambda: resize("linear", (1, 3, 1080, 1080), 224, antialias=True),
    "grid_sample": lambda: Operator(
        "GridSample(x, grid)",
        lambda t, x, grid: t.nn.functional.grid_sample(x, grid, align_corners=False),
        {"x": normal(8, 32, 64, 64), "grid": normal(8, 2000, 4, 2) / 2},
    ),
    "roi_align": lambda: Operator(
        "RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, boxes, images)",
        lambda t, x, boxes, images: vision_operators().roi_align(x, [boxes], 7, 1, 2, True),
        {"x": normal(1, 256, 100, 100), "boxes": regions(200, 100), "images": np.zeros(200, int)},
    ),
    "deform_conv": lambda: Operator(
        "DeformConv<pads = [1, 1, 1, 1]>(x, w, offsets)",
        lambda t, x, offsets, w: vision_operators().deform_conv2d(x, offsets, w, padding=1),
        {"x": normal(1, 128, 48, 48), "offsets": normal(1, 18, 48, 48)},
        {"w": normal(128, 128, 3, 3)},
    ),
    "conv_transpose": lambda: Operator(
        "ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
        lambda t, x, w: t.nn.functional.conv_transpose2d(x, w, stride=2, padding=1),
        {"x": normal(1, 128, 48, 48)},
        {"w": normal(128, 64, 4, 4)},
    ),
    "conv_3d": lambda: Operator(
        "Conv<pads = [1, 1, 1, 1, 1, 1]>(x, w)",
        lambda t, x, w: t.nn.functional.conv3d(x, w, padding=1),
        {"x": normal(1, 32, 16, 28, 28)},
        {"w": normal(32, 32, 3, 3, 3)},
    ),
    "einsum": lambda: Operator(
        'Einsum<equation = "bqc,bchw->bqhw">(a, b)',
        lambda t, a, b: t.einsum("bqc,bchw->bqhw", a, b),
        {"a": normal(2, 100, 256), "b": normal(2, 256, 64, 64)},
    ),
    "dft": lambda: Operator(
        "DFT(x)", lambda t, x: t.fft.fft(t.view_as_complex(x)), {"x": normal(256, 1024, 2)}
    ),
    "dft_prime": lambda: Operator(
        "DFT(x)", lambda t, x: t.fft.fft(t.view_as_complex(x)), {"x": normal(16, 4099, 2)}
    ),
    "stft": lambda: Operator(
        "STFT(x, step, window)",
        lambda t, x, step, window: t.stft(
            x[..., 0], 400, 160, window=window, center=False, return_complex=True
        ),
        {"x": normal(1, 160000, 1)},
        {"step": np.array(160), "window": np.hanning(400).astype(np.float32)},
    ),
    "max_pool": lambda: Operator(
        "MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(x)",
        lambda t, x: t.nn.functional.max_pool2d(x, 5, 1, 2),
        {"x": normal(4, 256, 20, 20)},
    ),
    "average_pool": lambda: Operator(
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
        lambda t, x: t.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        {"x": normal(1, 256, 56, 56)},
    ),
    "group_norm": lambda: Operator(
        "GroupNormalization<num_groups = 32>(x, gain, shift)",
        lambda t, x, gain, shift: t.nn.functional.group_norm(x, 32, gain, shift),
        {"x": normal(2, 320, 64, 64)},
        {"gain": normal(320), "shift": normal(320)},
    ),
    "log_softmax": lambda: Operator(
        "LogSoftmax(x)", lambda t, x: x.log_softmax(-1), {"x": normal(64, 32000)}
    ),
    "arg_max": lambda: Operator(
        "ArgMax<axis = 1>(x)", lambda t, x: x.argmax(1), {"x": normal(1, 21, 512, 512)}
    ),
    "pad_reflect": lambda: Operator(
        'Pad<mode = "reflect">(x, pads)',
        lambda t, x, pads: t.nn.functional.pad(x, (1, 1, 1, 1), "reflect"),
        {"x": normal(1, 64, 128, 128)},
        {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1])},
    ),
    "depth_to_space": lambda: Operator(
        'DepthToSpace<blocksize = 2, mode = "CRD">(x)',
        lambda t, x: t.nn.functional.pixel_shuffle(x, 2),
        {"x": normal(1, 256, 96, 96)},
    ),
    "sine": lambda: Operator("Sin(x)", lambda t, x: x.sin(), {"x": normal(1, 128, 8192) * 3}),
    "logarithm": lambda: Operator("Log(x)", lambda t, x: x.log(), {"x": abs(normal(128, 8192))}),
    "power": lambda: Operator(
        "Pow(x, p)",
        lambda t, x, p: x**p,
        {"x": abs(normal(128, 8192))},
        {"p": np.array(0.3, np.float32)},
    ),
    "mish": lambda: Operator(
        "Mish(x)", lambda t, x: t.nn.functional.mish(x), {"x": normal(64, 128, 128)}
    ),
    "elu": lambda: Operator(
        "Elu(x)", lambda t, x: t.nn.functional.elu(x), {"x": normal(64, 128, 128)}
    ),
}


def as_model(operator: Operator) -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} g () => () {{ y = {operator.call} }}")
    for name, array in operator.inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    for name, array in operator.constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    return model


def torch_ms(operator: Operator) -> float:
    import torch

    torch.backends.cudnn.allow_tf32 = False
    arrays = operator.inputs | operator.constants
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}

    def run() -> None:
        for _ in range(20):
            operator.in_torch(torch, **tensors)
        torch.cuda.synchronize()

    return host_median_ms(run, 0.1) / 20


def measure(operator: Operator, given: argparse.Namespace, folder: Path) -> str:
    model, inputs, outputs, report = (folder / n for n in ["m.onnx", "i.npz", "o.npz", "r.json"])
    onnx.save(as_model(operator), model)
    np.savez(inputs, **operator.inputs)
    flags = [
        str(model),
        f"--inputs={inputs}",
        f"--device={given.device}",
        f"--threads={given.threads}",
    ]
    for command in (
        ["run", f"--outputs={outputs}"],
        ["bench", f"--json={report}", "--duration=0.2"],
    ):
        subprocess.run([given.tenon, *command, *flags, "-q"], check=True, stdout=subprocess.DEVNULL)
    own = json.loads(report.read_text())["median_ms"]

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reaches for the network
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = given.threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    expected = session.run(None, operator.inputs)[0]
    error = relative_error(np.load(outputs)["y"], expected)
    if given.device == "cpu":
        peer = host_median_ms(lambda: session.run(None, operator.inputs), 0.2)
    else:
        peer = torch_ms(operator)
    return f"{own:9.3f} {peer:9.3f} {peer / own:8.2f} {error:9.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns for the operators")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--threads", type=int, default=1)
    add_tenon_option(parser)
    given = parser.parse_args()
    print(f"{'':18} {'Tenon ms':>9} {'peer ms':>9} {'speed-up':>8} {'error':>9}")
    for name, make in OPERATORS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in given.names):
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name:18} {measure(make(), given, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
