"""The tables of the performance page."""

import textwrap
from collections.abc import Sequence

from bench.report.rows import Record, Report, family, fastest, markdown, number, ratio, title

_ARITHMETIC_BOUND = {"attention", "loss", "training", "startup"}  # A copy says nothing about these.


def machine(report: Report) -> str:
    others = (pair for pair in report["versions"].items() if pair[0] != "jaxkernels")
    versions = ", ".join(map(" ".join, others))
    facts = "; ".join(filter(None, [report["hardware"], versions]))
    text = f"**{title(report)}** ({facts}). {report['method']}"
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def of_modules(report: Report, modules: Sequence[str]) -> str:
    rows = [row for module in modules for row in report["rows"] if row["module"] == module]
    if not rows:
        return ""
    measured, caption, table = [row for row in rows if "failed" not in row], title(report), ""
    if measured and modules[0] in _KINDS:
        table = _KINDS[modules[0]](measured)
    elif measured:
        in_micros = report["platform"] != "cpu" and not any("tokens" in row for row in measured)
        caption += ", in µs" if in_micros else ", in ms"
        table = _times(measured, 1e-6 if in_micros else 1e-3)
    failed = "; ".join(row["name"] for row in rows if "failed" in row)
    return "\n\n".join(filter(None, [f"{caption}:", table, failed and f"These failed: {failed}."]))


def _bold_if(missed: bool, text: str) -> str:
    return f"**{text}**" if missed else text


def _times(rows: list[Record], unit: float) -> str:
    names = (
        name for row in rows for key in ("speedups", "failed_peers") for name in row.get(key, ())
    )
    peers = list(dict.fromkeys(map(family, names)))
    header = ["work", "ours", "tokens a second", "of copy", *peers, "target", "temporaries, GB"]
    return markdown(header, [_line(row, peers, unit) for row in rows])


def _line(row: Record, peers: list[str], unit: float) -> list[str]:
    has_floor = "of_copy" in row and row["module"] not in _ARITHMETIC_BOUND
    target, goal = "target" in row and number(row["target"] / unit), row.get("goal", "")
    return [
        row["name"] + (f" ({row['cached']})" if "cached" in row else ""),
        _bold_if(row.get("met") is False, number(row["ours"] / unit)),
        f"{row['tokens'] / row['ours']:,.0f}" if "tokens" in row else "",
        f"{row['of_copy']:.0%}" if has_floor else "",
        *(_peer(row, peer, unit) for peer in peers),
        f"{target} ({goal})" if target and goal else target or goal,
        _temporaries(row.get("temporaries", {})),
    ]


def _peer(row: Record, peer: str, unit: float) -> str:
    if (name := fastest(row, peer)) is None:
        return "failed" if peer in map(family, row.get("failed_peers", ())) else ""
    seconds = (row.get("peers", {}) | row.get("baselines", {})).get(name)
    speedup = ratio(row["speedups"][name])
    form = name.removeprefix(peer)
    return (f"{number(seconds / unit)} ({speedup})" if seconds else speedup) + form


def _temporaries(sizes: dict[str, float]) -> str:
    if not sizes:
        return ""
    shown = {name: f"{size / 1e9:.3g}" for name, size in sizes.items()}
    ours = _bold_if(sizes["ours"] > sizes.get("target", sizes["ours"]), shown.pop("ours"))
    return "; ".join([ours, *(f"{name}: {size}" for name, size in shown.items())])


def _launches(rows: list[Record]) -> str:
    lines = [[r["name"].partition(": ")[2], f"{r['a_layer']:g}", f"{r['others']:g}"] for r in rows]
    return markdown(["work", "kernels a layer", "others a step"], lines)


def _verdict(row: Record) -> str:
    return {True: "met", False: "**missed**", None: ""}[row.get("met")]


def _cores(rows: list[Record]) -> str:
    def line(row: Record) -> list[str]:
        cells = [number(seconds * 1e3) for seconds in row["seconds"]]
        for i, theirs in enumerate(row.get("llama_cpp", ())):
            cells[i] = f"{_bold_if(row['seconds'][i] > theirs, cells[i])} / {number(theirs * 1e3)}"
        return [row["name"].partition(": ")[2], *cells, _verdict(row)]

    header = ["ms, on so many cores", *map(str, rows[0]["cores"]), "target"]
    return markdown(header, list(map(line, rows)))


def _scaling(rows: list[Record]) -> str:
    lines = [
        [r["name"].partition(" ")[2], f"{r['work']:.0f}×", f"{r['time_growth']:.1f}×", _verdict(r)]
        for r in rows
    ]
    return markdown(["ten times the", "the work grows", "the time grows", "target"], lines)


_KINDS = {"launches": _launches, "cores": _cores, "scaling": _scaling}
