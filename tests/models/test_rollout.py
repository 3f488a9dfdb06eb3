"""`rollout`, and what `generate` and `stream` share with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkernels as jk
from jaxkernels import models
from jaxkernels.models._engine import sizes
from tests.models.model_files import recorded, tiny

LONG = recorded("qwen3")["prompts"][2]
# They end inside a page and at its end, and have starts in common.
PROMPTS = [LONG, LONG[:32], [*LONG[:21], 7], [9]]
SEEDS, LIMITS, STOPS = [5, 2**40, -1, 0], [30, 1, 24, 17], range(0, 320, 40)
OPTIONS = dict(samples=3, temperature=1.5, top_k=50, top_p=0.95, min_p=0.01, stop_ids=STOPS)
forward = jax.jit(lambda model, tokens: model(tokens))


def assert_same(actual, expected):
    for ours, theirs in zip(sum(actual, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert (ours.ids, ours.stopped) == (theirs.ids, theirs.stopped)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


@functools.cache
def each_alone():
    return [
        models.rollout(tiny("qwen3"), [prompt], max_new_tokens=limit, seed=seed, **OPTIONS)[0]
        for prompt, seed, limit in zip(PROMPTS, SEEDS, LIMITS, strict=True)
    ]


@pytest.mark.parametrize(("cache_tokens", "order"), [(None, 1), (80, 1), (80, -1)])
def test_any_cache_and_order_gives_what_each_prompt_gives_alone(cache_tokens, order):
    own = dict(max_new_tokens=LIMITS[::order], seed=SEEDS[::order], cache_tokens=cache_tokens)
    groups = models.rollout(tiny("qwen3"), PROMPTS[::order], **own, **OPTIONS)
    assert_same(groups[::order], each_alone())
    assert len({tuple(completion.ids) for completion in groups[0]}) == 3
    assert {completion.stopped for group in groups for completion in group} == {False, True}


def test_a_samples_random_numbers_do_not_depend_on_how_many_there_are():
    options = dict(
        OPTIONS, samples=1, max_new_tokens=LIMITS[2], seed=[jax.random.key(SEEDS[2])] * 3
    )
    assert_same(
        models.rollout(tiny("qwen3"), [PROMPTS[2]] * 3, **options), [each_alone()[2][:1]] * 3
    )


def test_logprobs_are_the_trainers():
    rows = np.zeros((12, 70), np.int32)
    pairs = [(p, c) for p, group in zip(PROMPTS, each_alone(), strict=True) for c in group]
    for row, (prompt, completion) in zip(rows, pairs, strict=True):
        row[: len(prompt) + len(completion.ids)] = prompt + completion.ids
    expected = jax.jit(lambda model: model.logprobs(rows, temperature=1.5))(tiny("qwen3"))
    for row, (prompt, (ids, logprobs, stopped)) in zip(np.asarray(expected), pairs, strict=True):
        assert logprobs.dtype == np.float32 and stopped == (ids[-1] in STOPS)
        np.testing.assert_allclose(logprobs, row[len(prompt) :][: len(ids)], atol=1e-4)


def test_greedy_logprobs_are_at_temperature_1_and_follow_a_weight_update():
    model = nnx.clone(tiny("qwen3"))
    for _ in range(2):
        ((done,),) = models.rollout(model, [LONG], max_new_tokens=2, temperature=0)
        every = jax.nn.log_softmax(forward(model, np.array(LONG + done.ids)))[-3:-1]
        np.testing.assert_allclose(done.logprobs, every.max(-1), atol=1e-4)
        weight = model.layers[0].attention.qkv.weight
        weight.set_value(-weight.get_value())


def test_an_integer_seed_or_its_key_gives_the_first_releases_random_numbers():
    model, rows = tiny("qwen3"), np.zeros((3, 6), np.int32)
    rows[:, 0] = [4, 4, 9]
    for n in range(5):
        rows[:, n + 1] = jk.sample(
            jax.random.fold_in(jax.random.key(11), n), forward(model, rows)[:, n]
        )
    options = dict(max_new_tokens=5, temperature=1.0, stop_ids=())
    for seed in (11, jax.random.key(11), jax.random.PRNGKey(11)):
        assert models.generate(model, rows[:, :1], seed=seed, **options) == rows[:, 1:].tolist()
    keys = jnp.stack([jax.random.key(11)] * 3)
    assert (
        models.generate(model, rows[:, :1], seed=keys, **options)[:2] == [rows[0, 1:].tolist()] * 2
    )


def test_a_stream_stays_in_step_while_sequences_wait(monkeypatch, capsys):
    monkeypatch.setattr(sizes, "_CPU_SEATS", 2)
    monkeypatch.setattr(sizes, "_ACCELERATOR_SEATS", 2)
    expected, limits = recorded("qwen3"), [3, 0, 6]
    options = dict(max_new_tokens=limits, samples=2, stop_ids=(), progress=True)
    steps = list(models.stream(tiny("qwen3"), expected["prompts"], **options))
    padded = [ids[:n] + [None] * (6 - n) for ids, n in zip(expected["greedy"], limits, strict=True)]
    assert list(map(list, zip(*steps, strict=True))) == [ids for ids in padded for _ in range(2)]
    assert "4/4" in capsys.readouterr().err


def test_samples_get_a_copy_of_the_last_page_of_an_fp8_cache():
    options = dict(max_new_tokens=8, samples=2, cache_dtype=jnp.float8_e4m3fn)
    first, second = models.generate(tiny("qwen3"), [LONG[:7]], **options)
    assert first == second


def test_the_default_cache_stays_within_the_free_memory(monkeypatch):
    monkeypatch.setattr(sizes, "_that_fit", lambda *_: 2)
    with pytest.raises(ValueError, match=r"prompt 1 .* 41 tokens, but the free memory allows 32"):
        models.rollout(tiny("qwen3"), [[1], LONG], max_new_tokens=2)


def test_nothing_to_do():
    assert models.rollout(tiny("qwen3"), [], max_new_tokens=[], seed=[]) == []
    ((first, second),) = models.rollout(tiny("qwen3"), [[1]], max_new_tokens=0, samples=2)
    assert first.ids == second.logprobs.tolist() == [] and not first.stopped


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"cache_tokens": 16}, ValueError, "prompt 0 and its new tokens need a cache of 17 tokens"),
        ({"cache_tokens": 0}, ValueError, "cache_tokens must be at least 1"),
        ({"samples": 0}, ValueError, "samples must be at least 1"),
        ({"seed": [1, 2]}, ValueError, "seed must be one value, or one for each of the 1 prompts"),
        ({"seed": 1.5}, TypeError, "seed must be a Python integer"),
        ({"max_new_tokens": [1, 2]}, ValueError, "max_new_tokens must be one value, or one for"),
        ({"progress": "yes"}, ValueError, "progress must be one of"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=f"rollout: {message}"):
        models.rollout(tiny("qwen3"), [[1]], **{"max_new_tokens": 17, **options})
