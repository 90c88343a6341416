"""INetworkDefinition. Its methods' parameters have TensorRT's names, since scripts use them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._arrays import Port
from . import _layers as layers
from . import _windows as windows
from ._basics import Dims, ILogger, Object
from ._enums import DTYPES, DataType
from ._graph import Graph, ILayer, ITensor


def _at(items: Sequence[Any], index: int) -> Any:
    return items[index] if 0 <= index < len(items) else None


class INetworkDefinition(Object):
    has_implicit_batch_dimension = False

    def __init__(self, builder: Any, flags: int) -> None:
        self.builder, self.flags, self.name = builder, flags, "Unnamed Network 0"
        self._graph = Graph(builder.logger)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.num_layers

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._graph.layers)

    def __getitem__(self, index: int) -> ILayer:
        return self._graph.layers[index]

    @property
    def num_inputs(self) -> int:
        return len(self._graph.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._graph.outputs)

    @property
    def num_layers(self) -> int:
        return len(self._graph.layers)

    def get_flag(self, flag: int) -> bool:
        return bool(self.flags >> flag & 1)

    def get_input(self, index: int) -> ITensor:
        return _at(self._graph.inputs, index)

    def get_output(self, index: int) -> ITensor:
        return _at(self._graph.outputs, index)

    def get_layer(self, index: int) -> ILayer:
        return _at(self._graph.layers, index)

    def add_input(self, name: str, dtype: DataType, shape: Iterable[int]) -> ITensor | None:
        if any(tensor.name == name for tensor in self._graph.inputs):
            self._graph.logger.log(
                ILogger.ERROR, f"the network has an input named '{name}' already"
            )
            return None
        tensor = ITensor(self._graph, name)
        tensor._port = Port(name, DTYPES[dtype], tuple(None if n < 0 else n for n in Dims(shape)))
        self._graph.inputs.append(tensor)
        return tensor

    def mark_output(self, tensor: ITensor) -> None:
        if not isinstance(tensor, ITensor) or tensor._graph is not self._graph:
            raise TypeError("mark_output takes an ITensor of this network")
        if not tensor.is_network_output:
            self._graph.outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor.is_network_output:
            self._graph.outputs.remove(tensor)

    # ---- Elementwise ----

    def add_constant(self, shape: Any, weights: Any) -> ILayer:
        return layers.IConstantLayer(self._graph, [], shape=shape, weights=weights)

    def add_identity(self, input: ITensor) -> ILayer:
        return layers.IIdentityLayer(self._graph, [input])

    def add_cast(self, input: ITensor, to_type: DataType) -> ILayer:
        return layers.ICastLayer(self._graph, [input], to_type=to_type)

    def add_activation(self, input: ITensor, type: Any) -> ILayer:
        return layers.IActivationLayer(self._graph, [input], type=type)

    def add_unary(self, input: ITensor, op: Any) -> ILayer:
        return layers.IUnaryLayer(self._graph, [input], op=op)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: Any) -> ILayer:
        return layers.IElementWiseLayer(self._graph, [input1, input2], op=op)

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> ILayer:
        return layers.ISelectLayer(self._graph, [condition, then_input, else_input])

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> ILayer:
        return layers.IParametricReLULayer(self._graph, [input, slopes])

    def add_scale_nd(
        self,
        input: ITensor,
        mode: Any,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int | None = None,
    ) -> ILayer:
        terms = {"shift": shift, "scale": scale, "power": power, "channel_axis": channel_axis}
        return layers.IScaleLayer(self._graph, [input], mode=mode, **terms)

    def add_quantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.INT8
    ) -> ILayer:
        return layers.IQuantizeLayer(self._graph, [input, scale], to_type=output_type)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.FLOAT
    ) -> ILayer:
        return layers.IDequantizeLayer(self._graph, [input, scale], to_type=output_type)

    # ---- Products and reductions ----

    def add_matrix_multiply(self, input0: ITensor, op0: Any, input1: ITensor, op1: Any) -> ILayer:
        return layers.IMatrixMultiplyLayer(self._graph, [input0, input1], op0=op0, op1=op1)

    def add_fully_connected(
        self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None
    ) -> ILayer:
        terms = {"num_output_channels": num_outputs, "kernel": kernel, "bias": bias}
        return layers.IFullyConnectedLayer(self._graph, [input], **terms)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> ILayer:
        return layers.IEinsumLayer(self._graph, inputs, equation=equation)

    def add_reduce(self, input: ITensor, op: Any, axes: int, keep_dims: bool) -> ILayer:
        return layers.IReduceLayer(self._graph, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_softmax(self, input: ITensor) -> ILayer:
        return layers.ISoftMaxLayer(self._graph, [input])

    def add_normalization(
        self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int
    ) -> ILayer:
        return layers.INormalizationLayer(self._graph, [input, scale, bias], axes=axesMask)

    def add_topk(
        self, input: ITensor, op: Any, k: int, axes: int, indices_type: DataType = DataType.INT32
    ) -> ILayer:
        return layers.ITopKLayer(
            self._graph, [input], op=op, k=k, axes=axes, indices_type=indices_type
        )

    # ---- Shapes and indices ----

    def add_shape(self, input: ITensor) -> ILayer:
        return layers.IShapeLayer(self._graph, [input])

    def add_shuffle(self, input: ITensor) -> ILayer:
        return layers.IShuffleLayer(self._graph, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> ILayer:
        return layers.ISqueezeLayer(self._graph, [input, axes])

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> ILayer:
        return layers.IUnsqueezeLayer(self._graph, [input, axes])

    def add_concatenation(self, inputs: Sequence[ITensor]) -> ILayer:
        return layers.IConcatenationLayer(self._graph, inputs)

    def add_slice(self, input: ITensor, start: Any, shape: Any, stride: Any) -> ILayer:
        return layers.ISliceLayer(self._graph, [input], start=start, shape=shape, stride=stride)

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> ILayer:
        return layers.IGatherLayer(self._graph, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: Any) -> ILayer:
        return layers.IGatherLayer(self._graph, [input, indices], mode=mode)

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: Any) -> ILayer:
        return layers.IScatterLayer(self._graph, [data, indices, updates], mode=mode)

    def add_non_zero(self, input: ITensor, indices_type: DataType = DataType.INT32) -> ILayer:
        return layers.INonZeroLayer(self._graph, [input], indices_type=indices_type)

    # ---- Images ----

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Any, kernel: Any, bias: Any = None
    ) -> ILayer:
        terms = {"num_output_maps": num_output_maps, "kernel": kernel, "bias": bias}
        return windows.IConvolutionLayer(self._graph, [input], kernel_size_nd=kernel_shape, **terms)

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Any, kernel: Any, bias: Any = None
    ) -> ILayer:
        terms = {"num_output_maps": num_output_maps, "kernel": kernel, "bias": bias}
        return windows.IDeconvolutionLayer(
            self._graph, [input], kernel_size_nd=kernel_shape, **terms
        )

    def add_pooling_nd(self, input: ITensor, type: Any, window_size: Any) -> ILayer:
        return windows.IPoolingLayer(self._graph, [input], type=type, window_size_nd=window_size)

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> ILayer:
        return windows.ILRNLayer(
            self._graph, [input], window_size=window, alpha=alpha, beta=beta, k=k
        )

    def add_padding_nd(self, input: ITensor, pre_padding: Any, post_padding: Any) -> ILayer:
        pads = {"pre_padding_nd": pre_padding, "post_padding_nd": post_padding}
        return windows.IPaddingLayer(self._graph, [input], **pads)

    def add_resize(self, input: ITensor) -> ILayer:
        return windows.IResizeLayer(self._graph, [input])

    add_scale, add_padding, add_pooling = add_scale_nd, add_padding_nd, add_pooling_nd
    add_convolution, add_deconvolution = add_convolution_nd, add_deconvolution_nd
