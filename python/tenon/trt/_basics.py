"""Loggers, dimensions, weights and host memory."""

import logging
import math
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from .._arrays import view_bytes
from ._enums import DTYPES, DataType, _numbered, data_type

_Self = TypeVar("_Self")


def missing(owner: str, name: str) -> AttributeError:
    return AttributeError(
        f"{owner} has no attribute {name!r}: Tenon does not have this part of TensorRT's interface"
    )


class Object:
    """Works in a `with` statement, and says what is missing."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise missing(f"tenon.trt.{type(self).__name__}", name)


class Flagged(Object):
    """An object with a bit for each flag."""

    flags: int

    def set_flag(self, flag: int) -> None:
        self.flags |= 1 << flag

    def clear_flag(self, flag: int) -> None:
        self.flags &= ~(1 << flag)

    def get_flag(self, flag: int) -> bool:
        return bool(self.flags >> flag & 1)


class ILogger(Object):
    Severity = _numbered("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError("a subclass of ILogger must define log")


class Logger(ILogger):
    def __init__(self, min_severity: Any = ILogger.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Any, msg: str) -> None:
        if severity <= self.min_severity:
            stamp = time.strftime("%m/%d/%Y-%H:%M:%S")
            stream = sys.stderr if severity <= self.WARNING else sys.stdout
            print(f"[{stamp}] [Tenon] [{'FEWIV'[severity]}] {msg}", file=stream)


def log_hook(logger: ILogger) -> Callable[[int, str], None]:
    severities = {logging.WARNING: ILogger.WARNING, logging.INFO: ILogger.INFO}
    return lambda level, message: logger.log(severities.get(level, ILogger.VERBOSE), message)


class Dims:
    """A list of sizes that equals a tuple or a list of them. A size that varies is -1."""

    MAX_DIMS = 16

    def __init__(self, *sizes: Any) -> None:
        listed = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Iterable) else sizes
        self._sizes = list(map(operator.index, listed))

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        found = self._sizes[index]
        return tuple(found) if isinstance(index, slice) else found

    def __setitem__(self, index: Any, size: Any) -> None:
        self._sizes[index] = size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Iterable) and self._sizes == list(other)

    def __repr__(self) -> str:
        return repr(tuple(self._sizes))


def dims_of(shape: Iterable[Any] | None) -> Dims:
    """From a Port's shape."""
    return Dims(size if isinstance(size, int) else -1 for size in shape or ())


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class Weights(Object):
    """From an array; from a type, an address and a count; or empty."""

    def __init__(self, a: Any = None, ptr: int = 0, count: int = 0, *, type: Any = None) -> None:
        given = type if a is None else a
        if given is None or isinstance(given, DataType):
            dtype = DTYPES[given or DataType.FLOAT]
            given = view_bytes(ptr, count * dtype.itemsize).view(dtype)
        self._array = given.numpy() if isinstance(given, Weights) else np.asarray(given).ravel()
        self.dtype = data_type(self._array.dtype)
        self.size, self.nbytes = self._array.size, self._array.nbytes

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> np.ndarray:
        return self._array


class IHostMemory(bytearray):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)

    def __enter__(self) -> "IHostMemory":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self)} bytes>"

    __str__ = __repr__
