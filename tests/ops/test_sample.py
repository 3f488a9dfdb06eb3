import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxkernels as jk
from tests import emulator
from tests.support import both_implementations, compile_for, every_dtype, f64, kernels, normal

KEY = jax.random.key(0)
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.1},
]


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probabilities with which one row's tokens should be drawn."""
    logits = f64(logits)
    falling = np.sort(logits)[::-1]
    p = np.exp((logits - falling[0]) / temperature)
    if 0 < top_k < len(p):
        p[logits < falling[top_k - 1]] = 0
    if top_p < 1:
        running = np.cumsum(np.sort(p)[::-1])
        p[logits < falling[np.searchsorted(running, top_p * running[-1])]] = 0
    p[p < min_p] = 0
    return p / p.sum()


def assert_follows(counts, p):
    assert not counts[p == 0].any()
    assert scipy.stats.chisquare(counts[p > 0], p[p > 0] * counts.sum()).pvalue > 1e-4


@both_implementations
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_frequencies_follow_the_distribution(options, implementation, rng):
    draws = 500 if emulator.LANES else 50_000
    logits = normal(rng, 16) * 0.7
    logits[3], logits[5] = -np.inf, logits[9]
    ids = jk.sample(KEY, np.tile(logits, (draws, 1)), **options, implementation=implementation)
    assert_follows(np.bincount(ids, minlength=16), distribution(logits, **options))


@pytest.mark.parametrize("options", [{"top_p": 0.8}, {"top_k": 900, "min_p": 0.05}], ids=str)
def test_frequencies_in_a_wide_row(options, rng):
    draws, width = 200 if emulator.LANES else 4000, 5000
    logits = normal(rng, width)
    keys = jax.random.split(KEY, draws)
    counts = np.bincount(jk.sample(keys, np.tile(logits, (draws, 1)), **options), minlength=width)
    p = distribution(logits, **options)
    assert not counts[p == 0].any()
    for order in (np.arange(width), np.argsort(logits)):  # ten groups of equal probability
        groups = np.minimum(np.cumsum(p[order]) * 10, 9).astype(int)
        assert_follows(np.bincount(groups, counts[order]), np.bincount(groups, p[order]))


def assert_inverts_the_distribution(logits, implementation="native", **options):
    """Stricter than any count: each id must be the one at its row's uniform number."""
    ids = jk.sample(KEY, logits, **options, implementation=implementation)
    assert (ids.shape, ids.dtype) == (logits.shape[:1], jnp.int32)
    points = (f64(jax.random.bits(KEY, ids.shape, jnp.uint32)) + 0.5) / 2**32
    for i, (row, drawn, point) in enumerate(zip(logits, np.asarray(ids), points, strict=True)):
        own = {name: np.broadcast_to(value, ids.shape)[i] for name, value in options.items()}
        p, row = distribution(row, **own), f64(row)
        before = p[row > row[drawn]].sum() + p[:drawn][row[:drawn] == row[drawn]].sum()
        assert p[drawn] > 0 and before - 1e-6 <= point <= before + p[drawn] + 1e-6, (i, own)


def mixed_options(rng, rows, width):
    return {
        "temperature": rng.choice(np.float32([0.3, 1, 2.5]), rows),
        "top_k": rng.choice([0, 0, 2, 50, width // 3 + 2, width + 5], rows),
        "top_p": rng.choice(np.float32([1, 0.95, 0.51, 0]), rows),
        "min_p": rng.choice(np.float32([0, 0, 0.02, 1]), rows),
    }


@every_dtype
@pytest.mark.parametrize("width", [1, 7, 1000, 4096, 4100, 50257])
def test_each_row_has_its_own_options(width, dtype, rng):
    assert_inverts_the_distribution(
        normal(rng, (24, width), dtype), **mixed_options(rng, 24, width)
    )


def test_the_reference_makes_the_same_draws(rng):
    logits = normal(rng, (200, 300), "bfloat16")
    assert_inverts_the_distribution(logits, "reference", **mixed_options(rng, 200, 300))


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 40, "top_p": 0.9}], ids=str)
def test_one_row_of_a_real_vocabulary(options, rng):
    assert_inverts_the_distribution(normal(rng, (1, 151936)), **options)


