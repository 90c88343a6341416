"""Products that read slices, concatenations and tiles where they lie, on exact integers."""

import re

import numpy as np
import pytest

from support.exact import convolve, integers, wide
from support.tilings import RETUNED


def run(cuda, label, model, inputs, constants):
    """The output from the likeliest candidate whose label holds `label`, and the plan's steps."""
    env = {"TENON_CUDA_ONLY": label, "TENON_CUDA_TILINGS": "999", "TENON_CUDA_TUNE": "0"}
    env["TENON_TWIN_ARCH"] = "80" if label.startswith("mma") else "90"
    path = cuda.save(model, opset=22, constants=constants)
    plan = cuda.inspect(path, env=env)
    if label not in plan and cuda.name != "twin" and not label.startswith(("mma", "depthwise")):
        pytest.skip("this GPU does not offer that kernel")
    assert label in plan
    steps = re.findall(r"^ +\d+  ([a-z]+) ", plan, re.MULTILINE)
    return wide(cuda.run(path, inputs, env=env)["y"]), steps


JOINED = """g (KIND[ROWS, 72] a, KIND[ROWS, 160] b, KIND[ROWS, 8] c) => (KIND[ROWS, 40] y) {
    left, right = Split<axis = 1>(b, sizes)
    joined = Concat<axis = 1>(a, right, c, left)
    product = MatMul(joined, w)
    y = Relu(product) }"""


def joined_case(rows, kind="float16"):
    inputs = {
        name: integers(rows, n, kind=kind) for name, n in zip("abc", (72, 160, 8), strict=True)
    }
    constants = {"w": integers(240, 40, kind=kind), "sizes": np.int64([32, 128])}
    a, b, c = map(wide, inputs.values())
    joined = np.concatenate([a, b[:, 32:], c, b[:, :32]], 1)
    return inputs, constants, np.maximum(joined @ wide(constants["w"]), 0)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize("label", ["mma", "persistent", "share a", "prompt", "split 2"])
def test_a_matmul_reads_the_parts_of_a_concatenation(cuda, label, kind):
    inputs, constants, expected = joined_case(333, kind)
    model = JOINED.replace("ROWS", "333").replace("KIND", kind)
    y, steps = run(cuda, label, model, inputs, constants)
    assert steps == ["matmul"]
    np.testing.assert_array_equal(y, expected)


def test_the_tuner_finds_that_parts_agree_with_plain_loops(cuda):
    inputs, constants, expected = joined_case(70)
    model = JOINED.replace("ROWS", "70").replace("KIND", "float16")
    log = cuda.check(
        model,
        inputs,
        constants=constants,
        expected=[[expected.astype("f2")]],
        flags=["--verbose"],
        env=RETUNED,
    ).stderr
    assert " us " in log
    assert "WRONG" not in log


def test_parts_of_any_length(cuda):
    model = """g (float16[N, 64, 16] a, float16[N, 64, 80] b) => (float16[N, 64, 24] y) {
        negated = Neg(a)
        joined = Concat<axis = 2>(b, negated, a)
        y = MatMul(joined, w) }"""
    constants, env = {"w": integers(112, 24)}, {"TENON_CUDA_TUNE": "0"}
    assert "float16[1, 64*N, 112]" not in cuda.inspect(model, constants=constants, env=env)
    data_sets = [{"a": integers(n, 64, 16), "b": integers(n, 64, 80)} for n in (3, 1, 0)]
    cuda.check(model, *data_sets, constants=constants, rtol=0, atol=0, env=env)


def test_a_product_is_a_part_beside_one_that_takes_a_step(cuda):
    model = """g (float16[70, 16] a, float16[70, 8] b) => (float16[70, 24] y) {
        first = MatMul(a, v)
        negated = Neg(b)
        joined = Concat<axis = 1>(first, negated)
        y = MatMul(joined, w) }"""
    constants, env = {"v": integers(16, 32), "w": integers(40, 24)}, {"TENON_CUDA_TUNE": "0"}
    assert "70, 40]" not in cuda.inspect(model, constants=constants, env=env)
    inputs = {"a": integers(70, 16), "b": integers(70, 8)}
    cuda.check(model, inputs, constants=constants, rtol=0, atol=0, env=env)


DENSE = """g (float16[N, SIDES, 96] a, float16[N, SIDES, 96] b) => (float16[N, SIDES, 40] y) {
    left, right = Split<axis = -1>(b, sizes)
    joined = Concat<axis = -1>(right, a, left)
    image = Transpose<perm = FIRST>(joined)
    sum = Conv<pads = PADS>(image, w)
    y = Transpose<perm = LAST>(sum) }"""


