"""Fuzzes each target for some minutes of CPU time, or until its first find: `make fuzz`.

Under BUILD/fuzz/NAME it keeps the corpus, which later runs go on from, the log, and any input that
failed. BUILD/fuzz/fuzz_NAME FILE runs such an input again.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .targets import TARGETS

# libFuzzer's limits go by the wall clock, so this one leaves room for a busy machine.
SECONDS_FOR_ONE_INPUT = 120


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def last_number(pattern, text):
    return int((re.findall(pattern + r" *(\d+)", text) or ["0"])[-1])


def fuzz(target, minutes):
    """Returns whether the run was clean."""
    folder = target.program.parent / target.name
    target.write_seeds(folder / "corpus")
    flags = {
        "max_len": target.longest,
        "timeout": SECONDS_FOR_ONE_INPUT,
        "malloc_limit_mb": -1,  # see sanitizer.c
        "entropic": 0,  # with as many features as the compiler has, it takes most of the time
        "print_final_stats": 1,
    }
    command = [target.program, "corpus", *(f"-{name}={value}" for name, value in flags.items())]
    start = time.monotonic()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stderr=log)
    used = 0
    while used < 60 * minutes and process.poll() is None:
        used = cpu_seconds(process)
        time.sleep(1)
    process.send_signal(signal.SIGUSR1)  # libFuzzer ends after the input at hand
    process.wait()
    text = (folder / "log").read_text(errors="replace")
    print(
        f"{target.name}: {'FAILED' if process.returncode else 'clean'} after "
        f"{used / 60:.1f} CPU-minutes in {(time.monotonic() - start) / 60:.1f}, "
        f"{last_number('number_of_executed_units:', text):,} inputs, "
        f"{last_number(' cov:', text):,} edges; see {folder / 'log'}",
        flush=True,
    )
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target named {', '.join(unknown)}")
    with ThreadPoolExecutor(given.jobs) as pool:
        runs = [pool.submit(fuzz, TARGETS[n], given.minutes) for n in given.targets or TARGETS]
    return 0 if all(run.result() for run in runs) else 1


sys.exit(main())
