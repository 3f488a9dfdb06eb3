"""`causal_conv1d` and `gated_delta_rule`, and their forms on a pool, against float64."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from tests.support import (
    SEEDS,
    TOLERANCE,
    assert_rows_close,
    assert_same_bits,
    both_implementations,
    compile_for,
    every_dtype,
    f64,
    kernels,
    normal,
)
from tests.support import recurrent_oracle as oracle


def assert_near(actual, expected, dtype, slack, least=0.0):
    """Over the whole array, since a row of a gradient may be a sum that cancels."""
    assert actual.shape == expected.shape
    error, size = np.linalg.norm(f64(actual) - expected), np.linalg.norm(expected)
    assert error <= slack * TOLERANCE[dtype] * max(size, least), f"off by {error / size:.3g}"


def segment_ids(rng, tokens):
    """With a boundary at the edge of a chunk, a segment of one token, and an id that returns."""
    edges = np.isin(np.arange(tokens), [64, 65, *rng.integers(1, tokens + 1, 2)])
    return (np.cumsum(edges) % 2).astype(np.int32)


def delta_inputs(rng, tokens, dtype, heads=(1, 2), dims=(128, 32), normalizes=True):
    """Heads forget at very different rates, as a real model's do."""
    q, k = normal(rng, (2, tokens, heads[0], dims[0])) * (
        1 if normalizes else 0.7 * dims[0] ** -0.5
    )
    g = -rng.random((tokens, heads[1]), np.float32) * np.float32(np.geomspace(0.01, 2, heads[1]))
    v, beta = normal(rng, (tokens, heads[1], dims[1]), dtype), rng.random(g.shape, np.float32)
    return q.astype(v.dtype), k.astype(v.dtype), v, g, beta


@partial(jax.jit, static_argnames=("normalize_qk", "implementation"))
def delta_and_gradients(inputs, state, cotangents, **options):
    def run(inputs, state):
        return jk.gated_delta_rule(*inputs, initial_state=state, return_state=True, **options)

    results, pull_back = jax.vjp(run, inputs, state)
    gradients, state_grad = pull_back(cotangents)
    return results, (*gradients, state_grad)


def check_delta_rule(rng, inputs, normalizes=True, ids=None, implementation="native", slack=2):
    v, dtype = inputs[2], inputs[2].dtype.name
    state, state_grad = normal(rng, (2, v.shape[1], inputs[0].shape[-1], v.shape[2])) / 8
    cotangents = normal(rng, v.shape, dtype), state_grad
    options = dict(normalize_qk=normalizes, segment_ids=ids, implementation=implementation)
    ours = delta_and_gradients(inputs, state, cotangents, **options)
    (out, last), gradients = oracle.delta_rule(inputs, normalizes, ids, state, cotangents)
    # A head's result can be one product of q and k, which may cancel.
    assert_rows_close(
        ours[0][0].reshape(len(v), -1), out.reshape(len(v), -1), dtype, slack=2 * slack
    )
    assert_near(ours[0][0], out, dtype, slack)
    assert_near(ours[0][1], last, dtype, slack)
    for actual, expected in zip(ours[1], gradients, strict=True):
        assert_near(actual, expected, dtype, 3 * slack, least=0.1)
    assert_same_bits(delta_and_gradients(inputs, state, cotangents, **options), ours)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 63, 65, 200])
def test_the_delta_rule_and_its_gradients(tokens, dtype, rng):
    inputs = delta_inputs(rng, tokens, dtype)
    check_delta_rule(rng, inputs, ids=segment_ids(rng, tokens) if tokens == 200 else None)


@every_dtype
def test_normalising_a_query_and_key_of_zero(dtype, rng):
    q, k, v, g, beta = delta_inputs(rng, 63, dtype)
    q[20] = k[20] = 0
    check_delta_rule(rng, (q, k, v, g, beta))


@both_implementations
@pytest.mark.parametrize("seed", SEEDS)
def test_the_delta_rule_at_any_size(seed, implementation):
    rng = np.random.default_rng(seed)
    tokens, normalizes, key_heads = rng.integers(2, 150), bool(seed % 2), rng.integers(1, 3)
    sizes = {"heads": (key_heads, key_heads * rng.integers(1, 4))}
    sizes["dims"] = rng.choice([16, 37, 64, 96, 128]), rng.choice([24, 51, 128, 144])
    inputs = delta_inputs(rng, tokens, [*TOLERANCE][seed % 3], **sizes, normalizes=normalizes)
    check_delta_rule(rng, inputs, normalizes, segment_ids(rng, tokens), implementation)


@every_dtype
def test_a_state_that_is_forgotten_at_once(dtype, rng):
    """Beside tokens that forget next to nothing, whose decays must keep their precision."""
    q, k, v, g, beta = delta_inputs(rng, 65, dtype)
    for where in (True, np.arange(65)[:, None] % 64 < 40):
        check_delta_rule(rng, (q, k, v, np.where(where, np.float32(-50), g), beta))
    check_delta_rule(rng, (q, k, v, np.where(g < -1, np.float32(-np.inf), g), beta))


