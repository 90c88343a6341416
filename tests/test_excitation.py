"""Squeeze-and-excitation blocks, whose gains scale the weights and not the image."""

import numpy as np
import pytest

from support.plans import checked_steps, whole_numbers


def block(size, axes="sides", gate="HardSigmoid<alpha = 0.125, beta = 0.0>", outputs="y"):
    model = f"""g (float[{size}] x) => ({outputs}) {{
        sums = Conv(x, first) image = Relu(sums) peaks = ReduceMax(image, {axes})
        gains = {gate}(peaks) scaled = Mul(gains, image)
        mixed = Conv(scaled, w, bias) y = Add(mixed, x) }}"""
    constants = whole_numbers(first=(24, 8, 1, 1), w=(8, 24, 1, 1), bias=(8,))
    return model, constants | {"sides": np.int64([2, 3]), "channels": np.int64([1])}


def images(*sizes):
    """They differ in their gains."""
    batches = [whole_numbers(x=(n, 8, h, w))["x"] for n, h, w in sizes]
    return [{"x": x * np.float32([1, 2, 0][: len(x)]).reshape(-1, 1, 1, 1)} for x in batches]


def scales_weights(steps):
    return any(step.primitive == "map" and "8, 24] by" in step.text for step in steps)


@pytest.mark.parametrize("size", ["3, 8, 23, 25", "N, 8, H, W"])
def test_each_image_has_weights_of_its_own(cuda, size):
    others = [(1, 1, 1), (2, 8, 8)] if "N" in size else []
    assert scales_weights(checked_steps(cuda, *block(size), *images((3, 23, 25), *others)))


def test_a_sigmoid_is_a_gate_too(cuda):
    model = block("2, 8, 23, 25", gate="Sigmoid")
    assert scales_weights(checked_steps(cuda, *model, *images((2, 23, 25)), tolerance=2e-2))


@pytest.mark.parametrize(
    "model",
    [
        block("3, 8, 23, 25", axes="channels"),
        block("3, 8, 23, 25", outputs="y, scaled"),
        block("3, 8, 7, 7"),
        block("3, 8, 23, 25", gate="Reciprocal"),
    ],
    ids=["a gain for each pixel", "read twice", "few pixels", "a gain of any size"],
)
def test_others_scale_the_image(nvrtc, reference, model):
    path = reference.save(model[0], constants=model[1])
    flags = ["--device=cuda", "--arch=sm_90", "--precision=fp16"]
    plan = reference.tenon("inspect", path, *flags, env=nvrtc | {"TENON_CUDA_TUNE": "0"}).stdout
    assert "matmul" in plan and "8, 24] by" not in plan
