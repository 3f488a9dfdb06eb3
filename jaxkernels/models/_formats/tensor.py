"""A stored tensor, in the terms that both file formats are translated into."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Tensor(NamedTuple):
    """A tensor that has not been read yet."""

    name: str  # as the file has it
    shape: tuple[int, ...]
    # Its values; if `qtype` is set, its blocks as uint8 `[out, row bytes]`.
    read: Callable[[], np.ndarray]
    dtype: Any = None  # None if it is stored quantised
    qtype: str | None = None  # None if it is dense, or decoded since its type has no kernel
    scale_columns: int | None = None  # for FP8, how many share a scale

    def mapped(
        self, shape: tuple[int, ...], function: Callable[[np.ndarray], np.ndarray]
    ) -> "Tensor":
        """The tensor that `function` makes of this one when it is read, which has `shape`."""
        return self._replace(shape=shape, read=lambda: function(self.read()))

    def dequantized(self) -> "Tensor":
        """For a tensor of a GGUF file."""
        import gguf  # slow to import

        if not self.qtype:
            return self
        kind = gguf.GGMLQuantizationType[self.qtype]
        return Tensor(self.name, self.shape, lambda: gguf.quants.dequantize(self.read(), kind))


def split_rows(
    tensors: dict[str, Tensor], ending: str, parts: tuple[str, str], rows: int | None = None
) -> None:
    """Each matrix or stack whose name has `ending` becomes two, whose names end in `parts`.

    The first gets `rows` of its rows, or else half.
    """
    for name, whole in list(tensors.items()):
        if not name.endswith(f".{ending}") or len(whole.shape) < 2:
            continue
        *experts, count, width = tensors.pop(name).shape
        cut = count // 2 if rows is None else min(rows, count)
        for part, (start, end) in zip(parts, ((0, cut), (cut, count)), strict=True):
            take = operator.itemgetter(np.s_[..., start:end, :])
            shape = (*experts, end - start, width)
            tensors[name.removesuffix(ending) + part] = whole.mapped(shape, take)
