"""The layers that a network can be given by hand. Those that slide a window are in _windows."""

from typing import Any

import numpy as np

from ._basics import Weights
from ._enums import (
    ActivationType,
    DataType,
    ElementWiseOperation,
    GatherMode,
    LayerType,
    MatrixOperation,
    ReduceOperation,
    ScaleMode,
    ScatterMode,
    TopKOperation,
)
from ._graph import Body, ILayer, ITensor


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def sizes(body: Body, tensor: ITensor | None, setting: Any) -> Any:
    """An int64 vector: a layer's extra input if it was given one, and else its setting."""
    return setting if tensor is None else body.cast(tensor, DataType.INT64)


def _is_float(tensor: ITensor) -> bool:
    return tensor.dtype in (DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.DOUBLE)


# ---- Elementwise ----


class IConstantLayer(ILayer):
    type = LayerType.CONSTANT
    shape: Any = ()
    weights: Any = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        if (made := body.weight(self.weights, self.shape)) is None:
            raise ValueError("it has no weights")
        return made


class IIdentityLayer(ILayer):
    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.cast(inputs[0], self._output_types[0]) if self._output_types else inputs[0]


class ICastLayer(ILayer):
    type = LayerType.CAST
    to_type = DataType.FLOAT

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.cast(inputs[0], self.to_type)


class IActivationLayer(ILayer):
    """As in TensorRT, `type` is the activation's, once it is set."""

    type = LayerType.ACTIVATION
    alpha: float | None = None
    beta: float | None = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        [x], kind = inputs, ActivationType(self.type)
        alpha, beta = (None if value is None else float(value) for value in (self.alpha, self.beta))
        if kind == ActivationType.CLIP:
            return body.op(
                "Clip", x, *(None if v is None else body.like(v, x) for v in (alpha, beta))
            )
        if kind in (ActivationType.SOFTPLUS, ActivationType.SCALED_TANH):
            outer, inner = (body.like(1 if value is None else value, x) for value in (alpha, beta))
            name = "Softplus" if kind == ActivationType.SOFTPLUS else "Tanh"
            return body.op("Mul", body.op(name, body.op("Mul", x, inner)), outer)
        if kind in (ActivationType.GELU_ERF, ActivationType.GELU_TANH):
            return body.op("Gelu", x, approximate="tanh" if "TANH" in kind.name else "none")
        name = kind.name.title().replace("_", "")
        takes_alpha = name in ("LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu")
        second = {"Selu": {"gamma": beta}, "HardSigmoid": {"beta": beta}}.get(name, {})
        return body.op(name, x, alpha=alpha if takes_alpha else None, **second)


