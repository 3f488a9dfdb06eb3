"""The arithmetic that every reference uses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of sums. Unlike `promote_types`, it also works where promotion is strict."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(x: jax.Array) -> jax.Array:
    """To float32, or float64 if it already is."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """A cast whose rounding XLA may not skip, as it may between two plain casts."""
    if jnp.dtype(dtype).itemsize < 4:
        return jax.lax.optimization_barrier(x.astype(dtype))
    return x.astype(dtype)


def to_fp8(x: jax.Array, dtype: Any) -> jax.Array:
    """Clips first, since a plain cast turns a large value into NaN."""
    largest = float(jnp.finfo(dtype).max)
    if dtype == jnp.float8_e4m3fnuz:
        # Its NaN has the bits of −0, which XLA's older CPU code gives for a tiny negative value.
        x = jnp.where(jnp.abs(x) <= float(jnp.finfo(dtype).smallest_subnormal) / 2, 0, x)
    return round_to(jnp.clip(x, -largest, largest), dtype)


def gradients(function: Callable[..., Any], cotangents: Any, *primals: Any) -> tuple[Any, ...]:
    """The VJP of `function` at `primals`, of which any may be None. Nothing in it is rounded."""
    results, pull_back = jax.vjp(function, *jax.tree.map(widen, primals))
    return pull_back(jax.tree.map(lambda c, r: c.astype(r.dtype), cotangents, results))
