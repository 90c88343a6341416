"""Float32 on tensor cores: strictly, in three products, and rounded to tf32."""

import re

import numpy as np
import pytest

from support import attention
from support.exact import convolve, wide
from support.tilings import rows_for, run_tiling

RANDOM = np.random.default_rng(0)
FLAGS = {"3xtf32": [], "tf32": ["--precision=tf32"]}
# Of an error, over the root of the sum of the terms' squares. Plain float32 sums of a few hundred
# terms come to more than that.
STRICT = 2e-6


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def as_read(x, mode):
    """An operand as tensor cores should take it. There are no ties, which GPUs round unalike."""
    if mode == "3xtf32":
        return wide(x)
    x.view(np.uint32)[...] |= 1
    return wide(((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32))


def run(cuda, label, mode, model, inputs, constants):
    (y,) = run_tiling(cuda, label, model, [inputs], constants, FLAGS[mode])
    return y


def assert_sums(y, expected, depth, mode):
    # In tf32 the whole sum is a tensor core's, which rounds it toward zero at each step.
    bound = STRICT if mode == "3xtf32" else STRICT + depth * 6e-8
    np.testing.assert_allclose(y, expected, rtol=0, atol=bound * np.sqrt(depth))


BOTH = [
    ("mma 64x32", 67, 50, 228),
    ("mma 128x128", 150, 136, 100),
    ("mma 32x32 stages 4 split 4", 33, 27, 292),
    ("128x128 teams 1x2", 400, 264, 136),
    ("128x64 teams 1x2", 300, 77, 8),
    ("256x64 teams 1x2", 600, 132, 70),
    ("192x96 teams 1x3", 400, 200, 200),
    ("prompt 64x32", 70, 40, 49),
    ("prompt 64x24", 70, 41, 1000),
    ("prompt 64x16 stages 4 split 2", 50, 40, 196),
    ("prompt 128x64", 130, 64, 580),
]
LINEARS = [(mode, *case) for case in BOTH for mode in FLAGS] + [
    ("3xtf32", "128x64 teams 1x2 stages 6 share b 2", 400, 136, 300),
    ("3xtf32", "128x64 teams 1x2 stages 6 share a 2", 400, 200, 300),
    ("tf32", "64x64 teams 2x1 stages 8 share b 2", 300, 136, 292),
    ("tf32", "128x64 teams 2x2", 650, 200, 36),
]


@pytest.mark.parametrize(("mode", "label", "m", "n", "k"), LINEARS)
def test_linear(cuda, mode, label, m, n, k):
    m = rows_for(cuda, label, m)
    model = f"""g (float[{m}, {k}] x, float[{m}, {n}] other) => (float[{m}, {n}] y) {{
        product = MatMul(x, w) sum = Add(product, bias) z = Add(sum, other) y = Relu(z) }}"""
    x, other, w, bias = floats(m, k), floats(m, n), floats(k, n), floats(n)
    expected = np.maximum(as_read(x, mode) @ as_read(w, mode) + bias + other, 0)
    y = run(cuda, label, mode, model, {"x": x, "other": other}, {"w": w, "bias": bias})
    assert_sums(y, expected, k, mode)


@pytest.mark.parametrize("mode", FLAGS)
def test_the_forms_for_an_a100_round_alike(cuda, mode):
    model = "g (float[67, 228] x) => (float[67, 50] y) { y = MatMul(x, w) }"
    x, w = floats(67, 228), floats(228, 50)
    expected = as_read(x, mode) @ as_read(w, mode)
    (y,) = run_tiling(cuda, "mma", model, [{"x": x}], {"w": w}, [*FLAGS[mode], "--arch=sm_80"])
    assert_sums(y, expected, 228, mode)


FORMS = ["mma 64x32", "persistent 128x32 teams 1x2", "prompt 64x32"]


@pytest.mark.parametrize("label", FORMS)
def test_a_long_sum_of_positive_terms_does_not_drift(cuda, label):
    model = "g (float[8, 8192] x) => (float[8, 8] y) { y = MatMul(x, w) }"
    x, w = abs(floats(8, 8192)), abs(floats(8192, 8))
    y = run(cuda, label, "3xtf32", model, {"x": x}, {"w": w})
    in_turn = np.cumsum(x[:, :, None] * w, 1)[:, -1]
    errors, plain_errors = (sums / (wide(x) @ wide(w)) - 1 for sums in (y, in_turn))
    assert abs(errors.mean()) < 4e-7 and abs(errors).max() < abs(plain_errors).max()


@pytest.mark.parametrize("mode", FLAGS)
@pytest.mark.parametrize("label", FORMS)
def test_infinities_and_the_ends_of_the_range(cuda, label, mode):
    model = "g (float[40, 72] x) => (float[40, 16] y) { y = MatMul(x, w) }"
    x, w = floats(40, 72), floats(72, 16) / 8
    w[5, :4] = 0, 0.5, -0.25, 0
    x[:4, 5] = np.inf, -np.inf, np.nan, 3e38
    x[4] *= 1e-30
    x[5] = 0
    if mode == "3xtf32":
        x[6, 5] = np.finfo(np.float32).min
    y = run(cuda, label, mode, model, {"x": x}, {"w": w})
    with np.errstate(invalid="ignore"):
        expected = (wide(x)[:, :, None] * wide(w)).sum(1)
    np.testing.assert_array_equal(y[[0, 1, 2, 5]], expected[[0, 1, 2, 5]])
    for row, tolerance in (3, STRICT), (4, STRICT), (6, 1e-3):
        tolerance = (tolerance if mode == "3xtf32" else 1e-3) * abs(expected[row]).max()
        np.testing.assert_allclose(y[row], expected[row], rtol=0, atol=tolerance)


def test_strict_products_of_two_activations_keep_off_tensor_cores(cuda):
    model = """g (float[64, 64] a, float[64, 64] b) => (float[64, 64] y) {
        y = Gemm<transB = 1>(a, b) }"""
    env = {"TENON_CUDA_ONLY": "tf32", "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    assert "3xtf32" not in cuda.inspect(model, env=env)
    assert re.search("mma.* tf32", cuda.inspect(model, flags=FLAGS["tf32"], env=env))


def test_gpus_whose_tensor_cores_gain_nothing_do_without(cuda):
    model = "g (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, w) }"
    env = {"TENON_CUDA_ONLY": "tf32", "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    for arch, tiled in ("sm_80", True), ("sm_86", False):
        plan = cuda.inspect(model, constants={"w": floats(64, 64)}, flags=["--arch", arch], env=env)
        assert ("3xtf32" in plan) == tiled


def test_a_setting_keeps_float32_off_tensor_cores(cuda):
    model = """g (float[2, 64, 32] x) => (float[2, 64, 32] y) { q = MatMul(x, w)
        k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, x) }"""
    env = {"TENON_CUDA_ONLY": "tf32", "TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    for setting, count in ("1", 2), ("0", 0):
        env["TENON_CUDA_3XTF32"] = setting
        assert (
            cuda.inspect(model, constants={"w": floats(32, 32)}, env=env).count("3xtf32") == count
        )


def test_an_infinity_stays_in_its_group(cuda):
    model = "g (float[1, 64, 9, 9] x) => (float[1, 64, 7, 7] y) { y = Conv<group = 8>(x, w) }"
    x, w = floats(1, 64, 9, 9), floats(64, 8, 3, 3)
    x[0, 11, 4, 4] = np.inf
    y = run(cuda, "mma", "3xtf32", model, {"x": x}, {"w": w})
    assert np.isinf(y).sum() == 8 * 9 and not np.isnan(y).any()


def test_tf32_leaves_quotients_exact_and_only_a_gelu_rough(cuda, tmp_path):
    model = """g (float[4096] x) => (float[4096] y) { d = Div(x, size) y = Floor(d) }"""
    x = np.arange(4096, dtype=np.float32)
    cuda.check(
        model,
        {"x": x},
        constants={"size": np.float32(41)},
        expected=[[x // 41]],
        rtol=0,
        atol=0,
        flags=FLAGS["tf32"],
    )
    constants = {"root": np.float32(2**0.5), "one": np.float32(1)}
    for nodes, rough in [
        ("y = Erf(x)", False),
        ("y = Gelu(x)", True),
        ("d = Div(x, root) e = Erf(d) s = Add(e, one) y = Mul(x, s)", True),
    ]:
        folder = tmp_path / f"source{len(nodes)}"
        folder.mkdir()
        env = {"TENON_DUMP": str(folder), "TENON_CACHE": ""}
        model = f"g (float[4096] x) => (float[4096] y) {{ {nodes} }}"
        cuda.check(
            model,
            {"x": x / 500 - 4},
            constants=constants,
            rtol=0,
            atol=1e-5,
            flags=FLAGS["tf32"],
            env=env,
        )
        assert any("tn_rough" in path.read_text() for path in folder.iterdir()) == rough


# Channels, groups, window, strides, dilations and pads.
WINDOWS = {
    "same": (72, 1, (3, 3), [1, 1], [1, 1], [1, 1, 1, 1]),
    "few channels": (3, 1, (5, 7), [2, 2], [1, 1], [2, 3, 2, 3]),
    "unpadded": (24, 1, (3, 4), [1, 3], [2, 1], [0, 0, 0, 0]),
    "groups": (64, 2, (2, 3), [1, 2], [1, 1], [1, 1, 0, 1]),
    "volume": (40, 1, (2, 2, 3), [1, 2, 1], [1, 1, 1], [1, 0, 1, 0, 1, 1]),
}


def check_convolution(cuda, label, mode, window, images=3):
    channels, groups, size, strides, dilations, pads = WINDOWS[window]
    x = floats(images, channels, *(4, 13, 18)[-len(size) :])
    w = floats(128 if groups > 1 else 40, channels // groups, *size)
    model = f"""g (float{list(x.shape)} x) => (y) {{
        y = Conv<group = {groups}, strides = {strides}, dilations = {dilations},
            pads = {pads}>(x, w) }}"""
    expected = convolve(as_read(x, mode), as_read(w, mode), strides, dilations, pads)
    assert_sums(run(cuda, label, mode, model, {"x": x}, {"w": w}), expected, w[0].size, mode)


@pytest.mark.parametrize("mode", FLAGS)
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("label", FORMS)
def test_convolution(cuda, label, window, mode):
    check_convolution(cuda, label, mode, window)


@pytest.mark.parametrize("window", ["same", "few channels"])
def test_few_channels_are_fetched_once(cuda, window):
    check_convolution(cuda, "halo", "tf32", window, 6 if cuda.name == "twin" else 150)


@pytest.mark.parametrize(
    ("label", "mode", "side"),
    [(label, mode, side) for label in FORMS for mode in FLAGS for side in (1, 3)]
    + [("halo", "tf32", 3)],
)
def test_parts_and_slices_are_read_in_place(cuda, label, mode, side):
    images = 2 if cuda.name == "twin" else 70
    model = f"""g (float[{images}, 11, 12, 96] a, float[{images}, 11, 12, 32] b) => (y) {{
        unused, some = Split<axis = 3>(a, sizes)
        joined = Concat<axis = 3>(b, some)
        image = Transpose<perm = [0, 3, 1, 2]>(joined)
        sums = Conv<pads = {[side // 2] * 4}>(image, w)
        y = Transpose<perm = [0, 2, 3, 1]>(sums) }}"""
    width = 40 if side == 1 else 64
    a, b = floats(images, 11, 12, 96), floats(images, 11, 12, 32)
    w = floats(24, 32 + width, side, side)
    constants = {"w": w, "sizes": np.int64([96 - width, width])}
    image = np.concatenate([as_read(b, mode), as_read(a, mode)[..., -width:]], 3)
    sums = convolve(np.moveaxis(image, 3, 1), as_read(w, mode), [1, 1], [1, 1], [side // 2] * 4)
    y = run(cuda, label, mode, model, {"a": a, "b": b}, constants)
    assert_sums(y, np.moveaxis(sums, 1, 3), w[0].size, mode)
    env = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    assert " map " not in cuda.inspect(model, constants=constants, flags=FLAGS[mode], env=env)


@pytest.mark.parametrize("mode", FLAGS)
@pytest.mark.parametrize("label", [*FORMS, "persistent 128x128 teams 1x2"])
def test_a_gated_unit_is_one_matmul(cuda, label, mode):
    model = """g (float[150, 40] x) => (float[150, 104] y) {
        gate = MatMul(x, w) up = MatMul(x, v) open = Relu(gate) y = Mul(open, up) }"""
    x, w, v = floats(150, 40), floats(40, 104) / 6, floats(40, 104) / 6
    expected = np.maximum(as_read(x, mode) @ as_read(w, mode), 0)
    expected *= as_read(x, mode) @ as_read(v, mode)
    y = run(cuda, label, mode, model, {"x": x}, {"w": w, "v": v})
    np.testing.assert_allclose(y, expected, rtol=0, atol=8 * STRICT)
    env = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    assert " map " not in cuda.inspect(
        model, constants={"w": w, "v": v}, flags=FLAGS[mode], env=env
    )


@pytest.mark.parametrize("kept", ["gate,up,open,y,v", "gate,second,last"])
def test_a_gated_unit_that_is_kept_in_part_keeps_its_range(cuda, kept):
    model = """g (float[N, 40] x) => (float[N, 48] y) {
        [first] gate = MatMul(x, w) [second] up = MatMul(x, v)
        open = Relu(gate) [last] y = Mul(open, up) }"""
    x, w, v = floats(70, 40), floats(40, 48), floats(40, 48) * 1e5
    flags = ["--precision=fp16", f"--keep-fp32={kept}"]
    env = {"TENON_CUDA_TUNE": "0", "TENON_TWIN_ARCH": "90"}
    y = cuda.run(model, {"x": x}, constants={"w": w, "v": v}, flags=flags, env=env)["y"]
    expected = np.maximum(x @ w, 0) * (x @ v)
    assert abs(y - expected).max() < 2e-3 * abs(expected).max()


# ---- Attention ----

KINDS = ["float", "tf32"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("score", [attention.PADDED, attention.CAUSAL, attention.GATHERED])
def test_attention_at_every_length(cuda, score, kind):
    sizes = (2, 37, 70), (2, 1, 1), (3, 130, 33), (2, 3, 300)
    attention.check(cuda, "tf32", score, *sizes, kind=kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("form", "size"),
    [
        ("2x2 warps", (2, 21, 100)),
        ("3x1 warps", (3, 75, 197)),
        ("5x1 warps", (3, 75, 128)),
        ("split", (2, 3, 700)),
    ],
)
def test_tilings_of_attention(cuda, form, size, kind):
    heads = 2 if size[1] < 75 else attention.enough_heads(cuda)
    attention.check(cuda, form, attention.PADDED, size, kind=kind, heads=heads, bind=True)


@pytest.mark.parametrize(("depth", "width"), [(8, 8), (30, 3), (24, 72), (136, 40), (256, 256)])
def test_head_sizes(cuda, depth, width):
    sizes = {"depth": depth, "width": width, "heads": 4, "sharing": 2}
    attention.check(cuda, "3xtf32", attention.SCALED, (2, 35, 67), kind="float", bind=True, **sizes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("form", "score", "size", "depth", "width"),
    [
        ("wgmma 128x64", attention.SCALED, (2, 200, 150), 64, 64),
        ("wgmma 128x32", attention.PADDED, (2, 75, 197), 40, 72),
        ("wgmma 192x32", attention.CAUSAL, (2, 150, 150), 8, 8),
        ("wgmma 64x32", attention.GATHERED, (3, 72, 72), 80, 24),
        ("wgmma 64x32", attention.SCALED, (2, 70, 33), 128, 128),
    ],
)
def test_attention_in_warpgroups(cuda, form, score, size, depth, width, kind):
    sizes = {"depth": depth, "width": width, "heads": attention.enough_heads(cuda)}
    log = attention.check(cuda, form, score, size, kind=kind, bind=True, **sizes)
    assert form in log


def test_attention_in_warpgroups_at_every_length(cuda):
    sizes = (2, 137, 270), (2, 1, 1), (3, 130, 33), (2, 3, 300)
    attention.check(cuda, "wgmma", attention.added(-np.inf), *sizes, kind="float")


def test_hidden_keys_are_passed_over(cuda):
    score, heads = attention.added(attention.LOWEST), attention.enough_heads(cuda)
    log = attention.check(
        cuda, "4x1 warps", score, (4, 200, 333), kind="float", heads=heads, bind=True
    )
    assert "int64[4, 200] = map" in log


@pytest.mark.parametrize("size", [(3, 170, 150), (2, 21, 70)])
def test_relative_positions(cuda, size):
    score = attention.relative("query", "key", depth=24, kind="float")
    log = attention.check(cuda, "3xtf32", score, size, kind="float", depth=24, bind=True)
    assert "a variant of 1 steps" in log


@pytest.mark.parametrize("depth", [128, 136, 256])
def test_relative_positions_of_wide_heads_have_a_kernel(cuda, depth):
    score = attention.relative("query", "key", depth=depth, kind="float")
    model = attention.model_text(score, "float", 3, 1, depth, depth)
    options = {"flags": ["--arch=sm_86"], "env": {"TENON_CUDA_TUNE": "0"}}
    assert "attention mma" in cuda.inspect(model, constants=score.constants, **options)
