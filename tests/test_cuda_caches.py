"""Attention reads a quantised or a float32 cache as it lies."""

import json

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from support import as_model
from support.codes import E4M3, rng
from support.nodes import given, node_model

GROUPS, HEADS = 2, 3
UNTUNED = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}

TOLERANCES = {"fp16": 2e-3, "bf16": 1.6e-2}
NARROW = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def any_codes(dtype, *shape):
    codes = rng.integers(0, 256, shape, np.uint8)
    return np.where((codes % 128 == 127) & (dtype == E4M3), 1, codes).astype("B").view(dtype)


def attend(q, k, v, seen=True):
    scores = np.where(seen, q.astype("d") @ k.swapaxes(-1, -2), -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def assert_close(found, due, precision="fp16"):
    """For each row, so that one that is wrong shows among many."""
    errors = np.linalg.norm(found - due, axis=-1) / np.linalg.norm(due, axis=-1)
    assert errors.max() < TOLERANCES[precision]


def flags_for(inputs):
    return [f"--shape={name}:{'x'.join(map(str, x.shape))}" for name, x in inputs.items() if x.ndim]


class Cached:
    """Attention over dequantised inputs. A side with no type is plain floats. `axis` is the one of
    [batch, group, 1, key, channel] that scales vary along."""

    def __init__(self, types, depth=64, width=64, axis=4, zero=0, keys=1):
        self.types, self.sizes = dict(zip("kv", types, strict=True)), {"k": depth, "v": width}
        self.constants, ports, nodes, self.axis, self.zero = {}, [], [], axis, zero
        for side, dtype in self.types.items():
            size = self.sizes[side]
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or "f"))
            ports.append(f"{TensorProto.DataType.Name(kind).lower()}[B,{GROUPS},1,N,{size}] {side}")
            if not dtype:
                nodes.append(f"{side}d = Identity({side})")
                continue
            shape = () if axis is None else {0: 2, 1: GROUPS, 3: keys, 4: size}[axis]
            self.constants[f"{side}s"] = np.array(2.0 ** rng.integers(-9, -6, shape), "f")
            self.constants[f"{side}z"] = np.full(shape, zero, dtype)
            nodes.append(
                f"{side}d = DequantizeLinear <axis = {axis or 0}> ({side},{side}s,{side}z)"
            )
        self.model = as_model(
            f"""g (float[B, {GROUPS}, {HEADS}, M, {depth}] q, {", ".join(ports)})
            => (float[B, {GROUPS}, {HEADS}, M, {width}] y) {{
            {" ".join(nodes)}   keys = Transpose <perm = [0, 1, 2, 4, 3]> (kd)
            scores = MatMul(q, keys)   p = Softmax(scores)   y = MatMul(p, vd) }}""",
            constants=self.constants,
        )

    def inputs(self, batch, rows, keys):
        """Floats are exact in both narrow types."""
        inputs = {"q": rng.integers(-8, 9, (batch, GROUPS, HEADS, rows, self.sizes["k"])) / 16}
        for side, dtype in self.types.items():
            shape = (batch, GROUPS, 1, keys, self.sizes[side])
            inputs[side] = any_codes(dtype, *shape) if dtype else rng.integers(-8, 9, shape) / 8
        return {name: x.astype("f") if x.dtype == "d" else x for name, x in inputs.items()}

    def meaning(self, inputs, side):
        if not self.types[side]:
            return inputs[side]
        scale = self.constants[f"{side}s"].reshape(-1, *[1] * (4 - (self.axis or 0)))
        return (inputs[side].astype("d") - self.zero) * scale

    def check(self, cuda, *sizes, form="attention", precision="fp16", flags=()):
        """One size is bound when the engine is built. Returns the attention's line of the plan."""
        env = UNTUNED | {"TENON_CUDA_ONLY": form, "TENON_TWIN_MULTIPROCESSORS": "8"}
        for size in sizes:
            inputs = self.inputs(*size)
            all_flags = [f"--precision={precision}", *flags, *flags_for(inputs) * (len(sizes) == 1)]
            found = cuda.run(self.model, inputs, env=env, flags=all_flags)["y"]
            due = attend(inputs["q"], *(self.meaning(inputs, side) for side in "kv"))
            assert_close(found, due, precision)
        plan = cuda.inspect(self.model, env=env, flags=all_flags)
        return next(line for line in plan.splitlines() if " attention " in line)


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize(
    ("dtype", "zero"), [(np.int8, 0), (np.int8, -7), (np.uint8, 131), (E4M3, 0)]
)
def test_each_type_of_codes(cuda, dtype, zero, precision):
    line = Cached([dtype] * 2, zero=zero).check(cuda, (2, 1, 75), precision=precision)
    name = "float8_e4m3fn" if dtype == E4M3 else np.dtype(dtype).name
    assert f"x {name}, values in {name} by attention mma" in line and "copy" not in line


