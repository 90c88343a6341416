"""Models at and past the limits in src/base/limits.h."""

import os
import re
import subprocess

import numpy as np
import pytest

import extreme_graphs as graphs
from support import BUILD

GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def failure(device, model, inputs):
    path = device.save(model)
    return device.tenon("run", path, "--inputs", device.save_inputs(inputs), status=2).stderr


@pytest.mark.parametrize("name", graphs.EXCESSES)
def test_past_a_limit(reference, name):
    make, expected = graphs.EXCESSES[name]
    path = reference.new_path("model.onnx")
    path.write_bytes(make().SerializeToString())
    error = reference.tenon("build", path, "-o", reference.new_path("engine"), status=2).stderr
    assert expected in error and len(error.splitlines()) < 16


def test_the_deepest_nesting_on_a_small_stack(reference):
    path, outputs = reference.new_path("model.onnx"), reference.new_path("outputs.npz")
    path.write_bytes(graphs.nested_ifs(100).SerializeToString())
    x = np.full((2, graphs.WIDTH), 98.5 / (2 * graphs.WIDTH), np.float32)
    command = [BUILD / "tenon", "run", "--device", "reference", path, "--outputs", outputs]
    command += ["--inputs", reference.save_inputs({"x": x})]
    subprocess.run(["sh", "-c", 'ulimit -s 128 && exec "$@"', "sh", *command], check=True)
    np.testing.assert_array_equal(np.load(outputs)["y0"], x + 99)


def test_the_deepest_calls(reference):
    x = normal(2, graphs.WIDTH)
    reference.check(graphs.calls(100, 1), {"x": x}, expected=[[np.tanh(x)]])


def test_a_size_with_a_long_formula(reference):
    reference.check(graphs.strided_slices(300), {"x": normal(1000)}, {"x": normal(1)})


# Each is long enough to be cut into groups or chains.
@pytest.mark.parametrize(
    "name, nodes, shape",
    [
        ("concat", 70, (3, graphs.WIDTH)),
        ("wide_sum", 70, (3, graphs.WIDTH)),
        ("growing", 300, (3, 1)),
        ("shuffles", 120, (2, 60)),
        ("size_arithmetic", 2400, (3, graphs.WIDTH)),
        ("appends", 150, (2, graphs.WIDTH)),
    ],
)
@pytest.mark.parametrize("device", ["reference", "cpu", GPU], indirect=True)
def test_wide_and_long_graphs(device, name, nodes, shape):
    device.check(graphs.SHAPES[name](nodes), {"x": normal(*shape)}, atol=1e-5)


@pytest.mark.parametrize("device", ["reference", "cpu", GPU], indirect=True)
def test_a_concat_of_many_different_lengths(device):
    model = graphs.ragged_inputs(150)
    data_sets = (
        {"x": normal(2, graphs.WIDTH)}
        | {f"x{i}": normal(2, 1 + i * step % 7) + i for i in range(1, 150)}
        for step in (1, 3)
    )
    device.check(model, *data_sets)


def test_two_lists_that_grow_from_one(reference):
    reference.check(
        """g (float[2] a, float[2] b, float[2] c) => (float[N] y, float[M] z, float[K] w) {
            start = SequenceConstruct(a)
            first = SequenceInsert(start, b)
            second = SequenceInsert(start, c)
            y = ConcatFromSequence <axis = 0> (first)
            z = ConcatFromSequence <axis = 0> (second)
            w = ConcatFromSequence <axis = 0> (start) }""",
        {name: normal(2) + i for i, name in enumerate("abc")},
    )


@pytest.mark.parametrize(
    "shape, expected",
    [
        ([3, 5], "Reshape cannot turn [2, 7] (14 elements) into [3, 5] (15 elements)"),
        ([3, -1], "Reshape cannot turn [2, 7] (14 elements) into [3, -1]"),
        ([-1, -1], "Reshape's shape [-1, -1] has more than one -1"),
        ([-2, -7], "Reshape would give a dimension of -2"),
    ],
)
def test_a_shape_from_data_that_does_not_fit(reference, shape, expected):
    model = "g (float[N, 7] x, int64[2] shape) => (y) { [fold] y = Reshape(x, shape) }"
    error = failure(reference, model, {"x": normal(2, 7), "shape": np.array(shape)})
    assert f"error: {expected}\n  at node fold (Reshape)" in error


@pytest.mark.parametrize(
    "kind, limit, delta, expected",
    [
        ("int64", 5, 0, "Range's delta is zero"),
        ("double", 5.0, 0.0, "Range's delta is zero"),
        ("int64", 2**50, 1, f"for a tensor of int64 [{2**50}]"),
        ("int64", 2**62, 1, f"for a tensor of int64 [{2**62}]"),
    ],
)
def test_a_range_from_data_that_cannot_be(reference, kind, limit, delta, expected):
    model = f"""g ({kind} start, {kind} limit, {kind} delta) => (y) {{
        [count] y = Range(start, limit, delta) }}"""
    error = failure(reference, model, {"start": 0 * limit, "limit": limit, "delta": delta})
    assert f"{expected}\n  at node count (Range)" in error


def test_other_sizes_from_data_that_do_not_fit(reference):
    def error(last):
        model = f"""g (float[N] x, bool[N] keep, float[3] b) => (y) <int64[1] first = {{0}}> {{
            kept = Compress(x, keep)  {last} }}"""
        return failure(reference, model, {"x": normal(3), "keep": np.arange(3) > 0, "b": normal(3)})

    assert "a dimension of 2 cannot broadcast with one of 3" in error("y = Add(kept, b)")
    assert re.search(r"1 == (n\d+), where \1 is 2\n", error("y = Squeeze(kept, first)"))


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Slice(all, zeros, limits, zeros, step)", np.arange(0, 2**34, 2**24)),
        (
            """rows = Reshape(all, square)  part = Slice(rows, zeros, ones, ones)
            y = Squeeze(part)""",
            np.arange(0, 2**34, 2**17),
        ),
    ],
    ids=["strided", "column"],
)
def test_a_small_part_of_a_huge_tensor_that_is_never_stored(device, body, expected):
    numbers = {"zero": 0, "one": 1, "limit": 2**34, "zeros": [0], "ones": [1]}
    numbers |= {"limits": [2**34], "step": [2**24], "square": [2**17, 2**17]}
    model = f"g () => (int64[N] y) {{ all = Range(zero, limit, one)  {body} }}"
    np.testing.assert_array_equal(device.run(model, constants=numbers)["y"], expected)


def test_matching_nested_names_keeps_no_copy_of_each(reference):
    """Each of thousands of nodes and tensors is matched by a path of over 64 kB."""
    model = graphs.calls(11, 2)
    model.graph.node[0].name = "n" * 2**16

    def peak_kilobytes(*flags):
        command = [BUILD / "tenon", "inspect", "--device=reference", reference.save(model), *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss

    plain = peak_kilobytes("--precision=fp16")
    assert peak_kilobytes("--precision=fp16", "--keep-fp32=v1") < plain + 100_000
