"""Every op, with wild indices and lengths, and with NaN and infinities."""

import functools

import jax
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import WILD_INTEGERS, assert_same_bits, f64, spoil
from tests.support.cases import all_cases

# No table or cache of a case has more than 15 entries, so these cross the ends of each.
INDICES = sorted({*range(-2, 17), *WILD_INTEGERS})


def clean_arguments(case):
    return case.arguments(np.random.default_rng(0), 4)


def cases_with(dtype, but=()):
    def has(case):
        leaves = jax.tree.leaves(clean_arguments(case))
        return case.name not in but and any(leaf.dtype == dtype for leaf in leaves)

    return pytest.mark.parametrize("case", [*filter(has, all_cases())], ids=lambda c: c.name)


@functools.cache
def jitted(function, implementation):
    return jax.jit(functools.partial(function, implementation=implementation))


def with_one_replaced(args, dtype, values, rng):
    """For each array of this type and each value, the arguments with that value put somewhere."""
    leaves, tree = jax.tree.flatten(args)
    for i, leaf in enumerate(leaves):
        # No value twice, since which of two writes to one slot wins is unspecified.
        for value in (
            [v for v in values if v not in np.asarray(leaf)] if leaf.dtype == dtype else ()
        ):
            changed = np.array(leaf)
            changed.flat[place := rng.integers(leaf.size)] = value
            spoiled = tree.unflatten([*leaves[:i], changed, *leaves[i + 1 :]])
            yield f"{value} at {place} of array {i}", spoiled


def flat_results(case, implementation, args):
    results = jitted(case.function, implementation)(*args)
    if case.name == "dsv4_k_norm_rope_store":  # Its bytes may spell NaN in several ways.
        results = jk.dsv4.read_cache(results, np.arange(12), implementation="reference")
    return np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(results)])


def check_against_reference(case, dtype, values, rng):
    args, effects = clean_arguments(case), 0
    clean = flat_results(case, "reference", args)
    for change, spoiled in with_one_replaced(args, dtype, values, rng):
        ours, theirs = (flat_results(case, how, spoiled) for how in ("native", "reference"))
        # Values too, since a write that should have been dropped leaves no NaN.
        error = 10 * case.tolerance * np.abs(clean).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error, err_msg=change)
        effects += not np.array_equal(theirs, clean)
    assert effects, "nothing that was put in reached a result"


@cases_with(np.int32)
def test_a_bad_index_gives_what_the_reference_does(case, rng):
    check_against_reference(case, np.int32, INDICES, rng)


# These may pass on a hidden NaN.
@cases_with(np.float32, but=("attention", "attention_masked", "gated_delta_rule"))
def test_a_nan_reaches_what_it_does_in_the_reference(case, rng):
    check_against_reference(case, np.float32, [np.nan] * 4, rng)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_no_value_harms_the_arguments_or_a_later_call(case, rng):
    run, clean = jitted(case.function, "native"), clean_arguments(case)
    expected = jax.block_until_ready(run(*clean))
    for _ in range(12):
        args = spoil(rng, clean)
        on_device = jax.tree.map(jax.numpy.copy, args)
        jax.block_until_ready(run(*on_device))
        assert_same_bits(on_device, args)
        assert_same_bits(run(*clean), expected)
