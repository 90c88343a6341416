"""tenon doctor."""

import re

from support import tenon


def test_it_says_what_is_missing_and_what_to_do():
    hidden = {"TENON_CUDA_DRIVER": "none", "TENON_CUDNN": "/nowhere.so", "CC": "/nowhere/cc"}
    text = tenon("doctor", env=hidden).stdout
    assert re.search(r"^cuDNN +missing, .*\n.*nowhere.so", text, re.MULTILINE)
    assert re.search(r"^cpu +does not work: .*C compiler", text, re.MULTILINE)
    assert text.endswith("Models run on the reference device by default.\n")


def test_it_finds_and_tries_a_gpu(cuda):
    text = tenon("doctor", env=cuda.env).stdout
    assert re.search(r"^GPU 0 +.*\(sm_\d+\)", text, re.MULTILINE)
    assert text.endswith("Models run on the cuda device by default.\n")
