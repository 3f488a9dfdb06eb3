"""FP8 weights, in each op that takes a `QuantizedTensor`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import assert_rows_close, both_implementations, f64, normal, oracle
from tests.support.quantized import random_fp8

from_fp8 = jk.QuantizedTensor.from_fp8


@both_implementations
def test_every_code_has_its_value(implementation):
    codes = np.arange(256, dtype=np.uint8).reshape(2, 128).view(jnp.float8_e4m3fn)
    values = jk.dequantize(from_fp8(codes, 0.75, None), implementation=implementation)
    np.testing.assert_array_equal(values, f64(codes) * 0.75)


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((200, 384), (128, 128)),
        ((130, 320), (128, 128)),
        ((75, 200), (32, 96)),
        ((9, 1157), (1, None)),
        ((9, 64), None),
        ((3, 130, 160), (128, 128)),
    ],
)
def test_blocks_and_partial_edges(shape, block, rng):
    weight, values = random_fp8(rng, shape, block)
    assert (weight.qtype, weight.shape) == ("FP8", shape)
    np.testing.assert_array_equal(jk.dequantize(weight), values.astype(np.float32))
    np.testing.assert_array_equal(jk.dequantize(weight[1:3]), values[1:3].astype(np.float32))
    if len(shape) == 2:
        ids = np.array([8, 0])
        np.testing.assert_array_equal(jk.embedding(weight, ids), values[ids].astype(np.float32))


def test_blocks_of_128_take_a_quarter_of_a_bit_for_scales(rng):
    assert random_fp8(rng, (256, 256))[0].nbytes == 256 * 256 * 8.25 / 8


@pytest.mark.parametrize("tokens", [1, 21, 301])
def test_linear_keeps_16_bit_activations(tokens, rng):
    weight, values = random_fp8(rng, (133, 1100))
    x, norm = normal(rng, (tokens, 1100), "bfloat16"), normal(rng, 1100)
    y, pull_back = jax.vjp(lambda x: jk.linear(x, weight), x)
    assert_rows_close(y, f64(x) @ values.T, "bfloat16")
    assert_rows_close(pull_back(y)[0], f64(y) @ values, "bfloat16")
    assert_rows_close(jk.linear(x, weight, norm=norm), oracle.rms_norm(x, norm) @ values.T)


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=str)
def test_devices_split_it(spec, rng):
    (weight, values), x = random_fp8(rng, (130, 256)), normal(rng, (4, 256), "bfloat16")
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    y = jk.linear(x, jax.device_put(weight, jax.NamedSharding(mesh, spec)))
    assert_rows_close(y, f64(x) @ values.T)


def test_bad_arguments(rng):
    codes = np.zeros((130, 256), jnp.float8_e4m3fn)
    with pytest.raises(TypeError, match="weight must be float8_e4m3fn, got bfloat16"):
        from_fp8(codes.astype(jnp.bfloat16), np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"scales must have shape \(2, 2\)"):
        from_fp8(codes, np.ones((1, 2)))
    with pytest.raises(ValueError, match="block must be a multiple of 32 wide"):
        from_fp8(codes, np.ones((2, 16)), (128, 16))
    with pytest.raises(ValueError, match=r"block must be a pair \(rows, columns\), got 128"):
        from_fp8(codes, np.ones((2, 2)), 128)
    with pytest.raises(ValueError, match="FP8 tensors must have blocks of the same width"):
        narrow = from_fp8(codes, np.ones((2, 8)), (128, 32))
        jk.QuantizedTensor.concatenate([narrow, from_fp8(codes, np.ones((2, 2)))])
    with pytest.raises(ValueError, match=r"to_ggml: qtype must be one of .* got 'FP8'"):
        from_fp8(codes, np.ones((2, 2))).to_ggml()
    with pytest.raises(ValueError, match="weight must be dense to be transposed"):
        jk.linear(normal(rng, 130), from_fp8(codes, np.ones((2, 2))), transposed=True)
