"""DeepSeek-V3 and Qwen3.5, beyond what every family is tested for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkernels.nnx as jknn
from jaxkernels import models
from jaxkernels.blocks import Pages
from jaxkernels.models._engine import sizes
from tests.models.model_files import (
    DATA,
    read_folder,
    recorded,
    relative_error,
    tiny,
    write_folder,
)
from tests.models.test_families import LATENT_OR_RECURRENT, assert_equals_transformers, forward

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both_kinds = pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])


@pytest.mark.parametrize("name", LATENT_OR_RECURRENT)
def test_a_file_that_llama_cpp_converted(name):
    model, expected = models.load(DATA / f"{name}.gguf", dtype="float32"), recorded(name)
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=2e-4)


def test_the_hub_s_own_settings_and_its_tensors_for_guessing(tmp_path):
    config, weights = read_folder(DATA / "deepseek_v3")
    config |= dict(scoring_func="sigmoid", topk_method="noaux_tc", ep_size=1, moe_layer_freq=1)
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    extra = {f"model.layers.2.{name}.weight": np.ones(1, "f") for name in ("eh_proj", "enorm")}
    assert (
        models.load(write_folder(tmp_path, config, weights | extra)).config
        == tiny("deepseek_v3").config
    )
    with pytest.raises(ValueError, match="scoring_func = 'softmax' is not supported"):
        models.load(write_folder(tmp_path, config | {"scoring_func": "softmax"}, weights))

    config, weights = read_folder(DATA / "qwen3_5")
    config |= dict(attn_output_gate=True, mtp_num_hidden_layers=1, full_attention_interval=2)
    del config["layer_types"]
    weights["mtp.fc.weight"] = np.ones(1, "f")
    assert models.load(write_folder(tmp_path, config, weights)).config == tiny("qwen3_5").config


@both_kinds
def test_quantised_on_the_way(name):
    model, tokens = models.load(DATA / name, dtype="float32", quantize="Q8_0"), np.arange(20)
    assert relative_error(forward(model, tokens), forward(tiny(name), tokens)) < 0.15


@both_kinds
@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=["tensor", "data"])
def test_two_devices_equal_one(name, shape):
    mesh = jax.make_mesh(shape, ("data", "model"), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        assert_equals_transformers(models.load(DATA / name, dtype="float32", mesh=mesh), name)


@both_kinds
def test_packed_rows_train_as_their_sequences_do_apart(name, rng):
    tokens, ids = rng.integers(96, size=(1, 21)), np.repeat([[0, 1]], [13, 8], 1)
    reference = models.load(DATA / name, dtype="float32", implementation="reference")
    model = models.load(DATA / name, dtype="float32", remat=True)
    packed = nnx.jit(nnx.grad(lambda model: model.logprobs(tokens, segment_ids=ids).sum()))(model)
    rows = np.stack([tokens[0, :13], np.roll(tokens[0], 8)[:13]])
    is_real = np.arange(13) < np.array([[13], [8]])
    apart = nnx.jit(nnx.grad(lambda model: model.logprobs(rows).sum(where=is_real)))(reference)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, packed, apart))) < 1e-3


@both_kinds
def test_samples_share_a_prompt_and_survive_recomputation(name, rng, monkeypatch):
    """The prompts start alike and span chunks, and there is room for few sequences at once."""
    monkeypatch.setattr(sizes, "_CPU_CHUNK", 16)
    monkeypatch.setattr(sizes, "_ACCELERATOR_CHUNK", 16)
    monkeypatch.setattr(sizes, "_TOKENS_A_ROW", 4)
    start = rng.integers(96, size=37).tolist()
    prompts = [start, [*start[:33], 5, 6], start[:3]]
    options = dict(samples=3, max_new_tokens=30, stop_ids=(), cache_tokens=16 * 9)
    groups = models.rollout(tiny(name), prompts, **options)
    drawn = [
        (prompt, each) for prompt, group in zip(prompts, groups, strict=True) for each in group
    ]
    tokens = np.array([[*prompt, *each.ids, *start][:67] for prompt, each in drawn])
    scores = np.asarray(jax.jit(lambda model: model.logprobs(tokens))(tiny(name)))
    for row, (prompt, each) in zip(scores, drawn, strict=True):
        np.testing.assert_allclose(each.logprobs, row[len(prompt) :][:30], atol=2e-4)


def test_an_adapter_on_the_keys_and_values_is_used_with_the_cache(rng):
    model = models.load(DATA / "deepseek_v3", dtype="f", adapter=DATA / "deepseek_v3-adapter")
    model.init_cache(5, 4)
    at = np.arange(20)
    pages = Pages(at, np.arange(5)[None], np.array([20]), np.array([0, 20]))
    logits = nnx.jit(lambda model: model.step(at, at, pages))(model)
    np.testing.assert_allclose(
        logits[0], np.load(DATA / "deepseek_v3-adapter" / "logits.npy")[-1], atol=1e-4
    )


def test_the_choice_bias_is_not_trained_or_narrowed():
    model = models.load(DATA / "deepseek_v3", dtype="bfloat16")
    assert model.layers[1].feed_forward.choice_bias.dtype == jnp.float32
    assert "choice_bias" not in nnx.state(model.layers[1].feed_forward, nnx.Param)


def test_bad_arguments():
    rngs, x = nnx.Rngs(0), np.ones((2, 8), "f")
    with pytest.raises(ValueError, match="so it needs sequences"):
        models.load(DATA / "qwen3_5").init_cache(1, 4)
    with pytest.raises(ValueError, match="sequences is for a model with recurrent layers"):
        tiny("deepseek_v3").init_cache(1, 4, sequences=1)
    with pytest.raises(ValueError, match="state_slots is for a model with recurrent layers"):
        tiny("deepseek_v3").step(None, None, None, state_slots=np.zeros(1, "i"))
    with pytest.raises(ValueError, match="not be FP8"):
        models.load(DATA / "deepseek_v3").init_cache(1, 4, jnp.float8_e4m3fn)
    with pytest.raises(ValueError, match="holds all of its layer's options"):
        jknn.DecoderBlock(8, 8, 2, latent={}, window=4, rngs=rngs)
    with pytest.raises(ValueError, match="key_heads must divide value_heads"):
        jknn.GatedDeltaNet(8, 2, 3, 4, 4, rngs=rngs)
    with pytest.raises(ValueError, match="rope turns 8 elements, but rotary_dim is 64"):
        jknn.LatentAttention(8, 1, kv_rank=8, rngs=rngs)(x, jknn.RotaryEmbedding(8, 4))
    layer, pages = jknn.GatedDeltaNet(8, 1, 1, 4, 4, rngs=rngs), Pages(None, None, np.ones(2, "i"))
    with pytest.raises(ValueError, match="call init_states first"):
        layer(x, pages=pages)
    layer.init_states(1)
    with pytest.raises(ValueError, match="got 2 sequences, but has room for the states of 1"):
        layer(x, pages=pages)
