"""Tenon compiles ONNX models and runs them, on NVIDIA GPUs and on CPUs.

engine = tenon.compile("model.onnx", precision="fp16")
outputs = engine.run({"input_ids": ids})
"""

import importlib
from types import ModuleType

from ._arrays import Port
from ._compare import Comparison
from ._context import Context
from ._debug import Tap
from ._dlpack import DeviceArray
from ._engine import Engine, compile, load, load_plugin
from ._errors import (
    Cancelled,
    DeviceError,
    Error,
    FileError,
    InvalidArgument,
    InvalidModel,
    OutOfMemory,
    Unavailable,
    Unsupported,
)
from ._handle import Allocator
from ._native import library as _library
from ._session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

__version__: str = _library.tn_version().decode()

__all__ = [
    "Allocator",
    "Cancelled",
    "Comparison",
    "Context",
    "DeviceArray",
    "DeviceError",
    "Engine",
    "Error",
    "ExecutionMode",
    "FileError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "OutOfMemory",
    "Port",
    "RunOptions",
    "SessionOptions",
    "Tap",
    "Unavailable",
    "Unsupported",
    "compile",
    "get_available_providers",
    "get_device",
    "load",
    "load_plugin",
    "set_default_logger_severity",
]

for _name in __all__:
    globals()[_name].__module__ = __name__


# These import large packages, so each waits for its first use.
def __getattr__(name: str) -> ModuleType:
    if name in ("backend", "polygraphy", "ray", "torch", "trt"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'tenon' has no attribute {name!r}")
