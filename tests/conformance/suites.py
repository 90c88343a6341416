"""Every sweep, as a list of cases."""

from . import edges, known, standard, variations, walk
from .standard import Case


def _counted(cases):
    return [case for case in cases if not known.is_left_aside(case.name)]


def _varied(variation):
    cases = _counted(variations.varied_cases(variation))
    return [case for case in cases if case.name not in known.FAILURES]


def _by_operator(folders):
    return [Case(folder, [folder.name.split("-")[0]], None, None) for folder in folders]


SUITES = {
    "standard": lambda: _counted(standard.own_cases()),
    "converted": standard.converted_cases,
    "types": lambda: _by_operator(walk.walk_cases()),
    "edges": lambda: _by_operator(edges.edge_folders()),
    "symbolic": lambda: _varied("symbolic"),
    "constant": lambda: _varied("constant"),
    "exported": lambda: _varied("exported"),
}
