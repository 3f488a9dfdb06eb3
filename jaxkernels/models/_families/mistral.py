"""Mistral: Llama with a sliding window."""

import dataclasses
from typing import Any

from jaxkernels.models._config import Config
from jaxkernels.models._families import llama
from jaxkernels.models._families.family import Family
from jaxkernels.models._formats import transformers_config
from jaxkernels.models._formats.settings import Settings


def from_transformers(settings: Settings) -> Config:
    settings.set_defaults(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
        eos_token_id=2,
    )
    config = transformers_config.read_config(settings)
    window = settings.positive("sliding_window", int, None)
    windows = transformers_config.read_windows(settings, window, config.num_layers)
    return dataclasses.replace(config, windows=windows)


def to_transformers(config: Config) -> dict[str, Any]:
    windows = transformers_config.write_windows(config, by_layer=False)
    return transformers_config.write_config(config, "MistralForCausalLM") | windows


FAMILY = Family(
    name="mistral",
    from_transformers=from_transformers,
    to_transformers=to_transformers,
    describe=llama.describe,
    tensors=llama.TENSORS,
    wrapper="mistral3",
    gguf_architecture="mistral3",  # Files of the earlier models say "llama".
    from_gguf=llama.from_gguf,
    restore_gguf=llama.restore_gguf,
)
