from functools import partial

from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case
from tests.support.cases.rope import HEADS, rotation


def cache(rng, layout="heads_first"):
    shape = (2, 3, 4, 32) if layout == "heads_first" else (3, 4, 2, 32)
    return jk.KVCache(*normal(rng, (2, *shape)), layout=layout)


def slots(rng, tokens):
    return rng.permutation(12)[:tokens].astype("int32")


CASES = [
    Case(
        "write_kv",
        jk.write_kv,
        lambda rng, tokens: (cache(rng), *normal(rng, (2, tokens, 2, 32)), slots(rng, tokens)),
        token_axes=(None, 0, 0, 0),
        differentiable=(1, 2),
        inference_only=True,
        splits={"heads": (P("x"), HEADS, HEADS, P())},
    ),
    Case(
        "write_latent",
        jk.write_latent,
        lambda rng, tokens: (
            jk.LatentCache(normal(rng, (3, 4, 24)), value_dim=16),
            normal(rng, (tokens, 24)),
            slots(rng, tokens),
        ),
        token_axes=(None, 0, 0),
        differentiable=(1,),
        inference_only=True,
    ),
    Case(
        "rope_qkv_to_cache",
        partial(jk.rope_qkv_to_cache, num_heads=4, shards=2),
        lambda rng, n: (
            normal(rng, (n, 256)),
            *rotation(rng, n),
            cache(rng, "tokens_first"),
            slots(rng, n),
        ),
        token_axes=(0, 0, None, None, 0),
        differentiable=(0,),
        inference_only=True,
        splits={"heads": (HEADS, P(), P(), P(None, None, "x"), P())},
    ),
]
