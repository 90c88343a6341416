"""A small use of each operator, for any element types. An operator that is not named here takes a
[2, 3] tensor for each input that it requires, and no attributes.

An input is a tuple (the shape of made-up data), a Given (an input with these elements), a list or
a number (a constant), a Several (a sequence), or None (left out). An attribute may be a function of
the types, which are NumPy's, by the names of the schema's constraints.
"""

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper, numpy_helper


@dataclass
class Given:
    elements: object


@dataclass
class Several:
    shapes: list


@dataclass
class Recipe:
    inputs: tuple = ()
    attributes: dict = field(default_factory=dict)
    outputs: int = 0  # 0 for those that the schema requires
    tied: tuple = ()  # constraints that must have one element type
    settle: object = None  # adjusts the types, given the name of the constraint being walked


def use(*inputs, outputs=0, tied=(), settle=None, **attributes):
    return Recipe(inputs, attributes, outputs, tied, settle)


def code(constraint):
    return lambda types: helper.np_dtype_to_tensor_dtype(types[constraint])


def filled(constraint, shape=(1,)):
    def make(types):
        if types[constraint].kind == "O":
            return helper.make_tensor("", TensorProto.STRING, shape, [b"1"] * int(np.prod(shape)))
        return numpy_helper.from_array(np.ones(shape, np.float32).astype(types[constraint]))

    return make


def body(constraint, inputs, outputs, *nodes):
    """A subgraph. A name that starts with `count` is an int64, and one with `go` a bool."""

    def make(types):
        def port(name):
            fixed = {"count": TensorProto.INT64, "go": TensorProto.BOOL}.get(name.split("_")[0])
            return helper.make_tensor_value_info(name, fixed or code(constraint)(types), None)

        made = [node(types) if callable(node) else node for node in nodes]
        return helper.make_graph(made, "body", [*map(port, inputs)], [*map(port, outputs)])

    return make


def copy(source, target):
    return helper.make_node("Identity", [source], [target])


def branch(name, length):
    def constant(types):
        return helper.make_node("Constant", [], [name], value=filled("V", (length,))(types))

    return body("V", [], [name], constant)


def bits(dtype):
    name = dtype.name
    return next((n for n in (2, 4, 6) if f"int{n}" == name[-4:] or f"float{n}_" in name), 0) or (
        8 * dtype.itemsize
    )


def same_width(types, walked):
    other = "T2" if walked == "T1" else "T1"
    partners = {2: "uint2", 4: "uint4", 8: "uint8", 16: "uint16", 32: "uint32", 64: "uint64"}
    partner = np.dtype(partners.get(bits(types[walked]), types[walked]))
    # Not every byte is a bool, and not every pattern of a float is a number.
    types[other] = partner if types[walked] != np.bool_ or walked == "T1" else np.dtype(np.bool_)


def quantized_like_scale(types, walked):
    if walked != "T2":
        types["T2"] = types["T1"]


M, IMAGE = (2, 3), (1, 2, 4, 4)
ROWS = Several([(2, 3), (1, 3)])
PICKS = Given([[1, 0, 1], [0, 1, 0]])
WINDOW = {"kernel_shape": [2, 2], "strides": [1, 2]}
SIGNAL = (1, 8, 1)


def each(names, recipe):
    return dict.fromkeys(names.split(), recipe)


def recurrent(gates):
    return use((3, 2, 2), (1, 2 * gates, 2), (1, 2 * gates, 2), outputs=2, hidden_size=2)


