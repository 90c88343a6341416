"""Runs whole sweeps on one device: `make conformance DEVICE=cpu`. The tests run a part of each."""

import argparse
import json
import os
import re
import sys

import onnx

from support import BUILD, Device

from . import known, page
from .results import JOBS, failures
from .suites import SUITES


def main():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("device", choices=["reference", "cpu", "twin", "cuda"])
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument(
        "--record", action="store_true", help="put the results in docs/operators.md"
    )
    given = parser.parse_args()
    if given.record and (given.only or given.device == "twin"):
        parser.error("--record needs whole sweeps on a real device")
    if unknown := set(given.suites) - set(SUITES):
        parser.error(f"there is no suite named {', '.join(unknown)}")

    os.environ.setdefault("TENON_CACHE", str(BUILD / "conformance" / "kernels"))
    device, faults = Device(given.device, BUILD), 0
    for suite in given.suites or SUITES:
        cases = [case for case in SUITES[suite]() if re.search(given.only, case.name)]
        failed = failures(device, cases, given.jobs)
        for name in sorted(failed.keys() - known.may_fail()):
            print(f"FAIL {suite} {name}\n{failed[name]}", end="")
            faults += 1
        result = {"onnx": onnx.__version__, "cases": len(cases), "failed": sorted(failed)}
        print(suite, json.dumps(result), flush=True)
        if given.record:
            page.record(suite, given.device, result)
    return 1 if faults else 0


sys.exit(main())
