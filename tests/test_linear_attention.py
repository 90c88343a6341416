"""Products with sums over all tokens, which outgrow float16."""

import re

import numpy as np
import pytest

from support import as_model, expected_outputs
from support.plans import FP16, checked_steps

rng = np.random.default_rng(0)

# The divisor is a further column of the sums, a further row, or a product of its own.
FORMS = {
    "column": """ones = Pad(v, one_more, one, last) kt = Transpose<perm = [0, 2, 1]>(keys)
        sums = MatMul(kt, ones) all = MatMul(queries, sums)
        mixed, total = Split<axis = 2>(all, widths) y = Div(mixed, total)""",
    "row": """ones = Pad(v, one_more, one, last) vt = Transpose<perm = [0, 2, 1]>(ones)
        qt = Transpose<perm = [0, 2, 1]>(queries) sums = MatMul(vt, keys) all = MatMul(sums, qt)
        mixed, total = Split<axis = 1>(all, widths) safe = Add(total, one) yt = Div(mixed, safe)
        y = Transpose<perm = [0, 2, 1]>(yt)""",
    "apart": """sums = Einsum<equation = "bnd,bne->bde">(keys, v)
        heap = ReduceSum<keepdims = 0>(keys, tokens)
        total = Einsum<equation = "bnd,bd->bn">(queries, heap) safe = Add(total, one)
        share = Reciprocal(safe) y = Einsum<equation = "bnd,bde,bn->bne">(queries, sums, share)""",
}
CONSTANTS = {"one_more": [0, 1], "one": np.float32(1), "last": [2], "widths": [16, 1]}
CONSTANTS["tokens"] = [1]


def layer(form, size):
    operands = ", ".join(f"float[{size}, 16] {name}" for name in "qkv")
    text = f"g ({operands}) => (y) {{ queries = Abs(q) keys = Abs(k) {FORMS[form]} }}"
    return as_model(text, constants=CONSTANTS)


def operands(tokens, gain):
    q, k, v = rng.normal(1, 1, (3, 2, tokens, 16)).astype(np.float32)
    return {"q": q * gain, "k": k * gain, "v": v}


@pytest.mark.parametrize("form", FORMS)
def test_sums_beyond_float16(device, form):
    data_sets = [operands(200, gain) for gain in (1000, 30, 1)]
    checked_steps(device, layer(form, "2, 200"), None, *data_sets, tolerance=2e-3)


@pytest.mark.parametrize("form", FORMS)
def test_at_any_length(cpu, form):
    data_sets = [operands(tokens, 300) for tokens in (500, 1, 0)]
    checked_steps(cpu, layer(form, "B, N"), None, *data_sets, tolerance=2e-3)


def test_a_column_of_zeros_or_infinities_keeps_to_itself(device):
    model, inputs = layer("column", "2, 200"), operands(200, 30)
    inputs["v"][0, :, 3] = 0
    inputs["v"][1, 7, 5] = np.inf
    found = device.run(model, inputs, flags=FP16, env={"TENON_CUDA_TUNE": "0"})["y"]
    np.testing.assert_allclose(found, *expected_outputs(model, inputs), rtol=2e-3)


def test_the_ragged_column_keeps_both_products_on_tensor_cores(cuda):
    steps = checked_steps(cuda, layer("column", "2, 200"), None, operands(200, 1), tolerance=2e-3)
    products = [step.text for step in steps if step.primitive == "matmul"]
    assert len(products) == 2
    assert all("24] from float16" in text and "plain loops" not in text for text in products)


@pytest.mark.parametrize("flags", [[], ["--no-optimize"]])
def test_a_wide_head_of_open_length(device, flags):
    model = f"""g (float[1, N, 72] queries, float[1, N, 72] keys, float[1, N, 72] v) => (y) {{
        {FORMS["apart"]} }}"""
    q, k, v = rng.uniform(5, 20, (3, 1, 600, 72)).astype(np.float32)
    inputs = {"queries": q, "keys": k, "v": v}
    checked_steps(device, model, CONSTANTS, inputs, tolerance=2e-3, flags=FP16 + flags)


@pytest.mark.parametrize("case", ["large queries", "faint keys"])
def test_sums_that_fit_are_not_scaled(device, case):
    model, inputs = layer("apart", "2, 200"), operands(200, 1)
    if case == "large queries":
        inputs["q"] *= 4000
        inputs["k"] /= 1000
    else:
        inputs["k"] *= np.float32([100] + [1e-3] * 15)
        inputs["q"] *= np.float32([0] + [100] * 15)
    checked_steps(device, model, None, inputs, tolerance=2e-3)


