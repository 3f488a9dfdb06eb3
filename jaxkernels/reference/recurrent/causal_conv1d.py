"""A short causal convolution of each channel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkernels.reference.precision import widen
from jaxkernels.reference.recurrent.sequences import over_pool, restarts


def _filtered(inputs: Sequence[Array], weight: Array, bias: Array | None, has_silu: bool) -> Array:
    """`inputs` has an array for each tap, the oldest first."""

    def by_channel(values: Array) -> Array:
        return jnp.expand_dims(values.astype(inputs[0].dtype), range(inputs[0].ndim - 1))

    z: Any = sum(x * by_channel(weight[:, j]) for j, x in enumerate(inputs))
    z = z if bias is None else z + by_channel(bias)
    return jax.nn.silu(z) if has_silu else z


def causal_conv1d(
    x: Array, weight: Array, bias: Array | None, segment_ids: Array | None, has_silu: bool
) -> Array:
    inputs = [widen(x)]
    for _ in range(weight.shape[1] - 1):
        earlier = jnp.concatenate(
            [jnp.zeros_like(inputs[0][..., :1, :]), inputs[0][..., :-1, :]], -2
        )
        if segment_ids is not None:
            earlier = jnp.where(restarts(segment_ids)[..., None], 0, earlier)
        inputs.insert(0, earlier)
    return _filtered(inputs, weight, bias, has_silu).astype(x.dtype)


def causal_conv1d_step(
    x: Array, weight: Array, bias: Array | None, has_silu: bool, **batch: Any
) -> tuple[Array, Array]:
    def step(state: Array, token: Array) -> tuple[Array, Array]:
        inputs = jnp.concatenate([state, token[None]])
        return inputs[1:], _filtered(list(widen(inputs)), weight, bias, has_silu).astype(x.dtype)

    return over_pool(step, x, **batch)
