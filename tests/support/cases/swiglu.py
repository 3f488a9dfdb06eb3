from functools import partial

from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case

CASES = [
    Case(
        "swiglu",
        partial(jk.swiglu, shards=2),
        lambda rng, tokens: (normal(rng, (tokens, 48)),),
        token_axes=(0,),
        differentiable=(0,),
        splits={"tokens": (P("x"),), "packed": (P(None, "x"),)},
    ),
    Case(
        "swiglu_up",
        jk.swiglu,
        lambda rng, tokens: (normal(rng, (tokens, 16)), normal(rng, (tokens, 16))),
        token_axes=(0, 0),
        differentiable=(0, 1),
        splits={"width": (P(None, "x"), P(None, "x"))},
    ),
    Case(
        "swiglu_options",
        partial(jk.swiglu, limit=1.25, alpha=1.702, up_offset=1.0),
        lambda rng, tokens: (normal(rng, (tokens, 16)),),
        token_axes=(0,),
        differentiable=(0,),
    ),
    Case(
        "geglu",
        partial(jk.geglu, shards=2),
        lambda rng, tokens: (normal(rng, (tokens, 48)),),
        token_axes=(0,),
        differentiable=(0,),
        splits={"packed": (P(None, "x"),)},
    ),
]
