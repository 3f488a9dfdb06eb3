"""Products in which each row has its own matrix, and the layer made of two of them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels.reference.linear.linear import matmul
from jaxkernels.reference.precision import round_to, widen
from jaxkernels.reference.swiglu import Coefficients, swiglu

# From some groups' numbers to their dense matrices, [n, out, in].
Matrices = Callable[[jax.Array], jax.Array]


def grouped_product(rows: jax.Array, ids: jax.Array, matrices: Matrices, groups: int) -> jax.Array:
    """`matrices(id) @ row` for each row, in at least float32. An id out of range gives zeros.

    Each group's rows are padded to whole blocks, so the work is at most twice what is needed.
    """
    count = rows.shape[0]
    size, blocks = jax.core.max_dim(-(-count // groups), 1), jax.core.min_dim(count, 2 * groups)
    is_own = ids[:, None] == jnp.arange(groups)
    taken = -(-is_own.sum(0) // size)
    ends = jnp.cumsum(taken)
    slots = jnp.where(is_own, (ends - taken) * size + jnp.cumsum(is_own, 0) - 1, 0).sum(1)
    slots = jnp.where(is_own.any(1), slots, blocks * size)
    padded = jnp.zeros((blocks * size, rows.shape[1]), rows.dtype).at[slots].set(rows, mode="drop")
    owners = jnp.minimum((jnp.arange(blocks)[:, None] >= ends).sum(1), groups - 1)
    multiply = jax.vmap(lambda block, matrix: matmul(block, matrix, (1, 1)))
    y = multiply(padded.reshape(blocks, size, rows.shape[1]), matrices(owners))
    return y.reshape(blocks * size, y.shape[2]).at[slots].get(mode="fill", fill_value=0)


def group_starts(group_sizes: jax.Array, rows: Any) -> tuple[jax.Array, jax.Array]:
    """The `[..., E + 1]` edges of the groups, and the `[..., 1]` value for rows in no group.

    That value is 0. Bad sizes make it NaN, and leave every group empty.
    """
    sizes = jnp.clip(group_sizes, -1, rows + 1)
    starts = jnp.cumulative_sum(sizes, axis=-1, include_initial=True, dtype=jnp.int32)
    is_bad = (sizes < 0).any(-1, keepdims=True) | (starts > rows).any(-1, keepdims=True)
    return jnp.where(is_bad, 0, starts), jnp.where(is_bad, jnp.float32(jnp.nan), 0)


def group_ids(starts: jax.Array, rows: Any) -> jax.Array:
    return (jnp.arange(rows)[:, None] >= starts[..., None, 1:]).sum(-1, dtype=jnp.int32)


def ragged_dot(lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, dtype: str) -> jax.Array:
    starts, fill = group_starts(group_sizes, lhs.shape[-2])
    ids = group_ids(starts, lhs.shape[-2])
    rows = lhs.reshape(math.prod(ids.shape), lhs.shape[-1])
    y = grouped_product(rows, ids.ravel(), lambda groups: rhs[groups].mT, rhs.shape[0])
    return (y.reshape(*ids.shape, rhs.shape[2]) + fill[..., None]).astype(dtype)


def fitted(x: jax.Array, width: int) -> jax.Array:
    """With zeros added to its last axis, or its end cut off, as an FP8 weight's padding needs."""
    if width == x.shape[-1]:
        return x
    edges = [*[(0, 0, 0)] * (x.ndim - 1), (0, width - x.shape[-1], 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate_up: Callable[[jax.Array, jax.Array], jax.Array],
    down: Callable[[jax.Array, jax.Array], jax.Array],
    count: int,
    activation: Coefficients,
    half: int,
) -> tuple[jax.Array, jax.Array]:
    """The layer's result, unrounded, and the halves of its first product.

    `gate_up` and `down` take rows and their ids, and give products with any bias added.
    """
    rows = math.prod(ids.shape)
    inputs = jnp.broadcast_to(x[..., None, :], (*ids.shape, x.shape[-1]))
    halves = round_to(gate_up(inputs.reshape(rows, x.shape[-1]), ids.ravel()), x.dtype)
    y = down(swiglu(halves, None, "first", half, activation), ids.ravel())
    is_used = (ids >= 0) & (ids < count)
    y = y.reshape(*ids.shape, y.shape[1]) * jnp.where(is_used, widen(weights), 0)[..., None]
    nan_if_bad = jnp.where((is_used | (ids == -1)).all(-1, keepdims=True), 0, jnp.nan)
    return y.sum(-2) + nan_if_bad.astype(y.dtype), halves.reshape(*ids.shape, halves.shape[1])
