from functools import partial

from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import normal
from tests.support.cases import Case

HEADS = P(None, "x")


def heads(rng, tokens):
    return normal(rng, (tokens, 4, 32)), normal(rng, (tokens, 2, 32))


def rotation(rng, *tokens):
    return rng.integers(0, 9, tokens, "int32"), normal(rng, (9, 16))


def weights(rng):
    return normal(rng, 32), normal(rng, 32)


def with_residual(q, k, positions, table, q_weight, k_weight, *residual, **options):
    return jk.qk_norm_rope(q, k, positions, table, q_weight, k_weight, residual=residual, **options)


def packed(qkv, positions, table, *qk_norm, **options):
    options |= {"num_heads": 4, "num_kv_heads": 2, "shards": 2, "qk_norm": qk_norm or None}
    return jk.rope_qkv(qkv, positions, table, **options)


CASES = [
    Case(
        "rope",
        partial(jk.rope, mrope_section=(2, 3, 3)),
        lambda rng, tokens: (*heads(rng, tokens), *rotation(rng, 3, tokens)),
        token_axes=(0, 0, 1, None),
        differentiable=(0, 1, 3),
        splits={"tokens": (P("x"), P("x"), P(None, "x"), P()), "queries": (HEADS, P(), P(), P())},
    ),
    Case(
        "apply_rotary",
        jk.apply_rotary,
        lambda rng, tokens: (*heads(rng, tokens), *normal(rng, (2, tokens, 16))),
        token_axes=(0, 0, 0, 0),
        differentiable=(0, 1, 2, 3),
        splits={"tokens": (P("x"),) * 4, "heads": (HEADS, HEADS, P(), P())},
    ),
    Case(
        "qk_norm_rope",
        partial(with_residual, interleaved=True),
        lambda rng, n: (*heads(rng, n), *rotation(rng, n), *weights(rng), *heads(rng, n)),
        token_axes=(0, 0, 0, None, None, None, 0, 0),
        differentiable=(0, 1, 3, 4, 5, 6, 7),
        splits={
            "both": (P("y", "x"), P("y", "x"), P(), P(), P(), P(), P("y", "x"), P("y", "x")),
            "queries": (HEADS, P(), P(), P(), P(), P(), HEADS, P()),
        },
    ),
    Case(
        "rope_qkv",
        packed,
        lambda rng, tokens: (normal(rng, (tokens, 256)), *rotation(rng, tokens)),
        token_axes=(0, 0, None),
        differentiable=(0,),
        splits={"packed": (HEADS, P(), P())},
    ),
    Case(
        "rope_qkv_norm",
        packed,
        lambda rng, tokens: (normal(rng, (tokens, 256)), *rotation(rng, tokens), *weights(rng)),
        token_axes=(0, 0, None, None, None),
        differentiable=(0, 3, 4),
        splits={"both": (P("y", "x"), P("y"), P(), P(), P())},
    ),
]
