"""DeepSeek-V4's attention over listed slots."""

import jax.numpy as jnp
from jax import Array

from jaxkernels.reference.attention.attention import HIGHEST, masked_softmax
from jaxkernels.reference.dsv4.cache import read_cache
from jaxkernels.reference.precision import widen


def sparse_attention(
    q: Array,
    cache: Array,
    indices: Array,
    extra_cache: Array | None,
    extra_indices: Array | None,
    sinks: Array | None,
    scale: float,
) -> tuple[Array, Array]:
    wide = widen(q)
    rows = read_cache(cache, indices, wide.dtype)
    if extra_cache is not None and extra_indices is not None:
        rows = jnp.concatenate([rows, read_cache(extra_cache, extra_indices, wide.dtype)], axis=-2)
        indices = jnp.concatenate([indices, extra_indices], axis=-1)
    visible = indices != -1
    rows = jnp.where(visible[..., None], rows, 0)
    scores = scale * jnp.einsum("...hd,...kd->...hk", wide, rows, precision=HIGHEST)
    weights, lse = masked_softmax(scores, visible[..., None, :], sinks)
    out = jnp.einsum("...hk,...kd->...hd", weights, rows, precision=HIGHEST)
    return out.astype(q.dtype), lse.astype(jnp.float32)
