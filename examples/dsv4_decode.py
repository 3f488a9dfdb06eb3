"""One layer's attention in a DeepSeek-V4 decode step, on random data.

Each new token attends to a window of recent tokens, and to the compressed entries that the indexer
ranks highest. The projections, and the compressor that makes those entries, are left out.

python examples/dsv4_decode.py
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxkernels as jk

BATCH, HEADS, INDEXER_HEADS = 2, 8, 4
WINDOW, ENTRIES, TOP_K = 16, 64, 8  # a sequence has one page in each cache
RATIO = 4  # tokens to a compressed entry


class Layer(NamedTuple):
    table: jax.Array
    kv_weight: jax.Array
    sinks: jax.Array
    compressed: jax.Array  # FP8 pages
    indexer_keys: jax.Array  # [BATCH, ENTRIES, 128], already rotated and Hadamard-transformed


class Projections(NamedTuple):
    q: jax.Array  # [BATCH, HEADS, 512]
    kv: jax.Array  # [BATCH, 512]
    indexer_q: jax.Array  # [BATCH, INDEXER_HEADS, 128]
    indexer_weights: jax.Array  # [BATCH, INDEXER_HEADS]


@partial(jax.jit, donate_argnames="recent", static_argnames="implementation")
def decode_step(
    layer: Layer,
    recent: jax.Array,
    new: Projections,
    positions: jax.Array,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The attention output, and the cache of recent tokens with the new ones in it."""
    how = {"implementation": implementation}
    sequences = jnp.arange(BATCH)

    # The window is a ring, so the new token replaces the oldest.
    slots = sequences * WINDOW + positions % WINDOW
    recent = jk.dsv4.k_norm_rope_store(
        recent, new.kv, layer.kv_weight, positions, layer.table, slots, **how
    )
    offsets = jnp.arange(WINDOW)
    window = jnp.where(offsets <= positions[:, None], sequences[:, None] * WINDOW + offsets, -1)

    # The weights carry the FP8 queries' scales, which are positive and so pass through the ReLU.
    query, weights = jk.dsv4.indexer_q(
        new.indexer_q, new.indexer_weights, positions, layer.table, **how
    )
    matches = jnp.einsum("bhd,bed->bhe", query.astype(jnp.float32), layer.indexer_keys)
    scores = jnp.einsum("bh,bhe->be", weights, jax.nn.relu(matches))
    complete = jnp.arange(ENTRIES) < (positions[:, None] + 1) // RATIO
    best, entries = jax.lax.top_k(jnp.where(complete, scores, -jnp.inf), TOP_K)
    chosen = jnp.where(best > -jnp.inf, sequences[:, None] * ENTRIES + entries, -1)

    q = jk.dsv4.q_norm_rope(new.q, positions, layer.table, **how)
    out = jk.dsv4.sparse_attention(
        q,
        recent,
        window,
        extra_cache=layer.compressed,
        extra_indices=chosen,
        sinks=layer.sinks,
        **how,
    )

    # The values were the rotated keys. Turning the output back leaves only relative positions.
    pairing = {"interleaved": True, "rotary_last": True}
    return jk.rope(out, None, positions, layer.table, inverse=True, **pairing, **how)[0], recent


def random_layer(key: jax.Array) -> Layer:
    keys = jax.random.split(key, 3)
    table, weight = jk.rope_table(64, RATIO * ENTRIES), jnp.ones(512)
    slots = jnp.arange(BATCH * ENTRIES)
    entries = jax.random.normal(keys[0], (len(slots), 512), jnp.bfloat16)
    compressed = jk.dsv4.k_norm_rope_store(
        jk.dsv4.empty_cache(BATCH, ENTRIES), entries, weight, slots % ENTRIES * RATIO, table, slots
    )
    indexer_keys = jax.random.normal(keys[1], (BATCH, ENTRIES, 128))
    return Layer(table, weight, jax.random.normal(keys[2], (HEADS,)), compressed, indexer_keys)


@jax.jit
def random_projections(key: jax.Array) -> Projections:
    shapes = (HEADS, 512), (512,), (INDEXER_HEADS, 128), (INDEXER_HEADS,)
    pairs = zip(jax.random.split(key, 4), shapes, strict=True)
    return Projections(*(jax.random.normal(k, (BATCH, *shape), jnp.bfloat16) for k, shape in pairs))


def main(steps: int = 48, implementation: str | None = None) -> list[jax.Array]:
    layer, recent = random_layer(jax.random.key(0)), jk.dsv4.empty_cache(BATCH, WINDOW)
    outputs = []
    for step in range(steps):
        new, positions = random_projections(jax.random.key(step + 1)), jnp.full(BATCH, step)
        out, recent = decode_step(layer, recent, new, positions, implementation)
        outputs.append(out)
    print(f"{steps} steps, each giving {out.dtype} {out.shape}")
    return outputs


if __name__ == "__main__":
    main()
