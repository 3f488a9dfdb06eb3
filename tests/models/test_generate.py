"""Paged, batched generation."""

import dataclasses
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxkernels import blocks, models
from jaxkernels.models._engine import sizes
from tests.models.model_files import (
    DATA,
    SMOLLM2,
    edited_copy,
    read_folder,
    recorded,
    smollm2_folder,
    tiny,
    write_folder,
)
from tests.models.programs import Programs, compilations
from tests.support import kernels, strict_promotion


def test_smollm2_greedy_ids_equal_transformers():
    smollm2_folder()
    expected = json.loads((DATA / "smollm2.json").read_text())
    model = models.load(SMOLLM2, dtype=jnp.float32)
    assert models.generate(model, expected["prompts"], max_new_tokens=24) == expected["greedy"]


@pytest.mark.parametrize("large", [0, 2**40])
def test_prompts_that_span_chunks_with_one_step_a_call_or_several(monkeypatch, large):
    monkeypatch.setattr(sizes, "_CPU_CHUNK", 16)
    monkeypatch.setattr(sizes, "_ACCELERATOR_CHUNK", 16)
    monkeypatch.setattr(sizes, "_LARGE_ON_CPU", large)
    expected = recorded("qwen2")
    stop = expected["greedy"][1][2]
    ids = models.generate(tiny("qwen2"), expected["prompts"], max_new_tokens=19, stop_ids=[stop])
    assert ids == [
        row[: row.index(stop) + 1 if stop in row[:19] else 19] for row in expected["greedy"]
    ]
    assert {len(row) for row in ids} >= {3, 19}


def test_a_stop_token_ends_its_own_sequence_and_is_included():
    expected = recorded("qwen3")
    stops = [expected["greedy"][1][0], expected["greedy"][2][3]]
    ids = models.generate(tiny("qwen3"), expected["prompts"], max_new_tokens=20, stop_ids=stops)
    assert ids == [expected["greedy"][0], expected["greedy"][1][:1], expected["greedy"][2][:4]]


def test_the_default_stop_ids_are_the_models(tmp_path):
    expected = recorded("qwen3")
    folder = edited_copy("qwen3", tmp_path)
    (folder / "generation_config.json").write_text(
        f'{{"eos_token_id": {expected["greedy"][1][2]}}}'
    )
    model = models.load(folder, dtype="float32")
    assert models.generate(model, expected["prompts"][1:2], max_new_tokens=9) == [
        expected["greedy"][1][:3]
    ]


def test_generation_ends_with_the_context():
    prompts = [[5] * 255, [6] * 250, [7]]
    ids = models.generate(tiny("qwen3"), prompts, max_new_tokens=10**12, stop_ids=())
    assert [len(row) for row in ids] == [1, 6, 255]


def test_nothing_to_do():
    assert models.generate(tiny("qwen3"), [], max_new_tokens=4) == []
    assert models.generate(tiny("qwen3"), [[1], [2]], max_new_tokens=0) == [[], []]


def test_sampling_follows_the_seed_and_the_models_distribution():
    model, prompt = tiny("qwen3"), recorded("qwen3")["tokens"][0, :2].tolist()

    def draw(**options):
        return models.generate(model, [prompt] * 256, max_new_tokens=3, stop_ids=(), **options)

    drawn = draw(temperature=0.7, top_k=4, seed=1)
    assert drawn == draw(temperature=0.7, top_k=4, seed=1) != draw(temperature=0.7, top_k=4, seed=2)
    logits = recorded("qwen3")["logits"][0, 1]
    top = np.argsort(logits)[-4:]
    odds = np.exp(logits[top] / 0.7)
    counts = np.bincount([row[0] for row in drawn], minlength=320)[top]
    assert counts.sum() == 256
    np.testing.assert_allclose(counts / 256, odds / odds.sum(), atol=0.1)
    assert {row[0] for row in draw(temperature=5.0, min_p=1.0)} == {top[-1]}
    # One key reused at every step would draw the same id each time from so flat a distribution.
    assert sum(row[1] == row[2] or row[0] == row[1] for row in draw(temperature=1e4)) < 16


def test_each_prompt_may_have_its_own_options():
    expected = recorded("qwen3")
    options = dict(temperature=[0, 1e4, 1e4], top_k=jnp.array([0, 1, 0]), stop_ids=jnp.array([999]))
    ids = models.generate(tiny("qwen3"), expected["prompts"], max_new_tokens=20, **options)
    assert ids[:2] == expected["greedy"][:2] and ids[2] != expected["greedy"][2]


def test_new_prompts_and_options_compile_nothing():
    model = tiny("qwen3")
    models.generate(model, [[1] * 17], max_new_tokens=4, temperature=1.0)
    with compilations() as compiled:
        models.generate(
            model, [[2] * 30], max_new_tokens=40, temperature=0.5, top_k=3, stop_ids=[9]
        )
        assert not compiled
        models.generate(model, [[2] * 100], max_new_tokens=1, temperature=0.5)
        assert len(compiled) == 1


def test_the_caches_are_updated_in_place():
    # Far larger than the workspace of a GPU's GEMMs, and never allocated.
    programs = Programs(models.load(DATA / "qwen3", dtype="bfloat16"), rows=2, pages=2**18)
    one_array = programs.state.caches[0].size * 2
    for traced in (programs.decode(1), programs.decode(4), programs.prefill(), programs.copy()):
        memory = traced.lower().compile().memory_analysis()
        assert memory.alias_size_in_bytes >= 4 * one_array
        assert memory.temp_size_in_bytes < one_array / 2


