"""The table, positions and options that every op of the RoPE family takes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jaxkernels._core import Checker, Shaped
from jaxkernels.ops.linear.embedding import embedding

ROTATION_AXES: dict[str, Any] = {
    "positions": lambda mrope_section=None, **_: "..." if mrope_section is None else "_ ...",
    "table": "_ _",
}


def _table_rows(table: jax.Array, positions: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(table):
        return jax.lax.complex(*(_table_rows(part, positions) for part in (table.real, table.imag)))
    return embedding(table, positions, jnp.float32)


# A plain gather's gradient would add up a row's uses in the table's type, and on a GPU in no fixed
# order. That of `embedding` does neither.
TABLE_TANGENTS = {"look_up": _table_rows}


def rotary_size(table: Shaped) -> int:
    return table.shape[1] * (2 if jnp.issubdtype(table.dtype, jnp.complexfloating) else 1)


def _checked_table(check: Checker, table: ArrayLike, head_dim: int) -> jax.Array:
    array = check.array("table", table)
    if not jnp.iscomplexobj(array):
        check.floats("table", array)
    expected = "be [positions, R], or complex [positions, R/2], and not empty"
    check.that(array.ndim == 2 and array.size > 0, "table", expected, f"shape {array.shape}")
    size = rotary_size(array)
    expected = f"have an even rotary size of at most the head size, {head_dim}"
    check.that(size % 2 == 0 and size <= head_dim, "table", expected, size)
    return array


def _checked_section(check: Checker, section: Any, pairs: int) -> tuple[int, ...]:
    is_triple = isinstance(section, Sequence) and len(section) == 3
    check.that(is_triple, "mrope_section", "be (time, height, width)", section)
    sizes = tuple(check.integer("mrope_section", size, minimum=0) for size in section)
    check.that(sum(sizes) == pairs, "mrope_section", f"sum to R/2 = {pairs}", sizes)
    return sizes


def rotation_arguments(
    check: Checker,
    positions: ArrayLike,
    table: ArrayLike,
    tokens: tuple[int, ...],
    head_dim: int,
    interleaved: bool,
    rotary_last: bool,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> dict[str, Any]:
    """Checks these, and gives them as an op's keywords."""
    table = _checked_table(check, table, head_dim)
    positions = check.indices("positions", positions)
    if mrope_section is None:
        check.that(not mrope_interleaved, "mrope_interleaved", "come with mrope_section", True)
    else:
        mrope_section = _checked_section(check, mrope_section, rotary_size(table) // 2)
        tokens = (3, *tokens)
        fits = positions.ndim == len(tokens) and positions.shape[0] == 3
        expected = f"have shape {tokens} with mrope_section (for plain text, leave that out)"
        check.that(fits, "positions", expected, positions.shape)
    return {
        "positions": check.broadcast("positions", positions, tokens),
        "table": table,
        "interleaved": check.flag("interleaved", interleaved),
        "rotary_last": check.flag("rotary_last", rotary_last),
        "inverse": check.flag("inverse", inverse),
        "mrope_section": mrope_section,
        "mrope_interleaved": check.flag("mrope_interleaved", mrope_interleaved),
    }


dsv4_rotation = partial(rotation_arguments, interleaved=True, rotary_last=True)


def weight_grad_scratch(
    backend: str, q_out_grad: Shaped, wrt: tuple[str, ...], **_: Any
) -> dict[str, Shaped]:
    """Rows of partial sums for the two norm weights: one for each run of tokens, or GPU block."""
    if "q_weight" not in wrt and "k_weight" not in wrt:
        return {}
    *heads, head_dim = q_out_grad.shape
    most = 64 if backend == "cpu" else 2048
    rows = min_dim(max_dim(math.prod(heads) // 4, 1), most)
    return {"partials": jax.ShapeDtypeStruct((2, rows, head_dim), jnp.float32)}
