"""Runtime, ICudaEngine and Refitter, with TensorRT 10's tensors and 8.6's bindings alike."""

import ctypes
import math
import sys
from collections.abc import Iterator
from typing import Any

from .._arrays import Port
from .._engine import Engine, reopen
from .._errors import Error
from .._handle import Handle
from .._native import decode, library
from ._basics import Dims, IHostMemory, ILogger, Object, Weights, dims_of, log_hook
from ._context import IExecutionContext
from ._enums import DataType, TensorFormat, TensorIOMode, TensorLocation, data_type


def current_gpu() -> int:
    """TensorRT uses the thread's current GPU, as torch.cuda.set_device or PyCUDA sets it."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    try:
        driver, gpu = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return gpu.value if driver.cuCtxGetDevice(ctypes.byref(gpu)) == 0 else 0


class ICudaEngine(Object):
    """`engine` is the tenon.Engine behind it."""

    has_implicit_batch_dimension = False
    refittable = True
    max_batch_size = 1
    # A context takes its own memory as it needs it.
    device_memory_size = device_memory_size_v2 = 0

    def __init__(self, engine: Engine, logger: ILogger) -> None:
        self.engine, self.name, self._logger = engine, "Unnamed Network 0", logger
        self._inputs = {port.name: port for port in engine.inputs}
        self._ports: dict[str, Port] = self._inputs | {port.name: port for port in engine.outputs}
        self._names = list(self._ports)

    def _name(self, binding: int | str) -> str:
        # TensorRT 8 numbers each profile's bindings after the last's.
        return binding if isinstance(binding, str) else self._names[binding % len(self._names)]

    def _port(self, binding: int | str) -> Port:
        name = self._name(binding)
        if name not in self._ports:
            self._logger.log(ILogger.ERROR, f"the engine has no tensor named '{name}'")
        return self._ports.get(name) or Port(name, self.engine.outputs[0].dtype, None)

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, binding: int | str) -> int | str:
        return self.get_binding_index(binding) if isinstance(binding, str) else self._names[binding]

    @property
    def num_io_tensors(self) -> int:
        return len(self._names)

    @property
    def num_bindings(self) -> int:
        return len(self._names) * self.num_optimization_profiles

    def get_tensor_name(self, index: int) -> str | None:
        return self._name(index) if 0 <= index < self.num_bindings else None

    def get_binding_index(self, name: str) -> int:
        return self._names.index(name) if name in self._ports else -1

    def get_tensor_mode(self, name: str) -> Any:
        if name in self._inputs:
            return TensorIOMode.INPUT
        return TensorIOMode.OUTPUT if name in self._ports else TensorIOMode.NONE

    def binding_is_input(self, binding: int | str) -> bool:
        return self._name(binding) in self._inputs

    def get_tensor_shape(self, name: int | str) -> Dims:
        return dims_of(self._port(name).shape)

    def get_tensor_dtype(self, name: int | str) -> DataType:
        return data_type(self._port(name).dtype)

    def get_tensor_location(self, name: int | str) -> Any:
        return TensorLocation.DEVICE if self.engine.device == "cuda" else TensorLocation.HOST

    def get_tensor_format(self, name: int | str, profile_index: int = 0) -> Any:
        return TensorFormat.LINEAR

    def get_tensor_vectorized_dim(self, name: int | str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_bytes_per_component(self, name: int | str, profile_index: int = 0) -> int:
        return math.ceil(self.get_tensor_dtype(name).itemsize)

    def get_tensor_components_per_element(self, name: int | str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_format_desc(self, name: int | str, profile_index: int = 0) -> str:
        return f"Row major linear {self.get_tensor_dtype(name).name} format (kLINEAR)"

    def is_shape_inference_io(self, name: int | str) -> bool:
        return False

    def is_execution_binding(self, binding: int | str) -> bool:
        return True

    def _profile_shapes(self, name: str) -> list[list[Dims]]:
        options = library.tn_engine_options(self.engine._handle.pointer).contents
        lists = [
            (options.min_shapes, options.min_shape_count),
            (options.shapes, options.shape_count),
            (options.max_shapes, options.max_shape_count),
        ]
        return [
            [Dims(x.shape[: x.rank]) for x in items[:count] if decode(x.name) == name]
            for items, count in lists
        ]

    @property
    def num_optimization_profiles(self) -> int:
        return max([1, *(len(self._profile_shapes(name)[1]) for name in self._inputs)])

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        """An engine that was built with no profile gives its declared shape for what it lacks."""
        return [
            shapes[profile_index] if profile_index < len(shapes) else self.get_tensor_shape(name)
            for shapes in self._profile_shapes(name)
        ]

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._name(binding), profile_index)

    get_binding_name, get_binding_shape = get_tensor_name, get_tensor_shape
    get_binding_dtype, get_binding_format = get_tensor_dtype, get_tensor_format
    get_binding_bytes_per_component = get_tensor_bytes_per_component
    get_binding_components_per_element = get_tensor_components_per_element
    get_binding_format_desc = get_tensor_format_desc
    get_binding_vectorized_dim = get_tensor_vectorized_dim
    get_location, is_shape_binding = get_tensor_location, is_shape_inference_io

    def create_execution_context(self, strategy: Any = None) -> IExecutionContext | None:
        try:
            return IExecutionContext(self)
        except Error as error:
            self._logger.log(ILogger.ERROR, str(error))
            return None

    create_execution_context_without_device_memory = create_execution_context

    def serialize(self) -> IHostMemory:
        return IHostMemory(self.engine.serialize())


class Runtime(Object):
    num_DLA_cores = 0

    def __init__(self, logger: ILogger) -> None:
        self.logger, self.engine_host_code_allowed = logger, False

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        """Logs a failure, and returns None."""
        log, trusts = log_hook(self.logger), self.engine_host_code_allowed
        try:
            handle = Handle(None, current_gpu(), None, None, trusts, log=log)
            return ICudaEngine(reopen(memoryview(serialized_engine), handle), self.logger)
        except Error as error:
            self.logger.log(ILogger.ERROR, str(error))
            return None


class Refitter(Object):
    """Weights go by the names of the ONNX model's initializers."""

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        self.logger, self._engine = logger, engine.engine
        self._known = {port.name: port for port in self._engine.weights}
        self._given: dict[str, Any] = {}

    def get_all_weights(self) -> list[str]:
        return list(self._known)

    def get_missing_weights(self) -> list[str]:
        return []

    def set_named_weights(self, name: str, weights: Any, location: Any = None) -> bool:
        try:
            self._given[name] = (
                Weights(weights).numpy().reshape(dims_of(self._known[name].shape)[:])
            )
        except (KeyError, ValueError):
            self.logger.log(ILogger.ERROR, f"the engine has no weight '{name}' of that size")
            return False
        return True

    def refit_cuda_engine(self) -> bool:
        try:
            self._engine.refit(self._given)
        except Error as error:
            self.logger.log(ILogger.ERROR, str(error))
            return False
        self._given.clear()
        return True
