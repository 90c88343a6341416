"""The cpu device's own kernels and generated loops, through whole models."""

import os
import re
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from support import CASES, ROOT, as_model, expected_outputs, tenon
from support.attention import CAUSAL, KEPT, LOWEST, added, check, filled

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (rng.normal(size=shape) * scale).astype("f")


def small(dtype, *shape):
    return rng.integers(-3, 4, shape).astype(dtype)


def test_every_kind_of_convolution(cpu, isa):
    model = """g (float[N, 3, H, W] x) => (float[N, 6, P, Q] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wa, bias)                   ar = Relu(a)
        b = Conv <pads = [1, 1, 1, 1]> (ar, wb, bias)                  br = Add(b, ar)
        c = Conv <pads = [2, 2, 2, 2], group = 48> (br, wc, bias)      cr = HardSwish(c)
        d = Conv <pads = [1, 0, 1, 2], group = 12> (cr, wd)
        e = Conv <strides = [2, 1], pads = [1, 1, 1, 1], group = 2> (d, we)
        f = Conv <group = 40, dilations = [1, 2], pads = [0, 2, 1, 2]> (e, wf)
        y = Conv(f, wy) }"""
    shapes = {"wa": (48, 3, 3, 3), "wb": (48, 48, 3, 3), "wc": (48, 1, 5, 5), "wd": (48, 4, 3, 3)}
    shapes |= {"we": (40, 24, 3, 3), "wf": (40, 1, 2, 3), "wy": (6, 40, 1, 1), "bias": (48,)}
    constants = {k: normal(*shape, scale=np.prod(shape[1:]) ** -0.5) for k, shape in shapes.items()}
    sizes = [(2, 3, 17, 22), (1, 3, 3, 2), (1, 3, 1, 130)]
    cpu.check(model, *({"x": normal(*size)} for size in sizes), constants=constants, env=isa)
    plan = cpu.inspect(model, constants=constants, env=isa)
    assert all(f"{kind} convolution" in plan for kind in ("Winograd", "depthwise", "grouped"))


def test_groups_of_every_width(cpu, isa):
    # The groups, one's channels and filters, and the window. Some need several bands of groups.
    forms = [(33, 8, 8, 3), (7, 24, 24, 3), (5, 3, 7, 5), (67, 16, 5, 1), (3, 2, 72, 2)]
    forms += [(4, 64, 64, 3), (2, 2, 3, 17)]
    nodes, inputs, outputs, constants = [], [], [], {}
    for i, (groups, channels, filters, window) in enumerate(forms):
        pads = [window // 2, window - 1, window // 2, 0]
        conv = f"Conv <group = {groups}, pads = {pads}, strides = [{1 + i % 2}, 1]>"
        nodes += [f"y{i} = {conv} (x{i}, w{i}, b{i})", f"c{i} = {conv} (x{i}, v{i})"]
        nodes += [f"z{i} = Relu(c{i})"]
        inputs += [f"float[N, {groups * channels}, H, W] x{i}"]
        outputs += [f"float[N, {groups * filters}, P{i}, W] {name}{i}" for name in "yz"]
        for name in "wv":
            constants[f"{name}{i}"] = small("f", groups * filters, channels, window, window)
        constants[f"b{i}"] = small("f", groups * filters)
    model = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    feeds = [
        {f"x{i}": small("f", n, form[0] * form[1], h, w) for i, form in enumerate(forms)}
        for n, h, w in [(2, 9, 11), (1, 1, 1)]
    ]
    cpu.check(model, *feeds, constants=constants, env=isa, rtol=0, atol=0)


def test_winograd_is_an_optional_optimisation(cpu):
    model = "g (float[1, 32, 18, 18] x) => (float[1, 32, 16, 16] y) { y = Conv(x, w) }"
    constants, inputs = {"w": small("f", 32, 32, 3, 3)}, {"x": small("f", 1, 32, 18, 18)}
    cpu.check(model, inputs, constants=constants, rtol=0, atol=0, flags=["--no-optimize"])


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("dilations = [2, 2], pads = [2, 2, 2, 2]", "Winograd"),
        ("dilations = [3, 1], pads = [6, 0, 1, 1]", "Winograd"),
        ("dilations = [2, 4]", "Winograd"),
        ("dilations = [2, 2], pads = [1, 2, 1, 2]", "direct"),
    ],
)
def test_a_dilated_window_takes_its_grids_as_images(cpu, attributes, kernel):
    constants = {"w": normal(32, 32, 3, 3, scale=0.05), "b": normal(32)}
    model = f"""g (float[N, 32, H, W] x) => (float[N, 32, A, B] y) {{
        z = Conv<{attributes}>(x, w, b) y = Relu(z) }}"""
    options = {"constants": constants, "flags": ["--shape=x:2x32x29x37"]}
    cpu.check(model, {"x": normal(2, 32, 29, 37)}, {"x": normal(1, 32, 9, 10)}, **options)
    cpu.check(model, {"x": normal(2, 32, 29, 37)}, {"x": normal(1, 32, 9, 10)}, constants=constants)
    assert f"{kernel} convolution" in cpu.inspect(model, **options)


