"""Each family, from each kind of file, against what transformers computed. See `record.py`."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxkernels import models
from jaxkernels.blocks import Pages
from jaxkernels.models._families import FAMILIES
from tests.models.model_files import (
    DATA,
    edited_copy,
    read_folder,
    recorded,
    relative_error,
    stacked_experts,
    tiny,
    write_folder,
    write_gguf,
)
from tests.models.programs import Programs
from tests.support.fusion import custom_calls, pretend_built

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MIXTURES = ["qwen3_moe", "granitemoe", "gpt_oss"]
FUSED = ["llama", "mistral", "phi3", "qwen2", "qwen3", "gemma3", *MIXTURES]
LATENT_OR_RECURRENT = ["deepseek_v3", "qwen3_5", "qwen3_5_moe"]
NAMES = [*FUSED, *LATENT_OR_RECURRENT]
forward = jax.jit(lambda model, tokens: model(tokens))


def assert_equals_transformers(model, name):
    """In the dense pass, and through the paged cache."""
    expected = recorded(name)
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=1e-4)
    ids = models.generate(model, expected["prompts"], max_new_tokens=20, stop_ids=())
    assert ids == expected["greedy"]


def test_every_family_is_recorded():
    assert {tiny(name).config.family for name in NAMES} == set(FAMILIES)


@pytest.mark.parametrize("name", [*NAMES, "llama-biased", "qwen3_moe-mixed", "deepseek_v3-direct"])
def test_safetensors(name):
    assert_equals_transformers(tiny(name), name)


@pytest.mark.parametrize("name", ["mistral", "phi3", "gemma3"])
def test_gguf(name, tmp_path):
    write_gguf(tmp_path / "dense.gguf", *read_folder(DATA / name))
    assert_equals_transformers(models.load(tmp_path / "dense.gguf"), name)

    stored = write_gguf(tmp_path / "q8.gguf", *read_folder(DATA / name), "Q8_0")
    dense = models.load(write_folder(tmp_path, read_folder(DATA / name)[0], stored))
    quantised, tokens = models.load(tmp_path / "q8.gguf", dtype="float32"), np.arange(20)
    assert relative_error(forward(quantised, tokens), forward(dense, tokens)) < 0.04


@pytest.mark.parametrize("name", ["mistral", "phi3", "gemma3", "deepseek_v3", "qwen3_5"])
def test_a_step_gives_the_dense_pass_s_logits(name):
    model, expected = models.load(DATA / name, dtype="float32"), recorded(name)
    model.init_cache(num_pages=5, page_size=4, sequences=1 if name == "qwen3_5" else None)
    step = nnx.jit(lambda model, *args: model.step(*args))
    table = np.array([[3, 0, 4, 1, 2]])
    for at, token in enumerate(expected["tokens"][0]):
        slot = table[:, at // 4] * 4 + at % 4
        pages = Pages(slot, table, np.array([at + 1]))
        logits = step(model, token[None], np.array([at]), pages)
        np.testing.assert_allclose(logits[0], expected["logits"][0, at], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "length", "expected"), json.loads((DATA / "variants.json").read_text())
)
def test_other_settings(name, changes, length, expected, tmp_path):
    model = models.load(edited_copy(name, tmp_path, **changes), dtype="f", max_positions=length)
    np.testing.assert_allclose(forward(model, np.arange(length))[-1, :16], expected, atol=1e-4)


def test_gemma_3_as_the_hub_spells_it(tmp_path):
    old = dict(rope_local_base_freq=100, sliding_window_pattern=2, hidden_act="gelu_pytorch_tanh")
    old["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    defaults = "rms_norm_eps", "tie_word_embeddings", "hidden_activation"
    folder = edited_copy(
        "gemma3", tmp_path, drop=("rope_parameters", "layer_types", *defaults), **old
    )
    assert models.load(folder).config == tiny("gemma3").config


@pytest.mark.parametrize("layout", [0, 1], ids=["transformers 4", "transformers 5"])
@pytest.mark.parametrize("name", ["gemma3", "mistral", "qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_a_vision_checkpoint(name, layout, tmp_path):
    saved, text = json.loads((DATA / "vision.json").read_text())[name], read_folder(DATA / name)[1]
    for_images = np.zeros(1, np.float32)
    text |= stacked_experts(text) if "moe" in name else {}
    weights = {key: text.get(own, for_images) for key, own in saved["layouts"][layout].items()}
    model, expected = models.load(write_folder(tmp_path, saved["config"], weights)), recorded(name)
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=1e-4)


@pytest.mark.parametrize("name", ["phi3", "gemma3", "gpt_oss"])
def test_two_devices_equal_one(name):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    model, expected = models.load(DATA / name, dtype="float32", mesh=mesh), recorded(name)
    with jax.set_mesh(mesh):
        logits = forward(model, expected["tokens"])
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


def test_gemma_3_s_gradients_match_the_reference():
    gradients = nnx.jit(nnx.grad(lambda model: jnp.sin(model(np.arange(20))).sum()))
    reference = models.load(DATA / "gemma3", dtype="float32", implementation="reference")
    errors = jax.tree.map(relative_error, gradients(tiny("gemma3")), gradients(reference))
    assert max(jax.tree.leaves(errors)) < 1e-4


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", FUSED)
def test_a_decode_step_is_one_fused_call_on_cuda(name, batch):
    config = dataclasses.replace(tiny(name).config, features=64, hidden_features=128)
    model = models.Decoder(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    with pretend_built("cuda"):
        lowered = Programs(model, batch).decode(1).lower(lowering_platforms=("cuda",))
    (call,) = custom_calls(lowered.as_text())
    a_layer = 8 if name == "gemma3" else 6  # It has two more norms.
    if name in MIXTURES:  # A norm, the router's two kernels, any sort, and the sum.
        a_layer += 4 + (batch > 1)
    assert len(call) == a_layer * config.num_layers + 2


def test_the_manual_s_worked_example(monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "adding-a-model.md"
    (code,) = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    exec(compile(code, page.name, "exec"), file := {})
    monkeypatch.setitem(FAMILIES, "gemma2", file["FAMILY"])
    assert_equals_transformers(models.load(DATA / "gemma2", dtype="float32"), "gemma2")
