"""The standard's cases again, with the same data, in forms that take other ways through Tenon.

As the standard has them, every size is known and every argument is data. Exported models are the
other way round.
"""

import shutil

import onnx

from . import standard
from .cache import cached


def _make_symbolic(model, data):
    """An empty dimension stays known, since a build refuses a model that only those can run."""
    for number, port in enumerate(model.graph.input):
        path = data / f"input_{number}.pb"
        if not port.type.HasField("tensor_type") or not path.exists():
            continue
        dimensions = port.type.tensor_type.shape.dim
        for axis, size in enumerate(onnx.load_tensor(path).dims[: len(dimensions)]):
            if size:
                dimensions[axis].dim_param = f"size_{number}_{axis}"
            else:
                dimensions[axis].dim_value = 0


def _make_constant(model, data, kept):
    """Only the first `kept` inputs stay inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [port for port in model.graph.input if port.name not in weights]
    if len(ports) <= kept or not all(port.type.HasField("tensor_type") for port in ports):
        return
    for number, port in enumerate(ports[kept:], kept):
        path = data / f"input_{number}.pb"
        tensor = onnx.load_tensor(path)
        tensor.name = port.name
        model.graph.initializer.append(tensor)
        model.graph.input.remove(port)
        path.unlink()


def _make_exported(model, data):
    _make_constant(model, data, kept=1)
    _make_symbolic(model, data)


VARIATIONS = {
    "symbolic": _make_symbolic,
    "constant": lambda model, data: _make_constant(model, data, kept=0),
    "exported": _make_exported,
}


def varied_cases(variation):
    cases = standard.own_cases()

    def write(folder):
        for case in cases:
            data = folder / case.folder.name / "test_data_set_0"
            shutil.copytree(case.folder / data.name, data)
            model = onnx.load(case.folder / "model.onnx")
            VARIATIONS[variation](model, data)
            onnx.save(model, data.parent / "model.onnx")

    folder = cached(variation, write, __file__, standard.__file__)
    # The cases' own tolerances leave no room for another order of operations.
    return [standard.Case(folder / case.folder.name, case.operators, None, None) for case in cases]
