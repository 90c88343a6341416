"""Bad input ends with exit status 2, and a message that gives the cause."""

import numpy as np
import onnx
import pytest

from support import CASES, as_model, tenon

BERT = CASES / "core" / "bert_dynamic"
ADD = "g (float[N, 3] left, float[N, 3] right) => (float[N, 3] y) { y = Add(left, right) }"
COMMANDS = ["build", "run", "bench", "inspect"]


def refusal(command, *arguments, folder, device="reference", env=None):
    output = ["-o", folder / "out.tenon"] if command == "build" else []
    result = tenon(command, *arguments, *output, "--device", device, status=2, env=env)
    assert not (folder / "out.tenon").exists()
    assert result.stderr.count("error: ") == 1
    return result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_truncated_model(command, tmp_path):
    whole = (BERT / "model.onnx").read_bytes()
    (tmp_path / "model.onnx").write_bytes(whole[: len(whole) // 2])
    message = refusal(command, tmp_path / "model.onnx", folder=tmp_path)
    assert "model.onnx" in message and ("truncated" in message or "cut short" in message)


@pytest.mark.parametrize("contents", [b"", b"<html>Not found</html>\n", bytes(range(256)) * 4])
def test_a_file_that_is_not_onnx(contents, tmp_path):
    (tmp_path / "other.bin").write_bytes(contents)
    message = refusal("run", tmp_path / "other.bin", folder=tmp_path)
    assert "other.bin" in message and ("ONNX" in message or "empty" in message)


def test_a_model_that_is_not_there(tmp_path):
    assert "No such file" in refusal("run", tmp_path / "absent.onnx", folder=tmp_path)


def test_a_truncated_engine(reference, tmp_path):
    engine = tmp_path / "model.tenon"
    reference.tenon("build", reference.save(ADD), "-o", engine)
    engine.write_bytes(engine.read_bytes()[: engine.stat().st_size // 2])
    assert "model.tenon" in refusal("run", engine, folder=tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_unknown_operators_are_listed_at_once(command, reference, tmp_path):
    model = """<ir_version: 10, opset_import: ["" : 21, "acme" : 1]>
    g (float[2] x, bool c) => (float[2] y) {
        a = Frobnicate(x)
        b = acme.Twiddle(a)
        y = If(c) <then_branch = t () => (float[2] p) { p = acme.Nested(b) },
                   else_branch = e () => (float[2] q) { q = Neg(b) }>
    }"""
    message = refusal(command, reference.save(model), folder=tmp_path)
    assert all(name in message for name in ("Frobnicate", "Twiddle", "Nested"))


@pytest.mark.parametrize(
    "shapes, words",
    [
        ({"left": (2, 3)}, ["missing", "right"]),
        ({"left": (2, 3), "right": (2, 4)}, ["right", "[2, 4]", "3]"]),
        ({"left": (6,), "right": (2, 3)}, ["left", "[6]"]),
        ({"left": (2, 3), "right": (5, 3)}, ["2", "5"]),
    ],
)
def test_a_missing_or_misshapen_input(device, shapes, words):
    inputs = device.save_inputs({name: np.ones(shape, "f4") for name, shape in shapes.items()})
    message = device.tenon("run", device.save(ADD), "--inputs", inputs, status=2).stderr
    assert all(word in message for word in words), message


@pytest.mark.parametrize("shape, word", [("middle:2x3", "middle"), ("left:2x4", "left")])
def test_a_shape_that_the_model_cannot_take(reference, tmp_path, shape, word):
    assert word in refusal("build", reference.save(ADD), "--shape", shape, folder=tmp_path)


@pytest.mark.parametrize("command", [*COMMANDS, "check"])
def test_cuda_with_no_gpu(command, tmp_path):
    operand = BERT if command == "check" else BERT / "model.onnx"
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    message = refusal(command, operand, folder=tmp_path, device="cuda", env=hidden)
    assert "GPU" in message


def with_text_everywhere(text):
    model = as_model(
        "g (float[N, 4] x) => (float[N, 4] y) { a = Mul(x, w) b = Softmax(a) y = Add(b, x) }",
        constants={"w": np.float32([1, 2, 3, 4])},
    )
    graph = model.graph
    graph.name = graph.doc_string = model.producer_name = text
    for node in graph.node:
        node.name = node.doc_string = text + node.output[0]
        node.input[:] = [text + name for name in node.input]
        node.output[:] = [text + name for name in node.output]
    for named in (*graph.input, *graph.output, *graph.initializer):
        named.name = text + named.name
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = text
    onnx.checker.check_model(model)
    return model


@pytest.mark.parametrize("device", ["cpu", "twin"], indirect=True)
def test_no_text_from_a_model_enters_generated_code(device, tmp_path):
    """The cache is keyed by source code, so a model that differs only in text adds nothing."""
    cache = tmp_path / "cache"
    entries = []
    for text in ("plain", '*/ "\n#error from the model\n'):
        inputs = {text + "x": np.ones((2, 4), np.float32)}
        device.check(with_text_everywhere(text), inputs, flags=["--cache", cache])
        entries.append({path for path in cache.rglob("*") if path.is_file()})
    assert entries[0] and entries[0] == entries[1]
