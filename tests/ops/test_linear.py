import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from jaxkernels.arrays.block_formats import FORMATS
from jaxkernels.ops.linear import product
from tests.support import (
    assert_rows_close,
    collectives,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
    oracle,
)
from tests.support.quantized import (
    every_qtype,
    gguf_values,
    random_blocks,
    random_fp8,
    random_tensor,
    random_weight,
)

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


@pytest.mark.parametrize(("qtype", "scale"), [("Q8_0", 65504), ("Q4_1", 65504), ("Q4_0", 6e-8)])
def test_the_largest_and_smallest_scales(qtype, scale, rng):
    blocks = random_blocks(rng, qtype, (16, 64)).reshape(16, 2, -1)
    blocks[..., :2] = np.array([scale], "<f2").view(np.uint8)
    x, values = normal(rng, (3, 64)), f64(gguf_values(blocks, qtype)).reshape(16, 64)
    weight = jk.QuantizedTensor.from_ggml(blocks, qtype, (16, 64))
    assert_batch_close(jk.linear(x, weight), f64(x) @ values.T, "float32")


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
    [
        (1, 70, 32),
        (1, 37, 20480),
        (1, 9, 32800),
        (1, 900, 1056),
        (16, 37, 20480),
        (1, 4200, 64),
        (9, 4200, 64),
        (100, 65, 160),
    ],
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


ACTIVATIONS = {"swiglu": "swiglu", "geglu": "geglu", "clipped": jk.SwiGLU(1.5, 1.702, 1.0)}


def fused_oracle(x, values, bias, norm, activation, residual, norm_offset=0.0):
    x = f64(x) if norm is None else oracle.rms_norm(x, norm, 0.25, norm_offset)
    y = x @ f64(values).T + (0 if bias is None else f64(bias))
    if activation:
        y = oracle.activate(*np.split(y, 2, axis=-1), activation)
    return y + (0 if residual is None else f64(residual))


def check_fused(rng, weight, values, tokens, dtype, fusion, norm_dtype=None):
    activation = next((ACTIVATIONS[word] for word in fusion.split() if word in ACTIVATIONS), None)
    (rows, width), gated = values.shape, activation is not None
    x, bias = normal(rng, (tokens, width), dtype), normal(rng, (rows,)) / 4
    norm = normal(rng, (width,), norm_dtype or dtype) if "norm" in fusion else None
    residual = normal(rng, (tokens, rows // (1 + gated)), dtype) if "residual" in fusion else None
    offset = 0.7 if "offset" in fusion else 0.0

    def fused(x, weight, bias, norm, residual):
        options = {"eps": 0.25, "norm_offset": offset, "activation": activation}
        return jk.linear(x, weight, bias, norm=norm, residual=residual, **options)

    compiled = compile_for(fused, x, weight, bias, norm, residual)
    actual = compiled(x, weight, bias, norm, residual)
    expected = fused_oracle(x, values, bias, norm, activation, residual, offset)
    # The norm and the two halves are rounded on the way, and SwiGLU multiplies two errors.
    if isinstance(weight, jk.QuantizedTensor):
        assert np.linalg.norm(f64(actual) - expected) <= 1e-2 * (1 + gated) * np.linalg.norm(
            expected
        )
    else:
        assert_rows_close(actual, expected, dtype, slack=1 + gated)
    return kernels(compiled)


every_fusion = pytest.mark.parametrize("fusion", ["norm swiglu", "norm residual"])


@every_fusion
@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [
        *[(1, 74, 8), (1, 74, 9000), (2, 74, 64), (16, 74, 7040), (17, 74, 320), (61, 200, 1600)],
        # Each size of block, on a small GPU and on a large one.
        *[
            (n, rows, 3648 if rows < 999 else 128)
            for n in (5, 29)
            for rows in (410, 530, 3010, 6010)
        ],
    ],
)
def test_fused_dense(tokens, rows, width, fusion, rng):
    weight = (normal(rng, (rows, width)) / width**0.5).astype(jnp.bfloat16)
    assert check_fused(rng, weight, weight, tokens, "bfloat16", fusion) == {"linear_fused": 1}


@every_fusion
@pytest.mark.parametrize(("qtype", "width"), [("Q8_0", 96), ("Q4_K", 4352), ("Q6_K", 1280)])
def test_fused_quantised(qtype, width, fusion, rng):
    weight, values = random_weight(rng, qtype, (150, width))
    called = check_fused(rng, weight, values, 1, "bfloat16", fusion, "float32")
    assert called == {"linear_fused": 1}


@every_fusion
@pytest.mark.parametrize(
    ("qtype", "tokens", "rows", "width"),
    [("Q4_K", 4, 150, 4352), ("FP8", 1, 74, 384), ("Q8_0", 32, 3010, 96), ("MXFP4", 70, 1040, 160)],
)
def test_a_quantised_batch_is_fused(qtype, tokens, rows, width, fusion, rng):
    shape = (rows, width)
    weight, values = random_fp8(rng, shape) if qtype == "FP8" else random_weight(rng, qtype, shape)
    called = check_fused(
        rng, weight, values, tokens, "bfloat16", fusion, "f" if tokens < 9 else None
    )
    assert called == {"linear_fused": 1} | ({"rms_norm": 1} if tokens > 32 else {})


@every_qtype
@pytest.mark.parametrize(
    ("tokens", "rows"),
    [(17, 34000), (50, 1000), (60, 16000), (120, 16008), (250, 200), (1000, 4104)],
)
def test_each_size_of_a_gpu_s_tiles(qtype, tokens, rows, rng):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    width = 1280 if FORMATS[qtype].block_size == 256 else 1184
    weight, values = random_weight(rng, qtype, (rows, width))
    x = normal(rng, (tokens, width), "bfloat16")
    assert_batch_close(jk.linear(x, weight), f64(x) @ values.T, x.dtype)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 7, 40])