@every_dtype
def test_one_key_that_is_overwritten_200_times(dtype, rng):
    q, k, v, g, beta = delta_inputs(rng, 200, dtype)
    k = np.broadcast_to(k[0], k.shape)
    q = (f64(q) + 4 * f64(k)).astype(q.dtype)
    ids = np.zeros(200, np.int32)
    # A chunk's result is a sum of 64 rounded differences, each as large as itself.
    check_delta_rule(rng, (q, k, v, g * 0, beta * 0 + 1), ids=ids, slack=5)


@both_implementations
@every_dtype
@pytest.mark.parametrize(("channels", "taps", "has_silu"), [(264, 4, True), (37, 7, False)])
def test_the_convolution_and_its_gradients(channels, taps, has_silu, dtype, implementation, rng):
    x, y_grad = normal(rng, (2, 2, 150, channels), dtype)
    weight, bias = normal(rng, (channels, taps)), normal(rng, channels)
    ids = np.stack([segment_ids(rng, 150), np.zeros(150, np.int32)])
    options = dict(activation="silu" if has_silu else None, implementation=implementation)

    @jax.jit
    def run(*args):
        y, pull_back = jax.vjp(partial(jk.causal_conv1d, segment_ids=ids, **options), *args)
        return y, *pull_back(y_grad)

    y, x_grad, weight_grad, bias_grad = results = run(x, weight, bias)
    assert_same_bits(run(x, weight, bias), results)
    rows = [(row, weight, bias, has_silu, own) for row, own in zip(x, ids, strict=True)]
    assert_rows_close(y, np.stack([oracle.convolution(*row) for row in rows]), dtype)
    grads = [oracle.convolution(*row, own) for row, own in zip(rows, y_grad, strict=True)]
    assert_rows_close(x_grad, np.stack([own[0] for own in grads]), dtype)
    assert_near(weight_grad, sum(own[1] for own in grads), "float32", 1)
    assert_near(bias_grad, sum(own[2] for own in grads), "float32", 1)


@partial(jax.jit, static_argnames="implementation")
def both_steps(x, weight, inputs, pools, *batch, **options):
    y, taps = jk.causal_conv1d_step(x, weight, pools[0], *batch, activation="silu", **options)
    out, states = jk.gated_delta_rule_step(*inputs, pools[1], *batch, normalize_qk=True, **options)
    return (y, out), (taps, states)


@both_implementations
@pytest.mark.parametrize("seed", SEEDS)
def test_however_sequences_are_cut_into_calls(seed, implementation):
    """In slots that hold NaN, with decode steps, idle sequences and padding among the chunks."""
    rng, dtype, size = np.random.default_rng(seed), [*TOLERANCE][seed % 3], 100
    lengths, slots, weight = np.int32([150, 9, 70]), np.int32([3, 0, 2]), normal(rng, (40, 4))
    data = [
        (normal(rng, (n, 40), dtype), *delta_inputs(rng, n, dtype, dims=(64, 24))) for n in lengths
    ]
    pools = jnp.full((5, 3, 40), np.nan, dtype), jnp.full((5, 2, 64, 24), np.nan, "float32")
    done, results = np.zeros(3, np.int32), [[], [], []]
    while (done < lengths).any():
        decodes = rng.random() < 0.4
        counts = np.minimum(1 if decodes else rng.choice([0, 1, 2, 15, 33], 3), lengths - done)
        counts[0] = (
            counts[0]
            if decodes
            else min(rng.choice([counts[0], size - counts[1:].sum()]), lengths[0] - done[0])
        )
        places = np.arange(3) if decodes else np.cumsum(counts) - counts
        arrays = [np.full((3 if decodes else size, *a.shape[1:]), np.nan, a.dtype) for a in data[0]]
        for s, (i, array) in itertools.product(range(3), enumerate(arrays)):
            array[places[s] :][: counts[s]] = data[s][i][done[s] :][: counts[s]]
        done = done + np.int32(counts)
        starts = None if decodes else np.append(0, np.cumsum(counts)).astype(np.int32)
        batch = slots, np.where(counts > 0, done, 0)
        options = {"query_starts": starts, "implementation": implementation}
        new, pools = both_steps(arrays[0], weight, arrays[1:], pools, *batch, **options)
        new, is_padding = jax.device_get(new), np.isnan(f64(arrays[0][:, 0]))
        assert not any(np.any(result[is_padding]) for result in new)
        for s in range(3):
            results[s].append([result[places[s] :][: counts[s]] for result in new])

    for (x, *inputs), own, slot in zip(data, results, slots, strict=True):
        y, out = map(np.concatenate, zip(*own, strict=True))
        expected, state = oracle.delta_rule(inputs, True)
        assert_rows_close(y, oracle.convolution(x, weight, None, True), dtype)
        assert_near(out, expected, dtype, 2)
        assert_near(pools[1][slot], state, dtype, 2)
        assert_same_bits(pools[0][slot], x[-3:])
    assert all(np.isnan(f64(pool)[[1, 4]]).all() for pool in pools)


