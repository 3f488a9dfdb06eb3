"""What the axes of an op's operands and results mean."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import jax

Implementation = Literal["native", "reference"] | None
AxesRule = str | Callable[..., str]
TOKENS = "..."
WHOLE = "_"


class Shaped(Protocol):
    """Anything with a shape and a dtype."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...


def like(array: Shaped, *, shape: tuple[int, ...] | None = None, dtype: Any = None) -> Shaped:
    """The shape and dtype of `array`, with either replaced."""
    return jax.ShapeDtypeStruct(
        array.shape if shape is None else shape, array.dtype if dtype is None else dtype
    )


@dataclass(frozen=True)
class Axes:
    """A parsed axes string, such as `"... H _"` or `"_ | ... H"`.

    `...` is the token axes, the same in every array that has them. A name is a factor that devices
    may split: the major part of each axis that carries it. `_` is an axis that stays whole. After
    `|` come the factors that a result is a sum over.
    """

    dims: tuple[str, ...]
    summed: tuple[str, ...]

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Axes":
        dims, _, summed = text.partition("|")
        return Axes(tuple(dims.split()), tuple(summed.split()))

    @property
    def first_token_axis(self) -> int | None:
        return self.dims.index(TOKENS) if TOKENS in self.dims else None

    def token_rank(self, rank: int) -> int:
        return rank - len(self.dims) + 1 if TOKENS in self.dims else 0


@dataclass(frozen=True)
class Layout:
    """One array of one call: the factor of each axis (None if whole), and those summed over."""

    name: str
    shape: tuple[int, ...]
    factors: tuple[str | None, ...]
    summed: tuple[str, ...]


@dataclass(frozen=True)
class Signature:
    """The layouts of one call, and the size of each factor."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    sizes: Mapping[str, int]

    @staticmethod
    def of(
        operands: Mapping[str, tuple[Axes, Shaped]],
        results: Mapping[str, tuple[Axes, Shaped]],
        sizes: Mapping[str, int],
        split_tokens: bool,
        broadcast: Collection[str],
    ) -> "Signature":
        rank = max(axes.token_rank(len(array.shape)) for axes, array in operands.values())
        tokens = [f"token axis {i}" if split_tokens else None for i in range(rank)]

        def expand(names: tuple[str, ...]) -> tuple[str | None, ...]:
            special: dict[str, list[str | None]] = {TOKENS: tokens, WHOLE: [None]}
            return tuple(factor for name in names for factor in special.get(name, [name]))

        def factors(name: str, axes: Axes, shape: tuple[int, ...]) -> tuple[str | None, ...]:
            if not shape:  # A scalar may stand in for any array, as a cache's scale does.
                return ()
            pairs = zip(expand(axes.dims), shape, strict=True)
            return tuple(None if name in broadcast and size == 1 else f for f, size in pairs)

        def layouts(arrays: Mapping[str, tuple[Axes, Shaped]]) -> tuple[Layout, ...]:
            return tuple(
                Layout(
                    name,
                    array.shape,
                    factors(name, axes, array.shape),
                    tuple(factor for factor in expand(axes.summed) if factor),
                )
                for name, (axes, array) in arrays.items()
            )

        ins, outs = layouts(operands), layouts(results)
        found: dict[str, int] = {}
        for layout in ins + outs:
            for factor, size in zip(layout.factors, layout.shape, strict=True):
                if factor:
                    found[factor] = _common_size(found.get(factor), size)
        return Signature(ins, outs, {**found, **sizes})


def _common_size(known: int | None, size: int) -> int:
    return size if known is None or known == size else math.gcd(known, size)
