"""Comparing every tensor of a run with what it should be."""

import ctypes
import json
from collections.abc import Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_double, c_int, c_void_p
from dataclasses import dataclass, field
from typing import Any

from . import _arrays, _native
from ._handle import Handle
from ._libraries import host_array
from ._native import library

_TEXT, _JSON, _HTML = range(3)
_CANCELLED = 8


@dataclass(frozen=True)
class Comparison:
    """True if it passed. Printing it gives the report, and a notebook shows the page."""

    node: str | None  # the first that is wrong
    text: str = field(repr=False)
    details: dict[str, Any] = field(repr=False)  # as `tenon compare --json` writes them
    html: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.node is None

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


class _Tolerance(ctypes.Structure):
    _fields_ = [("pattern", c_char_p), ("rtol", c_double), ("atol", c_double)]


_Expected = CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(_native.Tensor))


class _Options(_native.Sized):
    _fields_ = [
        ("expected", _Expected),
        ("user", c_void_p),
        ("against", c_char_p),
        ("tolerances", POINTER(_Tolerance)),
        ("tolerance_count", c_int),
        ("finite", c_bool),
        ("pictures", c_bool),
    ]


def compare(
    handle: Handle,
    context: c_void_p,
    against: Mapping[str, Any] | None,
    rtol: float | None,
    atol: float | None,
    finite: bool,
) -> Comparison:
    """Runs a context whose inputs are bound."""
    tolerance = _Tolerance(None, *(-1 if x is None else x for x in (rtol, atol)))
    options = _Options(
        tolerances=ctypes.pointer(tolerance), tolerance_count=1, finite=finite, pictures=True
    )
    kept: list[Any] = []

    def expected(_: int, encoded: bytes, tensor: Any) -> int:
        name = _native.decode(encoded)
        try:
            if against is not None and name in against:
                kept[:] = _arrays.host_tensor(host_array(against[name], name), name)
                tensor[0] = kept[0]
        except BaseException as error:
            handle.raised[:] = [error]
            return _CANCELLED
        return 0

    if against is not None:
        options.expected, options.against = _Expected(expected), b"the given arrays"
    made = c_void_p()

    def report(form: int) -> str:
        text = c_void_p()
        library.tn_comparison_report(made, form, byref(text))
        return _native.take_text(text)

    try:
        handle.compiling(
            library.tn_context_compare, context, byref(options), byref(made), context=context
        )
        node = library.tn_comparison_node(made)
        name = None if node is None else _native.decode(node)
        return Comparison(name, report(_TEXT), json.loads(report(_JSON)), report(_HTML))
    finally:
        library.tn_comparison_destroy(made)
