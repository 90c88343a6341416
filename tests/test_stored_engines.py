"""Stored engines outlast releases, changes of machine, and saves that fail.

The files in engines/ stand for those that users have stored, so none is ever written again.
format_1.tenon is examples/demo.onnx, built for the cpu device with `--shape tokens:2x5`, less the
sections that hold compiled code.
"""

import os
import re
import resource
import signal
import struct
import subprocess

import numpy as np
import pytest

from support import BUILD, ROOT, tenon
from support.command import TWIN

# ONNX Runtime's, for the model in the engine.
SCORES = {
    b"tenon": [0.2199716, 0.1830921, 0.1478858, 0.4490504],
    b"joint": [0.2344269, 0.1205808, 0.1335101, 0.5114822],
    b"mortise and": [0.3250895, 0.1732502, 0.1453010, 0.3563594],
}


@pytest.mark.parametrize("device", ["reference", "cpu"], indirect=True)
@pytest.mark.parametrize("texts", [[b"tenon", b"joint"], [b"mortise and"]], ids=["bound", "other"])
def test_format_1_gives_its_answers(device, texts):
    tokens = np.int64([list(text) for text in texts])
    outputs = device.run(ROOT / "tests" / "engines" / "format_1.tenon", {"tokens": tokens})
    np.testing.assert_allclose(outputs["scores"], [SCORES[text] for text in texts], atol=1e-5)


LAYER = "g (float[4, 8] x) => (float[4, 512] y) { product = MatMul(x, weights)  y = Tanh(product) }"
WEIGHTS = {"weights": np.random.default_rng(0).normal(0, 0.2, (8, 512)).astype(np.float32)}
X = np.random.default_rng(1).normal(0, 1, (4, 8)).astype(np.float32)
NOTE = 4


def build(device, env=None):
    engine = device.new_path("layer.tenon")
    device.tenon("build", device.save(LAYER, constants=WEIGHTS), "-o", engine, env=env)
    return engine


def open_and_check(device, engine, *flags, env=None):
    """What the command says as it opens the engine, which must give the right answer."""
    outputs = device.new_path("outputs.npz")
    files = ["--inputs", device.save_inputs({"x": X}), "--outputs", outputs]
    said = device.tenon("run", engine, *files, *flags, env=env).stderr
    np.testing.assert_allclose(np.load(outputs)["y"], np.tanh(X @ WEIGHTS["weights"]), atol=1e-5)
    return said


def test_an_engine_of_each_format_is_kept(reference):
    [newest] = struct.unpack_from("<I", build(reference).read_bytes(), 8)
    for version in range(1, newest + 1):
        kept = (ROOT / "tests" / "engines" / f"format_{version}.tenon").read_bytes()
        assert struct.unpack_from("<I", kept, 8) == (version,)


# ---- Changes of machine ----


def rewrite_blobs(engine, change):
    """Passes each blob's kind, key and contents through `change`, as docs/engine-format.md says."""
    page = {}
    exec(
        re.search(r"```python(.*?)```", (ROOT / "docs/engine-format.md").read_text(), re.S)[1], page
    )

    def checksummed(data):
        return data + struct.pack("<QQ", *page["hash_bytes"]((0, 0), data))

    old, at, sections = engine.read_bytes(), 64, b""
    while at < len(old):
        kind, blob_kind, size, key = struct.unpack_from("<IIQ16s", old, at)
        contents = old[at + 64 : at + 64 + size]
        at += (size + 80 + 63) // 64 * 64
        if blob_kind:
            key, contents = change(blob_kind, key, contents)
        head = struct.pack("<IIQ16s32x", kind, blob_kind, len(contents), key)
        sections += checksummed(head + contents + bytes((48 - len(contents)) % 64))
    size = struct.pack("<Q", 64 + len(sections))
    engine.write_bytes(checksummed(old[:16] + size + old[24:48]) + sections)


