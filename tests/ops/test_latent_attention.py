"""Latent heads, and ordinary ones of up to 512, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    SEEDS,
    TOLERANCE,
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    every_dtype,
    f64,
    normal,
)
from tests.support.attention_oracle import to_layout


def expected_of(q, keys, values, tables, lengths, counts):
    """`keys` and `values` are `[pages, page_size, G, D]`. Rows of no sequence are zeros."""
    out, token = np.zeros((*q.shape[:2], values.shape[-1])), 0
    for table, length, count in zip(tables, lengths, counts, strict=True):
        k, v = (f64(x)[table].reshape(-1, *x.shape[2:]) for x in (keys, values))
        for end in range(length - count + 1, length + 1):
            grouped = f64(q[token]).reshape(k.shape[1], -1, q.shape[-1])
            scores = grouped @ k[:end].transpose(1, 2, 0) * q.shape[-1] ** -0.5
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            own = weights / weights.sum(-1, keepdims=True) @ v[:end].swapaxes(0, 1)
            out[token], token = own.reshape(out.shape[1:]), token + 1
    return out


def batch_of(rng, lengths, counts, page_size):
    columns = -(-max(lengths) // page_size)
    tables = rng.permutation(len(lengths) * columns).reshape(-1, columns).astype(np.int32)
    starts = None if set(counts) == {1} else np.cumsum([0, *counts], dtype=np.int32)
    return tables, np.int32(lengths), starts


def check_latent(rng, dtype, heads, dims, lengths, counts, page_size=16, implementation="native"):
    tables, lengths, starts = batch_of(rng, lengths, counts, page_size)
    rows = normal(rng, (tables.size, page_size, dims[0]), dtype)
    q = normal(rng, (sum(counts) + 2 * (starts is not None), heads, dims[0]), dtype)
    # Every slot past a sequence's end keeps its NaN.
    slots = tables[..., None] * page_size + np.arange(page_size)
    is_live = np.arange(slots[0].size).reshape(slots.shape[1:]) < lengths[:, None, None]
    cache = jk.LatentCache(jnp.full_like(rows, np.nan), value_dim=dims[1])
    options = {"implementation": implementation}
    cache = jk.write_latent(cache, rows[tables], np.where(is_live, slots, -1), **options)
    out = jk.paged_attention(q, cache, tables, lengths, query_starts=starts, **options)
    keys = rows[:, :, None]
    expected = expected_of(q, keys, keys[..., : dims[1]], tables, lengths, counts)
    assert_rows_close(out, expected, dtype, slack=2)


@every_dtype
@pytest.mark.parametrize("heads", [16, 40])
def test_decode_of_short_and_split_contexts(heads, dtype, rng):
    check_latent(rng, dtype, heads, (576, 512), [1, 700, 17], [1, 1, 1])


def test_a_few_queries_on_a_long_context(rng):
    check_latent(rng, "bfloat16", 8, (72, 64), [2500], [5], page_size=64)


@both_implementations
@pytest.mark.parametrize("seed", SEEDS)
def test_mixed_batches(seed, implementation):
    rng = np.random.default_rng(seed)
    dims = [(576, 512), (320, 256), (40, 32), (27, 19), (640, 576)][seed % 5]
    counts = [1, *rng.integers(0, 20, 2), 2]
    sizes = rng.choice([3, 5, 16, 20]), dims, counts + rng.integers(0, 70, 4), counts
    check_latent(rng, [*TOLERANCE][seed % 3], *sizes, rng.choice([5, 16]), implementation)


def test_every_option_acts_as_on_a_cache_of_keys_and_values(rng):
    rows, q = normal(rng, (6, 4, 24)), normal(rng, (2, 4, 24))
    batch = np.int32([[0, 1, 2], [5, 4, 3]]), np.int32([11, 5])
    options = {"scale": 0.3, "window": 7, "softcap": 2.0, "return_lse": True}
    options |= {"alibi_slopes": normal(rng, 4) / 4, "sinks": normal(rng, 4)}
    out, lse = jk.paged_attention(q, jk.LatentCache(rows, value_dim=16), *batch, **options)
    plain = jk.KVCache(rows[None], rows[None])
    expected = jk.paged_attention(q, plain, *batch, **options, implementation="reference")
    assert_rows_close(out, f64(expected[0])[..., :16], slack=2)
    assert_rows_close(lse, f64(expected[1]), slack=2)


def test_a_nan_reaches_only_the_queries_that_see_it(rng):
    rows, q = normal(rng, (2, 16, 40)), normal(rng, (20, 2, 40))
    batch = np.int32([[0, 1]]), np.int32([20])

    def run(rows):
        cache = jk.LatentCache(rows, value_dim=32)
        return jk.paged_attention(q, cache, *batch, query_starts=np.int32([0, 20]))

    spoilt = run(jnp.asarray(rows).at[0, 9, 20].set(np.nan))
    assert_rows_close(spoilt[:9], f64(run(rows)[:9]))
    assert np.isnan(spoilt[9:]).all()


@pytest.mark.parametrize(
    ("dtype", "stored", "layout", "size"),
    [
        ("bfloat16", "bfloat16", "heads_first", 512),
        ("float32", "float32", "tokens_first", 264),
        ("float16", "float8_e4m3fn", "heads_first", 512),
        ("bfloat16", "bfloat16", "split", 320),
    ],
)
def test_large_ordinary_heads(dtype, stored, layout, size, rng):
    counts = [1, 19, 3]
    tables, lengths, starts = batch_of(rng, [150, 40, 3], counts, 16)
    k, v = normal(rng, (2, tables.size, 16, 2, size), stored)
    scales = {"k_scale": 0.5, "v_scale": np.float32([1, 3])} if stored != dtype else {}
    cache, q = (
        jk.KVCache(*to_layout(k, v, layout), layout=layout, **scales),
        normal(rng, (24, 4, size), dtype),
    )
    k, v = (f64(k) / 2, f64(v) * [[1], [3]]) if scales else (k, v)
    out = jk.paged_attention(q, cache, tables, lengths, query_starts=starts)
    assert_rows_close(out, expected_of(q, k, v, tables, lengths, counts), dtype, slack=2)


def test_the_cache_is_a_pytree_that_is_written_in_place():
    cache = jk.LatentCache.zeros(512, 16, 72, value_dim=64)
    assert (cache.num_pages, cache.page_size, cache.dim, cache.dtype) == (512, 16, 72, jnp.bfloat16)
    rows, slots = jnp.ones((2, 72), jnp.bfloat16), jnp.array([17, -1])
    write = jax.jit(jk.write_latent, donate_argnums=0).lower(cache, rows, slots).compile()
    assert write.memory_analysis().temp_size_in_bytes < 4096
    cache = write(cache, rows, slots)
    assert cache.value_dim == 64
    assert_same_bits(cache.rows, jnp.zeros((512, 16, 72), jnp.bfloat16).at[1, 1].set(1))


def test_bad_arguments():
    cache, ids = jk.LatentCache.zeros(2, 4, 8, value_dim=4), np.int32([0])
    with pytest.raises(ValueError, match="value_dim must be at most the 8 elements"):
        jk.LatentCache.zeros(2, 4, 8, value_dim=9)
    with pytest.raises(TypeError, match="dtype must be float32, bfloat16 or float16"):
        jk.LatentCache.zeros(2, 4, 8, jnp.float8_e4m3fn, value_dim=4)
    with pytest.raises(TypeError, match="cache must hold the activations' type, float32"):
        jk.write_latent(cache, jnp.ones((1, 8)), ids)
    with pytest.raises(TypeError, match="cache must be a LatentCache"):
        jk.write_latent(jk.KVCache.zeros(2, 4, 1, 8), jnp.ones((1, 8)), ids)
    with pytest.raises(TypeError, match="cache must be a KVCache or a LatentCache, got an array"):
        jk.paged_attention(jnp.ones((1, 2, 8)), cache.rows, ids[None], ids)
    with pytest.raises(ValueError, match="q must have the keys' head size, 8"):
        jk.paged_attention(jnp.ones((1, 2, 4), jnp.bfloat16), cache, ids[None], ids)
