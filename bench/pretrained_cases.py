"""Pretrained models from Hugging Face, on real input, as cases in ONNX's test layout.

The expected outputs are PyTorch's, in float32. Beside its data sets each case has about.json, with
what pretrained.py needs to speak of them: the kind of output, the labels, a caption for each
sample, and PyTorch's own error at each lower precision.
"""

import copy
import io
import json
import subprocess
import wave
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
from zoo.architecture import Wrapped
from zoo.language import transcribe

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


PROMPTS = ["The capital of France is a city that", "To compile a program, you"]
SPEECH = ["The quick brown fox jumps over the lazy dog.", "Please call me tomorrow morning."]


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


def export(
    module: nn.Module, batch: Batch, axes: dict[int, str], folder: Path, **own: dict[int, str]
) -> None:
    """`axes` vary in each input, but for those that are given their `own`."""
    inputs = batch[0]
    torch.onnx.export(
        module, tuple(inputs.values()), folder / "model.onnx", input_names=list(inputs),
        output_names=["logits"], opset_version=18, dynamo=False,
        dynamic_axes=dict.fromkeys(inputs, axes) | own | {"logits": {0: "batch"}},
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


def photograph() -> Any:
    from matplotlib import cbook
    from PIL import Image

    return Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))


def resnet18(folder: Path) -> None:
    import timm
    from PIL import ImageOps

    source = "timm/resnet18.a1_in1k"
    module = timm.create_model("hf-hub:" + source, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(module)
    portrait = photograph()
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


def vocabulary(tokenizer: Any) -> list[str]:
    return [tokenizer.decode([token]) for token in range(len(tokenizer))]


def gpt2(folder: Path) -> None:
    """Each input is a prompt and PyTorch's greedy continuation of it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    module = Wrapped(
        model, lambda model, ids, mask: model(ids, attention_mask=mask, use_cache=False).logits
    ).eval()
    batches: list[Batch] = []
    for prompt in PROMPTS:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)[:, :-1]
        batches.append(({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, [prompt]))
    export(module, batches[0], TEXT, folder)
    labels = vocabulary(tokenizer)
    write_data_sets(folder, module, batches, source=source, kind="tokens", labels=labels)


def spoken(sentence: str) -> Any:
    """The sentence in espeak-ng's voice, at 16 kHz."""
    sound = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True)
    with wave.open(io.BytesIO(sound.stdout)) as file:
        samples = np.frombuffer(file.readframes(len(sound.stdout)), np.int16) / 32768
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.interp(times, np.arange(len(samples)), samples)


def whisper(folder: Path) -> None:
    """The encoder and the decoder, on speech and PyTorch's greedy transcript of it."""
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    source = "openai/whisper-tiny"
    model = AutoModelForSpeechSeq2Seq.from_pretrained(source)
    processor = AutoProcessor.from_pretrained(source)
    module = Wrapped(model, transcribe).eval()
    batches: list[Batch] = []
    for sentence in SPEECH:
        mel = processor(spoken(sentence), sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(mel, language="en", return_dict_in_generate=True).sequences[:, :-1]
        batches.append(({"mel": mel, "ids": ids}, [sentence]))
    export(module, batches[0], TEXT, folder, mel={0: "batch"})
    labels = vocabulary(processor.tokenizer)
    write_data_sets(folder, module, batches, source=source, kind="tokens", labels=labels)


def detr(folder: Path) -> None:
    """Each query's output is its probabilities, the last for no object, and then its box."""
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    def detect(model: nn.Module, images: Tensor) -> Tensor:
        found = model(images)
        return torch.cat([found.logits.softmax(-1), found.pred_boxes], -1)

    source = "facebook/detr-resnet-50"
    model = AutoModelForObjectDetection.from_pretrained(source)
    processor = AutoImageProcessor.from_pretrained(source)
    module = Wrapped(model, detect).eval()
    batches: list[Batch] = []
    for edge in (320, 225):
        size = {"shortest_edge": edge, "longest_edge": 2 * edge}
        images = processor(photograph(), size=size, return_tensors="pt").pixel_values
        batches.append(({"images": images}, ["Grace Hopper's portrait"]))
    export(module, batches[0], {0: "batch", 2: "height", 3: "width"}, folder)
    labels = [label for _, label in sorted(model.config.id2label.items())]
    write_data_sets(folder, module, batches, source=source, kind="detections", labels=labels)


CASES: dict[str, Callable[[Path], None]] = {
    case.__name__: case for case in (distilbert, resnet18, minilm, gpt2, whisper, detr)
}
