"""Model files for the tests to read, and a float64 NumPy decoder to compare with."""

import functools
import json
import re
import shutil
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks for)
import numpy as np
import pytest
import safetensors.numpy

from jaxkernels import models

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def recorded(name):
    """What `record.py` saved from transformers."""
    values = json.loads((DATA / name / "recorded.json").read_text())
    logits = np.load(DATA / name / "logits.npy")
    return values | {"tokens": np.array(values["tokens"]), "logits": logits}


@functools.cache
def tiny(name):
    """Shared between tests, which must not change it."""
    return models.load(DATA / name, dtype="float32")


@functools.cache
def _download_smollm2():
    import huggingface_hub

    try:
        patterns = ["*config.json", "tokenizer.json", "model.safetensors"]
        return Path(huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=patterns))
    except Exception as error:
        return error


def smollm2_folder():
    folder = _download_smollm2()
    if isinstance(folder, Exception):
        pytest.skip(f"{SMOLLM2} is out of reach: {type(folder).__name__}")
    return folder


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def read_folder(folder):
    weights = {}
    for file in sorted(folder.glob("*.safetensors")):
        weights |= safetensors.numpy.load_file(file)
    weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
    return json.loads((folder / "config.json").read_text()), weights


def write_folder(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def edited_copy(name, tmp_path, *, drop=(), **changes):
    folder = Path(shutil.copytree(DATA / name, tmp_path / name))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config if k not in drop}))
    return folder


def random_model(kind, *, width, hidden, heads, kv_heads, head_dim, vocab=96):
    """One layer, untied."""
    config = dict(
        model_type=kind,
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=64,
        rms_norm_eps=1e-6,
        rope_theta=1e4,
    )
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (heads * head_dim, width),
        "self_attn.k_proj": (kv_heads * head_dim, width),
        "self_attn.v_proj": (kv_heads * head_dim, width),
        "self_attn.o_proj": (width, heads * head_dim),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    if kind == "qwen3":
        layer |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (vocab, width), "lm_head": (vocab, width)}
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in (shapes | {"model.norm": (width,)}).items():
        values = rng.normal(1, 0.2, shape) if "norm" in name else rng.normal(0, width**-0.5, shape)
        weights[name + ".weight"] = values.astype(np.float32)
    return config, weights


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config):
    rope = config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta"), **rope.get("full_attention", rope)}


