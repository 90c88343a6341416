"""IExecutionContext. Addresses are of the engine's device: a GPU's memory, or else the host's."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref
from typing import Any

from .. import _native
from .._arrays import CODES, byte_count
from .._errors import Error, InvalidArgument, OutOfMemory
from .._libraries import stream_handle
from .._native import encode, library
from ._basics import Dims, ILogger, Object

ALIGNMENT = 256
# TensorRT is never told how large a buffer is.
UNKNOWN_CAPACITY = 1 << 62


class IOutputAllocator(Object):
    """Define reallocate_output or reallocate_output_async, and notify_shape."""

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


def _reported(method: Callable[..., None]) -> Callable[..., bool]:
    """TensorRT logs a failure, and returns False."""

    @functools.wraps(method)
    def call(self: "IExecutionContext", *arguments: Any, **keywords: Any) -> bool:
        try:
            method(self, *arguments, **keywords)
        except Error as error:
            self.engine._logger.log(ILogger.ERROR, str(error))
            return False
        return True

    return call


class IExecutionContext(Object):
    all_shape_inputs_specified = True

    def __init__(self, engine: Any) -> None:
        self.engine, self.name, self.active_optimization_profile = engine, "", 0
        self._context = engine.engine.context()
        self._pointer, self._memory = self._context._pointer, engine.engine._handle.memory
        self._shapes: dict[str, tuple[int, ...]] = {
            name: tuple(engine.get_tensor_shape(name))
            for name, port in engine._inputs.items()
            if port.shape is not None and -1 not in engine.get_tensor_shape(name)
        }
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, Any] = {}
        self._outputs = [name for name in engine._ports if name not in engine._inputs]
        self._has_run = False  # at the present shapes
        for name, shape in self._shapes.items():
            self._bind(name, shape)

    # ---- Shapes ----

    def _bind(self, name: str, shape: Sequence[int], value: ctypes.c_bool | None = None) -> None:
        # Until an address is set, one that is never read stands in for it.
        port, address = self.engine._inputs.get(name), self._addresses.get(name) or ALIGNMENT
        sizes, code = _native.sizes_of(shape), CODES[port.dtype] if port else 0
        tensor = _native.Tensor(code, len(shape), sizes, address, self._memory)
        if value is not None:
            tensor.data, tensor.memory = ctypes.addressof(value), _native.HOST_MEMORY
        library.tn_context_set_input(self._pointer, encode(name), byref(tensor))

    @_reported
    def set_input_shape(self, name: str, shape: Iterable[int]) -> None:
        sizes = tuple(Dims(shape))
        self._bind(name, sizes)
        self._has_run &= sizes == self._shapes.get(name)
        self._shapes[name] = sizes

    def set_binding_shape(self, binding: int | str, shape: Iterable[int]) -> bool:
        return self.set_input_shape(self.engine._name(binding), shape)

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    def infer_shapes(self) -> list[str]:
        """The inputs that still need a shape."""
        return [name for name in self.engine._inputs if name not in self._shapes]

    def _ask(self, function: Any, name: str) -> _native.Tensor:
        found = _native.Tensor()
        function(self._pointer, encode(name), byref(found))
        return found

    def _foresee(self, function: Any, name: str) -> list[tuple[int, Dims | None]]:
        """An output's type and shape, at each setting of a switch that suits the inputs' shapes.

        A script asks before it has filled its inputs, so the switch's own memory must not be read.
        """
        switches = self.engine.engine._handle.possible_switches
        answers, failures = [], []
        try:
            for setting in map(ctypes.c_bool, (False, True) if switches else (False,)):
                for switch in switches:
                    self._bind(switch, self._shapes[switch], setting)
                try:
                    found = self._ask(function, name)
                    answers.append((found.type, None if found.rank < 0 else Dims(found.sizes())))
                except Error as error:
                    failures.append(error)
        finally:
            for switch in switches:
                self._bind(switch, self._shapes[switch])
        if not answers:
            raise failures[0]
        return answers

    def _output_shape(self, name: str) -> Dims:
        if self._has_run:
            return Dims(self._ask(library.tn_context_output, name).sizes())
        shapes = [
            shape or Dims(()) for _, shape in self._foresee(library.tn_context_output_shape, name)
        ]
        if len(shapes[0]) != len(shapes[-1]):
            return self.engine.get_tensor_shape(name)
        return Dims([a if a == b else -1 for a, b in zip(shapes[0], shapes[-1], strict=True)])

    def get_tensor_shape(self, name: str) -> Dims:
        """A dimension that depends on data is -1 before a run, and its true size after one."""
        if name in self._shapes:
            return Dims(self._shapes[name])
        if name in self._outputs and self.all_binding_shapes_specified:
            try:
                return self._output_shape(name)
            except Error as error:
                self.engine._logger.log(ILogger.ERROR, str(error))
        return self.engine.get_tensor_shape(name)

    def get_binding_shape(self, binding: int | str) -> Dims:
        return self.get_tensor_shape(self.engine._name(binding))

    def get_tensor_strides(self, name: str) -> Dims:
        shape, strides = self.get_tensor_shape(name), [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return Dims(strides[: len(shape)])

    def get_strides(self, binding: int | str) -> Dims:
        return self.get_tensor_strides(self.engine._name(binding))

    def get_max_output_size(self, name: str) -> int:
        """In bytes; -1 if the inputs' shapes are not all set, or if it has no bound."""
        if name not in self._outputs or not self.all_binding_shapes_specified:
            return -1
        sizes = [
            -1 if shape is None or -1 in shape else byte_count(code, tuple(shape))
            for code, shape in self._foresee(library.tn_context_output_bound, name)
        ]
        return -1 if -1 in sizes else max(sizes)

    @_reported
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> None:
        if not 0 <= profile_index < self.engine.num_optimization_profiles:
            raise InvalidArgument(f"the engine has no optimisation profile {profile_index}")
        self.active_optimization_profile = profile_index

    # ---- Memory ----

    @_reported
    def set_tensor_address(self, name: str, memory: Any) -> None:
        if name not in self.engine._ports:
            raise InvalidArgument(f"the engine has no tensor named '{name}'")
        address = int(memory or 0)
        if address != self._addresses.get(name):
            self._addresses[name] = address
            if name in self._shapes:
                self._bind(name, self._shapes[name])

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    @_reported
    def set_output_allocator(self, name: str, output_allocator: Any) -> None:
        if name not in self._outputs:
            raise InvalidArgument(f"the engine has no output named '{name}'")
        self._allocators[name] = output_allocator

    def get_output_allocator(self, name: str) -> Any:
        return self._allocators.get(name)

    def set_device_memory(self, memory: int, size: int = 0) -> None:
        """The context takes its own."""

    def _deliver(self, name: str, allocator: Any, stream: int) -> None:
        """Copies an output from the context's memory to the allocator's."""
        found = self._ask(library.tn_context_output, name)
        size = byte_count(found.type, found.sizes())
        request = name, self.get_tensor_address(name), max(size, 1), ALIGNMENT
        if hasattr(allocator, "reallocate_output_async"):
            address = allocator.reallocate_output_async(*request, stream)
        else:
            address = allocator.reallocate_output(*request)
        if size and not address:
            raise OutOfMemory(f"the allocator gave no memory for output '{name}'")
        target = int(address or 0), self._memory
        library.tn_context_copy(self._pointer, *target, found.data, found.memory, size, stream)
        allocator.notify_shape(name, Dims(found.sizes()))

    # ---- Running ----

    def _enqueue(self, stream: int) -> None:
        for name in self.engine._inputs:
            if name not in self._shapes:
                raise InvalidArgument(f"input '{name}' has no shape: call set_input_shape")
            if not self._addresses.get(name) and 0 not in self._shapes[name]:
                raise InvalidArgument(f"input '{name}' has no address: call set_tensor_address")
        for name in self._outputs:
            address = None if self._allocators.get(name) else self._addresses.get(name)
            buffer = address, UNKNOWN_CAPACITY, self._memory
            library.tn_context_set_output(self._pointer, encode(name), *buffer)
        self._has_run = False
        with _native.interruptible(self._pointer):
            library.tn_context_run(self._pointer, stream)
        self._has_run = True
        for name, allocator in self._allocators.items():
            if allocator:
                self._deliver(name, allocator, stream)

    def _set_bindings(self, bindings: Sequence[Any]) -> None:
        names = self.engine._names
        first = self.active_optimization_profile * len(names) if len(bindings) > len(names) else 0
        if len(bindings) < first + len(names):
            raise InvalidArgument(f"the engine takes {len(names)} bindings, not {len(bindings)}")
        for name, address in zip(names, bindings[first:], strict=False):
            self.set_tensor_address(name, address)

    @_reported
    def execute_async_v3(self, stream_handle: Any) -> None:
        self._enqueue(_stream(stream_handle))

    @_reported
    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any) -> None:
        self._set_bindings(bindings)
        self._enqueue(_stream(stream_handle))

    @_reported
    def execute_v2(self, bindings: Sequence[Any]) -> None:
        self._set_bindings(bindings)
        self._enqueue(0)
        self._context.wait()


def _stream(stream: Any) -> int:
    return stream_handle(stream or 0)
