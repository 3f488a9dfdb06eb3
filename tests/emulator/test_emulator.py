"""The emulator must notice mistakes, or its passing would mean little."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests import emulator

pytestmark = pytest.mark.skipif(not emulator.LANES, reason="runs under `make test-emulated`")


def reverse(mistake):
    call = jax.ffi.ffi_call("jaxkernels_emulator_fault", jax.ShapeDtypeStruct((128,), np.float32))
    return np.asarray(call(op="emulator_fault", operands="", results="out", mistake=mistake))


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("shuffle in a branch", r"not all lanes reach a warp instruction.*faults\.cu:\d+"),
        ("half a warp", "the block ends inside a warp"),
        ("return before a barrier", r"not all threads reach a barrier.*\(64, 0, 0\) has returned"),
        ("barrier in a branch", "not all threads reach a barrier"),
        ("shuffle beyond the warp", "a shuffle reaches outside its warp"),
        ("misaligned load", "misaligned address"),
        ("static overrun", "array index out of bounds"),
        ("dynamic overrun", "past the end of dynamic shared memory"),
    ],
)
def test_a_mistake_is_reported_and_the_next_launch_works(mistake, report):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=report):
        reverse(mistake)
    np.testing.assert_array_equal(reverse("none"), np.arange(128)[::-1])


def test_a_missing_barrier_reads_poison():
    assert np.isnan(reverse("no barrier")).sum() == 64


@pytest.mark.skipif(emulator.LANES != 64, reason="the mutant has 64 lanes")
@pytest.mark.parametrize(
    "tests",
    ["tests/ops/test_paged_attention.py::test_tuned_shapes", "tests/ops/test_rms_norm.py"],
    ids=["wrong MFMA lane mapping", "hard-coded 32"],
)
def test_the_op_tests_fail_on_a_mutant(tests):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", "-p", "no:cacheprovider", tests],
        env=os.environ | {"JAXKERNELS_EMULATE": "64_mutant"},
        capture_output=True,
        text=True,
    )
    assert "1 failed" in run.stdout and "AssertionError" in run.stdout, run.stdout + run.stderr