RECIPES = {
    **each("ArgMax ArgMin Flatten Hardmax LogCumSumExp", use(M, axis=1)),
    **each("AveragePool LpPool", use(IMAGE, **WINDOW)),
    **each("BlackmanWindow HammingWindow HannWindow", use(Given(7), output_datatype=code("T2"))),
    **each("CumProd CumSum", use(M, 1)),
    **each("GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization", use(IMAGE)),
    **each("Max Mean Min Sum", use(M, (3,), (2, 1))),
    **each("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", use(M, Given([2, 0]), [1, 2, 3])),
    **each("RandomNormal RandomUniform", use(shape=[40, 50], dtype=code("T"))),
    **each("RandomNormalLike RandomUniformLike", use((40, 50), dtype=code("T2"))),
    **each("Scatter ScatterElements", use(M, Given([[1, 0, 1]]), (1, 3))),
    **each("OptionalGetElement OptionalHasElement", use(M, tied=("O", "V"))),
    "AffineGrid": use((1, 2, 3), [1, 1, 2, 3]),
    "Attention": use((1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3, 4), (3, 3)),
    "BatchNormalization": use(IMAGE, (2,), (2,), (2,), Given([1, 4])),
    "Bernoulli": use(Given(np.full((40, 50), 0.25)), dtype=code("T2")),
    "BitCast": use(M, to=code("T2"), settle=same_width),
    "BitShift": use(M, PICKS, direction="LEFT"),
    "Cast": use(Given([1, 0.5, 1]), to=code("T2")),
    "CastLike": use(Given([1, 0.5, 1]), M),
    "CausalConvWithState": use((1, 2, 4), (2, 1, 3), (2,), (1, 2, 2)),
    "CenterCropPad": use(M, [4, 1]),
    "Clip": use(M, 1, 2),
    "Col2Im": use((1, 4, 4), [4, 5], [2, 2], strides=[2, 2]),
    "Compress": use(M, Given([1, 0, 1]), axis=1),
    "Concat": use(M, (1, 3), axis=0),
    "ConcatFromSequence": use(ROWS, axis=0, tied=("S", "T")),
    "Constant": use(value=filled("T", M)),
    "ConstantOfShape": use(Given([2, 3]), value=filled("T2")),
    "Conv": use(IMAGE, (3, 2, 2, 2), (3,)),
    "ConvInteger": use(IMAGE, (3, 2, 2, 2), 1, 1),
    "ConvTranspose": use(IMAGE, (2, 3, 3, 3), (3,), strides=[2, 2]),
    "DFT": use(SIGNAL, 6),
    "DeformConv": use(IMAGE, (3, 2, 2, 2), (1, 8, 3, 3), (3,), (1, 4, 3, 3)),
    "DepthToSpace": use((1, 8, 1, 2), blocksize=2),
    "DequantizeLinear": use(M, 2, output_dtype=code("T3")),
    "DequantizePacked": use((18,), format="gguf:q4_0", shape=[32], output_dtype=code("T")),
    "Det": use((2, 2, 2)),
    "Dropout": use(M, 0.5, outputs=2),
    "Einsum": use(M, (3, 2), equation="ij,jk->ki"),
    "Expand": use((2, 1), [2, 2, 3]),
    "EyeLike": use(M, k=1, dtype=code("T2")),
    "GRU": recurrent(3),
    "Gather": use(M, PICKS),
    "GatherElements": use(M, PICKS),
    "GatherND": use(M, Given([[1, 2], [0, 1]])),
    "Gemm": use(M, (3, 2), (2,)),
    "GridSample": use(IMAGE, Given([[[[-1, 0.25], [0.75, -0.5], [2, 0]]]]), mode="nearest"),
    "GroupNormalization": use(IMAGE, (2,), (2,), num_groups=1),
    "GroupedMatMul": use(M, (2, 3, 4), PICKS, (2, 4)),
    "If": use(Given(1), then_branch=branch("yes", 2), else_branch=branch("no", 3)),
    "InstanceNormalization": use(IMAGE, (2,), (2,)),
    "LRN": use(IMAGE, size=3, alpha=0.5),
    "LSTM": recurrent(4),
    "LayerNormalization": use(M, (3,), (3,), outputs=3, stash_type=code("U")),
    "LinearAttention": use(
        (1, 3, 4),
        (1, 3, 2),
        (1, 3, 2),
        (1, 1, 2, 2),
        q_num_heads=2,
        kv_num_heads=1,
        update_rule="linear",
    ),
    "Loop": use(
        Given(2),
        Given(1),
        M,
        body=body(
            "V", ["count", "go", "in"], ["go_on", "out"], copy("go", "go_on"), copy("in", "out")
        ),
    ),
    "MatMul": use(M, (3, 2)),
    "MatMulInteger": use(M, (3, 2), 1, 1),
    "MaxPool": use(IMAGE, outputs=2, **WINDOW),
    "MaxRoiPool": use(IMAGE, Given([[0, 0, 1, 3, 3]]), pooled_shape=[2, 2]),
    "MaxUnpool": use((1, 1, 2), Given([[[1, 2]]]), kernel_shape=[2], strides=[2]),
    "MelWeightMatrix": use(4, 16, 8192, Given(0), Given(4096), output_datatype=code("T3")),
    "Multinomial": use(Given([[0, 0, 0, 0]]), sample_size=2000, dtype=code("T2")),
    "NonMaxSuppression": use(
        Given([[[0, 0, 2, 2], [0, 0, 2, 3], [4, 4, 5, 5]]]), Given([[[1, 3, 2]]]), [3], [0.5]
    ),
    "OneHot": use(PICKS, 3, Given([2, 1])),
    "Optional": use(M, tied=("O", "V")),
    "Pack": use(PICKS, bits=3, output_type=code("TStorage")),
    "Pad": use(M, [1, 2], 1, [1]),
    "Pow": use(M, Given([[1, 2, 3], [3, 0, 2]])),
    "QLinearConv": use(IMAGE, 0.5, 1, (3, 2, 2, 2), 0.5, 1, 0.25, 2, (3,)),
    "QLinearMatMul": use(Given([[1, 2, 3]]), 0.5, 0, Given([[2], [1], [3]]), 1, 0, 2, 0),
    "QuantizeLinear": use(M, 1, output_dtype=code("T3"), settle=quantized_like_scale),
    "RMSNormalization": use(M, (3,)),
    "RNN": recurrent(1),
    "Range": use(Given(1), Given(7), Given(2)),
    "ReduceLogSum": use(Given([[1, 2, 3], [3, 1, 1]])),
    "RegexFullMatch": use(M, pattern="[12].*"),
    "Reshape": use(M, [3, -1]),
    "Resize": use(M, [0, 0, 1, 1], None, [3, 5]),
    "ReverseSequence": use(M, Given([2, 1, 2])),
    "RoiAlign": use(IMAGE, Given([[0, 1, 3, 3]]), Given([0]), output_height=2, output_width=2),
    "RotaryEmbedding": use((1, 2, 3, 4), (2, 2), (2, 2), Given([[1, 0, 1]])),
    "STFT": use(SIGNAL, 2, (4,), 4),
    "Scan": use(
        (3,),
        M,
        outputs=2,
        num_scan_inputs=1,
        body=body(
            "V", ["state", "row"], ["next", "out"], copy("row", "next"), copy("state", "out")
        ),
    ),
    "ScatterND": use(M, Given([[1]]), (1, 3)),
    "SequenceAt": use(ROWS, Given(1), tied=("S", "T")),
    "SequenceConstruct": use(M, (1, 3), tied=("S", "T")),
    "SequenceEmpty": use(dtype=code("S")),
    "SequenceErase": use(ROWS, Given(0)),
    "SequenceInsert": use(ROWS, M, Given(1), tied=("S", "T")),
    "SequenceLength": use(ROWS),
    "SequenceMap": use(ROWS, body=body("S", ["in"], ["out"], copy("in", "out")), tied=("S", "V")),
    "Slice": use(M, [2], [0], [1], [-1]),
    "SpaceToDepth": use(IMAGE, blocksize=2),
    "Split": use(M, [1, 2], outputs=2, axis=1),
    "SplitToSequence": use(M, [1, 2], axis=1, tied=("S", "T")),
    "Squeeze": use((2, 1, 3), [1]),
    "StringNormalizer": use((3,), stopwords=["1"]),
    "StringSplit": use((3,), delimiter="."),
    "TensorScatter": use((2, 3, 2), (2, 1, 2), Given([2, 0])),
    "TfIdfVectorizer": use(
        Given([1, 2, 1]),
        mode="TF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=[0, 1],
        pool_int64s=lambda types: None if types["T"].kind == "O" else [1, 2],
        pool_strings=lambda types: ["1", "2"] if types["T"].kind == "O" else None,
    ),
    "Tile": use(M, [2, 2]),
    "TopK": use(M, [2]),
    "Trilu": use(M, 1),
    "Unique": use(M, outputs=4),
    "Unpack": use((2, 1), 2, bits=3),
    "Unsqueeze": use(M, [1]),
    "Upsample": use(M, [1, 2]),
    "Where": use(PICKS, M, (3,)),
}

