"""NonZero, Compress and Unique, whose sizes depend on their data."""

import numpy as np
import pytest

from support.devices import without_twin

rng = np.random.default_rng(0)


def sparse(density, *shape):
    return (rng.random(shape) < density) * rng.normal(size=shape).astype(np.float32)


def test_nonzero_at_any_size(device):
    model = """g (float[R, C] x) => (int64[N, 2] y, float[N] values) {
        found = NonZero(x)
        y = Transpose(found)
        values = GatherND(x, y)
    }"""
    inputs = [sparse(0.5, 100, 64), sparse(0, 5, 7), sparse(1, 3, 11), sparse(1, 1, 1)]
    inputs += [sparse(0.5, 0, 4), sparse(0.3, 201, 177), sparse(0.001, 128, 256)]
    inputs += [np.array([[np.nan, -0.0, np.inf]], np.float32)]
    device.check(model, *({"x": x} for x in inputs))


@without_twin
def test_nonzero_of_other_types_and_ranks(device):
    model = """g (bool[2, 3, 4] a, int64 b, string[4] c)
        => (int64[3, A] x, int64[1, B] y, int64[1, C] z) {
        x = NonZero(a)
        y = NonZero(b)
        z = NonZero(c)
    }"""
    a = rng.random((2, 3, 4)) < 0.5
    inputs = {"a": a, "b": np.array(2**40), "c": np.array(["a", "", "0", ""])}
    expected = [np.array(a.nonzero()), np.array([[0]]), np.array([[0, 2]])]
    device.check(model, inputs, expected=[expected])


def test_nonzero_of_what_is_known_needs_no_kernel(reference):
    model = """g (float[N] x) => (int64[1, N] y, int64[1, 2] z) <int32[3] c = {4, 0, 1}> {
        shape = Shape(x)
        ones = ConstantOfShape<value = int64[1] {1}>(shape)
        y = NonZero(ones)
        z = NonZero(c)
    }"""
    reference.check(model, {"x": sparse(1, 5)}, {"x": sparse(1, 9)})
    assert "compact" not in reference.inspect(model)


@without_twin
def test_compress(device):
    model = """g (float[R, C] x, bool[N] keep) => (float[R, A] columns, float[B] elements) {
        columns = Compress<axis = -1>(x, keep)
        elements = Compress(x, keep)
    }"""
    masks = [[1, 0, 1, 1, 0], [0, 1], [0, 0, 0], []]
    device.check(model, *({"x": sparse(1, 3, 5), "keep": np.array(m, bool)} for m in masks))


def unique_model(name, shape, attributes):
    return f"""g ({name}[{shape}] x) => ({name}[] y, int64[] first, int64[] inverse, int64[] counts)
        {{ y, first, inverse, counts = Unique<{attributes}>(x) }}"""


@pytest.mark.parametrize("ordered", [0, 1])
@without_twin
def test_unique_elements(device, ordered):
    inputs = [rng.integers(-n, n + 1, (2, n)).astype(np.float32) for n in (6, 1, 0, 900)]
    device.check(unique_model("float", "2, N", f"sorted = {ordered}"), *({"x": x} for x in inputs))


@without_twin
def test_unique_slices(device):
    inputs = [rng.integers(-1, 1, (3, n, 1)) for n in (30, 2)]
    device.check(unique_model("int64", "3, N, 1", "axis = 1"), *({"x": x} for x in inputs))


def test_unique_strings_and_nans(cpu):
    words = np.array(["pear", "", "fig", "pear", "figs", "fig"], object)
    cpu.check(unique_model("string", "6", "sorted = 1"), {"x": words})
    x = np.array([np.nan, 1, np.nan, -3, 1], np.float32)
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    cpu.check(unique_model("float", "5", "sorted = 1"), {"x": x}, expected=[list(expected)])


def test_gathering_by_no_positions_from_nothing(device):
    """Among at most one element, every position is known to be 0, though there may be none."""
    model = """g (int32[1] x) => (int32[?] y) {
        found = NonZero(x) places = Transpose(found) kept = GatherND(x, places)
        less = Sub(kept, one)
        again = NonZero(less) others = Transpose(again) y = GatherND(less, others) }"""
    data_sets = [{"x": np.int32([value])} for value in (3, 1, 0)]
    expected = [[np.int32(values)] for values in ([2], [], [])]
    device.check(model, *data_sets, constants={"one": np.int32(1)}, expected=expected)


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
def test_a_constant_index_for_each_of_no_elements(device, operator):
    model = f"""g (float[N] x) => (float[N] y) {{
        size = Shape(x)
        zeros = ConstantOfShape<value = int64[1] {{0}}>(size)
        y = {operator}(x, zeros) }}"""
    data_sets = [{"x": np.float32(values)} for values in ([4, 5], [])]
    device.check(model, *data_sets, expected=[[np.float32([4, 4])], [np.float32([])]])


def test_uses_of_one_mask_wait_once(device):
    """The branch finds the positions for itself, and those after it cannot be its."""
    model = """g (float[N, 3] x, float[N, 3] z, bool flag) => (float[M] inner, float[K] y) {
        zero = Constant <value = float {0}> ()   mask = Less(zero, x)
        inner = If(flag) <
            then_branch = yes () => (float[M] t) {
                p = NonZero(mask)   turned = Transpose(p)   t = GatherND(z, turned) },
            else_branch = no () => (float[M] e) { e = Constant <value = float[1] {7}> () } >
        first = NonZero(mask)    at = Transpose(first)      a = GatherND(x, at)
        second = NonZero(mask)   again = Transpose(second)  b = GatherND(z, again)
        y = Mul(a, b) }"""
    x, z = np.random.default_rng(0).normal(size=(2, 9, 3)).astype("f")
    device.check(model, *({"x": x, "z": z, "flag": np.array(flag)} for flag in (False, True)))
    assert device.inspect(model).count("  compact ") == 2
