"""Tenon for PyTorch: torch.compile(model, backend="tenon"), or tenon.torch.compile."""

import torch

from ._dynamo import backend
from ._export import CompiledModule, compile
from ._segment import FallbackWarning

__all__ = ["CompiledModule", "FallbackWarning", "backend", "compile"]

# Without this, Dynamo ends a graph at nonzero and at a boolean mask, and no back end sees them. It
# is read before a back end is called, so it can only be set for the whole process.
torch._dynamo.config.capture_dynamic_output_shape_ops = True

# An installed package is found through its entry point, and a checkout is not.
if "tenon" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(backend, name="tenon")
