"""Runs that are replayed give what the first one gave, whatever came between."""

import numpy as np
import pytest

import tenon
from support import as_model, expected_outputs

rng = np.random.default_rng(0)

GROWING = """g (float[N] x, int64[N] at, bool[4] wanted, float[4] v) => (int64 length)
    <int64[1] zero = {0}, int64[1] prime = {101}> {
    n = Size(x)
    grown = Loop(n, , v) <body = b (int64 i, bool go, float[L] p) => (bool more, float[M] q) {
        more = Identity(go)
        place = Gather(at, i)   gain = Gather(x, place)   scaled = Mul(p, gain)
        twice = Concat<axis = 0>(p, scaled)
        all = Shape(twice)      count = Mod(all, prime)
        q = Slice(twice, zero, count) }>
    total = ReduceSum(grown)
    small = Less(v, total)      both = And(small, wanted)
    some = Compress<axis = 0>(v, both)
    size = Size(grown)          found = Size(some)
    length = Add(size, found) }"""


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TENON_CUDA_TUNE", "0")


def normal(*shape):
    return rng.normal(0, 0.25, shape).astype(np.float32)


def test_a_run_that_failed_within_a_loop(target):
    context = tenon.compile(as_model(GROWING), device=target).context()
    good = {"x": np.ones(9, "f"), "at": np.arange(9), "v": np.ones(4, "f")}
    good["wanted"] = np.array([True, False, True, False])
    for _ in range(2):
        assert [context.run(good)["length"] for _ in range(3)] == [4 * 2**9 % 101 + 2] * 3
        # With taps, the steps are launched one by one, and the loop stops at the bad index.
        with pytest.raises(tenon.InvalidArgument, match="index 9 is out of range"):
            context._tap(good | {"at": np.arange(9) + 6}, "all")


def test_a_branch_that_is_not_taken_needs_no_memory(target):
    model = """g (float[N] x, bool go) => (float[K] y) <int64[1] one = {1}, int64[1] all = {-1}> {
        y = If(go) <then_branch = a () => (float[K] t) {
            column = Unsqueeze(x, one)  apart = Sub(column, x)  flat = Reshape(apart, all)
            k = Shape(x)                t, places = TopK(flat, k)
        }, else_branch = b () => (float[K] u) { u = Neg(x) }> }"""
    x = normal(300_000)
    y = tenon.compile(as_model(model), device=target).run({"x": x, "go": np.array(False)})["y"]
    np.testing.assert_array_equal(y, -x)


def layers(x, y, function):
    return " ".join(
        f"{y}p{i} = MatMul({f'{y}{i}' if i else x}, w) {y}{i + 1} = {function}({y}p{i})"
        for i in range(6)
    )


@pytest.mark.parametrize(
    "handing",
    [
        "h = Identity(x)",
        """h = If(go) <then_branch = t () => (float[4, 32] same) { same = Identity(x) },
            else_branch = e () => (float[4, 32] other) { other = MatMul(x, w) }>""",
    ],
    ids=["directly", "through an If"],
)
def test_an_output_that_overwrites_an_input_waits_for_its_readers(target, handing):
    text = f"""g (float[4, 32] x, float[4, 32] z, float[4, 32] v, bool go)
        => (float[4, 32] y, float[4, 32] b6) {{
        {handing} {layers("z", "a", "Tanh")} s = Add(a6, h) y = MatMul(s, w)
        {layers("v", "b", "Sin")} }}"""
    model = as_model(text, constants={"w": normal(32, 32)})
    inputs = {"x": normal(4, 32), "z": normal(4, 32), "v": normal(4, 32), "go": np.array(True)}
    engine = tenon.compile(model, device=target)
    negate = tenon.compile(as_model("g (float[4, 32] x) => (y) { y = Neg(x) }"), device=target)
    shared, y = engine.empty((4, 32), np.float32), np.empty((4, 32), np.float32)
    for _ in range(3):
        negate.run([-inputs["x"]], out={"y": shared})
        engine.run(inputs | {"x": shared}, out={"y": y, "b6": shared})
        np.testing.assert_allclose(y, expected_outputs(model, inputs)[0], atol=1e-4)
