"""Weights that a file has quantised are held and multiplied at their small size."""

import json

import ml_dtypes
import numpy as np
import pytest

from support import as_model
from support.codes import check_exactly, powers, rng, small

ROWS, WIDTH = 1024, 64
UNTUNED = {"TENON_CUDA_TUNE": "0"}
FUSING = ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)]
DEQUANTIZE = "table = DequantizeLinear<axis = 0>(w, s, z)"
TABLES = {
    "bytes": (DEQUANTIZE, np.uint8, (), 1),
    "by rows": (DEQUANTIZE, np.int8, (ROWS,), 1),
    "16 bits": (DEQUANTIZE, np.uint16, (), 2),
    "blocks": (
        "table = DequantizeLinear<axis = 1, block_size = 32>(w, s, z)",
        ml_dtypes.int4,
        (ROWS, 2),
        0.5,
    ),
    "quantised in the model": (
        "q = QuantizeLinear(w, s)  table = DequantizeLinear(q, s)",
        np.float32,
        (),
        1,
    ),
    "cast": ("half = Cast<to = 1>(w)  table = Mul(half, s)", np.float16, (), 2),
}


def embedding(form):
    nodes, dtype, parameters, _ = TABLES[form]
    around = 3 * (np.dtype(dtype).kind == "u")
    constants = {"w": small(dtype, ROWS, WIDTH, around=around), "s": powers(*parameters)}
    if "z)" in nodes:
        constants["z"] = small(dtype, *parameters, around=around)
    return (
        f"g (int64[2, 5] ids) => (float[2, 5, 64] y) {{ {nodes}  y = Gather(table, ids) }}",
        constants,
    )


@pytest.mark.parametrize("device", FUSING, indirect=True)
@pytest.mark.parametrize("form", TABLES)
def test_a_gather_takes_codes(device, form):
    model, constants = embedding(form)
    inputs = {"ids": rng.integers(-ROWS, ROWS, (2, 5))}
    check_exactly(device, model, inputs, constants, env=UNTUNED)
    figures = device.new_path("figures.json")
    path = device.save(as_model(model, constants=constants))
    device.tenon("bench", path, "--runs=1", "--json", figures, env=UNTUNED)
    assert json.loads(figures.read_text())["weight_bytes"] < ROWS * WIDTH * (TABLES[form][3] + 0.75)


def test_a_gather_of_codes_checks_its_indices(cpu):
    model, constants = embedding("bytes")
    path, inputs = cpu.save(model, constants=constants), {"ids": np.full((2, 5), ROWS)}
    result = cpu.tenon("run", path, "--inputs", cpu.save_inputs(inputs), status=2)
    assert "out of range" in result.stderr


@pytest.mark.parametrize("device", FUSING, indirect=True)
@pytest.mark.parametrize("rows", [16, 40])
def test_many_rows_of_codes_multiply_nibbles_as_bytes(device, rows):
    model = f"""g (uint8[{rows}, 128] x) => (float[{rows}, 64] y) {{
        xd = DequantizeLinear(x, one, z)  wd = DequantizeLinear(w, s)  y = MatMul(xd, wd) }}"""
    constants = {"one": np.float32(1), "z": np.uint8(9), "s": powers(64)}
    constants["w"] = small(ml_dtypes.int4, 128, 64)
    inputs = {"x": small(np.uint8, rows, 128, around=9)}
    plan = check_exactly(device, model, inputs, constants, env=UNTUNED)
    assert ("x 4 bits" if rows == 16 else "x int8") in plan
