"""If, Loop, Scan and model-local functions."""

import numpy as np
import pytest

from support.devices import without_compiler, without_twin

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def both_ways(**inputs):
    return [inputs | {"c": np.array(c)} for c in (True, False, True)]


# ---- If ----

BRANCHES = """g (bool c, float[N, 3] x, float[3, 3] w) => (float[A, B] y, float[N, 3] same) {
    chosen, same = If(c) <
        then_branch = t () => (float[N, 3] p, float[N, 3] q) {
            p = MatMul(x, w)
            q = Identity(x)
        },
        else_branch = e () => (int64[2, K] p, float[N, 3] q) {
            positive = Relu(x)
            found = NonZero(positive)
            p = Cast<to = 1>(found)
            q = Identity(x)
        }>
    y = Softmax(chosen)
}""".replace("int64[2, K]", "float[2, K]")


@without_twin
def test_branches_of_different_shapes(device):
    sets = both_ways(x=normal(5, 3), w=normal(3, 3)) + both_ways(x=normal(2, 3), w=normal(3, 3))
    device.check(BRANCHES, *sets)


def test_inspect_shows_the_wait_and_both_branches(reference):
    plan = reference.inspect(BRANCHES)
    assert "waits for the device" in plan and " if " in plan and "else" in plan


@without_compiler
def test_branches_of_different_ranks(device):
    model = """g (bool c, float[N, 3] x) => (float[K] y, int64[R] shape) <int64[1] all = {-1}> {
        chosen = If(c) <
            then_branch = t () => (float p) { p = ReduceSum<keepdims = 0>(x) },
            else_branch = e () => (float[N, 3] p) { p = Neg(x) }>
        y = Reshape(chosen, all)
        shape = Shape(chosen)
    }"""
    x = normal(4, 3)
    total, negated = [x.sum().reshape(1), np.zeros(0, np.int64)], [-x.ravel(), np.array([4, 3])]
    device.check(model, *both_ways(x=x), expected=[total, negated, total])


GUARDED_GATHER = """g (float[N] x, int64 i) => (float y) {
    n = Size(x)
    inside = Less(i, n)
    y = If(inside) <
        then_branch = t () => (float p) { v = Gather(x, i) p = Exp(v) },
        else_branch = e () => (float p) { p = Constant<value = float {-1}>() }>
}"""


@without_twin
def test_a_bad_index_in_the_branch_not_taken_is_no_error(device):
    device.check(GUARDED_GATHER, *({"x": normal(4), "i": np.array(i)} for i in (2, 4, 1 << 40)))


def test_small_branches_need_no_wait(reference):
    assert "waits" not in reference.inspect(GUARDED_GATHER)


def test_a_faulty_branch_fails_only_when_taken(reference):
    model = """g (bool c, float[2, 3] x) => (float[2, 3] y) <int64[1] five = {5}> {
        y = If(c) <
            then_branch = t () => (float[2, 3] p) { p = Neg(x) },
            else_branch = e () => (float[2, 3] p) { [faulty] p = Reshape(x, five) }>
    }"""
    x = normal(2, 3)
    assert np.array_equal(reference.run(model, {"c": np.array(True), "x": x})["y"], -x)
    inputs = reference.save_inputs({"c": np.array(False), "x": x})
    error = reference.tenon("run", reference.save(model), "--inputs", inputs, status=2).stderr
    assert "Reshape cannot turn [2, 3]" in error and "faulty" in error


# ---- Loop ----


def counts(*values, **inputs):
    return [inputs | {"n": np.array(n)} for n in values]


@pytest.mark.parametrize("flags", [[], ["--no-optimize"]])
@without_compiler
def test_carried_values_and_scan_outputs(device, flags):
    model = """g (int64 n, float[3] a, float[3] b, float limit)
        => (float[3] p, float[3] q, float[K, 3] all, int64[K] numbers) {
        go = Constant<value = bool {1}>()
        p, q, all, numbers = Loop(n, go, a, b) <body = l (int64 i, bool c, float[3] u, float[3] v)
            => (bool more, float[3] v2, float[3] sum, float[3] old, int64 number) {
            v2 = Identity(v)
            sum = Add(u, v)
            old = Identity(u)
            number = Mul(i, i)
            top = ReduceMax<keepdims = 0>(sum)
            more = Less(top, limit)
        }>
    }"""
    start = {"a": np.float32([0, 1, 2]), "b": np.float32([1, 1, 1])}
    sets = counts(5, 0, 1, -3, 1000, limit=np.float32(1e9), **start)
    device.check(model, *sets, flags=flags)


