"""Whole layers as ONNX Runtime's dynamic quantiser writes them."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from support import as_model, expected_outputs
from support.nodes import check_nodes, on_a_gpu_and, refusal

RNG = np.random.default_rng(0)
HEADER = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>\n'
UNTUNED = {"TENON_CUDA_TUNE": "0"}


def normal(*shape, scale=1.0):
    return RNG.normal(0, scale, shape).astype("f")


def quantized(device, model, constants, operator, **options):
    """With 7-bit weights, which no processor's sums saturate on."""
    source, target = device.save(as_model(model, constants=constants)), device.new_path("q.onnx")
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, reduce_range=True, **options)
    assert operator in [node.op_type for node in onnx.load(target).graph.node]
    return target


def lstm(device, direction="bidirectional", **options):
    count = 1 + (direction == "bidirectional")
    model = f"""{HEADER} g (float[T, B, 24] x, float[{count}, B, 16] h)
        => (float[T, {count}, B, 16] y, float[{count}, B, 16] last, float[{count}, B, 16] memory) {{
        y, last, memory = LSTM <hidden_size = 16, direction = "{direction}"> (x, w, r, b, , h) }}"""
    constants = {"w": normal(count, 64, 24, scale=0.2), "r": normal(count, 64, 16, scale=0.2)}
    constants["b"] = normal(count, 128, scale=0.1)
    path = quantized(device, model, constants, "DynamicQuantizeLSTM", **options)
    return path, {"x": normal(7, 1, 24), "h": normal(count, 1, 16, scale=0.3)}


@on_a_gpu_and("reference", "cpu")
@pytest.mark.parametrize(
    ("direction", "per_channel", "kind"),
    [
        ("bidirectional", True, "QInt8"),
        ("bidirectional", False, "QUInt8"),
        ("reverse", False, "QInt8"),
    ],
)
def test_an_lstm_quantises_its_input_and_each_state(device, direction, per_channel, kind):
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType[kind]}
    device.check(*lstm(device, direction, **options), env=UNTUNED)


def test_in_16_bits_an_lstm_is_one_kernel(cuda):
    path, inputs = lstm(cuda)
    options = {"flags": ["--precision=fp16"], "env": UNTUNED}
    assert " recurrence " in cuda.inspect(path, **options)
    expected = expected_outputs(onnx.load(path), inputs)[0]
    found = cuda.run(path, inputs, **options)["y"]
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@on_a_gpu_and("reference", "cpu", "twin")
@pytest.mark.parametrize("per_channel", [False, True])
def test_embeddings_and_attention(device, per_channel):
    model = f"""{HEADER} g (int32[B, S] ids, int32[B, S] kinds, int32[B, S] mask)
        => (float[B, S, 32] y) {{
        x, ends = com.microsoft.EmbedLayerNormalization(
            ids, kinds, words, places, segments, gain, shift, mask)
        y = com.microsoft.Attention <num_heads = 2> (x, w, b, ends) }}"""
    constants = {"words": normal(50, 32), "places": normal(8, 32), "segments": normal(2, 32)}
    constants |= {"gain": normal(32), "shift": normal(32), "w": normal(32, 96, scale=0.1)}
    path = quantized(
        device, model, constants | {"b": normal(96)}, "QAttention", per_channel=per_channel
    )
    assert "QEmbedLayerNormalization" in [node.op_type for node in onnx.load(path).graph.node]
    inputs = {"ids": RNG.integers(0, 50, (2, 5), np.int32), "kinds": np.eye(2, 5, dtype=np.int32)}
    device.check(path, inputs | {"mask": np.tri(2, 5, 2, np.int32)}, env=UNTUNED)
    assert device.flag != "cuda" or "int8 x int8" in device.inspect(path, env=UNTUNED)


def attention_inputs():
    inputs = {"x": RNG.integers(0, 256, (2, 3, 8), np.uint8)}
    inputs |= {"w": RNG.integers(-64, 64, (8, 24), np.int8), "b": normal(24)}
    inputs |= {"sx": np.array(0.01, "f"), "sw": np.array(0.02, "f"), "mask": None}
    return inputs | {
        "zx": np.array(120, "B"),
        "zw": np.array(0, "b"),
        "past": normal(2, 2, 2, 4, 4),
    }


@on_a_gpu_and("reference", "cpu")
def test_a_cache_and_channels_last(device):
    conv = {"x": RNG.integers(0, 256, (2, 5, 6, 4), np.uint8)}
    conv |= {"sx": np.array(0.5, "f"), "zx": np.array(99, "B")}
    conv |= {"w": RNG.integers(-9, 9, (3, 4, 3, 3), np.int8), "sw": np.array(0.25, "f")}
    conv |= {"zw": np.array(0, "b"), "sy": np.array(8, "f"), "zy": np.array(128, "B")}
    cached = {"num_heads": 2, "unidirectional": 1}
    cases = {
        "cached": ("com.microsoft/QAttention", attention_inputs(), 2, cached),
        "conv": ("com.microsoft/QLinearConv", conv, 1, {"channels_last": 1, "fixed": ["w"]}),
    }
    check_nodes(device, cases, env=UNTUNED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(2, 3, 8)}, "to be int8 or uint8"),
        ({"sw": normal(5)}, "scale or zero point has shape [5]"),
        ({"zx": np.array(0, "b")}, "zero point is int8"),
        ({"w": None}, "QAttention needs input 1"),
    ],
)
def test_bad_inputs_are_refused(reference, change, message):
    inputs = attention_inputs() | change
    error = refusal(reference, "com.microsoft/QAttention", inputs, num_heads=2, fixed=list(inputs))
    assert message in error and "at node" in error


def test_a_dynamic_quantiser_between_convolutions(cpu, tmp_path):
    """Its range is taken in the order that the pixels lie in. The next bias is rounded by its step,
    which makes no index of the activation, and so leaves that in float32."""
    model = f"""{HEADER} g (float[2, 16, 32, 40] x) => (float[2, 16, 32, 40] y) {{
        a = Conv <pads = [1, 1, 1, 1]> (x, w)   s = Sin(a)
        codes, step, zero = DynamicQuantizeLinear(s)
        sums = ConvInteger <pads = [1, 1, 1, 1]> (codes, v, zero)
        steps = Div(b, step)   whole = Cast <to = 6> (steps)   biased = Add(sums, whole)
        real = Cast <to = 1> (biased)   y = Mul(real, step) }}"""
    constants = {"w": normal(16, 16, 3, 3, scale=0.1), "b": normal(16, 1, 1)}
    constants["v"] = RNG.integers(-9, 9, (16, 16, 3, 3), np.int8)
    model, inputs = as_model(model, constants=constants), {"x": normal(2, 16, 32, 40)}
    found = cpu.run(model, inputs, env={"TENON_DUMP": str(tmp_path)}, flags=["--cache="])["y"]
    expected = expected_outputs(model, inputs)[0]
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    source = "".join(file.read_text() for file in tmp_path.glob("cpu-*.c"))
    assert "sin" in source and "(double)" not in source
    ir = cpu.tenon("inspect", cpu.save(model), "--verbose", env={"TENON_PRINT_IR": "1"}).stderr
    assert re.search(r"reduce_min\(i\d, v\d+\[[^]]*, i\d % 16\]", ir)
