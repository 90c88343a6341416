"""Integer products of unusual shapes stay products."""

import numpy as np
import pytest

from support.codes import check_exactly, small

UNTUNED = {"TENON_CUDA_TUNE": "0"}
FUSING = ["cpu", "twin", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", FUSING, indirect=True)
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 125), (np.int8, -7)])
def test_a_volume_is_padded_with_its_zero_point(device, dtype, zero):
    kind = np.dtype(dtype).name
    model = f"""g ({kind}[1, 16, 3, 5, 6] x) => ({kind}[1, 16, 3, 5, 6] y) {{
        y = QLinearConv<pads = [1, 1, 1, 1, 1, 1]>(x, one, z, w, one, none, one, z) }}"""
    constants = {"one": np.float32(1), "z": np.array(zero, dtype)}
    constants |= {"w": small(np.int8, 16, 16, 3, 3, 3), "none": np.int8(0)}
    inputs = {"x": small(dtype, 1, 16, 3, 5, 6, around=zero)}
    check_exactly(device, model, inputs, constants, "int8 x int8", env=UNTUNED)


@pytest.mark.parametrize("device", FUSING, indirect=True)
def test_a_few_weights_make_a_matmul(device):
    model = """g (uint8[70, 16] x) => (int32[70, 4] y) { y = MatMulInteger(x, w, z, z) }"""
    constants = {"w": small(np.uint8, 16, 4, around=250), "z": np.uint8(3)}
    inputs = {"x": small(np.uint8, 70, 16, around=250)}
    check_exactly(device, model, inputs, constants, "  matmul ", env=UNTUNED)
