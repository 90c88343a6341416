"""ONNX's standard Backend interface. The module itself can be given to onnx.backend.test."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ._engine import Engine, compile
from ._errors import Error
from ._network import Network
from ._session import get_device

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._names = [port.name for port in engine.outputs]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are a dict, a list in order, or one array. Outputs go by position and by name."""
        results = self.engine.run(inputs if isinstance(inputs, Mapping | Sequence) else [inputs])
        return self._outputs(*(results[name] for name in self._names))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            Network.read(model).infer()
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`device` is "CPU", "CUDA", "CUDA:1" or "REFERENCE". Keywords go to tenon.compile."""
        # ONNX's test runner passes on a case's tolerances.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(compile(model, device=device.lower(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        ports = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ports, outputs))
        model.opset_import[0].version = kwargs.pop("opset_version", model.opset_import[0].version)
        if node.domain:
            model.opset_import.add(domain=node.domain, version=1)
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0].upper()
        return kind in ("CPU", "REFERENCE") or (kind == "CUDA" and get_device() == "GPU")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
