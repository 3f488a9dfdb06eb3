import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    every_dtype,
    f64,
    normal,
    oracle,
)

TAIL = {"interleaved": True, "rotary_last": True}
FP8 = jnp.float8_e4m3fn


def complex_table(rng, size):
    return np.exp(1j * rng.uniform(-np.pi, np.pi, (20, size // 2))).astype("complex64")


def assert_rounds_to(stored, exact):
    """`stored` is `exact` rounded, where float32 error may have moved `exact` across a tie."""
    slack = 2e-6 * np.abs(exact).max(-1, keepdims=True)
    low, high = (f64(np.clip(exact + s, -448, 448).astype(stored.dtype)) for s in (-slack, slack))
    assert np.all((low <= f64(stored)) & (f64(stored) <= high))


@every_dtype
@pytest.mark.parametrize(("head_dim", "size"), [(512, 64), (192, 64), (128, 64), (77, 10)])
def test_q_norm_rope(head_dim, size, dtype, rng):
    q, grad = normal(rng, (2, 5, 3, head_dim), dtype)
    rotation = rng.integers(0, 20, 5), complex_table(rng, size)
    out, pull_back = jax.vjp(lambda q: jk.dsv4.q_norm_rope(q, *rotation), q)
    assert_rows_close(out, oracle.rope(oracle.rms_norm(q), *rotation, **TAIL), dtype)
    back = oracle.rope(grad, *rotation, inverse=True, **TAIL)
    assert_rows_close(pull_back(grad)[0], oracle.rms_norm_grads(back, q)[0], dtype)


@pytest.mark.parametrize(("page_size", "size"), [(1, 1152), (64, 37440), (256, 149760)])
def test_page_bytes(page_size, size):
    cache = jk.dsv4.empty_cache(2, page_size)
    assert (cache.shape, cache.dtype) == ((2, size), np.uint8)


def places(slot, page_size):
    """The page, and in it the FP8 values, the bfloat16 values and the scales."""
    page, t = divmod(slot, page_size)
    row, scales = 576 * t, 576 * page_size + 8 * t
    return page, slice(row, row + 448), slice(row + 448, row + 576), slice(scales, scales + 7)


@both_implementations
@every_dtype
@pytest.mark.parametrize("page_size", [1, 5])
def test_store_and_read(page_size, dtype, implementation, rng):
    before = rng.integers(0, 256, jk.dsv4.empty_cache(6, page_size).shape, np.uint8)
    slots = np.array([[0, -1, 3], [6 * page_size, 4, 6 * page_size - 1], [-2, 2, 2**30]])
    kv = normal(rng, (3, 3, 512), dtype)
    weight = normal(rng, 512) * np.repeat(np.float32([1, 1e-3, 1e3, 0, 30, 1, 1, 1]), 64)
    table = complex_table(rng, 64) if page_size == 1 else jk.rope_table(64, 20, dtype=dtype)
    positions = rng.integers(0, 20, (3, 3))
    options = {"implementation": implementation}
    cache = jk.dsv4.k_norm_rope_store(before, kv, weight, positions, table, slots, **options)
    rows = jk.dsv4.read_cache(cache, slots, dtype, **options)

    cache, untouched = np.asarray(cache), np.ones(before.shape, bool)
    exact = oracle.rope(oracle.rms_norm(kv, weight)[..., None, :], positions, table, **TAIL)
    for token, slot in np.ndenumerate(slots):
        if not 0 <= slot < 6 * page_size:
            assert np.isnan(f64(rows[token])).all()
            continue
        page, *parts = places(slot, page_size)
        values, rotated, codes = (cache[page, part] for part in parts)
        for part in parts:
            untouched[page, part] = False
        groups = exact[token][0, :448].reshape(7, 64)
        powers = np.ceil(np.log2(np.maximum(np.abs(groups).max(1), 1e-4) / 448))
        np.testing.assert_array_equal(codes, powers + 127)
        values, rotated = values.view(FP8).reshape(7, 64), rotated.view(jnp.bfloat16)
        assert_rounds_to(values, groups / 2 ** powers[:, None])
        assert_rounds_to(rotated, exact[token][0, 448:])
        decoded = np.r_[(f64(values) * 2 ** powers[:, None]).ravel(), f64(rotated)]
        assert_same_bits(rows[token], decoded.astype(jnp.dtype(dtype)))
    np.testing.assert_array_equal(cache[untouched], before[untouched])


@both_implementations
def test_scales_at_the_edge_and_nan(implementation):
    weight = np.repeat(np.float32([448, 449, 0, 1, 1, 1, 1, 1]), 64)
    weight[200] = np.nan
    args = (
        np.ones((2, 512), "float32"),
        weight,
        np.array([0, 9]),
        jk.rope_table(64, 1),
        np.arange(2),
    )
    cache = jk.dsv4.empty_cache(1, 2)
    cache = jk.dsv4.k_norm_rope_store(cache, *args, eps=0.0, implementation=implementation)
    np.testing.assert_array_equal(cache[0, places(0, 2)[3]][:3], [127, 128, 105])
    rows = f64(jk.dsv4.read_cache(cache, np.arange(2), implementation=implementation))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(rows[0])), [200])
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(rows[1])), [200, *range(448, 512)])


