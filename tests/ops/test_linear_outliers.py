"""A few huge channels of x, on weights of zero: what rounding x to int8 costs, and the way out."""

import jax
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels import blocks
from tests.support import f64, normal


def outliers(rng, tokens):
    """One block of 32 channels in eight holds one. Gives x, the weight and their product."""
    x, dense = normal(rng, (tokens, 1184), "bfloat16"), normal(rng, (150, 1184))
    x[:, 128::256], dense[:, 128::256] = 1e3, 0
    weight = jk.quantize(dense, "Q4_0")
    return x, weight, f64(x) @ f64(jk.dequantize(weight)).T


def error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [1, 3, 21, 301])
def test_without_int8_they_cost_nothing(tokens, rng):
    x, weight, product = outliers(rng, tokens)
    residual = normal(rng, product.shape, "bfloat16")
    actual = jk.linear(x, weight, residual=residual, allow_int8=False, implementation="native")
    assert error(actual, product + f64(residual)) < 6e-3


def test_the_default_reaches_a_layer_that_is_compiled_already(rng):
    x, weight, product = outliers(rng, 1)
    layer = jax.jit(blocks.project)
    rounded = layer(x, weight)
    assert 0.25 < error(rounded, product) < 0.5  # The rest of each such block rounds to zero.
    with jk.default_allow_int8(False):
        assert error(layer(x, weight), product) < 6e-3
        np.testing.assert_array_equal(jk.linear(x, weight, allow_int8=True), rounded)
    np.testing.assert_array_equal(layer(x, weight), rounded)


def test_the_default_is_a_bool():
    with pytest.raises((TypeError, ValueError), match="default_allow_int8: allow must"):
        jk.default_allow_int8("no")
