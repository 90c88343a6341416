"""Writes models and their data as cases in ONNX's test layout.

A value is an array, a list of arrays (a sequence), or None (an empty optional).
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSET = 21


def as_model(model, opset=OPSET, constants=None):
    """A ModelProto from itself, or from ONNX's text syntax, whose header may be left out.

    `constants` maps names to arrays that become initialisers.
    """
    if isinstance(model, str):
        if not model.lstrip().startswith("<"):
            imports = [helper.make_opsetid("", opset)]
            version = max(helper.find_min_ir_version_for(imports), 7)
            model = f'<ir_version: {version}, opset_import: ["" : {opset}]>\n{model}'
        model = onnx.parser.parse_model(model)
    elif constants:
        model = onnx.load_from_string(model.SerializeToString())
    for name, array in (constants or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def expected_outputs(model, inputs, oracle="onnxruntime"):
    """The model's outputs, in order, from "onnxruntime" or "reference" (onnx.reference)."""
    inputs = {name: _array_if_scalar(value) for name, value in inputs.items()}
    if oracle == "reference":
        return ReferenceEvaluator(model).run(None, inputs)
    assert oracle == "onnxruntime", oracle
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def write_case(folder, model, *data_sets, expected=None, oracle="onnxruntime"):
    """Writes a case with one data set for each dictionary of inputs, and returns its folder.

    `expected` holds a list of outputs for each data set; without it, the oracle computes them.
    """
    model = as_model(model)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    for number, inputs in enumerate(data_sets or [{}]):
        outputs = expected[number] if expected else expected_outputs(model, inputs, oracle)
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        for index, port in enumerate(port for port in model.graph.input if port.name in inputs):
            (data / f"input_{index}.pb").write_bytes(_serialize(inputs[port.name], port))
        for index, (value, port) in enumerate(zip(outputs, model.graph.output, strict=True)):
            (data / f"output_{index}.pb").write_bytes(_serialize(value, port))
    return folder


def _array_if_scalar(value):
    return np.asarray(value) if isinstance(value, np.generic) else value


def _tensor(value, name=""):
    array = np.asarray(value)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


def _serialize(value, port):
    if isinstance(value, list) and not port.type.HasField("tensor_type"):
        tensors = [_tensor(element) for element in value]
        proto = helper.make_sequence(port.name, onnx.SequenceProto.TENSOR, tensors)
    else:
        proto = None if value is None else _tensor(value, port.name)
    if port.type.HasField("optional_type"):
        held = port.type.optional_type.elem_type
        is_sequence = held.HasField("sequence_type")
        optional = onnx.OptionalProto(name=port.name)
        optional.elem_type = optional.SEQUENCE if is_sequence else optional.TENSOR
        if proto is not None:
            (optional.sequence_value if is_sequence else optional.tensor_value).CopyFrom(proto)
        proto = optional
    return proto.SerializeToString()
