"""KVCache, write_kv, and the packed ops rope_qkv and rope_qkv_to_cache."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    every_dtype,
    f64,
    normal,
    oracle,
)

LAYOUTS = ["heads_first", "tokens_first", "split"]
FP8 = ["float8_e4m3fn", "float8_e4m3fnuz"]
PAGES, PAGE_SIZE = 5, 3
SLOTS = np.array([[0, -1, 7], [14, 15, -15]])


def lay_out(k, v, layout, **scales):
    """A cache from arrays of [slots, G, D]."""
    k, v = (x.reshape(PAGES, PAGE_SIZE, *x.shape[1:]) for x in (k, v))
    if layout == "heads_first":
        k, v = k.transpose(2, 0, 1, 3), v.transpose(2, 0, 1, 3)
    elif layout == "split":
        k = k.reshape(*k.shape[:3], -1, 16 // k.itemsize).transpose(0, 2, 3, 1, 4)
        v = v.transpose(0, 2, 3, 1)
    return jk.KVCache(k, v, layout=layout, **scales)


def stored(values, dtype, scale):
    if dtype not in FP8:
        return values
    largest = float(jnp.finfo(dtype).max)
    scaled = values.astype(np.float32) / np.float32(scale).reshape(-1, 1)
    return scaled.clip(-largest, largest).astype(jnp.dtype(dtype))


@both_implementations
@pytest.mark.parametrize(
    ("layout", "head_dim"), [*((layout, 48) for layout in LAYOUTS), ("tokens_first", 13)]
)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        *((t, t) for t in ("float32", "bfloat16", "float16")),
        ("bfloat16", FP8[0]),
        ("float32", FP8[1]),
    ],
)
def test_write_kv_changes_its_slots_alone(
    layout, head_dim, dtype, cache_dtype, implementation, rng
):
    scales = {"k_scale": 0.003, "v_scale": [0.7, 2.0]} if cache_dtype in FP8 else {}
    before = normal(rng, (2, PAGES * PAGE_SIZE, 2, head_dim), cache_dtype)
    k, v = normal(rng, (2, *SLOTS.shape, 2, head_dim), dtype)
    after, live = before.copy(), (SLOTS >= 0) & (SLOTS < PAGES * PAGE_SIZE)
    after[0, SLOTS[live]] = stored(k[live], cache_dtype, scales.get("k_scale"))
    after[1, SLOTS[live]] = stored(v[live], cache_dtype, scales.get("v_scale"))
    cache = lay_out(*before, layout, **scales)
    written = jk.write_kv(cache, k, v, SLOTS, implementation=implementation)
    assert_same_bits(written, lay_out(*after, layout, **scales))
    assert_same_bits(cache, lay_out(*before, layout, **scales))


def pack(q, k, v, shards):
    parts = [np.split(x, shards, axis=-2) for x in (q, k, v)]
    heads = np.concatenate([part[s] for s in range(shards) for part in parts], axis=-2)
    return heads.reshape(*q.shape[:-2], -1)


@every_dtype
@pytest.mark.parametrize(
    ("head_dim", "shards", "norm", "options"),
    [
        (64, 1, True, {}),
        (48, 2, False, {"interleaved": True}),
        (35, 2, True, {"rotary_last": True}),
    ],
)
def test_rope_qkv(head_dim, shards, norm, options, dtype, rng):
    heads, grads = ([normal(rng, (2, 3, n, head_dim), dtype) for n in (6, 2, 2)] for _ in range(2))
    rotation, weights = (
        (rng.integers(0, 9, (2, 3)), jk.rope_table(32, 9)),
        normal(rng, (2, head_dim)),
    )
    split = partial(jk.rope_qkv, num_heads=6, num_kv_heads=2, shards=shards, **options)
    results, pull_back = jax.vjp(
        lambda qkv, w: split(qkv, *rotation, qk_norm=(*w,) if norm else None),
        pack(*heads, shards),
        weights,
    )
    qkv_grad, weight_grads = pull_back(tuple(grads))
    assert_same_bits(results[2], heads[2])
    for i in range(2):
        x = oracle.rms_norm(heads[i], weights[i]) if norm else heads[i]
        assert_rows_close(results[i], oracle.rope(x, *rotation, **options), dtype)
        grads[i] = oracle.rope(grads[i], *rotation, inverse=True, **options)
        if norm:
            grads[i], weight_grad = oracle.rms_norm_grads(grads[i], heads[i], weights[i])
            assert_rows_close(weight_grads[i], weight_grad)
    assert_rows_close(qkv_grad, pack(*map(f64, grads), shards), dtype)


@pytest.mark.parametrize(
    ("layout", "head_dim"), [*((layout, 64) for layout in LAYOUTS), ("heads_first", 34)]
)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "options"),
    [
        ("float32", "float32", {"shards": 2}),
        ("float16", "float16", {"interleaved": True}),
        ("bfloat16", FP8[0], {"shards": 2, "interleaved": True}),
        ("bfloat16", FP8[1], {}),
    ],
)
def test_to_cache_gives_the_bits_of_two_calls(layout, head_dim, dtype, cache_dtype, options, rng):
    scales = {"k_scale": [0.3, 0.01]} if cache_dtype in FP8 else {}
    cache = lay_out(*normal(rng, (2, 15, 2, head_dim), cache_dtype), layout, **scales)
    qkv = normal(rng, (*SLOTS.shape, 8 * head_dim), dtype)
    args = qkv, rng.integers(0, 9, SLOTS.shape), jk.rope_table(32, 9)
    options = {"num_heads": 4, "qk_norm": tuple(normal(rng, (2, head_dim))), **options}
    q, k, v = jk.rope_qkv(*args, num_kv_heads=2, **options)
    fused = jk.rope_qkv_to_cache(*args, cache, SLOTS, **options)
    assert_same_bits(fused, (q, jk.write_kv(cache, k, v, SLOTS)))


def test_to_cache_with_enough_tokens_for_threads_to_take_runs_of_heads(rng):
    tokens = 20000 if jax.default_backend() == "gpu" else 200
    cache = jk.KVCache.zeros(tokens // 4, 4, 6, 64, FP8[0], k_scale=np.linspace(0.1, 1, 6))
    args = normal(rng, (tokens, 30 * 64), "bfloat16"), np.arange(tokens) % 9, jk.rope_table(64, 9)
    slots, options = rng.permutation(tokens), {"num_heads": 18, "shards": 2}
    q, k, v = jk.rope_qkv(*args, num_kv_heads=6, **options)
    expected = q, jk.write_kv(cache, k, v, slots, implementation="reference")
    assert_same_bits(jk.rope_qkv_to_cache(*args, cache, slots, **options), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_donated_cache_is_never_copied(layout, rng):
    cache = jk.KVCache.zeros(256, 16, 2, 64, layout=layout)
    qkv, table = normal(rng, (1, 512), "bfloat16"), jk.rope_table(64, 8)

    def steps(cache, qkv, table):
        def step(cache, i):
            q, cache = jk.rope_qkv_to_cache(qkv, i, table, cache, i[None], num_heads=4)
            return jk.write_kv(cache, q[:, :2], q[:, 2:], i[None] + 8), None

        return jax.lax.scan(step, cache, jnp.arange(8))[0]

    memory = jax.jit(steps, donate_argnums=0).lower(cache, qkv, table).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * cache.k.nbytes
    assert memory.temp_size_in_bytes < cache.k.nbytes // 10


def test_one_scale_may_serve_twice_in_a_donated_cache():
    scale, k = jnp.float32(2), jnp.ones((1, 16))
    cache = jk.KVCache.zeros(1, 1, 1, 16, FP8[0], k_scale=scale, v_scale=scale)
    assert np.all(f64(jax.jit(jk.write_kv, donate_argnums=0)(cache, k, k, 0).v) == 0.5)
    assert scale == 2


@pytest.mark.large
def test_a_write_past_element_two_to_the_31(rng):
    cache = jk.KVCache.zeros(2**17 + 2, 16, 8, 128, FP8[0], layout="tokens_first")
    k = normal(rng, (1, 8, 128), "bfloat16")
    slots = np.array([(2**17 + 1) * 16 + 5])
    cache = jax.jit(jk.write_kv, donate_argnums=0)(cache, k, k, slots)
    assert_same_bits(cache.v[-1, 5], stored(k[0], FP8[0], 1))
    assert not np.any(f64(cache.v[:4]))


def test_a_cache_of_shapes_can_be_traced():
    pages, k = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((2, 3, 4, 8), (2, 8)))
    assert jax.eval_shape(jk.write_kv, jk.KVCache(pages, pages), k, k, 0).page_size == 4


def test_the_pytree_fields_that_checkpoints_hold():
    cache = jk.KVCache.zeros(1, 1, 1, 16, FP8[0], k_scale=1.0, v_scale=2.0)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(cache)]
    assert paths == [".k", ".v", ".k_scale", ".v_scale"]


K = np.ones((2, 2, 16), "float32")
zeros = partial(jk.KVCache.zeros, 3, 4, 2, 16)
packed = partial(jk.rope_qkv, np.ones(48, "float32"), 0, np.ones((1, 4), "float32"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: zeros(layout="nhd"), ValueError, "layout must be one of"),
        (lambda: zeros("int8"), TypeError, "dtype must be float32"),
        (lambda: zeros(k_scale=2.0), ValueError, "k_scale must be None unless FP8"),
        (lambda: zeros(FP8[0], v_scale=[1, 2, 3]), ValueError, "v_scale must be a scalar or"),
        (lambda: jk.KVCache.zeros(3, 0, 2, 16), ValueError, "page_size must be at least 1"),
        (lambda: jk.KVCache.zeros(3, 4, 2, 12, layout="split"), ValueError, "multiple of 8"),
        (lambda: jk.KVCache(K[None], K[None, :1]), ValueError, "cache's k must have shape"),
        (lambda: jk.write_kv(zeros(), K, K, np.arange(2)), TypeError, "write_kv: cache must hold"),
        (lambda: jk.write_kv((K, K), K, K, np.arange(2)), TypeError, "cache must be a KVCache"),
        (lambda: jk.write_kv(zeros("float32"), K, K, 0), ValueError, "slots must have shape"),
        (lambda: jk.write_kv(zeros("float32"), K[:, :1], K, 0), ValueError, "k must have shape"),
        (lambda: packed(num_heads=3, num_kv_heads=1), ValueError, "rope_qkv: qkv must have a last"),
        (lambda: packed(num_heads=4, num_kv_heads=1, shards=2), ValueError, "shards must divide"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
