"""What the demo times the kernels against: plain JAX, written for speed."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._core import backends

_CHUNK = 64


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    has_cudnn = backends.default_platform() == "cuda"
    batched = q[None], k[None], v[None]
    return jax.nn.dot_product_attention(
        *batched, is_causal=True, implementation="cudnn" if has_cudnn else "xla"
    )[0]


def packed_attention(lengths: Sequence[int], *qkv: jax.Array) -> jax.Array:
    """It is compiled for these documents, and so needs no mask and wastes no work between them."""
    pieces = (jnp.split(x, np.cumsum(lengths[:-1])) for x in qkv)
    return jnp.concatenate(list(map(attention, *pieces)))


def decode(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """One query for each sequence, and a `[KV heads, sequences, tokens, D]` cache."""
    grouped = q.reshape(len(q), len(k), -1, q.shape[-1])
    scores = jnp.einsum("sghd,gstd->gsht", grouped, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype)
    return jnp.einsum("gsht,gstd->sghd", weights, v).reshape(q.shape)


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, weight)  # On a CPU, `x @ weight.T` would copy the weight.


def experts(
    capacity: int, x: jax.Array, gate_up: jax.Array, down: jax.Array, ids: Any, weights: Any
) -> jax.Array:
    """Batched products with `[E, in, out]` matrices, each expert's rows padded to `capacity`."""
    chosen = jax.nn.one_hot(ids.ravel(), len(down), dtype=jnp.int32)
    places = ((chosen.cumsum(0) - 1) * chosen).sum(1).reshape(ids.shape)
    tokens = jnp.zeros((len(down), capacity), int).at[ids, places].set(np.arange(len(x))[:, None])
    gate, up = jnp.split(x[tokens] @ gate_up, 2, -1)
    rows = (jax.nn.silu(gate) * up) @ down
    return (rows[ids, places] * weights[..., None]).sum(1).astype(x.dtype)


def cross_entropy(x: jax.Array, weight: jax.Array, targets: jax.Array) -> jax.Array:
    logits = (x @ weight.T).astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, targets[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - chosen).mean()


def delta_rule(*arrays: jax.Array) -> jax.Array:
    """In chunks: a triangular system gives each one's writes, and a scan carries the state."""
    q, k, v, g, beta = (x.reshape(-1, _CHUNK, *x.shape[1:]).swapaxes(1, 2) for x in arrays)
    heads, dim = k.shape[1], k.shape[-1]

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a.astype(v.dtype), b.astype(v.dtype), preferred_element_type=jnp.float32)

    total, beta = g.cumsum(-1)[..., None], beta[..., None]
    decay = jnp.exp(jnp.where(jnp.tri(_CHUNK, dtype=bool)[None, None], total - total.mT, -jnp.inf))
    lower = jnp.tril(dot(k, k.mT) * decay * beta, -1)
    inverse = jnp.eye(_CHUNK)[None, None] - lower
    for _ in range(_CHUNK.bit_length() - 2):  # (1 + L)⁻¹ = (1 − L)(1 + L²)(1 + L⁴) ...
        lower = lower @ lower
        inverse += inverse @ lower
    values, keys = dot(inverse, v * beta), dot(inverse, k * jnp.exp(total) * beta)

    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        q, k, scores, values, keys, total = chunk
        written, last = values - dot(keys, state), total[:, -1:]
        out = dot(q, state) * jnp.exp(total) + dot(scores, written)
        return state * jnp.exp(last) + dot((k * jnp.exp(last - total)).mT, written), out

    chunks = q, k, dot(q, k.mT) * decay, values, keys, total
    _, out = jax.lax.scan(step, jnp.zeros((heads, dim, v.shape[-1]), jnp.float32), chunks)
    return (out * dim**-0.5).swapaxes(1, 2).reshape(arrays[2].shape).astype(v.dtype)


def sample(key: jax.Array, logits: jax.Array, top_p: float) -> jax.Array:
    falling = -jnp.sort(-logits)
    p = jax.nn.softmax(falling)
    least = jnp.where(p.cumsum(-1) - p < top_p, falling, jnp.inf).min(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(logits >= least, logits, -jnp.inf))
