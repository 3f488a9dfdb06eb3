import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case
from tests.support.quantized import random_tensor


def host_copy(tensor):
    return jax.tree.map(np.asarray, tensor)


def host_tensor(rng, qtype, shape):
    return host_copy(random_tensor(rng, qtype, shape))


SPLITS = {
    "tokens": (P("x"), P(), P()),
    "rows": (P(), P("x"), P("x")),
    "blocks": (P(None, "x"), P(None, "x"), P()),
}

CASES = [
    Case(
        "linear",
        jk.linear,
        lambda rng, tokens: (
            normal(rng, (tokens, 16)),
            normal(rng, (6, 16)) / 4,
            normal(rng, (6,)),
        ),
        token_axes=(0, None, None),
        differentiable=(0, 1, 2),
        splits=SPLITS,
        all_reduces=("blocks",),
    ),
    Case(
        "linear_quantised",
        jk.linear,
        lambda rng, tokens: (
            normal(rng, (tokens, 64)),
            host_tensor(rng, "Q5_0", (24, 64)),
            normal(rng, (24,)),
        ),
        token_axes=(0, None, None),
        differentiable=(0, 2),
        splits=SPLITS,
        all_reduces=("blocks",),
        tolerance=4e-3,
    ),
]
