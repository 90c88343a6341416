"""Models of one node, whose ports follow from the arrays that are fed to it."""

import numpy as np
import pytest
from onnx import helper

from .cases import write_case

OPSETS = {"": 23, "ai.onnx.ml": 3, "com.microsoft": 1}


def on_a_gpu_and(*devices):
    """Limits a test's `device`, where compiling for each would take long and show nothing more."""
    chosen = [*devices, pytest.param("cuda", marks=pytest.mark.gpu)]
    return pytest.mark.parametrize("device", chosen, indirect=True)


def node_model(operator, inputs, outputs=1, *, versions=None, fixed=(), **attributes):
    """`operator` is "domain/Type" or "Type". `inputs` maps names to arrays, or to None where one is
    left out. Every dimension varies, but for those of the inputs named in `fixed`. `outputs` is a
    count, or a list of names."""
    domain, _, name = operator.rpartition("/")
    if isinstance(outputs, int):
        outputs = [f"y{i}" for i in range(outputs)]
    names = ["" if array is None else key for key, array in inputs.items()]
    node = helper.make_node(name, names, outputs, domain=domain, **attributes)
    ports = [
        helper.make_tensor_value_info(
            key,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            array.shape if key in fixed else [None] * array.ndim,
        )
        for key, array in given(inputs).items()
    ]
    results = [helper.make_empty_tensor_value_info(output) for output in outputs if output]
    imports = [helper.make_opsetid(*pair) for pair in (OPSETS | (versions or {})).items()]
    graph = helper.make_graph([node], "g", ports, results)
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def given(inputs):
    return {key: np.asarray(array) for key, array in inputs.items() if array is not None}


def check_nodes(device, cases, oracle="onnxruntime", **options):
    """Checks named (operator, inputs, outputs, attributes) tuples, all in one process."""
    folders = [
        write_case(
            device.new_path(name),
            node_model(operator, inputs, outputs, **attributes),
            given(inputs),
            oracle=oracle,
        )
        for name, (operator, inputs, outputs, attributes) in cases.items()
    ]
    device.check_cases(*folders, **options)


def refusal(device, operator, inputs, outputs=1, **attributes):
    """What the command says when it refuses to run the node."""
    model = device.save(node_model(operator, inputs, outputs, **attributes))
    return device.tenon(
        "run", model, "--inputs", device.save_inputs(given(inputs)), status=2
    ).stderr
