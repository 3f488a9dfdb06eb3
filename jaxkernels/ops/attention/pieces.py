"""A GPU's decode by pieces at fixed positions, which is exact, and reads shared pages once."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import CONSTANTS, call_handler
from jaxkernels.arrays.kv_cache import FP8_DTYPES, KVCache
from jaxkernels.ops.attention import shared

# The engine sets this where many neighbouring sequences start on the same pages. Where none do, the
# usual decode is a tenth faster.
SHARES_PAGES = jax.make_user_context(False)
_MOST_QUERIES = 64  # of all sequences, if each has room for several


def can_share(heads: int, cache: KVCache) -> bool:
    """Whether that is set, and a tile holds the rows of two sequences."""
    fits = 2 * heads <= CONSTANTS["attention_decode_rows"] * cache.num_kv_heads
    is_usual = cache.dtype not in FP8_DTYPES and cache.head_dim <= shared.WIDEST_EXACT_HEAD
    return SHARES_PAGES.value and fits and is_usual


def _most_pieces(keys: int) -> int:
    """For a sequence of so many, as `attention/pieces.h` cuts it."""
    units = max(-(-keys // CONSTANTS["attention_first_piece_keys"]), 1)
    each = CONSTANTS["attention_pieces_a_doubling"]
    return min(units, each * ((units // each).bit_length() + 1))


def attend(
    kv_heads: int,
    page_size: int,
    tile_dim: int,
    layout: str,
    scale: float,
    softcap: float | None,
    window: int | None,
    exact: bool | None,
    **operands: Any,
) -> tuple[jax.Array, jax.Array]:
    """The plan depends on no layer's values, so XLA makes it once for all of them."""
    batch = {name: operands[name] for name in ("block_tables", "context_lens", "query_starts")}
    q, sequences = operands["q"], batch["context_lens"].size
    tokens, heads = q.shape[-3:-1]
    fitting = min(
        CONSTANTS["attention_decode_rows"] * kv_heads // heads, _MOST_QUERIES // sequences
    )
    queries = 1 if batch["query_starts"] is None else max(min(fitting, tokens), 1)
    pieces = sequences * _most_pieces(batch["block_tables"].shape[-1] * page_size)

    options = {"window": window, "decode_queries": queries}
    size = (1 + pieces) * CONSTANTS["attention_piece_record_bytes"]
    operands |= call_handler(
        "plan_pieces",
        batch,
        {"plan": jax.ShapeDtypeStruct((size,), jnp.uint8)},
        tokens=tokens,
        group=heads // kv_heads,
        page_size=page_size,
        may_share=operands["alibi_slopes"] is None,  # A slope needs each row's own position.
        **options,
    )
    row = tile_dim + CONSTANTS["attention_partial_padding"]
    results = shared.out_and_lse(q) | shared.tile_scratch("gpu", q)
    results["partials"] = shared.floats(math.prod((pieces, queries, heads, row)))
    options |= {"layout": layout, "scale": scale, "softcap": softcap, "exact": exact}  # type: ignore[dict-item]
    found = call_handler("paged_attention", operands, results, **options)
    return found["out"], found["lse"]
