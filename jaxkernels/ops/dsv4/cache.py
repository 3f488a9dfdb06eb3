"""DeepSeek-V4's FP8 cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker, Implementation, Op, like, public
from jaxkernels.arrays.kv_cache import INFERENCE_ONLY
from jaxkernels.ops.attention.write_kv import checked_slots
from jaxkernels.ops.rope.rotation import ROTATION_AXES, dsv4_rotation, rotary_size
from jaxkernels.reference.dsv4 import cache as reference
from jaxkernels.reference.dsv4.cache import ROTARY, WIDTH

_STORE = Op(
    "dsv4_k_norm_rope_store",
    operands={"cache": "_ _", "kv": "... _", "weight": "_", **ROTATION_AXES, "slots": "..."},
    results={"cache": "_ _"},
    shapes=lambda cache, **_: {"cache": cache},
    reference=reference.k_norm_rope_store,
    split_tokens=False,
    no_derivative=INFERENCE_ONLY,
)

_READ = Op(
    "dsv4_read_cache",
    operands={"cache": "_ _", "slots": "..."},
    results={"rows": "... _"},
    shapes=lambda slots, dtype, **_: {
        "rows": like(slots, shape=(*slots.shape, WIDTH), dtype=dtype)
    },
    reference=reference.read_cache,
)


def checked_cache(check: Checker, name: str, cache: Any) -> jax.Array:
    array = check.array(name, cache)
    if array.dtype != jnp.uint8:
        check.fail(name, "be uint8", array.dtype, TypeError)
    size = reference.page_size(array.shape[1]) if array.ndim == 2 else 0
    fits = size > 0 and array.shape[1] == reference.page_bytes(size)
    check.that(fits, name, "be [pages, page_bytes], as from empty_cache", f"shape {array.shape}")
    return array


def empty_cache(num_pages: int, page_size: int) -> jax.Array:
    """Makes a zeroed cache in FlashMLA's FP8 format, as uint8 `[num_pages, page_bytes]`.

    Each token's 512 values take 584 bytes, and a page is rounded up to a multiple of 576 bytes.

    >>> jk.dsv4.empty_cache(num_pages=2, page_size=64).shape
    (2, 37440)
    """
    check = Checker("dsv4.empty_cache")
    page_bytes = reference.page_bytes(check.integer("page_size", page_size))
    return jnp.zeros((check.integer("num_pages", num_pages, minimum=0), page_bytes), jnp.uint8)


@public()
def k_norm_rope_store(
    cache: ArrayLike,
    kv: ArrayLike,
    weight: ArrayLike | None,
    positions: ArrayLike,
    table: ArrayLike,
    slots: ArrayLike,
    *,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalises each token's row, rotates its last 64 elements, and stores it in the cache.

    Args:
      cache: as from `empty_cache`. If it is donated, it is updated in place.
      kv: `[..., 512]`. A row is both a token's key and its value.
      weight: `[512]` or None, for `rms_norm`.
      positions: integers that broadcast to `[...]`.
      table: from `rope_table`, with a rotary size of 64.
      slots: `[...]`, each `page · page_size + offset`. A write that is out of range is dropped.

    Returns:
      The updated cache.

    >>> cache, table = jk.dsv4.empty_cache(2, 4), jk.rope_table(64, 16)
    >>> positions, slots = jnp.array([0]), jnp.array([5])
    >>> cache = jk.dsv4.k_norm_rope_store(cache, jnp.ones((1, 512)), None, positions, table, slots)
    >>> print(jk.dsv4.read_cache(cache, slots, jnp.float32)[0, :3])
    [1. 1. 1.]
    """
    check = Checker("dsv4.k_norm_rope_store")
    kv = check.floats("kv", kv, min_rank=1)
    tokens = kv.shape[:-1]
    check.shape("kv", kv, (*tokens, WIDTH))
    rotation = dsv4_rotation(check, positions, table, tokens, WIDTH)
    size = rotary_size(rotation["table"])
    check.that(size == ROTARY, "table", f"have a rotary size of {ROTARY}", size)
    return _STORE(
        cache=checked_cache(check, "cache", cache),
        kv=kv,
        weight=check.weight("weight", weight, WIDTH),
        slots=checked_slots(check, slots, tokens),
        eps=check.number("eps", eps, minimum=0),
        implementation=implementation,
        **rotation,
    )


@public(static=["dtype"])
def read_cache(
    cache: ArrayLike,
    slots: ArrayLike,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Decodes the rows at `slots`, `[...]`, to `[..., 512]` of `dtype`.

    A slot that is out of range gives NaN.

    >>> rows = jk.dsv4.read_cache(jk.dsv4.empty_cache(2, 4), jnp.array([5, 8]), jnp.float32)
    >>> print(rows.shape, rows[:, 0])
    (2, 512) [ 0. nan]
    """
    check = Checker("dsv4.read_cache")
    return _READ(
        cache=checked_cache(check, "cache", cache),
        slots=check.indices("slots", slots),
        dtype=check.float_dtype("dtype", dtype).name,
        implementation=implementation,
    )
