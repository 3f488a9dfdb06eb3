"""Chooses, from the shardings in the operands' types, ones that an op can run on."""

import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import AbstractMesh, PartitionSpec

from jaxkernels._core.invocation import Invocation
from jaxkernels._core.signature import Layout, Signature

# The mesh axes that split each factor.
Splits = dict[str, tuple[str, ...]]


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """The names in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _is_parameter(call: Invocation, name: str) -> bool:
    """A weight or a table, as opposed to an activation, a cache or a state."""
    has_tokens = call.axes(call.op.operands[name]).first_token_axis is not None
    return not (has_tokens or name in call.op.results or name.endswith("cache"))


def _taken(signature: Signature, splits: Splits, factor: str) -> set[str]:
    """The mesh axes that split another factor of an array that has this one."""
    groups = (layout.factors + layout.summed for layout in signature.operands + signature.results)
    others = {other for group in groups if factor in group for other in group if other != factor}
    return {name for other in others if other in splits for name in splits[other]}


def choose(
    call: Invocation, signature: Signature, mesh: AbstractMesh, specs: Sequence[PartitionSpec]
) -> Splits:
    """As in `x @ w.T`, the axes that reach a result come before those that are summed over.

    A parameter is gathered where its split does not fit, as FSDP needs. Such a split of another
    operand is an error, unless the results' shardings are given, as in a backward pass.
    """
    kept = {factor for layout in signature.results for factor in layout.factors}
    proposals = [
        (factor not in kept, _is_parameter(call, layout.name), layout, axis, mesh_axes(entry))
        for layout, spec in zip(signature.operands, specs, strict=True)
        for axis, (factor, entry) in enumerate(zip(layout.factors, spec.partitions, strict=True))
        if entry is not None
    ]

    def ways(names: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[name] for name in names)

    splits: Splits = {}
    for is_summed, is_parameter, layout, axis, names in sorted(proposals, key=lambda p: p[:2]):
        factor, problem = layout.factors[axis], None
        if factor is None:
            problem = "must be whole on each device" if ways(names) > 1 else None
        else:
            free = tuple(name for name in names if name not in _taken(signature, splits, factor))
            parts = signature.sizes[factor]
            if free and parts % ways(free) == 0:
                splits.setdefault(factor, free)
            if parts % ways(names):
                problem = f"has {parts} parts that can be split (KV heads, blocks or `shards`)"
            elif splits.get(factor) != names and not is_summed:
                problem = f"another operand's sharding conflicts with that ({splits})"
        if problem and not is_parameter and call.result_specs is None:
            raise ValueError(
                f"{call.op_name}: axis {axis} of {layout.name} is sharded over {names},"
                f" {ways(names)} ways, but {problem}; reshard it"
            )
    return splits


def spec(layout: Layout, splits: Splits) -> PartitionSpec:
    return PartitionSpec(*(splits.get(factor) if factor else None for factor in layout.factors))
