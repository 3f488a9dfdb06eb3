from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.cases import Case
from tests.support import normal

CASES = [
    Case(
        "argmax",
        jk.argmax,
        lambda rng, tokens: (normal(rng, (tokens, 50)),),
        token_axes=(0,),
        splits={"tokens": (P("x"),)},
        tolerance=0,
    ),
]
