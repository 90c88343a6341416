"""Layers that differ only in their quantisers' numbers are compiled once."""

import re

import numpy as np
import pytest

from support import as_model
from support.codes import E4M3, check_exactly, small

UNTUNED = {"TENON_CUDA_TUNE": "0"}
# Small ones, powers of two, and neighbours that coincide.
ZEROS = [5, -3, 9, 1, 1, 16, -64, 64, 2, 2, 2, 40, -96, 7, -1, 32, 12]


def generated_bytes(device, model, flags=()):
    folder = device.new_path("kernels")
    env = UNTUNED | {"TENON_DUMP": str(folder), "TENON_CACHE": ""}
    assert "plain loops" not in device.inspect(model, env=env, flags=flags)
    sizes = [path.stat().st_size for path in folder.iterdir()]
    assert sizes
    return sum(sizes)


def test_fp8_scales(cuda):
    def layers(count):
        lines, constants = [], {"w": small("f", 16, 16), "sw": np.float32(0.3)}
        for i in range(count):
            constants[f"s{i}"] = np.float32(0.1 + i / 70)
            lines.append(f"""q{i} = trt.TRT_FP8QuantizeLinear(x{i}, s{i})
                d{i} = trt.TRT_FP8DequantizeLinear(q{i}, s{i})
                wq{i} = trt.TRT_FP8QuantizeLinear(w, sw)
                wd{i} = trt.TRT_FP8DequantizeLinear(wq{i}, sw)
                x{i + 1} = MatMul(d{i}, wd{i})""")
        text = f"""<ir_version: 10, opset_import: ["" : 21, "trt" : 1]>
            g (float[16, 16] x0) => (float[16, 16] x{count}) {{ {" ".join(lines)} }}"""
        return as_model(text, constants=constants)

    assert "1 steps once" in cuda.inspect(layers(12), env=UNTUNED)
    assert generated_bytes(cuda, layers(12)) == generated_bytes(cuda, layers(2))


def shifted_layers(count):
    """Each quantises its operand and its product, as ONNX Runtime does."""
    lines, constants = [], {"s": np.float32(0.5), "t": np.float32(4), "sw": np.float32(0.25)}
    for i in range(count):
        constants |= {f"z{i}": np.int8(ZEROS[2 * i]), f"u{i}": np.int8(ZEROS[2 * i + 1])}
        constants |= {f"w{i}": small(np.int8, 32, 32), f"b{i}": small("f", 32)}
        lines.append(f"""q{i} = QuantizeLinear(x{i}, s, z{i})
            d{i} = DequantizeLinear(q{i}, s, z{i})     wd{i} = DequantizeLinear(w{i}, sw)
            p{i} = MatMul(d{i}, wd{i})                 r{i} = QuantizeLinear(p{i}, t, u{i})
            e{i} = DequantizeLinear(r{i}, t, u{i})     x{i + 1} = Add(e{i}, b{i})""")
    return f"g (float[24, 32] x0) => (float[24, 32] x{count}) {{ {' '.join(lines)} }}", constants


def test_zero_points(device):
    if device.name == "reference":
        pytest.skip("it generates no source")
    few, many = (as_model(text, constants=c) for text, c in map(shifted_layers, (3, 8)))
    assert generated_bytes(device, many) == generated_bytes(device, few)


def test_each_layer_is_given_its_own_zero_points(device):
    text, constants = shifted_layers(8)
    check_exactly(device, text, {"x0": small("f", 24, 32) * 9}, constants, env=UNTUNED)


def attention_layers(count, dtype):
    """Its scales end up in the softmax's exponent and in the result's factor."""
    lines, constants = [], {"z": np.zeros((), dtype), "sp": np.float32(1 / 120)}
    for i in range(count):
        constants[f"s{i}"] = np.float32(0.021 + i / 310)
        lines.append(f"""q{i} = QuantizeLinear(x{i}, s{i}, z)
            d{i} = DequantizeLinear(q{i}, s{i}, z)     k{i} = Transpose <perm = [0, 2, 1]> (d{i})
            r{i} = MatMul(d{i}, k{i})                  p{i} = Softmax(r{i})
            pq{i} = QuantizeLinear(p{i}, sp, z)        pd{i} = DequantizeLinear(pq{i}, sp, z)
            x{i + 1} = MatMul(pd{i}, d{i})""")
    text = f"g (float[2, 40, 32] x0) => (float[2, 40, 32] x{count}) {{ {' '.join(lines)} }}"
    return as_model(text, constants=constants)


@pytest.mark.parametrize("dtype", [np.int8, E4M3])
def test_attention_s_scales(cuda, dtype):
    flags = ["--precision=fp16"]
    few, many = attention_layers(3, dtype), attention_layers(6, dtype)
    assert cuda.inspect(many, env=UNTUNED, flags=flags).count("  attention ") == 6
    assert generated_bytes(cuda, many, flags) == generated_bytes(cuda, few, flags)


def test_unquantised_attention_has_its_scale_as_a_literal(cuda):
    model = """g (float16[2, 40, 24] x) => (float16[2, 40, 24] y) {
        scale = Constant<value = float16 {13959}>()
        k = Transpose <perm = [0, 2, 1]> (x)    r = MatMul(x, k)    s = Mul(r, scale)
        p = Softmax(s)                          y = MatMul(p, x) }"""
    folder = cuda.new_path("kernels")
    cuda.inspect(model, env=UNTUNED | {"TENON_DUMP": str(folder), "TENON_CACHE": ""})
    sources = "".join(path.read_text() for path in folder.glob("attention*"))
    scales = re.findall(r"#define \w+_SCALE (.*)", sources)
    assert scales
    assert not any("args" in scale for scale in scales)
