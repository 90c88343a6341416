"""Attention with a bias for each head: tables of positions, ALiBi, and Transformer-XL's shift."""

import re

import numpy as np
import pytest

from support.devices import untuned_on_twin
from support.plans import checked_steps, count

rng = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min
HEADS, DEPTH, LENGTH = 4, 16, 260
FORMS = ["attention mma", "attention wgmma", "attention pipeline"]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def layers(score, ports):
    """Two layers, in which `score` makes t of s."""
    layer = f"s = MatMul(x, k) {score} w = Softmax(t) next = MatMul(w, v)"
    first = re.sub(r"\b(s|t|u|w|next)\b", r"\g<1>0", layer)
    second = re.sub(r"\bx\b", "next0", layer)
    operand = f"float[B, {HEADS}, {LENGTH}, {DEPTH}]"
    return f"""g ({operand} x, float[B, {HEADS}, {DEPTH}, {LENGTH}] k, {operand} v, {ports})
        => ({operand} next) {{ SHARED {first} {second} }}"""


def operands(batch):
    shape = (batch, HEADS, LENGTH, DEPTH)
    return {"x": normal(*shape) / 4, "k": normal(*shape).swapaxes(2, 3) / 2, "v": normal(*shape)}


def padding(batch):
    """One sample sees nothing, and one has a hole."""
    keep = np.arange(LENGTH) < rng.integers(1, LENGTH, (batch, 1, 1, 1))
    keep[0], keep[1, ..., :140], keep[1, ..., 5:9] = False, True, False
    return keep


def batch_for(cuda):
    """Enough scores for spans to be worth their step."""
    return 3 if cuda.name == "twin" else 12


def check(cuda, form, model, constants, inputs, env=None):
    env = {"TENON_CUDA_ONLY": form, "TENON_PRINT_IR": "1", "TENON_TWIN_ARCH": "90"} | (env or {})
    options = {"flags": ["--precision=fp16", "--verbose"], "env": env, "rtol": 4e-3, "atol": 4e-3}
    log = cuda.check(model, inputs, constants=constants, **options).stderr
    assert re.search(f"(?=attention).*{form}", log)
    return log


def has_spans(log):
    return all("-inf" in line for line in log.splitlines() if "= attention" in line)


POSITIONS = "rows = Gather(table, buckets) bias = Transpose<perm = [2, 0, 1]>(rows) "


def positions():
    return {
        "table": normal(9, HEADS),
        "buckets": rng.integers(0, 9, (LENGTH, LENGTH)),
        "lowest": LOWEST,
        "zero": np.float32(0),
    }


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("shared", "score"),
    [
        ("mask = Where(keep, zero, lowest)", "u = Add(s, bias) t = Add(u, mask)"),
        ("mask = Where(keep, zero, lowest) both = Add(bias, mask)", "t = Add(s, both)"),
        ("both = Where(keep, bias, lowest)", "t = Add(s, both)"),
        ("", "u = Add(s, bias) t = Where(keep, u, lowest)"),
    ],
)
def test_a_table_of_positions_under_padding(cuda, form, shared, score):
    model = layers(score, f"bool[B, 1, 1, {LENGTH}] keep").replace("SHARED", POSITIONS + shared)
    batch = batch_for(cuda)
    inputs = operands(batch) | {"keep": padding(batch)}
    log = check(cuda, form, model, positions(), inputs, untuned_on_twin(cuda) if shared else {})
    assert has_spans(log)
    assert f"float32[{HEADS}, {LENGTH}, 264]" in log


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("slope", [0.1, 1000])
def test_alibi_under_a_causal_mask(cuda, form, slope):
    """The steep slope outweighs the mask, so that the keys which that lowers still count."""
    ports = f"float[B, {HEADS}, 1, {LENGTH}] bias"
    model = layers("u = Add(s, bias) t = Add(u, mask)", ports).replace("SHARED", "")
    batch = batch_for(cuda)
    bias = slope * np.arange(LENGTH, dtype="f4") * np.ones((batch, HEADS, 1, 1), "f4")
    mask = np.where(np.tri(LENGTH), 0, -70_000).astype("f4")
    inputs = operands(batch) | {"bias": bias * np.float32([1, 2, 3, 4])[:, None, None]}
    assert has_spans(check(cuda, form, model, {"mask": mask}, inputs))


def test_positions_times_a_gate_are_not_stored(cuda):
    ports = f"float[B, {HEADS}, {LENGTH}, 1] gate"
    model = layers("u = Mul(gate, bias) t = Add(s, u)", ports).replace("SHARED", POSITIONS)
    inputs = operands(2) | {"gate": normal(2, HEADS, LENGTH, 1)}
    log = check(cuda, "attention mma", model, positions(), inputs)
    assert f"float32[{HEADS}, {LENGTH}, 264]" in log


SHIFTS = {
    "conformer": """padded = Pad(far, one_before) tall = Reshape(padded, tall_shape)
        cut = Slice(tall, one, end, two) shifted = Reshape(cut, own_shape)""",
    "xlnet": """tall = Reshape(far, tall_shape) cut = Slice(tall, one, end, two)
        shifted = Reshape(cut, own_shape)""",
}


@pytest.mark.parametrize("kind", SHIFTS)
@pytest.mark.parametrize("own_vectors", [True, False])
def test_shifted_positions_need_no_matmul_of_their_own(cuda, kind, own_vectors):
    model = f"""g (float[2, 3, L, 16] q, float[2, 3, 16, L] k, float[2, 3, L, 16] v)
        => (float[2, 3, L, 16] y) {{
        length = Shape<start = 2, end = 3>(q) twice = Add(length, length) less = Sub(twice, one)
        table = Slice(positions, zero, {"less" if kind == "conformer" else "twice"}, two)
        tall_shape = Concat<axis = 0>(batch, twice, length)
        own_shape = Concat<axis = 0>(batch, length, less)
        for_keys = Add(q, u) for_table = Add(q, {"w" if own_vectors else "u"})
        far = MatMul(for_table, table) {SHIFTS[kind]} near = Slice(shifted, zero, length, three)
        s = MatMul(for_keys, k) t = Add(s, near) p = Softmax(t) y = MatMul(p, v) }}"""
    lists = {"zero": [0], "one": [1], "two": [2], "three": [3], "end": [2**62], "batch": [2, 3]}
    constants = {name: np.int64(numbers) for name, numbers in lists.items()}
    constants |= {"one_before": np.int64([0, 0, 0, 1, 0, 0, 0, 0])}
    constants |= {"u": normal(3, 1, 16) / 4, "w": normal(3, 1, 16) / 4}
    constants |= {"positions": normal(3, 16, 600) / 2}
    data_sets = [
        {"q": normal(2, 3, n, 16) / 2, "k": normal(2, 3, 16, n) / 2, "v": normal(2, 3, n, 16)}
        for n in (37, 1, 2, 100)
    ]
    steps = checked_steps(cuda, model, constants, *data_sets, tolerance=4e-3)
    assert (count(steps, "attention"), count(steps, "matmul")) == (1, 0)
