"""The layers' state, as docs/checkpoints.md promises it. Users' checkpoints break if it changes."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import jaxkernels as jk
from jaxkernels import blocks, linen, models
from tests.models import record_forms, record_release
from tests.models.model_files import DATA, read_folder, write_gguf
from tests.support import assert_same_bits, normal
from tests.support.quantized import random_tensor


def shapes(tree):
    return {name: leaf.shape for name, leaf in record_forms.named_leaves(tree).items()}


def state_of(module):
    return nnx.to_pure_dict(nnx.state(module))


def test_a_decoder_with_every_variable():
    def make():
        sizes = dict(vocab_size=11, features=20, hidden_features=7, num_layers=1, max_positions=9)
        extras = dict.fromkeys(("qk_norm", "qkv_bias", "out_bias", "mlp_bias"), True)
        config = models.Config(**sizes, **extras, num_heads=4, num_kv_heads=2, head_dim=8)
        model = models.Decoder(config, rngs=nnx.Rngs(0))
        model.init_cache(num_pages=3, page_size=5)
        models.add_lora(model, 6, targets=["down"], rngs=nnx.Rngs(0))
        return state_of(model)

    assert shapes(jax.eval_shape(make)) == {
        "embedding": (11, 20),
        "rope.table": (9, 8),
        "layers.0.attention_norm.scale": (20,),
        "layers.0.attention.qkv.weight": (64, 20),
        "layers.0.attention.qkv.bias": (64,),
        "layers.0.attention.q_norm.scale": (8,),
        "layers.0.attention.k_norm.scale": (8,),
        "layers.0.attention.cache.k": (2, 3, 5, 8),
        "layers.0.attention.cache.v": (2, 3, 5, 8),
        "layers.0.attention.out.weight": (20, 32),
        "layers.0.attention.out.bias": (20,),
        "layers.0.feed_forward_norm.scale": (20,),
        "layers.0.feed_forward.gate_up.weight": (14, 20),
        "layers.0.feed_forward.gate_up.bias": (14,),
        "layers.0.feed_forward.down.base_module.weight": (20, 7),
        "layers.0.feed_forward.down.base_module.bias": (20,),
        "layers.0.feed_forward.down.lora_a": (7, 6),
        "layers.0.feed_forward.down.lora_b": (6, 20),
        "norm.scale": (20,),
        "head.weight": (11, 20),
    }


def test_the_order_of_packed_rows(tmp_path):
    config, weights = read_folder(DATA / "llama")
    write_gguf(tmp_path / "model.gguf", config, weights)
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    for shards, source, options in (
        (1, tmp_path / "model.gguf", {}),
        (2, DATA / "llama", {"mesh": mesh}),
    ):
        layer = state_of(models.load(source, dtype="float32", **options).layers[0])
        for packed, names in (
            (layer["attention"]["qkv"], ["self_attn.q", "self_attn.k", "self_attn.v"]),
            (layer["feed_forward"]["gate_up"], ["mlp.gate", "mlp.up"]),
        ):
            parts = [np.split(weights[f"model.layers.0.{n}_proj.weight"], shards) for n in names]
            rows = [part[shard] for shard in range(shards) for part in parts]
            np.testing.assert_array_equal(packed["weight"], np.concatenate(rows))


def test_a_projection_of_mixed_quantised_types(tmp_path):
    write_gguf(tmp_path / "model.gguf", *read_folder(DATA / "llama"), {"attn_v": "Q5_0"})
    assert shapes(state_of(models.load(tmp_path / "model.gguf").layers[0].attention.qkv)) == {
        "weight.0.codes": (96, 2, 32),
        "weight.0.scales": (96, 2, 2),
        "weight.1.codes": (32, 2, 16),
        "weight.1.high_bits": (32, 2, 4),
        "weight.1.scales": (32, 2, 2),
    }


def test_linen_variables():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            at = jnp.zeros(1, int)
            attention = linen.Attention(4, 2, 8, qk_norm=True, out_bias=True, num_pages=3)
            rope, pages = linen.RotaryEmbedding(8, 9), blocks.Pages(at, at[None], at + 1)
            return attention(linen.RMSNorm()(x), rope, at, pages=pages)

    assert shapes(jax.eval_shape(Layer().init, jax.random.key(0), jnp.ones((1, 20)))) == {
        "params.RMSNorm_0.scale": (20,),
        "params.Attention_0.qkv.kernel": (20, 64),
        "params.Attention_0.q_scale": (8,),
        "params.Attention_0.k_scale": (8,),
        "params.Attention_0.out.kernel": (32, 20),
        "params.Attention_0.out.bias": (20,),
        "rope.RotaryEmbedding_0.table": (9, 8),
        "cache.Attention_0.kv.k": (2, 3, 16, 8),
        "cache.Attention_0.kv.v": (2, 3, 16, 8),
    }


def test_flaxs_serialisation_keeps_every_field(rng):
    k, v = (normal(rng, (2, 3, 4, 8), "float8_e4m3fn") for _ in "kv")
    saved = {"cache": jk.KVCache(k, v, v_scale=0.5), "weight": random_tensor(rng, "Q5_0", (3, 64))}
    blank = {
        "cache": jk.KVCache.zeros(3, 4, 2, 8, k.dtype),
        "weight": jax.tree.map(np.zeros_like, saved["weight"]),
    }
    stored = serialization.to_bytes(saved)
    assert shapes(serialization.msgpack_restore(stored)) == shapes(saved)
    restored = serialization.from_bytes(blank, stored)
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert_same_bits(restored, saved)


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_state_of_format_1_restores_whole_and_gives_the_same_logits(library):
    with jax.default_device(jax.devices("cpu")[0]):  # where the logits were recorded
        folder, model = DATA / "format-1", record_release.make_model(seed=2)
        state = nnx.state(model)
        if library == "orbax":
            with ocp.StandardCheckpointer() as checkpointer:
                state = checkpointer.restore(folder / "orbax", state)
        else:
            stored, blank = (folder / "state.msgpack").read_bytes(), nnx.to_pure_dict(state)
            assert shapes(serialization.msgpack_restore(stored)) == shapes(blank)
            nnx.replace_by_pure_dict(state, serialization.from_bytes(blank, stored))
        nnx.update(model, state)
        logits = record_release.logits(model)
    np.testing.assert_allclose(logits, np.load(folder / "logits.npy"), atol=1e-5)


@pytest.mark.parametrize("name", record_forms.STATES)
def test_later_layers_keep_the_names_and_bytes_that_they_were_released_with(name):
    released = json.loads(record_forms.RECORDS.read_text())[name]
    assert record_forms.form(record_forms.STATES[name]()) == released
