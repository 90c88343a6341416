"""Operators with many modes, each at symbolic sizes, which the standard's own cases never have."""

import itertools

import numpy as np
import onnx
import pytest

from support import as_model

RANDOM = np.random.default_rng(0)

# Compiling is what takes the time, so only some of these compile where there is no GPU.
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
uncompiled = pytest.mark.parametrize("device", ["reference", CUDA], indirect=True)
on_the_cpu = pytest.mark.parametrize("device", ["reference", "cpu", CUDA], indirect=True)
needs_a_mended_oracle = pytest.mark.skipif(
    onnx.defs.onnx_opset_version() < 29, reason="before onnx 1.24, onnx.reference fails on these"
)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def graph(inputs, calls):
    """A model with a float output for each call."""
    outputs = ", ".join(f"float[] y{i}" for i in range(len(calls)))
    nodes = "\n".join(f"y{i} = {call}" for i, call in enumerate(calls))
    return f"g ({inputs}) => ({outputs}) {{\n{nodes}\n}}"


def floats(**lists):
    return {name: np.array(values, np.float32) for name, values in lists.items()}


IMAGE = "float[N, 2, H, W] x"
IMAGES = [{"x": normal(1, 2, 5, 7)}, {"x": normal(3, 2, 8, 4)}]


@on_the_cpu
@needs_a_mended_oracle
def test_pad(device):
    constants = {"grow": [0, 0, 1, 3, 0, 0, 2, 0], "mixed": [0, 1, -1, 2, 0, 0, 2, -1]}
    modes = ["constant", "reflect", "edge", "wrap"]
    calls = [f'Pad<mode = "{mode}">(x, {pads})' for mode in modes for pads in constants]
    device.check(graph(IMAGE, calls), *IMAGES, constants=constants, oracle="reference")


@uncompiled
def test_pad_by_more_than_the_length(device):
    modes = ["reflect", "wrap", "edge"]
    model = graph("float[N] x, int64[2] pads", [f'Pad<mode = "{m}">(x, pads)' for m in modes])
    sets = [
        {"x": normal(n), "pads": np.array(p)} for n, p in [(3, [7, 9]), (1, [2, 0]), (4, [0, 0])]
    ]
    expected = [[np.pad(s["x"], s["pads"], mode) for mode in modes] for s in sets]
    device.check(model, *sets, expected=expected)


TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
SCALES = floats(up=[1, 1, 2, 3], odd=[1, 1, 1.7, 0.6])


@uncompiled
def test_resize_nearest(device):
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    calls = [
        f'Resize<coordinate_transformation_mode = "{t}", nearest_mode = "{r}">(x, , {scales})'
        for t, r, scales in itertools.product(TRANSFORMS[2:], roundings, SCALES)
    ]
    device.check(graph(IMAGE, calls), *IMAGES, constants=SCALES)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@uncompiled
@needs_a_mended_oracle
def test_resize_with_a_filter(device, mode):
    options = [f'coordinate_transformation_mode = "{t}"' for t in TRANSFORMS]
    options += ["antialias = 1", "exclude_outside = 1, cubic_coeff_a = -0.5"]
    calls = [f'Resize<mode = "{mode}", {o}>(x, , odd)' for o in options]
    calls += [
        f'Resize<mode = "{mode}", axes = [-1, 2], antialias = 1, '
        f'keep_aspect_ratio_policy = "{policy}">(x, , , sizes)'
        for policy in ["stretch", "not_larger", "not_smaller"]
    ]
    constants = SCALES | {"sizes": [3, 9]}
    device.check(graph(IMAGE, calls), *IMAGES, constants=constants, oracle="reference")


@uncompiled
def test_resize_by_scales_from_data_keeps_nan_in_its_image(device):
    x = normal(2, 2, 3, 3)
    x[1] = np.nan
    model = graph(IMAGE + ", float[4] scales", ['Resize<mode = "linear">(x, , scales)'])
    device.check(model, *({"x": x} | floats(scales=s) for s in [[1, 1, 2, 2], [1, 1, 0.7, 1.5]]))


@pytest.mark.parametrize("opset, operator", [(9, "Upsample"), (10, "Resize")])
@uncompiled
def test_old_resize(device, opset, operator):
    constants = floats(scales=[1, 1, 1.5, 2 if operator == "Upsample" else 0.6])
    calls = [f'{operator}<mode = "{mode}">(x, scales)' for mode in ["nearest", "linear"]]
    device.check(graph(IMAGE, calls), *IMAGES, opset=opset, constants=constants)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@uncompiled
