"""`linear_logprobs` and `linear_cross_entropy`."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from jaxkernels.ops.linear import chunked_logits
from tests.support import (
    TOLERANCE,
    assert_same_bits,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    normal,
)
from tests.support.fusion import pretend_built
from tests.support.quantized import random_fp8, random_weight


def oracle(x, weight, targets, temperature=1.0, softcap=None, cotangents=(1, 0, 0)):
    """In float64: the three results, and the gradients of x, the weight and the temperature."""
    x, weight, temperature = f64(x), f64(weight), f64(temperature)[..., None]
    capped = x @ weight.T if softcap is None else softcap * np.tanh(x @ weight.T / softcap)
    z = capped / temperature
    every, is_target = scipy.special.log_softmax(z, -1), np.arange(len(weight)) == targets[:, None]
    p, entropy = np.exp(every), -(np.exp(every) * every).sum(-1)
    a, b, c = (f64(cotangent)[..., None] for cotangent in cotangents)
    z_grad = a * (targets >= 0)[:, None] * (is_target - p) + b * p
    z_grad -= c * p * (every + entropy[:, None])
    product_grad = z_grad / temperature * (1 if softcap is None else 1 - (capped / softcap) ** 2)
    results = (every * is_target).sum(-1), scipy.special.logsumexp(z, -1), entropy
    return results, (product_grad @ weight, product_grad.T @ x, -(z_grad * z / temperature).sum(-1))


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == np.shape(b)
        assert np.linalg.norm(f64(a) - b) <= tolerance * np.linalg.norm(b)


def draw(rng, tokens, vocabulary, width, dtype="float32"):
    weight = (normal(rng, (vocabulary, width)) * 2 * width**-0.5).astype(jnp.dtype(dtype))
    targets = np.where(rng.random(tokens) < 0.2, -100, rng.integers(0, vocabulary, tokens))
    return normal(rng, (tokens, width), dtype), weight, targets


@pytest.fixture
def small_chunks(monkeypatch):
    """For shapes that no other test has, since JAX would reuse their programs."""
    for limit in ("_CPU_LOGITS", "_GPU_LOGITS", "_FUSED_LOGITS"):
        monkeypatch.setattr(chunked_logits, limit, 5000)


@every_dtype
@pytest.mark.parametrize(("softcap", "transposed"), [(None, False), (2.5, True)])
def test_logprobs_and_every_gradient(dtype, softcap, transposed, rng, small_chunks):
    x, weight, targets = draw(rng, 47, 301, 40, dtype)
    temperature, cotangents = rng.uniform(0.5, 2, 47).astype("f"), tuple(normal(rng, (3, 47)))

    def function(x, weight, temperature):
        options = dict(softcap=softcap, return_lse=True, return_entropy=True, transposed=transposed)
        weight = weight.T if transposed else weight
        return jk.linear_logprobs(x, weight, targets, temperature=temperature, **options)

    def run(*args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(cotangents)

    compiled = compile_for(run, x, weight, temperature)
    results, gradients = compiled(x, weight, temperature)
    expected = oracle(x, weight, targets, temperature, softcap, cotangents)
    assert " while(" in compiled.as_text() and all(r.dtype == np.float32 for r in results)
    assert_close(results, expected[0], TOLERANCE["float32"])
    assert_close(gradients, expected[1], 3 * TOLERANCE[dtype])
    assert_same_bits(compiled(x, weight, temperature), (results, gradients))


@every_dtype
def test_cross_entropy_and_its_gradients_equal_optax(dtype, rng, small_chunks):
    x, weight, targets = draw(rng, 53, 299, 24, dtype)
    args = x, weight, rng.uniform(0, 2, 53).astype("f")

    def ours(x, weight, shares):
        return 1024 * jk.linear_cross_entropy(x, weight, targets, token_weights=shares, z_loss=0.01)

    def theirs(x, weight, shares):
        z, shares = x @ weight.T, shares * (targets >= 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(z, np.maximum(targets, 0))
        return 1024 * jnp.average(losses + 0.01 * jax.nn.logsumexp(z, -1) ** 2, weights=shares)

    value, gradients = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(*args)
    with jax.enable_x64():
        expected = jax.jit(jax.value_and_grad(theirs, (0, 1, 2)))(*map(f64, args))
    assert_close([value, jax.jit(ours)(*args)], [f64(expected[0])] * 2, TOLERANCE["float32"])
    assert_close(gradients, map(f64, expected[1]), 3 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("vocabulary", "width", "softcap", "transposed", "coldest"),
    [
        (1000, 72, None, False, 0.5),
        (264, 128, 2.5, True, 0.5),
        (301, 33, None, True, 0.5),
        (520, 64, None, False, 0.03),  # Some targets are hundreds below their row's best.
    ],
)
def test_bfloat16_logits_that_stay_on_chip(vocabulary, width, softcap, transposed, coldest, rng):
    x, weight, targets = draw(rng, 150, vocabulary, width, "bfloat16")
    temperature, cotangents = (
        rng.uniform(coldest, 4 * coldest, 150).astype("f"),
        normal(rng, (2, 150)),
    )
    cotangents[1, :20], cotangents[:, 20:30] = cotangents[0, :20], 0  # The softmax's part cancels.

    def function(x, weight):
        options = dict(softcap=softcap, temperature=temperature, transposed=transposed)
        weight = weight.T if transposed else weight
        *results, entropy = jk.linear_logprobs(
            x, weight, targets, **options, return_lse=True, return_entropy=True
        )
        return (jnp.stack(results) * cotangents).sum(), (*results, entropy)

    gradients, results = jax.jit(jax.grad(function, (0, 1), has_aux=True))(x, weight)
    expected = oracle(x, weight, targets, temperature, softcap, (*cotangents, 0))
    assert_close(results, expected[0], TOLERANCE["float32"])
    assert_close(gradients, expected[1][:2], TOLERANCE["bfloat16"])


def test_the_gradients_of_float16_do_not_underflow(rng):
    x, weight, targets = draw(rng, 4, 4000, 16, "float16")
    weight, cotangent = weight * np.float16(256), np.full(4, 1e-6, np.float32)
    x /= np.float16(256)
    (gradient,) = jax.vjp(lambda x: jk.linear_logprobs(x, weight, targets), x)[1](cotangent)
    expected = oracle(x, weight, targets, cotangents=(cotangent, 0, 0))[1][0]
    assert_close([gradient], [expected], 3 * TOLERANCE["float16"])


@pytest.mark.parametrize("qtype", ["Q4_K", "FP8"])
def test_quantised_weights(qtype, rng, small_chunks):
    weight, values = (
        random_fp8(rng, (290, 200)) if qtype == "FP8" else random_weight(rng, qtype, (290, 256))
    )
    x, _, targets = draw(rng, 41, *values.shape)
    x /= np.float32(16 * values.std())
    value, gradient = jax.value_and_grad(jk.linear_cross_entropy)(x, weight, targets)
    count = (targets >= 0).sum()
    results, gradients = oracle(x, values, targets, cotangents=(-1 / count, 0, 0))
    assert_close([jk.linear_logprobs(x, weight, targets)], results[:1], 0.01)
    assert_close([value, gradient], [-results[0].sum() / count, gradients[0]], 0.02)


def test_the_last_target_of_an_odd_vocabulary_and_large_logits(rng):
    x, weight, _ = draw(rng, 2, 49155, 8)
    targets = np.array([49154, 0])
    options = dict(return_lse=True, return_entropy=True)
    assert_close(
        jk.linear_logprobs(x, weight, targets, **options), oracle(x, weight, targets)[0], 2e-5
    )
    x[:, 0], weight[:, 0] = 100, 100
    results = jk.linear_logprobs(x, weight, targets, **options)
    assert_close(results, oracle(x, weight, targets)[0], 1e-3)
    assert np.isfinite(jax.grad(jk.linear_cross_entropy)(x, weight, targets)).all()


@both_implementations
def test_ignored_tokens_count_for_nothing_whatever_they_hold(implementation, rng):
    x, weight, _ = draw(rng, 4, 9, 8)
    x[1] = np.nan
    run = jax.jit(
        jax.value_and_grad(
            lambda *args: jk.linear_cross_entropy(*args, z_loss=0.1, implementation=implementation),
            (0, 1),
        )
    )
    assert not any(map(np.any, jax.tree.leaves(run(x, weight, np.full(4, -100)))))
    targets = np.array([3, -100, 8, -1])
    value, (x_grad, weight_grad) = run(x, weight, targets)
    alone, gradients = run(x[::2], weight, targets[::2])
    assert_close([value, x_grad[::2], weight_grad], map(f64, [alone, *gradients]), 2e-5)
    assert not x_grad[1::2].any()
    assert not jk.linear_logprobs(x, weight, targets, implementation=implementation)[1::2].any()
    value, (x_grad, _) = run(x, weight, np.array([3, -100, 9, -1]))
    assert np.isnan(value)
    np.testing.assert_array_equal(np.isnan(x_grad).all(1), [False, False, True, False])


@pytest.mark.parametrize("function", [jk.linear_logprobs, jk.linear_cross_entropy])
def test_a_transposed_weight_gives_the_same_and_is_not_copied(function, rng):
    x, weight, targets = draw(rng, 4, 2048, 512)
    compiled = compile_for(partial(function, transposed=True), x, weight.T, targets)
    assert compiled.memory_analysis().temp_size_in_bytes < weight.nbytes / 2
    expected = oracle(x, weight, targets)[0][0]
    if function is jk.linear_cross_entropy:
        expected = -expected.sum() / (targets >= 0).sum()
    assert_close([compiled(x, weight.T, targets)], [expected], TOLERANCE["float32"])


def test_exact_logprobs_are_the_same_under_a_gradient(rng):
    x, weight, targets = draw(rng, 20, 300, 64, "bfloat16")
    run = partial(jk.linear_logprobs, targets=targets, exact=True)
    assert_same_bits(jax.vjp(run, x, weight)[0], run(x, weight))


def lowered_for_cuda(function, tokens, width=1024):
    shapes = [((tokens, width), "bfloat16"), ((151936, width), "bfloat16"), ((tokens,), "int32")]
    with pretend_built("cuda"):
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_the_gradient_takes_three_products_and_a_gpu_holds_under_a_gigabyte_of_logits():
    text = lowered_for_cuda(jax.value_and_grad(jk.linear_cross_entropy, (0, 1)), 16384, 64)
    assert text.count("dot_general") + text.count("@jaxkernels_head_logprobs") == 3
    # Those that a kernel or a product takes or gives. JAX leaves casts that nothing reads.
    calls = "".join(re.findall(r"(?:custom_call|dot_general).*", text))
    chunks = re.findall(r"tensor<(\d+)x(?:1x)?151936x\D+(\d+)>", calls)
    assert sum(int(tokens) * 151936 * int(bits) / 8 for tokens, bits in set(chunks)) < 1e9


@pytest.mark.parametrize("function", [jk.linear_logprobs, jk.linear_cross_entropy])
def test_memory_does_not_grow_with_the_tokens(function):
    def temporaries(tokens):
        shapes = [((tokens, 8), "bfloat16"), ((65536, 8), "bfloat16"), ((tokens,), "int32")]
        gradient = jax.value_and_grad(lambda *args: function(*args).sum(), (0, 1))
        compiled = compile_for(gradient, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**17) < 1.05 * temporaries(2**14)


@pytest.mark.parametrize(
    "spec", [P("model"), P(None, "data"), P("data"), P(reduced={"data"})], ids=str
)
def test_split_tokens_with_a_split_or_reduced_weight(spec, rng):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    x, weight, targets = draw(rng, 6, 1002, 8)
    run = jax.value_and_grad(jk.linear_cross_entropy, (0, 1))
    with jax.set_mesh(mesh):
        args = jax.device_put((x, weight, targets), (P("data"), spec, P("data")))
        value, (x_grad, weight_grad) = jax.jit(run)(*args)
        weight_grad = jax.reshard(weight_grad, P())
        forward = compile_for(jk.linear_logprobs, *args).as_text()
    count = (targets >= 0).sum()
    results, gradients = oracle(x, weight, targets, cotangents=(-1 / count, 0, 0))
    assert_close([value, x_grad, weight_grad], [-results[0].sum() / count, *gradients[:2]], 6e-5)
    if spec == P("model"):
        exchanged = re.findall(r"= (.*?) all-\w+\(", forward)
        assert exchanged and set(re.findall(r"\[([\d,]*)\]", " ".join(exchanged))) <= {"3", "3,1"}


@pytest.mark.parametrize("spec", [P(), P(reduced={"data"})], ids=str)
@pytest.mark.parametrize("function", [jk.linear_logprobs, jk.linear_cross_entropy])
def test_several_chunks_on_each_device_of_a_shard_map(function, spec, rng, small_chunks):
    x, weight, targets = draw(rng, 78, 303, 8)
    targets %= 303

    @jax.shard_map(in_specs=(P("data"), spec, P("data")), out_specs=P())
    def mean(*shards):
        return jax.lax.pmean(function(*shards).mean(), "data")

    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        args = jax.device_put((x, weight, targets), (P("data"), spec, P("data")))
        value, (x_grad, weight_grad) = jax.jit(jax.value_and_grad(mean, (0, 1)))(*args)
        weight_grad = jax.reshard(weight_grad, P())
    share = (1 if function is jk.linear_logprobs else -1) / len(x)
    results, gradients = oracle(x, weight, targets, cotangents=(share, 0, 0))
    assert_close([value, x_grad, weight_grad], [share * results[0].sum(), *gradients[:2]], 6e-5)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"targets": np.zeros(3, int)}, ValueError, r"targets must have shape \(2,\)"),
        ({"weight": np.ones((5, 3), "f")}, ValueError, "x must have a last axis of 3"),
        ({"weight": np.ones((0, 4), "f")}, ValueError, "weight must have 1 to"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": None}, TypeError, "temperature must be a number or an array"),
        ({"temperature": np.ones(3)}, ValueError, "temperature must broadcast"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"softcap": {}}, TypeError, "softcap must be a static Python value"),
    ],
)
def test_bad_arguments(options, kind, message):
    arguments = dict(x=np.ones((2, 4), "f"), weight=np.ones((5, 4), "f"), targets=np.zeros(2, int))
    with pytest.raises(kind, match=f"^linear_logprobs: {message}"):
        jk.linear_logprobs(**arguments | options)
