"""The gated delta net, which owns the states of its sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation
from jaxkernels._flax import as_labels
from jaxkernels.blocks._projection import unpack
from jaxkernels.blocks._stream import Branch
from jaxkernels.nnx._layers import (
    Linear,
    RMSNorm,
    as_branch,
    as_projection,
    default_kernel_init,
    sharded_param,
)
from jaxkernels.nnx._variables import RecurrentState
from jaxkernels.ops.recurrent.gated_delta_rule import gated_delta_net_step
from jaxkernels.reference.recurrent.gated_delta_rule import net_gates


class Convolution(nnx.Module):
    """The taps, `[channels, taps]`, packed as the projection before them is."""

    def __init__(self, weight: jax.Array, shards: int, shard_axis: str | None):
        self.shards = shards
        self.weight = sharded_param(weight, (shard_axis, None))


class GatedDeltaNet(nnx.Module):
    """Qwen3.5's recurrent layer: `causal_conv1d`, then `gated_delta_rule`, then a gated norm.

    It takes the place of attention, but keeps a state of fixed size for each sequence, and no cache
    that grows. It trains on whole sequences. After `init_states`, it can also continue them a few
    tokens at a time.

    Args:
      key_heads: the number of heads of the queries and of the keys, each of size `key_dim`.
      value_heads: a multiple of that, each of size `value_dim`.
      taps: how many tokens the convolution spans.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.GatedDeltaNet(16, 1, 2, key_dim=8, value_dim=8, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((5, 16))).shape
    (5, 16)
    """

    def __init__(
        self,
        features: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        taps: int = 4,
        epsilon: float = 1e-6,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        shards: int = 1,
        shard_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        check = Checker("GatedDeltaNet")
        self.key_heads = check.integer("key_heads", key_heads)
        self.value_heads = check.integer("value_heads", value_heads)
        self.key_dim = check.integer("key_dim", key_dim)
        self.value_dim = check.integer("value_dim", value_dim)
        self.taps = check.integer("taps", taps)
        self.shards = check.integer("shards", shards)
        check.that(
            value_heads % key_heads == 0,
            "key_heads",
            f"divide value_heads, {value_heads}",
            key_heads,
        )
        check.that(key_heads % shards == 0, "shards", f"divide key_heads, {key_heads}", shards)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.shard_axis = shard_axis
        self.implementation = implementation

        common: dict[str, Any] = dict(param_dtype=param_dtype, rngs=rngs)
        linear: Any = functools.partial(
            Linear, dtype=dtype, kernel_init=kernel_init, implementation=implementation, **common
        )
        inward = functools.partial(linear, features, sharding=(None, shard_axis))
        channels, values = sum(self._packed_rows()["in_qkv"]), value_heads * value_dim
        self.in_qkv = inward(channels, shards=shards)
        self.in_z = inward(values)
        self.in_gates = inward(2 * value_heads, shards=shards)
        weight = default_kernel_init(rngs.params(), (taps, channels), param_dtype).T
        self.conv = Convolution(weight, shards, shard_axis)
        # As in the paper, a head's decay starts between exp(−16 / 10) and exp(−1 / 1000).
        rates = jax.random.uniform(rngs.params(), (value_heads,), minval=1, maxval=16)
        steps = 10 ** jax.random.uniform(rngs.params(), (value_heads,), minval=-3, maxval=-1)
        self.log_rates = sharded_param(jnp.log(rates).astype(param_dtype), (shard_axis,))
        self.rate_biases = sharded_param(
            jnp.log(jnp.expm1(steps)).astype(param_dtype), (shard_axis,)
        )
        self.norm = RMSNorm(value_dim, epsilon=epsilon, **common)
        self.out_proj = linear(values, features, sharding=(shard_axis, None))
        self.inputs: RecurrentState | None = nnx.data(None)
        self.states: RecurrentState | None = nnx.data(None)

    def _packed_rows(self) -> dict[str, tuple[int, ...]]:
        qkv = (*[self.key_heads * self.key_dim] * 2, self.value_heads * self.value_dim)
        return {"in_qkv": qkv, "conv": qkv, "in_gates": (self.value_heads,) * 2}

    def init_states(self, sequences: int) -> None:
        """Gives the layer room for the states of this many sequences, for calls with `pages`.

        It makes two variables: `states`, float32 `[sequences, value_heads, key_dim, value_dim]`,
        and `inputs`, which holds the convolution's last `taps − 1` inputs.
        """
        count = Checker("init_states").integer("sequences", sequences, minimum=0)

        def pool(shape: tuple[int, ...], dtype: Dtype, *axes: str | None) -> RecurrentState:
            metadata: dict[str, Any] = {"out_sharding": axes} if self.shard_axis else {}
            return RecurrentState(jnp.zeros((count, *shape), dtype), **metadata)

        shape = self.taps - 1, sum(self._packed_rows()["conv"])
        self.inputs = pool(shape, self.dtype or self.param_dtype, None, None, self.shard_axis)
        matrices = self.value_heads, self.key_dim, self.value_dim
        self.states = pool(matrices, jnp.float32, None, self.shard_axis)

    def __call__(
        self,
        x: jax.Array | Branch,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
        state_slots: jax.Array | None = None,
    ) -> Any:
        """From `[..., T, features]` to the same shape.

        Args:
          segment_ids: `[..., T]`. A new sequence starts wherever it changes.
          pages: a `blocks.Pages`, for inference, of which only `context_lens` and `query_starts`
            are read. `x` is then `[T, features]`, and the stored states are updated.
          state_slots: `[S]`, where each sequence's state is kept. By default the i-th is at i.
        """
        branch = as_branch(self, x)
        if pages is None and state_slots is not None:
            raise ValueError("GatedDeltaNet: state_slots needs pages")
        if pages is not None and segment_ids is not None:
            raise ValueError("GatedDeltaNet: segment_ids cannot be combined with pages")
        project = functools.partial(blocks.project, implementation=self.implementation)
        x = branch.normed()
        qkv = project(x, as_projection(self.in_qkv), shards=self.shards)
        gates = project(x, as_projection(self.in_gates), shards=self.shards)
        z = project(x, as_projection(self.in_z))
        if pages is None:
            heads = self._whole_sequences(qkv, gates, as_labels(segment_ids))
        else:
            heads = self._continued(qkv, gates, pages, state_slots)
        heads = jk.rms_norm(
            heads,
            self.norm.weight,
            eps=self.norm.epsilon,
            gate=z.reshape(heads.shape),
            implementation=self.implementation,
        )
        out = as_projection(self.out_proj)
        return project(
            heads.reshape(z.shape), out, post_norm=branch.post_norm, residual=branch.residual
        )

    def _rule_arguments(self, qkv: jax.Array, gates: jax.Array) -> tuple[jax.Array, ...]:
        """q, k, v, g and beta."""
        rows, dims = self._packed_rows(), (self.key_dim, self.key_dim, self.value_dim)
        parts = zip(unpack(qkv, rows["in_qkv"], self.shards), dims, strict=True)
        heads = [part.reshape(*part.shape[:-1], part.shape[-1] // dim, dim) for part, dim in parts]
        b, a = unpack(gates, rows["in_gates"], self.shards)
        return *heads, *net_gates(b, a, self.log_rates.get_value(), self.rate_biases.get_value())

    def _whole_sequences(self, qkv: jax.Array, gates: jax.Array, segment_ids: Any) -> Any:
        options: dict[str, Any] = dict(segment_ids=segment_ids, implementation=self.implementation)
        qkv = jk.causal_conv1d(qkv, self.conv.weight.get_value(), activation="silu", **options)
        return jk.gated_delta_rule(*self._rule_arguments(qkv, gates), normalize_qk=True, **options)

    def _continued(self, qkv: jax.Array, gates: jax.Array, pages: blocks.Pages, slots: Any) -> Any:
        if self.inputs is None or self.states is None:
            raise ValueError("GatedDeltaNet: with pages, call init_states first")
        if slots is None:
            count, room = len(pages.context_lens), len(self.states.get_value())
            if count > room:
                raise ValueError(
                    f"GatedDeltaNet: got {count} sequences, but has room for the states of {room}"
                )
            slots = jnp.arange(count)
        options: dict[str, Any] = dict(
            slots=slots,
            context_lens=pages.context_lens,
            query_starts=pages.query_starts,
            implementation=self.implementation,
        )
        qkv, inputs = jk.causal_conv1d_step(
            qkv, self.conv.weight.get_value(), self.inputs.get_value(), activation="silu", **options
        )
        options["states"] = self.states.get_value()
        if self.shard_axis is None and self.shards == 1:
            # This form computes the gates itself, so that no XLA op interrupts a fused step.
            rates = self.log_rates.get_value(), self.rate_biases.get_value()
            heads, states = gated_delta_net_step(qkv, gates, *rates, **options)
        else:
            arguments = self._rule_arguments(qkv, gates)
            heads, states = jk.gated_delta_rule_step(*arguments, normalize_qk=True, **options)
        self.inputs.set_value(inputs)
        self.states.set_value(states)
        return heads
