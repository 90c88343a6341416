"""Sums of products, which are one matmul on the GPU."""

import re

import numpy as np
import pytest

from support.exact import integers

UNTUNED = {"TENON_CUDA_TUNE": "0"}
FP16 = ["--precision", "fp16"]


def floats(**shapes):
    return {name: integers(*shape, kind="float") for name, shape in shapes.items()}


def check(cuda, model, constants, *data_sets, flags=FP16):
    """Every value is a small integer, so the results are exact. Gives the steps and their nodes."""
    options = {"constants": constants, "flags": flags, "env": UNTUNED}
    cuda.check(model, *data_sets, rtol=0, atol=0, **options)
    return re.findall(r"^ +\d+  (matmul|conv) .*  (.*)$", cuda.inspect(model, **options), re.M)


def matrices(rest, rows=80, outputs=""):
    return f"""g (float[{rows}, 72] a, float[{rows}, 16] b, float[{rows}, 24] c)
        => (float[{rows}, 24] y{outputs}) {{ p = MatMul(a, u) q = MatMul(b, v) {rest} }}"""


WEIGHTS = floats(u=(72, 24), v=(16, 24), w=(24, 24), bias=(24,), other=(24,))


def operands(rows=80):
    return floats(a=(rows, 72), b=(rows, 16), c=(rows, 24))


@pytest.mark.parametrize(
    "rest",
    [
        "y = Add(p, q)",
        "s = Add(p, bias) t = Add(q, other) r = Add(s, t) y = Relu(r)",
        "s = Add(c, p) y = Add(s, q)",
        "r = MatMul(c, w) s = Add(p, q) t = Add(s, c) y = Add(r, t)",
        "r = MatMul(c, w) y = Sum(p, q, r, c)",
        "two = Constant<value_float = 2.0>() s = Mul(q, two) y = Add(p, s)",
    ],
)
def test_sums_of_matmuls(cuda, rest):
    [(_, nodes)] = check(cuda, matrices(rest), WEIGHTS, operands())
    assert {"p", "q", "y"} <= set(nodes.split(", "))


def test_rows_that_vary(cuda):
    model = matrices("y = Add(p, q)", "N").replace("[N, ", "[N, T, ")
    sizes = [(1, 1), (3, 50), (0, 4)]
    data_sets = [floats(a=(*s, 72), b=(*s, 16), c=(*s, 24)) for s in sizes]
    assert len(check(cuda, model, WEIGHTS, *data_sets)) == 1


@pytest.mark.parametrize(
    ("rest", "outputs", "flags"),
    [
        ("y = Add(p, q)", ", float[80, 24] q", FP16),
        ("s = Add(p, q) y = Add(s, q)", "", FP16),
        ("s = Add(p, c) y = Add(s, q)", ", float[80, 24] s", FP16),
        ("s = Relu(p) y = Add(s, q)", "", FP16),
        ("s = Slice(q, last, before, zero, last) y = Add(p, s)", "", FP16),
        ("y = Add(p, q)", "", [*FP16, "--keep-fp32", "q"]),
        ("y = Add(p, q)", "", ["--arch=sm_86"]),
    ],
)
def test_what_stays_apart(cuda, rest, outputs, flags):
    constants = WEIGHTS | {"last": np.int64([-1]), "before": np.int64([-99]), "zero": np.int64([0])}
    assert len(check(cuda, matrices(rest, 80, outputs), constants, operands(), flags=flags)) == 2


def test_more_products_than_one_takes(cuda):
    inputs = ", ".join(f"float[64, 8] x{i}" for i in range(11))
    products = " ".join(f"p{i} = MatMul(x{i}, w{i})" for i in range(11))
    total = f"y = Sum({', '.join(f'p{i}' for i in range(11))})"
    constants = floats(**{f"w{i}": (8, 8) for i in range(11)})
    model = f"g ({inputs}) => (float[64, 8] y) {{ {products} {total} }}"
    assert len(check(cuda, model, constants, floats(**{f"x{i}": (64, 8) for i in range(11)}))) < 6


@pytest.mark.parametrize(("partners", "products"), [("vvv", 3), ("vst", 5)])
def test_shared_weights_are_not_copied_for_each_partner(cuda, partners, products):
    inputs = ", ".join(f"float[64, 72] a{i}, float[64, 16] b{i}" for i in range(3))
    outputs = ", ".join(f"float[64, 24] y{i}" for i in range(3))
    nodes = " ".join(
        f"p{i} = MatMul(a{i}, u) q{i} = MatMul(b{i}, {partner}) y{i} = Add(p{i}, q{i})"
        for i, partner in enumerate(partners)
    )
    data = floats(**{f"{x}{i}": (64, k) for i in range(3) for x, k in (("a", 72), ("b", 16))})
    model, constants = f"g ({inputs}) => ({outputs}) {{ {nodes} }}", floats(s=(16, 24), t=(16, 24))
    assert len(check(cuda, model, WEIGHTS | constants, data)) == products


def test_a_concatenation_among_the_operands(cuda):
    model = """g (float16[80, 72] a, float16[80, 16] b, float16[80, 24] c) => (float16[80, 24] y) {
        both = Concat<axis = 1>(a, b) p = MatMul(both, u) q = MatMul(c, w) y = Add(p, q) }"""
    constants = {"u": integers(88, 24, kind="float16"), "w": integers(24, 24, kind="float16")}
    inputs = {name: np.float16(x) for name, x in operands().items()}
    assert len(check(cuda, model, constants, inputs, flags=())) == 1


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_residual_block(cuda, stride):
    model = f"""g (float[N, 16, H, 23] x) => (float[N, 40, OH, OW] y) {{
        inner = Conv<strides = [{stride}, {stride}], pads = [1, 1, 1, 1]>(x, window)
        main = Conv(inner, u) normed = Add(main, shift)
        short = Conv<strides = [{stride}, {stride}]>(x, v, bias)
        sum = Add(normed, short)
        y = Relu(sum) }}"""
    constants = floats(u=(40, 8, 1, 1), v=(40, 16, 1, 1), bias=(40,))
    constants |= floats(window=(8, 16, 3, 3), shift=(40, 1, 1))
    constants["window"] *= integers(8, 16, 3, 3) * integers(8, 16, 3, 3) == 1
    data_sets = floats(x=(2, 16, 11, 23)), floats(x=(1, 16, 1, 23))
    [_, (primitive, nodes)] = check(cuda, model, constants, *data_sets)
    assert primitive == "matmul" and {"main", "normed", "short"} <= set(nodes.split(", "))
