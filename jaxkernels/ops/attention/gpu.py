"""What dense attention's GPU kernels need from Python: their scratch, and shapes that suit them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._core import CONSTANTS, Shaped

# The keys' gradients need this many items to keep a large GPU busy to the end.
_ENOUGH_ITEMS = 384


def _count(length: int, size: str) -> int:
    return -(-length // CONSTANTS[size])


def scratch(q: Shaped, k: Shaped, query_segments: Any, mask: Shaped | None, **others: Any) -> int:
    """The bytes of the tables that `gpu_plan.cu` fills in, and of the queries' statistics."""
    batches = math.prod(q.shape[:-3])
    *planes, mask_heads, mask_queries, mask_keys = (1, 1, 1) if mask is None else mask.shape
    sides = [(q, k, mask_queries, mask_keys), (k, q, mask_keys, mask_queries)]
    arrays = [
        batches * _count(x.shape[-3], "attention_cell") * CONSTANTS["attention_id_range_bytes"]
        for x in (q, k)
    ]
    if "out_grad" in others:
        cells = batches * q.shape[-2] * _count(q.shape[-3], "attention_cell")
        arrays.append(cells * CONSTANTS["attention_statistics_bytes"])
    else:
        sides.pop()
    for rows, columns, mask_rows, mask_columns in sides:
        blocks = batches * _count(rows.shape[-3], "attention_item_rows")
        arrays += [blocks * rows.shape[-2] * CONSTANTS["attention_item_bytes"], 8]  # and counters
        if mask is not None:  # A word for each row of a cell, and a byte for the cell.
            lines = math.prod(planes) * mask_heads * _count(mask_columns, "attention_cell")
            arrays += [8 * lines * mask_rows, lines * _count(mask_rows, "attention_cell")]
        if mask is not None or query_segments is not None:
            row_bytes = (
                _count(columns.shape[-3], "attention_cell"),
                CONSTANTS["attention_span_bytes"],
            )
            arrays += [blocks * mask_heads * size for size in row_bytes]
    return sum(size + CONSTANTS["attention_scratch_alignment"] for size in arrays)


def _in_whole_chunks(x: jax.Array) -> jax.Array:
    """The kernels move heads 16 bytes at a time. Zeros change no product."""
    extra = -x.shape[-1] % (16 // x.dtype.itemsize)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def forward(kernel: Callable[..., Any], **arguments: Any) -> tuple[jax.Array, jax.Array]:
    out, lse = kernel(**arguments | {name: _in_whole_chunks(arguments[name]) for name in "qkv"})
    return out[..., : arguments["v"].shape[-1]], lse


def _key_copies(q: Shaped, k: Shaped) -> int:
    """One item sums over all of a KV head's query heads. With few items, copies share them out."""
    items = math.prod(k.shape[:-3]) * _count(k.shape[-3], "attention_item_rows") * k.shape[-2]
    if jax.export.is_symbolic_dim(items) or jax.export.is_symbolic_dim(q.shape[-3]):
        return 1
    group = q.shape[-2] // k.shape[-2]
    if q.shape[-3] * group <= 1024:  # An item is then shorter than the copies' launches.
        return 1
    divisors = (n for n in range(1, group) if group % n == 0)
    return next((n for n in divisors if n * items >= _ENOUGH_ITEMS), group)


def backward(kernel: Callable[..., Any], **arguments: Any) -> list[jax.Array]:
    q, k, v = (arguments[name] for name in "qkv")
    if arguments["lse_grad"] is not None:
        # Merging by lse sends NaN to rows that see nothing, and a product with 0 would keep it.
        empty = arguments["lse"][..., None] == -jnp.inf
        arguments["out_grad"] = jnp.where(empty, 0, arguments["out_grad"])
    copies = _key_copies(q, k)
    arguments |= {name: jnp.repeat(arguments[name], copies, axis=-2) for name in "kv"}
    arguments |= {n: _in_whole_chunks(arguments[n]) for n in ("q", "k", "v", "out", "out_grad")}
    q_grad, k_grad, v_grad, _ = kernel(**arguments)

    def summed(grad: jax.Array, like: jax.Array) -> jax.Array:
        parts = grad[..., : like.shape[-1]].reshape(*like.shape[:-1], copies, like.shape[-1])
        return parts[..., 0, :] if copies == 1 else parts.sum(axis=-2)

    return [q_grad[..., : q.shape[-1]], summed(k_grad, k), summed(v_grad, v)]