def test_a_window_too_wide_for_the_depthwise_kernel(cpu):
    model = """g (float[1, 2, 9100] x) => (float[1, 2, 100] y) {
        y = Conv <group = 2, dilations = [4500]> (x, w) }"""
    cpu.check(model, {"x": normal(1, 2, 9100)}, constants={"w": normal(2, 1, 3)})


LOOPS = {
    "joined rows": "j = Concat <axis = -1> (x, z, x)   y = Tanh(j)",
    "padded rows": "pads = Constant <value_ints = [0, 1, 3, 0, 0, 5]> ()   y = Pad(x, pads)",
    "pooled joined rows": """j = Concat <axis = -1> (x, z)
        y = ReduceMax(j, one)""",
    "normalised joined rows": "j = Concat <axis = -1> (z, x)   y = Softmax(j)",
    "transposed and flattened": """t = Transpose <perm = [0, 2, 1]> (x)   f = Flatten(t)
        s = Sigmoid(f)   y = Softmax(s)""",
    "transposed": "t = Transpose <perm = [2, 0, 1]> (x)   y = Erf(t)",
    "shuffled": """a = Unsqueeze(x, last)   n = Neg(a)   j = Concat <axis = -1> (a, n)
        y = Flatten <axis = 2> (j)""",
    "few columns": "s = Exp(z)   y = Transpose <perm = [1, 0, 2]> (s)",
    "shared work": """e = Erf(x)   s = Sigmoid(e)   t = Tanh(s)   a = Unsqueeze(s, one)
        b = Unsqueeze(t, one)   y = Concat <axis = 1> (a, b)""",
}


@pytest.mark.parametrize("bound", [False, True])
def test_loops_that_are_cut_unrolled_or_turned(cpu, bound):
    names, nodes = [f"y{i}" for i in range(len(LOOPS))], ""
    for i, text in enumerate(LOOPS.values()):
        own = as_model(f"g (x, z, one, last) => (y) {{ {text} }}").graph.node
        for node in own:
            for names_of in (node.input, node.output):
                names_of[:] = [n if n in ("x", "z", "one", "last") else f"{n}{i}" for n in names_of]
        nodes = [*nodes, *own]
    model = as_model(f"g (float[A, B, C] x, float[A, B, 3] z) => ({', '.join(names)}) {{}}")
    model.graph.node.extend(nodes)
    for port in model.graph.output:
        port.type.tensor_type.elem_type = 1
    sizes = [(2, 300, 48)] if bound else [(2, 300, 48), (3, 5, 2101), (1, 1, 1), (17, 9, 7)]
    data = [{"x": normal(*size), "z": normal(*size[:2], 3)} for size in sizes]
    flags = ["--shape=x:2x300x48", "--shape=z:2x300x3"] * bound + ["--threads=3"]
    cpu.check(model, *data, constants={"one": [1], "last": [-1]}, flags=flags)