def test_grid_sample(device, mode):
    calls = [
        f'GridSample<mode = "{mode}", padding_mode = "{edge}", align_corners = {aligned}>(x, grid)'
        for edge, aligned in itertools.product(["zeros", "border", "reflection"], [0, 1])
    ]
    sets = [s | {"grid": 1.5 * normal(len(s["x"]), 3, 5, 2)} for s in IMAGES]
    device.check(graph(IMAGE + ", float[N, A, B, 2] grid", calls), *sets)


@uncompiled
def test_grid_sample_far_outside_is_zero(device):
    model = graph(IMAGE + ", float[1, 1, 2, 2] grid", ["GridSample(x, grid)"])
    inputs = IMAGES[0] | floats(grid=[[[[1e30, 0], [-3e9, 5e12]]]])
    device.check(model, inputs, expected=[[np.zeros((1, 2, 1, 2), np.float32)]])


@uncompiled
def test_regions_of_interest(device):
    calls = [
        f"RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {options}>"
        "(x, boxes, images)"
        for options in [
            "sampling_ratio = 0",
            "sampling_ratio = 2",
            'coordinate_transformation_mode = "output_half_pixel"',
            'mode = "max", sampling_ratio = 1',
        ]
    ]
    calls.append("MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, regions)")
    boxes = np.float32([[0, 1, 7, 9], [-5, -4, 30, 21], [3, 3, 3, 3], [1, 2.5, 4.2, 5]])
    sets = []
    for image, count in zip(IMAGES, [4, 3], strict=True):
        images = np.arange(count) % len(image["x"])
        regions = np.column_stack([images, boxes[:count]]).astype(np.float32)
        sets.append(image | {"boxes": boxes[:count], "images": images, "regions": regions})
    inputs = IMAGE + ", float[R, 4] boxes, int64[R] images, float[R, 5] regions"
    device.check(graph(inputs, calls), *sets)


@uncompiled
def test_conv_transpose(device):
    constants = {
        "w": normal(2, 3, 3, 4),
        "b": normal(3),
        "b2": normal(6),
        "dot": normal(2, 2, 1, 1),
    }
    calls = [
        "ConvTranspose(x, w, b)",
        "ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 0]>(x, w, b)",
        "ConvTranspose<strides = [3, 4], group = 2>(x, w, b2)",
        "ConvTranspose<strides = [2, 1], dilations = [3, 2], pads = [0, 2, 3, 1]>(x, w)",
        "ConvTranspose<strides = [2, 3], pads = [5, 0, 1, 7]>(x, w)",
        "ConvTranspose<strides = [2, 3], output_padding = [1, 2]>(x, dot)",
        'ConvTranspose<strides = [2, 3], auto_pad = "SAME_UPPER">(x, w)',
        'ConvTranspose<strides = [2, 3], auto_pad = "SAME_LOWER">(x, w)',
        "ConvTranspose<strides = [2, 2], output_shape = [10, 9]>(x, w)",
    ]
    device.check(graph(IMAGE, calls), *IMAGES, constants=constants)


@on_the_cpu
def test_conv_transpose_in_one_and_three_dimensions(device):
    constants = {"line": normal(2, 3, 16), "cube": normal(2, 2, 3, 2, 3)}
    calls = [
        "ConvTranspose<strides = [8], pads = [4, 4]>(a, line)",
        "ConvTranspose<strides = [2, 2, 1], pads = [1, 0, 1, 0, 0, 1], group = 2>(b, cube)",
    ]
    sets = [{"a": normal(n, 2, 5 * n), "b": normal(n, 2, 2 + n, 3, 4)} for n in (1, 2)]
    model = graph("float[N, 2, L] a, float[N, 2, D, 3, 4] b", calls)
    device.check(model, *sets, constants=constants)


@uncompiled
def test_deform_conv(device):
    call = "DeformConv<group = 2, offset_group = 2, pads = [1, 0, 1, 1]>(x, w, offsets, b, mask)"
    inputs = IMAGE + ", float[N, 24, H, W] offsets, float[N, 12, H, W] mask"
    sets = []
    for image in IMAGES:
        n, _, h, w = image["x"].shape
        sets.append(image | {"offsets": normal(n, 24, h, w), "mask": normal(n, 12, h, w)})
    device.check(graph(inputs, [call]), *sets, constants={"w": normal(4, 1, 3, 2), "b": normal(4)})


