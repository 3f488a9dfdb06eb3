"""Softmax over the last axis."""

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import widen


def softmax(x: jax.Array, visible: jax.Array | None, scale: float) -> jax.Array:
    """Each row sees its first `visible` columns, and is zero in the others."""
    if visible is None:
        return jax.nn.softmax(widen(x) * scale).astype(x.dtype)
    seen = jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) < visible[..., None]
    # A row that sees nothing takes the softmax of zeros, which keeps NaN out of its derivatives.
    hidden = jnp.where(visible[..., None] > 0, -jnp.inf, 0)
    y = jax.nn.softmax(jnp.where(seen, widen(x) * scale, hidden))
    return jnp.where(seen, y, 0).astype(x.dtype)
