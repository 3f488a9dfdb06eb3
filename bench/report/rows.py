"""Reads a file of results. Its rows hold the fields of their `record()`, or `failed`."""

import math
from collections.abc import Sequence
from typing import Any

Report = dict[str, Any]
Record = dict[str, Any]


def title(report: Report) -> str:
    return f"{report['device']}, measured {report['measured']}"


def find(report: Report, module: str, name: str) -> Record:
    """An empty record if there is none."""
    return next((r for r in report["rows"] if (r["module"], r["name"]) == (module, name)), {})


def family(peer: str) -> str:
    """A peer's name without its form."""
    return peer.partition(",")[0]


def fastest(row: Record, among: str | None = None) -> str | None:
    """The fastest peer, or the fastest form of one."""
    speedups = row.get("speedups", {})
    names = [name for name in speedups if among in (None, family(name))]
    return min(names, key=speedups.__getitem__, default=None)


def number(value: float) -> str:
    """Three significant digits, and every digit before the point."""
    digits = math.floor(math.log10(float(f"{value:.3g}"))) + 1
    return f"{value:,.{max(3 - digits, 0)}f}"


def ratio(value: float) -> str:
    """Two decimals where they tell on which side of a peer or a target it falls."""
    return f"{value:.{2 if value < 1.25 else 1 if value < 9.95 else 0}f}×"


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A table, without the columns that are empty."""
    kept = [i for i in range(len(header)) if any(line[i] for line in lines)]
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(row[i] for i in kept)} |" for row in rows)
