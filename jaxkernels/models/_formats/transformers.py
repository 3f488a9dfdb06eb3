"""Checkpoints as transformers saves them: `config.json` and safetensors."""

import dataclasses
import functools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.checkpoint import Checkpoint, Tensor, match_tensors
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.transformers_config import read_config

_DTYPES = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


def open_checkpoint(source: _source.Source) -> Checkpoint:
    # The settings come first, so that an unsupported model is refused before its download.
    config = read_config(_source.folder(source, ["config.json", "generation_config.json"]))
    folder = _source.folder(source, ["model*.safetensors", "model.safetensors.index.json"])
    stored: dict[str, Tensor] = {}
    dtypes = {}
    for path in _weight_files(folder):
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path}: truncated or corrupt safetensors file ({error})") from None
        for name in file.keys():  # noqa: SIM118
            if name.endswith("rotary_emb.inv_freq"):
                continue
            view = file.get_slice(name)
            if view.get_dtype() not in _DTYPES:
                raise ValueError(f"{path}: tensor {name} has unsupported type {view.get_dtype()}")
            dtypes[name] = _DTYPES[view.get_dtype()]
            stored[name] = Tensor(tuple(view.get_shape()), functools.partial(file.get_tensor, name))
    if config.tied_embeddings and "lm_head.weight" in stored:
        # Usually a copy. As in transformers, a head that differs is kept in spite of the setting.
        head, embedding = stored["lm_head.weight"], stored.get("model.embed_tokens.weight")
        if embedding is None or np.array_equal(head.read(), embedding.read()):
            del stored["lm_head.weight"]
        else:
            config = dataclasses.replace(config, tied_embeddings=False)
    tensors = match_tensors(config, stored, folder)
    return Checkpoint(config, tensors, np.dtype(dtypes["model.layers.0.mlp.down_proj.weight"]))


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise FileNotFoundError(
            f"{folder}: model.safetensors is missing (pickled weights are never read)"
        )
    names = set(
        map(str, Settings(_source.read_json(index), index).get("weight_map", dict).values())
    )
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"{index}: the shard {name} lies outside the model's folder")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder}: the shard {name} is missing")
    return [folder / name for name in sorted(names)]
