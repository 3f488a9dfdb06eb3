"""Models from safetensors, against logits recorded from transformers."""

import json

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxkernels import blocks, models
from tests.models.model_files import (
    DATA,
    edited_copy,
    oracle_logits,
    random_model,
    read_folder,
    recorded,
    relative_error,
    tiny,
    write_folder,
)

forward = jax.jit(lambda model, *args, **options: model(*args, **options))


@pytest.mark.parametrize(("scaling", "expected"), json.loads((DATA / "scalings.json").read_text()))
def test_rope_scalings_equal_transformers(tmp_path, scaling, expected):
    folder = edited_copy("llama-biased", tmp_path, drop=["rope_parameters"], rope_scaling=scaling)
    logits = models.load(folder, dtype="float32")(recorded("llama-biased")["tokens"])
    np.testing.assert_allclose(logits[0, -1, :16], expected, atol=1e-4)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_is_a_copy(tmp_path, factor):
    config, weights = read_folder(DATA / "llama-biased")
    weights["lm_head.weight"] = factor * weights["model.embed_tokens.weight"]
    model, expected = models.load(write_folder(tmp_path, config, weights)), recorded("llama-biased")
    assert (model.head is None) == (factor == 1)
    np.testing.assert_allclose(model(expected["tokens"]), factor * expected["logits"], atol=2e-4)


@pytest.mark.parametrize("form", ["only the head", "no prefix", "old buffers", "an extra tensor"])
def test_other_checkpoints_that_transformers_loads(tmp_path, form, recwarn):
    config, weights = read_folder(DATA / "llama-biased")
    if form == "only the head":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif form == "no prefix":
        weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    elif form == "old buffers":
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    else:
        weights["v_head.summary.weight"] = np.ones((1, 64), np.float32)
    model, expected = models.load(write_folder(tmp_path, config, weights)), recorded("llama-biased")
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=1e-4)
    assert ["v_head" in str(warning.message) for warning in recwarn] == [True] * ("extra" in form)


def test_attn_factor_multiplies_yarn_s_own_and_an_unknown_key_warns(tmp_path):
    def table(name, **more):
        scaling = {"rope_type": "yarn", "factor": 4.0, **more}
        folder = edited_copy("llama", tmp_path / name, rope_scaling=scaling)
        return models.load(folder).rope.table.get_value()

    scaled = table("scaled", attn_factor=0.87825)
    np.testing.assert_allclose(scaled[0, 0], 1, rtol=1e-4)  # the cosine at position 0
    with pytest.warns(UserWarning, match="no effect: rope_scaling.novel"):
        np.testing.assert_allclose(0.87825 * table("plain", novel=3), scaled, atol=1e-6)


def test_dropout_loads_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="attention_dropout has no effect: there is no dropout"):
        model = models.load(edited_copy("llama", tmp_path, attention_dropout=0.1))
    assert model.config == tiny("llama").config


def test_64_bit_ids_and_positions_do_not_wrap():
    model, good = tiny("qwen3"), np.array([[1, 1], [1, 1]])
    bad = good + np.array([[2**32], [0]])
    for logits in (model(bad), model(bad.tolist()), model(good, bad)):
        assert np.isnan(logits[0]).all() and np.isfinite(logits[1]).all()
    model = models.load(DATA / "qwen3", dtype="float32")
    model.init_cache(num_pages=2, page_size=4)
    pages = blocks.Pages(np.array([0, 4]), np.array([[0], [1]]), good[0])
    for logits in (model.step(bad[:, 0], good[0], pages), model.step(good[0], bad[:, 0], pages)):
        assert np.isnan(logits[0]).all() and np.isfinite(logits[1]).all()
    with pytest.raises(ValueError, match="prompt 0 holds id 4294967297"):
        models.generate(model, bad, max_new_tokens=1)


def test_reference_logits_equal_transformers():
    model = models.load(DATA / "qwen3", dtype=jnp.float32, implementation="reference")
    expected = recorded("qwen3")
    np.testing.assert_allclose(forward(model, expected["tokens"]), expected["logits"], atol=1e-4)


def test_the_default_type_is_the_checkpoints_and_logits_are_float32():
    model, expected = models.load(DATA / "qwen3"), recorded("qwen3")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))} == {
        "bfloat16"
    }
    logits = model(expected["tokens"].tolist())
    assert logits.dtype == jnp.float32
    assert relative_error(logits, expected["logits"]) < 0.04


