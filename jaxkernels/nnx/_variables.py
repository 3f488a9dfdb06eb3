"""State that is not trained. None of it is an `nnx.Param`, so `nnx.grad` and Optax pass it by."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

import jaxkernels as jk
from jaxkernels._core import Implementation


class RopeTable(nnx.Variable):
    """A table from `rope_table`."""


class PagedCache(nnx.Cache):
    """A `KVCache` or a `LatentCache`."""


class RecurrentState(nnx.Cache):
    """An array whose first axis has a place for each sequence."""


class ChoiceBias(nnx.Variable):
    """Float32 `[E]`, which `route` adds to the scores to choose experts, but not to weigh them."""


class QuantizedWeight(nnx.Variable):
    """A `QuantizedTensor`, or a tuple of weights of different types whose results are packed."""


def copy_pages(
    variable: PagedCache,
    pairs: jax.Array,
    activations: Dtype,
    implementation: Implementation,
) -> None:
    """Within a cache that `init_cache` made. A pair is from and to, or both −1."""
    cache, (sources, targets) = variable.get_value(), pairs.T
    slots = targets[:, None] * cache.page_size + jnp.arange(cache.page_size)[None]
    # XLA's own scatter would widen and copy the whole cache on a CPU.
    if isinstance(cache, jk.LatentCache):
        rows = cache.rows[sources].astype(activations)
        variable.set_value(jk.write_latent(cache, rows, slots, implementation=implementation))
        return
    k, v = (jnp.moveaxis(half[:, sources], 0, 2).astype(activations) for half in (cache.k, cache.v))
    variable.set_value(jk.write_kv(cache, k, v, slots, implementation=implementation))


def copy_states(variable: RecurrentState, sources: jax.Array, targets: jax.Array) -> None:
    states = variable.get_value()
    targets = jnp.where(sources == targets, len(states), targets)
    variable.set_value(states.at[targets].set(states[sources], mode="drop"))
