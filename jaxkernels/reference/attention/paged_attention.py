"""Attention over a paged cache, by gathering each query's keys."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkernels.reference.attention.attention import (
    HIGHEST,
    cap_scores,
    masked_softmax,
    visible_keys,
)
from jaxkernels.reference.precision import wide_dtype

# Prefill gathers a whole table row for each query, so it takes this many queries at a time.
_QUERIES_AT_ONCE = 16


def _gather(stored: Array, table: Array, layout: str) -> Array:
    """One sequence's keys or values as `[position, G, D]`, with NaN on a bad page."""
    axis = 1 if layout == "heads_first" else 0
    if stored.shape[axis] == 0:
        stored = jnp.zeros((*stored.shape[:axis], 1, *stored.shape[axis + 1 :]), stored.dtype)
        table = jnp.full_like(table, -1)
    index = (slice(None),) * axis + (table,)
    pages = stored.at[index].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    if layout == "heads_first":
        pages = jnp.moveaxis(pages, 0, 2)
    elif layout == "split":
        pages = jax.lax.collapse(jnp.moveaxis(pages, 3, 1), 3)
    return jax.lax.collapse(pages, 0, 2)


def _attend(
    q: Array,
    table: Array,
    length: Array,
    position: Array,
    *,
    k_cache: Array,
    v_cache: Array,
    k_scale: Array | None,
    v_scale: Array | None,
    layout: str,
    scale: float,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Array | None,
    sinks: Array | None,
) -> tuple[Array, Array]:
    """One token, `[H, D]`, at `position` in a sequence."""
    wide = wide_dtype(q.dtype)

    def read(stored: Array, factor: Array | None) -> Array:
        values = _gather(stored, table, layout).astype(wide)
        return values if factor is None else values * factor.reshape(-1, 1)

    k, v = read(k_cache, k_scale), read(v_cache, v_scale)
    capacity, num_kv_heads, head_dim = k.shape
    keys = jnp.arange(capacity)
    visible = visible_keys(position, keys, window)

    grouped = q.astype(wide).reshape(num_kv_heads, -1, head_dim)
    scores = jnp.einsum("grd,kgd->grk", grouped, k, precision=HIGHEST)
    scores = cap_scores(scale * scores, softcap).reshape(len(q), capacity)
    if alibi_slopes is not None:
        scores += alibi_slopes.astype(wide)[:, None] * (keys - position)
    weights, lse = masked_softmax(scores, visible, sinks)

    weights = weights.reshape(*grouped.shape[:2], capacity)
    v = jnp.where(visible[:, None, None], v, 0)  # A weight of 0 would not hide a NaN.
    out = jnp.einsum("grk,kgd->grd", weights, v, precision=HIGHEST).reshape(len(q), v.shape[-1])
    bad = (length < 0) | (length > capacity)
    return (
        jnp.where(bad, jnp.nan, out).astype(q.dtype),
        jnp.where(bad, jnp.nan, lse).astype(jnp.float32),
    )


def paged_attention(
    q: Array, block_tables: Array, context_lens: Array, query_starts: Array | None, **shared: Any
) -> tuple[Array, Array]:
    """Leading axes, which `vmap` adds, hold separate batches that share the cache."""
    if q.ndim > 3:
        one_batch: Any = partial(paged_attention, **shared)
        return jax.vmap(one_batch)(q, block_tables, context_lens, query_starts)
    attend: Any = partial(_attend, **shared)
    if query_starts is None:
        return jax.vmap(attend)(q, block_tables, context_lens, context_lens - 1)

    # Padding belongs to one more sequence, which is empty.
    tables, lengths = jnp.pad(block_tables, ((0, 1), (0, 0))), jnp.pad(context_lens, (0, 1))
    ends = jnp.append(query_starts[1:], len(q))
    malformed = (query_starts[0] != 0) | jnp.any(ends < query_starts)
    lengths = jnp.where(malformed, -1, lengths)

    def attend_row(row_and_query: tuple[Array, Array]) -> tuple[Array, Array]:
        row, query = row_and_query
        s = jnp.sum(query_starts[1:] <= row)
        return attend(query, tables[s], lengths[s], lengths[s] - (ends[s] - row))

    rows = (jnp.arange(len(q)), q)
    if len(q) <= _QUERIES_AT_ONCE:
        return jax.vmap(attend_row)(rows)
    return jax.lax.map(attend_row, rows, batch_size=_QUERIES_AT_ONCE)


def latent_attention(cache: Array, value_dim: int, **arguments: Any) -> tuple[Array, Array]:
    rows = cache[:, :, None]
    stored: Any = dict(k_cache=rows, v_cache=rows[..., :value_dim], k_scale=None, v_scale=None)
    return paged_attention(**arguments, **stored, layout="tokens_first")
