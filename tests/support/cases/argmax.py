from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case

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
