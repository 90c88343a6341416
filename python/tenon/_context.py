"""A context: binding a run's inputs, placing its outputs, and running it."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from operator import attrgetter
from typing import Any

import numpy as np

from . import _arrays, _native
from ._arrays import Port
from ._debug import Tap, take_taps
from ._dlpack import Borrowed, DeviceArray, gpu_of
from ._errors import InvalidArgument
from ._handle import Handle
from ._libraries import NUMPY, Library, Torch, library_of, port_facts, stream_handle, torch_of
from ._native import DEVICE_MEMORY, HOST_MEMORY, library

Inputs = Mapping[str, Any] | Sequence[Any]
# A tensor as the library reads it: its tn_type, shape, address and tn_memory, and its owner.
View = tuple[int, Sequence[int], int, int, Any]
# An output's tn_type, shape and bytes; None if only a run can tell.
Expected = tuple[int, tuple[int, ...], int] | None

MOST_REMEMBERED_SHAPES = 4096


def _split_map(handle: Handle, inputs: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The inputs, with the dict given for a map replaced by its keys and its values."""
    names, entries = handle.input_names, inputs[name]
    parts = f"{name}.keys", f"{name}.values"
    if not set(parts) <= set(names):
        raise InvalidArgument(
            f"the model has no input named {name!r}\n  its inputs are: {', '.join(names)}"
        )
    if not isinstance(entries, Mapping) or inputs.keys() & parts:
        raise InvalidArgument(f"the map {name!r} takes either a dict, or {' and '.join(parts)}")
    split = {key: value for key, value in inputs.items() if key != name}
    for part, items in zip(parts, (list(entries), list(entries.values())), strict=True):
        is_text = handle.inputs[names.index(part)].dtype == np.dtype(object)
        split[part] = np.array(items, object) if is_text else items
    return split


def in_order(handle: Handle, inputs: Inputs) -> Sequence[Any]:
    """A value for each input, with None for those that are left out."""
    names = handle.input_names
    if isinstance(inputs, list | tuple):
        if len(inputs) != len(names):
            raise InvalidArgument(
                f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}"
            )
        return inputs
    if not isinstance(inputs, dict | Mapping):
        raise TypeError(f"inputs are a dict by name or a list, not {type(inputs).__name__}")
    given = inputs
    for name in sorted(set(inputs).difference(names), key=str):
        given = _split_map(handle, given, name)
    return [given.get(name) for name in names]


def check_repeat(handle: Handle, answer: dict[str, Any] | int) -> dict[str, Any] | None:
    """The outputs of a repeated run; None if Ctrl-C stopped it and no exception came of that."""
    if isinstance(answer, dict):
        return answer
    if answer != _native.INTERRUPTED:
        handle.compiling(_native.check, answer)
    return None


class _Slot:
    """The library's description of one tensor, rewritten only where it changes."""

    def __init__(self, tensor: _native.Tensor) -> None:
        self.tensor = tensor
        self.shape: Sequence[int] | None = None

    def fill(self, view: View) -> None:
        tensor = self.tensor
        tensor.type, shape, tensor.data, tensor.memory, _ = view
        if shape != self.shape:
            self.shape = shape
            tensor.rank, tensor.shape = len(shape), _native.sizes_of(shape)


