"""The extremes of kernels that compute in 16-bit lanes, which random data does not reach."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk


@pytest.mark.parametrize("interleaved", [False, True])
def test_bfloat16_results_are_rounded_to_nearest_even(interleaved):
    """With x = 1 and sin = 0, each result is the table's float32 cosine, rounded."""
    high = np.array([0x3F80, 0x3F81, 0x3FFF, 0x7F7E, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF], np.uint32)
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = np.concatenate([high, high | 0x8000])[:, None] << 16 | low
    cos = np.resize(bits.view(np.float32), (3, 64))
    table = np.concatenate([cos, np.zeros_like(cos)], axis=1)
    x = jnp.ones((3, 1, 128), jnp.bfloat16)
    q, _ = jk.rope(x, x, jnp.arange(3), table, interleaved=interleaved)
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = cos.astype(jnp.bfloat16).astype(np.float32)
    expected = np.repeat(rounded, 2, axis=1) if interleaved else np.tile(rounded, 2)
    np.testing.assert_array_equal(np.asarray(q[:, 0], np.float32), expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_four_bit_sums_do_not_saturate(sign):
    """Every code is 15, which is 7 in Q4_0, and every activation rounds to ±127."""
    block = np.concatenate([np.float16([1]).view(np.uint8), np.full(16, 255, np.uint8)])
    weight = jk.QuantizedTensor.from_ggml(np.tile(block, (16, 18)), "Q4_0", (16, 576))
    y = jk.linear(jnp.full((1, 576), sign, jnp.float32), weight)
    np.testing.assert_allclose(y, sign * 7 * 576, rtol=1e-5)
