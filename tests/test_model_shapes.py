"""Sizes as real models compute them."""

import numpy as np

from support.nodes import on_a_gpu_and


@on_a_gpu_and("reference")
def test_padding_computed_in_floats_through_many_layers(device):
    """TensorFlow's SAME padding, as timm exports it. Each size reads the last several times."""
    layers = "".join(
        f"""
        size{i} = Shape <start = 2> (x{i})
        real{i} = Cast <to = 1> (size{i})
        half{i} = Div(real{i}, two)
        steps{i} = Ceil(half{i})
        covered{i} = Mul(steps{i}, two)
        wanted{i} = Sub(covered{i}, real{i})
        more{i} = Cast <to = 7> (wanted{i})
        pads{i} = Concat <axis = 0> (before, more{i})
        padded{i} = Pad(x{i}, pads{i})
        x{i + 1} = Conv <strides = [2]> (padded{i}, w)"""
        for i in range(24)
    )
    model = f"g (float[1, 1, N] x0) => (float[1, 1, M] x24) {{ {layers} }}"
    constants = {"two": np.float32(2), "before": [0, 0, 1, 0, 0], "w": np.ones((1, 1, 3), "f")}
    inputs = [{"x0": np.arange(n, dtype="f").reshape(1, 1, n)} for n in (37, 200)]
    device.check(model, *inputs, constants=constants)


def test_attention_follows_strided_convolutions(cpu):
    """A size such as (N - 10) / 5 + 1 is known to be positive, since the window has to fit."""
    model = """g (float[1, 1, N] wave) => (float[1, M, 16] y) {
        first = Conv <strides = [5]> (wave, w1)
        keys = Conv <strides = [2]> (first, w2)
        x = Transpose <perm = [0, 2, 1]> (keys)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        y = MatMul(weights, x)
    }"""
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 1, 10), "w2": (16, 16, 3)}
    constants = {name: rng.normal(size=shape).astype("f") / 5 for name, shape in shapes.items()}
    assert " attention " in cpu.inspect(model, constants=constants)
    waves = [{"wave": rng.normal(size=(1, 1, n)).astype("f")} for n in (20, 29, 30, 333)]
    result = cpu.check(model, *waves, constants=constants, flags=["--verbose"])
    assert result.stderr.count("a variant of") == 1
