"""The layers that work on images: convolutions, pools, padding and resizing."""

from typing import Any

import numpy as np

from ._enums import (
    InterpolationMode,
    LayerType,
    PaddingMode,
    PoolingType,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
)
from ._graph import Body, ILayer
from ._layers import sizes


def _alias(name: str) -> Any:
    """TensorRT 8's name for a setting."""
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class _Windowed(ILayer):
    stride_nd: Any = None
    pre_padding: Any = None
    post_padding: Any = None
    padding_mode = PaddingMode.EXPLICIT_ROUND_DOWN
    stride, padding = _alias("stride_nd"), _alias("padding_nd")

    @property
    def padding_nd(self) -> Any:
        return self.pre_padding

    @padding_nd.setter
    def padding_nd(self, padding: Any) -> None:
        self.pre_padding = self.post_padding = padding

    def _window(self, size: Any) -> dict[str, Any]:
        count = len(size)
        found = {"kernel_shape": list(size), "strides": list(self.stride_nd or [1] * count)}
        if self.padding_mode in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            return found | {"auto_pad": self.padding_mode.name}
        before, after = (pads or [0] * count for pads in (self.pre_padding, self.post_padding))
        return found | {"pads": [*before, *after]}


class IConvolutionLayer(_Windowed):
    type = LayerType.CONVOLUTION
    num_output_maps = 0
    num_groups = 1
    kernel_size_nd: Any = ()
    dilation_nd: Any = None
    kernel: Any = None
    bias: Any = None
    kernel_size, dilation = _alias("kernel_size_nd"), _alias("dilation_nd")

    def _lower(self, body: Body, *inputs: Any) -> Any:
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            raise ValueError("a convolution cannot round its size up")
        x, maps, size = inputs[0], self.num_output_maps, list(self.kernel_size_nd)
        is_forward = self.type == LayerType.CONVOLUTION
        channels = [maps, -1] if is_forward else [-1, maps // self.num_groups]
        return body.op(
            "Conv" if is_forward else "ConvTranspose",
            x,
            self.get_input(1) or body.weight(self.kernel, channels + size, x),
            self.get_input(2) or body.weight(self.bias, [maps], x),
            group=self.num_groups,
            dilations=list(self.dilation_nd or [1] * len(size)),
            **self._window(size),
        )


class IDeconvolutionLayer(IConvolutionLayer):
    type = LayerType.DECONVOLUTION


class IPoolingLayer(_Windowed):
    """As in TensorRT, `type` is the pool's, once it is set."""

    type = LayerType.POOLING
    window_size_nd: Any = ()
    average_count_excludes_padding = True
    window_size = _alias("window_size_nd")

    def _lower(self, body: Body, *inputs: Any) -> Any:
        window = self._window(self.window_size_nd)
        window["ceil_mode"] = int(self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP)
        if self.type == PoolingType.MAX:
            return body.op("MaxPool", *inputs, **window)
        with_pads = int(not self.average_count_excludes_padding)
        return body.op("AveragePool", *inputs, count_include_pad=with_pads, **window)


class ILRNLayer(ILayer):
    type = LayerType.LRN
    window_size = 1
    alpha = beta = k = 1.0

    def _lower(self, body: Body, *inputs: Any) -> Any:
        numbers = {"alpha": float(self.alpha), "beta": float(self.beta), "bias": float(self.k)}
        return body.op("LRN", *inputs, size=self.window_size, **numbers)


class IPaddingLayer(ILayer):
    type = LayerType.PADDING
    pre_padding_nd: Any = ()
    post_padding_nd: Any = ()

    def _lower(self, body: Body, *inputs: Any) -> Any:
        pads, axes = (
            [*self.pre_padding_nd, *self.post_padding_nd],
            range(-len(self.pre_padding_nd), 0),
        )
        return body.op("Pad", inputs[0], pads, None, axes)


class IResizeLayer(ILayer):
    type = LayerType.RESIZE
    shape: Any = None
    scales: Any = None
    resize_mode = InterpolationMode.NEAREST
    coordinate_transformation = ResizeCoordinateTransformation.ASYMMETRIC
    nearest_rounding = ResizeRoundMode.FLOOR
    cubic_coeff = -0.75
    exclude_outside = 0

    def _lower(self, body: Body, *inputs: Any) -> Any:
        shape = sizes(body, self.get_input(1), self.shape)
        if shape is None and self.scales is None:
            raise ValueError("it needs a shape or scales")
        roundings = ("round_prefer_ceil", "round_prefer_floor", "floor", "ceil")
        return body.op(
            "Resize",
            inputs[0],
            None,
            np.array(self.scales, np.float32) if shape is None else None,
            shape,
            mode=self.resize_mode.name.lower(),
            coordinate_transformation_mode=self.coordinate_transformation.name.lower(),
            nearest_mode=roundings[self.nearest_rounding],
            cubic_coeff_a=float(self.cubic_coeff),
            exclude_outside=int(self.exclude_outside),
        )
