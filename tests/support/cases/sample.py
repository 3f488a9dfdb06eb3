import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case


def sample(key, logits, temperature, implementation=None):
    options = {"temperature": temperature, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
    return jk.sample(key, logits, **options, implementation=implementation)


def arguments(rng, tokens, keys):
    key = rng.integers(0, 2**32, (*keys, 2), np.uint32)
    return key, normal(rng, (tokens, 50)), rng.uniform(0.5, 2, tokens).astype(np.float32)


CASES = [
    Case(
        "sample",
        sample,
        lambda rng, tokens: arguments(rng, tokens, ()),
        token_axes=(None, 0, 0),
        splits={"tokens": (P(), P("x"), P("x"))},
        tolerance=0,
    ),
    Case(
        "sample_keys",
        sample,
        lambda rng, tokens: arguments(rng, tokens, (tokens,)),
        token_axes=(0, 0, 0),
        splits={"tokens": (P("x"), P("x"), P("x")), "logits": (P(), P("x"), P())},
        tolerance=0,
    ),
]
