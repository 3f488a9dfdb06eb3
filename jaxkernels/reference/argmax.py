"""The place of the largest value in each row."""

import jax
import jax.numpy as jnp


def argmax(x: jax.Array) -> jax.Array:
    return jax.lax.argmax(x, x.ndim - 1, jnp.int32)
