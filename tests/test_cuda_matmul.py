"""The cuda back end's matmul and convolution templates at awkward sizes."""

import math
import re

import numpy as np
import pytest

from support.exact import TYPES, convolve, integers, wide
from support.plans import checked_steps
from support.tilings import rows_for, run_tiling, runs_on_hopper

# Each has an epilogue, as ONNX nodes from `sum` and `other` and in NumPy.
PLAIN = ("y = Identity(sum)", lambda total, other: total)
RESIDUAL = ("z = Add(sum, other) y = Relu(z)", lambda total, other: np.maximum(total + other, 0))
GELU = (
    "y = Gelu(sum)",
    lambda total, other: total * (1 + np.vectorize(math.erf)(total / math.sqrt(2))) / 2,
)
ROW_SCALED = (
    "first = Slice(other, zero, one, one) y = Mul(sum, first)",
    lambda total, other: total * other[:, :1],
)

LINEARS = [
    ("mma 128x128", 150, 136, 200, RESIDUAL, "float16"),
    ("mma 16x64", 1, 77, 8, GELU, "float16"),
    ("mma 64x32", 67, 50, 456, ROW_SCALED, "bfloat16"),
    ("mma 32x32 stages 4 split 4", 33, 26, 584, RESIDUAL, "float16"),
    ("mma 32x32 stages 4 split 4", 33, 27, 584, ROW_SCALED, "float16"),
    ("128x128 teams 2x1", 650, 264, 136, GELU, "float16"),
    ("128x96 teams 2x2", 650, 200, 72, RESIDUAL, "bfloat16"),
    ("192x192 teams 1x3 stages 3 share a 2", 400, 520, 264, RESIDUAL, "float16"),
    ("64x64 teams 2x1 stages 8 share b 2", 300, 136, 584, ROW_SCALED, "float16"),
    ("128x64 teams 1x2", 300, 77, 64, RESIDUAL, "float16"),
    ("128x128 teams 2x1 stages 6", 650, 259, 72, GELU, "float16"),
    ("256x96 teams 1x2", 300, 198, 136, ROW_SCALED, "bfloat16"),
    ("prompt 64x32", 70, 40, 49, RESIDUAL, "float16"),
    ("prompt 64x24", 70, 41, 200, GELU, "float16"),
    ("prompt 64x40 stages 2 split 8", 49, 34, 712, RESIDUAL, "bfloat16"),
    ("prompt 64x16 stages 4 split 2", 50, 40, 392, RESIDUAL, "float16"),
    ("prompt 64x64 stages 10/4", 65, 72, 600, PLAIN, "float16"),
    ("prompt 128x64 stages 4", 130, 64, 1160, ROW_SCALED, "float16"),
]


@pytest.mark.parametrize(
    ("label", "m", "n", "k", "epilogue", "kind"),
    LINEARS,
    ids=[f"{c[0]}, {c[2]} columns" for c in LINEARS],
)
def test_linear(cuda, label, m, n, k, epilogue, kind):
    m = rows_for(cuda, label, m)
    nodes, finish = epilogue
    model = f"""g ({kind}[{m}, {k}] x, {kind}[{m}, {n}] other) => ({kind}[{m}, {n}] y) {{
        product = MatMul(x, w) sum = Add(product, bias) {nodes} }}"""
    x, other = integers(m, k, kind=kind), integers(m, n, kind=kind)
    w, bias = integers(k, n, kind=kind), integers(n, kind=kind)
    constants = {"w": w, "bias": bias, "zero": np.array([0]), "one": np.array([1])}
    (y,) = run_tiling(cuda, label, model, [{"x": x, "other": other}], constants)
    expected = finish(wide(x) @ wide(w) + wide(bias), wide(other))
    tolerance = {"rtol": 1e-3, "atol": 1e-6} if epilogue is GELU else {"rtol": 0}
    np.testing.assert_allclose(y, expected, **tolerance)