def test_compare_knows_that_they_fit(cpu):
    arguments = [cpu.save(layer("column", "2, 200")), "-i", cpu.save_inputs(operands(200, 1000))]
    assert "PASS" in cpu.tenon("compare", *arguments, *FP16).stdout


@pytest.mark.parametrize(("axis", "is_scaled"), [(2, False), (1, True)])
def test_a_mean_under_a_softmax_over_the_tokens_needs_no_scale(cpu, axis, is_scaled):
    model = f"""g (float[2, 16, 200] k, float[2, 200, 16] v, float[2, 200, 16] q) => (y) {{
        shares = Softmax<axis = {axis}>(k) sums = MatMul(shares, v) y = MatMul(q, sums) }}"""
    path, env = cpu.save(model), {"TENON_PRINT_IR": "1"}
    assert ("abs(" in cpu.tenon("inspect", path, "-v", *FP16, env=env).stderr) == is_scaled


def test_fewer_tokens_than_twice_the_width(cpu):
    model = """g (float[1, 120, 64] q, float[1, 64, 120] k, float[1, 120, 64] v) => (y) {
        sums = MatMul(k, v) mixed = MatMul(q, sums) heap = ReduceSum(k, last)
        total = MatMul(q, heap) y = Div(mixed, total) }"""
    q, k, v = rng.uniform(0, 5, (3, 1, 120, 64)).astype(np.float32)
    inputs = {"q": q, "k": k.reshape(1, 64, 120), "v": v}
    checked_steps(cpu, model, CONSTANTS, inputs, tolerance=2e-3)


def streaming(tokens, read, update="state = Add(before, sums)"):
    """The last column of the values is the divisor's."""
    operands = ", ".join(f"float[2, {tokens}, 16] {name}" for name in "qkv")
    return f"""g ({operands}, float[2, 16, 17] before) => (y, state) {{
        queries = Abs(q) keys = Abs(k) ones = Pad(v, one_more, one, last)
        kt = Transpose<perm = [0, 2, 1]>(keys) sums = MatMul(kt, ones) {update}
        all = MatMul(queries, {read}) mixed, total = Split<axis = 2>(all, widths)
        y = Div(mixed, total) }}"""


@pytest.mark.parametrize(
    ("tokens", "read"), [(1, "state"), (8, "before"), (64, "state"), ("N", "before")]
)
def test_a_carried_state_beyond_float16(device, tokens, read):
    inputs = operands(64 if tokens == "N" else tokens, 60)
    inputs["before"] = rng.uniform(1e5, 1e6, (2, 16, 17)).astype(np.float32)
    checked_steps(device, streaming(tokens, read), CONSTANTS, inputs, tolerance=2e-3)


BLOCKS = " ".join(
    f"n{i} = Tanh(x{i}) g{i} = Mul(n{i}, x{i}) x{i + 1} = Sub(n{i}, g{i})" for i in range(8)
)
SUMS = "kt = Transpose<perm = [0, 2, 1]>(k) heap = ReduceSum(kt, last) z2 = Add(z, heap)"
UPDATES = {
    "plain": (2, f"{SUMS} o = MatMul(kt, v)"),
    "one for the batch": (1, f"{SUMS} o = MatMul(kt, v)"),
    "scaled": (2, f"{SUMS} sums = MatMul(kt, v) o = Div(sums, four)"),
    "delta": (2, f"{SUMS} a = MatMul(k, s) b = MatMul(k, z) c = Div(a, b) e = Sub(v, c) "
              "o = MatMul(kt, e)"),
}  # fmt: skip


@pytest.mark.parametrize("update", UPDATES)
def test_a_state_that_is_read_long_before_its_update(device, update):
    batch, nodes = UPDATES[update]
    ports = ", ".join(f"float[2, 32, 16] {name}" for name in "qkv")
    model = f"""g ({ports}, float[{batch}, 16, 16] s, float[{batch}, 16, 1] z) => (x8, s2, z2) {{
        n = MatMul(q, s) d = MatMul(q, z) x0 = Div(n, d) {BLOCKS} {nodes} s2 = Add(s, o) }}"""
    inputs = dict(zip("qkv", rng.uniform(0, 1, (3, 2, 32, 16)).astype("f"), strict=True))
    for name, width in [("s", 16), ("z", 1)]:
        inputs[name] = rng.uniform(1e5, 1e6, (batch, 16, width)).astype("f")
    checked_steps(device, model, {"last": [2], "four": np.float32(4)}, inputs, tolerance=2e-3)


