from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk
from tests.support import (
    TOLERANCE,
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    collectives,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
)
from tests.support.dense_attention import Problem, only_on_a_gpu, oracle


def draw(rng, dtype, queries, keys, heads=(4, 2), dim=64, batch=2):
    q, out_grad = (normal(rng, (batch, queries, heads[0], dim), dtype) for _ in range(2))
    k, v = (normal(rng, (batch, keys, heads[1], dim), dtype) for _ in range(2))
    return q, k, v, out_grad


def both_passes(q, k, v, out_grad, **options):
    out, pull_back = jax.vjp(partial(jk.attention, **options), q, k, v)
    return out, *pull_back(out_grad)


def assert_gradients_close(actual, expected):
    for gradient, wanted in zip(actual, expected, strict=True):
        assert gradient.shape == wanted.shape
        error = np.linalg.norm(f64(gradient) - wanted)
        assert error <= 2 * TOLERANCE[gradient.dtype.name] * np.linalg.norm(wanted)


PROBLEMS = {
    "causal": ((200, 200), {}),
    "full": ((70, 150, (3, 3), 128), {"causal": False}),
    "fewer queries": ((37, 300, (6, 1), 80), {}),
    "more queries": ((90, 33, (2, 1), 20), {"scale": -0.2}),
    "window": ((256, 256, (4, 1), 128), {"window": 70}),
    "softcap": ((130, 130, (2, 2), 256), {"softcap": 3.0, "window": 100}),
    "large head": ((40, 40, (2, 1), 272), {}),
    "segments": ((300, 300), {"segment_ids": np.sort}),
    "scattered segments": ((90, 90), {"segment_ids": np.asarray, "causal": False}),
}


def problem(rng, name, dtype):
    sizes, options = PROBLEMS[name]
    if arrange := options.get("segment_ids"):
        options = options | {"segment_ids": arrange(rng.integers(-1, 3, (2, sizes[0]), np.int32))}
    return draw(rng, dtype, *sizes), options


@every_dtype
@pytest.mark.parametrize("name", PROBLEMS)
def test_both_passes_match_float64(name, dtype, rng):
    arrays, options = problem(rng, name, dtype)
    out, *gradients = jax.jit(partial(both_passes, implementation="native", **options))(*arrays)
    expected = oracle(*arrays, **options)
    assert_rows_close(out, expected["out"], dtype, slack=2)
    assert_gradients_close(gradients, [expected[name] for name in "qkv"])


def test_a_segment_may_come_back():
    v = np.float32([1, 2, 4, 8, 16, 32]).reshape(6, 1, 1)
    out = jk.attention(0 * v, v, v, segment_ids=np.int32([0, 0, 1, 1, 0, 0]))
    np.testing.assert_allclose(out.ravel(), [1, 3 / 2, 4, 6, 19 / 3, 51 / 4], rtol=1e-6)


def test_segments_of_one_token_give_their_values(rng):
    q, k, v, out_grad = draw(rng, "bfloat16", 300, 300, heads=(1, 1), batch=1)
    out, q_grad, k_grad, v_grad = both_passes(q, k, v, out_grad, segment_ids=np.arange(300))
    assert_same_bits((out, v_grad), (v, out_grad))
    np.testing.assert_allclose(f64([q_grad, k_grad]), 0, atol=1e-4)


def test_boolean_segment_ids(rng):
    Problem.draw(rng, "float32", 70, 70, segment_ids=rng.random((1, 70)) < 0.5).check()


def test_a_sink_of_zero_takes_half_from_one_key(rng):
    v = normal(rng, (1, 1, 64))
    out, pull_back = jax.vjp(lambda s: jk.attention(0 * v, v, v, sinks=s), np.zeros(1, "float32"))
    assert_rows_close(out, f64(v) / 2)
    np.testing.assert_allclose(pull_back(np.ones_like(v))[0], -v.sum() / 4, rtol=1e-5)


@both_implementations
def test_sinks_that_take_nothing_or_everything(implementation, rng):
    mask = np.arange(40)[:, None] > 0
    sinks = np.float32([-np.inf, -1e4, 100, 1e4])
    problem = Problem.draw(rng, "float32", 40, 40, heads=(4, 2), mask=mask, sinks=sinks)
    actual, expected = problem.run(implementation), problem.expected()
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], atol=2e-5, err_msg=name)


@both_implementations
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_that_sees_no_key_gives_zeros_whatever_its_cotangents(dtype, implementation, rng):
    hidden = rng.random(150) < 0.3
    hidden[:70] = True
    problem = Problem.draw(rng, dtype, 150, 150, mask=~hidden[:, None], sinks=normal(rng, 2))
    expected = problem.expected()
    problem.out_grad[:, hidden] = problem.lse_grad[:, hidden] = np.nan
    actual = problem.check(implementation, expected)
    assert not f64(actual["out"])[:, hidden].any() and not f64(actual["q"])[:, hidden].any()


def merge(first, second):
    lse = jnp.logaddexp(first[1], second[1])
    out = sum(part * jnp.exp(part_lse - lse)[..., None] for part, part_lse in (first, second))
    return jnp.where(lse[..., None] == -jnp.inf, 0, out), lse


