import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from examples import dsv4_decode
from tests.support import both_implementations, every_dtype, f64, normal
from tests.support.attention_oracle import assert_attention_close, attend, random_dsv4_cache


def oracle(q, lists, **options):
    """`lists` holds pairs of a cache's rows and each token's slots."""
    out, lse = np.zeros(q.shape), np.zeros(q.shape[:-1])
    for token in np.ndindex(q.shape[:-2]):
        seen = [
            rows[slot] if 0 <= slot < len(rows) else np.full(512, np.nan)
            for rows, slots in lists
            for slot in slots[token]
            if slot != -1
        ]
        keys = np.reshape(seen, (-1, 1, 512))
        out[token], lse[token] = attend(q[token], keys, keys, **options)
    return out, lse


def draw_slots(rng, rows, shape):
    return np.where(rng.random(shape) < 0.2, -1, rng.integers(1, len(rows), shape, np.int32))


@both_implementations
@every_dtype
@pytest.mark.parametrize(("tokens", "heads"), [((), 3), ((2, 2), 64), ((3,), 70)])
def test_two_caches_match_float64(implementation, dtype, tokens, heads, rng):
    (cache, rows), (extra, extra_rows) = random_dsv4_cache(rng, 3, 64), random_dsv4_cache(rng, 9, 5)
    slots, extra_slots = (
        draw_slots(rng, r, (*tokens, n)) for r, n in ((rows, 99), (extra_rows, 7))
    )
    q = normal(rng, (*tokens, heads, 512), dtype)
    options = {"scale": 0.03, "sinks": normal(rng, heads) + 3}
    result = jk.dsv4.sparse_attention(
        q,
        cache,
        slots,
        extra_cache=extra,
        extra_indices=extra_slots,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert_attention_close(result, oracle(q, [(rows, slots), (extra_rows, extra_slots)], **options))


@pytest.mark.parametrize(("dtype", "heads"), [("bfloat16", 64), ("float16", 72)])
def test_enough_tokens_to_fill_a_gpu(dtype, heads, rng):
    cache, rows = random_dsv4_cache(rng, 4, 32)
    q, slots = normal(rng, (90, heads, 512), dtype), draw_slots(rng, rows, (90, 40))
    result = jk.dsv4.sparse_attention(q, cache, slots, return_lse=True, implementation="native")
    assert_attention_close(result, oracle(q, [(rows, slots)]))


@both_implementations
def test_absent_bad_and_nan_slots_affect_only_their_own_tokens(implementation, rng):
    cache, rows = random_dsv4_cache(rng, 2, 16)
    q, slots = normal(rng, (6, 4, 512), "bfloat16"), draw_slots(rng, rows, (6, 40))
    slots[0], slots[1, 35], slots[2, 3], slots[3, 9] = -1, -2, len(rows), 0
    q[0, 0, 0] = q[4, 1, 7] = np.nan
    out, lse = oracle(q, [(rows, slots)])
    assert not out[0].any() and np.isnan(lse[1:4]).all() and np.isfinite(out[5]).all()
    result = jk.dsv4.sparse_attention(
        q, cache, slots, return_lse=True, implementation=implementation
    )
    assert_attention_close(result, (out, lse))


@both_implementations
def test_no_slots_at_all(implementation, rng):
    q, slots = normal(rng, (2, 4, 512)), np.zeros((2, 0), np.int32)
    out, lse = jk.dsv4.sparse_attention(
        q, jk.dsv4.empty_cache(1, 4), slots, return_lse=True, implementation=implementation
    )
    assert not out.any() and jnp.all(lse == -np.inf)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((2, 4, 128), np.float32)}, ValueError, "q"),
        ({"cache": np.zeros((1, 1152), np.int8)}, TypeError, "cache"),
        ({"indices": np.zeros((3, 5), np.int32)}, ValueError, "indices"),
        ({"extra_indices": np.zeros((2, 5), np.int32)}, ValueError, "extra_cache"),
        ({"sinks": np.zeros(3, np.float32)}, ValueError, "sinks"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {
        "q": np.zeros((2, 4, 512), np.float32),
        "cache": jk.dsv4.empty_cache(1, 1),
        "indices": np.zeros((2, 5), np.int32),
    }
    with pytest.raises(error, match=f"sparse_attention.*{message}"):
        jk.dsv4.sparse_attention(**(arguments | change))


def test_the_decode_example():
    native, reference = (f64(dsv4_decode.main(implementation=i)) for i in ("native", "reference"))
    assert np.linalg.norm(native - reference) < 1e-2 * np.linalg.norm(reference)
    # The first token sees itself alone, so each head gives a multiple of its own unrotated key.
    kv = f64(dsv4_decode.random_projections(jax.random.key(1)).kv)
    cosines = np.einsum("bhd,bd->bh", native[0], kv) / np.linalg.norm(native[0], axis=-1)
    np.testing.assert_allclose(cosines / np.linalg.norm(kv, axis=-1)[:, None], 1, atol=2e-3)
