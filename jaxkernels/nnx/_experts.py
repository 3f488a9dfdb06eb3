"""A mixture of experts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation
from jaxkernels.blocks._stream import Branch
from jaxkernels.nnx._feed_forward import FeedForward
from jaxkernels.nnx._layers import (
    Linear,
    as_branch,
    as_projection,
    default_kernel_init,
    promote,
    sharded_param,
)
from jaxkernels.nnx._variables import ChoiceBias
from jaxkernels.ops.swiglu import Activation, coefficients
from jaxkernels.reference.precision import wide_dtype, widen


class Stack(nnx.Module):
    """One projection of every expert. `weight`, `[E, out, in]`, may be a `QuantizedWeight`."""

    def __init__(
        self, weight: jax.Array, bias: jax.Array | None, axes: tuple[Any, ...], shards: int
    ):
        self.shards = shards
        self.weight: nnx.Variable = sharded_param(weight, axes)
        self.bias: nnx.Variable | None = nnx.data(
            None if bias is None else sharded_param(bias, axes[:2])
        )

    def values(self) -> tuple[Any, jax.Array | None]:
        return self.weight.get_value(), None if self.bias is None else self.bias.get_value()


class RouterLoad(nnx.Variable):
    """`[2, E]`: the share of a call's tokens that chose each expert, and its mean probability."""


