"""Loading back ends, falling back without them, and calling their handlers directly."""

import dataclasses
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels._core import backends, lowering
from jaxkernels._core.invocation import OPS
from tests import oracle
from tests.support import assert_rows_close, assert_same_bits, normal

X = np.ones((3, 8), "float32")


def lower_for(platform, implementation=None):
    jax.clear_caches()
    traced = jax.jit(lambda x: jk.rms_norm(x, implementation=implementation)).trace(X)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_every_op_has_a_kernel_on_every_loaded_back_end():
    plain = {name for name, op in OPS.items() if op.lower is None}
    assert backends.BACKENDS["cpu"].loaded
    assert all(plain <= backend.ops for backend in backends.report() if backend.loaded)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_without_its_back_end_warns_once(platform, monkeypatch):
    built = dataclasses.replace(backends.BACKENDS["cpu"], name=platform)
    monkeypatch.setitem(backends.BACKENDS, platform, built)
    assert "@jaxkernels_rms_norm" in lower_for(platform)

    monkeypatch.setattr(backends, "_import", lambda name: __import__(f"not_built{name}"))
    monkeypatch.setitem(backends.BACKENDS, platform, backends._load(platform))
    lowering._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"JAXKERNELS_BACKENDS=cpu,{platform}") as caught:
        assert "@jaxkernels_" not in lower_for(platform) + lower_for(platform)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="rms_norm: implementation='native' cannot run"):
        lower_for(platform, "native")


def test_a_module_for_a_newer_jaxlib_is_not_registered(monkeypatch):
    monkeypatch.setattr(backends, "_import", lambda _: types.SimpleNamespace(ffi_version=(0, 999)))
    backend = backends._load("cuda")
    assert not backend.loaded and "upgrade jaxlib" in backend.detail


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result": jnp.zeros((4, 8))}, "y has the wrong size"),
        ({"result": jnp.zeros((3, 8), jnp.bfloat16)}, "y has the wrong type"),
        ({"args": (X, X[0, :4]), "operands": "x weight"}, "weight has the wrong size"),
        ({"operands": "x weight"}, "weight is missing"),
        ({"operands": "z"}, "x is missing"),
        ({"eps": 1}, "eps is missing or of the wrong kind"),
    ],
)
def test_a_direct_call_with_inconsistent_buffers_is_an_error(change, message):
    call = {"op": "rms_norm", "operands": "x", "results": "y", "args": (X,), "result": X}
    call |= {"eps": np.float32(1), "weight_offset": np.float32(0)} | change
    kernel, args = jax.ffi.ffi_call("jaxkernels_rms_norm", call.pop("result")), call.pop("args")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(kernel(*args, **call))


def test_a_cache_that_xla_has_not_aliased_is_copied_first(rng):
    cache, k, slots = normal(rng, (1, 3, 1, 5)), normal(rng, (1, 1, 5)), np.int32([1])
    names = {"operands": "k_cache v_cache k v slots", "results": "k_cache v_cache"}
    kernel = jax.ffi.ffi_call("jaxkernels_write_kv", [jnp.asarray(cache)] * 2)
    results = kernel(cache, cache, k, k, slots, op="write_kv", layout="heads_first", **names)
    assert_same_bits(results, jk.write_kv(jk.KVCache(cache, cache), k, k, slots))


def test_calls_from_several_threads(rng):
    inputs = normal(rng, (4, 256, 1024))
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda x: [np.asarray(jk.rms_norm(x)) for _ in range(10)], inputs)
    for x, repeats in zip(inputs, results, strict=True):
        assert_rows_close(repeats[0], oracle.rms_norm(x))
        assert_same_bits(repeats, repeats[:1] * 10)
