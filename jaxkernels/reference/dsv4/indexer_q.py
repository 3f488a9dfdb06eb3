"""DeepSeek-V4's indexer query."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import to_fp8, widen
from jaxkernels.reference.rope.rope import norm_rope

WIDTH = 128


def hadamard(x: jax.Array) -> jax.Array:
    """The orthonormal Sylvester transform of the last axis, one bit of the index at a time."""
    *rest, width = x.shape
    for _ in range(width.bit_length() - 1):
        a, b = jnp.unstack(x.reshape(*rest, width // 2, 2), axis=-1)
        x = jnp.concatenate([a + b, a - b], axis=-1)
    return x * width**-0.5


def indexer_q(
    q: jax.Array, weights: jax.Array, weight_scale: float, **rotation: Any
) -> tuple[jax.Array, jax.Array]:
    y = hadamard(norm_rope(widen(q), **rotation))
    scale = jnp.maximum(jnp.abs(y).max(axis=-1), 1e-4) / 448
    q_fp8 = to_fp8(jax.lax.stop_gradient(y / scale[..., None]), jnp.float8_e4m3fn)
    return q_fp8, (widen(weights) * weight_scale * scale).astype(jnp.float32)
