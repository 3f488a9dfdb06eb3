"""The gated feed-forward network."""

from typing import Any, NamedTuple

import jax

from jaxkernels._core import Checker, Implementation
from jaxkernels.blocks._projection import Projection, project
from jaxkernels.blocks._stream import Branch, Hidden, branch_by_weights, same_kind
from jaxkernels.ops.swiglu import Activation, coefficients


class FeedForwardWeights(NamedTuple):
    """The weights of `gated_mlp`.

    Args:
      gate_up: a projection of `[2F, W]`: the gate's rows, then those of the values that it scales.
      down: a projection of `[W, F]`.

    >>> from jaxkernels import blocks
    >>> gate, up, down = jnp.ones((32, 16)), jnp.ones((32, 16)), jnp.ones((16, 32))
    >>> blocks.FeedForwardWeights(jnp.concatenate([gate, up]), down).gate_up.shape
    (64, 16)
    """

    gate_up: Projection
    down: Projection


def gated_mlp(
    x: jax.Array | Branch,
    weights: FeedForwardWeights,
    *,
    shards: int = 1,
    implementation: Implementation = None,
    activation: Activation = "swiglu",
) -> Any:
    """The feed-forward network `down(silu(gate(x)) · up(x))`, from `[..., W]` to `[..., W]`.

    `activation` may also be "geglu" or a `SwiGLU`. `shards` is as in `swiglu`.

    >>> from jaxkernels import blocks
    >>> weights = blocks.FeedForwardWeights(gate_up=jnp.ones((64, 16)), down=jnp.ones((16, 32)))
    >>> blocks.gated_mlp(jnp.ones((5, 16)), weights).shape
    (5, 16)
    """
    coefficients(Checker("gated_mlp"), activation)
    branch = x if isinstance(x, Branch) else Branch(x)
    hidden = project(
        branch.x,
        weights.gate_up,
        norm=branch.norm,
        activation=activation,
        shards=shards,
        implementation=implementation,
    )
    return project(
        hidden,
        weights.down,
        post_norm=branch.post_norm,
        residual=branch.residual,
        implementation=implementation,
    )


def feed_forward(
    x: Hidden,
    norm: jax.Array | None,
    weights: FeedForwardWeights,
    *,
    eps: float = 1e-6,
    shards: int = 1,
    implementation: Implementation = None,
    activation: Activation = "swiglu",
    norm_offset: float = 0.0,
    post_norm: jax.Array | None = None,
) -> Hidden:
    """The second half of a decoder layer: `x + gated_mlp(rms_norm(x, norm))`.

    `x` is `[..., W]` or a `Stream` of that shape, and the result is of the same kind. `norm`,
    `norm_offset` and `post_norm` are as in `attention_block`.

    >>> from jaxkernels import blocks
    >>> weights = blocks.FeedForwardWeights(gate_up=jnp.ones((64, 16)), down=jnp.ones((16, 32)))
    >>> blocks.feed_forward(jnp.ones((5, 16)), jnp.ones(16), weights).shape
    (5, 16)
    """
    branch = branch_by_weights(x, norm, post_norm, eps, norm_offset, implementation)
    stream = gated_mlp(
        branch, weights, shards=shards, implementation=implementation, activation=activation
    )
    return same_kind(x, stream)
