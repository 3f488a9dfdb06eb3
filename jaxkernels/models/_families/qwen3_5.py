"""Qwen3.5: most layers are gated delta nets, and the others attend with a gate on their result."""

import dataclasses
from typing import Any

import numpy as np

from jaxkernels.arrays.block_formats import FORMATS
from jaxkernels.models._config import MAX_HEAD_DIM, MAX_HEADS, Config
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Blueprint, Family, Layer, Stored
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor, split_rows

_NET = {
    "in_qkv": ("in_proj_qkv", "attn_qkv"),
    "in_z": ("in_proj_z", "attn_gate"),
    "in_gates": ("in_proj_b linear_attn.in_proj_a", "ssm_beta ssm_alpha"),
    "conv": ("conv1d", "ssm_conv1d"),
    "log_rates": ("A_log", "ssm_a"),
    "rate_biases": ("dt_bias", "ssm_dt.bias"),
    "norm": ("norm", "ssm_norm"),
    "out_proj": ("out_proj", "ssm_out"),
}
OWN_TENSORS = {
    "layers.*.feed_forward_norm": Stored("post_attention_layernorm", "post_attention_norm"),
    **{f"layers.*.attention.{k}": Stored(f"linear_attn.{a}", b) for k, (a, b) in _NET.items()},
}
# The sizes of `GatedDeltaNet`: transformers' key, the default, and the limit.
_SIZES = {
    "key_heads": ("linear_num_key_heads", 16, MAX_HEADS),
    "value_heads": ("linear_num_value_heads", 32, MAX_HEADS),
    "key_dim": ("linear_key_head_dim", 128, 128),
    "value_dim": ("linear_value_head_dim", 128, MAX_HEAD_DIM),
    "taps": ("linear_conv_kernel_dim", 4, 8),
}
# By default, every fourth layer attends, and RoPE turns a quarter of a head.
OWN: dict[str, Any] = {"attention_layers": None, "rotary_dim": None} | {
    k: v[1] for k, v in _SIZES.items()
}
_KINDS = "linear_attention", "full_attention"


def _attending(config: Config, listed: tuple[int, ...] | None, period: int = 4) -> tuple[int, ...]:
    return tuple(range(period - 1, config.num_layers, period)) if listed is None else listed


def describe(
    config: Config, attention_layers: tuple[int, ...] | None, rotary_dim: int | None, **sizes: int
) -> Blueprint:
    plain = llama.describe(config, rotary_dim or config.head_dim // 4)
    net, attending = tuple(sorted(sizes.items())), _attending(config, attention_layers)
    layers = [
        dataclasses.replace(layer, norm_offset=1.0, output_gate=True)
        if i in attending
        else Layer(norm_offset=1.0, delta_net=net)
        for i, layer in enumerate(plain.layers)
    ]
    return dataclasses.replace(plain, layers=layers, norm_offset=1.0)


def _with_own(config: Config, origin: object, **own: Any) -> Config:
    if own["value_heads"] % own["key_heads"] or own["rotary_dim"] % 2 or not own["rotary_dim"]:
        raise ValueError(
            f"{origin}: expected a whole number of value heads for each key head, and RoPE on an "
            f"even number of elements, got {own['value_heads']}, {own['key_heads']} and "
            f"{own['rotary_dim']}"
        )
    return dataclasses.replace(config, qk_norm=True, family_settings=tuple(sorted(own.items())))


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        vocab_size=248320,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=32768,
    )
    settings.only("attn_output_gate", True)
    settings.only("mamba_ssm_dtype", "float32")
    settings.only("mlp_only_layers", [])
    settings.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    rope = transformers_config.rope_section(settings)
    rope.ignore("mrope_section", "mrope_interleaved")  # Text has one position on all three axes.
    fraction = transformers_config.read_rotary_fraction(settings, rope, 0.25)
    config = transformers_config.read_config(settings, rope)

    usual = _attending(config, None, settings.positive("full_attention_interval", int, 4))
    kinds = settings.get(
        "layer_types", list, [_KINDS[i in usual] for i in range(config.num_layers)]
    )
    if len(kinds) != config.num_layers or any(kind not in _KINDS for kind in kinds):
        raise ValueError(
            f"{settings.name('layer_types')} must hold one of {_KINDS} for each of the "
            f"{config.num_layers} layers, got {kinds!r:.80}"
        )
    return _with_own(
        dataclasses.replace(config, **transformers_config.read_attention_biases(settings)),
        settings.origin,
        attention_layers=tuple(i for i, kind in enumerate(kinds) if kind == _KINDS[1]),
        rotary_dim=int(config.head_dim * fraction),
        **{
            k: settings.positive(key, int, usual, limit=most)
            for k, (key, usual, most) in _SIZES.items()
        },
    )


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    for name, tensor in tensors.items():
        if name.endswith(".conv1d.weight") and tensor.shape[1:-1] == (1,):
            tensors[name] = tensor.mapped(tensor.shape[::2], lambda taps: taps[:, 0])


