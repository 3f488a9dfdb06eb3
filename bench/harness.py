"""Checks a row's result, then times it beside its peers and a copy."""

import itertools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bench import timing

# Targets in microseconds were set on an H100 that copied this many bytes a second.
H100_COPY_BANDWIDTH = 2934e9
_seeds = itertools.count()


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(next(_seeds)), shape, dtype)


def size_of(*trees: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


@dataclass
class Result:
    """Times are in seconds. `floor` is the time in which a copy moves the row's bytes."""

    name: str
    ours: float
    peers: dict[str, float]
    floor: float
    error: float
    target: float | None = None
    inputs: int | None = None  # bytes that each call reads, to say whether a cache holds them
    failed_peers: dict[str, str] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        met = None if self.target is None else self.ours <= self.target
        return {
            **asdict(self),
            "of_copy": self.floor / self.ours,
            "speedups": {name: seconds / self.ours for name, seconds in self.peers.items()},
            "met": met,
            "cached": timing.cached(self.inputs),
        }

    def __str__(self) -> str:
        record = self.record()
        parts = [f"{self.name:<44} {self.ours * 1e6:9.1f} µs {record['of_copy']:5.0%} of copy"]
        parts.append(f"floor {self.floor * 1e6:.1f}")
        if self.target is not None:
            parts.append(f"target {self.target * 1e6:.1f} {verdict(record['met'])}")
        for name, speedup in record["speedups"].items():
            parts.append(f"{name} {self.peers[name] * 1e6:.1f} ({speedup:.2f}×)")
        parts += [f"{name} failed: {why}" for name, why in self.failed_peers.items()]
        return " | ".join(filter(None, [*parts, record["cached"]]))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def summary(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


# The longest time that meets the target, given the rest of the run.
Target = Callable[[Result], float | None]


def micros(limit: float, *, memory_bound: bool = True) -> Target:
    """An H100 time. If memory-bound, it is scaled to this GPU's copy bandwidth."""
    if not memory_bound:
        return lambda _: limit * 1e-6
    return lambda _: limit * 1e-6 * H100_COPY_BANDWIDTH / timing.gpu_copy_bandwidth()


def of_copy(fraction: float) -> Target:
    return lambda result: result.floor / fraction


def faster_than(peer: str, factor: float) -> Target:
    """`factor` times as fast as the best peer whose name starts with `peer`."""
    return lambda result: min(
        (t / factor for name, t in result.peers.items() if name.startswith(peer)), default=None
    )


@dataclass
class Row:
    name: str
    arguments: Callable[[], Sequence[Any]]
    ours: Callable[..., Any]
    # Ours must agree with the first of these. Each takes the same arguments.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    target: Target | None = None
    # The fewest bytes read and written. By default, all arguments and results.
    bytes: int | None = None
    donate: int | None = None  # an argument that the last result replaces
    tolerance: float = 2e-2  # for the relative L2 error, or for that of `error`
    wall_clock: bool = False  # on a GPU too
    # A result's error, from it and the arguments, where the first peer cannot say.
    error: Callable[..., Any] | None = None
    # Peers outside JAX. Each takes the arguments, and returns the call to time.
    foreign: Mapping[str, Callable[..., Callable[[], Any]]] = field(default_factory=dict)


@dataclass
class SelfTimedRow:
    """A row that is more than one compiled call, such as generation. `run` checks and times it."""

    name: str
    run: Callable[[], Any]  # a Result, or anything else with `record()` and a `str`
    target: Target | None = None


@jax.jit
def relative_error(actual: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.maximum(jnp.linalg.norm(b), 1e-30)

    return jnp.max(jnp.array(list(map(error, *map(jax.tree.leaves, (actual, expected))))))


def measure(row: Row | SelfTimedRow) -> Any:
    result = row.run() if isinstance(row, SelfTimedRow) else _measure_call(row)
    if row.target:
        result.target = row.target(result)
    return result


def _measure_call(row: Row) -> Result:
    args = row.arguments()
    clock = timing.wall_seconds if row.wall_clock else timing.seconds
    makers = {n: partial(timing.Repeated, peer, args, row.donate) for n, peer in row.peers.items()}
    makers |= {name: partial(make, *args) for name, make in row.foreign.items()}

    def checked(output: Any, expected: Any) -> float:
        error = float(row.error(output, *args) if row.error else relative_error(output, expected))
        if not error <= row.tolerance:
            raise AssertionError(f"the result is off by {error:.2g}")
        return error

    ours = timing.Repeated(row.ours, args, row.donate)
    output, peers, failed, error = ours(), {}, {}, 0.0
    size = size_of(args, output) if row.bytes is None else row.bytes
    if row.error:
        error = checked(output, None)
    elif row.peers:
        first = next(iter(row.peers))
        peers[first] = makers.pop(first)()
        error = checked(output, peers[first]())
    for name, make in makers.items():
        try:
            run = make()
            checked(jax.tree.map(_from_any_library, run()), output)
            peers[name] = run
        except Exception as failure:  # The other peers are optional.
            failed[name] = summary(failure)
    del output

    result = Result(row.name, clock(ours), {}, timing.copy_seconds(size), error)
    result.failed_peers = failed
    if timing.on_gpu() or row.wall_clock:  # Otherwise the caches were emptied.
        result.inputs = min(size, size_of(args))
    for name, run in peers.items():
        try:
            result.peers[name] = clock(run)
        except Exception as failure:
            failed[name] = summary(failure)
    return result


def _from_any_library(array: Any) -> jax.Array:
    return array if isinstance(array, jax.Array) else jnp.from_dlpack(array)
