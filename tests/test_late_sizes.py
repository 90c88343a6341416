"""A network whose length comes from data, as a speech model's does, is planned like any other."""

import re

import numpy as np
import pytest

from support.exact import integers
from support.tilings import RETUNED

UNTUNED = {"TENON_CUDA_TUNE": "0"}
RNG = np.random.default_rng(0)


def stretched(rest, output="float[1, 32, L] y"):
    """`long` repeats each frame of x, up to a length that is an input."""
    return f"""g (float[1, 32, 4] x, int64 length) => ({output}) {{
        zero = Constant <value = int64 {{0}}> ()   one = Constant <value = int64 {{1}}> ()
        four = Constant <value = int64 {{4}}> ()
        places = Range(zero, length, one)   frames = Mod(places, four)
        long = Gather <axis = 2> (x, frames)   {rest} }}"""


def data(*lengths):
    return [{"x": integers(1, 32, 4, kind="float"), "length": np.int64(n)} for n in lengths]


def steps_of(plan):
    return [kind for kind in re.findall(r"^ +\d+  ([a-z]+) ", plan, re.M) if kind != "check"]


def test_an_instance_norm_takes_its_moments_in_one_sweep(device):
    model = stretched("""h = Conv <pads = [1, 1]> (long, w)
        mean = ReduceMean(h, last)   centred = Sub(h, mean)   squares = Mul(centred, centred)
        variance = ReduceMean(squares, last)   safe = Add(variance, small)   spread = Sqrt(safe)
        y = Div(centred, spread)""")
    constants = {"w": RNG.normal(size=(32, 32, 3)).astype("f"), "last": np.int64([2])}
    constants["small"] = np.float32(1e-3)
    device.check(model, *data(5, 64, 333), constants=constants, env=UNTUNED)
    plan = device.inspect(model, constants=constants, env=UNTUNED)
    assert device.name == "reference" or "uint64[" in plan


def test_a_convolution_also_writes_its_activation(cuda):
    model = stretched("""h = Conv <pads = [1, 1]> (long, w)   open = Relu(h)
        next = Conv <pads = [1, 1]> (open, v)   y = Add(next, h)""")
    constants = {
        name: integers(32, 32, 3, kind="float") * integers(32, 32, 3, kind="float") for name in "wv"
    }
    options = {"constants": constants, "env": UNTUNED, "flags": ["--precision=fp16"]}
    cuda.check(model, *data(1, 70, 9), **options, rtol=1e-3, atol=0.5)
    steps = steps_of(cuda.inspect(model, **options))
    assert steps[steps.index("conv") :][:2] == ["conv", "conv"]


@pytest.mark.parametrize(("after", "sizes"), [("Identity(p)", 2), ("Add(p, fixed)", 1)])
def test_it_is_timed_at_each_size_that_passes_the_host_s_checks(cuda, after, sizes):
    """Beside `fixed`, only 128 rows will do, which is also the guess."""
    model = f"""g (float[256, 256] x, bool[256] keep) => (float[N, 256] y) {{
        rows = Compress <axis = 0> (x, keep)   p = MatMul(rows, w)   y = {after} }}"""
    constants = {"w": integers(256, 256, kind="float"), "fixed": integers(128, 256, kind="float")}
    flags = ["-o", cuda.new_path("e.tenon"), "--verbose", "--precision=fp16"]
    env = RETUNED | {"TENON_CUDA_TILINGS": "2", "TENON_CUDA_SKIP": "streaming"}
    log = cuda.tenon("build", cuda.save(model, constants=constants), *flags, env=env).stderr
    timed = {int(rows) for rows in re.findall(r"matmul 1x(\d+)x256 over 256: +[\d.]+ us", log)}
    assert 128 in timed and max(timed) <= 256 and min(len(timed), 2) == sizes


def test_no_timing_takes_an_input_shorter_than_a_size_that_it_bounds(cuda):
    """The depth is guessed to be 64 of the 128, so there are never fewer rows than that."""
    model = """g (float16[1, L, L, 8] x, float16[1, L, 8, 1024] u, bool[1, L] keep)
        => (float16[1, L, 1024] y) {
        flat = Squeeze(keep, zero)   found = NonZero(flat)   count = Shape <start = 1> (found)
        n = Max(count, one)   some = Slice(x, zero, n, two)   others = Slice(u, zero, n, one)
        a = Reshape(some, rows)   b = Reshape(others, columns)   y = MatMul(a, b) }"""
    constants = {"zero": [0], "one": [1], "two": [2], "rows": [0, 0, -1], "columns": [1, -1, 1024]}
    path = cuda.save(model, constants={name: np.int64(x) for name, x in constants.items()})
    env = RETUNED | {"TENON_CUDA_TILINGS": "1"}
    log = cuda.tenon("build", path, "-o", cuda.new_path("e.tenon"), "--verbose", env=env).stderr
    assert min(map(int, re.findall(r"matmul 1x(\d+)x1024 over", log))) == 64