@pytest.mark.parametrize(
    ("dtype", "precision", "flags"),
    [
        (E4M3, "fp16", []),
        (E4M3, "fp16", ["--arch=sm_80"]),
        (E4M3, "bf16", []),
        (np.int8, "bf16", []),
    ],
)
def test_every_code_keeps_its_value(cuda, dtype, precision, flags):
    """One key has all the weight. NaN stays NaN."""
    cached = Cached([dtype] * 2, 16, 256, axis=None)
    inputs = cached.inputs(1, 1, 1)
    inputs["v"][:] = np.arange(256).astype("B").view(dtype)
    flags = [f"--precision={precision}", *flags, *flags_for(inputs)]
    found = cuda.run(cached.model, inputs, env=UNTUNED, flags=flags)["y"]
    np.testing.assert_array_equal(found, np.broadcast_to(cached.meaning(inputs, "v"), found.shape))


@pytest.mark.parametrize(
    ("types", "depth", "width", "size", "form"),
    [
        ((np.int8, None), 80, 40, (1, 2, 300), "split"),
        ((None, E4M3), 24, 48, (1, 2, 1100), "split"),
        ((E4M3, np.int8), 256, 144, (2, 7, 70), "mma 32x"),
        ((np.int8, np.int8), 16, 16, (150, 21, 33), "x1 warps"),
    ],
)
def test_sides_and_tilings(cuda, types, depth, width, size, form):
    line = Cached(types, depth, width).check(cuda, size, form=form)
    assert form in line and ", values in " in line and "copy" not in line


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_scales_may_vary_with_anything_but_the_key(cuda, axis):
    assert "x int8, values in int8" in Cached([np.int8] * 2, axis=axis).check(cuda, (2, 1, 40))


@pytest.mark.parametrize("form", ["x1 warps", "pipeline"])
def test_prompts_take_a_wide_copy_and_steps_do_not(cuda, form):
    cached = Cached([np.uint8, np.uint8], 32, 48, zero=128)
    line = cached.check(cuda, (2, 70, 90), (1, 1, 1), (2, 21, 200), form=form)
    assert line.count("on a 16-bit copy") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"axis": 3, "keys": 40}, "its cache has a scale for each token"),
        ({"depth": 24, "width": 24}, "its cache's heads are not aligned rows"),
    ],
)
def test_a_cache_that_is_widened_says_why(cuda, options, reason):
    assert f"(widened: {reason})" in Cached([np.int8] * 2, **options).check(cuda, (1, 1, 40))


@pytest.mark.parametrize(
    ("types", "depth", "width", "sizes", "precision"),
    [
        ((None, None), 64, 64, [(2, 1, 75), (1, 70, 90), (1, 2, 600)], "fp16"),
        ((None, np.int8), 256, 16, [(1, 7, 70)], "bf16"),
        ((E4M3, None), 16, 208, [(1, 1, 300)], "fp16"),
    ],
)
def test_floats_are_rounded_as_they_are_read(cuda, types, depth, width, sizes, precision):
    assert "float32" in Cached(types, depth, width).check(cuda, *sizes, precision=precision)


def test_the_widest_floats_fit_the_least_shared_memory(cuda):
    line = Cached([None] * 2, 256, 256).check(cuda, (1, 1, 70), flags=["--arch=sm_86"])
    assert "values in float32 by attention mma" in line


def shared_cache(queries, cache):
    return as_model(
        f"""g (float[{queries}, 32] q, int8[{cache}, 32] k, int8[{cache}, 32] v) => (y) {{
        kd = DequantizeLinear(k, s)   vd = DequantizeLinear(v, s)
        keys = Transpose <perm = [0, 1, 3, 2]> (kd)
        scores = MatMul(q, keys)   p = Softmax(scores)   y = MatMul(p, vd) }}""",
        constants={"s": np.float32(2**-7)},
    )