def test_exp_erf_tanh_and_atan_are_within_three_units_in_the_last_place(cpu, isa):
    from math import erf

    model = "g (float[N] x) => (float[N] a, float[N] b, float[N] c, float[N] d)"
    model += "{ a = Exp(x)   b = Erf(x)   c = Tanh(x)   d = Atan(x) }"
    x = np.arange(0, 0x42B00000, 40009, dtype=np.uint32).view("f")
    x = np.concatenate([x, -x, np.float32([-100, np.inf, -np.inf, np.nan])])
    found, wide = cpu.run(model, {"x": x}, env=isa), x.astype("d")
    for name, exact in {
        "a": np.exp(wide),
        "b": np.vectorize(erf)(wide),
        "c": np.tanh(wide),
        "d": np.arctan(wide),
    }.items():
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(found[name][~finite], exact[~finite])
        places = abs(found[name][finite] - exact[finite]) / np.spacing(
            abs(exact[finite]).astype("f")
        )
        assert places.max() <= 3, name


def test_products_of_codes_are_exact(cpu, isa):
    model = """g (uint8[N, 5, 9, 7] x, uint8[N, M, 150] a, int8[N, 150, 9] v)
        => (float[N, 40, 9, 7] cf, float[N, M, 70] pf, float[N, M, 9] qf) {
        c = ConvInteger <pads = [1, 1, 1, 1]> (x, w, zero)   cf = Cast <to = 1> (c)
        p = MatMulInteger(a, b, zero)                        pf = Cast <to = 1> (p)
        q = MatMulInteger(a, v)                              qf = Cast <to = 1> (q) }"""

    def codes(dtype, *shape):
        return rng.integers(0, 256, shape, np.uint8).view(dtype)

    constants = {"w": codes("b", 40, 5, 3, 3), "b": codes("b", 150, 70), "zero": np.uint8(101)}
    data = [
        {"x": codes("B", n, 5, 9, 7), "a": codes("B", n, m, 150), "v": codes("b", n, 150, 9)}
        for n, m in [(1, 1), (2, 55)]
    ]
    cpu.check(model, *data, constants=constants, oracle="reference", rtol=0, atol=0, env=isa)
    if isa.get("TENON_CPU_ISA") != "portable":
        assert cpu.inspect(model, constants=constants, env=isa).count("int8 x int8") == 3


def test_four_bit_weights_stay_packed(cpu, isa):
    model = """g (float[N, 200] x) => (float[N, 45] y) {
        wd = DequantizeLinear <axis = 0, block_size = 32> (w, s, z)
        p = Gemm(x, wd, bias)
        y = Relu(p) }"""
    w, z = (rng.integers(0, 16, (n, 45), np.uint8).view(ml_dtypes.uint4) for n in (200, 7))
    constants = {"w": w, "z": z, "s": normal(7, 45, scale=0.02), "bias": normal(45)}
    data = [{"x": normal(rows, 200)} for rows in (1, 2, 60)]
    cpu.check(model, *data, constants=constants, oracle="reference", env=isa)
    assert "x 4 bits" in cpu.inspect(model, constants=constants, env=isa)


def test_rows_summed_from_a_large_table(cpu):
    model = """g (int64[N, M] picks) => (float[N, 1, 40] y) {
        rows = Gather(table, picks)   y = ReduceSum(rows, one) }"""
    data = [{"picks": rng.integers(-60000, 60000, shape)} for shape in [(5, 30), (1, 1)]]
    cpu.check(model, *data, constants={"table": normal(60000, 40), "one": [1]})