class Experts(nnx.Module):
    """A mixture of experts: `num_experts` feed-forward networks, of which each token uses `top_k`.

    A `Linear` named `router` scores the experts, `route` chooses some, and `experts` runs them.

    Args:
      hidden_features: the width of one expert.
      shared_features: if not 0, the width of a further `FeedForward`, which every token uses.
      shared_gate: multiply that one's result by a sigmoid of a projection of `x`.
      choice_bias: give the layer a `ChoiceBias`.
      use_bias: give the experts biases. `router_bias` gives the router one.
      shard_axis: the mesh axis that splits each expert's width.
      expert_axis: the mesh axis over which whole experts are dealt out.
      routing: further options of `route`, such as `score` and `renormalize`.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.Experts(16, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> layer.gate_up_stack.weight.shape, layer(jnp.ones((5, 16))).shape
    ((4, 64, 16), (5, 16))
    """

    _router_load: RouterLoad | None = None  # `Decoder.loss` sets it, and a call fills it in.

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        shared_features: int = 0,
        shared_gate: bool = False,
        choice_bias: bool = False,
        use_bias: bool = False,
        router_bias: bool = False,
        activation: Activation = "swiglu",
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        shards: int = 1,
        shard_axis: str | None = None,
        expert_axis: str | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
        **routing: Any,
    ):
        check = Checker("Experts")
        coefficients(check, activation)
        divides = hidden_features % check.integer("shards", shards) == 0
        check.that(divides, "shards", f"divide hidden_features, {hidden_features}", shards)
        logits = jax.ShapeDtypeStruct((check.integer("num_experts", num_experts),), jnp.float32)
        jax.eval_shape(lambda logits: jk.route(logits, top_k, **routing), logits)  # checks them
        self.hidden_features = hidden_features
        self.num_experts = num_experts
        self.top_k = top_k
        self.routing = tuple(sorted(routing.items()))
        self.activation = activation
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.shards = shards
        self.implementation = implementation

        def stack(inputs: int, outputs: int, axes: tuple[Any, Any]) -> Stack:
            def draw(init: Initializer, *shape: int) -> jax.Array:
                keys = jax.random.split(rngs.params(), num_experts)
                return jax.vmap(lambda key: init(key, shape, param_dtype))(keys)

            weight = draw(kernel_init, inputs, outputs).mT
            bias = draw(bias_init, outputs) if use_bias else None
            return Stack(weight, bias, (expert_axis, *axes), shards)

        common: dict[str, Any] = dict(dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        common.update(kernel_init=kernel_init, bias_init=bias_init, implementation=implementation)
        self.router = Linear(features, num_experts, use_bias=router_bias, **common)
        self.gate_up_stack = stack(features, 2 * hidden_features, (shard_axis, None))
        self.down_stack = stack(hidden_features, features, (None, shard_axis))
        bias = ChoiceBias(jnp.zeros(num_experts, jnp.float32)) if choice_bias else None
        self.choice_bias: ChoiceBias | None = nnx.data(bias)
        if shared_gate and not shared_features:
            raise ValueError("Experts: shared_gate needs shared_features")
        self.shared_gate: Any = nnx.data(Linear(features, 1, **common) if shared_gate else None)
        self.shared: FeedForward | None = nnx.data(None)
        if check.integer("shared_features", shared_features, minimum=0):
            common.update(
                use_bias=use_bias, activation=activation, shards=shards, shard_axis=shard_axis
            )
            self.shared = FeedForward(features, shared_features, **common)

    def _packed_rows(self) -> dict[str, tuple[int, ...]]:
        return {"gate_up_stack": (self.hidden_features,) * 2}

    def __call__(self, x: jax.Array | Branch) -> Any:
        """From `[..., features]` to the same shape."""
        branch = as_branch(self, x)
        normed = branch.normed()
        logits, weights, ids = self._route(normed)
        if self._router_load is not None:
            self._router_load.set_value(self._load(logits, ids))
        added = branch.residual if branch.post_norm is None else None
        if self.shared is not None:
            added = self._with_shared(self.shared, normed, added)
        gate_up, gate_up_bias = self.gate_up_stack.values()
        down, down_bias = self.down_stack.values()
        y = jk.experts(
            normed,
            gate_up,
            down,
            ids,
            weights,
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            residual=added,
            shards=self.shards,
            implementation=self.implementation,
        )
        if branch.residual is None:
            return y
        if branch.post_norm is None:
            return blocks.Stream(y)
        return blocks.Stream(branch.residual, branch.post_norm(y).astype(y.dtype))

    def balance_loss(self, x: jax.Array) -> jax.Array:
        """A scalar loss that pushes the router to spread `x`, `[..., features]`, over the experts.

        It is `num_experts · Σ share[e] · probability[e]`, where `share` is the fraction of the
        tokens that chose an expert, and `probability` is the router's mean for it. An even spread
        gives `top_k`.
        """
        logits, _, ids = self._route(promote(x, self.dtype, self.param_dtype))
        return balance_loss([self._load(logits, ids)])

    def _with_shared(self, shared: Any, x: jax.Array, residual: jax.Array | None) -> jax.Array:
        if self.shared_gate is None:
            return shared(x) if residual is None else shared(Branch(x, residual=residual)).total()
        y = widen(shared(x)) * jax.nn.sigmoid(widen(self.shared_gate(x)))
        return (y if residual is None else y + residual).astype(x.dtype)

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        options: dict[str, Any] = {"implementation": self.implementation}
        wide = wide_dtype(x.dtype)
        logits = blocks.project(x, as_projection(self.router), out_dtype=wide, **options)
        if self.choice_bias is not None:
            options["choice_bias"] = self.choice_bias.get_value()
        return logits, *jk.route(logits, self.top_k, **dict(self.routing), **options)

    def _load(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        is_sigmoid = ("score", "sigmoid") in self.routing
        probabilities = jax.nn.softmax(jax.nn.log_sigmoid(logits) if is_sigmoid else logits)
        chosen = jax.nn.one_hot(ids, self.num_experts, dtype=logits.dtype).sum(-2)
        return jnp.stack([each.mean(range(logits.ndim - 1)) for each in (chosen, probabilities)])


def balance_loss(loads: Sequence[jax.Array]) -> jax.Array:
    """As in transformers, the layers' loads are pooled first."""
    shares, probabilities = jnp.stack(loads).mean(0)
    return len(shares) * jnp.sum(shares * probabilities)
