"""Checkpoints as transformers saves them: `config.json` and safetensors."""

import functools
import glob
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor
from jaxkernels.models._formats.writing import Writer

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_BYTE_DTYPES = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
SETTINGS, _GENERATION = "config.json", "generation_config.json"
_SHARD, _SHARD_BYTES = "model-{}.safetensors", 5 * 10**9
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What comes before a name depends on the class that saved it, and on transformers' version.
_PREFIX = re.compile(r"(model\.)?(language_model\.)?(model\.)?")
# Tensors that the text does not depend on: those for images or for multi-token prediction, and
# buffers that old versions saved.
_UNUSED = re.compile(
    r"^(vision_tower|multi_modal_projector|visual|mtp)\.|(rotary_emb\.\w+|position_ids)$"
)


def read_settings(source: _source.Source) -> tuple[Settings, Settings]:
    """`config.json` and `generation_config.json`. No weight is downloaded yet."""
    folder = _source.folder(source, [SETTINGS, _GENERATION])
    return (
        Settings(_source.read_json(folder / SETTINGS), folder / SETTINGS),
        Settings(_source.read_json(folder / _GENERATION, optional=True), folder / _GENERATION),
    )


def plain_name(name: str) -> str | None:
    """The name that a causal language model has for a tensor or a module, if it has any."""
    bare = _PREFIX.sub("", name, count=1)
    if _UNUSED.search(bare):
        return None
    return bare if bare.partition(".")[0] == "lm_head" else f"model.{bare}"


def read_tensors(source: _source.Source, file_name: str | None = None) -> dict[str, Tensor]:
    """By their plain names. `file_name` is of the weights or an index."""
    tensors: dict[str, Tensor] = {}
    for tensor in stored_tensors(source, [file_name] if file_name else [_WEIGHTS, _INDEX]):
        if (key := plain_name(tensor.name)) is None:
            continue
        if key in tensors and tensors[key].name != tensor.name:
            raise ValueError(
                f"{source}: tensors {tensors[key].name} and {tensor.name} are both {key}"
            )
        tensors[key] = tensor
    return tensors


def stored_tensors(source: _source.Source, candidates: list[str]) -> Iterator[Tensor]:
    """Those of the first of these files that is there, or of the shards that it lists."""
    for path in _weight_files(source, candidates):
        _source.check_safetensors(path)
        try:
            file: Any = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:  # type: ignore[attr-defined]
            raise ValueError(f"{path}: truncated or corrupt safetensors file ({error})") from None
        header = functools.cache(functools.partial(_header, path))
        for name in file.keys():  # noqa: SIM118
            view = file.get_slice(name)
            kind, shape = view.get_dtype(), tuple(view.get_shape())
            if dtype := _BYTE_DTYPES.get(kind):
                yield Tensor(name, shape, functools.partial(_read_bytes, path, header, name), dtype)
                continue
            dtype = _DTYPES.get(kind)
            if dtype is None and name.endswith((".weight", ".bias")) and plain_name(name):
                raise ValueError(f"{path}: tensor {name} has unsupported type {kind}")
            yield Tensor(name, shape, functools.partial(_read, file, name, dtype), dtype)


def write(
    folder: _source.Source,
    settings: dict[str, Any],
    tensors: Iterable[tuple[str, np.ndarray]],
    overwrite: bool,
) -> None:
    """Only one shard of the tensors is held at a time."""
    earlier = [_WEIGHTS, _INDEX, _SHARD.format("[0-9]*"), _GENERATION]
    with Writer("save", folder, SETTINGS, earlier, overwrite) as writer:
        files: dict[str, str] = {}
        shard: dict[str, np.ndarray] = {}
        size = total = count = 0

        def flush(name: str) -> None:
            writer.safetensors(name, shard)
            files.update(dict.fromkeys(shard, name))
            shard.clear()

        for name, array in tensors:
            if shard and size + array.nbytes > _SHARD_BYTES:
                size, count = 0, count + 1
                flush(_SHARD.format(f"{count:05}"))
            shard[name], size, total = array, size + array.nbytes, total + array.nbytes
        flush(_SHARD.format(f"{count + 1:05}") if count else _WEIGHTS)
        if count:
            writer.json(_INDEX, {"metadata": {"total_size": total}, "weight_map": files})
        writer.json(_GENERATION, {"eos_token_id": settings["eos_token_id"]})
        writer.json(SETTINGS, settings)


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
    array = file.get_tensor(name)
    return array if dtype is None else array.astype(dtype, copy=False)


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the table of tensors, which safetensors has checked."""
    start = 8 + int.from_bytes(_source.read_start(path, 8), "little")
    return start, json.loads(_source.read_start(path, start)[8:])


def _read_bytes(path: Path, header: Callable[[], Any], name: str) -> np.ndarray:
    """For the types that safetensors cannot give as NumPy arrays."""
    start, entry = header()[0], header()[1][name]
    begin, end = entry["data_offsets"]
    data = np.fromfile(path, np.uint8, end - begin, offset=start + begin)
    return data.view(_BYTE_DTYPES[entry["dtype"]]).reshape(entry["shape"])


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
