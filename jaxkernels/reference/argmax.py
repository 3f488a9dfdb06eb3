"""The place of the largest value in each row."""

import jax
import jax.numpy as jnp


def argmax(x: jax.Array) -> jax.Array:
    """On a GPU, `jnp.argmax` alone may give any of several NaNs."""
    first_nan, first_max = (jax.lax.argmax(v, x.ndim - 1, jnp.int32) for v in (jnp.isnan(x), x))
    return jnp.where(jnp.isnan(x).any(-1), first_nan, first_max)
