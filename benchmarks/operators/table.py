"""Rewrites the generated part of docs/operators.md from the sweep's results.

    python benchmarks/operators/table.py "CPU, float32=cpu.json" "CPU, int64=int64.json" ...

The first results also give the lists of operators.
"""

import json
import sys
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from operators.samples import verdict  # noqa: E402

MARK = "<!-- The rest is written by benchmarks/operators/table.py. -->"


def summary(title, results):
    kinds = Counter(verdict(record) for record in results.values())
    counted = sum(kinds[kind] for kind in ("passed", "refused", "wrong", "error"))
    tried = sum(len(record.get("outcomes", ())) for record in results.values())
    available = sum(record.get("samples", 0) for record in results.values())
    cells = title, f"{tried:,} of {available:,}", counted, f"{kinds['passed']} ({kinds['passed'] / counted:.1%})"
    return f"| {' | '.join(map(str, (*cells, kinds['refused'], kinds['wrong'] + kinds['error'])))} |"


def paragraph(title, names):
    return [
        *textwrap.wrap(f"**{title}:** " + ", ".join(f"`{name}`" for name in names), 120, break_on_hyphens=False),
        "",
    ]


def lists(results):
    groups = defaultdict(list)
    for name, record in sorted(results.items()):
        kind = verdict(record)
        partly = kind == "refused" and any(outcome[0] == "passed" for outcome in record["outcomes"].values())
        title = (
            f"left out, {record['left_out']}"
            if kind == "left out"
            else "refused for some arguments"
            if partly
            else kind
        )
        groups[title[0].upper() + title[1:]].append(name.replace("nn.functional.", "F."))
    return [line for title in sorted(groups, reverse=True) for line in paragraph(title, groups[title])]


def main():
    sweeps = {title: json.loads(Path(path).read_text()) for title, path in (each.split("=") for each in sys.argv[1:])}
    header = ["| Sweep | Samples tried | Operators | Pass all those | Refused | Wrong or failing |", "|---" * 6 + "|"]
    lines = [*header, *(summary(*each) for each in sweeps.items()), "", f"### Operators: {next(iter(sweeps))}", ""]
    page = ROOT / "docs/operators.md"
    page.write_text(
        "\n".join([page.read_text().partition(MARK)[0] + MARK, "", *lines, *lists(next(iter(sweeps.values())))])
    )


if __name__ == "__main__":
    main()
