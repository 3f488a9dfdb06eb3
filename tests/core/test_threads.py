"""Calls from several Python threads, and on several CPU devices, which share XLA's thread pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import assert_same_bits, normal
from tests.support.cases.linear import host_tensor

CALLERS = 4


def arguments(rng):
    """Large enough that each kernel asks the pool for help."""
    cache = jk.KVCache(*normal(rng, (2, 2, 70, 16, 64)))
    tables, lengths = rng.integers(0, 70, (2, 70), np.int32), rng.integers(900, 1100, 2, np.int32)
    return normal(rng, (256, 512)), host_tensor(rng, "Q4_K", (512, 512)), cache, tables, lengths


def program(x, weight, cache, tables, lengths):
    """The kernels that keep partial results in scratch, and some that stream."""
    heads, logits = x.reshape(256, 8, 64), x.reshape(2, -1)
    normed, pull_back = jax.vjp(jk.rms_norm, x, x[0])
    cache = jk.write_kv(cache, heads[:, :2], heads[:, 2:4], np.arange(256))
    return (
        normed,
        *pull_back(x),
        jk.linear(x, weight),
        jk.linear(x[:1], weight),
        jk.attention(heads, heads, heads),
        jk.paged_attention(heads[:2], cache, tables, lengths),
        jk.softmax(logits),
        jk.argmax(logits),
    )


@pytest.mark.parametrize("platform", [None, "cpu"], ids=["one device", "four CPU devices"])
def test_threads_get_what_they_would_alone(platform, rng):
    devices = jax.devices("cpu") if platform else jax.devices()[:1] * CALLERS
    inputs = [jax.device_put(arguments(rng), device) for device in devices]
    together = threading.Barrier(CALLERS, timeout=600)

    def call(args):
        together.wait()  # so that they also trace and compile at once
        return jax.block_until_ready([run(*args) for _ in range(10)])

    run = jax.jit(lambda *args: program(*args))
    with ThreadPoolExecutor(CALLERS) as threads:
        results = list(threads.map(call, inputs))
    for args, repeats in zip(inputs, results, strict=True):
        assert_same_bits(repeats, [run(*args)] * 10)


def test_devices_that_wait_for_each_other_do_not_deadlock(rng):
    """A device that has reached the collective may hold a pool thread that the others want."""
    mesh = jax.make_mesh((CALLERS,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    inputs = [arguments(rng) for _ in range(CALLERS)]

    def gathered(*shards):
        results = program(*jax.tree.map(lambda leaf: leaf[0], shards))
        return jax.lax.all_gather(results, "x")

    run = jax.jit(
        jax.shard_map(gathered, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False)
    )
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *inputs)
    alone = [jax.jit(program)(*jax.device_put(args, jax.devices("cpu")[0])) for args in inputs]
    for _ in range(10):
        assert_same_bits(run(*stacked), jax.tree.map(lambda *leaves: np.stack(leaves), *alone))