def oracle_logits(config, weights, tokens):
    """One sequence's logits, with unscaled RoPE and no window."""
    w = {name: weight.astype(np.float64) for name, weight in weights.items()}
    length, size = len(tokens), _head_dim(config)
    frequencies = _rope(config)["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = np.exp(1j * np.arange(length)[:, None, None] * frequencies)

    def norm(x, name):
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + config["rms_norm_eps"]) * w[name + ".weight"]

    def dense(x, name):
        return x @ w[name + ".weight"].T + w.get(name + ".bias", 0)

    def heads(x, name):
        x = dense(x, name + "_proj").reshape(length, -1, size)
        if name + "_norm.weight" in w:
            x = norm(x, name + "_norm")
        if not name.endswith("v"):
            pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
            x = np.concatenate([pairs.real, pairs.imag], axis=-1)
        return np.repeat(x, config["num_attention_heads"] // x.shape[1], axis=1)

    x = w["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}." for i in range(config["num_hidden_layers"])):
        y = norm(x, layer + "input_layernorm")
        q, k, v = (heads(y, f"{layer}self_attn.{part}") for part in "qkv")
        scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(size)
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        y = np.einsum("hqk,khd->qhd", odds / odds.sum(axis=-1, keepdims=True), v)
        x = x + dense(y.reshape(length, -1), layer + "self_attn.o_proj")
        y = norm(x, layer + "post_attention_layernorm")
        gate, up = dense(y, layer + "mlp.gate_proj"), dense(y, layer + "mlp.up_proj")
        x = x + dense(gate / (1 + np.exp(-gate)) * up, layer + "mlp.down_proj")
    return dense(
        norm(x, "model.norm"), "lm_head" if "lm_head.weight" in w else "model.embed_tokens"
    )


def _architecture(config):
    kind = config["model_type"]
    other = {
        "mistral": "llama",
        "gemma3_text": "gemma3",
        "qwen3_moe": "qwen3moe",
        "gpt_oss": "gpt-oss",
    }
    return other.get(kind, kind)


def gguf_names(config, weights):
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[_architecture(config)]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    found = {name: names.get_name(name, try_suffixes=(".weight", ".bias")) for name in weights}
    if config["model_type"] == "gpt_oss":
        return {k: v.replace("ffn_norm", "post_attention_norm") for k, v in found.items()}
    return found


def as_llama_cpp_stacks(weights):
    """Experts as llama.cpp's converter leaves them: [E, out, in], with the gates apart."""
    stacks = {}
    for name, weight in sorted(weights.items()):
        layer = re.match(r"(model.layers.\d+.)?", name)[0] + "mlp.experts."
        kind, is_oss = "bias" if name.endswith("bias") else "weight", "_proj." not in name
        if found := re.search(r"experts\.\d\.(\w+)", name):
            stacks.setdefault(f"{layer}{found[1]}.weight", []).append(weight)
        elif "input_linear" in name:
            stacks[layer + "gate_proj.weight"], stacks[layer + "up_proj.weight"] = np.split(
                weight, 2, 1
            )
        elif "output_linear" in name:
            stacks[layer + "down_proj.weight"] = weight
        elif ".experts." in name and is_oss:
            weight = weight.swapaxes(1, -1)
            parts = (
                {"down": weight}
                if "down" in name
                else {"gate": weight[:, ::2], "up": weight[:, 1::2]}
            )
            stacks |= {f"{layer}{part}_proj.{kind}": rows for part, rows in parts.items()}
        else:
            stacks[name.replace("sinks", "sinks.weight")] = weight
    return {name: np.array(stack) for name, stack in stacks.items()}


def stacked_experts(weights):
    """Qwen's experts as transformers 5 has them in memory."""
    weights = as_llama_cpp_stacks(weights)
    for layer in [
        name.removesuffix("up_proj.weight") for name in weights if ".experts.up_" in name
    ]:
        gate, up, down = (
            weights.pop(f"{layer}{part}_proj.weight") for part in ("gate", "up", "down")
        )
        weights |= {layer + "gate_up_proj": np.hstack([gate, up]), layer + "down_proj": down}
    return weights


def gguf_row_order(config, name, rows):
    """Row `i` of the GGUF tensor is row `order[i]` of transformers'."""
    order, size = np.arange(rows), _head_dim(config)
    if _architecture(config) in ("llama", "granitemoe") and ("q_proj" in name or "k_proj" in name):
        return order - order % size + order % size // 2 + order % 2 * (size // 2)
    return order


def _encode(weight, qtype):
    try:
        return gguf.quants.quantize(weight, qtype)
    except NotImplementedError:
        pass
    # gguf cannot write this type, so take random blocks whose values have the right size.
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[qtype]
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (4000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[
            np.abs(gguf.quants.dequantize(blocks, qtype)).max(axis=1) < 3 * weight.std()
        ]
    return rng.choice(blocks, weight.size // block_size).reshape(len(weight), -1)


def write_gguf(
    path, config, weights, types="F32", *, tokenizer=None, pre=None, edit=None, **writer_options
):
    """Returns the weights as the file holds them. `types` is one type, or one for each role."""
    writer = gguf.GGUFWriter(path, _architecture(config), **writer_options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "llama3":
        writer.add_tensor("rope_freqs.weight", _llama3_factors(rope, _head_dim(config)))
    _add_family_settings(writer, config)
    if tokenizer:
        _add_tokenizer(writer, tokenizer, pre, config)

    stored = {}
    for name, gguf_name in gguf_names(config, weights).items():
        weight, role = weights[name], gguf_name.split(".")[-2]
        kind = types if isinstance(types, str) else types.get(role, "Q8_0")
        is_matrix = weight.ndim > 1 and name.endswith("weight") and role != "ffn_gate_inp"
        qtype = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        order = gguf_row_order(config, name, len(weight))
        offset = config["model_type"] == "gemma3_text" and "norm" in name
        data = _encode(weight[order] + offset, qtype)
        writer.add_tensor(gguf_name, data, raw_dtype=qtype)
        stored[name] = gguf.quants.dequantize(data, qtype)[np.argsort(order)] - offset
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return stored


def _add_family_settings(writer, config):
    kind, rope = config["model_type"], _rope(config)
    if "num_experts_per_tok" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if kind in ("qwen3_moe", "gpt_oss"):
        writer.add_expert_feed_forward_length(
            config.get("moe_intermediate_size", config["intermediate_size"])
        )
    if kind == "granitemoe":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if kind in ("mistral", "phi3", "gemma3_text", "gpt_oss"):
        writer.add_sliding_window(config["sliding_window"] or 0)
    if kind == "gemma3_text":
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        writer.add_array("gemma3.attention.sliding_window_pattern", slides)
        local = config["rope_parameters"]["sliding_attention"]
        writer.add_float32("gemma3.rope.freq_base_swa", local["rope_theta"])
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "phi3":
        original = config["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_dimension_count(int(_head_dim(config) * rope["partial_rotary_factor"]))
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(np.sqrt(1 + np.log(stretch) / np.log(original)))
        for name in ("long", "short"):
            writer.add_tensor(f"rope_factors_{name}.weight", np.float32(rope[f"{name}_factor"]))


def _llama3_factors(rope, size):
    frequencies = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _add_tokenizer(writer, folder, pre, config):
    definition = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges = definition["model"]["vocab"], definition["model"]["merges"]
    control = {token["content"] for token in definition["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in control else 1 for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(config["eos_token_id"])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    if settings.get("bos_token"):
        writer.add_bos_token_id(config["bos_token_id"])
    template = settings.get("chat_template") or (folder / "chat_template.jinja").read_text()
    writer.add_chat_template(template)
