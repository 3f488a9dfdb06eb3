"""Granite with experts: Llama's attention, and four constant factors."""

import dataclasses
from typing import Any

from jaxkernels.models._config import Config
from jaxkernels.models._families import llama, mixture
from jaxkernels.models._families.family import Blueprint, Family
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

_NAMES = {
    "router.layer": "router",
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
}
TENSORS = mixture.tensors(*(f"block_sparse_moe.{name}" for name in _NAMES))
# transformers' name for each factor, and llama.cpp's.
_FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
OWN: dict[str, Any] = {"num_experts": 8, "top_k": 2, **dict.fromkeys(_FACTORS, 1.0)}


def describe(
    config: Config,
    embedding_multiplier: float,
    residual_multiplier: float,
    attention_multiplier: float,
    logits_scaling: float,
    **experts: Any,
) -> Blueprint:
    """Each sublayer's result is multiplied by m before it joins the stream. Only norms read the
    stream, so we keep it divided by m instead, which changes nothing but their epsilon."""
    plain, options = llama.describe(config), tuple(sorted(experts.items()))
    return dataclasses.replace(
        plain,
        layers=[
            dataclasses.replace(x, scale=attention_multiplier, experts=options)
            for x in plain.layers
        ],
        embedding_scale=embedding_multiplier / residual_multiplier,
        eps=config.eps / residual_multiplier**2,
        logit_scale=1 / logits_scaling,
    )


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(eos_token_id=2)
    own = mixture.read_counts(settings, 8, 2) | {
        key: settings.positive(key, float, 1.0) for key in _FACTORS
    }
    return dataclasses.replace(
        transformers_config.read_config(settings),
        **transformers_config.read_attention_biases(settings),
        family_settings=tuple(own.items()),
    )


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    """Also takes the names that transformers 5 has in memory."""
    for name in list(tensors):
        layer, module, rest = name.removesuffix(".weight").partition("block_sparse_moe.")
        for stored, in_memory in _NAMES.items():
            if rest == in_memory:
                tensors.setdefault(f"{layer}{module}{stored}.weight", tensors.pop(name))


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    settings.only("rope.scaling.finetuned", True)  # For Granite, false means that there is no RoPE.
    config = gguf_config.read_config(settings, tensors)
    defaults = dict.fromkeys(_FACTORS, 1.0) | {"attention_multiplier": config.head_dim**-0.5}
    factors = {key: settings.positive(_FACTORS[key], float, defaults[key]) for key in _FACTORS}
    return dataclasses.replace(
        config, family_settings=tuple((mixture.read_gguf_counts(settings) | factors).items())
    )


def to_transformers(config: Config) -> dict[str, Any]:
    own = OWN | dict(config.family_settings)
    return transformers_config.write_config(config, "GraniteMoeForCausalLM") | {
        **mixture.write_counts(own),
        **{key: own[key] for key in _FACTORS},
        "attention_bias": config.qkv_bias,
    }


FAMILY = Family(
    name="granitemoe",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings=OWN,
    arrange=arrange,
    gguf_architecture="granitemoe",
    from_gguf=from_gguf,
    restore_gguf=llama.restore_gguf,
)
