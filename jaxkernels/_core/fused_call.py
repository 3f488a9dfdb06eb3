"""Joins the consecutive FFI calls of a jaxpr into one, whose steps they become.

XLA starts a custom call only when the one before it has ended. Within one call, a kernel can start
early and fetch its weights while it waits, which hides much of the latency of a decode step.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxkernels._core.backends import TARGET_PREFIX
from jaxkernels._core.description import OPS

TARGET = TARGET_PREFIX + "fuse"
# XLA makes no CUDA graph of fewer commands than this, and counts a custom call as one.
_GRAPH_COMMANDS = 5


def join(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    return [_as_array(result) for result in evaluate(closed, arguments, _Joiner(closed.jaxpr))]


def evaluate(
    closed: Any, arguments: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Runs a jaxpr, with `apply` for each equation."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


@dataclasses.dataclass
class _Buffer:
    operand: Any = None
    result: jax.ShapeDtypeStruct | None = None
    busy_until: float = math.inf  # the last equation that reads it
    value: Any = None  # the result, once the call is made


class _FusedCall:
    """One custom call, to which steps are added until one of its results is needed."""

    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.options: dict[str, Any] = {}
        self.steps = 0
        self.closed = False

    def add(self, buffer: _Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def allocate(self, result: jax.ShapeDtypeStruct, now: int, busy_until: float) -> int:
        """Takes over a dead result of the same kind, so that memory does not grow with depth."""
        for number, buffer in enumerate(self.buffers):
            if buffer.result == result and buffer.busy_until < now:
                buffer.busy_until = busy_until
                return number
        return self.add(_Buffer(result=result, busy_until=busy_until))

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        operands = {n: b.operand for n, b in enumerate(self.buffers) if b.operand is not None}
        results = {n: b.result for n, b in enumerate(self.buffers) if b.result is not None}
        aliases = {list(operands).index(n): i for i, n in enumerate(results) if n in operands}
        zero = _zero_from_commands() if self.steps >= _GRAPH_COMMANDS else None
        distinct = {id(array): array for array in operands.values()}
        copies = {key: _copy_indices(array, zero) for key, array in distinct.items()}
        operands = {number: copies[id(array)] for number, array in operands.items()}
        if zero is not None:
            operands[len(self.buffers)] = zero
        values = jax.ffi.ffi_call(TARGET, list(results.values()), input_output_aliases=aliases)(
            *operands.values(),
            op="fuse",
            operands=" ".join(map(str, operands)),
            results=" ".join(map(str, results)),
            steps=np.int64(self.steps),
            **self.options,
        )
        for number, value in zip(results, values, strict=True):
            self.buffers[number].value = _copy_indices(value, zero)


def _copy_indices(array: Any, zero: jax.Array | None) -> Any:
    """XLA records a call's part of a graph again whenever one of its buffers moves. A program's ids
    and positions move at every step, whereas copies of them in its temporary memory stay put."""
    return array + zero if zero is not None and array.dtype == jnp.int32 else array


def _zero_from_commands() -> jax.Array:
    """Enough tiny kernels that they and a call that takes their result get a CUDA graph. Without
    one, the host would launch the call's kernels more slowly than the GPU runs them."""
    zero = jax.lax.optimization_barrier(jnp.int32(0))
    for _ in range(_GRAPH_COMMANDS - 1):
        zero = jax.lax.optimization_barrier(zero + zero)
    return zero


class _Pending(NamedTuple):
    """A step's result."""

    call: _FusedCall
    number: int
    shape: tuple[int, ...]


def _as_array(value: Any) -> Any:
    if not isinstance(value, _Pending):
        return value
    value.call.close()
    return value.call.buffers[value.number].value.reshape(value.shape)


def _can_be_step(equation: JaxprEqn) -> bool:
    """A step's shapes are written into the call, so they cannot be symbolic."""
    if not equation.params.get("target_name", "").startswith(TARGET_PREFIX):
        return False
    sizes = (size for v in (*equation.invars, *equation.outvars) for size in _shape(v))
    return not any(map(jax.export.is_symbolic_dim, sizes))


def _is_bookkeeping(arguments: Sequence[Any]) -> bool:
    """Whether a call takes only indices, and none from a step. XLA merges the repeats of those."""
    return all(not isinstance(a, _Pending) and a.dtype == jnp.int32 for a in arguments)


def _is_view(equation: JaxprEqn) -> bool:
    """Whether its result is its operand's bytes in the same order."""
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim":
        sizes = {math.prod(_shape(v)) for v in (equation.invars[0], equation.outvars[0])}
        axes = list(params["broadcast_dimensions"])
        return len(sizes) == 1 and axes == sorted(axes)
    return name in ("stop_gradient", "squeeze") or (name == "reshape" and not params["dimensions"])


def _last_reads(jaxpr: Any) -> dict[Any, float]:
    """For each variable, the last equation that reads it or a view of it."""
    last: dict[Any, float] = {v: math.inf for v in jaxpr.outvars if not isinstance(v, Literal)}
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        until = last.get(equation.outvars[0], index) if _is_view(equation) else index
        for variable in equation.invars:
            if not isinstance(variable, Literal):
                last[variable] = max(last.get(variable, index), until)
    return last


class _Joiner:
    """Applies the equations of a jaxpr in turn. Kernels wait in a call; the rest are bound."""

    def __init__(self, jaxpr: Any):
        self.last_reads = _last_reads(jaxpr)
        self.index = -1
        self.call = _FusedCall()

    def __call__(self, equation: JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        self.index += 1
        if _can_be_step(equation) and not _is_bookkeeping(arguments):
            return self._add_step(equation, arguments)
        if _is_view(equation) and isinstance(arguments[0], _Pending):
            return [arguments[0]._replace(shape=_shape(equation.outvars[0]))]
        return bind(equation, [_as_array(argument) for argument in arguments])

    def _add_step(self, equation: JaxprEqn, arguments: list[Any]) -> list[_Pending]:
        # JAX wraps array attributes, to make them hashable.
        options = {name: getattr(v, "val", v) for name, v in equation.params["attributes"]}
        in_place = {result: operand for operand, result in equation.params["input_output_aliases"]}
        read_early = OPS[options["op"]].read_early if options["op"] in OPS else ()
        for i, name in enumerate(options["operands"].split()):
            # These must be complete before the call, where XLA can also copy one that others read.
            if name in read_early or i in in_place.values():
                arguments[i] = _as_array(arguments[i])
        if self.call.closed:
            self.call = _FusedCall()
        call = self.call

        numbers = [
            argument.number
            if isinstance(argument, _Pending) and argument.call is call
            else call.add(_Buffer(operand=_as_array(argument)))
            for argument in arguments
        ]
        results = []
        for i, variable in enumerate(equation.outvars):
            result = jax.ShapeDtypeStruct(_shape(variable), variable.aval.dtype)  # type: ignore[attr-defined]
            if i in in_place:
                number = numbers[in_place[i]]
                call.buffers[number].result = result
            else:
                until = self.last_reads.get(variable, self.index)
                number = call.allocate(result, self.index, until)
            numbers.append(number)
            results.append(_Pending(call, number, result.shape))

        shapes = map(_shape, [*equation.invars, *equation.outvars])
        views = [(n, len(shape), *shape) for n, shape in zip(numbers, shapes, strict=True)]
        options["buffers"] = np.concatenate(views, dtype=np.int64)
        call.options |= {f"{call.steps}.{name}": value for name, value in options.items()}
        call.steps += 1
        return results


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape
