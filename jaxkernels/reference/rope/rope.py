"""Rotary embeddings, with the norm and residual that may come first."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels.reference.precision import widen
from jaxkernels.reference.rms_norm import add, rms_norm


def _axis_of_pair(section: tuple[int, ...], interleaved: bool) -> np.ndarray:
    if not interleaved:
        return np.repeat(np.arange(3), section)
    turn, axis = np.divmod(np.arange(sum(section)), 3)
    return np.where(turn < np.array(section)[axis], axis, 0)


def _gather(table: jax.Array, positions: jax.Array) -> jax.Array:
    nan = complex(np.nan, np.nan) if jnp.iscomplexobj(table) else np.nan
    return table.at[positions].get(mode="fill", fill_value=nan, wrap_negative_indices=False)


def angles(
    positions: jax.Array,
    table: jax.Array,
    mrope_section: tuple[int, ...] | None = None,
    mrope_interleaved: bool = False,
    look_up: Callable[[jax.Array, jax.Array], jax.Array] = _gather,
) -> tuple[jax.Array, jax.Array]:
    """The cosine and sine of each pair, `[..., 1, R/2]`. They are NaN at a bad position."""
    rows, is_complex = look_up(table, positions[..., None]), jnp.iscomplexobj(table)
    cos, sin = (rows.real, rows.imag) if is_complex else jnp.split(widen(rows), 2, axis=-1)
    if mrope_section is None:
        return cos, sin
    axis = _axis_of_pair(mrope_section, mrope_interleaved)
    which = jnp.broadcast_to(axis.astype(np.int32), cos.shape[1:])
    return jax.lax.select_n(which, *cos), jax.lax.select_n(which, *sin)


def rotate(
    x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool, rotary_last: bool
) -> jax.Array:
    """Turns pairs `(a, b)` of a float32 `x` into `(a·cos − b·sin, b·cos + a·sin)`."""
    size = 2 * cos.shape[-1]
    start = x.shape[-1] - size if rotary_last else 0
    before, span, after = jnp.split(x, [start, start + size], axis=-1)
    pair_axis = -1 if interleaved else -2
    pairs = span.reshape(*x.shape[:-1], *((size // 2, 2) if interleaved else (2, size // 2)))
    a, b = jnp.unstack(pairs, axis=pair_axis)
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).astype(x.dtype)
    return jnp.concatenate([before, turned.reshape(span.shape), after], axis=-1)


def norm_rope(
    x: jax.Array,
    positions: jax.Array,
    table: jax.Array,
    weight: jax.Array | None = None,
    *,
    eps: float | None = None,
    weight_offset: float = 0.0,
    interleaved: bool,
    rotary_last: bool,
    inverse: bool = False,
    **mrope: Any,
) -> jax.Array:
    """Normalises each head of `x` unless `eps` is None, then rotates it."""
    wide = widen(x) if eps is None else rms_norm(widen(x), weight, eps, weight_offset)
    cos, sin = angles(positions, table, **mrope)
    return rotate(wide, cos, -sin if inverse else sin, interleaved, rotary_last).astype(x.dtype)


def apply_rotary(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    size = cos.shape[-1]
    a, b, rest = jnp.split(widen(x), [size // 2, size], axis=-1)
    cos, sin = widen(cos)[..., None, :], widen(sin)[..., None, :]
    turned = jnp.concatenate([a, b], -1) * cos + jnp.concatenate([-b, a], -1) * sin
    return jnp.concatenate([turned, rest], axis=-1).astype(x.dtype)


def transform_heads(
    x: jax.Array | None,
    weight: jax.Array | None,
    residual: jax.Array | None,
    cos: jax.Array | None = None,
    sin: jax.Array | None = None,
    **rope: Any,
) -> tuple[jax.Array | None, jax.Array | None]:
    """What any op of the family does to q or to k: the result, and the residual sum."""
    if x is None:
        return None, None
    if cos is not None and sin is not None:
        return apply_rotary(x, cos, sin), None
    total = None if residual is None else add(x, residual)
    return norm_rope(x if total is None else total, weight=weight, **rope), total


def split_qkv(qkv: jax.Array, heads: int, kv_heads: int, head_dim: int) -> list[jax.Array]:
    """The last axis is packings of `heads` query heads, then `kv_heads` keys and as many values."""
    *tokens, width = qkv.shape
    packed = heads + 2 * kv_heads
    shards = width // (packed * head_dim)
    parts = jnp.split(
        qkv.reshape(*tokens, shards, packed, head_dim), [heads, heads + kv_heads], axis=-2
    )
    return [part.reshape(*tokens, shards * part.shape[-2], head_dim) for part in parts]


def rope_qkv(
    qkv: jax.Array,
    q_weight: jax.Array | None,
    k_weight: jax.Array | None,
    heads: int,
    kv_heads: int,
    head_dim: int,
    **rope: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = split_qkv(qkv, heads, kv_heads, head_dim)
    return norm_rope(q, weight=q_weight, **rope), norm_rope(k, weight=k_weight, **rope), v
