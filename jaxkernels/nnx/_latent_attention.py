"""Latent attention, which caches one short row for each token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation
from jaxkernels._flax import as_labels, default_positions
from jaxkernels.arrays.kv_cache import FP8_DTYPES
from jaxkernels.blocks._stream import Branch
from jaxkernels.nnx._layers import (
    Linear,
    RMSNorm,
    RotaryEmbedding,
    as_branch,
    as_norm,
    as_projection,
    default_kernel_init,
    keeps_call,
)
from jaxkernels.nnx._variables import PagedCache


class LatentAttention(nnx.Module):
    """DeepSeek's multi-head latent attention (MLA), for training and for inference.

    The keys and values of all heads are projected from one short vector for each token, the latent.
    So the cache holds only `kv_rank + rotary_dim` numbers a token.

    Args:
      kv_rank: the latent's size.
      q_rank: if given, the queries are projected from a vector of this size too.
      plain_dim: the elements of a query or a key that RoPE leaves alone.
      rotary_dim: the elements after those, which it rotates. In a key, all heads share them.
      value_dim: the size of each head's values.
      scale: of the scores; `1 / √(plain_dim + rotary_dim)` by default.
      epsilon: of the RMS norms of the two short vectors.
      use_bias: give a bias to the projections that make those vectors, and to the last one.
      shard_axis: splits the heads. Each device has the whole cache.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> sizes = dict(kv_rank=16, plain_dim=8, rotary_dim=8, value_dim=8)
    >>> layer = jkn.LatentAttention(16, num_heads=2, **sizes, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((5, 16)), jkn.RotaryEmbedding(8, max_positions=64)).shape
    (5, 16)
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        *,
        kv_rank: int = 512,
        q_rank: int | None = None,
        plain_dim: int = 128,
        rotary_dim: int = 64,
        value_dim: int = 128,
        scale: float | None = None,
        epsilon: float = 1e-6,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        check = Checker("LatentAttention")
        self.num_heads = check.integer("num_heads", num_heads)
        self.kv_rank = check.integer("kv_rank", kv_rank)
        self.plain_dim = check.integer("plain_dim", plain_dim)
        self.rotary_dim = check.integer("rotary_dim", rotary_dim)
        self.value_dim = check.integer("value_dim", value_dim)
        divides = num_heads % check.integer("shards", shards) == 0
        check.that(divides, "shards", f"divide num_heads, {num_heads}", shards)
        self.scale = (plain_dim + rotary_dim) ** -0.5 if scale is None else scale
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.implementation = implementation

        common: dict[str, Any] = dict(
            dtype=dtype, param_dtype=param_dtype, implementation=implementation, rngs=rngs
        )
        linear: Any = functools.partial(
            Linear, kernel_init=kernel_init, bias_init=bias_init, **common
        )
        to_heads = functools.partial(linear, sharding=(None, shard_axis))
        queries = num_heads * (plain_dim + rotary_dim)
        self.q_direct: Any = nnx.data(to_heads(features, queries) if q_rank is None else None)
        if q_rank is not None:
            self.q_down = linear(features, check.integer("q_rank", q_rank), use_bias=use_bias)
            self.q_norm = RMSNorm(q_rank, epsilon=epsilon, **common)
            self.q_up = to_heads(q_rank, queries)
        self.kv_down = linear(features, kv_rank + rotary_dim, use_bias=use_bias)
        self.kv_norm = RMSNorm(kv_rank, epsilon=epsilon, **common)
        self.kv_up = to_heads(kv_rank, num_heads * (plain_dim + value_dim))
        self.out = linear(
            num_heads * value_dim, features, use_bias=use_bias, sharding=(shard_axis, None)
        )
        self.cache: PagedCache | None = nnx.data(None)

    def init_cache(self, num_pages: int, page_size: int, dtype: Dtype | None = None) -> None:
        """Gives the layer an empty `cache`, with room for `num_pages · page_size` tokens.

        `dtype` is that of the activations by default. It cannot be FP8.
        """
        dtype = jnp.dtype(dtype or self.dtype or self.param_dtype)
        Checker("LatentAttention").that(dtype not in FP8_DTYPES, "the cache", "not be FP8", dtype)
        width = self.kv_rank + self.rotary_dim
        rows = jk.LatentCache.zeros(num_pages, page_size, width, dtype, value_dim=self.kv_rank)
        self.cache = PagedCache(rows)

    def __call__(
        self,
        x: jax.Array | Branch,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
    ) -> Any:
        """From `[..., T, features]` to the same shape, with the arguments of `Attention`.

        `rope` must have the layer's `rotary_dim`.
        """
        branch = as_branch(self, x)
        if pages is not None and (self.cache is None or positions is None):
            raise ValueError(
                "LatentAttention: with pages, call init_cache first, and pass positions"
            )
        if pages is not None and segment_ids is not None:
            raise ValueError("LatentAttention: segment_ids cannot be combined with pages")
        table, segment_ids = rope.table.get_value(), as_labels(segment_ids)
        if table.shape[-1] != self.rotary_dim:
            raise ValueError(
                f"LatentAttention: rope turns {table.shape[-1]} elements, but rotary_dim is "
                f"{self.rotary_dim}"
            )
        x, tokens = branch.normed(), branch.x.shape[:-1]
        if positions is None:
            positions = default_positions(tokens[-1], segment_ids, table)

        def rotated(heads: jax.Array) -> jax.Array:
            options: Any = dict(rope.options, rotary_last=True, implementation=self.implementation)
            return jk.rope(heads, None, positions, table, **options)[0]

        if self.q_direct is None:
            narrow = self._project(x, self.q_down)
            q = self._project(narrow, self.q_up, norm=as_norm(self.q_norm, narrow))
        else:
            q = self._project(x, self.q_direct)
        q = rotated(q.reshape(*tokens, self.num_heads, self.plain_dim + self.rotary_dim))
        latent, shared = jnp.split(self._project(x, self.kv_down), [self.kv_rank], -1)
        latent, shared = self.kv_norm(latent).astype(x.dtype), rotated(shared[..., None, :])
        if pages is None:
            heads = self._expanded(q, latent, shared, segment_ids)
        else:
            heads = self._absorbed(q, jnp.concatenate([latent, shared[..., 0, :]], -1), pages)
        heads = heads.reshape(*tokens, self.num_heads * self.value_dim)
        return self._project(heads, self.out, post_norm=branch.post_norm, residual=branch.residual)

    def _project(self, x: jax.Array, layer: Any, **options: Any) -> Any:
        return blocks.project(
            x, as_projection(layer), implementation=self.implementation, **options
        )

    def _expanded(self, q: jax.Array, latent: jax.Array, shared: jax.Array, ids: Any) -> Any:
        """For training: makes every head's keys and values, and attends to those."""
        both = self._project(latent, self.kv_up).reshape(
            *q.shape[:-1], self.plain_dim + self.value_dim
        )
        plain, v = jnp.split(both, [self.plain_dim], -1)
        k = jnp.concatenate([plain, jnp.zeros_like(q[..., self.plain_dim :]) + shared], -1)
        return jk.attention(
            q, k, v, scale=self.scale, segment_ids=ids, implementation=self.implementation
        )

    def _absorbed(self, q: jax.Array, rows: jax.Array, pages: blocks.Pages) -> jax.Array:
        """For inference: attends to the cached latents `c` themselves.

        q · (Wk c) is (Wkᵀ q) · c, and Σ p · Wv c is Wv Σ p · c.
        """
        assert self.cache is not None
        options: dict[str, Any] = {"implementation": self.implementation}
        cache = jk.write_latent(self.cache.get_value(), rows, pages.slots, **options)
        self.cache.set_value(cache)
        if keeps_call(self.kv_up, Linear) and isinstance(self.kv_up.weight, nnx.Param):
            matrix = self.kv_up.weight.get_value().astype(q.dtype)
        else:  # such as an adapter
            matrix = self._project(jnp.eye(self.kv_rank, dtype=q.dtype), self.kv_up).T
        by_head = matrix.reshape(self.num_heads, self.plain_dim + self.value_dim, self.kv_rank)
        to_keys, to_values = jnp.split(by_head, [self.plain_dim], 1)
        plain, turned = jnp.split(q, [self.plain_dim], -1)
        q = jnp.concatenate([_each_head("thn,hnc->thc", plain, to_keys), turned], -1)
        options.update(query_starts=pages.query_starts, scale=self.scale)
        mixed = jk.paged_attention(q, cache, pages.block_tables, pages.context_lens, **options)
        return _each_head("thc,hvc->thv", mixed, to_values)


def _each_head(axes: str, x: jax.Array, matrices: jax.Array) -> jax.Array:
    return jnp.einsum(axes, x, matrices, precision="highest")
