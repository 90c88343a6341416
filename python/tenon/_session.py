"""ONNX Runtime's InferenceSession, over an engine."""

import enum
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _arrays
from ._arrays import Port
from ._context import Context
from ._dlpack import CUDA, DeviceArray
from ._engine import compile, is_engine, load
from ._errors import Cancelled, InvalidArgument
from ._network import is_path

_CPU, _CUDA, _TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """The options that mean something here. Any other may be set, to no effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class RunOptions:
    terminate: bool = False


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _node_arg(port: Port) -> NodeArg:
    name = "undefined" if port.dtype is None else port.dtype.name.replace("_", "")
    spelling = {"float32": "float", "float64": "double", "object": "string"}
    text = f"tensor({spelling.get(name, name)})"
    text = f"seq({text})" if port.kind.endswith("sequence") else text
    text = f"optional({text})" if port.kind.startswith("optional") else text
    return NodeArg(port.name, text, list(port.shape or ()))


@functools.cache
def get_device() -> str:
    """ "GPU" if an engine is built for one by default, else "CPU"."""
    # The smallest of models: IR version 8, opset 17, and a graph whose input is its output.
    port = b"\x0a\x01x\x12\x06\x0a\x04\x08\x01\x12\x00"
    graph = b"\x5a\x0b" + port + b"\x62\x0b" + port
    model = b"\x08\x08\x3a\x1a" + graph + b"\x42\x02\x10\x11"
    return "GPU" if compile(model).device == "cuda" else "CPU"


def get_available_providers() -> list[str]:
    return [_TENSORRT, _CUDA, _CPU] if get_device() == "GPU" else [_CPU]


def set_default_logger_severity(severity: int) -> None:
    """From 0, verbose, to 4, fatal. It sets the level of the logger named "tenon"."""
    if severity not in range(5):
        raise InvalidArgument(f"a severity is from 0 to 4, not {severity!r}")
    logging.getLogger("tenon").setLevel(logging.DEBUG + 10 * severity)


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("1", "true")


def _provider_options(providers: Sequence[Any], options: Sequence[Any] | None) -> dict[str, Any]:
    """The arguments of `compile` that the first provider of a GPU, or the lack of one, implies."""
    for index, provider in enumerate(providers):
        name, chosen = provider if isinstance(provider, tuple) else (provider, None)
        if name == _CPU:
            return {"device": "cpu"}
        if name not in (_CUDA, _TENSORRT):
            continue
        chosen = chosen or (options[index] if options else {})
        found: dict[str, Any] = {"gpu": int(chosen.get("device_id", 0))}
        if _is_on(chosen.get("use_tf32")):
            found["precision"] = "tf32"
        for precision in ("bf16", "fp16"):
            if _is_on(chosen.get(f"trt_{precision}_enable")):
                found["precision"] = precision
        return found
    return {}


class InferenceSession:
    """Takes onnxruntime.InferenceSession's usual calls. Further keywords go to tenon.compile."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        self._model, self._options = path_or_bytes, sess_options or SessionOptions()
        self._given: dict[str, Any] = {
            "threads": self._options.intra_op_num_threads or None
        } | options
        self._given.pop("disabled_optimizers", None)
        self.set_providers(providers, provider_options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        options = _provider_options(providers or [], provider_options) | self._given
        if is_engine(self._model):
            options.pop("precision", None)
            self.engine = load(self._model, **options)
            return
        options.setdefault("optimize", int(self._options.graph_optimization_level) != 0)
        options.setdefault("deterministic", self._options.use_deterministic_compute)
        self.engine = compile(self._model, **options)

    def get_providers(self) -> list[str]:
        return [_CUDA, _CPU] if self.engine.device == "cuda" else [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self.engine.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self.engine.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_modelmeta(self) -> ModelMetadata:
        import onnx

        model = self._model
        if is_engine(model):
            return ModelMetadata()
        if is_path(model):
            model = onnx.load(os.fspath(model), "protobuf", load_external_data=False)
        elif not isinstance(model, onnx.ModelProto):
            model = onnx.load_from_string(bytes(model))
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def _check_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        known = [port.name for port in self.engine.outputs]
        for name in names or ():
            if name not in known:
                raise InvalidArgument(
                    f"the model has no output named {name!r}\n  its outputs are: {', '.join(known)}"
                )
        return names or known

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        names = self._check_outputs(output_names)
        if run_options is not None and run_options.terminate:
            raise Cancelled("the run was cancelled")
        outputs = self.engine.run(input_feed)
        return [outputs[name] for name in names]

    def io_binding(self) -> "IOBinding":
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: "IOBinding", run_options: Any = None) -> None:
        iobinding._run()

    def disable_fallback(self) -> None:
        pass

    def enable_fallback(self) -> None:
        pass


class IOBinding:
    """Inputs and outputs at the caller's addresses."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._context: Context = session.engine.context()
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._results: list[Any] = []

    def _at(self, device_type: str, element_type: Any, shape: Sequence[int], address: int) -> Any:
        dtype = _arrays.DTYPES[element_type] if isinstance(element_type, int) else element_type
        code, sizes = _arrays.CODES[np.dtype(dtype)], tuple(map(int, shape))
        if device_type == "cpu":
            raw = _arrays.view_bytes(address, _arrays.byte_count(code, sizes))
            return raw.view(dtype).reshape(sizes)
        array = DeviceArray(self._session.engine._handle, code, sizes, address)
        if device_type != "cuda" or array.__dlpack_device__()[0] != CUDA:
            raise InvalidArgument(f"the session does not run on {device_type!r}")
        return array

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = self._at(device_type, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._session._check_outputs([name])
        self._outputs[name] = None
        if buffer_ptr and shape is not None:
            self._outputs[name] = self._at(device_type, element_type, shape, buffer_ptr)

    def _run(self) -> None:
        lent = {name: array for name, array in self._outputs.items() if array is not None}
        results = self._context.run(self._inputs, out=lent)
        self._results = [results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy() if isinstance(x, DeviceArray) else x.copy() for x in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    # A run has finished when it returns.
    def synchronize_inputs(self) -> None:
        pass

    def synchronize_outputs(self) -> None:
        pass
