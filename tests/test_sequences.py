"""Sequences and optionals, of known structure and otherwise."""

import numpy as np
import pytest

from support.devices import without_compiler, without_twin

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


PLANNER = """<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
g (float[B, 7] x) => (float[B, 4] y) <int64 three = {3}, int64 last = {-1}, int64 first = {0}> {
    parts = my.split(x, three)
    a = my.item(parts, first)
    b = my.item(parts, last)
    pair = SequenceConstruct(a)
    both = SequenceInsert(pair, b, first)
    y = ConcatFromSequence<axis = 1>(both)
}
<domain: "my", opset_import: ["" : 21]>
split (x, n) => (s) { s = SplitToSequence<axis = 1>(x, n) }
<domain: "my", opset_import: ["" : 21]>
item (s, i) => (x) { x = SequenceAt(s, i) }"""


@without_twin
def test_a_sequence_of_known_structure_costs_nothing(device):
    device.check(PLANNER, {"x": normal(2, 7)}, {"x": normal(5, 7)})
    assert "; 1 in each run" in device.inspect(PLANNER)


@without_twin
def test_splits_into_as_many_parts_as_the_run_says(device):
    model = """g (float[N, 3] x, int64 size, int64[K] sizes, int64 i)
        => (seq(float[3]) rows, seq(float[A, 3]) chunks, seq(float[B, 3]) parts, float[3] row,
            float[C, 3] part, int64 count, float[3, N] turned, float[N, 3] again) {
        rows = SplitToSequence<keepdims = 0>(x)
        chunks = SplitToSequence(x, size)
        parts = SplitToSequence(x, sizes)
        row = SequenceAt(rows, i)
        part = SequenceAt(parts, i)
        count = SequenceLength(chunks)
        turned = ConcatFromSequence<axis = 1, new_axis = 1>(rows)
        again = ConcatFromSequence<axis = 0>(parts)
    }"""

    def inputs(size, sizes, i):
        arguments = {"size": np.array(size), "sizes": np.array(sizes), "i": np.array(i)}
        return {"x": normal(sum(sizes), 3)} | arguments

    device.check(model, inputs(3, [2, 0, 5], -1), inputs(4, [8], 0), inputs(50, [1] * 20, 7))


def test_pytorchs_unbind(reference):
    model = """g (float[N, 3] x) => (seq(float[3]) rows) <int64 one = {1}> {
        rows = SplitToSequence<keepdims = 0>(x, one)
    }"""
    reference.check(model, {"x": normal(4, 3)})


@without_compiler
def test_sequences_as_inputs_and_outputs(device):
    model = """g (seq(float[N]) s, float[M] x, int64 i, int64 j)
        => (seq(float[A]) edited, seq(float[B]) mapped, seq(float[C]) same, float[D] joined) {
        longer = SequenceInsert(s, x, i)
        edited = SequenceErase(longer, j)
        mapped = SequenceMap(edited, x) <body = b (float[P] u, float[Q] v) => (float[R] w) {
            w = Concat<axis = 0>(v, u)
        }>
        same = Identity(s)
        joined = ConcatFromSequence<axis = 0>(longer)
    }"""

    def inputs(lengths, i, j):
        return {
            "s": [normal(n) for n in lengths],
            "x": normal(2),
            "i": np.array(i),
            "j": np.array(j),
        }

    device.check(model, inputs([1, 5, 3], 1, -1), inputs([4, 0, 2], -3, 2), inputs([], 0, 0))


def test_a_position_out_of_range_is_an_error(reference):
    model = """g (float[2] a, float[3] b, int64 i) => (float[N] y) {
        s = SequenceConstruct(a, b)
        [pick] y = SequenceAt(s, i)
    }"""
    inputs = reference.save_inputs({"a": normal(2), "b": normal(3), "i": np.array(2)})
    error = reference.tenon("run", reference.save(model), "--inputs", inputs, status=2).stderr
    assert "position 2 is out of range for a sequence of 2" in error and "pick" in error


def test_elements_of_different_ranks(reference):
    model = """g (float[2] a, float[2, 3] b, int64 i) => (int64[R] shape) {
        s = SequenceConstruct(a, b)
        y = SequenceAt(s, i)
        shape = Shape(y)
    }"""
    reference.check(model, *({"a": normal(2), "b": normal(2, 3), "i": np.array(i)} for i in (1, 0)))


@pytest.mark.parametrize("flags", [[], ["--no-optimize"]])
@without_compiler
def test_a_loop_that_reads_and_changes_its_sequences(device, flags):
    model = """g (int64 n, float[2] x)
        => (seq(float[2]) log, seq(float[A]) queue, seq(float[2]) fork)
        <int64 first = {0}, int64 last = {-1}, float zero = {0}> {
        none = SequenceEmpty()
        one = SequenceConstruct(x)
        log, queue, state = Loop(n, "", none, one, x)
            <body = l (int64 i, bool c, seq(float[2]) l0, seq(float[B]) q0, float[2] s0)
            => (bool more, seq(float[2]) l1, seq(float[C]) q2, float[2] s1) {
            more = Identity(c)
            newest = SequenceAt(q0, last)
            total = ReduceSum<keepdims = 0>(newest)
            moved = Add(s0, total)
            s1 = Sin(moved)
            l1 = SequenceInsert(l0, s1)
            longer = Concat<axis = 0>(newest, s1)
            q1 = SequenceInsert(q0, longer)
            positive = Greater(total, zero)
            q2 = If(positive) <
                then_branch = t () => (seq(float[D]) p) { p = SequenceErase(q1, first) },
                else_branch = e () => (seq(float[E]) p) { p = Identity(q1) }>
        }>
        with_x = SequenceInsert(log, x)
        fork = SequenceInsert(log, state)
    }"""
    sets = [{"n": np.array(n), "x": np.float32([0.3, -0.9])} for n in (9, 0, 1, 14)]
    device.check(model, *sets, flags=flags, atol=1e-3)


def test_two_appends_to_one_sequence_stay_apart(device):
    model = """g (float[N, 2] x, float[1, 2] a, float[3, 2] b)
        => (seq(float[A, 2]) p, seq(float[B, 2]) q) {
        rows = SplitToSequence(x)
        start = SequenceInsert(rows, a)
        p = SequenceInsert(start, a)
        q = SequenceInsert(start, b)
    }"""
    device.check(model, {"x": normal(3, 2), "a": normal(1, 2), "b": normal(3, 2)})


@without_compiler
def test_optionals(device):
    model = """g (optional(float[N]) maybe, float[N] x, bool c)
        => (float[N] y, optional(float[N]) z) {
        has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = t () => (float[N] p) { p = OptionalGetElement(maybe) },
            else_branch = e () => (float[N] p) { p = Neg(x) }>
        z = If(c) <
            then_branch = t () => (optional(float[N]) p) { p = Optional(y) },
            else_branch = e () => (optional(float[N]) p) { p = Identity(maybe) }>
    }"""
    x, given = normal(3), normal(3)
    sets = [{"maybe": m, "x": x, "c": np.array(c)} for m in (given, None) for c in (True, False)]
    device.check(model, *sets, expected=[[given, given], [given, given], [-x, -x], [-x, None]])
