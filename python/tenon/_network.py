"""Models in their several forms, as the library's networks."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _native
from ._arrays import Port, read_port
from ._errors import InvalidArgument
from ._native import library

Path = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def path_bytes(path: Path) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise InvalidArgument(f"{path!r} is not a path")
    return encoded


def bytes_view(data: Any, what: str) -> np.ndarray:
    try:
        return np.frombuffer(data, np.uint8)
    except (TypeError, BufferError):
        raise TypeError(f"expected {what}, not {type(data).__name__}") from None


class Network:
    """One reference to a tn_network."""

    def __init__(self, handle: int | None = None) -> None:
        self.handle = ctypes.c_void_p(handle)
        self._destroy = library.tn_network_destroy

    def __del__(self) -> None:
        self._destroy(self.handle)

    @classmethod
    def read(cls, model: Any, folder: Path | None = None) -> "Network":
        """From a path, bytes or a ModelProto. The last two find external data in `folder`."""
        if isinstance(model, Network):
            return model
        network = cls()
        if is_path(model):
            library.tn_network_load(path_bytes(model), ctypes.byref(network.handle))
            return network
        if hasattr(model, "SerializeToString"):
            model = model.SerializeToString()
        data = bytes_view(model, "an ONNX model's path, its bytes or a ModelProto")
        where = None if folder is None else path_bytes(folder)
        library.tn_network_parse(data.ctypes.data, data.size, where, ctypes.byref(network.handle))
        return network

    def weights(self) -> Iterator[_native.NamedTensor]:
        """Views that last as this object does."""
        index = 0
        while library.tn_network_weight(
            self.handle, index, ctypes.byref(weight := _native.NamedTensor())
        ):
            yield weight
            index += 1

    def infer(self) -> list[Port]:
        """The outputs, with the types and the dimensions that follow from the inputs'."""
        ports: list[Port] = []
        report = _native.PortReport(lambda _, port: ports.append(read_port(port.contents)))
        library.tn_network_infer(self.handle, report, None)
        return ports
