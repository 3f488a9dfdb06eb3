from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case
from tests.support.cases.rope import HEADS, rotation
from tests.support.cases.write_kv import slots


def pages(rng):
    """Bytes that decode to finite values."""
    return rng.integers(100, 127, (3, 2880), np.uint8)


def indexer_weights(*args, **options):
    """Not the FP8 result, in which two right answers may round apart."""
    return jk.dsv4.indexer_q(*args, **options)[1]


def store(cache, kv, weight, positions, slots, **options):
    table = jk.rope_table(64, 9)
    return jk.dsv4.k_norm_rope_store(cache, kv, weight, positions, table, slots, **options)


CASES = [
    Case(
        "dsv4_q_norm_rope",
        jk.dsv4.q_norm_rope,
        lambda rng, tokens: (normal(rng, (tokens, 2, 64)), *rotation(rng, tokens)),
        token_axes=(0, 0, None),
        differentiable=(0,),
        splits={"both": (P("y", "x"), P("y"), P())},
    ),
    Case(
        "dsv4_indexer_q",
        indexer_weights,
        lambda rng, n: (normal(rng, (n, 2, 128)), normal(rng, (n, 2)), *rotation(rng, n)),
        token_axes=(0, 0, 0, None),
        differentiable=(1,),
        splits={"tokens": (P("x"), P("x"), P("x"), P()), "heads": (HEADS, HEADS, P(), P())},
    ),
    Case(
        "dsv4_k_norm_rope_store",
        store,
        lambda rng, n: (
            pages(rng),
            normal(rng, (n, 512)),
            normal(rng, 512),
            rotation(rng, n)[0],
            slots(rng, n),
        ),
        token_axes=(None, 0, None, 0, 0),
        differentiable=(1,),
        inference_only=True,
        tolerance=1e-4,  # A byte or two may round the other way.
    ),
    Case(
        "dsv4_read_cache",
        partial(jk.dsv4.read_cache, dtype=jnp.bfloat16),
        lambda rng, tokens: (pages(rng), slots(rng, tokens)),
        token_axes=(None, 0),
        splits={"tokens": (P(), P("x"))},
    ),
]
