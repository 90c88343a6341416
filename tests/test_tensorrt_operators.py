"""TensorRT's own quantisers, each against its definition."""

import ml_dtypes
import numpy as np
import pytest

from support.blocks import (
    E2M1,
    E4M3,
    HEADER,
    greatest,
    microscaled,
    nearest,
    peaks,
    restored,
    scaled_twice,
    spread,
)
from support.devices import without_twin

rng = np.random.default_rng(0)
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def test_fp4_blocks_that_are_zero_tiny_or_beyond_the_global_scale(device):
    model = f"""{HEADER} g (float[N, 48] x) => (float[N, 48] c, float[N, 3] s, float[N, 48] y) {{
        q, e = trt.TRT_FP4DynamicQuantize <axis = -1, block_size = 16, scale_type = 17> (x, unit)
        c = Cast <to = 1> (q)
        s = DequantizeLinear(e, unit)
        y = DequantizeLinear <axis = -1, block_size = 16> (q, s) }}"""
    x, unit = floats(5, 48) * np.float32([[1], [0], [1e-7], [1e-4], [50]]), np.float32(0.0015)
    codes, scales = scaled_twice(x, (1, 16), unit)
    assert not scales[1:3].any() and (scales[4] == 448).all()
    expected = [codes, scales * unit, restored(codes, scales * unit, (1, 16))]
    device.check(model, {"x": x}, constants={"unit": unit}, expected=[expected], **EXACT)


@without_twin
def test_blocks_along_another_axis_with_a_short_last_one(device):
    wide, half = "float[2, 40, 3]", "float16[2, 40, 3]"
    model = f"""{HEADER} g ({half} x) => ({wide} f, {half} m, {wide} g) {{
        q, e = TRT_FP4DynamicQuantize(x, unit)
        s = DequantizeLinear(e, unit)
        f = DequantizeLinear <axis = 1, block_size = 16> (q, s)
        c, p = trt.TRT_MXFP8DynamicQuantize <axis = -2, output_dtype = 17> (x)
        m = trt.TRT_MXFP8DequantizeLinear <axis = -2, output_dtype = 10> (c, p)
        d = trt.TRT_MXFP8QuantizeLinear <axis = 1> (x, given)
        g = trt.TRT_MXFP8DequantizeLinear <axis = 1> (d, given) }}"""
    x, unit = floats(2, 40, 3).astype(np.float16), np.float32(0.002)
    given = rng.integers(118, 124, (2, 2, 3)).astype(np.uint8)
    codes, scales = scaled_twice(x, (1, 16, 1), unit)
    each = spread(np.exp2(given - np.float32(127)), (1, 32, 1), x.shape)
    expected = [
        restored(codes, scales * unit, (1, 16, 1)),
        restored(*microscaled(x, (1, 32, 1)), (1, 32, 1)).astype(np.float16),
        nearest(x / each, E4M3) * each,
    ]
    constants = {"unit": unit, "given": given}
    device.check(model, {"x": x}, constants=constants, expected=[expected], **EXACT)


def test_microscaled_blocks_of_zeros_and_nan_at_low_precision(device):
    model = f"""{HEADER} g (float16[N, 64] x) => (float16[N, 64] y) {{
        q, e = trt.TRT_MXFP8DynamicQuantize <output_dtype = 17> (x)
        y = trt.TRT_MXFP8DequantizeLinear <output_dtype = 10> (q, e) }}"""
    x = floats(3, 64).astype(np.float16)
    x[1] = 0
    expected = restored(*microscaled(x, (1, 32)), (1, 32)).astype(np.float16)
    x[2, 40], expected[2, 32:] = np.nan, np.nan
    device.check(model, {"x": x}, expected=[[expected]], flags=["--precision=fp16"], **EXACT)


