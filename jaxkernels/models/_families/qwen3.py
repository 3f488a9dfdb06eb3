"""Qwen3: Qwen2 with a norm on each head of Q and K, in place of the biases."""

import dataclasses
from typing import Any

from jaxkernels.models._config import Config
from jaxkernels.models._families import llama, qwen2
from jaxkernels.models._families.family import Family
from jaxkernels.models._formats import gguf_config, transformers_config
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(head_dim=128)
    config = qwen2.read_without_biases(settings)
    return dataclasses.replace(
        config, qk_norm=True, **transformers_config.read_attention_biases(settings)
    )


def from_gguf(settings: Settings, tensors: dict[str, Tensor]) -> Config:
    return dataclasses.replace(gguf_config.read_config(settings, tensors), qk_norm=True)


def to_transformers(config: Config) -> dict[str, Any]:
    settings = qwen2.write_without_biases(config, "Qwen3ForCausalLM")
    return settings | {"attention_bias": config.qkv_bias}


FAMILY = Family(
    name="qwen3",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=llama.describe,
    tensors=llama.TENSORS,
    gguf_architecture="qwen3",
    from_gguf=from_gguf,
)
