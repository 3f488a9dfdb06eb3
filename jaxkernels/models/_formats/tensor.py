"""A stored tensor, in the terms that both file formats are translated into."""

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
