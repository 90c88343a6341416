"""Shows that the hunt can catch something. Each fault goes into a copy of one pass, which is linked
with the build's other objects in a temporary folder. Arguments are handed on to the hunt."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import BUILD, ROOT

PASSES = ROOT / "src" / "passes"

# By pass: what goes wrong, the text that is right, and what takes its place.
FAULTS = {
    "affine": (
        "a bias escapes the gain that follows it",
        "at_column(form, form->gain, column)",
        "tn_like(shift, 1)",
    ),
    "attention": (
        "a sum over another axis passes for the softmax's",
        "weights->args[1] != tn_reduce(TN_ADD, key, power)",
        "!power",
    ),
    "borders": (
        "a border takes the place of the convolution's own padding",
        "tn_add(node->sizes.items[k], in.start[k])",
        "in.start[k]",
    ),
    "groups": (
        "joined groups are taken to have as many filters as channels",
        "tn_quotient(at.at[0], filters)",
        "tn_quotient(at.at[0], tn_min(filters, channels))",
    ),
    "siblings": (
        "only the last of the merged matmuls decides whether there is a bias",
        "biased |= ",
        "biased = ",
    ),
    "split": (
        "the parts of a long reduce miss its last few elements",
        "tn_ceil_quotient(extent",
        "tn_quotient(extent",
    ),
}


def spoiled_source(name):
    _, right, wrong = FAULTS[name]
    return (PASSES / f"{name}.c").read_text().replace(right, wrong, 1)


def build_with_fault(name, folder):
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    objects = []
    for entry in (entry for entry in commands if "/tenon_objects.dir/" in entry["command"]):
        words = shlex.split(entry["command"])
        if Path(entry["file"]) == PASSES / f"{name}.c":
            (folder / "pass.c").write_text(spoiled_source(name))
            words[words.index("-c") + 1] = folder / "pass.c"
            words[words.index("-o") + 1] = folder / "pass.o"
            subprocess.run(words, cwd=BUILD, check=True)
        objects.append(BUILD / words[words.index("-o") + 1])
    library = folder / (BUILD / "libtenon.so").resolve().name
    subprocess.run(
        ["cc", "-shared", *objects, "-o", library, "-pthread", "-ldl", "-lm"], check=True
    )
    # This one finds libtenon beside itself.
    shutil.copy(BUILD / "libtenon_python.so", folder)


def hunt(build, *arguments):
    command = [sys.executable, "-m", "hunt", "cpu", *sys.argv[1:], *arguments]
    settings = os.environ | {"TENON_BUILD": str(build)}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=settings)


def main():
    caught = 0
    for name, (fault, _, _) in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            build_with_fault(name, Path(folder))
            report = hunt(folder, "--first").stdout
        found = re.search(r"^FAIL (\d+)\n(.*)", report, re.MULTILINE)
        if found and hunt(BUILD, "--seeds", found[1]).returncode == 0:
            caught += 1
            print(f"{name}: {fault}\n  caught by seed {found[1]}\n{found[2]}", flush=True)
        else:
            print(f"{name}: {fault}\n  MISSED, or the seed fails without it\n{report}", flush=True)
    print(f"{caught} of {len(FAULTS)} planted faults caught")
    return 0 if caught == len(FAULTS) else 1


if __name__ == "__main__":
    sys.exit(main())
