"""Causal self-attention, with or without a paged cache."""

from typing import Any, NamedTuple

import jax

import jaxkernels as jk
from jaxkernels._core import Implementation
from jaxkernels.blocks._projection import Projection, pack, project, unpack
from jaxkernels.blocks._stream import Branch, Hidden, branch_by_weights, same_kind
from jaxkernels.reference.precision import widen


class AttentionWeights(NamedTuple):
    """The weights of `self_attention`.

    Args:
      qkv: a projection of `[(H + 2G)·D, W]`: the queries' rows, then the keys', then the values'.
      out: a projection of `[W, H·D]`.
      qk_norm: two weights of `[D]`, if each head of the queries and keys has an RMS norm.

    >>> from jaxkernels import blocks
    >>> q, k, v = jnp.ones((2 * 8, 16)), jnp.ones((8, 16)), jnp.ones((8, 16))
    >>> weights = blocks.AttentionWeights(qkv=jnp.concatenate([q, k, v]), out=jnp.ones((16, 16)))
    >>> weights.qkv.shape
    (32, 16)
    """

    qkv: Projection
    out: Projection
    qk_norm: tuple[jax.Array, jax.Array] | None = None


class Pages(NamedTuple):
    """For one step of inference: where its `T` tokens go in the cache, and what they attend to.

    The tokens of the step's `S` sequences are laid end to end. All four arrays hold integers.

    Args:
      slots: `[T]`, each token's place: `page · page_size + offset`, or −1 not to store it.
      block_tables: `[S, max_pages]`, each sequence's pages in order.
      context_lens: `[S]`, each sequence's length, with the tokens of this step.
      query_starts: `[S + 1]`, where each sequence's tokens begin, and where the last one's end.
        `None` means one token for each sequence.

    Here pages hold four tokens, and a sequence on pages 2 and 0 gets its fourth and fifth:

    >>> from jaxkernels import blocks
    >>> pages = blocks.Pages(
    ...     slots=jnp.array([2 * 4 + 3, 0 * 4 + 0]),
    ...     block_tables=jnp.array([[2, 0]]),
    ...     context_lens=jnp.array([5]),
    ...     query_starts=jnp.array([0, 2]),
    ... )
    """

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
    """Projects `x` to queries, keys and values, applies RoPE, attends causally, and projects back.

    `scale`, `window`, `softcap`, `segment_ids` and `sinks` are as in `attention`.

    Args:
      x: `[..., T, W]`, or `[T, W]` with a cache.
      positions: each token's position, `[..., T]`.
      table: from `rope_table`.
      eps: of the norms of the queries and keys.
      shards: for tensor parallelism. The rows of `weights.qkv` are this many equal parts, each with
        its own queries, keys and values.
      cache: a `KVCache`, for inference. The new keys and values are stored in it, and then it is
        attended to. Without one, the result is differentiable.
      pages: goes with `cache`.
      output_gate: each query head's rows in `weights.qkv` are followed by as many for a gate, whose
        sigmoid multiplies that head's result.
      rope_options: go to `rope_qkv`. Among them, `weight_offset` is added to `weights.qk_norm`.

    Returns:
      `(y, cache)`: an array like `x`, and the new cache or `None`.

    >>> from jaxkernels import blocks
    >>> weights = blocks.AttentionWeights(qkv=jnp.ones((32, 16)), out=jnp.ones((16, 16)))
    >>> x, positions, table = jnp.ones((5, 16)), jnp.arange(5), jk.rope_table(8, 64)
    >>> y, _ = blocks.self_attention(x, weights, positions, table, num_heads=2, num_kv_heads=1)
    >>> y.shape
    (5, 16)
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
    """Packed Q, K and V as `rope_qkv` takes them, and the gates, `[..., H, D]`."""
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
    """The first half of a decoder layer: `x + self_attention(rms_norm(x, norm))`.

    Args:
      x: `[..., T, W]`, or a `Stream` of that shape.
      norm: the norm's weight, `[W]`, or `None` for a norm that has none.
      norm_offset: is added to the weights `norm` and `post_norm`. The norms of the queries and keys
        have their own option, `weight_offset`. Gemma 3 has 1 for both.
      post_norm: the weight of a second norm, just before the addition.
      options: go to `self_attention`, which needs `num_heads` and `num_kv_heads`.

    Returns:
      `(y, cache)`: an array or a `Stream`, as `x` is, and the new cache or `None`.

    >>> from jaxkernels import blocks
    >>> weights = blocks.AttentionWeights(qkv=jnp.ones((32, 16)), out=jnp.ones((16, 16)))
    >>> x, norm, table = jnp.ones((5, 16)), jnp.ones(16), jk.rope_table(8, 64)
    >>> y, _ = blocks.attention_block(
    ...     x, norm, weights, jnp.arange(5), table, num_heads=2, num_kv_heads=1
    ... )
    >>> y.shape
    (5, 16)
    """
    branch = branch_by_weights(x, norm, post_norm, eps, norm_offset, implementation)
    stream, cache = self_attention(
        branch, weights, positions, table, eps=eps, implementation=implementation, **options
    )
    return same_kind(x, stream), cache
