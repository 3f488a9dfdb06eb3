"""Rotary embeddings of a packed QKV projection, into arrays or straight into a cache."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkernels._core import Backward, Checker, Implementation, Op, Shaped, like, public
from jaxkernels.arrays.kv_cache import CACHE_AXES, INFERENCE_ONLY, KVCache, cache_arguments
from jaxkernels.ops.attention.write_kv import CACHE_RESULTS, checked_slots, updated
from jaxkernels.ops.rms_norm import norm_options
from jaxkernels.ops.rope.rope import norm_weight_grads
from jaxkernels.ops.rope.rotation import (
    ROTATION_AXES,
    TABLE_TANGENTS,
    rotation_arguments,
    weight_grad_scratch,
)
from jaxkernels.reference.attention.write_kv import write_kv
from jaxkernels.reference.precision import gradients
from jaxkernels.reference.rope import rope as reference

# G is the packings, which is as far as devices can split any of these. The options `heads` and
# `kv_heads` count those of one packing.
_OPERANDS = {"qkv": "... G", **ROTATION_AXES, "q_weight": "_", "k_weight": "_"}
_RESULTS = dict.fromkeys(("q_out", "k_out", "v_out"), "... G _")
NormWeights = tuple[ArrayLike | None, ArrayLike | None]


def _packings(qkv: Shaped, heads: int, kv_heads: int, head_dim: int, **_: Any) -> dict[str, int]:
    return {"G": qkv.shape[-1] // ((heads + 2 * kv_heads) * head_dim)}


def _shapes(qkv: Shaped, heads: int, kv_heads: int, head_dim: int, **named: Any) -> Any:
    shards = _packings(qkv, heads, kv_heads, head_dim)["G"]
    q, kv = (like(qkv, shape=(*qkv.shape[:-1], shards * n, head_dim)) for n in (heads, kv_heads))
    caches = {name: named.get(name) for name in CACHE_RESULTS}
    return {"q_out": q, "k_out": kv, "v_out": kv, **caches}


def _packed(q_out_grad: Shaped, k_out_grad: Shaped, **_: Any) -> Shaped:
    *tokens, heads, head_dim = q_out_grad.shape
    return like(q_out_grad, shape=(*tokens, (heads + 2 * k_out_grad.shape[-2]) * head_dim))


def _backward_reference(qkv: Any, q_weight: Any, k_weight: Any, wrt: Any, **named: Any) -> Any:
    if qkv is None:  # Without a norm the op is linear, and any point will do.
        qkv = jnp.zeros_like(named["q_out_grad"], shape=_packed(**named).shape)
    cotangents = tuple(named.pop(f"{name}_grad") for name in _RESULTS)
    grad, *weight_grads = gradients(
        lambda *primals: reference.rope_qkv(*primals, **named), cotangents, qkv, q_weight, k_weight
    )
    return grad.astype(qkv.dtype), *weight_grads


def _to_cache_reference(slots: jax.Array, layout: str, **named: Any) -> Any:
    cache = {name: named.pop(name) for name in CACHE_AXES}
    q, k, v = reference.rope_qkv(**named)
    return q, *write_kv(k=k, v=v, slots=slots, layout=layout, **cache)


_BACKWARD = Op(
    "rope_qkv_backward",
    operands={**{f"{name}_grad": axes for name, axes in _RESULTS.items()}, **_OPERANDS},
    results={"qkv_grad": "... G", "q_weight_grad": "_ | ... G", "k_weight_grad": "_ | ... G"},
    shapes=lambda **named: {"qkv_grad": _packed(**named), **norm_weight_grads(**named)},
    reference=_backward_reference,
    factor_sizes=lambda q_out_grad, heads, **_: {"G": q_out_grad.shape[-2] // heads},
    scratch=weight_grad_scratch,
)

_ROPE_QKV = Op(
    "rope_qkv",
    operands=_OPERANDS,
    results=_RESULTS,
    shapes=_shapes,
    reference=reference.rope_qkv,
    tangent_options=TABLE_TANGENTS,
    factor_sizes=_packings,
    backward=Backward(
        _BACKWARD,
        {name: f"{name}_grad" for name in ("qkv", "q_weight", "k_weight")},
        unneeded=lambda eps=None, **_: ("qkv",) if eps is None else (),
    ),
)

_ROPE_QKV_TO_CACHE = Op(
    "rope_qkv_to_cache",
    operands={**_OPERANDS, **CACHE_AXES, "slots": "..."},
    results={"q_out": "... G _", **CACHE_RESULTS},
    shapes=_shapes,
    reference=_to_cache_reference,
    factor_sizes=_packings,
    split_tokens=False,
    no_derivative=INFERENCE_ONLY,
    read_early=(*ROTATION_AXES, "q_weight", "k_weight", "slots"),
)


def _packing(
    check: Checker, qkv: jax.Array, num_heads: int, num_kv_heads: int, shards: int
) -> dict[str, Any]:
    heads = check.integer("num_heads", num_heads)
    kv_heads = check.integer("num_kv_heads", num_kv_heads)
    shards = check.integer("shards", shards)
    expected = f"divide both the {heads} query heads and the {kv_heads} KV heads"
    check.that(heads % shards == 0 and kv_heads % shards == 0, "shards", expected, shards)
    head_dim, rest = divmod(qkv.shape[-1], heads + 2 * kv_heads)
    expected = f"have a last axis of ({heads} + 2·{kv_heads}) heads"
    check.that(head_dim > 0 and rest == 0, "qkv", expected, f"shape {qkv.shape}")
    return {"heads": heads // shards, "kv_heads": kv_heads // shards, "head_dim": head_dim}


def _norm(
    check: Checker, qk_norm: NormWeights | None, head_dim: int, eps: float, weight_offset: float
) -> dict[str, Any]:
    if qk_norm is None:
        return {}
    q_weight, k_weight = check.pair("qk_norm", qk_norm, "(q_weight, k_weight)")
    return {
        "q_weight": check.weight("qk_norm[0]", q_weight, head_dim),
        "k_weight": check.weight("qk_norm[1]", k_weight, head_dim),
        **norm_options(check, eps, weight_offset),
    }


@public(traced=["qk_norm"])
def rope_qkv(
    qkv: ArrayLike,
    positions: ArrayLike,
    table: ArrayLike,
    *,
    num_heads: int,
    num_kv_heads: int,
    qk_norm: NormWeights | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    shards: int = 1,
    interleaved: bool = False,
    rotary_last: bool = False,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits one projection's output into queries, keys and values, and rotates the first two.

    The other arguments are those of `rope` and `qk_norm_rope`.

    Args:
      qkv: `[..., (H + 2G)·D]`: the query heads, then the keys' heads, then the values'.
      num_heads: `H`.
      num_kv_heads: `G`.
      qk_norm: `(q_weight, k_weight)`, to normalise each head first, as `qk_norm_rope` does.
      shards: for tensor parallelism. The last axis is this many equal parts, each with the
        queries, keys and values of its share of the heads, so that devices can split it.

    Returns:
      `(q, k, v)`: `[..., H, D]`, `[..., G, D]` and `[..., G, D]`.

    >>> qkv, table = jnp.ones((3, (4 + 2 * 2) * 8)), jk.rope_table(8, 16)
    >>> q, k, v = jk.rope_qkv(qkv, jnp.arange(3), table, num_heads=4, num_kv_heads=2)
    >>> q.shape, k.shape, v.shape
    ((3, 4, 8), (3, 2, 8), (3, 2, 8))
    """
    check = Checker("rope_qkv")
    qkv = check.floats("qkv", qkv, min_rank=1)
    named = _packing(check, qkv, num_heads, num_kv_heads, shards)
    head_dim = named["head_dim"]
    options = interleaved, rotary_last, inverse, mrope_section, mrope_interleaved
    named |= rotation_arguments(check, positions, table, qkv.shape[:-1], head_dim, *options)
    named |= _norm(check, qk_norm, head_dim, eps, weight_offset)
    return _ROPE_QKV(qkv=qkv, implementation=implementation, **named)


