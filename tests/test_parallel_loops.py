"""Loops whose iterations are independent, which run as one more axis."""

import numpy as np
import pytest

from support import CASES
from support.devices import without_twin

rng = np.random.default_rng(0)

BAGS = ["ts_sum", "ts_mean", "ts_max", "dynamo"]


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def steps(plan):
    """The primitive of each step in what `tenon inspect` prints."""
    lines = plan.split("in each run:\n")[-1].splitlines()
    return [
        line.split()[1] for line in lines if len(line.split()) > 1 and line.split()[0].isdigit()
    ]


@pytest.mark.parametrize("name", BAGS)
@without_twin
def test_embedding_bag(device, name):
    device.check_cases(CASES / "core" / f"embedding_bag_{name}")


@pytest.mark.parametrize("name, most", list(zip(BAGS, [1, 1, 1, 2], strict=True)))
def test_embedding_bag_is_a_kernel_or_two(cpu, name, most):
    found = steps(cpu.inspect(CASES / "core" / f"embedding_bag_{name}" / "model.onnx"))
    assert set(found) == {"map"} and len(found) <= most


def ragged(body, width="4", weights="N"):
    """A loop over slices `rows` of x and `scales` of w, whose body makes `r`."""
    return f"""g (float[N, 4] x, float[{weights}, 1] w, int64[B] starts, int64[B] ends,
        float[4, 4] m) => (float[B, {width}] y)
        <int64[1] first = {{0}}, int64[1] one = {{1}}, float zero = {{0}}, int64 unit = {{1}}> {{
        n = Size(starts)
        y = Loop(n, "") <body = l (int64 i, bool c) => (bool more, float[{width}] r) {{
            more = Identity(c)
            place = Reshape(i, one)
            start = Gather(starts, place)
            end = Gather(ends, place)
            rows = Slice(x, start, end, first)
            scales = Slice(w, start, end, first)
            {body}
        }}>
    }}"""


def slices(starts, ends, rows=40):
    tensors = {"x": normal(rows, 4), "w": normal(rows, 1), "m": normal(4, 4)}
    return tensors | {"starts": np.array(starts), "ends": np.array(ends)}


WEIGHTED_SQUARES = """squares = Mul(rows, rows)
    [weigh] weighted = Mul(squares, scales)
    r = ReduceSum<keepdims = 0>(weighted, first)"""

BODIES = {
    "weighted squares": ragged(WEIGHTED_SQUARES),
    "weights of a length of their own": ragged(WEIGHTED_SQUARES, weights="M"),
    "softmax pooling": ragged("""shares = Softmax<axis = 0>(scales)
        weighted = Mul(rows, shares)
        r = ReduceSum<keepdims = 0>(weighted, first)"""),
    "matmuls": ragged("""mixed = MatMul(rows, m)
        bent = Tanh(mixed)
        pooled = ReduceSum<keepdims = 0>(bent, first)
        r = MatMul(pooled, m)"""),
    "a selection": ragged("""flat = Squeeze(scales, one)
        positive = Greater(flat, zero)
        some = Compress<axis = 0>(rows, positive)
        r = ReduceSum<keepdims = 0>(some, first)"""),
    "a sort and a scan": ragged(
        """pooled = ReduceSum<keepdims = 0>(rows, first)
        axis = Squeeze(first)
        sums = CumSum(pooled, axis)
        r, where = TopK(sums, one)""",
        width="1",
    ),
    "an inner loop that sums": ragged("""length = Size(scales)
        nothing = Constant<value = float[4] {0, 0, 0, 0}>()
        r = Loop(length, "", nothing) <body = k (int64 j, bool d, float[4] sum)
            => (bool again, float[4] sum2) {
            again = Identity(d)
            row = Gather(rows, j)
            cube = Sin(row)
            sum2 = Add(sum, cube)
        }>"""),
}


