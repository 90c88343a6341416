"""Gated units, whose two projections are one matmul on the GPU."""

import re

import numpy as np
import pytest

from support.command import TWIN
from support.exact import integers, wide
from support.tilings import RETUNED, rows_for, run_tiling

UNTUNED = {"TENON_CUDA_TUNE": "0"}

# Each makes `gate` and `up` of x.
APART = "first = MatMul(x, w) gate = Add(first, bias) up = MatMul(x, v)"
BOTH = "product = MatMul(x, joined) both = Add(product, biases)"
HALVES = f"{BOTH} up, gate = Split<axis = -1, num_outputs = 2>(both)"
ALTERNATE = f"{BOTH} gate = Slice(both, zero, end, last, two) up = Slice(both, one, end, last, two)"


def unit(projections, rows, n, k, kind="float16", rest="y = Mul(open, up)"):
    return f"""g ({kind}[{rows}, {k}] x) => ({kind}[{rows}, {n}] y) {{
        {projections} open = Relu(gate) {rest} }}"""


def weights_of(projections, n, k, kind="float16"):
    """The constants, and what the unit makes of x with them."""
    # Sparse, so that the product of two sums stays exact.
    w, v = ((integers(k, n) * integers(k, n) * integers(k, n)).astype(kind) for _ in range(2))
    bias = integers(n, kind=kind)
    constants = {"w": w, "v": v, "bias": bias}
    constants |= {"zero": np.int64([0]), "one": np.int64([1]), "two": np.int64([2])}
    constants |= {"end": np.int64([2 * n]), "last": np.int64([-1])}
    if projections == HALVES:
        constants |= {"joined": np.hstack([v, w]), "biases": np.hstack([bias * 0, bias])}
    else:
        constants["joined"] = np.stack([w, v], -1).reshape(k, -1)
        constants["biases"] = np.stack([bias, bias * 0], -1).ravel()
    constants["biases"] = constants["biases"].astype(kind)

    def expected(x):
        result = np.maximum(wide(x) @ wide(w) + wide(bias), 0) * (wide(x) @ wide(v))
        return result.astype(kind)

    return constants, expected


def steps_of(cuda, model, constants, flags=()):
    plan = cuda.inspect(model, constants=constants, flags=flags, env=UNTUNED)
    return re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE)


TILINGS = [
    ("mma 128x128", 150, 136, 200, "float16"),
    ("mma 32x32 stages 4 split 4", 33, 16, 584, "bfloat16"),
    ("128x128 teams 2x1", 650, 136, 136, "float16"),
    ("128x96 teams 2x2", 650, 104, 72, "bfloat16"),
    ("192x192 teams 1x3 stages 4 share a 2", 400, 264, 264, "float16"),
    ("prompt 64x24", 70, 40, 200, "float16"),
    ("prompt 64x16 stages 4 split 2", 50, 24, 392, "bfloat16"),
    ("streaming 8x32", 3, 40, 1200, "float16"),
    ("streaming 16x8", 13, 8, 72, "bfloat16"),
]


@pytest.mark.parametrize(("label", "m", "n", "k", "kind"), TILINGS, ids=[t[0] for t in TILINGS])
def test_each_template_gates(cuda, label, m, n, k, kind):
    m = rows_for(cuda, label, m)
    constants, expected = weights_of(APART, n, k, kind)
    model, x = unit(APART, m, n, k, kind), integers(m, k, kind=kind)
    assert steps_of(cuda, model, constants) == ["matmul"]
    (y,) = run_tiling(cuda, label, model, [{"x": x}], constants)
    np.testing.assert_array_equal(y, wide(expected(x)))


@pytest.mark.parametrize(
    "projections", [APART, HALVES, ALTERNATE], ids=["apart", "halves", "turns"]
)
def test_each_spelling_at_any_size(cuda, projections):
    constants, expected = weights_of(projections, 40, 36)
    model = unit(projections, "B, L", 40, 36)
    assert steps_of(cuda, model, constants).count("matmul") == 1
    assert "80]" not in cuda.inspect(model, constants=constants, env=UNTUNED).split("each run")[1]
    data_sets = [{"x": integers(*rows, 36)} for rows in ((2, 45), (1, 1), (0, 3))]
    results = [[expected(inputs["x"])] for inputs in data_sets]
    cuda.check(model, *data_sets, constants=constants, expected=results, atol=0, env=UNTUNED)


def test_the_library_and_plain_loops_agree_with_the_templates(cuda):
    constants, expected = weights_of(APART, 24, 64)
    x, env = integers(70, 64), dict(RETUNED)
    if cuda.name == "twin":
        env["TENON_CUBLASLT"] = str(TWIN)
    options = {"constants": constants, "expected": [[expected(x)]], "flags": ["-v"], "env": env}
    log = cuda.check(unit(APART, 70, 24, 64), {"x": x}, **options).stderr
    assert re.search(r" us . cuBLASLt #1 and an epilogue", log)
    assert "WRONG" not in log


@pytest.mark.parametrize(
    "activation",
    [
        "s = Sigmoid(gate) open = Mul(gate, s)",
        'open = Gelu<approximate = "tanh">(gate)',
        "open = Sigmoid(gate)",
    ],
    ids=["SwiGLU", "GeGLU", "GLU"],
)
def test_a_feed_forward_block_in_lowered_precision(cuda, activation):
    model = f"""g (float[2, 9, 32] x) => (float[2, 9, 32] y) {{
        {APART} {activation} raised = Add(up, half) inner = Mul(raised, open)
        y = MatMul(inner, down) }}"""
    random = np.random.default_rng(0)
    shapes = {"w": (32, 48), "v": (32, 48), "bias": (48,), "down": (48, 32), "half": ()}
    constants = {name: np.float32(random.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    flags, x = ["--precision", "fp16"], np.float32(random.normal(size=(2, 9, 32)))
    assert steps_of(cuda, model, constants, flags).count("matmul") == 2
    cuda.check(model, {"x": x}, constants=constants, flags=flags, atol=1e-2, env=UNTUNED)
    kept = [*flags, "--keep-fp32", "up"]
    assert steps_of(cuda, model, constants, kept).count("matmul") == 3


@pytest.mark.parametrize(
    "rest",
    [
        "inner = Mul(open, up) y = Add(inner, gate)",
        "turned = Transpose(up) y = Mul(open, turned)",
        "other = MatMul(up, v) y = Mul(open, other)",
        "y = Mul(open, gate)",
    ],
    ids=["a factor is read again", "another row", "another input", "one projection"],
)
def test_what_only_looks_like_a_gate(cuda, rest):
    constants, _ = weights_of(APART, 16, 16)
    model = unit(APART, 16, 16, 16, rest=rest)
    cuda.check(model, {"x": integers(16, 16)}, constants=constants, atol=0, env=UNTUNED)


def test_repeated_columns_are_multiplied_once(cuda):
    model = """g (float16[5, 16] x) => (float16[5, 64] y) {
        few = MatMul(x, w) gate = Tile(few, repeats) up = MatMul(x, v) y = Mul(gate, up) }"""
    x, w, v = integers(5, 16), integers(16, 8), integers(16, 64)
    constants = {"w": w, "v": v, "repeats": np.int64([1, 8])}
    plan = cuda.inspect(model, constants=constants, env=UNTUNED)
    assert re.search(r"matmul +float16\[[\d, ]*5, (8|72)\]", plan)
    expected = np.float16(np.tile(wide(x) @ wide(w), 8) * (wide(x) @ wide(v)))
    cuda.check(model, {"x": x}, constants=constants, expected=[[expected]], atol=0, env=UNTUNED)
