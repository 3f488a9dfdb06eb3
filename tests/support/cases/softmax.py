from functools import partial

from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case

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
