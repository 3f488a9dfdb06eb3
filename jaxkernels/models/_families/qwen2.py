"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and perhaps a window in the later layers."""

import dataclasses
from typing import Any

from jaxkernels.models._config import Config
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Family
from jaxkernels.models._formats import transformers_config
from jaxkernels.models._formats.settings import Settings


def read_without_biases(settings: Settings) -> Config:
    """What Qwen3 shares."""
    settings.set_defaults(max_position_embeddings=32768, sliding_window=4096)
    config = transformers_config.read_config(settings)
    settings.ignore("sliding_window")
    window = None
    if settings.get("use_sliding_window", bool, False):
        window = settings.positive("sliding_window", int, None)
    first = settings.get("max_window_layers", int, 28)
    windows = transformers_config.read_windows(
        settings, window, config.num_layers, slides=lambda layer: layer >= first
    )
    return dataclasses.replace(config, windows=windows)


def write_without_biases(config: Config, architecture: str) -> dict[str, Any]:
    windows = transformers_config.write_windows(config)
    windows["use_sliding_window"] = windows["sliding_window"] is not None
    return transformers_config.write_config(config, architecture) | windows


def from_transformers(settings: Settings) -> Config:
    settings.ignore("attention_bias")  # as transformers does
    return dataclasses.replace(read_without_biases(settings), qkv_bias=True)


def to_transformers(config: Config) -> dict[str, Any]:
    return write_without_biases(config, "Qwen2ForCausalLM")


FAMILY = Family(
    name="qwen2",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=llama.describe,
    tensors=llama.TENSORS,
    gguf_architecture="qwen2",
)
