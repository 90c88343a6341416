"""The operators of ai.onnx.ml, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import BUILD
from support.cases import as_model, expected_outputs
from support.nodes import check_nodes, node_model, on_a_gpu_and, refusal

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
WORDS = np.array([["b", "", "zz"], ["a", "b", "A"]], dtype=object)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def ml(name, x, outputs=1, **attributes):
    return f"ai.onnx.ml/{name}", x if isinstance(x, dict) else {"x": x}, outputs, attributes


def floats(rng, count):
    return rng.normal(size=count).tolist()


def samples(rng, count=40):
    """Few distinct values, so that some equal a threshold; and some missing."""
    return rng.choice(np.array([-1, 0, 0.1, 1, 2, np.nan], "f"), (count, 4))


def forest(rng, prefix, votes, depth=4, trees=5):
    """The older operators' attributes. `votes(tree)` gives a leaf's (target, weight) pairs."""
    nodes, leaves = [], []

    def grow(tree, first, levels):
        """Adds a subtree from number `first`, and returns the next free number."""
        place = len(nodes)
        nodes.append((tree, first, 0, 0.0, "LEAF", 0, 0, 0))
        if levels <= 0:
            leaves.extend((tree, first, *vote) for vote in votes(tree))
            return first + 1
        middle = grow(tree, first + 1, min(levels - 1, rng.integers(4)))
        end = grow(tree, middle, levels - 1)
        mode = MODES[rng.integers(6)] if depth < 10 else "BRANCH_EQ"
        threshold = rng.choice([0, 0.1, 1]) if depth < 10 or levels == 1 else 5.0
        missing = rng.integers(2) if depth < 10 else 0
        nodes[place] = (tree, first, rng.integers(4), threshold, mode, first + 1, middle, missing)
        return end

    for tree in range(trees):
        grow(tree, 0, depth if tree else 0)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids"
    names = [f"nodes_{n}" for n in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{n}" for n in ["treeids", "nodeids", "ids", "weights"]]
    columns = [*zip(*nodes, strict=True), *zip(*leaves, strict=True)]
    return {name: list(column) for name, column in zip(names, columns, strict=True)}


@on_a_gpu_and("reference")
def test_tree_regressors(device, rng):
    def regressor(x, votes, depth=4, **attributes):
        trees = forest(rng, "target", votes, depth)
        return ml("TreeEnsembleRegressor", x, n_targets=3, **trees, **attributes)

    def one(tree):
        return [(tree % 2, rng.normal())]

    def each(tree):
        return list(enumerate(floats(rng, 3)))

    x = samples(rng)
    cases = {
        "sum": regressor(x, each, base_values=[1.0, 2.0, 3.0]),
        "mean": regressor(x, each, aggregate_function="AVERAGE", post_transform="SOFTMAX"),
        "least": regressor(x, one, aggregate_function="MIN", post_transform="SOFTMAX_ZERO"),
        "greatest": regressor(x.astype("d"), each, aggregate_function="MAX"),
        "deep": regressor(x, one, depth=40),
    }
    check_nodes(device, cases)


@on_a_gpu_and("cpu")
def test_tree_classifiers(device, rng):
    def classifier(votes, labels, **attributes):
        key = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
        trees = forest(rng, "class", votes) | {key: labels}
        return ml("TreeEnsembleClassifier", samples(rng), 2, **trees, **attributes)

    cases = {
        "forest": classifier(lambda _: list(enumerate(rng.random(3))), ["a", "b", "c"]),
        "boosted": classifier(
            lambda t: [(t % 3, rng.normal())], [7, 8, 9], post_transform="SOFTMAX"
        ),
        "probability": classifier(lambda _: [(0, rng.random() / 5)], ["no", "yes"]),
        "margin": classifier(
            lambda _: [(0, rng.normal())], [0, 1], post_transform="LOGISTIC", base_values=[0.3]
        ),
        "two_columns": classifier(lambda _: [(0, (w := rng.normal())), (1, -w)], [0, 1]),
    }
    check_nodes(device, cases)


def stump(threshold, mode=0, dtype="f", **changes):
    """One branch of TreeEnsemble, which gives 1 if it is true and else 2."""
    attributes = {
        "versions": {"ai.onnx.ml": 5},
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_featureids": [0],
        "nodes_splits": numpy_helper.from_array(np.array([threshold], dtype)),
        "nodes_modes": numpy_helper.from_array(np.array([mode], np.uint8)),
        "nodes_truenodeids": [0],
        "nodes_falsenodeids": [1],
        "nodes_trueleafs": [1],
        "nodes_falseleafs": [1],
        "leaf_targetids": [0, 0],
        "leaf_weights": numpy_helper.from_array(np.array([1, 2], dtype)),
    }
    return attributes | changes


def run_stump(device, x, attributes):
    inputs = {"x": np.array(x, "f")[:, None]}
    model = node_model("ai.onnx.ml/TreeEnsemble", inputs, **attributes)
    return device.run(model, inputs)["y0"].ravel().tolist()


def test_membership_among_unsorted_values_and_zero(reference):
    members = numpy_helper.from_array(np.array([9, 0, 4, 2, 7, np.nan], "f"))
    found = run_stump(reference, [*range(10), np.nan], stump(0, 6, membership_values=members))
    assert found == [1, 2, 1, 2, 1, 2, 2, 1, 2, 1, 2]


def test_a_threshold_that_the_input_type_cannot_hold(reference):
    around = [np.nextafter(np.float32(0.1), 0), 0.1]  # the float32 nearest to 0.1 is above it
    assert run_stump(reference, around, stump(0.1, dtype="d")) == [1, 2]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"nodes_trueleafs": [0]}, "form a cycle"),
        ({"nodes_falsenodeids": [2]}, "refers to leaf 2"),
        ({"nodes_featureids": [3]}, "reads feature 3 of [2, 1]"),
        ({"leaf_targetids": [0, 1]}, "a vote for target 1 of 1"),
        ({"nodes_trueleafs": [1, 1]}, "needs 1 numbers in its attribute 'nodes_trueleafs'"),
    ],
)
def test_a_damaged_tree_is_explained(reference, changes, message):
    x = {"x": np.ones((2, 1), "f")}
    assert message in refusal(reference, "ai.onnx.ml/TreeEnsemble", x, **stump(0, **changes))


@on_a_gpu_and("cpu")
def test_linear_models_and_support_vectors(device, rng):
    x = rng.normal(size=(9, 4)).astype("f")
    linear = {"coefficients": floats(rng, 12), "intercepts": floats(rng, 3)}
    vectors = {"support_vectors": floats(rng, 24), "kernel_params": [0.3, 1.0, 3.0]}
    regressor = vectors | {"n_supports": 6, "coefficients": floats(rng, 6), "rho": [0.2]}
    three = vectors | {"vectors_per_class": [1, 3, 2], "classlabels_ints": [5, 6, 7]}
    three |= {"coefficients": floats(rng, 12), "rho": floats(rng, 3)}
    two = vectors | {"vectors_per_class": [4, 2], "classlabels_strings": ["no", "yes"]}
    two |= {"coefficients": floats(rng, 6), "rho": [0.1]}
    platt = {"prob_a": floats(rng, 3), "prob_b": floats(rng, 3)}
    fractions = {"coefficients": [0.01] * 4, "intercepts": [0.3], "post_transform": "PROBIT"}
    cases = {
        "regressor": ml("LinearRegressor", x, targets=3, **linear),
        "probit": ml("LinearRegressor", x, **fractions),
        "classifier": ml(
            "LinearClassifier",
            x,
            2,
            classlabels_ints=[3, 2, 1],
            post_transform="LOGISTIC",
            **linear,
        ),
        "polynomial": ml("SVMRegressor", x, kernel_type="POLY", **regressor),
        "one_class": ml("SVMRegressor", x, kernel_type="RBF", one_class=1, **regressor),
        "pairs": ml("SVMClassifier", x, 2, kernel_type="SIGMOID", **three),
        "probabilities": ml("SVMClassifier", x, 2, kernel_type="RBF", **three, **platt),
        "two_classes": ml("SVMClassifier", x, 2, **two),
    }
    check_nodes(device, cases)


@on_a_gpu_and("reference")
def test_preparing_features(device, rng):
    x = samples(rng, 5)
    whole = rng.integers(-5, 60, (4, 30))
    keys = rng.permutation(50)[:23].tolist()
    cases = {
        "imputer": ml(
            "Imputer", x, imputed_value_floats=floats(rng, 4), replaced_value_float=np.nan
        ),
        "scaler": ml("Scaler", whole, offset=[1.5], scale=[2.0]),
        "normalizer": ml("Normalizer", np.array([[3, -4], [0, 0]], "f"), norm="L2"),
        "vectorizer": ml("FeatureVectorizer", {"a": x, "b": x}, inputdimensions=[2, 5]),
        "one_hot": ml("OneHotEncoder", whole, cats_int64s=keys),
        "one_hot_words": ml("OneHotEncoder", WORDS, cats_strings=["a", "", "b"]),
        "to_words": ml(
            "CategoryMapper", whole, cats_int64s=keys, cats_strings=list(map(hex, keys))
        ),
        "from_words": ml("LabelEncoder", WORDS, keys_strings=["b", "zz"], values_floats=[1.0, 2.0]),
        "nan_key": ml(
            "LabelEncoder",
            x,
            keys_floats=[2.0, np.nan, -0.0],
            values_int64s=[1, 2, 3],
            versions={"ai.onnx.ml": 4},
        ),
        "first_version": ml(
            "LabelEncoder", WORDS, versions={"ai.onnx.ml": 1}, classes_strings=["zz", "a"]
        ),
    }
    check_nodes(device, cases)


def test_an_unknown_category_may_be_an_error(reference):
    x = {"x": np.array([1, 9])}
    assert "out of range" in refusal(
        reference, "ai.onnx.ml/OneHotEncoder", x, cats_int64s=[1], zeros=0
    )


def test_maps_come_out_as_the_rows_of_a_matrix(reference):
    model = """<ir_version: 10, opset_import: ["ai.onnx.ml" : 3]>
    g (float[N, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (x)
    }"""
    x = np.array([[0.25, 0.75], [1, 0]], "f")
    np.testing.assert_array_equal(reference.run(model, {"x": x})["y"], x)
    clean = reference.new_path("clean.onnx")
    reference.tenon("sanitize", reference.save(model), "-o", clean, "--shape", "x:2x2")
    assert expected_outputs(onnx.load(clean), {"x": x}) == [[{4: 0.25, 7: 0.75}, {4: 1, 7: 0}]]
    small, given = reference.new_path("small.onnx"), reference.save_inputs({"x": x})
    reference.tenon("reduce", clean, "-o", small, "-i", given, "--check", "! grep -q ZipMap {}")
    assert expected_outputs(onnx.load(small), {"x": x}) == [[{4: 0.25, 7: 0.75}, {4: 1, 7: 0}]]


def test_a_comparison_as_an_index(cpu, rng):
    model = """g (float[N] x, float[2] table) => (float[N] y) {
        above = Greater(x, zero)
        place = Cast <to = 7> (above)
        y = Gather(table, place)
    }"""
    inputs = {"x": rng.normal(size=100).astype("f"), "table": np.array([3, 4], "f")}
    cpu.check(model, inputs, constants={"zero": np.float32(0)})


# ---- Maps as inputs ----

HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "own" : 1]>'
DTYPES = {"int64": np.int64, "float": np.float32, "double": np.float64, "string": str}


def map_model(key, value, *nodes):
    """Each node reads the map x, and gives one of y0, y1..."""
    outputs = ", ".join(f"y{i}" for i in range(len(nodes)))
    body = "\n".join(f"y{i} = ai.onnx.ml.{node} (x)" for i, node in enumerate(nodes))
    return as_model(f"{HEADER} g (map({key}, {value}) x) => ({outputs}) {{ {body} }}")


def halves(entries, key="int64", value="float"):
    return {
        "x.keys": np.array(list(entries), DTYPES[key]),
        "x.values": np.array(list(entries.values()), DTYPES[value]),
    }


def rows(device, model, inputs):
    return [y.tolist() for y in device.run(model, inputs).values()]


def vectorizer(key):
    words = "[30, -1, 1099511627776, 30]" if key == "int64" else '["b", "", "long", "b"]'
    return f"DictVectorizer <{key}_vocabulary = {words}>"


CASTS = [
    f'CastMap <cast_to = "TO_{to}", map_form = "{form}", max_map = 4>'
    for form in ("DENSE", "SPARSE")
    for to in ("FLOAT", "INT64", "STRING")
]


def test_maps_of_floats(device):
    model = map_model("int64", "float", vectorizer("int64"), *CASTS)
    entries = {30: 0.1, 3: -2.7, 2**40: 1e10, 1: 1.5, 4: 8.0, 2**32 + 2: 6.0}
    expected = expected_outputs(model, {"x": entries})
    assert rows(device, model, halves(entries)) == [y.tolist() for y in expected]


# ONNX Runtime's Python takes only maps of floats that are not empty, so the rest are written out.
@on_a_gpu_and("reference", "cpu")
@pytest.mark.parametrize(
    "key, value, a, b, zero",
    [
        ("string", "int64", 2**60 + 1, -3, 0),
        ("string", "float", 0.5, -3, 0),
        ("string", "double", 0.1, -3, 0),
        ("int64", "double", 0.1, -3, 0),
        ("int64", "string", "a", "é", ""),
    ],
)
def test_vectorizing_each_type_of_map(device, key, value, a, b, zero):
    known, unknown, twice = (2**40, 7, 30) if key == "int64" else ("long", "lone", "b")
    model = map_model(key, value, vectorizer(key))
    inputs = halves({known: a, unknown: a, twice: b}, key, value)
    assert rows(device, model, inputs) == [[[b, zero, a, b]]]
    assert rows(device, model, halves({}, key, value)) == [[[zero] * 4]]


@on_a_gpu_and("reference", "cpu")
def test_casting_maps_of_strings(device):
    model = map_model("int64", "string", *CASTS)
    inputs = halves({9: "7", 3: "1.5", 1: " -2e1x"}, value="string")
    dense = [[[-20, 1.5, 7]], [[-2, 1, 7]], [[" -2e1x", "1.5", "7"]]]
    sparse = [[[0, -20, 0, 1.5]], [[0, -2, 0, 1]], [["0.f", " -2e1x", "0.f", "1.5"]]]
    assert rows(device, model, inputs) == dense + sparse


@on_a_gpu_and("reference", "cpu")
@pytest.mark.parametrize("value", ["float", "string"])
def test_casting_an_empty_map(device, value):
    found = rows(device, map_model("int64", value, *CASTS), halves({}, value=value))
    assert found == [[[]], [[]], [[]], [[0] * 4], [[0] * 4], [["0.f"] * 4]]


def test_of_equal_keys_the_later_holds(reference):
    model = map_model("int64", "float", vectorizer("int64"), CASTS[3], CASTS[0])
    inputs = {"x.keys": np.array([30, 1, 30, 1]), "x.values": np.array([4, 3, 2, 1], "f")}
    assert rows(reference, model, inputs) == [[[2, 0, 0, 2]], [[0, 1, 0, 0]], [[3, 1, 4, 2]]]


# The second loop's own x hides the map.
PASSED_ON = f"""{HEADER}
g (map(int64, float) x, float bias, map(string, double) unread) => (float[1, 4] y, float[1, 4] z) {{
    twice = Constant <value = int64 {{2}}> ()
    first = own.shifted (x, bias)
    y = Loop (twice, "", first) <body = b (int64 i, bool c, float[1, 4] s) => (bool d, t) {{
        d = Identity (c)
        row = ai.onnx.ml.{CASTS[3]} (x)
        t = Add (s, row)
    }}>
    z = Loop (twice, "", y) <body = b (int64 i, bool c, float[1, 4] x) => (bool d, t) {{
        d = Identity (c)
        t = Add (x, x)
    }}>
}}
<domain: "own", opset_import: ["" : 21, "ai.onnx.ml" : 3]>
shifted (m, by) => (sum) {{
    row = ai.onnx.ml.{vectorizer("int64")} (m)
    sum = Add (row, by)
}}"""


def test_a_map_outlasts_saving_and_sanitizing(reference):
    model, entries = as_model(PASSED_ON), {30: 1.0, 2: 5.0}
    inputs = halves(entries) | {"bias": np.float32(0.5)}
    inputs |= {"unread.keys": np.array(["a"]), "unread.values": np.ones(1)}
    expected = [[[1.5, 0.5, 10.5, 1.5]], [[6, 2, 42, 6]]]
    path, engine, clean = reference.save(model), *map(reference.new_path, ["e.tenon", "c.onnx"])
    reference.tenon("build", path, "-o", engine)
    reference.tenon("sanitize", path, "-o", clean)
    for each in (path, engine, clean):
        assert rows(reference, each, inputs) == expected
    assert onnx.load(clean).graph.input == model.graph.input
    fed = {"x": entries, "bias": np.float32(0.5)}
    unread_dropped = reference.new_path("cut.onnx")
    reference.tenon("sanitize", path, "-o", unread_dropped, "--to", "y")
    assert expected_outputs(onnx.load(unread_dropped), fed)[0].tolist() == expected[0]


@pytest.mark.parametrize(
    "value, node, inputs, message",
    [
        ("float", f"ai.onnx.ml.{CASTS[3]}", halves({-1: 1}), "takes no negative key"),
        ("string", "ai.onnx.ml.CastMap", halves({1: "e"}, value="string"), "cannot read 'e'"),
        ("double", "ai.onnx.ml.CastMap", halves({}, value="double"), "not from int64 to float64"),
        ("float", "ai.onnx.ml.CastMap", halves({1: 1}) | {"x.keys": np.arange(2)}, "2 keys and 1"),
        ("float", f"ai.onnx.ml.{vectorizer('string')}", halves({}), "'int64_vocabulary'"),
        ("float", "Identity", halves({}), "Identity reads the map x"),
    ],
)
def test_a_misused_map_is_explained(reference, value, node, inputs, message):
    model = reference.save(f"{HEADER} g (map(int64, {value}) x) => (y) {{ y = {node} (x) }}")
    result = reference.tenon("run", model, "--inputs", reference.save_inputs(inputs), status=2)
    assert message in result.stderr


def test_a_name_that_a_map_needs_is_not_taken_over(reference):
    model = map_model("int64", "float", "CastMap")
    model.graph.node[0].output[0] = model.graph.output[0].name = "x.keys"
    result = reference.tenon("run", reference.save(model), status=2)
    assert "already uses the name x.keys" in result.stderr


def test_a_functions_map_is_named_once_for_all_its_calls(reference):
    """The last node is refused, so nothing runs but the reader."""
    calls = " ".join(f"y{i} = own.f (x)" for i in range(2000))
    model = f"""{HEADER} g (map(int64, float) x) => (y) {{ {calls} y = Identity (x) }}
    <domain: "own", opset_import: ["" : 21]>
    f ({"m" * 200_000}) => (one) {{ one = Constant <value_int = 1> () }}"""
    # A child's peak starts at its parent's size, so the parent is a small process.
    peak = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", peak, BUILD / "tenon", "inspect", reference.save(model)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Identity reads the map x" in result.stderr
    assert int(result.stdout) < 500 << 10