@without_compiler
def test_values_that_grow_and_shrink(device):
    model = """g (int64 n, float[2, P] past, float[S] pile) => (float[2, Q] grown, float[T] left)
        <int64[1] one = {1}, int64[1] end = {99999}> {
        go = Constant<value = bool {1}>()
        grown, left = Loop(n, go, past, pile) <body = l (int64 i, bool c, float[2, A] k, float[B] s)
            => (bool more, float[2, C] k2, float[D] s2) {
            more = Identity(c)
            squares = ReduceSumSquare(k, one)
            new = Cos(squares)
            k2 = Concat<axis = 1>(k, new)
            s2 = Slice(s, one, end)
        }>
    }"""
    sets = counts(4, 0, 11, past=normal(2, 3), pile=normal(7))
    device.check(model, *sets, *counts(3, past=normal(2, 0), pile=normal(2)))


@without_twin
def test_a_value_that_grows_by_what_the_data_says(device):
    model = """g (float[R, 4] x, float[1] first) => (float[K] kept) <float zero = {0}> {
        shape = Shape<end = 1>(x)
        n = Squeeze(shape)
        kept = Loop(n, "", first)
            <body = l (int64 i, bool c, float[A] all) => (bool more, float[B] all2) {
            more = Identity(c)
            row = Gather(x, i)
            positive = Greater(row, zero)
            some = Compress(row, positive)
            all2 = Concat<axis = 0>(all, some)
        }>
    }"""
    device.check(
        model, *({"x": x, "first": normal(1)} for x in (normal(70, 4), -np.ones((3, 4), "f")))
    )


@without_twin
def test_nested_loops_with_captures_and_shadowed_names(device):
    model = """g (int64 n, float[2] x, float[2] gain) => (float[2] y, float[K, 2] trace) {
        go = Constant<value = bool {1}>()
        y, trace = Loop(n, go, x) <body = outer (int64 i, bool c, float[2] x)
            => (bool more, float[2] x3, float[2] seen) {
            more = Identity(c)
            seen = Identity(x)
            step = Cast<to = 1>(i)
            x3 = Loop(i, c, x) <body = inner (int64 i, bool c, float[2] x)
                => (bool again, float[2] x2) {
                again = Identity(c)
                own = Cast<to = 1>(i)
                scaled = Mul(x, gain)
                moved = Sum(scaled, step, own)
                x2 = Sin(moved)
            }>
        }>
    }"""
    device.check(model, *counts(4, 0, 7, 7, x=normal(2), gain=normal(2)))


def test_a_carried_value_that_changes_its_rank(reference):
    model = """g (int64 n, float[2] x) => (int64[R] shape) <int64[1] first = {0}> {
        y = Loop(n, "", x) <body = l (int64 i, bool c, float[] u) => (bool more, float[] v) {
            more = Identity(c)
            v = Unsqueeze(u, first)
        }>
        shape = Shape(y)
    }"""
    expected = [[np.array([1] * n + [2])] for n in (2, 0, 3)]
    reference.check(model, *counts(2, 0, 3, x=normal(2)), expected=expected)


@without_compiler
def test_a_rank_that_depends_on_the_data_inside_a_loop(device):
    model = """g (float[N, 3] x) => (int64[N] ranks) {
        n = Shape<end = 1>(x)
        ranks = Loop(n, "") <body = l (int64 i, bool c) => (bool more, int64 rank) {
            more = Identity(c)
            row = Gather(x, i)
            positive = Relu(row)
            found = NonZero(positive)
            squeezed = Squeeze(found)
            shape = Shape(squeezed)
            rank = Size(shape)
        }>
    }"""
    device.check(model, {"x": normal(40, 3)})
    assert "decide" not in device.inspect(model)