@pytest.mark.parametrize("name", BODIES)
@without_twin
def test_ragged_slices(device, name):
    ends_far_away = slices([-5, 3, -(2**62), 2**32], [2**63 - 1, -30, 2**32 + 2, 2**33])
    sets = [slices([0, 3, 3, 10, 39], [3, 4, 10, 40, 40]), slices([2], [9]), ends_far_away]
    if name not in ("matmuls", "softmax pooling"):  # which ONNX Runtime refuses for empty slices
        sets.append(slices([0, 5, 9], [0, 2, 30]))
    else:
        sets[2] = slices([-5, 3], [2**63 - 1, -30])
    device.check(BODIES[name], *sets)


@pytest.mark.parametrize("name", BODIES)
def test_ragged_slices_need_no_loop_and_no_wait(cpu, name):
    assert not {"loop", "read", "check"} & set(steps(cpu.inspect(BODIES[name])))


@without_twin
def test_sizes_that_do_not_fit_in_one_iteration_are_an_error(device):
    inputs = device.save_inputs(slices([0, 10], [5, 40]) | {"w": normal(20, 1)})
    model = device.save(BODIES["weights of a length of their own"])
    error = device.tenon("run", model, "--inputs", inputs, status=2).stderr
    assert "do not fit" in error and "weigh" in error


def test_a_bad_index_in_a_bag_names_its_node(device):
    inputs = device.save_inputs({"indices": np.array([1, 2, 77, 3]), "offsets": np.array([0, 2])})
    model = CASES / "core" / "embedding_bag_ts_sum" / "model.onnx"
    error = device.tenon("run", model, "--inputs", inputs, status=2).stderr
    assert "index 77 is out of range for a dimension of 50" in error and "/bag/Gather_4" in error


COUNTER = """g (int32 from, int32 to, float[N] x)
    => (int32 end, float[K] kept, float largest)
    <int32 step = {3}, float zero = {0}, int64[1] one = {1}, float[0] none = {}> {
    go = LessOrEqual(from, to)
    end, kept, largest = Loop("", go, from, none, zero)
        <body = l (int64 i, bool c, int32 j, float[A] some, float top)
        => (bool more, int32 j2, float[B] some2, float top2) {
        v = Gather(x, j)
        positive = Greater(v, zero)
        some2 = If(positive) <
            then_branch = t () => (float[C] p) {
                u = Reshape(v, one)
                p = Concat<axis = 0>(some, u)
            },
            else_branch = e () => (float[D] p) { p = Identity(some) }>
        top2 = Max(top, v)
        j2 = Add(j, step)
        more = LessOrEqual(j2, to)
    }>
}"""


@without_twin
def test_a_counter_a_conditional_append_and_a_maximum(device):
    ranges = [(0, 29), (4, 4), (7, 2), (1, 28), (-9, -1)]
    sets = [{"from": np.int32(a), "to": np.int32(b), "x": normal(30)} for a, b in ranges]
    device.check(COUNTER, *sets)
    assert "loop" not in steps(device.inspect(COUNTER))


@without_twin
def test_uneven_pieces_are_joined(device):
    """As PyTorch exports repeat_interleave."""
    model = """g (float[N, 2] x, int64[N] times) => (float[K, 2] y, seq(float[A, 2]) parts)
        <int64[1] one = {1}> {
        n = Size(times)
        none = SequenceEmpty()
        parts = Loop(n, "", none) <body = l (int64 i, bool c, seq(float[B, 2]) s)
            => (bool more, seq(float[C, 2]) t) {
            more = Identity(c)
            place = Reshape(i, one)
            row = Gather(x, place)
            count = Gather(times, place)
            repeats = Concat<axis = 0>(count, one)
            rows = Tile(row, repeats)
            t = SequenceInsert(s, rows)
        }>
        y = ConcatFromSequence<axis = 0>(parts)
    }"""
    all_times = [[0, 2, 0, 0, 3, 1, 0], [4], [0, 0], rng.integers(0, 9, 300)]
    device.check(model, *({"x": normal(len(t), 2), "times": np.array(t)} for t in all_times))
    assert "loop" not in steps(device.inspect(model.replace(", seq(float[A, 2]) parts", "")))


