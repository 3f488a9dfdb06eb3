"""Phi-3 and Phi-4: Llama with its projections stored packed, partial rotation, and LongRoPE."""

import dataclasses
from typing import Any

from jaxkernels.models._config import MAX_POSITIONS, Config
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Family, Stored
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

TENSORS = llama.TENSORS | {
    "layers.*.attention.qkv": Stored("self_attn.qkv_proj", "attn_qkv"),
    "layers.*.feed_forward.gate_up": Stored("mlp.gate_up_proj", "ffn_up"),
}


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        eos_token_id=32000,
    )
    # The hub's files name a copy of transformers' own code, and have two settings that it ignores.
    code = settings.section("auto_map").get("AutoModelForCausalLM", str, "")
    if not code.endswith("modeling_phi3.Phi3ForCausalLM"):
        transformers_config.refuse_own_code(settings)
    settings.ignore("full_attn_mod", "interpolate_factor")

    rope = transformers_config.rope_section(settings)
    if rope.values.get("rope_type", rope.values.get("type")) in ("su", "yarn"):  # its old names
        rope.values["rope_type"] = "longrope"
    fraction = transformers_config.read_rotary_fraction(settings, rope, 1.0)

    config = transformers_config.read_config(settings, rope)
    window = settings.positive("sliding_window", int, None)
    windows = transformers_config.read_windows(settings, window, config.num_layers)
    rotary_dim = _checked(int(config.head_dim * fraction), settings.name("partial_rotary_factor"))
    return dataclasses.replace(
        config, windows=windows, family_settings=(("rotary_dim", rotary_dim),)
    )


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    rotary_dim = settings.positive("rope.dimension_count", int, None)
    is_long = "rope_factors_long.weight" in tensors
    config = gguf_config.read_config(settings, tensors, own_rope=is_long)
    rotary_dim = _checked(rotary_dim or config.head_dim, settings.name("rope.dimension_count"))
    config = dataclasses.replace(
        config,
        windows=gguf_config.read_windows(settings, config),
        family_settings=(("rotary_dim", rotary_dim),),
    )
    if not is_long:
        return config

    settings.only("rope.scaling.type", "longrope")
    original = settings.positive("rope.scaling.original_context_length", int, limit=MAX_POSITIONS)
    scaling = {
        "rope_type": "longrope",
        "original_max_position_embeddings": original,
        "factor": config.max_positions / original,
        "attention_factor": settings.positive("rope.scaling.attn_factor", float, 1.0),
    }
    for kind in ("short", "long"):
        name = f"rope_factors_{kind}.weight"
        factors = gguf_config.take_factors(settings, tensors, name, rotary_dim // 2)
        scaling[f"{kind}_factor"] = tuple(factors.tolist())
    return dataclasses.replace(
        config, rope_scaling=tuple(sorted(scaling.items())), max_positions=original
    )


def _checked(rotary_dim: int, setting: str) -> int:
    if rotary_dim < 2 or rotary_dim % 2:
        raise ValueError(f"{setting} must rotate an even part of a head, got {rotary_dim} values")
    return rotary_dim


def to_transformers(config: Config) -> dict[str, Any]:
    rotary_dim = dict(config.family_settings).get("rotary_dim") or config.head_dim
    settings = transformers_config.write_config(config, "Phi3ForCausalLM", rotary_dim)
    original = "original_max_position_embeddings"
    settings[original] = (settings["rope_scaling"] or {}).get(original, config.max_positions)
    settings["partial_rotary_factor"] = rotary_dim / config.head_dim
    return settings | transformers_config.write_windows(config, by_layer=False)


FAMILY = Family(
    name="phi3",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=llama.describe,
    tensors=TENSORS,
    own_settings={"rotary_dim": None},
    gguf_architecture="phi3",
    from_gguf=from_gguf,
)
