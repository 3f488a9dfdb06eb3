"""The model families, one file each. docs/adding-a-model.md shows how to write another."""

from jaxkernels._core import Checker
from jaxkernels.models._config import Config
from jaxkernels.models._families import (
    deepseek_v3,
    gemma3,
    gpt_oss,
    granitemoe,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
)
from jaxkernels.models._families.family import Blueprint, Family

FAMILIES: dict[str, Family] = {
    file.FAMILY.name: file.FAMILY
    for file in (
        *(llama, mistral, phi3, qwen2, qwen3, gemma3, qwen3_moe, granitemoe, gpt_oss),
        *(deepseek_v3, qwen3_5, qwen3_5_moe),
    )
}


def blueprint_of(config: Config) -> Blueprint:
    check = Checker("Decoder")
    check.choice("config.family", config.family, tuple(FAMILIES))
    if config.windows:
        expected = f"have an entry for each of the {config.num_layers} layers"
        check.that(
            len(config.windows) == config.num_layers, "config.windows", expected, config.windows
        )
    family = FAMILIES[config.family]
    own = dict(config.family_settings)
    for name in own:
        check.choice("a key of config.family_settings", name, tuple(family.own_settings))
    return family.describe(config, **{**family.own_settings, **own})
