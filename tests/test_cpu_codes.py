"""The CPU's loops over bytes and tables of codes are exact at any length, and are staged."""

import re

import numpy as np
import pytest

from support.codes import check_exactly, powers, rng, small

# Rows that end in each kind of remainder, one that has none, and one of several runs.
WIDTHS = [5, 27, 72, 128, 300]


def codes(dtype, *shape):
    return rng.integers(0, 256, shape).astype(np.uint8).view(dtype)


def check_source(cpu, isa, model, inputs, constants):
    dump = cpu.new_path("kernels")
    check_exactly(cpu, model, inputs, constants, env=isa | {"TENON_DUMP": str(dump)})
    sections = (path.read_text().split("#define TN_NAME(name)", 1)[1] for path in dump.glob("*.c"))
    return "".join(sections)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_epilogues_of_codes(cpu, isa, dtype):
    """A table of an activation, and then a residual."""
    kind = np.dtype(dtype).name
    ports = ", ".join(f"{kind}[9, {n}] r{n}" for n in WIDTHS)
    nodes = "".join(
        f"""wd{n} = DequantizeLinear(w{n}, eighth)  p{n} = MatMul(xd, wd{n})
        q{n} = QuantizeLinear(p{n}, s, z)           a{n} = DequantizeLinear(q{n}, s, z)
        t{n} = Tanh(a{n})                           u{n} = QuantizeLinear(t{n}, fine, z)
        b{n} = DequantizeLinear(u{n}, fine, z)      c{n} = DequantizeLinear(r{n}, s, z)
        d{n} = Add(b{n}, c{n})                      y{n} = QuantizeLinear(d{n}, s, z)
        """
        for n in WIDTHS
    )
    model = f"""g (int8[9, 16] x, {ports}) => ({ports.replace("] r", "] y")}) {{
        xd = DequantizeLinear(x, eighth)  {nodes} }}"""
    constants = {"eighth": np.float32(1 / 8), "s": np.float32(1 / 32), "fine": np.float32(1 / 64)}
    constants |= {"z": np.array(100, dtype)} | {f"w{n}": small(np.int8, 16, n) for n in WIDTHS}
    inputs = {"x": small(np.int8, 9, 16)} | {f"r{n}": codes(dtype, 9, n) for n in WIDTHS}
    source = check_source(cpu, isa, model, inputs, constants)
    assert f"tn_widen_{kind}(" in source
    assert "tn_narrow_words(" in source


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_maps_of_codes(cpu, isa, dtype):
    """A gate for each column, which saturates at both ends, and then a table."""
    kind = np.dtype(dtype).name
    ports = ", ".join(f"{kind}[7, {n}] x{n}" for n in WIDTHS)
    nodes = "".join(
        f"""a{n} = DequantizeLinear(x{n}, s, z)  m{n} = Mul(a{n}, g{n})
        q{n} = QuantizeLinear(m{n}, s, z)        b{n} = DequantizeLinear(q{n}, s, z)
        t{n} = Tanh(b{n})                        y{n} = QuantizeLinear(t{n}, fine, z)
        """
        for n in WIDTHS
    )
    model = f"g ({ports}) => ({ports.replace('] x', '] y')}) {{ {nodes} }}"
    constants = {"s": np.float32(1 / 32), "fine": np.float32(1 / 64), "z": np.array(100, dtype)}
    constants |= {f"g{n}": small(np.float32, n) / 2 for n in WIDTHS}
    inputs = {f"x{n}": codes(dtype, 7, n) for n in WIDTHS}
    assert f"tn_widen_{kind}(" in check_source(cpu, isa, model, inputs, constants)


def test_a_pool_of_codes_within_a_concatenation(cpu, isa):
    model = """g (uint8[1, 8, 6, 7] x) => (uint8[1, 8, 6, 7] y) {
        xd = DequantizeLinear(x, s, z)      wd = DequantizeLinear(w, half)
        c = Conv(xd, wd)                    q = QuantizeLinear(c, s, z)
        a = DequantizeLinear(q, s, z)
        p = MaxPool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(a)
        j = Concat<axis = 1>(a, p)          r = QuantizeLinear(j, s, z)
        b = DequantizeLinear(r, s, z)       vd = DequantizeLinear(v, half)
        d = Conv(b, vd)                     y = QuantizeLinear(d, half, z) }"""
    constants = {"s": np.float32(1 / 32), "half": np.float32(1 / 2), "z": np.uint8(100)}
    constants |= {"w": small(np.int8, 20, 8, 1, 1), "v": small(np.int8, 8, 40, 1, 1)}
    inputs = {"x": small(np.uint8, 1, 8, 6, 7, around=100)}
    assert "tn_widen_uint8(" in check_source(cpu, isa, model, inputs, constants)


