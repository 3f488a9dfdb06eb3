"""The place of the largest value in each row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.reference import argmax as reference


def _scratch(backend: str, x: Shaped) -> Any:
    """The best value and its place in each piece of a wide row."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    shortest, enough = (65536, 64) if backend == "cpu" else (1024, 4096)
    pieces = min(width // shortest, enough // rows, CONSTANTS["argmax_max_pieces"])
    if pieces < 2 or width <= 16384:  # Then a second launch costs more than it saves.
        return {}
    shape = (rows, pieces, CONSTANTS["argmax_rank_words"])
    return {"partials": jax.ShapeDtypeStruct(shape, jnp.uint32)}


_ARGMAX = Op(
    "argmax",
    operands={"x": "... _"},
    results={"ids": "..."},
    shapes=lambda x: {"ids": like(x, shape=x.shape[:-1], dtype=jnp.int32)},
    reference=reference.argmax,
    scratch=_scratch,
)


def choices(check: Checker, name: str, value: ArrayLike) -> jax.Array:
    """Rows from which an op picks an int32 id. A loss may use the id, as a constant."""
    rows = check.floats(name, value, min_rank=1)
    check.that(0 < rows.shape[-1] < 2**31, name, "have 1 to 2³¹ − 1 columns", f"shape {rows.shape}")
    return jax.lax.stop_gradient(rows)


@public()
def argmax(x: ArrayLike, *, implementation: Implementation = None) -> jax.Array:
    """The index of the largest value in each row, from `[..., V]` to int32 `[...]`.

    As in `jnp.argmax`, it is that of the first NaN, or else of the first of the maxima.

    >>> print(jk.argmax(jnp.array([[1.0, 5.0, 5.0], [7.0, 2.0, 3.0]])))
    [1 0]
    """
    return _ARGMAX(x=choices(Checker("argmax"), "x", x), implementation=implementation)
