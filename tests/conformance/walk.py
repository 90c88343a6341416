"""For each operator of the default domain, one model with a node for every element type that each
of its schema's constraints allows; and the same for each of its older forms. The expected outputs
are onnx.reference's or ONNX Runtime's.
"""

import dataclasses
import itertools
import json
import re
import warnings
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support import expected_outputs, write_case

from . import recipes
from .cache import cached
from .recipes import OLD_RECIPES, RECIPES, Given, Several

LEFT_OUT = {"ImageDecoder"}
OLDEST_OPSET = 7

FLOAT32, FLOAT64, INT64 = map(np.dtype, ["float32", "float64", "int64"])
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]

# The oracles round after every step in a 16-bit float, so they work in float32 instead; but not for
# these operators, whose meaning lies in their types.
TYPED = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}

# The oracles have these for real numbers alone, and are given the two parts in turn.
REAL_ONLY = {"Resize", "Scatter", "Upsample"}

# The mean, and the mean square.
MOMENTS = {
    "Bernoulli": (0.25, 0.25),
    "Multinomial": (1.5, 3.5),
    "RandomNormal": (0, 1),
    "RandomNormalLike": (0, 1),
    "RandomUniform": (1 / 2, 1 / 3),
    "RandomUniformLike": (1 / 2, 1 / 3),
}


def histories():
    """Each operator's schemas since the oldest opset, in order, less any that deprecates it."""
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if not schema.domain and not schema.deprecated and schema.name not in LEFT_OUT:
            earlier = found.get(schema.name, []) if schema.since_version > OLDEST_OPSET else []
            found[schema.name] = [*earlier, schema]
    return dict(sorted(found.items()))


def _is_newest(schema):
    return onnx.defs.get_schema(schema.name).since_version == schema.since_version


def _only_adds_types(old, new):
    def form(schema):
        inputs = [(formal.name, formal.option) for formal in schema.inputs]
        defaults = {name: str(a.default_value) for name, a in schema.attributes.items()}
        return inputs, len(schema.outputs), defaults

    kept = allowed_types(new)
    return form(old) == form(new) and all(
        set(types) <= set(kept.get(name, [])) for name, types in allowed_types(old).items()
    )


def schemas():
    """The schemas to walk, by their cases' names: Softmax is the newest, Softmax-11 another."""
    found = {}
    for name, history in histories().items():
        found[name] = history[-1]
        for old, new in itertools.pairwise(history):
            if not _only_adds_types(old, new):
                found[f"{name}-{old.since_version}"] = old
    return found


def element_types(type_strings):
    names = {re.search(r"\((\w+)\)", text)[1].upper() for text in type_strings}
    codes = sorted(TensorProto.DataType.Value(name) for name in names)
    return [np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in codes]


def allowed_types(schema):
    return {c.type_param_str: element_types(c.allowed_type_strs) for c in schema.type_constraints}


def walk_cases():
    """Each case's folder, and how many pairs of a constraint and a type it holds."""
    folder = cached("walk", _write_cases, __file__, recipes.__file__)
    index = json.loads((folder / "index.json").read_text())
    return {folder / name: pairs for name, pairs in index.items()}


def _write_cases(folder):
    index = {}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name, schema in schemas().items():
            _write_operator(folder / name, schema)
            index[name] = sum(map(len, allowed_types(schema).values()))
    Path(folder / "index.json").write_text(json.dumps(index))


# ---- One node ----


def _recipe(schema):
    """The operator's recipe, less what this version of it lacks."""
    changes = [v for name, v in OLD_RECIPES if name == schema.name and schema.since_version < v]
    recipe = OLD_RECIPES[schema.name, min(changes)] if changes else RECIPES.get(schema.name)
    if not recipe:
        return recipes.use(*[(2, 3)] * schema.min_input)
    return dataclasses.replace(
        recipe,
        inputs=recipe.inputs[: schema.max_input],
        attributes={k: v for k, v in recipe.attributes.items() if k in schema.attributes},
        outputs=min(recipe.outputs, schema.max_output),
    )


def assignments(schema):
    """Each constraint takes each of its types in turn, while the others keep a usual one."""
    recipe, allowed = _recipe(schema), allowed_types(schema)
    usual = {
        name: next((t for t in (FLOAT32, INT64, np.dtype(np.int8)) if t in types), types[0])
        for name, types in allowed.items()
    }
    found = []
    for name, types in allowed.items():
        for dtype in types:
            together = [n for n in recipe.tied if n in allowed] if name in recipe.tied else [name]
            assignment = usual | dict.fromkeys(together, dtype)
            if recipe.settle:
                recipe.settle(assignment, name)
            if assignment not in found:
                found.append(assignment)
    return found


