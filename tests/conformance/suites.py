"""Every sweep, as a list of cases."""

from . import edges, graphs, known, moves, standard, variations, walk
from .cache import cached
from .standard import Case


def _counted(cases):
    return [case for case in cases if not known.is_left_aside(case.name)]


def _varied(variation):
    cases = _counted(variations.varied_cases(variation))
    return [case for case in cases if case.name not in known.FAILURES]


def _by_operator(folders):
    return [Case(folder, [folder.name.split("-")[0]], None, None) for folder in folders]


def random_graphs(seeds):
    def write(folder):
        for seed in seeds:
            moves.random_case(folder, seed)

    folder = cached(f"graphs_{seeds.start}_{seeds.stop}", write, graphs.__file__, moves.__file__)
    return [Case(folder / f"graph_{seed}", [], 1e-3, 1e-3) for seed in seeds]


SUITES = {
    "standard": lambda: _counted(standard.own_cases()),
    "converted": standard.converted_cases,
    "types": lambda: _by_operator(walk.walk_cases()),
    "edges": lambda: _by_operator(edges.edge_folders()),
    "symbolic": lambda: _varied("symbolic"),
    "constant": lambda: _varied("constant"),
    "exported": lambda: _varied("exported"),
    "graphs": lambda: random_graphs(range(400)),
}
