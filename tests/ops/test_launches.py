"""A launch does not depend on what the process did before it."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import assert_same_bits, normal

ROOT = Path(__file__).parents[2]


def decode_twice():
    """A long context is cut into as many pieces as the GPU runs at once, which fixes its bits."""
    rng = np.random.default_rng(0)
    tables, lengths = np.arange(1024, dtype=np.int32)[None], np.int32([16384])
    for dtype, head_dim in [("bfloat16", 128), ("float32", 64), ("float16", 256)]:
        cache = jk.KVCache(*normal(rng, (2, 8, 1024, 16, head_dim), dtype))
        q = normal(rng, (1, 32, head_dim), dtype)
        first, second = (np.asarray(jk.paged_attention(q, cache, tables, lengths)) for _ in "12")
        assert_same_bits(second, first)


def test_the_first_call_of_a_process_equals_the_second():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, check=True)


def sources_with(pattern):
    sources = (ROOT / "xla_ffi").rglob("*.[hc]*")
    return {path.name for path in sources if re.search(pattern, path.read_text())}


def test_only_the_seam_sets_limits_or_asks_for_occupancy():
    assert sources_with("FuncSetAttribute") == {"vendor_cuda.h"}
    assert sources_with("OccupancyMaxActive") == {"vendor_cuda.h", "vendor_hip.h"}


def test_no_status_comes_from_the_thread_s_last_error():
    """From ROCm 7 on, that may be any earlier call's. `<<<` reports in no other way."""
    assert sources_with("LaunchKernel") == {"vendor_cuda.h", "vendor_hip.h"}
    assert not sources_with(r"<<<|AtLastError")
    assert not sources_with(r"(?m)^(?!\s*(static_cast<void>\()?\w+GetLastError\(\)).*GetLastError")


if __name__ == "__main__":
    decode_twice()
