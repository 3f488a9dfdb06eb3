"""Where generation runs: on one device, or on a mesh, whose data axes each run their own share.

A replica has its own cache and sequences. Their arrays are joined along the first axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding

from jaxkernels._core.sharding.explicit_splits import mesh_axes
from jaxkernels.nnx._fsdp import split_axis


@dataclasses.dataclass(frozen=True)
class Replicas:
    everywhere: Sharding  # of an array that every device holds whole
    axes: tuple[str, ...] = ()
    # For each weight, its whole sharding, and the part of that which is over the axis of FSDP.
    weight_specs: tuple[tuple[jax.P, jax.P], ...] = ()

    @property
    def mesh(self) -> Any:
        return self.everywhere.mesh if isinstance(self.everywhere, NamedSharding) else None

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes)

    @property
    def platform(self) -> str:
        device: Any = next(iter(self.everywhere.device_set))
        return device.platform

    def sharding(self, spec: Sequence[Any] = ()) -> Sharding:
        """Of the replicas' arrays together, if each one's is split by `spec`."""
        if self.mesh is None:
            return self.everywhere
        first, *rest = spec or [None]
        return NamedSharding(self.mesh, jax.P((*self.axes, *mesh_axes(first)) or None, *rest))

    def put(self, value: np.ndarray) -> jax.Array:
        """The replicas' joined values, which every process holds."""
        return _placed(value, self.sharding())

    def least(self, number: int) -> int:
        """Over the processes that take part."""
        if self.everywhere.is_fully_addressable:
            return number
        return int(multihost_utils.process_allgather(np.int32(min(number, 2**31 - 1))).min())

    def on_each(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """For a program that takes the weights and then each replica's own arrays."""
        if not self.axes:
            return program

        @functools.wraps(program)
        def mapped(weights: list[jax.Array], *arrays: Any, **options: Any) -> Any:
            whole, split = zip(*self.weight_specs, strict=True)
            return jax.shard_map(
                functools.partial(program, **options),
                in_specs=(list(split), *[jax.P(self.axes)] * len(arrays)),
                out_specs=jax.P(self.axes),
                axis_names=frozenset(self.axes),
                check_vma=False,
            )(jax.reshard(weights, list(whole)), *arrays)

        return mapped


def _placed(value: Any, sharding: Sharding) -> jax.Array:
    """Unlike `device_put`, this needs no communication between processes."""
    return jax.make_array_from_callback(np.shape(value), sharding, np.asarray(value).__getitem__)


def replicas_of(
    tree: Any, leaves: list[Any], tensor_axis: str | None, fsdp_axis: str | None
) -> tuple[Replicas, list[jax.Array]]:
    """The replicas of the mesh on which a model's state lies, and its leaves as they take them."""
    weights = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves]
    shardings = [w.sharding for w in weights if isinstance(w.sharding, NamedSharding)]
    if not shardings:
        return Replicas(weights[0].sharding), weights
    mesh: Any = shardings[0].mesh
    used = {name for s in shardings for entry in s.spec.partitions for name in mesh_axes(entry)}
    taken = {tensor_axis, *used} - {fsdp_axis}
    axes = tuple(name for name, size in mesh.shape.items() if name not in taken and size > 1)
    if axes:  # Within a `shard_map`, XLA would gather whatever an Auto axis splits.
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Explicit,) * len(mesh.axis_names))
    everywhere = NamedSharding(mesh, jax.P())

    def on_mesh(weight: Any) -> jax.Array:
        if not isinstance(weight.sharding, NamedSharding):  # such as an adapter made outside it
            return _placed(weight, everywhere)
        if weight.sharding.mesh == mesh:
            return weight
        shards = [shard.data for shard in weight.addressable_shards]
        sharding = NamedSharding(mesh, weight.sharding.spec)
        return jax.make_array_from_single_device_arrays(weight.shape, sharding, shards)

    def specs(weight: Any, axis: int | None) -> tuple[jax.P, jax.P]:
        entries = [*weight.sharding.spec.partitions, *[None] * weight.ndim][: weight.ndim]
        split = [fsdp_axis if i == axis and fsdp_axis in axes else None for i in range(weight.ndim)]
        others = [tuple(name for name in mesh_axes(e) if name not in axes) for e in entries]
        whole = ((*mesh_axes(a), *b) or None for a, b in zip(split, others, strict=True))
        return jax.P(*whole), jax.P(*split)

    weights = list(map(on_mesh, weights))
    if not axes:
        return Replicas(everywhere), weights
    split_axes = per_leaf(tree.unflatten(leaves), lambda variable: split_axis(variable, fsdp_axis))
    return Replicas(everywhere, axes, tuple(map(specs, weights, split_axes))), weights


def per_leaf(state: Any, function: Callable[[nnx.Variable], Any]) -> list[Any]:
    """For each leaf of some NNX state, `function` of its variable, or None if it has none."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, nnx.Variable))
    return [
        function(node) if isinstance(node, nnx.Variable) else None
        for node in nodes
        for _ in jax.tree.leaves(node)
    ]