# By the operator, and the first opset that no longer has this form.
OLD_RECIPES = {
    ("BatchNormalization", 9): use(
        IMAGE, (2, 4, 4), (2, 4, 4), (2, 4, 4), Given(np.ones((2, 4, 4))), spatial=0
    ),
    ("Clip", 11): use(M, min=1.0, max=2.0),
    ("Dropout", 12): use(M, ratio=0.5),
    ("Pad", 11): use(M, pads=[0, 1, 1, 2], value=1.0),
    ("Pad", 18): use(M, [0, 1, 1, 2], 1),
    ("QuantizeLinear", 23): use(M, 1, 0),
    ("Resize", 11): use(M, [2, 2]),
    ("Resize", 13): use(M, [0, 0, 1, 1], [], [3, 5]),
    ("Scan", 9): use(
        None,
        (1, 3),
        (1, 2, 3),
        outputs=2,
        num_scan_inputs=1,
        body=body(
            "V", ["state", "row"], ["next", "out"], copy("row", "next"), copy("state", "out")
        ),
    ),
    ("Slice", 10): use(M, starts=[1], ends=[9], axes=[1]),
    ("Split", 13): use(M, outputs=2, axis=1, split=[1, 2]),
    ("Squeeze", 13): use((2, 1, 3), axes=[1]),
    ("TopK", 10): use(M, k=2),
    ("Unsqueeze", 13): use(M, axes=[1]),
    ("Upsample", 9): use(M, scales=[1.0, 2.0]),
    **{(name, 13): use(IMAGE) for name in ["Hardmax", "LogSoftmax", "Softmax"]},
}
