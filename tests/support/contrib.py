"""Single nodes as cases: (operator, inputs, outputs, attributes), with inputs named by position."""

import numpy as np
import onnxruntime
import pytest

from .cases import expected_outputs, write_case
from .nodes import given, node_model, refusal


def ms(name, *arrays, outputs=1, **attributes):
    """A node of ONNX Runtime's domain."""
    return f"com.microsoft/{name}", {f"x{i}": x for i, x in enumerate(arrays)}, outputs, attributes


def model_of(case):
    operator, inputs, outputs, attributes = case
    return node_model(operator, inputs, outputs, **attributes)


def outputs_of(case):
    """As ONNX Runtime has them."""
    return expected_outputs(model_of(case), given(case[1]))


def check_defined(device, cases, **options):
    """Each is a node, followed by its outputs."""
    folders = [
        write_case(
            device.new_path(name),
            model_of(case),
            given(case[1]),
            expected=[[y if y.dtype != "d" else y.astype("f") for y in outputs]],
        )
        for name, (case, *outputs) in cases.items()
    ]
    device.check_cases(*folders, **options)


def check_fault(device, case, words, changes=None):
    """Asserts that the node is refused by name, with some inputs or attributes changed."""
    operator, inputs, outputs, attributes = case
    inputs, attributes = dict(inputs), dict(attributes)
    for name, value in (changes or {}).items():
        (inputs if name in inputs else attributes)[name] = value
    message = refusal(device, operator, inputs, outputs, **attributes)
    assert words in message and "node y0" in message


def prepacked(rows, bits, architecture=80):
    """Bytes [..., columns, depth * bits / 8] in the order of ONNX Runtime's CUDA kernels."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = rows[..., None] >> shifts & 2**bits - 1
    codes = np.moveaxis(codes.reshape(-1, 16 // bits, 4, 2), 1, 3)
    if architecture == 80:
        codes = codes.reshape(-1, 16 // bits, rows.shape[-1] * len(shifts) // 64, 64).swapaxes(1, 2)
    return (codes.reshape(*rows.shape, -1) << shifts).sum(-1, dtype=np.uint8)


# `make test-gpu` takes the machine's own packages, which may be older than requirements.txt asks.
needs_recent_oracle = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="ONNX Runtime has these operators from 1.32 on",
)
