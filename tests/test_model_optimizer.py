"""The patterns of nodes that NVIDIA's Model Optimizer writes: their results, and their plans."""

import re

import ml_dtypes
import numpy as np
import pytest

from support import as_model, tenon
from support.blocks import E2M1, E4M3, HEADER, microscaled, nearest, restored, scaled_twice
from support.codes import powers, small
from support.devices import without_twin

rng = np.random.default_rng(0)
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def hopper_steps(device, model, constants, *flags):
    path = device.save(model, constants=constants)
    listing = tenon("inspect", "--device=cuda", "--arch=sm_90", path, *flags).stdout
    return re.findall(r"^ +\d+  (\w+ +.*)$", listing, re.M)


def primitives(steps):
    return [step.split()[0] for step in steps]


def test_fp8_in_tensorrts_domain_multiplies_codes(device):
    model = f"""{HEADER} g (float16[N, 64] x) => (float16[N, 32] y) {{
        q = trt.QuantizeLinear <saturate = 1> (x, s, zero)
        a = trt.DequantizeLinear(q, s)
        b = trt.DequantizeLinear(w, s)
        y = MatMul(a, b) }}"""
    x, w = small(np.float16, 5, 64), small(E4M3, 64, 32)
    constants = {"w": w, "s": np.float16(0.5), "zero": np.zeros(1, E4M3)}
    expected = (x @ w.astype("f") / 2).astype(np.float16)
    device.check(model, {"x": x}, constants=constants, expected=[[expected]], **EXACT)
    _, product = hopper_steps(device, model, constants)
    assert "from float8_e4m3fn x float8_e4m3fn" in product


def test_marked_int4_weights_are_held_in_four_bits(device):
    model = f"""{HEADER} g (float[N, 256] x) => (float[N, 16] y) {{
        smoothed = Mul(x, gain)
        blocks = trt.DequantizeLinear <axis = 0, block_size = 128> (w, s)
        rows = Reshape(blocks, shape)
        b = Transpose(rows)
        y = MatMul(smoothed, b) }}"""
    x, gain, s = small(np.float32, 3, 256), powers(256), powers(32, 1)
    w = rng.uniform(-7, 7, (32, 128)).astype(np.float32) * s
    constants = {"gain": gain, "w": w, "s": s, "shape": np.array([16, 256])}
    expected = x * gain @ (nearest(w / s, ml_dtypes.int4) * s).reshape(16, 256).T
    device.check(model, {"x": x}, constants=constants, expected=[[expected]], **EXACT)
    assert "x 4 bits in groups of 128" in hopper_steps(device, model, constants)[-1]


def test_nvfp4_product_that_lacks_a_cast(device):
    model = f"""{HEADER} g (float16[N, 64] x) => (float16[N, 16] y) {{
        wide = Cast <to = 1> (x)
        q, e = trt.TRT_FP4DynamicQuantize <axis = -1, block_size = 16, scale_type = 17> (wide, unit)
        s = DequantizeLinear(e, unit)
        restored = DequantizeLinear <axis = -1, block_size = 16> (q, s)
        a = Cast <to = 10> (restored)
        t = DequantizeLinear(f, unit)
        rows = DequantizeLinear <axis = -1, block_size = 16> (w, t)
        b = Transpose(rows)
        y = MatMul(a, b) }}"""
    x, unit = rng.uniform(-4, 4, (5, 64)).astype(np.float16), np.float32(2**-6)
    w, f = small(E2M1, 16, 64), (powers(16, 4) * 64).astype(E4M3)
    codes, scales = scaled_twice(x, (1, 16), unit)
    b = restored(w.astype("f"), f.astype("f") * unit, (1, 16)).T
    expected = (restored(codes, scales * unit, (1, 16)) @ b).astype(np.float16)
    constants = {"unit": unit, "w": w, "f": f}
    device.check(model, {"x": x}, constants=constants, expected=[[expected]], **EXACT)
    assert primitives(hopper_steps(device, model, constants)) == ["map", "matmul"]


def test_other_models_may_not_multiply_two_types(reference):
    model = "g (float[2, 2] a, float16[2, 2] b) => (y) { y = MatMul(a, b) }"
    assert "the types differ" in reference.tenon("run", reference.save(model), status=2).stderr


def test_a_block_quantiser_after_a_norm_is_one_more_step(device):
    model = f"""{HEADER} g (float16[N, 64] x) => (float16[N, 64] y) {{
        normed = RMSNormalization <epsilon = 0.0> (x, gain)
        q, e = trt.TRT_MXFP8DynamicQuantize <axis = -1, block_size = 32, output_dtype = 17> (normed)
        a = trt.TRT_MXFP8DequantizeLinear <axis = -1, block_size = 32, output_dtype = 10> (q, e)
        y = MatMul(a, identity) }}"""
    signs = rng.choice(np.float16([-1, 1]), (5, 64))
    gain = rng.uniform(0.1, 3, 64).astype(np.float16)
    expected = restored(*microscaled(signs * gain, (1, 32)), (1, 32)).astype(np.float16)
    constants = {"gain": gain, "identity": np.eye(64, dtype=np.float16)}
    device.check(model, {"x": signs * 4}, constants=constants, expected=[[expected]], **EXACT)
    assert primitives(hopper_steps(device, model, constants)) == ["map", "map", "matmul"]


