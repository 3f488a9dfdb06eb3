"""Layers of one op each."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation
from jaxkernels._flax import rms_norm_kernel_applies
from jaxkernels.blocks._stream import Branch, Norm
from jaxkernels.nnx._adapters import adapted
from jaxkernels.nnx._variables import RopeTable

default_kernel_init = nnx.initializers.lecun_normal()


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with its arguments and state, on the `rms_norm` kernel.

    A mask, an `axis_name` or axes other than the last are left to Flax's own code.

    With `weight_offset`, it multiplies by `scale + weight_offset`, as Gemma does, and that sum
    starts at 1. Flax's code has no such offset, so a mask, an `axis_name` and other axes are then
    refused.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> print(jkn.RMSNorm(4, rngs=nnx.Rngs(0))(jnp.full((1, 4), 3.0)))
    [[1. 1. 1. 1.]]
    """

    weight_offset = 0.0  # for a layer that was pickled without one

    def __init__(
        self,
        num_features: int,
        *,
        implementation: Implementation = None,
        weight_offset: float = 0.0,
        **options: Any,
    ):
        if weight_offset:
            options.setdefault("scale_init", nnx.initializers.constant(1 - weight_offset))
        super().__init__(num_features, **options)
        self.implementation = implementation
        self.weight_offset = weight_offset

    @property
    def weight(self) -> jax.Array | None:
        return None if self.scale is None else self.scale.get_value()

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., num_features]`, over its last axis. The result has its shape."""
        promoted, weight = self.promote_dtype((x, self.weight), dtype=self.dtype)
        if rms_norm_kernel_applies(self, promoted, mask):
            return Norm(weight, self.epsilon, self.weight_offset, self.implementation)(promoted)
        if self.weight_offset:
            raise ValueError(
                "RMSNorm: weight_offset expects real input normalised over its last axis, with no "
                "mask and no axis_name"
            )
        return super().__call__(x, mask)


class RotaryEmbedding(nnx.Module):
    """A `rope_table`, and how to apply it. Make one, and pass it to every attention layer.

    It rotates `rotary_dim` elements of each head, at positions below `max_positions`. `base`,
    `scaling` and `frequencies` are as in `rope_table`, and the last five options as in `rope`.

    >>> import jaxkernels.nnx as jkn
    >>> rope = jkn.RotaryEmbedding(8, max_positions=64)
    >>> q, k = rope(jnp.ones((5, 2, 8)), jnp.ones((5, 1, 8)), positions=jnp.arange(5))
    >>> q.shape, k.shape
    ((5, 2, 8), (5, 1, 8))
    """

    def __init__(
        self,
        rotary_dim: int,
        max_positions: int,
        *,
        base: float = 10000.0,
        scaling: Mapping[str, Any] | None = None,
        frequencies: Any = None,
        param_dtype: Dtype = jnp.float32,
        implementation: Implementation = None,
        interleaved: bool = False,
        rotary_last: bool = False,
        inverse: bool = False,
        mrope_section: Sequence[int] | None = None,
        mrope_interleaved: bool = False,
    ):
        self.table = RopeTable(
            jk.rope_table(
                rotary_dim,
                max_positions,
                base=base,
                scaling=scaling,
                frequencies=frequencies,
                dtype=param_dtype,
            )
        )
        self.implementation = implementation
        # Static attributes must be hashable.
        self.options: tuple[tuple[str, Any], ...] = (
            ("interleaved", interleaved),
            ("rotary_last", rotary_last),
            ("inverse", inverse),
            ("mrope_section", None if mrope_section is None else tuple(mrope_section)),
            ("mrope_interleaved", mrope_interleaved),
        )

    def __call__(
        self, q: jax.Array, k: jax.Array | None, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns `q`, `[..., H, D]`, and `k`, `[..., G, D]` or `None`, rotated as by `rope`."""
        table = self.table.get_value()
        return jk.rope(
            q, k, positions, table, implementation=self.implementation, **dict(self.options)
        )


class Linear(nnx.Module):
    """`linear` as a layer. Its `weight` is `[out, in]`: an `nnx.Param`, or a `QuantizedWeight`.

    Unlike `nnx.Linear`, it has no bias by default.

    Args:
      kernel_init: is asked for Flax's shape, `[in, out]`, so Flax's initialisers and
        `nnx.with_partitioning` mean what they do in `nnx.Linear`.
      sharding: the mesh axes that split `in` and `out`, in that order.
      shards: matters only if `weight` holds a tuple. The result is then this many equal parts, each
        with its share of every weight's outputs.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.Linear(32, 16, rngs=nnx.Rngs(0))
    >>> layer.weight.shape, layer(jnp.ones((5, 32))).shape
    ((16, 32), (5, 16))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = default_kernel_init,
        bias_init: Initializer = nnx.initializers.zeros,
        sharding: tuple[str | None, str | None] = (None, None),
        shards: int = 1,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        self.in_features = in_features
        self.out_features = out_features
        self.dtype = dtype
        self.shards = shards
        self.implementation = implementation

        kernel = kernel_init(rngs.params(), (in_features, out_features), param_dtype)
        self.weight: nnx.Variable = sharded_param(_transposed(kernel), sharding[::-1])
        self.bias: nnx.Variable | None = nnx.data(None)
        if use_bias:
            self.bias = sharded_param(
                bias_init(rngs.params(), (out_features,), param_dtype), sharding[1:]
            )

    def __call__(self, x: jax.Array) -> jax.Array:
        """From `[..., in_features]` to `[..., out_features]`."""
        weights, dtype = _weights(self), self.dtype
        if dtype is None:
            dtype = (
                jnp.result_type(x, weights.weight)
                if isinstance(self.weight, nnx.Param)
                else x.dtype
            )
        return blocks.project(
            x.astype(dtype), weights, shards=self.shards, implementation=self.implementation
        )


def _weights(layer: Linear) -> blocks.Linear:
    bias = None if layer.bias is None else layer.bias.get_value()
    return blocks.Linear(layer.weight.get_value(), bias)


def keeps_call(layer: Any, *kinds: Any) -> bool:
    """Whether calling `layer` runs the code of one of `kinds`, and not a user's in its place."""
    call = getattr(layer.__call__, "__func__", None)
    return any(call is kind.__call__ for kind in kinds)


def as_norm(layer: Any, x: jax.Array) -> Any:
    """A plain `RMSNorm` of `x` becomes its weight, so that a neighbouring kernel can apply it."""
    if layer is not None and keeps_call(layer, RMSNorm) and rms_norm_kernel_applies(layer, x, None):
        return Norm(layer.weight, layer.epsilon, layer.weight_offset, layer.implementation)
    return layer


def as_projection(layer: Any) -> blocks.Projection:
    """A plain `Linear` becomes its weights, so that a block can fuse what follows it."""
    if keeps_call(layer, nnx.LoRA) and layer.base_module is not None:
        return functools.partial(adapted, layer)
    return _weights(layer) if keeps_call(layer, Linear) else layer


def promote(x: jax.Array, dtype: Dtype | None, param_dtype: Dtype) -> jax.Array:
    """Flax's rule: compute in `dtype`, or else in the wider of the input's and the weights'."""
    return jnp.asarray(x, jnp.result_type(x, param_dtype) if dtype is None else dtype)


def as_branch(layer: Any, x: jax.Array | Branch) -> Branch:
    """A user gives a layer an array. `DecoderBlock` gives it the norm and the residual too."""
    return x if isinstance(x, Branch) else Branch(promote(x, layer.dtype, layer.param_dtype))


def sharded_param(value: Any, axes: tuple[str | None, ...]) -> nnx.Param:
    return nnx.Param(value, out_sharding=axes) if any(axes) else nnx.Param(value)


def _transposed(kernel: Any) -> Any:
    if not isinstance(kernel, nnx.VariableMetadata):
        return kernel.T
    metadata = dict(kernel.metadata)
    if axes := metadata.get("out_sharding"):
        metadata["out_sharding"] = (*axes, None)[1::-1]
    return dataclasses.replace(kernel, raw_value=kernel.raw_value.T, metadata=metadata)
