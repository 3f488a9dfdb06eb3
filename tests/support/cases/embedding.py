import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case
from tests.support.cases.linear import host_tensor


def ids(rng, tokens):
    return rng.integers(0, 6, tokens, np.int32)


SPLITS = {"tokens": (P(), P("x")), "rows": (P("x"), P()), "columns": (P(None, "x"), P())}

CASES = [
    Case(
        "embedding",
        jk.embedding,
        lambda rng, tokens: (normal(rng, (6, 8)), ids(rng, tokens)),
        token_axes=(None, 0),
        differentiable=(0,),
        splits=SPLITS,
        all_reduces=("rows",),
        has_kernel=False,
    ),
    Case(
        "embedding_quantised",
        jk.embedding,
        lambda rng, tokens: (host_tensor(rng, "Q5_0", (6, 64)), ids(rng, tokens)),
        token_axes=(None, 0),
        splits=SPLITS,
        all_reduces=("rows",),
    ),
]
