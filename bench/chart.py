"""Draw the speed-ups in a JSON file from run.py as an SVG bar chart, on standard output."""

import argparse
import json
from html import escape
from pathlib import Path

LEFT, LONGEST, TOP, PITCH = 130, 560, 36, 24  # in pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = json.loads(parser.parse_args().report.read_text())
    ratios: dict[str, float] = {}
    for row in report["rows"]:  # of a workload's exporters, the slower one
        if row["speed_up"]:
            ratios[row["workload"]] = min(row["speed_up"], ratios.get(row["workload"], 1e9))
    if not ratios:
        parser.error("the report holds no timing beside a peer")

    unit = LONGEST / max(1, *ratios.values())
    width, bottom = LEFT + LONGEST + 60, TOP + PITCH * len(ratios)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}"'
        ' font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>'
    )
    print(f'<text x="8" y="20" font-weight="bold">Speed-up, {escape(report["machine"])}</text>')
    for index, (name, ratio) in enumerate(ratios.items()):
        y, length = TOP + PITCH * index, round(unit * ratio)
        print(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
        print(f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" fill="#3b76af"/>')
        print(f'<text x="{LEFT + length + 6}" y="{y + 14}">{ratio:.2f}x</text>')
    level = LEFT + round(unit)
    print(f'<path d="M{level} {TOP - 4}V{bottom}" stroke="#000" stroke-dasharray="3"/>')
    print(f'<text x="{level}" y="{bottom + 14}" text-anchor="middle">the peer</text>\n</svg>')


if __name__ == "__main__":
    main()
