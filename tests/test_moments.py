"""Norms of channels-last data, whose statistics are taken in one sweep along the channels."""

import numpy as np
import pytest

RNG = np.random.default_rng(0)
SWEEP = " uint64["  # how a plan shows it


def normalized(x, groups):
    """Of [N, H, W, C], in float64."""
    n, h, w, c = x.shape
    grouped = x.astype(np.float64).reshape(n, h * w, groups, c // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    return (centred / np.sqrt((centred**2).mean((1, 3), keepdims=True) + 1e-5)).reshape(x.shape)


def channels_last(norm, channels, kind="float", size="N, H, W"):
    """A model around `norm`, which makes n from t in ONNX's order."""
    return f"""g ({kind}[{size}, {channels}] x) => ({kind}[{size}, {channels}] y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        {norm}
        y = Transpose<perm = [0, 2, 3, 1]>(n) }}"""


def neutral(count, dtype=np.float32):
    return {"gain": np.ones(count, dtype), "shift": np.zeros(count, dtype)}


def image(*shape, dtype=np.float32):
    """Each channel and each row has a level of its own."""
    levels = RNG.normal(size=shape[-1]) + RNG.normal(size=(shape[1], 1, 1))
    return (RNG.normal(size=shape) + levels).astype(dtype)


def check(device, model, groups, *images, atol=1e-5, few=False, flags=(), **options):
    """With `few` pixels and wide groups, a GPU takes both statistics in one step."""
    if device.name != "reference":
        plan = device.inspect(model, flags=flags, **options)
        sweeps = device.name == "cpu" or not few
        assert (SWEEP in plan) == sweeps
        assert f"; {2 + sweeps} in each run" in plan
    expected = [[normalized(x, groups).astype(x.dtype)] for x in images]
    data_sets = ({"x": x} for x in images)
    device.check(model, *data_sets, expected=expected, rtol=0, atol=atol, flags=flags, **options)


GROUPS = "n = GroupNormalization<num_groups = 4>(t, gain, shift)"
FORMS = {
    "groups": (GROUPS, 4, 24),
    "instances": ("n = InstanceNormalization(t, gain, shift)", 24, 24),
    "as PyTorch exports it": (
        """grouped = Constant<value_ints = [0, 4, -1]>()
        r = Reshape(t, grouped)
        i = InstanceNormalization(r, gain, shift)
        shape = Shape(t)
        n = Reshape(i, shape)""",
        4,
        4,
    ),
    "written out": (
        """axes = Constant<value_ints = [2, 3]>()
        mean = ReduceMean(t, axes)
        centred = Sub(t, mean)
        two = Constant<value_float = 2.0>()
        squares = Pow(centred, two)
        variance = ReduceMean(squares, axes)
        epsilon = Constant<value_float = 1e-5>()
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        n = Div(centred, deviation)""",
        24,
        1,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_engine_takes_any_number_of_pixels(device, form):
    norm, groups, gains = FORMS[form]
    images = [image(*size, 24) for size in [(2, 23, 19), (1, 16, 16), (3, 5, 13), (1, 3, 1)]]
    check(device, channels_last(norm, 24), groups, *images, constants=neutral(gains), opset=21)


@pytest.mark.parametrize("form", FORMS)
def test_few_pixels(device, form):
    norm, groups, gains = FORMS[form]
    channels = 40 if groups == 4 else groups
    gains = channels if gains == 24 else gains
    model, x = channels_last(norm, channels, size="2, 13, 11"), image(2, 13, 11, channels)
    check(device, model, groups, x, few=groups == 4, constants=neutral(gains), opset=21)


@pytest.mark.parametrize("images", [1, 3])
def test_one_group_of_all_the_channels(device, images):
    model, x = channels_last(GROUPS, 24, size=f"{images}, 31, 29"), image(images, 31, 29, 24)
    model = model.replace("num_groups = 4", "num_groups = 1")
    check(device, model, 1, x, constants=neutral(24), opset=21)


@pytest.mark.parametrize(("kind", "atol"), [("float", 1e-5), ("float16", 4e-3)])
def test_one_huge_group_joins_runs_of_channels_first(device, kind, atol):
    x = image(1, 5, 13, 16400, dtype=np.float32 if kind == "float" else np.float16)
    norm = GROUPS.replace("num_groups = 4", "num_groups = 1")
    model = channels_last(norm, 16400, kind, size="1, 5, 13")
    options = {"constants": neutral(16400, x.dtype), "opset": 21}
    if device.name != "reference":
        assert device.inspect(model, **options).count(SWEEP) == 2
    expected = [[normalized(x, 1).astype(x.dtype)]]
    device.check(model, {"x": x}, expected=expected, rtol=0, atol=atol, **options)


def test_very_many_pixels(device):
    model, x = channels_last(GROUPS, 8, size="1, 301, 299"), image(1, 301, 299, 8)
    check(device, model, 4, x, constants=neutral(8), opset=21)


@pytest.mark.parametrize(("size", "channels"), [((2, 32, 40), 40), ((1, 37, 29), 12)])
def test_half_precision_at_fixed_sizes(device, size, channels):
    model = channels_last(GROUPS, channels, "float16", ", ".join(map(str, size)))
    x = image(*size, channels, dtype=np.float16) * 500  # its variance is beyond float16
    check(device, model, 4, x, atol=4e-3, constants=neutral(channels, np.float16), opset=21)


@pytest.mark.parametrize("outlier", [0, 27, 109, 438])
def test_half_precision_with_an_outlier_on_a_plain_ground(device, outlier):
    """Some of these are the elements that their stretches' sums are taken about."""
    model = channels_last(GROUPS, 8, "float16", "1, 520, 512")
    x = np.full((1, 520, 512, 8), 300.25, np.float16)
    x[0, 0, outlier] = -3000
    y = device.run(model, {"x": x}, constants=neutral(8, np.float16), opset=21)["y"]
    np.testing.assert_allclose(y, normalized(x, 4), rtol=2e-3, atol=1e-4)


def test_a_lower_precision_leaves_the_statistics_wide(device):
    norm, groups, _ = FORMS["written out"]
    x = image(2, 32, 32, 24) * 500
    check(device, channels_last(norm, 24), groups, x, atol=4e-3, flags=["--precision=fp16"])


def test_a_mean_of_more_than_65504_elements_leaves_the_image_narrow(cuda):
    model = """g (float[1, 8, 260, 260] x) => (float[1, 8, 260, 260] y) {
        normed = InstanceNormalization(x, ones, zeros)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(normed)
        y = Sub(pooled, normed) }"""
    constants = {"ones": np.ones(8, np.float32), "zeros": np.zeros(8, np.float32)}
    plan = cuda.inspect(model, constants=constants, flags=["--precision=fp16"])
    assert "float16[1, 8, 260, 260]" in plan


def test_a_quotient_by_a_huge_constant_stays_wide(device):
    model = """g (float[1, 8, 9, 9] x) => (float[1, 8, 9, 9] y) {
        tiny = Div(x, huge)
        peaks = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(tiny)
        means = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(peaks)
        y = Mul(means, huge) }"""
    inputs, constants = {"x": image(1, 8, 9, 9)}, {"huge": np.float32(2**31)}
    device.check(model, inputs, constants=constants, flags=["--precision=fp16"])


def test_the_sums_of_a_short_row_stay_wide(device):
    """Read transposed, the norm stores them, and those of the squares are beyond float16."""
    model = """g (float[2, 50, 16] x) => (float[2, 16, 50] y) {
        normed = LayerNormalization(x, gain)
        y = Transpose<perm = [0, 2, 1]>(normed) }"""
    inputs, constants = {"x": image(2, 50, 1, 16)[:, :, 0] * 400}, {"gain": np.ones(16, np.float32)}
    device.check(model, inputs, constants=constants, atol=4e-3, flags=["--precision=fp16"])


def test_what_is_made_of_the_statistics_stays_wide_too(cuda):
    norm, groups, _ = FORMS["written out"]
    folded = """shift = Div(mean, deviation)
        scaled = Div(t, deviation)
        n = Sub(scaled, shift)"""
    model = channels_last(norm.replace("n = Div(centred, deviation)", folded), 24, size="1, 9, 9")
    x = image(1, 9, 9, 24) + 200
    cuda.check(
        model, {"x": x}, expected=[[normalized(x, groups).astype(x.dtype)]], rtol=0, atol=1e-3,
        flags=["--precision=fp16"],
    )  # fmt: skip


def test_data_far_from_zero_keeps_its_variance(device):
    """Sums of plain squares would leave nothing of it. The mean's own rounding is about 1e-3."""
    x = image(2, 33, 31, 24) + 10000
    check(device, channels_last(GROUPS, 24), 4, x, atol=5e-3, constants=neutral(24), opset=21)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_last_pixel_spoils_only_its_group(device, poison):
    x = image(2, 23, 19, 24)
    expected = normalized(x, 4)
    x[0, -1, -1, 7], expected[0, ..., 6:12] = poison, np.nan
    y = device.run(channels_last(GROUPS, 24), {"x": x}, constants=neutral(24), opset=21)["y"]
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("size", [(0, 5, 5), (2, 0, 5)])
def test_no_pixels(device, size):
    x = np.zeros((*size, 24), np.float32)
    y = device.run(channels_last(GROUPS, 24), {"x": x}, constants=neutral(24), opset=21)["y"]
    assert y.shape == x.shape


@pytest.mark.parametrize(
    ("centre", "sweeps"),
    [("ReduceMean(x, axes)", True), ("ReduceSum(x, axes)", True), ("ReduceMean(z, axes)", False)],
)
def test_the_centre_is_the_model_s_own(device, centre, sweeps):
    model = f"""g (float[2, 1100, 12] x, float[2, 1100, 12] z) => (float[2, 1, 12] before,
            float[2, 1, 12] spread, float[2, 1, 12] after) {{
        axes = Constant<value_ints = [1]>()
        centre = {centre}
        before = Neg(centre)
        centred = Sub(x, centre)
        squares = Mul(centred, centred)
        spread = ReduceSum(squares, axes)
        after = Mul(centre, spread) }}"""
    if device.name != "reference":
        assert (SWEEP in device.inspect(model)) == sweeps
    x, z = RNG.normal(3, 1, (2, 2, 1100, 12)).astype(np.float32)
    device.check(model, {"x": x, "z": z}, rtol=1e-5, atol=0)


def test_batch_normalization_in_training(device):
    norm = "n, mean, variance = BatchNormalization<training_mode = 1>(t, gain, shift, shift, gain)"
    model, x = channels_last(norm, 24, size="3, 23, 19"), image(3, 23, 19, 24)
    expected = normalized(x.reshape(1, -1, 19, 24), 24).reshape(x.shape).astype(x.dtype)
    device.check(model, {"x": x}, constants=neutral(24), expected=[[expected]], rtol=0, atol=1e-5)


def test_channels_first_data_is_read_along_its_rows(cpu):
    model = f"g (float[2, 24, 32, 32] t) => (float[2, 24, 32, 32] n) {{ {GROUPS} }}"
    assert SWEEP not in cpu.inspect(model, constants=neutral(24), opset=21)
