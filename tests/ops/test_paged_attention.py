import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels.ops.attention.pieces import SHARES_PAGES
from tests import emulator
from tests.support.attention_oracle import (
    LAYOUTS,
    TOLERANCE,
    assert_attention_close,
    assert_rows_close,
    random_problem,
)

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8 = (jnp.float8_e4m3fn, jnp.float8_e4m3fnuz)

both = pytest.mark.parametrize("implementation", ["native", "reference"])
layouts = pytest.mark.parametrize("layout", LAYOUTS)
phases = pytest.mark.parametrize("queries", [None, (1, 20, 70)], ids=["decode", "mixed"])


def draw_problem(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    heads = pick((1, 1), (4, 4), (4, 2), (9, 3), (8, 1), (7, 1), (20, 1))
    lengths = [pick(0, 1, 16, *rng.integers(2, 400, 4)) for _ in range(rng.integers(1, 6))]
    queries = None
    if seed % 2:
        queries = [pick(0, 1, 1, 2, 4, n, n + 2, *rng.integers(2, 80, 2)) for n in lengths]
    options = {
        "window": int(pick(1, 7, 64, 150)),
        "softcap": pick(2.0, 30.0),
        "scale": pick(0.05, -0.1),
        "alibi_slopes": rng.uniform(0, 0.2, heads[0]).astype(np.float32),
        "sinks": rng.normal(1, 2, heads[0]).astype(np.float32),
    }
    layout = pick(*LAYOUTS)
    return random_problem(
        lengths,
        queries,
        heads=heads,
        dim=pick(64, 128, 128, 256, 16, 80, 192, 320, *(() if layout == "split" else (20, 37))),
        page_size=pick(1, 3, 8, 16, 16, 24, 32, 128),
        dtype=pick(jnp.bfloat16, *DTYPES),
        cache_dtype=pick(None, None, None, *FP8),
        layout=layout,
        padding=pick(0, 1, 9),
        seed=seed,
        **{name: value for name, value in options.items() if rng.random() < 0.3},
    )


@pytest.mark.parametrize("seed", range(80))
def test_random_batches_match_float64(seed):
    draw_problem(seed).check()


@pytest.mark.parametrize("seed", range(10))
def test_the_reference_matches_float64(seed):
    draw_problem(seed).check("reference")


@layouts
@phases
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(jnp.bfloat16, None), (jnp.float16, None), (jnp.bfloat16, jnp.float8_e4m3fn)],
)
def test_tuned_shapes(layout, queries, dim, dtype, cache_dtype):
    random_problem(
        (700, 20, 333), queries, dim=dim, dtype=dtype, cache_dtype=cache_dtype, layout=layout
    ).check()


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="only Hopper GPUs have two kernels")
@layouts
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_portable_prefill_kernel(layout, dim, dtype, monkeypatch):
    monkeypatch.setenv("JAXKERNELS_GPU_ISA", "portable")
    random_problem((700, 20, 333), (1, 20, 70), dim=dim, dtype=dtype, layout=layout).check()


def test_more_blocks_of_rows_than_a_gpu_runs_at_once():
    queries = [3, 17, 0, 40, 2] * 12
    random_problem([n * 7 for n in queries], queries, heads=(16, 8), window=200).check()


@phases
@pytest.mark.parametrize("dtype", DTYPES)
def test_scores_that_keep_rising(queries, dtype):
    slopes = np.float32([0.02, 0.1, 0.5, 3])
    random_problem((900, 40, 300), queries, dtype=dtype, alibi_slopes=slopes).check()


@phases
@pytest.mark.parametrize("scale", [0.0, 1e12])
def test_extreme_scales(queries, scale):
    problem = random_problem((200, 20, 70), queries, dtype=jnp.float16, scale=scale)
    problem.q, problem.k = np.sign(problem.q), np.sign(problem.k)  # so that products are exact
    out, _ = problem.run()
    milder = replace(problem, options={"scale": min(scale, 100.0)})  # the same hard maximum
    assert_rows_close(out, milder.oracle()[0], TOLERANCE["float16"])


