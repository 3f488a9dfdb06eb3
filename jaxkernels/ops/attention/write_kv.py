"""Writes keys and values to a paged cache."""

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, Op, public
from jaxkernels.arrays.kv_cache import CACHE_AXES, INFERENCE_ONLY, KVCache, cache_arguments
from jaxkernels.reference.attention import write_kv as reference

CACHE_RESULTS = {name: CACHE_AXES[name] for name in ("k_cache", "v_cache")}

_WRITE_KV = Op(
    "write_kv",
    operands={**CACHE_AXES, "k": "... G _", "v": "... G _", "slots": "..."},
    results=CACHE_RESULTS,
    shapes=lambda k_cache, v_cache, **_: {"k_cache": k_cache, "v_cache": v_cache},
    reference=reference.write_kv,
    split_tokens=False,
    no_derivative=INFERENCE_ONLY,
)


def checked_slots(check: Checker, slots: ArrayLike, tokens: tuple[int, ...]) -> jax.Array:
    array = check.indices("slots", slots)
    check.shape("slots", array, tokens)
    return array


def updated(cache: KVCache, k: jax.Array, v: jax.Array) -> KVCache:
    return KVCache(k, v, layout=cache.layout, k_scale=cache.k_scale, v_scale=cache.v_scale)


@public()
def write_kv(
    cache: KVCache,
    k: ArrayLike,
    v: ArrayLike,
    slots: ArrayLike,
    *,
    implementation: Implementation = None,
) -> KVCache:
    """Stores new tokens' keys and values in a cache, and returns the updated cache.

    Under `jax.jit`, donate the cache, so that it is updated in place and not copied.

    Args:
      k: `[..., G, D]`, of the cache's type unless that is FP8.
      v: like `k`.
      slots: `[...]`, where each token goes: `page · page_size + offset`. A write to a slot that is
        out of range is dropped, so −1 marks padding.

    >>> cache = jk.KVCache.zeros(2, 2, 1, 1, jnp.float32)  # 2 pages of 2 tokens
    >>> k = v = jnp.array([7.0, 8.0]).reshape(2, 1, 1)
    >>> cache = jax.jit(jk.write_kv, donate_argnums=0)(cache, k, v, jnp.array([3, -1]))
    >>> print(cache.k.ravel())
    [0. 0. 0. 7.]
    """
    check = Checker("write_kv")
    k = check.floats("k", k, min_rank=2)
    arguments = cache_arguments(check, cache, k.dtype)
    check.shape("k", k, (*k.shape[:-2], cache.num_kv_heads, cache.head_dim))
    stored = _WRITE_KV(
        k=k,
        v=check.matching("v", v, k),
        slots=checked_slots(check, slots, k.shape[:-2]),
        implementation=implementation,
        **arguments,
    )
    return updated(cache, *stored)
