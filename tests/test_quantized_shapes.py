"""Integer products and dynamic quantisers of unusual shapes keep their fast forms."""

import re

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


VIEWS = {
    "resize": 'v = Resize<mode = "nearest">(c, , twice)',
    "reflection": 'v = Pad<mode = "reflect">(c, border)',
    "slice": "v = Slice(c, start, end, channel)",
}


@pytest.mark.parametrize("device", FUSING, indirect=True)
@pytest.mark.parametrize("sides", ["1, 8, 6, 10", "n, 8, h, w"], ids=["fixed", "open"])
@pytest.mark.parametrize("view", VIEWS)
def test_the_range_of_a_view_of_pixels(device, view, sides):
    model = f"""g (float[{sides}] x) => (uint8[a, b, c, d] y, float s, uint8 z) {{
        c = Conv(x, k)  {VIEWS[view]}  y, s, z = DynamicQuantizeLinear(v) }}"""
    constants = {"k": small(np.float32, 24, 8, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    constants |= {"border": np.array([0, 0, 1, 2] * 2), "channel": np.array([1])}
    constants |= {"start": np.array([8]), "end": np.array([20])}
    inputs = {"x": small(np.float32, 1 + ("n" in sides), 8, 6, 10)}
    check_exactly(device, model, inputs, constants, env=UNTUNED, oracle="onnxruntime")


def test_a_range_is_taken_along_the_channels(cpu):
    model = f"""g (float[1, 8, 6, 10] x) => (float s) {{
        c = Conv(x, k)  {VIEWS["resize"]}  y, s, z = DynamicQuantizeLinear(v) }}"""
    constants = {"k": small(np.float32, 24, 8, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    path = cpu.save(model, constants=constants)
    printed = cpu.tenon("inspect", path, "--verbose", env={"TENON_PRINT_IR": "1"}).stderr
    assert re.search(r"reduce_min\((i\d), v\d+\[[^]]*, \(?\1 % 24\)?\]", printed)
