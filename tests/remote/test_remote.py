"""The runner must notice mistakes, or its passing would mean little."""

import jax
import numpy as np
import pytest

import jaxkernels  # noqa: F401  # which registers the handlers
from tests.remote import RUNNER

pytestmark = pytest.mark.skipif(not RUNNER, reason="runs under `make test-sanitized`")


def copy(mistake):
    call = jax.ffi.ffi_call("jaxkernels_runner_fault", jax.ShapeDtypeStruct((3,), np.int32))
    names = {"op": "runner_fault", "operands": "x", "results": "y"}
    return call(np.int32([0, 1, 2]), **names, mistake=mistake).tolist()


@pytest.mark.parametrize(
    ("mistake", "sanitiser", "report"),
    [
        ("overrun", "address", "heap-buffer-overflow"),
        ("overflow", "undefined", "signed integer overflow"),
        ("write to an operand", "", "wrote to an operand"),
    ],
)
def test_a_mistake_is_reported_and_the_next_call_works(mistake, sanitiser, report):
    if sanitiser not in RUNNER:
        pytest.skip(f"needs -fsanitize={sanitiser}")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="INTERNAL") as caught:
        copy(mistake)
    assert report in str(caught.value)
    assert copy("none") == [0, 1, 2]


def test_a_result_that_is_not_written_is_poison():
    assert copy("no result") == [-1, -1, -1]
