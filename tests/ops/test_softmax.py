from functools import partial

import jax
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
)


def seen(x, causal):
    queries, keys = x.shape[-2:] if causal else (1, x.shape[-1])
    return np.tri(queries, keys, keys - queries, bool) if causal else np.ones(keys, bool)


def expected_softmax(x, scale=1.0, causal=False):
    with np.errstate(invalid="ignore"):
        z = np.where(seen(x, causal), f64(x) * scale, -np.inf)
        e = np.exp(z - z.max(-1, keepdims=True))
        return np.where(seen(x, causal), e / e.sum(-1, keepdims=True), 0)


def expected_gradient(x, y_grad, scale, causal):
    y, y_grad = expected_softmax(x, scale, causal), np.where(seen(x, causal), f64(y_grad), 0)
    return scale * y * (y_grad - (y * y_grad).sum(-1, keepdims=True))


def both_passes(x, y_grad, **options):
    def run(x, y_grad):
        y, pull_back = jax.vjp(partial(jk.softmax, **options), x)
        return y, pull_back(y_grad)[0]

    return jax.jit(run)(x, y_grad)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "scale", "causal"),
    [
        ((5,), 1.0, False),
        ((70, 40), -1.5, False),
        ((2, 3, 1000), 0.5, False),
        ((70, 4097), 2.0, False),
        ((2, 16384), 2.0, False),
        ((2, 50257), 3.0, False),
        ((1_100_000,), 3.0, False),
        ((2, 9, 12), 0.5, True),
        ((2, 37, 33), 1.0, True),
        ((6, 16388), 2.0, True),
    ],
    ids=str,
)
def test_both_passes_match_float64(shape, scale, causal, dtype, rng):
    x, y_grad = normal(rng, shape, dtype), normal(rng, shape, dtype)
    hidden = np.broadcast_to(~seen(x, causal), shape)
    x[hidden], y_grad[hidden] = np.nan, np.nan
    y, x_grad = both_passes(x, y_grad, scale=scale, causal=causal, implementation="native")
    assert_rows_close(y, expected_softmax(x, scale, causal), dtype)
    assert_rows_close(x_grad, expected_gradient(x, y_grad, scale, causal), dtype)
    assert not np.any(f64(y)[hidden]) and not np.any(f64(x_grad)[hidden])


@both_implementations
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [8, 20000])
def test_special_values_stay_in_their_rows(width, causal, implementation, rng):
    x = normal(rng, (6, width))
    x[0, 1], x[1, 1], x[2] = np.nan, np.inf, -np.inf
    x[3, : width // 2] = -np.inf
    x[4, 2] = 1e4
    y = jk.softmax(x, scale=0.7, causal=causal, implementation=implementation)
    assert_rows_close(y, expected_softmax(x, 0.7, causal))


def test_huge_values_do_not_overflow():
    y = jk.softmax(np.float32([3e37, -3e37, 3e37]), scale=0.7, implementation="native")
    np.testing.assert_array_equal(y, [0.5, 0, 0.5])


def test_scale_zero_is_uniform_over_the_visible_columns(rng):
    y = jk.softmax(normal(rng, (2, 2)), scale=0, causal=True)
    np.testing.assert_allclose(y, [[1, 0], [0.5, 0.5]], rtol=1e-6)


def test_gradient_of_a_peaked_row_keeps_its_precision(rng):
    x, y_grad = normal(rng, (4, 64), "bfloat16"), normal(rng, (4, 64), "bfloat16")
    x[:, 7] = 11
    assert_rows_close(both_passes(x, y_grad)[1], expected_gradient(x, y_grad, 1, False))


def test_gradient_is_one_kernel(rng):
    x = normal(rng, (4, 64))
    compiled = compile_for(jax.grad(lambda x, w: (jk.softmax(x) * w).sum()), x, x)
    assert kernels(compiled) == {"softmax_backward": 1}


def test_rows_of_no_columns():
    assert jk.softmax(np.zeros((3, 0), np.float32), causal=True).shape == (3, 0)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.zeros(3, np.int32), {}, TypeError, "x must be float32"),
        (np.float32(1), {}, ValueError, "x must have at least 1 axes"),
        (np.zeros(3, np.float32), {"causal": True}, ValueError, "x must have at least 2 axes"),
        (np.zeros(3, np.float32), {"scale": np.inf}, ValueError, "scale must be finite"),
        (np.zeros(3, np.float32), {"causal": "yes"}, ValueError, "causal must be one of"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=f"softmax: {message}"):
        jk.softmax(x, **options)
