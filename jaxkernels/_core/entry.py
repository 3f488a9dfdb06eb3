"""The decorator that makes a function the public entry to an op."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from jaxkernels._core import integers
from jaxkernels._core.checks import Checker
from jaxkernels._core.invocation import usual_promotion

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = frozenset((bool, int, float, str, type(None)))


def _hashable(op: str, name: str, value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not isinstance(value, Tracer):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_hashable(op, name, item) for item in value)
    if isinstance(value, Tracer) or not isinstance(value, Hashable):
        raise TypeError(f"{op}: {name} must be a static Python value, got {value!r}")
    return value


def public(
    *, traced: Sequence[str] = (), static: Sequence[str] = (), labels: Sequence[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits an op inline, so that eager calls check and compile once for each signature.

    Keyword-only arguments are static unless in `traced`; the others are traced unless in `static`.
    `labels` are traced keywords that hold segment ids. The function runs under JAX's default rules
    of promotion.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        keywords = {name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        options = keywords.difference(traced, labels).union(static)
        op = function.__name__.removeprefix("_")  # A public function may have a private half.
        jitted = jax.jit(usual_promotion()(function), static_argnames=sorted(options), inline=True)

        prepare: dict[str, Callable[[Any], Any]] = dict.fromkeys(labels, integers.renumber_labels)
        prepare |= {name: functools.partial(_hashable, op, name) for name in options}

        def prepared(name: str, value: Any) -> Any:
            return prepare.get(name, integers.saturate_indices)(value)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            named = {name: prepared(name, value) for name, value in kwargs.items()}
            if "implementation" in named:
                Checker(op).implementation(named["implementation"])
            return jitted(*map(prepared, parameters, args), *args[len(parameters) :], **named)

        return wrapper

    return decorate
