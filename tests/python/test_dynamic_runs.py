"""What dynamic programs do over many runs of one context: compile, hold memory, fail and stop."""

import os
import threading

import numpy as np
import pytest

import tenon
from support import CASES, as_model, expected_outputs
from support.programs import random_program

rng = np.random.default_rng(0)

WITHOUT_TWIN = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

SELECTING = """g (float[N] x, int64 n) => (float[K] joined, seq(float[M]) parts)
    <float limit = {0.5}> {
    none = SequenceEmpty()
    parts, rest = Loop(n, "", none, x) <body = l (int64 i, bool c, seq(float[A]) s, float[B] u)
        => (bool more, seq(float[C]) t, float[D] v) {
        more = Identity(c)
        large = Greater(u, limit)
        some = Compress(u, large)
        t = SequenceInsert(s, some)
        v = Mul(some, some)
    }>
    joined = ConcatFromSequence<axis = 0>(parts)
}"""


def selecting_inputs():
    return {"x": rng.random(rng.integers(1, 3000), np.float32), "n": np.array(rng.integers(1, 5))}


def bag_inputs():
    count = rng.integers(1, 400)
    offsets = np.sort(rng.integers(0, count, rng.integers(1, 60)))
    return {"indices": rng.integers(0, 50, count), "offsets": offsets}


@pytest.mark.parametrize("target", WITHOUT_TWIN, indirect=True)
@pytest.mark.parametrize("name", ["selecting", "bag"])
def test_new_sizes_need_no_compiler_and_no_more_memory(target, name):
    bag = CASES / "core" / "embedding_bag_dynamo" / "model.onnx"
    model, inputs = (bag, bag_inputs) if name == "bag" else (as_model(SELECTING), selecting_inputs)
    context = tenon.compile(model, device=target).context()

    def after(runs):
        for _ in range(runs):
            context.run(inputs())
        return context.statistics

    first, early, late = after(3), after(200), after(800)
    assert late["compiler_calls"] == first["compiler_calls"] and late["variants"] == 1
    assert late["context_bytes"] <= 1.25 * early["context_bytes"]


WALK = """g (float[N] x, int64[M] places, int64 n) => (float[K] path, float end)
    <float start = {0}> {
    count = Size(places)
    end, path = Loop(n, "", start) <body = l (int64 i, bool c, float u)
        => (bool more, float v, float seen) {
        more = Identity(c)
        turn = Mod(i, count)
        place = Gather(places, turn)
        [step] step = Gather(x, place)
        v = Sub(step, u)
        seen = Identity(v)
    }>
}"""


def walk(places, n):
    return {"x": np.float32([1, 2, 4]), "places": np.array(places), "n": np.array(n)}


@pytest.mark.parametrize("target", WITHOUT_TWIN, indirect=True)
def test_a_bad_index_in_a_loop_leaves_the_context_usable(target):
    context = tenon.compile(as_model(WALK), device=target).context()
    held = []
    for _ in range(3):
        with pytest.raises(tenon.InvalidArgument, match=r"(?s)index 9 .* of 3.*step.*Loop"):
            context.run(walk([0, 1, 9], 5))
        assert context.run(walk([0, 1, 2], 4))["path"].tolist() == [1, 1, 3, -2]
        held.append(context.statistics["context_bytes"])
    assert held[1] == held[2]


@pytest.mark.parametrize("target", WITHOUT_TWIN, indirect=True)
def test_an_endless_loop_can_be_cancelled(target):
    model = """g (bool go, float x) => (float y) {
        y = Loop("", go, x) <body = l (int64 i, bool c, float u) => (bool more, float v) {
            more = Identity(c)
            v = Cos(u)
        }>
    }"""
    context = tenon.compile(as_model(model), device=target).context()
    over = threading.Event()

    def cancel():
        while not over.wait(0.05):
            context.cancel()

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        with pytest.raises(tenon.Cancelled):
            context.run({"go": np.array(True), "x": np.float32(2)})
    finally:
        over.set()
        thread.join()
    assert context.run({"go": np.array(False), "x": np.float32(2)})["y"] == 2


def test_many_iterations_after_few_do_not_take_memory_for_all():
    model = """g (float[64, 64] x, float[N] shifts) => (float[N] y) {
        y = Scan(shifts) <num_scan_inputs = 1, body = l (float shift) => (float top) {
            shifted = Add(x, shift)
            product = MatMul(shifted, x)
            top = ReduceMax<keepdims = 0>(product)
        }>
    }"""
    context = tenon.compile(as_model(model), device="cpu").context()
    for count in (2, 33_000):
        shifts = np.arange(count, dtype=np.float32) % 7
        y = context.run({"x": np.ones((64, 64), np.float32), "shifts": shifts})["y"]
        assert np.array_equal(y, 64 * (shifts + 1))
    assert context.statistics["context_bytes"] < 2**24


def same(ours, theirs):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
    return np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    "target, count",
    [("reference", 100), ("cpu", 5), pytest.param("cuda", 10, marks=pytest.mark.gpu)],
    indirect=["target"],
)
def test_random_programs(target, count):
    """$TENON_TEST_PROGRAMS asks for more of them."""
    for seed in range(int(os.environ.get("TENON_TEST_PROGRAMS", count))):
        text, data_sets = random_program(seed)
        model = as_model(text)
        engine = tenon.compile(model, device=target, optimize=seed % 5 < 4)
        for inputs in data_sets:
            outputs = list(engine.run(inputs).values())
            assert all(map(same, outputs, expected_outputs(model, inputs))), (seed, inputs, text)
