"""Taps: the tensors inside a run."""

from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_void_p
from dataclasses import dataclass
from typing import Any

from . import _arrays, _native
from ._handle import Handle
from ._native import decode, library


@dataclass(frozen=True)
class Tap:
    """A tensor of a run, with the node that made it and the exporter's line of source.

    `recomputed` says that fusion kept it out of memory, so it was worked out aside.
    """

    name: str
    value: Any
    node: str
    operation: str
    source: str
    recomputed: bool


class _Tap(_native.Sized):
    _fields_ = [
        *((name, c_char_p) for name in ("name", "node", "operation", "source")),
        ("tensors", POINTER(_native.Tensor)),
        ("count", c_int),
        ("is_sequence", c_bool),
        ("recomputed", c_bool),
    ]


_Receiver = CFUNCTYPE(c_bool, c_void_p, POINTER(_Tap))


def _read_tap(tap: _Tap) -> Tap:
    arrays = [_arrays.copy_out(tap.tensors[index]) for index in range(tap.count)]
    value = None if tap.count == _native.ABSENT else arrays if tap.is_sequence else arrays[0]
    name, node, operation, source = map(decode, (tap.name, tap.node, tap.operation, tap.source))
    return Tap(name, value, node, operation, source, tap.recomputed)


def take_taps(handle: Handle, context: c_void_p, names: str | Sequence[str]) -> dict[str, Tap]:
    """Runs a context whose inputs are bound."""
    listed = ["*"] if names == "all" else [names] if isinstance(names, str) else names
    patterns = _native.names_of(listed)
    taps: dict[str, Tap] = {}

    def receive(_: int, found: Any) -> bool:
        try:
            tap = _read_tap(found.contents)
        except BaseException as error:
            handle.raised[:] = [error]
            return False
        taps[tap.name] = tap
        return True

    arguments = context, patterns, len(listed), _Receiver(receive), None
    handle.compiling(library.tn_context_tap, *arguments, context=context)
    return taps
