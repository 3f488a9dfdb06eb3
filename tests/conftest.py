import gc
import os
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

from tests import emulator, remote

# Tests run on the default device, a GPU if there is one. Sharding tests run on these.
jax.config.update("jax_num_cpu_devices", 4)
# So that references on a GPU do not use TF32.
jax.config.update("jax_default_matmul_precision", "highest")
# JAX's caches hold millions of objects, which frequent collections would walk again and again.
gc.set_threshold(100_000)

pytest.register_assert_rewrite("tests.support")

if emulator.LANES:
    emulator.install()
elif remote.RUNNER:
    remote.install()

# XLA's older code generator for CPUs compiles a quarter faster. Later versions do not have it.
if jax.config.values["jax_disable_most_optimizations"] and jax.__version__ == "0.10.2":
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_collection_modifyitems(items):
    if emulator.LANES or remote.RUNNER:  # which have nothing to say about the references
        items[:] = [item for item in items if "reference" not in item.name.partition("[")[2]]


@pytest.fixture
def rng(request):
    """Random numbers that differ between tests, and repeat between runs."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
