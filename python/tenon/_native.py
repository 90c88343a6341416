"""tenon.h and python/native, as ctypes declares them."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from typing import Any, ClassVar

from ._errors import BY_STATUS, Cancelled, Error, InvalidArgument
from ._files import native_folder

ABSENT = -1
INTERRUPTED = -1
HOST_MEMORY, DEVICE_MEMORY = 0, 1
KINDS = ("tensor", "sequence", "optional tensor", "optional sequence")
DEVICES = (None, "cuda", "cpu", "reference")
PRECISIONS = (None, "tf32", "fp16", "bf16")

Sizes = POINTER(c_int64)


class Sized(Structure):
    """A struct that starts with its size."""

    _fields_: ClassVar[Any] = [("size", c_size_t)]

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class String(Structure):
    _fields_ = [("bytes", c_void_p), ("length", c_size_t)]


class Tensor(Structure):
    _fields_ = [
        ("type", c_int),
        ("rank", c_int),
        ("shape", Sizes),
        ("data", c_void_p),
        ("memory", c_int),
    ]

    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape[: self.rank]) if self.rank > 0 else ()


class NamedTensor(Structure):
    _fields_ = [("name", c_char_p), ("tensor", Tensor)]


class NamedShape(Structure):
    _fields_ = [("name", c_char_p), ("rank", c_int), ("shape", Sizes)]


class Port(Sized):
    _fields_ = [
        ("name", c_char_p),
        ("kind", c_int),
        ("type", c_int),
        ("rank", c_int),
        ("shape", Sizes),
        ("axis_names", POINTER(c_char_p)),
    ]


class Hooks(Sized):
    _fields_ = [(name, c_void_p) for name in ("user", "log", "progress", "allocate", "release")]


class RuntimeOptions(Sized):
    _fields_ = [
        ("device", c_int),
        ("gpu", c_int),
        ("threads", c_int),
        ("cache", c_char_p),
        ("trust_host_code", c_bool),
        ("hooks", POINTER(Hooks)),
    ]


class BuildOptions(Sized):
    _fields_ = [
        ("precision", c_int),
        ("shapes", POINTER(NamedShape)),
        ("shape_count", c_int),
        ("architecture", c_int),
        ("deterministic", c_bool),
        ("unoptimized", c_bool),
        ("sealed", c_bool),
        ("min_shapes", POINTER(NamedShape)),
        ("min_shape_count", c_int),
        ("max_shapes", POINTER(NamedShape)),
        ("max_shape_count", c_int),
        ("architectures", POINTER(c_int)),
        ("architecture_count", c_int),
        ("keep_float32", POINTER(c_char_p)),
        ("keep_float32_count", c_int),
    ]


class ContextOptions(Sized):
    _fields_ = [("allocate_output", c_void_p), ("user", c_void_p), ("scratch_limit", c_size_t)]


STATISTICS = (
    "launches",
    "weight_bytes",
    "context_bytes",
    "variants",
    "compiler_calls",
    "allocations",
)


class Statistics(Sized):
    _fields_ = [(name, c_int64) for name in STATISTICS]


class Input(Structure):
    _fields_ = [("name", c_char_p), ("tensors", POINTER(Tensor)), ("count", c_int)]


class Output(Structure):
    _fields_ = [("name", c_char_p), ("data", c_void_p), ("capacity", c_size_t), ("memory", c_int)]


class Call(Structure):
    _fields_ = [
        ("context", c_void_p),
        ("inputs", POINTER(Input)),
        ("outputs", POINTER(Output)),
        ("input_count", c_int),
        ("output_count", c_int),
        ("stream", c_void_p),
        ("main_thread", ctypes.c_ulong),
        ("waits", c_bool),
        ("resized", c_bool),
        ("may_switch", c_bool),
    ]


LogHook = CFUNCTYPE(None, c_void_p, c_int, c_char_p)
ProgressHook = CFUNCTYPE(None, c_char_p, c_int64, c_int64, POINTER(c_bool))
AllocateHook = CFUNCTYPE(None, c_size_t, POINTER(c_void_p))
ReleaseHook = CFUNCTYPE(None, c_void_p, c_void_p)
PortReport = CFUNCTYPE(None, c_void_p, POINTER(Port))


class Callbacks(Structure):
    _fields_ = [("progress", ProgressHook), ("allocate", AllocateHook)]


def decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def encode(name: str) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise InvalidArgument(f"{name!r} is not a name")
    return name.encode(errors="surrogateescape")


def check(status: int, *_: Any) -> None:
    """Raises the library's last error, unless the status is TN_OK."""
    if status:
        raise BY_STATUS.get(status, Error)(library.tn_last_error().decode(errors="replace"))


