"""Engines that earlier releases wrote still open, and still give their answers.

The files in engines/ stand for those that users have stored, so none is ever written again.
format_1.tenon is examples/demo.onnx, built for the cpu device with `--shape tokens:2x5`, less the
sections that hold compiled code.
"""

import numpy as np
import pytest

from support import ROOT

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
