"""What NVRTC makes of the kernels. It needs no GPU."""

import numpy as np
import pytest

from support import tenon
from support.machine import find_nvdisasm
from support.machine_code import binaries, early_uses, instructions

PRODUCTS = {
    "teams 1x2": "g (T[16384, 512] x) => (y) { sums = MatMul(x, w) AFTER }",
    "prompt": "g (T[128, 512] x) => (y) { sums = MatMul(x, w) AFTER }",
    "halo": """g (T[8, 32, 64, 64] x) => (y) { image = Conv<pads = [1, 1, 1, 1]>(x, filters)
        sums = Transpose<perm = [0, 2, 3, 1]>(image) AFTER }""",
}
ATTENTION = """g (T[2, 8, 1024, 64] x) => (y) { k = Transpose<perm = [0, 1, 3, 2]>(x)
    sums = MatMul(x, k) narrow = Cast<to = CODE>(sums) wide = Cast<to = 1>(narrow)
    score = Tanh(wide) weights = Softmax(score) y = MatMul(weights, x) }"""
ROUNDINGS = {"float16": 10, "bfloat16": 16, "float8e4m3fn": 17, "int8": 3}


@pytest.fixture
def check(nvrtc, reference, tmp_path):
    if not find_nvdisasm():
        pytest.skip("nvdisasm is not installed")

    def check_form(text, form, precision, columns=32):
        shapes = {"w": (512, columns), "filters": (columns, 32, 3, 3)}
        constants = {
            k: np.ones(shape, np.float32) for k, shape in shapes.items() if f" {k})" in text
        }
        model = reference.save(text.replace("T[", "float["), constants=constants)
        env = nvrtc | {"CUDA_VISIBLE_DEVICES": "", "TENON_CUDA_ONLY": form}
        flags = ["--device=cuda", "--arch=sm_90", f"--precision={precision}"]
        tenon("build", model, "-o", tmp_path / "e", *flags, env=env | {"TENON_CUDA_TILINGS": "2"})
        kernels = [instructions(binary) for binary in binaries((tmp_path / "e").read_bytes())]
        assert any("GMMA" in words for code in kernels for words, _ in code)
        assert [fault for code in kernels for fault in early_uses(code)] == []

    return check_form


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("form", PRODUCTS)
def test_a_cast_of_the_sums_waits_for_them(check, form, rounding):
    after = f"narrow = Cast<to = {ROUNDINGS[rounding]}>(sums) wide = CastLike(narrow, x)"
    check(PRODUCTS[form].replace("AFTER", after + " y = Abs(wide)"), form, "fp16", 128)


@pytest.mark.parametrize("columns", [3, 127, 128])
@pytest.mark.parametrize("form", PRODUCTS)
def test_storing_the_sums_waits_for_them(check, form, columns):
    check(PRODUCTS[form].replace("AFTER", "y = Cast<to = 10>(sums)"), form, "fp16", columns)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize("rounding", ["float16", "bfloat16"])
def test_a_cast_of_attention_s_scores_waits_for_them(check, rounding, precision):
    form = "pipeline" if precision == "fp16" else "wgmma"
    check(ATTENTION.replace("CODE", str(ROUNDINGS[rounding])), form, precision)


def test_the_reader_finds_a_use_before_the_wait():
    product, use = "HGMMA.64x16x16.F32 R24, gdesc[UR4], R24, gsb0", "FADD R2, R31, R3"
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x"
    for pending, faults in (1, [use]), (0, []):
        assert early_uses([(product, [1]), (f"{wait}{pending}", [0, 2]), (use, [])]) == faults
