"""Writes the manual's figures from the files in `bench/results`: `python -m bench.report`.

In a page, what lies between `<!-- results: NAMES -->` and `<!-- end -->` is replaced. The names are
`headlines`, `machines`, or the modules whose rows belong there.
"""

import json
import re
from pathlib import Path

from bench.report import chart, headlines, tables
from bench.report.rows import Report

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench" / "results"
_BLOCK = re.compile(r"(<!-- results: ([\w ]+) -->\n).*?(<!-- end -->)", re.S)


def load(folder: Path = RESULTS) -> list[Report]:
    paths = sorted(folder.glob("*.json"), key=lambda path: path.stem)
    reports = [json.loads(path.read_bytes()) for path in paths]
    return sorted(reports, key=lambda report: report["platform"] == "cpu")


def files(reports: list[Report]) -> dict[Path, str]:
    """What each file that shows figures should hold."""
    unplaced = {row["module"] for report in reports for row in report["rows"]}

    def fill(block: re.Match[str]) -> str:
        names = block[2].split()
        unplaced.difference_update(names)
        if names == ["headlines"]:
            parts = [headlines.table(reports)]
        elif names == ["machines"]:
            parts = [tables.machine(report) for report in reports]
        else:
            parts = [tables.of_modules(report, names) for report in reports]
        text = "\n\n".join(filter(None, parts)) or "No results are recorded."
        return f"{block[1]}\n{text}\n\n{block[3]}"

    pages = ROOT / "README.md", ROOT / "docs" / "performance.md"
    texts = {page: _BLOCK.sub(fill, page.read_text("utf-8")) for page in pages}
    if unplaced:
        raise ValueError(f"{pages[1].name} has no place for {', '.join(sorted(unplaced))}")
    return texts | {ROOT / "docs" / "speed.svg": chart.svg(reports)}
