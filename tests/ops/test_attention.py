from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    TOLERANCE,
    assert_rows_close,
    assert_same_bits,
    compile_for,
    every_dtype,
    f64,
    normal,
)


def oracle(q, k, v, out_grad, *, causal=True, scale=None, window=None, softcap=None, ids=None):
    """The result and the three gradients in float64, for [B, T, heads, D] arrays."""
    group = q.shape[2] // k.shape[2]
    q, out_grad = (f64(x).swapaxes(1, 2) for x in (q, out_grad))
    k, v = (f64(x).repeat(group, axis=2).swapaxes(1, 2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    z, slope = scale * q @ k.mT, scale
    if softcap:
        z, slope = softcap * np.tanh(z / softcap), scale / np.cosh(z / softcap) ** 2
    behind = np.arange(-q.shape[2], 0)[:, None] - np.arange(-k.shape[2], 0)
    visible = (behind >= 0) & (behind < (window or np.inf)) if causal else True
    if ids is not None:
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    p = np.exp(z) * visible
    p /= np.maximum(p.sum(-1, keepdims=True), 1e-300)
    p_grad = out_grad @ v.mT
    z_grad = p * (p_grad - (p * p_grad).sum(-1, keepdims=True)) * slope

    def per_kv_head(x):
        return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)

    results = p @ v, z_grad @ k, per_kv_head(z_grad.mT @ q), per_kv_head(p.mT @ out_grad)
    return [x.swapaxes(1, 2) for x in results]


def draw(rng, dtype, queries, keys, heads=(4, 2), dim=64, batch=2):
    q, out_grad = (normal(rng, (batch, queries, heads[0], dim), dtype) for _ in range(2))
    k, v = (normal(rng, (batch, keys, heads[1], dim), dtype) for _ in range(2))
    return q, k, v, out_grad


def both_passes(q, k, v, out_grad, ids=None, **options):
    out, pull_back = jax.vjp(partial(jk.attention, segment_ids=ids, **options), q, k, v)
    return out, *pull_back(out_grad)


def assert_gradients_close(actual, expected):
    for gradient, wanted in zip(actual, expected, strict=True):
        assert gradient.shape == wanted.shape
        error = np.linalg.norm(f64(gradient) - wanted)
        assert error <= 2 * TOLERANCE[gradient.dtype.name] * np.linalg.norm(wanted)


PROBLEMS = {
    "causal": ((200, 200), {}),
    "full": ((70, 150, (3, 3), 128), {"causal": False}),
    "fewer queries": ((37, 300, (6, 1), 80), {}),
    "more queries": ((90, 33, (2, 1), 20), {"scale": -0.2}),
    "window": ((256, 256, (4, 1), 128), {"window": 70}),
    "softcap": ((130, 130, (2, 2), 256), {"softcap": 3.0, "window": 100}),
    "large head": ((40, 40, (2, 1), 272), {}),
    "segments": ((300, 300), {"ids": np.sort}),
    "scattered segments": ((90, 90), {"ids": np.asarray, "causal": False}),
}


def problem(rng, name, dtype):
    sizes, options = PROBLEMS[name]
    if "ids" in options:
        options = options | {"ids": options["ids"](rng.integers(-1, 3, (2, sizes[0]), np.int32))}
    return draw(rng, dtype, *sizes), options


@every_dtype
@pytest.mark.parametrize("name", PROBLEMS)
def test_both_passes_match_float64(name, dtype, rng):
    arrays, options = problem(rng, name, dtype)
    out, *gradients = jax.jit(partial(both_passes, implementation="native", **options))(*arrays)
    expected = oracle(*arrays, **options)
    assert_rows_close(out, expected[0], dtype, slack=2)
    assert_gradients_close(gradients, expected[1:])


@pytest.mark.parametrize("tokens", [1, 32])
def test_scores_are_never_stored_in_16_bits(tokens, rng):
    q = np.full((tokens, 1, 128), 77, np.float16)
    v = normal(rng, (1, 1, 128), "float16").repeat(tokens, axis=0)
    assert_rows_close(jk.attention(q, q, v), f64(v), slack=2)


def test_a_lone_causal_query_sees_every_key():
    v = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
    np.testing.assert_allclose(jk.attention(np.zeros((1, 1, 1), np.float32), v, v), 2, rtol=1e-6)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys, rng):
    arrays = draw(rng, "float32", queries, keys)
    for result, like in zip(both_passes(*arrays), (arrays[0], *arrays[:3]), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


def test_nan_stays_in_its_sequence_and_kv_head(rng):
    q, k, v, out_grad = draw(rng, "bfloat16", 64, 64)
    k[0, 10, 1, 0] = v[0, 20, 1, 0] = np.nan
    for result in map(f64, both_passes(q, k, v, out_grad)):
        assert np.isnan(result[0, 20:, -1]).any()
        assert np.isfinite(result[1]).all() and np.isfinite(result[0, :, 0]).all()


def test_gradients_repeat(rng):
    arrays = draw(rng, "float32", 300, 300)
    assert_same_bits(both_passes(*arrays), both_passes(*arrays))


def test_large_unsigned_segment_ids_stay_distinct(rng):
    q, k, v, _ = draw(rng, "float32", 2, 2, heads=(2, 2))
    out = jk.attention(q, k, v, segment_ids=np.uint32([2**32 - 1, 2**32 - 2]))
    assert_rows_close(out, f64(v))


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_segment_ids_stay_distinct(x64, rng):
    q, ids = normal(rng, (4, 1, 8)), np.array([2**32, 2**33, 2**32, 0])
    with jax.enable_x64(x64):
        out = jk.attention(q, q, q, segment_ids=jnp.asarray(ids) if x64 else ids)
    assert_same_bits(out, jk.attention(q, q, q, segment_ids=np.int32([1, 2, 1, 0])))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_is_linear_in_the_length(dtype):
    length = 1 << 15
    x = jax.ShapeDtypeStruct((1, length, 1, 64), jnp.dtype(dtype))
    assert compile_for(both_passes, x, x, x, x).memory_analysis().temp_size_in_bytes < length**2 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((4, 8), np.float32)}, ValueError, "q"),
        ({"q": np.zeros((2, 5, 3, 8), np.float32)}, ValueError, "KV heads"),
        ({"q": np.zeros((2, 5, 4, 6), np.float32)}, ValueError, "head size"),
        ({"q": np.zeros((3, 5, 4, 8), np.float32)}, ValueError, "batch"),
        ({"k": np.zeros((2, 5, 2, 8), np.float16)}, TypeError, "k"),
        ({"v": np.zeros((2, 6, 2, 8), np.float32)}, ValueError, "v"),
        ({"causal": False, "window": 3}, ValueError, "window"),
        ({"segment_ids": np.zeros((2, 4), np.int32)}, ValueError, "segment_ids"),
        ({"segment_ids": np.zeros((2, 5), np.float32)}, TypeError, "segment_ids"),
    ],
)
def test_bad_arguments(change, error, message, rng):
    q, k, v, _ = draw(rng, "float32", 5, 5, dim=8)
    with pytest.raises(error, match=f"attention.*{message}"):
        jk.attention(**({"q": q, "k": k, "v": v} | change))