@both_implementations
def test_reading_every_fp8_code(implementation):
    cache = np.zeros((1, 1152), np.uint8)
    cache[0, :256], cache[0, 576:583] = np.arange(256), 127
    rows = jk.dsv4.read_cache(cache, 0, jnp.float32, implementation=implementation)
    np.testing.assert_array_equal(rows[:256], f64(cache[0, :256].view(FP8)))


@both_implementations
@every_dtype
@pytest.mark.parametrize("size", [64, 128, 22])
def test_indexer_q(size, dtype, implementation, rng):
    q, weights = normal(rng, (9, 5, 128), dtype), normal(rng, (9, 5), "bfloat16")
    q[1, 1] = 0
    rotation = rng.integers(0, 20, 9), complex_table(rng, size)
    q_fp8, weights_out = jk.dsv4.indexer_q(
        q, weights, *rotation, weight_scale=0.3, implementation=implementation
    )
    index = np.arange(128)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / 128**0.5
    y = oracle.rope(q, *rotation, **TAIL) @ hadamard
    scale = np.maximum(np.abs(y).max(-1), 1e-4) / 448
    assert (q_fp8.dtype, weights_out.dtype) == (FP8, np.float32)
    assert_rounds_to(np.asarray(q_fp8), y / scale[..., None])
    np.testing.assert_allclose(weights_out, f64(weights) * 0.3 * scale, rtol=2e-6)


def test_indexer_with_enough_heads_for_threads_to_take_runs(rng):
    tokens = 50000 if jax.default_backend() == "gpu" else 50
    q, weights = normal(rng, (5, 13, 128), "bfloat16"), normal(rng, (5, 13))
    table, each = complex_table(rng, 64), rng.integers(0, 5, tokens)
    few = jk.dsv4.indexer_q(q, weights, np.arange(5), table)
    many = jk.dsv4.indexer_q(q[each], weights[each], each, table)
    assert_same_bits(many, [np.asarray(result)[each] for result in few])


def test_indexer_nan_stays_in_its_head(rng):
    q, expected = normal(rng, (3, 2, 128)), np.array([[0, 1], [0, 0], [1, 1]], bool)
    q[0, 1, 3] = np.nan
    args = np.ones((3, 2), "float32"), np.array([0, 1, -1]), jk.rope_table(64, 2)
    q_fp8, weights = jk.dsv4.indexer_q(q, *args)
    np.testing.assert_array_equal(np.isnan(weights), expected)
    np.testing.assert_array_equal(np.isnan(f64(q_fp8)).sum(-1), 128 * expected)


CACHE, KV, TABLE = (
    np.zeros((1, 1152), "uint8"),
    np.ones(512, "float32"),
    np.ones((1, 64), "float32"),
)
store = jk.dsv4.k_norm_rope_store


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.dsv4.empty_cache(1, 0), ValueError, "page_size must be at least 1"),
        (lambda: store(CACHE[:, :584], KV, KV, 0, TABLE, 0), ValueError, "cache must be .pages"),
        (lambda: store(CACHE.view("int8"), KV, KV, 0, TABLE, 0), TypeError, "cache must be uint8"),
        (lambda: store(CACHE, KV[:256], KV, 0, TABLE, 0), ValueError, "kv must have shape"),
        (
            lambda: store(CACHE, KV, KV, 0, TABLE[:, :32], 0),
            ValueError,
            "rotary size of 64, got 32",
        ),
        (lambda: jk.dsv4.read_cache(CACHE, 0, "int32"), TypeError, "read_cache: dtype must be"),
        (lambda: jk.dsv4.indexer_q(KV[None], KV[:1], 0, TABLE), ValueError, "q must have shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
