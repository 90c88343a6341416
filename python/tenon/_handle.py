"""A tn_engine and the hooks that it calls. Engines, contexts and device arrays all share one."""

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol

from . import _native
from ._arrays import read_port
from ._errors import Cancelled, InvalidArgument
from ._native import library
from ._network import Path, path_bytes

Progress = Callable[[str, int, int], bool | None]


class Allocator(Protocol):
    """Supplies all of an engine's device memory. It may be called from any thread."""

    def allocate(self, size: int) -> int | None:
        """The address of `size` bytes, aligned to 256; None if there are none."""

    def release(self, address: int) -> None: ...


_logger = logging.getLogger("tenon")
_LEVELS = {1: logging.WARNING, 2: logging.INFO}


def choose(value: str | None, names: tuple[str | None, ...], what: str) -> int:
    if value not in names:
        listed = ", ".join(map(repr, names[1:]))
        raise InvalidArgument(f"the {what} is {value!r}, and must be {listed} or None")
    return names.index(value)


class Handle:
    def __init__(
        self,
        device: str | None,
        gpu: int | None,
        threads: int | None,
        cache: Path | None,
        trust_host_code: bool = False,
        progress: Progress | None = None,
        allocator: Allocator | None = None,
        log: Callable[[int, str], None] = _logger.log,
    ) -> None:
        self.pointer = ctypes.c_void_p()
        self._destroy = library.tn_engine_destroy
        if device is not None:
            device, _, ordinal = str(device).partition(":")
            if ordinal and not (ordinal.isdigit() and gpu in (None, int(ordinal))):
                raise InvalidArgument(f"'{device}:{ordinal}' is no device, or is not GPU {gpu}")
            gpu = int(ordinal) if ordinal else gpu
        self.gpu, self.threads = gpu or 0, threads
        # Output shapes by input shapes, as runs have found them.
        self.shapes: dict[tuple[Any, ...], Any] = {}
        self.refits: list[None] = []  # its length counts them
        # What a callback raised, for the call that it cancelled to raise again.
        self.raised: list[BaseException] = []
        self.options = _native.RuntimeOptions(
            device=choose(device, _native.DEVICES, "device"),
            gpu=self.gpu,
            threads=threads or 0,
            cache=None if cache is None else path_bytes(cache),
            trust_host_code=trust_host_code,
            hooks=ctypes.pointer(self._make_hooks(log, progress, allocator)),
        )

    def __del__(self) -> None:
        self._destroy(self.pointer)

    # The closures leave `self` out, so that dropping an engine frees its memory at once.
    def _make_hooks(
        self,
        log: Callable[[int, str], None],
        progress: Progress | None,
        allocator: Allocator | None,
    ) -> _native.Hooks:
        raised = self.raised

        def on_log(_: int, severity: int, message: bytes) -> None:
            log(_LEVELS.get(severity, logging.DEBUG), message.decode(errors="replace"))

        def on_progress(report: Progress, phase: bytes, done: int, total: int, go_on: Any) -> None:
            try:
                go_on[0] = report(phase.decode(), done, total) is not False
            except BaseException as error:
                raised[:] = [error]

        self._callbacks = callbacks = _native.Callbacks()
        self._log = _native.LogHook(on_log)
        hooks = _native.Hooks(
            user=ctypes.addressof(callbacks),
            log=_native.address_of(self._log),
            progress=_native.address_of(library.tnpy_progress),
        )
        if progress is not None:
            callbacks.progress = _native.ProgressHook(functools.partial(on_progress, progress))
        if allocator is not None:
            allocate, release = allocator.allocate, allocator.release

            def on_allocate(size: int, memory: Any) -> None:
                memory[0] = allocate(size)

            callbacks.allocate = _native.AllocateHook(on_allocate)
            self._release = _native.ReleaseHook(lambda _, address: release(address))
            hooks.allocate = _native.address_of(library.tnpy_allocate)
            hooks.release = _native.address_of(self._release)
        return hooks

    def compiling(self, function: Any, *arguments: Any, context: Any = None) -> None:
        """Calls into the library, open to Ctrl-C and to an exception from `progress`."""
        try:
            with _native.interruptible(context):
                function(*arguments)
        except Cancelled:
            if self.raised:
                raise self.raised.pop() from None
            raise

    def open(self, function: Any, *arguments: Any) -> "Handle":
        """`function` builds, loads or parses."""
        self.compiling(function, *arguments, ctypes.byref(self.options), ctypes.byref(self.pointer))
        pointer = self.pointer
        self.device = str(_native.DEVICES[library.tn_engine_device(pointer)])
        self.memory = _native.DEVICE_MEMORY if self.device == "cuda" else _native.HOST_MEMORY
        self.inputs = tuple(
            read_port(library.tn_engine_input(pointer, index).contents)
            for index in range(library.tn_engine_input_count(pointer))
        )
        self.outputs = tuple(
            read_port(library.tn_engine_output(pointer, index).contents)
            for index in range(library.tn_engine_output_count(pointer))
        )
        self.input_names = tuple(port.name for port in self.inputs)
        # The outputs' shapes may follow the value of one of these.
        self.possible_switches = tuple(
            port.name
            for port in self.inputs
            if port.kind == "tensor"
            and port.dtype == bool
            and port.shape is not None
            and set(port.shape) <= {1}
        )
        return self