def test_the_oracle_equals_transformers():
    expected = recorded("llama-biased")
    logits = oracle_logits(*read_folder(DATA / "llama-biased"), expected["tokens"][0])
    np.testing.assert_allclose(logits, expected["logits"][0], atol=1e-4)


def test_the_width_need_not_be_heads_times_head_size(tmp_path):
    files = random_model("qwen3", width=1024, hidden=64, heads=16, kv_heads=8, head_dim=128)
    tokens = np.arange(9)
    logits = forward(models.load(write_folder(tmp_path, *files)), tokens[None])
    assert relative_error(logits[0], oracle_logits(*files, tokens)) < 2e-5


def test_padded_and_packed_batches_equal_each_sequence_alone():
    expected = recorded("qwen2")
    (a, b), (a_logits, b_logits) = expected["tokens"], expected["logits"]
    tokens = np.array([[*a[:7], *b[:13]], [0] * 5 + [*b[:15]], [*a[:12]] + [0] * 8])
    segments = np.array([[1] * 7 + [2] * 13, [0] * 5 + [1] * 15, [1] * 12 + [0] * 8])
    logits = forward(tiny("qwen2"), tokens, segment_ids=segments)
    np.testing.assert_allclose(logits[0], np.concatenate([a_logits[:7], b_logits[:13]]), atol=1e-4)
    np.testing.assert_allclose(logits[1, 5:], b_logits[:15], atol=1e-4)
    np.testing.assert_allclose(logits[2, :12], a_logits[:12], atol=1e-4)


def test_max_positions_limits_each_segment_not_the_row():
    model, expected = (
        models.load(DATA / "llama", dtype="float32", max_positions=20),
        recorded("llama"),
    )
    packed = expected["tokens"].reshape(1, 40)
    logits = forward(model, packed, segment_ids=np.arange(40)[None] // 20)
    np.testing.assert_allclose(logits.reshape(2, 20, -1), expected["logits"], atol=1e-4)
    with pytest.raises(ValueError, match="at most 20 tokens"):
        model(packed)


@pytest.mark.parametrize(("quantize", "bits"), [("q8_0", 8.5), ("Q4_0", 4.5)])
def test_quantize_on_loading(quantize, bits):
    config, weights = read_folder(DATA / "llama-biased")
    for name, weight in weights.items():
        if weight.ndim == 2:
            qtype = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else quantize.upper()]
            weights[name] = gguf.quants.dequantize(gguf.quants.quantize(weight, qtype), qtype)
    model = models.load(DATA / "llama-biased", quantize=quantize, dtype="float32")
    tokens = recorded("llama-biased")["tokens"][0]
    assert relative_error(forward(model, tokens), oracle_logits(config, weights, tokens)) < 0.04
    assert model.layers[0].feed_forward.down.weight.get_value().nbytes == 64 * 128 * bits / 8


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_old_spellings_with_a_bom_and_crlf_load_the_same(tmp_path, encoding):
    rope = read_folder(DATA / "llama")[0]["rope_parameters"]
    folder = edited_copy(
        "llama",
        tmp_path,
        drop=("rope_parameters", "dtype", "head_dim", "mlp_bias", "hidden_act", "eos_token_id"),
        rope_theta=int(rope.pop("rope_theta")),
        rope_scaling={"type": rope.pop("rope_type"), **rope},
        torch_dtype="bfloat16",
        tie_word_embeddings=None,
    )
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (folder / "generation_config.json").unlink()
    assert models.load(folder).config == tiny("llama").config


def test_rope_scaling_added_to_a_new_file_keeps_its_base(tmp_path):
    folder = edited_copy("llama", tmp_path, rope_scaling={"type": "linear", "factor": 2})
    config = models.load(folder).config
    assert config.rope_base == 5000
    assert dict(config.rope_scaling) == {"rope_type": "linear", "factor": 2}


def test_windows_come_from_either_spelling(tmp_path):
    old = edited_copy("qwen2", tmp_path / "old", drop=["layer_types"])
    off = edited_copy("qwen2", tmp_path / "off", drop=["layer_types"], use_sliding_window=False)
    assert models.load(old).config.windows == tiny("qwen2").config.windows == (None, 8)
    null = edited_copy("qwen2", tmp_path / "null", drop=["layer_types"], sliding_window=None)
    assert models.load(off).config.windows is models.load(null).config.windows is None


