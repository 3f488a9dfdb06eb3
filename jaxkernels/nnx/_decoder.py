"""A decoder's layer: two sublayers, each on a branch of the residual stream."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation, saturate_indices
from jaxkernels._flax import as_labels
from jaxkernels.blocks._stream import Branch, as_stream, branch_off, same_kind
from jaxkernels.nnx._attention import Attention  # Pickles may name these two in this module.
from jaxkernels.nnx._delta_net import GatedDeltaNet
from jaxkernels.nnx._experts import Experts
from jaxkernels.nnx._feed_forward import FeedForward
from jaxkernels.nnx._fsdp import gather_in_place, without_gathers
from jaxkernels.nnx._latent_attention import LatentAttention
from jaxkernels.nnx._layers import (
    RMSNorm,
    RotaryEmbedding,
    as_norm,
    default_kernel_init,
    keeps_call,
    promote,
)
from jaxkernels.nnx._variables import ChoiceBias, PagedCache, QuantizedWeight, RecurrentState
from jaxkernels.ops.swiglu import Activation

Remat = bool | Callable[..., Any]


class DecoderBlock(nnx.Module):
    """One layer of a decoder: `Attention`, then `FeedForward`.

    Each of the two has an RMS norm before it, and its result is added to its input.

    Args:
      remat: recompute the block in the backward pass, and do not keep its activations. It may also
        be one of `jax.checkpoint_policies`, which says what to keep.
      activation: that of `FeedForward`.
      norm_offset: is added to the weights of the block's own norms, and of those of `qk_norm`.
      post_norms: put a norm after each of the two as well, before the addition, as Gemma does.
      experts: use `Experts` in place of `FeedForward`. It holds that layer's other arguments, such
        as `{"num_experts": 8, "top_k": 2}`.
      latent: in the same way, use `LatentAttention` with `num_heads` heads in place of `Attention`.
      delta_net: in the same way, use `GatedDeltaNet`. `num_heads` then has no effect.
      attention_options: further arguments of `Attention`, such as `qk_norm` and `window`.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> rope = jkn.RotaryEmbedding(8, max_positions=64)
    >>> block = jkn.DecoderBlock(16, 32, num_heads=2, num_kv_heads=1, rngs=nnx.Rngs(0))
    >>> block(jnp.ones((5, 16)), rope).shape
    (5, 16)
    """

    attention_post_norm: RMSNorm | None = None
    feed_forward_post_norm: RMSNorm | None = None
    is_recurrent = False
    fsdp_axis: str | None = None  # `models.load` sets it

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
        remat: Remat = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        activation: Activation = "swiglu",
        norm_offset: float = 0.0,
        post_norms: bool = False,
        experts: Mapping[str, Any] | None = None,
        latent: Mapping[str, Any] | None = None,
        delta_net: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
        **attention_options: Any,
    ):
        self.remat = checked_remat(Checker("DecoderBlock"), remat)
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
        norm = functools.partial(
            RMSNorm, features, epsilon=epsilon, weight_offset=norm_offset, **common
        )
        if attention_options.get("qk_norm"):
            attention_options["norm_offset"] = norm_offset
        self.attention_norm = norm()
        if latent is None and delta_net is None:
            heads, dense_options = (num_heads, num_kv_heads, head_dim), dense | attention_options
            self.attention: Any = Attention(features, *heads, epsilon=epsilon, **dense_options)
        elif attention_options or num_kv_heads or head_dim or None not in (latent, delta_net):
            raise ValueError(
                "DecoderBlock: latent or delta_net holds all of its layer's options, so expected "
                "only one of the two, and no num_kv_heads, head_dim or other option of Attention"
            )
        elif latent is not None:
            self.attention = LatentAttention(
                features, num_heads, **{"epsilon": epsilon, **dense, **latent}
            )
        else:
            own = {key: value for key, value in dense.items() if key != "bias_init"}
            self.attention = GatedDeltaNet(
                features, **{"epsilon": epsilon, **own, **(delta_net or {})}
            )
            self.is_recurrent = True
        self.feed_forward_norm = norm()
        kind: Any = FeedForward if experts is None else Experts
        options = {"use_bias": mlp_bias, "activation": activation, **dense, **(experts or {})}
        self.feed_forward = kind(features, hidden_features, **options)
        if post_norms:
            self.attention_post_norm, self.feed_forward_post_norm = norm(), norm()

    def __call__(
        self,
        x: blocks.Hidden,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
        state_slots: jax.Array | None = None,
    ) -> blocks.Hidden:
        """From `[..., T, features]` to the same shape, with the arguments of `Attention`.

        If `x` is a `blocks.Stream`, so is the result. Passing that from block to block lets the
        norms' kernels do the additions. A block with `delta_net` takes the `state_slots` of
        `GatedDeltaNet`, and its `rope` may be `None`.
        """
        if state_slots is not None and not self.is_recurrent:
            raise ValueError("DecoderBlock: state_slots is for a block with delta_net")
        given = as_stream(x)
        stream = jax.tree.map(lambda part: promote(part, self.dtype, self.param_dtype), given)
        tokens = _Tokens(saturate_indices(positions), as_labels(segment_ids), state_slots, pages)
        recomputes = pages is None and (self.remat or self.fsdp_axis)
        forward = _forward_under_remat if recomputes else _forward_with_gathered_weights
        return same_kind(x, forward(self, stream, rope, tokens))


def checked_remat(check: Checker, remat: Any) -> Remat:
    if not callable(remat) and remat not in (False, True, None):
        check.fail("remat", "be a bool or one of jax.checkpoint_policies", repr(remat), TypeError)
    return remat if callable(remat) else bool(remat)


class _Tokens(NamedTuple):
    """The arguments that say where a call's tokens lie."""

    positions: jax.Array | None
    segment_ids: jax.Array | None
    state_slots: jax.Array | None
    pages: blocks.Pages | None


