"""Models that no exporter writes, each of which once crashed the library under `make fuzz`."""

import numpy as np
import pytest
from onnx import helper

import tenon
from support import as_model

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)


def undeclared(text):
    model = as_model(text)
    for output in model.graph.output:
        output.CopyFrom(helper.make_empty_tensor_value_info(output.name))
    return model


@pytest.mark.parametrize("rows", ["N", "3"])
def test_an_undeclared_output_may_be_a_sequence(rows):
    model = undeclared(f"g (float[{rows}, 2] x) => (float y) {{ y = SplitToSequence(x) }}")
    engine = tenon.compile(model, device="reference")
    assert engine.outputs[0].kind == "sequence"
    np.testing.assert_array_equal(engine.run({"x": ROWS})["y"], ROWS[:, None])


@pytest.mark.parametrize("rows", ["N", "3"])
def test_a_sequence_that_is_declared_a_tensor(rows):
    model = as_model(f"g (float[{rows}, 2] x) => (float[3, 2] y) {{ y = SplitToSequence(x) }}")
    with pytest.raises(tenon.Error, match="'y' is declared a tensor, and is not one"):
        tenon.compile(model, device="reference").run({"x": ROWS})


def test_a_shape_for_an_input_of_no_type(reference, tmp_path):
    model = as_model("g (float[2] x, float[2] m) => (float[2] y) { y = Neg(x) }")
    model.graph.input[1].ClearField("type")
    flags = ["--shape", "m:2", "-o", tmp_path / "engine"]
    result = reference.tenon("build", reference.save(model), *flags, status=2)
    assert "gives input 'm' no element type" in result.stderr


def test_products_of_8_bit_floats(device):
    model = """g (float[3, 2] x) => (float[3, 3] y, float[1, 1, 2, 1] z) {
        a = Cast<to = 17>(x)  b = Transpose(a)  p = MatMul(a, b)  y = Cast<to = 1>(p)
        image = Unsqueeze(a, axes)  whole = Cast<to = 17>(ones)
        q = Conv(image, whole)  z = Cast<to = 1>(q) }"""
    constants = {"axes": np.int64([0, 1]), "ones": np.ones((1, 1, 2, 2), np.float32)}
    x = np.float32([[0, 1], [2, -1], [1, 0.5]])
    found = device.run(model, {"x": x}, constants=constants)
    np.testing.assert_array_equal(found["y"], x @ x.T)
    np.testing.assert_array_equal(found["z"].ravel(), [2, 2.5])