@uncompiled
def test_einsum(device):
    equations = {
        "bij,bjk->bki": "a, b",
        "...ij,...jk": "a, b",
        "bij, jk, bkl -> il": "a, m, b",
        "bij,bjk->": "a, b",
        "bij,bij->b": "a, a",
        "ii,...ji->...j": "m, a",
        "bij,kl->lbik": "a, m",
        "Zja": "a",
        "bij,bjk->bik": "a, one",
    }
    calls = [f'Einsum<equation = "{e}">({inputs})' for e, inputs in equations.items()]
    model = graph("float[B, I, J] a, float[B, J, K] b, float[J, J] m, float[1, J, 2] one", calls)
    sets = [
        {"a": normal(b, i, j), "b": normal(b, j, 3), "m": normal(j, j), "one": normal(1, j, 2)}
        for b, i, j in [(2, 4, 5), (3, 1, 2)]
    ]
    expected = [
        [np.einsum(e, *(s[name] for name in inputs.split(", "))) for e, inputs in equations.items()]
        for s in sets
    ]
    device.check(model, *sets, expected=expected)


@on_the_cpu
def test_norms_and_pools(device):
    constants = {"gain": normal(2), "shift": normal(2), "size": [6, 5]}
    calls = [
        "InstanceNormalization(x, gain, shift)",
        "GroupNormalization<num_groups = 1>(x, gain, shift)",
        "MeanVarianceNormalization(x)",
        "LpNormalization<axis = 2, p = 1>(x)",
        "LRN<size = 3, alpha = 0.3>(x)",
        "LpPool<kernel_shape = [3, 2], p = 3, pads = [1, 0, 1, 1], strides = [2, 1]>(x)",
        "GlobalLpPool(x)",
        "CenterCropPad<axes = [2, 3]>(x, size)",
        "Trilu<upper = 0>(x)",
    ]
    device.check(graph(IMAGE, calls), *IMAGES, constants=constants)


@uncompiled
def test_col2im_sums_overlaps(device):
    constants = {"image": [7, 6], "block": [3, 2]}
    calls = [
        "Col2Im<strides = [2, 1], pads = [1, 0, 1, 0]>(x, image, block)",
        "Col2Im<strides = [2, 1], dilations = [2, 2], pads = [2, 1, 2, 0]>(x, image, block)",
    ]
    sets = [{"x": normal(1, 6, 20)}, {"x": normal(2, 18, 20)}]
    device.check(graph("float[N, C, 20] x", calls), *sets, constants=constants)


@uncompiled
def test_log_cum_sum_exp_over_a_wide_range(device):
    sets = [{"x": np.sort(normal(2, n) * 3000)} for n in (1, 9, 600)]
    expected = [[np.logaddexp.accumulate(s["x"], axis=1)] for s in sets]
    model = '<ir_version: 13, opset_import: ["" : 29]>' + graph(
        "float[2, N] x", ["LogCumSumExp<axis = 1>(x)"]
    )
    device.check(model, *sets, expected=expected)


@uncompiled
def test_dropout_in_training(device):
    model = (
        "g (float[N] x, bool on) => (float[N] y, bool[N] kept) { y, kept = Dropout(x, ratio, on) }"
    )
    x = normal(10000)
    got = device.run(model, {"x": x, "on": np.array(True)}, constants=floats(ratio=0.2))
    assert 0.77 < got["kept"].mean() < 0.83
    np.testing.assert_allclose(got["y"], np.where(got["kept"], x / 0.8, 0), rtol=1e-6)


@pytest.mark.parametrize(
    "call, complaint",
    [
        ("Pad(x, pair)", "Pad has 2 pads for 4 axes"),
        ('Pad<mode = "mirror">(x, pair)', "not one of: constant, reflect, edge, wrap"),
        ("Resize(x)", "either scales or sizes"),
        ("Resize(x, , , pair)", "2 entries for 4 axes"),
        ("DepthToSpace<blocksize = 2>(x)", "to be a multiple of 4"),
        ("GridSample(x, x)", "needs 2 coordinates"),
        ('Einsum<equation = "ab,bc">(x, x)', "does not fit its inputs' ranks"),
        ('Einsum<equation = "abcd,">(x)', "more terms than"),
        ('Einsum<equation = "abcd">(x, x)', "fewer terms than"),
        ('Einsum<equation = "abcd->e">(x)', "in no input"),
        ('Einsum<equation = "abcc">(x)', "does not fit dimension 3"),
        ("BitCast<to = 7>(x)", "cannot read float32 as int64"),
    ],
)
def test_a_faulty_node_is_explained(reference, call, complaint):
    model = as_model(graph("float[1, 2, 5, 7] x", [call]), constants={"pair": [1, 1]})
    assert complaint in reference.tenon("run", reference.save(model), status=2).stderr


