"""The ways in which a random graph grows. Each takes the graph and a value, and makes another."""

import functools

import numpy as np
from onnx import helper

from .graphs import largest
from .oracle import Unfit, port

MOVES = []


def move(weight=1, least_rank=0, most_rank=6, floats=False):
    def register(function):
        @functools.wraps(function)
        def guarded(g, x):
            if not least_rank <= x.rank <= most_rank:
                raise Unfit
            if x.dtype == np.bool_ or (floats and x.dtype.kind != "f"):
                x = g.node("Cast", x, to=1)
            return function(g, x)

        MOVES.extend([guarded] * weight)
        return function

    return register


def dimension(g, x, axis):
    """One of x's sizes, as a tensor of shape [1]."""
    return g.node("Gather", g.node("Shape", x), [axis])


def partner(g, x):
    """Something of x's type that is likely to broadcast with it."""
    kind = g.between(0, 3)
    if kind == 0:
        return g.choose(x, *(v for v in g.values if v.dtype == x.dtype))
    first, kept = g.between(0, x.rank), g.between(0, 2, x.rank)
    shapes = [[n if k else 1 for n, k in zip(a.shape, kept, strict=True)][first:] for a in x.arrays]
    if kind == 1:
        return g.input(shapes, x.dtype)
    sizes = [sizes[0] if len(set(sizes)) == 1 else 1 for sizes in zip(*shapes, strict=True)]
    return g.constant(g.made_up(sizes, x.dtype))


# ---- Elements ----


@move(3)
def exact_function(g, x):
    return g.node(g.choose("Abs", "Neg", "Relu", "Identity"), x)


@move(3, floats=True)
def smooth_function(g, x):
    names = "Tanh Sigmoid Erf Gelu Softplus Softsign Elu HardSwish LeakyRelu Atan Mish Sin"
    return g.node(g.choose(*names.split()), x, rounds=True)


@move(8)
def arithmetic(g, x):
    operands = g.random.sample([x, partner(g, x)], 2)
    return g.node(g.choose("Add", "Add", "Sub", "Mul", "Max", "Min"), *operands)


@move(2)
def divide(g, x):
    divisor = np.asarray(g.choose(2, 3, -3, 7), x.dtype)
    if x.dtype.kind == "f" or g.between(0, 1):
        return g.node("Div", x, divisor, rounds=True)
    return g.node("Mod", x, divisor, fmod=g.between(0, 1))


@move(2)
def where(g, x):
    comparison = g.choose("Less", "Equal", "GreaterOrEqual")
    test = g.node(comparison, x, partner(g, x), steps=True)
    return g.node("Where", test, *g.random.sample([x, partner(g, x)], 2))


@move(2)
def cast(g, x):
    return g.node("Cast", x, to=g.choose(1, 1, 6, 7, 7, 9, 10, 11), steps=True)


@move(floats=True)
def change_width(g, x):
    return g.node("Cast", x, to=g.choose(1, 1, 10, 11))


@move()
def logic(g, x):
    tests = [g.node(name, x, partner(g, x), steps=True) for name in ("Greater", "LessOrEqual")]
    return g.node(g.choose("And", "Or", "Xor"), tests[0], g.node("Not", tests[1]))


@move(2, floats=True)
def positive_function(g, x):
    positive = g.node("Add", g.node("Abs", x), g.number(1))
    y = g.node(g.choose("Sqrt", "Log", "Reciprocal"), positive, rounds=True)
    return g.choose(y, g.node("Div", partner(g, x), positive, rounds=True))


@move()
def clip(g, x):
    return g.node("Clip", x, *(g.choose(None, np.asarray(end, x.dtype)) for end in (-1, 2)))


@move()
def power(g, x):
    return g.node("Pow", x, np.asarray(g.choose(0, 1, 2, 3), g.choose(np.float32, np.int64)))


@move(floats=True)
def step_function(g, x):
    return g.node(g.choose("Floor", "Ceil", "Round", "Sign"), x, steps=True)


