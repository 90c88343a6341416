"""Tensors and layers, and the ONNX model that they stand for.

A layer that was added by hand becomes a function of the model, so that it has an opset of its own
whatever was parsed before it. Types and shapes are the library's, found by lowering.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._arrays import CODES, Port
from .._errors import Error, InvalidArgument
from .._network import Network
from ._basics import Dims, Object, Weights, dims_of
from ._enums import DTYPES, DataType, LayerType, TensorLocation, data_type

OPSET, DOMAIN = 21, "tenon.trt"
LARGE = 1024  # bytes, from which a weight's values cannot matter to any shape
_GRAPH_FIELD = b"\x3a"
_numbers = itertools.count()


def port_proto(name: str, dtype: Any, shape: Iterable[Any] | None) -> onnx.ValueInfoProto:
    sizes = None if shape is None else [None if size == -1 else size for size in shape]
    return helper.make_tensor_value_info(
        name, 0 if dtype is None else CODES[np.dtype(dtype)], sizes
    )


def split(model: onnx.ModelProto) -> tuple[bytes, bytes]:
    """The bytes of a model without its graph, and of the graph. The model is used up."""
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    return model.SerializeToString(), graph


def _merge(*models: tuple[bytes, bytes]) -> bytes:
    """Joining the bytes of protocol buffers merges them, and copies the weights only once."""
    heads, graphs = zip(*models, strict=True)
    size = sum(map(len, graphs))
    length = bytes(size >> shift & 0x7F | 0x80 for shift in range(0, 35, 7)) + bytes([size >> 35])
    return b"".join([*heads, _GRAPH_FIELD, length, *graphs])


class ITensor(Object):
    def __init__(self, graph: "Graph", name: str, key: str = "", layer: Any = None) -> None:
        self.name = name
        self.location, self.allowed_formats, self.dynamic_range = TensorLocation.DEVICE, 1, None
        self._graph, self._layer = graph, layer
        self._key = key or f"{name} #{next(_numbers)}"  # its name inside the model
        self._port: Port | None = None  # as the layers that read it see it
        self._outer_type: DataType | None = None  # as the engine's caller does
        self._declared: Port | None = None  # by a parsed model, for when lowering cannot tell
        self._readers: list[ILayer] = []

    def __repr__(self) -> str:
        return f"<ITensor {self.name!r}>"

    @property
    def is_network_input(self) -> bool:
        return self in self._graph.inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._graph.outputs

    def _known(self) -> Port:
        """Like TensorRT, this logs a fault in the network and leaves it for the build to fail."""
        try:
            return self._graph.port_of(self)
        except Error as error:
            self._graph.logger.log(self._graph.logger.ERROR, str(error))
            return Port(self.name, np.dtype(np.float32), None)

    @property
    def shape(self) -> Dims:
        return dims_of(self._known().shape)

    @shape.setter
    def shape(self, shape: Iterable[int]) -> None:
        if not self.is_network_input or self._port is None:
            raise AttributeError("only the shape of a network's input can be set")
        self._redeclare(self._port.dtype, tuple(None if size < 0 else size for size in Dims(shape)))

    @property
    def dtype(self) -> DataType:
        return data_type(self._known().dtype) if self._outer_type is None else self._outer_type

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        self._outer_type = dtype

    def _redeclare(self, dtype: Any, shape: Any) -> None:
        for tensor in self._graph.parsed_tensors.values():
            if not tensor.is_network_input:
                tensor._forget()
        self._forget()
        self._port = Port(self.name, dtype, shape)

    def _forget(self) -> None:
        """Drops what was worked out from this tensor."""
        stale = [self]
        while stale:
            tensor = stale.pop()
            tensor._port = None
            for layer in tensor._readers:
                stale += layer._outputs if layer._body else []
                layer._body = None

    def set_dimension_name(self, index: int, name: str) -> None:
        port = self._known()
        shape = list(port.shape or ())
        if self.is_network_input and not isinstance(shape[index], int):
            shape[index] = name
            self._redeclare(port.dtype, tuple(shape))

    def get_dimension_name(self, index: int) -> str:
        size = (self._known().shape or ())[index]
        return size if isinstance(size, str) else ""

    def set_dynamic_range(self, min: float, max: float) -> bool:
        return True


class Body:
    """The ONNX operators of one layer."""

    def __init__(self, layer: "ILayer") -> None:
        self.name = f"{layer.name} #{next(_numbers)}"
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self.function: onnx.FunctionProto

    def ops(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        """An input is an ITensor, a name, an array, a list of int64, or None."""
        names = [self._name_of(value) for value in inputs]
        outputs = [f"{kind}_{len(self.nodes)}_{index}" for index in range(count)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(helper.make_node(kind, names, outputs, **given))
        return outputs

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, inputs, 1, **attributes)[0]

    def _name_of(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, ITensor):
            return value._key
        array = value if isinstance(value, np.ndarray) else np.array(list(value), np.int64)
        return self.op("Constant", value=numpy_helper.from_array(array))

    def like(self, number: float, tensor: ITensor) -> str:
        return self.op("CastLike", np.array(number, np.float64), tensor)

    def cast(self, value: Any, dtype: DataType) -> str:
        return self.op("Cast", value, to=CODES[DTYPES[dtype]])

    def weight(self, weights: Any, shape: Iterable[int], like: ITensor | None = None) -> str | None:
        """None for weights that are absent or empty."""
        array, sizes = Weights(weights).numpy(), list(shape)
        if not array.size and 0 not in sizes:
            return None
        name = f"{self.name} weight {len(self.weights)}"
        try:
            self.weights[name] = array.reshape(sizes)
        except ValueError:
            raise InvalidArgument(f"{array.size} weights do not make the shape {sizes}") from None
        return name if like is None else self.op("CastLike", name, like)


class ILayer(Object):
    """A subclass lists its settings as class attributes, and says in `_lower` what it computes."""

    type: Any = LayerType.IDENTITY
    name = metadata = ""
    precision: DataType | None = None
    _output_count = 1
    _body: Body | None = None

    def __init__(self, graph: "Graph", inputs: Sequence[ITensor], **settings: Any) -> None:
        self._graph = graph
        self._inputs: dict[int, ITensor] = {}
        self._output_types: dict[int, DataType] = {}
        self.name = f"(Unnamed Layer* {len(graph.layers)}) [{self.type.name.title()}]"
        self._outputs = [
            ITensor(graph, f"{self.name}_output{f'_{index + 1}' if index else ''}", layer=self)
            for index in range(self._output_count)
        ]
        for index, tensor in enumerate(inputs):
            self.set_input(index, tensor)
        for name, value in settings.items():
            setattr(self, name, value)
        graph.layers.append(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            getattr(self, name)  # a setting that would be ignored is refused
            self._changed()
        super().__setattr__(name, value)

    def _changed(self) -> None:
        if self._body:
            self._body = None
            for tensor in self._outputs:
                tensor._forget()

    def _lower(self, body: Body, *inputs: Any) -> Any:
        raise NotImplementedError

    @property
    def num_inputs(self) -> int:
        return max(self._inputs, default=-1) + 1

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    @property
    def precision_is_set(self) -> bool:
        return self.precision is not None

    def reset_precision(self) -> None:
        self.precision = None

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs.get(index)

    def get_output(self, index: int) -> ITensor | None:
        return self._outputs[index] if 0 <= index < len(self._outputs) else None

    def set_input(self, index: int, tensor: ITensor) -> None:
        if not isinstance(tensor, ITensor) or tensor._graph is not self._graph:
            raise TypeError(f"input {index} of {self.name} is not an ITensor of this network")
        self._inputs[index] = tensor
        tensor._readers.append(self)
        self._changed()

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = dtype
        self._changed()

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index, self._outputs[index].dtype)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def _node_name(self) -> str:
        """What `keep_fp32` knows it by."""
        return self.name or self._outputs[0]._key

    def _make_body(self) -> Body:
        body = Body(self)
        try:
            made = self._lower(body, *map(self._inputs.get, range(self.num_inputs)))
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidArgument(f"layer {self.name} is not valid: {error}") from error
        results = [body.op("Identity", x) for x in (made if isinstance(made, list) else [made])]
        inputs = [*dict.fromkeys(tensor._key for tensor in self._inputs.values()), *body.weights]
        opsets = [helper.make_opsetid("", OPSET)]
        body.function = helper.make_function(DOMAIN, body.name, inputs, results, body.nodes, opsets)
        return body


class Graph:
    """What a network holds."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.inputs: list[ITensor] = []
        self.outputs: list[ITensor] = []
        self.layers: list[ILayer] = []
        # A parsed model with no inputs or outputs: whole, and with its large weights as inputs.
        self.parsed = self.skeleton = (b"", b"")
        self.folder: str | None = None
        self.parsed_tensors: dict[str, ITensor] = {}

    def parsed_tensor(self, name: str) -> ITensor:
        if name not in self.parsed_tensors:
            self.parsed_tensors[name] = ITensor(self, name, name)
        return self.parsed_tensors[name]

    def _layers_behind(self, tensors: Iterable[ITensor], cuts: Any = None) -> list[ILayer]:
        """Those added by hand, each after those that it reads; but none behind a tensor that
        `cuts` is true of."""
        ordered: dict[ILayer, None] = {}
        entered: set[ILayer] = set()
        stack = [(tensor._layer, False) for tensor in tensors]
        while stack:
            layer, is_done = stack.pop()
            if is_done:
                ordered[layer] = None
            elif layer is not None and layer not in entered:
                entered.add(layer)
                stack.append((layer, True))
                reads = (x for x in layer._inputs.values() if not (cuts and cuts(x)))
                stack += [(tensor._layer, False) for tensor in reads]
        return list(ordered)

    def _model(self, layers: Sequence[ILayer], has_weights: bool) -> onnx.ModelProto:
        """What is to be merged into the parsed model."""
        model = onnx.ModelProto(ir_version=10)
        model.opset_import.add(domain=DOMAIN, version=1)
        if not self.parsed_tensors:
            model.opset_import.add(domain="", version=OPSET)
        for layer in layers:
            body = layer._body = layer._body or layer._make_body()
            model.functions.append(body.function)
            keys = [tensor._key for tensor in layer._outputs]
            call = helper.make_node(body.name, body.function.input, keys, layer.name, domain=DOMAIN)
            model.graph.node.append(call)
            for name, array in body.weights.items():
                if has_weights or array.nbytes < LARGE:
                    model.graph.initializer.append(numpy_helper.from_array(array, name))
                else:
                    model.graph.input.append(port_proto(name, array.dtype, array.shape))
        return model

    def port_of(self, tensor: ITensor) -> Port:
        # In order, so that no layer's lowering has to ask far back.
        for layer in self._layers_behind([tensor], lambda x: x._port):
            if layer._outputs[0]._port is None:
                self._infer(layer._outputs)
        if tensor._port is None:
            asked = [x for x in self.outputs if x._layer is None and x._port is None]
            self._infer(list(dict.fromkeys([tensor, *asked])))
        assert tensor._port
        return tensor._port

    def _infer(self, tensors: Sequence[ITensor]) -> None:
        def cuts(x: ITensor) -> bool:
            port = x._port
            is_float = x._layer and port and port.dtype and port.dtype.kind == "f"
            return bool(is_float and port and port.shape and -1 not in dims_of(port.shape))

        layers = self._layers_behind(tensors, cuts)
        model = self._model(layers, has_weights=False)
        made = {tensor for layer in layers for tensor in layer._outputs}
        reads = (x for layer in layers for x in layer._inputs.values() if cuts(x) and x not in made)
        for source in dict.fromkeys([*self.inputs, *reads]):
            assert source._port
            model.graph.input.append(
                port_proto(source._key, source._port.dtype, source._port.shape)
            )
        model.graph.output.extend(helper.make_empty_tensor_value_info(x._key) for x in tensors)
        network = Network.read(_merge(self.skeleton, split(model)), self.folder)
        for tensor, port in zip(tensors, network.infer(), strict=True):
            tensor._port = port if port.shape is not None else tensor._declared or port

    def kept_in_float32(self) -> list[str]:
        """The nodes and tensors of `to_network` that the script has pinned to float32."""
        parsed = [x for x in self.layers if x._outputs and x._outputs[0]._layer is None]
        kept = []
        for layer in parsed + self._layers_behind(self.outputs):
            if layer.precision == DataType.FLOAT:
                kept.append(layer._node_name())
            kept += [
                tensor._key
                for index, tensor in enumerate(layer._outputs)
                if layer._output_types.get(index) == DataType.FLOAT
            ]
        return kept

    def to_network(self) -> Network:
        if not self.outputs:
            raise InvalidArgument("the network has no output: call mark_output")
        layers = self._layers_behind(self.outputs)
        for layer in layers:
            self.port_of(layer._outputs[0])
        model = self._model(layers, has_weights=True)
        graph = model.graph

        def join(source: str, target: str, dtype: Any) -> None:
            if source == target:
                return
            if dtype is None:
                graph.node.append(helper.make_node("Identity", [source], [target]))
            else:
                graph.node.append(helper.make_node("Cast", [source], [target], to=CODES[dtype]))

        for tensor in self.inputs:
            port = self.port_of(tensor)
            graph.input.append(port_proto(tensor.name, _outer(tensor, port), port.shape))
            join(tensor.name, tensor._key, None if tensor._outer_type is None else port.dtype)
        for tensor in self.outputs:
            port = self.port_of(tensor)
            graph.output.append(port_proto(tensor.name, _outer(tensor, port), port.shape))
            if tensor not in self.inputs:
                join(
                    tensor._key,
                    tensor.name,
                    None if tensor._outer_type is None else _outer(tensor, port),
                )
        return Network.read(_merge(self.parsed, split(model)), self.folder)


def _outer(tensor: ITensor, port: Port) -> Any:
    return port.dtype if tensor._outer_type is None else DTYPES[tensor._outer_type]
