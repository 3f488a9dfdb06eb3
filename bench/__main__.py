"""Checks each op and times it beside its peers and a copy, on the default device."""

import argparse
import importlib
import importlib.util
import json
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import bench
from bench import chart, harness, timing


def machine() -> dict[str, Any]:
    """Prints, and returns, what a run's figures depend on."""
    name, cache = timing.device_name(), timing.last_cache()
    bandwidth = timing.gpu_copy_bandwidth() if timing.on_gpu() else None
    parts = [
        name,
        cache and f"{cache[0]} of {cache[1] >> 20} MiB",
        bandwidth and f"copying {bandwidth / 1e9:.0f} GB/s",
        f"jax {jax.__version__}",
    ]
    print(", ".join(filter(None, parts)))
    return {"device": name, "cache": cache, "copy_bandwidth": bandwidth, "jax": jax.__version__}


def run(modules: list[str], pattern: str) -> Iterator[dict[str, Any]]:
    for name in modules:
        for row in getattr(importlib.import_module(f"bench.{name}"), "rows", list)():
            if not re.search(pattern, row.name):
                continue
            try:
                result = harness.measure(row)
            except Exception as error:  # One broken row should not cost the others' results.
                print(f"{row.name}: FAILED {harness.summary(error)}", flush=True)
                yield {"name": row.name, "failed": harness.summary(error)}
            else:
                print(result, flush=True)
                yield result.record()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as rope or scaling; all by default")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the headline rows")
    parser.add_argument(
        "--load", type=Path, nargs="+", metavar="JSON", help="chart these results, and run nothing"
    )
    options = parser.parse_args(arguments)
    known = [
        module.name for module in pkgutil.iter_modules(bench.__path__) if module.name[0] != "_"
    ]
    if unknown := set(options.modules) - set(known):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if options.load and (options.modules or options.k or options.json or not options.chart):
        parser.error("--load goes with --chart, and nothing else")

    if options.load:
        try:
            reports = [json.loads(path.read_bytes()) for path in options.load]
        except (OSError, ValueError) as error:
            parser.error(f"--load: {error}")
        failed = False
    else:
        reports = [report := {**machine(), "rows": []}]
        for record in run(options.modules or known, options.k):
            report["rows"].append(record)
            if options.json:  # After each row, so that an interrupted run keeps what it has.
                options.json.write_text(json.dumps(report, indent=1, ensure_ascii=False), "utf-8")
        if not report["rows"]:
            parser.error("no row matches on this device")
        failed = any("failed" in record for record in report["rows"])
    if options.chart:
        if not (groups := chart.headlines(reports)):
            parser.error("--chart: none of these rows is a headline row; see bench/chart.py")
        chart.draw(groups, options.chart)
    return int(failed)


if __name__ == "__main__":
    warnings.filterwarnings("error", "jaxkernels is using plain")  # It would time the references.
    sys.exit(main())
