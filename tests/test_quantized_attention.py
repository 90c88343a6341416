"""Attention whose operands, scores and softmax are quantised is one kernel on a GPU."""

import re

import numpy as np
import pytest

from support import as_model, expected_outputs
from support.codes import E4M3, rng, small

DEPTH = 64
OPERAND_SCALE, SCORE_STEP = 2.0**-4, 2.0**-3
STEPS = {np.int8: 1 / 255, np.uint8: 1 / 300, E4M3: 1 / 448}
ZEROS = {np.int8: -128, np.uint8: 3, E4M3: 0}


def attention(dtype, heads, groups, masked, zeroes):
    """The scores are quantised too, unless the codes are floats."""
    kind = "float8e4m3fn" if dtype == E4M3 else np.dtype(dtype).name
    scores = (
        "product = Identity(raw)"
        if dtype == E4M3
        else "rq = QuantizeLinear(raw, step, middle)   product = DequantizeLinear(rq, step, middle)"
    )
    shares = "undefined = IsNaN(p)   shares = Where(undefined, none, p)"
    return f"""g ({kind}[B, {groups}, {heads}, M, {DEPTH}] q, {kind}[B, {groups}, 1, N, {DEPTH}] k,
        {kind}[B, {groups}, 1, N, {DEPTH}] v {", float[B, 1, 1, M, N] mask" * masked})
        => (float[B, {groups}, {heads}, M, {DEPTH}] y) {{
        qd = DequantizeLinear(q, s, z)   kd = DequantizeLinear(k, s, z)
        vd = DequantizeLinear(v, s, z)   keys = Transpose <perm = [0, 1, 2, 4, 3]> (kd)
        raw = MatMul(qd, keys)           {scores}
        score = {"Add(product, mask)" if masked else "Identity(product)"}
        p = Softmax(score)               {shares if zeroes else "shares = Identity(p)"}
        pq = QuantizeLinear(shares, sp, zp)   pd = DequantizeLinear(pq, sp, zp)
        y = MatMul(pd, vd) }}"""


def constants_for(dtype):
    zero = {np.int8: -5, np.uint8: 120, E4M3: 0}[dtype]
    constants = {"s": OPERAND_SCALE, "step": SCORE_STEP, "sp": STEPS[dtype], "none": 0}
    constants = {name: np.float32(value) for name, value in constants.items()}
    zeros = {"z": np.array(zero, dtype), "zp": np.array(ZEROS[dtype], dtype)}
    return constants | zeros | {"middle": np.int8(-7)}


def masks(batch, rows, keys, empty):
    """By sample: causal, a window, and holes. If `empty`, the third row sees nothing."""
    row, key = np.indices((rows, keys))
    own = row * keys // rows
    seen = [key <= own, abs(key - own) < 21, (key + row) % 3 != 1]
    seen = np.stack([seen[i % 3] | (key == own) for i in range(batch)]) & ~(empty & (row == 2))
    return np.where(seen, 0, -np.inf).astype("f")[:, None, None]


def rounded(shares, dtype):
    steps = shares / np.float32(STEPS[dtype])
    if dtype == E4M3:
        return np.minimum(steps, 448).astype(E4M3).astype("d") * STEPS[dtype]
    return np.minimum(np.rint(steps), np.iinfo(dtype).max - ZEROS[dtype]) * STEPS[dtype]


def expect(found, inputs, dtype, precision):
    """A share within 1e-4 of halfway between two codes may take either."""
    zero = float(constants_for(dtype)["z"])
    q, k, v = ((inputs[name].astype("d") - zero) * OPERAND_SCALE for name in "qkv")
    scores = q @ k.swapaxes(3, 4)
    if dtype != E4M3:
        scores = np.clip(np.rint(scores / SCORE_STEP), -121, 134) * SCORE_STEP
    powers = np.exp(scores + inputs.get("mask", 0))
    shares = powers / np.maximum(powers.sum(4, keepdims=True), 1e-300)
    low, high = (rounded(shares * (1 + way * 1e-4), dtype) for way in (-1, 1))
    expected, rounding = rounded(shares, dtype) @ v, 2.0 ** (-10 if precision == "fp16" else -7)
    allowed = (high - low) @ abs(v) + rounding * abs(expected) + 1e-5
    assert (abs(found - expected) <= allowed).all()
    assert inputs["k"].shape[3] == 1 or (abs(shares @ v - expected) > allowed).any()


