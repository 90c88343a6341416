"""Runs many cases through `tenon check`, and reads which of them failed."""

import os
import re
from pathlib import Path

# Under pytest-xdist, the other workers have the other cores.
JOBS = 1 if "PYTEST_XDIST_WORKER" in os.environ else len(os.sched_getaffinity(0))


def _reports(device, folders, flags):
    result = device.tenon("check", *folders, "--quiet", *flags, status=None, timeout=None)
    reports = re.findall(r"^FAIL (.*)\n((?:  .*\n)*)", result.stdout, re.MULTILINE)
    summary = f"{len(folders) - len(reports)} passed, {len(reports)} failed\n"
    assert result.stdout.endswith(summary), result.stdout + result.stderr
    return {Path(folder): report for folder, report in reports}


def failures(device, cases, jobs=JOBS):
    """The report of each case that fails at its own tolerances, by its name."""
    groups, found = {}, {}
    for case in cases:
        groups.setdefault((case.rtol, case.atol), {})[case.folder] = case.name
    for (rtol, atol), names in groups.items():
        flags = [f"--jobs={jobs}"] + ([f"--rtol={rtol}", f"--atol={atol}"] if rtol else [])
        found |= {names[folder]: text for folder, text in _reports(device, names, flags).items()}
    return found
