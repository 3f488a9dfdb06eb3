"""The paged key-value cache."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkernels._core import Checker
from jaxkernels._core.checks import FLOAT_DTYPES, kind_of

Layout = Literal["heads_first", "tokens_first", "split"]
LAYOUTS = ("heads_first", "tokens_first", "split")
FP8_DTYPES = (np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e4m3fnuz))
_LEAVES = ("k", "v", "k_scale", "v_scale")


def _check_dtype(check: Checker, name: str, dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES + FP8_DTYPES:
        expected = "be float32, bfloat16, float16, float8_e4m3fn or float8_e4m3fnuz"
        check.fail(name, expected, dtype, TypeError)


def _shapes(
    check: Checker, layout: str, pages: int, page_size: int, heads: int, head_dim: int, dtype: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if layout == "heads_first":
        return ((heads, pages, page_size, head_dim),) * 2
    if layout == "tokens_first":
        return ((pages, page_size, heads, head_dim),) * 2
    run = 16 // np.dtype(dtype).itemsize
    check.that(head_dim % run == 0, "head_dim", f"be a multiple of {run} when split", head_dim)
    return (pages, heads, head_dim // run, page_size, run), (pages, heads, head_dim, page_size)


def _own_scale(scale: Any) -> jax.Array | None:
    """A copy, so that one array can serve as several scales, and outlive a donated cache."""
    if isinstance(scale, jax.core.Tracer):
        return jnp.asarray(scale, jnp.float32)
    return None if scale is None else jnp.array(scale, jnp.float32)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class KVCache:
    """The keys and values of past tokens, which `write_kv` stores and `paged_attention` reads.

    It is a pytree. Its memory is cut into pages of `page_size` tokens, and a sequence may own any
    pages in any order. A token's place is its slot, `page · page_size + offset`.

    | `layout` | `k` | `v` |
    |---|---|---|
    | `"heads_first"` | `[G, pages, page_size, D]` | the same |
    | `"tokens_first"` | `[pages, page_size, G, D]` | the same |
    | `"split"` | `[pages, G, D/x, page_size, x]`, `x = 16/itemsize` | `[pages, G, D, page_size]` |

    An FP8 cache holds `value / scale`. Its scales are float32, scalar or `[G]`, and 1 if None.
    The five arguments are also its attributes.

    >>> cache = jk.KVCache.zeros(num_pages=4, page_size=16, num_kv_heads=2, head_dim=8)
    >>> print(cache.k.shape, cache.dtype)
    (2, 4, 16, 8) bfloat16
    """

    k: jax.Array
    v: jax.Array
    layout: Layout
    k_scale: jax.Array | None
    v_scale: jax.Array | None

    def __init__(
        self,
        k: ArrayLike,
        v: ArrayLike,
        *,
        layout: Layout = "heads_first",
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
    ) -> None:
        check = Checker("KVCache")
        scales = {"k_scale": _own_scale(k_scale), "v_scale": _own_scale(v_scale)}
        arrays = {
            name: array if isinstance(array, jax.ShapeDtypeStruct) else check.array(name, array)
            for name, array in (("k", k), ("v", v))
        }
        vars(self).update(layout=layout, **arrays, **scales)
        validate(check, self)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        layout: Layout = "heads_first",
        k_scale: ArrayLike | None = None,
        v_scale: ArrayLike | None = None,
    ) -> "KVCache":
        """A cache of zeros, with room for `num_pages · page_size` tokens."""
        check = Checker("KVCache.zeros")
        _check_dtype(check, "dtype", check.dtype("dtype", dtype))
        shapes = _shapes(
            check,
            check.choice("layout", layout, LAYOUTS),
            check.integer("num_pages", num_pages, minimum=0),
            check.integer("page_size", page_size),
            check.integer("num_kv_heads", num_kv_heads),
            check.integer("head_dim", head_dim),
            dtype,
        )
        k, v = (jnp.zeros(shape, dtype) for shape in shapes)
        return cls(k, v, layout=layout, k_scale=k_scale, v_scale=v_scale)

    @property
    def dtype(self) -> np.dtype:
        """The type of `k` and `v`."""
        return self.k.dtype

    @property
    def num_pages(self) -> int:
        """The number of pages."""
        return self.v.shape[1 if self.layout == "heads_first" else 0]

    @property
    def page_size(self) -> int:
        """The tokens in a page."""
        return self.v.shape[{"heads_first": 2, "tokens_first": 1, "split": 3}[self.layout]]

    @property
    def num_kv_heads(self) -> int:
        """The number of KV heads, `G`."""
        return self.v.shape[{"heads_first": 0, "tokens_first": 2, "split": 1}[self.layout]]

    @property
    def head_dim(self) -> int:
        """The head size, `D`."""
        return self.v.shape[2 if self.layout == "split" else 3]

    def tree_flatten(self) -> tuple[tuple[Any, ...], Layout]:
        return (self.k, self.v, self.k_scale, self.v_scale), self.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in _LEAVES], self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> "KVCache":
        cache = object.__new__(cls)  # Leaves may be shardings or axes, so nothing is checked.
        vars(cache).update(zip(_LEAVES, leaves, strict=True), layout=layout)
        return cache


jax.export.register_pytree_node_serialization(
    KVCache,
    serialized_name="jaxkernels.KVCache",
    serialize_auxdata=str.encode,
    deserialize_auxdata=bytes.decode,
)


def validate(check: Checker, cache: KVCache) -> None:
    check.choice("layout", cache.layout, LAYOUTS)
    _check_dtype(check, "the cache", cache.dtype)
    if cache.v.dtype != cache.dtype:
        check.fail("the cache's v", f"be {cache.dtype} like its k", cache.v.dtype, TypeError)
    check.that(cache.v.ndim == 4, "the cache's v", "have 4 axes", f"shape {cache.v.shape}")
    sizes = cache.page_size, cache.num_kv_heads, cache.head_dim
    check.that(min(sizes) > 0, "the cache", "have slots, heads and elements", cache.v.shape)
    k_shape, _ = _shapes(check, cache.layout, cache.num_pages, *sizes, cache.dtype)
    check.shape(f"the {cache.layout} cache's k", cache.k, k_shape)
    for name, scale in (("k_scale", cache.k_scale), ("v_scale", cache.v_scale)):
        if scale is not None:
            check.that(cache.dtype in FP8_DTYPES, name, "be None unless FP8", cache.dtype)
            expected = f"be a scalar or have shape ({cache.num_kv_heads},)"
            check.that(scale.shape in ((), (cache.num_kv_heads,)), name, expected, scale.shape)
            if scale.dtype != jnp.float32:
                check.fail(name, "be float32", scale.dtype, TypeError)


def cache_arguments(check: Checker, cache: Any, activations: DTypeLike) -> dict[str, Any]:
    """Checks a cache against the activations' type, and gives the keywords of `CACHE_AXES`."""
    if not isinstance(cache, KVCache):
        check.fail("cache", "be a KVCache", kind_of(cache), TypeError)
    validate(check, cache)
    if cache.dtype != activations and cache.dtype not in FP8_DTYPES:
        expected = f"hold FP8 or the activations' type, {np.dtype(activations)}"
        check.fail("cache", expected, cache.dtype, TypeError)
    scales = {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    return {"k_cache": cache.k, "v_cache": cache.v, "layout": cache.layout, **scales}


_V_AXES = {"heads_first": "G _ _ _", "tokens_first": "_ _ G _", "split": "_ G _ _"}

# The operands through which an op takes a cache. Only the KV heads, G, can be split.
CACHE_AXES: dict[str, Any] = {
    "k_cache": lambda layout, **_: _V_AXES[layout] + (" _" if layout == "split" else ""),
    "v_cache": lambda layout, **_: _V_AXES[layout],
    "k_scale": "G",
    "v_scale": "G",
}
INFERENCE_ONLY = "caches are for inference; to train, use jaxkernels.attention"
