"""Shardings that are part of an array's type: Explicit mesh axes, and those of `shard_map`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkernels._core.invocation import Invocation
from jaxkernels._core.signature import Layout, Signature

# The mesh axes that split each factor.
Splits = dict[str, tuple[str, ...]]


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), avals[0].sharding.mesh)


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def is_sharded(avals: Sequence[ShapedArray]) -> bool:
    return any(entry is not None for aval in avals for entry in aval.sharding.spec)


def _splits(call: Invocation, signature: Signature, avals: Sequence[ShapedArray]) -> Splits:
    mesh = mesh_of(avals)
    splits: Splits = {}
    for layout, aval in zip(signature.operands, avals, strict=True):
        for axis, (factor, entry) in enumerate(
            zip(layout.factors, aval.sharding.spec, strict=True)
        ):
            names = _mesh_axes(entry)
            ways = math.prod(mesh.shape[name] for name in names)
            where = f"{call.op_name}: axis {axis} of {layout.name} is sharded over {names}"
            if not names or (factor is None and ways == 1):
                continue
            if factor is None:
                raise ValueError(f"{where}, but must be whole on each device; reshard it")
            if signature.sizes[factor] % ways:
                raise ValueError(
                    f"{where}, {ways} ways, but has {signature.sizes[factor]} parts that can be"
                    " split (KV heads, blocks or `shards`)"
                )
            if splits.setdefault(factor, names) != names:
                raise ValueError(f"{where}, but another operand's is over {splits[factor]}")
    for layout in signature.operands + signature.results:
        used = [name for f in layout.factors + layout.summed if f for name in splits.get(f, ())]
        if len(used) != len(set(used)):
            raise ValueError(
                f"{call.op_name}: the operands' shardings would split {layout.name} twice over one"
                f" mesh axis ({splits}); reshard one of them"
            )
    return splits


def _spec(layout: Layout, splits: Splits) -> PartitionSpec:
    return PartitionSpec(*(splits.get(factor) if factor else None for factor in layout.factors))


def unify(call: Invocation, arrays: Sequence[Any]) -> list[Any]:
    """Gives operands matching types. This moves no data; its transpose sums gradients."""
    avals = [jax.typeof(array) for array in arrays]
    arrays = list(arrays)
    if is_sharded(avals):
        signature = call.signature(avals)
        splits = _splits(call, signature, avals)
        for i, layout in enumerate(signature.operands):
            arrays[i] = reshard_like(
                arrays[i], NamedSharding(mesh_of(avals), _spec(layout, splits))
            )
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    for i, aval in enumerate(avals):
        if missing := varying - aval.manual_axis_type.varying:
            arrays[i] = jax.lax.pcast(arrays[i], tuple(sorted(missing)), to="varying")
    return arrays


def reshard_like(array: Any, sharding: NamedSharding) -> Any:
    if jax.typeof(array).sharding.spec == sharding.spec:
        return array
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(array, sharding.spec)


def result_avals(*avals: ShapedArray, call: Invocation) -> list[ShapedArray]:
    """The abstract evaluation of every op."""
    results = call.results(avals).values()
    specs = [PartitionSpec()] * len(results)
    if is_sharded(avals):
        signature = call.signature(avals)
        splits = _splits(call, signature, avals)
        specs = [_spec(layout, splits) for layout in signature.results]
    return [
        avals[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh_of(avals), spec),
        )
        for result, spec in zip(results, specs, strict=True)
    ]


def on_shards(call: Invocation, local: Callable[..., list[Any]], *arrays: Any) -> list[Any]:
    """Runs `local` on each device's shards, and adds up the results that are partial sums."""
    avals = [jax.typeof(array) for array in arrays]
    if not is_sharded(avals):
        return local(*arrays)
    mesh, signature = mesh_of(avals), call.signature(avals)
    splits = _splits(call, signature, avals)

    def body(*shards: Any) -> list[Any]:
        results = local(*shards)
        for i, layout in enumerate(signature.results):
            if over := tuple(name for factor in layout.summed for name in splits.get(factor, ())):
                results[i] = jax.lax.psum(results[i], over)
        return results

    in_specs = tuple(_spec(layout, splits) for layout in signature.operands)
    # No axis names means all of them, less any that an enclosing vmap is mapped over.
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            body,
            in_specs=in_specs,
            out_specs=[_spec(layout, splits) for layout in signature.results],
            axis_names=frozenset(() if mesh.are_all_axes_explicit else mesh.explicit_axes),
            check_vma=False,
        )(*(reshard_like(x, NamedSharding(mesh, s)) for x, s in zip(arrays, in_specs, strict=True)))


def reference(call: Invocation, *arrays: Any) -> list[Any]:
    """The op's reference. On shards, so that it need not name the sharding of each gather."""
    return on_shards(call, call.reference, *arrays)
