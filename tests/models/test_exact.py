"""An exact model's sampler and trainer give the same log-probs, to the bit."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bench.model import QWEN3_06B, random_model
from jaxkernels import models
from tests import emulator
from tests.models.model_files import DATA, SMOLLM2
from tests.models.test_mixtures import GRANITE
from tests.support import SEEDS, assert_same_bits
from tests.support.dense_attention import only_on_a_gpu

TEMPERATURE = 0.8


def load(name, adapters=(), **options):
    model = models.load(DATA / name, **{"exact": True, "max_positions": 512} | options)
    if adapters:
        noise = nnx.initializers.normal(0.1)
        models.add_lora(model, 4, targets=adapters, alpha=5, rngs=nnx.Rngs(0), b_initializer=noise)
    return model


def sampled(model, rng, prompts, longest, new, samples=2, **options):
    """Each sequence's ids, and the log-probs of its new ones. Prompts have starts in common."""
    vocabulary = model.config.vocab_size
    common = rng.integers(vocabulary, size=longest)
    lengths = [longest, *rng.integers(1, longest, prompts - 1)]
    rows = [[*common[: n - n // 8], *rng.integers(vocabulary, size=n // 8)] for n in lengths]
    groups = models.rollout(
        model,
        rows,
        max_new_tokens=rng.integers(new // 2, new + 1, prompts),
        samples=samples,
        temperature=TEMPERATURE,
        stop_ids=(),
        **options,
    )
    pairs = zip(rows, groups, strict=True)
    return [(row + done.ids, done.logprobs) for row, group in pairs for done in group]


def packed(rng, sequences, rows):
    """Tokens and segment ids, in a random order with padding between; and each one's new places."""
    tokens, ids, places = [[] for _ in range(rows)], [[] for _ in range(rows)], {}
    for number in rng.permutation(len(sequences)):
        own, logprobs = sequences[number]
        row, gap = min(range(rows), key=lambda i: len(tokens[i])), int(rng.integers(3))
        tokens[row] += [0] * gap + own
        ids[row] += [-1] * gap + [number] * len(own)
        places[number] = row, slice(len(tokens[row]) - len(logprobs), len(tokens[row]))
    width = max(map(len, tokens))
    tokens, ids = (
        np.int32([row + [filler] * (width - len(row)) for row in table])
        for table, filler in ((tokens, 0), (ids, -1))
    )
    return tokens, ids, [places[number] for number in range(len(sequences))]


@jax.jit
def logprobs(model, tokens, ids):
    return model.logprobs(tokens, segment_ids=ids, temperature=TEMPERATURE)


@nnx.jit
def logprobs_under_grad(model, tokens, ids):
    def loss(model):
        values = model.logprobs(tokens, segment_ids=ids, temperature=TEMPERATURE)
        return values.mean(), values

    return nnx.grad(loss, has_aux=True)(model)[::-1]


def differences(model, rng, sequences, rows=2, trainer=logprobs, place=lambda array: array):
    """How many of the sampler's log-probs are not the trainer's."""
    tokens, ids, places = packed(rng, sequences, rows)
    found = np.asarray(jax.tree.leaves(trainer(model, place(tokens), place(ids)))[0])
    ours = np.concatenate([found[where] for where in places])
    theirs = np.concatenate([values for _, values in sequences])
    assert np.all(theirs < 0) and np.abs(ours - theirs).mean() < 0.1
    return np.sum(ours.view(np.int32) != theirs.view(np.int32))


def capped_gemma():
    model = load("gemma3", dtype="float32")
    model.logit_softcap = 2.0
    return model


MODELS = {
    "qwen3-lora": partial(
        load, "qwen3", ["q_proj", "v_proj", "down"], dtype="bfloat16", remat=True
    ),
    "gpt_oss": partial(load, "gpt_oss", dtype="bfloat16"),
    "llama-q4": partial(load, "llama-biased", ["qkv", "gate_up"], quantize="Q4_0"),
    "gemma3": capped_gemma,
    "granite": partial(load, "granitemoe", dtype="bfloat16", param_dtype="float32"),
    "phi3": partial(load, "phi3", dtype="float16", max_positions=None),
}


@pytest.mark.parametrize("seed", SEEDS[:1])
@pytest.mark.parametrize("name", list(MODELS)[: 3 if emulator.LANES else None])
def test_rollouts_have_the_trainers_bits(name, seed):
    """The cache is so small that sequences wait, and are recomputed."""
    model, rng = MODELS[name](), np.random.default_rng([seed, len(name)])
    longest = min(model.config.max_positions - 20, 150)
    sequences = sampled(model, rng, 2, longest, 20, cache_tokens=longest + 36, seed=seed)
    trainer = logprobs_under_grad if name in ("qwen3-lora", "granite") else logprobs
    assert differences(model, rng, sequences, trainer=trainer) == 0


@pytest.mark.skipif(emulator.LANES, reason="too slow")
def test_a_batch_that_shrinks_from_300_to_1_and_prompts_of_several_chunks(rng):
    config = dataclasses.replace(load("qwen3").config, max_positions=4096, num_layers=1)
    model = models.Decoder(config, param_dtype=jnp.bfloat16, exact=True, rngs=nnx.Rngs(0))
    sequences = sampled(model, rng, 60, 20, 32, samples=5) + sampled(model, rng, 1, 2500, 4, 1)
    assert differences(model, rng, sequences) == 0


def test_they_differ_without_exact(rng):
    model = load("qwen3", dtype="bfloat16", exact=False)
    assert differences(model, rng, sampled(model, rng, 1, 150, 20, samples=1)) > 0


@pytest.mark.skipif(emulator.LANES, reason="too slow")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_data_parallel_and_fsdp_give_one_devices_bits(rng, kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    split = load("granitemoe", dtype="bfloat16", mesh=mesh, fsdp_axis="data")
    sequences = sampled(split, rng, 2, 40, 4)
    with jax.set_mesh(mesh):
        place = partial(jax.device_put, device=jax.P("data"))
        assert differences(split, rng, sequences, trainer=logprobs_under_grad, place=place) == 0
    with jax.default_device(jax.devices("cpu")[0]):
        assert differences(load("granitemoe", dtype="bfloat16"), rng, sequences) == 0


def test_gradients_are_the_usual_ones(rng):
    tokens = rng.integers(96, size=(2, 30))
    ids = np.sort(tokens % 2)
    exact, usual = (
        logprobs_under_grad(
            load("llama-biased", ["k_proj", "out"], dtype="f", exact=e), tokens, ids
        )
        for e in (True, False)
    )
    for ours, theirs in zip(*map(jax.tree.leaves, (exact, usual)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_what_it_cannot_cover_is_refused_by_name():
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    fp8 = {"max_new_tokens": 1, "cache_dtype": jnp.float8_e4m3fn}
    for cause, call in [
        ("latent attention", partial(load, "deepseek_v3", max_positions=None)),
        ("recurrent layers", partial(load, "qwen3_5", max_positions=None)),
        ("tensor parallelism", partial(load, "qwen3", mesh=mesh)),
        ("the references", partial(load, "qwen3", implementation="reference")),
        ("FP8 caches", partial(models.rollout, load("qwen3"), [[1]], **fp8)),
    ]:
        with pytest.raises(ValueError, match=f"(load|rollout): exact=True does not cover {cause}"):
            call()


@only_on_a_gpu
@pytest.mark.parametrize("qtype", ["bf16", "Q4_K"])
def test_at_the_sizes_of_qwen3(rng, qtype):
    """Two of its layers. `bench/` checks them all."""
    model = random_model(dataclasses.replace(QWEN3_06B, num_layers=2), qtype)
    model.exact = True
    sequences = sampled(model, rng, 60, 300, 64, samples=5, cache_tokens=16384)
    sequences += sampled(model, rng, 1, 9000, 4, 1)
    assert differences(model, rng, sequences, 8, logprobs_under_grad) == 0


@only_on_a_gpu
def test_samples_that_share_long_prompts_are_close_without_exact(rng):
    model = random_model(dataclasses.replace(QWEN3_06B, num_layers=2))
    assert differences(model, rng, sampled(model, rng, 5, 700, 8, samples=8)) > 0


@pytest.mark.large
@pytest.mark.parametrize("source", [SMOLLM2, GRANITE])
def test_with_real_weights(rng, source):
    model = models.load(source, exact=True, max_positions=1024)
    sequences = sampled(model, rng, 3, 140, 16, cache_tokens=256)
    assert differences(model, rng, sequences) == 0
    alone = logprobs(model, np.int32([sequences[0][0]]), None)
    assert_same_bits(alone[0, -len(sequences[0][1]) :], sequences[0][1])
