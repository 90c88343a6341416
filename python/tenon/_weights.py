"""New weights for an engine, from arrays or from a file."""

import json
import mmap
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _arrays, _native
from ._errors import FileError, InvalidArgument
from ._libraries import host_array
from ._network import Network, Path, is_path

_SAFETENSORS_TYPES = {
    **{"F32": 1, "U8": 2, "I8": 3, "U16": 4, "I16": 5, "I32": 6, "I64": 7, "BOOL": 9, "F16": 10},
    **{"F64": 11, "U32": 12, "U64": 13, "C64": 14, "BF16": 16, "F8_E4M3": 17, "F8_E5M2": 19},
    **{"F8_E8M0": 24},
}


def _read_safetensors(data: mmap.mmap) -> dict[str, np.ndarray]:
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    raw = np.frombuffer(data, np.uint8, offset=start)
    return {
        name: raw[slice(*entry["data_offsets"])]
        .view(_arrays.DTYPES[_SAFETENSORS_TYPES[entry["dtype"]]])
        .reshape(entry["shape"])
        for name, entry in entries.items()
    }


def _read_file(path: Path) -> Mapping[str, Any] | Network:
    try:
        with open(path, "rb") as file:
            head = file.read(10)
            if head[:2] == b"PK":
                with np.load(path) as archive:
                    return dict(archive)
            if head[5:] == b'\0\0\0{"' or head[5:] == b"\0\0\0{}":
                return _read_safetensors(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InvalidArgument(f"{path} is damaged, or holds no weights: {error!r}") from None
    return Network.read(path)


def read_weights(source: Any) -> tuple[list[_native.NamedTensor], Any]:
    """The tensors of a mapping, a file or an ONNX model, and what must stay alive for them."""
    if is_path(source):
        source = _read_file(source)
    elif not isinstance(source, Mapping):
        source = Network.read(source)
    if isinstance(source, Network):
        return list(source.weights()), source
    weights, kept = [], []
    for name, value in source.items():
        tensor, owner = _arrays.host_tensor(host_array(value, name), name)
        weights.append(_native.NamedTensor(_native.encode(name), tensor))
        kept.append(owner)
    return weights, kept
