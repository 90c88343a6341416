"""Moves that quantise. A scale is a power of two, so that a code is never in doubt."""

import math

import numpy as np

from .layers import affine, image
from .moves import move, window
from .oracle import Unfit


def codes(g, shape, dtype):
    limits = np.iinfo(dtype)
    middle = (limits.min + limits.max + 1) // 2
    return np.asarray(g.numbers.integers(middle - 6, middle + 7, shape), dtype)


def quantize(g, x):
    scale, zero = g.number(g.choose(0.5, 1, 2)), codes(g, (), g.choose(np.int8, np.uint8))
    zero = g.choose(zero, np.uint8(128), np.int8(0), np.int8(-128))
    return g.node("QuantizeLinear", x, scale, zero, steps=True), scale, zero


def quantized_weights(g, shape, axis):
    each = g.choose((), shape[axis])
    scale = g.number(2.0 ** g.numbers.integers(0, 2, each))
    zero = codes(g, each, np.int8) * np.int8(g.chance(3))
    return g.node("DequantizeLinear", codes(g, shape, np.int8), scale, np.asarray(zero), axis=axis)


@move(3, least_rank=1, floats=True)
def quantized_product(g, x):
    width, convolves = g.choose(3, 8, 16, 33), g.chance(3)
    x = image(g, x, 3, 4, 16) if convolves else x
    x = g.node("DequantizeLinear", *quantize(g, x))
    if convolves:
        options = window(g, x)
        kernel = quantized_weights(g, (width, x.fixed(1), *options["kernel_shape"]), 0)
        y = g.node("Conv", x, kernel, g.choose(None, g.made_up(width)), **options)
    else:
        y = affine(g, g.node("MatMul", x, quantized_weights(g, (x.fixed(-1), width), 1)), width)
    return g.node("DequantizeLinear", *quantize(g, y)) if g.chance(2) else y


@move(least_rank=2, floats=True)
def integer_product(g, x):
    a, _, zero = quantize(g, x)
    width, dtype = g.choose(3, 8, 16), g.choose(np.int8, np.uint8)
    if x.rank == 4 and g.chance(2):
        options = window(g, x)
        kernel = codes(g, (width, x.fixed(1), *options["kernel_shape"]), dtype)
        return g.node("ConvInteger", a, kernel, zero, codes(g, (), dtype), **options)
    b = codes(g, (x.fixed(-1), width), dtype)
    return g.node("MatMulInteger", a, b, zero, codes(g, g.choose((), width), dtype))


