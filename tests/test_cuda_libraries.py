"""Matmuls and convolutions through cuBLASLt and cuDNN, in every form that Tenon calls them."""

import numpy as np
import pytest

from support.command import TWIN

EPILOGUES = {
    "none": "y = Identity(sum)",
    "relu": "y = Relu(sum)",
    "residual": "added = Add(sum, r) y = Relu(added)",
    "other": "scaled = Mul(sum, r) y = Sigmoid(scaled)",
}


def randoms(dtype, **shapes):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, shape).astype(dtype) for name, shape in shapes.items()}


def check_through(cuda, label, model, *data_sets, flags=(), **options):
    """Checks the model with only the candidates that hold `label`, none of which may be faulty."""
    env = {"TENON_CUDA_ONLY": label}
    if cuda.name == "twin":
        env |= {"TENON_CUBLASLT": str(TWIN), "TENON_CUDNN": str(TWIN)}
    result = cuda.check(model, *data_sets, env=env, flags=flags, **options)
    assert "warning" not in result.stderr and "twin:" not in result.stderr
    plan = cuda.inspect(model, constants=options.get("constants"), env=env, flags=flags)
    assert label in plan and "plain loops" not in plan


@pytest.mark.parametrize(
    ("precision", "epilogue"), [("model", "residual"), *(("fp16", name) for name in EPILOGUES)]
)
def test_linear_layer(cuda, precision, epilogue):
    model = f"""g (float[M, 24] x, float[M, 40] z) => (float[M, 40] out) {{
        r = MatMul(z, square)
        sum = Gemm(x, weights, bias)
        {EPILOGUES[epilogue]}
        out = MatMul(y, square)
    }}"""
    constants = randoms(np.float32, weights=(24, 40), bias=(40,), square=(40, 40))
    data_sets = [randoms(np.float32, x=(rows, 24), z=(rows, 40)) for rows in (1, 7, 7, 7, 33)]
    tolerance = 1e-2 if precision == "fp16" else 1e-5
    options = {"constants": constants, "rtol": tolerance, "atol": tolerance}
    check_through(cuda, "cuBLASLt", model, *data_sets, flags=["--precision", precision], **options)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_transposed_batches_of_odd_sizes(cuda, name, dtype):
    model = f"""g ({name}[B, K, 3] a, {name}[B, N, K] b) => ({name}[B, 3, N] y) {{
        left = Transpose<perm = [0, 2, 1]>(a)
        right = Transpose<perm = [0, 2, 1]>(b)
        y = MatMul(left, right)
    }}"""
    sizes = [(2, 5, 7), (1, 1, 1), (3, 9, 1)]
    data_sets = [randoms(dtype, a=(b, k, 3), b=(b, n, k)) for b, k, n in sizes]
    check_through(cuda, "cuBLASLt", model, *data_sets, rtol=1e-5, atol=1e-6)


def test_heads_that_are_unevenly_spaced(cuda):
    model = """g (float[B, S, 3, 5] q, float[B, S, 3, 5] k) => (float[B, 3, S, S] y) {
        left = Transpose<perm = [0, 2, 1, 3]>(q)
        right = Transpose<perm = [0, 2, 3, 1]>(k)
        y = MatMul(left, right)
    }"""
    data_sets = [randoms(np.float32, q=shape, k=shape) for shape in [(2, 6, 3, 5), (3, 1, 3, 5)]]
    check_through(cuda, "cuBLASLt", model, *data_sets)


def test_output_of_another_type(cuda):
    model = """g (float[M, 9] a, float[9, 11] b) => (float16[M, 11] y) {
        sum = MatMul(a, b)
        y = Cast<to = 10>(sum)
    }"""
    check_through(cuda, "cuBLASLt", model, randoms(np.float32, a=(5, 9), b=(9, 11)))


def test_a_size_that_the_library_declines(cuda, monkeypatch):
    monkeypatch.setenv("TENON_TWIN_DEEPEST", "200")
    model = "g (float[3, K] a, float[K, 4] b) => (float[3, 4] y) { y = MatMul(a, b) }"
    data_sets = [randoms(np.float32, a=(3, depth), b=(depth, 4)) for depth in (5, 300, 0)]
    check_through(cuda, "cuBLASLt", model, *data_sets)


@pytest.mark.parametrize(
    ("precision", "epilogue", "window"),
    [
        ("model", "residual", "pads = [1, 1, 1, 1]"),
        ("fp16", "residual", "pads = [1, 1, 1, 1], strides = [2, 2]"),
        ("fp16", "other", "pads = [0, 2, 1, 0], dilations = [1, 2]"),
        ("fp16", "relu", "strides = [3, 2], group = 2"),
    ],
)
def test_convolution(cuda, precision, epilogue, window):
    model = f"""g (float[N, 16, H, W] x) => (float[N, 16, ?, ?] out) {{
        r = Conv<{window}>(x, other)
        sum = Conv<{window}>(x, weights, bias)
        {EPILOGUES[epilogue]}
        out = Conv(y, last)
    }}"""
    filters = (16, 8 if "group" in window else 16, 3, 3)
    constants = randoms(np.float32, weights=filters, other=filters, bias=(16,), last=(16, 16, 1, 1))
    data_sets = [randoms(np.float32, x=shape) for shape in [(1, 16, 6, 7), (2, 16, 9, 8)]]
    tolerance = 2e-2 if precision == "fp16" else 1e-4
    flags = ["--precision", precision, "--shape", "x:1x16x6x7"]
    options = {"constants": constants, "rtol": tolerance, "atol": tolerance}
    check_through(cuda, "cuDNN", model, *data_sets, flags=flags, **options)
