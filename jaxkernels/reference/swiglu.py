"""The gated activations: SwiGLU, with its options, and GeGLU."""

import math

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import widen

# (alpha, cubic, limit, up_offset). With g = min(gate, limit), an activation is
#   g · sigmoid(g · (alpha + cubic · g²)) · (clip(up, ±limit) + up_offset).
Coefficients = tuple[float, ...]


def activate(gate: jax.Array, up: jax.Array, activation: Coefficients) -> jax.Array:
    alpha, cubic, limit, up_offset = activation
    g, u = widen(gate), widen(up)
    if limit < math.inf:  # Unlike with `clip`, a value at the limit keeps its whole gradient.
        g = jnp.where(g > limit, limit, g)
        u = jnp.where(u > limit, limit, jnp.where(u < -limit, -limit, u))
    # The sigmoid is 0 or 1 long before this bound, which keeps 0 from meeting an infinity.
    slope = alpha + cubic * jnp.clip(g, -100, 100) ** 2 if cubic else alpha
    return (g * jax.nn.sigmoid(g * slope) * (u + up_offset)).astype(gate.dtype)


def swiglu(
    x: jax.Array, up: jax.Array | None, gate: str, width: int, activation: Coefficients
) -> jax.Array:
    """Without `up`, the last axis of `x` is packings of two halves, each `width` wide."""
    if up is not None:
        return activate(x, up, activation)
    *tokens, packed = x.shape
    first, second = jnp.unstack(x.reshape(*tokens, packed // (2 * width), 2, width), axis=-2)
    halves = (first, second) if gate == "first" else (second, first)
    return activate(*halves, activation).reshape(*tokens, packed // 2)
