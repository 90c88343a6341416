"""Operators that a shared library adds."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

from support import ROOT, tenon
from support.command import TWIN
from support.machine import CC

HEADER = '<ir_version: 10, opset_import: ["" : 21, "example" : 1, "test" : 1]>\n'
STRETCH = f"""{HEADER} g (float[B, N] x) => (float[B, M] y) {{
    a = Relu(x)
    b = example.Stretch <times = 3, gain = 0.5> (a)
    y = Neg(b)
}}"""
WINDOW = f"""{HEADER} g (float[N] x, int64[1] n) => (float[M] y, int64[H] steps) {{
    a = Add(x, x)
    b, steps = test.Window <shift = float[1] {{10}}> (a, "", n, w)
    y = Neg(b)
}}"""
WEIGHTS = {"w": np.arange(100, dtype=np.float32)}


def one_node(operator, element="float"):
    return f"{HEADER} g ({element}[N] x) => ({element}[M] y) {{ y = {operator}(x) }}"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def compiled(source, *flags, compiler=(CC, "-Wall", "-Wextra", "-Werror", "-fPIC")):
        library = tmp_path_factory.mktemp("plugin") / "libplugin.so"
        command = [*compiler, "-shared", f"-I{ROOT / 'include'}", *flags, ROOT / source]
        subprocess.run([*command, "-o", library], check=True)
        return ["--plugin", library]

    return compiled


@pytest.fixture
def example(build):
    return build("examples/plugin.c")


@pytest.fixture
def varied(build):
    return build("tests/plugins/varied.c", '-DDRIVER="libcuda.so.1"')


def check_stretch(device, flags):
    inputs = [
        np.random.default_rng(0).normal(size=s).astype("f") for s in [(2, 5), (3, 700), (0, 4)]
    ]
    expected = [[-0.5 * np.repeat(np.maximum(x, 0), 3, axis=1)] for x in inputs]
    device.check(STRETCH, *[{"x": x} for x in inputs], expected=expected, flags=flags)


def test_the_example_serves_every_size(device, example):
    check_stretch(device, example + example)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_example_has_a_cuda_function(device, build):
    flags = build("examples/plugin.c", compiler=("nvcc", "-x", "cu", "-Xcompiler", "-fPIC"))
    check_stretch(device, flags)
    assert "waits" not in device.inspect(STRETCH, flags=flags)


def test_a_cuda_function_gets_device_memory_and_the_stream(cuda, build):
    driver = TWIN if cuda.name == "twin" else "libcuda.so.1"
    flags = build("tests/plugins/varied.c", f'-DDRIVER="{driver}"')
    model = f"{HEADER} g (float[N] x) => (float[N] y) {{ a = Neg(x) b = test.Copy(a) y = Abs(b) }}"
    x = np.arange(-500, 500, dtype="f")
    cuda.check(model, {"x": x}, {"x": x}, expected=[[abs(x)]] * 2, flags=flags)
    assert "waits" not in cuda.inspect(model, flags=flags)


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_shapes_follow_data_and_types_stay(device, varied, precision):
    x = np.arange(100, dtype="f") % 7
    lengths = [5, 1000, 0]
    y = -(2 * x * WEIGHTS["w"] + 10)
    device.check(
        WINDOW,
        *[{"x": x, "n": np.array([n])} for n in lengths],
        constants=WEIGHTS,
        expected=[[y[:n], np.arange(min(n, 100) // 2)] for n in lengths],
        flags=[*varied, "--precision", precision],
    )


def test_an_engine_file_needs_its_plugin(cpu, example):
    engine = cpu.new_path("model.tenon")
    cpu.tenon("build", cpu.save(STRETCH), "-o", engine, *example)
    y = cpu.run(engine, {"x": np.array([[2]], "f")}, flags=example)["y"]
    np.testing.assert_array_equal(y, [[-1, -1, -1]])
    refusal = cpu.tenon("run", engine, status=2).stderr
    assert "example/Stretch" in refusal and "plugin" in refusal


@pytest.mark.parametrize(
    "model, x, message",
    [
        (one_node("example.Stretch", "int64"), np.arange(2), "Stretch: its input must be float32"),
        (one_node("test.Shapeless"), np.ones(2, "f"), "gave output 0 no type or no shape"),
        (one_node("test.Copy"), np.ones(2, "f"), "has no cpu function"),
        (one_node("test.Copy", "string"), np.array(["a"]), "cannot take or give tensors of string"),
        (WINDOW, np.ones(7, "f"), "needs two dimensions to be equal, and they are 7 and 100"),
        (WINDOW, np.full(100, np.nan, "f"), "Window: it met a NaN"),
    ],
    ids=["refused", "shapeless", "gpu_only", "strings", "unequal", "failed"],
)
def test_a_failure_names_its_node(reference, example, varied, model, x, message):
    inputs = {"x": x, "n": np.array([3])} if model == WINDOW else {"x": x}
    path = reference.save(model, constants=WEIGHTS)
    arguments = [path, "--inputs", reference.save_inputs(inputs), *example, *varied]
    error = reference.tenon("run", *arguments, status=2).stderr
    assert message in error and "at node" in error


def test_what_cannot_be_loaded(reference, build, varied, tmp_path):
    def refusal(*flags):
        return tenon("inspect", reference.save(STRETCH), *flags, status=2).stderr

    assert "cannot open the plugin" in refusal("--plugin", tmp_path / "absent.so")
    renamed = build("examples/plugin.c", "-Dtn_plugin_operators=other")
    assert "does not export tn_plugin_operators" in refusal(*renamed)
    usurper = build("tests/plugins/varied.c", '-DDRIVER=""', "-DUSURP")
    assert "Tenon defines the operator Relu already" in refusal(*usurper)
    assert "another plugin defines the operator Window" in refusal(*varied, *usurper)
