"""Chains of steps whose activations crowd L2, so that every other kernel goes backwards."""

import numpy as np
import pytest

from support.exact import convolve, integers, wide


def settings(label):
    env = {"TENON_CUDA_ONLY": label, "TENON_CUDA_TILINGS": "999", "TENON_CUDA_TUNE": "0"}
    return env | {"TENON_TWIN_ARCH": "80" if label == "mma 64x" else "90"}


def crowding(cuda, count):
    """A GPU's L2 is some hundreds of times the twin's."""
    return count if cuda.name == "twin" else count * 201


def shuffle(channels):
    """Weights that only move the channels about, so that every layer is exact."""
    return np.eye(channels, dtype=np.float16)[np.random.default_rng(channels).permutation(channels)]


@pytest.mark.parametrize("label", ["mma 64x", "persistent 128x64", "share b 2"])
def test_matmuls_with_residuals(cuda, label):
    rows = crowding(cuda, 777)
    model = f"""g (float16[{rows}, 128] x) => (float16[{rows}, 128] y) {{
        p = MatMul(x, w)  a = Relu(p)
        q = MatMul(a, w)  b = Add(q, a)
        r = MatMul(b, w)  y = Add(r, a) }}"""
    x, w = integers(rows, 128), shuffle(128)
    a = np.maximum(wide(x) @ wide(w), 0)
    y = cuda.run(model, {"x": x}, constants={"w": w}, env=settings(label))["y"]
    np.testing.assert_array_equal(y, (a @ wide(w) + a) @ wide(w) + a)


@pytest.mark.parametrize("label", ["halo", "persistent 128x"])
def test_convolutions(cuda, label):
    shape, window = [crowding(cuda, 3), 32, 21, 18], "<pads = [1, 1, 1, 1]"
    model = f"""g (float16{shape} x) => (float16{shape} y) {{
        a = Conv {window}> (x, w)
        b = Conv {window}> (a, w)
        c = Conv {window}> (b, w)
        d = Conv {window}, group = 32> (c, each)
        y = Conv {window}, group = 32> (d, each) }}"""
    x, each = integers(*shape), integers(32, 1, 3, 3)
    w = np.zeros((32, 32, 3, 3), np.float16)
    w[:, :, 0, 2] = shuffle(32)
    expected = x
    for weights in w, w, w, each, each:
        expected = convolve(expected, weights, [1, 1], [1, 1], [1] * 4)
    y = cuda.run(model, {"x": x}, constants={"w": w, "each": each}, env=settings(label))["y"]
    np.testing.assert_array_equal(y, expected)
