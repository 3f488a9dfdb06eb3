"""Every op, at shapes, types and options that Hypothesis draws. `make test-full` draws more."""

import jax
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import jaxkernels as jk
from tests.support import assert_same_bits, f64, odd_shapes

# For each element, as a share of the largest. The op tests hold the accuracy; this finds an
# element that is missed or misplaced.
ERROR = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
ERROR |= {"float8_e4m3fn": 0.13, "float8_e4m3fnuz": 0.13}
WILD_INTEGERS = [-(2**31), -2, -1, 0, 1, 7, 100, 2**16, 2**30, 2**31 - 1]
WILD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0.0]


def assert_close(actual, expected, least_error):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error = max(ERROR[ours.dtype.name], least_error) if ours.dtype.name in ERROR else 0
        ours, theirs = f64(ours), f64(theirs)
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0.02)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error * largest)


def spoil(rng, leaf):
    """A copy, with about a tenth of the elements replaced."""
    if leaf.dtype == np.uint8:
        wild = rng.integers(0, 256, leaf.shape)
    else:
        wild = rng.choice(WILD_INTEGERS if leaf.dtype == np.int32 else WILD_FLOATS, leaf.shape)
    with np.errstate(all="ignore"):
        wild = np.asarray(wild).astype(leaf.dtype)
    return np.where(rng.random(leaf.shape) < 0.1 + 0.5 / leaf.size, wild, leaf)


@pytest.mark.parametrize("draw", odd_shapes.DRAWS, ids=lambda f: f.__name__)
@given(data=st.data())
def test_any_shape_is_right_and_survives_wild_values(draw, data):
    d = odd_shapes.Draw(data)
    function, args = draw(d)
    note(f"{function}{jax.tree.map(lambda leaf: f'{leaf.dtype}{list(leaf.shape)}', args)}")
    native = odd_shapes.jitted(draw, function, "native")
    results = native(*args)
    least_error = ERROR["bfloat16" if draw is odd_shapes.linear_quantised else d.dtype]
    assert_close(results, odd_shapes.jitted(draw, function, "reference")(*args), least_error)

    for _ in range(4):
        wild = jax.tree.map(
            lambda x: spoil(d.rng, np.asarray(x)) if d.rng.random() < 0.6 else x, args
        )
        jax.block_until_ready(native(*wild))
    assert_same_bits(native(*args), results)


def test_every_op_is_drawn():
    functions = {name for name in jk.__all__ if name.islower()}
    functions |= {f"dsv4_{name}" for name in jk.dsv4.__all__}
    functions -= {"dsv4", "dsv4_empty_cache", "export_checks", "rope_table"}
    functions -= {"default_allow_int8", "fuse"}
    assert functions <= {draw.__name__ for draw in odd_shapes.DRAWS}
