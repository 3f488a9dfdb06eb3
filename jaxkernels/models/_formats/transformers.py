"""Checkpoints as transformers saves them: `config.json` and safetensors."""

import functools
import glob
import re
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What comes before a name depends on the class that saved it, and on transformers' version.
_PREFIX = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
# Tensors that the text does not depend on: those for images, and buffers that old versions saved.
_UNUSED = re.compile(r"^(vision_tower|multi_modal_projector)\.|(rotary_emb\.\w+|position_ids)$")


def read_settings(source: _source.Source) -> tuple[Settings, Settings]:
    """`config.json` and `generation_config.json`. No weight is downloaded yet."""
    config, generation, adapter = "config.json", "generation_config.json", "adapter_config.json"
    folder = _source.folder(source, [config, generation, adapter])
    if (folder / adapter).exists():
        raise ValueError(
            f"{source}: holds {adapter}, and PEFT adapters cannot be loaded; merge the adapter "
            "with PEFT's merge_and_unload and save the result, or load the base model from a "
            "folder without that file"
        )
    return (
        Settings(_source.read_json(folder / config), folder / config),
        Settings(_source.read_json(folder / generation, optional=True), folder / generation),
    )


def read_tensors(source: _source.Source, file_name: str | None = None) -> dict[str, Tensor]:
    """By the names that a causal language model has. `file_name` is of the weights or an index."""
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(source, [file_name] if file_name else [_WEIGHTS, _INDEX]):
        _source.check_safetensors(path)
        try:
            file: Any = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:  # type: ignore[attr-defined]
            raise ValueError(f"{path}: truncated or corrupt safetensors file ({error})") from None
        for name in file.keys():  # noqa: SIM118
            bare = _PREFIX.sub("", name, count=1)
            if _UNUSED.search(bare):
                continue
            view = file.get_slice(name)
            dtype = _DTYPES.get(view.get_dtype())
            if dtype is None and name.endswith((".weight", ".bias")):
                raise ValueError(f"{path}: tensor {name} has unsupported type {view.get_dtype()}")
            key = bare if bare.startswith("lm_head.") else f"model.{bare}"
            if key in tensors and tensors[key].name != name:
                raise ValueError(f"{path}: tensors {tensors[key].name} and {name} are both {key}")
            read = functools.partial(_read, file, name, dtype)
            tensors[key] = Tensor(name, tuple(view.get_shape()), read, dtype)
    return tensors


def tie(tensors: dict[str, Tensor]) -> bool:
    """Leaves one tensor for a tied embedding and head, whichever of them was stored.

    As in transformers, a head that differs is kept in spite of the setting, and this is false.
    """
    if head := tensors.get(_HEAD):
        embedding = tensors.setdefault(_EMBEDDING, head)
        if embedding is not head and not np.array_equal(head.read(), embedding.read()):
            return False
        del tensors[_HEAD]
    return True


def _read(file: Any, name: str, dtype: Any) -> np.ndarray:
    return file.get_tensor(name).astype(dtype, copy=False)


def _weight_files(source: _source.Source, candidates: list[str]) -> list[Path]:
    folder = _fetch(source, candidates)
    found = next((folder / name for name in candidates if (folder / name).is_file()), None)
    if found is None:
        raise FileNotFoundError(
            f"{folder}: {candidates[0]} is missing (pickled weights are never read)"
        )
    if found.suffix != ".json":
        return [found]
    shards = Settings(_source.read_json(found), found).get("weight_map", dict).values()
    names = sorted(set(map(str, shards)))
    folder = _fetch(source, names)
    for name in names:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder}: the shard {name} is missing")
    return [folder / name for name in names]


def _fetch(source: _source.Source, names: list[str]) -> Path:
    for name in names:
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
            raise ValueError(f"{source}: the file {name} lies outside the model's folder")
    return _source.folder(source, [glob.escape(name) for name in names])
