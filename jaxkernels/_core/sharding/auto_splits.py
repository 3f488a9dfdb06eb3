"""Chooses, from the shardings that XLA proposes, ones that an op can run on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxkernels._core import jax_internals
from jaxkernels._core.signature import Layout, Signature


@dataclass(frozen=True)
class _Split:
    """A factor cut into `ways` parts, of which device d holds number `part[d]`."""

    ways: int
    part: np.ndarray


def _splits_of(sharding: Any, rank: int) -> list[_Split]:
    if sharding is None or not sharding.is_tiled():  # GSPMD asks before it knows them all.
        return []
    grid = sharding.tile_assignment_dimensions()
    parts = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), grid)
    return [_Split(ways, part) for ways, part in zip(grid[:rank], parts, strict=False)]


@dataclass
class Plan:
    """The split of each factor. A factor that is absent is whole on every device."""

    splits: dict[str, _Split]

    @staticmethod
    def following(signature: Signature, proposals: Sequence[tuple[Layout, Any]]) -> "Plan":
        """Takes each proposed split that fits, largest array first, since it costs most to move."""
        plan = Plan({})
        for layout, sharding in sorted(proposals, key=lambda p: -math.prod(p[0].shape)):
            splits = _splits_of(sharding, len(layout.shape))
            for factor, split in zip(layout.factors, splits, strict=False):
                if not factor or factor in plan.splits or split.ways == 1:
                    continue
                wider = Plan({**plan.splits, factor: split})
                if signature.sizes[factor] % split.ways == 0 and wider._is_even(signature):
                    plan = wider
        return plan

    def _ways(self, factors: Sequence[str | None]) -> list[int]:
        return [self.splits[f].ways if f in self.splits else 1 for f in factors]

    def _tile_of_device(self, factors: Sequence[str | None]) -> np.ndarray:
        tile = np.zeros_like(next(iter(self.splits.values())).part)
        for factor in factors:
            if factor in self.splits:
                tile = tile * self.splits[factor].ways + self.splits[factor].part
        return tile

    def _is_even(self, signature: Signature) -> bool:
        """Whether each tile of each array is on as many devices as any other."""
        for layout in signature.operands + signature.results:
            factors = layout.factors + layout.summed
            tiles = math.prod(self._ways(factors))
            if np.ptp(np.bincount(self._tile_of_device(factors), minlength=tiles)):
                return False
        return True

    def _devices_by_tile(self, factors: Sequence[str | None]) -> np.ndarray:
        order = np.argsort(self._tile_of_device(factors), kind="stable")
        return order.reshape(*self._ways(factors), -1)

    def shard_shape(self, layout: Layout) -> tuple[int, ...]:
        return tuple(n // w for n, w in zip(layout.shape, self._ways(layout.factors), strict=True))

    def sharding(self, layout: Layout) -> Any:
        if self.shard_shape(layout) == layout.shape:
            return jax_internals.HloSharding.replicate()
        return jax_internals.tiled_sharding(self._devices_by_tile(layout.factors))

    def sum_groups(self, layout: Layout) -> np.ndarray:
        """Rows of devices whose partial results add up to one tile."""
        terms = math.prod(self._ways(layout.summed))
        if terms == 1:
            return np.zeros((0, 1), np.int64)
        devices = self._devices_by_tile(layout.summed + layout.factors)
        return np.ascontiguousarray(devices.reshape(terms, -1).T, np.int64)
