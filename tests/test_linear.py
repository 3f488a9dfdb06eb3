import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from jaxkernels.ops import linear as linear_module
from jaxkernels.reference.block_formats import FORMATS
from tests import emulator
from tests.quantized import every_qtype, gguf_values, random_blocks, random_tensor, random_weight
from tests.support import assert_rows_close, collectives, compile_for, every_dtype, f64, normal

# One count for each kernel: matrix-vector, few tokens, tiles, and a GPU's slabs.
every_kernel = pytest.mark.parametrize("tokens", [1, 3, 21, 301])


def assert_batch_close(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, jnp.dtype(dtype))
    assert np.linalg.norm(f64(actual) - expected) <= 1e-2 * np.linalg.norm(expected)
    # A wrong row or token at the edge of a tile could hide in a large batch.
    assert np.abs(f64(actual) - expected).max() <= 0.1 * np.sqrt(np.mean(expected**2))


@every_qtype
@pytest.mark.parametrize("tokens", [1, 3, 21])
def test_quantised(qtype, tokens, rng):
    # More than a panel's columns, and no whole number of any kernel's steps.
    width = 1280 if FORMATS[qtype].block_size == 256 else 1184
    weight, values = random_weight(rng, qtype, (75, width))
    x = normal(rng, (tokens, width), "bfloat16")
    assert_batch_close(jk.linear(x, weight, implementation="native"), f64(x) @ values.T, x.dtype)


@every_kernel
@every_dtype
def test_quantised_types_and_bias(tokens, dtype, rng):
    weight, values = random_weight(rng, "Q5_0", (133, 96))
    x, bias = normal(rng, (tokens, 96), dtype), normal(rng, (133,), "float16") / 4
    expected = f64(x) @ values.T + f64(bias)
    assert_batch_close(jk.linear(x, weight, bias), expected, dtype)
    assert_batch_close(jk.linear(x, weight, bias, out_dtype=jnp.float32), expected, "float32")


@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [(1, 70, 32), (1, 37, 20480), (16, 37, 20480), (1, 4200, 64), (9, 4200, 64), (100, 65, 160)],
)
def test_quantised_shapes(tokens, rows, width, rng):
    weight, values = random_weight(rng, "Q8_0", (rows, width))
    x = normal(rng, (tokens, width))
    assert_batch_close(jk.linear(x, weight), f64(x) @ values.T, "float32")


