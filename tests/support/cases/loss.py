import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case


def arguments(rng, tokens):
    x, weight = normal(rng, (tokens, 8)), normal(rng, (12, 8)) / 2
    return x, weight, rng.integers(0, 12, tokens, np.int32), rng.uniform(0.5, 2, tokens).astype("f")


def logprobs(x, weight, targets, temperature, implementation=None):
    options = dict(temperature=temperature, softcap=4.0, return_lse=True, return_entropy=True)
    return jk.linear_logprobs(x, weight, targets, **options, implementation=implementation)


def cross_entropy(x, weight, targets, implementation=None):
    return jk.linear_cross_entropy(x, weight, targets, z_loss=0.1, implementation=implementation)


CASES = [
    Case(
        "linear_logprobs",
        logprobs,
        arguments,
        token_axes=(0, None, 0, 0),
        differentiable=(0, 1, 3),
        splits={"tokens": (P("x"), P(), P("x"), P("x")), "vocabulary": (P(), P("x"), P(), P())},
        all_reduces=("vocabulary",),
    ),
    Case(
        "linear_cross_entropy",
        cross_entropy,
        lambda rng, tokens: arguments(rng, tokens)[:3],
        token_axes=(0, None, 0),
        differentiable=(0, 1),
        splits={"tokens": (P("x"), P(), P("x")), "both": (P("x"), P("y"), P("x"))},
        all_reduces=("tokens", "both"),
    ),
]
