"""ONNX's Backend, ONNX Runtime's InferenceSession, and Polygraphy."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest

import tenon
import tenon.backend
from helpers import CORE, assert_close, dense_layer, dense_output, read_case, rows, run_python
from support import ROOT, as_model

MODEL, WEIGHTS = dense_layer()


def test_the_backend_runs_models_and_nodes():
    outputs = tenon.backend.prepare(MODEL, "CPU").run([rows(2)])
    assert outputs[0] is outputs["y"]
    assert_close({"y": outputs[0]}, dense_output(rows(2), WEIGHTS))
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    [y] = tenon.backend.run_node(node, [np.int64([1, 9]), np.int64(4)], "REFERENCE")
    assert y.tolist() == [1, 4]
    assert tenon.backend.is_compatible(MODEL) and not tenon.backend.supports_device("TPU")
    assert not tenon.backend.is_compatible(as_model("g (float x) => (float y) { y = Frob(x) }"))


def test_onnx_runtimes_severities_set_the_logs_level(caplog):
    with caplog.at_level(logging.INFO, "tenon"):
        tenon.set_default_logger_severity(3)
        assert logging.getLogger("tenon").level == logging.ERROR
    with pytest.raises(tenon.InvalidArgument, match="from 0 to 4"):
        tenon.set_default_logger_severity(5)


def test_a_session_answers_as_onnx_runtimes_does():
    path, inputs, _ = read_case("bert_dynamic")
    sessions = []
    for module in (onnxruntime, tenon):
        options = module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_ALL
        sessions.append(module.InferenceSession(str(path), options, ["CPUExecutionProvider"]))

    def facts(session):
        ports = [(x.name, x.type, x.shape) for x in session.get_inputs()]
        ports += [(x.name, x.type, len(x.shape)) for x in session.get_outputs()]
        return ports, session.get_providers(), session.get_modelmeta().producer_name

    assert facts(sessions[1]) == facts(sessions[0])
    for names in (None, [sessions[0].get_outputs()[1].name]):
        theirs, ours = (dict(enumerate(session.run(names, inputs))) for session in sessions)
        assert_close(ours, theirs)
    with pytest.raises(ValueError, match="no output named 'logit'"):
        sessions[1].run(["logit"], inputs)


def test_a_session_binds_addresses(target):
    session = tenon.InferenceSession(MODEL.SerializeToString(), device=target)
    binding, y = session.io_binding(), session.engine.empty((2, 96), np.float32)
    x = rows(2)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", target, 0, np.float32, y.shape, y.address)
    session.run_with_iobinding(binding)
    for found in (y.numpy(), *binding.copy_outputs_to_cpu()):
        assert_close({"y": found}, dense_output(x, WEIGHTS))


@pytest.fixture
def polygraphy(tmp_path):
    """Runs `polygraphy run`, with the plugin declared as pyproject.toml declares it."""
    pytest.importorskip("polygraphy")
    section = '[project.entry-points."polygraphy.run.plugins"]\n'
    entry = (ROOT / "pyproject.toml").read_text().split(section)[1].splitlines()[0]
    record = tmp_path / "tenon_rt-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: tenon-rt\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[polygraphy.run.plugins]\n" + entry.replace('"', ""))
    start = f"import sys; sys.path.append({str(tmp_path)!r}); from polygraphy.tools import main;"
    return lambda *words: run_python("-c", start + "sys.exit(main())", "run", *words)


HALF = ["--fp16", "--atol", "1e-1"]


@pytest.mark.parametrize(
    "precision",
    [
        ["--atol", "1e-4"],
        pytest.param(HALF, marks=pytest.mark.slow),
        pytest.param(HALF, marks=pytest.mark.gpu),
    ],
)
def test_polygraphy_compares_every_tensor(polygraphy, precision):
    model = CORE / "bert_dynamic/model.onnx"
    graph = onnx.load(model).graph
    output = polygraphy(
        *f"{model} --tenon --onnxrt --tenon-outputs mark all --onnx-outputs mark all".split(),
        *("--validate", "--seed=3", "--warm-up=1", "--iterations=1", "--workspace=1000000000"),
        *("--input-shapes", *(f"{port.name}:[2,9]" for port in graph.input)),
        *("--val-range", "[0,1]", "input_ids:[0,40]", *precision),
    )
    tensors = sum(len(node.output) for node in graph.node if node.op_type != "Constant")
    assert output.count("Comparing Output") == tensors
    assert "PASSED | Runtime" in output
