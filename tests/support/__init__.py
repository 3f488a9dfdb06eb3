"""What the op tests share."""

import contextlib
import os
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# The relative L2 error against float64 that each output row may have.
TOLERANCE = {"float32": 2e-5, "float16": 8e-4, "bfloat16": 6e-3}
every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE))
both_implementations = pytest.mark.parametrize("implementation", ["native", "reference"])
# Tests of random shapes draw from these. A new shape costs a compilation, so a run takes few, and
# the Makefile gives each kind of run its own.
_FIRST_SEED = int(os.environ.get("JAXKERNELS_FIRST_SEED", 0))
SEEDS = range(_FIRST_SEED, _FIRST_SEED + int(os.environ.get("JAXKERNELS_SEEDS", 3)))
WILD_INTEGERS = [-(2**31), -2, -1, 0, 1, 7, 100, 2**16, 2**30, 2**31 - 1]
WILD_FLOATS = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0.0]


def normal(rng, shape, dtype="float32"):
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def spoil(rng, tree):
    """A copy in which some arrays, at least one, have about a tenth of their elements wild."""

    def spoiled(leaf):
        if leaf.dtype.kind == "u":
            wild = rng.integers(0, 256, leaf.shape)
        else:
            wild = rng.choice(WILD_INTEGERS if leaf.dtype == np.int32 else WILD_FLOATS, leaf.shape)
        with np.errstate(all="ignore"):
            wild = np.asarray(wild).astype(leaf.dtype)
        draws = rng.random(leaf.shape)
        return np.where(draws <= max(0.1, np.min(draws, initial=1)), wild, leaf)

    leaves, structure = jax.tree.flatten(tree)
    draws = rng.random(len(leaves))
    pairs = zip(leaves, draws <= max(0.6, draws.min()), strict=True)
    return structure.unflatten([spoiled(np.asarray(x)) if chosen else x for x, chosen in pairs])


def f64(array):
    return None if array is None else np.asarray(array).astype(np.float64)


def assert_rows_close(actual, expected, dtype=None, *, slack=1.0):
    """Checks shape, type, where the NaNs are, and the error of each row of the last axis."""
    assert actual.shape == expected.shape
    assert dtype is None or actual.dtype == jnp.dtype(dtype)
    tolerance = slack * TOLERANCE[actual.dtype.name]
    actual, expected = np.atleast_1d(f64(actual)), np.atleast_1d(f64(expected))
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    error = np.linalg.norm(np.nan_to_num(actual - expected), axis=-1)
    size = np.linalg.norm(np.nan_to_num(expected), axis=-1)
    assert np.all(error <= tolerance * size), f"worst row: {np.max(error / (size + 1e-300)):.3g}"


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8))


def kernels(compiled):
    """How often a compiled program calls each of our kernels."""
    return Counter(re.findall(r'custom_call_target="jaxkernels_(\w+)"', compiled.as_text()))


def collectives(compiled):
    """How often a compiled program holds each collective."""
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return Counter(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))


def compile_for(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile()


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