def _forward(
    block: DecoderBlock, stream: blocks.Stream, rope: RotaryEmbedding, tokens: _Tokens
) -> blocks.Stream:
    branch = _branch(stream, block.attention_norm, block.attention_post_norm)
    options = {"segment_ids": tokens.segment_ids, "pages": tokens.pages}
    if block.is_recurrent:
        stream = _call(block.attention, branch, state_slots=tokens.state_slots, **options)
    else:
        stream = _call(block.attention, branch, rope, tokens.positions, **options)
    branch = _branch(stream, block.feed_forward_norm, block.feed_forward_post_norm)
    return _call(block.feed_forward, branch)


def _branch(stream: blocks.Stream, norm: Any, post_norm: Any) -> Branch:
    return branch_off(stream, as_norm(norm, stream.base), as_norm(post_norm, stream.base))


def _call(sublayer: Any, branch: Branch, *args: Any, **options: Any) -> blocks.Stream:
    """Our sublayers take the whole branch. Any other is one opaque projection within it."""
    if keeps_call(sublayer, Attention, LatentAttention, GatedDeltaNet, FeedForward, Experts) and (
        sublayer.dtype is None or sublayer.dtype == branch.x.dtype
    ):
        return sublayer(branch, *args, **options)
    return blocks.project(
        branch.x,
        lambda x: sublayer(x, *args, **options),
        norm=branch.norm,
        post_norm=branch.post_norm,
        residual=branch.residual,
    )


def _forward_with_gathered_weights(
    block: DecoderBlock, stream: blocks.Stream, rope: RotaryEmbedding, tokens: _Tokens
) -> blocks.Stream:
    """Under FSDP, runs a copy of the block whose weights are whole."""
    if not block.fsdp_axis:
        return _forward(block, stream, rope, tokens)
    copy = nnx.clone(block)
    # In a loop of steps, XLA would otherwise gather every layer once, and hold them all.
    gather_in_place(copy, block.fsdp_axis, after=None if tokens.pages is None else stream)
    stream = _forward(copy, stream, rope, tokens)
    _keep_changes(block, copy, tokens)
    return stream


def _forward_under_remat(
    block: DecoderBlock, stream: blocks.Stream, rope: RotaryEmbedding, tokens: _Tokens
) -> blocks.Stream:
    """FSDP needs this even without `remat`, so that the gathered weights are not saved."""
    policies = jax.checkpoint_policies
    default = policies.nothing_saveable if block.remat else policies.everything_saveable
    policy = block.remat if callable(block.remat) else default
    policy = without_gathers(policy) if block.fsdp_axis else policy
    # nnx.remat writes every variable back, which Flax forbids for one that `jax.grad` or `jax.jit`
    # closes over. So it gets copies.
    copy, rope = nnx.clone((block, rope))
    stream = nnx.remat(_forward_with_gathered_weights, policy=policy)(copy, stream, rope, tokens)
    _keep_changes(block, copy, tokens)
    return stream


def _keep_changes(block: DecoderBlock, copy: DecoderBlock, tokens: _Tokens) -> None:
    """Takes from a copy whatever the call may have changed, such as a cache or an RNG."""
    unused = (PagedCache, RecurrentState) if tokens.pages is None else ()
    nnx.update(block, nnx.state(copy, nnx.Not((nnx.Param, QuantizedWeight, ChoiceBias, *unused))))
