"""Sharding beyond the plain splits of test_transformations.py."""

import dataclasses
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from jaxkernels._core.backends import BACKENDS
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    collectives,
    compile_for,
    kernels,
    normal,
    oracle,
)

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
both_kinds = pytest.mark.parametrize("kind", [EXPLICIT, AUTO], ids=["explicit", "auto"])


def make_mesh(*kinds, order=(0, 1, 2, 3)):
    devices = np.array(jax.devices("cpu"))[list(order)].reshape(2, 2)
    return jax.sharding.Mesh(devices, ("x", "y"), axis_types=kinds)


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def norm_and_gradients(x, weight, y_grad):
    y, pull_back = jax.vjp(jk.rms_norm, x, weight)
    return y, *pull_back(y_grad)


def check_norm(mesh, spec, rng, function=norm_and_gradients):
    x, y_grad, weight = *normal(rng, (2, 4, 4, 24)), normal(rng, 24)
    args = put(mesh, x, *spec), put(mesh, weight), put(mesh, y_grad, *spec)
    with jax.set_mesh(mesh):
        compiled = compile_for(function, *args)
        results = compiled(*args)
    expected = oracle.rms_norm(x, weight), *oracle.rms_norm_grads(y_grad, x, weight)
    for actual, wanted in zip(results, expected, strict=True):
        assert_rows_close(actual, wanted)
    return compiled


@pytest.mark.parametrize("kinds", [(EXPLICIT, EXPLICIT), (AUTO, AUTO), (EXPLICIT, AUTO)], ids=str)
@pytest.mark.parametrize("spec", [(("y", "x"),), ("x", "y"), (None, "y"), ()], ids=str)
def test_token_splits_on_a_shuffled_mesh(kinds, spec, rng):
    if kinds == (EXPLICIT, AUTO) and spec == (("y", "x"),):
        spec = (("x", "y"),)  # JAX wants Explicit axes to be the major ones.
    compiled = check_norm(make_mesh(*kinds, order=(2, 0, 3, 1)), spec, rng)
    assert set(collectives(compiled)) == ({"all-reduce"} if spec else set())
    assert set(kernels(compiled)) == {"rms_norm", "rms_norm_backward"}


@both_kinds
def test_inside_a_shard_map_over_some_axes(kind, rng):
    specs = P("x"), P(), P("x")
    manual = jax.shard_map(
        norm_and_gradients, in_specs=specs, out_specs=(P("x"), P("x"), P()), axis_names={"x"}
    )
    check_norm(make_mesh(kind, kind), ("x", "y"), rng, manual)


def test_the_older_partitioner_gives_the_result_or_an_error(rng):
    mesh, manual = make_mesh(AUTO, AUTO), {"in_specs": P("x"), "out_specs": P("x")}
    x, weight = put(mesh, normal(rng, (4, 8)), "x"), normal(rng, 8)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        gradient = jax.grad(lambda weight: jk.rms_norm(x, weight).sum())(weight)
        with jax.set_mesh(mesh), pytest.raises(ValueError, match="jax_use_shardy_partitioner"):
            jax.jit(jax.shard_map(jk.rms_norm, **manual, axis_names={"x"}))(x)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_rows_close(gradient, oracle.rms_norm(x, np.ones(8)).sum(0))


def test_splitting_a_whole_axis_is_right_on_an_auto_mesh(rng):
    check_norm(make_mesh(AUTO, AUTO), ("x", None, "y"), rng)
    split = partial(put, make_mesh(AUTO, AUTO), normal(rng, (4, 32)))
    assert_same_bits(jk.swiglu(split(None, "x")), jk.swiglu(split()))


@both_kinds
def test_vmap_over_a_sharded_axis(kind, rng):
    mesh, x = make_mesh(kind, kind), normal(rng, (4, 2, 24))
    with jax.set_mesh(mesh):
        sharded = put(mesh, x, "x", "y")
        compiled = compile_for(jax.vmap(jk.rms_norm), sharded)
        assert_rows_close(compiled(sharded), oracle.rms_norm(x))
    assert kernels(compiled) and not collectives(compiled)


@both_kinds
def test_vmap_over_sharded_weights(kind, rng):
    mesh, x, weights = make_mesh(kind, kind), normal(rng, (2, 4, 24)), normal(rng, (2, 24))
    with jax.set_mesh(mesh):
        y = jax.vmap(jk.rms_norm)(put(mesh, x, "x", "y"), put(mesh, weights, "x"))
    assert_rows_close(y, oracle.rms_norm(x, weights[:, None]))


def test_a_gradient_exports_for_any_number_of_tokens(rng):
    def gradient(x, weight):
        def loss(weight):
            q = jk.rms_norm(x, weight)
            return jk.qk_norm_rope(q, None, 1, jk.rope_table(8, 2), weight, None)[0].sum()

        return jax.grad(loss)(weight)

    x, weight = normal(rng, (5, 2, 8)), normal(rng, 8)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 2, 8"), x.dtype)
    export = jax.export.export(jax.jit(gradient), disabled_checks=jk.export_checks())
    assert_rows_close(export(shape, weight).call(x, weight), gradient(x, weight))


