"""Rows and their results. A row is compiled from shapes, and later checked and timed."""

import contextlib
import functools
import math
import os
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bench import timing

# Targets in microseconds were set on an H100 that copied this many bytes a second.
H100_COPY_BANDWIDTH = 2934e9
H100_READ_BANDWIDTH = 3060e9


class _Seeds:
    next = 0


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    """The barrier keeps XLA from compiling the generator into each use of the values."""
    _Seeds.next += 1
    values = jax.random.normal(jax.random.key(_Seeds.next), shape, dtype)
    return jax.lax.optimization_barrier(values)


def size_of(*trees: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


@dataclass
class Result:
    """Times are in seconds. After a comma, a peer's name says which form of it this is."""

    name: str
    ours: float
    peers: dict[str, float]
    bytes: int  # the fewest that must be read and written
    error: float | None  # None if there was no peer to check against
    baselines: dict[str, float] = field(default_factory=dict)  # other calls of ours
    failed_peers: dict[str, str] = field(default_factory=dict)
    inputs: int | None = None  # bytes that calls read back to back, which a cache might hold
    tokens: int | None = None  # that a model takes in that time
    temporaries: dict[str, float] = field(default_factory=dict)  # bytes
    floor: float = math.nan  # the time in which a copy moves `bytes`
    target: float | None = None
    goal: str | None = None  # the target in words, where it is not a plain time

    def judge(self, target: "Target | None") -> None:
        self.floor = timing.copy_seconds(self.bytes)
        if target:
            self.target, self.goal = target.seconds(self), target.goal

    def record(self) -> dict[str, Any]:
        others = self.peers | self.baselines
        record = asdict(self) | {
            "of_copy": self.floor / self.ours,
            "speedups": {name: seconds / self.ours for name, seconds in others.items()},
            "met": None if self.target is None else self.ours <= self.target,
            "cached": timing.cached(self.inputs),
        }
        return {key: value for key, value in record.items() if value not in (None, {})}

    def __str__(self) -> str:
        record = self.record()
        parts = [f"{self.name:<44} {self.ours * 1e6:9.1f} µs {record['of_copy']:5.0%} of copy"]
        if self.target is not None:
            parts.append(f"target {self.target * 1e6:.1f} {verdict(record['met'])}")
        for name, seconds in (self.peers | self.baselines).items():
            parts.append(f"{name} {seconds * 1e6:.1f} ({seconds / self.ours:.2f}×)")
        parts += [f"{name} failed: {why}" for name, why in self.failed_peers.items()]
        return " | ".join(filter(None, [*parts, record.get("cached")]))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def summary(error: Exception) -> str:
    """For a file of results, so without this machine's folders."""
    text = re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", f"{type(error).__name__}: {error}")
    return textwrap.shorten(text, 300)


class Target(NamedTuple):
    seconds: Callable[[Result], float | None]  # the longest time that meets it
    goal: str | None = None


def micros(limit: float, *, memory_bound: bool = True) -> Target:
    """An H100 time. If memory-bound, it is scaled to this GPU's copy bandwidth."""
    if not memory_bound:
        return Target(lambda _: limit * 1e-6)
    return Target(lambda _: limit * 1e-6 * H100_COPY_BANDWIDTH / timing.gpu_copy_bandwidth())


def on_h100(limit: float) -> Target:
    """An H100 time, of which only the part that reads the row's bytes is scaled to this GPU."""
    return Target(lambda result: limit * 1e-6 + result.floor - result.bytes / H100_READ_BANDWIDTH)


def of_copy(fraction: float) -> Target:
    return Target(lambda result: result.floor / fraction, f"{fraction:.0%} of copy")


def faster_than(other: str, factor: float) -> Target:
    """`factor` times as fast as the best peer or baseline whose name starts with `other`."""

    def seconds(result: Result) -> float | None:
        times = (result.peers | result.baselines).items()
        return min((t / factor for name, t in times if name.startswith(other)), default=None)

    if factor < 1:
        return Target(seconds, f"within {1 / factor:.3g}× of {other}")
    return Target(seconds, f"{factor:.3g}× {other}" if factor > 1 else f"level with {other}")


@dataclass
class Peers:
    """Runs a row's other contenders, so that one that fails costs only itself."""

    wanted: bool = True
    failed: dict[str, str] = field(default_factory=dict)
    announce: Callable[[str | None], None] = lambda name: None  # who runs next; None is ours

    def each(self, action: Callable[[Any], Any], peers: Mapping[str, Any]) -> dict[str, Any]:
        results = {}
        for name, peer in peers.items():
            if self.wanted and name not in self.failed:
                self.announce(name)
                try:
                    results[name] = action(peer)
                except Exception as failure:
                    self.failed[name] = summary(failure)
                self.announce(None)
        return results


@dataclass
class SelfTimedRow:
    """A row that is more than one compiled call, such as generation."""

    name: str
    # Compiles, in little memory, and returns the function that checks and times. That gives a
    # Result, or anything else with `record()` and a `str`.
    prepare: Callable[[Peers], Callable[[], Any]]
    target: Target | None = None
    # For a whole model, about how much of a GPU's memory it takes to time.
    gigabytes: float = 0


def unprepared(measure: Callable[..., Any], *args: Any, **options: Any) -> Callable[[Peers], Any]:
    """`SelfTimedRow.prepare` for a row that compiles as it goes."""
    return lambda _: functools.partial(measure, *args, **options)


@dataclass
class Row:
    name: str
    arguments: Callable[[], Sequence[Any]]  # traced, so that they are made on the device
    ours: Callable[..., Any]
    # Each takes the same arguments. Ours must agree with one of them.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    target: Target | None = None
    # The fewest bytes read and written. By default, all arguments and results.
    bytes: int | None = None
    donate: int | None = None  # an argument that the last result replaces
    tolerance: float = 2e-2  # for the relative L2 error, or for that of `error`
    # A result's error, from it and the arguments, in place of a comparison with the peers.
    error: Callable[..., Any] | None = None
    # Peers outside JAX. Each takes the arguments, and returns the call to time.
    foreign: Mapping[str, Callable[..., Callable[[], Any]]] = field(default_factory=dict)
    # Other calls of ours, with other results, to which the target refers.
    baselines: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)  # while it runs

    def prepare(self, peers: Peers) -> Callable[[], Result]:
        with _environment(self.environment):
            compiled = _CompiledRow(self, peers)

        def measure() -> Result:
            with _environment(self.environment):
                return compiled.measure()

        return measure


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this leaves alone the variables that XLA's threads may read."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@jax.jit
def relative_error(actual: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.maximum(jnp.linalg.norm(b), 1e-30)

    return jnp.max(jnp.array(list(map(error, *map(jax.tree.leaves, (actual, expected))))))


class _CompiledRow:
    def __init__(self, row: Row, peers: Peers):
        self.row, self.peers, self.checks = row, peers, {}
        _Seeds.next = 0  # A row's data does not depend on the rows before it.
        self.make = timing.compiled(row.arguments, [], tuned=False)
        self.shapes = _shapes(self.make.out_info)
        self.ours = timing.compiled(row.ours, self.shapes, row.donate)
        self.output = _shapes(self.ours.out_info)
        if row.error:
            self._check_for(self.output)
        self.programs = peers.each(self._compile, {**row.peers, **row.baselines})
        timing.attach_profiler()
        if timing.on_gpu() and size_of(self.shapes) < 2**29:
            # Some libraries compile on their first call. Large rows would hold too much memory.
            def call(program: jax.stages.Compiled) -> None:
                jax.block_until_ready(program(*self.make()))

            call(self.ours)
            peers.each(call, self.programs)

    def _compile(self, function: Callable[..., Any]) -> jax.stages.Compiled:
        program = timing.compiled(function, self.shapes, self.row.donate)
        self._check_for(program.out_info)
        return program

    def _check_for(self, output: Any) -> jax.stages.Compiled:
        """The program that gives the error of such an output."""
        leaves, structure = jax.tree.flatten(shapes := _shapes(output))
        if (key := (structure, *leaves)) not in self.checks:
            against = self.shapes if self.row.error else [self.output]
            check = self.row.error or relative_error
            self.checks[key] = timing.compiled(check, [shapes, *against], tuned=False)
        return self.checks[key]

    def measure(self) -> Result:
        row, peers = self.row, self.peers
        args = self.make()
        ours = timing.Repeated(self.ours, args, row.donate)
        output, errors = ours(), []

        def check(result: Any) -> None:
            result = jax.tree.map(_from_any_library, result)
            errors.append(
                float(self._check_for(result)(result, *(args if row.error else [output])))
            )
            if not errors[-1] <= row.tolerance:
                raise AssertionError(f"the result is off by {errors[-1]:.2g}")

        def start(name: str) -> Callable[[], Any]:
            if name in row.foreign:
                run = row.foreign[name](*args)
            else:
                run = timing.Repeated(self.programs[name], args, row.donate)
            if name not in row.baselines:
                check(run())
            return run

        if row.error:
            check(output)
        runs = peers.each(start, {name: name for name in (*self.programs, *row.foreign)})
        agreeing = [error for error in errors if error <= row.tolerance]
        if errors and not agreeing:
            raise AssertionError(f"the result is off by {errors[0]:.2g}, and no peer agrees")

        size = size_of(args, output) if row.bytes is None else row.bytes
        result = Result(row.name, timing.seconds(ours), {}, size, next(iter(agreeing), None))
        for name, seconds in peers.each(timing.seconds, runs).items():
            (result.baselines if name in row.baselines else result.peers)[name] = seconds
        return result


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _from_any_library(array: Any) -> jax.Array:
    array = array if isinstance(array, jax.Array) else jnp.from_dlpack(array)
    return jax.device_put(array, jax.devices()[0])