def check(cuda, form, *sizes, dtype=np.int8, heads=1, masked=False, zeroes=False, precision="fp16"):
    """One size is bound when the engine is built. Several are left open."""
    groups = 3 if cuda.name == "twin" or not re.search("wgmma|pipeline|x1", form) else 96
    constants = constants_for(dtype)
    model = as_model(attention(dtype, heads, groups, masked, zeroes), constants=constants)
    env = {"TENON_CUDA_ONLY": form, "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    for batch, rows, keys in sizes:
        shapes = {"q": (heads, rows), "k": (1, keys), "v": (1, keys)}
        inputs = {
            name: (rng.integers(-15, 16, (batch, groups, *shape, DEPTH)) + int(constants["z"]))
            for name, shape in shapes.items()
        }
        inputs = {name: codes.astype(dtype) for name, codes in inputs.items()}
        inputs |= {"mask": masks(batch, rows, keys, zeroes or dtype != E4M3)} if masked else {}
        flags = [f"--precision={precision}"]
        for name, value in inputs.items() if len(sizes) == 1 else ():
            flags += ["--shape", f"{name}:{'x'.join(map(str, value.shape))}"]
        expect(cuda.run(model, inputs, env=env, flags=flags)["y"], inputs, dtype, precision)
    plan = cuda.inspect(model, env=env, flags=flags)
    assert " attention " in plan and " matmul " not in plan
    assert form in plan or (cuda.name == "cuda" and ("sm_90" not in plan or form != "pipeline"))


def most_keys(form, dtype, keys):
    """With more, FP8 is multiplied as it is, which only the pipeline does."""
    return min(keys, 250) if dtype == E4M3 and form != "pipeline" else keys


@pytest.mark.parametrize("dtype", STEPS)
@pytest.mark.parametrize("keys", [50, 300])
@pytest.mark.parametrize("form", ["mma 16x", "mma 32x", "x1 warps", "wgmma", "pipeline"])
def test_each_kernel(cuda, form, keys, dtype):
    size = (1, 21, keys) if "mma " in form else (3, 75, most_keys(form, dtype, keys))
    check(cuda, form, size, dtype=dtype)


@pytest.mark.parametrize(("dtype", "zeroes"), [(np.int8, False), (E4M3, False), (E4M3, True)])
@pytest.mark.parametrize("form", ["x1 warps", "wgmma", "pipeline"])
def test_masks_that_hide_whole_tiles(cuda, form, dtype, zeroes):
    check(
        cuda, form, (3, 330, most_keys(form, dtype, 400)), dtype=dtype, masked=True, zeroes=zeroes
    )


@pytest.mark.parametrize(
    ("form", "dtype"), [("mma", np.int8), ("pipeline", np.int8), ("pipeline", E4M3)]
)
def test_one_engine_serves_every_length(cuda, form, dtype):
    sizes = (2, 37, 70), (1, 1, 1), (2, 130, 33), (1, 3, 300)
    check(cuda, form, *sizes, dtype=dtype, heads=2, masked=True, precision="bf16")


@pytest.mark.parametrize(
    "nodes",
    [
        "pq = QuantizeLinear(p, scale)   pd = DequantizeLinear(pq, scale)",
        "pq = QuantizeLinear(p, s, z)    pd = DequantizeLinear(pq, s, other)",
        "t = Mul(p, scale)   pq = QuantizeLinear(t, s, z)   pd = DequantizeLinear(pq, s, z)",
    ],
    ids=["a scale from the run", "nothing is not zero", "more than the softmax"],
)
def test_other_functions_of_a_softmax_stay_apart(cuda, nodes):
    model = f"""g (float[2, 32, 16] q, float[2, 16, 24] k, float[2, 24, 16] v, float scale)
        => (float[2, 32, 16] y) {{ r = MatMul(q, k)   p = Softmax(r)   {nodes}
        y = MatMul(pd, v) }}"""
    constants = {"s": np.float32(1 / 255), "z": np.uint8(0), "other": np.uint8(1)}
    plan = cuda.inspect(model, constants=constants, flags=["--precision=fp16"])
    assert " attention " not in plan


def test_a_weighting_that_reads_the_softmax_twice(cuda):
    """Shares of a quarter or more are dropped. None is near that, or halfway between codes."""
    model = """g (float[2, 32, 16] q, float[2, 16, 24] k, float[2, 24, 16] v) => (y) {
        r = MatMul(q, k)   p = Softmax(r)   t = Mul(p, four)   low = Less(t, one)
        kept = Where(low, p, none)   pq = QuantizeLinear(kept, s, z)
        pd = DequantizeLinear(pq, s, z)   y = MatMul(pd, v) }"""
    constants = {"four": 4, "one": 1, "none": 0, "s": 1 / 255}
    constants = {name: np.float32(x) for name, x in constants.items()} | {"z": np.uint8(0)}
    model = as_model(model, constants=constants)
    q = np.eye(16, dtype="f")[rng.integers(0, 16, (2, 32))] * 3
    inputs = {
        "q": q,
        "k": np.tile(np.eye(16, 24, dtype="f"), (2, 1, 1)),
        "v": small("f", 2, 24, 16),
    }
    settings = {"env": {"TENON_CUDA_TUNE": "0"}, "flags": ["--precision=fp16"]}
    [expected] = expected_outputs(model, inputs, "reference")
    np.testing.assert_allclose(cuda.run(model, inputs, **settings)["y"], expected, atol=2e-3)
    assert " attention " in cuda.inspect(model, **settings)


def test_one_quantised_projection_serves_all_three_operands(cuda):
    model = """g (uint8[2, 40, 32] x) => (float[2, 40, 16] y) {
        xd = DequantizeLinear(x, s, z)   wd = DequantizeLinear(w, s)   a = MatMul(xd, wd)
        aq = QuantizeLinear(a, s, z)     all = DequantizeLinear(aq, s, z)
        q, k, v = Split <axis = 2, num_outputs = 3> (all)   keys = Transpose <perm = [0, 2, 1]> (k)
        scaled = Mul(q, s)   r = MatMul(scaled, keys)   p = Softmax(r)   y = MatMul(p, v) }"""
    constants = {"s": np.float32(2**-4), "z": np.uint8(120), "w": small(np.int8, 32, 48) * 9}
    model, inputs = (
        as_model(model, constants=constants),
        {"x": small(np.uint8, 2, 40, 32, around=120)},
    )
    settings = {"env": {"TENON_CUDA_TUNE": "0"}, "flags": ["--precision=fp16"]}
    [expected] = expected_outputs(model, inputs, "reference")
    np.testing.assert_allclose(cuda.run(model, inputs, **settings)["y"], expected, atol=2e-3)
    assert re.search(r"0  matmul +float16.*\n +1  attention", cuda.inspect(model, **settings))
