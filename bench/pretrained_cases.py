"""Pretrained models from Hugging Face, on real input, as cases in ONNX's test layout.

The expected outputs are PyTorch's, in float32. Beside its data sets each case has about.json, with
what pretrained.py needs to speak of them: the kind of output, the labels, a caption for each
sample, and PyTorch's own error at each lower precision.
"""

import copy
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from common import relative_error
from workloads import TEXT, Encoder

# Named inputs, and a caption for each of their samples.
Batch = tuple[dict[str, Tensor], list[str]]

REVIEWS = [
    ["A warm, funny film that I would gladly see again."],
    [
        "The plot drags and the jokes fall flat.",
        "Wonderful.",
        "I expected very little, and left the cinema grinning from ear to ear.",
    ],
    [
        "For all the money on the screen, and a cast that has done fine work elsewhere, the picture"
        " never finds a reason to exist: scene follows scene, nobody changes, and after two and a"
        " half hours the only thing that I felt was relief that it had ended.",
        "It is not bad at all.",
    ],
]
SENTENCES = [
    ["The compiler turns a trained network into fast kernels."],
    [
        "A man is playing a guitar on stage.",
        "Someone performs music at a concert.",
        "The harvest was late this year.",
        "Rain.",
    ],
    [
        "To make bread, mix flour, water, salt and yeast, knead the dough until it is smooth, leave"
        " it somewhere warm to double in size, then shape it and bake it in a very hot oven until"
        " the crust is brown and the loaf sounds hollow.",
        "How do I bake a loaf?",
    ],
]


def answer(module: nn.Module, inputs: dict[str, Tensor], dtype: torch.dtype) -> Any:
    module = copy.deepcopy(module).to(dtype)
    with torch.no_grad():
        output = module(*(x.to(dtype) if x.is_floating_point() else x for x in inputs.values()))
    return output.float().numpy()


def write_data_sets(folder: Path, module: nn.Module, batches: list[Batch], **about: object) -> None:
    graph = onnx.load(folder / "model.onnx").graph
    data_sets = []
    for number, (inputs, captions) in enumerate(batches):
        place = folder / f"test_data_set_{number}"
        place.mkdir()
        for i, value in enumerate(graph.input):
            tensor = numpy_helper.from_array(inputs[value.name].numpy(), value.name)
            onnx.save_tensor(tensor, place / f"input_{i}.pb")
        expected = answer(module, inputs, torch.float32)
        tensor = numpy_helper.from_array(expected, graph.output[0].name)
        onnx.save_tensor(tensor, place / "output_0.pb")
        errors = {
            precision: relative_error(answer(module, inputs, dtype), expected)
            for precision, dtype in [("fp16", torch.float16), ("bf16", torch.bfloat16)]
        }
        data_sets.append({"captions": captions, "pytorch_error": errors})
    (folder / "about.json").write_text(json.dumps(about | {"data_sets": data_sets}, indent=1))


def export(module: nn.Module, batch: Batch, axes: dict[int, str], folder: Path) -> None:
    inputs = batch[0]
    torch.onnx.export(
        module, tuple(inputs.values()), folder / "model.onnx", input_names=list(inputs),
        output_names=["logits"], opset_version=18, dynamo=False,
        dynamic_axes=dict.fromkeys(inputs, axes) | {"logits": {0: "batch"}},
    )  # fmt: skip


def tokenized(source: str, groups: list[list[str]], names: Sequence[str]) -> list[Batch]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    batches = []
    for group in groups:
        tokens = tokenizer(group, padding=True, return_tensors="pt", return_token_type_ids=True)
        batches.append(({name: tokens[name] for name in names}, group))
    return batches


def distilbert(folder: Path) -> None:
    from transformers import AutoModelForSequenceClassification

    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(source)
    module = Encoder(model).eval()
    batches = tokenized(source, REVIEWS, ["input_ids", "attention_mask"])
    export(module, batches[1], TEXT, folder)
    labels = [label for _, label in sorted(model.config.id2label.items())]
    write_data_sets(folder, module, batches, source=source, kind="classes", labels=labels)


def resnet18(folder: Path) -> None:
    import timm
    from matplotlib import cbook
    from PIL import Image, ImageOps

    source = "timm/resnet18.a1_in1k"
    module = timm.create_model("hf-hub:" + source, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(module)
    portrait = Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    views = {
        "Grace Hopper's portrait": portrait,
        "the portrait, mirrored": ImageOps.mirror(portrait),
        "the portrait's lower half": portrait.crop((0, portrait.height // 2, *portrait.size)),
    }
    batches: list[Batch] = []
    for count, height, width in [(1, 224, 224), (3, 160, 160), (1, 288, 245)]:
        transform = timm.data.create_transform(**config | {"input_size": (3, height, width)})
        captions = list(views)[:count]
        batches.append(({"images": torch.stack([transform(views[c]) for c in captions])}, captions))
    export(module, batches[1], {0: "batch", 2: "height", 3: "width"}, folder)
    labels = [text.split(",")[0] for text in timm.data.ImageNetInfo().label_descriptions()]
    write_data_sets(folder, module, batches, source=source, kind="classes", labels=labels)


class Embedder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]


def minilm(folder: Path) -> None:
    """The published float32 graph, at half the size: each matrix is stored as float16 and cast.

    PyTorch's matrices are rounded alike, so the answers still agree to float32's accuracy.
    """
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    source, original = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
    model = onnx.load(hf_hub_download(source, "onnx/model.onnx"), format="protobuf")
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT and len(weight.dims) == 2:
            stored = weight.name + ".float16"
            cast = helper.make_node("Cast", [stored], [weight.name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
            narrow = numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(numpy_helper.from_array(narrow, stored))
    onnx.save(model, folder / "model.onnx")
    module = Embedder(AutoModel.from_pretrained(original)).eval()
    batches = tokenized(original, SENTENCES, ["input_ids", "attention_mask", "token_type_ids"])
    for matrix in (p for p in module.parameters() if p.ndim == 2):
        matrix.data = matrix.data.half().float()
    write_data_sets(folder, module, batches, source=source, kind="embeddings")


CASES: dict[str, Callable[[Path], None]] = {
    case.__name__: case for case in (distilbert, resnet18, minilm)
}
