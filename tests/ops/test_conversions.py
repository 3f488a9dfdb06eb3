"""The kernels' conversions against ml_dtypes. On sm_89 and later, e4m3fn is the hardware's."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk

every_fp8 = pytest.mark.parametrize("fp8", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])
ALL_16_BITS = np.arange(2**16, dtype=np.uint16)


def through_cache(values, dtype, implementation="native"):
    heads = values.reshape(-1, 1, 64)
    cache = jk.KVCache.zeros(len(heads), 1, 1, 64, dtype)
    cache = jk.write_kv(cache, heads, heads, np.arange(len(heads)), implementation=implementation)
    return np.asarray(cache.k).ravel()


def assert_same_values(actual, expected):
    """The same bits, but for which NaN."""
    nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), nan)
    np.testing.assert_array_equal(actual[~nan].view(np.uint8), expected[~nan].view(np.uint8))


def float32_sweep(rng):
    """Every 16 high bits, with the low bits of ties, their neighbours, and random values."""
    lows = [0, 1, 0xFFFF, 0x1000, 0x3000, 0x8000, rng.integers(0, 2**16, 2**16, np.uint32)]
    highs = ALL_16_BITS.astype(np.uint32) << 16
    return np.concatenate([highs | low for low in lows]).view(np.float32)


@every_fp8
@pytest.mark.parametrize("source", ["bfloat16", "float16", "float32"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_to_fp8(source, fp8, rng):
    values = float32_sweep(rng) if source == "float32" else ALL_16_BITS.view(jnp.dtype(source))
    largest = float(jnp.finfo(fp8).max)
    expected = values.astype(np.float32).clip(-largest, largest).astype(fp8)
    assert_same_values(through_cache(values, fp8), expected)


@pytest.mark.parametrize("implementation", ["native", "reference"])
def test_known_e4m3fn_values(implementation):
    values = np.resize(np.float32([256, 288, 320, 416, 0.015, 1e-6, -0.0, np.nan, 465]), 64)
    expected = np.resize([256, 288, 320, 416, 0.015625, 0, -0.0, np.nan, 448], 64)
    fp8 = jnp.float8_e4m3fn
    assert_same_values(through_cache(values, fp8, implementation), expected.astype(fp8))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_16_bit_values_round_to_nearest_even(dtype, rng):
    every = ALL_16_BITS.view(dtype)
    assert_same_values(through_cache(every, dtype), every)

    # Turning (1, 0) gives the table's float32 cosine, rounded. XLA's CPU threads flush subnormals.
    cos = float32_sweep(rng)
    cos = np.where(np.abs(cos) < 1e-37, 1, cos).reshape(-1, 32)
    q = np.tile(np.repeat(np.array([1, 0], dtype), 32), (len(cos), 1, 1))
    out, _ = jk.rope(q, None, np.arange(len(cos)), np.hstack([cos, np.zeros_like(cos)]))
    assert_same_values(np.asarray(out)[:, 0, :32].ravel(), cos.ravel().astype(dtype))
