"""The layers of a pre-norm decoder, over `jaxkernels.blocks`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation
from jaxkernels._flax import check_heads, default_positions
from jaxkernels.nnx._layers import (
    Linear,
    RMSNorm,
    RotaryEmbedding,
    as_projection,
    default_kernel_init,
)
from jaxkernels.nnx._variables import PagedCache, QuantizedWeight


class Attention(nnx.Module):
    """Causal self-attention with RoPE, for training and, after `init_cache`, paged inference.

    For tensor parallelism, `shard_axis` names a mesh axis and `shards` is its size.
    """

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
        rngs: nnx.Rngs,
    ):
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_heads(num_heads, self.num_kv_heads, shards)
        self.head_dim = features // num_heads if head_dim is None else head_dim
        self.epsilon = epsilon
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
        packed = (num_heads + 2 * self.num_kv_heads) * self.head_dim
        self.qkv = linear(
            features, packed, use_bias=qkv_bias, sharding=(None, shard_axis), shards=shards
        )
        self.out = linear(
            num_heads * self.head_dim, features, use_bias=out_bias, sharding=(shard_axis, None)
        )
        norm = functools.partial(
            RMSNorm, self.head_dim, epsilon=epsilon, param_dtype=param_dtype, rngs=rngs
        )
        self.q_norm = nnx.data(norm() if qk_norm else None)
        self.k_norm = nnx.data(norm() if qk_norm else None)
        self.cache: PagedCache | None = nnx.data(None)

    def init_cache(self, num_pages: int, page_size: int, dtype: Dtype | None = None) -> None:
        """Give the layer an empty cache, of the activations' type by default."""
        if dtype is None:
            dtype = self.param_dtype if self.dtype is None else self.dtype
        cache = jk.KVCache.zeros(num_pages, page_size, self.num_kv_heads, self.head_dim, dtype)
        metadata: dict[str, Any] = (
            {} if self.shard_axis is None else {"out_sharding": (self.shard_axis,)}
        )
        self.cache = PagedCache(cache, **metadata)

    def __call__(
        self,
        x: jax.Array,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
    ) -> jax.Array:
        """`x` is `[..., T, features]`; with `pages` it is `[T, features]`, and fills the cache."""
        x = _promote(x, self.dtype, self.param_dtype)
        if positions is None and pages is None:
            positions = default_positions(x.shape[-2], segment_ids, rope.table.get_value())
        block = functools.partial(blocks.self_attention, x)
        return self._attend(block, rope, positions, segment_ids, pages)

    def _attend(
        self,
        block: Callable[..., tuple[Any, jk.KVCache | None]],
        rope: RotaryEmbedding,
        positions: jax.Array | None,
        segment_ids: jax.Array | None,
        pages: blocks.Pages | None,
    ) -> Any:
        """`block` takes the arguments of `blocks.self_attention` from the weights on."""
        cache = None if pages is None else self.cache
        if pages is not None and (cache is None or positions is None):
            raise ValueError("Attention: with pages, call init_cache first, and pass positions")
        qk_norm: Any = None
        if self.q_norm is not None and self.k_norm is not None:
            qk_norm = (self.q_norm.weight, self.k_norm.weight)
        y, filled = block(
            blocks.AttentionWeights(as_projection(self.qkv), as_projection(self.out), qk_norm),
            positions,
            rope.table.get_value(),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            eps=self.epsilon,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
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


class FeedForward(nnx.Module):
    """The SwiGLU network, with its gate and up projections packed into one."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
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
        if shards < 1 or hidden_features % shards:
            raise ValueError(
                f"FeedForward: shards must divide hidden_features, got {shards} and "
                f"{hidden_features}"
            )
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.shards = shards
        self.implementation = implementation
        linear = functools.partial(
            Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            implementation=implementation,
            rngs=rngs,
        )
        self.gate_up = linear(
            features, 2 * hidden_features, sharding=(None, shard_axis), shards=shards
        )
        self.down = linear(hidden_features, features, sharding=(shard_axis, None))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._feed(
            functools.partial(blocks.gated_mlp, _promote(x, self.dtype, self.param_dtype))
        )

    def _feed(self, block: Callable[..., Any]) -> Any:
        """`block` takes the arguments of `blocks.gated_mlp` from the weights on."""
        return block(
            blocks.FeedForwardWeights(as_projection(self.gate_up), as_projection(self.down)),
            shards=self.shards,
            implementation=self.implementation,
        )


class DecoderBlock(nnx.Module):
    """`Attention`, then `FeedForward`, each after a norm and inside a residual connection.

    With `remat`, the backward pass recomputes the block instead of keeping its activations.
    `attention_options` are the remaining arguments of `Attention`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        epsilon: float = 1e-6,
        mlp_bias: bool = False,
        remat: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        **attention_options: Any,
    ):
        self.remat = remat
        self.dtype = dtype
        self.param_dtype = param_dtype
        common: dict[str, Any] = dict(
            dtype=dtype, param_dtype=param_dtype, implementation=implementation, rngs=rngs
        )
        dense: dict[str, Any] = dict(
            common,
            kernel_init=kernel_init,
            bias_init=bias_init,
            shards=shards,
            shard_axis=shard_axis,
        )
        self.attention_norm = RMSNorm(features, epsilon=epsilon, **common)
        self.attention = Attention(
            features,
            num_heads,
            num_kv_heads,
            head_dim,
            epsilon=epsilon,
            **dense,
            **attention_options,
        )
        self.feed_forward_norm = RMSNorm(features, epsilon=epsilon, **common)
        self.feed_forward = FeedForward(features, hidden_features, use_bias=mlp_bias, **dense)

    def __call__(
        self,
        x: blocks.Hidden,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
    ) -> blocks.Hidden:
        """As `Attention`. Pass a `blocks.Stream` from block to block to fuse every addition."""
        stream = x if isinstance(x, blocks.Stream) else blocks.Stream(x)
        stream = jax.tree.map(lambda part: _promote(part, self.dtype, self.param_dtype), stream)
        forward = _recomputed if self.remat and pages is None else _forward
        stream = forward(self, stream, rope, positions, segment_ids, pages)
        return stream if isinstance(x, blocks.Stream) else stream.total()


