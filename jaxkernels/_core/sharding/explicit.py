"""Shardings that are part of an array's type: Explicit mesh axes, and those of `shard_map`.

Inside a `vmap`, types hide the mesh axes that split the mapped axis. So an op takes its operands as
they are, and moves them only when it is lowered, by which time nothing is hidden.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkernels._core.invocation import Invocation
from jaxkernels._core.sharding import explicit_splits
from jaxkernels._core.sharding.explicit_splits import Splits, mesh_axes

ListFunction = Callable[..., list[Any]]


def mesh_of(arrays: Sequence[Any]) -> AbstractMesh:
    """The innermost mesh of some arrays or their types. It is empty if none has one."""
    meshes = (_type_of(array).sharding.mesh for array in arrays)
    return max(meshes, key=lambda mesh: (not mesh.empty, len(mesh.manual_axes)))


def _type_of(array: Any) -> ShapedArray:
    return array if isinstance(array, ShapedArray) else jax.typeof(array)


def _spec_of(array: Any) -> PartitionSpec:
    return _type_of(array).sharding.spec


def may_be_split(array: jax.Array, axis: int) -> bool:
    """Whether devices split this axis, or a mesh with Auto axes leaves XLA free to."""
    mesh, is_split = mesh_of([array]), _spec_of(array).partitions[axis] is not None
    return is_split or any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _splits(call: Invocation, arrays: Sequence[Any]) -> Splits:
    specs = list(map(_spec_of, arrays))
    if all(entry is None for spec in specs for entry in spec.partitions):
        return {}
    return explicit_splits.choose(call, call.signature(arrays), mesh_of(arrays), specs)


def _result_specs(call: Invocation, arrays: Sequence[Any]) -> list[PartitionSpec]:
    specs = {name: PartitionSpec(*[None] * r.ndim) for name, r in call.results(arrays).items()}
    if splits := _splits(call, arrays):
        layouts = call.signature(arrays).results
        specs = {layout.name: explicit_splits.spec(layout, splits) for layout in layouts}
    given = dict(call.result_specs or ()) if mesh_of(arrays).explicit_axes else {}
    return [given.get(name, spec) for name, spec in specs.items()]


def reshard(array: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    if _spec_of(array) == spec or not mesh.explicit_axes:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(array, spec)


def _plain(array: Any, mesh: AbstractMesh) -> Any:
    """The array, neither reduced nor unreduced."""
    return reshard(array, mesh, PartitionSpec(*_spec_of(array).partitions))


def _on_mesh(array: Any) -> Any:
    """JAX would reshard an array that is on no mesh, and under `vmap` cannot transpose that."""
    if not mesh_of([array]).empty or not jax.numpy.issubdtype(array.dtype, jax.numpy.floating):
        return array
    return array * jax.numpy.ones((), array.dtype, out_sharding=PartitionSpec())


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """In a `shard_map`, gives operands matching types. Its transpose sums gradients."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [
        jax.lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(arrays, missing, strict=True)
    ]


def varying_as(array: Any, tree: Any) -> Any:
    """For the start of a loop's carry, which in a `shard_map` must have the type of its end."""
    return jax.tree.map(lambda leaf: vary_alike([leaf, array])[0], tree)


def result_avals(*avals: ShapedArray, call: Invocation) -> list[ShapedArray]:
    """The abstract evaluation of every op."""
    return [
        avals[0].update(
            shape=result.shape,
            dtype=result.dtype,
            weak_type=False,
            sharding=NamedSharding(mesh_of(avals), spec),
        )
        for result, spec in zip(
            call.results(avals).values(), _result_specs(call, avals), strict=True
        )
    ]


def on_shards(call: Invocation, local: ListFunction, *arrays: Any) -> list[Any]:
    """Runs `local` on each device's shards, and adds up the partial sums."""
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return local(*arrays)
    signature, splits = call.signature(arrays), _splits(call, arrays)
    wanted = _result_specs(call, arrays)
    in_specs = tuple(explicit_splits.spec(layout, splits) for layout in signature.operands)
    sums, out_specs = [], []
    for layout, spec in zip(signature.results, wanted, strict=True):
        over = [name for factor in layout.summed for name in splits.get(factor, ())]
        # The gradient of a `reduced` operand stays a partial sum.
        # JAX cannot lower that on a mesh of one device, where nothing is left to sum.
        can_wait = mesh.are_all_axes_explicit and mesh.size > 1
        unsummed = spec.unreduced & set(over) if can_wait else frozenset()
        sums.append(tuple(name for name in over if name not in unsummed))
        out_specs.append(explicit_splits.spec(layout, splits).update(unreduced=unsummed))

    def body(*shards: Any) -> list[Any]:
        pairs = zip(local(*shards), sums, strict=True)
        return [jax.lax.psum(result, over) if over else result for result, over in pairs]

    operands = [reshard(array, mesh, spec) for array, spec in zip(arrays, in_specs, strict=True)]
    if splits:
        names = frozenset(mesh.explicit_axes)
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.shard_map(
                body, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=False
            )(*operands)
    else:
        results = local(*operands)
    return [reshard(result, mesh, spec) for result, spec in zip(results, wanted, strict=True)]


def reference(call: Invocation, *arrays: Any, **options: Any) -> list[Any]:
    """The op's reference. XLA shards its inside, so it need not name the sharding of a gather."""
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return call.reference(*arrays, **options)
    wanted = _result_specs(call, arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        results = jax.sharding.auto_axes(
            lambda *arrays: call.reference(*arrays, **options),
            axes=mesh.explicit_axes,
            out_sharding=[PartitionSpec(*spec.partitions) for spec in wanted],
        )(*(_plain(_on_mesh(array), mesh) for array in arrays))
    return [reshard(result, mesh, spec) for result, spec in zip(results, wanted, strict=True)]


def with_mapped_axis(spec: PartitionSpec, place: int, names: Any) -> PartitionSpec:
    entries = spec.partitions
    return spec.update(partitions=(*entries[:place], names, *entries[place:]))


def mapped_axis_first(names: Any, arrays: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """In a `vmap` rule: moves each mapped axis to the front, split over the mesh axes `names`."""

    def moved(array: Any, dim: int) -> Any:
        array = jax.numpy.moveaxis(array, dim, 0)
        spec = _spec_of(array)
        first = spec.update(partitions=(names, *spec.partitions[1:]))
        return reshard(array, mesh_of(arrays), first) if names else array

    return [x if dim is None else moved(x, dim) for x, dim in zip(arrays, dims, strict=True)]


def on_own_examples(
    function: ListFunction, names: Any, arrays: Sequence[Any], dims: Sequence[int | None]
) -> list[Any]:
    """`function(*arrays)`, on the part of the leading, mapped axis that each device holds."""
    mesh = mesh_of(arrays)
    if not names or not mesh.explicit_axes:
        return function(*arrays)

    def whole(array: Any) -> Any:
        entries = map(mesh_axes, _spec_of(array).partitions)
        spec = (tuple(name for name in entry if name not in names) for entry in entries)
        return reshard(array, mesh, PartitionSpec(*spec))

    pairs = list(zip(arrays, dims, strict=True))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function,
            in_specs=tuple(
                PartitionSpec() if d is None else PartitionSpec(names) for _, d in pairs
            ),
            out_specs=PartitionSpec(names),
            axis_names=frozenset(names),
        )(*(whole(x) if dim is None else _plain(x, mesh) for x, dim in pairs))
