"""State that is not trained. None of it is an `nnx.Param`, so `nnx.grad` and Optax pass it by."""

from flax import nnx


class RopeTable(nnx.Variable):
    """A table from `rope_table`."""


class PagedCache(nnx.Cache):
    """A `KVCache`."""


class QuantizedWeight(nnx.Variable):
    """A `QuantizedTensor`, or a tuple of weights of different types whose results are packed."""
