"""A model's parameters, and the order of the rows in those that pack several projections."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxkernels.nnx import ChoiceBias, QuantizedWeight
from jaxkernels.nnx._experts import Stack


class Parameter(NamedTuple):
    """Where a parameter lies in a model."""

    path: tuple[str | int, ...]
    module: Any
    variable: nnx.Variable
    parts: tuple[int, ...]  # the rows of each projection that it packs
    shards: int  # the devices that split it, each with its share of every part
    axis: int  # of the rows: 1 in a stack of experts, and otherwise 0


def parameters(model: nnx.Module) -> Iterator[Parameter]:
    modules: dict[Any, Any] = dict(nnx.iter_modules(model))
    for path, module in modules.items():
        packings: Any = getattr(modules.get(path[:-1]), "_packed_rows", dict)() if path else {}
        for name, variable in vars(module).items():
            if not isinstance(variable, nnx.Param | QuantizedWeight | ChoiceBias):
                continue
            axis = int(isinstance(module, Stack))
            if path and path[-1] in packings:
                parts, shards = packings[path[-1]], getattr(module, "shards", 1)
            else:
                parts, shards = variable.get_value().shape[axis : axis + 1], 1
            yield Parameter((*path, name), module, variable, parts, shards, axis)


def by_shard(parts: Sequence[np.ndarray], shards: int, axis: int = 0) -> np.ndarray:
    """The rows of `parts`, packed: shard 0's share of each in turn, then shard 1's, and so on."""
    if len(parts) == 1:
        return parts[0]
    same = len({part.dtype for part in parts}) == 1
    pieces = [np.split(p if same else p.astype(np.float32), shards, axis) for p in parts]
    return np.concatenate([piece for shard in zip(*pieces, strict=True) for piece in shard], axis)


def by_part(rows: np.ndarray, sizes: Sequence[int], shards: int, axis: int = 0) -> list[np.ndarray]:
    """The inverse of `by_shard`."""
    cuts = np.cumsum(sizes)[:-1] // shards
    pieces = [np.split(shard, cuts, axis) for shard in np.split(rows, shards, axis)]
    return [np.concatenate(part, axis) for part in zip(*pieces, strict=True)]
