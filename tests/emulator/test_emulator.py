"""The emulator must notice mistakes, or its passing would mean little."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxkernels as jk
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


def multiply_twice(mistake):
    """x · weight², as a fused call whose second step makes the mistake."""
    options = {"op": "fuse", "operands": "0 1", "results": "2 3", "steps": np.int64(2)}
    for step, (x, y, own) in enumerate([(0, 2, "none"), (2, 3, mistake)]):
        named = {"op": "emulator_early", "operands": "x weight", "results": "y", "mistake": own}
        named["buffers"] = np.int64([x, 1, 256, 1, 1, 256, y, 1, 256])
        options |= {f"{step}.{name}": value for name, value in named.items()}
    x, weight = np.arange(256, dtype=np.float32), np.full(256, 3, np.float32)
    call = jax.ffi.ffi_call("jaxkernels_fuse", [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2)
    return np.asarray(call(x, weight, **options)[1])


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("read an operand", r"block \(1, 0, 0\): x is touched before Await.*thread \(127, 0, 0\)"),
        ("write a result", "y is touched before Await"),
        ("write a weight", "weight is written before Await"),
        ("one thread does not wait", "x is touched before Await"),
        ("never wait", "never calls AwaitEarlierKernels"),
    ],
)
def test_a_kernel_that_starts_early_must_wait_for_its_operands(mistake, report):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=report):
        multiply_twice(mistake)
    np.testing.assert_array_equal(multiply_twice("none"), 9 * np.arange(256))


def test_only_amd_s_matrix_units_flush_float16_subnormals():
    q, v = np.zeros((1, 1, 64), np.float16), np.full((1, 1, 16, 64), 2**-15, np.float16)
    out = jk.paged_attention(q, jk.KVCache(0 * v, v), np.int32([[0]]), np.int32([16]))
    np.testing.assert_array_equal(out, v[:, :, 0] * (emulator.LANES == 32))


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