@pytest.mark.parametrize(
    ("fusion", "norm_dtype"), [("norm swiglu residual", "float32"), ("norm residual", "bfloat16")]
)
def test_fusion_in_any_type_and_size(dtype, tokens, fusion, norm_dtype, rng):
    weight = (normal(rng, (140, 192)) / 12).astype(jnp.dtype(dtype))
    check_fused(rng, weight, weight, tokens, dtype, fusion, norm_dtype)


@pytest.mark.parametrize("fusion", ["norm offset geglu", "norm offset clipped"])
@pytest.mark.parametrize(("qtype", "tokens"), [(None, 1), (None, 19), (None, 70), ("Q8_0", 1)])
def test_other_activations_and_a_norm_offset(qtype, tokens, fusion, rng):
    weight = values = (normal(rng, (530, 320)) / 18).astype(jnp.bfloat16)
    if qtype:
        weight = jk.quantize(weight, qtype)
        values = f64(jk.dequantize(weight))
    called = check_fused(rng, weight, values, tokens, "bfloat16", fusion)
    assert (called == {"linear_fused": 1}) == (tokens <= 64)


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_gradient_of_a_fused_call_saves_no_dequantised_weight(tokens, rng):
    weight, values = random_weight(rng, "Q4_0", (128, 256))
    x, norm = normal(rng, (tokens, 1, 256)), normal(rng, (256,))

    def layer(matrix, x, norm, **options):
        options |= {"norm": norm, "norm_offset": 1.0, "activation": "geglu"}
        return jax.vmap(lambda x: jk.linear(x, matrix, **options))(x)

    y, pull_back = jax.vjp(functools.partial(layer, weight), x, norm)
    assert max(saved.nbytes for saved in jax.tree.leaves(pull_back)) <= weight.nbytes
    dense = functools.partial(layer, np.float32(values), implementation="reference")
    for actual, expected in zip(pull_back(y), jax.vjp(dense, x, norm)[1](y), strict=True):
        assert np.linalg.norm(actual - expected) <= 2e-2 * np.linalg.norm(expected)


def test_a_fused_call_maps_and_differentiates(rng):
    def fused(x, weight, norm, residual):
        hidden = jk.linear(x, weight, norm=norm, activation="swiglu")
        return jk.linear(hidden, weight[:, :8], residual=residual)

    def plain(x, weight, norm, residual):
        x *= jax.lax.rsqrt(jnp.mean(x * x) + 1e-6) * norm
        gate, up = jnp.split((weight * x).sum(-1), 2)
        return (weight[:, :8] * (jax.nn.silu(gate) * up)).sum(-1) + residual

    def results(function):
        mapped = jax.vmap(function, (0, None, None, 0))
        y, pull_back = jax.vjp(mapped, *args)
        return y, *pull_back(y)

    args = [normal(rng, shape) for shape in ((5, 24), (16, 24), (24,), (5, 16))]
    assert kernels(compile_for(fused, args[0][0], *args[1:3], args[3][0])) == {"linear_fused": 2}
    for actual, expected in zip(results(fused), results(plain), strict=True):
        assert_rows_close(actual, f64(expected), "float32")


def test_fusion_exports_for_any_number_of_tokens(rng):
    x, weight, norm = (normal(rng, shape, "bfloat16") for shape in ((3, 64), (64, 64), (64,)))
    layer = jax.jit(lambda x: jk.linear(x, weight, norm=norm, eps=0.25, residual=x))
    any_tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 64"), x.dtype)
    exported = jax.export.export(layer, disabled_checks=jk.export_checks())(any_tokens)
    assert_rows_close(exported.call(x), fused_oracle(x, weight, None, norm, None, x), x.dtype)


