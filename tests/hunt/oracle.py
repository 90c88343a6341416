"""Runs one node at a time in ONNX Runtime, with its optimisations off."""

import functools
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]


class Unfit(Exception):
    """The node that was tried does not suit its inputs."""


def port(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def as_model(graph):
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=11)


def _alone(node, types):
    node = onnx.NodeProto.FromString(node)
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    return as_model(helper.make_graph([node], "node", [port(*pair) for pair in types], outputs))


@functools.lru_cache(2000)
def _session(node, types):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    model = _alone(node, types).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _second_opinion(node, types, feed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(_alone(node, types)).run(None, feed)


def _run(node, types, feed, doubted):
    # ONNX Runtime gives odd results for many operators on empty tensors, and some crash it.
    doubted = doubted or not all(array.size for array in feed.values())
    others = _second_opinion(node, types, feed) if doubted else None
    results = _session(node, types).run(None, feed)
    if doubted or not all(array.size for array in results):
        for a, b in zip(results, others or _second_opinion(node, types, feed), strict=True):
            if a.shape != b.shape or not np.allclose(a, b, *[1e-2 * (a.dtype.kind == "f")] * 2):
                raise Unfit
    return results


def _is_doubted(node):
    """Where ONNX Runtime has been found wrong, a node is kept only if onnx.reference agrees. It can
    misread the padding of int8 codes, and version 1.30 wraps wrongly around a short axis."""
    return node.op_type == "ConvInteger" or any(a.s == b"wrap" for a in node.attribute)


def run_node(node, feeds):
    """The node's outputs for each dictionary of inputs."""
    doubted, node = _is_doubted(node), node.SerializeToString()
    types = tuple((name, array.dtype) for name, array in feeds[0].items())
    try:
        return [_run(node, types, feed, doubted) for feed in feeds]
    except Exception as fault:  # the oracles raise a class for each status, with no common base
        raise Unfit from fault