def test_parts_of_the_keys_merge_by_lse(rng):
    """Some rows see only the first part, some only the second, and some neither."""
    mask = np.repeat(rng.random((90, 2)) < 0.7, [33, 67], axis=1)
    problem = Problem.draw(rng, "float32", 90, 100, mask=mask, causal=False)

    def in_parts(q, k, v, mask, **options):
        parts = slice(33), slice(33, None)
        return merge(
            *(jk.attention(q, k[:, s], v[:, s], mask=mask[:, s], **options) for s in parts)
        )

    problem.function = in_parts
    problem.check()


@pytest.mark.parametrize("dtype", ["float16", "int8", "int64"])
def test_any_nonzero_mask_is_visible(dtype, rng):
    q, k, v, _ = draw(rng, "float32", 2, 4, dim=8)
    nonzero = {"float16": [0.25, -np.inf], "int8": [-128, 2], "int64": [2**32, -1]}[dtype]
    attend = partial(jk.attention, q, k, v, causal=False)
    expected = attend(mask=np.array([False, True, True, False]))
    assert_same_bits(attend(mask=np.array([0, *nonzero, 0], dtype)), expected)


@pytest.mark.parametrize("planes", [(2, 1, 2), (3, 1), (1, 3, 2)], ids=str)
def test_batch_axes_of_a_mask_broadcast_separately(planes, rng):
    mask = rng.random((*planes, 1, 5, 7)) < 0.6
    Problem.draw(rng, "float32", 5, 7, batch=(2, 3, 2), dims=(8, 8), mask=mask).check()


def test_flax_linen_passes_its_padding_mask(rng):
    nn = pytest.importorskip("flax.linen")
    x, real = normal(rng, (2, 9, 16)), np.arange(9) >= np.array([[0], [4]])
    mask = nn.make_attention_mask(np.ones_like(real), real)
    theirs = nn.MultiHeadDotProductAttention(2)
    params = jax.jit(theirs.init)(jax.random.key(0), x)
    ours = jax.jit(theirs.clone(attention_fn=jk.attention).apply)(params, x, mask=mask)
    expected = jax.jit(theirs.apply)(params, x, mask=mask * np.tri(9))
    assert_rows_close(ours[real], f64(expected)[real], slack=2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_shared_mask_lets_the_batch_and_heads_split(kind, rng):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))
    arrays, mask = draw(rng, "float32", 6, 6, dim=8), rng.random((6, 6)) < 0.7
    sharded = jax.device_put(arrays, NamedSharding(mesh, P("x", None, "y")))
    with jax.set_mesh(mesh):
        compiled = compile_for(
            lambda mask, *arrays: both_passes(*arrays, mask=mask), mask, *sharded
        )
        results = compiled(mask, *sharded)
    assert kernels(compiled) and not collectives(compiled)
    expected = oracle(*arrays, mask=mask)
    assert_gradients_close(results, [expected[name] for name in ("out", *"qkv")])


def test_exact_segments_with_a_window_in_a_shard_map(rng):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    arrays, ids = draw(rng, "float32", 9, 9, dim=8), rng.integers(0, 2, (2, 9), np.int32)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def attend(q, k, v, ids):
        return jk.attention(q, k, v, segment_ids=ids, window=3, exact=True)

    expected = oracle(*arrays, segment_ids=ids, window=3)["out"]
    assert_rows_close(jax.jit(attend)(*arrays[:3], ids), expected, slack=2)


@only_on_a_gpu
def test_more_sequences_than_one_axis_of_a_grid_holds(rng):
    arrays = draw(rng, "bfloat16", 16, 16, heads=(1, 1), batch=7)
    repeated = jax.jit(lambda *xs: both_passes(*(jnp.tile(x, (10000, 1, 1, 1)) for x in xs)))
    expected = oracle(*arrays)
    for name, result in zip(("out", *"qkv"), repeated(*arrays), strict=True):
        copies = np.asarray(result).view(np.uint16).reshape(10000, -1)
        assert (copies == copies[0]).all()
        assert_gradients_close([result[-7:]], [expected[name]])


@pytest.mark.parametrize("tokens", [1, 32])
def test_scores_are_never_stored_in_16_bits(tokens, rng):
    q = np.full((tokens, 1, 128), 77, np.float16)
    v = normal(rng, (1, 1, 128), "float16").repeat(tokens, axis=0)
    assert_rows_close(jk.attention(q, q, v), f64(v), slack=2)


def test_a_lone_causal_query_sees_every_key():
    v = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
    np.testing.assert_allclose(jk.attention(np.zeros((1, 1, 1), np.float32), v, v), 2, rtol=1e-6)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys, rng):
    arrays = draw(rng, "float32", queries, keys)
    for result, like in zip(both_passes(*arrays), (arrays[0], *arrays[:3]), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)
    lse = jk.attention(*arrays[:3], return_lse=True)[1]
    np.testing.assert_array_equal(lse, np.full((2, queries, 4), -np.inf, "float32"), strict=True)


