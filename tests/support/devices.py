"""Narrows the `device` fixture: the twin compiles each kernel by itself, which is slow."""

import pytest

GPU = pytest.param("cuda", marks=pytest.mark.gpu)

without_twin = pytest.mark.parametrize("device", ["reference", "cpu", GPU], indirect=True)
without_compiler = pytest.mark.parametrize("device", ["reference", GPU], indirect=True)
