"""The paged cache of latent attention."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker
from jaxkernels._core.checks import kind_of


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class LatentCache:
    """The cache of latent attention (MLA), which `write_latent` fills and `paged_attention` reads.

    It is a pytree, paged like a `KVCache`, with one row for each token: `rows` is
    `[pages, page_size, dim]`. A row is the key of every head, and its first `value_dim` elements
    are the value. DeepSeek-V3 has 576 and 512. The two arguments are also its attributes.

    >>> cache = jk.LatentCache.zeros(num_pages=4, page_size=16, dim=24, value_dim=16)
    >>> q = jnp.ones((1, 2, 24), jnp.bfloat16)
    >>> jk.paged_attention(q, cache, jnp.array([[0]]), jnp.array([5])).shape
    (1, 2, 16)
    """

    rows: jax.Array
    value_dim: int

    def __init__(self, rows: ArrayLike, *, value_dim: int) -> None:
        check = Checker("LatentCache")
        array = rows if isinstance(rows, jax.ShapeDtypeStruct) else check.array("rows", rows)
        vars(self).update(rows=array, value_dim=check.integer("value_dim", value_dim))
        _validate(check, self)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        value_dim: int,
    ) -> "LatentCache":
        """A cache of zeros, with room for `num_pages · page_size` tokens."""
        check = Checker("LatentCache.zeros")
        pages = check.integer("num_pages", num_pages, minimum=0)
        shape = pages, check.integer("page_size", page_size), check.integer("dim", dim)
        return cls(jnp.zeros(shape, check.float_dtype("dtype", dtype)), value_dim=value_dim)

    @property
    def dtype(self) -> np.dtype:
        """The type of `rows`."""
        return self.rows.dtype

    @property
    def num_pages(self) -> int:
        """The number of pages."""
        return self.rows.shape[0]

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.rows.shape[1]

    @property
    def dim(self) -> int:
        """The elements of a row."""
        return self.rows.shape[2]

    def tree_flatten(self) -> tuple[tuple[Any], int]:
        return (self.rows,), self.value_dim

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int]:
        return [(jax.tree_util.GetAttrKey("rows"), self.rows)], self.value_dim

    @classmethod
    def tree_unflatten(cls, value_dim: int, leaves: Any) -> "LatentCache":
        cache = object.__new__(cls)  # The leaf may be a sharding or an axis, so it is not checked.
        vars(cache).update(rows=leaves[0], value_dim=value_dim)
        return cache


jax.export.register_pytree_node_serialization(
    LatentCache,
    serialized_name="jaxkernels.LatentCache",
    serialize_auxdata=lambda value_dim: b"%d" % value_dim,
    deserialize_auxdata=int,
)


def _validate(check: Checker, cache: LatentCache) -> None:
    check.float_dtype("the cache", cache.dtype)
    fits = cache.rows.ndim == 3 and cache.page_size > 0
    check.that(fits, "the cache's rows", "be [pages, page_size, dim]", f"shape {cache.rows.shape}")
    expected = f"be at most the {cache.dim} elements of a row"
    check.that(cache.value_dim <= cache.dim, "value_dim", expected, cache.value_dim)


def latent_rows(check: Checker, cache: Any, activations: DTypeLike) -> jax.Array:
    """Checks a cache against the activations' type."""
    if not isinstance(cache, LatentCache):
        check.fail("cache", "be a LatentCache", kind_of(cache), TypeError)
    _validate(check, cache)
    if cache.dtype != activations:
        expected = f"hold the activations' type, {np.dtype(activations)}"
        check.fail("cache", expected, cache.dtype, TypeError)
    return cache.rows
