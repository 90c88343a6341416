"""Engines: compiling, loading, saving and running them."""

import ctypes
import functools
import operator
from collections.abc import Mapping, Sequence
from ctypes import byref, c_size_t
from typing import Any

import numpy as np

from . import _arrays, _native
from ._arrays import Port
from ._compare import Comparison, compare
from ._context import Context, Inputs, check_repeat, in_order
from ._debug import Tap
from ._dlpack import DeviceArray
from ._errors import InvalidArgument
from ._handle import Allocator, Handle, Progress, choose
from ._libraries import Library, library_of, stream_handle, type_code
from ._native import library
from ._network import Buffer, Network, Path, bytes_view, is_path, path_bytes
from ._weights import read_weights

Shapes = Mapping[str, Sequence[int]]


class Engine:
    """A model compiled for one device. Any number of threads may share it, and it pickles."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        # Contexts that are free. One whose work may still be queued is kept under its stream.
        self._idle: dict[int | None, list[Context]] = {}
        self._recent: list[Context] = []

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return f"<tenon.Engine on {self.device}: {inputs} -> {outputs}>"

    @property
    def device(self) -> str:
        """One of "cuda", "cpu" and "reference"."""
        return self._handle.device

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._handle.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._handle.outputs

    @property
    def weights(self) -> tuple[Port, ...]:
        """What `refit` can replace."""
        network = self._network()
        return tuple(
            Port(_native.decode(w.name), _arrays.DTYPES.get(w.tensor.type), w.tensor.sizes())
            for w in network.weights()
        )

    @property
    def scratch_size(self) -> int:
        """The most scratch memory that a run takes, if the engine is sealed or its inputs fixed."""
        size = c_size_t()
        library.tn_engine_scratch_size(self._handle.pointer, byref(size))
        return size.value

    def run(
        self,
        inputs: Inputs,
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        taps: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Runs on inputs given by name or in order, and returns the outputs by name.

        Outputs belong to the library and the device of the inputs, and `out` may supply arrays for
        any of them. With PyTorch tensors on a GPU, the work is queued on PyTorch's current stream,
        or on `stream`. With anything else it has finished on return.

        `taps` are names or patterns of inner tensors, or "all", which join the outputs. All are
        then NumPy arrays.
        """
        if stream is None and taps is None and (results := self._repeat(inputs, out)):
            return results
        if taps is not None:
            if out or stream is not None:
                raise InvalidArgument("a run with taps takes neither `out` nor `stream`")
            outputs, found = self.context()._tap(inputs, taps)
            return outputs | {name: tap.value for name, tap in found.items() if name not in outputs}
        values = in_order(self._handle, inputs)
        return self._run_in(
            values, library_of([*values, *out.values()] if out else values), out, stream
        )

    def _repeat(self, inputs: Inputs, out: Any = None) -> dict[str, Any] | None:
        """Runs the quick way, if the inputs are like those of a recent run."""
        idle = self._recent
        try:
            context = idle.pop()
        except IndexError:
            return None
        try:
            answer = context._repeat(inputs, out) if context._repeat else None
        finally:
            idle.append(context)
        if answer is None or type(answer) is dict:
            return answer
        return check_repeat(self._handle, answer)

    def _run_in(
        self,
        values: Sequence[Any],
        home: Library,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> dict[str, Any]:
        line = home.stream() if stream is None else stream_handle(stream)
        idle = self._recent = self._idle.setdefault(None if home.waits else line, [])
        try:
            context = idle.pop()
        except IndexError:
            context = Context(self._handle)
        try:
            if stream is None:
                return context._run(values, home, out, line)
            return context._run_on(values, home, out, line)
        finally:
            idle.append(context)

    def tap(self, inputs: Inputs, names: str | Sequence[str] = "all") -> dict[str, Tap]:
        """Runs the very plan that `run` would, and returns the tensors that match, in order."""
        return self.context()._tap(inputs, names)[1]

    def compare(
        self,
        inputs: Inputs,
        against: Mapping[str, Any] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        finite: bool = False,
    ) -> Comparison:
        """Judges every tensor of a run, and names the first node that is wrong.

        `against` holds expected tensors by name; by default they are the reference's, in float64.
        With `finite`, any NaN or infinity is a failure.
        """
        context = self.context()
        _kept = context._bind_now(inputs)
        return compare(self._handle, context._pointer, against, rtol, atol, finite)

    def wait(self) -> None:
        """Waits for what `run` has queued, and raises any error that the device met there."""
        for idle in list(self._idle.values()):
            taken = []
            try:
                while idle:
                    taken.append(idle.pop())
                    taken[-1].wait()
            finally:
                idle += taken

    def context(self, *, scratch: Any = None, scratch_limit: int | None = None) -> Context:
        """A context of the caller's own. A run that needs more than the limit is refused.

        `scratch` is an array on the engine's device, aligned to 256 bytes, as `empty` makes them.
        Contexts that never run at once may share one.
        """
        return Context(self._handle, scratch, scratch_limit or 0)

    def empty(self, shape: int | Sequence[int], dtype: Any = np.uint8) -> DeviceArray:
        """An array on the engine's device, aligned as scratch memory must be."""
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(size < 0 for size in sizes):
            raise InvalidArgument(f"{list(sizes)} is not a shape")
        return DeviceArray(self._handle, type_code(dtype), sizes)

    def refit(self, weights: Any) -> None:
        """Replaces weights, while other threads go on running. A failure changes nothing.

        They are a mapping from names to arrays, an ONNX model, or the path of an ONNX, .npz or
        safetensors file.
        """
        tensors, _kept = read_weights(weights)
        array = (_native.NamedTensor * len(tensors))(*tensors)
        self._handle.compiling(library.tn_engine_refit, self._handle.pointer, array, len(array))
        self._handle.shapes.clear()
        self._handle.refits.append(None)

    def save(self, path: Path) -> None:
        """Writes an engine file, atomically."""
        library.tn_engine_save(self._handle.pointer, path_bytes(path))

    def serialize(self) -> bytearray:
        """The bytes of an engine file, which `load` takes."""
        data, size = bytearray(), c_size_t()
        while True:
            address = np.frombuffer(data, np.uint8).ctypes.data
            library.tn_engine_serialize(self._handle.pointer, address, len(data), byref(size))
            if size.value == len(data):
                return data
            data = bytearray(size.value)

    def describe(self) -> str:
        """The engine's options and plans, for people."""
        text = ctypes.c_void_p()
        library.tn_engine_describe(self._handle.pointer, byref(text))
        return _native.take_text(text)

    # A pickle can run any code, so the machine code inside one adds no risk.
    def __reduce__(self) -> tuple[Any, ...]:
        reopen = functools.partial(load, threads=self._handle.threads, trust_host_code=True)
        return reopen, (self.serialize(),)

    def _network(self) -> Network:
        return Network(library.tn_engine_network(self._handle.pointer))


def _shape_list(sets: Shapes | Sequence[Shapes] | None) -> tuple[Any, int]:
    if sets is None:
        return None, 0
    items = [
        _native.NamedShape(
            _native.encode(name), len(shape), _native.sizes_of(list(map(operator.index, shape)))
        )
        for shapes in ([sets] if isinstance(sets, Mapping) else sets)
        for name, shape in shapes.items()
    ]
    return (_native.NamedShape * len(items))(*items), len(items)


def _architecture(name: int | str) -> int:
    digits = str(name).removeprefix("sm_")
    if not digits.isdigit():
        raise InvalidArgument(f"{name!r} is not an architecture such as 'sm_90'")
    return int(digits)


def build_options(
    precision: str | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    min_shapes: Shapes | Sequence[Shapes] | None = None,
    max_shapes: Shapes | Sequence[Shapes] | None = None,
    arch: int | str | Sequence[int | str] | None = None,
    keep_fp32: Sequence[str] = (),
    **switches: bool,
) -> _native.BuildOptions:
    precision = None if precision in ("model", "fp32") else precision
    options = _native.BuildOptions(
        precision=choose(precision, _native.PRECISIONS, "precision"), **switches
    )
    options.shapes, options.shape_count = _shape_list(shapes)
    options.min_shapes, options.min_shape_count = _shape_list(min_shapes)
    options.max_shapes, options.max_shape_count = _shape_list(max_shapes)
    kept = [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32
    options.keep_float32, options.keep_float32_count = _native.names_of(kept), len(kept)
    if isinstance(arch, int | str):
        options.architecture = _architecture(arch)
    elif arch:
        options.architectures = (ctypes.c_int * len(arch))(*map(_architecture, arch))
        options.architecture_count = len(arch)
    return options


def compile(
    model: Any,
    *,
    device: str | None = None,
    precision: str | None = None,
    keep_fp32: Sequence[str] = (),
    shapes: Shapes | Sequence[Shapes] | None = None,
    seal: bool = False,
    min_shapes: Shapes | None = None,
    max_shapes: Shapes | None = None,
    arch: int | str | Sequence[int | str] | None = None,
    deterministic: bool = False,
    optimize: bool = True,
    data_folder: Path | None = None,
    gpu: int | None = None,
    threads: int | None = None,
    cache: Path | None = None,
    progress: Progress | None = None,
    allocator: Allocator | None = None,
) -> Engine:
    """Compiles an ONNX model, given as a path, bytes or a ModelProto.

    device: "cuda", "cuda:N", "cpu" or "reference"; by default the best that is present.
    precision: "tf32", "fp16" or "bf16" for float32 work; by default the model's own types.
    keep_fp32: names or patterns of the nodes and tensors that `precision` is to leave alone.
    shapes: input sizes to specialise for, or several sets of them. Other sizes still run.
    seal: never compile during a run, and serve only from min_shapes (default 1) to max_shapes.
    arch: a GPU architecture to compile for, such as "sm_90", or a list to hold kernels for.
    data_folder: where the external data of a model in memory lies.
    cache: the disk cache's folder, or "" for none.
    progress: called with (phase, done, total); returning False cancels the build.
    """
    if not seal and (min_shapes or max_shapes):
        raise InvalidArgument(
            "min_shapes and max_shapes go with seal=True; other engines serve every size"
        )
    if is_path(model) and library.tn_is_engine_file(path_bytes(model)):
        raise InvalidArgument(f"{model} is an engine already: open it with tenon.load")
    options = build_options(
        precision,
        shapes,
        min_shapes,
        max_shapes,
        arch,
        keep_fp32,
        sealed=seal,
        deterministic=deterministic,
        unoptimized=not optimize,
    )
    device = "cuda" if arch and device is None else device
    handle = Handle(device, gpu, threads, cache, progress=progress, allocator=allocator)
    return build(Network.read(model, data_folder), options, handle)


def build(network: Network, options: _native.BuildOptions, handle: Handle) -> Engine:
    return Engine(handle.open(library.tn_engine_build, network.handle, byref(options)))


def load(
    source: Path | Buffer,
    *,
    device: str | None = None,
    gpu: int | None = None,
    threads: int | None = None,
    cache: Path | None = None,
    trust_host_code: bool = False,
    progress: Progress | None = None,
    allocator: Allocator | None = None,
) -> Engine:
    """Opens an engine file, or its bytes, compiling again whatever does not suit this machine.

    With trust_host_code, the CPU code inside is run as it is. The rest are as for `compile`.
    """
    return reopen(source, Handle(device, gpu, threads, cache, trust_host_code, progress, allocator))


def reopen(source: Any, handle: Handle) -> Engine:
    if is_path(source):
        return Engine(handle.open(library.tn_engine_load, path_bytes(source)))
    data = bytes_view(source, "an engine's path or its bytes")
    return Engine(handle.open(library.tn_engine_parse, data.ctypes.data, data.size))


def load_plugin(path: Path) -> None:
    """Runs a plugin's code, and adds its operators to every later build and load."""
    library.tn_plugin_load(path_bytes(path))


def is_engine(model: Any) -> bool:
    """Whether a path or bytes are an engine's, and not an ONNX model's."""
    if is_path(model):
        return bool(library.tn_is_engine_file(path_bytes(model)))
    return isinstance(model, Buffer) and bytes(model[:6]) == b"\x89TENON"
