"""The model, built from its family's description of each layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation, saturate_indices
from jaxkernels._flax import as_labels, default_positions
from jaxkernels.blocks._head import logits_of
from jaxkernels.models._config import Config
from jaxkernels.models._families import blueprint_of
from jaxkernels.models._families.family import Blueprint, Layer
from jaxkernels.nnx import DecoderBlock, Linear, RMSNorm, RopeTable, RotaryEmbedding
from jaxkernels.nnx._decoder import Remat
from jaxkernels.nnx._layers import as_norm, as_projection, sharded_param
from jaxkernels.reference.precision import widen

_init = nnx.initializers.normal(0.02)


class Decoder(nnx.Module):
    """A decoder-only language model. `load` returns one; the constructor draws random weights.

    `dtype` is the activations' type, and `param_dtype` by default. For tensor parallelism,
    `shard_axis` names a mesh axis and `shards` is its size.
    """

    rope: RotaryEmbedding
    # A model that was pickled without these has their defaults.
    embedding_scale = 1.0
    logit_softcap: float | None = None
    layer_ropes: tuple[str, ...] | None = None  # the name of each layer's table, if they differ

    def __init__(
        self,
        config: Config,
        *,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        remat: Remat = False,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        blueprint = blueprint_of(config)
        self.config = config
        self.embedding_scale = blueprint.embedding_scale
        self.logit_softcap = blueprint.logit_softcap
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.shard_axis = shard_axis
        self.implementation = implementation
        common: dict[str, Any] = dict(
            dtype=self.dtype, param_dtype=param_dtype, implementation=implementation, rngs=rngs
        )

        vocab_axis = None if config.vocab_size % shards else shard_axis
        self.embedding: nnx.Variable = sharded_param(
            _init(rngs.params(), (config.vocab_size, config.features), param_dtype),
            (vocab_axis, None),
        )
        set_ropes(self, blueprint)
        self.layers = nnx.List(
            decoder_block(
                config, layer, remat=remat, shards=shards, shard_axis=shard_axis, **common
            )
            for layer in blueprint.layers
        )
        self.norm = RMSNorm(
            config.features, epsilon=config.eps, weight_offset=blueprint.norm_offset, **common
        )
        self.head: Linear | None = nnx.data(None)
        if not config.tied_embeddings:
            self.head = Linear(
                config.features,
                config.vocab_size,
                kernel_init=_init,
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
        tokens = jnp.asarray(saturate_indices(tokens))
        if tokens.ndim == 0:
            raise ValueError("Decoder: expected tokens of shape [..., T], got a scalar")
        segment_ids = as_labels(segment_ids)
        if positions is None:
            table = self.rope.table.get_value()
            positions = default_positions(tokens.shape[-1], segment_ids, table)
        positions = jnp.asarray(saturate_indices(positions))
        # Training's largest array is widened afterwards, which XLA fuses into the loss.
        return widen(self._logits(tokens, positions, None, self.dtype, segment_ids=segment_ids))

    def init_cache(self, num_pages: int, page_size: int, dtype: Dtype | None = None) -> None:
        """Give every layer an empty paged cache, for `step`."""
        for _, module in list(nnx.iter_modules(self.layers)):
            if hasattr(module, "init_cache"):
                module.init_cache(num_pages, page_size, dtype)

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
        rows = jk.embedding(
            embedding,
            tokens,
            self.dtype,
            scale=self.embedding_scale,
            implementation=self.implementation,
        )
        stream = blocks.Stream(rows)
        ropes = self.layer_ropes or ["rope"] * len(self.layers)
        # Unrolled: a scan would copy each layer's weights out of their stack, for every token.
        for layer, rope in zip(self.layers, ropes, strict=True):
            stream = layer(stream, getattr(self, rope), positions, **context)
        head = embedding if self.head is None else as_projection(self.head)
        norm = as_norm(self.norm, rows)
        logits = logits_of(stream, norm, head, index, dtype, self.implementation)
        if self.logit_softcap is not None:
            logits = self.logit_softcap * jnp.tanh(widen(logits) / self.logit_softcap)
        # On an Explicit mesh, neither sampling nor a loss's gather takes a split vocabulary.
        sharding = jax.typeof(logits).sharding
        *token_axes, vocab_axis = sharding.spec
        if vocab_axis is None:
            return logits
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.reshard(logits, jax.P(*token_axes, None))


def decoder_block(config: Config, layer: Layer, **options: Any) -> DecoderBlock:
    described = {name: value for name, value in vars(layer).items() if name != "rope"}
    return DecoderBlock(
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
        kernel_init=_init,
        **described,
        **options,
    )


def set_ropes(model: Decoder, blueprint: Blueprint) -> list[RopeTable]:
    """Gives the model its RoPE tables, each as an attribute, and returns them."""
    for name, (size, base, scaling, frequencies) in blueprint.ropes.items():
        options: dict[str, Any] = dict(base=base, scaling=dict(scaling), frequencies=frequencies)
        setattr(model, name, RotaryEmbedding(size, model.config.max_positions, **options))
    if len(blueprint.ropes) > 1:
        model.layer_ropes = tuple(layer.rope for layer in blueprint.layers)
    return [getattr(model, name).table for name in blueprint.ropes]
