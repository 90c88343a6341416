"""What a model may put into the source of its kernels."""

import numpy as np
import onnx
import pytest

from support import ROOT

MARK = 'quokka */ "\n#error'


@pytest.mark.parametrize("device", ["cpu", "twin"], indirect=True)
def test_no_name_from_a_model_enters_it(device, tmp_path):
    model = onnx.load(ROOT / "examples" / "demo.onnx")
    graph = model.graph
    graph.name = model.doc_string = MARK
    for tensor in [*graph.input, *graph.output, *graph.initializer]:
        tensor.name += MARK
    for port in [*graph.input, *graph.output]:
        for dimension in port.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param += MARK
    for node in graph.node:
        node.input[:] = [name + MARK for name in node.input]
        node.output[:] = [name + MARK for name in node.output]
        node.name = node.doc_string = node.output[0]

    env = {"TENON_DUMP": str(tmp_path / "dump"), "TENON_CACHE": "", "TENON_CUDA_TUNE": "0"}
    (scores,) = device.run(model, flags=["--precision", "fp16"], env=env).values()
    np.testing.assert_allclose(scores.sum(axis=1), 1, atol=1e-2)
    sources = [path.read_text() for path in (tmp_path / "dump").iterdir()]
    assert sources and not any("quokka" in source for source in sources)