@public(traced=["qk_norm"])
def rope_qkv_to_cache(
    qkv: ArrayLike,
    positions: ArrayLike,
    table: ArrayLike,
    cache: KVCache,
    slots: ArrayLike,
    *,
    num_heads: int,
    qk_norm: NormWeights | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    shards: int = 1,
    interleaved: bool = False,
    rotary_last: bool = False,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, KVCache]:
    """`rope_qkv` and then `write_kv`, in one kernel, and with the same bits as the two.

    `qkv` is `[..., (H + 2G)·D]`, where `G` and `D` are the cache's, and `slots` is `[...]`.

    Returns:
      `(q, cache)`: the rotated queries, `[..., H, D]`, and the cache with the new keys and values.

    >>> cache = jk.KVCache.zeros(4, 16, 2, 8, jnp.float32)
    >>> qkv, table = jnp.ones((3, (4 + 2 * 2) * 8)), jk.rope_table(8, 16)
    >>> positions = slots = jnp.arange(3)
    >>> q, cache = jk.rope_qkv_to_cache(qkv, positions, table, cache, slots, num_heads=4)
    >>> q.shape
    (3, 4, 8)
    """
    check = Checker("rope_qkv_to_cache")
    qkv = check.floats("qkv", qkv, min_rank=1)
    named = cache_arguments(check, cache, qkv.dtype)
    named |= _packing(check, qkv, num_heads, cache.num_kv_heads, shards)
    head_dim = cache.head_dim
    check.shape("qkv", qkv, (*qkv.shape[:-1], (num_heads + 2 * cache.num_kv_heads) * head_dim))
    options = interleaved, rotary_last, inverse, mrope_section, mrope_interleaved
    named |= rotation_arguments(check, positions, table, qkv.shape[:-1], head_dim, *options)
    named |= _norm(check, qk_norm, head_dim, eps, weight_offset)
    slots = checked_slots(check, slots, qkv.shape[:-1])
    q, k, v = _ROPE_QKV_TO_CACHE(qkv=qkv, slots=slots, implementation=implementation, **named)
    return q, updated(cache, k, v)
