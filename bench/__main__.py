"""Times each op beside plain JAX and a copy, on the default device."""

import argparse
import dataclasses
import importlib
import json
import pkgutil
import re
import sys
import traceback
from pathlib import Path

import jax

import bench
from bench import harness, timing


def describe(result: harness.Result) -> str:
    text = (
        f"{result.name:<44} {result.ours * 1e6:9.1f} µs {result.floor / result.ours:5.0%} of copy"
    )
    if result.target is not None:
        verdict = "met" if result.ours <= result.target else "MISSED"
        text += f" | target {result.target * 1e6:.1f} {verdict}"
    for name, seconds in result.peers.items():
        text += f" | {name} {seconds * 1e6:.1f} ({seconds / result.ours:.2f}×)"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("modules", nargs="*", help="such as rope or rms_norm; all by default")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the rows that match")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    options = parser.parse_args()
    known = [
        module.name for module in pkgutil.iter_modules(bench.__path__) if module.name[0] != "_"
    ]
    if unknown := set(options.modules) - set(known):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")

    device = jax.devices()[0].device_kind
    copy = f", copying {timing.gpu_copy_bandwidth() / 1e9:.0f} GB/s" if timing.on_gpu() else ""
    print(f"{device}{copy}, jax {jax.__version__}")
    results, failed = [], False
    for name in options.modules or known:
        for row in getattr(importlib.import_module(f"bench.{name}"), "rows", list)():
            if not re.search(options.k, row.name):
                continue
            try:
                results.append(harness.measure(row))
                print(describe(results[-1]), flush=True)
            except Exception as error:  # One broken row should not cost the others' results.
                print(f"{row.name}: FAILED", *traceback.format_exception_only(error), flush=True)
                failed = True
    if options.json:
        rows = [dataclasses.asdict(result) for result in results]
        options.json.write_text(json.dumps({"device": device, "rows": rows}, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
