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
    """The cache with `rows`, `[..., dim]`, stored at `slots`.

    A donated cache is updated in place. A write to a slot that is out of range is dropped.
    """
    check = Checker("write_latent")
    new: jax.Array = check.floats("rows", rows, min_rank=1)
    before = latent_rows(check, cache, new.dtype)
    check.shape("rows", new, (*new.shape[:-1], cache.dim))
    places = checked_slots(check, slots, new.shape[:-1])
    after = _WRITE_LATENT(cache=before, rows=new, slots=places, implementation=implementation)
    return LatentCache(after, value_dim=cache.value_dim)
