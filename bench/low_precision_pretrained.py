"""Check quantised and calibrated forms of pretrained models, which come from Hugging Face.

  minilm      as ONNX Runtime quantises it, four ways: embeddings against ONNX Runtime's
  distilbert  after `tenon quantize`: SST-2 labels against the float32 model's
  t5          an encoder whose activations pass 65504: fp16, plain and calibrated

The sentences are made of stock phrases, and calibration never sees those that are checked.
Exit status: 0 every figure is within its bound; 1 one is not.
"""

import argparse
import itertools
import logging
import random
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import common
import quantized_models as models
from common import Array

Row = tuple[str, bool]

SUBJECTS = ["The film", "Her latest novel", "The acting", "This sequel", "The ending", "His script"]
VERDICTS = [
    "is a delight", "drags badly", "is fine, I suppose", "never quite comes to life",
    "moved me to tears", "is not bad at all", "is a waste of two hours", "has its moments",
]  # fmt: skip
AFTERTHOUGHTS = [
    ".", ", though the music grates.", ", and I would see it again.", ", but nobody will care.",
    ", despite a slow start.",
]  # fmt: skip


def sentences(source: str, names: Sequence[str], count: int) -> list[dict[str, Array]]:
    """Tokens of 16 sentences to calibrate with, and of `count` others."""
    from transformers import AutoTokenizer

    texts = [f"{s} {v}{a}" for s, v, a in itertools.product(SUBJECTS, VERDICTS, AFTERTHOUGHTS)]
    random.Random(0).shuffle(texts)
    tokenizer, batches = AutoTokenizer.from_pretrained(source), []
    for group in texts[:16], texts[16 : 16 + count]:
        tokens = tokenizer(group, padding=True, return_tensors="np", return_token_type_ids=True)
        batches.append({name: tokens[name].astype(np.int64) for name in names})
    return batches


def peer_output(model: Path, inputs: dict[str, Array]) -> Array:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2's sums saturate
    output: Array = onnxruntime.InferenceSession(model, options).run(None, inputs)[0]
    return output


def output(
    options: argparse.Namespace, model: Path, inputs: dict[str, Array], *flags: str
) -> Array:
    outputs = common.run_engine(options.tenon, model, inputs, [*options.flags, "-q", *flags])
    return next(iter(outputs.values()))


def tenon(options: argparse.Namespace, *words: object) -> str:
    result = subprocess.run(
        [options.tenon, *map(str, words), *options.flags], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout + result.stderr


def export(kind: str, source: str, inputs: dict[str, Array], path: Path) -> None:
    import torch
    import transformers

    from workloads import TEXT, Encoder

    torch.onnx.export(
        Encoder(getattr(transformers, kind).from_pretrained(source)).eval(),
        tuple(map(torch.from_numpy, inputs.values())), path, input_names=list(inputs),
        opset_version=17, dynamo=False, dynamic_axes=dict.fromkeys(inputs, TEXT),
    )  # fmt: skip


def minilm(options: argparse.Namespace) -> Iterator[Row]:
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic

    source = "Xenova/all-MiniLM-L6-v2"
    samples, inputs = sentences(source, ["input_ids", "attention_mask", "token_type_ids"], 32)
    kinds = ["dynamic", "static-operands", "static-results", "4-bit"]
    paths = {kind: options.work / f"minilm_{kind}.onnx" for kind in kinds}
    if not paths["4-bit"].exists():
        original = options.work / "minilm.onnx"
        original.write_bytes(Path(hf_hub_download(source, "onnx/model.onnx")).read_bytes())
        quantize_dynamic(original, paths["dynamic"])
        for kind, excluded in [("static-operands", ["MatMul"]), ("static-results", [])]:
            models.quantize_by_onnxruntime(
                original, paths[kind], [samples], op_types_to_quantize=["MatMul"],
                extra_options={"OpTypesToExcludeOutputQuantization": excluded},
            )  # fmt: skip
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(original), block_size=32)
        logging.disable(logging.INFO)
        quantizer.process()
        quantizer.model.save_model_to_file(paths["4-bit"])
    for kind, path in paths.items():
        states = np.stack([output(options, path, inputs), peer_output(path, inputs)])
        embeddings = (states * inputs["attention_mask"][..., None]).sum(2)
        ours, theirs = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
        cosines = np.sort((ours * theirs).sum(-1))
        least = f"the least of 32 are {cosines[0]:.4f} and {cosines[1]:.4f}"
        yield f"MiniLM, {kind}: a mean cosine of {cosines.mean():.4f}; {least}", cosines[0] >= 0.99


def distilbert(options: argparse.Namespace) -> Iterator[Row]:
    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    samples, inputs = sentences(source, ["input_ids", "attention_mask"], 100)
    model, saved = options.work / "distilbert.onnx", options.work / "distilbert_samples.npz"
    if not model.exists():
        export("AutoModelForSequenceClassification", source, samples, model)
    np.savez(saved, allow_pickle=False, **samples)
    labels = peer_output(model, inputs).argmax(-1)
    for to in "fp8", "int8":
        path = model.with_stem(f"distilbert_{to}")
        tenon(options, "quantize", model, "--to", to, "--calibrate", saved, "-o", path)
        ours, theirs = (
            (logits.argmax(-1) == labels).sum()
            for logits in (output(options, path, inputs), peer_output(path, inputs))
        )
        text = f"DistilBERT, {to}: {ours} of 100 labels are kept ({theirs} in ONNX Runtime)"
        yield text, ours >= 98 or to != "fp8"


def t5(options: argparse.Namespace) -> Iterator[Row]:
    source = "google/flan-t5-small"
    samples, inputs = sentences(source, ["input_ids", "attention_mask"], 16)
    model, saved = options.work / "t5.onnx", options.work / "t5_samples.npz"
    if not model.exists():
        export("T5EncoderModel", source, samples, model)
    np.savez(saved, allow_pickle=False, **samples)
    engine, expected = model.with_suffix(".tenon"), peer_output(model, inputs)
    notes = tenon(options, "build", model, "--precision=fp16", "--calibrate", saved, "-o", engine)
    engine.with_suffix(".log").write_text(notes)
    plain = common.relative_error(output(options, model, inputs, "--precision=fp16"), expected)
    error = common.relative_error(output(options, engine, inputs), expected)
    kept = len(re.findall("keeping '", notes))
    text = f"T5, fp16: a relative error of {plain:.1e}, and of {error:.1e} with {kept} tensors kept"
    yield text, error <= 2e-2


PARTS = {part.__name__: part for part in (minilm, distilbert, t5)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    common.add_tenon_option(parser)
    parser.add_argument("--work", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--device", help="default: the best present")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    options.flags = ["--device", options.device] if options.device else []
    options.work.mkdir(parents=True, exist_ok=True)
    right = True
    for name in options.parts or PARTS:
        for text, within in PARTS[name](options):
            print(f"{text}{'' if within else ', WRONG'}", flush=True)
            right &= bool(within)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
