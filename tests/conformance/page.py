"""Writes docs/operators.md from the operators' tables, ONNX's schemas and the recorded results.

`python -m conformance.page [DEVICE LOG]` first records the sweeps in a log from another machine.
"""

import collections
import json
import re
import sys
from pathlib import Path

import onnx

from support import ROOT

from . import known, standard, walk

PAGE = ROOT / "docs" / "operators.md"
RESULTS = Path(__file__).with_name("results.json")
TEMPLATE = Path(__file__).with_name("page.md")
DEVICES = ["reference", "cpu", "cuda"]

SUITES = {
    "standard": "the onnx package's node cases and simple models, at their own tolerances",
    "converted": "its models converted from PyTorch, which onnx 1.21 was the last to hold",
    "types": "a model for each form of each operator, with a node for every type that it allows",
    "edges": "arithmetic at zeros, infinities, NaN and the ends of the integers",
    "symbolic": "the standard's cases with every size symbolic",
    "constant": "the same with every input a constant",
    "exported": "the same with one input, of symbolic size, and the rest constants",
}

# The kinds of element type, for a short list of those that an operator takes.
KINDS = {
    "floats": "b?float(16|32|64)",
    "integers": "u?int(8|16|32|64)",
    "narrow floats": "float[468]_.*",
    "narrow integers": "u?int[24]",
    "bool": "bool",
    "complex": "complex.*",
    "string": "object",
}


def recorded():
    """By suite and device: the release of onnx, the number of cases, and those that failed."""
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(suite, device, result):
    results = recorded()
    results.setdefault(suite, {})[device] = result
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(text())


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _operators_by_domain():
    found = collections.defaultdict(set)
    for source in (ROOT / "src" / "ops").rglob("*.c"):
        for table in re.findall(r"_operators\[\] = \{(.*?)\n\};", source.read_text(), re.DOTALL):
            for name in re.findall(r'\{"([\w./]+)",', table):
                domain, _, operator = name.rpartition("/")
                found[domain].add(operator)
    return found


def _score(result):
    if not result:
        return ""
    release = "" if result["onnx"] == onnx.__version__ else f" (onnx {result['onnx']})"
    return f"{result['cases'] - len(result['failed'])} of {result['cases']}{release}"


def _results():
    rows = [
        [f"`{suite}`", meaning, *(_score(recorded().get(suite, {}).get(d)) for d in DEVICES)]
        for suite, meaning in SUITES.items()
    ]
    return _table(["suite", "cases", *DEVICES], rows)


def _failures():
    devices = collections.defaultdict(dict)
    for by_device in recorded().values():
        for device in (device for device in DEVICES if device in by_device):
            for name in by_device[device]["failed"]:
                devices[name][device] = True
    groups = collections.defaultdict(list)
    for name in sorted(devices):
        why = known.FAILURES.get(name, "a fault in Tenon")
        groups[", ".join(devices[name]), why].append(f"`{name}`")
    rows = [[", ".join(names), *group] for group, names in groups.items()]
    return _table(["cases that fail", "on", "why"], rows)


def _left_aside():
    names = [case.name for case in standard.own_cases()]
    rows = [
        [", ".join(f"`{p}`" for p in patterns), sum(known.matches(n, patterns) for n in names), why]
        for why, patterns in known.LEFT_ASIDE.items()
    ]
    return _table(["names", "cases", "why"], rows)


def _kinds(schema):
    names = {dtype.name for types in walk.allowed_types(schema).values() for dtype in types}
    return [k for k, pattern in KINDS.items() if any(re.fullmatch(pattern, n) for n in names)]


def _default_domain(lowered):
    alone = collections.Counter(
        case.operators[0] for case in standard.own_cases() if len(case.operators) == 1
    )
    rows = [
        [
            name if name in lowered else f"{name} (missing)",
            ", ".join(str(schema.since_version) for schema in history),
            ", ".join(_kinds(history[-1])),
            sum(map(len, walk.allowed_types(history[-1]).values())),
            alone[name],
        ]
        for name, history in walk.histories().items()
    ]
    return _table(["operator", "versions", "types", "pairs", "cases"], rows)


def text():
    lowered = _operators_by_domain()
    standard_names = lowered.pop("")
    lowered["(none)"] = standard_names - walk.histories().keys()
    others = [
        [domain, ", ".join(sorted(names))] for domain, names in sorted(lowered.items()) if names
    ]
    pairs = walk.walk_cases()
    return TEMPLATE.read_text().format(
        onnx=onnx.__version__,
        opset=onnx.defs.onnx_opset_version(),
        results=_results(),
        pairs=sum(count for folder, count in pairs.items() if "-" not in folder.name),
        older_pairs=sum(count for folder, count in pairs.items() if "-" in folder.name),
        failures=_failures(),
        left_aside=_left_aside(),
        default_domain=_default_domain(standard_names),
        other_domains=_table(["domain", "operators"], others),
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        device, log = sys.argv[1:]
        for suite, result in re.findall(r"^(\w+) (\{.*\})$", Path(log).read_text(), re.MULTILINE):
            record(suite, device, json.loads(result))
    PAGE.write_text(text())
