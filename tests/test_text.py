"""The operators on strings, against ONNX Runtime, whose patterns are RE2's own."""

import itertools

import numpy as np
import pytest

from support.nodes import check_nodes, node_model, on_a_gpu_and, refusal


def strings(*texts):
    return np.array(texts, dtype=object)


def test_strings_meet_the_device(device):
    model = """g (string[N, 1] a, string[M] b) => (string[K, W] parts, bool[N, M] same) {
        joined = StringConcat(a, b)
        same = Equal(a, b)
        flat = Reshape(joined, all)
        keep = Reshape(same, all)
        kept = Compress <axis = 0> (flat, keep)
        parts, counts = StringSplit <delimiter = "é"> (kept)
    }"""
    first = {"a": strings(["aéb"], [""], ["é"]), "b": strings("é", "aéb", "aé", "")}
    second = {"a": strings(["x"]), "b": strings("x")}
    device.check(model, first, second, constants={"all": [-1]})


def test_splitting_and_normalising(reference):
    x = {"x": strings("  a b\tc  d", "", "a,,b,", " ", "one")}
    words = {"x": strings(["Straße", "ÉTÉ", "the", "The", "Ωmega"])}
    cases = {
        "commas": ("StringSplit", x, 2, {"delimiter": ","}),
        "one_comma": ("StringSplit", x, 2, {"delimiter": ",", "maxsplit": 1}),
        "spaces": ("StringSplit", x, 2, {}),
        "two_spaces": ("StringSplit", x, 2, {"maxsplit": 2}),
    }
    expected = {"commas": [1, 0, 4, 1, 1], "one_comma": [1, 0, 2, 1, 1], "spaces": [4, 0, 1, 0, 1]}
    for name, counts in expected.items():
        operator, inputs, outputs, attributes = cases[name]
        found = reference.run(node_model(operator, inputs, outputs, **attributes), inputs)
        assert found["y1"].tolist() == counts
    found = reference.run(node_model("StringSplit", x, 2, maxsplit=2), x)["y0"]
    assert found[0].tolist() == ["a", "b", "c  d"]

    def normalised(**attributes):
        return reference.run(node_model("StringNormalizer", words, **attributes), words)[
            "y0"
        ].tolist()

    assert normalised(case_change_action="LOWER", stopwords=["été", "THE"]) == [["straße", "ωmega"]]
    kept = normalised(case_change_action="UPPER", stopwords=["the", "Straße"], is_case_sensitive=1)
    assert kept == [["ÉTÉ", "THE", "ΩMEGA"]]


PATTERNS = r"""
    a*b+ (a|b)*abb a{2} a{1,2}b{2,} (ab?){0,2} a{,2} (a*)* (a|)+b a+?b*? .* (?s).* (?i)A+É?
    (?i:A)b (?i)a(?-i)B [^a]+ [a-b\n]* []a]+ [a-]+ \w+ \W* [\D\n]+ \s\S [[:alpha:]]+ [[:^lower:]]
    ^a$ (?m)a$\n^b a$\n \Aa*\z a\b.* a\B.* \x61\x{e9} \141\n? \Qa.\E* (?P<n>a)(?:b) é{1,2} \.|\-
    a| (?i)[^É]
""".split()  # noqa: SIM905


def test_patterns_match_as_in_re2(reference):
    texts = ["".join(t) for n in range(4) for t in itertools.product("abAé\n.-]", repeat=n)]
    x = {"x": strings(*texts, "a{,2}", "abab", "aabb")}
    check_nodes(
        reference,
        {f"pattern_{i}": ("RegexFullMatch", x, 1, {"pattern": p}) for i, p in enumerate(PATTERNS)},
    )


def test_a_pattern_that_would_backtrack_for_ever(reference):
    x = {"x": strings("a" * 5000, "a" * 5000 + "b")}
    found = reference.run(node_model("RegexFullMatch", x, pattern="(a|aa)*(a*)*b"), x)
    assert found["y0"].tolist() == [False, True]


@pytest.mark.parametrize(
    "pattern, message",
    [
        ("(a", "a group that is not closed"),
        ("a)", "a group that was not opened"),
        ("[a", "an early end"),
        ("*a", "a repeat of nothing"),
        (r"(a)\1", "a back reference"),
        ("(?=a)", "a kind of group that RE2 lacks"),
        ("((a{1000}){1000}){1000}", "too many repeats"),
        pytest.param("(" * 20_000, "nest too deeply", id="longer than a message"),
        (r"\p{Greek}", "Unicode classes"),
    ],
)
def test_a_bad_pattern_is_explained(reference, pattern, message):
    assert message in refusal(reference, "RegexFullMatch", {"x": strings("a")}, pattern=pattern)


@on_a_gpu_and("reference")
def test_ngrams_are_counted_and_weighed(device):
    tokens = np.random.default_rng(0).integers(0, 4, (3, 20))
    pool = [0, 2, 1, 1, 2, 0, 0, 1, 2]
    common = {
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 0, 1, 3, 2],
        "max_gram_length": 3,
        "max_skip_count": 2,
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0],
    }
    numbers = common | {"pool_int64s": pool, "min_gram_length": 1, "mode": "TFIDF"}
    words = common | {"pool_strings": list(map(str, pool)), "min_gram_length": 2, "mode": "IDF"}
    cases = {
        "numbers": ("TfIdfVectorizer", {"x": tokens.astype(np.int32)}, 1, numbers),
        "words": ("TfIdfVectorizer", {"x": tokens[0].astype(str).astype(object)}, 1, words),
    }
    check_nodes(device, cases)