def test_end_tokens_come_from_the_generation_config(tmp_path):
    folder = edited_copy("qwen2", tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert models.load(folder).config.stop_ids == (7, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type = 'gemma' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config = .* is not supported"),
        ({"num_local_experts": 8}, "num_local_experts = 8 is not supported"),
        ({"embedding_multiplier": 12.0}, "embedding_multiplier"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"rope_scaling": {"rope_type": "novel"}}, "rope_type = 'novel' is not supported"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "rope_scaling.partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size must be of type int"),
        ({"num_attention_heads": 0}, "num_attention_heads must be positive"),
        ({"intermediate_size": 2**20}, r"gate_proj.weight has shape \(128, 64\)"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.* is not part of a supported model"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        models.load(edited_copy("llama", tmp_path, **changes))


def test_an_unknown_setting_is_named_in_a_warning(tmp_path):
    folder = edited_copy("llama", tmp_path, scale_depth=1.4, _name_or_path="x", tool_version="1")
    with pytest.warns(UserWarning, match="no effect: scale_depth$") as caught:
        assert models.load(folder).config == tiny("llama").config
    assert [warning.filename for warning in caught] == [__file__]


def test_damaged_folders(tmp_path):
    folder = edited_copy("llama", tmp_path)
    shard, index = (
        folder / "model-00002-of-00002.safetensors",
        folder / "model.safetensors.index.json",
    )

    def fails(kind, message):
        with pytest.raises(kind, match=message) as raised:
            models.load(folder)
        assert "\n" not in str(raised.value)

    shard.write_bytes(shard.read_bytes()[:-10])
    fails(ValueError, f"{shard.name}: truncated or corrupt")
    shard.unlink()
    fails(FileNotFoundError, f"shard {shard.name} is missing")
    index.write_text('{"weight_map": {"a": "../other.safetensors"}}')
    fails(ValueError, "outside the model's folder")
    index.rename(folder / "pytorch_model.bin")
    fails(FileNotFoundError, "pickled weights are never read")
    (folder / "config.json").write_text("{")
    fails(ValueError, "config.json: not valid JSON")
    (folder / "config.json").unlink()
    fails(FileNotFoundError, "config.json is missing")
    folder = str(tmp_path / "nowhere")
    fails(FileNotFoundError, "no such folder or file")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"dtype": jnp.int8}, TypeError),
        ({"implementation": "fast"}, ValueError),
        ({"quantize": "q3_k"}, ValueError),
        ({"max_positions": 0}, ValueError),
        ({"shard_axis": "model"}, ValueError),
    ],
)
def test_bad_arguments(options, kind):
    with pytest.raises(kind, match=f"load: {next(iter(options))}"):
        models.load(DATA / "llama", **options)


@pytest.mark.parametrize(("block", "suffix"), [([48, 32], "_scale_inv"), (None, "_scale")])
def test_an_fp8_checkpoint_equals_its_values(block, suffix, tmp_path):
    config, weights = read_folder(DATA / "qwen3")
    rng, stored = np.random.default_rng(0), dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        rows, columns = (
            np.arange(n) // s for n, s in zip(weights[name].shape, block or [999] * 2, strict=True)
        )
        scales = rng.uniform(0.002, 0.004, (rows[-1] + 1, columns[-1] + 1)).astype("f")
        stored[name] = (weights[name] / scales[rows][:, columns]).astype(jnp.float8_e4m3fn)
        stored[name + suffix] = scales if block else scales.reshape(())
        weights[name] = stored[name].astype("f") * scales[rows][:, columns]
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    folder = write_folder(tmp_path / "fp8", config | {"quantization_config": method}, stored)
    model, dense = (
        models.load(folder),
        models.load(write_folder(tmp_path / "dense", config, weights)),
    )
    assert model.layers[0].attention.qkv.weight.get_value().qtype == "FP8"
    models.save(model, tmp_path / "saved")
    jax.tree.map(np.testing.assert_array_equal, read_folder(tmp_path / "saved")[1], weights)
    run = jax.jit(lambda model: model(np.arange(20)))
    assert relative_error(run(model), run(dense)) < 0.02

    del stored[f"model.layers.1.mlp.up_proj.weight{suffix}"]
    with pytest.raises(ValueError, match=r"up_proj\.weight is FP8, but has no weight_scale_inv"):
        models.load(write_folder(folder, config | {"quantization_config": method}, stored))