@pytest.mark.parametrize("label", ["mma 32x64", "mma 64x64", "persistent", "prompt"])
def test_any_number_of_rows(cuda, label):
    model = "g (float16[M, 264] x) => (float16[M, 72] y) { y = MatMul(x, w) }"
    w, data_sets = integers(264, 72), [{"x": integers(m, 264)} for m in (0, 1, 197, 700)]
    for y, inputs in zip(
        run_tiling(cuda, label, model, data_sets, {"w": w}), data_sets, strict=True
    ):
        np.testing.assert_array_equal(y, wide(inputs["x"]) @ wide(w))


@pytest.mark.parametrize("label", ["mma 64x64", "persistent"])
def test_any_number_of_columns_in_float32(cuda, label):
    model = """g (float16[2, 70, 40] a, float16[2, N, 40] b) => (float[2, 70, N] y) {
        right = Transpose<perm = [0, 2, 1]>(b)
        product = MatMul(a, right)
        y = Cast<to = 1>(product) }"""
    data_sets = [{"a": integers(2, 70, 40), "b": integers(2, n, 40)} for n in (1, 64, 301)]
    for y, inputs in zip(run_tiling(cuda, label, model, data_sets, {}), data_sets, strict=True):
        np.testing.assert_array_equal(y, wide(inputs["a"]) @ wide(inputs["b"]).transpose(0, 2, 1))


@pytest.mark.parametrize("b_order", [[0, 2, 3, 1], [0, 2, 1, 3]], ids=["k-major", "n-major"])
@pytest.mark.parametrize("label", ["mma 64x128", "persistent 128x128", "prompt 64x64"])
def test_heads_read_in_place(cuda, label, b_order):
    """A head's offset is no affine function of the batch."""
    a, b = integers(2, 70, 3, 40), integers(2, *((136, 3, 40) if b_order[3] == 1 else (40, 3, 136)))
    model = f"""g (float16{list(a.shape)} a, float16{list(b.shape)} b) => (float16[2, 3, 70, 136] y)
    {{ left = Transpose<perm = [0, 2, 1, 3]>(a)
       right = Transpose<perm = {b_order}>(b)
       y = MatMul(left, right) }}"""
    (y,) = run_tiling(cuda, label, model, [{"a": a, "b": b}], {})
    np.testing.assert_array_equal(y, wide(a).transpose(0, 2, 1, 3) @ wide(b).transpose(b_order))


@pytest.mark.parametrize("depth", [40, 200, 197])
@pytest.mark.parametrize(
    "label", ["mma 64x128", "mma 256x64", "192x64 teams 1x3", "stages 6 share a 2", "prompt 128x64"]
)
def test_a_transposed_left_side_is_read_in_place(cuda, label, depth):
    """With the right side transposed too, the depth need be no whole chunks."""
    a, b = integers(2, depth, 3, 280), integers(2, depth, 3, 264)
    order = [0, 2, 3, 1] if depth == 200 else [0, 2, 1, 3]
    b = b.transpose(0, 3, 2, 1).copy() if depth == 200 else b
    model = f"""g (float16{list(a.shape)} a, float16{list(b.shape)} b) => (y) {{
        left = Transpose<perm = [0, 2, 3, 1]>(a) right = Transpose<perm = {order}>(b)
        y = MatMul(left, right) }}"""
    (y,) = run_tiling(cuda, label, model, [{"a": a, "b": b}], {})
    np.testing.assert_array_equal(y, wide(a).transpose(0, 2, 3, 1) @ wide(b).transpose(order))
    assert " map " not in cuda.inspect(model, env={"TENON_CUDA_TUNE": "0"})


