"""Steps with a second output: a value that is stored, and a map that reads it in place."""

import re

import numpy as np
import pytest

from support.codes import E4M3, check_exactly, forms, powers, rng, small
from support.tilings import RETUNED

UNTUNED = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
FP16 = ["--precision=fp16"]


def steps(plan):
    """Each step's kind, with a + if it has a byproduct."""
    lines = re.findall(r"^ +\d+  ([a-z]+) +(.*?) by (\w+)", plan, re.MULTILINE)
    return [kind + "+" * (made.count("[") > 1 and by != "bundle") for kind, made, by in lines]


def normal(*shape):
    return np.float32(rng.normal(size=shape))


# ---- Of maps ----


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, E4M3])
@pytest.mark.parametrize(
    ("nodes", "kernel", "stored"),
    [
        ("y = LayerNormalization(x, gain)", "rows", "float16"),
        ("s = Sin(x)   y = Mul(s, gain)", "pointwise", "float16"),
        ("y = ReduceMean(x, middle)", "columns", "float"),
        ("t = Transpose <perm = [0, 2, 1]> (x)   y = Add(x, t)", "transposing", "float16"),
    ],
)
def test_a_quantiser_gets_the_value_as_it_is_stored(cuda, nodes, kernel, stored, dtype):
    model = f"""g ({stored}[N, 96, 96] x) => ({stored}[N, A, 96] y, float[N, A, 96] z) {{
        {nodes}   wide = Cast <to = 1> (y)
        q = QuantizeLinear(wide, scale, zero)   z = Cast <to = 1> (q) }}"""
    zero, kind = 0 if dtype == E4M3 else 7, np.float16 if stored == "float16" else np.float32
    constants = {"gain": normal(96).astype(kind), "middle": np.int64([1])}
    constants |= {"scale": np.float32(1 / 64), "zero": np.array(zero, dtype)}
    plan = cuda.inspect(model, constants=constants, env=UNTUNED)
    assert steps(plan) == ["map+"]
    assert f"by {kernel}" in plan
    for batch in 3, 0:
        inputs = {"x": normal(batch, 96, 96).astype(kind)}
        found = cuda.run(model, inputs, constants=constants, env=UNTUNED)
        scaled = np.float32(found["y"]) * 64
        if dtype == E4M3:
            expected = np.clip(scaled, -448, 448).astype(E4M3)
        else:
            expected = np.clip(np.rint(scaled) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
        np.testing.assert_array_equal(found["z"], np.float32(expected))


def test_a_norm_gives_codes_to_a_matmul_and_itself_to_the_residual(cuda):
    model = """g (float[40, 64] x) => (float[40, 64] y) {
        normed = LayerNormalization(x, gain)
        q = QuantizeLinear(normed, scale, zero)   d = DequantizeLinear(q, scale, zero)
        wd = DequantizeLinear(w, scale)   p = MatMul(d, wd)   y = Add(p, normed) }"""
    constants = {"gain": normal(64), "scale": np.float32(1 / 32), "zero": np.int8(0)}
    constants["w"] = small(np.int8, 64, 64)
    assert steps(cuda.inspect(model, constants=constants, flags=FP16)) == ["map+", "matmul"]
    cuda.check(model, {"x": normal(40, 64)}, constants=constants, flags=FP16, atol=2e-2)


@pytest.mark.parametrize("width", [1000, 96, 7])
def test_a_sum_that_is_kept_joins_its_norm(cuda, width):
    model = f"""g (float[N, 5, {width}] x, float[5, N, {width}] skip)
        => (float[N, 5, {width}] y, float[N, 5, {width}] sum) {{
        turned = Transpose <perm = [1, 0, 2]> (skip)
        sum = Add(x, turned)   y = LayerNormalization(sum, gain) }}"""
    constants = {"gain": normal(width)}
    inputs = [{"x": normal(n, 5, width), "skip": normal(5, n, width)} for n in (3, 1, 0)]
    assert steps(cuda.inspect(model, constants=constants)) == ["map+"]
    cuda.check(model, *inputs, constants=constants)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_mean_joins_its_variance(cuda, axis):
    model = """g (float[2, 70, 80] x) => (float[2, A, B] mean, float[2, A, B] variance) {
        mean = ReduceMean(x, axes)   centred = Sub(x, mean)
        squares = Mul(centred, centred)   variance = ReduceMean(squares, axes) }"""
    constants = {"axes": np.int64([axis])}
    assert steps(cuda.inspect(model, constants=constants)) == ["map+"]
    cuda.check(model, {"x": normal(2, 70, 80) + 5}, constants=constants)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose(y)   z = Exp(t)",
        "t = Transpose(y)   z = Add(y, t)",
        "p = MatMul(x, x)   s = Softmax(p)   z = Add(y, s)",
        "z = Gather(y, order)",
    ],
    ids=["turned", "twice", "later", "gathered"],
)
def test_readers_that_must_wait(cuda, nodes):
    model = f"""g (float[24, 24] x) => (float[24, 24] y, float[24, 24] z, float[24, 24] u) {{
        y = Softmax(x)   {nodes}   u = MatMul(y, z) }}"""
    cuda.check(model, {"x": normal(24, 24) / 4}, constants={"order": rng.permutation(24)})


