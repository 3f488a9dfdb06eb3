"""With `exact=True`, a token's result does not depend on the other tokens of the call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests import emulator
from tests.support import SEEDS, assert_rows_close, assert_same_bits, every_dtype, f64, normal
from tests.support import attention_oracle as paged_oracle
from tests.support.dense_attention import Problem, only_on_a_gpu
from tests.support.quantized import random_fp8, random_weight

IS_GPU = jax.default_backend() == "gpu"
# Each is on another side of some kernel's threshold.
COUNTS = (1, 3, 17, 40, 130, 300, 2100) if IS_GPU else (1, 3, 40, 260)


def assert_alike_in_any_batch(function, *by_token):
    """Returns the result for the largest batch, whose last tokens the others are."""
    whole = jax.tree.map(np.asarray, function(*by_token))
    for count in (count for count in COUNTS if count < len(by_token[0])):
        part = function(*(array[-count:] for array in by_token))
        assert_same_bits(part, jax.tree.map(lambda array, n=count: array[-n:], whole))
    return whole


def weight_of(rng, kind, shape):
    if kind == "FP8":
        return random_fp8(rng, shape)
    if kind in jk.QuantizedTensor.QTYPES:
        return random_weight(rng, kind, shape)
    weight = (normal(rng, shape) * shape[-1] ** -0.5).astype(jnp.dtype(kind))
    return weight, f64(weight)


KINDS = [
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("float32", "float32"),
    ("bfloat16", "float32"),
    ("bfloat16", "Q4_K"),
    ("float32", "Q8_0"),
    ("bfloat16", "FP8"),
]
WIDTH = 2048 if IS_GPU else 256


@pytest.mark.parametrize(("dtype", "kind"), KINDS)
def test_linear_in_any_batch_fused_or_not(rng, dtype, kind):
    (weight, values), bias = weight_of(rng, kind, (WIDTH // 4 + 16, WIDTH)), None
    x, norm = normal(rng, (COUNTS[-1], WIDTH), dtype), normal(rng, WIDTH, dtype)
    residual, bias = normal(rng, (len(x), len(values)), dtype), normal(rng, len(values))
    linear = partial(jk.linear, exact=True)

    @jax.jit
    def run(x, residual):
        halves = linear(jk.rms_norm(x, norm), weight, bias)
        apart = halves + residual, jk.swiglu(linear(x, weight)), jk.geglu(halves)
        fused = (
            linear(x, weight, bias, norm=norm, residual=residual),
            linear(x, weight, activation="swiglu"),
            linear(x, weight, bias, norm=norm, activation="geglu"),
        )
        return linear(x, weight, allow_int8=False, out_dtype="float32"), apart, fused

    plain, apart, fused = assert_alike_in_any_batch(run, x, residual)
    assert_same_bits(fused, apart)
    assert_rows_close(plain.astype("bfloat16"), f64(x) @ values.T)


@pytest.mark.parametrize("shape", [(WIDTH, 8), (8, WIDTH), (12, 70)])
def test_transposed_linear_as_adapters_use_it(rng, shape):
    weight = normal(rng, shape)
    x, residual = (normal(rng, (COUNTS[-1], size), "bfloat16") for size in shape)
    linear = partial(jk.linear, weight=weight, transposed=True, exact=True)
    y = assert_alike_in_any_batch(lambda x, added: linear(x, residual=added), x, residual)
    assert_rows_close(y, f64(x) @ f64(weight) + f64(residual), slack=2)


@pytest.mark.parametrize("width", [24, 100, 576, 1024, 5120, 16392])
def test_the_norms_always_agree_in_any_batch(rng, width):
    x, residual = normal(rng, (2, 300 if IS_GPU else 40, width))

    @jax.jit
    def run(x, residual):
        y, total = jk.add_rms_norm(x, residual, None)
        return y, jk.rms_norm(total, None)

    assert_same_bits(*assert_alike_in_any_batch(run, x, residual))


def test_rope_and_route_always_agree_in_any_batch(rng):
    count, table = COUNTS[-1], jk.rope_table(128, 64)
    options = {"num_heads": 4, "qk_norm": tuple(normal(rng, (2, 128)))}

    @jax.jit
    def run(qkv, positions, logits):
        q, k, _ = jk.rope_qkv(qkv, positions, table, num_kv_heads=2, **options)
        cache, slots = jk.KVCache.zeros(len(q), 1, 2, 128, q.dtype), jnp.arange(len(q))
        cached_q, cache = jk.rope_qkv_to_cache(qkv, positions, table, cache, slots, **options)
        return (q, k), (cached_q, cache.k[:, :, 0].swapaxes(0, 1)), jk.route(logits, 4)

    inputs = normal(rng, (count, 1024)), rng.integers(64, size=count), normal(rng, (count, 40))
    assert_same_bits(*assert_alike_in_any_batch(run, *inputs)[:2])


@pytest.mark.parametrize(("dtype", "kind"), [KINDS[0], KINDS[2], KINDS[4]])
def test_experts_in_any_batch(rng, dtype, kind):
    def stack(*shape):
        if kind in jk.QuantizedTensor.QTYPES:
            flat = weight_of(rng, kind, (4 * shape[0], shape[1]))[0]
            return jk.QuantizedTensor.from_ggml(flat.to_ggml(), kind, (4, *shape))
        return weight_of(rng, kind, (4, *shape))[0]

    stacks, count = (stack(512, WIDTH), stack(WIDTH, 256)), 40 if emulator.LANES else COUNTS[-1]
    x, routing = normal(rng, (count, WIDTH), dtype), jk.route(normal(rng, (count, 4)), 2)[::-1]

    def run(x, ids, weights, **options):
        return jk.experts(x, *stacks, ids, weights, residual=x, allow_int8=False, **options)

    y = assert_alike_in_any_batch(partial(run, exact=True), x, *routing)
    assert_rows_close(y, f64(run(x, *routing, implementation="reference")), slack=4)


@pytest.mark.parametrize(("dtype", "kind"), [KINDS[0], KINDS[2], KINDS[4]])
def test_logprobs_in_any_batch(rng, dtype, kind):
    weight, _ = weight_of(rng, kind, (WIDTH + 11, 256))
    x, targets = normal(rng, (COUNTS[-1], 256), dtype), rng.integers(WIDTH + 11, size=COUNTS[-1])
    options = {"softcap": 9.0, "temperature": 0.7, "return_entropy": True}
    run = partial(jk.linear_logprobs, weight=weight, **options)
    found = assert_alike_in_any_batch(lambda x, ids: run(x, targets=ids, exact=True), x, targets)
    np.testing.assert_allclose(
        found, run(x, targets=targets, implementation="reference"), atol=0.05
    )


def paged(rng, k, v, page_size, layout="heads_first"):
    """A cache of one sequence on shuffled pages, and its table."""
    order = rng.permutation(-(-len(k) // page_size))

    def pages(rows):
        padded = np.pad(rows, [(0, -len(rows) % page_size), (0, 0), (0, 0)])
        return padded.reshape(-1, page_size, *rows.shape[1:])[np.argsort(order)]

    return jk.KVCache(*paged_oracle.to_layout(pages(k), pages(v), layout), layout=layout), order


def check_every_way_to_attend(rng, dtype, length, heads, dim, **options):
    q, k, v = (3 * normal(rng, (length, count, dim)) for count in (*heads, heads[1]))
    q, k, v = (x.astype(jnp.dtype(dtype)) for x in (q, k, v))
    options |= {"exact": True, "return_lse": True}
    alone = jax.tree.map(np.asarray, jk.attention(q, k, v, **options))

    def check(found, rows):
        assert_same_bits(found, [array[rows] for array in alone])

    check(jk.attention(q[-5:], k, v, **options), slice(-5, None))
    lead = int(rng.integers(1, 70))
    ids = np.repeat([3, -1, 3], [lead, length, 9])
    packed = (np.concatenate([x[-lead:], x, x[:9]]) for x in (q, k, v))
    found = jk.attention(*packed, segment_ids=ids, **options)
    check([array[lead:-9] for array in found], slice(None))

    # Each row reads the same pages, so neighbours share the pieces that they both see whole.
    rows = np.append(np.sort(rng.integers(length, size=37)), [0, length - 1])
    cache, table = paged(rng, k, v, 16)
    check(jk.paged_attention(q[rows], cache, np.tile(table, (39, 1)), rows + 1, **options), rows)

    layouts = ["tokens_first", *["split"] * (dim % 8 == 0)]
    cache, table = paged(rng, k, v, int(rng.choice([5, 8, 32])), str(rng.choice(layouts)))
    counts = np.array([1, 0, 2, int(rng.integers(20, 70))])
    ends = rng.integers(counts, length + 1)
    rows = np.concatenate([np.arange(end - n, end) for n, end in zip(counts, ends, strict=True)])
    starts, tables = np.append(0, counts.cumsum()), np.tile(table, (4, 1))
    check(jk.paged_attention(q[rows], cache, tables, ends, query_starts=starts, **options), rows)


@pytest.mark.parametrize("seed", SEEDS)
@every_dtype
def test_dense_packed_chunked_and_decoded_attention_agree(dtype, seed):
    rng = np.random.default_rng([seed, len(dtype)])
    heads = [(4, 2), (3, 1), (18, 1), (2, 2)][rng.integers(4)]
    options = {
        "window": [None, None, 40, 150][rng.integers(4)],
        "softcap": [None, 20.0][rng.integers(2)],
        "sinks": [None, normal(rng, heads[0])][rng.integers(2)],
    }
    length = int(rng.integers(260, 1500 if IS_GPU else 300))
    check_every_way_to_attend(rng, dtype, length, heads, int(rng.choice([36, 64, 128])), **options)


@only_on_a_gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "window": 5000, "sinks": np.ones(4)}])
def test_attention_where_pieces_have_grown(rng, dim, options):
    check_every_way_to_attend(rng, "bfloat16", 9000, (4, 2), dim, **options)


def test_a_long_context_with_slopes_decodes_as_it_prefills():
    problem = paged_oracle.random_problem([4500], [40], heads=(2, 1), alibi_slopes=np.ones(2) / 900)
    options = {"return_lse": True, "exact": True, **problem.options}
    attend = partial(jk.paged_attention, **options)
    whole = attend(
        problem.q, problem.cache(), problem.tables, problem.lengths, query_starts=problem.starts
    )
    paged_oracle.assert_attention_close(whole, problem.oracle())
    last = attend(problem.q[-1:], problem.cache(), problem.tables, problem.lengths)
    assert_same_bits(last, [array[-1:] for array in whole])


@pytest.mark.parametrize("window", [None, 1, 9])
def test_segments_in_any_order_have_the_usual_results_and_gradients(rng, window):
    ids = np.repeat(rng.integers(3, size=(2, 90)), 2, 1)[:, 1:]
    options = {"segment_ids": ids, "window": window, "sinks": normal(rng, 2)}
    problem = Problem.draw(rng, "bfloat16", 179, 179, batch=(2,), dims=(24, 16), **options)
    problem.function = partial(jk.attention, exact=True)
    problem.check()


def test_what_it_cannot_cover_is_refused_by_name():
    x, q, ids = np.ones((2, 8), np.float32), np.ones((1, 2, 8), np.float32), np.int32([[0]])
    fp8, latent = jk.KVCache.zeros(1, 4, 2, 8, "float8_e4m3fn"), jk.LatentCache(q, value_dim=4)
    stacks = np.ones((1, 4, 8), np.float32), np.ones((1, 8, 2), np.float32)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "x")))
    for cause, call in [
        ("the references", partial(jk.linear, x, x, implementation="reference")),
        ("tensor parallelism", partial(jk.linear, split, split)),
        (
            "tensor parallelism",
            partial(jk.linear_logprobs, x, split.T[:, :1] * x[0], ids[0, [0, 0]]),
        ),
        ("tensor parallelism", partial(jk.experts, x[:1], *stacks, ids, x[:1, :1], shards=2)),
        ("a mask", partial(jk.attention, q, q, q, mask=True)),
        ("a mask or causal=False", partial(jk.attention, q, q, q, causal=False)),
        ("heads larger than 256", partial(jk.attention, q, q, np.tile(q, 33))),
        ("FP8 caches", partial(jk.paged_attention, q, fp8, ids, ids[0])),
        ("latent attention", partial(jk.paged_attention, q, latent, ids, ids[0])),
    ]:
        with pytest.raises(ValueError, match=f"exact=True does not cover {cause}"):
            call(exact=True)
    with jax.enable_x64(), pytest.raises(ValueError, match="does not cover float64"):
        jk.linear(f64(x), x, exact=True)