@both
@layouts
def test_nan_in_unused_slots_has_no_effect(implementation, layout):
    problem = random_problem((1, 15, 17, 513), layout=layout)
    problem.v[~np.isnan(problem.v)] = 1
    out, _ = problem.run(implementation)
    assert_rows_close(out, np.ones(out.shape), TOLERANCE["bfloat16"])


@both
def test_an_empty_sequence_gives_zeros(implementation):
    out, lse = random_problem((0, 600), sinks=np.ones(4, np.float32)).run(implementation)
    assert not np.asarray(out[0]).any() and np.all(lse[0] == -np.inf)
    assert np.isfinite(lse[1]).all()


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (32, 1)])
@pytest.mark.parametrize("dim", [80, 96])
def test_each_head_reads_its_own_kv_head(heads, dim):
    problem = random_problem((50, 130), heads=heads, dim=dim)
    problem.v[:] = np.arange(heads[1])[:, None]
    out, _ = problem.run()
    want = (np.arange(heads[0]) // (heads[0] // heads[1]))[:, None]
    assert_rows_close(out, np.broadcast_to(want, out.shape), TOLERANCE["bfloat16"])


def test_every_split_of_a_long_context_counts():
    problem = random_problem((65536 + 512,), heads=(2, 1), dtype=jnp.float16)
    problem.q[:] = problem.v[:] = 0
    problem.v[problem.slot(0, np.arange(65536, 65536 + 512))] = 1
    out, _ = problem.run()
    assert_rows_close(out, np.full(out.shape, 1 / 129), TOLERANCE["float16"])


@pytest.mark.parametrize("queries", [None, [1] * 40 + [3] * 31], ids=["decode", "mixed"])
def test_one_long_sequence_among_many_short_ones(queries):
    lengths = [30] * 35 + [5000] + [0, 200] * 17 + [70]
    random_problem(lengths, queries, sinks=np.arange(4, dtype=np.float32)).check()


# Up to 8 of these queries go with decode, and more with prefill. Both cut a long context.
few_queries = pytest.mark.parametrize(
    "queries", [(3,), (8, 2, 1), (9, 5, 40), (70, 0, 3)], ids=lambda queries: str(queries)
)


@few_queries
@pytest.mark.parametrize("window", [None, 2500])
@pytest.mark.parametrize("cache_dtype", [None, FP8[0]])
def test_a_few_queries_on_a_long_context(queries, window, cache_dtype):
    lengths, sinks = (4098, 1, 2051)[: len(queries)], np.arange(4, dtype=np.float32)
    random_problem(lengths, queries, window=window, sinks=sinks, cache_dtype=cache_dtype).check()


@few_queries
def test_nan_in_the_last_value_of_a_long_context_reaches_only_the_last_query(queries):
    problem = random_problem((2300, 40, 70)[: len(queries)], queries)
    problem.v[(*problem.slot(0, 2299), 1, 3)] = np.nan
    assert np.isnan(problem.oracle()[0]).sum() == 2
    problem.check()


@both
@pytest.mark.parametrize("cache_dtype", FP8)
def test_fp8_scales_apply_to_scores_and_values(implementation, cache_dtype):
    problem = random_problem((2,), heads=(1, 1), dtype=jnp.float32, cache_dtype=cache_dtype)
    problem.options["scale"] = 1.0
    problem.scales = {"k_scale": np.float32(0.25), "v_scale": np.float32(0.5)}
    problem.q[:] = np.eye(64)[0]
    problem.k[problem.slot(0, 0)] = problem.v[problem.slot(0, 0)] = 0
    problem.k[problem.slot(0, 1)], problem.v[problem.slot(0, 1)] = 4, 2
    np.testing.assert_allclose(problem.run(implementation)[0], 0.7310586, rtol=1e-5)


@layouts
@pytest.mark.parametrize("cache_dtype", FP8)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_every_fp8_value_is_read_exactly(layout, cache_dtype, dtype):
    problem = random_problem(
        (1,), heads=(1, 1), dim=256, dtype=dtype, cache_dtype=cache_dtype, layout=layout
    )
    values = np.arange(256, dtype=np.uint8).view(cache_dtype)
    problem.v[problem.slot(0, 0)] = values
    problem.scales = {}
    out, _ = problem.run()
    np.testing.assert_array_equal(np.asarray(out, np.float32)[0, 0], values.astype(np.float32))


@phases
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_bfloat16_queries_keep_their_range_with_an_fp8_cache(queries, size):
    problem = random_problem((90, 20, 70), queries, cache_dtype=FP8[0], scale=0.1 / size)
    problem.q = (problem.q.astype(np.float32) * size).astype(jnp.bfloat16)
    problem.check()


@both
@phases
@pytest.mark.parametrize("page", [-1, 10**6])
@pytest.mark.parametrize("cache_dtype", [None, *FP8])
def test_a_bad_page_gives_nan_to_the_queries_that_see_it(
    implementation, queries, page, cache_dtype
):
    problem = random_problem((600, 40, 100), queries, cache_dtype=cache_dtype, window=500)
    problem.tables[0, 20] = problem.tables[2, 4] = page
    out, lse = problem.oracle()
    assert np.isnan(lse[0]).all() and np.isnan(lse[-1]).all() and np.isfinite(lse[1]).all()
    assert_attention_close(problem.run(implementation), (out, lse))


@both
@phases
def test_a_bad_length_gives_nan_to_its_own_sequence(implementation, queries):
    problem = random_problem((40, 40, 100), queries)
    problem.lengths[[0, 2]] = -1, problem.tables.shape[1] * 16 + 1
    problem.check(implementation)


@both
@layouts
@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("stored", ["k", "v"])
def test_nan_in_a_live_key_reaches_only_the_queries_that_see_it(
    implementation, layout, window, stored
):
    problem = random_problem((100, 30), (80, 1), layout=layout, window=window)
    getattr(problem, stored)[(*problem.slot(0, 50), 1, 3)] = np.nan
    out, _ = problem.oracle()
    assert np.isnan(out[30, 2:, 3]).all() and np.isfinite(out[:30]).all()
    problem.check(implementation)


@phases
def test_nan_in_a_query_stays_in_its_row(queries):
    problem = random_problem((900, 40, 100), queries)
    problem.q[0, 1, 5] = problem.q[2, 2, 0] = np.nan
    problem.check()


@both
@pytest.mark.parametrize("starts", [(1, 5, 9), (0, 7, 3), (0, -4, 9), (0, 5, 2**31 - 1)])
def test_malformed_query_starts_give_nan(implementation, starts):
    problem = random_problem((40, 40), (5, 4))
    problem.starts = np.asarray(starts, np.int32)
    out, lse = problem.run(implementation)
    assert np.isnan(np.asarray(out, np.float32)).all() and np.isnan(lse).all()


@both
def test_int64_indices_do_not_wrap(implementation):
    problem = random_problem((40, 40, 40))
    problem.tables, problem.lengths = (
        x.astype(np.int64) for x in (problem.tables, problem.lengths)
    )
    problem.tables[0, 1] += 2**32
    problem.lengths[1] += 2**32
    with jax.enable_x64():
        problem.check(implementation)


@phases
def test_the_same_call_gives_the_same_bits(queries):
    problem = random_problem((3000, 40, 100), queries)
    for first, second in zip(problem.run(), problem.run(), strict=True):
        assert np.asarray(first).tobytes() == np.asarray(second).tobytes()


def test_lengths_may_change_inside_a_loop():
    problem = random_problem((300, 90))

    @jax.jit
    def run(cache, lengths):
        return jax.lax.map(
            lambda n: jk.paged_attention(problem.q, cache, problem.tables, n), lengths
        )

    steps = np.array([[300, 1], [0, 90], [129, 64]], np.int32)
    for out, lengths in zip(run(problem.cache(), steps), steps, strict=True):
        problem.lengths = lengths
        assert_rows_close(out, problem.oracle()[0], TOLERANCE["bfloat16"])


@both
def test_empty_batches_and_tables(implementation):
    cache = jk.KVCache.zeros(2, 16, 2, 64)

    def run(rows, sequences, width, **options):
        q = jnp.ones((rows, 4, 64), jnp.bfloat16)
        tables, lengths = np.zeros((sequences, width), np.int32), np.zeros(sequences, np.int32)
        return jk.paged_attention(
            q, cache, tables, lengths, implementation=implementation, **options
        )

    assert run(0, 0, 3).shape == (0, 4, 64)
    for out in (run(2, 2, 0), run(2, 0, 3, query_starts=np.zeros(1, np.int32))):
        np.testing.assert_array_equal(np.asarray(out, np.float32), np.zeros((2, 4, 64)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((2, 3, 64), jnp.bfloat16)}, ValueError, "heads"),
        ({"q": np.zeros((2, 4, 32), jnp.bfloat16)}, ValueError, "q"),
        ({"q": np.zeros((3, 4, 64), jnp.bfloat16)}, ValueError, "query_starts"),
        ({"q": np.zeros((2, 4, 64), np.float32)}, TypeError, "cache"),
        ({"cache": np.zeros(3)}, TypeError, "KVCache"),
        ({"block_tables": np.zeros((2, 3), np.float32)}, TypeError, "block_tables"),
        ({"block_tables": np.zeros(2, np.int32)}, ValueError, "block_tables"),
        ({"context_lens": np.zeros(3, np.int32)}, ValueError, "context_lens"),
        ({"query_starts": np.zeros(2, np.int32)}, ValueError, "query_starts"),
        ({"sinks": np.zeros(2, np.float32)}, ValueError, "sinks"),
        ({"alibi_slopes": np.zeros((4, 1), np.float32)}, ValueError, "alibi_slopes"),
        ({"window": 0}, ValueError, "window"),
        ({"softcap": -1.0}, ValueError, "softcap"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {
        "q": np.zeros((2, 4, 64), jnp.bfloat16),
        "cache": jk.KVCache.zeros(2, 16, 2, 64),
        "block_tables": np.zeros((2, 3), np.int32),
        "context_lens": np.zeros(2, np.int32),
    }
    with pytest.raises(error, match=f"paged_attention.*{message}"):
        jk.paged_attention(**(arguments | change))


@pytest.mark.large
@pytest.mark.parametrize("queries", [None, (3,), (5,)], ids=["decode", "few", "prefill"])
def test_a_million_tokens(queries):
    problem = random_problem((1 << 20,), queries, heads=(4, 1), scale=0.4)
    problem.check()


@pytest.mark.large
@layouts
@pytest.mark.parametrize("queries", [None, (9,)], ids=["decode", "prefill"])
def test_a_page_past_element_two_to_the_31(layout, queries):
    problem = random_problem((16,), queries, dim=128, layout=layout)
    pages = 2**31 // (16 * 2 * 128) + 8
    live = problem.tables[0, 0]
    k, v = problem.k[live], problem.v[live]

    @jax.jit
    def run():
        cache = jk.KVCache.zeros(pages, 16, 2, 128, layout=layout)
        cache = jk.write_kv(cache, k, v, (pages - 1) * 16 + np.arange(16))
        tables = np.array([[pages - 1]], np.int32)
        return jk.paged_attention(
            problem.q, cache, tables, problem.lengths, query_starts=problem.starts, return_lse=True
        )

    assert_attention_close(run(), problem.oracle())


@pytest.mark.parametrize("window", [None, 200])
def test_decode_that_looks_for_shared_pages_plans_once_for_all_layers(window):
    """Two runs of sequences start alike, and one of them parts within a piece."""
    problem = random_problem([300, 270, 257, 1, 0, 140, 290, 128])
    problem.tables[1:3, :16] = problem.tables[0, :16]
    problem.tables[6, :7] = problem.tables[5, :7]
    problem.options["window"] = window

    @jax.jit
    @jk.fuse
    def two_layers(q, *batch):
        first = jk.paged_attention(q, *batch, return_lse=True, window=window)
        return first, jk.paged_attention(first[0], *batch, window=window)

    arguments = problem.q, problem.cache(), problem.tables, problem.lengths
    with SHARES_PAGES(True):
        program = two_layers.lower(*arguments).compile()
    plans = re.findall(r'custom_call_target="\w*plan_pieces', program.as_text())
    assert len(plans) == bool(emulator.LANES or jax.default_backend() == "gpu")
    assert_attention_close(program(*arguments)[0], problem.oracle())
