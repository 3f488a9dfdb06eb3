import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import both_implementations, every_dtype, normal
from tests.support.quantized import gguf_values

gguf = pytest.importorskip("gguf")

both_qtypes = pytest.mark.parametrize("qtype", ["Q8_0", "Q4_0"])


@both_qtypes
@both_implementations
@every_dtype
def test_same_bytes_as_ggml(qtype, dtype, implementation, rng):
    weight = normal(rng, (515, 1056)) * 10 ** rng.uniform(-6, 3, (515, 1))
    weight[0] = 0
    weight[1] = rng.integers(-16, 17, 1056) / 2  # Halves, and extremes of both signs in a block.
    weight[2] = rng.integers(-254, 255, 1056) / 2
    weight[2, ::32] = 127
    weight = weight.astype(jnp.dtype(dtype))
    actual = jk.quantize(weight, qtype, implementation=implementation)
    assert (actual.qtype, actual.shape) == (qtype, weight.shape)
    expected = gguf.quants.quantize(weight.astype(np.float32), gguf.GGMLQuantizationType[qtype])
    np.testing.assert_array_equal(actual.to_ggml(), expected)


@both_qtypes
@both_implementations
def test_nan_and_infinity_spoil_their_own_block(qtype, implementation, rng):
    weight = normal(rng, (2, 96))
    weight[0, 40], weight[1, 95] = np.nan, -np.inf
    values = np.asarray(jk.dequantize(jk.quantize(weight, qtype, implementation=implementation)))
    spoilt = np.array([[0, 1, 0], [0, 0, 1]], bool).repeat(32, axis=1)
    np.testing.assert_array_equal(np.isnan(values), spoilt)


@both_qtypes
def test_a_leading_axis_of_experts(qtype, rng):
    weight = normal(rng, (3, 5, 64))
    data = gguf.quants.quantize(weight, gguf.GGMLQuantizationType[qtype])
    np.testing.assert_array_equal(jk.quantize(weight, qtype).to_ggml(), data)
    values = jk.dequantize(jk.QuantizedTensor.from_ggml(data, qtype, weight.shape))
    np.testing.assert_array_equal(values, gguf_values(data, qtype))


@pytest.mark.parametrize(
    ("weight", "qtype", "error", "message"),
    [
        (np.zeros((1, 256), np.float32), "Q4_K", ValueError, "one of Q8_0, Q4_0, got 'Q4_K'"),
        (np.zeros((1, 48), np.float32), "Q8_0", ValueError, "block of 32, got 48"),
        (np.zeros(32, np.float32), "Q8_0", ValueError, "must be a matrix"),
        (np.zeros((1, 32), np.int32), "Q8_0", TypeError, "weight must be float32"),
    ],
)
def test_bad_arguments(weight, qtype, error, message):
    with pytest.raises(error, match=f"quantize: .*{message}"):
        jk.quantize(weight, qtype)
