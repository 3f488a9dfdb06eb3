"""Weights that a data axis splits, gathered for the time that they are used."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding


def split_axis(variable: nnx.Variable, fsdp_axis: str | None) -> int | None:
    """The axis of a variable's arrays that `fsdp_axis` splits, by its metadata."""
    names = variable.get_metadata().get("out_sharding") or ()
    return names.index(fsdp_axis) if fsdp_axis and fsdp_axis in names else None


def gathered(variable: nnx.Variable, fsdp_axis: str | None) -> Any:
    """The variable's value, split no more over `fsdp_axis`. In a `shard_map` it must be a shard."""
    axis = split_axis(variable, fsdp_axis)
    if axis is None:
        return variable.get_value()
    names = variable.get_metadata()["out_sharding"]

    def gather(array: jax.Array) -> jax.Array:
        mesh = jax.typeof(array).sharding.mesh
        if fsdp_axis in mesh.manual_axes:
            return jax.lax.all_gather(array, fsdp_axis, axis=axis, tiled=True)
        if fsdp_axis not in mesh.axis_names:
            return array
        split, whole = (
            NamedSharding(mesh, jax.P(*names[:axis], name, *names[axis + 1 :]))
            for name in (fsdp_axis, None)
        )
        if fsdp_axis in mesh.explicit_axes:
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.reshard(array, whole.spec)
        # The first constraint is the gradient's.
        return jax.lax.with_sharding_constraint(
            jax.lax.with_sharding_constraint(array, split), whole
        )

    return jax.tree.map(gather, variable.get_value())


def gather_in_place(module: nnx.Module, fsdp_axis: str | None, after: Any = None) -> None:
    """For a copy of a layer. With `after`, XLA may not gather before that is computed."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and split_axis(node, fsdp_axis) is not None:
            if after is not None:
                node.set_value(jax.lax.optimization_barrier((node.get_value(), after))[0])
            node.set_value(gathered(node, fsdp_axis))


def without_gathers(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A policy of `jax.checkpoint` under which the backward pass gathers weights again."""
    gathers = ("all_gather", "reshard", "sharding_constraint")
    return lambda primitive, *a, **kw: primitive.name not in gathers and policy(primitive, *a, **kw)