@without_twin
def test_blocks_of_any_shape(device):
    model = f"""{HEADER} g (float[6, 20] x) => (float[6, 20] a, float[6, 20] b, float[6, 20] c,
                                                float[6, 20] d) {{
        qa = trt.TRT_BlockQuantize <block_shape = [4, 8]> (x, s)
        a = trt.TRT_BlockDequantize <block_shape = [4, 8]> (qa, s)
        qb, sb = trt.TRT_DynamicQuantize <block_shape = [1, -1], output_type = 3> (x)
        b = trt.TRT_BlockDequantize <block_shape = [1, -1]> (qb, sb)
        qc, sc = trt.TRT_DynamicQuantize <block_shape = [4, 8], output_type = 23, scale_type = 24>
            (x)
        c = trt.TRT_BlockDequantize <block_shape = [4, 8], output_dtype = 1> (qc, sc)
        qd, ed = trt.TRT_DynamicQuantize <block_shape = [4, 8], output_type = 23, scale_type = 17>
            (x, unit)
        sd = DequantizeLinear(ed, unit)
        d = trt.TRT_BlockDequantize <block_shape = [4, 8]> (qd, sd) }}"""
    x, s, unit = floats(6, 20), rng.uniform(0.004, 0.01, (2, 3)).astype("f"), np.float32(0.002)
    by_row = peaks(x, (1, 20)) / greatest(np.int8)
    codes, scales = scaled_twice(x, (4, 8), unit)
    expected = [
        restored(nearest(x / spread(s, (4, 8), x.shape), E4M3), s, (4, 8)),
        nearest(x / by_row, np.int8) * by_row,
        restored(*microscaled(x, (4, 8), E2M1), (4, 8)),
        restored(codes, scales * unit, (4, 8)),
    ]
    device.check(model, {"x": x}, constants={"s": s, "unit": unit}, expected=[expected], **EXACT)


@without_twin
def test_the_standard_operators_by_other_names(device):
    model = f"""{HEADER} g (float[8, 6] x) => (int8[8, 6] a, float[8, 6] b, float[8, 6] c) {{
        a = trt.QuantizeLinear(x, fine)
        qb = trt.QuantizeLinear <saturate = 1> (x, fine, zero)
        b = trt.DequantizeLinear(qb, fine)
        qc = TRT_INT4QuantizeLinear(x, s)
        c = trt.TRT_INT4DequantizeLinear <axis = 0, block_size = 4> (qc, s) }}"""
    x, fine, s = floats(8, 6), np.float32(0.003), rng.uniform(0.1, 0.2, (2, 6)).astype("f")
    expected = [
        nearest(x / fine, np.int8).astype(np.int8),
        nearest(x / fine, E4M3) * fine,
        restored(nearest(x / spread(s, (4, 1), x.shape), ml_dtypes.int4), s, (4, 1)),
    ]
    constants = {"fine": fine, "s": s, "zero": np.zeros(1, E4M3)}
    device.check(model, {"x": x}, constants=constants, expected=[expected], **EXACT)


@without_twin
def test_marks_on_weights_quantise_them(device):
    model = f"""{HEADER} g () => (float[8, 64] a, float[8, 64] b, float[8, 64] c, float[8, 64] d) {{
        a = trt.DequantizeLinear <axis = 0, block_size = 64> (w, s)
        b = trt.TRT_FP4QDQ <block_size = 16> (w)
        c = trt.TRT_MXFP8DequantizeLinear <axis = -1, block_size = 32, output_dtype = 1> (w, one)
        d = trt.TRT_FP4QDQ <block_size = 16> (zeros) }}"""
    w = floats(8, 64) * np.float32([[1], [0], [1e-6], [1], [1], [1], [0.1], [3]])
    s, unit = peaks(w, (1, 64)) / 7, np.abs(w).max() / np.float32(6 * 448)
    codes, scales = scaled_twice(w, (1, 16), unit, least=2**-9)
    assert codes[2].any()
    expected = [
        nearest(w / np.where(s == 0, 1, s), ml_dtypes.int4) * s,
        restored(codes, scales * unit, (1, 16)),
        restored(*microscaled(w, (1, 32)), (1, 32)),
        np.zeros_like(w),
    ]
    constants = {"w": w, "s": s, "one": np.float32(1), "zeros": np.zeros_like(w)}
    device.check(model, {}, constants=constants, expected=[expected], **EXACT)


