"""DeepSeek-V4's attention over listed slots of its FP8 caches."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Implementation, Op, public
from jaxkernels.arrays.kv_cache import INFERENCE_ONLY
from jaxkernels.ops.attention import shared
from jaxkernels.ops.dsv4.cache import checked_cache
from jaxkernels.reference.dsv4 import sparse_attention as reference
from jaxkernels.reference.dsv4.cache import WIDTH

_SPARSE_ATTENTION = Op(
    "dsv4_sparse_attention",
    operands={
        "q": "... H _",
        "cache": "_ _",
        "indices": "... _",
        "extra_cache": "_ _",
        "extra_indices": "... _",
        "sinks": "H",
    },
    results={"out": "... H _", "lse": "... H"},
    shapes=shared.out_and_lse,
    reference=reference.sparse_attention,
    no_derivative=INFERENCE_ONLY,
    scratch=shared.tile_scratch,
)


def _checked_indices(check: Checker, name: str, value: Any, tokens: tuple[int, ...]) -> jax.Array:
    indices = check.indices(name, value)
    fits = indices.ndim > 0 and indices.shape[:-1] == tokens
    check.that(fits, name, f"have q's token axes, {tokens}, and one more", f"shape {indices.shape}")
    return indices


@public(traced=("extra_cache", "extra_indices", "sinks"))
def sparse_attention(
    q: ArrayLike,
    cache: ArrayLike,
    indices: ArrayLike,
    *,
    extra_cache: ArrayLike | None = None,
    extra_indices: ArrayLike | None = None,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention in which each token names its own keys. A cache row is both key and value.

    Args:
      q: `[..., H, 512]`.
      cache: pages as from `empty_cache`.
      indices: `[..., K]` slots, with -1 for none. Any other slot that is out of range gives NaN.
      extra_cache: a second cache, of any page size, whose keys join the same softmax.
      extra_indices: its slots, `[..., K2]`.
      scale: of the scores, `512 ** -0.5` by default.
      sinks: `[H]`, one more logit in the softmax's denominator.
      return_lse: also return the float32 `[..., H]` log-sum-exp of the scores, without the sink.

    Returns:
      An array like `q`, or `(out, lse)`. A token with no slots gives zeros and `-inf`.

    >>> indices = jnp.array([[0, 1, 5], [2, -1, -1]])  # 2 tokens, which see 3 keys and 1
    >>> jk.dsv4.sparse_attention(jnp.ones((2, 4, 512)), jk.dsv4.empty_cache(2, 4), indices).shape
    (2, 4, 512)
    """
    check = Checker("dsv4.sparse_attention")
    q = check.floats("q", q, min_rank=2)
    check.shape("q", q, (*q.shape[:-1], WIDTH))
    tokens = q.shape[:-2]
    paired = (extra_cache is None) == (extra_indices is None)
    check.that(paired, "extra_cache and extra_indices", "be given together", "only one")
    if extra_cache is not None:
        extra_cache = checked_cache(check, "extra_cache", extra_cache)
        extra_indices = _checked_indices(check, "extra_indices", extra_indices, tokens)
    out, lse = _SPARSE_ATTENTION(
        q=q,
        cache=checked_cache(check, "cache", cache),
        indices=_checked_indices(check, "indices", indices, tokens),
        extra_cache=extra_cache,
        extra_indices=extra_indices,
        sinks=check.weight("sinks", sinks, q.shape[-2]),
        scale=shared.score_scale(check, scale, WIDTH),
        implementation=implementation,
    )
    return (out, lse) if check.flag("return_lse", return_lse) else out
