"""DeepSeek-V3: latent attention, and after a few dense layers, experts chosen by groups."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxkernels.models._config import MAX_EXPERTS, MAX_HEAD_DIM, MAX_WIDTH, Config
from jaxkernels.models._families import mixture, qwen3_moe
from jaxkernels.models._families.family import Blueprint, Family, Format, Layer, Rope, Stored
from jaxkernels.models._formats import gguf_config, stacks, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

_ATTENTION = {
    "q_direct": ("q_proj", "attn_q"),
    "q_down": ("q_a_proj", "attn_q_a"),
    "q_norm": ("q_a_layernorm", "attn_q_a_norm"),
    "q_up": ("q_b_proj", "attn_q_b"),
    "kv_down": ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    "kv_norm": ("kv_a_layernorm", "attn_kv_a_norm"),
    "kv_up": ("kv_b_proj", "attn_kv_b"),
}
TENSORS = {
    **qwen3_moe.TENSORS,
    **{f"layers.*.attention.{k}": Stored(f"self_attn.{a}", b) for k, (a, b) in _ATTENTION.items()},
    **mixture.shared_tensors("mlp.shared_experts"),
    "layers.*.feed_forward.choice_bias": Stored(
        "mlp.gate.e_score_correction_bias", "exp_probs_b.bias"
    ),
}
# Each setting's key in config.json, its key in GGUF, and its default. The `Config`'s `head_dim` is
# the part of a head that rotates.
_SETTINGS: dict[str, tuple[str, str, Any]] = {
    "q_rank": ("q_lora_rank", "attention.q_lora_rank", 1536),
    "kv_rank": ("kv_lora_rank", "attention.kv_lora_rank", 512),
    "plain_dim": ("qk_nope_head_dim", "", 128),
    "value_dim": ("v_head_dim", "", 128),
    "interleaved": ("rope_interleave", "", True),
    "dense_layers": ("first_k_dense_replace", "leading_dense_block_count", 3),
    "dense_features": ("intermediate_size", "feed_forward_length", 18432),
    "shared_experts": ("n_shared_experts", "expert_shared_count", 1),
    "num_experts": ("n_routed_experts", "expert_count", 256),
    "top_k": ("num_experts_per_tok", "expert_used_count", 8),
    "num_groups": ("n_group", "expert_group_count", 8),
    "top_groups": ("topk_group", "expert_group_used_count", 4),
    "renormalize": ("norm_topk_prob", "expert_weights_norm", True),
    "scale": ("routed_scaling_factor", "expert_weights_scale", 2.5),
}
OWN: dict[str, Any] = {name: default for name, (_, _, default) in _SETTINGS.items()}
_MAY_BE_ZERO = "q_rank", "dense_layers", "shared_experts"
_SOFTMAX, _SIGMOID = 1, 2  # in GGUF


def describe(config: Config, **own: Any) -> Blueprint:
    scaling = dict(config.rope_scaling)
    growth = 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))
    latent = {key: own[key] for key in ("kv_rank", "plain_dim", "value_dim")} | {
        "q_rank": own["q_rank"] or None,
        "rotary_dim": config.head_dim,
        "scale": (own["plain_dim"] + config.head_dim) ** -0.5 * (1 + growth) ** 2,
        "epsilon": 1e-6,
        "use_bias": config.qkv_bias,
    }
    routing = "num_experts", "top_k", "num_groups", "top_groups", "renormalize", "scale"
    experts = {key: own[key] for key in routing} | {"score": "sigmoid", "choice_bias": True}
    experts["shared_features"] = own["shared_experts"] * config.hidden_features
    dense = Layer(latent=tuple(latent.items()), hidden_features=own["dense_features"])
    sparse = Layer(latent=dense.latent, experts=tuple(experts.items()))
    rope = Rope(
        config.head_dim,
        config.rope_base,
        config.rope_scaling,
        config.rope_frequencies,
        own["interleaved"],
    )
    layers = [dense if i < own["dense_layers"] else sparse for i in range(config.num_layers)]
    return Blueprint(layers=layers, ropes={"rope": rope})


def _read_own(settings: Settings, format: Format) -> dict[str, Any]:
    """Those of `_SETTINGS` that this format has a key for."""
    own = {}
    for name, (json_key, gguf_key, default) in _SETTINGS.items():
        key, kind = gguf_key if format == "gguf" else json_key, type(default)
        if not key:
            continue
        if name in _MAY_BE_ZERO and not settings.get(key, int, 0):
            own[name] = 0
        elif kind is bool:
            own[name] = settings.get(key, bool, False)
        else:
            limit = MAX_EXPERTS if name in ("num_experts", "shared_experts") else MAX_WIDTH
            own[name] = settings.positive(key, kind, limit=limit)
    return own


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        vocab_size=129280,
        hidden_size=7168,
        num_hidden_layers=61,
        num_attention_heads=128,
        max_position_embeddings=4096,
        eos_token_id=1,
        **{key: default for key, _, default in _SETTINGS.values()},
    )
    # The hub's files name the code that transformers' own follows, and have settings for it.
    code = settings.section("auto_map").get("AutoModelForCausalLM", str, "")
    if not code.endswith("modeling_deepseek.DeepseekV3ForCausalLM"):
        transformers_config.refuse_own_code(settings)
    for key, value in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
    ):
        settings.only(key, value)
    settings.ignore("ep_size", "aux_loss_alpha", "seq_aux", "output_router_logits", "qk_head_dim")
    settings.ignore("num_nextn_predict_layers", "num_mtp_layers")
    config = transformers_config.read_config(settings)
    settings.only("num_key_value_heads", config.num_heads)
    return dataclasses.replace(
        config,
        head_dim=settings.positive("qk_rope_head_dim", int, 64, limit=MAX_HEAD_DIM),
        hidden_features=settings.positive("moe_intermediate_size", int, 2048, limit=MAX_WIDTH),
        **transformers_config.read_attention_biases(settings),
        family_settings=tuple(sorted(_read_own(settings, "transformers").items())),
    )


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    """A layer with an `eh_proj` is for multi-token prediction, and is left out."""
    skipped = tuple(
        name.removesuffix("eh_proj.weight") for name in tensors if name.endswith(".eh_proj.weight")
    )
    for name in [name for name in tensors if name.startswith(skipped)]:
        del tensors[name]
    qwen3_moe.arrange(tensors, origin)


def to_transformers(config: Config) -> dict[str, Any]:
    own = OWN | dict(config.family_settings)
    return transformers_config.write_config(config, "DeepseekV3ForCausalLM") | {
        **{key: own[name] for name, (key, *_) in _SETTINGS.items()},
        "q_lora_rank": own["q_rank"] or None,
        "qk_rope_head_dim": config.head_dim,
        "moe_intermediate_size": config.hidden_features,
        "attention_bias": config.qkv_bias,
        "scoring_func": "sigmoid",  # for other programs
    }


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    """DeepSeek-V2's files have this architecture too, but another router."""
    is_biased = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    settings.set_defaults(
        expert_gating_func=_SIGMOID if is_biased else _SOFTMAX,
        expert_group_count=1,
        expert_group_used_count=1,
    )
    settings.only("expert_gating_func", _SIGMOID)
    rotary_dim = settings.positive("rope.dimension_count", int, limit=MAX_HEAD_DIM)
    # In newer files, the plain lengths are those of the cache.
    key_dim, value_dim = (
        settings.positive(f"{key}_mla", int, settings.positive(key, int), limit=MAX_HEAD_DIM)
        for key in ("attention.key_length", "attention.value_length")
    )
    settings.values |= dict.fromkeys(("attention.key_length", "attention.value_length"), rotary_dim)
    config = gguf_config.without_mtp_layers(
        settings, tensors, gguf_config.read_config(settings, tensors)
    )
    scaling = dict(config.rope_scaling)
    if (growth := settings.get("rope.scaling.yarn_log_multiplier", float, 0)) and scaling:
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * growth, 6))
    own = _read_own(settings, "gguf") | {"plain_dim": key_dim - rotary_dim, "value_dim": value_dim}
    mixture.split_gguf_gate_up(tensors)
    for name in [name for name in tensors if name.endswith(".attn_k_b.weight")]:
        _join_heads(tensors, name, settings.origin)
    return dataclasses.replace(
        config,
        head_dim=rotary_dim,
        num_kv_heads=config.num_heads,
        hidden_features=settings.positive("expert_feed_forward_length", int, limit=MAX_WIDTH),
        rope_scaling=tuple(sorted(scaling.items())),
        family_settings=tuple(sorted((own | {"interleaved": True}).items())),
    )


def _join_heads(tensors: dict[str, Tensor], name: str, origin: object) -> None:
    """Newer files have each head's keys, transposed, apart from its values."""
    keys, values = tensors.pop(name), tensors.pop(other := name.replace("_k_b", "_v_b"), None)
    if values is None or len(keys.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise ValueError(
            f"{origin}: tensor {name} needs a tensor {other} of the same heads and rank"
        )
    shape = keys.shape[0] * (keys.shape[2] + values.shape[1]), keys.shape[1]
    read = functools.partial(_joined, keys.dequantized(), values.dequantized())
    tensors[name.replace("_k_b", "_kv_b")] = Tensor(
        name, shape, read, None if keys.qtype else keys.dtype
    )


def _joined(keys: Tensor, values: Tensor) -> np.ndarray:
    return np.concatenate([keys.read().swapaxes(1, 2), values.read()], 1).reshape(-1, keys.shape[1])


FAMILY = Family(
    name="deepseek_v3",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings=OWN,
    arrange=arrange,
    to_stored=stacks.split_experts,
    gguf_architecture="deepseek2",
    from_gguf=from_gguf,
)
