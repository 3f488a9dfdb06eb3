"""Dense attention, and the softmax that every attention op shares."""

import jax
import jax.numpy as jnp
from jax import Array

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
    lse = jnp.where(empty, -jnp.inf, peak + jnp.log(total))
    if sinks is not None:
        total = total + jnp.where(empty, 0, jnp.exp(sinks.astype(scores.dtype) - peak))
    return weights / total[..., None], lse


def visible_keys(positions: Array, keys: Array, window: int | None) -> Array:
    """Whether causal queries at `positions` see `keys`; the two broadcast."""
    visible = keys <= positions
    return visible if window is None else visible & (positions - keys < window)


def attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    *,
    causal: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Array, Array]:
    """The result, and the log-sum-exp that a backward kernel needs, which has no derivative."""
    *batch, num_queries, num_heads, head_dim = q.shape
    num_keys, num_kv_heads = k.shape[-3:-1]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    group = num_heads // num_kv_heads
    grouped = q.astype(wide).reshape(*batch, num_queries, num_kv_heads, group, head_dim)
    scores = jnp.einsum("...qgrd,...kgd->...qgrk", grouped, k.astype(wide), precision=HIGHEST)

    visible = jnp.ones((num_queries, num_keys), bool)
    if causal:
        positions = jnp.arange(num_queries) + (num_keys - num_queries)
        visible = visible_keys(positions[:, None], jnp.arange(num_keys), window)
    if segment_ids is not None:
        visible = visible & (segment_ids[..., :, None] == segment_ids[..., None, :])

    weights, lse = masked_softmax(cap_scores(scale * scores, softcap), visible[..., None, None, :])
    out = jnp.einsum("...qgrk,...kgd->...qgrd", weights, v.astype(wide), precision=HIGHEST)
    return out.reshape(q.shape).astype(q.dtype), jax.lax.stop_gradient(lse).reshape(q.shape[:-1])
