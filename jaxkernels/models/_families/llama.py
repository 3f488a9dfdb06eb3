"""Llama, and the layers and tensor names that the other families start from."""

import dataclasses
from typing import Any

import numpy as np

from jaxkernels.models._config import Config
from jaxkernels.models._families.family import Blueprint, Family, Layer, Rope, Stored
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

TENSORS = {
    "embedding": Stored("model.embed_tokens.weight", "token_embd.weight"),
    "layers.*.attention_norm": Stored("input_layernorm", "attn_norm"),
    "layers.*.attention.qkv": Stored(
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "attn_q attn_k attn_v"
    ),
    "layers.*.attention.q_norm": Stored("self_attn.q_norm", "attn_q_norm"),
    "layers.*.attention.k_norm": Stored("self_attn.k_norm", "attn_k_norm"),
    "layers.*.attention.out": Stored("self_attn.o_proj", "attn_output"),
    "layers.*.feed_forward_norm": Stored("post_attention_layernorm", "ffn_norm"),
    "layers.*.feed_forward.gate_up": Stored("mlp.gate_proj mlp.up_proj", "ffn_gate ffn_up"),
    "layers.*.feed_forward.down": Stored("mlp.down_proj", "ffn_down"),
    "norm": Stored("model.norm", "output_norm"),
    "head": Stored("lm_head", "output"),
}


def describe(config: Config, rotary_dim: int | None = None) -> Blueprint:
    size = rotary_dim or config.head_dim
    return Blueprint(
        layers=[Layer(window=window) for window in config.windows or [None] * config.num_layers],
        ropes={"rope": Rope(size, config.rope_base, config.rope_scaling, config.rope_frequencies)},
    )


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(eos_token_id=2)
    config = transformers_config.read_config(settings)
    return dataclasses.replace(
        config,
        **transformers_config.read_attention_biases(settings),
        mlp_bias=settings.get("mlp_bias", bool, False),
        windows=transformers_config.read_windows(settings, None, config.num_layers),
    )


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    """Most Mistral files have this architecture too."""
    config = gguf_config.read_config(settings, tensors)
    return dataclasses.replace(config, windows=gguf_config.read_windows(settings, config))


def restore_gguf(name: str, rows: np.ndarray, config: Config) -> np.ndarray:
    """The file interleaves the two halves of each Q and K head, for RoPE on adjacent pairs."""
    if name.split(".")[-2] not in ("attn_q", "attn_k"):
        return rows
    by_pair = rows.reshape(-1, config.head_dim // 2, 2, *rows.shape[1:])
    return by_pair.swapaxes(1, 2).reshape(rows.shape)


def to_transformers(config: Config) -> dict[str, Any]:
    biases = {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}
    return transformers_config.write_config(config, "LlamaForCausalLM") | biases


FAMILY = Family(
    name="llama",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    gguf_architecture="llama",
    from_gguf=from_gguf,
    restore_gguf=restore_gguf,
)
