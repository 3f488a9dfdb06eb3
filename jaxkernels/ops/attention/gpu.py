"""Dense attention's GPU lowerings other than our own kernel: cuDNN, and a blockwise backward."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxkernels._core.sharding.local import unpartitioned
from jaxkernels.reference.attention.attention import HIGHEST, cap_scores, visible_keys

_BLOCK_KEYS = 256


def _cudnn_passes(
    q: Array, k: Array, v: Array, *out_grad: Array, causal: bool, scale: float, window: int | None
) -> Sequence[Array]:
    def attend(*operands: Array) -> Array:
        return jax.nn.dot_product_attention(
            *(x.reshape(-1, *x.shape[-3:]) for x in operands),
            scale=scale,
            is_causal=causal,
            local_window_size=None if window is None or window >= k.shape[-3] else (window - 1, 0),
            implementation="cudnn",
        ).reshape(q.shape)

    # Both passes make this same forward call, so that XLA can merge the two where they meet.
    out, pull_back = jax.vjp(attend, q, k, v)
    return pull_back(*out_grad) if out_grad else [out]


def with_cudnn(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    *,
    out_grad: Array | None = None,
    causal: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Array] | None:
    """`[out]`, or the three gradients given `out_grad`. None if cuDNN does not take the case."""
    num_queries, num_keys, head_dim = q.shape[-3], k.shape[-3], q.shape[-1]
    if q.dtype.itemsize != 2 or segment_ids is not None or softcap is not None or scale <= 0:
        return None
    # cuDNN aligns causal queries with the first keys, and we with the last.
    if (causal and num_queries != num_keys) or min(num_queries, num_keys) < 16:
        return None
    if head_dim % 8 or 128 < head_dim != 256 or max(q.size, k.size) >= 2**31:
        return None
    passes = partial(_cudnn_passes, causal=causal, scale=scale, window=window)
    try:
        jax.eval_shape(passes, q, k, v, q)
    except (RuntimeError, NotImplementedError):  # no cuDNN, or a head too large for this GPU
        return None
    if out_grad is None:
        return unpartitioned(passes, q, k, v, results=1)
    return unpartitioned(passes, q, k, v, out_grad, results=3)


def blockwise_backward(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    *,
    out: Array,
    lse: Array,
    out_grad: Array,
    causal: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v, from one block of keys at a time: memory linear in length."""
    num_queries, (num_keys, num_kv_heads) = q.shape[-3], k.shape[-3:-1]
    block = min(_BLOCK_KEYS, num_keys)
    positions = jnp.arange(num_queries)[:, None] + (num_keys - num_queries)
    mean = jnp.sum(out.astype(jnp.float32) * out_grad.astype(jnp.float32), axis=-1, keepdims=True)
    rows, row_grads, lse, mean = (
        x.reshape(*q.shape[:-2], num_kv_heads, -1, x.shape[-1])
        for x in (q, out_grad, lse[..., None], mean)
    )

    def product(formula: str, a: Array, b: Array) -> Array:
        return jnp.einsum(
            formula, a.astype(q.dtype), b, precision=HIGHEST, preferred_element_type=jnp.float32
        )

    def step(q_grad: Array, first: Array) -> tuple[Array, tuple[Array, Array]]:
        keys = first + jnp.arange(block)
        k_block, v_block = (jnp.take(x, keys, axis=-3, mode="clip") for x in (k, v))
        visible = jnp.broadcast_to(keys < num_keys, (num_queries, block))
        if causal:
            visible &= visible_keys(positions, keys, window)
        if segment_ids is not None:
            ids = jnp.take(segment_ids, keys, axis=-1, mode="clip")
            visible &= segment_ids[..., :, None] == ids[..., None, :]
        visible = visible[..., None, None, :]

        scores = cap_scores(scale * product("...qgrd,...kgd->...qgrk", rows, k_block), softcap)
        weights = jnp.where(visible, jnp.exp(scores - lse), 0)
        grads = weights * (product("...qgrd,...kgd->...qgrk", row_grads, v_block) - mean)
        if softcap is not None:
            grads *= 1 - (scores / softcap) ** 2
        k_grad = scale * product("...qgrk,...qgrd->...kgd", grads, rows)
        v_grad = product("...qgrk,...qgrd->...kgd", weights, row_grads)
        q_grad += product("...qgrk,...kgd->...qgrd", grads, k_block)
        return q_grad, (k_grad.astype(k.dtype), v_grad.astype(v.dtype))

    def join(blocks: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(blocks, 0, -4), -4, -2)[..., :num_keys, :, :]

    zeros = jnp.zeros_like(rows, jnp.float32)
    k_grads: Array
    v_grads: Array
    q_grad, (k_grads, v_grads) = jax.lax.scan(step, zeros, jnp.arange(0, num_keys, block))
    return (scale * q_grad).reshape(q.shape).astype(q.dtype), join(k_grads), join(v_grads)