def test_fp8_attention_between_casts_is_one_step(device):
    heads = "float8e4m3fn[1, 2, 16, 16]"
    model = f"""{HEADER} g ({heads} qc, {heads} kc, {heads} vc) => (float8e4m3fn[1, 16, 2, 16] y) {{
        q = DequantizeLinear(qc, half)
        k = DequantizeLinear(kc, half)
        v = DequantizeLinear(vc, half)
        keys = Transpose <perm = [0, 1, 3, 2]> (k)
        wide_q = Cast <to = 1> (q)
        wide_k = Cast <to = 1> (keys)
        wide_scores = MatMul(wide_q, wide_k)
        scores = Cast <to = 10> (wide_scores)
        p = Softmax(scores)
        pc = QuantizeLinear(p, fine, zero)
        weights = DequantizeLinear(pc, fine)
        wide_p = Cast <to = 1> (weights)
        wide_v = Cast <to = 1> (v)
        wide_mixed = MatMul(wide_p, wide_v)
        mixed = Cast <to = 10> (wide_mixed)
        joined = Transpose <perm = [0, 2, 1, 3]> (mixed)
        y = QuantizeLinear(joined, half, zero) }}"""
    # Each query scores the keys of its own parity alike, and far above the rest.
    parity = np.tile(np.eye(2, 16) * 16, (1, 2, 8, 1)).astype(E4M3)
    v = small(E4M3, 1, 2, 16, 16)
    means = np.tile(v.astype("f").reshape(1, 2, 8, 2, 16).mean(2), (1, 1, 8, 1))
    constants = {"half": np.float16(0.5), "fine": np.float16(2**-8), "zero": np.zeros((), E4M3)}
    found = device.run(model, {"qc": parity, "kc": parity, "vc": v}, constants=constants)
    np.testing.assert_array_equal(found["y"], nearest(means, E4M3).swapaxes(1, 2))
    (attention,) = (s for s in hopper_steps(device, model, constants) if not s.startswith("map"))
    assert re.match(r"attention +float8_e4m3fn", attention)


@without_twin
def test_a_float32_product_of_halves_stays_so_unless_it_is_only_cast_back(device):
    model = """g (float16[4, 8] a, float16[8, 8] b) => (float16[4, 8] y, float[4, 8] wide) {
        wide_a = Cast <to = 1> (a)
        wide_b = Cast <to = 1> (b)
        wide = MatMul(wide_a, wide_b)
        y = Cast <to = 10> (wide) }"""
    a, b = small(np.float16, 4, 8, around=60), small(np.float16, 8, 8, around=60)
    wide = a.astype("f") @ b.astype("f")
    device.check(model, {"a": a, "b": b}, expected=[[wide.astype(np.float16), wide]], **EXACT)


@without_twin
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_pool_with_a_residual_and_a_repeated_quantiser_is_one_step(device, dtype):
    real = "float" if dtype == np.float32 else "float16"
    model = f"""g (int8[1, 32, 8, 8] x) => ({real}[1, 32, 4, 4] y) {{
        image = DequantizeLinear(x, s, zero)
        pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (image)
        q = QuantizeLinear(pooled, s, zero)
        a = DequantizeLinear(q, s, zero)
        b = DequantizeLinear(w, s, zero)
        mixed = Conv <pads = [1, 1, 1, 1]> (a, b)
        y = Add(mixed, pooled) }}"""
    constants = {"s": dtype(0.5), "zero": np.int8(0), "w": small(np.int8, 32, 32, 3, 3)}
    model = as_model(model, 23, constants)
    x = small(np.int8, 1, 32, 8, 8, around=-3)
    device.check(model, {"x": x}, oracle="reference", **EXACT)
    assert re.match(r"map +int8.*pooled, q", hopper_steps(device, model, None)[0])


@pytest.mark.parametrize(("stored", "to"), [(np.float16, 1), (np.float32, 10)])
def test_a_zero_scale_behind_a_cast_names_the_node(reference, stored, to):
    model = f"""g (float[2, 300] x) => (y) {{
        cast = Cast <to = {to}> (s)
        [culprit] y = QuantizeLinear(x, cast) }}"""
    s = np.ones(300, stored)
    s[123] = 1e-9
    error = reference.tenon("run", reference.save(model, constants={"s": s}), status=2).stderr
    assert "is 0 at element 123" in error
    assert "at node culprit" in error
