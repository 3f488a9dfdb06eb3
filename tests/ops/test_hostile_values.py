"""Every op, with wild indices and lengths, and with NaN and infinities."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import assert_same_bits, f64
from tests.support.cases import all_cases

WILD = {
    np.dtype("int32"): st.integers(-3, 40) | st.sampled_from([-(2**31), 2**31 - 1, 2**30, 2**16]),
    np.dtype("float32"): st.sampled_from([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 0.0]),
    np.dtype("uint8"): st.integers(0, 255),
}
every_case = pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
seeded = settings(max_examples=25)  # These share one compilation.


@functools.cache
def jitted(function, implementation):
    return jax.jit(functools.partial(function, implementation=implementation))


def spoiled(case, data, dtypes):
    """The case's arguments, with a few elements of each array of these types replaced."""

    def spoil(leaf):
        if leaf.dtype not in dtypes:
            return leaf
        leaf = np.array(leaf)
        changes = st.dictionaries(st.integers(0, leaf.size - 1), WILD[leaf.dtype], max_size=3)
        for place, value in data.draw(changes).items():
            if value not in leaf:  # Which of two writes to one slot wins is unspecified.
                leaf.flat[place] = value
        return leaf

    return jax.tree.map(spoil, case.arguments(np.random.default_rng(0), 4))


@every_case
@seeded
@given(data=st.data())
def test_bad_indices_give_nan_where_the_reference_does(case, data):
    args = spoiled(case, data, [np.dtype("int32")])
    native, reference = (jitted(case.function, how)(*args) for how in ("native", "reference"))
    for ours, theirs in zip(jax.tree.leaves(native), jax.tree.leaves(reference), strict=True):
        np.testing.assert_array_equal(np.isnan(f64(ours)), np.isnan(f64(theirs)))


@every_case
@seeded
@given(data=st.data())
def test_no_value_harms_the_arguments_or_a_later_call(case, data):
    run, clean = jitted(case.function, "native"), spoiled(case, data, [])
    expected, args = jax.block_until_ready(run(*clean)), spoiled(case, data, list(WILD))
    on_device = jax.tree.map(jax.numpy.copy, args)
    jax.block_until_ready(run(*on_device))

    def arrays(tree):  # A random key has no bytes to compare.
        return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype in list(WILD)]

    assert_same_bits(arrays(on_device), arrays(args))
    assert_same_bits(run(*clean), expected)
