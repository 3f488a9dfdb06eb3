from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case

CASES = [
    Case(
        "rms_norm",
        jk.rms_norm,
        lambda rng, tokens: (normal(rng, (tokens, 2, 24)), normal(rng, 24)),
        token_axes=(0, None),
        differentiable=(0, 1),
        splits={"tokens": (P("x"), P()), "heads": (P(None, "x"), P())},
    ),
    Case(
        "rms_norm_residual",
        lambda x, residual, weight, **options: jk.rms_norm(x, weight, residual=residual, **options),
        lambda rng, tokens: (normal(rng, (tokens, 24)), normal(rng, (tokens, 24)), normal(rng, 24)),
        token_axes=(0, 0, None),
        differentiable=(0, 1, 2),
    ),
    Case(
        "rms_norm_gate",
        lambda x, gate, weight, **options: jk.rms_norm(x, weight, gate=gate, **options),
        lambda rng, tokens: (normal(rng, (tokens, 24)), normal(rng, (tokens, 24)), normal(rng, 24)),
        token_axes=(0, 0, None),
        differentiable=(0, 1, 2),
    ),
    Case(
        "add_rms_norm",
        jk.add_rms_norm,
        lambda rng, tokens: (normal(rng, (tokens, 24)), normal(rng, (tokens, 24)), normal(rng, 24)),
        token_axes=(0, 0, None),
        differentiable=(0, 1, 2),
        splits={"tokens": (P("x"), P("x"), P())},
    ),
]
