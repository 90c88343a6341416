"""Runs many cases through `tenon check`, and reads which of them failed."""

import itertools
import os
import re
from pathlib import Path

# Under pytest-xdist, the other workers have the other cores.
JOBS = 1 if "PYTEST_XDIST_WORKER" in os.environ else len(os.sched_getaffinity(0))


def failures(device, folders, *flags):
    """The report of each case that fails, by its folder."""
    if not folders:
        return {}
    result = device.tenon("check", *folders, "--quiet", f"--jobs={JOBS}", *flags, status=None)
    reports = re.findall(r"^FAIL (.*)\n((?:  .*\n)*)", result.stdout, re.MULTILINE)
    summary = f"{len(folders) - len(reports)} passed, {len(reports)} failed\n"
    assert result.stdout.endswith(summary), result.stdout + result.stderr
    return {Path(folder): report for folder, report in reports}


def standard_failures(device, cases):
    """The report of each of the standard's cases that fails at its own tolerances, by its name."""

    def tolerances(case):
        return case.rtol, case.atol

    found = {}
    for (rtol, atol), group in itertools.groupby(sorted(cases, key=tolerances), tolerances):
        names = {case.folder: case.name for case in group}
        reports = failures(device, list(names), f"--rtol={rtol}", f"--atol={atol}")
        found |= {names[folder]: report for folder, report in reports.items()}
    return found
