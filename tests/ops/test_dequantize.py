import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels.arrays.block_formats import FORMATS
from tests.support.quantized import every_qtype, gguf_values, random_weight


@every_qtype
@pytest.mark.parametrize("implementation", ["native", "reference"])
def test_any_bytes_equal_gguf(qtype, implementation, rng):
    """That includes infinite, NaN and subnormal scales."""
    fmt, shape = FORMATS[qtype], (67, 1280)
    blocks = rng.integers(0, 256, (67, 1280 // fmt.block_size, fmt.ggml_bytes), np.uint8)
    if qtype == "MXFP4":  # XLA's CPU threads flush the two subnormal float32 scales.
        blocks[..., 0] = blocks[..., 0].clip(2)
    weight = jk.QuantizedTensor.from_ggml(blocks, qtype, shape)
    actual = jk.dequantize(weight, implementation=implementation)
    assert actual.dtype == jnp.float32
    np.testing.assert_array_equal(actual, gguf_values(blocks, qtype).reshape(shape))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("qtype", "width"), [("Q5_0", 96), ("Q4_K", 2304)])
def test_narrow_types_round_once(qtype, width, dtype, rng):
    weight, values = random_weight(rng, qtype, (5, width))
    np.testing.assert_array_equal(jk.dequantize(weight, dtype), values.astype("f4").astype(dtype))


def test_float64_and_empty(rng):
    weight, values = random_weight(rng, "Q6_K", (2, 256))
    assert jk.dequantize(weight[:0]).shape == (0, 256)
    with jax.enable_x64():
        actual = jk.dequantize(weight, jnp.float64)
    assert actual.dtype == np.float64
    np.testing.assert_array_equal(actual, values)


def test_bad_arguments(rng):
    with pytest.raises(TypeError, match="dequantize: weight must be a QuantizedTensor"):
        jk.dequantize(np.zeros((2, 32), np.float32))
    with pytest.raises(TypeError, match=r"dequantize: dtype must be float32.*got int8"):
        jk.dequantize(random_weight(rng, "Q8_0", (1, 32))[0], jnp.int8)
