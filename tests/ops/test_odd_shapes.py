"""Every op, at random shapes, types and options. `make test-deep` draws new ones each time."""

import jax
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import SEEDS, assert_same_bits, f64, odd_shapes, spoil

# For each element, as a share of the largest. The op tests hold the accuracy; this finds an
# element that is missed or misplaced.
ERROR = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
ERROR |= {"float8_e4m3fn": 0.13, "float8_e4m3fnuz": 0.13}
every_draw = pytest.mark.parametrize("draw", odd_shapes.DRAWS, ids=lambda f: f.__name__)


def assert_close(actual, expected, least_error):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error = max(ERROR[ours.dtype.name], least_error) if ours.dtype.name in ERROR else 0
        ours, theirs = f64(ours), f64(theirs)
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0.02)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error * largest)


def shapes_of(args):
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", args))


@pytest.mark.parametrize("seed", SEEDS)
@every_draw
def test_any_shape_is_right_and_survives_wild_values(draw, seed):
    d = odd_shapes.Draw(draw, seed)
    function, args = draw(d)
    print(function, shapes_of(args))
    native = odd_shapes.jitted(draw, function, "native")
    results = native(*args)
    least_error = ERROR["bfloat16" if draw in odd_shapes.QUANTISED else d.dtype]
    assert_close(results, odd_shapes.jitted(draw, function, "reference")(*args), least_error)

    for _ in range(4):
        jax.block_until_ready(native(*spoil(d.rng, args)))
    assert_same_bits(native(*args), results)


@every_draw
def test_seeds_give_different_shapes(draw):
    assert len({shapes_of(draw(odd_shapes.Draw(draw, seed))[1]) for seed in range(5)}) >= 4


def test_every_op_is_drawn():
    functions = {name for name in jk.__all__ if name.islower()}
    functions |= {f"dsv4_{name}" for name in jk.dsv4.__all__}
    functions -= {"dsv4", "dsv4_empty_cache", "export_checks", "rope_table"}
    functions -= {"default_allow_int8", "dots_saveable", "fuse"}
    assert functions <= {draw.__name__ for draw in odd_shapes.DRAWS}
