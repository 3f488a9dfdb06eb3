"""Keeps a call that partitions itself, such as JAX's cuDNN binding, on the shards that it is given.

An op's `lower` hook already runs on one device's shards, and is lowered without the list of devices
that `custom_partitioning` asks for. With an empty list, that inlines its function instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir


def _lower(ctx: Any, *operands: Any, function: Callable[..., Sequence[Any]], results: int) -> Any:
    context = ctx.module_context.replace(axis_context=mlir.ShardingContext(0, ()))
    return mlir.lower_fun(function, True)(ctx.replace(module_context=context), *operands)


_local_p = Primitive("jaxkernels_local")
_local_p.multiple_results = True
_local_p.def_abstract_eval(lambda *avals, function, results: avals[:results])
mlir.register_lowering(_local_p, _lower)


def unpartitioned(function: Callable[..., Sequence[Any]], *arrays: Any, results: int) -> list[Any]:
    """`function(*arrays)`, which must give arrays like the first `results` of its arguments."""
    return _local_p.bind(*arrays, function=function, results=results)
