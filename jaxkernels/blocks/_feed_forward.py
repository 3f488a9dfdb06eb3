"""The gated feed-forward network."""

from typing import Any, NamedTuple

import jax

from jaxkernels._core import Checker, Implementation
from jaxkernels.blocks._projection import Projection, project
from jaxkernels.blocks._stream import Branch, Hidden, branch_by_weights, same_kind
from jaxkernels.ops.swiglu import Activation, coefficients


class FeedForwardWeights(NamedTuple):
    """The packed gate and up projections, and the down projection."""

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
    """Packed gate and up projections, SwiGLU, and the down projection.

    `activation` may also be "geglu" or a `SwiGLU`.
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
    """`x + gated_mlp(rms_norm(x, norm))`.

    `norm_offset` and `post_norm` are as in `attention_block`.
    """
    branch = branch_by_weights(x, norm, post_norm, eps, norm_offset, implementation)
    stream = gated_mlp(
        branch, weights, shards=shards, implementation=implementation, activation=activation
    )
    return same_kind(x, stream)