def test_nan_stays_in_its_sequence_and_kv_head(rng):
    q, k, v, out_grad = draw(rng, "bfloat16", 64, 64)
    k[0, 10, 1, 0] = v[0, 20, 1, 0] = np.nan
    for result in map(f64, both_passes(q, k, v, out_grad)):
        assert np.isnan(result[0, 20:, -1]).any()
        assert np.isfinite(result[1]).all() and np.isfinite(result[0, :, 0]).all()


@pytest.mark.parametrize("option", ["segment_ids", "mask"])
def test_both_passes_skip_tiles_with_no_visible_pair(option, rng):
    """A tile that was multiplied would pass on a NaN, even with probabilities of 0."""
    ids = np.repeat(rng.permutation(24).astype(np.int32), 32)
    hiding = {option: ids if option == "segment_ids" else ids[:, None] == ids}
    arrays = draw(rng, "bfloat16", 768, 768, heads=(1, 1), batch=1)
    for array in arrays:
        array[:, 0] = np.nan
    for result in both_passes(*arrays, causal=False, **hiding):
        # Each pass may spread it over a tile.
        assert np.isnan(f64(result[:, :32])).all() and np.isfinite(f64(result[:, 512:])).all()


def test_gradients_repeat(rng):
    arrays = draw(rng, "float32", 300, 300)
    assert_same_bits(both_passes(*arrays), both_passes(*arrays))


def test_large_unsigned_segment_ids_stay_distinct(rng):
    q, k, v, _ = draw(rng, "float32", 2, 2, heads=(2, 2))
    out = jk.attention(q, k, v, segment_ids=np.uint32([2**32 - 1, 2**32 - 2]))
    assert_rows_close(out, f64(v))


@pytest.mark.parametrize("x64", [False, True])
def test_64_bit_segment_ids_stay_distinct(x64, rng):
    q, ids = normal(rng, (4, 1, 8)), np.array([2**32, 2**33, 2**32, 0])
    with jax.enable_x64(x64):
        out = jk.attention(q, q, q, segment_ids=jnp.asarray(ids) if x64 else ids)
    assert_same_bits(out, jk.attention(q, q, q, segment_ids=np.int32([1, 2, 1, 0])))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("every_option", [False, True])
def test_memory_is_linear_in_the_length(every_option, dtype):
    length = 1 << 15
    x = jax.ShapeDtypeStruct((1, length, 1, 64), jnp.dtype(dtype))
    ids = jax.ShapeDtypeStruct((1, length), np.int32)

    def run(x, ids):
        more = {"segment_ids": ids, "mask": ids, "sinks": jnp.ones(1), "softcap": 30.0}
        return both_passes(x, x, x, x, **more if every_option else {})

    assert compile_for(run, x, ids).memory_analysis().temp_size_in_bytes < length**2 / 4


def test_64_bit_segment_ids_take_linear_memory():
    length = 1 << 15
    with jax.enable_x64():
        x = jax.ShapeDtypeStruct((1, length, 1, 64), np.float32)
        ids = jax.ShapeDtypeStruct((1, length), np.int64)
        compiled = compile_for(lambda x, ids: jk.attention(x, x, x, segment_ids=ids), x, ids)
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * length


def test_vmap_does_not_copy_a_mask_that_examples_share():
    length = 1 << 15
    x = jax.ShapeDtypeStruct((2, 2, length, 2, 8), np.float32)
    mask = jax.ShapeDtypeStruct((length, length), bool)
    run = jax.vmap(lambda x, mask: both_passes(x, x, x, x, mask=mask), (0, None))
    assert compile_for(run, x, mask).memory_analysis().temp_size_in_bytes < length**2 / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((4, 8), np.float32)}, ValueError, "q"),
        ({"q": np.zeros((2, 5, 3, 8), np.float32)}, ValueError, "KV heads"),
        ({"q": np.zeros((2, 5, 4, 6), np.float32)}, ValueError, "head size"),
        ({"q": np.zeros((3, 5, 4, 8), np.float32)}, ValueError, "batch"),
        ({"k": np.zeros((2, 5, 2, 8), np.float16)}, TypeError, "k"),
        ({"v": np.zeros((2, 6, 2, 8), np.float32)}, ValueError, "v"),
        ({"v": np.zeros((2, 5, 2, 0), np.float32)}, ValueError, "v"),
        ({"mask": np.ones((2, 5, 5))}, ValueError, r"mask.*\(2, 4, 5, 5\)"),
        ({"mask": np.ones((1, 2, 4, 5, 5))}, ValueError, "mask"),
        ({"sinks": np.zeros(2, np.float32)}, ValueError, "sinks"),
        ({"causal": False, "window": 3}, ValueError, "window"),
        ({"segment_ids": np.zeros((2, 4), np.int32)}, ValueError, "segment_ids"),
        ({"segment_ids": np.zeros((2, 5), np.float32)}, TypeError, "segment_ids"),
    ],
)
def test_bad_arguments(change, error, message, rng):
    q, k, v, _ = draw(rng, "float32", 5, 5, dim=8)
    with pytest.raises(error, match=f"attention.*{message}"):
        jk.attention(**({"q": q, "k": k, "v": v} | change))
