"""Attention over a paged cache: decode, prefill and mixed batches."""

import math
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkernels._core import CONSTANTS, Checker, Implementation, Op, Shaped, like, public
from jaxkernels._core.checks import kind_of
from jaxkernels._core.exactness import checked_exact, refuse
from jaxkernels.arrays.kv_cache import (
    CACHE_AXES,
    FP8_DTYPES,
    INFERENCE_ONLY,
    KVCache,
    cache_arguments,
)
from jaxkernels.arrays.latent_cache import LatentCache, latent_rows
from jaxkernels.ops.attention import pieces, shared
from jaxkernels.reference.attention import paged_attention as reference

_GPU_BLOCKS = 1024  # more than any GPU runs at once
_GPU_PIECES = 384  # of prefill, which fill a large GPU twice
_CPU_PIECES = 64  # decode splits contexts until there are this many tasks


def _scratch(
    backend: str,
    q: Shaped,
    kv_heads: int,
    page_size: int,
    tile_dim: int,
    block_tables: Shaped,
    query_starts: Shaped | None,
    **_: Any,
) -> dict[str, Shaped]:
    """Room for the partial sums of split contexts. It does not grow with the cache."""
    heads, head_dim = q.shape[-2:]
    sequences = max(math.prod(block_tables.shape[:-1]), 1)
    capacity = max(block_tables.shape[-1] * page_size, 1)
    if backend == "cpu":
        most = capacity // CONSTANTS["attention_cpu_min_piece_keys"]
        pieces = min(_CPU_PIECES // (sequences * kv_heads), most)
        piece = shared.cpu_padded_dim(head_dim) + CONSTANTS["attention_cpu_piece_statistics"]
        size = sequences * heads * pieces * piece
        partials = {"partials": shared.floats(size)} if pieces > 1 else {}
        return {"scratch": shared.cpu_scratch(head_dim), **partials}
    group, tokens = heads // kv_heads, 1 if query_starts is None else q.shape[-3]
    blocks = kv_heads * -(-group // CONSTANTS["attention_decode_rows"])  # of a worker
    workers = min(max(_GPU_BLOCKS // blocks, 1), sequences * -(-capacity // 64))
    padding = CONSTANTS["attention_partial_padding"]
    decoded = max(min(CONSTANTS["attention_decode_rows"] // group, tokens), 1)
    row = tile_dim + padding
    scratch = {"scratch": shared.floats(workers, padding + 2 * decoded * heads * row)}
    if tokens > decoded and capacity >= 2 * CONSTANTS["attention_shortest_piece"]:
        # Prefill cuts as many pieces as it has room for, of a block of up to 128 rows.
        rows = 32 if tile_dim >= CONSTANTS["attention_widest_tile"] else 128
        scratch["partials"] = shared.floats(_GPU_PIECES * min(tokens * group, rows) * row)
    return scratch


def _sizes(v_cache: Shaped, layout: Any, **_: Any) -> dict[str, Any]:
    cache = KVCache.tree_unflatten(layout, (None, v_cache, None, None))
    tile_dim = max(CONSTANTS["attention_narrowest_tile"], 1 << (cache.head_dim - 1).bit_length())
    tile_dim = min(tile_dim, CONSTANTS["attention_widest_tile"])
    return {"kv_heads": cache.num_kv_heads, "page_size": cache.page_size, "tile_dim": tile_dim}


def _lower(backend: str, shares_pages: bool | None = None, **arguments: Any) -> Any:
    is_empty = 0 in arguments["q"].shape + arguments["context_lens"].shape
    if backend != "cpu" and not is_empty and (arguments.get("exact") or shares_pages):
        return pieces.attend(**_sizes(**arguments), **arguments)
    return _PAGED_ATTENTION.call_kernel(backend, **arguments)


def _reference(
    exact: bool | None = None, shares_pages: bool | None = None, **arguments: Any
) -> Any:
    return reference.paged_attention(**arguments)


def _latent_scratch(backend: str, cache: Shaped, **rest: Any) -> dict[str, Shaped]:
    tile_dim = CONSTANTS["attention_widest_tile"]
    return _scratch(backend, kv_heads=1, page_size=cache.shape[1], tile_dim=tile_dim, **rest)


def _latent_shapes(q: Shaped, value_dim: int, **_: Any) -> dict[str, Shaped]:
    return shared.out_and_lse(like(q, shape=(*q.shape[:-1], value_dim)))


def _op(name: str, cache_axes: dict[str, Any], **functions: Any) -> Op:
    """The token axes are those that `vmap` adds: whole batches that share the cache."""
    batch = {"block_tables": "... _ _", "context_lens": "... _", "query_starts": "... _"}
    return Op(
        name,
        operands={"q": "... _ G _", **cache_axes, **batch, "alibi_slopes": "G", "sinks": "G"},
        results={"out": "... _ G _", "lse": "... _ G"},
        no_derivative=INFERENCE_ONLY,
        read_early=(*batch, "plan"),
        **functions,
    )


_PAGED_ATTENTION: Op = _op(
    "paged_attention",
    CACHE_AXES,
    shapes=shared.out_and_lse,
    reference=_reference,
    scratch=lambda backend, **arguments: _scratch(backend, **_sizes(**arguments), **arguments),
    lower=_lower,
)
_LATENT_ATTENTION = _op(
    "latent_attention",
    {"cache": "_ _ _"},
    shapes=_latent_shapes,
    reference=reference.latent_attention,
    scratch=_latent_scratch,
)


@public(traced=("query_starts", "alibi_slopes", "sinks"))
def paged_attention(
    q: ArrayLike,
    cache: KVCache | LatentCache,
    block_tables: ArrayLike,
    context_lens: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    scale: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    exact: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention for inference: the new tokens of `S` sequences attend to their keys in a cache.

    It is causal, and the new tokens' own keys and values must already have been written. One call
    can decode (one new token for each sequence), prefill (many), or mix the two.

    Args:
      q: `[S, H, D]` to decode, or `[T, H, D]` with `query_starts`.
      cache: the keys and values. Head `h` reads KV head `h // (H/G)`. All heads read the same rows
        of a `LatentCache`, and the result's head size is then its `value_dim`.
      block_tables: `[S, max_pages]`, the pages that hold each sequence, in order.
      context_lens: `[S]`, each sequence's length, counting its new tokens.
      query_starts: `[S + 1]`, from 0 and never falling. Sequence `s` owns the rows of `q` from
        `query_starts[s]` up to `query_starts[s + 1]`, which are its last tokens. Any further rows
        are padding.
      scale: multiplies the scores. It is `D ** -0.5` by default.
      alibi_slopes: `[H]`. Adds `slope · (key position − query position)` to the capped scores.
      window: a query sees only this many keys, its own included.
      softcap: turns a score `z` into `softcap · tanh(z / softcap)`.
      sinks: `[H]`, one more logit for each head in the softmax's denominator.
      return_lse: also return the float32 `[T, H]` log-sum-exp of the scores, without the sink.
      exact: a query's result is the same to the bit in any batch, chunk and page size, and in
        `attention`. It is for a `KVCache` that is not FP8, with heads of up to 256.

    Returns:
      An array like `q`, or `(out, lse)`. A query that sees no key gives zeros and `-inf`; one that
      meets a bad page id or length gives NaN.

    >>> cache = jk.KVCache.zeros(4, 2, 1, 1, jnp.float32)  # 4 pages of 2 tokens
    >>> k, v = jnp.zeros((3, 1, 1)), jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
    >>> cache = jk.write_kv(cache, k, v, jnp.array([6, 7, 2]))  # all of page 3, then page 1
    >>> q, pages, lengths = jnp.zeros((1, 1, 1)), jnp.array([[3, 1]]), jnp.array([3])
    >>> print(jk.paged_attention(q, cache, pages, lengths))  # the mean of the values
    [[[5.]]]
    """
    check = Checker("paged_attention")
    q = check.floats("q", q)
    check.that(q.ndim == 3, "q", "be [tokens, heads, head_dim]", f"shape {q.shape}")
    exactness = checked_exact(check, exact, implementation, q.dtype)
    if not isinstance(cache, KVCache | LatentCache):
        check.fail("cache", "be a KVCache or a LatentCache", kind_of(cache), TypeError)
    if isinstance(cache, LatentCache):
        if exactness.pop("exact"):
            refuse(check, "latent attention")
        op = _LATENT_ATTENTION
        stored: dict[str, Any] = {
            "cache": latent_rows(check, cache, q.dtype),
            "value_dim": cache.value_dim,
        }
        shared.check_heads(check, q, 1, cache.dim)
    else:
        op, stored = _PAGED_ATTENTION, cache_arguments(check, cache, q.dtype)
        shared.check_heads(check, q, cache.num_kv_heads, cache.head_dim)
        if exactness["exact"]:
            shared.check_exact_heads(check, cache.head_dim)
            if cache.dtype in FP8_DTYPES:
                refuse(check, "FP8 caches")
        shares_pages = query_starts is None and pieces.can_share(q.shape[1], cache)
        stored["shares_pages"] = shares_pages or None  # Kernels never see an option that is None.

    tables = check.indices("block_tables", block_tables)
    check.that(tables.ndim == 2, "block_tables", "be [sequences, max_pages]", tables.shape)
    lengths = check.indices("context_lens", context_lens)
    check.shape("context_lens", lengths, tables.shape[:1])
    starts: jax.Array | None = None
    if query_starts is None:
        expected = f"have a row for each of the {len(tables)} sequences, or come with query_starts"
        check.that(len(q) == len(tables), "q", expected, f"shape {q.shape}")
    else:
        starts = check.indices("query_starts", query_starts)
        check.shape("query_starts", starts, (len(tables) + 1,))

    out, lse = op(
        q=q,
        block_tables=tables,
        context_lens=lengths,
        query_starts=starts,
        alibi_slopes=check.weight("alibi_slopes", alibi_slopes, q.shape[1]),
        sinks=check.weight("sinks", sinks, q.shape[1]),
        **exactness,
        **stored,
        **shared.score_options(check, q.shape[-1], scale, window, softcap),
    )
    return (out, lse) if check.flag("return_lse", return_lse) else out
