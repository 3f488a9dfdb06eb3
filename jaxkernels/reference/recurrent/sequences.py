"""How a recurrence that is given for one token runs over the sequences of a call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# From a state and one token's inputs to the next state and the token's result.
Step = Callable[[Array, Any], tuple[Array, Array]]


def restarts(segment_ids: Array) -> Array:
    """Where a token's id differs from that of the one before it."""
    return segment_ids != jnp.concatenate([segment_ids[..., :1], segment_ids[..., :-1]], -1)


def over_pool(
    step: Step,
    inputs: Any,
    states: Array,
    slots: Array,
    context_lens: Array,
    query_starts: Array | None,
) -> tuple[Array, Array]:
    """A ragged batch, whose `inputs` have a row for each token. Returns results and states."""
    tokens, pool = len(jax.tree.leaves(inputs)[0]), len(states)
    counts = 1 if query_starts is None else jnp.diff(query_starts)
    is_idle = (context_lens == 0) | (counts == 0)
    is_bad = ~is_idle & ((context_lens < counts) | (slots < 0) | (slots >= pool))
    # A sequence that starts has one more slot, of zeros, to read.
    sources = jnp.where(context_lens == counts, pool, slots)
    own = jnp.pad(states, [(0, 1)] + [(0, 0)] * (states.ndim - 1)).at[sources].get(mode="clip")

    if query_starts is None:
        own, results = jax.vmap(step)(own, inputs)
        owners = jnp.arange(tokens)
    else:
        is_malformed = (query_starts[0] != 0) | (query_starts[-1] > tokens)
        is_malformed |= jnp.any(query_starts[1:] < query_starts[:-1])
        owners = (query_starts[None, 1:] <= jnp.arange(tokens)[:, None]).sum(1)
        # Padding belongs to one more sequence.
        is_idle, is_bad = jnp.append(is_idle, True), jnp.append(is_bad, False) | is_malformed
        own, slots = jnp.pad(own, [(0, 1)] + [(0, 0)] * (own.ndim - 1)), jnp.pad(slots, (0, 1))

        def take(own: Array, token: tuple[Array, Any]) -> tuple[Array, Array]:
            state, result = step(own[token[0]], token[1])
            return own.at[token[0]].set(state), result

        own, results = lax.scan(take, own, (owners, inputs))

    def by_token(flags: Array) -> Array:
        return jnp.expand_dims(flags[owners], range(1, results.ndim))

    results = jnp.where(by_token(is_bad), jnp.nan, jnp.where(by_token(is_idle), 0, results))
    return results, states.at[jnp.where(is_idle | is_bad, pool, slots)].set(own, mode="drop")
