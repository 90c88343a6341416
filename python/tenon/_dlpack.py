"""DLPack: reading another library's tensor, and memory of Tenon's own that others can read."""

import ctypes
import math
from ctypes import c_int32, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from . import _native
from ._arrays import BITS, DTYPES, byte_count
from ._errors import InvalidArgument
from ._handle import Handle
from ._native import library

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1

# DLPack's type code for each tn_type.
_CODES = {
    **dict.fromkeys((3, 5, 6, 7), 0),
    **dict.fromkeys((2, 4, 12, 13), 1),
    **dict.fromkeys((1, 10, 11), 2),
    **{16: 4, 14: 5, 15: 5, 9: 6, 17: 10, 18: 11, 19: 12, 20: 13, 24: 14},
}
_TYPES = {(code, BITS[kind]): kind for kind, code in _CODES.items()}


class _Description(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", _native.Sizes),
        ("strides", _native.Sizes),
        ("byte_offset", c_uint64),
    ]


_open_capsule = ctypes.PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_export = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object)(("tnpy_export", library))


def gpu_of(value: Any) -> int | None:
    """The GPU that a DLPack tensor is on; None for anything in host memory."""
    locate = getattr(value, "__dlpack_device__", None)
    if locate is None:
        return None
    kind, ordinal = locate()
    if kind not in (CPU, CUDA_HOST, CUDA, CUDA_MANAGED):
        raise InvalidArgument(f"a tensor is on DLPack's device {kind}, which is no CPU or CUDA GPU")
    return int(ordinal) if kind in (CUDA, CUDA_MANAGED) else None


class Borrowed:
    """A view of a tensor on a GPU, which is ready for work on `stream`."""

    def __init__(self, value: Any, name: str, stream: int) -> None:
        # The capsule is never taken over, so dropping it gives the tensor back.
        self._capsule = value.__dlpack__(stream=stream or LEGACY_STREAM)
        tensor = _Description.from_address(_open_capsule(self._capsule, b"dltensor"))
        if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _TYPES:
            raise InvalidArgument(f"'{name}' has a DLPack type that ONNX lacks")
        self.type = _TYPES[tensor.code, tensor.bits]
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(tensor.rank)]
        self.strides: list[int] = tensor.strides[: tensor.rank] if tensor.strides else dense
        self.is_dense = 0 in self.shape or all(
            size == 1 or stride == step
            for size, stride, step in zip(self.shape, self.strides, dense, strict=True)
        )

    def gather(self, context: c_void_p, stream: int) -> np.ndarray:
        """The elements of a tensor that is not dense, in host memory."""
        dtype = DTYPES[self.type]
        steps = [stride * dtype.itemsize for stride in self.strides]
        reaches = [(size - 1) * step for size, step in zip(self.shape, steps, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
        library.tn_context_copy(
            context,
            span.ctypes.data,
            _native.HOST_MEMORY,
            self.address - before,
            _native.DEVICE_MEMORY,
            span.size,
            stream,
        )
        return np.ndarray(self.shape, dtype, span, before, steps)


class DeviceArray:
    """A dense array in the memory of an engine's device. Any library's from_dlpack takes it."""

    def __init__(self, handle: Handle, code: int, shape: tuple[int, ...], address: int = 0) -> None:
        self._handle, self._code, self._memory = handle, code, c_void_p()
        self._release = library.tn_engine_release
        self.shape, self.dtype, self.nbytes = shape, DTYPES[code], byte_count(code, shape)
        if not address:
            library.tn_engine_allocate(handle.pointer, self.nbytes, ctypes.byref(self._memory))
        self.address: int = self._memory.value or address

    def __del__(self) -> None:
        self._release(self._handle.pointer, self._memory)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)}, device={self._handle.device!r})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CUDA, self._handle.gpu) if self._handle.device == "cuda" else (CPU, 0)

    # The run that made it has finished, so it is ready for any stream.
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device) or self._code not in _CODES:
            raise BufferError("a DeviceArray of numbers can be shared, but not copied or moved")
        shape = _native.sizes_of(self.shape)
        kind = _CODES[self._code], BITS[self._code], 1
        tensor = _Description(self.address, *device, len(self.shape), *kind, shape)
        return _export(ctypes.byref(tensor), self)

    def numpy(self) -> np.ndarray:
        """A copy in host memory."""
        array, context = np.empty(self.shape, self.dtype), c_void_p()
        library.tn_context_create(self._handle.pointer, None, ctypes.byref(context))
        try:
            target = array.ctypes.data, _native.HOST_MEMORY
            source = self.address, self._handle.memory
            library.tn_context_copy(context, *target, *source, self.nbytes, None)
        finally:
            library.tn_context_destroy(context)
        return array
