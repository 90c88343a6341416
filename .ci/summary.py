"""Prints CI's last line. Each argument is a stage's STATUS:JUNIT_FILE, whose file may be absent."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def count_stage(status: int, report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase") if report.is_file() else []:
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        else:
            counts["skipped" if "skipped" in tags else "passed"] += 1
    if status and not counts["failed"]:
        counts["failed"] = 1
    return counts


def main() -> int:
    total: Counter[str] = Counter()
    for stage in sys.argv[1:]:
        status, report = stage.split(":", 1)
        total += count_stage(int(status), Path(report))
    print(f"{total['passed']} passed, {total['failed']} failed, {total['skipped']} skipped")
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
