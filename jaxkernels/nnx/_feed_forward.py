"""The gated feed-forward layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from jaxkernels import blocks
from jaxkernels._core import Checker, Implementation
from jaxkernels.blocks._stream import Branch
from jaxkernels.nnx._layers import Linear, as_branch, as_projection, default_kernel_init
from jaxkernels.ops.swiglu import Activation, coefficients


class FeedForward(nnx.Module):
    """The gated feed-forward network, `down(silu(gate(x)) · up(x))`.

    `hidden_features` is the width of `gate` and of `up`, which are one `Linear` named `gate_up`.
    `activation` may also be "geglu" or a `SwiGLU`.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.FeedForward(16, 32, rngs=nnx.Rngs(0))
    >>> layer.gate_up.weight.shape, layer(jnp.ones((5, 16))).shape
    ((64, 16), (5, 16))
    """

    activation: Activation = "swiglu"  # for a layer that was pickled without one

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
        activation: Activation = "swiglu",
        rngs: nnx.Rngs,
    ):
        if shards < 1 or hidden_features % shards:
            raise ValueError(
                f"FeedForward: shards must divide hidden_features, got {shards} and "
                f"{hidden_features}"
            )
        coefficients(Checker("FeedForward"), activation)
        self.activation = activation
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

    def _packed_rows(self) -> dict[str, tuple[int, ...]]:
        return {"gate_up": (self.down.in_features,) * 2}

    def __call__(self, x: jax.Array | Branch) -> Any:
        """From `[..., features]` to the same shape."""
        return blocks.gated_mlp(
            as_branch(self, x),
            blocks.FeedForwardWeights(as_projection(self.gate_up), as_projection(self.down)),
            shards=self.shards,
            implementation=self.implementation,
            activation=self.activation,
        )
