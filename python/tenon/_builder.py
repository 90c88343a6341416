"""Builds a network through the library's calls, which have no limit of 2 GB."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from typing import Any

import numpy as np

from . import _arrays, _native
from ._native import encode, library, names_of
from ._network import Network

_FLOAT, _INT, _STRING, _FLOATS, _INTS = 1, 2, 3, 6, 7


class _Attribute(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("kind", c_int), ("count", c_int), ("values", c_void_p)]


class _Operation(_native.Sized):
    _fields_ = [
        ("type", c_char_p),
        ("domain", c_char_p),
        ("name", c_char_p),
        ("inputs", POINTER(c_char_p)),
        ("input_count", c_int),
        ("outputs", POINTER(c_char_p)),
        ("output_count", c_int),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_int),
    ]


def _attribute(name: str, value: Any, kept: list[Any]) -> _Attribute:
    is_list = isinstance(value, list | tuple)
    items = list(value) if is_list else [value]
    if isinstance(value, str):
        kind, array = _STRING, np.array(items, object)
    elif any(isinstance(item, float) for item in items):
        kind, array = _FLOATS if is_list else _FLOAT, np.array(items, np.float32)
    else:
        kind, array = _INTS if is_list else _INT, np.array(items, np.int64)
    _, address, owner = _arrays.lay_out(array, name)
    kept.append(owner)
    return _Attribute(encode(name), kind, len(items), address)


class Builder(Network):
    def __init__(self, opset: int) -> None:
        super().__init__()
        library.tn_network_create(opset, byref(self.handle))

    def add_input(self, name: str, code: int, shape: Sequence[int | str]) -> None:
        """A dimension that varies is given as its name."""
        port = _native.Port(
            name=encode(name),
            type=code,
            rank=len(shape),
            shape=_native.sizes_of([-1 if isinstance(size, str) else size for size in shape]),
            axis_names=names_of([size if isinstance(size, str) else "" for size in shape]),
        )
        library.tn_network_add_input(self.handle, byref(port))

    def add_constant(self, name: str, array: np.ndarray) -> None:
        tensor, _owner = _arrays.host_tensor(array, name)
        library.tn_network_add_constant(self.handle, encode(name), byref(tensor))

    def add_operation(
        self,
        kind: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> None:
        kept: list[Any] = []
        listed = [_attribute(name, value, kept) for name, value in attributes.items()]
        operation = _Operation(
            type=encode(kind),
            name=encode(outputs[0]),
            inputs=names_of(inputs),
            input_count=len(inputs),
            outputs=names_of(outputs),
            output_count=len(outputs),
            attributes=(_Attribute * len(listed))(*listed),
            attribute_count=len(listed),
        )
        library.tn_network_add_operation(self.handle, byref(operation))

    def add_output(self, name: str) -> None:
        library.tn_network_add_output(self.handle, byref(_native.Port(name=encode(name), rank=-1)))