def test_a_divisor_with_a_state_of_its_own(device):
    model = """g (float[2, 16] q, float[2, 16] k, float[2, 16] v, float[2, 16, 16] sums,
        float[2, 16] heap) => (y, more_sums, more_heap) {
        outer = Einsum<equation = "bd,be->bde">(k, v) more_sums = Add(sums, outer)
        more_heap = Add(heap, k) total = Einsum<equation = "bd,bd->b">(q, more_heap)
        share = Reciprocal(total) y = Einsum<equation = "bd,bde,b->be">(q, more_sums, share) }"""
    inputs = dict(zip("qkv", rng.uniform(0, 3, (3, 2, 16)), strict=True))
    inputs |= {"sums": rng.uniform(1e5, 1e6, (2, 16, 16)), "heap": rng.uniform(1e5, 1e6, (2, 16))}
    checked_steps(
        device, model, None, {k: x.astype("f") for k, x in inputs.items()}, tolerance=2e-3
    )


def test_a_key_is_not_taken_for_the_state_that_it_is_added_to(cpu):
    model = """g (float[2, 16, 1] k, float[2, 1, 16] q, float[2, 1, 16] v, float[2, 16, 16] sums,
        float[2, 16, 1] heap) => (y, more_sums, more_heap) {
        outer = MatMul(k, v) more_sums = Add(sums, outer) more_heap = Add(k, heap)
        mixed = MatMul(q, more_sums) total = MatMul(q, more_heap) y = Div(mixed, total) }"""
    inputs = {name: rng.uniform(0, 3, (2, 1, 16)) for name in "qv"}
    inputs["k"] = rng.uniform(0, 3, (2, 16, 1))
    inputs |= {"sums": rng.uniform(1e5, 1e6, (2, 16, 16)), "heap": 1e5 + inputs["k"]}
    checked_steps(cpu, model, None, {k: x.astype("f") for k, x in inputs.items()}, tolerance=2e-3)


@pytest.mark.parametrize("chunks", [3, "N"])
def test_a_state_that_a_scan_carries(cpu, chunks):
    ports = ", ".join(f"float[{chunks}, 8, 16] {name}" for name in "qkv")
    model = f"""g ({ports}, float[16, 16] before) => (after, y) {{
        after, y = Scan<num_scan_inputs = 3, body = b (old, a, b, c) => (new, mixed) {{
            bt = Transpose(b) sums = MatMul(bt, c) new = Add(old, sums) all = MatMul(a, new)
            peak = ReduceMax(all) mixed = Div(all, peak) }}>(before, q, k, v) }}"""
    inputs = dict(zip("qkv", rng.uniform(0, 3, (3, 3, 8, 16)).astype("f"), strict=True))
    inputs["before"] = rng.uniform(1e5, 1e6, (16, 16)).astype("f")
    checked_steps(cpu, model, None, inputs, tolerance=2e-3)


@pytest.mark.parametrize(
    ("ports", "nodes"),
    [
        ("float[2, 64, 64] x", "h = MatMul(x, w) sum = Add(x, h) y = MatMul(sum, w)"),
        (
            "float[2, 64, 64] x, float[2, 64, 64] a",
            "h = MatMul(a, x) sum = Add(x, h) y = MatMul(a, sum)",
        ),
        ("float[2, 64, 64] x, float[64] b", "h = MatMul(x, x) sum = Add(h, b) y = MatMul(sum, x)"),
    ],
)
def test_a_stream_or_a_bias_is_no_state(cpu, ports, nodes):
    constants = {"w": rng.normal(size=(64, 64)).astype("f")} if " w)" in nodes else None
    path = cpu.save(f"g ({ports}) => (y, sum) {{ {nodes} }}", constants=constants)
    printed = cpu.tenon("inspect", path, "-v", *FP16, env={"TENON_PRINT_IR": "1"}).stderr
    assert re.search(r"float16\[2, 64, 64\] = map .* \+ .*# sum", printed)


def test_a_state_that_decays_needs_no_scale(cpu):
    model = streaming(64, "state", "kept = Mul(before, decay) state = Add(kept, sums)")
    path = cpu.save(model, constants=CONSTANTS | {"decay": np.float32(0.5)})
    assert "max(" not in cpu.tenon("inspect", path, "-v", *FP16, env={"TENON_PRINT_IR": "1"}).stderr
