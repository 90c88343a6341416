"""Scripts in TensorRT's style, with only the import changed."""

import numpy as np
import onnx
import pytest

import tenon
import tenon.trt as trt
from helpers import CORE, assert_close, dense_layer, dense_output, read_case, rows
from support import as_model, expected_outputs

EXPLICIT_BATCH = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
STRONGLY_TYPED = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


class Recorder(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.errors = []

    def log(self, severity, msg):
        if severity <= trt.ILogger.Severity.ERROR:
            self.errors.append(msg)


class Memory:
    """What cudaMalloc and cudaMemcpy are to a script, on whichever device the engine has."""

    def __init__(self, engine):
        self.engine, self.arrays = engine.engine, []

    def empty(self, shape, dtype):
        self.arrays.append(self.engine.empty(tuple(shape), dtype))
        return self.arrays[-1]

    def upload(self, array):
        copy, kind = self.empty(array.shape, array.dtype), onnx.helper.np_dtype_to_tensor_dtype
        port = onnx.helper.make_tensor_value_info("x", kind(array.dtype), array.shape)
        model = onnx.helper.make_model(onnx.helper.make_graph([], "copy", [port], [port]))
        tenon.compile(model, device=self.engine.device).run([array], out={"x": copy})
        return copy


class Allocator(trt.IOutputAllocator):
    def __init__(self, memory):
        trt.IOutputAllocator.__init__(self)
        self.memory = memory

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.bytes = self.memory.empty([size], np.uint8)
        return self.bytes.address

    def notify_shape(self, tensor_name, shape):
        self.shape = tuple(shape)


@pytest.fixture(params=["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def builder(request, monkeypatch):
    if request.param == "here":
        monkeypatch.setenv("TENON_CUDA_DRIVER", "none")
    return trt.Builder(Recorder())


def strict_config(builder):
    config = builder.create_builder_config()
    assert config.get_flag(trt.BuilderFlag.TF32)
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    return config


def infer(engine, inputs):
    """In TensorRT 10's way."""
    context, memory, outputs = engine.create_execution_context(), Memory(engine), {}
    for name, array in inputs.items():
        assert context.set_input_shape(name, array.shape)
        assert context.set_tensor_address(name, memory.upload(array).address)
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
            dtype = trt.nptype(engine.get_tensor_dtype(name))
            outputs[name] = memory.empty(context.get_tensor_shape(name), dtype)
            context.set_tensor_address(name, outputs[name].address)
    assert context.execute_async_v3(0)
    return {name: array.numpy() for name, array in outputs.items()}


def test_a_deberta_parses_with_no_errors_and_runs_through_bindings(builder):
    path, inputs, outputs = read_case("deberta_v3_sign")
    with builder.create_network(EXPLICIT_BATCH) as network:
        parser = trt.OnnxParser(network, builder.logger)
        assert parser.parse(path.read_bytes())
        assert parser.num_errors == 0
        assert [network.get_input(i).name for i in range(network.num_inputs)] == list(inputs)
        assert network.get_input(0).shape == (-1, -1) and network.get_output(0).dtype == trt.float32
        engine = builder.build_engine(network, strict_config(builder))

    context, memory, arrays = engine.create_execution_context(), Memory(engine), {}
    assert not context.all_binding_shapes_specified
    for index, name in enumerate(engine):
        if engine.binding_is_input(index):
            context.set_binding_shape(index, inputs[name].shape)
            arrays[name] = memory.upload(inputs[name])
        else:
            dtype = trt.nptype(engine.get_binding_dtype(index))
            arrays[name] = memory.empty(context.get_binding_shape(index), dtype)
    assert context.execute_v2([array.address for array in arrays.values()])
    assert_close({name: arrays[name].numpy() for name in outputs}, outputs)


def test_an_fp8_model_is_built_with_a_profile_saved_loaded_and_run(builder, tmp_path):
    path, inputs, outputs = read_case("fp8_planner")
    network, config = builder.create_network(STRONGLY_TYPED), strict_config(builder)
    assert trt.OnnxParser(network, builder.logger).parse_from_file(str(path)), builder.logger.errors
    profile, ranges = builder.create_optimization_profile(), {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        usual = inputs[tensor.name].shape
        least, most = ([x if n < 0 else n for n in tensor.shape] for x in (1, 64))
        ranges[tensor.name] = [least, usual, most]
        profile.set_shape(tensor.name, min=least, opt=usual, max=most)
    config.add_optimization_profile(profile)
    (tmp_path / "model.plan").write_bytes(builder.build_serialized_network(network, config))

    with trt.Runtime(builder.logger) as runtime:
        engine = runtime.deserialize_cuda_engine((tmp_path / "model.plan").read_bytes())
    assert {name: engine.get_tensor_profile_shape(name, 0) for name in inputs} == ranges
    assert_close(infer(engine, inputs), outputs, 2e-3)


def test_non_zero_needs_no_profile(builder):
    network = builder.create_network(EXPLICIT_BATCH)
    layer = network.add_non_zero(network.add_input("x", trt.float32, (3, 4)))
    layer.get_output(0).name = "indices"
    network.mark_output(layer.get_output(0))
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    engine = trt.Runtime(builder.logger).deserialize_cuda_engine(plan)
    context, memory = engine.create_execution_context(), Memory(engine)
    assert layer.get_output(0).shape == engine.get_tensor_shape("indices") == (2, -1)
    assert context.get_tensor_shape("indices") == (2, -1)
    assert context.get_max_output_size("indices") == 2 * 12 * 4

    allocator = Allocator(memory)
    context.set_output_allocator("indices", allocator)
    for x in (np.eye(3, 4, 1, np.float32), np.zeros((3, 4), np.float32)):
        expected = np.int32(x.nonzero())
        context.set_tensor_address("x", memory.upload(x).address)
        assert context.execute_async_v3(stream_handle=0)
        assert context.get_tensor_shape("indices") == allocator.shape == expected.shape
        assert allocator.bytes.numpy()[: expected.nbytes].tobytes() == expected.tobytes()


def test_failures_are_logged_and_give_none_or_false(builder):
    errors, network = builder.logger.errors, builder.create_network()
    parser = trt.OnnxParser(network, builder.logger)
    unknown = as_model("g (float[2] x) => (float[2] y) { y = Frobnicate(x) }")
    assert not parser.parse(unknown.SerializeToString()) and not parser.parse_from_file("nowhere")
    assert parser.num_errors == 2 and "Frobnicate" in str(parser.get_error(0))
    assert parser.get_error(0).code() == trt.ErrorCode.UNSUPPORTED_NODE

    a, b = (network.add_input(name, trt.float32, (n,)) for name, n in (("a", 2), ("b", 3)))
    layer = network.add_elementwise(a, b, trt.ElementWiseOperation.SUM)
    layer.name = "the sum"
    assert builder.build_serialized_network(network, strict_config(builder)) is None
    assert "mark_output" in errors[-1]
    network.mark_output(layer.get_output(0))
    assert builder.build_serialized_network(network, strict_config(builder)) is None
    assert "the sum" in errors[-1]
    assert trt.Runtime(builder.logger).deserialize_cuda_engine(b"ftrt" + bytes(99)) is None

    b.shape = (2,)
    context = builder.build_engine(network, strict_config(builder)).create_execution_context()
    assert not context.set_input_shape("a", (5,)) and "[5]" in errors[-1]
    assert not context.execute_async_v3(0) and "no address" in errors[-1]


def test_what_is_missing_says_so(builder):
    network = builder.create_network()
    layer = network.add_softmax(network.add_input("x", trt.float32, (2,)))
    assert not hasattr(trt, "IPluginV3") and not hasattr(network, "add_loop")
    with pytest.raises(AttributeError, match="add_loop.*Tenon does not have"):
        network.add_loop()
    with pytest.raises(AttributeError, match="axis"):
        layer.axis = 1


def test_a_parsed_network_can_be_changed_and_its_engine_refitted(builder):
    model, weights = dense_layer()
    model.opset_import[0].version = 11
    network = builder.create_network()
    assert trt.OnnxParser(network, builder.logger).parse(model.SerializeToString())
    assert network[0].type == trt.LayerType.MATRIX_MULTIPLY
    x, y = network.get_input(0), network.get_output(0)
    assert y.shape == (-1, 96)
    x.shape, x.name, x.dtype = (2, 8), "rows", trt.float16
    assert y.shape == (2, 96)
    total = network.add_reduce(y, trt.ReduceOperation.AVG, 2, False).get_output(0)
    network.unmark_output(y)
    total.name = "y"
    network.mark_output(total)
    network.mark_output(network.get_layer(0).get_output(0))
    engine, half = builder.build_engine(network, strict_config(builder)), np.float16(rows(2))
    for seed in (0, 5):
        weights["w"] = dense_layer(seed)[1]["w"]
        refitter = trt.Refitter(engine, builder.logger)
        assert refitter.set_named_weights("w", weights["w"]) and refitter.refit_cuda_engine()
        expected = {"y": dense_output(half, weights)["y"].mean(1), "product": half @ weights["w"]}
        assert_close(infer(engine, {"rows": half}), expected)


def test_external_data_is_found_beside_the_model(builder):
    network = builder.create_network()
    assert trt.OnnxParser(network, builder.logger).parse_from_file(CORE / "bert_dynamo/model.onnx")
    assert builder.is_network_supported(network, builder.create_builder_config())


def test_layers_by_hand_agree_with_onnx_runtime(builder):
    random = np.random.default_rng(0)
    shapes = {"k": (4, 1, 3, 3), "b": (4,), "d": (4, 2, 2, 2), "f": (5, 36), "s": (1, 4, 1, 1)}
    w = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    n, made = builder.create_network(), {}

    def add(name, layer, **settings):
        for setting, value in settings.items():
            setattr(layer, setting, value)
        made[name] = layer.get_output(0)
        return made[name]

    def constant(array):
        return n.add_constant(array.shape, trt.Weights(array)).get_output(0)

    x, operation = n.add_input("x", trt.float32, (-1, 2, 6, 6)), trt.ElementWiseOperation
    conv = n.add_convolution_nd(x, 4, trt.DimsHW(3, 3), w["k"], w["b"])
    conv = add("conv", conv, padding_nd=(1, 1), num_groups=2)
    leaky = add("leaky", n.add_activation(conv, trt.ActivationType.LEAKY_RELU), alpha=0.1)
    pool = add("pool", n.add_pooling_nd(leaky, trt.PoolingType.MAX, (2, 2)), stride_nd=(2, 2))
    assert pool.shape == (-1, 4, 3, 3)
    add("up", n.add_deconvolution_nd(pool, 2, (2, 2), w["d"]), stride_nd=(2, 2))
    add("large", n.add_resize(pool), scales=[1, 1, 2, 2])
    add("padded", n.add_padding_nd(pool, (1, 0), (0, 2)))
    add("scaled", n.add_scale(pool, trt.ScaleMode.CHANNEL, w["b"], w["s"]))
    add("norm", n.add_normalization(pool, constant(w["s"]), constant(w["s"]), 0b1100))
    add("dense", n.add_fully_connected(pool, 5, w["f"]))
    add("joined", n.add_concatenation([pool, pool]))
    flat = add("flat", n.add_shuffle(pool), reshape_dims=(0, -1))
    how = trt.MatrixOperation
    scores = add("scores", n.add_matrix_multiply(flat, how.NONE, constant(w["f"]), how.TRANSPOSE))
    add("soft", n.add_softmax(scores), axes=2)
    add("best", n.add_topk(scores, trt.TopKOperation.MAX, 2, 2))
    add("part", n.add_slice(scores, (0, 4), (1, 2), (1, -2)))
    add("picked", n.add_gather(scores, constant(np.int32([4, 0])), 1))
    size = add("size", n.add_unary(scores, trt.UnaryOperation.ABS))
    is_more = add("more", n.add_elementwise(size, scores, operation.GREATER))
    add("chosen", n.add_select(is_more, made["soft"], scores))
    shape = add("shape", n.add_shape(x))
    add("halved", n.add_elementwise(shape, constant(np.int32([-4])), operation.FLOOR_DIV))
    for name, tensor in made.items():
        tensor.name = name
        n.mark_output(tensor)

    oracle = as_model(
        f"""g (float[N, 2, 6, 6] x) => ({", ".join(made)}) {{
        conv = Conv<pads = [1, 1, 1, 1], group = 2>(x, k, b)  leaky = LeakyRelu<alpha = 0.1>(conv)
        pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(leaky)
        up = ConvTranspose<strides = [2, 2]>(pool, d)  large = Resize(pool, "", twice)
        padded = Pad(pool, pads)  times = Mul(pool, s)  scaled = Add(times, shift)
        norm = InstanceNormalization(pool, gains, gains)  joined = Concat<axis = 1>(pool, pool)
        flat = Flatten(pool)  scores = Gemm<transB = 1>(flat, f)  dense = Unsqueeze(scores, last)
        soft = Softmax(scores)  best, places = TopK(scores, two)
        part = Slice(scores, starts, ends, "", steps)  picked = Gather<axis = 1>(scores, order)
        size = Abs(scores)  more = Greater(size, scores)  chosen = Where(more, soft, scores)
        shape = Shape(x)  halved = Identity(floors) }}""",
        constants=w
        | {"twice": np.float32([1, 1, 2, 2]), "pads": [0, 0, 1, 0, 0, 0, 0, 2], "two": [2]}
        | {"shift": w["b"].reshape(4, 1, 1), "gains": w["s"].ravel(), "last": [2, 3]}
        | {"starts": [0, 4], "ends": [1, 1], "steps": [1, -2], "order": [4, 0]}
        | {"floors": [-1, -1, -2, -2]},
    )
    inputs = {"x": random.standard_normal((3, 2, 6, 6), np.float32)}
    expected = dict(zip(made, expected_outputs(oracle, inputs), strict=True))
    engine = builder.build_engine(n, strict_config(builder))
    assert engine, builder.logger.errors
    assert_close(infer(engine, inputs), expected)


def test_tensors_tell_their_layout(builder):
    network = builder.create_network()
    layer = network.add_cast(network.add_input("x", trt.int64, (3, 4)), trt.float16)
    network.mark_output(layer.get_output(0))
    engine = builder.build_engine(network, builder.create_builder_config())
    assert engine.get_tensor_bytes_per_component("x") == 8
    assert engine.get_binding_bytes_per_component(1) == 2
    assert engine.get_tensor_components_per_element("x") == 1
    assert "linear HALF" in engine.get_binding_format_desc(1)
    assert engine.create_execution_context().get_strides(0) == (4, 1)


@pytest.mark.parametrize("source", ["by hand", "named", "unnamed"])
def test_layers_that_are_pinned_to_float32_do_not_overflow(builder, source):
    network, plain = builder.create_network(), trt.MatrixOperation.NONE
    if source == "by hand":
        x = network.add_input("x", trt.float32, (16, 16))
        square = network.add_matrix_multiply(x, plain, x, plain).get_output(0)
        network.mark_output(network.add_matrix_multiply(square, plain, x, plain).get_output(0))
        network.add_softmax(x)  # which no output needs
    else:
        model = as_model(
            "g (float[16,16] x) => (float[16,16] y) { s = MatMul(x, x) y = MatMul(s, x) }"
        )
        for index, node in enumerate(model.graph.node):
            node.name = f"product {index}" if source == "named" else ""
        assert trt.OnnxParser(network, builder.logger).parse(model.SerializeToString())
    config = builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)

    def cube():
        engine = builder.build_engine(network, config)
        assert engine is not None, builder.logger.errors
        # The cpu device would widen these products unasked.
        rounding = tenon.load(engine.serialize(), device="reference")
        [y] = rounding.run([np.full((16, 16), 256, np.float32)]).values()
        return y

    assert not np.isfinite(cube()).any()
    for layer in network:
        layer.precision = trt.float32
    assert (cube() == 2.0**32).all()
    for layer in network:
        layer.reset_precision()
        layer.set_output_type(0, trt.float32)
    assert (cube() == 2.0**32).all()
