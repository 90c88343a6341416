"""NumPy arrays as the library's tensors, and back."""

import ctypes
import math
import warnings
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from . import _native
from ._errors import InvalidArgument

STRING = 8

# By tn_type, with the bits that an element takes in the library.
_TYPES: dict[int, tuple[Any, int]] = {
    1: (np.float32, 32),
    2: (np.uint8, 8),
    3: (np.int8, 8),
    4: (np.uint16, 16),
    5: (np.int16, 16),
    6: (np.int32, 32),
    7: (np.int64, 64),
    STRING: (object, 8 * ctypes.sizeof(_native.String)),
    9: (np.bool_, 8),
    10: (np.float16, 16),
    11: (np.float64, 64),
    12: (np.uint32, 32),
    13: (np.uint64, 64),
    14: (np.complex64, 64),
    15: (np.complex128, 128),
    16: (ml_dtypes.bfloat16, 16),
    17: (ml_dtypes.float8_e4m3fn, 8),
    18: (ml_dtypes.float8_e4m3fnuz, 8),
    19: (ml_dtypes.float8_e5m2, 8),
    20: (ml_dtypes.float8_e5m2fnuz, 8),
    21: (ml_dtypes.uint4, 4),
    22: (ml_dtypes.int4, 4),
    23: (ml_dtypes.float4_e2m1fn, 4),
    24: (ml_dtypes.float8_e8m0fnu, 8),
    25: (ml_dtypes.uint2, 2),
    26: (ml_dtypes.int2, 2),
    27: (ml_dtypes.float6_e2m3fn, 6),
    28: (ml_dtypes.float6_e3m2fn, 6),
}
DTYPES: dict[int, np.dtype[Any]] = {code: np.dtype(kind) for code, (kind, _) in _TYPES.items()}
BITS = {code: bits for code, (_, bits) in _TYPES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}
# The types that NumPy lays out as the library does.
PLAIN = frozenset(code for code, bits in BITS.items() if bits >= 8 and code != STRING)
_FAMILIES = [
    {dtype for dtype in CODES if dtype.kind in "iu"},
    {np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)},
]


@dataclass(frozen=True)
class Port:
    """An input or an output, as the model declares it.

    A dimension is its size, else its name, else None. So is a type or a shape that is not declared.
    `kind` is "tensor", "sequence", "optional tensor" or "optional sequence".
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    kind: str = "tensor"


def read_port(port: _native.Port) -> Port:
    def dimension(axis: int) -> int | str | None:
        if port.shape[axis] >= 0:
            return int(port.shape[axis])
        return (_native.decode(port.axis_names[axis]) if port.axis_names else "") or None

    shape = tuple(map(dimension, range(port.rank))) if port.rank >= 0 else None
    return Port(_native.decode(port.name), DTYPES.get(port.type), shape, _native.KINDS[port.kind])


def byte_count(code: int, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * BITS[code] + 7) // 8


def as_array(value: Any, name: str, wanted: np.dtype[Any] | None = None) -> np.ndarray:
    """An array keeps its type. Python's own numbers and lists take `wanted`, if they are such."""
    if isinstance(value, np.ndarray):
        return value
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    try:
        array = np.asarray(value)
        if wanted is None or hasattr(value, "dtype") or wanted.kind == "O":
            return array
        ranks = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}
        if array.size and ranks.get(array.dtype.kind, 4) > ranks[wanted.kind]:
            return array
        return np.asarray(value, wanted)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"'{name}' cannot be made an array: {error}") from None


def as_input(value: Any, name: str, wanted: np.dtype[Any] | None) -> np.ndarray:
    """As as_array, but integers and floats of another width take `wanted`, with a warning."""
    array = as_array(value, name, wanted)
    if wanted is None or array.dtype == wanted:
        return array
    given = array.dtype.newbyteorder("=")
    if given == wanted or not any({given, wanted} <= family for family in _FAMILIES):
        return array
    code, address, _kept = lay_out(array, name)
    converted = np.empty(array.shape, wanted)
    try:
        _native.library.tn_convert(code, address, CODES[wanted], converted.ctypes.data, array.size)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"input '{name}' must be {wanted}, and the {given} given cannot be converted\n  {error}"
        ) from None
    warnings.warn(f"input '{name}' was converted from {given} to {wanted}", stacklevel=1)
    return converted


def _encode_strings(array: np.ndarray, name: str) -> tuple[np.ndarray, Any]:
    texts = []
    for item in array.ravel().tolist():
        if not isinstance(item, str | bytes):
            raise InvalidArgument(f"'{name}' holds {item!r}, which is no number or string")
        texts.append(item.encode(errors="surrogateescape") if isinstance(item, str) else item)
    joined = np.frombuffer(b"".join(texts) + b"\0", np.uint8)
    lengths = np.array([len(text) for text in texts], np.uintp)
    starts = np.cumsum(lengths, dtype=np.uintp) - lengths + np.uintp(joined.ctypes.data)
    return np.stack([starts, lengths], axis=1), joined


def _pack(array: np.ndarray, bits: int) -> np.ndarray:
    codes = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
    spread = np.unpackbits(codes, axis=1, count=bits, bitorder="little")
    return np.packbits(spread.ravel(), bitorder="little")


def lay_out(array: np.ndarray, name: str) -> tuple[int, int, Any]:
    """The array's tn_type, the address of its elements as the library reads them, and what must be
    kept alive for that. A dense array of numbers is not copied."""
    code = CODES.get(array.dtype)
    if code is None and array.dtype.kind in "SUT":
        code = STRING
    elif code is None:
        array = array.astype(array.dtype.newbyteorder("="))
        code = CODES.get(array.dtype)
    if code is None:
        raise InvalidArgument(f"'{name}' is {array.dtype}, which ONNX has no type for")
    if code == STRING:
        strings = _encode_strings(array, name)
        return code, strings[0].ctypes.data, strings
    if code not in PLAIN:
        array = _pack(array, BITS[code])
    elif not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    return code, array.ctypes.data, array


def host_tensor(array: np.ndarray, name: str) -> tuple[_native.Tensor, Any]:
    """A tn_tensor of the array, and what must be kept alive for it."""
    code, address, owner = lay_out(array, name)
    return _native.Tensor(code, array.ndim, _native.sizes_of(array.shape), address), owner


def view_bytes(address: int | None, count: int) -> np.ndarray:
    if not address or not count:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


def copy_out(tensor: _native.Tensor) -> np.ndarray:
    """A new array with the elements of a tensor in host memory."""
    shape, dtype, bits = tensor.sizes(), DTYPES[tensor.type], BITS[tensor.type]
    count = math.prod(shape)
    if tensor.type == STRING:
        items = ctypes.cast(tensor.data, ctypes.POINTER(_native.String))[:count] if count else []
        texts = [_native.decode(ctypes.string_at(item.bytes, item.length)) for item in items]
        return np.array(texts, object).reshape(shape)
    raw = view_bytes(tensor.data, byte_count(tensor.type, shape))
    if bits < 8:
        spread = np.unpackbits(raw, count=count * bits, bitorder="little").reshape(count, bits)
        raw = np.packbits(spread, axis=1, bitorder="little")
    return raw.copy().view(dtype).reshape(shape)