@pytest.mark.parametrize(
    ("device", "before", "after", "said"),
    [
        (
            "twin",
            {},
            {"TENON_TWIN_ARCH": "80"},
            r"built with Host twin \(sm_86\), and opened with Host twin \(sm_80\), so it was comp",
        ),
        (
            "twin",
            {},
            {"TENON_CUBLASLT": str(TWIN)},
            "built with no cuBLASLt, and opened with cuBLASLt 1, so it was .*tuned again",
        ),
        pytest.param(
            "cuda",
            {"TENON_CUBLASLT": "none"},
            {},
            r"built with no cuBLASLt, and opened with cuBLASLt \d+, so it was .*tuned again",
            marks=pytest.mark.gpu,
        ),
        (
            "cpu",
            {"TENON_CPU_ISA": "portable"},
            {},
            r"built with CPU \(portable\), and opened with CPU \(\w+\), so it was compiled again",
        ),
    ],
    indirect=["device"],
    ids=["gpu", "library", "real_library", "instruction_set"],
)
def test_a_change_is_met_and_named(device, before, after, said):
    engine = build(device, before)
    assert "warning" not in open_and_check(device, engine, env=before)
    assert re.search(f"warning: the engine was {said}", open_and_check(device, engine, env=after))
    device.tenon("build", engine, "-o", engine.with_name("again.tenon"), env=after)
    assert "warning" not in open_and_check(device, engine.with_name("again.tenon"), env=after)


def test_another_release_s_engine_is_compiled_again_where_it_must_be(cpu):
    engine = build(cpu)
    rewrite_blobs(engine, lambda kind, key, text: (key, re.sub(rb"^Tenon .*", b"Tenon 0\n", text)))
    said = open_and_check(cpu, engine, "-v", "--trust-host-code")
    assert re.search(r"info: .*with Tenon 0\?, and opened with Tenon .*kernels still serve", said)

    rewrite_blobs(engine, lambda kind, key, data: (key if kind == NOTE else key[::-1], data))
    said = open_and_check(cpu, engine, "--trust-host-code")
    assert re.search(r"warning: .*with Tenon 0\?, and opened with Tenon .*compiled again", said)


def test_code_that_the_driver_refuses_is_compiled_again(cuda):
    def age(kind, key, data):
        return key, bytes(64) if kind == 2 else re.sub(
            rb"^(a driver for CUDA) .*", rb"\1 1.0", data
        )

    engine = build(cuda)
    rewrite_blobs(engine, age)
    said = open_and_check(cuda, engine)
    assert re.search(r"warning: .*built with a driver for CUDA 1\.0, .*compiled again", said)


# ---- Saves that fail ----


def has_nameless_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("killed", [True, False], ids=["kill", "full_disk"])
def test_a_save_that_is_cut_short_leaves_the_old_file(reference, tmp_path, killed):
    """Past the limit on a file's size, a write kills the process or, if that is ignored, fails."""
    engine = build(reference)
    old, files = engine.read_bytes(), sorted(tmp_path.iterdir())
    [model] = tmp_path.glob("*.onnx")
    command = [BUILD / "tenon", "build", model, "-o", engine, "--device=reference", "--no-optimize"]
    for room in [0, 64, len(old) // 2, len(old) - 1]:

        def confine(room=room):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        result = subprocess.run(command, preexec_fn=confine, capture_output=True, text=True)
        assert result.returncode == (-signal.SIGXFSZ if killed else 2)
        assert killed or f"cannot write {engine}" in result.stderr
        assert engine.read_bytes() == old
        if not killed or has_nameless_files(tmp_path):
            assert sorted(tmp_path.iterdir()) == files
    tenon(*command[1:])
    assert engine.read_bytes() != old
    open_and_check(reference, engine)


def test_a_cache_of_damaged_files_is_mended(cpu, tmp_path):
    model, cache = cpu.save(LAYER, constants=WEIGHTS), tmp_path / "cache"
    open_and_check(cpu, model, "--cache", cache)
    blobs = {path: path.read_bytes() for path in (cache / "blobs").iterdir()}
    assert blobs
    for path, data in blobs.items():
        assert path.stat().st_mode & 0o777 == 0o600
        path.write_bytes(data[:16] + bytes(len(data) - 16))
    assert not open_and_check(cpu, model, "--cache", cache)
    assert all(any(path.read_bytes()[16:]) for path in blobs)
