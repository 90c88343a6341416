"""Writes weights in each format that a refit reads."""

import json

import numpy as np
import onnx

from .cases import as_model

SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}


def save_weights(path, weights):
    """The path's suffix chooses among .onnx, .npz and .safetensors."""
    if path.suffix == ".npz":
        np.savez(path, **weights)
    elif path.suffix == ".onnx":
        onnx.save(as_model("g (float x) => (float y) { y = Neg(x) }", constants=weights), path)
    else:
        header, data = {"__metadata__": {"format": "np", "note": 'a "}" \\'}}, b""
        for name, array in weights.items():
            header[name] = {
                "dtype": SAFETENSORS_TYPES[array.dtype.name],
                "shape": array.shape,
                "data_offsets": [len(data), len(data) + array.nbytes],
            }
            data += array.tobytes()
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path