def test_in_a_loop_and_a_bundle(cuda):
    model = """g (int64 n, float[6, 8] a, float[N] b)
        => (float[6, 8] x, float[N] y, float[T, 6, 8] z) {
        x, y, z = Loop(n, , a, b) <body = step (int64 i, bool go, float[6, 8] p, float[N] q)
            => (bool more, float[6, 8] next_p, float[N] next_q, float[6, 8] piece) {
            more = Identity(go)   next_p = Softmax(p)   piece = Sin(next_p)
            next_q = Cos(q) }> }"""
    assert re.search(r"\] \S+\] \S+\] by bundle of 2", cuda.inspect(model).replace(", ", ","))
    cuda.check(model, {"n": np.array(5), "a": normal(6, 8), "b": normal(300)})


# ---- Of products ----


def two_layers(first, between, image="N, 9, 15"):
    """The first layer's result skips what is between, and the second layer."""
    return f"""g (float16[{image}, 64] x) => (float16[{image}, C] y, float16[{image}, D] z) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        {first}   {between}
        second = Conv(a, v)
        y = Transpose <perm = [0, 2, 3, 1]> (c)   z = Transpose <perm = [0, 2, 3, 1]> (second) }}"""


def halves(**arrays):
    return {name: array.astype(np.float16) for name, array in arrays.items()}


WINDOW = "c = Conv <pads = [1, 1, 1, 1]> (image, w)"
ACTIVATED = "scaled = Mul(c, gains)   a = Relu(scaled)"


def check_layers(cuda, model, label, filters, taken, side=3, image=(2, 9, 15), extra=None):
    constants = halves(
        w=rng.integers(-1, 2, (filters, 64, side, side)),
        v=np.eye(taken)[:8, :, None, None] + np.eye(taken)[-8:, :, None, None],
        gains=powers(filters, 1, 1),
    )
    inputs = halves(x=small("f", *image, 64))
    plan = check_exactly(cuda, model, inputs, constants | (extra or {}), label, env=forms(label))
    assert steps(plan) == ["conv+" if side > 1 else "matmul+", "matmul"]


@pytest.mark.parametrize(("filters", "residual"), [(64, False), (64, True), (104, False)])
@pytest.mark.parametrize("label", ["mma", "teams", "prompt"])
def test_a_convolution_writes_its_activation_too(cuda, label, filters, residual):
    first = WINDOW
    if residual:
        first = "p = Conv <pads = [1, 1, 1, 1]> (image, w)   c = Add(p, image)"
    check_layers(cuda, two_layers(first, ACTIVATED), label, filters, filters)


