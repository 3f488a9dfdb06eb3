"""Checks each op and times it beside its peers and a copy, on the default device."""

import argparse
import datetime
import importlib.metadata
import json
import os
import pkgutil
import re
import sys
import time
from pathlib import Path
from typing import Any

import jax

import bench
import jaxkernels as jk
from bench import harness, timing, workers

CPU_PEERS = ("llama-cpp-python",)
GPU_PEERS = (
    "fla-core",
    "flash-attn3-jax",
    "flashinfer-python",
    "jax-linear-attention",
    "liger-kernel",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)
GPU_METHOD = (
    "An op's time is the sum of its kernels' times from CUPTI, each the median of 15 calls. Before "
    "every call, ours or a peer's, a read of five times the size of L2 empties that cache. Whole "
    "models are timed by the wall clock."
)
CPU_METHOD = (
    "Times are by the wall clock, from one run. An op's is the best of 8 calls, and the caches are "
    "emptied before each."
)


def machine() -> dict[str, Any]:
    """What a run's figures depend on."""
    cache, versions = timing.last_cache(), {"jaxkernels": jk.__version__, "jax": jax.__version__}
    for name in GPU_PEERS if timing.on_gpu() else CPU_PEERS:
        for installed in importlib.metadata.distributions(name=name):
            versions[name] = installed.version
    hardware = [
        cache and f"{cache[0]} of {cache[1] >> 20} MiB",
        timing.on_gpu() and f"a copy moves {timing.gpu_copy_bandwidth() / 1e9:,.0f} GB/s",
    ]
    return {
        "device": timing.device_name(),
        "platform": jax.default_backend(),
        "measured": f"on {datetime.date.today()}",
        "hardware": "; ".join(filter(None, hardware)),
        "versions": versions,
        "method": GPU_METHOD if timing.on_gpu() else CPU_METHOD,
    }


def record_of(job: workers.Job) -> dict[str, Any]:
    """Prints a finished job too."""
    if isinstance(job.result, harness.Result):
        job.result.failed_peers = job.failed_peers
        job.result.judge(job.row.target)
    print(job.result or f"{job.name}: FAILED {job.failure}", flush=True)
    record = job.result.record() if job.result else {"name": job.name, "failed": job.failure}
    return {"module": job.module.removeprefix("bench."), **record}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("modules", nargs="*", help="such as rope or scaling; all by default")
    add("-k", default="", metavar="REGEX", help="only the rows that match")
    add("--list", action="store_true", help="only name the rows")
    add("--json", type=Path, metavar="FILE", help="add the results to this machine's file")
    add("--only-ours", action="store_true", help="run no peers, as to compare two versions")
    add("--jobs", type=int, metavar="N", help="compile in N processes, which then time in turn")
    add(
        "--timeouts",
        type=float,
        nargs=2,
        metavar=("COMPILE", "RUN"),
        help="with --jobs: the seconds after which a row or a peer is given up",
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options, start = parser.parse_args(arguments), time.monotonic()
    found = pkgutil.iter_modules(bench.__path__)
    known = [each.name for each in found if each.name[0] != "_" and not each.ispkg]
    if unknown := set(options.modules) - set(known):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    try:
        wanted = re.compile(options.k)
    except re.error as error:
        parser.error(f"-k: {error}")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.timeouts and not options.jobs:
        parser.error("--timeouts needs --jobs")
    if options.jobs:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one GPU.

    modules = [f"bench.{name}" for name in dict.fromkeys(options.modules or known)]
    every_row = [(module, name) for module in modules for name in workers.rows_of(module)]
    jobs = [
        workers.Job(module, name, not options.only_ours)
        for module, name in every_row
        if wanted.search(name)
    ]
    if not jobs:
        parser.error("no row matches on this device")
    if options.list:
        print(*(job.name for job in jobs), sep="\n")
        return 0
    report, records = machine(), {}
    if options.json and options.json.exists():
        try:
            saved = json.loads(options.json.read_bytes())
            records = {row["name"]: row for row in saved["rows"]}
            others = [key for key in ("device", "method") if saved[key] != report[key]]
        except (OSError, ValueError, TypeError, KeyError) as error:
            parser.error(f"--json: {options.json} is not a file of results ({error!r})")
        if others:
            parser.error(f"--json: {options.json} has a different {others[0]}; name another file")
    elif options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    print(f"{report['device']}; {report['hardware']}; jax {jax.__version__}", flush=True)

    if options.jobs:
        finished = workers.run_in_workers(jobs, options.jobs, *options.timeouts or (None, None))
    else:
        finished = workers.run_here(jobs)
    places = {name: place for place, (_, name) in enumerate(every_row)}
    for job in finished:
        print(f"[{time.monotonic() - start:4.0f} s] ", end="")
        records[job.name] = record_of(job)
        if options.json:  # After each row, so that an interrupted run keeps what it has.
            rows = sorted(records.values(), key=lambda r: (r["module"], places.get(r["name"], 0)))
            text = json.dumps(report | {"rows": rows}, indent=1, ensure_ascii=False)
            (draft := options.json.with_suffix(".part")).write_text(text + "\n", "utf-8")
            draft.replace(options.json)
    return int(any(job.failure for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
