"""Checkpoints as llama.cpp saves them."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from jaxkernels.models._config import ARCHITECTURES, Config
from jaxkernels.models._formats import gguf_file
from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.checkpoint import Checkpoint, Tensor, match_tensors
from jaxkernels.models._formats.gguf_file import StoredTensor
from jaxkernels.models._formats.settings import Settings

_DENSE = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

# The architecture's keys that are read below, or that say nothing about the computation.
_KNOWN_KEYS = {
    *("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"),
    *("rope.scale_linear", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.finetuned"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast"),
    *("rope.scaling.yarn_beta_slow", "tensor_data_layout", "use_parallel_residual"),
}
# Any other key is refused, unless it has one of these values.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
}


def open_checkpoint(source: _source.Source) -> Checkpoint:
    files = _source.gguf_files(source)
    settings, stored = _read_shards(files)
    architecture = settings.get("general.architecture", str)
    settings.only("general.architecture", *ARCHITECTURES)
    config = _read_config(settings, architecture, stored)
    if "rope_freqs.weight" in stored:
        config = _with_rope_factors(config, stored.pop("rope_freqs.weight"), files[0])

    heads = {"attn_q": config.num_heads, "attn_k": config.num_kv_heads}
    tensors = {}
    for name, tensor in stored.items():
        tensors[name] = _describe(tensor, files[0])
        role = name.rpartition(".")[0].rpartition(".")[2]
        if architecture == "llama" and role in heads:
            read = functools.partial(_unpermuted, tensors[name], heads[role])
            tensors[name] = tensors[name]._replace(read=read)
    matched = match_tensors(config, tensors, files[0], _stored_name)

    types = {tensor.qtype.name for tensor in stored.values() if len(tensor.shape) == 2}
    if decoded := types - _DENSE.keys() - set(jk.QuantizedTensor.QTYPES):
        warnings.warn(
            f"{files[0]}: there is no kernel for {', '.join(sorted(decoded))}, so tensors of such "
            "types are loaded dense, which takes more memory",
            stacklevel=3,
        )
    dtype = jnp.bfloat16
    if types <= _DENSE.keys():
        dtype = _DENSE[stored["blk.0.ffn_down.weight"].qtype.name]
    return Checkpoint(config, matched, np.dtype(dtype))


def _read_shards(files: list[Path]) -> tuple[Settings, dict[str, StoredTensor]]:
    shards = [gguf_file.read(file) for file in files]
    stored = {}
    for index, (settings, tensors) in enumerate(shards):
        number = settings.get("split.no", int, 0)
        count = settings.get("split.count", int, 0) or 1
        if (number, count) != (index, len(files)):
            raise ValueError(
                f"{settings.origin}: holds shard {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, with the other shards beside it"
            )
        for tensor in tensors:
            if tensor.name in stored:
                raise ValueError(f"{settings.origin}: tensor {tensor.name} is in two shards")
            stored[tensor.name] = tensor
    return shards[0][0], stored


def _read_config(settings: Settings, architecture: str, stored: dict[str, StoredTensor]) -> Config:
    prefix = f"{architecture}."
    for key in settings.values:
        if key.startswith(prefix) and key.removeprefix(prefix) not in _KNOWN_KEYS:
            settings.only(key, *_NEUTRAL.get(key.removeprefix(prefix), ()))
    if "token_embd.weight" not in stored:
        raise ValueError(f"{settings.origin}: tensor token_embd.weight is missing")

    features = settings.positive(prefix + "embedding_length", int)
    num_heads = settings.positive(prefix + "attention.head_count", int)
    head_dim = settings.positive(prefix + "attention.key_length", int, features // num_heads)
    settings.only(prefix + "attention.value_length", head_dim)
    settings.only(prefix + "rope.dimension_count", head_dim)
    max_positions = settings.positive(prefix + "context_length", int)
    ends = [settings.ids(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    return Config(
        vocab_size=stored["token_embd.weight"].shape[0],
        features=features,
        hidden_features=settings.positive(prefix + "feed_forward_length", int),
        num_layers=settings.positive(prefix + "block_count", int),
        num_heads=num_heads,
        num_kv_heads=settings.positive(prefix + "attention.head_count_kv", int, num_heads),
        head_dim=head_dim,
        max_positions=max_positions,
        eps=settings.positive(prefix + "attention.layer_norm_rms_epsilon", float),
        qk_norm=architecture == "qwen3",
        qkv_bias="blk.0.attn_q.bias" in stored,
        out_bias="blk.0.attn_output.bias" in stored,
        mlp_bias="blk.0.ffn_up.bias" in stored,
        tied_embeddings="output.weight" not in stored,
        rope_base=settings.positive(prefix + "rope.freq_base", float, 10000.0),
        rope_scaling=tuple(sorted(_rope_scaling(settings, prefix, max_positions).items())),
        stop_ids=tuple(dict.fromkeys(token for ids in ends for token in ids)),
    )


def _rope_scaling(settings: Settings, prefix: str, max_positions: int) -> dict[str, Any]:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    key = prefix + "rope.scaling."
    settings.only(key + "type", "none", "linear", "yarn")
    kind = settings.get(key + "type", str, "linear")
    factor = settings.get(
        key + "factor", float, settings.get(prefix + "rope.scale_linear", float, 0)
    )
    if kind == "none" or factor in (0, 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = settings.positive(key + "original_context_length", int, max_positions)
        scaling["original_max_position_embeddings"] = original
        for beta in ("beta_fast", "beta_slow"):
            if f"{key}yarn_{beta}" in settings.values:
                scaling[beta] = settings.positive(f"{key}yarn_{beta}", float)
    return scaling


def _with_rope_factors(config: Config, tensor: StoredTensor, origin: Path) -> Config:
    """Llama 3 files store their scaling as a divisor for each frequency."""
    pairs = config.head_dim // 2
    fits = (tensor.qtype.name, tensor.shape) == ("F32", (pairs,))
    if not fits or not np.all((factors := tensor.data.view(np.float32)) > 0):
        raise ValueError(f"{origin}: tensor {tensor.name} must hold {pairs} positive F32 factors")
    frequencies = config.rope_base ** (-np.arange(pairs) / pairs) / factors
    return dataclasses.replace(config, rope_frequencies=tuple(frequencies.tolist()))


def _stored_name(name: str) -> str:
    for theirs, ggml in _NAMES.items():
        name = name.replace(theirs, ggml)
    return name


def _describe(tensor: StoredTensor, origin: Path) -> Tensor:
    shape, kind = tensor.shape, tensor.qtype
    if kind.name in _DENSE:
        return Tensor(shape, lambda: tensor.data.view(_DENSE[kind.name]).copy())
    if kind.name in jk.QuantizedTensor.QTYPES and len(shape) == 2:
        return Tensor(shape, lambda: tensor.data, kind.name)
    try:
        gguf.quants.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise ValueError(
            f"{origin}: tensor {tensor.name} has unsupported type {kind.name}"
        ) from None
    return Tensor(shape, lambda: gguf.quants.dequantize(tensor.data, kind), decoded=True)


def _unpermuted(tensor: Tensor, num_heads: int) -> np.ndarray:
    """A Llama file interleaves the two halves of each Q and K head, for adjacent-pair RoPE."""
    rows = tensor.read()
    by_pair = rows.reshape(num_heads, -1, 2, *rows.shape[1:])
    return by_pair.swapaxes(1, 2).reshape(rows.shape)