@pytest.mark.parametrize("qtype", ["Q8_0", "Q4_0", "Q5_1", "Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_the_largest_codes_do_not_overflow(qtype, tokens, rng):
    blocks = random_blocks(rng, qtype, (16, 256)).reshape(16, -1, FORMATS[qtype].ggml_bytes)
    start = min(field.offset for field in (FORMATS[qtype].low, FORMATS[qtype].high) if field)
    blocks[..., start:192] = 0x80 if qtype == "Q8_0" else 0xFF
    values = f64(gguf_values(blocks, qtype)).reshape(16, 256)
    x = np.ones((tokens, 256), np.float32) * np.float32([-1, 1] * 4)[:tokens, None]
    weight = jk.QuantizedTensor.from_ggml(blocks, qtype, (16, 256))
    assert_batch_close(jk.linear(x, weight), f64(x) @ values.T, "float32")


@every_kernel
@every_dtype
@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16", "float16"])
def test_dense(tokens, dtype, weight_dtype, rng):
    x, weight = normal(rng, (tokens, 328), dtype), normal(rng, (53, 328), weight_dtype)
    assert_rows_close(jk.linear(x, weight), f64(x) @ f64(weight).T, dtype)


@pytest.mark.parametrize("tokens", [(), (2, 1), (3, 5)])
@pytest.mark.parametrize("width", [0, 1, 37, 9000])
def test_dense_shapes_and_bias(tokens, width, rng):
    x, weight = normal(rng, (*tokens, width), "bfloat16"), normal(rng, (19, width), "bfloat16")
    bias = normal(rng, (19,))
    actual = jk.linear(x, weight, bias, out_dtype=jnp.float32)
    assert_rows_close(actual, f64(x) @ f64(weight).T + f64(bias), "float32")


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("qtype", [None, "Q4_K"])
def test_swiglu_activation(qtype, tokens, shards, rng):
    weight = random_tensor(rng, qtype, (76, 512)) if qtype else normal(rng, (76, 512)) / 16
    x, bias = normal(rng, (tokens, 512), "bfloat16"), normal(rng, (76,))
    halves = f64(jk.linear(x, weight, bias)).reshape(tokens, shards, 2, -1)
    gate, up = halves[:, :, 0].reshape(tokens, -1), halves[:, :, 1].reshape(tokens, -1)
    actual = jk.linear(x, weight, bias, activation="swiglu", shards=shards)
    assert_rows_close(actual, gate / (1 + np.exp(-gate)) * up, "bfloat16")


@every_kernel
@pytest.mark.parametrize("quantised", [False, True])
def test_nan_reaches_its_own_token_and_row(tokens, quantised, rng):
    x, weight = normal(rng, (tokens, 96)), normal(rng, (40, 96))
    weight[[7, 39], [0, 95]] = np.nan
    weight = jk.quantize(weight, "Q8_0") if quantised else weight
    expected = np.zeros((tokens, 40), bool)
    expected[:, [7, 39]] = True
    np.testing.assert_array_equal(np.isnan(jk.linear(x, weight)), expected)
    x[-1, 70], expected[-1] = np.nan, True
    np.testing.assert_array_equal(np.isnan(jk.linear(x, weight)), expected)


@every_kernel
def test_zero_tiny_and_huge_activations(tokens, rng):
    weight, values = random_weight(rng, "Q4_0", (64, 64))
    x = normal(rng, (tokens, 64))
    np.testing.assert_array_equal(jk.linear(0 * x, weight), np.zeros((tokens, 64)))
    for size in (1e-20, 1e20):
        assert_batch_close(jk.linear(x * size, weight), f64(x * size) @ values.T, "float32")


@every_dtype
def test_gradients_on_quantised_weights_over_several_slabs(dtype, rng, monkeypatch):
    monkeypatch.setattr(linear_module, "_MIN_SLAB_VALUES", 2**15)
    monkeypatch.setattr(linear_module, "_MAX_SLAB_VALUES", 2**15)
    weight, values = random_weight(rng, "Q4_K", (300, 256))
    x, bias = normal(rng, (2, 99, 256), dtype), normal(rng, (300,))
    y_grad = normal(rng, (2, 99, 300), dtype)
    y, pull_back = jax.vjp(lambda x, bias: jk.linear(x, weight, bias), x, bias)
    x_grad, bias_grad = pull_back(y_grad)
    assert_batch_close(y, f64(x) @ values.T + f64(bias), dtype)
    assert_rows_close(x_grad, f64(y_grad) @ values, dtype)
    assert_rows_close(bias_grad, f64(y_grad).sum((0, 1)), "float32")


@every_dtype
def test_dense_gradients(dtype, rng):
    x, weight = normal(rng, (300, 40), dtype), normal(rng, (24, 40), dtype)
    y_grad = normal(rng, (300, 24), dtype)
    x_grad, weight_grad = jax.vjp(jk.linear, x, weight)[1](y_grad)
    assert_rows_close(x_grad, f64(y_grad) @ f64(weight), dtype)
    assert_rows_close(weight_grad, f64(y_grad).T @ f64(x), dtype)


def test_float64(rng):
    weight, values = random_weight(rng, "Q8_0", (5, 32))
    x = rng.standard_normal((2, 32))
    with jax.enable_x64():
        for matrix in (weight, values):
            np.testing.assert_allclose(jk.linear(x, matrix), x @ values.T, rtol=1e-12)


def abstract_weight(qtype, shape):
    if qtype is None:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return jax.eval_shape(lambda: jk.quantize(jnp.zeros(shape), qtype))


@pytest.mark.parametrize("qtype", [None, "Q4_0"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_the_weight_is_not_converted(qtype, tokens):
    if emulator.LANES and qtype is None:
        pytest.skip("the emulator has XLA's CPU product in place of a GPU's GEMM")
    x = jax.ShapeDtypeStruct((tokens, 1024), jnp.bfloat16)
    compiled = compile_for(jk.linear, x, abstract_weight(qtype, (2**16, 1024)))
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26  # A GPU's GEMM has a workspace.


def test_training_does_not_hold_the_model_dequantised():
    def loss(x, layers):
        for weight in layers:
            x = jnp.tanh(jk.linear(x, weight))
        return x.sum()

    layers = [abstract_weight("Q4_0", (4096, 4096))] * 12
    compiled = compile_for(jax.grad(loss), jax.ShapeDtypeStruct((256, 4096), jnp.float32), layers)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4096 * 4096 * 4)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_split_input_rounds_once(axis_type):
    """The devices' parts are 257 and -256; the first would round to 256 in bfloat16."""
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    x, weight = jnp.ones((1, 4), jnp.bfloat16), jnp.array([[256, 1, -256, 0]], jnp.bfloat16)
    args = jax.device_put((x, weight), NamedSharding(mesh, P(None, "x")))
    compiled = compile_for(jk.linear, *args)
    assert collectives(compiled) == {"all-reduce": 1}
    assert compiled(*args).item() == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"x": np.zeros((2, 9), np.float32)},
            ValueError,
            r"x must have a last axis of 8.*\(2, 9\)",
        ),
        ({"x": np.zeros((2, 8), np.int32)}, TypeError, "x must be float32"),
        ({"weight": np.zeros((1, 3, 8), np.float32)}, ValueError, "weight must be a matrix"),
        ({"weight": np.zeros((3, 8), np.uint8)}, TypeError, "weight must be float32"),
        ({"bias": np.zeros(8, np.float32)}, ValueError, r"bias must have shape \(3,\)"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype must be float32"),
        ({"activation": "relu"}, ValueError, "activation must be one of"),
        ({"activation": "swiglu"}, ValueError, "weight must have rows divisible by"),
        ({"shards": 2}, ValueError, "shards must be 1"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.zeros((2, 8), np.float32), "weight": np.zeros((3, 8), np.float32)}
    with pytest.raises(error, match=f"linear: {message}"):
        jk.linear(**arguments | changes)
