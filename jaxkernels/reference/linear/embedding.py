"""Rows by id, and the gradient of that."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels.reference.precision import widen


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """A row that the table lacks is NaN, or arbitrary in a table of integers."""
    if table.size == 0:
        fill = jnp.nan if jnp.issubdtype(table.dtype, jnp.floating) else 0
        return jnp.full((*ids.shape, *table.shape[1:]), fill, table.dtype)
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def where_rows(condition: jax.Array, rows: jax.Array, otherwise: float) -> jax.Array:
    return jnp.where(condition[..., None], rows, otherwise)


def sum_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """An array like `table` whose row i is the sum of the `rows` with id i.

    A scatter that adds would do so in the table's type, and on a GPU in no fixed order. So sort by
    id, total each stretch of equal ids with a scan, and write each total once.
    """
    result = jnp.zeros_like(table)
    if rows.size == 0 or table.size == 0:
        return result
    order = jnp.argsort(ids.ravel(), stable=True)
    ids, sums = ids.ravel()[order], widen(rows).reshape(ids.size, -1)[order]

    def extend(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return right[0], right[1] + where_rows(left[0] == right[0], left[1], 0)

    sums = lax.associative_scan(extend, (ids, sums))[1].astype(table.dtype)
    is_last = jnp.append(ids[1:] != ids[:-1], True)
    targets = result.at[jnp.where(is_last, ids, -1)]
    return targets.add(sums, mode="drop", wrap_negative_indices=False)
