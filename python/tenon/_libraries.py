"""The array libraries that a run's outputs can belong to. They follow its inputs'."""

import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from . import _native
from ._arrays import CODES, DTYPES, PLAIN, as_array
from ._dlpack import LEGACY_STREAM, DeviceArray, gpu_of
from ._errors import InvalidArgument
from ._handle import Handle

PER_THREAD_STREAM = 2


class Library:
    """NumPy, and what the others share with it."""

    memory = _native.HOST_MEMORY
    types: Any = PLAIN  # that `empty` can make
    waits = True  # for the run to finish

    def stream(self) -> int:
        return PER_THREAD_STREAM

    def empty(self, handle: Handle, code: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        """A new array, and its address."""
        array = np.empty(shape, DTYPES[code])
        return array, array.ctypes.data

    def finish(self, array: Any) -> Any:
        return array

    # What a run needs to be repeated with no Python code: see python/native/repeat.c.

    array_types: tuple[Any, ...] = (np.ndarray,)
    address_of: Any = None

    def demands(self, code: int) -> tuple[Any, ...]:
        """Pairs of a function and what it gives for an array that can be bound as it is."""
        return attrgetter("dtype"), DTYPES[code]

    def maker(self, code: int) -> Callable[[tuple[int, ...]], Any]:
        return functools.partial(np.empty, dtype=DTYPES[code])


class Torch(Library):
    """PyTorch on a GPU, or at -1. Its tensors are read directly, which is faster than DLPack."""

    def __init__(self, gpu: int) -> None:
        torch = self.torch = sys.modules["torch"]
        named = {code: getattr(torch, DTYPES[code].name, None) for code in PLAIN}
        self.types = {code: dtype for code, dtype in named.items() if dtype is not None}
        self.codes = {dtype: code for code, dtype in self.types.items()}
        self.gpu = gpu
        self.array_types, self.address_of = (torch.Tensor,), torch.Tensor.data_ptr
        self.device = torch.device("cpu" if gpu < 0 else f"cuda:{gpu}")
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        if gpu >= 0:
            self.memory, self.waits = _native.DEVICE_MEMORY, False

    def stream(self) -> int:
        if self.gpu < 0:
            return PER_THREAD_STREAM
        if self._raw_stream:
            return self._raw_stream(self.gpu)
        return self.torch.cuda.current_stream(self.gpu).cuda_stream

    def empty(self, handle: Handle, code: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        tensor = self.torch.empty(shape, dtype=self.types[code], device=self.device)
        return tensor, tensor.data_ptr()

    def demands(self, code: int) -> tuple[Any, ...]:
        tensor, dtype = self.torch.Tensor, self.types[code]
        kind = attrgetter("dtype"), dtype, attrgetter("device"), self.device
        plain = (tensor.is_conj, False) if dtype.is_complex else ()
        return *kind, tensor.is_contiguous, True, *plain

    def maker(self, code: int) -> Callable[[tuple[int, ...]], Any]:
        return self.torch.empty(0, dtype=self.types[code], device=self.device).new_empty

    def to_numpy(self, tensor: Any) -> np.ndarray:
        dense = tensor.detach().cpu().resolve_conj().contiguous()
        raw = dense.reshape(-1).view(self.torch.uint8).numpy()
        return raw.view(DTYPES[self.codes[tensor.dtype]]).reshape(tuple(tensor.shape))


class Foreign(Library):
    """Any other library on a GPU, such as CuPy or JAX, met through DLPack."""

    memory = _native.DEVICE_MEMORY
    array_types = ()

    def __init__(self, example: Any) -> None:
        if hasattr(example, "__array_namespace__"):
            namespace = example.__array_namespace__()
        else:
            namespace = sys.modules.get(type(example).__module__.partition(".")[0])
        self._from_dlpack = getattr(namespace, "from_dlpack", None)

    def stream(self) -> int:
        return LEGACY_STREAM

    def empty(self, handle: Handle, code: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = DeviceArray(handle, code, shape)
        return array, array.address

    def finish(self, array: Any) -> Any:
        if self._from_dlpack and isinstance(array, DeviceArray):
            return self._from_dlpack(array)
        return array


@functools.cache
def port_facts(home: Library, code: int) -> tuple[Any, ...]:
    """A port of python/native/repeat.c, less its name."""
    return home.demands(code), code, DTYPES[code].itemsize, home.maker(code)


NUMPY = Library()
torch_on = functools.cache(Torch)


def torch_of(value: Any) -> Torch | None:
    """PyTorch on the value's device, if it is one of its tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    gpu = value.get_device()
    if not (value.is_cpu if gpu < 0 else value.is_cuda):
        raise InvalidArgument(f"a tensor is on {value.device}, which is no CPU or CUDA GPU")
    return torch_on(gpu)


def host_array(value: Any, name: str, wanted: np.dtype[Any] | None = None) -> np.ndarray:
    torch = torch_of(value)
    return torch.to_numpy(value) if torch else as_array(value, name, wanted)


def library_of(values: Sequence[Any]) -> Library:
    """That of the first tensor on a GPU; else PyTorch, if any is its; else NumPy."""
    found = NUMPY
    for value in values:
        if isinstance(value, list | tuple) and value:
            value = value[0]
        torch = torch_of(value)
        if torch is not None and torch.gpu >= 0:
            return torch
        if torch is not None:
            found = torch
        elif not isinstance(value, np.ndarray) and gpu_of(value) is not None:
            return Foreign(value)
    return found


def stream_handle(stream: Any) -> int:
    """From an integer, or from a stream of PyTorch, CuPy, PyCUDA or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream)


def type_code(dtype: Any) -> int:
    code = CODES.get(np.dtype(dtype))
    if code not in PLAIN:
        raise InvalidArgument(f"a device array cannot hold {np.dtype(dtype)}")
    return code
