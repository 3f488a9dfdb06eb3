"""The same calls on 1, 2, 4... of this process's cores, each count in a process of its own.

A large op should gain about as much as its ceiling, which is a copy or XLA's float32 product. A
tiny one should stay on one thread. A whole model should keep up with llama.cpp, if it is installed.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import statistics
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
from flax import nnx

import jaxkernels as jk
from bench import model, scaling, timing
from bench.harness import SelfTimedRow, size_of, unprepared, verdict
from bench.scaling import repeated

SHARE = 0.7  # of its ceiling's gain, which a large op should reach
ONE_THREAD = 1.25  # the most CPU time, over wall time
CHAIN, QTYPES, PHASES, PROMPT = 256, ("Q8_0", "Q4_0"), ("decode", "prefill"), 256

Timer = Callable[[], dict[str, float]]


def _matvecs() -> Any:
    """Each product waits for the last, so only the kernel can spread the work."""
    weight = jk.quantize(repeated(1, 4096, 4096) / 64, "Q8_0")
    arguments = [repeated(1, 1, 4096), [jax.tree.map(jnp.copy, weight) for _ in range(40)]]
    return lambda x, weights: functools.reduce(jk.linear, weights, x), arguments


def _chain(op: Callable[..., Any], tokens: int, *weight: int) -> Any:
    def repeat(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, CHAIN, lambda _, x: op(x, w), x)

    return repeat, [repeated(1, tokens, weight[0]), repeated(1, *weight) / weight[0] ** 0.5]


CEILINGS: dict[str, Callable[[], Any]] = {
    "copy": lambda: (jnp.invert, [np.ones(2**24, np.uint32)]),
    "XLA's product": lambda: (jnp.matmul, [np.ones((1024, 1024), np.float32)] * 2),
}
# Name: the function with its arguments, and its ceiling, which is None for a tiny op.
OPS: dict[str, tuple[Callable[[], Any], str | None]] = {
    "qk_norm_rope 8192": (partial(scaling.qk_norm_rope, 1024, 8), "copy"),
    "add_rms_norm 8192": (partial(scaling.add_rms_norm, 1024, 8), "copy"),
    "swiglu 8192": (partial(scaling.swiglu, 1024, 8), "copy"),
    "decode 16×2048": (partial(scaling.paged, 2, 2048, "batch", 8), "copy"),
    "linear 1×4096→4096 Q8_0, 40 weights": (_matvecs, "copy"),
    "linear 512×2048→4096 Q8_0": (partial(scaling.linear, 512, 2048, 1), "XLA's product"),
    "prefill 1×1024": (partial(scaling.paged, 1, 1024, "tokens", 1), "XLA's product"),
    f"rms_norm 4×4096, {CHAIN} times": (partial(_chain, jk.rms_norm, 4, 4096), None),
    f"linear 1×128→128, {CHAIN} times": (partial(_chain, jk.linear, 1, 128, 128), None),
}


def _op_timer(make: Callable[[], Any]) -> Timer:
    function, args = make()
    run = timing.overwriting(function, args)
    checksum = float(np.abs(np.asarray(jax.tree.leaves(run())[0])[:64].astype(np.float32)).sum())

    def timer() -> dict[str, float]:
        run()
        wall, cpu = time.perf_counter(), time.process_time()
        seconds = timing.wall_seconds(run, 3)
        while time.perf_counter() - wall < 0.05:
            run()
        busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
        return {"seconds": seconds, "busy": busy, "checksum": checksum, "inputs": size_of(args)}

    return timer


def _step_seconds(step: Callable[[], Any]) -> float:
    """The median of five runs of eight steps, after one more."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(8):
            step()
        times.append((time.perf_counter() - start) / 8)
    return statistics.median(times[1:])


def _model_timers(qtype: str) -> dict[str, Timer]:
    # Copies of one layer are quicker to make than random ones.
    config = model.SMOLLM2_135M
    decoder = model.random_model(dataclasses.replace(config, num_layers=1), qtype)
    layers = [jax.tree.map(jnp.copy, decoder.layers[0]) for _ in range(config.num_layers)]
    decoder.config, decoder.layers = config, nnx.List(layers)
    prompts = np.arange(PROMPT, dtype=np.int32)[None]
    ours, size = model.Ours(decoder, prompts), size_of(decoder.layers, decoder.embedding)
    steps = ours.stream(max_new_tokens=256)
    shared = {"checksum": sum(next(steps)[0] for _ in range(3)), "inputs": size}
    ours.prefill()
    llama = model.LlamaCpp(decoder, prompts) if importlib.util.find_spec("llama_cpp") else None

    def prefill() -> dict[str, float]:
        peer = {"peer": timing.wall_seconds(llama.prefill, 2)} if llama else {}
        time.sleep(0.05)  # Its threads spin for a while.
        return {"seconds": timing.wall_seconds(ours.prefill, 2), **peer, **shared}

    def decode() -> dict[str, float]:
        seconds = _step_seconds(steps.__next__)
        peer = {"peer": _step_seconds(partial(llama.llama.eval, [1]))} if llama else {}
        return {"seconds": seconds, **peer, **shared}

    return {_model_name(qtype, "prefill"): prefill, _model_name(qtype, "decode"): decode}


