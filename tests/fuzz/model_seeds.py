"""Seeds for the model and engine targets, from the project's cases, recipes and tests."""

import os
import struct
import subprocess
import sys
import warnings
import zlib

import onnx
from onnx import helper

from conformance import walk
from conformance.cache import cached
from support import CASES, ROOT

HARVESTED = """casts classical control cpu_backend cuda_attention cuda_backend cuda_depthwise
cuda_matmul fused_operators low_precision model_shapes operators ordering parallel_loops plans
quantization random recurrent scatter selection sequences text transforms"""
SOURCES = [ROOT / "tests" / f"test_{name}.py" for name in HARVESTED.split()]
SETTINGS = 8  # in fuzz_model.c


def case_models():
    for path in sorted(CASES.rglob("*.onnx")):
        if path.stat().st_size < 1 << 14:
            yield onnx.load(path)


def operator_models():
    """One node of each form of each operator, with its attributes' defaults spelt out."""
    for schema in walk.schemas().values():
        if not (types := walk.assignments(schema)):
            continue
        chosen = next((t for t in types if walk.FLOAT32 in t.values()), types[0])
        model = walk.Model(schema)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = model.add_node("n", chosen, walk.input_values(schema, chosen))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        given = model.graph.node[0].attribute
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
        given.extend([a for a in defaults if a.name not in {b.name for b in given}])
        yield model.proto()


def test_models():
    def harvest(folder):
        command = [sys.executable, "-m", "pytest", "-qq", "--tb=no", "-p", "fuzz.harvest", *SOURCES]
        env = os.environ | {"TENON_HARVEST": str(folder), "PYTHONPATH": str(ROOT / "tests")}
        subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.DEVNULL)

    return map(onnx.load, sorted(cached("fuzz_models", harvest, *SOURCES).iterdir()))


def serialized(models):
    for model in models:
        model.producer_name = str(zlib.crc32(model.SerializeToString()) % SETTINGS)
        yield model.SerializeToString()


def models():
    return serialized([*case_models(), *operator_models(), *test_models()])


def unsealed_engine(model, device):
    """The engine target fills in the size and the checksums."""
    file = struct.pack("<8sI52x", b"\x89TENON\r\n", 1)
    for kind, contents in [(3, bytes([8, device])), (1, model), (2, b"")]:
        padding = -(len(contents) + 16) % 64
        file += struct.pack("<IIQ48x", kind, 0, len(contents)) + contents + bytes(padding + 16)
    return file


def stored_engines():
    yield from (path.read_bytes() for path in (ROOT / "tests" / "engines").glob("*.tenon"))


def engines():
    yield from stored_engines()
    for number, model in enumerate(serialized([*case_models(), *[*test_models()][::16]])):
        yield unsealed_engine(model, 1 + number % 3)