def test_explicit_meshes_refuse_other_splits():
    split = partial(put, make_mesh(EXPLICIT, EXPLICIT))
    x = np.ones((4, 8), "float32")
    with pytest.raises(ValueError, match=r"rms_norm: axis 1 of x .* must be whole"):
        jk.rms_norm(split(x, None, "x"))
    with pytest.raises(ValueError, match=r"swiglu: axis 1 of x .* `shards`"):
        jk.swiglu(split(x, None, "x"))
    with pytest.raises(ValueError, match=r"axis 0 of residual .* another operand's"):
        jk.add_rms_norm(split(x, "x"), split(x, "y"))
    with pytest.raises(ValueError, match=r"write_kv: axis 0 of k .* must be whole"):
        k = split(x[:, None], "x")
        jk.write_kv(jk.KVCache.zeros(2, 2, 1, 8, "float32"), k, k, np.arange(4))


@both_kinds
def test_a_sharded_cache_is_updated_in_place(kind, rng):
    mesh = make_mesh(kind, kind)
    cache = put(mesh, jk.KVCache.zeros(128, 16, 4, 64), "x")
    k = put(mesh, normal(rng, (1, 4, 64), "bfloat16"), None, "x")

    def steps(cache, k):
        return jax.lax.fori_loop(0, 5, lambda i, c: jk.write_kv(c, k, k, i[None]), cache)

    compiled = compile_for(steps, cache, k, donate_argnums=0)
    assert not collectives(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < cache.k.nbytes // 10
    assert_same_bits(np.asarray(compiled(cache, k).v)[:, 0, 4], np.asarray(k)[0])


@both_kinds
def test_a_split_fp8_cache_with_a_scale_for_each_head(kind, rng):
    def prefill(cache, qkv, slopes):
        at, table, starts = np.arange(3), jk.rope_table(8, 3), np.array([0, 3])
        q, cache = jk.rope_qkv_to_cache(qkv, at, table, cache, at, num_heads=4, shards=2)
        return jk.paged_attention(
            q, cache, at[None, :1], starts[1:], query_starts=starts, alibi_slopes=slopes
        )

    mesh, qkv, slopes = make_mesh(kind, kind), normal(rng, (3, 128)), normal(rng, 4)
    cache = jk.KVCache.zeros(2, 4, 2, 16, "float8_e4m3fn", layout="split", k_scale=[0.1, 0.3])
    by_head = jax.tree.map(lambda x: put(mesh, x, *[None] * (x.ndim > 1), "x"), cache)
    args = by_head, put(mesh, qkv, None, "x"), put(mesh, slopes)
    compiled = compile_for(prefill, *args)
    assert not collectives(compiled)
    assert_rows_close(compiled(*args), prefill(cache, qkv, slopes))


def test_a_data_parallel_cache_has_page_ids_local_to_each_shard(rng):
    def attend_to_oneself(cache, x):
        cache = jk.write_kv(cache, x, x, np.array([4]))
        return jk.paged_attention(x, cache, np.array([[1]]), np.array([1])), cache

    mesh, x = make_mesh(EXPLICIT, EXPLICIT), normal(rng, (2, 1, 8))
    args = put(mesh, jk.KVCache.zeros(4, 4, 1, 8, "float32"), None, "x"), put(mesh, x, "x")
    step = jax.shard_map(attend_to_oneself, mesh=mesh, out_specs=(P("x"), P(None, "x")))
    out, cache = jax.jit(step)(*args)
    assert_rows_close(out, x)
    assert_same_bits(np.asarray(cache.v)[0, [1, 3], 0], x[:, 0])


@both_kinds
def test_a_sharded_program_exports(kind, rng):
    x = normal(rng, (4, 24))
    sharded = put(make_mesh(kind, kind), x, "x")
    export = jax.export.export(
        jax.jit(jk.rms_norm), platforms=["cpu"], disabled_checks=jk.export_checks()
    )
    compiled = compile_for(export(sharded).call, sharded)
    assert_rows_close(compiled(sharded), oracle.rms_norm(x))
    assert kernels(compiled) and not collectives(compiled)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_split_call_lowers_for_gpus(platform, monkeypatch):
    monkeypatch.setitem(BACKENDS, platform, dataclasses.replace(BACKENDS["cpu"], name=platform))

    def lowered(kind):
        x = put(make_mesh(kind, kind), np.ones((4, 24), "float32"), "x")
        return jax.jit(jk.rms_norm).trace(x).lower(lowering_platforms=(platform,)).as_text()

    assert re.search(r"@jaxkernels_rms_norm.*-> tensor<2x24xf32>", lowered(EXPLICIT))
    assert re.search(rf'@jaxkernels_partitioned.*"{platform} .*op_sharding_rule', lowered(AUTO))


CACHED_PROGRAM = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
import jaxkernels as jk
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.full((4, 8), 3, "float32"), jax.NamedSharding(mesh, jax.P("x")))
assert np.allclose(jk.rms_norm(x), 1)
"""


def test_the_compilation_cache_hits_in_a_new_process(tmp_path):
    command = [sys.executable, "-c", CACHED_PROGRAM, str(tmp_path)]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert "cache_misses" in first
    assert "cache_hits" in second and "cache_misses" not in second


def test_calls_on_every_device_at_once_do_not_deadlock():
    mesh = make_mesh(AUTO, AUTO)
    x = put(mesh, jnp.full((1024, 1024), 2.0, device=jax.devices("cpu")[0]), ("x", "y"))
    results = [jk.rms_norm(x, eps=0.0) for _ in range(20)]
    assert all(np.all(np.asarray(result) == 1) for result in results)
