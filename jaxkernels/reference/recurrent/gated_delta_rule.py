"""The gated delta rule, token by token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkernels.reference.precision import widen
from jaxkernels.reference.recurrent.sequences import over_pool, restarts

NORM_EPSILON = 1e-6


def _step(state: Array, token: Any, scale: float, normalize_qk: bool) -> tuple[Array, Array]:
    q, k, v, g, beta = (array.astype(state.dtype) for array in token)

    def for_each_value_head(x: Array) -> Array:
        if normalize_qk:
            x *= lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPSILON)
        *batch, heads, size = x.shape
        copies = jnp.broadcast_to(x[..., None, :], (*batch, heads, v.shape[-2] // heads, size))
        return copies.reshape(*v.shape[:-1], size, 1)

    q, k = for_each_value_head(q), for_each_value_head(k)
    state *= jnp.exp(g)[..., None, None]
    state += k * (beta[..., None] * (v - (state * k).sum(-2)))[..., None, :]
    return state, (scale * (state * q).sum(-2)).astype(token[2].dtype)


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    segment_ids: Array | None,
    initial_state: Array | None,
    return_state: bool,
    **options: Any,
) -> tuple[Array, Array | None]:
    time = v.ndim - 3
    # Zeros that are sharded as `v` is.
    state = jnp.zeros_like(widen(v).sum(time))[..., None, :]
    state += jnp.zeros((1,) * (time + 1) + (k.shape[-1], 1), state.dtype)
    state = state if initial_state is None else state + initial_state.astype(state.dtype)

    def step(state: Array, token: Any) -> tuple[Array, Array]:
        *inputs, is_new = token
        state = state if is_new is None else jnp.where(is_new[..., None, None, None], 0, state)
        return _step(state, inputs, **options)

    tokens = q, k, v, g, beta, None if segment_ids is None else restarts(segment_ids)
    state, out = lax.scan(step, state, jax.tree.map(lambda x: jnp.moveaxis(x, time, 0), tokens))
    return jnp.moveaxis(out, 0, time), state if return_state else None


def gated_delta_rule_step(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float,
    normalize_qk: bool,
    **batch: Any,
) -> tuple[Array, Array]:
    step = partial(_step, scale=scale, normalize_qk=normalize_qk)
    return over_pool(step, (q, k, v, g, beta), **batch)


def net_gates(b: Array, a: Array, log_rates: Array, rate_biases: Array) -> tuple[Array, Array]:
    """A gated delta net's `g` and `beta`, from its projections and parameters."""
    log_rates, rate_biases = (
        jnp.expand_dims(x.astype(widen(a).dtype), range(a.ndim - 1))
        for x in (log_rates, rate_biases)
    )
    return -jnp.exp(log_rates) * jax.nn.softplus(widen(a) + rate_biases), jax.nn.sigmoid(widen(b))


def gated_delta_net_step(
    qkv: Array, gates: Array, log_rates: Array, rate_biases: Array, **rest: Any
) -> tuple[Array, Array]:
    _, heads, key_dim, value_dim = rest["states"].shape
    keys = (qkv.shape[-1] - heads * value_dim) // 2
    q, k, v = jnp.split(qkv, (keys, 2 * keys), -1)
    q, k = (x.reshape(len(x), keys // key_dim, key_dim) for x in (q, k))
    g, beta = net_gates(gates[:, :heads], gates[:, heads:], log_rates, rate_biases)
    return gated_delta_rule_step(q, k, v.reshape(len(v), heads, value_dim), g, beta, **rest)
