"""Narrows the `device` fixture: the twin compiles each kernel by itself, which is slow."""

import pytest

GPU = pytest.param("cuda", marks=pytest.mark.gpu)

without_twin = pytest.mark.parametrize("device", ["reference", "cpu", GPU], indirect=True)
without_compiler = pytest.mark.parametrize("device", ["reference", GPU], indirect=True)


def untuned_on_twin(device):
    """The environment for a test whose other candidates are left to a GPU."""
    return {"TENON_CUDA_TUNE": "0"} if device.name == "twin" else {}