class Context:
    """One caller's memory for running an engine. Use it from one thread and one stream at a time.

    Engine.run keeps contexts of its own. Make one with Engine.context to control its memory, to
    cancel its runs or to capture them in a CUDA graph.
    """

    def __init__(self, handle: Handle, scratch: Any = None, scratch_limit: int = 0) -> None:
        self._handle, self._pointer = handle, c_void_p()
        self._destroy = library.tn_context_destroy
        if scratch_limit < 0:
            raise InvalidArgument("the scratch limit is negative")
        options = _native.ContextOptions(scratch_limit=scratch_limit)
        library.tn_context_create(handle.pointer, byref(options), byref(self._pointer))

        self._slots = [_Slot(_native.Tensor()) for _ in handle.inputs]
        inputs = (_native.Input * len(handle.inputs))()
        outputs = (_native.Output * len(handle.outputs))()
        self._inputs, self._outputs = list(inputs), list(outputs)
        for port, slot, entry in zip(handle.inputs, self._slots, self._inputs, strict=True):
            entry.name = _native.encode(port.name)
            entry.tensors, entry.count = ctypes.pointer(slot.tensor), 1
        # A model may list an output twice, and the library binds the first.
        self._places: dict[str, int] = {}
        for index, port in enumerate(handle.outputs):
            if self._places.setdefault(port.name, index) == index and port.kind == "tensor":
                outputs[index].name = _native.encode(port.name)
        self._call = _native.Call(self._pointer, inputs, outputs, len(inputs), len(outputs))
        self._call.main_thread = threading.main_thread().ident
        self._call.may_switch = bool(handle.possible_switches)
        self._repeat: Callable[[Any, Any], Any] | None = None
        self._has_run = False
        self._call_address = ctypes.addressof(self._call)
        self._scratch = scratch  # kept alive
        if scratch is not None:
            self._lend_scratch(scratch)

    def __del__(self) -> None:
        self._destroy(self._pointer)

    def run(
        self, inputs: Inputs, *, out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """As Engine.run."""
        if self._repeat and stream is None:
            results = self._repeat(inputs, out)
            if results is not None and (results := check_repeat(self._handle, results)):
                return results
        values = in_order(self._handle, inputs)
        home = library_of([*values, *out.values()] if out else values)
        return self._run_on(values, home, out, stream)

    def wait(self) -> None:
        """Waits for the last run, and raises any error that the device met in it."""
        library.tn_context_wait(self._pointer)

    def cancel(self) -> None:
        """Makes the run in progress raise Cancelled. Call it from another thread."""
        library.tn_context_cancel(self._pointer)

    def scratch_size(self, inputs: Inputs) -> int:
        """The bytes of scratch memory that a run of these inputs takes."""
        _kept = self._bind_now(inputs)
        size = c_size_t()
        self._handle.compiling(library.tn_context_scratch_size, self._pointer, byref(size))
        return size.value

    def time(self, inputs: Inputs, runs: int = 100) -> list[float]:
        """Each run's milliseconds by the device's clock, with its inputs and outputs resident."""
        _kept = self._bind_now(inputs)
        times = (ctypes.c_double * max(runs, 0))()
        with _native.interruptible(self._pointer):
            library.tn_context_time(self._pointer, runs, times)
        return list(times)

    @property
    def statistics(self) -> dict[str, int]:
        """The fields of tn_statistics: launches, weight_bytes, compiler_calls and so on."""
        found = _native.Statistics()
        library.tn_context_statistics(self._pointer, byref(found))
        return {name: getattr(found, name) for name in _native.STATISTICS}

    def _lend_scratch(self, memory: Any) -> None:
        code, shape, address, where, _ = self._writable(memory, "scratch", 0)
        if where != self._handle.memory:
            raise InvalidArgument("scratch memory must be on the engine's device")
        size = _arrays.byte_count(code, tuple(shape))
        library.tn_context_set_scratch(self._pointer, address, size)

    # ---- Inputs ----

    def _check_gpu(self, name: str, gpu: int) -> None:
        if gpu != self._handle.gpu and self._handle.device == "cuda":
            raise InvalidArgument(
                f"'{name}' is on GPU {gpu}, and the engine is on GPU {self._handle.gpu}"
            )

    def _view_torch(self, torch: Torch, value: Any, name: str) -> View:
        code = torch.codes.get(value.dtype)
        if code is None or value.layout is not torch.torch.strided:
            raise InvalidArgument(f"'{name}' is a {value.layout} {value.dtype}, which ONNX lacks")
        if torch.gpu >= 0 and torch.gpu != self._handle.gpu:
            self._check_gpu(name, torch.gpu)
        if not value.is_contiguous() or value.is_conj():
            value = value.resolve_conj().contiguous()
        return code, value.shape, value.data_ptr(), torch.memory, value

    def _view(self, value: Any, name: str, wanted: np.dtype[Any] | None, stream: int) -> View:
        if torch := torch_of(value):
            return self._view_torch(torch, value, name)
        if not isinstance(value, np.ndarray) and (gpu := gpu_of(value)) is not None:
            self._check_gpu(name, gpu)
            # Its owner may use the memory again as soon as this call returns.
            self._call.waits = True
            view = Borrowed(value, name, stream)
            if view.is_dense or self._handle.memory != DEVICE_MEMORY:
                return view.type, view.shape, view.address, DEVICE_MEMORY, view
            value = view.gather(self._pointer, stream)
        array = _arrays.as_input(value, name, wanted)
        code, address, owner = _arrays.lay_out(array, name)
        return code, array.shape, address, HOST_MEMORY, owner

    def _bind_list(self, port: Port, entry: _native.Input, value: Any, stream: int) -> list[View]:
        if value is None:
            entry.count = _native.ABSENT
            return []
        items = value if port.kind.endswith("sequence") else [value]
        views = [self._view(item, port.name, port.dtype, stream) for item in items]
        tensors = (_native.Tensor * len(views))()
        for tensor, view in zip(tensors, views, strict=True):
            _Slot(tensor).fill(view)
        entry.tensors, entry.count = tensors, len(views)
        return views

    def _bind(self, values: Sequence[Any], stream: int) -> tuple[tuple[Any, ...], list[Any]]:
        """Describes the inputs. Returns their shapes, and what must stay alive for the run."""
        if self._repeat:  # which writes the slots' sizes itself
            self._repeat = None
            for slot in self._slots:
                slot.shape = None
        shapes: list[Any] = []
        kept: list[Any] = []
        for index, port in enumerate(self._handle.inputs):
            value = values[index]
            if value is None and not port.kind.startswith("optional"):
                raise InvalidArgument(f"input '{port.name}' is missing")
            if port.kind == "tensor":
                view = self._view(value, port.name, port.dtype, stream)
                self._slots[index].fill(view)
                shapes.append(view[1])
                kept.append(view)
            else:
                views = self._bind_list(port, self._inputs[index], value, stream)
                shapes.append(None if value is None else tuple(view[1] for view in views))
                kept.append(views)
        return tuple(shapes), kept

    def _bind_now(self, inputs: Inputs) -> list[Any]:
        """For the calls that take no stream, and leave the outputs with the context."""
        values = in_order(self._handle, inputs)
        stream = library_of(values).stream()
        _, kept = self._bind(values, stream)
        library.tnpy_bind(self._call_address)
        for entry in self._outputs:
            if entry.name:
                library.tn_context_set_output(self._pointer, entry.name, None, 0, HOST_MEMORY)
        self._take_stream(stream)
        return kept

    def _take_stream(self, stream: int) -> None:
        library.tn_context_copy(self._pointer, None, HOST_MEMORY, None, HOST_MEMORY, 0, stream)

    # ---- Outputs ----

    def _expect(self, entry: _native.Output) -> Expected:
        if not entry.name:
            return None
        found = _native.Tensor()
        library.tn_context_output_shape(self._pointer, entry.name, byref(found))
        shape = found.sizes()
        if found.rank < 0 or -1 in shape or found.type not in _arrays.PLAIN:
            return None
        return found.type, shape, _arrays.byte_count(found.type, shape)

    def _learn_outputs(self, shapes: tuple[Any, ...]) -> list[Expected]:
        library.tnpy_bind(self._call_address)
        known = self._handle.shapes
        if self._handle.possible_switches:
            known = {}
            self._take_stream(self._call.stream)
        if len(known) >= MOST_REMEMBERED_SHAPES:
            known.clear()
        expected: list[Expected] = []
        self._handle.compiling(expected.extend, map(self._expect, self._outputs))
        known[shapes] = expected
        return expected

    def _foresee(self, values: Sequence[Any]) -> list[Expected]:
        """Checks inputs on the host as a run would, and tells what their outputs will be."""
        shapes, _kept = self._bind(values, 0)
        library.tnpy_bind(self._call_address)
        return self._handle.shapes.get(shapes) or self._learn_outputs(shapes)

    def _writable(self, array: Any, name: str, stream: int) -> View:
        if isinstance(array, DeviceArray):
            code = _arrays.CODES[array.dtype]
            return code, array.shape, array.address, array._handle.memory, array
        if isinstance(array, np.ndarray):
            flags = array.flags
            suits = flags.c_contiguous and flags.writeable and flags.aligned
            suits = suits and _arrays.CODES.get(array.dtype) in _arrays.PLAIN
        elif torch_of(array):
            suits = array.is_contiguous() and not array.is_conj()
        else:
            suits = gpu_of(array) is not None and Borrowed(array, name, stream).is_dense
        if not suits:
            raise InvalidArgument(f"the array for '{name}' must be dense, writable and of numbers")
        return self._view(array, name, None, stream)

    def _lend(self, name: str, array: Any, expected: list[Expected], stream: int) -> View:
        if name not in self._places:
            listed = ", ".join(self._places)
            raise InvalidArgument(
                f"the model has no output named {name!r}\n  its outputs are: {listed}"
            )
        wanted, entry = expected[self._places[name]], self._outputs[self._places[name]]
        if wanted is None:
            raise InvalidArgument(f"output '{name}' has no size before the run, so takes no array")
        view = code, shape, address, memory, _ = self._writable(array, name, stream)
        if (code, tuple(shape)) != wanted[:2]:
            raise InvalidArgument(
                f"output '{name}' is {_arrays.DTYPES[wanted[0]]}{list(wanted[1])}, "
                f"and its array is {_arrays.DTYPES[code]}{list(shape)}"
            )
        entry.data, entry.capacity, entry.memory = address, wanted[2], memory
        return view

    def _collect(self, port: Port, home: Library, stream: int) -> Any:
        """Copies an output from the context's own memory."""
        name = _native.encode(port.name)
        if port.kind == "tensor":
            found = _native.Tensor()
            library.tn_context_output(self._pointer, name, byref(found))
            if found.type in home.types:
                shape = found.sizes()
                array, address = home.empty(self._handle, found.type, shape)
                size = _arrays.byte_count(found.type, shape)
                library.tn_context_copy(
                    self._pointer, address, home.memory, found.data, found.memory, size, stream
                )
                if home.waits:
                    self.wait()
                return array
        tensors, count = ctypes.POINTER(_native.Tensor)(), c_int()
        library.tn_context_read_output(self._pointer, name, byref(tensors), byref(count))
        if count.value == _native.ABSENT:
            return None
        arrays = [_arrays.copy_out(tensors[index]) for index in range(count.value)]
        return arrays if port.kind.endswith("sequence") else arrays[0]

    # ---- Running ----

    def _tap(
        self, inputs: Inputs, names: str | Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Tap]]:
        _kept = self._bind_now(inputs)
        taps = take_taps(self._handle, self._pointer, names)
        stream = NUMPY.stream()
        return {
            port.name: self._collect(port, NUMPY, stream) for port in self._handle.outputs
        }, taps

    def _plan_repeat(
        self, values: Sequence[Any], views: list[Any], home: Library, expected: list[Any]
    ) -> None:
        """Lets native code repeat the run just made, if every input was read where it lay."""
        handle, inputs = self._handle, []
        for port, value, view in zip(handle.inputs, values, views, strict=True):
            if port.kind != "tensor" or type(value) not in home.array_types:
                return
            own = torch_of(value) or home
            if view[4] is not value or view[3] != own.memory:
                return
            inputs.append((port.name, *port_facts(own, view[0])))
        if not inputs or len(self._places) < len(expected):
            return
        outputs = [(name, *port_facts(home, expected[i][0])) for name, i in self._places.items()]
        for entry in self._outputs:
            entry.memory = home.memory
        conditions: tuple[Any, ...] = (handle.refits.__len__, len(handle.refits))
        conditions += (home.stream, self._call.stream or 0)
        self._call.resized = False
        self._repeat = _native.repeater(
            (
                self._call_address,
                type(values[0]),
                tuple(inputs),
                tuple(outputs),
                [shape for _, shape, _ in expected],
                attrgetter("shape"),
                home.address_of,
                conditions,
            )
        )

    def _run_on(
        self, values: Sequence[Any], home: Library, out: Mapping[str, Any] | None, stream: Any
    ) -> dict[str, Any]:
        if stream is None:
            return self._run(values, home, out, home.stream())
        stream = stream_handle(stream)
        if not isinstance(home, Torch) or home.waits or stream == home.stream():
            return self._run(values, home, out, stream)
        # PyTorch reuses memory in the order of the stream that was current when it was taken.
        cuda = home.torch.cuda
        default = cuda.default_stream(home.gpu)
        with cuda.stream(cuda.ExternalStream(stream, home.gpu) if stream > 1 else default):
            return self._run(values, home, out, stream)

    def _run(
        self, values: Sequence[Any], home: Library, out: Mapping[str, Any] | None, stream: int
    ) -> dict[str, Any]:
        handle, call = self._handle, self._call
        call.stream, call.waits = stream, home.waits
        shapes, kept = self._bind(values, stream)
        expected = handle.shapes.get(shapes) or self._learn_outputs(shapes)

        results: dict[str, Any] = {}
        late = []
        for name, index in self._places.items():
            wanted, entry = expected[index], self._outputs[index]
            if out and name in out:
                results[name] = out[name]
            elif wanted is not None and wanted[0] in home.types:
                results[name], entry.data = home.empty(handle, wanted[0], wanted[1])
                entry.capacity, entry.memory = wanted[2], home.memory
            else:
                results[name] = entry.data = None
                late.append(handle.outputs[index])
        if out:
            kept += [self._lend(name, array, expected, stream) for name, array in out.items()]

        # If Ctrl-C stopped the run and the program's handler raised nothing, the run starts again.
        while (status := library.tnpy_run(self._call_address)) == _native.INTERRUPTED:
            pass
        if status:
            _native.check(status)
        for port in late:
            results[port.name] = self._collect(port, home, stream)
        if home.memory == DEVICE_MEMORY and home.waits:
            for name in results.keys() - (out or {}).keys():
                results[name] = home.finish(results[name])
        if self._has_run and not late and all(x and x[0] in home.types for x in expected):
            self._plan_repeat(values, kept[: len(values)], home, expected)
        self._has_run = True
        return results