def check_shared(cuda, model, queries, cache, env=UNTUNED):
    inputs = {"q": (rng.integers(-8, 9, (*queries, 32)) / 16).astype("f")}
    inputs |= {side: any_codes(np.int8, *cache, 32) for side in "kv"}
    found = cuda.run(model, inputs, env=env, flags=["--precision=fp16"])["y"]
    assert_close(found, attend(inputs["q"], inputs["k"] / 128, inputs["v"] / 128))
    return cuda.inspect(model, env=env, flags=["--precision=fp16"])


def test_many_heads_of_one_token_share_a_cache(cuda):
    plan = check_shared(cuda, shared_cache("1, 71, 1", "1, 1, N"), (1, 71, 1), (1, 1, 90))
    assert "x int8, values in int8" in plan


def test_a_cache_that_all_samples_share_is_copied_once(cuda):
    model, report = shared_cache("B, 2, M", "1, 2, N"), cuda.new_path("report.json")
    env = UNTUNED | {"TENON_CUDA_ONLY": "copy"}
    assert "16-bit copy" in check_shared(cuda, model, (3, 2, 66), (1, 2, 90), env)
    held = []
    for batch in (1, 3):
        inputs = {"q": np.zeros((batch, 2, 66, 32), "f")}
        inputs |= {side: any_codes(np.int8, 1, 2, 500, 32) for side in "kv"}
        arguments = [
            "-i",
            cuda.save_inputs(inputs),
            "--json",
            report,
            "--precision=fp16",
            "--runs=1",
        ]
        cuda.tenon("bench", cuda.save(model), *arguments, env=env)
        held.append(json.loads(report.read_text())["device_bytes"])
    assert held[1] - held[0] < 2 * (2 * inputs["k"].size * 2)


def unpacked(cache):
    if cache.dtype != np.uint8:
        return cache.astype("d")
    return np.stack([cache % 16, cache // 16], -1).reshape(*cache.shape[:-1], -1) - 8.0


@pytest.mark.parametrize(
    ("dtype", "precision", "depth", "tokens"),
    [
        (np.int8, "fp16", 64, 1),
        (np.uint8, "fp16", 160, 3),
        (np.uint8, "bf16", 32, 1),
        (np.uint8, "fp16", 64, 40),
    ],
)
def test_group_query_attention(cuda, dtype, precision, depth, tokens):
    """Uint8 holds two codes. The samples end at different rows of their buffer."""
    bits, ends, capacity = 4 if dtype == np.uint8 else 8, np.int32([290, 47]), 300
    inputs = {
        name: (rng.integers(-8, 9, (2, tokens, GROUPS * heads * depth)) / 16).astype("f")
        for name, heads in {"q": HEADS, "k": 1, "v": 1}.items()
    }
    for name in ("keys", "values"):
        inputs[name] = any_codes(dtype, 2, GROUPS, capacity, depth * bits // 8)
    inputs |= {"last": ends - 1, "total": np.array(capacity, np.int32)}
    inputs |= dict.fromkeys(["cos", "sin", "positions", "bias", "sinks"])
    scales = (2.0 ** (rng.integers(-1, 2, (2, 1, GROUPS, 1, depth)) - bits)).astype("f")
    inputs |= {"k_scale": scales[0], "v_scale": scales[1]}
    model = node_model(
        "com.microsoft/GroupQueryAttention", inputs, 3, num_heads=GROUPS * HEADS, scale=1.0,
        kv_num_heads=GROUPS, k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL",
        kv_cache_bit_width=bits, fixed=inputs,
    )  # fmt: skip
    options = {"env": UNTUNED, "flags": [f"--precision={precision}"]}
    y, *caches = cuda.run(model, given(inputs), **options).values()
    k, v = ((unpacked(x) * scale)[:, :, None] for x, scale in zip(caches, scales, strict=True))
    q, y = (
        x.reshape(2, tokens, GROUPS, HEADS, depth).transpose(0, 2, 3, 1, 4)
        for x in (inputs["q"], y)
    )
    places = ends[:, None] - tokens + np.arange(tokens)
    seen = np.arange(capacity) <= places[:, None, None, :, None]
    assert_close(y, attend(q, k, v, seen), precision)
    name = "uint4" if bits == 4 else "int8"
    assert f"x {name}, values in {name}" in cuda.inspect(model, **options)