def to_stored(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: rows[:, None] if name.endswith(".conv1d.weight") else rows}


def to_transformers(config: Config) -> dict[str, Any]:
    own = OWN | dict(config.family_settings)
    rotary_dim = own["rotary_dim"] or config.head_dim // 4
    attending = _attending(config, own["attention_layers"])
    return transformers_config.write_config(config, "Qwen3_5ForCausalLM", rotary_dim) | {
        **{key: own[name] for name, (key, *_) in _SIZES.items()},
        "layer_types": [_KINDS[i in attending] for i in range(config.num_layers)],
        "partial_rotary_factor": rotary_dim / config.head_dim,
        "attention_bias": config.qkv_bias,
    }


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    settings.ignore("rope.dimension_sections")
    rotary_dim = settings.positive("rope.dimension_count", int)
    config = gguf_config.without_mtp_layers(
        settings, tensors, gguf_config.read_config(settings, tensors)
    )
    usual = _attending(config, None, settings.positive("full_attention_interval", int, 4))
    recurs = settings.get("attention.recurrent_layers", list, None)
    value_heads = settings.positive("ssm.time_step_rank", int, limit=MAX_HEADS)
    sizes = {
        "key_heads": settings.positive("ssm.group_count", int, limit=MAX_HEADS),
        "value_heads": value_heads,
        "key_dim": settings.positive("ssm.state_size", int, limit=128),
        "value_dim": max(settings.positive("ssm.inner_size", int) // value_heads, 1),
        "taps": settings.positive("ssm.conv_kernel", int, limit=8),
    }
    if recurs is not None:
        usual = tuple(i for i, is_net in enumerate(recurs[: config.num_layers]) if not is_net)
    config = _with_own(
        config, settings.origin, attention_layers=usual, rotary_dim=rotary_dim, **sizes
    )
    channels = 2 * sizes["key_heads"] * sizes["key_dim"] + value_heads * sizes["value_dim"]
    split_rows(tensors, "attn_qkv_gate.weight", ("attn_qkv.weight", "attn_gate.weight"), channels)
    split_rows(tensors, "ssm_beta_alpha.weight", ("ssm_beta.weight", "ssm_alpha.weight"))
    for name, tensor in tensors.items():  # A block that holds parts of two heads cannot be moved.
        is_mixed = tensor.qtype and sizes["value_dim"] % FORMATS[tensor.qtype].block_size
        if name.endswith(".ssm_out.weight") and is_mixed and value_heads > sizes["key_heads"]:
            tensors[name] = tensor.dequantized()
    return config


def restore_gguf(name: str, rows: np.ndarray, config: Config) -> np.ndarray:
    """The file has the first value head of every key head, then the second, and so on."""
    own, kind = dict(config.family_settings), name.split(".", 2)[-1].removesuffix(".weight")

    def grouped(values: np.ndarray, axis: int = 0) -> np.ndarray:
        heads = own["value_heads"] // own["key_heads"], own["key_heads"], -1
        tiled = values.reshape(*values.shape[:axis], *heads)
        return tiled.swapaxes(axis, axis + 1).reshape(values.shape)

    if kind in ("attn_qkv", "ssm_conv1d"):
        keys, values = np.split(rows, [2 * own["key_heads"] * own["key_dim"]])
        return np.concatenate([keys, grouped(values)])
    if kind in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias"):
        return grouped(rows)
    if kind == "ssm_a":
        return np.log(-grouped(rows))
    if kind == "ssm_out":
        return grouped(rows, 1)
    return rows - 1 if name.endswith("norm.weight") and kind != "ssm_norm" else rows


FAMILY = Family(
    name="qwen3_5_text",
    wrapper="qwen3_5",
    wrapper_ties=False,
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=llama.TENSORS | OWN_TENSORS,
    own_settings=OWN,
    arrange=arrange,
    to_stored=to_stored,
    gguf_architecture="qwen35",
    from_gguf=from_gguf,
    restore_gguf=restore_gguf,
)
