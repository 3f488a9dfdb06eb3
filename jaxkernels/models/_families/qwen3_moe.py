"""Qwen3 with experts in all of its layers, or in some."""

import dataclasses
from typing import Any

from jaxkernels.models._config import MAX_WIDTH, Config
from jaxkernels.models._families import llama, mixture, qwen3
from jaxkernels.models._families.family import Blueprint, Family
from jaxkernels.models._formats import stacks, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor, split_rows

TENSORS = mixture.tensors(
    "mlp.gate", "mlp.experts.gate_proj mlp.experts.up_proj", "mlp.experts.down_proj"
)
OWN: dict[str, Any] = {
    "num_experts": 128,
    "top_k": 8,
    "renormalize": True,
    "dense_layers": (),
    "dense_features": None,
}


def describe(
    config: Config, dense_layers: tuple[int, ...], dense_features: int | None, **experts: Any
) -> Blueprint:
    plain = llama.describe(config)
    dense, sparse = {"hidden_features": dense_features}, {"experts": tuple(sorted(experts.items()))}
    layers = [
        dataclasses.replace(layer, **(dense if i in dense_layers else sparse))  # type: ignore[arg-type]
        for i, layer in enumerate(plain.layers)
    ]
    return dataclasses.replace(plain, layers=layers)


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        num_key_value_heads=4,
        intermediate_size=6144,
        moe_intermediate_size=768,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    config = transformers_config.read_config(settings)
    settings.ignore("sliding_window")
    slides = settings.get("use_sliding_window", bool, False)
    window = settings.positive("sliding_window", int, None) if slides else None
    step = settings.positive("decoder_sparse_step", int, 1)
    listed = settings.get("mlp_only_layers", list, [])
    dense = tuple(i for i in range(config.num_layers) if i in listed or (i + 1) % step)
    own = mixture.read_counts(settings, 128, 8) | {
        "renormalize": settings.get("norm_topk_prob", bool, False),
        "dense_layers": dense,
        "dense_features": config.hidden_features if dense else None,
    }
    return dataclasses.replace(
        config,
        hidden_features=settings.positive("moe_intermediate_size", int, limit=MAX_WIDTH),
        qk_norm=True,
        **transformers_config.read_attention_biases(settings),
        windows=window and (window,) * config.num_layers,
        family_settings=tuple(own.items()),
    )


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    """Files hold each expert apart, or else stacks as transformers 5 keeps them in memory."""
    stacks.join_experts(tensors, origin)
    for name in list(tensors):
        if name.endswith(".experts.down_proj"):
            tensors[f"{name}.weight"] = tensors.pop(name)
    halves = "experts.gate_proj.weight", "experts.up_proj.weight"
    split_rows(tensors, "experts.gate_up_proj", halves)


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    """llama.cpp takes only models with experts in every layer, and weights that sum to 1."""
    mixture.split_gguf_gate_up(tensors)
    return dataclasses.replace(
        qwen3.from_gguf(settings, tensors),
        hidden_features=settings.positive("expert_feed_forward_length", int, limit=MAX_WIDTH),
        family_settings=tuple(mixture.read_gguf_counts(settings).items()),
    )


def to_transformers(config: Config) -> dict[str, Any]:
    own, windows = OWN | dict(config.family_settings), transformers_config.write_windows(config)
    return transformers_config.write_config(config, "Qwen3MoeForCausalLM") | {
        **mixture.write_counts(own, "num_experts"),
        "intermediate_size": own["dense_features"] or config.hidden_features,
        "moe_intermediate_size": config.hidden_features,
        "norm_topk_prob": own["renormalize"],
        "mlp_only_layers": list(own["dense_layers"]),
        "attention_bias": config.qkv_bias,
        "sliding_window": windows["sliding_window"],
        "use_sliding_window": windows["sliding_window"] is not None,
    }


FAMILY = Family(
    name="qwen3_moe",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings=OWN,
    arrange=arrange,
    to_stored=stacks.split_experts,
    gguf_architecture="qwen3moe",
    from_gguf=from_gguf,
)
