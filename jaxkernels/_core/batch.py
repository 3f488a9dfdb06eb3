"""The `vmap` rule of every op."""

import dataclasses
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

    mesh_axes = axis_data.explicit_mesh_axis
    arrays = explicit.mapped_axis_first(mesh_axes, list(map(jnp.asarray, arrays)), dims)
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
        for i, (name, place) in enumerate(places.items()):
            if place is None:
                continue
            x = arrays[i]
            if name not in mapped:
                size, over = (1, None) if name in op.broadcast else (axis_data.size, mesh_axes)
                x = batching.bdim_at_front(x, None, size, mesh_axis=over)
            arrays[i] = jnp.moveaxis(x, 0, place)
        call = _with_mapped_results(call, dict(zip(names, result_places, strict=True)), mesh_axes)
        return op.primitive.bind(*explicit.vary_alike(arrays), call=call), result_places

    # No kernel takes a batch of tables, weights or caches.
    if call.implementation == "native":
        loop = partial(_one_by_one, call, dims)
        return explicit.on_own_examples(loop, mesh_axes, arrays, dims), [0] * len(names)
    if op.no_derivative:
        arrays = [derivatives.refusal_p.bind(array, call=call) for array in arrays]
    results = jax.vmap(partial(explicit.reference, call), in_axes=tuple(dims))(*arrays)
    return results, [0] * len(names)


def _with_mapped_results(call: Invocation, places: dict[str, Any], mesh_axes: Any) -> Invocation:
    if call.result_specs is None:
        return call
    specs = tuple(
        (name, explicit.with_mapped_axis(spec, places[name], mesh_axes))
        for name, spec in call.result_specs
    )
    return dataclasses.replace(call, result_specs=specs)


def _one_by_one(call: Invocation, dims: Sequence[int | None], *arrays: Any) -> list[Any]:
    def run(examples: dict[int, Any]) -> list[Any]:
        operands = [examples.get(i, array) for i, array in enumerate(arrays)]
        return call.op.primitive.bind(*explicit.vary_alike(operands), call=call)

    return jax.lax.map(run, {i: arrays[i] for i, dim in enumerate(dims) if dim is not None})
