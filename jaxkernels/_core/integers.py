"""Narrows 64-bit integers to the kernels' int32, without wrapping any into range.

With x64 off, JAX keeps the low half of a NumPy integer, so 2**32 + 1 becomes 1. It does so in
`jnp.asarray` and at the edge of every transformation, so host values are narrowed before those.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_INT32 = np.iinfo(np.int32)


def _is_wide_on_host(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy and value.dtype.kind in "iu" and value.dtype.itemsize == 8


def saturated(array: Any) -> Any:
    """A NumPy or JAX array of integers, as the nearest int32."""
    limits = jnp.iinfo(array.dtype)
    if limits.max > _INT32.max:
        array = array.clip(max(limits.min, _INT32.min), _INT32.max)
    return array.astype(np.int32)


def _saturate_leaf(value: Any) -> Any:
    if isinstance(value, int) and not isinstance(value, bool):
        return min(max(int(value), _INT32.min), _INT32.max)
    return saturated(value) if _is_wide_on_host(value) else value


def saturate_indices(tree: Any) -> Any:
    """`tree`, with each Python or 64-bit NumPy integer in it replaced by the nearest int32."""
    return jax.tree.map(_saturate_leaf, tree)


def _renumber_leaf(value: Any) -> Any:
    value = np.asarray(value) if type(value) is int else value
    if not _is_wide_on_host(value):
        return value
    return np.unique(value, return_inverse=True)[1].reshape(value.shape).astype(np.int32)


def renumber_labels(labels: Any) -> Any:
    """Labels are only compared, so an array of 64-bit NumPy ones is numbered afresh."""
    # The items of a list, numbered one at a time, would all become 0.
    return jax.tree.map(_renumber_leaf, labels, is_leaf=lambda node: isinstance(node, list | tuple))


def ranks(labels: jax.Array) -> jax.Array:
    """For each label, how many distinct ones in its row are smaller."""
    # Sorts alone, since a gather or a scatter would need to be told the result's sharding.
    rows = jnp.atleast_1d(labels)
    places = jnp.zeros_like(rows, jnp.int32) + jax.lax.broadcasted_iota(
        jnp.int32, rows.shape, rows.ndim - 1
    )
    ordered, places = jax.lax.sort((rows, places))
    steps = jnp.concatenate([ordered[..., :1], ordered[..., :-1]], -1) != ordered
    counts = jnp.cumsum(steps, -1, jnp.int32)
    return jax.lax.sort((places, counts))[1].reshape(labels.shape)
