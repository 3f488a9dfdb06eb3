import numpy as np
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.attention_oracle import random_dsv4_cache
from tests.support.cases import Case


def dense_arguments(rng, batch):
    q, k, v = (normal(rng, (batch, 6, heads, 8)) for heads in (4, 2, 2))
    return q, k, v, np.sort(rng.integers(0, 2, (batch, 6), np.int32))


def masked_arguments(rng, batch):
    q, k, v = (normal(rng, (batch, *shape)) for shape in [(3, 4, 8), (6, 2, 8), (6, 2, 5)])
    mask = rng.integers(0, 3, (batch, 4, 1, 6), np.int32)
    mask[..., 0] = 1  # The tests' loss has no value at an lse of -inf.
    return q, k, v, mask, normal(rng, 4)


def masked(q, k, v, mask, sinks, **options):
    return jk.attention(q, k, v, mask=mask, sinks=sinks, return_lse=True, **options)


def paged_arguments(rng, tokens, sequences):
    cache = jk.KVCache(normal(rng, (2, 5, 4, 8)), normal(rng, (2, 5, 4, 8)))
    tables = rng.integers(0, 5, (sequences, 3), np.int32)
    lengths = rng.integers(4, 13, sequences, np.int32)
    return normal(rng, (tokens, 4, 8)), cache, tables, lengths, normal(rng, 4)


def latent_arguments(rng, tokens):
    q, cache, *rest = paged_arguments(rng, tokens, tokens)
    return q, jk.LatentCache(cache.k[0], value_dim=4), *rest


def paged(q, cache, tables, lengths, sinks, starts=None, **options):
    return jk.paged_attention(
        q, cache, tables, lengths, sinks=sinks, query_starts=starts, **options
    )


def sparse_arguments(rng, tokens):
    slots = rng.integers(1, 8, (tokens, 5), np.int32)
    return normal(rng, (tokens, 2, 512)), random_dsv4_cache(rng, 2, 4)[0], slots


HEADS = P(None, None, "x")
PAGED_HEADS = (P(None, "x"), P("x"), P(), P(), P("x"))

CASES = [
    Case(
        "attention",
        lambda q, k, v, ids, **options: jk.attention(q, k, v, segment_ids=ids, **options),
        dense_arguments,
        token_axes=(0, 0, 0, 0),
        differentiable=(0, 1, 2),
        splits={"batch": (P("x"),) * 4, "heads": (HEADS, HEADS, HEADS, P())},
    ),
    Case(
        "attention_masked",
        masked,
        masked_arguments,
        token_axes=(0, 0, 0, 0, None),
        differentiable=(0, 1, 2, 4),
        splits={"batch": (*[P("x")] * 4, P()), "heads": (*[HEADS] * 3, P(None, "x"), P("x"))},
    ),
    Case(
        "paged_attention",
        paged,
        lambda rng, tokens: paged_arguments(rng, tokens, tokens),
        token_axes=(0, None, 0, 0, None),
        differentiable=(0,),
        inference_only=True,
        splits={"heads": PAGED_HEADS},
    ),
    Case(
        "paged_attention_prefill",
        paged,
        lambda rng, tokens: (
            *paged_arguments(rng, tokens, 2),
            np.sort(rng.integers(0, tokens + 1, 3, np.int32) * np.int32([0, 1, 1])),
        ),
        token_axes=(0, None, 0, 0, None, 0),
        differentiable=(0,),
        inference_only=True,
        splits={"heads": (*PAGED_HEADS, P())},
    ),
    Case(
        "latent_attention",
        paged,
        latent_arguments,
        token_axes=(0, None, 0, 0, None),
        differentiable=(0,),
        inference_only=True,
        splits={"heads": (P(None, "x"), P(), P(), P(), P("x"))},
    ),
    Case(
        "dsv4_sparse_attention",
        jk.dsv4.sparse_attention,
        sparse_arguments,
        token_axes=(0, None, 0),
        differentiable=(0,),
        inference_only=True,
        splits={"tokens": (P("x"), P(), P("x")), "heads": (P(None, "x"), P(), P())},
    ),
]