@pytest.mark.parametrize("width", [600, 20000])
@pytest.mark.parametrize("kind", ["equal", "two values", "crowded", "masked", "peaked", "offset"])
def test_awkward_rows(kind, width, rng):
    """Most of these put nearly all tokens in one bin."""
    x = normal(rng, (16, width))
    logits = {
        "equal": np.where(x > 0, 0.0, -0.0),
        "two values": np.sign(x),
        "crowded": np.where(np.arange(width) == 5, -30, x * 1e-4),
        "masked": np.where(x > 2, x, np.where(x > 0, -1e30, -np.inf)),
        "peaked": x * 20,
        "offset": x - 1e5,
    }[kind]
    assert_inverts_the_distribution(logits.astype(np.float32), **mixed_options(rng, 16, width))


@both_implementations
@pytest.mark.parametrize("width", [12, 9000])
def test_greedy_rows_give_argmax(width, implementation, rng):
    logits = normal(rng, (40, width))
    logits[:, [4, 8, 11]] = 7
    for options in [{"temperature": 0}, {"top_k": 1}]:
        for given in (options, jax.tree.map(jnp.asarray, options)):
            assert np.all(jk.sample(KEY, logits, **given, implementation=implementation) == 4)

    logits = logits[:4]
    logits[0], logits[1], logits[2, 9], logits[3, [6, 9]] = np.nan, -np.inf, np.nan, np.inf
    ids = jk.sample(KEY, logits, top_p=0.9, implementation=implementation)
    np.testing.assert_array_equal(ids, [0, 0, 9, 6])


@both_implementations
@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("temperature", -1.0, 0.0),
        ("temperature", np.nan, 0.0),
        ("temperature", 1e-37, 0.0),
        ("temperature", np.inf, 1e30),
        ("top_k", -3, 0),
        ("top_p", 1.5, 1.0),
        ("top_p", -0.5, 0.0),
        ("top_p", np.nan, 1.0),
        ("min_p", 2.0, 1.0),
        ("min_p", -1.0, 0.0),
        ("min_p", np.nan, 0.0),
    ],
)
def test_traced_options_are_clamped(name, given, meant, implementation, rng):
    logits = normal(rng, (32, 20))
    logits[:, 3] = -np.inf
    traced = jax.jit(lambda v: jk.sample(KEY, logits, **{name: v}, implementation=implementation))
    np.testing.assert_array_equal(traced(given), traced(meant))
    assert not np.any(traced(given) == 3)


def test_a_row_with_its_own_key_ignores_the_rest_of_the_batch(rng):
    logits, keys = normal(rng, (2, 5, 20000)), jax.random.split(KEY, (2, 5))
    together = jk.sample(keys, logits, top_p=0.9)
    alone = [jk.sample(keys[1, i], logits[1, i], top_p=0.9) for i in range(5)]
    np.testing.assert_array_equal(together[1], alone)


def test_raw_keys_and_other_generators(rng):
    logits = normal(rng, (30, 20))
    np.testing.assert_array_equal(jk.sample(jax.random.PRNGKey(0), logits), jk.sample(KEY, logits))
    assert len(np.unique(jk.sample(jax.random.key(0, impl="rbg"), logits * 0))) > 8


def test_nothing_is_sorted(rng):
    compiled = compile_for(lambda x: jk.sample(KEY, x, top_k=5, top_p=0.9), normal(rng, (2, 99)))
    assert kernels(compiled) == {"sample": 1} and " sort(" not in compiled.as_text()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be at least 0"),
        ({"temperature": float("nan")}, ValueError, "temperature must be finite"),
        ({"temperature": np.ones(3)}, ValueError, r"temperature must broadcast to \(2,\)"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
        ({"top_k": 2.5}, TypeError, "top_k must be a Python integer"),
        ({"top_k": np.ones(2)}, TypeError, "top_k must be integers"),
        ({"top_p": 1.1}, ValueError, "top_p must be at most 1"),
        ({"top_p": None}, TypeError, "top_p must be a number or an array"),
        ({"min_p": 2}, ValueError, "min_p must be at most 1"),
        ({"key": 0}, TypeError, "key must come from jax.random.key"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, "key must be one key, or have shape"),
        ({"logits": np.zeros((2, 0), np.float32)}, ValueError, "logits must have 1 to"),
        ({"logits": np.zeros((2, 3), np.int32)}, TypeError, "logits must be float32"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"^sample: {message}"):
        jk.sample(**{"key": KEY, "logits": np.zeros((2, 5), np.float32), **arguments})
