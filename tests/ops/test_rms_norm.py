from functools import partial

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
    oracle,
)

SHAPES = [
    (5,),
    (70, 8),
    (3, 2, 37),
    (9, 576),
    (3, 1001),
    (5, 4096),
    (2, 8200),
    (2, 2051),
    (140, 1000),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
OPTIONS = {"eps": 1e-5, "weight_offset": 1.0}


@every_dtype
@every_shape
def test_forward(shape, dtype, rng):
    x, residual = normal(rng, (2, *shape), dtype)
    weight = normal(rng, shape[-1], rng.choice(["float32", "bfloat16", "float16"]))
    assert_rows_close(jk.rms_norm(x), oracle.rms_norm(x), dtype)
    assert_rows_close(
        jk.rms_norm(x, weight, **OPTIONS), oracle.rms_norm(x, weight, **OPTIONS), dtype
    )
    y, total = jk.add_rms_norm(x, residual, weight)
    assert_same_bits(total, oracle.rounded_sum(x, residual))
    assert_rows_close(y, oracle.rms_norm(total, weight), dtype)


@every_dtype
@pytest.mark.parametrize("shape", [(3, 2, 37), (140, 1000), (2, 8200)], ids=str)
def test_a_residual_is_added_after_the_norm(shape, dtype, rng):
    (x, residual), weight = normal(rng, (2, *shape), dtype), normal(rng, shape[-1])
    expected = oracle.rms_norm(x, weight, **OPTIONS) + f64(residual)
    assert_rows_close(jk.rms_norm(x, weight, residual=residual, **OPTIONS), expected, dtype)


@every_dtype
@pytest.mark.parametrize("shape", [*SHAPES, (1500, 24)], ids=str)
def test_backward(shape, dtype, rng):
    x, residual, y_grad, total_grad = normal(rng, (4, *shape), dtype)
    weight = normal(rng, shape[-1])

    @jax.jit
    def gradients(x, residual, weight, y_grad, total_grad):
        alone = jax.vjp(partial(jk.rms_norm, **OPTIONS), x, weight)[1](y_grad)
        return alone, jax.vjp(jk.add_rms_norm, x, residual, weight)[1]((y_grad, total_grad))

    alone, added = gradients(x, residual, weight, y_grad, total_grad)
    for actual, expected in zip(
        alone, oracle.rms_norm_grads(y_grad, x, weight, **OPTIONS), strict=True
    ):
        assert_rows_close(actual, expected)
    x_grad, weight_grad = oracle.rms_norm_grads(y_grad, oracle.rounded_sum(x, residual), weight)
    assert_rows_close(added[0], x_grad + f64(total_grad), dtype)
    assert_same_bits(added[1], added[0])
    assert_rows_close(added[2], weight_grad, "float32")
    assert_same_bits(gradients(x, residual, weight, y_grad, total_grad), (alone, added))


@pytest.mark.parametrize(("name", "matrices"), [("rms_norm", 1), ("add_rms_norm", 2)])
def test_derivatives_are_native_and_match_differences(name, matrices, rng):
    op, args = getattr(jk, name), (*normal(rng, (matrices, 3, 16)), normal(rng, 16))
    check_grads(op, args, order=2, eps=1e-3, atol=2e-2, rtol=2e-2)
    gradient = jax.grad(lambda a: (jax.tree.leaves(op(*a))[0] ** 2).sum())
    assert kernels(compile_for(gradient, args)) == {name: 1, f"{name}_backward": 1}


def test_nan_stays_in_its_row(rng):
    x = normal(rng, (6, 40), "bfloat16")
    x[2, 7] = np.nan
    assert_rows_close(jk.rms_norm(x), oracle.rms_norm(x))


def test_float16_zeros_with_a_tiny_eps():
    assert not np.any(jk.rms_norm(np.zeros((2, 64), "float16"), eps=1e-8))


def test_float64_runs_in_float64(rng):
    x, weight = rng.standard_normal((3, 20)), rng.standard_normal(20)
    with jax.enable_x64():
        np.testing.assert_allclose(jk.rms_norm(x, weight), oracle.rms_norm(x, weight), rtol=1e-13)
        with pytest.raises(TypeError, match="float64"):
            jk.rms_norm(x, implementation="native")


X = np.ones((2, 8), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jk.rms_norm(X.astype("int32")), TypeError, "rms_norm: x must be float32.*int32"),
        (lambda: jk.rms_norm(X[0, 0]), ValueError, "x must have at least 1 axes"),
        (
            lambda: jk.rms_norm(X, X[0, :4]),
            ValueError,
            r"weight must have shape \(8,\), got \(4,\)",
        ),
        (lambda: jk.rms_norm(X, eps=-1.0), ValueError, "eps must be at least 0, got -1"),
        (lambda: jax.jit(lambda e: jk.rms_norm(X, eps=e))(1.0), TypeError, "eps must be a static"),
        (lambda: jk.rms_norm(X, eps={}), TypeError, "eps must be a static Python value, got {}"),
        (lambda: jk.rms_norm(X, implementation="cuda"), ValueError, "implementation must be"),
        (lambda: jk.add_rms_norm(X, X[:1]), ValueError, "add_rms_norm: residual must have shape"),
        (lambda: jk.add_rms_norm(X, X.astype("float16")), TypeError, "residual must be float32"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@every_dtype
@pytest.mark.parametrize("shape", [(3, 2, 37), (70, 128), (2, 4100)])
def test_a_gate_and_its_gradient(shape, dtype, rng):
    x, gate, y_grad = (normal(rng, shape, dtype) for _ in range(3))
    weight = normal(rng, shape[-1:])
    y, pull_back = jax.vjp(lambda gate: jk.rms_norm(x, weight, gate=gate), gate)
    normed, sigmoid = oracle.rms_norm(x, weight, 1e-6, 0.0), 1 / (1 + np.exp(-f64(gate)))
    assert_rows_close(y, normed * f64(gate) * sigmoid, dtype)
    slope = sigmoid * (1 + f64(gate) * (1 - sigmoid))
    assert_rows_close(pull_back(y_grad)[0], f64(y_grad) * normed * slope, dtype)
