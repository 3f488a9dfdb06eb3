"""Writes rows to a latent cache."""

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, Op, public
from jaxkernels.arrays.kv_cache import INFERENCE_ONLY
from jaxkernels.arrays.latent_cache import LatentCache, latent_rows
from jaxkernels.ops.attention.write_kv import checked_slots
from jaxkernels.reference.attention import write_kv as reference

_WRITE_LATENT = Op(
    "write_latent",
    operands={"cache": "_ _ _", "rows": "... _", "slots": "..."},
    results={"cache": "_ _ _"},
    shapes=lambda cache, **_: {"cache": cache},
    reference=reference.write_latent,
    split_tokens=False,
    no_derivative=INFERENCE_ONLY,
)


@public()
def write_latent(
    cache: LatentCache, rows: ArrayLike, slots: ArrayLike, *, implementation: Implementation = None
) -> LatentCache:
    """Stores new tokens' rows in a `LatentCache`, and returns the updated cache.

    Under `jax.jit`, donate the cache, so that it is updated in place and not copied.

    Args:
      rows: `[..., dim]`, of the cache's type.
      slots: `[...]`, as in `write_kv`. A write to a slot that is out of range is dropped.

    >>> cache = jk.LatentCache.zeros(2, 4, 3, jnp.float32, value_dim=2)  # 2 pages of 4 tokens
    >>> cache = jk.write_latent(cache, jnp.array([[1.0, 2.0, 3.0]]), jnp.array([5]))
    >>> print(cache.rows[1, 1])
    [1. 2. 3.]
    """
    check = Checker("write_latent")
    new: jax.Array = check.floats("rows", rows, min_rank=1)
    before = latent_rows(check, cache, new.dtype)
    check.shape("rows", new, (*new.shape[:-1], cache.dim))
    places = checked_slots(check, slots, new.shape[:-1])
    after = _WRITE_LATENT(cache=before, rows=new, slots=places, implementation=implementation)
    return LatentCache(after, value_dim=cache.value_dim)
