import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case


def route(logits, bias, implementation=None):
    options = dict(choice_bias=bias, num_groups=3, top_groups=2, scale=2.0)
    return jk.route(logits, 3, **options, implementation=implementation)[0]


def layer_arguments(rng, tokens):
    stacks = normal(rng, (4, 12, 8)) / 2, normal(rng, (4, 8, 6)) / 2
    ids = np.resize(np.int32([0, 1, 3, 0, 2, 2, 1]), (tokens, 2))
    return normal(rng, (tokens, 8)), *stacks, ids, normal(rng, (tokens, 2)), normal(rng, (4, 8))


def experts(x, gate_up, down, ids, weights, bias, implementation=None):
    return jk.experts(
        x, gate_up, down, ids, weights, down_bias=bias, shards=2, implementation=implementation
    )


CASES = [
    Case(
        "route",
        route,
        lambda rng, tokens: (normal(rng, (tokens, 12)), normal(rng, 12) / 32),
        token_axes=(0, None),
        differentiable=(0,),
        splits={"tokens": (P("x"), P())},
    ),
    Case(
        "experts",
        experts,
        layer_arguments,
        token_axes=(0, None, None, 0, 0, None),
        differentiable=(0, 1, 2, 4, 5),
        splits={
            "tokens": (P("x"), P(), P(), P("x"), P("x"), P()),
            "experts": (P(), P("x"), P("x"), P(), P(), P("x")),
            "width": (P(), P(None, "x"), P(None, None, "x"), P(), P(), P()),
        },
        all_reduces=("experts", "width"),
    ),
    Case(
        "ragged_dot",
        jk.ragged_dot,
        lambda rng, tokens: (
            normal(rng, (tokens, 5, 8)),
            normal(rng, (3, 8, 6)),
            rng.integers(0, 2, (tokens, 3), np.int32),
        ),
        token_axes=(0, None, 0),
        differentiable=(0, 1),
        splits={
            "batch": (P("x"), P(), P("x")),
            "outputs": (P(), P(None, None, "x"), P()),
            "inputs": (P(None, None, "x"), P(None, "x"), P()),
        },
        all_reduces=("inputs",),
    ),
]