def _converted(numbers, dtype):
    numbers = np.asarray(numbers)
    if dtype.kind == "O":
        return np.vectorize(lambda number: f"{number:g}", otypes=[object])(numbers)
    return numbers.astype(FLOAT64).astype(dtype)


def _made_up(shape, dtype, random):
    """Small numbers that the type holds exactly. Only a bool is ever zero."""
    numbers = random.integers(1, 4, shape).astype(FLOAT64)
    if dtype == np.bool_:
        return np.asarray(numbers > 1)
    if "int" not in dtype.name:
        numbers /= 2
    if not dtype.name.startswith("u") and "e8m0" not in dtype.name:
        numbers *= random.choice([-1, 1, 1], shape)
    if dtype.kind == "c":
        return (numbers + 1j * random.integers(1, 4, shape)).astype(dtype)
    return _converted(numbers, dtype)


def _formal_type(formals, position, types):
    text = formals[min(position, len(formals) - 1)].type_str
    return types[text] if text in types else element_types([text])[0]


def input_values(schema, types):
    random = np.random.default_rng(zlib.crc32(schema.name.encode()))
    values = []
    for position, given in enumerate(_recipe(schema).inputs):
        dtype = _formal_type(schema.inputs, position, types)
        if isinstance(given, tuple):
            values.append(_made_up(given, dtype, random))
        elif isinstance(given, Several):
            values.append([_made_up(shape, dtype, random) for shape in given.shapes])
        elif given is None:
            values.append(None)
        else:
            values.append(_converted(given.elements if isinstance(given, Given) else given, dtype))
    return values


def _port(name, value, dtype=None):
    if isinstance(value, list):
        code = helper.np_dtype_to_tensor_dtype(dtype or value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, code, None)
    code = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, code, value.shape)


class Model:
    """Nodes of one operator, with their inputs and the outputs expected of them."""

    def __init__(self, schema):
        self.schema = schema
        self.graph = helper.make_graph([], schema.name, [], [])
        self.inputs = {}
        self.expected = []

    def add_node(self, prefix, types, values):
        recipe = _recipe(self.schema)
        names = [f"{prefix}.x{i}" if value is not None else "" for i, value in enumerate(values)]
        for name, value, given in zip(names, values, recipe.inputs, strict=True):
            if isinstance(given, (tuple, Given, Several)):
                self.graph.input.append(_port(name, value))
                self.inputs[name] = value
            elif name:
                self.graph.initializer.append(numpy_helper.from_array(value, name))
        outputs = [f"{prefix}.y{i}" for i in range(recipe.outputs or self.schema.min_output)]
        attributes = {k: v(types) if callable(v) else v for k, v in recipe.attributes.items()}
        self.graph.node.append(helper.make_node(self.schema.name, names, outputs, **attributes))
        return outputs

    def then(self, operator, *inputs, **attributes):
        name = f"{inputs[0]}.{operator}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value):
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def expect(self, name, value, dtype=None):
        port = _port(name, value, dtype)
        if self.schema.name == "Optional":
            port = helper.make_value_info(name, helper.make_optional_type_proto(port.type))
        self.graph.output.append(port)
        self.expected.append(value)

    def proto(self):
        # Subgraphs and checks use other operators, in their forms for every type.
        version = max(self.schema.since_version, OLDEST_OPSET)
        composite = self.schema.name in ("If", "Loop", "Scan", "SequenceMap", *MOMENTS)
        if composite and _is_newest(self.schema):
            version = onnx.defs.onnx_opset_version()
        imports = [helper.make_opsetid("", version)]
        ir_version = max(helper.find_min_ir_version_for(imports), 7)
        return helper.make_model(self.graph, opset_imports=imports, ir_version=ir_version)


# ---- Expected outputs ----


def _each_array(function, value):
    if isinstance(value, list):
        return [function(np.asarray(element)) for element in value]
    return None if value is None else function(np.asarray(value))


def _as_output(array, dtype):
    """Where numbers stood in for strings, or the oracle padded strings, 0 means an empty one."""

    def text(element):
        return element if isinstance(element, str) else f"{element:g}" if element else ""

    return np.vectorize(text, otypes=[object])(array) if dtype.kind == "O" else array.astype(dtype)


