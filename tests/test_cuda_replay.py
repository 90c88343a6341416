"""A plan that waits for the device is still replayed where it does not."""

import re
from itertools import pairwise

import numpy as np

from support import as_model, write_case

RANDOM = np.random.default_rng(0)
CONSTANTS = {"w": np.float32(RANDOM.normal(0, 0.25, (32, 32)))}
UNTUNED = {"TENON_CUDA_TUNE": "0"}


def layers(x, y, count=4):
    names = [x, *(f"{y}_{i}" for i in range(1, count)), y]
    return " ".join(f"{b}_p = MatMul({a}, w) {b} = Tanh({b}_p)" for a, b in pairwise(names))


def rows(count=4):
    return np.float32(RANDOM.normal(size=(count, 32)))


def recorded(cuda, model, *data_sets):
    """Checks the results, and gives the primitives of the steps in each recording."""
    plan = cuda.inspect(model, constants=CONSTANTS, env=UNTUNED)
    steps = re.findall(r"^ {2,5}\d+  (\w+)", plan.split("in each run")[1], re.MULTILINE)
    log = cuda.check(model, *data_sets, constants=CONSTANTS, env=UNTUNED, flags=["-v"]).stderr
    spans = re.findall(r"recorded steps (\d+) to (\d+)", log)
    return [steps[int(first) : int(last) + 1] for first, last in spans]


def selection(signature, before="", after=""):
    return f"""g (float[N, 32] x, bool[N] wanted) => ({signature}) {{
        count = Size(wanted)
        {before or layers("x", "features")}
        some = Compress<axis = 0>(features, wanted)
        {layers("some", "y")} {after} }}"""


def choices(*sizes):
    return [{"x": rows(n), "wanted": RANDOM.random(n) < 0.5} for n in sizes]


def test_the_steps_before_a_size_is_read(cuda):
    model = selection("float[K, 32] y")
    assert recorded(cuda, model, *choices(6, 7, 8)) == []
    spans = recorded(cuda, model, *choices(9, 9, 5, 9, 5, 9, 5))
    assert [span.count("matmul") for span in spans] == [4, 4]


def test_an_output_that_is_made_before_the_read(cuda):
    model = selection("float[K, 32] y, float[N, 32] features")
    assert len(recorded(cuda, model, *choices(6, 6, 6, 6))) == 1


def test_steps_after_the_read_whose_sizes_are_known(cuda):
    after = f"total = ReduceSum(y) shifted = Add(x, total) {layers('shifted', 'z', 5)}"
    spans = recorded(cuda, selection("float[N, 32] z", after=after), *choices(*[6] * 5))
    assert [span.count("matmul") for span in spans] == [4, 5]


def test_a_loop_before_the_read(cuda):
    before = f"""looped = Loop(count, , x) <body = step (int64 i, bool go, float[N, 32] p)
            => (bool more, float[N, 32] q) {{ more = Identity(go) {layers("p", "q", 1)} }}>
        {layers("looped", "features", 1)}"""
    [span] = recorded(cuda, selection("float[K, 32] y", before), *choices(6, 6, 6, 6))
    assert "loop" in span


def test_a_loop_whose_result_is_needed_after_the_read(cuda):
    before = f"""features = Loop(count, , x) <body = step (int64 i, bool go, float[N, 32] p)
        => (bool more, float[N, 32] q) {{ more = Identity(go) {layers("p", "q", 1)} }}>"""
    spans = recorded(cuda, selection("float[K, 32] y", before), *choices(6, 6, 6, 6))
    assert "loop" in cuda.inspect(
        selection("float[K, 32] y", before), constants=CONSTANTS, env=UNTUNED
    )
    assert not any("loop" in span for span in spans)


def test_what_a_branch_gives_may_lie_anywhere(cuda):
    model = f"""g (float[4, 32] x, float[4, 32] other, int64 turns) => (float[4, 32] y) {{
        turned = Loop(turns, , x) <body = step (int64 i, bool go, float[4, 32] p)
            => (bool more, float[4, 32] q) {{ more = Identity(go) {layers("p", "q", 1)} }}>
        {layers("turned", "y")} }}"""
    data_sets = [
        {"x": rows(), "other": rows(), "turns": np.array(n)} for n in (1, 0, 1, 2, 0, 3, 2)
    ]
    spans = recorded(cuda, model, *data_sets)
    assert 1 < len(spans) < 6 and all(span.count("matmul") == 4 for span in spans)


def test_a_bad_index_in_a_replay_is_reported(cuda):
    model = f"""g (float[4, 32] x, int64[4] at, bool[4] wanted) => (float[K, 32] y) {{
        picked = Gather(x, at) {layers("picked", "features")}
        y = Compress<axis = 0>(features, wanted) }}"""
    good = choices(4)[0] | {"at": np.arange(4)}
    answer = [cuda.run(model, good, constants=CONSTANTS, env=UNTUNED)["y"]]
    case = cuda.new_path("case")
    data_sets = good, good, good | {"at": np.int64([0, 1, 77, 3])}
    write_case(case, as_model(model, constants=CONSTANTS), *data_sets, expected=[answer] * 3)
    result = cuda.tenon("check", case, env=UNTUNED, status=None)
    assert "index 77 is out of range" in result.stdout + result.stderr


def decoder(reader, depth=4):
    """A cache grows by a row, and is read amid layers whose sizes stay."""
    return f"""g (float[B, 32] x, float[P, 32] past) => (float[B, 32] y, float[Q, 32] present) {{
        {layers("x", "fresh", depth)}
        present = Concat<axis = 0>(past, fresh)
        {reader}
        {layers("mixed", "y", depth)} }}"""


POOLED = "most = ReduceMax<axes = [0]>(present) mixed = Add(fresh, most)"


def steps(*sizes):
    return [{"x": rows(batch), "past": rows(past)} for batch, past in sizes]


def recordings(cuda, model, data_sets):
    checked = cuda.check(
        model, *data_sets, constants=CONSTANTS, opset=17, env=UNTUNED, flags=["-v"]
    )
    return checked.stderr.count("recorded steps")


def test_one_recording_follows_a_growing_cache(cuda):
    """Its scratch memory and its outputs move on the way, and a prompt comes between."""
    sizes = [(1, past) for past in range(40, 70)] + [(5, 1)] + [(1, past) for past in range(90, 99)]
    assert recordings(cuda, decoder(POOLED), steps(*sizes)) == 1


def test_a_long_plan_is_followed_in_pieces(cuda):
    assert recordings(cuda, decoder(POOLED, 30), steps(*[(1, n) for n in range(40, 48)])) == 3


def test_sizes_that_change_most_steps_are_not_followed(cuda):
    assert recordings(cuda, decoder(POOLED), steps(*[(n, 40) for n in range(1, 12)])) == 0


def test_a_copy_that_grows_is_seldom_recorded(cuda):
    reader = """at = ArgMax<axis = 0>(past)   first = ReduceMax<axes = [0]>(fresh)
        changed = ScatterElements<reduction = "add">(past, at, first)
        most = ReduceSum(changed)  mixed = Add(fresh, most)"""
    assert 1 <= recordings(cuda, decoder(reader), steps(*[(1, n) for n in range(40, 80)])) <= 4