def test_the_cpu_takes_no_step_once_every_sequence_has_ended():
    with jax.default_device(jax.devices("cpu")[0]):
        programs = Programs(models.load(DATA / "qwen3", dtype="float32"), rows=2, pages=2)
    steps, weights = programs.steps, programs.weights
    state = steps.start(weights, 2, 2, jnp.dtype("float32"))._replace(tokens=np.int32([5, 5, -1]))
    batch = programs.batch._replace(seats=np.int32([0, 1]), ends=np.int32([2, 3]))
    batch = batch._replace(block_tables=np.int32([[0], [1]]))
    _, drawn = steps.decode(weights, state, batch, scores=True, count=4)
    np.testing.assert_array_equal(np.asarray(drawn.ids) >= 0, [[1, 1], [0, 1], [0, 0], [0, 0]])
    assert drawn.logprobs[1].all() and not drawn.logprobs[2:].any()  # A step writes a whole row.


@pytest.mark.parametrize("batch", [1, 32])
def test_a_decode_step_is_six_calls_a_layer_or_one_in_all(batch):
    config = dataclasses.replace(
        tiny("qwen3").config, features=64, hidden_features=128, head_dim=64
    )
    model = models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layers = config.num_layers
    expected = {"linear_fused": 4 * layers + 1, "argmax": 1}
    expected |= {"rope_qkv_to_cache": layers, "paged_attention": layers}
    if "cuda" in jax.devices()[0].client.platform_version:
        expected = {"fuse": 1}
    assert kernels(Programs(model, batch).decode(1).lower().compile()) == expected


def test_large_key_biases_warn_of_an_fp8_cache(tmp_path):
    config, weights = read_folder(DATA / "qwen2")
    options = {"max_new_tokens": 1, "cache_dtype": jnp.float8_e4m3fn}
    with warnings.catch_warnings(action="error"):
        models.stream(tiny("qwen2"), [[1]], **options)
    weights["model.layers.1.self_attn.k_proj.bias"][3] = 150
    model = models.load(write_folder(tmp_path, config, weights))
    with pytest.warns(UserWarning, match="FP8 cache is too coarse.*bias reaches 150"):
        models.stream(model, [[1]], **options)


def test_strict_promotion_changes_nothing():
    model, expected = models.load(DATA / "qwen3", dtype="bfloat16"), recorded("qwen3")

    def results():
        ids = models.generate(model, expected["prompts"], max_new_tokens=3, temperature=0.5)
        return ids, jax.eval_shape(nnx.grad(lambda m: m(expected["tokens"]).sum()), model)

    with strict_promotion():
        strict = results()
    assert strict == results()


def test_generate_leaves_the_model_as_it_was():
    model = tiny("qwen3")
    before = jax.tree.structure(model)
    models.generate(model, [[1]], max_new_tokens=2)
    assert jax.tree.structure(model) == before
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize(("cache_dtype", "tolerance"), [(None, 1e-4), (jnp.float8_e4m3fn, 0.6)])
def test_stepping_by_hand_gives_the_recorded_logits(cache_dtype, tolerance):
    model, expected = nnx.clone(tiny("qwen3")), recorded("qwen3")
    model.init_cache(4, 8, cache_dtype)
    step = nnx.jit(models.Decoder.step)
    tokens, table = expected["tokens"][0], np.array([[2, 0, 3]])
    slots = (table[0, :, None] * 8 + np.arange(8)).ravel()
    prefill = blocks.Pages(slots[:19], table, np.array([19]), np.array([0, 19]))
    decode = blocks.Pages(slots[19:20], table, np.array([20]))
    logits = [
        step(model, tokens[:19], np.arange(19), prefill)[0],
        step(model, tokens[19:], np.array([19]), decode)[0],
    ]
    np.testing.assert_allclose(logits, expected["logits"][0, 18:], atol=tolerance)


@pytest.mark.parametrize(
    ("prompts", "options", "kind", "message"),
    [
        ([[1], []], {}, ValueError, "prompt 1 is empty"),
        ([[1] * 256], {}, ValueError, "256 tokens.*context of 256"),
        ([[1, 320]], {}, ValueError, "id 320"),
        ([[-1]], {}, ValueError, "id -1"),
        ([1, 2], {}, TypeError, "list of lists"),
        (["text"], {}, TypeError, "list of lists"),
        ([[1.5]], {}, TypeError, "list of lists"),
        ([[1]], {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ([[1]], {"temperature": -1.0}, ValueError, "temperature"),
        ([[1]], {"temperature": 1.0, "top_p": 1.5}, ValueError, "top_p"),
        ([[1], [2]], {"temperature": [1.0, -1.0]}, ValueError, "generate: temperature.* got -1"),
        ([[1]], {"top_k": [1, 2]}, ValueError, "top_k must be one value, or one for each of the 1"),
        ([[1]], {"top_k": 1.5}, TypeError, "generate: top_k"),
        ([[1]], {"max_new_tokens": 1.5}, TypeError, "generate: max_new_tokens"),
        ([[1]], {"stop_ids": 2}, TypeError, "stop_ids must be a list"),
        ([[1]], {"stop_ids": ["</s>"]}, TypeError, "generate: stop_ids"),
        ([[1]], {"seed": None}, TypeError, "generate: seed"),
        ([[1]], {"cache_dtype": "float16"}, TypeError, "cache_dtype must be FP8 or the model's"),
    ],
)
def test_bad_arguments(prompts, options, kind, message):
    with pytest.raises(kind, match=message):
        models.generate(tiny("qwen3"), prompts, **{"max_new_tokens": 1, **options})
