"""State that is not trained. None of it is an `nnx.Param`, so `nnx.grad` and Optax pass it by."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype

import jaxkernels as jk
from jaxkernels._core import Implementation


class RopeTable(nnx.Variable):
    """The variable in which a `RotaryEmbedding` keeps its table, `[max_positions, rotary_dim]`.

    Like the other kinds of variable here, it is no `nnx.Param`, so it is not trained.

    >>> import jaxkernels.nnx as jkn
    >>> table = jkn.RotaryEmbedding(8, max_positions=64).table
    >>> isinstance(table, jkn.RopeTable), table.shape
    (True, (64, 8))
    """


class PagedCache(nnx.Cache):
    """The variable that `init_cache` gives a layer. It holds a `KVCache` or a `LatentCache`.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.Attention(16, num_heads=2, num_kv_heads=1, rngs=nnx.Rngs(0))
    >>> layer.init_cache(num_pages=3, page_size=4)
    >>> list(nnx.state(layer, jkn.PagedCache)), layer.cache.get_value().page_size
    (['cache'], 4)
    """


class RecurrentState(nnx.Cache):
    """A variable that `GatedDeltaNet.init_states` makes: an array `[sequences, ...]`.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.GatedDeltaNet(16, 1, 2, key_dim=8, value_dim=8, rngs=nnx.Rngs(0))
    >>> layer.init_states(sequences=3)
    >>> nnx.state(layer, jkn.RecurrentState)["states"].shape
    (3, 2, 8, 8)
    """


class ChoiceBias(nnx.Variable):
    """The variable in which `Experts` keeps the `choice_bias` of `route`: float32 `[num_experts]`.

    It sways which experts are chosen, but not their weights. It has no gradient: set it yourself.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.Experts(16, 32, num_experts=4, top_k=2, choice_bias=True, rngs=nnx.Rngs(0))
    >>> layer.choice_bias[...] += jnp.array([0.0, 0.0, 0.0, 0.1])  # favours the last expert
    """


class QuantizedWeight(nnx.Variable):
    """The variable for a weight `[out, in]` that is a `QuantizedTensor`, and so is not trained.

    It may also hold a tuple of weights of different types, whose results are put side by side.

    >>> from flax import nnx
    >>> import jaxkernels.nnx as jkn
    >>> layer = jkn.Linear(32, 16, rngs=nnx.Rngs(0))
    >>> layer.weight = jkn.QuantizedWeight(jk.quantize(layer.weight[...], "Q8_0"))
    >>> layer(jnp.ones((5, 32))).shape
    (5, 16)
    """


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
