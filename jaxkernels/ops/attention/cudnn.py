"""cuDNN, for plain attention on the NVIDIA GPUs that have no kernel of ours tuned for them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkernels._core import Shaped, gpus

_MOST_BATCHES_OR_HEADS = 65535  # Each is an axis of its grid.
_SHORTEST, _WIDEST = 16, 128


def is_wanted(backend: str, drops_lse: bool, **arguments: Any) -> bool:
    """Whether the GPU and the options allow it. Both passes agree on this, at any shapes."""
    if backend != "cuda" or not drops_lse or gpus.is_portable():
        return False
    extras = [arguments[name] for name in ("query_segments", "mask", "sinks", "softcap")]
    is_plain = all(extra is None for extra in extras) and arguments["scale"] > 0
    return is_plain and not gpus.may_be_hopper()


def _fits(q: Shaped, k: Shaped, v: Shaped, left: int | None, right: int | None) -> bool:
    *batch, queries, heads, dim = q.shape
    if any(map(jax.export.is_symbolic_dim, q.shape + k.shape)):
        return False
    keys = k.shape[-3]
    # Its causal queries start at the first key, and its window is only for those.
    is_causal = right == 0 and queries == keys and (left is None or left >= 0)
    return (
        (is_causal or (left, right) == (None, None))
        and q.dtype.itemsize == 2
        and v.shape[-1] == dim <= _WIDEST
        and dim % 8 == 0
        and min(queries, keys) >= _SHORTEST
        and max(math.prod(batch), heads) <= _MOST_BATCHES_OR_HEADS
        and max(math.prod(q.shape), math.prod(k.shape)) < 2**31
    )


def _passes(q: Array, k: Array, v: Array, *out_grad: Array, **options: Any) -> Sequence[Array]:
    def attend(*operands: Array) -> Array:
        flat = (x.reshape(-1, *x.shape[-3:]) for x in operands)
        out = jax.nn.dot_product_attention(*flat, implementation="cudnn", **options)
        return out.reshape(q.shape)

    # Both passes make this same forward call, so that XLA can merge the two where they meet.
    out, pull_back = jax.vjp(attend, q, k, v)
    return pull_back(*out_grad) if out_grad else [out]


def run(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    left: int | None,
    right: int | None,
    out_grad: Array | None = None,
    **_: Any,
) -> list[Array] | None:
    """`[out]`, or the three gradients given `out_grad`. None if cuDNN does not take the shapes."""
    if not _fits(q, k, v, left, right):
        return None
    window = None if left is None or left + 1 >= k.shape[-3] else (left, 0)
    passes = partial(_passes, scale=scale, is_causal=right == 0, local_window_size=window)
    try:
        jax.eval_shape(passes, q, k, v, q)
    except (RuntimeError, NotImplementedError):  # There is no cuDNN, or it is too old for the GPU.
        return None
    return _local_p.bind(q, k, v, *([] if out_grad is None else [out_grad]), function=passes)


def _lower_locally(ctx: Any, *operands: Any, function: Callable[..., Any]) -> Any:
    """JAX's binding partitions itself, but is already on one device's shards here. Given an empty
    list of devices, it inlines its function instead."""
    context = ctx.module_context.replace(axis_context=mlir.ShardingContext(0, ()))
    return mlir.lower_fun(function, True)(ctx.replace(module_context=context), *operands)


_local_p = Primitive("jaxkernels_cudnn")
_local_p.multiple_results = True
_local_p.def_abstract_eval(lambda *avals, function: avals[: 1 if len(avals) == 3 else 3])
mlir.register_lowering(_local_p, _lower_locally)
