"""Reads the GPU's machine code in an engine file, through nvdisasm."""

import re
import struct
import subprocess
import tempfile

from .machine import find_nvdisasm

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(.*?) ?;")
PRODUCT = re.compile(r"\w+GMMA\.64x(\d+)x\S+ R(\d+)")
MOST_GROUPS = 4  # of products under way that are told apart


def binaries(data):
    for found in re.finditer(b"\x7fELF\x02", data):
        start = found.start()
        segments, sections = struct.unpack_from("<QQ", data, start + 32)
        sizes = struct.unpack_from("<HHHH", data, start + 54)
        yield data[start:][: max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])]


def instructions(binary):
    """Each as its text, and the places of those that may follow it."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        text = subprocess.check_output(
            [find_nvdisasm(), "-c", file.name], text=True, stderr=subprocess.PIPE
        )
    found, labels = [], {}
    for line in text.splitlines():
        if line.startswith(".L"):
            labels[line.rstrip(":")] = len(found)
        elif match := INSTRUCTION.search(line):
            found.append((match[2], match[3]))
    code = []
    for place, (guard, words) in enumerate(found):
        jumps = words.startswith(("BRA", "BRX"))
        targets = [labels[label] for label in re.findall(r"\.L\w+", words)] if jumps else []
        ends = re.match(r"BRA `|BRX|EXIT|RET|BPT", words) and not guard
        code.append((words, targets if ends or place + 1 == len(found) else [*targets, place + 1]))
    return code


def early_uses(code):
    """The instructions that may touch a sum of wgmma's before the wait for it."""
    faults, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        path = place, groups = paths.pop()  # of registers; the last group is not yet committed
        if path in seen:
            continue
        seen.add(path)
        words, following = code[place]
        if product := PRODUCT.match(words):
            first, count = int(product[2]), int(product[1]) // 2
            groups = (*groups[:-1], groups[-1] | frozenset(range(first, first + count)))
        elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", words):
            groups = groups[-int(wait[1]) - 1 :]
        elif any(int(n) in group for group in groups for n in re.findall(r"\bR(\d+)", words)):
            faults.add(words)
        if re.match(r"\w+GMMA.* gsb0", words):
            groups = (*groups, frozenset())
        if len(groups) > MOST_GROUPS:
            groups = (groups[0] | groups[1], *groups[2:])
        paths += [(target, groups) for target in following]
    return sorted(faults)