SEGMENTS = """g (float[N, 4] x, int64[B] lengths) => (float[K, 4] y)
    <int64[1] first = {0}, float zero = {0}> {
    [cut] segments = SplitToSequence(x, lengths)
    n = SequenceLength(segments)
    none = SequenceEmpty()
    sums = Loop(n, "", none) <body = l (int64 i, bool c, seq(float[4]) s)
        => (bool more, seq(float[4]) t) {
        more = Identity(c)
        rows = SequenceAt(segments, i)
        sum = ReduceSum<keepdims = 0>(rows, first)
        top = ReduceMax<keepdims = 0>(sum)
        positive = Greater(top, zero)
        t = If(positive) <
            then_branch = a () => (seq(float[4]) p) { p = SequenceInsert(s, sum) },
            else_branch = b () => (seq(float[4]) p) { p = Identity(s) }>
    }>
    y = ConcatFromSequence<axis = 0, new_axis = 1>(sums)
}"""


@without_twin
def test_segments_of_a_split_and_a_conditional_insert(device):
    all_lengths = [[3, 0, 5, 1, 1, 1, 1, 9], [2] * 100]
    device.check(SEGMENTS, *({"x": normal(sum(n), 4), "lengths": np.array(n)} for n in all_lengths))
    assert "loop" not in steps(device.inspect(SEGMENTS))


@pytest.mark.parametrize("lengths", [[3, 4], [9, -3]])
def test_lengths_that_do_not_fit_are_an_error(reference, lengths):
    inputs = reference.save_inputs({"x": normal(6, 4), "lengths": np.array(lengths)})
    error = reference.tenon("run", reference.save(SEGMENTS), "--inputs", inputs, status=2).stderr
    assert "do not fit" in error and "cut" in error


@pytest.mark.parametrize("test", ["Less(i, bound)", "LessOrEqual(i, bound)", "Less(bound, down)"])
@without_twin
def test_a_counters_bound_may_be_any_integer(device, test):
    model = f"""g (int64 n, int64 bound) => (int64[K] y) {{
        y = Loop(n, "") <body = l (int64 i, bool c) => (bool more, int64 down) {{
            down = Neg(i)
            more = {test}
        }}>
    }}"""
    bounds = [2, 0, -3, 2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63]
    device.check(model, *({"n": np.array(5), "bound": np.array(bound)} for bound in bounds))
    assert "loop" not in steps(device.inspect(model))


def test_a_product_whose_factors_alone_overflow(reference):
    model = """g (float[2] x, float[N] factors) => (float[2] y) {
        y = Scan(x, factors) <num_scan_inputs = 1, body = l (float[2] u, float f) => (float[2] v) {
            v = Mul(u, f)
        }>
    }"""
    reference.check(model, {"x": np.float32([0, 1e-30]), "factors": np.full(50, 10, np.float32)})


@pytest.mark.parametrize(
    "count, stays",
    [
        ("Identity(given)", True),
        ("Constant<value_int = 1000000000000>()", True),
        ("Size(x)", False),
    ],
)
def test_a_sum_that_may_never_end_stays_a_loop_that_can_be_cancelled(reference, count, stays):
    model = f"""g (float[N] x, int64 given) => (float[N] y) {{
        n = {count}
        y = Loop(n, "", x) <body = l (int64 i, bool c, float[N] u) => (bool more, float[N] v) {{
            more = Identity(c)
            v = Add(u, x)
        }}>
    }}"""
    assert ("loop" in steps(reference.inspect(model))) == stays


@pytest.mark.parametrize("side, stays", [(4, False), (512, True)])
def test_large_values_are_not_stored_for_any_number_of_iterations(reference, side, stays):
    model = f"""g (float[{side}, {side}] x, int64 n) => (float[K] y) {{
        y = Loop(n, "") <body = l (int64 i, bool c) => (bool more, float top) {{
            more = Identity(c)
            shift = Cast<to = 1>(i)
            shifted = Add(x, shift)
            product = MatMul(shifted, x)
            top = ReduceMax<keepdims = 0>(product)
        }}>
    }}"""
    assert ("loop" in steps(reference.inspect(model))) == stays
