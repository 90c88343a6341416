"""The nodes and tensors of a model, for the tests of the debugging tools."""

import onnx
import onnxruntime


def tensor_names(model):
    return [name for node in model.graph.node for name in node.output if name]


def onnxruntime_tensors(model, inputs):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensor_names(model))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(exposed.SerializeToString(), options)
    return dict(zip(tensor_names(model), session.run(None, inputs), strict=True))


def case_inputs(case, data_set=0):
    """The inputs of one of a case's data sets, by name."""
    graph = onnx.load(case / "model.onnx", load_external_data=False).graph
    folder = case / f"test_data_set_{data_set}"
    return {
        port.name: onnx.numpy_helper.to_array(onnx.load_tensor(folder / f"input_{index}.pb"))
        for index, port in enumerate(graph.input)
    }


def graphs_in(graph):
    """The graph, and all those within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def all_nodes(model):
    tops = [model.graph, *model.functions]
    return [node for top in tops for graph in graphs_in(top) for node in graph.node]