# Any pointer is declared as `P`. A result of STATUS is checked, and raises.
P, STATUS = c_void_p, object()
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "tn_version": (c_char_p,),
    "tn_last_error": (c_char_p,),
    "tn_text_destroy": (None, P),
    "tn_convert": (STATUS, c_int, P, c_int, P, c_int64),
    "tn_network_load": (STATUS, c_char_p, P),
    "tn_network_parse": (STATUS, P, c_size_t, c_char_p, P),
    "tn_network_create": (STATUS, c_int, P),
    "tn_network_add_input": (STATUS, P, P),
    "tn_network_add_constant": (STATUS, P, c_char_p, P),
    "tn_network_add_operation": (STATUS, P, P),
    "tn_network_add_output": (STATUS, P, P),
    "tn_network_destroy": (None, P),
    "tn_network_weight": (c_bool, P, c_int, P),
    "tn_network_infer": (STATUS, P, P, P),
    "tn_plugin_load": (STATUS, c_char_p),
    "tn_is_engine_file": (c_bool, c_char_p),
    "tn_engine_build": (STATUS, P, P, P, P),
    "tn_engine_load": (STATUS, c_char_p, P, P),
    "tn_engine_parse": (STATUS, P, c_size_t, P, P),
    "tn_engine_save": (STATUS, P, c_char_p),
    "tn_engine_serialize": (STATUS, P, P, c_size_t, P),
    "tn_engine_refit": (STATUS, P, P, c_int),
    "tn_engine_destroy": (None, P),
    "tn_engine_device": (c_int, P),
    "tn_engine_options": (POINTER(BuildOptions), P),
    "tn_engine_network": (P, P),
    "tn_engine_scratch_size": (STATUS, P, P),
    "tn_engine_allocate": (STATUS, P, c_size_t, P),
    "tn_engine_release": (None, P, P),
    "tn_engine_input_count": (c_int, P),
    "tn_engine_output_count": (c_int, P),
    "tn_engine_input": (POINTER(Port), P, c_int),
    "tn_engine_output": (POINTER(Port), P, c_int),
    "tn_engine_describe": (STATUS, P, P),
    "tn_context_create": (STATUS, P, P, P),
    "tn_context_destroy": (None, P),
    "tn_context_set_input": (STATUS, P, c_char_p, P),
    "tn_context_set_output": (STATUS, P, c_char_p, P, c_size_t, c_int),
    "tn_context_output_bound": (STATUS, P, c_char_p, P),
    "tn_context_output_shape": (STATUS, P, c_char_p, P),
    "tn_context_scratch_size": (STATUS, P, P),
    "tn_context_set_scratch": (STATUS, P, P, c_size_t),
    "tn_context_run": (STATUS, P, P),
    "tn_context_copy": (STATUS, P, P, c_int, P, c_int, c_size_t, P),
    "tn_context_wait": (STATUS, P),
    "tn_context_cancel": (None, P),
    "tn_context_output": (STATUS, P, c_char_p, P),
    "tn_context_read_output": (STATUS, P, c_char_p, P, P),
    "tn_context_time": (STATUS, P, c_int, POINTER(c_double)),
    "tn_context_statistics": (STATUS, P, P),
    "tn_context_tap": (STATUS, P, P, c_int, P, P),
    "tn_context_compare": (STATUS, P, P, P),
    "tn_comparison_node": (c_char_p, P),
    "tn_comparison_report": (STATUS, P, c_int, P),
    "tn_comparison_destroy": (None, P),
    "tnpy_watch": (None, P),
    "tnpy_unwatch": (c_bool,),
    "tnpy_bind": (STATUS, P),
    "tnpy_run": (c_int, P),
}


def _declare(path: str) -> ctypes.CDLL:
    opened = ctypes.CDLL(path)
    for name, (result, *arguments) in FUNCTIONS.items():
        function = getattr(opened, name)
        function.argtypes = arguments
        function.restype = c_int if result is STATUS else result
        if result is STATUS:
            function.errcheck = check
    return opened


# libtenon's symbols are found through the library that links it. Calls release the GIL.
PATH = str(native_folder() / "libtenon_python.so")
library = _declare(PATH)


repeater = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("tnpy_repeater", library))


def address_of(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


def sizes_of(shape: Any) -> "ctypes.Array[c_int64]":
    return (c_int64 * len(shape))(*shape)


def names_of(names: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(names))(*map(encode, names))


def take_text(text: c_void_p) -> str:
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        library.tn_text_destroy(text)


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@contextlib.contextmanager
def interruptible(context: c_void_p | None = None) -> Iterator[None]:
    """Lets Ctrl-C stop a build, or a run of this context."""
    if not is_main_thread():
        yield
        return
    cancelled = None
    library.tnpy_watch(context)
    try:
        yield
    except Cancelled as error:
        cancelled = error
    finally:
        interrupted = library.tnpy_unwatch()
    # A KeyboardInterrupt that rose inside a callback was lost there.
    if cancelled:
        raise KeyboardInterrupt() if interrupted else cancelled