@without_compiler
def test_carried_integers_wrap_around(device):
    model = """g (int64 n) => (int64 y, int8 small)
        <int64 seed = {1}, int64 factor = {1103515245}, int8 zero = {0}, int8 step = {50}> {
        y, small = Loop(n, "", seed, zero) <body = l (int64 i, bool c, int64 u, int8 s)
            => (bool more, int64 v, int8 t) {
            more = Identity(c)
            v = Mul(u, factor)
            t = Add(s, step)
        }>
    }"""
    wrapped = np.array(pow(1103515245, 7, 2**64), np.uint64).astype(np.int64)
    device.check(model, {"n": np.array(7)}, expected=[[wrapped, np.array(350 - 256, np.int8)]])


@without_compiler
def test_strings_and_narrow_types_pass_through_a_loop(device):
    model = """g (int64 n, string[2] words, float[3] x)
        => (string[2] text, string[N, 2] all, float[3] last) {
        start = Cast<to = 22>(x)
        text, codes, all = Loop(n, "", words, start)
            <body = l (int64 i, bool c, string[2] s, int4[3] u)
            => (bool more, string[2] t, int4[3] v, string[2] seen) {
            more = Identity(c)
            t = StringConcat(s, words)
            seen = Identity(s)
            wide = Cast<to = 1>(u)
            moved = Sub(x, wide)
            v = Cast<to = 22>(moved)
        }>
        last = Cast<to = 1>(codes)
    }"""
    inputs = {"n": np.array(2), "words": np.array(["a", "bc"]), "x": np.float32([1, -2, 3])}
    texts = [np.array(["aaa", "bcbcbc"]), np.array([["a", "bc"], ["aa", "bcbc"]])]
    device.check(model, inputs, expected=[[*texts, inputs["x"]]])


def test_a_scan_output_that_changes_its_shape_is_an_error(reference):
    model = """g (int64 n) => (int64[N, K] y) <int64 zero = {0}, int64 one = {1}> {
        [repeat] y = Loop(n, "") <body = l (int64 i, bool c) => (bool more, int64[K] r) {
            more = Identity(c)
            r = Range(zero, i, one)
        }>
    }"""
    inputs = reference.save_inputs({"n": np.array(3)})
    error = reference.tenon("run", reference.save(model), "--inputs", inputs, status=2).stderr
    assert "must keep its shape" in error and "repeat" in error


def test_a_scatter_into_a_carried_value(device):
    model = """g (int64 n, float[9, 4] table) => (float[9, 4] y, float[9, 4] original)
        <int64[2] cell = {1, 1}, int64[1] first = {0}> {
        y = Loop(n, "", table) <body = l (int64 i, bool c, float[9, 4] t)
            => (bool more, float[9, 4] u) {
            more = Identity(c)
            place = Reshape(i, cell)
            row = ReduceMean(t, first)
            u = ScatterND(t, place, row)
        }>
        original = Neg(table)
    }"""
    device.check(model, *counts(9, 3, 0, table=normal(9, 4)))


DECODER = """g (int64[1, 1] prompt, int64 n, int64 stop,
        float[1, 2, P, 8] keys, float[1, 2, P, 8] values)
    => (int64[1, 1] last, float[1, 2, Q, 8] k, float[1, 2, Q, 8] v, int64[T, 1, 1] tokens)
    <int64[4] heads = {1, 2, 1, 8}, int64[3] flat = {1, 1, 16}, int64[3] thirds = {16, 16, 16}> {
    go = Constant<value = bool {1}>()
    last, k, v, tokens = Loop(n, go, prompt, keys, values)
        <body = step (int64 i, bool c, int64[1, 1] token,
            float[1, 2, S, 8] k0, float[1, 2, S, 8] v0)
        => (bool more, int64[1, 1] next, float[1, 2, U, 8] k1, float[1, 2, U, 8] v1,
            int64[1, 1] out) {
        word = Gather(words, token)
        place = Gather(places, i)
        x = Add(word, place)
        qkv = MatMul(x, mix)
        q2, k2, v2 = Split<axis = 2>(qkv, thirds)
        q = Reshape(q2, heads)
        k3 = Reshape(k2, heads)
        v3 = Reshape(v2, heads)
        k1 = Concat<axis = 2>(k0, k3)
        v1 = Concat<axis = 2>(v0, v3)
        turned = Transpose<perm = [0, 1, 3, 2]>(k1)
        scores = MatMul(q, turned)
        weights = Softmax(scores)
        attended = MatMul(weights, v1)
        merged = Reshape(attended, flat)
        y = Add(x, merged)
        logits = MatMul(y, unembed)
        next = ArgMax<axis = 2, keepdims = 0>(logits)
        out = Identity(next)
        ends = Equal(next, stop)
        goes = Not(ends)
        more = Squeeze(goes)
    }>
}"""


