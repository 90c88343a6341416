"""The CPU's loops over bytes and tables of codes are exact at any length, and are staged."""

import numpy as np
import pytest

from support.codes import check_exactly, rng, small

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
