"""OnnxParser."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import onnx

from .._arrays import DTYPES, Port, byte_count
from .._errors import Error, FileError, InvalidArgument, InvalidModel, Unsupported
from .._network import Network, bytes_view
from ._basics import Flagged, ILogger, Object
from ._enums import ErrorCode, LayerType
from ._graph import LARGE, Graph, ILayer, ITensor, port_proto, split
from ._network import INetworkDefinition

_LAYER_TYPES = {
    "CONVOLUTION": "Conv",
    "DECONVOLUTION": "ConvTranspose",
    "MATRIX_MULTIPLY": "MatMul Gemm",
    "SOFTMAX": "Softmax LogSoftmax",
    "NORMALIZATION": "LayerNormalization GroupNormalization InstanceNormalization",
    "SCALE": "BatchNormalization",
    "ELEMENTWISE": "Add Sub Mul Div Pow Min Max And Or Xor Equal Less Greater",
    "UNARY": "Exp Log Sqrt Reciprocal Abs Neg Sin Cos Erf Not Sign Floor Ceil Round",
    "ACTIVATION": "Relu Sigmoid Tanh LeakyRelu Elu Selu Softplus Clip HardSigmoid Gelu",
    "REDUCE": "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd GlobalAveragePool",
    "POOLING": "MaxPool AveragePool",
    "SHUFFLE": "Reshape Transpose Flatten",
    "CONCATENATION": "Concat",
    "GATHER": "Gather GatherElements GatherND",
    "SELECT": "Where",
    "NON_ZERO": "NonZero",
    "QUANTIZE": "QuantizeLinear",
    "DEQUANTIZE": "DequantizeLinear",
}
_TYPE_OF = {kind: name for name, kinds in _LAYER_TYPES.items() for kind in kinds.split()}


class ParsedLayer(ILayer):
    """One ONNX node. It can be looked at, and its outputs marked or read by further layers."""

    def __init__(self, graph: Graph, node: onnx.NodeProto) -> None:
        self._graph, self._output_types = graph, {}
        self._inputs = {i: graph.parsed_tensor(name) for i, name in enumerate(node.input) if name}
        self._outputs = [graph.parsed_tensor(name) for name in node.output if name]
        self.name = node.name or f"{node.op_type}_{len(graph.layers)}"
        self._own_name = node.name
        kind = _TYPE_OF.get(node.op_type, node.op_type.upper())
        self.type = LayerType.__members__.get(kind, LayerType.PLUGIN)
        graph.layers.append(self)

    def _node_name(self) -> str:
        return self._own_name or self._outputs[0]._key

    def set_input(self, index: int, tensor: ITensor) -> None:
        raise Unsupported("a parsed layer's inputs cannot be changed; edit the ONNX model instead")


class ParserError(Object):
    def __init__(self, error: Error) -> None:
        self._error = error

    def code(self) -> Any:
        if isinstance(self._error, Unsupported):
            return ErrorCode.UNSUPPORTED_NODE
        is_unreadable = isinstance(self._error, FileError | InvalidModel)
        return ErrorCode.MODEL_DESERIALIZE_FAILED if is_unreadable else ErrorCode.INVALID_GRAPH

    def desc(self) -> str:
        return str(self._error)

    def file(self) -> str:
        return ""

    func = node_name = node_operator = file

    def line(self) -> int:
        return -1

    node = line

    def __str__(self) -> str:
        return f"{self.code().name}: {self._error}"

    __repr__ = __str__


def _declared_port(value: onnx.ValueInfoProto) -> Port:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise Unsupported(f"'{value.name}' is not a tensor; use tenon.compile for this model")
    kind = value.type.tensor_type
    sizes = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in kind.shape.dim
    )
    return Port(value.name, DTYPES.get(kind.elem_type), sizes if kind.HasField("shape") else None)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _take_over(graph: Graph, model: onnx.ModelProto) -> None:
    main = model.graph
    weights = {tensor.name for tensor in main.initializer}
    inputs = [_declared_port(value) for value in main.input if value.name not in weights]
    outputs = [_declared_port(value) for value in main.output]
    # Inside, the ports go by other names, so that their own can stand for other types and tensors.
    keys = {
        port.name: f"{port.name} (parsed)" for port in inputs + outputs if port.name not in weights
    }
    for name, key in keys.items():
        graph.parsed_tensors[name] = ITensor(graph, name, key)
    for node in main.node:
        if node.op_type != "Constant":
            ParsedLayer(graph, node)
    for port in inputs:
        graph.inputs.append(graph.parsed_tensor(port.name))
        graph.inputs[-1]._port = port
    for port in {port.name: port for port in outputs}.values():
        graph.outputs.append(graph.parsed_tensor(port.name))
        graph.outputs[-1]._declared = port

    for field in ("input", "output", "value_info"):
        main.ClearField(field)
    for scope in _graphs(main):
        for value in itertools.chain(scope.input, scope.output, scope.initializer):
            value.name = keys.get(value.name, value.name)
        for node in scope.node:
            node.input[:] = [keys.get(name, name) for name in node.input]
            node.output[:] = [keys.get(name, name) for name in node.output]
    whole = main.SerializeToString()
    for index, tensor in reversed(list(enumerate(main.initializer))):
        if byte_count(tensor.data_type, tuple(tensor.dims)) >= LARGE:
            main.input.append(port_proto(tensor.name, DTYPES[tensor.data_type], tensor.dims))
            del main.initializer[index]
    graph.skeleton = split(model)
    graph.parsed = graph.skeleton[0], whole


class OnnxParser(Flagged):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._graph, self._logger = network._graph, logger
        self._errors: list[ParserError] = []
        self.flags = 0

    def _parse(self, source: Any, path: Any) -> bool:
        graph = self._graph
        folder = os.path.dirname(os.path.abspath(path)) if path else os.getcwd()
        try:
            if graph.parsed_tensors:
                raise InvalidArgument("a model was parsed into this network already")
            Network.read(source, folder).infer()
            if source is path:
                model = onnx.load(os.fspath(path), "protobuf", load_external_data=False)
            else:
                model = onnx.load_from_string(bytes_view(source, "bytes").tobytes())
            _take_over(graph, model)
        except Error as error:
            self._errors.append(ParserError(error))
            self._logger.log(ILogger.ERROR, str(error))
            return False
        graph.folder = folder
        return True

    def parse(self, model: Any, path: Any = None) -> bool:
        """External data is looked for beside `path`, or else in the working folder."""
        return self._parse(bytes_view(model, "the bytes of an ONNX model"), path)

    def parse_from_file(self, model: Any) -> bool:
        return self._parse(model, model)

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < len(self._errors) else None

    def clear_errors(self) -> None:
        self._errors.clear()