def test_the_count_of_threads_changes_no_bit(cpu):
    model = """g (float[N, 300] x) => (float[N, 300] y) {
        h = MatMul(x, u)   t = Tanh(h)   p = MatMul(t, v)   y = Softmax(p) }"""
    constants = {"u": normal(300, 500, scale=0.1), "v": normal(500, 300, scale=0.1)}
    inputs = {"x": normal(700, 300)}
    runs = [cpu.run(model, inputs, constants=constants, flags=[f"--threads={n}"]) for n in (1, 5)]
    np.testing.assert_array_equal(runs[0]["y"], runs[1]["y"])
    [expected] = expected_outputs(as_model(model, constants=constants), inputs)
    np.testing.assert_allclose(runs[0]["y"], expected, rtol=1e-4, atol=1e-7)


def test_an_engine_runs_on_another_instruction_set(cpu, tmp_path):
    """$TENON_OTHER_BUILD names a build for another architecture, to take turns with."""
    model = CASES / "core" / "bert_dynamic" / "model.onnx"
    other = ROOT / os.environ.get("TENON_OTHER_BUILD", os.environ.get("TENON_BUILD", "build"))

    def on_the_other(*arguments):
        portable = {} if "TENON_OTHER_BUILD" in os.environ else {"TENON_CPU_ISA": "portable"}
        command = [other / "tenon", *arguments, "--device=cpu"]
        subprocess.run(command, env=os.environ | portable, check=True, capture_output=True)

    inputs = ["--inputs", model.with_name("test_data_set_0")]
    expected = cpu.run(model, flags=inputs)
    cpu.tenon("build", model, "-o", tmp_path / "ours.tenon")
    on_the_other("build", model, "-o", tmp_path / "theirs.tenon")
    inputs.append("--trust-host-code")
    on_the_other("run", tmp_path / "ours.tenon", *inputs, "--outputs", tmp_path / "theirs.npz")
    for found in (
        np.load(tmp_path / "theirs.npz"),
        cpu.run(tmp_path / "theirs.tenon", flags=inputs),
    ):
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5)


def test_an_engine_s_code_serves_whichever_compiler_made_it(cpu, tmp_path):
    model, engine = cpu.save("g (float[3] x) => (float[3] y) { y = Cos(x) }"), tmp_path / "e.tenon"
    cpu.tenon(
        "build", model, "-o", engine, env={"CC": f"{os.environ.get('TENON_CROSS_CC', 'cc')} -g"}
    )
    bare = {"PATH": "/nonexistent", "TENON_CACHE": ""}
    assert "warning" not in cpu.tenon("run", engine, "--trust-host-code", env=bare).stderr
    assert "pass --trust-host-code" in tenon("run", engine, env=bare).stderr


def test_the_disk_cache_keeps_each_compiler_s_code_apart(cpu, tmp_path):
    model = cpu.save("g (float[3] x) => (float[3] y) { y = Cos(x) }")
    cache = {"TENON_CACHE": str(tmp_path / "cache")}
    cpu.tenon("run", model, env=cache)
    assert "'false' failed" in cpu.tenon("run", model, env=cache | {"CC": "false"}, status=2).stderr