class IUnaryLayer(ILayer):
    type = LayerType.UNARY
    op: Any = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        spelling = {"RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}
        return body.op(spelling.get(self.op.name, self.op.name.title()), *inputs)


def _alike(body: Body, a: ITensor, b: ITensor) -> tuple[Any, Any]:
    """TensorRT lets floats of two widths meet, and integers too."""
    if a.dtype == b.dtype:
        return a, b
    wide = max(a, b, key=lambda x: (_is_float(x), x.dtype.itemsize)).dtype
    return body.cast(a, wide), body.cast(b, wide)


class IElementWiseLayer(ILayer):
    type = LayerType.ELEMENTWISE
    op: Any = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        a, b = _alike(body, *inputs)
        if self.op != ElementWiseOperation.FLOOR_DIV:
            name = {"SUM": "Add", "PROD": "Mul"}.get(self.op.name, self.op.name.title())
            return body.op(name, a, b)
        if any(map(_is_float, inputs)):
            return body.op("Floor", body.op("Div", a, b))
        return body.op("Div", body.op("Sub", a, body.op("Mod", a, b)), b)


class ISelectLayer(ILayer):
    type = LayerType.SELECT

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.op("Where", inputs[0], *_alike(body, *inputs[1:]))


class IParametricReLULayer(ILayer):
    type = LayerType.PARAMETRIC_RELU

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.op("PRelu", *_alike(body, *inputs))


class IScaleLayer(ILayer):
    type = LayerType.SCALE
    mode = ScaleMode.UNIFORM
    shift: Any = None
    scale: Any = None
    power: Any = None
    channel_axis: int | None = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        [x] = inputs
        axis = max(len(x.shape) - 3, 0) if self.channel_axis is None else self.channel_axis
        tail = x.shape[axis:]
        shape = ([], [-1] + [1] * (len(tail) - 1), tail)[self.mode]
        result = x
        for kind, weights in (("Mul", self.scale), ("Add", self.shift), ("Pow", self.power)):
            if Weights(weights).size:
                result = body.op(kind, result, body.weight(weights, shape, x))
        return result


class IQuantizeLayer(ILayer):
    type = LayerType.QUANTIZE
    axis = 0
    to_type = DataType.INT8

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, scale = inputs[:2]
        zero = body.op("Expand", body.like(0, scale), body.op("Shape", scale))
        dtype = self._output_types.get(0, self.to_type)
        return body.op("QuantizeLinear", x, scale, body.cast(zero, dtype), axis=self.axis)


class IDequantizeLayer(ILayer):
    type = LayerType.DEQUANTIZE
    axis = 0
    to_type = DataType.FLOAT

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.cast(body.op("DequantizeLinear", *inputs[:2], axis=self.axis), self.to_type)


# ---- Products and reductions ----


class IMatrixMultiplyLayer(ILayer):
    type = LayerType.MATRIX_MULTIPLY
    op0 = op1 = MatrixOperation.NONE

    def _lower(self, body: Body, *inputs: Any) -> Any:
        operands, squeezed = list(_alike(body, *inputs)), []
        for side, how in enumerate((self.op0, self.op1)):
            rank = len(inputs[side].shape)
            if how == MatrixOperation.TRANSPOSE:
                order = [*range(rank - 2), rank - 1, rank - 2]
                operands[side] = body.op("Transpose", operands[side], perm=order)
            elif how == MatrixOperation.VECTOR:
                operands[side] = body.op("Unsqueeze", operands[side], [side - 2])
                squeezed.append(side - 2)
        product = body.op("MatMul", *operands)
        return body.op("Squeeze", product, squeezed) if squeezed else product


class IFullyConnectedLayer(ILayer):
    type = LayerType.FULLY_CONNECTED
    num_output_channels = 0
    kernel: Any = None
    bias: Any = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, count = inputs[0], self.num_output_channels
        kernel, bias = body.weight(self.kernel, [count, -1], x), body.weight(self.bias, [count], x)
        rows = body.op("Gemm", body.op("Flatten", x, axis=-3), kernel, bias, transB=1)
        shape = body.op("Concat", body.op("Shape", x, end=-3), [count, 1, 1], axis=0)
        return body.op("Reshape", rows, shape)


class IEinsumLayer(ILayer):
    type = LayerType.EINSUM
    equation = ""

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.op("Einsum", *inputs, equation=self.equation)


class IReduceLayer(ILayer):
    type = LayerType.REDUCE
    op = ReduceOperation.SUM
    axes = 0
    keep_dims = False

    def _lower(self, body: Body, *inputs: Any) -> Any:
        name = "Reduce" + self.op.name.title().replace("Avg", "Mean")
        flags = {"keepdims": int(self.keep_dims), "noop_with_empty_axes": 1}
        return body.op(name, inputs[0], axes_of(self.axes), **flags)


class ISoftMaxLayer(ILayer):
    type = LayerType.SOFTMAX
    axes: int | None = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        [axis] = [max(len(inputs[0].shape) - 3, 0)] if self.axes is None else axes_of(self.axes)
        return body.op("Softmax", inputs[0], axis=axis)


class INormalizationLayer(ILayer):
    type = LayerType.NORMALIZATION
    axes = 0
    epsilon = 1e-5
    num_groups = 1
    compute_precision = DataType.FLOAT

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, axes, shape = inputs[0], axes_of(self.axes), body.op("Shape", inputs[0])
        wide = body.cast(x, DataType.FLOAT)
        scale, bias = (body.cast(term, DataType.FLOAT) for term in inputs[1:])
        if self.num_groups != 1:
            wide, axes = body.op("Reshape", wide, [0, self.num_groups, -1]), [2]
        centred = body.op("Sub", wide, body.op("ReduceMean", wide, axes))
        variance = body.op("ReduceMean", body.op("Mul", centred, centred), axes)
        deviation = body.op("Sqrt", body.op("Add", variance, np.array(self.epsilon, np.float32)))
        normal = body.op("Div", centred, deviation)
        if self.num_groups != 1 and inputs[1].shape[1] == self.num_groups:
            scale, bias = (body.op("Reshape", term, [1, -1, 1]) for term in (scale, bias))
        else:
            normal = body.op("Reshape", normal, shape)
        scaled = body.op("Add", body.op("Mul", normal, scale), bias)
        return body.op("CastLike", body.op("Reshape", scaled, shape), x)


class ITopKLayer(ILayer):
    type = LayerType.TOPK
    op = TopKOperation.MAX
    k = axes = 1
    indices_type = DataType.INT32
    _output_count = 2

    def _lower(self, body: Body, *inputs: Any) -> Any:
        k = body.op("Reshape", sizes(body, self.get_input(1), [self.k]), [1])
        [axis], largest = axes_of(self.axes), int(self.op == TopKOperation.MAX)
        values, indices = body.ops("TopK", [inputs[0], k], 2, axis=axis, largest=largest)
        return [values, body.cast(indices, self.indices_type)]


# ---- Shapes and indices ----


class IShapeLayer(ILayer):
    type = LayerType.SHAPE

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.op("Shape", *inputs)


class IShuffleLayer(ILayer):
    type = LayerType.SHUFFLE
    first_transpose: Any = None
    reshape_dims: Any = None
    second_transpose: Any = None
    zero_is_placeholder = True

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, shape = inputs[0], sizes(body, self.get_input(1), self.reshape_dims)
        if self.first_transpose is not None:
            x = body.op("Transpose", x, perm=list(self.first_transpose))
        if shape is not None:
            x = body.op("Reshape", x, shape, allowzero=int(not self.zero_is_placeholder))
        if self.second_transpose is not None:
            x = body.op("Transpose", x, perm=list(self.second_transpose))
        return x


class ISqueezeLayer(ILayer):
    type = LayerType.SQUEEZE

    def _lower(self, body: Body, *inputs: Any) -> Any:
        axes = body.op("Reshape", body.cast(inputs[1], DataType.INT64), [-1])
        return body.op(self.type.name.title(), inputs[0], axes)


class IUnsqueezeLayer(ISqueezeLayer):
    type = LayerType.UNSQUEEZE


class IConcatenationLayer(ILayer):
    type = LayerType.CONCATENATION
    axis: int | None = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        axis = max(len(inputs[0].shape) - 3, 0) if self.axis is None else self.axis
        widest = max(inputs, key=lambda x: x.dtype.itemsize).dtype
        return body.op("Concat", *(body.cast(x, widest) for x in inputs), axis=axis)


class ISliceLayer(ILayer):
    """Each axis is gathered, since a stride may be 0 or negative."""

    type = LayerType.SLICE
    start: Any = None
    shape: Any = None
    stride: Any = None

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, settings = inputs[0], (self.start, self.shape, self.stride)
        vectors = [sizes(body, self.get_input(1 + k), given) for k, given in enumerate(settings)]
        zero, one = np.array(0, np.int64), np.array(1, np.int64)
        for axis in range(len(x.shape)):
            start, size, stride = (body.op("Gather", v, np.array(axis, np.int64)) for v in vectors)
            places = body.op(
                "Add", body.op("Mul", body.op("Range", zero, size, one), stride), start
            )
            x = body.op("Gather", x, places, axis=axis)
        return x


class IGatherLayer(ILayer):
    type = LayerType.GATHER
    mode = GatherMode.DEFAULT
    axis = num_elementwise_dims = 0

    def _lower(self, body: Body, *inputs: Any) -> Any:
        x, indices = inputs[0], body.cast(inputs[1], DataType.INT64)
        if self.mode == GatherMode.ND:
            return body.op("GatherND", x, indices, batch_dims=self.num_elementwise_dims)
        if self.num_elementwise_dims:
            raise ValueError("num_elementwise_dims works only in the ND mode")
        name = "GatherElements" if self.mode == GatherMode.ELEMENT else "Gather"
        return body.op(name, x, indices, axis=self.axis)


class IScatterLayer(ILayer):
    type = LayerType.SCATTER
    mode = ScatterMode.ELEMENT
    axis = 0

    def _lower(self, body: Body, *inputs: Any) -> Any:
        operands = inputs[0], body.cast(inputs[1], DataType.INT64), inputs[2]
        if self.mode == ScatterMode.ND:
            return body.op("ScatterND", *operands)
        return body.op("ScatterElements", *operands, axis=self.axis)


class INonZeroLayer(ILayer):
    type = LayerType.NON_ZERO
    indices_type = DataType.INT32

    def _lower(self, body: Body, *inputs: Any) -> Any:
        return body.cast(body.op("NonZero", *inputs), self.indices_type)
