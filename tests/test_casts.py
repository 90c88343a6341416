"""Cast between the narrow types, and to and from text."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from support.nodes import on_a_gpu_and


def casts(source, *targets, opset=25, **attributes):
    """A model that casts one vector to each of the types."""
    nodes = [
        helper.make_node("Cast", ["x"], [f"y{i}"], to=target, **attributes)
        for i, target in enumerate(targets)
    ]
    inputs = [helper.make_tensor_value_info("x", source, ["N"])]
    outputs = [helper.make_tensor_value_info(f"y{i}", t, ["N"]) for i, t in enumerate(targets)]
    graph = helper.make_graph(nodes, "g", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def strings(*texts):
    return np.array(texts, dtype=object)


def check_exactly(device, model, *pairs):
    inputs = [{"x": x} for x, _ in pairs]
    device.check(model, *inputs, expected=[y for _, y in pairs], rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(TensorProto, "FLOAT6E2M3"), reason="onnx lacks six-bit floats")
@on_a_gpu_and("reference", "cpu")
def test_six_bit_floats_straddle_bytes_at_every_length(device):
    types = [TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2]
    narrow = [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]
    values = np.linspace(-33, 33, 1057, dtype=np.float32)
    pieces = [values[:n][::-1] for n in (1057, 1, 2, 3, 4)]
    model = casts(TensorProto.FLOAT, *types, opset=28)
    check_exactly(device, model, *[(x, [x.astype(t) for t in narrow]) for x in pieces])
    codes = np.arange(64, dtype=np.uint8).view(narrow[0])
    model = casts(types[0], TensorProto.FLOAT, opset=28)
    check_exactly(device, model, *[(codes[n:], [codes[n:].astype("f")]) for n in range(4)])


@pytest.mark.skipif(not hasattr(TensorProto, "FLOAT6E2M3"), reason="onnx lacks six-bit floats")
def test_six_bit_floats_are_read_from_one_integer_each(reference):
    model = casts(TensorProto.FLOAT6E3M2, TensorProto.FLOAT, opset=28)
    del model.graph.input[:]
    codes = [1, 63, 12, 40, 31]
    model.graph.initializer.add(
        name="x", data_type=TensorProto.FLOAT6E3M2, dims=[5], int32_data=codes
    )
    expected = np.array(codes, np.uint8).view(ml_dtypes.float6_e3m2fn).astype("f")
    np.testing.assert_array_equal(reference.run(model)["y0"], expected)


@pytest.mark.parametrize(
    "mode, saturate, exponents",
    [
        ("up", 1, [-127, -127, -126, 0, 1, 1, 127, 127, None]),
        ("down", 1, [-127, -127, -127, 0, 0, 0, 127, 127, None]),
        ("nearest", 0, [None, None, -126, 0, 0, 1, None, None, None]),
    ],
)
@on_a_gpu_and("cpu")
def test_powers_of_two_round_by_their_mode(device, mode, saturate, exponents):
    x = np.array([0, 2**-140, 1.5 * 2**-127, 1, 1.25, 1.5, 1.75 * 2**127, np.inf, np.nan], "f")
    codes = np.array([255 if e is None else e + 127 for e in exponents], np.uint8)
    model = casts(TensorProto.FLOAT, TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate)
    check_exactly(device, model, (x, [codes.view(ml_dtypes.float8_e8m0fnu)]))


def test_floats_beyond_a_packed_integer_wrap(reference):
    model = casts(TensorProto.FLOAT, TensorProto.INT4)
    x = np.array([-9, -8.5, 7.5, 8], "f")
    check_exactly(reference, model, (x, [np.array([7, -8, 7, -8]).astype(ml_dtypes.int4)]))


@on_a_gpu_and("reference")
def test_numbers_become_text(device):
    to_text = [
        (np.array([0.1, -0.0, 1e20, np.nan, -np.inf], "f"), ["0.1", "-0", "1e+20", "NaN", "-INF"]),
        (np.array([0.1, 1 / 3]), ["0.1", "0.3333333333333333"]),
        (np.array([2**64 - 1], np.uint64), ["18446744073709551615"]),
        (np.array([-8, 7]).astype(ml_dtypes.int4), ["-8", "7"]),
    ]
    for x, texts in to_text:
        model = casts(helper.np_dtype_to_tensor_dtype(x.dtype), TensorProto.STRING)
        check_exactly(device, model, (x, [strings(*texts)]))


@on_a_gpu_and("reference")
def test_text_becomes_numbers(device):
    model = casts(TensorProto.STRING, TensorProto.INT64, TensorProto.FLOAT)
    x = strings("9007199254740993", " -100.5 ", "1E3")
    check_exactly(device, model, (x, [np.array([2**53 + 1, -100, 1000]), x.astype("f")]))
    model = casts(TensorProto.STRING, TensorProto.FLOAT16)
    special = np.array([np.inf, -np.inf, np.nan], np.float16)
    check_exactly(device, model, (strings("+inf", "-INF", "nAn"), [special]))


def test_text_that_is_no_number_is_named(reference, tmp_path):
    onnx.save(casts(TensorProto.STRING, TensorProto.FLOAT), tmp_path / "m.onnx")
    inputs = reference.save_inputs({"x": strings("1", "12 apples")})
    result = reference.tenon("run", tmp_path / "m.onnx", "--inputs", inputs, status=2)
    assert "cannot read '12 apples' as a number" in result.stderr