def test_a_failing_compiler_is_quoted(cpu, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\necho out of ink\nexit 1\n")
    compiler.chmod(0o755)
    model = cpu.save("g (float[3] x) => (float[3] y) { y = Cos(x) }")
    assert "out of ink" in cpu.tenon("run", model, env={"CC": str(compiler)}, status=2).stderr


@pytest.mark.parametrize("length", [8, 9, 21, 32, 49, 255])
def test_each_term_of_a_short_row_counts_once(cpu, length):
    """Row i has its odd term at place i: a great one, a small one, and then a NaN."""
    model = f"""g (float[N, {length}] x) => (total, most, least) <int64[1] last = {{1}}> {{
        total = ReduceSum(x, last) most = ReduceMax(x, last) least = ReduceMin(x, last) }}"""
    is_odd = np.eye(length, dtype=bool)
    x = np.concatenate([np.where(is_odd, odd, 1) for odd in (1000, -1000, np.nan)], dtype="f4")
    expected = [reduce(x, 1, keepdims=True) for reduce in (np.sum, np.max, np.min)]
    cpu.check(model, {"x": x}, expected=[expected], rtol=0, atol=0)


def test_float16_conversions_have_the_same_bits_on_every_instruction_set(cpu, isa):
    """Rows of 31 go through every width of vector, and the elements left over."""
    model = """g (float16[N, 32] h, float[M, 32] x) => (float[N, 31] wide, float16[M, 31] narrow)
        <int64[1] start = {0}, int64[1] end = {31}, int64[1] axis = {1}> {
        a = Slice(h, start, end, axis)   wide = Cast <to = 1> (a)
        b = Slice(x, start, end, axis)   narrow = Cast <to = 10> (b) }"""

    def rows(values):
        return np.pad(np.resize(values, (-(-values.size // 31), 31)), [(0, 0), (0, 1)])

    halves = rows(np.arange(1 << 16, dtype=np.uint16)).view(np.float16)
    # Every tie between float16s, with its neighbours, at every exponent of float32.
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    x = rows(np.concatenate([ties - 1, ties, ties + 1])).view(np.float32)
    found = cpu.run(model, {"h": halves, "x": x}, env=isa)
    halves, x = halves[:, :31], x[:, :31]
    with np.errstate(all="ignore"):
        wide, narrow = halves.astype(np.float32), x.astype(np.float16)
    quiet = wide.view(np.uint32) | np.isnan(wide) * np.uint32(1 << 22)
    np.testing.assert_array_equal(found["wide"].view(np.uint32), quiet)
    plain = np.where(np.isnan(x), 0x7E00 | x.view(np.uint32) >> 16 & 0x8000, narrow.view(np.uint16))
    np.testing.assert_array_equal(found["narrow"].view(np.uint16), plain)


@pytest.mark.parametrize(
    "score",
    [filled(-np.inf), added(LOWEST), replace(KEPT, zeroes_nans=True), CAUSAL],
    ids=["filled", "added", "kept", "causal"],
)
def test_attention_keeps_to_the_keys_that_a_mask_shows(cpu, score):
    sizes = (4, 300, 700), (4, 1, 1100), (4, 13, 65), (2, 2, 1)
    log = check(cpu, "", score, *sizes, kind="float", heads=2, sharing=2, depth=16, width=24)
    assert re.search(r"int64\[\w+, \w+\] = map .*reduce_min", log)


@pytest.mark.parametrize("kind", ["int8", "float16"])
@pytest.mark.parametrize("axes", [2, 3])
def test_a_padded_window_over_rows_that_are_widened(cpu, kind, axes):
    sizes, threes, ones = (", ".join([text] * axes) for text in "N31")
    model = f"""g ({kind}[1, 2, {sizes}] x) => (y) {{
        most = MaxPool<kernel_shape = [{threes}], pads = [{ones}, {ones}]>(x)
        y = Cast<to = 1>(most) }}"""
    x = rng.integers(-100, 100, (1, 2, *[9] * axes)).astype(kind)
    cpu.check(model, {"x": x})


@pytest.mark.parametrize(
    ("dtype", "stack", "is_packed"),
    [(np.float32, (2, 3), True), (np.float32, (1, 3), False), (np.int8, (2, 3), True)],
)
def test_a_stack_of_weights_is_packed_unless_it_repeats(cpu, isa, dtype, stack, is_packed):
    product = "y = MatMul(x, w)" if dtype == np.float32 else "y = MatMulInteger(x, w)"
    kind = "float" if dtype == np.float32 else "int8"
    model = f"g ({kind}[2, 3, N, 70] x) => (y) {{ {product} }}"
    options = {"constants": {"w": small(dtype, *stack, 70, 83)}, "env": isa}
    for rows in (1, 9, 60):
        x = small(dtype, 2, 3, rows, 70)
        expected = x.astype("d") @ options["constants"]["w"]
        np.testing.assert_array_equal(cpu.run(model, {"x": x}, **options)["y"], expected)
    plan = cpu.inspect(model, **options)
    if dtype == np.float32 or " x int8 " in plan:
        assert ("by packed matmul" in plan) == is_packed
