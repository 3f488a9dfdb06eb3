"""The arguments that say which tokens of a recurrent op belong together."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkernels._core import Checker

RAGGED_AXES = {"slots": "_", "context_lens": "_", "query_starts": "_"}


def inference_only(dense_op: str) -> str:
    return f"pools of states are for inference; to train, use jaxkernels.{dense_op}"


def checked_ragged(
    check: Checker, tokens: int, slots: Any, context_lens: Any, query_starts: Any
) -> dict[str, jax.Array | None]:
    slots, lengths = check.indices("slots", slots), check.indices("context_lens", context_lens)
    check.that(slots.ndim == 1, "slots", "have one entry for each sequence", f"shape {slots.shape}")
    check.shape("context_lens", lengths, slots.shape)
    if query_starts is None:
        expected = f"have an entry for each of the {tokens} tokens, or come with query_starts"
        check.that(slots.shape[0] == tokens, "slots", expected, f"shape {slots.shape}")
    else:
        query_starts = check.indices("query_starts", query_starts)
        check.shape("query_starts", query_starts, (slots.shape[0] + 1,))
    return {"slots": slots, "context_lens": lengths, "query_starts": query_starts}


def checked_states(
    check: Checker, states: ArrayLike, shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    pool = check.floats("states", states, min_rank=1)
    if pool.dtype != dtype:
        check.fail("states", f"be {dtype}", pool.dtype, TypeError)
    check.shape("states", pool, (pool.shape[0], *shape))
    return pool