def _evaluate(schema, types, values, stand_ins, oracle):
    """The node's outputs, with some types replaced by others that hold all of their values."""

    def widen(array):
        return array.astype(stand_ins.get(array.dtype, array.dtype))

    model = Model(schema)
    wide_types = {name: stand_ins.get(dtype, dtype) for name, dtype in types.items()}
    outputs = model.add_node("n", wide_types, [_each_array(widen, value) for value in values])
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    proto = model.proto()
    if schema.name in ("GlobalLpPool", "MaxRoiPool") and schema.since_version == 22:
        proto.opset_import[0].version = 21  # the last for which an oracle is sure to have it
    return expected_outputs(proto, model.inputs, oracle)


def _quantized_product(types, values):
    """Neither oracle has QLinearMatMul for 8-bit floats. The recipe's results do not saturate."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (v.astype(FLOAT64) for v in values)
    product = (a - a_zero) * a_scale @ ((b - b_zero) * b_scale) / scale
    return [(np.rint(product) if "int" in types["T3"].name else product) + zero]


def _is_complex(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "c"


def _part(types, values, part):
    """The types and values of a node that works on one part of complex numbers."""
    types = {name: FLOAT32 if dtype.kind == "c" else dtype for name, dtype in types.items()}
    return types, [part(v).astype(FLOAT32) if _is_complex(v) else v for v in values]


def _expected(schema, types, values):
    if schema.name == "QLinearMatMul":
        return _quantized_product(types, values)
    if any(map(_is_complex, values)) and (schema.name in REAL_ONLY or not _is_newest(schema)):
        real, imaginary = (_expected(schema, *_part(types, values, p)) for p in (np.real, np.imag))
        pairs = zip(real, imaginary, strict=True)
        return [a + 1j * b if a.dtype == FLOAT32 else a for a, b in pairs]
    if schema.name in TYPED and types.get("T2") == np.object_:
        # The standard leaves open whether 1 is spelled "1" or "1.0"; ONNX Runtime writes the first.
        return [_converted(values[0].astype(FLOAT64), types["T2"])]
    halves = {} if schema.name in TYPED else dict.fromkeys(HALVES, FLOAT32)
    plain = dict.fromkeys(set(types.values()) - {INT64}, FLOAT32)
    # onnx.reference reads some old forms as it does the newest. Before 1.24 its LRN is wrong.
    oracles = ["reference", "onnxruntime"]
    attempts = list(itertools.product([halves, plain], oracles))
    if (not _is_newest(schema) or schema.name == "LRN") and schema.name not in TYPED:
        attempts.sort(key=lambda attempt: attempt[1] == "reference")
        # ONNX Runtime lacks many types here, and truncates each step on integers.
        if list(types) == ["T"]:
            attempts.insert(0, ({types["T"]: FLOAT32}, "onnxruntime"))
    faults = []
    for stand_ins, oracle in attempts:
        try:
            return _evaluate(schema, types, values, stand_ins, oracle)
        except Exception as fault:  # the oracles raise every kind
            faults.append(repr(fault))
    raise RuntimeError(f"no oracle runs {schema.name} on {types}: {faults}")


def _expect_distribution(model, name, dtype):
    """Zeros of the output's type and shape, and two moments within six deviations or more."""
    wide = model.then("Cast", name, to=TensorProto.DOUBLE)
    zeros = model.then("CastLike", model.then("Sub", wide, wide), name)
    shape = (1, 2000) if model.schema.name == "Multinomial" else (40, 50)
    model.expect(zeros, np.zeros(shape, dtype))
    powers = [wide, model.then("Mul", wide, wide)]
    for power, moment in zip(powers, MOMENTS[model.schema.name], strict=True):
        mean = model.then("ReduceMean", power, keepdims=0)
        error = model.then("Abs", model.then("Sub", mean, model.constant(float(moment))))
        limit = 0.2 * max(MOMENTS[model.schema.name][1], 0.3)
        model.expect(model.then("Less", error, model.constant(limit)), np.asarray(True))


def _write_operator(folder, schema):
    model = Model(schema)
    for types in assignments(schema):
        values = input_values(schema, types)
        outputs = model.add_node("-".join(t.name for t in types.values()), types, values)
        dtypes = [_formal_type(schema.outputs, i, types) for i in range(len(outputs))]
        if schema.name in MOMENTS:
            _expect_distribution(model, outputs[0], dtypes[0])
            continue
        results = _expected(schema, types, values)
        for name, result, dtype in zip(outputs, results, dtypes, strict=True):
            if schema.name == "Optional" and isinstance(result, list):
                result = result[0]  # onnx.reference holds an optional in a list
            model.expect(name, _each_array(lambda a, to=dtype: _as_output(a, to), result), dtype)
    write_case(folder, model.proto(), model.inputs, expected=[model.expected])
