"""The models that cpu.py times. Each is kept as NAME.onnx, with its inputs in NAME.npz."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import quantized_models
import workloads


def save_inputs(path: Path, names: list[str], inputs: tuple[Tensor, ...]) -> None:
    arrays = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    np.savez(path.with_suffix(".npz"), allow_pickle=False, **arrays)


def export(workload: workloads.Workload, axes: dict[str, dict[int, str]], path: Path) -> None:
    module, inputs = workload
    save_inputs(path, list(axes), inputs)
    # Two samples are traced, since a batch of one would be taken as fixed.
    traced = tuple(
        torch.cat([x[:1], x[:1]]) if own.get(0) == "batch" else x
        for x, own in zip(inputs, axes.values(), strict=True)
    )
    torch.onnx.export(
        module, traced, path, input_names=list(axes), output_names=["output"], opset_version=18,
        dynamo=False, dynamic_axes=axes,
    )  # fmt: skip


def standard(path: Path) -> None:
    export(workloads.WORKLOADS[path.stem](), workloads.INPUTS[path.stem.split("_")[0]], path)


def of_images(make: Callable[[], workloads.Workload], path: Path) -> None:
    export(workloads.seeded(make), {"images": {0: "batch"}}, path)


def mobilenet() -> workloads.Workload:
    import torchvision

    model = torchvision.models.mobilenet_v3_large()
    with torch.no_grad():  # statistics like a trained network's, so that no value is subnormal
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
        model.train()(torch.randn(4, 3, 224, 224))
    return model, (torch.randn(1, 3, 224, 224),)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.LSTM(256, 256, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[0]


def lstm(batch: int, path: Path) -> None:
    workload = workloads.seeded(lambda: (Recurrent(), (torch.randn(128, batch, 256),)))
    export(workload, {"x": {0: "sequence", 1: "batch"}}, path)


class Normalised(nn.Module):
    """A residual block of a diffusion model's U-Net."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            self.layers.extend(
                [nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)]
            )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


def group_norm() -> workloads.Workload:
    layers: list[nn.Module] = [nn.Conv2d(4, 64, 3, padding=1), Normalised(64)]
    for narrow, wide in [(64, 128), (128, 320)]:
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1), Normalised(wide)]
    return nn.Sequential(*layers), (torch.randn(1, 4, 96, 96),)


def quantised_minilm(path: Path) -> None:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    source = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(source, "onnx/model_quantized.onnx"), path)
    torch.manual_seed(0)
    ids, mask = workloads.padded_tokens(1, 128, 30000)
    save_inputs(path, ["input_ids", "attention_mask", "token_type_ids"], (ids, mask, 0 * ids))
    session = onnxruntime.InferenceSession(hf_hub_download(source, "onnx/model.onnx"))
    [output] = session.run(None, dict(np.load(path.with_suffix(".npz"))))
    np.save(path.with_suffix(".float32.npy"), output)


def quantised(path: Path) -> None:
    """Another model, with every operator in the types that ONNX Runtime is fastest with."""
    import onnxruntime
    from onnxruntime.quantization import QuantType

    source = path.with_stem(path.stem.removesuffix("_int8"))
    if not source.exists():
        write(source)
    inputs = dict(np.load(shutil.copyfile(source.with_suffix(".npz"), path.with_suffix(".npz"))))
    quantized_models.quantize_by_onnxruntime(
        source, path, [inputs], per_channel=True, activation_type=QuantType.QUInt8
    )
    output = onnxruntime.InferenceSession(source).run(None, inputs)[0]
    np.save(path.with_suffix(".float32.npy"), output)


def int4_decoder(block: int, tokens: int, past: int, path: Path) -> None:
    """At accuracy level 4, for which the peer rounds activations to 8 bits."""
    import onnxruntime

    random = np.random.default_rng(0)
    shapes = [(1, tokens, 2048), (1, past + tokens), *[(1, 8, past, 64)] * 8]
    inputs = {f"x{i}": random.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    np.savez(path.with_suffix(".npz"), allow_pickle=False, **inputs)
    write = partial(quantized_models.write_decoder, path, 4, cache="fp32", block=block)
    write(accuracy_level=1)
    np.save(path.with_suffix(".exact.npy"), onnxruntime.InferenceSession(path).run(None, inputs)[0])
    write(accuracy_level=4)


def ten_nodes(path: Path) -> None:
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        small (float[1, 16] x) => (float[1, 16] output) {
            a = MatMul(x, w0)   b = Add(a, b0)   c = Relu(b)
            d = MatMul(c, w1)   e = Add(d, b1)   f = Tanh(e)
            g = Mul(f, x)       h = Sigmoid(g)   i = Sub(h, c)
            output = Softmax(i)
        }""")
    random = np.random.default_rng(0)
    for name, shape in {"w0": (16, 16), "b0": (16,), "w1": (16, 16), "b1": (16,)}.items():
        array = random.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    np.savez(path.with_suffix(".npz"), x=random.standard_normal((1, 16), np.float32))


WRITERS: dict[str, Callable[[Path], None]] = dict.fromkeys(workloads.WORKLOADS, standard) | {
    "mobilenet_1": partial(of_images, mobilenet),
    "group_norm_1": partial(of_images, group_norm),
    "lstm_1x128": partial(lstm, 1),
    "lstm_16x128": partial(lstm, 16),
    "minilm_int8": quantised_minilm,
    "int4_step": partial(int4_decoder, 32, 1, 256),
    "int4_prompt": partial(int4_decoder, 32, 256, 0),
    "int4_128_step": partial(int4_decoder, 128, 1, 256),
    "int4_128_prompt": partial(int4_decoder, 128, 256, 0),
    "ten_nodes": ten_nodes,
}


def write(path: Path) -> None:
    is_quantised = path.stem.endswith("_int8") and path.stem not in WRITERS
    (quantised if is_quantised else WRITERS[path.stem])(path)
