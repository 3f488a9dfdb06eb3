"""Many float16 softmax weights below 2⁻¹⁴, which MI200's matrix units would take for zero."""

import numpy as np
import pytest

import jaxkernels as jk
from tests.support import assert_rows_close, f64, normal
from tests.support.dense_attention import Problem

KEYS = 2048


def keys_behind_one(rng, gap, head_dim):
    """A query, and keys whose scores lie about `gap` halvings below the first's, at scale 1."""
    q, k = np.zeros(head_dim, np.float16), normal(rng, (KEYS, head_dim), "float16")
    q[-1], k[:, -1], k[0, -1] = 1, rng.uniform(-0.3, 0.3, KEYS), gap * np.log(2)
    return q, k


def attend(q, k, v):
    weights = np.exp(f64(k) @ f64(q))
    return weights @ f64(v) / weights.sum()


@pytest.mark.parametrize("gap", [15, 18])
@pytest.mark.parametrize("op", ["decode", "prefill", "dense"])
def test_attention(op, gap, rng):
    (q, k), v = keys_behind_one(rng, gap, 64), normal(rng, (KEYS, 64), "float16") + np.float16(2)
    v[0] = -v[0]
    if op == "dense":
        out = jk.attention(q[None, None], k[:, None], v[:, None], scale=1.0, causal=False)
    else:
        # With so many sequences, none is cut into pieces that have peaks of their own.
        count, queries = (64, 1) if op == "decode" else (1, 2)
        cache = jk.KVCache(*(x.reshape(1, -1, 16, 64) for x in (k, v)))
        tables, lengths = np.tile(np.arange(KEYS // 16), (count, 1)), np.full(count, KEYS)
        starts = None if op == "decode" else np.array([0, queries])
        rows = np.tile(q, (count * queries, 1, 1))
        out = jk.paged_attention(rows, cache, tables, lengths, query_starts=starts, scale=1.0)
    assert_rows_close(out[-1, 0], attend(q, k, v), "float16", slack=2)


@pytest.mark.parametrize("gap", [0, 16])
def test_gradients(gap, rng):
    """With no gap, it is the scores' gradients that are small."""
    q, k = keys_behind_one(rng, gap, 64)
    problem = Problem.draw(rng, "float16", 8, KEYS, heads=(1, 1), scale=1.0, causal=False)
    problem.q[:], problem.k[0, :, 0], problem.lse_grad = q, k, None
    problem.out_grad *= np.float16(2 ** (8 if gap else -7))
    actual, expected = problem.run(), problem.expected()
    for name in "kv":
        assert np.linalg.norm(
            f64(actual[name])[:, 1:] - expected[name][:, 1:]
        ) < 0.02 * np.linalg.norm(expected[name][:, 1:])
