import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case


def segments(rng, batch):
    return np.sort(rng.integers(0, 2, (batch, 5), np.int32))


def convolution(x, weight, bias, ids, **options):
    return jk.causal_conv1d(x, weight, bias, activation="silu", segment_ids=ids, **options)


def delta_arguments(rng, batch):
    q, k, v = (normal(rng, (batch, 5, heads, 4)) for heads in (2, 2, 4))
    g, beta = rng.random((2, batch, 5, 4), np.float32)
    return q, k, v, -g, beta, segments(rng, batch), normal(rng, (batch, 4, 4, 4))


def delta_rule(q, k, v, g, beta, ids, state, **options):
    options.update(segment_ids=ids, initial_state=state, normalize_qk=True)
    return jk.gated_delta_rule(q, k, v, g, beta, **options)


def step_arguments(rng, tokens):
    pools = normal(rng, (6, 2, 8)), normal(rng, (6, 2, 4, 4))
    batch = rng.permutation(6)[:tokens].astype(np.int32), rng.integers(1, 3, tokens, np.int32)
    gates = rng.random((tokens, 2), np.float32)
    return normal(rng, (tokens, 8)), normal(rng, (8, 3)), gates, *pools, *batch


def steps(x, weight, gates, inputs, states, slots, lengths, **options):
    """Both ops on a pool, one after the other."""
    x, inputs = jk.causal_conv1d_step(x, weight, inputs, slots, lengths, **options)
    x = x.reshape(x.shape[0], 2, 4)
    states = states.astype("float32") if states.dtype.itemsize == 2 else states
    return inputs, jk.gated_delta_rule_step(
        x, x, x, gates, gates, states, slots, lengths, **options
    )


HEADS = P(None, None, "x")

CASES = [
    Case(
        "causal_conv1d",
        convolution,
        lambda rng, n: (
            normal(rng, (n, 5, 8)),
            normal(rng, (8, 3)),
            normal(rng, 8),
            segments(rng, n),
        ),
        token_axes=(0, None, None, 0),
        differentiable=(0, 1, 2),
        splits={"batch": (P("x"), P(), P(), P("x")), "channels": (HEADS, P("x"), P("x"), P())},
    ),
    Case(
        "gated_delta_rule",
        delta_rule,
        delta_arguments,
        token_axes=(0,) * 7,
        differentiable=(0, 1, 2, 3, 4, 6),
        splits={"batch": (P("x"),) * 7, "heads": (*[HEADS] * 5, P(), P(None, "x"))},
    ),
    Case(
        "recurrent_steps",
        steps,
        step_arguments,
        token_axes=(0, None, 0, None, None, 0, 0),
        differentiable=(0, 2),
        inference_only=True,
        splits={"heads": (P(None, "x"), P("x"), P(None, "x"), HEADS, P(None, "x"), P(), P())},
    ),
]
