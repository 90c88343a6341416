"""Maps that read across their input's rows on the cuda back end, at awkward sizes."""

import numpy as np
import pytest

from support.exact import integers
from support.plans import checked_steps, whole_numbers


@pytest.mark.parametrize(
    ("kind", "rows"), [("float16", 72), ("float", 68), ("bfloat16", 66), ("float16", 131)]
)
def test_any_number_of_columns(cuda, kind, rows):
    model = f"""g ({kind}[N, {rows}, C] x) => ({kind}[N, C, {rows}] y) {{
        y = Transpose<perm = [0, 2, 1]>(x) }}"""
    flags = ["--shape", f"x:2x{rows}x70"]
    assert "by transposing" in cuda.inspect(model)
    sizes = [(2, 70), (3, 33), (1, 1), (0, 5)]
    data_sets = [{"x": integers(n, rows, c, kind=kind)} for n, c in sizes]
    expected = [[d["x"].transpose(0, 2, 1)] for d in data_sets]
    for given in flags, []:
        cuda.check(model, *data_sets, expected=expected, rtol=0, atol=0, flags=given)


def test_every_size_varies(cuda):
    model = "g (float[N, R, C] x) => (float[N, C, R] y) { y = Transpose<perm = [0, 2, 1]>(x) }"
    assert "by transposing" in cuda.inspect(model)
    data_sets = [{"x": integers(2, *size, kind="float")} for size in [(67, 45), (1, 40), (40, 1)]]
    cuda.check(model, *data_sets, rtol=0, atol=0)


def test_the_contiguous_axis_goes_far_out(cuda):
    model = """g (int8[2, 80, 3, 5, 37] x) => (int8[37, 2, 5, 3, 80] y) {
        y = Transpose<perm = [4, 0, 3, 2, 1]>(x) }"""
    assert "by transposing" in cuda.inspect(model)
    x = np.random.default_rng(0).integers(-128, 128, (2, 80, 3, 5, 37), np.int8)
    cuda.check(model, {"x": x}, rtol=0, atol=0)


def test_a_concatenation_that_also_reduces(cuda):
    model = """g (float[2, 70, 45] x, float[2, 3, 70, 5] z) => (float[2, 48, 70] y) {
        sums = ReduceSum<keepdims = 0>(z, last)
        turned = Transpose<perm = [0, 2, 1]>(x)
        y = Concat<axis = 1>(sums, turned) }"""
    constants = {"last": np.int64([3])}
    assert "by transposing" in cuda.inspect(model, constants=constants)
    inputs = {"x": integers(2, 70, 45, kind="float"), "z": integers(2, 3, 70, 5, kind="float")}
    cuda.check(model, inputs, constants=constants, rtol=0, atol=0)


def test_with_padding_and_an_input_in_order(cuda):
    model = """g (float[2, 69, 50] x, float[2, 50, 72] z, float[50, 1] b) => (float[2, 50, 72] y) {
        t = Transpose<perm = [0, 2, 1]>(x)
        pads = Constant<value_ints = [0, 0, 1, 0, 0, 2]>()
        padded = Pad(t, pads)
        sum = Add(z, padded)
        y = Mul(sum, b) }"""
    assert "by transposing" in cuda.inspect(model)
    shapes = {"x": (2, 69, 50), "z": (2, 50, 72), "b": (50, 1)}
    inputs = {name: integers(*shape, kind="float") for name, shape in shapes.items()}
    cuda.check(model, inputs, rtol=0, atol=0)


def test_the_contiguous_axis_is_merged_with_another(cuda):
    model = """g (float[3, 70, 50] x) => (float[150, 70] y) {
        t = Transpose<perm = [0, 2, 1]>(x)
        y = Flatten<axis = 2>(t) }"""
    assert "by transposing" in cuda.inspect(model)
    cuda.check(model, {"x": integers(3, 70, 50, kind="float")}, rtol=0, atol=0)


@pytest.mark.parametrize("spare", [8, 7])
@pytest.mark.parametrize("kind", ["float16", "float"])
def test_short_odd_rows_are_stored_several_at_once(cuda, tmp_path, kind, spare):
    pixels = (4000 if cuda.name == "twin" else 160000) + spare
    model = f"""g ({kind}[2, 3, {pixels}] x, {kind}[2, {pixels}, 3] other) => (y) {{
        turned = Transpose<perm = [0, 2, 1]>(x) scaled = Mul(turned, w) y = Add(scaled, other) }}"""
    x, other = integers(2, 3, pixels, kind=kind), integers(2, pixels, 3, kind=kind)
    w = np.array([2, 3, 5], x.dtype)
    (tmp_path / "dump").mkdir()
    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": ""}
    y = cuda.run(model, {"x": x, "other": other}, constants={"w": w}, env=env)["y"]
    np.testing.assert_array_equal(y, x.transpose(0, 2, 1) * w + other)
    assert any(f", {16 // x.itemsize}> result" in f.read_text() for f in tmp_path.glob("dump/*"))


@pytest.mark.parametrize(
    ("work", "steps"),
    [("ReduceMax<keepdims = 0>(x, second)", 2), ("Gather<axis = 1>(x, one)", 1)],
)
def test_a_map_of_many_loads_is_stored_before_it_is_transposed(cuda, work, steps):
    shape = [200 if cuda.name == "twin" else 4000, 5, 48]
    model = f"g (float{shape} x) => (y) {{ rows = {work} y = Transpose(rows) }}"
    constants, inputs = {"second": [1], "one": np.int64(1)}, whole_numbers(x=shape)
    found = checked_steps(cuda, model, constants, inputs, flags=[])
    assert len(found) == steps and "by transposing" in found[-1].text


def test_a_slice_of_such_a_map_computes_only_its_own_part(cuda):
    model = """g (float[4096, 5, 2048] x) => (y) {
        rows = ReduceMax<keepdims = 0>(x, second)
        few = Slice(rows, start, end) y = Transpose(few) }"""
    constants = {"second": [1], "start": [0], "end": [32]}
    plan = cuda.inspect(model, constants=constants, env={"TENON_CUDA_TUNE": "0"})
    assert "[2048, 32] by" in plan and "[4096, 2048]" not in plan