@pytest.mark.parametrize("tokens", [1, 20])
def test_nan_in_a_fused_call_stays_where_it_belongs(tokens, rng):
    x, weight, residual = (
        normal(rng, s, "bfloat16") for s in ((tokens, 64), (40, 64), (tokens, 40))
    )
    norm, expected = normal(rng, (64,), "bfloat16"), np.zeros((tokens, 40), bool)
    weight[39, 63] = residual[0, 3] = np.nan
    expected[:, 39] = expected[0, 3] = True
    if tokens > 1:
        x[-1, 63], expected[-1] = np.nan, True
    actual = jk.linear(x, weight, norm=norm, residual=residual)
    np.testing.assert_array_equal(np.isnan(actual), expected)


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


def test_an_odd_bfloat16_row_does_not_pair_with_the_next(rng):
    x, weight = normal(rng, (13, 299), "bfloat16"), normal(rng, (40, 299), "bfloat16")
    x[3, 0] = weight[7, 0] = np.nan
    assert_rows_close(jk.linear(x, weight), f64(x) @ f64(weight).T, "bfloat16")


@every_kernel
@pytest.mark.parametrize("qtype", ["Q4_0", "Q4_1"])
def test_zero_tiny_and_huge_activations(tokens, qtype, rng):
    weight, values = random_weight(rng, qtype, (64, 64))
    x = normal(rng, (tokens, 64))
    np.testing.assert_array_equal(jk.linear(0 * x, weight), np.zeros((tokens, 64)))
    for size in (1e-20, 1e20):
        assert_batch_close(jk.linear(x * size, weight), f64(x * size) @ values.T, "float32")


@every_dtype
def test_gradients_on_quantised_weights_over_several_slabs(dtype, rng, monkeypatch):
    monkeypatch.setattr(product, "_MIN_SLAB_VALUES", 2**15)
    monkeypatch.setattr(product, "_MAX_SLAB_VALUES", 2**15)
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
    x = jax.ShapeDtypeStruct((tokens, 1024), jnp.bfloat16)
    logits = functools.partial(jk.linear, out_dtype=jnp.float32)
    compiled = compile_for(logits, x, abstract_weight(qtype, (2**16, 1024)))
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
        ({"norm": np.zeros(3, np.float32)}, ValueError, r"norm must have shape \(8,\)"),
        ({"norm_offset": 1.0}, ValueError, "norm_offset must be 0 without a norm"),
        ({"eps": -1.0}, ValueError, "eps must be at least 0"),
        ({"residual": np.zeros(3, np.float32)}, ValueError, r"residual must have shape \(2, 3\)"),
        ({"residual": np.zeros((2, 3), np.float16)}, TypeError, "residual must"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.zeros((2, 8), np.float32), "weight": np.zeros((3, 8), np.float32)}
    with pytest.raises(error, match=f"linear: {message}"):
        jk.linear(**arguments | changes)


@pytest.mark.parametrize("tokens", [1, 3, 21])
@every_dtype
def test_a_transposed_weight(tokens, dtype, rng):
    x, weight = normal(rng, (tokens, 531), dtype), normal(rng, (531, 2101), dtype)
    y, pull_back = jax.vjp(functools.partial(jk.linear, transposed=True), x, weight)
    assert_rows_close(y, f64(x) @ f64(weight), dtype)
    x_grad, weight_grad = pull_back(y := normal(rng, y.shape, dtype))
    assert_rows_close(x_grad, f64(y) @ f64(weight).T, dtype)
    assert_rows_close(weight_grad.ravel(), (f64(x).T @ f64(y)).ravel(), dtype)


def test_a_transposed_weight_is_not_copied_and_may_be_split(rng):
    x, weight = normal(rng, (4, 4096)), normal(rng, (4096, 4096))
    function = functools.partial(jk.linear, transposed=True)
    assert compile_for(function, x, weight).memory_analysis().temp_size_in_bytes < weight.nbytes
    mesh = jax.make_mesh((2, 2), ("in", "out"), devices=jax.devices("cpu"))
    x, weight = x[:, :8], weight[:8, :6]
    y = function(x, jax.device_put(weight, NamedSharding(mesh, P("in", "out"))))
    assert y.sharding.spec == P(None, "out")
    assert_rows_close(y, f64(x) @ f64(weight))


def test_a_remat_policy_can_save_products(rng):
    def products_in_gradient(policy):
        function = jax.checkpoint(lambda x, w: jnp.sin(jk.linear(x, w)).sum(), policy=policy)
        jaxpr = jax.make_jaxpr(jax.value_and_grad(function))(*normal(rng, (2, 4, 4)))
        return str(jaxpr).count("jaxkernels_linear[")

    assert products_in_gradient(jax.checkpoint_policies.dots_saveable) == 2
    assert products_in_gradient(jk.dots_saveable) == 1
