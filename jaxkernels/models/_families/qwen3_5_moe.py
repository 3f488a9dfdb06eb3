"""Qwen3.5 with experts in every layer, and a shared one that has a gate."""

import dataclasses
from typing import Any

import numpy as np

from jaxkernels.models._config import MAX_WIDTH, Config
from jaxkernels.models._families import mixture, qwen3_5, qwen3_moe
from jaxkernels.models._families.family import Blueprint, Family, Stored
from jaxkernels.models._formats import stacks
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

TENSORS = {
    **qwen3_moe.TENSORS,
    **qwen3_5.OWN_TENSORS,
    **mixture.shared_tensors("mlp.shared_expert"),
    "layers.*.feed_forward.shared_gate": Stored("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
}
OWN: dict[str, Any] = qwen3_5.OWN | {"num_experts": 256, "top_k": 8, "shared_features": 512}


def describe(
    config: Config, num_experts: int, top_k: int, shared_features: int, **own: Any
) -> Blueprint:
    dense = qwen3_5.describe(config, **own)
    experts = dict(
        num_experts=num_experts, top_k=top_k, shared_features=shared_features, shared_gate=True
    )
    layers = [dataclasses.replace(layer, experts=tuple(experts.items())) for layer in dense.layers]
    return dataclasses.replace(dense, layers=layers)


def _with_experts(config: Config, width: int, shared: int, counts: dict[str, Any]) -> Config:
    own = (*config.family_settings, *counts.items(), ("shared_features", shared))
    return dataclasses.replace(config, hidden_features=width, family_settings=own)


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    settings.only("norm_topk_prob", True)
    return _with_experts(
        qwen3_5.from_transformers(settings),
        settings.positive("moe_intermediate_size", int, 512, limit=MAX_WIDTH),
        settings.positive("shared_expert_intermediate_size", int, 512, limit=MAX_WIDTH),
        mixture.read_counts(settings, 256, 8),
    )


def arrange(tensors: dict[str, Tensor], origin: object) -> None:
    qwen3_5.arrange(tensors, origin)
    qwen3_moe.arrange(tensors, origin)


def to_stored(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    return (stacks.split_experts if ".experts." in name else qwen3_5.to_stored)(name, rows)


def to_transformers(config: Config) -> dict[str, Any]:
    own, dense = OWN | dict(config.family_settings), qwen3_5.to_transformers(config)
    return dense | {
        **mixture.write_counts(own, "num_experts"),
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "moe_intermediate_size": dense["intermediate_size"],
        "shared_expert_intermediate_size": own["shared_features"],
    }


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    width = settings.positive("expert_feed_forward_length", int, limit=MAX_WIDTH)
    settings.set_defaults(feed_forward_length=width)
    mixture.split_gguf_gate_up(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
            tensors[name] = tensor.mapped((1, *tensor.shape), np.atleast_2d)
    shared = settings.positive("expert_shared_feed_forward_length", int, limit=MAX_WIDTH)
    counts = mixture.read_gguf_counts(settings)
    return _with_experts(qwen3_5.from_gguf(settings, tensors), width, shared, counts)


FAMILY = Family(
    name="qwen3_5_moe_text",
    wrapper="qwen3_5_moe",
    wrapper_ties=False,
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=describe,
    tensors=TENSORS,
    own_settings=OWN,
    arrange=arrange,
    to_stored=to_stored,
    gguf_architecture="qwen35moe",
    from_gguf=from_gguf,
    restore_gguf=qwen3_5.restore_gguf,
)