def _model_name(qtype: str, phase: str) -> str:
    return f"SmolLM2-135M {qtype} {phase} 1×{PROMPT}"


def child() -> None:
    """Compiles everything, says so, and times it when told to."""
    makers = CEILINGS | {name: make for name, (make, _) in OPS.items()}
    timers = {name: _op_timer(make) for name, make in makers.items()}
    for qtype in QTYPES:
        timers |= _model_timers(qtype)
    print(flush=True)
    if sys.stdin.readline():
        print(json.dumps({name: timer() for name, timer in timers.items()}))


@functools.cache
def _runs() -> dict[int, dict[str, dict[str, float]]]:
    """XLA sizes its pool once, by affinity. The children compile together, and time in turn."""
    cores = sorted(os.sched_getaffinity(0))
    counts = sorted({1 << i for i in range(len(cores).bit_length())} | {len(cores)})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with contextlib.ExitStack() as stack:
        children = {}
        for count in counts:
            own = cores[: 2 * count - 1][-count:]
            code = f"import os; os.sched_setaffinity(0, {own}); import bench.cores as c; c.child()"
            process = subprocess.Popen([sys.executable, "-c", code], **pipes)
            children[count] = stack.enter_context(process)
        if not all(process.stdout.readline() for process in children.values()):
            return {}
        return {n: json.loads(process.communicate(b"\n")[0]) for n, process in children.items()}


@dataclasses.dataclass
class Speedup:
    """Each list has a figure for each count of cores, or is empty where it does not apply."""

    name: str
    cores: list[int]
    seconds: list[float]
    busy: list[float] = dataclasses.field(default_factory=list)  # CPU time over wall time
    ceiling: str | None = None
    ceiling_gains: list[float] = dataclasses.field(default_factory=list)
    llama_cpp: list[float] = dataclasses.field(default_factory=list)
    cached: str | None = None

    def record(self) -> dict[str, Any]:
        gains, met = [self.seconds[0] / seconds for seconds in self.seconds], None
        if self.ceiling:
            met = all(a >= SHARE * b for a, b in zip(gains, self.ceiling_gains, strict=True))
        elif self.busy:
            met = max(self.busy) <= ONE_THREAD
        elif self.llama_cpp:
            met = all(a <= b for a, b in zip(self.seconds, self.llama_cpp, strict=True))
        return {**dataclasses.asdict(self), "gains": gains, "met": met}

    def __str__(self) -> str:
        def series(values: list[float], unit: float = 1) -> str:
            return " ".join(f"{float(f'{value / unit:.3g}'):g}" for value in values)

        record = self.record()
        parts = [
            f"{self.name:<44} on {series(self.cores)}: {series(self.seconds, 1e-3)} ms",
            f"gains {series(record['gains'])}",
            self.ceiling and f"{self.ceiling} gains {series(self.ceiling_gains)}",
            self.busy and f"busy threads {series(self.busy)}",
            self.llama_cpp and f"llama.cpp {series(self.llama_cpp, 1e-3)} ms",
            record["met"] is not None and verdict(record["met"]),
            self.cached,
        ]
        return " | ".join(filter(None, parts))


def measure(name: str) -> Speedup:
    if not (runs := _runs()):
        raise RuntimeError("a child process failed")

    def series(key: str, of: str = name) -> list[float]:
        return [run[of][key] for run in runs.values() if key in run[of]]

    if not np.allclose(checksums := series("checksum"), checksums[0], rtol=1e-5):
        raise AssertionError(f"the result depends on the cores: {checksums}")
    result = Speedup(f"cores: {name}", list(runs), series("seconds"), llama_cpp=series("peer"))
    result.cached = timing.cached(int(series("inputs")[0]))
    if name in OPS and (ceiling := OPS[name][1]):
        times = series("seconds", ceiling)
        result.ceiling, result.ceiling_gains = ceiling, [times[0] / t for t in times]
    else:
        result.busy = series("busy")
    return result


def rows() -> Iterator[SelfTimedRow]:
    if not timing.on_gpu() and hasattr(os, "sched_setaffinity"):
        for name in (*OPS, *(_model_name(qtype, phase) for qtype in QTYPES for phase in PHASES)):
            yield SelfTimedRow(f"cores: {name}", unprepared(measure, name))