def dense_case(sides, window):
    """A convolution of three parts, two of which are slices."""
    rank, pads = len(sides), [side // 2 for side in window] * 2
    words = {"SIDES": str(sides)[1:-1], "PADS": pads, "FIRST": [0, rank + 1, *range(1, rank + 1)]}
    model = DENSE.replace("LAST", str([0, *range(2, rank + 2), 1]))
    for word, text in words.items():
        model = model.replace(word, str(text))
    a, b, w = integers(2, *sides, 96), integers(2, *sides, 96), integers(40, 192, *window)
    joined = np.moveaxis(np.concatenate([b[..., 32:], a, b[..., :32]], -1), -1, 1)
    expected = np.moveaxis(convolve(joined, w, [1] * rank, [1] * rank, pads), 1, -1)
    return model, {"a": a, "b": b}, {"w": w, "sizes": np.int64([32, 64])}, expected


@pytest.mark.parametrize(("sides", "window"), [((9, 11), (3, 3)), ((3, 5, 7), (3, 1, 3))])
@pytest.mark.parametrize("label", ["mma", "persistent", "share b", "prompt", "halo"])
def test_a_convolution_reads_the_parts_of_a_concatenation(cuda, label, sides, window):
    model, inputs, constants, expected = dense_case(sides, window)
    y, steps = run(cuda, label, model, inputs, constants)
    assert [step for step in steps if step != "check"] == ["conv"]
    np.testing.assert_array_equal(y, expected)


def test_the_tuner_finds_that_a_convolution_of_parts_agrees_with_plain_loops(cuda):
    model, inputs, constants, expected = dense_case((9, 11), (3, 3))
    options = {"expected": [[expected.astype("f2")]], "flags": ["-v"], "env": RETUNED}
    log = cuda.check(model.replace("N, ", "2, "), inputs, constants=constants, **options).stderr
    assert " us " in log
    assert "WRONG" not in log


@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize(("second", "products"), [("Relu", 3), ("Abs", 4)])
def test_branches_with_one_activation_are_one_product(cuda, side, second, products):
    pads = [side // 2] * 4
    model = f"""g (float16[2, 9, 11, 16] x) => (float16[2, 9, 11, 8] y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        a = Conv<pads = {pads}>(image, wa, bias) ra = Relu(a) ga = Mul(a, ra)
        b = Conv<pads = {pads}>(image, wb) rb = {second}(b) gb = Mul(b, rb)
        c = Conv<pads = [1, 1, 1, 1]>(ga, wc)
        d = Conv(gb, wd)
        sum = Add(c, d)
        y = Transpose<perm = [0, 2, 3, 1]>(sum) }}"""
    shapes = {"wa": (24, 16, side, side), "wb": (8, 16, side, side), "bias": (24,)}
    shapes |= {"wc": (8, 24, 3, 3), "wd": (8, 8, 1, 1)}
    # Sparse, so that the squares and their sums stay exact in float16.
    constants = {n: integers(*s) * integers(*s) * integers(*s) for n, s in shapes.items()}
    x = integers(2, 9, 11, 16) * integers(2, 9, 11, 16)
    y, steps = run(cuda, "mma", model, {"x": x}, constants)
    assert len(steps) == products

    def conv(x, name):
        return convolve(x, constants[name], [1, 1], [1, 1], [constants[name].shape[2] // 2] * 4)

    a = conv(x.transpose(0, 3, 1, 2), "wa") + wide(constants["bias"])[:, None, None]
    b = conv(x.transpose(0, 3, 1, 2), "wb")
    gb = b * (np.maximum(b, 0) if second == "Relu" else abs(b))
    expected = conv(a * np.maximum(a, 0), "wc") + conv(gb, "wd")
    np.testing.assert_array_equal(y, expected.transpose(0, 2, 3, 1))


# The label, the window's side and the groups.
SLICED = [
    ("mma", 3, 1),
    ("persistent", 3, 1),
    ("prompt", 2, 1),
    ("halo", 3, 1),
    ("cuDNN", 3, 1),
    ("depthwise 1x", 3, 32),
    ("depthwise mma", 5, 32),
]


@pytest.mark.parametrize(("label", "side", "groups"), SLICED, ids=[case[0] for case in SLICED])
def test_a_convolution_reads_a_slice_of_the_channels(cuda, label, side, groups):
    if label == "cuDNN" and cuda.name == "twin":
        pytest.skip("the twin has no libraries")
    images, pads = 2 if cuda.name == "twin" else 40, [1, 0, 1, 0]
    model = f"""g (float16[{images}, 17, 19, 56] x) => (float16[{images}, H, W, 32] y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        before, slice, after = Split<axis = 1>(image, sizes)
        sum = Conv<group = {groups}, pads = {pads}>(slice, w)
        y = Transpose<perm = [0, 2, 3, 1]>(sum) }}"""
    x, w = integers(images, 17, 19, 56), integers(32, 32 // groups, side, side)
    x[..., :8] = x[..., 40:] = np.nan
    y, steps = run(cuda, label, model, {"x": x}, {"w": w, "sizes": np.int64([8, 32, 16])})
    assert steps == ["conv"]
    expected = convolve(x[..., 8:40].transpose(0, 3, 1, 2), w, [1, 1], [1, 1], pads)
    np.testing.assert_array_equal(y, expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("label", ["mma", "prompt"])
@pytest.mark.parametrize("side", [2, 8])
def test_windows_that_tile_the_image_are_not_gathered(cuda, label, side):
    model = f"""g (float16[2, 19, 25, 32] x) => (float16[2, H, W, 24] y) {{
        image = Transpose<perm = [0, 3, 1, 2]>(x)
        sum = Conv<strides = [{side}, {side}]>(image, w)
        y = Transpose<perm = [0, 2, 3, 1]>(sum) }}"""
    x, w = integers(2, 19, 25, 32), integers(24, 32, side, side)
    y, steps = run(cuda, label, model, {"x": x}, {"w": w})
    assert steps == ["conv"]
    expected = convolve(x.transpose(0, 3, 1, 2), w, [side, side], [1, 1], [0] * 4)
    np.testing.assert_array_equal(y, expected.transpose(0, 2, 3, 1))
