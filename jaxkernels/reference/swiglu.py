"""The gated SiLU activation."""

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import widen


def swiglu(x: jax.Array, up: jax.Array | None, gate: str, width: int) -> jax.Array:
    """Without `up`, the last axis of `x` is packings of two halves, each `width` wide."""
    if up is not None:
        return (jax.nn.silu(widen(x)) * widen(up)).astype(x.dtype)
    *tokens, packed = x.shape
    first, second = jnp.unstack(x.reshape(*tokens, packed // (2 * width), 2, width), axis=-2)
    halves = (first, second) if gate == "first" else (second, first)
    return swiglu(*halves, gate, width).reshape(*tokens, packed // 2)
