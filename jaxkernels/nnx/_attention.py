"""The attention layer, which owns its cache."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation
from jaxkernels._flax import as_labels, check_heads, default_positions
from jaxkernels.arrays.kv_cache import FP8_DTYPES
from jaxkernels.blocks._stream import Branch
from jaxkernels.nnx._layers import (
    Linear,
    RMSNorm,
    RotaryEmbedding,
    as_branch,
    as_projection,
    default_kernel_init,
    sharded_param,
)
from jaxkernels.nnx._variables import PagedCache


class Attention(nnx.Module):
    """Causal self-attention with RoPE, for training and, after `init_cache`, for inference.

    `scale`, `window` and `softcap` are as in `attention`.

    Args:
      num_kv_heads: must divide `num_heads`, and is that by default.
      head_dim: `features // num_heads` by default.
      qk_norm: give each head of the queries and keys an RMS norm, with `epsilon`, as Qwen3 does.
      norm_offset: is added to the weights of those norms.
      use_sinks: learn one of `attention`'s `sinks` for each head, as gpt-oss does.
      output_gate: multiply the heads' results by a sigmoid of a projection of `x`, as Qwen3.5 does.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> rope = jkn.RotaryEmbedding(8, max_positions=64)
    >>> layer = jkn.Attention(16, num_heads=2, num_kv_heads=1, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((5, 16)), rope).shape
    (5, 16)
    """

    # For a layer that was pickled without these.
    norm_offset = 0.0
    output_gate = False
    sinks: nnx.Param | None = None

    def __init__(
        self,
        features: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        qk_norm: bool = False,
        epsilon: float = 1e-6,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        norm_offset: float = 0.0,
        use_sinks: bool = False,
        output_gate: bool = False,
        rngs: nnx.Rngs,
    ):
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_heads(num_heads, self.num_kv_heads, shards)
        self.head_dim = features // num_heads if head_dim is None else head_dim
        if norm_offset and not qk_norm:
            raise ValueError("Attention: norm_offset is for Q's and K's norms, and needs qk_norm")
        self.epsilon = epsilon
        self.norm_offset = norm_offset
        self.output_gate = output_gate
        self.scale = scale
        self.window = window
        self.softcap = softcap
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.shards = shards
        self.shard_axis = shard_axis
        self.implementation = implementation

        linear = functools.partial(
            Linear,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
        )
        packed = sum(self._packed_rows()["qkv"])
        self.qkv = linear(
            features, packed, use_bias=qkv_bias, sharding=(None, shard_axis), shards=shards
        )
        self.out = linear(
            num_heads * self.head_dim, features, use_bias=out_bias, sharding=(shard_axis, None)
        )
        norm = functools.partial(
            RMSNorm,
            self.head_dim,
            epsilon=epsilon,
            weight_offset=norm_offset,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.q_norm = nnx.data(norm() if qk_norm else None)
        self.k_norm = nnx.data(norm() if qk_norm else None)
        if use_sinks:
            self.sinks = sharded_param(jnp.zeros(num_heads, param_dtype), (shard_axis,))
        self.cache: PagedCache | None = nnx.data(None)

    def _packed_rows(self) -> dict[str, tuple[int, ...]]:
        """For each sublayer that packs several projections, the rows of each."""
        keys = self.num_kv_heads * self.head_dim
        return {"qkv": (self.num_heads * self.head_dim * (1 + self.output_gate), keys, keys)}

    def init_cache(self, num_pages: int, page_size: int, dtype: Dtype | None = None) -> None:
        """Gives the layer an empty `cache`, with room for `num_pages · page_size` tokens.

        `dtype` is that of the activations by default, and may be an FP8 type.
        """
        if dtype is None:
            dtype = self.param_dtype if self.dtype is None else self.dtype
        cache = jk.KVCache.zeros(num_pages, page_size, self.num_kv_heads, self.head_dim, dtype)
        warn_if_fp8_is_too_coarse(self, dtype)
        metadata: dict[str, Any] = (
            {} if self.shard_axis is None else {"out_sharding": (self.shard_axis,)}
        )
        self.cache = PagedCache(cache, **metadata)

    def __call__(
        self,
        x: jax.Array | Branch,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
    ) -> Any:
        """From `[..., T, features]` to the same shape.

        Args:
          positions: `[..., T]`. By default they count from 0, and start again in each segment.
          segment_ids: `[..., T]`, to pack several sequences into a row. A token sees only the
            earlier ones with its own id.
          pages: a `blocks.Pages`, for inference. `x` is then `[T, features]`, and `positions` is
            needed. The new keys and values are stored in the cache, which is then attended to.
        """
        branch = as_branch(self, x)
        cache = None if pages is None else self.cache
        if pages is not None and (cache is None or positions is None):
            raise ValueError("Attention: with pages, call init_cache first, and pass positions")
        table, segment_ids = rope.table.get_value(), as_labels(segment_ids)
        if positions is None:
            positions = default_positions(branch.x.shape[-2], segment_ids, table)
        qk_norm: Any = None
        if self.q_norm is not None and self.k_norm is not None:
            qk_norm = (self.q_norm.weight, self.k_norm.weight)
        y, filled = blocks.self_attention(
            branch,
            blocks.AttentionWeights(as_projection(self.qkv), as_projection(self.out), qk_norm),
            positions,
            table,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            eps=self.epsilon,
            weight_offset=self.norm_offset,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=None if self.sinks is None else self.sinks.get_value(),
            output_gate=self.output_gate,
            shards=self.shards,
            segment_ids=segment_ids,
            cache=None if cache is None else cache.get_value(),
            pages=pages,
            implementation=self.implementation,
            **dict(rope.options),
        )
        if cache is not None:
            cache.set_value(filled)
        return y


def warn_if_fp8_is_too_coarse(module: nnx.Module, cache_dtype: Dtype) -> None:
    """FP8 keeps four bits of a number, and ends at 448.

    So next to a bias of 8 its steps are 1, which is all that usually tells one token from another;
    and a norm's weight of 112 leaves room for only four standard deviations.
    """
    if jnp.dtype(cache_dtype) not in FP8_DTYPES:
        return
    for _, layer in nnx.iter_modules(module):
        if not isinstance(layer, Attention):
            continue
        # An adapter holds its projection's bias one level down.
        biases = [m.bias for _, m in nnx.iter_modules(layer.qkv) if isinstance(m, Linear)]
        parts = np.array(layer._packed_rows()["qkv"]) // layer.shards
        is_cached = np.tile(np.repeat([False, True, True], parts), layer.shards)
        suspects: list[Any] = [("key or value bias", bias, is_cached, 8) for bias in biases]
        suspects.append(("key norm's weight", getattr(layer.k_norm, "scale", None), True, 112))
        for name, variable, where, limit in suspects:
            if variable is None:
                continue
            largest = jnp.where(where, jnp.abs(variable.get_value()), 0).max()
            if not isinstance(largest, jax.core.Tracer) and largest >= limit:
                warnings.warn(
                    f"an FP8 cache is too coarse for this model, whose {name} reaches "
                    f"{float(largest):.0f}, and its results may be far off; leave the cache in the "
                    "activations' type",
                    stacklevel=3,
                )
                return
