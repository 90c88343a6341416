"""TensorRT's block formats, defined in numpy. Codes and scales are given as float32."""

import ml_dtypes
import numpy as np

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
HEADER = '<ir_version: 11, opset_import: ["" : 23, "trt" : 1]>\n'


def greatest(dtype):
    is_float = dtype in (E4M3, E2M1)
    return np.float32((ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(dtype).max)


def nearest(steps, dtype):
    top = greatest(dtype)
    if dtype in (E4M3, E2M1):
        return np.clip(steps, -top, top).astype(dtype).astype(np.float32)
    return np.clip(np.rint(steps), -top - 1, top).astype(np.float32)


def peaks(x, block):
    x = np.abs(x.astype(np.float32))
    for axis, length in enumerate(block):
        x = np.maximum.reduceat(x, range(0, x.shape[axis], length), axis)
    return x


def spread(scales, block, shape):
    """Each element's scale."""
    return scales[np.ix_(*(np.arange(n) // b for n, b in zip(shape, block, strict=True)))]


def microscaled(x, block, dtype=E4M3):
    least = np.maximum(peaks(x, block) / greatest(dtype), 2.0**-127)
    scales = np.exp2(np.ceil(np.log2(least.astype(np.float64)))).astype(np.float32)
    return nearest(x / spread(scales, block, x.shape), dtype), scales


def scaled_twice(x, block, unit, least=0):
    """NVFP4's codes, and its scales in units of the global one."""
    scales = nearest(np.maximum(peaks(x, block) / (6 * unit), np.float32(least)), E4M3)
    each = spread(scales * unit, block, x.shape)
    return nearest(x / np.where(each == 0, np.float32(np.inf), each), E2M1), scales


def restored(codes, scales, block):
    return codes * spread(scales, block, codes.shape)
