"""A pytest plugin that runs nothing, but copies the tests' small models to $TENON_HARVEST."""

import contextlib
import hashlib
import inspect
import os
import subprocess
from pathlib import Path

import onnx
import pytest

from support import Device, as_model, cases


def keep(model, *_, **__):
    if model.ByteSize() <= 1 << 16:
        data = model.SerializeToString()
        Path(os.environ["TENON_HARVEST"], hashlib.sha1(data).hexdigest()).write_bytes(data)


def check(_, model, *__, opset=cases.OPSET, constants=None, **___):
    if not isinstance(model, Path):
        keep(as_model(model, opset, constants))


def pytest_collection_modifyitems(items):
    """One device is enough for each test."""
    first = {}
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        others = [repr(v) for k, v in parameters.items() if k not in ("device", "cuda")]
        first.setdefault((item.function, *others), item)
    items[:] = first.values()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Exception):
        patch.setattr(onnx, "save", keep)
        patch.setattr(cases, "expected_outputs", lambda model, *_: [0] * len(model.graph.output))
        patch.setattr(Device, "check", check)
        patch.setattr(Device, "check_cases", lambda *_, **__: None)
        patch.setattr(subprocess, "run", None)
        patch.setattr(subprocess, "Popen", None)
        wanted = inspect.signature(pyfuncitem.obj).parameters
        pyfuncitem.obj(**{k: v for k, v in pyfuncitem.funcargs.items() if k in wanted})
    return True
