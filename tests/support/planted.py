"""Faults for the debugging tools to find."""

import numpy as np
import onnx

from .graphs import graphs_in
from .machine import CC


def _weights(model):
    return {
        weight.name: weight
        for graph in graphs_in(model.graph)
        for weight in graph.initializer
        if weight.data_type in (weight.FLOAT, weight.FLOAT16)
    }


def weighted_nodes(model):
    """Each node that reads a float weight or is a float Constant, with that tensor."""
    weights, found = _weights(model), []
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        tensors = [weights[name] for name in node.input if name in weights]
        tensors += [a.t for a in node.attribute if a.t.data_type == a.t.FLOAT]
        # A mask's huge constant means the same when it is changed a little.
        tensors = [t for t in tensors if np.abs(onnx.numpy_helper.to_array(t)).max(initial=0) < 1e4]
        if tensors and node.op_type not in ("Identity", "Where"):
            found.append((node, tensors[0]))
    return found


def plant_fault(model, place, random):
    """Changes the tensor of one of those nodes by about 2%, for that node alone, and returns it."""
    node, tensor = weighted_nodes(model)[place]
    old = onnx.numpy_helper.to_array(tensor)
    noise = random.uniform(0.5, 1.5, old.shape) * random.choice([-1, 1], old.shape)
    new = (old + 0.02 * (np.abs(old).mean() or 1) * noise).astype(old.dtype)
    if tensor.name in node.input:
        node.input[list(node.input).index(tensor.name)] = "planted"
        model.graph.initializer.append(onnx.numpy_helper.from_array(new, "planted"))
    else:
        tensor.CopyFrom(onnx.numpy_helper.from_array(new))
    return node


def with_edited_kernels(cpu, edit):
    """The environment in which the cpu device's kernels pass through a sed script."""
    compiler = cpu.new_path("cc")
    compiler.write_text(
        "#!/bin/sh\n"
        "for word; do case $word in\n"
        f'    *.c) sed -i "{edit}" "$word";;\n'
        "esac; done\n"
        f'exec {CC} "$@"\n'
    )
    compiler.chmod(0o755)
    return {"CC": str(compiler), "TENON_CACHE": ""}


def with_wrong_tanh(cpu):
    """The environment in which the cpu device's C compiler gets tanh slightly wrong."""
    return with_edited_kernels(cpu, "s/= tn_tanh/= 1.01f * tn_tanh/")
