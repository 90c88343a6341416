"""Maps that do not depend on each other, which share one launch on the GPU."""

import re

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)


def randoms(**shapes):
    return {name: np.float32(RANDOM.normal(size=shape)) for name, shape in shapes.items()}


def kernels_of(cuda, model, constants=None):
    plan = cuda.inspect(model, constants=constants, env={"TENON_CUDA_TUNE": "0"})
    return re.findall(r"^ +\d+  map .* by (bundle of \d+|\w+)", plan, re.MULTILINE)


def test_members_of_any_size_or_none(cuda):
    model = """g (float[A] a, float[B, 24] b, float[C, 3] c)
        => (float[A] x, float[B, 24] y, bool[C, 3] z) {
        x = Exp(a) y = Softmax(b) z = IsInf(c) }"""
    assert kernels_of(cuda, model) == ["bundle of 3"]
    sizes = [(1, 1, 1), (1000, 37, 129), (0, 5, 2), (130, 0, 0), (0, 0, 0)]
    cuda.check(model, *(randoms(a=a, b=(b, 24), c=(c, 3)) for a, b, c in sizes))


def test_a_map_follows_what_it_reads(cuda):
    model = """g (float[6, 40] a) => (float[6, 1] x, float[6, 1] y, float[6, 1] z) {
        first = Sin(a)
        x = ReduceMax(first, last)
        second = Cos(a)
        y = ReduceMin(second, last)
        both = Mul(first, second)
        z = ReduceSum(both, last) }"""
    constants = {"last": np.int64([1])}
    assert kernels_of(cuda, model, constants) == ["bundle of 2", "bundle of 3"]
    cuda.check(model, randoms(a=(6, 40)), constants=constants)


def test_members_that_need_their_own_kernels(cuda):
    model = """g (float[3, 1000] a, float[70, 90] b, float[5] c)
        => (float[3, 1] x, float[90, 70] y, float[5] z) {
        x = ReduceMax(a, last) y = Transpose(b) z = Neg(c) }"""
    constants = {"last": np.int64([1])}
    assert kernels_of(cuda, model, constants) == ["bundle of 3"]
    cuda.check(model, randoms(a=(3, 1000), b=(70, 90), c=5), constants=constants)


def test_more_maps_than_a_bundle_takes(cuda):
    outputs = ", ".join(f"float[{i + 1}] y{i}" for i in range(11))
    inputs = outputs.replace("y", "x")
    model = f"g ({inputs}) => ({outputs}) {{ {' '.join(f'y{i} = Sin(x{i})' for i in range(11))} }}"
    assert kernels_of(cuda, model) == ["bundle of 8", "bundle of 3"]
    cuda.check(model, randoms(**{f"x{i}": i + 1 for i in range(11)}))


def test_in_a_loop(cuda):
    model = """g (int64 n, float[5] a, float[N] b) => (float[5] x, float[N] y, float[T, 5] z) {
        x, y, z = Loop(n, , a, b) <body = step (int64 i, bool go, float[5] p, float[N] q)
            => (bool more, float[5] next_p, float[N] next_q, float[5] piece) {
            more = Identity(go) next_p = Sin(p) next_q = Cos(q) piece = Neg(p) }> }"""
    assert any(kernel.startswith("bundle") for kernel in kernels_of(cuda, model))
    cuda.check(model, {"n": np.array(40), **randoms(a=5, b=300)})


@pytest.mark.parametrize("past", ["7", "P"])
def test_a_decoder_rotates_and_grows_its_cache_in_one_launch(cuda, past):
    model = f"""g (float[2, 1, 16] q, float[2, 1, 16] k, float[2, 1, 16] v, float[16] scale,
                   float[2, {past}, 16] keys, float[2, {past}, 16] values)
        => (float[2, 1, 16] query, float[2, ?, 16] all_keys, float[2, ?, 16] all_values) {{
        low, high = Split<axis = -1, num_outputs = 2>(k)
        negated = Neg(high)
        turned = Concat<axis = -1>(negated, low)
        scaled = Mul(turned, scale)
        key = Add(k, scaled)
        all_keys = Concat<axis = 1>(keys, key)
        all_values = Concat<axis = 1>(values, v)
        query = Mul(q, scale) }}"""
    assert kernels_of(cuda, model) == ["bundle of 3"]
    new, old = (2, 1, 16), (2, 7, 16)
    cuda.check(model, randoms(q=new, k=new, v=new, scale=16, keys=old, values=old))
