"""A small exported BERT, as ONNX Runtime's quantisers leave it."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from support import CASES, expected_outputs

CASE = CASES / "core" / "bert_dynamic"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dynamic(source, target, inputs):
    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True)


def static(source, target, inputs, **options):
    samples = iter([inputs])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    options |= {"op_types_to_quantize": ["MatMul"], "reduce_range": True}
    quantization.quantize_static(source, target, Reader(), **options)


def operators(source, target, inputs):
    unsigned, form = quantization.QuantType.QUInt8, quantization.QuantFormat.QOperator
    static(source, target, inputs, quant_format=form, activation_type=unsigned)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("quantize", [dynamic, static, operators])
def test_bert(device, quantize):
    ports = onnx.load(CASE / "model.onnx").graph.input
    files = [CASE / "test_data_set_0" / f"input_{i}.pb" for i in range(len(ports))]
    arrays = map(onnx.numpy_helper.to_array, map(onnx.load_tensor, files))
    inputs = {port.name: array for port, array in zip(ports, arrays, strict=True)}
    path = device.new_path("quantized.onnx")
    quantize(CASE / "model.onnx", path, inputs)
    expected = expected_outputs(onnx.load(path), inputs)[0]
    env = {"TENON_CUDA_TUNE": "0"}
    # One flipped code moves the outputs by a part of what quantising them does.
    for flags in [[], ["--precision=fp16"]][: 1 + (device.flag == "cuda")]:
        found = next(iter(device.run(path, inputs, flags=flags, env=env).values()))
        assert np.linalg.norm(found - expected) < (0.05 if flags else 0.01) * np.linalg.norm(
            expected
        )