@move()
def by_narrow_integers(g, x):
    narrow = g.node("Cast", g.node("Cast", x, to=7, steps=True), to=g.choose(2, 3, 4, 5, 12))
    scaled = g.node(g.choose("Add", "Mul", "BitwiseXor"), narrow, np.asarray(77, narrow.dtype))
    return g.node("Cast", scaled, to=g.choose(1, 6, 7))


# ---- Shapes ----


@move(4, least_rank=2)
def transpose(g, x):
    return g.node("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@move(3, least_rank=2)
def merge_axes(g, x):
    first = g.between(0, x.rank - 2)
    sizes = [dimension(g, x, k) for k in range(x.rank)]
    merged = g.choose([-1], g.node("Mul", sizes[first], sizes[first + 1]))
    return g.node(
        "Reshape", x, g.node("Concat", *sizes[:first], merged, *sizes[first + 2 :], axis=0)
    )


@move(3, least_rank=1)
def split_axis(g, x):
    axis = g.between(0, x.rank - 1)
    parts = g.random.sample([[-1], [g.choose(2, 2, 3, 4)]], 2)
    sizes = [dimension(g, x, k) for k in range(x.rank)]
    return g.node("Reshape", x, g.node("Concat", *sizes[:axis], *parts, *sizes[axis + 1 :], axis=0))


@move(2, least_rank=2)
def reshape_across(g, x):
    sizes = [dimension(g, x, k) for k in g.random.sample(range(x.rank), x.rank)]
    return g.node("Reshape", x, g.node("Concat", *sizes, axis=0))


@move()
def unsqueeze(g, x):
    return g.node("Unsqueeze", x, [g.between(0, x.rank)])


@move(least_rank=1)
def flatten(g, x):
    return g.node("Flatten", x, axis=g.between(-x.rank, x.rank))


@move(least_rank=1)
def expand(g, x):
    other = g.choose(x, *g.values)
    return g.node("Expand", x, g.choose(g.node("Shape", other), [2, *[1] * x.rank]))


@move(least_rank=1)
def tile(g, x):
    return g.node("Tile", x, [g.choose(1, 1, 2, 3) for _ in range(x.rank)])


@move(4, least_rank=1)
def cut(g, x):
    axis = g.axis(x)

    def end():
        size = dimension(g, x, g.choose(axis, g.axis(x)))
        half, less = g.node("Div", size, [2]), g.node("Sub", size, [g.between(0, 3)])
        return g.choose([g.between(-4, 4)], [0], [-1], [2**63 - 2], [-(2**63) + 1], half, less)

    return g.node("Slice", x, end(), end(), [axis], [g.choose(1, 1, 1, 2, 3, -1, -2)])


@move(least_rank=1)
def split(g, x):
    count = g.between(2, 3)
    return g.choose(*g.node("Split", x, outputs=count, num_outputs=count, axis=g.axis(x)))


@move(4, least_rank=1)
def concatenate(g, x):
    axis = g.axis(x)
    shapes = [list(array.shape) for array in x.arrays]
    for shape, length in zip(shapes, g.choose(g.symbols["A"], [2] * len(shapes)), strict=True):
        shape[axis] = length
    others = [x, g.node("Neg", x), g.input(shapes, x.dtype)]
    parts = [x, *g.random.choices(others, k=g.between(1, 2))]
    return g.node("Concat", *g.random.sample(parts, len(parts)), axis=axis)


@move(2, least_rank=1)
def pad(g, x):
    axes, mode = g.axes(x), g.choose("constant", "constant", "edge", "reflect", "wrap")
    pads = g.between(-1 if mode == "constant" else 0, 2, 2 * len(axes))
    return g.node("Pad", x, pads, np.asarray(g.between(0, 1), x.dtype), axes, mode=mode)


@move(least_rank=2)
def triangle(g, x):
    return g.node("Trilu", x, g.between(-1, 1), upper=g.between(0, 1))


@move(least_rank=4, most_rank=4, floats=True)
def blocks(g, x):
    if g.between(0, 1):
        return g.node("SpaceToDepth", x, blocksize=2)
    return g.node("DepthToSpace", x, blocksize=2, mode=g.choose("DCR", "CRD"))


@move(2, least_rank=1)
def positions(g, x):
    length = g.node("Gather", g.node("Shape", x), -1)
    ends = g.choose((0, length, 1), (length, 0, -1), (g.node("Neg", length), length, 2))
    steps = g.node("Range", *ends)
    return g.node(g.choose("Add", "Sub", "Min"), x, g.node("CastLike", steps, x))


@move(3, least_rank=1)
def index_arithmetic(g, x):
    """Integer arithmetic on positions and sizes, which the simplifier does on polynomials."""
    length = g.node("Gather", g.node("Shape", x), -1)
    y = steps = g.node("Range", 0, length, 1)
    for _ in range(g.between(1, 5)):
        name = g.choose("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        number = g.choose(-7, -2, 2, 3, 4, 6)
        other = g.choose(number, length, *([] if name in ("Div", "Mod") else [steps, y]))
        y = g.node(name, y, other, **({"fmod": g.between(0, 1)} if name == "Mod" else {}))
        y = g.node(g.choose("Identity", "Identity", "Abs", "Neg"), y)
    if g.between(0, 1):
        return g.node("Add", x, g.node("CastLike", y, x))
    return g.node("Gather", x, g.node("Mod", y, length), axis=-1)


@move(least_rank=1)
def pad_to_a_multiple(g, x):
    axis, multiple = g.axis(x), g.choose(2, 4, 7)
    missing = g.node("Mod", g.node("Neg", dimension(g, x, axis)), [multiple])
    return g.node("Pad", x, g.node("Concat", [0], missing, axis=0), None, [axis])


@move(least_rank=1)
def by_a_sequence(g, x):
    """The graph holds only tensors, so these nodes are tried as one If."""
    axis, position = g.axis(x), g.constant(g.choose(0, -1)).name
    parts, more, y = g.name("parts"), g.name("parts"), g.name("joined")
    nodes = [
        helper.make_node("SplitToSequence", [x.name], [parts], axis=axis),
        helper.make_node("SequenceInsert", [parts, g.node("Neg", x).name, position], [more]),
        helper.make_node("ConcatFromSequence", [more], [y], axis=axis),
    ]
    branch = helper.make_graph(nodes, "branch", [], [port(y, x.dtype)])
    return g.node("If", True, then_branch=branch, else_branch=branch)


# ---- Indices from data ----


def indices_into(g, x, axis, like):
    return g.node("Mod", g.node("Cast", like, to=7, steps=True), dimension(g, x, axis))


@move(3, least_rank=1)
def gather(g, x):
    axis = g.axis(x)
    given = g.input([[length] for length in g.symbols["B"]], np.int64)
    indices = g.choose(0, -1, [0, -1, 0], indices_into(g, x, axis, given))
    return g.node("Gather", x, indices, axis=axis)


@move(2, least_rank=1)
def gather_or_scatter_elements(g, x):
    axis = g.axis(x)
    indices = indices_into(g, x, axis, x)
    if g.between(0, 1):
        return g.node("GatherElements", x, indices, axis=axis)
    return g.node("ScatterElements", x, indices, x, axis=axis, reduction=g.choose("add", "max"))


@move(most_rank=3)
def one_hot(g, x):
    indices = g.node("Cast", x, to=7, steps=True)
    return g.node("OneHot", indices, 3, g.number([0, 2]), axis=g.between(-1, x.rank))


@move(least_rank=1)
def overwrite_a_row(g, x):
    return g.node("ScatterND", x, [[-1]], g.node("Neg", g.node("Gather", x, [0])))


@move(least_rank=1)
def select(g, x):
    found = g.node("NonZero", x, steps=True)
    return g.node("GatherND", x, g.node("Transpose", found))


@move(least_rank=1)
def top(g, x):
    options = {"axis": g.axis(x), "largest": g.between(0, 1)}
    return g.choose(*g.node("TopK", x, [g.between(1, 2)], outputs=2, steps=True, **options))


# ---- Sums ----


@move(6, least_rank=1)
def reduce(g, x):
    name = g.choose("Sum", "Sum", "Max", "Min", "Mean", "L1", "SumSquare", "L2", "LogSumExp")
    rounds = name in ("Mean", "L2", "LogSumExp")
    if rounds and x.dtype.kind != "f":
        raise Unfit
    back = g.between(0, 1)
    y = g.node(f"Reduce{name}", x, g.axes(x), keepdims=back or g.between(0, 1), rounds=rounds)
    return g.node("Sub", x, y) if back else y


@move()
def long_reduce(g, x):
    """Long enough to be done in two steps."""
    lengths = g.between(32768, 35000, len(x.arrays))
    y = g.input([(n, 2) for n in g.choose(lengths, lengths[:1] * len(lengths))], np.float32)
    y = g.node(g.choose("ReduceSum", "ReduceSum", "ReduceMax"), y, g.choose([0], [0, 1]))
    return g.node("Add", g.node("Unsqueeze", x, [-1]), g.node("CastLike", y, x))


@move(least_rank=1)
def extreme(g, x):
    options = {"keepdims": g.between(0, 1), "select_last_index": g.between(0, 1)}
    return g.node(g.choose("ArgMax", "ArgMin"), x, axis=g.axis(x), steps=True, **options)


@move(least_rank=1)
def running_sum(g, x):
    return g.node("CumSum", x, g.axis(x), exclusive=g.between(0, 1), reverse=g.between(0, 1))


@move(3, least_rank=1, floats=True)
def softmax(g, x):
    return g.node(g.choose("Softmax", "LogSoftmax"), x, axis=g.choose(-1, g.axis(x)), rounds=True)


def normalize(g, name, x, *operands, **options):
    """ONNX Runtime scales x and its mean apart, and so loses more the larger they are."""
    size = largest(x.arrays)
    error = 2.0**-21 * size
    if name == "GroupNormalization":  # its variance is a difference of squares, in float32
        error += 2.0**-24 * size**2
    return g.node(name, x, *operands, epsilon=0.5, rounds=True, error=error, **options)


@move(2, least_rank=1, floats=True)
def layer_norm(g, x):
    gain, shift = (g.made_up(x.fixed(-1)) for _ in range(2))
    if g.chance(3):
        return normalize(g, "RMSNormalization", x, gain)
    return normalize(g, "LayerNormalization", x, gain, shift)


@move(2, least_rank=3, floats=True)
def channel_norm(g, x):
    gain, shift, mean = (g.made_up(x.fixed(1)) for _ in range(3))
    if g.chance(4):
        return normalize(g, "GroupNormalization", x, gain, shift, num_groups=g.choose(1, 2, 4))
    if g.between(0, 1):
        return normalize(g, "InstanceNormalization", x, gain, shift)
    return normalize(g, "BatchNormalization", x, gain, shift, mean, np.abs(mean) + 1)


# ---- Products ----


@move(5, least_rank=1, floats=True)
def linear(g, x):
    width = g.choose(1, 3, 8, 16, 40, 67)
    products = [g.node("MatMul", x, g.made_up((x.fixed(-1), width))) for _ in range(2)]
    y = g.node("Add", products[0], g.made_up(width)) if g.between(0, 1) else products[0]
    return g.node("Mul", g.node("Relu", y), products[1]) if g.between(0, 2) == 0 else y


def mirrored(g, x):
    return g.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@move(3, least_rank=2)
def product(g, x):
    other = mirrored(g, g.choose(x, g.input([array.shape for array in x.arrays], x.dtype)))
    return g.node("MatMul", *g.random.sample([x, other], 2))


@move(least_rank=2, most_rank=2, floats=True)
def gemm(g, x):
    a, b, width = g.between(0, 1), g.between(0, 1), g.choose(1, 5, 16)
    weights = g.made_up((x.fixed(1 - a), width)[:: -1 if b else 1])
    bias = g.choose(None, g.made_up(width), g.made_up((1, 1)))
    return g.node("Gemm", x, weights, bias, transA=a, transB=b, alpha=2.0, beta=g.choose(1.0, -2.0))


@move(2, least_rank=1, floats=True)
def einsum(g, x):
    if not all(array.size for array in x.arrays):
        raise Unfit  # it can crash ONNX Runtime
    left = "abcdef"[: x.rank]
    axes = g.axes(x)
    other = g.input([[a.shape[k] for k in axes] + [3] for a in x.arrays])
    kept = "".join(g.random.sample(left + "z", g.between(1, x.rank + 1)))
    right = "".join(left[k] for k in axes) + "z"
    return g.node("Einsum", x, other, equation=f"{left},{right}->{kept}")


# ---- Windows ----


def window(g, x):
    rank = x.rank - 2
    kernel = g.choose([3] * rank, [1] * rank, g.between(1, 3, rank))
    pads = g.choose([k // 2 for k in kernel] * 2, [g.between(0, k - 1) for k in kernel * 2])
    options = {"kernel_shape": kernel, "pads": pads}
    for name in ["strides", "dilations"]:
        options[name] = g.choose([1] * rank, [1] * rank, g.between(1, 2, rank))
    if max(options["dilations"]) == 1 and min(kernel) > 1 and g.between(0, 3) == 0:
        del options["pads"]
        options["auto_pad"] = g.choose("SAME_UPPER", "SAME_LOWER", "VALID")
    return options


@move(8, least_rank=3, most_rank=5, floats=True)
def convolve(g, x):
    options, channels = window(g, x), x.fixed(1)
    groups = g.choose(1, 1, 2, channels)
    if channels % groups:
        raise Unfit
    each = g.choose(1, 2, 8, 16) if groups < 3 else g.between(1, 2)
    bias = g.choose(None, g.made_up(groups * each))
    name = g.choose("Conv", "Conv", "Conv", "ConvTranspose")
    shape = (groups * each, channels // groups) if name == "Conv" else (channels, each)
    weights = g.made_up((*shape, *options["kernel_shape"])) / 4
    if g.between(0, 5) == 0:
        weights = g.input([weights.shape] * len(x.arrays))
    # A fast convolution may transform its operands, and so round.
    return g.node(name, x, weights, bias, group=groups, rounds=True, **options)


@move(4, least_rank=3, most_rank=5, floats=True)
def pool(g, x):
    options = window(g, x) | {"ceil_mode": g.between(0, 1)}
    for k, (taps, gap) in enumerate(
        zip(options["kernel_shape"], options["dilations"], strict=True)
    ):
        if min(array.shape[2 + k] for array in x.arrays) <= (taps - 1) * gap:
            raise Unfit
    if g.between(0, 1):
        return g.node("MaxPool", x, **options)
    return g.node("AveragePool", x, count_include_pad=g.between(0, 1), rounds=True, **options)


@move(least_rank=3, floats=True)
def global_pool(g, x):
    pooled = g.node(g.choose("GlobalAveragePool", "GlobalMaxPool"), x, rounds=True)
    return g.choose(pooled, g.node("Mul", x, g.node("Sigmoid", pooled, rounds=True)))


@move(least_rank=4, most_rank=4, floats=True)
def sample(g, x):
    x = g.choose(x, g.node("Tile", x, [1, 8, 1, 1]))
    grid = g.node("Mul", g.input([(len(a), 3, 4, 2) for a in x.arrays]), g.number(0.4375))
    padding = g.choose("zeros", "border", "reflection")
    return g.node("GridSample", x, grid, padding_mode=padding, rounds=True)


@move(2, least_rank=4, most_rank=4, floats=True)
def resize(g, x):
    scales = np.float32([1, 1, g.choose(1, 2, 0.5), g.choose(2, 3, 1.5)])
    if any(array.shape[2] < 2 for array in x.arrays) or scales[3] == 1.5 and x.fixed(3) == 1:
        raise Unfit
    mode = g.choose("nearest", "linear", "cubic")
    place = g.choose("half_pixel", "asymmetric", "pytorch_half_pixel")
    options = {"mode": mode, "coordinate_transformation_mode": place, "nearest_mode": "floor"}
    # A place in the input is a float32, so it is the less exact the further along it lies.
    error = 2.0**-23 * max(max(array.shape[2:]) for array in x.arrays) * largest(x.arrays)
    return g.node("Resize", x, None, scales, rounds=True, error=error, **options)
