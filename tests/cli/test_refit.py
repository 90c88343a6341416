"""tenon refit."""

import ml_dtypes
import numpy as np
import pytest

from support import as_model, tenon
from support.weights import save_weights

NAME = 'table "é" \U0001f600'
TABLE = np.arange(400, dtype=np.float32).reshape(100, 4)
IDS = {"ids": np.int64([3, 99])}


def build(device, *flags, gain=1):
    text = "g (int64[N] ids) => (float[N, 4] y) { rows = Gather(t, ids)  y = Mul(rows, gain) }"
    model = as_model(text, constants={NAME: TABLE, "gain": np.float32(gain)})
    model.graph.node[0].input[0] = NAME
    engine = device.new_path("old.tenon")
    device.tenon("build", device.save(model), "-o", engine, *flags)
    return engine


@pytest.mark.parametrize("form", ["onnx", "npz", "safetensors"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_table_is_replaced_with_no_compiler(cpu, form, dtype):
    engine, table = build(cpu), (-TABLE).astype(dtype)
    weights = save_weights(cpu.new_path(f"new.{form}"), {NAME: table})
    hidden = {"PATH": "/nonexistent", "TENON_CACHE": ""}
    assert tenon("refit", engine, "--weights", weights, "-o", engine, env=hidden).stderr == ""
    found = cpu.run(engine, IDS, flags=["--trust-host-code"], env=hidden)["y"]
    np.testing.assert_array_equal(found, table[IDS["ids"]].astype(np.float32))


def test_a_number_that_a_kernel_holds_is_compiled_into_the_new_file(cpu):
    engine = build(cpu, "--seal", "--max-shape", "ids:8", gain=2)
    weights = save_weights(cpu.new_path("new.npz"), {"gain": np.float32(3)})
    tenon("refit", engine, "--weights", weights, "-o", engine)
    hidden = {"PATH": "/nonexistent", "TENON_CACHE": ""}
    found = cpu.run(engine, IDS, flags=["--trust-host-code"], env=hidden)["y"]
    np.testing.assert_array_equal(found, 3 * TABLE[IDS["ids"]])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"tabel": TABLE}, "no weight named 'tabel'"),
        ({NAME: TABLE[1:]}, f"weight '{NAME}' has shape [99, 4], but the engine's has [100, 4]"),
        ({}, "holds no weights"),
    ],
)
def test_wrong_weights_are_refused_and_the_file_stays(reference, weights, message):
    engine = build(reference)
    before, path = engine.read_bytes(), save_weights(reference.new_path("w.safetensors"), weights)
    assert message in tenon("refit", engine, "--weights", path, "-o", engine, status=2).stderr
    assert engine.read_bytes() == before


def test_a_damaged_safetensors_file_is_refused(reference):
    engine, path = build(reference), reference.new_path("w.safetensors")
    whole = save_weights(path, {NAME: TABLE}).read_bytes()
    header = len(whole) - TABLE.nbytes
    cuts = [whole[:size] for size in (12, header, len(whole) - 1)]
    blanks = [whole[:at] + b"\0" + whole[at + 1 :] for at in range(9, header, 5)]
    for damaged in cuts + blanks:
        path.write_bytes(damaged)
        assert path.name in tenon("refit", engine, "--weights", path, "-o", engine, status=2).stderr
