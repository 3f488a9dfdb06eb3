from functools import partial

from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.cases import Case
from tests.support import normal

CASES = [
    Case(
        "softmax",
        partial(jk.softmax, scale=0.7, causal=True),
        lambda rng, tokens: (normal(rng, (tokens, 4, 6)),),
        token_axes=(0,),
        differentiable=(0,),
        splits={"heads": (P("x"),), "queries": (P(None, "x"),)},
    ),
]
