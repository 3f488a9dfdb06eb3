"""Causal self-attention, with or without a paged cache."""

from typing import Any, NamedTuple

import jax

import jaxkernels as jk
from jaxkernels._core import Implementation
from jaxkernels.blocks._projection import Projection, pack, project, unpack
from jaxkernels.blocks._stream import Branch, Hidden, branch_by_weights, same_kind
from jaxkernels.reference.precision import widen


class AttentionWeights(NamedTuple):
    """The packed QKV projection, the output projection, and any weights of Q's and K's norms."""

    qkv: Projection
    out: Projection
    qk_norm: tuple[jax.Array, jax.Array] | None = None


class Pages(NamedTuple):
    """Where a step's tokens go in the cache, and what they see: see `paged_attention`."""

    slots: jax.Array
    block_tables: jax.Array
    context_lens: jax.Array
    query_starts: jax.Array | None = None


def self_attention(
    x: jax.Array | Branch,
    weights: AttentionWeights,
    positions: jax.Array,
    table: jax.Array,
    *,
    num_heads: int,
    num_kv_heads: int,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    shards: int = 1,
    segment_ids: jax.Array | None = None,
    cache: jk.KVCache | None = None,
    pages: Pages | None = None,
    implementation: Implementation = None,
    sinks: jax.Array | None = None,
    output_gate: bool = False,
    **rope_options: Any,
) -> tuple[Any, jk.KVCache | None]:
    """Packed QKV, RoPE, causal attention and the output projection. Returns `(y, cache)`.

    With no cache, `x` is `[..., T, width]` and the result is differentiable. With `cache` and
    `pages`, `x` is `[T, width]`, and its keys and values are stored before they are attended to.

    `sinks` is as in `attention`. With `output_gate`, each query head's rows are followed by as many
    for a gate, whose sigmoid multiplies that head's result.
    `rope_options` go to `rope_qkv`. Among them, `weight_offset` is that of Q's and K's norms.
    """
    if (cache is None) != (pages is None):
        raise ValueError("self_attention: expected both cache and pages, or neither; got one")
    if pages is not None and segment_ids is not None:
        raise ValueError("self_attention: segment_ids cannot be combined with pages")
    if weights.qk_norm is None and rope_options.get("weight_offset"):
        raise ValueError(
            "self_attention: weight_offset is for Q's and K's norms, and weights.qk_norm is None; "
            "to offset the norm of attention_block itself, pass norm_offset"
        )
    rotation: dict[str, Any] = dict(
        num_heads=num_heads,
        qk_norm=weights.qk_norm,
        eps=eps,
        shards=shards,
        implementation=implementation,
        **rope_options,
    )
    scores: dict[str, Any] = dict(
        scale=scale, window=window, softcap=softcap, sinks=sinks, implementation=implementation
    )

    branch = x if isinstance(x, Branch) else Branch(x)
    qkv = project(
        branch.x, weights.qkv, norm=branch.norm, shards=shards, implementation=implementation
    )
    if output_gate:
        qkv, gates = _without_gates(qkv, num_heads, num_kv_heads, shards)
    if cache is None or pages is None:
        q, k, v = jk.rope_qkv(qkv, positions, table, num_kv_heads=num_kv_heads, **rotation)
        heads = jk.attention(q, k, v, segment_ids=segment_ids, **scores)
    else:
        q, cache = jk.rope_qkv_to_cache(qkv, positions, table, cache, pages.slots, **rotation)
        heads = jk.paged_attention(
            q,
            cache,
            pages.block_tables,
            pages.context_lens,
            query_starts=pages.query_starts,
            **scores,
        )
    if output_gate:
        heads = (widen(heads) * jax.nn.sigmoid(widen(gates))).astype(heads.dtype)
    y = project(
        heads.reshape(*qkv.shape[:-1], num_heads * q.shape[-1]),
        weights.out,
        post_norm=branch.post_norm,
        residual=branch.residual,
        implementation=implementation,
    )
    return y, cache


def _without_gates(
    qkv: jax.Array, num_heads: int, num_kv_heads: int, shards: int
) -> tuple[jax.Array, jax.Array]:
    tokens, dim = qkv.shape[:-1], qkv.shape[-1] // (2 * (num_heads + num_kv_heads))
    both, k, v = unpack(qkv, [2 * num_heads * dim, *[num_kv_heads * dim] * 2], shards)
    both = both.reshape(*tokens, num_heads, 2 * dim)
    return pack([both[..., :dim].reshape(*tokens, num_heads * dim), k, v], shards), both[..., dim:]


def attention_block(
    x: Hidden,
    norm: jax.Array | None,
    weights: AttentionWeights,
    positions: jax.Array,
    table: jax.Array,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
    norm_offset: float = 0.0,
    post_norm: jax.Array | None = None,
    **options: Any,
) -> tuple[Hidden, jk.KVCache | None]:
    """`x + self_attention(rms_norm(x, norm))` and the cache. `options` go to `self_attention`.

    `post_norm` is the weight of a second norm, just before the addition. `norm_offset` is added to
    the weights `norm` and `post_norm`, and the option `weight_offset` to those of Q's and K's
    norms. Gemma 3 has 1 for both.
    """
    branch = branch_by_weights(x, norm, post_norm, eps, norm_offset, implementation)
    stream, cache = self_attention(
        branch, weights, positions, table, eps=eps, implementation=implementation, **options
    )
    return same_kind(x, stream), cache
