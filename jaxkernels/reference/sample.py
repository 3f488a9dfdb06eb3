"""Draws a token from each row of logits.

Line the tokens up from the most likely to the least, ties by id. Each filter keeps a prefix of
that line, and the draw is the token at a uniformly random point of the kept probability.
"""

import jax
import jax.numpy as jnp

from jaxkernels.reference.argmax import argmax
from jaxkernels.reference.precision import widen


def _at(rows: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, places, axis=-1, mode="clip")


def sample(
    logits: jax.Array,
    bits: jax.Array,
    temperature: jax.Array | None,
    top_k: jax.Array | None,
    top_p: jax.Array | None,
    min_p: jax.Array | None,
) -> jax.Array:
    """`bits` is a random uint32 for each row. An option is one value for each row, or None."""
    order = jnp.argsort(logits, stable=True, descending=True).astype(jnp.int32)
    line = widen(_at(logits, order))
    gap = line - line[..., :1]
    greedy = ~jnp.isfinite(line[..., 0])  # NaN sorts first
    if temperature is not None:
        greedy |= ~(temperature > 0)
        gap /= temperature[..., None]
    weights = jnp.where(jnp.isfinite(line), jnp.exp(gap), 0)

    if top_k is not None:
        greedy |= top_k == 1
        last = jnp.where(top_k > 0, top_k, logits.shape[-1])[..., None] - 1
        weights = jnp.where(line >= _at(line, last), weights, 0)
    if top_p is not None:
        running, p = jnp.cumsum(weights, -1), top_p[..., None]
        last = jnp.sum(running < p * running[..., -1:], -1, keepdims=True)
        weights = jnp.where((p < 1) & (line < _at(line, last)), 0, weights)
    if min_p is not None:
        weights = jnp.where(weights < jnp.minimum(min_p, 1)[..., None], 0, weights)

    running = jnp.cumsum(weights, -1)
    point = (bits.astype(running.dtype)[..., None] + 0.5) * 2.0**-32 * running[..., -1:]
    passed = jnp.sum((running < point) & (weights > 0), -1, keepdims=True)
    place = jnp.minimum(passed, jnp.sum(weights > 0, -1, keepdims=True) - 1)
    return jnp.where(greedy, argmax(logits), _at(order, place)[..., 0])
