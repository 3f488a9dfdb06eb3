"""From a `Decoder` to a folder that transformers loads, one weight at a time."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.typing import Dtype

import jaxkernels as jk
from jaxkernels._core import Checker
from jaxkernels.models._config import Config
from jaxkernels.models._decoder import Decoder
from jaxkernels.models._families import FAMILIES, blueprint_of
from jaxkernels.models._families.family import Family
from jaxkernels.models._formats import peft, transformers
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.source import Source
from jaxkernels.models._formats.writing import on_host
from jaxkernels.models._lora import lora_disabled
from jaxkernels.models._parameters import Parameter, by_part, by_shard, parameters
from jaxkernels.models._peft import stored_adapters
from jaxkernels.nnx import ChoiceBias


def save(
    model: Decoder, folder: Source, *, dtype: Dtype | None = None, overwrite: bool = False
) -> None:
    """Writes `config.json` and safetensors into `folder`, as transformers and `load` read them.

    Adapters are merged into their weights, and quantised weights are dequantised. No tokenizer is
    written. An interrupted call leaves the folder as it was.

    Args:
      dtype: of the stored weights. By default each dense one keeps its own, and quantised ones
        take the activations'.
      overwrite: replace a model that the folder already holds. Its other files stay.

    >>> from flax import nnx
    >>> from jaxkernels import models
    >>> config = models.Config(
    ...     vocab_size=32, features=16, hidden_features=32, num_layers=1,
    ...     num_heads=2, num_kv_heads=1, head_dim=8, max_positions=64,
    ... )
    >>> models.save(models.Decoder(config, rngs=nnx.Rngs(0)), "my-model")
    >>> models.load("my-model").config == config
    True
    """
    dtype = None if dtype is None else Checker("save").float_dtype("dtype", dtype)
    if Path(folder, peft.SETTINGS).expanduser().exists():
        raise FileExistsError(
            f"save: {folder} holds {peft.SETTINGS}, whose adapter would be put on the saved model "
            "whenever that is loaded; name another folder"
        )
    family, settings = _in_terms_of_transformers(model.config)
    adapters = stored_adapters("save", model, family)
    base = nnx.clone(model)
    with lora_disabled(base):
        found = list(parameters(base))
    for parameter in found:
        if family.entry(parameter.path) not in family.tensors:
            raise ValueError(f"save: a {family.name} model has no place for {parameter.path}")

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for parameter in found:
            names = family.stored_names(parameter.path, "transformers")
            rows, stored_dtype = _dense(parameter, model.dtype)
            if dtype is not None and not isinstance(parameter.variable, ChoiceBias):
                stored_dtype = dtype
            parts = by_part(rows, parameter.parts, parameter.shards, parameter.axis)
            parts = parts if len(names) > 1 else [np.concatenate(parts, parameter.axis)]
            for name, part in zip(names, parts, strict=True):
                if factors := adapters.get(name.removesuffix(".weight")):
                    part = part + factors.scale * factors.b @ factors.a
                yield from family.to_stored(name, part.astype(stored_dtype)).items()

    embedding = model.embedding.get_value()
    settings["dtype"] = np.dtype(dtype or getattr(embedding, "dtype", model.dtype)).name
    transformers.write(folder, settings, tensors(), overwrite)


def _dense(parameter: Parameter, activations: Any) -> tuple[np.ndarray, Any]:
    """A parameter's values, and the type to store them in."""
    value = jax.tree.map(on_host, parameter.variable.get_value())
    if isinstance(value, np.ndarray):
        return value, value.dtype
    runs = value if isinstance(value, tuple) else [value]
    with jax.set_mesh(None):
        runs = [
            np.asarray(run if isinstance(run, np.ndarray) else jk.dequantize(run)) for run in runs
        ]
    return by_shard(runs, parameter.shards, parameter.axis), activations


def _computation(config: Config) -> Any:
    """What two configs must share to be the same model, but for how they spell RoPE's scaling."""
    blueprint = blueprint_of(config)
    ropes = {name: (rope.rotary_dim, rope.interleaved) for name, rope in blueprint.ropes.items()}
    unsaid = dict.fromkeys(("family", "family_settings", "windows", "stop_ids", "max_positions"))
    unsaid |= dict.fromkeys(("rope_scaling", "rope_frequencies"))
    return vars(config) | unsaid, vars(blueprint) | {"ropes": ropes}


def _in_terms_of_transformers(config: Config) -> tuple[Family, dict[str, Any]]:
    """The model's own family if that can describe it. A GGUF file's may not: Mistral's is Llama."""
    for family in sorted(FAMILIES.values(), key=lambda family: family.name != config.family):
        if settings := family.to_transformers(config):
            try:
                read_back = family.from_transformers(Settings(settings, "save"))
            except ValueError:
                continue
            read_back = dataclasses.replace(read_back, family=family.name)
            if _computation(read_back) == _computation(config):
                return family, {"model_type": family.name, **settings}
    raise ValueError(f"save: no model of transformers that is known here computes {config}")
