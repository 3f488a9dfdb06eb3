"""Gemma 3.

Every norm scales by `1 + weight`, and each sublayer has one after it as well as before. Most layers
are local: they see a window, and have a RoPE table of their own.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxkernels.models._config import Config
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Blueprint, Family, Layer, Rope, Stored
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

TENSORS = llama.TENSORS | {
    "layers.*.attention_post_norm": Stored("post_attention_layernorm", "post_attention_norm"),
    "layers.*.feed_forward_norm": Stored("pre_feedforward_layernorm", "ffn_norm"),
    "layers.*.feed_forward_post_norm": Stored("post_feedforward_layernorm", "post_ffw_norm"),
}
_GLOBAL_EVERY = 6
_LOCAL_BASE = 10000.0
_LAYERS_OF_27B = 62


def describe(
    config: Config,
    attention_scale: float | None,
    local_rope_base: float,
    local_rope_scaling: tuple[tuple[str, Any], ...],
    logit_softcap: float | None,
) -> Blueprint:
    plain = llama.describe(config)
    ropes = dict(plain.ropes)
    if config.windows:
        ropes["local_rope"] = Rope(config.head_dim, local_rope_base, local_rope_scaling)
    layers = [
        Layer(
            rope="rope" if layer.window is None else "local_rope",
            window=layer.window,
            scale=attention_scale or config.head_dim**-0.5,
            activation="geglu",
            norm_offset=1.0,
            post_norms=True,
        )
        for layer in plain.layers
    ]
    return Blueprint(
        layers=layers,
        ropes=ropes,
        embedding_scale=math.sqrt(config.features),
        norm_offset=1.0,
        logit_softcap=logit_softcap,
    )


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        vocab_size=262208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        sliding_window=4096,
        tie_word_embeddings=True,
        eos_token_id=1,
    )
    settings.only("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    settings.ignore("hidden_act")  # as transformers does

    # Before version 5, transformers wrote the three top-level keys that are read here.
    ropes = settings.section("rope_parameters")
    full, local = ropes.section("full_attention"), ropes.section("sliding_attention")
    for key in ropes.unread():
        ropes.only(key)
    full.values |= settings.section("rope_scaling").values
    full.set_defaults(rope_theta=settings.positive("rope_theta", float, 1e6))
    local.set_defaults(rope_theta=settings.positive("rope_local_base_freq", float, _LOCAL_BASE))

    config = transformers_config.read_config(settings, full)
    period = settings.positive("sliding_window_pattern", int, _GLOBAL_EVERY)
    window = settings.positive("sliding_window", int, None)
    local_base, local_scaling = transformers_config.read_rope(settings, local)
    own = {
        "attention_scale": settings.positive("query_pre_attn_scalar", float, 256.0) ** -0.5,
        "local_rope_base": local_base,
        "local_rope_scaling": local_scaling,
        "logit_softcap": settings.positive("final_logit_softcapping", float, None),
    }
    return dataclasses.replace(
        config,
        qk_norm=True,
        **transformers_config.read_attention_biases(settings),
        windows=transformers_config.read_windows(
            settings, window, config.num_layers, slides=lambda layer: (layer + 1) % period > 0
        ),
        family_settings=tuple(own.items()),
    )


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    config = gguf_config.read_config(settings, tensors)
    # The files lack `query_pre_attn_scalar`. It is the head size but in the largest model.
    is_largest = config.num_layers == _LAYERS_OF_27B
    scalar = config.features / config.num_heads if is_largest else config.head_dim
    own = {
        "attention_scale": scalar**-0.5,
        "local_rope_base": settings.positive("rope.freq_base_swa", float, _LOCAL_BASE),
        "local_rope_scaling": (),
        "logit_softcap": settings.get("final_logit_softcapping", float, 0) or None,
    }
    return dataclasses.replace(
        config,
        qk_norm=True,
        windows=gguf_config.read_windows(settings, config, global_every=_GLOBAL_EVERY),
        family_settings=tuple(own.items()),
    )


def restore_gguf(name: str, rows: np.ndarray, config: Config) -> np.ndarray:
    """The file's norms hold `1 + weight`."""
    return (rows - 1).astype(rows.dtype) if name.endswith("norm.weight") else rows


def to_transformers(config: Config) -> dict[str, Any]:
    own = {**FAMILY.own_settings, **dict(config.family_settings)}
    settings = transformers_config.write_config(config, "Gemma3ForCausalLM")
    settings["rope_local_base_freq"] = own["local_rope_base"]
    if own["local_rope_scaling"]:  # which only transformers 5 can say
        local = dict(own["local_rope_scaling"], rope_theta=own["local_rope_base"])
        settings["rope_parameters"] = {"sliding_attention": local}
    scalar = (own["attention_scale"] or config.head_dim**-0.5) ** -2
    settings["query_pre_attn_scalar"] = (
        round(scalar) if abs(scalar - round(scalar)) < 1e-9 else scalar
    )
    settings["final_logit_softcapping"] = own["logit_softcap"]
    settings["attention_bias"] = config.qkv_bias
    return settings | transformers_config.write_windows(config)


FAMILY = Family(
    name="gemma3_text",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings={
        "attention_scale": None,
        "local_rope_base": _LOCAL_BASE,
        "local_rope_scaling": (),
        "logit_softcap": None,
    },
    wrapper="gemma3",
    gguf_architecture="gemma3",
    from_gguf=from_gguf,
    restore_gguf=restore_gguf,
)