@pytest.mark.parametrize(
    "between",
    [ACTIVATED, "q = QuantizeLinear(c, scale)   a = DequantizeLinear(q, scale)"],
    ids=["activation", "codes"],
)
def test_the_tuner_finds_that_every_kernel_agrees(cuda, between):
    constants = halves(w=normal(64, 64, 3, 3), gains=normal(64, 1, 1), scale=np.array(0.25))
    model = f"""g (float16[1, 6, 7, 64] x) => (float16[1, 6, 7, 64] y, float16[1, 6, 7, 64] z) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x)   {WINDOW}   {between}
        y = Transpose <perm = [0, 2, 3, 1]> (c)   z = Transpose <perm = [0, 2, 3, 1]> (a) }}"""
    assert steps(cuda.inspect(model, constants=constants, env=UNTUNED)) == ["conv+"]
    path, engine = cuda.save(model, constants=constants), cuda.new_path("model.tenon")
    env = RETUNED | {"TENON_TWIN_ARCH": "90"}
    log = cuda.tenon("build", path, "-o", engine, "--verbose", env=env).stderr
    assert log.count(" us ") > 2
    assert "WRONG" not in log
    assert "dropped" not in log


def test_in_the_halo_template(cuda):
    check_layers(cuda, two_layers(WINDOW, ACTIVATED), "halo", 64, 64)


def test_in_the_streaming_template(cuda):
    model = two_layers("c = Conv(image, w)", ACTIVATED, "1, 1, 5")
    check_layers(cuda, model, "streaming", 48, 48, side=1, image=(1, 1, 5))


@pytest.mark.parametrize("label", ["mma", "teams", "prompt"])
@pytest.mark.parametrize(("start", "end"), [(0, 24), (40, 96), (8, 16)])
def test_of_some_of_the_channels(cuda, label, start, end):
    model = two_layers(WINDOW, "part = Slice(c, start, end, one)   a = Relu(part)")
    limits = {"start": np.int64([start]), "end": np.int64([end]), "one": np.int64([1])}
    check_layers(cuda, model, label, 96, end - start, extra=limits)


@pytest.mark.parametrize("label", ["mma", "teams", "prompt"])
@pytest.mark.parametrize("dtype", [np.int8, E4M3])
def test_a_product_of_codes_writes_its_result_and_the_next_codes(cuda, label, dtype):
    model = """g (float[N, 32] x) => (float[N, 32] y) {
        xq = QuantizeLinear(x, one, zero)   xd = DequantizeLinear(xq, one, zero)
        wd = DequantizeLinear(w, half)      p = MatMul(xd, wd)
        q = QuantizeLinear(p, four, zero)   d = DequantizeLinear(q, four, zero)
        next = MatMul(d, wd)                y = Add(next, p) }"""
    constants = {"one": np.float32(1), "four": np.float32(4), "zero": np.array(0, dtype)}
    constants |= {"half": np.float32(0.5), "w": rng.integers(-1, 2, (32, 32)).astype(dtype)}
    inputs = {"x": small("f", 150, 32)}
    plan = check_exactly(cuda, model, inputs, constants, label, env=forms(label), flags=FP16)
    assert steps(plan) == ["map", "matmul+", "matmul"]


@pytest.mark.parametrize("width", [33, 50])
@pytest.mark.parametrize("label", ["mma", "teams", "prompt"])
def test_with_ragged_columns_and_a_batch(cuda, label, width):
    model = f"""g (float16[3, 70, 32] a, float16[3, {width}, 32] b)
        => (float16[3, 70, {width}] y, float[3, 70, {width}] z) {{
        turned = Transpose <perm = [0, 2, 1]> (b)   y = MatMul(a, turned)
        size = Abs(y)   z = Cast <to = 1> (size) }}"""
    inputs = halves(a=small("f", 3, 70, 32), b=small("f", 3, width, 32))
    plan = check_exactly(cuda, model, inputs, {}, label, env=forms(label))
    assert steps(plan) == ["matmul+"]


def test_a_product_that_no_template_takes(cuda):
    """A library or plain loops compute it, and a further kernel its byproduct."""
    model = """g (float16[2, 9, 13] a, float16[2, 13, 24] b)
        => (float16[2, 9, 24] y, float16[2, 9, 8] z) {
        y = MatMul(a, b)   part = Slice(y, start, end, last)   z = Relu(part) }"""
    constants = {"start": np.int64([8]), "end": np.int64([16]), "last": np.int64([2])}
    inputs = halves(a=small("f", 2, 9, 13), b=small("f", 2, 13, 24))
    assert steps(check_exactly(cuda, model, inputs, constants)) == ["matmul+"]
