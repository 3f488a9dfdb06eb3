"""Checks a row's result, then times it beside its peers and a copy."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


# The longest time that meets the target, given the rest of the run.
Target = Callable[[Result], float]


def micros(limit: float, *, memory_bound: bool = True) -> Target:
    """An H100 time. If memory-bound, it is scaled to this GPU's copy bandwidth."""
    if not memory_bound:
        return lambda _: limit * 1e-6
    return lambda _: limit * 1e-6 * H100_COPY_BANDWIDTH / timing.gpu_copy_bandwidth()


def of_copy(fraction: float) -> Target:
    return lambda result: result.floor / fraction


def faster_than(peer: str, factor: float) -> Target:
    """`factor` times as fast as the best peer whose name starts with `peer`."""
    return lambda result: min(t for n, t in result.peers.items() if n.startswith(peer)) / factor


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
    tolerance: float | None = 2e-2  # relative L2; None where results may differ, as samples do
    wall_clock: bool = False  # on a GPU too


@dataclass
class SelfTimedRow:
    """A row that is more than one compiled call, such as generation. `run` checks and times it."""

    name: str
    run: Callable[[], Result]
    target: Target | None = None


@jax.jit
def _relative_error(actual: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.maximum(jnp.linalg.norm(b), 1e-30)

    return jnp.max(jnp.array(list(map(error, *map(jax.tree.leaves, (actual, expected))))))


def measure(row: Row | SelfTimedRow) -> Result:
    result = row.run() if isinstance(row, SelfTimedRow) else _measure_call(row)
    result.target = row.target(result) if row.target else None
    return result


def _measure_call(row: Row) -> Result:
    args = row.arguments()
    ours = timing.Repeated(row.ours, args, row.donate)
    peers = {name: timing.Repeated(peer, args, row.donate) for name, peer in row.peers.items()}
    output = ours()
    size = size_of(args, output) if row.bytes is None else row.bytes
    error = 0.0
    if peers and row.tolerance is not None:
        error = float(_relative_error(output, next(iter(peers.values()))()))
        if not error <= row.tolerance:
            raise AssertionError(f"{row.name}: relative error {error:.2g} against its first peer")
    del output

    clock = timing.wall_seconds if row.wall_clock else timing.seconds
    floor = timing.copy_seconds(size)
    return Result(row.name, clock(ours), {n: clock(run) for n, run in peers.items()}, floor, error)
