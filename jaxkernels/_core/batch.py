"""The `vmap` rule of every op."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxkernels._core import derivatives
from jaxkernels._core.invocation import Invocation
from jaxkernels._core.sharding import explicit


def rule(
    axis_data: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, call: Invocation
) -> tuple[list[Any], list[int | None]]:
    op = call.op
    if all(dim is None for dim in dims):
        results = op.primitive.bind(*arrays, call=call)
        return results, [None] * len(results)

    def in_front(array: Any, dim: int | None) -> Any:
        return batching.bdim_at_front(
            array, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis
        )

    arrays = [
        jnp.asarray(x) if dim is None else in_front(x, dim)
        for x, dim in zip(arrays, dims, strict=True)
    ]
    dims = [None if dim is None else 0 for dim in dims]
    examples = [
        jax.ShapeDtypeStruct(x.shape if dim is None else x.shape[1:], x.dtype)
        for x, dim in zip(arrays, dims, strict=True)
    ]
    mapped = {name for name, dim in zip(call.operands, dims, strict=True) if dim is not None}
    names = call.results(examples)

    # The mapped axis becomes one more token axis. Tables, weights and caches are left as they are.
    places = {name: call.axes(op.operands[name]).first_token_axis for name in call.operands}
    result_places = [call.axes(op.results[name]).first_token_axis for name in names]
    if None not in result_places and all(places[name] is not None for name in mapped):
        folded = list(arrays)
        for i, (name, place) in enumerate(places.items()):
            if place is not None:
                shared = name in op.broadcast and name not in mapped
                x = arrays[i][None] if shared else in_front(arrays[i], dims[i])
                folded[i] = jnp.moveaxis(x, 0, place)
        return op.primitive.bind(*explicit.unify(call, folded), call=call), result_places

    # No kernel takes a batch of tables, weights or caches.
    if call.implementation == "native":
        return _one_by_one(call, arrays, dims), [0] * len(names)
    if op.no_derivative:
        arrays = [derivatives.refusal_p.bind(array, call=call) for array in arrays]
    results = jax.vmap(partial(explicit.reference, call), in_axes=tuple(dims))(*arrays)
    return results, [0] * len(names)


def _one_by_one(call: Invocation, arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    def run(examples: dict[int, Any]) -> list[Any]:
        operands = [examples.get(i, array) for i, array in enumerate(arrays)]
        return call.op.primitive.bind(*explicit.unify(call, operands), call=call)

    return jax.lax.map(run, {i: arrays[i] for i, dim in enumerate(dims) if dim is not None})