@without_twin
def test_a_greedy_decoder_with_a_growing_cache(device):
    constants = {"words": normal(20, 16), "places": normal(40, 16), "unembed": normal(16, 20)}
    constants["mix"] = normal(16, 48) / 4

    def start(past, stop):
        cache = {"keys": normal(1, 2, past, 8), "values": normal(1, 2, past, 8)}
        return cache | {"prompt": np.array([[3]]), "n": np.array(30), "stop": np.array(stop)}

    device.check(DECODER, start(0, -1), start(5, -1), start(2, 7), constants=constants)


# ---- Scan ----


@without_twin
def test_scan_with_axes_and_directions(device):
    model = """g (float[2] start, float[2, T] x, float[T, 3] z)
        => (float[2] last, float[2, T] sums, float[T, 3] squares) {
        last, sums, squares = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1, 0],
            scan_output_directions = [0, 1],
            body = b (float[2] s, float[2] u, float[3] w)
                => (float[2] t, float[2] seen, float[3] square) {
                sum = Add(s, u)
                t = Tanh(sum)
                seen = Identity(t)
                square = Mul(w, w)
            }>
    }"""
    sets = [{"start": normal(2), "x": normal(2, t), "z": normal(t, 3)} for t in (6, 6, 6, 1, 20)]
    device.check(model, *sets)


@without_compiler
def test_scan_of_opset_8_pads_each_item(device):
    model = """g (int64[B] lengths, float[B, 2] start, float[B, T, 2] x)
        => (float[B, 2] last, float[B, T, 2] sums) {
        last, sums = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[2] s, float[2] u) => (float[2] t, float[2] seen) {
                t = Add(s, u)
                seen = Identity(t)
            }>
    }"""
    inputs = {"lengths": np.array([4, 1, 3]), "start": normal(3, 2), "x": normal(3, 4, 2)}
    device.check(model, inputs, opset=8)


# ---- Functions ----


@without_compiler
def test_functions_nest_and_take_attributes_overloads_and_their_own_opsets(device):
    model = """<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
    g (bool c, float[2, 3] x) => (float[2, 3] y, float[2, 3] z) {
        y = my.Outer<slope = 0.5>(c, x)
        z = my.Leak:twice(x)
    }
    <domain: "my", opset_import: ["" : 21, "my" : 1]>
    Outer <slope> (c, x) => (y) {
        y = If(c) <
            then_branch = t () => (float[2, 3] p) { p = my.Leak<alpha : float = @slope>(x) },
            else_branch = e () => (float[2, 3] p) { p = my.Leak(x) }>
    }
    <domain: "my", opset_import: ["" : 21]>
    Leak <alpha : float = 0.25> (x) => (y) { y = LeakyRelu<alpha : float = @alpha>(x) }
    <domain: "my", overload: "twice", opset_import: ["" : 6]>
    Leak (x) => (y) {
        low = Clip<min = 0.0>(x)
        y = Add(low, low)
    }"""
    x = normal(2, 3)
    expected = [[np.where(x < 0, x * a, x), 2 * np.maximum(x, 0)] for a in (0.5, 0.25, 0.5)]
    device.check(model, *both_ways(x=x), expected=expected)