def test_extreme_along_an_outer_axis(device):
    """The search holds the reduce that finds the extreme, and the two number their axes alike."""
    model = "g (float[N, M, 40] x) => (int64[M, 40] y) { y = ArgMin<keepdims = 0>(x) }"
    device.check(model, {"x": normal(7, 3, 40)}, {"x": normal(2, 5, 40)})


def test_product_with_weights_that_are_all_alike(device):
    model = graph("float[N, 3] x", ["MatMul(x, ones)"])
    device.check(model, {"x": normal(5, 3)}, constants={"ones": np.ones((3, 2), np.float32)})


def test_concat_skips_pytorchs_empty_placeholder(reference):
    model = graph(IMAGE, ["Concat<axis = 2>(nothing, x, x)"])
    expected = [[np.concatenate([image["x"]] * 2, 2)] for image in IMAGES]
    reference.check(model, *IMAGES, constants=floats(nothing=[]), expected=expected)


def test_old_group_normalization_has_a_gain_for_each_group(reference):
    model = graph(IMAGE, ["GroupNormalization<num_groups = 1>(x, gain, shift)"])
    centred = [i["x"] - i["x"].mean((1, 2, 3), keepdims=True) for i in IMAGES]
    expected = [[3 * x / np.sqrt(x.var((1, 2, 3), keepdims=True) + 1e-5) + 1] for x in centred]
    constants = floats(gain=[3], shift=[1])
    reference.check(model, *IMAGES, opset=18, constants=constants, expected=expected)


def test_a_newer_opset_builds_with_a_warning(reference):
    model = '<ir_version: 10, opset_import: ["" : 99]>' + graph(IMAGE, ["Neg(x)"])
    path = reference.save(model)
    assert "warning: the model's opset is 99" in reference.tenon("run", path).stderr


@on_the_cpu
def test_sampling_many_channels(device):
    """These store their images with the channels last."""
    calls = [
        "GridSample(x, grid)",
        "RoiAlign<output_height = 2, output_width = 3>(x, boxes, images)",
        "DeformConv<group = 2, offset_group = 4>(x, w, offsets)",
    ]
    inputs = "float[N, 24, 5, 6] x, float[N, 3, 2, 2] grid, float[N, 16, 4, 6] offsets"
    sets = [
        {"x": normal(n, 24, 5, 6), "grid": normal(n, 3, 2, 2), "offsets": normal(n, 16, 4, 6)}
        for n in (1, 3)
    ]
    constants = floats(boxes=[[0, 1, 5, 4], [2, 2, 9, 3]]) | {"images": [0, 0]}
    device.check(graph(inputs, calls), *sets, constants=constants | {"w": normal(4, 12, 2, 1)})


@pytest.mark.parametrize("name", ["Sin", "Cos", "Log", "Log1p", "Expm1"])
def test_float32_function_over_its_whole_range(cpu, name):
    x = np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32)
    model = '<ir_version: 13, opset_import: ["" : 29]>' + graph("float[N] x", [f"{name}(x)"])
    with np.errstate(all="ignore"):
        y = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float32)
    cpu.check(model, {"x": x}, expected=[[y]], rtol=2**-21, atol=2**-148)


def test_a_model_that_only_an_empty_input_fits_builds(reference):
    model = graph("float[N, K] x", ["MatMul(x, w)"])
    reference.check(model, {"x": normal(2, 0)}, constants={"w": normal(0, 3)})


def test_symmetric_resize_keeps_a_tie(reference):
    options = 'coordinate_transformation_mode = "half_pixel_symmetric", nearest_mode = "ceil"'
    model = graph("float[5] x", [f"Resize<{options}>(x, , scales)"])
    reference.check(model, {"x": normal(5)}, constants=floats(scales=[2.5]))