@both_implementations
@pytest.mark.parametrize(
    ("slots", "lengths", "starts", "spoilt"),
    [
        ([0, 3], [5, 9], [0, 2, 5], [2, 3, 4]),
        ([-1, 1], [5, 9], [0, 1, 5], [0]),
        ([0, 1], [5, 2], [0, 2, 5], [2, 3, 4]),
        ([0, 1], [-1, 9], [0, 2, 5], [0, 1]),
        ([0, 1], [5, 9], [1, 2, 5], range(6)),
        ([0, 1], [5, 9], [0, 4, 3], range(6)),
        ([0, 1], [5, 9], [0, 2, 7], range(6)),
    ],
)
def test_a_bad_sequence_gives_nan_and_writes_nothing(
    slots, lengths, starts, spoilt, implementation, rng
):
    pools = normal(rng, (3, 3, 8)), normal(rng, (3, 2, 8, 8))
    arguments = (
        normal(rng, (6, 8)),
        normal(rng, (8, 4)),
        delta_inputs(rng, 6, "float32", dims=(8, 8)),
    )
    options = {"query_starts": np.int32(starts), "implementation": implementation}
    results, after = both_steps(*arguments, pools, np.int32(slots), np.int32(lengths), **options)
    is_good = [start not in spoilt for start in starts[:2]]
    for result, before, pool in zip(results, pools, after, strict=True):
        is_nan = np.isnan(result).reshape(6, -1)
        assert (
            list(np.flatnonzero(is_nan.all(1))) == list(np.flatnonzero(is_nan.any(1))) == [*spoilt]
        )
        changed = np.flatnonzero((pool != before).reshape(3, -1).any(1))
        assert list(changed) == list(itertools.compress(slots, is_good))


def test_donated_pools_are_updated_in_place(rng):
    pools = jnp.zeros((4096, 3, 64)), jnp.zeros((256, 2, 64, 32))
    inputs, batch = delta_inputs(rng, 2, "float32", dims=(64, 32)), np.int32([[0, 1], [3, 3]])

    def steps(pools, x, weight):
        def step(pools, _):
            return both_steps(x, weight, inputs, pools, *batch, implementation=None)[::-1]

        return jax.lax.scan(step, pools, length=3)

    compiled = compile_for(
        steps, pools, normal(rng, (2, 64)), normal(rng, (64, 4)), donate_argnums=0
    )
    assert compiled.memory_analysis().temp_size_in_bytes < pools[0].nbytes // 8
    assert kernels(compiled) == {"causal_conv1d_step": 1, "gated_delta_rule_step": 1}


def test_empty_sequences_pass_their_state_on(rng):
    state = normal(rng, (2, 8, 8))
    results, gradients = delta_and_gradients(
        inputs := delta_inputs(rng, 0, "float32", dims=(8, 8)), state, (inputs[2], 2 * state)
    )
    assert_same_bits((results[1], gradients[5]), (state, 2 * state))


def test_the_reference_takes_sizes_that_the_kernels_do_not(rng):
    inputs = delta_inputs(rng, 3, "float32", dims=(136, 8))
    out = jk.gated_delta_rule(*inputs, normalize_qk=True, implementation="reference")
    assert_near(out, oracle.delta_rule(inputs, True)[0], "float32", 2)
    x, weight = normal(rng, (12, 4)), normal(rng, (4, 9))
    y = jk.causal_conv1d(x, weight, implementation="reference")
    assert_rows_close(y, oracle.convolution(x, weight, None, False))


def test_bad_arguments(rng):
    q, k, v, g, beta = delta_inputs(rng, 3, "float32", (2, 4), (8, 8))
    x, two = normal(rng, (3, 8)), np.int32([0, 1])
    for message, call in {
        "1 to 128 elements": lambda: jk.gated_delta_rule(*np.ones((2, 3, 2, 129), "f"), v, g, beta),
        "multiple of its 2 heads": lambda: jk.gated_delta_rule(q, k, v[:, :3], g, beta),
        r"beta must have shape \(3, 4\)": lambda: jk.gated_delta_rule(q, k, v, g, beta[:, :2]),
        "initial_state must have": lambda: jk.gated_delta_rule(q, k, v, g, beta, initial_state=v),
        "1 to 8 taps": lambda: jk.causal_conv1d(x, normal(rng, (8, 9))),
        "activation must be": lambda: jk.causal_conv1d(x, x.T, activation="relu"),
        r"states must have shape \(3, 2, 8\)": lambda: jk.causal_conv1d_step(x, x.T, v, two, two),
        "or come with query_starts": lambda: jk.causal_conv1d_step(x, x.T, q, two, two),
        "gate must be None with a residual": lambda: jk.rms_norm(x, gate=x, residual=x),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