@pytest.mark.parametrize(
    "zero", [np.uint8(0), np.uint8(255), np.uint8(7), np.int8(-127), np.int8(3)]
)
def test_a_quantiser_at_halves_and_beyond_numbers(cpu, isa, zero):
    model = """g (float[N] x) => (q, y) { q = QuantizeLinear(x, half, z)
        r = QuantizeLinear(x, quarter, z) y = DequantizeLinear(r, half, other) }"""
    x = np.float32([np.nan, np.inf, -np.inf, -0.0, -1e-30, 3e38, *np.arange(-1100, 1100) / 8])
    constants = {"half": np.float32(0.5), "quarter": np.float32(0.25), "z": zero}
    constants["other"] = zero.dtype.type(3)
    found = cpu.run(model, {"x": x}, constants=constants, env=isa)
    limits = np.iinfo(zero.dtype)
    q, r = (
        np.nan_to_num(np.clip(np.rint(x.astype("d") * n) + zero, limits.min, limits.max))
        for n in (2, 4)
    )
    np.testing.assert_array_equal(found["q"], q)
    assert found["y"].tobytes() == np.float32((r - 3) / 2).tobytes()


@pytest.mark.parametrize("source", [np.int8, np.uint8])
@pytest.mark.parametrize("result", [np.int8, np.uint8])
def test_every_code_of_a_table(cpu, isa, source, result):
    model = f"""g ({np.dtype(source).name}[N] x) => (y) {{ a = DequantizeLinear(x, s)
        t = Sin(a) u = Erf(t) y = QuantizeLinear(u, fine, z) }}"""
    constants = {"s": np.float32(1 / 8), "fine": np.float32(1 / 128), "z": result(100)}
    inputs = {"x": np.arange(263).astype(np.uint8).view(source)}
    printed = check_source(cpu, isa, model, inputs, constants)
    assert ("tn_look_up_bytes(" in printed) == (
        "(avx512)" in cpu.inspect(model, constants=constants, env=isa)
    )


@pytest.mark.parametrize(
    ("channels", "groups", "filters", "window", "stride", "dilation", "zero", "kernel"),
    [
        (19, 19, 19, 3, 1, 1, np.uint8(100), "depthwise"),
        (300, 300, 300, 3, 2, 1, np.int8(-5), "depthwise"),
        (8, 8, 8, 5, 1, 1, np.uint8(0), "depthwise"),
        (33, 33, 33, 4, 3, 2, np.uint8(255), "depthwise"),
        (12, 12, 24, 7, 1, 1, np.int8(0), "depthwise"),
        (32, 8, 32, 3, 1, 1, np.uint8(100), "grouped"),
        (72, 3, 60, 3, 2, 1, np.int8(7), "grouped"),
        (160, 2, 280, 1, 1, 1, np.uint8(3), "grouped"),
        (24, 3, 51, 3, 1, 2, np.uint8(0), "grouped"),
    ],
)
def test_groups_of_codes(
    cpu, isa, channels, groups, filters, window, stride, dilation, zero, kernel
):
    model = f"""g ({zero.dtype.name}[N, {channels}, H, 11] x) => (y) {{
        xd = DequantizeLinear(x, half, z)   wd = DequantizeLinear<axis = 0>(w, scales)
        y = Conv<group = {groups}, strides = [{stride}, {stride}], pads = [3, 1, 0, 2],
                 dilations = [{dilation}, {dilation}]>(xd, wd, bias) }}"""
    constants = {"half": np.float32(0.5), "z": zero, "bias": small(np.float32, filters)}
    constants |= {"w": codes(np.int8, filters, channels // groups, window, window)}
    constants |= {"scales": powers(filters)}
    inputs = {"x": codes(zero.dtype, 2, channels, 9, 11)}
    plan = check_exactly(cpu, model, inputs, constants, env=isa)
    assert "(avx" not in plan or re.search(rf"from uint8 x \w+ by {kernel}", plan)


@pytest.mark.parametrize("taps", [512, 2048])
def test_a_long_window_near_its_zero_point_is_exact(cpu, taps):
    model = """g (uint8[1, 8, 2060] x) => (y) { xd = DequantizeLinear(x, one, z)
        wd = DequantizeLinear(w, one) y = Conv<group = 8>(xd, wd) }"""
    constants = {"one": np.float32(1), "z": np.uint8(250)}
    constants["w"] = small(np.int8, 8, 1, taps, around=124)
    check_exactly(cpu, model, {"x": small(np.uint8, 1, 8, 2060, around=250)}, constants)
