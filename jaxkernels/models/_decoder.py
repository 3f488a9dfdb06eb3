"""The model: Llama, Qwen2 and Qwen3 differ only in their `Config`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation
from jaxkernels._flax import default_positions
from jaxkernels.models._config import Config
from jaxkernels.nnx import DecoderBlock, Linear, RMSNorm, RotaryEmbedding
from jaxkernels.nnx._layers import as_projection, sharded_param
from jaxkernels.reference.precision import widen


class Decoder(nnx.Module):
    """A decoder-only language model. `load` returns one; the constructor draws random weights.

    `dtype` is the activations' type, and `param_dtype` by default. For tensor parallelism,
    `shard_axis` names a mesh axis and `shards` is its size.
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        remat: bool = False,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        self.config = config
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.shard_axis = shard_axis
        self.implementation = implementation
        common: dict[str, Any] = dict(
            dtype=self.dtype, param_dtype=param_dtype, implementation=implementation, rngs=rngs
        )
        init = nnx.initializers.normal(0.02)

        vocab_axis = None if config.vocab_size % shards else shard_axis
        self.embedding: nnx.Variable = sharded_param(
            init(rngs.params(), (config.vocab_size, config.features), param_dtype),
            (vocab_axis, None),
        )
        self.rope = rotary_embedding(config)
        self.layers = nnx.List(
            DecoderBlock(
                config.features,
                config.hidden_features,
                config.num_heads,
                config.num_kv_heads,
                config.head_dim,
                epsilon=config.eps,
                qk_norm=config.qk_norm,
                qkv_bias=config.qkv_bias,
                out_bias=config.out_bias,
                mlp_bias=config.mlp_bias,
                window=window,
                remat=remat,
                kernel_init=init,
                shards=shards,
                shard_axis=shard_axis,
                **common,
            )
            for window in config.windows or [None] * config.num_layers
        )
        self.norm = RMSNorm(config.features, epsilon=config.eps, **common)
        self.head: Linear | None = nnx.data(None)
        if not config.tied_embeddings:
            self.head = Linear(
                config.features,
                config.vocab_size,
                kernel_init=init,
                sharding=(None, vocab_axis),
                **common,
            )

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 logits `[B, T, vocab]` for `tokens` `[B, T]`.

        A token sees the earlier ones with its own `segment_ids`, and by default `positions`
        starts from 0 in each segment.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim == 0:
            raise ValueError("Decoder: expected tokens of shape [..., T], got a scalar")
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
        if positions is None:
            table = self.rope.table.get_value()
            positions = default_positions(tokens.shape[-1], segment_ids, table)
        # Training's largest array is widened afterwards, which XLA fuses into the loss.
        logits = self._logits(
            tokens, jnp.asarray(positions), None, self.dtype, segment_ids=segment_ids
        )
        return widen(logits)

    def init_cache(self, num_pages: int, page_size: int, dtype: Dtype | None = None) -> None:
        """Give every layer an empty paged cache, for `step`."""
        for layer in self.layers:
            layer.attention.init_cache(num_pages, page_size, dtype)

    def step(self, tokens: jax.Array, positions: jax.Array, pages: blocks.Pages) -> jax.Array:
        """Add `tokens` `[T]` to the caches. Returns each sequence's last logits, `[S, vocab]`."""
        last = None if pages.query_starts is None else pages.query_starts[1:] - 1
        return self._logits(tokens, positions, last, jnp.float32, pages=pages)

    def _logits(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        index: jax.Array | None,
        dtype: Dtype,
        **context: Any,
    ) -> jax.Array:
        embedding = self.embedding.get_value()
        stream = blocks.Stream(
            jk.embedding(embedding, tokens, self.dtype, implementation=self.implementation)
        )
        # Unrolled: a scan would copy each layer's weights out of their stack, for every token.
        for layer in self.layers:
            stream = layer(stream, self.rope, positions, **context)
        logits = blocks.classify(
            stream,
            self.norm.weight,
            embedding if self.head is None else as_projection(self.head),
            index=index,
            eps=self.norm.epsilon,
            out_dtype=dtype,
            implementation=self.implementation,
        )
        # On an Explicit mesh, neither sampling nor a loss's gather takes a split vocabulary.
        sharding = jax.typeof(logits).sharding
        *token_axes, vocab_axis = sharding.spec
        if vocab_axis is None:
            return logits
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.reshard(logits, jax.P(*token_axes, None))


def rotary_embedding(config: Config) -> RotaryEmbedding:
    return RotaryEmbedding(
        config.head_dim,
        config.max_positions,
        base=config.rope_base,
        scaling=dict(config.rope_scaling) or None,
        frequencies=config.rope_frequencies,
    )
