"""RMS normalisation over the last axis."""

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import round_to, widen


def rms_norm(
    x: jax.Array,
    weight: jax.Array | None,
    eps: float,
    weight_offset: float,
    residual: jax.Array | None = None,
    gate: jax.Array | None = None,
) -> jax.Array:
    wide = widen(x)
    y = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    if weight is not None:
        y *= jnp.expand_dims(weight.astype(y.dtype) + weight_offset, range(x.ndim - 1))
    if gate is not None:
        y *= jax.nn.silu(widen(gate))
    return (y if residual is None else y + widen(residual)).astype(x.dtype)


def add(x: jax.Array, residual: jax.Array) -> jax.Array:
    return round_to(widen(x) + widen(residual), x.dtype)


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array | None, eps: float, weight_offset: float
) -> tuple[jax.Array, jax.Array]:
    total = add(x, residual)
    return rms_norm(total, weight, eps, weight_offset), total
