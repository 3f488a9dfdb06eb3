"""Exact dense attention's forward pass, which runs on the kernels of `paged_attention`.

The dense kernels cut a row into tiles, so their sums depend on where a sequence lies in its row.
The paged kernels cut each sequence from its own start. To use them, each token's key counts as a
page of one token, a segment's tokens as its block table, and each unbroken run of a segment as a
chunk of prefill.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._core import call_handler
from jaxkernels._core.sharding.explicit import varying_as
from jaxkernels.ops.attention import shared


def _whole_rows(rows: int, queries: int, keys: int) -> dict[str, jax.Array]:
    numbers = jnp.arange(rows + 1, dtype=jnp.int32)
    return {
        "keys": jnp.arange(rows * keys, dtype=jnp.int32),
        "key_starts": numbers[:-1] * keys,
        "context_lens": jnp.full(rows, keys, jnp.int32),
        "query_starts": numbers * queries,
        "count": numbers[-1],
    }


def _changes(ids: jax.Array) -> jax.Array:
    """Whether each id starts its row, or differs from the one before it."""
    return jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)


def _runs(ids: jax.Array, window: int | None) -> dict[str, jax.Array]:
    """For `[rows, T]` ids. There is room for a run for each token, of which `count` are used."""
    tokens = jnp.arange(ids.size, dtype=jnp.int32)
    in_rows = tokens.reshape(ids.shape)
    sorted_ids, keys = lax.sort((ids, in_rows), num_keys=1)
    firsts = lax.cummax(jnp.where(_changes(sorted_ids), in_rows, 0), 1).ravel()
    keys = keys.ravel()
    places = jnp.zeros_like(tokens).at[keys].set(tokens, unique_indices=True)
    positions = places - firsts[places]

    starts_run = _changes(ids).ravel()
    counts = jnp.cumsum(starts_run, dtype=jnp.int32)
    starts = jnp.full(ids.size + 1, ids.size, jnp.int32).at[counts - 1].min(tokens)
    lasts = starts[1:] - 1
    runs = {
        "keys": keys,
        "key_starts": firsts[places[lasts]],
        "context_lens": positions[lasts] + 1,
        "query_starts": starts,
        "count": counts[-1],
    }
    if window is None:
        return runs

    # A window counts the row's tokens, whatever their segments. Bisection finds the keys in it.
    def widened(step: jax.Array, seen: jax.Array) -> jax.Array:
        more = seen + (1 << (bits - 1 - step)).astype(jnp.int32)
        return jnp.where((more <= positions) & (tokens - keys[places - more] < window), more, seen)

    bits = (window - 1).bit_length()
    seen = lax.fori_loop(0, bits, widened, varying_as(ids, jnp.zeros_like(tokens)))
    return runs | {"first_keys": positions - seen}


def forward(
    backend: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    query_segments: jax.Array | None,
    left: int | None,
    sinks: jax.Array | None,
    scale: float,
    softcap: float | None,
    **_: Any,
) -> tuple[jax.Array, jax.Array]:
    rows, queries, keys = math.prod(q.shape[:-3]), q.shape[-3], k.shape[-3]
    dim, window = max(k.shape[-1], v.shape[-1]), None if left is None else left + 1

    def flat(x: jax.Array, *page: int) -> jax.Array:
        """A cache has one head size. Zeros change no product."""
        x = x.reshape(rows * x.shape[-3], *page, *x.shape[-2:])
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, dim - x.shape[-1])])

    if query_segments is None:
        sequences = _whole_rows(rows, queries, keys)
    else:
        sequences = _runs(query_segments.reshape(rows, keys), window)
    operands = {"q": flat(q), "k_cache": flat(k, 1), "v_cache": flat(v, 1), "sinks": sinks}
    results = shared.out_and_lse(operands["q"]) | shared.tile_scratch(backend, operands["q"])  # type: ignore[arg-type]
    options = {"layout": "tokens_first", "scale": scale, "softcap": softcap, "window": window}
    found = call_handler("packed_attention", operands | sequences, results, **options)
    out = found["out"][..., : v.shape[-1]].reshape(*q.shape[:-1], v.shape[-1])
    return out, found["lse"].reshape(q.shape[:-1])
