"""Writes to a paged cache."""

import jax
import jax.numpy as jnp

from jaxkernels.reference.precision import round_to, to_fp8, widen


def _scatter(
    cache: jax.Array, heads: jax.Array, slots: jax.Array, scale: jax.Array | None, layout: str
) -> jax.Array:
    if cache.dtype != heads.dtype:
        wide = widen(round_to(heads, heads.dtype))
        if scale is not None:  # The barrier keeps XLA from multiplying by a reciprocal.
            wide /= jax.lax.optimization_barrier(jnp.broadcast_to(scale[..., None], wide.shape))
        heads = to_fp8(wide, cache.dtype)
    page_size = cache.shape[{"heads_first": 2, "tokens_first": 1, "split": 3}[layout]]
    page, offset = jnp.divmod(slots, page_size)
    if layout == "heads_first":
        target, heads = cache.at[:, page, offset], jnp.moveaxis(heads, -2, 0)
    elif layout == "tokens_first":
        target = cache.at[page, offset]
    else:
        target = cache.at[page, :, :, offset]
        heads = heads.reshape(*slots.shape, *cache.shape[1:3], *cache.shape[4:])
    return target.set(heads, mode="drop", wrap_negative_indices=False)


def write_kv(
    k_cache: jax.Array,
    v_cache: jax.Array,
    k_scale: jax.Array | None,
    v_scale: jax.Array | None,
    k: jax.Array,
    v: jax.Array,
    slots: jax.Array,
    layout: str,
) -> tuple[jax.Array, jax.Array]:
    k_cache = _scatter(k_cache, k, slots, k_scale, layout)
    return k_cache, _scatter(v_cache, v, slots, v_scale, layout)


def write_latent(cache: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    target = cache.at[jnp.divmod(slots, cache.shape[1])]
    return target.set(rows, mode="drop", wrap_negative_indices=False)
