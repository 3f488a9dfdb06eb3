"""A router's choice of experts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels.reference.precision import widen

_LEAST_SUM = 1e-30  # keeps scores that have all underflowed from dividing by zero


def _scores(logits: jax.Array, score: str) -> jax.Array:
    return jax.nn.sigmoid(widen(logits)) if score == "sigmoid" else jax.nn.softmax(widen(logits))


def _best(values: jax.Array, count: int) -> jax.Array:
    return lax.top_k(values, count)[1].astype(jnp.int32)


def _ranks(values: jax.Array) -> jax.Array:
    """NaN comes first, so that it reaches the weights. -inf is kept for what is excluded."""
    return jnp.where(jnp.isnan(values), jnp.inf, jnp.maximum(values, jnp.finfo(values.dtype).min))


def weights_of(
    logits: jax.Array, ids: jax.Array, score: str, renormalize: bool, scale: float, **_: Any
) -> jax.Array:
    chosen = jnp.take_along_axis(_scores(logits, score), ids, -1, mode="clip")
    if renormalize:
        # The quotient's derivative would square the sum, which may underflow.
        chosen *= lax.stop_gradient(1 / (chosen.sum(-1, keepdims=True) + _LEAST_SUM))
        total = chosen.sum(-1, keepdims=True)
        chosen /= 1 + (total - lax.stop_gradient(total))
    return chosen * scale


def route(
    logits: jax.Array,
    choice_bias: jax.Array | None,
    top_k: int,
    num_groups: int,
    top_groups: int,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    values = lax.stop_gradient(_scores(logits, options["score"]))
    values = values if choice_bias is None else values + widen(choice_bias)
    ranks = _ranks(values)
    if top_groups < num_groups:
        size = logits.shape[-1] // num_groups
        groups = ranks.reshape(*ranks.shape[:-1], num_groups, size)
        chosen = _best(_ranks(lax.top_k(groups, min(size, 2))[0].sum(-1)), top_groups)
        is_open = (chosen[..., None] == jnp.arange(num_groups)).any(-2)
        ranks = jnp.where(is_open[..., None], groups, -jnp.inf).reshape(ranks.shape)
    ids = _best(ranks, top_k)
    return weights_of(logits, ids, **options), ids
