"""Images that GridSample and RoiAlign read, which need their channels last."""

import re

import numpy as np
import pytest

FP16 = ["--precision=fp16"]
rng = np.random.default_rng(0)

# Deformable attention: each head samples its own channels of a projection.
HEADS = """g (float[2, 48, 32] x, float[4, 5, 3, 2] grid) => (float[4, 16, 5] y) {
    values = MatMul(x, w)   split = Reshape(values, heads)
    turned = Transpose <perm = [0, 3, 4, 1, 2]> (split)   image = Reshape(turned, images)
    samples = GridSample(image, grid)   y = ReduceSum <keepdims = 0> (samples, last) }"""
CONSTANTS = {
    "heads": np.int64([2, 6, 8, 2, 16]),
    "images": np.int64([4, 16, 6, 8]),
    "last": np.int64([3]),
    "w": np.float32(rng.normal(size=(32, 32)) / 6),
}


def inputs(scale=1):
    x = np.float32(rng.normal(size=(2, 48, 32)) * scale)
    return {"x": x, "grid": np.float32(rng.uniform(-1.2, 1.2, (4, 5, 3, 2)))}


@pytest.mark.parametrize(("flags", "atol"), [([], 1e-4), (FP16, 1e-2)], ids=["fp32", "fp16"])
def test_heads_are_sampled_where_they_lie(device, flags, atol):
    device.check(HEADS, inputs(), constants=CONSTANTS, flags=flags, atol=atol)
    if device.name != "reference":
        plan = device.inspect(HEADS, constants=CONSTANTS, flags=flags)
        assert "[4, 6, 8, 16]" not in plan


def test_samples_are_stored_as_narrow_as_their_image(cuda):
    plan = cuda.inspect(HEADS, constants=CONSTANTS, flags=FP16)
    assert re.search(r"map +float16\[4, 5, 3, 16\]", plan)


def test_what_is_kept_in_float32_is_sampled_so(cuda):
    flags = [*FP16, "--keep-fp32=values,samples,y,x"]
    cuda.check(HEADS, inputs(1e6), constants=CONSTANTS, flags=flags, atol=10)