def test_a_right_side_that_is_copied_anyway_gets_aligned_rows(cuda):
    model = """g (float[2, S, 64] a, float[2, S, 64] b) => (y) {
        turned = Transpose<perm = [0, 2, 1]>(b) codes = QuantizeLinear(turned, step, zero)
        right = DequantizeLinear(codes, step, zero) y = MatMul(a, right) }"""
    inputs = {name: integers(2, 45, 64, kind="float") for name in "ab"}
    constants = {"step": np.float32(0.5), "zero": np.uint16(1000)}
    assert re.search(r" by (wg)?mma ", checked_steps(cuda, model, constants, inputs)[-1].text)


WHOLE_GPU = {"TENON_TWIN_MULTIPROCESSORS": "132", "TENON_CUDA_TUNE": "0"}


@pytest.mark.parametrize(("kind", "half"), [("float16", 8000), ("float", 6250)])
def test_a_deep_product_is_summed_in_slabs(cuda, kind, half):
    """The first half alone is beyond float16, and the second takes that back."""
    model = f"""g ({kind}[2, {2 * half}, 24] a, {kind}[2, {2 * half}, 16] b) => (y) {{
        left = Transpose<perm = [0, 2, 1]>(a) y = MatMul(left, b) }}"""
    a, b = (integers(2, 2 * half, n).astype(TYPES[kind]) for n in (24, 16))
    a[..., 0], b[:, :half, 0], b[:, half:, 0] = 256, 256, -256
    a[:, half:, 1:], b[:, half:, 1:] = a[:, :half, 1:], -b[:, :half, 1:]
    a[:, 7, 1:] = 0
    options = {"flags": ["--precision=fp16"], "env": WHOLE_GPU}
    y = cuda.run(model, {"a": a, "b": b}, **options)["y"]
    np.testing.assert_array_equal(y, wide(a).transpose(0, 2, 1) @ wide(b))
    assert "matmul    float32" in cuda.inspect(model, **options)


def test_a_deep_product_that_may_have_many_results_is_one_step(cuda):
    model = """g (float16[M, 16384] a, float16[N, 16384] b) => (y) { y = Gemm<transB = 1>(a, b) }"""
    assert "; 1 in each run" in cuda.inspect(model, env=WHOLE_GPU)