@move(floats=True)
def four_bit_product(g, x):
    block, blocks, width = g.choose(16, 32), g.between(1, 4), g.choose(3, 8, 32)
    x = g.named_input(g.choose(1, "A", "B"), block * blocks)
    packed = g.numbers.integers(0, 256, (width, blocks, block // 2)).astype(np.uint8)
    scales = g.number(2.0 ** g.numbers.integers(-5, -2, width * blocks))
    options = {"K": block * blocks, "N": width, "bits": 4, "block_size": block, "rounds": True}
    return g.node("MatMulNBits", x, packed, scales, domain="com.microsoft", **options)


# ---- Networks with a quantiser after each operator, as ONNX Runtime's quantiser leaves them ----


def requantize(g, x, like=None):
    """The value, and its scale and zero point. These are `like`, or else chosen to fit it."""
    if like is None:
        peak = max(float(np.abs(array).max(initial=1)) for array in x.arrays)
        scale = g.number(2.0 ** np.ceil(np.log2(max(1, peak / g.choose(6, 30, 120, 300)))))
        dtype = g.choose(np.int8, np.int8, np.uint8)
        like = scale, g.choose(codes(g, (), dtype), np.asarray(np.iinfo(dtype).min, dtype))
    return g.node("DequantizeLinear", g.node("QuantizeLinear", x, *like, steps=True), *like), like


def quantized_convolution(g, x, filters):
    groups = g.choose(1, 1, x.fixed(1), math.gcd(x.fixed(1), filters, g.choose(2, 4)))
    point = {"kernel_shape": [1, 1]}
    same = {"kernel_shape": [3, 3], "pads": [1] * 4}
    options = g.choose(same, window(g, x), window(g, x) if groups > 1 else point)
    filters = groups if groups == x.fixed(1) > 1 else filters
    shape = (filters, x.fixed(1) // groups, *options["kernel_shape"])
    scale = g.number(2.0 ** g.numbers.integers(0, 2, g.choose((), shape[0])))
    # Few weights are not zero, so that values stay small from layer to layer.
    kept = g.numbers.random(shape) < 4 / np.prod(shape[1:])
    weights = (np.sign(codes(g, shape, np.int8)) * kept).astype(np.int8)
    kernel = g.node("DequantizeLinear", weights, scale, axis=0)
    return g.node("Conv", x, kernel, g.choose(None, g.made_up(shape[0])), group=groups, **options)


def quantized_activation(g, x):
    gate = g.node("Clip", x, g.number(-2), g.number(g.choose(1, 2)))
    return g.node("Mul", x, requantize(g, gate)[0] if g.chance(2) else gate)


@move(3, floats=True)
def quantized_network(g, x):
    x, like = requantize(g, image(g, x, 8, 16, 24, 32))
    earlier = [x]
    for _ in range(g.between(2, 6)):
        kind = g.choose("conv", "conv", "conv", "activation", "relu", "pool", "slice", "join")
        if kind == "conv":
            x, like = quantized_convolution(g, x, g.choose(8, 16, 24, 32)), None
            x = quantized_activation(g, x) if g.chance(4) else x
        elif kind == "activation":
            x, like = quantized_activation(g, x), None
        elif kind == "relu":
            x = g.node("Relu", x)
        elif kind == "pool":
            if min(min(shape[2:]) for shape in x.shapes) < 3:
                raise Unfit  # ONNX Runtime takes a window that does not fit
            x = g.node("MaxPool", x, **window(g, x) | {"dilations": [1, 1]})
        elif kind == "slice":
            x = g.node("Slice", x, [x.fixed(1) // 2], [x.fixed(1)], [1])
        else:
            other = g.choose(*earlier)
            adds = other.shapes == x.shapes and g.chance(2)
            x = g.node("Add", x, other) if adds else g.node("Concat", x, other, axis=1)
        x, like = requantize(g, x, None if g.chance(4) else like)
        earlier.append(x)
    if 0 in np.ravel(x.shapes):
        raise Unfit
    return x


@move(floats=True)
def ragged_codes(g, x):
    """Layers whose counts of channels are no multiple of 16, with a gate or a skip between."""
    x = requantize(g, image(g, x, 3, 8, 16, 24))[0]
    for _ in range(g.between(2, 3)):
        y = quantized_convolution(g, x, g.choose(4, 6, 8, 19, 24, 40, x.fixed(1)))
        y = g.choose(y, g.node("Relu", y), quantized_activation(g, y))
        y = requantize(g, y)[0] if g.chance(2) else y
        if g.chance(4):
            peaks = requantize(g, g.node("ReduceMax", y, [2, 3]))[0]
            gate = requantize(g, quantized_convolution(g, peaks, g.choose(4, 10)))[0]
            gate = quantized_convolution(g, gate, y.fixed(1))
            y = g.node("Mul", y, g.node("Clip", gate, g.number(-1), g.number(1)))
        if g.chance(6):
            g.values.append(g.node("Neg", y))
        x = requantize(g, g.node("Add", x, y) if x.shapes == y.shapes else y)[0]
    if 0 in np.ravel(x.shapes):
        raise Unfit
    return x


@move(2, floats=True)
def byte_arithmetic(g, x):
    """Functions of one byte that no quantiser would make."""
    values = [quantize(g, x)[0]]
    dtype = values[0].dtype
    for _ in range(g.between(1, 5)):
        a, small = g.choose(values[-1], *values), np.asarray(g.between(0, 3), dtype)
        pair = g.random.sample([a, g.choose(small, small, *values)], 2)
        name = g.choose("Min", "Max", "Sub", "Add", "Mul", "BitwiseAnd", "Greater")
        y = g.node(name, *pair)
        values.append(g.node("CastLike", y, small) if name == "Greater" else y)
    return g.node("Cast", values[-1], to=6)
