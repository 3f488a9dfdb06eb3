"""Dense attention, and the softmax that every attention op shares."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkernels.reference.precision import widen

HIGHEST = jax.lax.Precision.HIGHEST


def cap_scores(scores: Array, softcap: float | None) -> Array:
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


def masked_softmax(
    scores: Array, visible: Array, sinks: Array | None = None
) -> tuple[Array, Array]:
    """Probabilities over the visible entries of the last axis, and their log-sum-exp.

    A sink is one more logit in the denominator. A row that sees nothing gives zeros and -inf.
    """
    scores = jnp.where(visible, scores, -jnp.inf)
    peak = jax.lax.stop_gradient(jnp.max(scores, axis=-1, initial=-jnp.inf))
    empty = jnp.all(scores == -jnp.inf, axis=-1)  # XLA's maximum may skip a NaN.
    peak = jnp.where(empty, 0, peak)
    weights = jnp.exp(scores - peak[..., None])
    total = jnp.where(empty, 1, weights.sum(axis=-1))
    lse, weights = peak + jnp.log(total), weights / total[..., None]
    if sinks is not None:  # The keys' share, in a form whose gradient cannot overflow.
        weights *= jnp.exp(jax.nn.log_sigmoid(lse - sinks.astype(lse.dtype)))[..., None]
    return weights, jnp.where(empty, -jnp.inf, lse)


def visible_keys(positions: Array, keys: Array, window: int | None) -> Array:
    """Whether causal queries at `positions` see `keys`; the two broadcast."""
    visible = keys <= positions
    return visible if window is None else visible & (positions - keys < window)


def visible_pairs(
    num_queries: int,
    num_keys: int,
    query_segments: Array | None,
    key_segments: Array | None,
    mask: Array | None,
    *,
    left: int | None,
    right: int | None,
    align_ends: bool,
) -> Array:
    """Broadcasts to `[..., H, Tq, Tk]`.

    A query sees up to `left` keys before its own position, and `right` after it. The first query
    is at the first key, or with `align_ends` the last at the last.
    """
    positions = jnp.arange(num_queries) + (num_keys - num_queries if align_ends else 0)
    ahead = jnp.arange(num_keys) - positions[:, None]
    visible = jnp.ones(ahead.shape, bool) if mask is None else mask
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    if query_segments is not None and key_segments is not None:
        visible &= query_segments[..., None, :, None] == key_segments[..., None, None, :]
    return visible


def attention(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    *,
    scale: float,
    softcap: float | None,
    bias: Array | None = None,
    **visibility: Any,
) -> tuple[Array, Array]:
    """The result and the log-sum-exp. `visibility` is for `visible_pairs`."""
    *batch, num_queries, num_heads, head_dim = q.shape
    num_keys, num_kv_heads = k.shape[-3:-1]
    groups = (num_kv_heads, num_heads // num_kv_heads)
    grouped = widen(q).reshape(*batch, num_queries, *groups, head_dim)
    scores = jnp.einsum("...qgrd,...kgd->...grqk", grouped, widen(k), precision=HIGHEST)
    scores = cap_scores(scale * scores.reshape(*batch, num_heads, num_queries, num_keys), softcap)
    if bias is not None:
        scores += bias.astype(scores.dtype)

    visible = visible_pairs(num_queries, num_keys, **visibility)
    weights, lse = masked_softmax(scores, visible, None if sinks is None else sinks[:, None])
    weights = weights.reshape(*batch, *groups, num_queries, num_keys)
    out = jnp.einsum("...grqk,...kgd->...qgrd", weights, widen(v), precision=HIGHEST)
    out, lse = out.reshape(*q.shape[:-1], v.shape[-1]), lse.swapaxes(-1, -2)
    # This also stops a cotangent of NaN, which a merge of two such rows sends back.
    return jnp.where(lse[..., None] == -jnp.inf, 0, out).astype(q.dtype), lse