def _forward(
    block: DecoderBlock,
    stream: blocks.Stream,
    rope: RotaryEmbedding,
    positions: jax.Array | None,
    segment_ids: jax.Array | None,
    pages: blocks.Pages | None,
) -> blocks.Stream:
    if pages is not None and _is_unmodified(block, stream.base.dtype):
        # Given whole blocks, a decode step's projections also do the norms and the additions.
        attend = functools.partial(blocks.attention_block, stream, block.attention_norm.weight)
        stream = block.attention._attend(attend, rope, positions, segment_ids, pages)
        norm = block.feed_forward_norm
        feed = functools.partial(blocks.feed_forward, stream, norm.weight, eps=norm.epsilon)
        return block.feed_forward._feed(feed)
    y, total = _normalize(stream, block.attention_norm)
    y = block.attention(y, rope, positions, segment_ids=segment_ids, pages=pages)
    y, total = _normalize(blocks.Stream(total, y), block.feed_forward_norm)
    return blocks.Stream(total, block.feed_forward(y))


def _recomputed(
    block: DecoderBlock, stream: blocks.Stream, rope: RotaryEmbedding, *context: Any
) -> blocks.Stream:
    # nnx.remat writes every variable back, which Flax forbids for one that `jax.grad` or `jax.jit`
    # closes over. So it gets copies, and only what a call may change, such as an RNG, is kept.
    block_copy, rope_copy = nnx.clone((block, rope))
    stream = nnx.remat(_forward)(block_copy, stream, rope_copy, *context)
    nnx.update(block, nnx.state(block_copy, nnx.Not((nnx.Param, QuantizedWeight, PagedCache))))
    return stream


def _is_unmodified(block: DecoderBlock, dtype: Dtype) -> bool:
    """Whether `blocks` computes what calling the block's layers in turn would."""
    attention, feed_forward = block.attention, block.feed_forward
    return (
        (type(attention), type(feed_forward)) == (Attention, FeedForward)
        and type(block.attention_norm) is type(block.feed_forward_norm) is RMSNorm
        and block.attention_norm.epsilon == attention.epsilon
        and all(layer.dtype in (None, dtype) for layer in (attention, feed_forward))
    )


def _normalize(stream: blocks.Stream, norm: RMSNorm) -> tuple[jax.Array, jax.Array]:
    if type(norm) is not RMSNorm:
        total = stream.total()
        return norm(total), total
    return blocks.normalize(
        stream, norm.weight, eps=norm.epsilon, implementation=norm.implementation
    )


def _promote(x: jax.Array, dtype: Dtype | None, param_dtype: Dtype) -> jax.Array:
    """Flax's rule: compute in `dtype`, or else in the wider of the input's and the weights'."""
    return jnp.asarray(x, jnp.result_type(x, param_dtype) if dtype is None else dtype)