# Channels, window, strides, dilations and pads.
WINDOWS = {
    "same": (72, (3, 3), [1, 1], [1, 1], [1, 1, 1, 1]),
    "lopsided": (16, (2, 3), [3, 2], [2, 3], [0, 4, 3, 1]),
    "few channels": (3, (5, 7), [2, 2], [1, 1], [2, 3, 2, 3]),
    "unpadded": (24, (3, 4), [1, 3], [1, 1], [0, 0, 0, 0]),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("label", ["mma 64x32", "128x32 teams 1x2 stages 8 share a 2", "prompt"])
def test_convolution(cuda, label, window):
    channels, size, strides, dilations, pads = WINDOWS[window]
    x, w, bias = integers(3, channels, 13, 18), integers(40, channels, *size), integers(40)
    model = f"""g (float16[N, {channels}, 13, 18] x) => (float16[N, 40, H, W] y) {{
        sum = Conv<strides = {strides}, dilations = {dilations}, pads = {pads}>(x, w, bias)
        y = Relu(sum) }}"""
    (y,) = run_tiling(cuda, label, model, [{"x": x}], {"w": w, "bias": bias})
    expected = convolve(x, w, strides, dilations, pads) + wide(bias)[:, None, None]
    np.testing.assert_array_equal(y, np.maximum(expected, 0))


# The tiling, and the groups with the channels and the filters of each.
GROUPED = [
    ("mma 64x32", 3, 24, 32),
    ("mma 64x64", 32, 4, 4),
    ("mma 128x32", 7, 24, 24),
    ("mma 32x32", 3, 40, 70),
    ("mma 64x64", 2, 8, 37),
    ("split 2", 3, 56, 56),
    ("mma 64x64", 10, 12, 12),
    ("128x32 teams 1x2 stages 8 share a 2", 2, 128, 64),
    ("prompt 64x48", 3, 48, 48),
]


@pytest.mark.parametrize(("label", "groups", "channels", "filters"), GROUPED)
def test_convolution_in_groups(cuda, label, groups, channels, filters):
    x, w = integers(2, groups * channels, 7, 10), integers(groups * filters, channels, 2, 3)
    model = f"""g (float16{list(x.shape)} x) => (float16[2, {len(w)}, 7, 5] y) {{
        y = Conv<group = {groups}, strides = [1, 2], pads = [1, 1, 0, 1]>(x, w) }}"""
    (y,) = run_tiling(cuda, label, model, [{"x": x}], {"w": w})
    np.testing.assert_array_equal(y, convolve(x, w, [1, 2], [1, 1], [1, 1, 0, 1]))


def test_a_long_window(cuda):
    x, w = integers(1, 32, 1, 70), integers(32, 16, 1, 128)
    model = """g (float16[1, 32, 1, 70] x) => (float16[1, 32, 1, 71] y) {
        y = Conv<group = 2, pads = [0, 64, 0, 64]>(x, w) }"""
    (y,) = run_tiling(cuda, "prompt", model, [{"x": x}], {"w": w})
    np.testing.assert_array_equal(y, convolve(x, w, [1, 1], [1, 1], [0, 64, 0, 64]))


@pytest.mark.parametrize("label", ["mma", "prompt"])
def test_convolution_of_any_image(cuda, label):
    model = """g (float16[1, 8, H, W] x) => (float16[1, 16, P, Q] y) {
        y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) }"""
    w, data_sets = integers(16, 8, 3, 3), [{"x": integers(1, 8, *s)} for s in ((2, 3), (21, 30))]
    for y, inputs in zip(
        run_tiling(cuda, label, model, data_sets, {"w": w}), data_sets, strict=True
    ):
        np.testing.assert_array_equal(y, convolve(inputs["x"], w, [2, 2], [1, 1], [1, 1, 1, 1]))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("label", ["share", "split"])
def test_a_cluster_ends_safely_while_it_prefetches_large_weights(device, label):
    """That traffic delays what a block sends to its neighbour, which must still be there."""
    depth, width = 2048, 32000 if label == "share" else 4096
    pattern = np.random.default_rng(0).integers(-1, 2, 99991).astype(np.float16)
    w, x = np.resize(pattern, (depth, width)), pattern[None, :depth]
    model = f"""g (float16[1, {depth}] x) => (float[1, {width}] y) {{
        sums = MatMul(x, w)
        y = Cast<to = 1>(sums) }}"""
    env = {"TENON_CUDA_ONLY": label, "TENON_CUDA_TILINGS": "24", "TENON_CUDA_TUNE": "1"}
    path = device.save(model, constants={"w": w})
    if not runs_on_hopper(device):
        pytest.skip("this GPU has no clusters")
    assert label in device.inspect(path, env=env)
    found = device.run(path, {"x": x}, env=env)["y"]
    np.testing.assert_array_equal(found, wide(x) @ wide(w))


# Channels, filters, the window, its strides and dilations, and the pads.
HALOS = [
    ("16x8 pixels by 32", 16, 24, (3, 3), [1, 1], [1, 1], [1, 1, 1, 1], "float16"),
    ("16x8 pixels by 48", 24, 48, (3, 3), [1, 1], [2, 1], [0, 1, 3, 1], "bfloat16"),
    ("16x8 pixels by 64", 48, 64, (3, 3), [2, 2], [1, 1], [1, 1, 1, 1], "float16"),
    ("8x8 pixels by 80", 72, 150, (1, 3), [1, 1], [1, 2], [0, 4, 0, 0], "float16"),
    ("8x8 pixels by 8", 128, 3, (3, 1), [1, 1], [1, 1], [1, 0, 1, 0], "float16"),
    ("8x8 pixels by 16", 80, 10, (2, 4), [1, 3], [1, 2], [0, 2, 0, 5], "float16"),
    ("1x128 pixels by 16", 32, 16, (1, 7), [1, 1], [1, 5], [0, 15, 0, 15], "float16"),
    ("1x64 pixels by 32", 8, 32, (3, 3), [2, 2], [1, 2], [0, 0, 0, 0], "float16"),
]


@pytest.mark.parametrize("case", HALOS, ids=[case[0] for case in HALOS])
def test_few_channels_are_fetched_once(cuda, case):
    """Tiles overhang the image, and each team takes several."""
    label, channels, filters, window, strides, dilations, pads, kind = case
    model = f"""g ({kind}[N, {channels}, H, W] x, {kind}[N, {filters}, A, B] other)
        => ({kind}[N, {filters}, A, B] y) {{
        sum = Conv<strides = {strides}, dilations = {dilations}, pads = {pads}>(x, w, bias)
        {RESIDUAL[0]} }}"""
    w, bias = integers(filters, channels, *window, kind=kind), integers(filters, kind=kind)
    data_sets, expected = [], []
    for images, height, width in (3 if cuda.name == "twin" else 99, 19, 42), (1, 3, 131):
        x = integers(images, channels, height, width, kind=kind)
        total = convolve(x, w, strides, dilations, pads) + wide(bias)[:, None, None]
        data_sets.append({"x": x, "other": integers(*total.shape, kind=kind)})
        expected.append(RESIDUAL[1](total, wide(data_sets[-1]["other"])).astype(x.dtype))
    results = run_tiling(cuda, f"halo {label}", model, data_sets, {"w": w, "bias": bias})
    for y, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(y, wide(right))


def test_a_stride_that_no_tensor_map_has(cuda):
    model = """g (float16[1, 8, 1, W] x) => (float16[1, 16, 1, X] y) {
        y = Conv<strides = [1, 16]>(x, w) }"""
    x, w = integers(1, 8, 1, 700), integers(16, 8, 1, 32)
    env = {"TENON_CUDA_ONLY": "halo", "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    y = cuda.run(cuda.save(model, constants={"w": w}), {"x": x}, env=env)["y"]
    np.testing.assert_array_equal(y, convolve(x, w, [1, 16], [1, 1], [0, 0, 0, 0]))


@pytest.mark.parametrize(("height", "width"), [(0, 5), (5, 0)])
def test_an_empty_image_is_all_padding(cuda, height, width):
    model = """g (float16[2, 16, H, W] x) => (float16[2, 8, A, B] y) {
        y = Conv<pads = [2, 2, 2, 2]>(x, w, bias) }"""
    constants = {"w": integers(8, 16, 3, 3), "bias": integers(8)}
    env = {"TENON_CUDA_ONLY": "wgmma", "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    inputs = {"x": integers(2, 16, height, width)}
    y = cuda.run(cuda.save(model, constants=constants), inputs, env=env)["y"]
    expected = np.broadcast_to(constants["bias"][:, None, None], (2, 8, height + 2, width + 2))
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gelu(x)",
        "p = Mul(x, curve) y = Mul(p, half)",
        "p = Mul(half, curve) y = Mul(x, p)",
        "p = Mul(half, x) y = Mul(curve, p)",
    ],
)
def test_gelu_in_each_exporters_order(cuda, nodes):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    model = f"""g (float16[{x.size}] narrow) => (float16[{x.size}] result) {{
        x = Cast<to = 1>(narrow)
        scaled = Div(x, root) erf = Erf(scaled) curve = Add(erf, one)
        {nodes}
        result = Cast<to = 10>(y) }}"""
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    y = cuda.run(model, {"narrow": x}, constants=constants, flags=["--precision=fp16"])["result"]
    with np.errstate(invalid="ignore"):
        expected = GELU[1](wide(x), None)
    np.testing.assert_allclose(wide(y), expected, rtol=1e-3, atol=2e-6)
