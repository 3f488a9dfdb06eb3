"""Next-token prediction: the activations at token t are scored on token t + 1."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import Checker, saturate_indices

IGNORED = -100  # a target that the loss leaves out


def shift_left(values: jax.Array) -> jax.Array:
    """Each token gets the value of the one after it, and the last gets the first's."""
    return jnp.concatenate([values[..., 1:], values[..., :1]], -1)


def shift_right(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values[..., -1:], values[..., :-1]], -1)


def next_token_targets(tokens: Any, segment_ids: jax.Array | None, vocab_size: int) -> jax.Array:
    """For each token, the id after it, or IGNORED at the end of a row or a segment."""
    tokens = Checker("Decoder").indices("tokens", jnp.asarray(saturate_indices(tokens)))
    is_predicted = jnp.arange(tokens.shape[-1]) > 0
    if segment_ids is not None:
        segment_ids = jnp.broadcast_to(segment_ids, tokens.shape)
        continues = segment_ids == shift_right(segment_ids)
        is_predicted = continues & is_predicted[(None,) * (tokens.ndim - 1)]
    ids = jnp.where(tokens < 0, vocab_size, tokens)  # so that it gives NaN, and is not ignored
    return shift_left(jnp.where(is_predicted, ids, IGNORED))
