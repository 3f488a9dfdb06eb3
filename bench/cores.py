"""The same calls on 1, 2, 4... of this process's cores, each count in a process of its own.

A large op should gain about as much as its ceiling, which is a copy or XLA's float32 product. A
tiny one should stay on one thread.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench import scaling, timing
from bench.harness import SelfTimedRow, verdict
from bench.scaling import repeated

SHARE = 0.7  # of its ceiling's gain, which a large op should reach
ONE_THREAD = 1.25  # the most CPU time, over wall time
CHAIN = 256


def _matvecs() -> Any:
    """Each product waits for the last, so only the kernel can spread the work."""
    weight = jk.quantize(repeated(1, 4096, 4096) / 64, "Q8_0")
    weights = [jax.tree.map(jnp.copy, weight) for _ in range(24)]
    return lambda x, weights: functools.reduce(jk.linear, weights, x), [
        repeated(1, 1, 4096),
        weights,
    ]


def _chain(op: Callable[..., Any], *args: Any) -> Any:
    return lambda x, *rest: jax.lax.fori_loop(0, CHAIN, lambda _, x: op(x, *rest), x), args


CEILINGS: dict[str, Callable[[], Any]] = {
    "copy": lambda: (jnp.invert, [np.ones(2**24, np.uint32)]),
    "XLA's product": lambda: (jnp.matmul, [np.ones((1024, 1024), np.float32)] * 2),
}
# Name: the function with its arguments, and its ceiling, which is None for a tiny op.
CASES: dict[str, tuple[Callable[[], Any], str | None]] = {
    "qk_norm_rope 8192": (partial(scaling.qk_norm_rope, 1024, 8), "copy"),
    "add_rms_norm 8192": (partial(scaling.add_rms_norm, 1024, 8), "copy"),
    "swiglu 8192": (partial(scaling.swiglu, 1024, 8), "copy"),
    "decode 16×2048": (partial(scaling.paged, 2, 2048, "batch", 8), "copy"),
    "linear 1×4096→4096 Q8_0, 24 weights": (_matvecs, "copy"),
    "linear 512×2048→4096 Q8_0": (partial(scaling.linear, 512, 2048, 1), "XLA's product"),
    "prefill 1×1024": (partial(scaling.paged, 1, 1024, "tokens", 1), "XLA's product"),
    f"rms_norm 4×4096, {CHAIN} times": (
        lambda: _chain(jk.rms_norm, repeated(1, 4, 4096), repeated(1, 4096)),
        None,
    ),
    f"linear 1×128→128, {CHAIN} times": (
        lambda: _chain(jk.linear, repeated(1, 1, 128), jnp.eye(128, dtype=jnp.bfloat16)),
        None,
    ),
}


def _time(make: Callable[[], Any]) -> dict[str, float]:
    function, args = make()
    run = timing.Repeated(function, jax.device_put(args), None)
    checksum = float(np.abs(np.asarray(jax.tree.leaves(run())[0][:64], np.float32)).sum())
    seconds = timing.wall_seconds(run, 4)
    wall, cpu = time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < 0.05:
        run()
    busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return {"seconds": seconds, "busy": busy, "checksum": checksum}


@functools.cache
def _on_cores(count: int) -> dict[str, dict[str, float]]:
    """XLA sizes its thread pool once, by the process's affinity."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    code = f"import os; os.sched_setaffinity(0, {cores}); import bench.cores as c; c.time_all()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def time_all() -> None:
    makers = CEILINGS | {name: make for name, (make, _) in CASES.items()}
    print(json.dumps({name: _time(make) for name, make in makers.items()}))


@dataclasses.dataclass
class Speedup:
    """Each list has a figure for each count of cores."""

    name: str
    cores: list[int]
    seconds: list[float]
    busy: list[float]  # CPU time over wall time
    ceiling: str | None
    ceiling_gains: list[float]

    def record(self) -> dict[str, Any]:
        gains = [self.seconds[0] / seconds for seconds in self.seconds]
        if self.ceiling is None:
            met = max(self.busy) <= ONE_THREAD
        else:
            met = all(a >= SHARE * b for a, b in zip(gains, self.ceiling_gains, strict=True))
        return {**dataclasses.asdict(self), "gains": gains, "met": met}

    def __str__(self) -> str:
        def series(values: list[float]) -> str:
            return " ".join(f"{value:.1f}" for value in values)

        record = self.record()
        limit = f"{self.ceiling} {series(self.ceiling_gains)}×"
        return (
            f"{self.name:<44} {self.seconds[0] * 1e6:9.1f} µs | on {self.cores} cores "
            f"{series(record['gains'])}× | "
            f"{limit if self.ceiling else f'busy threads {series(self.busy)}'} | "
            f"{verdict(record['met'])}"
        )


def measure(name: str, counts: list[int]) -> Speedup:
    runs, ceiling = [_on_cores(count) for count in counts], CASES[name][1]
    seconds, busy, checksums = ([run[name][key] for run in runs] for key in runs[0][name])
    if not np.allclose(checksums, checksums[0], rtol=1e-3):
        raise AssertionError(f"the result depends on the cores: {checksums}")
    gains = [runs[0][ceiling]["seconds"] / run[ceiling]["seconds"] for run in runs if ceiling]
    return Speedup(f"cores: {name}", counts, seconds, busy, ceiling, gains)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu() or not hasattr(os, "sched_setaffinity"):
        return
    available = len(os.sched_getaffinity(0))
    counts = sorted({1 << i for i in range(available.bit_length())} | {available})
    for name in CASES:
        yield SelfTimedRow(f"cores: {name}", partial(measure, name, counts))
