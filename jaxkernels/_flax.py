"""What the NNX and Linen layers share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

import jaxkernels as jk
from jaxkernels._core import renumber_labels, saturate_indices


def _is_field(node: Any) -> bool:
    """An absent field is stored too, so that restoring never drops one, such as a cache's scale."""
    return not isinstance(node, jk.KVCache | jk.QuantizedTensor)


def _to_state_dict(value: Any) -> dict[str, Any]:
    return {path[0].name: field for path, field in jax.tree.leaves_with_path(value, _is_field)}


def _from_state_dict(target: Any, state: dict[str, Any]) -> Any:
    fields = serialization.from_state_dict(_to_state_dict(target), state)
    return jax.tree.unflatten(jax.tree.structure(target, _is_field), fields.values())


for _kind in (jk.KVCache, jk.QuantizedTensor):
    serialization.register_serialization_state(_kind, _to_state_dict, _from_state_dict)


def rms_norm_kernel_applies(layer: Any, x: jax.Array, mask: jax.Array | None) -> bool:
    """Whether a Flax RMSNorm, as configured and called, computes what `rms_norm` does."""

    def is_last(axes: Any) -> bool:
        return np.ravel(axes).tolist() in ([-1], [x.ndim - 1])

    applies = (
        mask is None
        and layer.axis_name is None
        and is_last(layer.reduction_axes)
        and is_last(layer.feature_axes)
        and jnp.issubdtype(x.dtype, jnp.floating)
    )
    if not applies and layer.implementation == "native":
        raise ValueError(
            "RMSNorm: implementation='native' expects real input normalised over its last axis, "
            "with no mask and no axis_name"
        )
    return applies


def check_heads(num_heads: int, num_kv_heads: int, shards: int) -> None:
    if min(num_heads, num_kv_heads) < 1 or num_heads % num_kv_heads:
        raise ValueError(
            f"Attention: num_kv_heads must divide num_heads, got {num_kv_heads} and {num_heads}"
        )
    if shards < 1 or num_kv_heads % shards:
        raise ValueError(
            f"Attention: shards must divide num_kv_heads, got {shards} and {num_kv_heads}"
        )


def as_labels(segment_ids: Any) -> jax.Array | None:
    """Segment ids as a JAX array. Left to JAX, 64-bit ones that differ could become equal."""
    if segment_ids is None:
        return None
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(segment_ids)):
        segment_ids = np.asarray(segment_ids)
        if not np.array_equal(saturate_indices(segment_ids), segment_ids):
            segment_ids = renumber_labels(segment_ids)
    return jnp.asarray(segment_ids)


def default_positions(length: int, segment_ids: jax.Array | None, table: jax.Array) -> jax.Array:
    """0, 1, 2 and so on, starting again wherever `segment_ids` changes."""
    index = jnp.arange(length)
    if segment_ids is None:
        if length > table.shape[0]:
            raise ValueError(
                f"expected at most {table.shape[0]} tokens, the length of the RoPE table; "
                f"got {length}"
            )
        return index
    starts = jnp.where(segment_ids != jnp.roll(segment_ids, 1, axis=-1), index, 0)
    return index - jax.lax.cummax(starts, axis=starts.ndim - 1)
