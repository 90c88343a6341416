"""The cuda back end's matmul of a few rows with weights, at awkward sizes."""

import re

import numpy as np
import pytest

from support.exact import integers, wide
from support.tilings import RETUNED


def run(cuda, label, model, data_sets, constants):
    env = {"TENON_CUDA_ONLY": f"streaming {label}", "TENON_CUDA_TUNE": "0"}
    env["TENON_TWIN_ARCH"] = "90"
    path = cuda.save(model, constants=constants)
    assert f"streaming {label}" in cuda.inspect(path, env=env)
    return [wide(cuda.run(path, inputs, env=env)["y"]) for inputs in data_sets]


def linear(kind, rows, k, n):
    return f"g ({kind}[{rows}, {k}] x) => ({kind}[{rows}, {n}] y) {{ y = MatMul(x, w) }}"


@pytest.mark.parametrize(
    ("label", "kind", "m", "n", "k"),
    [
        ("8x16 split 8", "float16", 1, 77, 8),
        ("8x32 split 16", "float16", 1, 48, 2048),
        ("8x16 split 16", "float16", 3, 41, 4616),
        ("8x8 split 16", "bfloat16", 8, 9, 1032),
        ("8x8 split 16", "float16", 8, 512, 2048),
        ("16x8 split 8", "float16", 16, 512, 64),
        ("16x8 split 4", "float16", 13, 72, 331),
        ("16x32 split 16", "bfloat16", 16, 40, 1200),
        ("1x8 split 8", "float", 1, 50, 2308),
        ("4x16 split 8", "float", 3, 17, 36),
        ("8x32 split 16", "float", 8, 64, 1540),
    ],
)
def test_bias_and_residual(cuda, label, kind, m, n, k):
    model = f"""g ({kind}[{m}, {k}] x, {kind}[{m}, {n}] other) => ({kind}[{m}, {n}] y) {{
        product = MatMul(x, w) sum = Add(product, bias) z = Add(sum, other) y = Relu(z) }}"""
    x, other = integers(m, k, kind=kind), integers(m, n, kind=kind)
    w, bias = integers(k, n, kind=kind), integers(n, kind=kind)
    (y,) = run(cuda, label, model, [{"x": x, "other": other}], {"w": w, "bias": bias})
    np.testing.assert_array_equal(y, np.maximum(wide(x) @ wide(w) + wide(bias) + wide(other), 0))


@pytest.mark.parametrize(
    ("label", "kind"), [("8x", "float16"), ("16x", "float16"), ("1x", "float"), ("8x", "float")]
)
def test_any_number_of_rows(cuda, label, kind):
    w = integers(264, 72, kind=kind)
    data_sets = [{"x": integers(m, 264, kind=kind)} for m in (0, 1, 9, 50)]
    outputs = run(cuda, label, linear(kind, "M", 264, 72), data_sets, {"w": w})
    for y, inputs in zip(outputs, data_sets, strict=True):
        np.testing.assert_array_equal(y, wide(inputs["x"]) @ wide(w))


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_the_last_token_is_read_in_place(cuda, kind):
    model = f"""g ({kind}[3, L, 136] x) => ({kind}[3, 24] y) {{
        last = Constant<value_int = -1>()
        token = Gather<axis = 1>(x, last)
        y = MatMul(token, w) }}"""
    w, x = integers(136, 24, kind=kind), integers(3, 7, 136, kind=kind)
    (y,) = run(cuda, "", model, [{"x": x}], {"w": w})
    np.testing.assert_array_equal(y, wide(x[:, -1]) @ wide(w))


def test_an_infinity_stays_in_its_row_and_its_column(cuda):
    x, w = np.ones((3, 40), np.float16), np.ones((40, 24), np.float16)
    x[2, 39] = w[39, 23] = np.inf
    (y,) = run(cuda, "", linear("float16", 3, 40, 24), [{"x": x}], {"w": w})
    np.testing.assert_array_equal(y, wide(x) @ wide(w))


@pytest.mark.parametrize("kind", ["float16", "float"])
def test_many_rows_are_left_to_other_kernels(cuda, kind):
    def is_timed(rows):
        path = cuda.save(linear(kind, rows, 64, 32), constants={"w": integers(64, 32, kind=kind)})
        log = cuda.tenon("build", path, "-o", cuda.new_path("e.tenon"), "-v", env=RETUNED).stderr
        return re.search(r"us . streaming", log) is not None

    assert is_timed(4)
    assert not is_timed(40)


def test_the_largest_size_that_is_timed_leaves_it_out(cuda):
    """So wide an output crowds the twin's L2 from 16 rows on, and no more are timed."""
    path = cuda.save(linear("float16", "M", 1024, 2048), constants={"w": integers(1024, 2048)})
    log = cuda.tenon("build", path, "-o", cuda.new_path("e.tenon"), "-v", env=RETUNED).stderr
    timed = re.findall(r"1x(\d+)x2048 over 1024: +[\d.]+ us . (\w+)", log)
    streamed = [int(rows) for rows, kernel in timed if kernel == "streaming"]
    assert streamed
    assert max(streamed) < max(int(rows) for rows, _ in timed)


@pytest.mark.parametrize(("scale", "zero"), [(0.1, 128), (14, 128), (0.1, 3)])
def test_float32_is_quantised_as_the_standard_says(cuda, scale, zero):
    model = """g (float[4, 4] x) => (uint8[4, 256] y) {
        p = MatMul(x, w) y = QuantizeLinear(p, scale, zero) }"""
    scale = np.float32(scale)
    ties = (np.arange(1024, dtype=np.float32).reshape(4, 256) % 120 + np.float32(0.5)) * scale
    constants = {"w": ties, "scale": scale, "zero": np.uint8(zero)}
    (y,) = run(cuda, "", model, [{"x": np.eye(4, dtype=np.float32)}], constants)
    np.testing.assert_array_equal(y, np.rint(ties / scale) + zero)