@without_twin
def test_quantized_attention(device):
    heads = "float[1, 2, 5, 8]"
    model = f"""{HEADER} g ({heads} q, {heads} k, {heads} v) => ({heads} a, {heads} b) {{
        a = TRT_QuantizedAttention <is_causal = 1> (q, k, v, step)
        b = trt.TRT_QuantizedAttention <scale = 0.5, normalization_quantize_to_type = 3>
            (q, k, v, mask, step) }}"""
    q, k, v = floats(3, 1, 2, 5, 8)
    step, mask = np.float32(1 / 100), np.array([True, False, True, True, False])

    def attend(scale, allowed, dtype):
        weights = np.exp(q @ k.swapaxes(2, 3) * np.float32(scale)) * allowed
        return nearest(weights / weights.sum(-1, keepdims=True) / step, dtype) * step @ v

    expected = [attend(8**-0.5, np.tri(5, dtype=bool), E4M3), attend(0.5, mask, np.int8)]
    inputs, constants = {"q": q, "k": k, "v": v}, {"step": step, "mask": mask}
    device.check(model, inputs, constants=constants, expected=[expected], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("node", "scale", "message"),
    [
        ("TRT_FP4DynamicQuantize(x, s)", 0, "is 0, and must be positive"),
        ("TRT_FP4DynamicQuantize(x, s)", -1, "is -1, and must be positive"),
        ("TRT_FP4DynamicQuantize(x, s)", np.nan, "is nan"),
        ("TRT_FP4DynamicQuantize(x, s)", [1, 1], "one element"),
        ("TRT_FP4DynamicQuantize <block_size = 0> (x, s)", 1, "cannot make blocks of 0"),
        ("TRT_FP4DynamicQuantize <scale_type = 1> (x, s)", 1, "cannot give scales of float32"),
        ("TRT_FP4QDQ(q)", 1, "cannot quantise int8"),
        ("QuantizeLinear(x, s)", 0, "must be a number other than zero"),
        ("DequantizeLinear(q, s)", np.nan, "is nan"),
        ("DequantizeLinear(x, s)", 1, "does not take float32"),
        ("DequantizeLinear <block_size = 8> (x, s)", np.full((4, 1), np.nan), "is nan"),
        ("DequantizeLinear <block_size = 4> (x, s)", np.ones((4, 1)), "needs shape [4, 2]"),
        ("TRT_INT4QuantizeLinear(x, s)", np.zeros((2, 8)), "must be a number other than zero"),
        ("TRT_INT4QuantizeLinear(x, s)", np.ones((2, 2)), "has shape [2, 2]"),
        ("TRT_INT4QuantizeLinear(x, s)", np.ones((4, 3)), "has shape [4, 3]"),
        ("TRT_MXFP8DequantizeLinear(x, s)", 0, "only with a constant scale of 1"),
        ("TRT_MXFP8QuantizeLinear(x, s)", np.ones((4, 1)), "or its bytes, and was given float32"),
        ("TRT_MXFP8QuantizeLinear(x, s)", np.ones((3, 1)), "need at least [4, 1]"),
        ("TRT_BlockQuantize <block_shape = [2, 8]> (x, s)", [[1], [0]], "is 0 at element 1"),
        ("TRT_BlockQuantize <block_shape = [2]> (x, s)", 1, "block_shape"),
        ("TRT_BlockDequantize <block_shape = [2, 4]> (q, s)", np.ones((2, 1)), "need [2, 2]"),
        ("TRT_DynamicQuantize <block_shape = [1, 4], output_type = 17> (x, s)", -2, "positive"),
        ("TRT_DynamicQuantize <block_shape = [1, 4]> (x)", 1, "does not take float32"),
        ("TRT_QuantizedAttention(h, h, h, s)", 0, "is 0, and must be positive"),
    ],
)
def test_bad_scales_and_blocks_name_the_node(reference, node, scale, message):
    ports = "float[4, 8] x, int8[4, 8] q, float[1, 1, 4, 8] h"
    model = f"{HEADER} g ({ports}) => (y) {{ [culprit] y = trt.{node} }}"
    path = reference.save(model, constants={"s": np.float32(scale)})
    error = reference.tenon("run", path, status=2).stderr
    assert message in error
    assert "at node culprit" in error


@without_twin
def test_a_block_may_be_longer_than_its_axis_and_a_tensor_empty(device):
    model = f"""{HEADER} g (float[N, 5] x) => (float[N, 5] y) {{
        q, e = trt.TRT_MXFP8DynamicQuantize <block_size = 2000000000> (x)
        y = trt.TRT_MXFP8DequantizeLinear <block_size = 2000000000> (q, e) }}"""
    x = floats(3, 5)
    expected = restored(*microscaled(x, (1, 5)), (1, 5))
    device.check(model, {"x": x}, {"x": x[:0]}, expected=[[expected], [x[:0]]], **EXACT)
