import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import every_dtype, f64, normal


def assert_matches_numpy(x):
    ids = jk.argmax(x, implementation="native")
    assert ids.dtype == jnp.int32
    np.testing.assert_array_equal(ids, np.argmax(f64(x), -1))


@every_dtype
@pytest.mark.parametrize(
    "shape", [(1,), (300, 7), (2, 3, 600), (5, 4100), (2, 50257), (151936,)], ids=str
)
def test_matches_numpy(shape, dtype, rng):
    assert_matches_numpy(normal(rng, shape, dtype))
    assert_matches_numpy(rng.integers(-9, -1, shape).astype(jnp.dtype(dtype)))  # many ties


@every_dtype
@pytest.mark.parametrize("width", [1030, 50257, 140000])
def test_ties_and_special_values(width, dtype):
    x = np.zeros((8, width), jnp.dtype(dtype))
    x[0, [4, 8, 1024]] = 1
    x[1] = -np.inf
    x[2, -1] = 1
    x[3, [2, 700, -1]] = np.inf, np.nan, np.nan
    x[4, [-9, -2]] = -np.nan, np.nan
    x[5, :600], x[5, 600] = -1, -0.0
    x[6, :-1] = -np.inf
    x[7, [900, -1]] = np.inf
    expected = [4, 0, width - 1, 700, width - 9, 600, width - 1, 900]
    np.testing.assert_array_equal(jk.argmax(x, implementation="native"), expected)
    np.testing.assert_array_equal(jk.argmax(x, implementation="reference"), expected)


def test_every_column_can_win():
    assert_matches_numpy(np.eye(530, dtype=np.float32))


def test_a_loss_may_use_it(rng):
    x = normal(rng, 9)
    np.testing.assert_array_equal(jax.grad(lambda x: x[jk.argmax(x)])(x), x == x.max())


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.zeros(3, np.int32), TypeError, "x must be float32"),
        (np.float32(1), ValueError, "x must have at least 1 axes"),
        (np.zeros((3, 0), np.float32), ValueError, r"x must have 1 to .* got shape \(3, 0\)"),
    ],
)
def test_bad_arguments(x, error, message):
    with pytest.raises(error, match=f"argmax: {message}"):
        jk.argmax(x)
