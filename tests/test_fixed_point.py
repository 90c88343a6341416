"""On x86, packed integer weights take their activations in 16-bit fixed point, where allowed."""

import numpy as np
import pytest

from support.codes import rng

HEADER = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>\n'
DEPTH, WIDTH = 384, 171
LABEL = "fixed-point matmul"


@pytest.fixture(autouse=True)
def x86_only(cpu):
    if "(avx" not in cpu.inspect("g (float[1] x) => (y) { y = Relu(x) }"):
        pytest.skip("only x86 multiplies in fixed point")


def node(output, level, bits=4, block=32, weights="w, s, z"):
    return f"""{output} = com.microsoft.MatMulNBits <K = {DEPTH}, N = {WIDTH}, bits = {bits},
        block_size = {block}, accuracy_level = {level}> (x, {weights})"""


def layer(level=4, bits=4, block=32, has_zeros=True, real="float"):
    """The model, its constants, and the weights that they stand for."""
    shape = (WIDTH, DEPTH // block, block)
    codes = rng.integers(0, 1 << bits, shape, np.uint8)
    zeros = rng.integers(0, 1 << bits, shape[:2], np.uint8)
    scales = (rng.uniform(-0.1, 0.1, shape[:2]) / (1 << bits)).astype(np.float16)

    def packed(x):
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)]) if bits == 4 else x
        return x[..., ::2] | x[..., 1::2] << 4 if bits == 4 else x

    constants = {"w": packed(codes), "s": scales.astype("f" if real == "float" else "e")}
    constants |= {"z": packed(zeros)} if has_zeros else {}
    product = node("y", level, bits, block, ", ".join(constants))
    steps = codes.astype("d") - (zeros[..., None] if has_zeros else 1 << bits - 1)
    weights = (steps * scales[..., None]).reshape(WIDTH, DEPTH).T
    return f"{HEADER} g ({real}[B, N, {DEPTH}] x) => (y) {{ {product} }}", constants, weights


def check_rounding(y, x, weights):
    """A step is at most 2^-14 of the row's peak, and errors of up to half a step add as noise."""
    x = x.astype("d")
    noise = 2**-14 * abs(x).max(-1) * np.linalg.norm(weights) / 12**0.5
    assert (np.linalg.norm(y - x @ weights, axis=-1) < 1.5 * noise).all()


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 16, True), (4, 128, False), (8, 32, False), (8, 128, True)]
)
def test_any_rows_give_the_same_bits(cpu, isa, bits, block, has_zeros):
    model, constants, weights = layer(4, bits, block, has_zeros)
    x = rng.standard_normal((2, 20, DEPTH)) * 10.0 ** rng.integers(-25, 25, (2, 20, 1))
    x[0, 1], x[0, 2] = 2 - 2**-14, 2**-23 - 2  # the greatest sums
    x = x.astype("f")
    options = {"constants": constants, "env": isa}
    y = cpu.run(model, {"x": x}, **options)["y"]
    check_rounding(y, x, weights)
    if isa.get("TENON_CPU_ISA") != "portable":
        assert LABEL in cpu.inspect(model, **options)
        np.testing.assert_array_equal(cpu.run(model, {"x": x[:1, :3]}, **options)["y"], y[:1, :3])


def test_what_is_not_finite_spoils_only_its_row(cpu):
    model, constants, weights = layer()
    x = rng.standard_normal((1, 6, DEPTH)).astype("f")
    x[0, 0, 5], x[0, 1, 40], x[0, 2], x[0, 3, :32], x[0, 4, 7] = np.nan, -np.inf, 0, 1e-42, 3e38
    (y,) = cpu.run(model, {"x": x}, constants=constants)["y"]
    assert np.isnan(y[:2]).all()
    assert not y[2].any()
    check_rounding(y[3:], x[0, 3:], weights)


@pytest.mark.parametrize(
    ("level", "real", "flags", "rounds"),
    [
        (0, "float", [], False),
        (1, "float", [], False),
        (2, "float", [], True),
        (0, "float16", [], True),
        (0, "float", ["--precision=fp16"], True),
        (4, "float", ["--precision=fp16", "--keep-fp32=y"], False),
        (4, "float", ["--no-optimize"], False),
    ],
)
def test_it_needs_leave(cpu, level, real, flags, rounds):
    model, constants, _ = layer(level, real=real)
    assert (LABEL in cpu.inspect(model, constants=constants, flags=flags)) == rounds


def test_a_sibling_does_not_lend_its_leave(cpu):
    _, constants, weights = layer()
    model = f"""{HEADER} g (float[4, {DEPTH}] x) => (y, z2) {{ {node("a", 4)} {node("b", 0)}
        y = Softmax(a) c = Transpose(b) z2 = CumSum(c, axis) }}"""
    x = rng.standard_normal((4, DEPTH)).astype("f")
    found = cpu.run(model, {"x": x}, constants=constants | {"axis": np.int64(1)})["z2"]
    expected = np.cumsum(x @ weights, 0).T
    assert np.linalg.norm(found - expected) < 2e-6 * np.linalg.norm(expected)


def test_compare_finds_nothing_wrong(cpu):
    model, constants, _ = layer(block=128)
    inputs = cpu.save_inputs({"x": rng.standard_normal((1, 500, DEPTH)).astype("f")})
    assert "PASS" in cpu.tenon("compare", cpu.save(model, constants=constants), "-i", inputs).stdout
