"""Joins consecutive kernels of a function into one custom call.

XLA starts a custom call only when the one before it has ended. Within one call, a kernel can start
early and fetch its weights while it waits, which hides much of the latency of a decode step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, primitives

from jaxkernels._core import lowering
from jaxkernels._core.backends import TARGET_PREFIX
from jaxkernels._core.invocation import OPS, Invocation

T = TypeVar("T")


def in_sequence(function: Callable[[], T], platform: str) -> T:
    """`function()`, inside a program that is compiled for one device of `platform`.

    The result has no derivative and no batching rule.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    lowered = jax.make_jaxpr(lambda: _evaluate(traced, [], functools.partial(_lower, platform)))()
    results = _evaluate(lowered, [], _Joiner(lowered.jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_as_array, results))


def _evaluate(
    closed: Any, arguments: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _bind(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _lower(platform: str, equation: JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
    """Replaces an op by what it lowers to: FFI calls, XLA's operations, or other ops."""
    call = equation.params.get("call")
    if equation.primitive is primitives.jit_p:
        inner = equation.params["jaxpr"]
    elif isinstance(call, Invocation) and (native := lowering.native(call, platform)):
        inner = jax.make_jaxpr(native)(*arguments)
    else:
        return _bind(equation, arguments)
    return _evaluate(inner, arguments, functools.partial(_lower, platform))


@dataclasses.dataclass
class _Buffer:
    operand: Any = None
    result: jax.ShapeDtypeStruct | None = None
    busy_until: float = math.inf  # the last equation that reads it
    value: Any = None  # the result, once the call is made


class _Sequence:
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
        values = jax.ffi.ffi_call(
            TARGET_PREFIX + "sequence", list(results.values()), input_output_aliases=aliases
        )(
            *operands.values(),
            op="sequence",
            operands=" ".join(map(str, operands)),
            results=" ".join(map(str, results)),
            steps=np.int64(self.steps),
            **self.options,
        )
        for number, value in zip(results, values, strict=True):
            self.buffers[number].value = value


class _Pending(NamedTuple):
    """A step's result."""

    sequence: _Sequence
    number: int
    shape: tuple[int, ...]


def _as_array(value: Any) -> Any:
    if not isinstance(value, _Pending):
        return value
    value.sequence.close()
    return value.sequence.buffers[value.number].value.reshape(value.shape)


def _is_view(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name == "stop_gradient" or (name == "reshape" and equation.params["dimensions"] is None)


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
    """Applies the equations of a jaxpr in turn. Kernels wait in a sequence; the rest are bound."""

    def __init__(self, jaxpr: Any):
        self.last_reads = _last_reads(jaxpr)
        self.index = -1
        self.sequence = _Sequence()

    def __call__(self, equation: JaxprEqn, arguments: list[Any]) -> Sequence[Any]:
        self.index += 1
        if equation.params.get("target_name", "").startswith(TARGET_PREFIX):
            return self._add_step(equation, arguments)
        if _is_view(equation) and isinstance(arguments[0], _Pending):
            return [arguments[0]._replace(shape=_shape(equation.outvars[0]))]
        return _bind(equation, [_as_array(argument) for argument in arguments])

    def _add_step(self, equation: JaxprEqn, arguments: list[Any]) -> list[_Pending]:
        # JAX wraps array attributes, to make them hashable.
        options = {name: getattr(v, "val", v) for name, v in equation.params["attributes"]}
        in_place = {result: operand for operand, result in equation.params["input_output_aliases"]}
        read_early = OPS[options["op"]].read_early
        for i, name in enumerate(options["operands"].split()):
            # These must be complete before the call, where XLA can also copy one that others read.
            if name in read_early or i in in_place.values():
                arguments[i] = _as_array(arguments[i])
        if self.sequence.closed:
            self.sequence = _Sequence()
        sequence = self.sequence

        numbers = [
            argument.number
            if isinstance(argument, _Pending) and argument.sequence is sequence
            else sequence.add(_Buffer(operand=_as_array(argument)))
            for argument in arguments
        ]
        results = []
        for i, variable in enumerate(equation.outvars):
            result = jax.ShapeDtypeStruct(_shape(variable), variable.aval.dtype)  # type: ignore[attr-defined]
            if i in in_place:
                number = numbers[in_place[i]]
                sequence.buffers[number].result = result
            else:
                until = self.last_reads.get(variable, self.index)
                number = sequence.allocate(result, self.index, until)
            numbers.append(number)
            results.append(_Pending(sequence, number, result.shape))

        shapes = map(_shape, [*equation.invars, *equation.outvars])
        views = [(n, len(shape), *shape) for n, shape in zip(numbers, shapes, strict=True)]
        options["buffers"] = np.concatenate(views, dtype=np.int64)
        sequence.options |= {f"{sequence.steps}.{name}": value for name, value in options.items()}
        sequence.steps += 1
        return results


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape
