"""The model, built from its family's description of each layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Dtype
from jax.typing import ArrayLike

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation, saturate_indices
from jaxkernels._core.exactness import THROUGHOUT
from jaxkernels._flax import as_labels, default_positions
from jaxkernels.blocks._head import logits_of
from jaxkernels.blocks._stream import AnyNorm, Norm, branch_off
from jaxkernels.models._assembly import checked_exactness, decoder_block, set_ropes
from jaxkernels.models._config import Config
from jaxkernels.models._families import blueprint_of
from jaxkernels.models._targets import IGNORED, next_token_targets, shift_left, shift_right
from jaxkernels.nnx import Experts, Linear, RMSNorm, RotaryEmbedding
from jaxkernels.nnx._decoder import Remat
from jaxkernels.nnx._experts import RouterLoad, balance_loss
from jaxkernels.nnx._fsdp import gather_in_place, gathered
from jaxkernels.nnx._layers import as_norm, as_projection, sharded_param
from jaxkernels.reference.precision import widen

_init = nnx.initializers.normal(0.02)
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _exact_if_set(method: _Method) -> _Method:
    """Every op that the method calls takes the model's `exact`."""

    @functools.wraps(method)
    def wrapper(model: "Decoder", *args: Any, **options: Any) -> Any:
        with THROUGHOUT(model.exact):
            return method(model, *args, **options)

    return cast(_Method, wrapper)


class Decoder(nnx.Module):
    """A decoder-only language model. `load` returns one; the constructor draws random weights.

    Args:
      dtype: of the activations; `param_dtype` by default.
      remat: as in `DecoderBlock`.
      shard_axis: the mesh axis for tensor parallelism. `shards` is its size.
      exact: make the log-probs of `logprobs` and of `rollout` the same to the bit.

    >>> from flax import nnx
    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> model, tokens = models.Decoder(config, rngs=nnx.Rngs(0)), jnp.array([[3, 1, 4, 1, 5]])
    >>> model(tokens).shape, model.hidden(tokens).shape
    ((1, 5, 32), (1, 5, 16))
    >>> model.logprobs(tokens).shape, model.loss(tokens).shape
    ((1, 5), ())
    """

    rope: RotaryEmbedding
    # A model that was pickled without these has their defaults.
    embedding_scale = logit_scale = 1.0
    logit_softcap: float | None = None
    layer_ropes: tuple[str, ...] | None = None  # the name of each layer's table, if they differ
    fsdp_axis: str | None = None  # `load` sets it
    exact = False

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
        exact: bool = False,
        rngs: nnx.Rngs,
    ):
        blueprint = blueprint_of(config)
        self.config = config
        self.embedding_scale = blueprint.embedding_scale
        self.logit_scale = blueprint.logit_scale
        self.logit_softcap = blueprint.logit_softcap
        self.dtype = jnp.dtype(param_dtype if dtype is None else dtype)
        self.shard_axis = shard_axis
        self.implementation = implementation
        self.exact = checked_exactness(
            Checker("Decoder"), exact, config, self.dtype, shards, implementation
        )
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
                config,
                blueprint,
                layer,
                remat=remat,
                kernel_init=_init,
                shards=shards,
                shard_axis=shard_axis,
                **common,
            )
            for layer in blueprint.layers
        )
        self.norm = RMSNorm(
            config.features,
            epsilon=blueprint.eps or config.eps,
            weight_offset=blueprint.norm_offset,
            **common,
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
        """Float32 logits, `[B, T, vocab]`. Those at `t` are for the token after `tokens[:, t]`.

        Args:
          tokens: ids, `[B, T]`. One outside the vocabulary gives NaN.
          positions: `[B, T]`. By default they count from 0, and start again in each segment.
          segment_ids: `[B, T]`, to pack several sequences into a row, or to pad one. Give each run
            of tokens an id of its own. A token sees only the earlier ones with its id.
        """
        stream = self._whole_sequences(tokens, positions, as_labels(segment_ids))
        # Training's largest array is widened afterwards, which XLA fuses into the loss.
        return widen(self._capped(self._logits(stream, None, self.dtype)))

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The activations after the last norm, `[B, T, W]`, for a head of your own.

        The arguments are those of a call to the model.
        """
        stream = self._whole_sequences(tokens, positions, as_labels(segment_ids))
        return self._normed(stream, as_norm(self.norm, stream.base))

    @_exact_if_set
    def logprobs(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        temperature: ArrayLike = 1.0,
    ) -> jax.Array:
        """The log-probability of each of `tokens`, given those before it: float32 `[B, T]`.

        The first token of a row or a segment gets 0. The logits are divided by `temperature`, a
        positive number or an array that broadcasts to `[B, T]`. They are never held whole, so this
        takes far less memory than `log_softmax(model(tokens))`.
        """
        x, weight, targets = self._loss_operands(tokens, positions, segment_ids)
        if np.ndim(temperature):
            check = Checker("logprobs")
            temperature = check.array("temperature", temperature)
            temperature = shift_left(check.broadcast("temperature", temperature, targets.shape))
        options: dict[str, Any] = dict(
            softcap=self.logit_softcap, implementation=self.implementation
        )
        return shift_right(
            jk.linear_logprobs(x, weight, targets, temperature=temperature, **options)
        )

    def loss(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        *,
        mask: ArrayLike | None = None,
        balance: float = 0.0,
    ) -> jax.Array:
        """The cross-entropy of predicting each next token: the mean of `−logprobs`, a scalar.

        Pass whole sequences, with no shift. The first token of a row or a segment does not count.

        Args:
          mask: `[B, T]`, nonzero at the tokens to learn to predict, such as the assistant's.
          balance: for a model with experts, add this many times their `balance_loss`, which is
            taken over all layers and all tokens, masked or not.
        """
        if Checker("loss").number("balance", balance, minimum=0):
            model, layers = self._recording_loads()
            loss = model.loss(tokens, positions, segment_ids, mask=mask)
            return loss + balance * balance_loss(
                [layer._router_load.get_value() for layer in layers]
            )
        x, weight, targets = self._loss_operands(tokens, positions, segment_ids)
        if mask is not None:
            mask = jnp.asarray(saturate_indices(mask))
            is_scored = Checker("loss").broadcast("mask", mask, targets.shape) != 0
            targets = jnp.where(shift_left(is_scored), targets, IGNORED)
        return jk.linear_cross_entropy(
            x, weight, targets, softcap=self.logit_softcap, implementation=self.implementation
        )

    def init_cache(
        self,
        num_pages: int,
        page_size: int,
        dtype: Dtype | None = None,
        *,
        sequences: int | None = None,
    ) -> None:
        """Gives every layer an empty cache with room for `num_pages · page_size` tokens.

        Only `step` needs this; `generate` makes its own caches. `dtype` is that of the activations
        by default. A model with recurrent layers needs `sequences`, the number of sequences whose
        states it is to hold.
        """
        modules = [module for _, module in nnx.iter_modules(self.layers)]
        has_states = any(hasattr(module, "init_states") for module in modules)
        if has_states and sequences is None:
            raise ValueError("init_cache: this model has recurrent layers, so it needs sequences")
        if sequences is not None and not has_states:
            raise ValueError("init_cache: sequences is for a model with recurrent layers")
        for module in modules:
            if hasattr(module, "init_cache"):
                module.init_cache(num_pages, page_size, dtype)
            if hasattr(module, "init_states"):
                module.init_states(sequences)

    def step(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        pages: blocks.Pages,
        *,
        state_slots: jax.Array | None = None,
    ) -> jax.Array:
        """One step of a generation loop of your own, on the caches of `init_cache`.

        Args:
          tokens: `[T]`, the new tokens of `S` sequences, end to end. They are added to the caches.
          positions: `[T]`, each one's place in its sequence.
          pages: a `blocks.Pages`, which says where the sequences lie in the caches.
          state_slots: `[S]`, where recurrent layers keep each sequence's state. By default sequence
            i's is at i.

        Returns:
          float32 `[S, vocab]`, the logits of each sequence's next token.
        """
        return self._capped(self._step(tokens, positions, pages, state_slots))

    def _step(
        self, tokens: jax.Array, positions: jax.Array, pages: blocks.Pages, state_slots: Any = None
    ) -> jax.Array:
        """`step` without the soft cap, which an exact rollout leaves to the loss's kernel."""
        if state_slots is not None and not any(map(_is_recurrent, self.layers)):
            raise ValueError("step: state_slots is for a model with recurrent layers")
        last = None if pages.query_starts is None else pages.query_starts[1:] - 1
        stream = self._layers(tokens, positions, state_slots, pages=pages)
        return self._logits(stream, last, jnp.float32)

    def _recording_loads(self) -> tuple["Decoder", list[Any]]:
        """A model with the same variables, and its layers of experts, which record their loads."""
        model = nnx.clone(self, variables=False)
        layers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Experts)]
        if not layers:
            raise ValueError("loss: balance must be 0 for a model with no experts")
        for layer in layers:
            layer._router_load = nnx.data(RouterLoad(jnp.zeros((2, layer.num_experts))))
        return model, layers

    def _capped(self, logits: jax.Array) -> jax.Array:
        cap = self.logit_softcap
        return logits if cap is None else cap * jnp.tanh(widen(logits) / cap)

    def _normed(self, stream: blocks.Stream, norm: AnyNorm) -> jax.Array:
        return branch_off(stream, norm).normed().astype(self.dtype)

    def _last_norm(self, stream: blocks.Stream) -> AnyNorm:
        """The last norm, times the logits' scale, which saves a pass over the logits."""
        norm, scale = as_norm(self.norm, stream.base), self.logit_scale
        if scale == 1:
            return norm
        if not isinstance(norm, Norm) or norm.weight is None:
            return lambda x: norm(x) * scale
        return dataclasses.replace(
            norm, weight=norm.weight * scale, weight_offset=norm.weight_offset * scale
        )

    def _loss_operands(self, tokens: Any, positions: Any, segment_ids: Any) -> tuple[Any, ...]:
        """The hidden states, the head's weight, and the id that each state should predict."""
        head = self._head()
        if isinstance(head, blocks.Linear) and head.bias is None:
            head = head.weight
        if not isinstance(head, jax.Array | np.ndarray | jk.QuantizedTensor):
            raise TypeError(
                "Decoder: logprobs and loss need a head that is one weight, with no bias or "
                "adapter; with another, take log_softmax of the model's logits"
            )
        stream = self._whole_sequences(tokens, positions, segment_ids := as_labels(segment_ids))
        x = self._normed(stream, self._last_norm(stream))
        return x, head, next_token_targets(tokens, segment_ids, self.config.vocab_size)

    def _whole_sequences(self, tokens: Any, positions: Any, segment_ids: Any) -> blocks.Stream:
        tokens = jnp.asarray(saturate_indices(tokens))
        if tokens.ndim == 0:
            raise ValueError("Decoder: expected tokens of shape [..., T], got a scalar")
        if segment_ids is not None:
            Checker("Decoder").broadcast("segment_ids", segment_ids, tokens.shape)
        if positions is None:
            table = self.rope.table.get_value()
            positions = default_positions(tokens.shape[-1], segment_ids, table)
        positions = jnp.asarray(saturate_indices(positions))
        return self._layers(tokens, positions, segment_ids=segment_ids)

    def _head(self) -> blocks.Projection:
        if self.head is None:
            return gathered(self.embedding, self.fsdp_axis)
        head = nnx.clone(self.head) if self.fsdp_axis else self.head
        gather_in_place(head, self.fsdp_axis)
        return as_projection(head)

    @_exact_if_set
    def _layers(
        self, tokens: jax.Array, positions: jax.Array, state_slots: Any = None, **context: Any
    ) -> blocks.Stream:
        rows = jk.embedding(
            gathered(self.embedding, self.fsdp_axis),
            tokens,
            self.dtype,
            scale=self.embedding_scale,
            implementation=self.implementation,
        )
        stream = blocks.Stream(rows)
        ropes = self.layer_ropes or ["rope"] * len(self.layers)
        # Unrolled: a scan would copy each layer's weights out of their stack, for every token.
        for layer, rope in zip(self.layers, ropes, strict=True):
            own = {"state_slots": state_slots} if _is_recurrent(layer) else {}
            stream = layer(stream, getattr(self, rope), positions, **context, **own)
        return stream

    @_exact_if_set
    def _logits(self, stream: blocks.Stream, index: jax.Array | None, dtype: Dtype) -> jax.Array:
        norm = self._last_norm(stream)
        logits = logits_of(stream, norm, self._head(), index, dtype, self.implementation)
        # On an Explicit mesh, neither sampling nor a loss's gather takes a split vocabulary.
        sharding = jax.typeof(logits).sharding
        *token_axes, vocab_axis = sharding.spec
        if vocab_axis is None:
            return logits
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.reshard(logits, jax.P(*token_axes, None))


def _is_recurrent(layer: Any) -> bool:
    return getattr(layer, "is_recurrent", False)
