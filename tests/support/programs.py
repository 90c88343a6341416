"""Random programs of nested loops, branches, sequences and data-dependent shapes.

All floats hold small integers, so the order of a sum changes nothing and no comparison is close.
"""

import itertools
import random

import numpy as np

TYPES = {
    "V": "float[3]",
    "R": "float[?]",
    "S": "float",
    "I": "int64",
    "B": "bool",
    "Q": "seq(float[?])",
}

CONSTANTS = """<int64[1] flat = {-1}, int64[1] first = {0}, int64 zero = {0}, int64 one = {1},
    int64 three = {3}, int64 five = {5}, float seven = {7}, float none = {0}, bool yes = {1},
    float[0] empty = {}, float[3, 3] mix = {1, 0, -1, 2, 1, 0, 0, -1, 1}>"""

# By the kind that it makes, $o: statements over temporaries $a to $d and values such as $V and $v.
RULES = {
    "V": [
        "$a = Add($V, $v) $o = Mod<fmod = 1>($a, seven)",
        "$a = Mul($V, $S) $o = Mod<fmod = 1>($a, seven)",
        "$a = MatMul($V, mix) $o = Mod<fmod = 1>($a, seven)",
        "$a = Mod($I, three) $o = Gather(mix, $a)",
        "$o = Max($V, $v)",
        "$a = Mod($I, three) $b = Reshape($a, flat) $c = Reshape($S, flat)"
        " $o = ScatterElements($V, $b, $c)",
    ],
    "R": [
        "$o = Concat<axis = 0>($R, $V)",
        "$a = Reshape($S, flat) $o = Concat<axis = 0>($R, $a)",
        "$a = Reshape($I, flat) $b = Reshape($i, flat) $o = Slice($R, $a, $b)",
        "$a = Reshape($I, flat) $b = Slice($r, first, $a) $o = Concat<axis = 0>($R, $b)",
        "$a = Greater($R, none) $o = Compress($R, $a)",
        "$a = Sub($R, $S) $o = Mod<fmod = 1>($a, seven)",
        "$a = Mod($I, five) $b = Range(zero, $a, one) $o = Cast<to = 1>($b)",
        "$o = Identity(empty)",
        "$a = SequenceInsert($Q, $R) $b = SequenceLength($a) $c = Mod($I, $b)"
        " $o = SequenceAt($a, $c)",
        "$a = SequenceInsert($Q, $V) $o = ConcatFromSequence<axis = 0>($a)",
    ],
    "S": [
        "$a = ReduceSum<keepdims = 0>($R) $o = Mod<fmod = 1>($a, seven)",
        "$a = Concat<axis = 0>($V, $R) $o = ReduceMax<keepdims = 0>($a)",
        "$a = Concat<axis = 0>($R, $V) $b = Size($a) $c = Mod($I, $b) $o = Gather($a, $c)",
        "$o = Cast<to = 1>($I)",
        "$o = Add($S, $s)",
        "$a = Squeeze($R) $b = Shape($a) $c = Size($b) $o = Cast<to = 1>($c)",
    ],
    "I": [
        "$o = Size($R)",
        "$o = SequenceLength($Q)",
        "$o = Add($I, one)",
        "$o = Sub($I, $i)",
        "$o = Cast<to = 7>($S)",
    ],
    "B": ["$o = Less($I, $i)", "$o = Greater($S, $s)", "$o = Not($B)", "$o = And($B, $b)"],
    "Q": [
        "$o = SequenceInsert($Q, $R)",
        "$o = SequenceInsert($Q, $V)",
        "$o = SequenceInsert($Q, $R, zero)",
        "$a = SequenceInsert($Q, $V) $o = SequenceErase($a, zero)",
        "$o = SequenceEmpty()",
        "$a = Concat<axis = 0>($R, $V) $o = SplitToSequence($a, three)",
        "$a = Greater($R, none) $b = Cast<to = 7>($a) $c = Compress($R, $a)"
        " $d = Concat<axis = 0>($b, first) $o = SplitToSequence($c, $d)",
        "$a = Concat<axis = 0>($R, $V) $o = SplitToSequence($a)",
    ],
}


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()

    def name(self):
        return f"t{next(self.numbers)}"

    def pick(self, scope, kind):
        """Mostly a recent value."""
        names = scope[kind]
        return names[-1 - min(int(self.random.expovariate(0.8)), len(names) - 1)]

    def statement(self, scope, kind, source=None):
        """`source` is a value of that kind for the statement to start from, if it takes one."""
        text = self.random.choice(RULES[kind])
        made = self.name()
        places = {"o": made} | {t: self.name() for t in "abcd" if f"${t} =" in text}
        for letter in [*TYPES, *"vrsibq"]:
            own = source if letter == kind else None
            places.setdefault(letter, own or self.pick(scope, letter.upper()))
        for letter, name in places.items():
            text = text.replace(f"${letter}", name)
        scope[kind] = [*scope[kind], made]
        return text

    def statements(self, scope, depth, count):
        lines = []
        for _ in range(count):
            if depth and self.random.random() < 0.3:
                lines.append(self.random.choice([self.branch, self.loop])(scope, depth - 1))
            else:
                lines.append(self.statement(scope, self.random.choice("VRRSSIIBQ")))
        return lines

    def graph(self, parameters, lines, results):
        names = [self.name() for _ in results]
        lines += [f"{new} = Identity({old})" for new, (_, old) in zip(names, results, strict=True)]
        given = ", ".join(f"{TYPES[kind]} {name}" for kind, name in parameters)
        taken = ", ".join(f"{TYPES[k]} {n}" for (k, _), n in zip(results, names, strict=True))
        return f"{self.name()} ({given}) => ({taken}) {{\n" + "\n".join(lines) + "\n}"

    def define(self, scope, kinds):
        names = [self.name() for _ in kinds]
        for kind, name in zip(kinds, names, strict=True):
            scope[kind] = [*scope[kind], name]
        return names

    def branch(self, scope, depth, kinds=None):
        kinds = kinds or self.random.choices("VRRSIQ", k=self.random.randint(1, 2))
        graphs = []
        for _ in range(2):
            inner = dict(scope)
            lines = self.statements(inner, depth, self.random.randint(0, 2))
            lines += [self.statement(inner, k) for k in kinds if self.random.random() < 0.6]
            graphs.append(self.graph([], lines, [(k, inner[k][-1]) for k in kinds]))
        condition = self.pick(scope, "B")
        outputs = ", ".join(self.define(scope, kinds))
        return f"{outputs} = If({condition}) <then_branch = {graphs[0]}, else_branch = {graphs[1]}>"

    def loop(self, scope, depth):
        kinds = self.random.choices("VRRSIIQ", k=self.random.randint(0, 3))
        scans = not kinds or self.random.random() < 0.4
        limit, inner = self.name(), dict(scope)
        start = f"{limit} = Mod({self.pick(scope, 'I')}, five)"
        arguments = [limit, self.random.choice(["yes", "yes", self.pick(scope, "B")])]
        arguments += [self.pick(scope, kind) for kind in kinds]
        parameters = list(
            zip(["I", "B", *kinds], self.define(inner, ["I", "B", *kinds]), strict=True)
        )
        sight = inner if self.random.random() < 0.5 else dict(scope) | {"I": inner["I"]}
        lines, results = self.statements(sight, depth, self.random.randint(1, 5)), []
        for kind, name in parameters[2:]:
            own = sight | {kind: [name]}
            conditional = self.random.random() < 0.25
            lines.append(self.branch(own, 0, [kind]) if conditional else self.statement(own, kind))
            results.append((kind, own[kind][-1]))
        lines.append(self.statement(sight, "B"))
        condition = self.random.choice([parameters[1][1], sight["B"][-1]])
        body = self.graph(
            parameters, lines, [("B", condition), *results, *[("V", sight["V"][-1])] * scans]
        )
        outputs, end = self.define(scope, kinds), ""
        if scans:
            outputs.append(self.name())
            end = f"{self.define(scope, 'R')[0]} = Reshape({outputs[-1]}, flat)"
        return (
            f"{start}\n{', '.join(outputs)} = Loop({', '.join(arguments)}) <body = {body}>\n{end}"
        )


def random_program(seed):
    """A model in ONNX's text syntax, and several sets of inputs for it."""
    writer = Writer(seed)
    scope = {"V": ["v"], "R": ["r"], "S": ["s"], "I": ["three", "j", "i"], "B": ["b"], "Q": ["q"]}
    lines = ["q = SequenceEmpty()", *writer.statements(scope, 0, 2), writer.loop(scope, 2)]
    lines += writer.statements(scope, 2, 3)
    results = [(kind, name) for kind in TYPES for name in scope[kind][-2:] if name[1:].isdigit()]
    parameters = list(zip("VRSIIB", "vrsijb", strict=True))
    model = writer.graph(parameters, lines, results).replace("{\n", CONSTANTS + " {\n", 1)
    numbers = np.random.default_rng(seed)

    def small(*shape):
        return np.array(numbers.integers(-4, 7, shape))

    def inputs(length):
        floats = {"v": small(3), "r": small(length), "s": small()}
        floats = {name: array.astype(np.float32) for name, array in floats.items()}
        return floats | {"i": small(), "j": small(), "b": np.array(small() > -2)}

    return model, [inputs(length) for length in (6, 6, 6, 1, 9, 0)]
