"""From what the user typed to files on disk, and the checks that come before parsing one."""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GGUF_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

# Limits, which the manual states. The largest index of shards is about 14 MB.
_MAX_SHARDS = 4096
_MAX_TEXT_BYTES = _MAX_SAFETENSORS_HEADER = 32 << 20


def is_gguf(source: Source) -> bool:
    path = Path(source).expanduser()
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def folder(source: Source, patterns: Sequence[str]) -> Path:
    """A local folder, or the hub's copy of a repository with the files that match `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        files = (*path.glob("*"), *path.glob("*/*.gguf"))
        names = [file.relative_to(path).as_posix() for file in files]
        _refuse_broken_links(path, names, patterns)
    elif path.is_file():
        raise NotADirectoryError(f"{source}: this is a file; name its folder, {path.parent}")
    elif isinstance(source, str) and _HUB_ID.fullmatch(source):
        path, names = _download(source, patterns)
    else:
        raise FileNotFoundError(
            f"{source}: no such folder or file, and not a hub id of the form owner/name"
        )
    has_tokenizer = "tokenizer.json" in patterns and "tokenizer.json" in names
    if not has_tokenizer and not any(name.endswith(".safetensors") for name in names):
        _refuse_gguf_folder(source, names)
    return path


def _refuse_broken_links(path: Path, names: list[str], patterns: Sequence[str]) -> None:
    """A folder in the hub's cache holds only links, which a plain copy of it breaks."""
    for name in names:
        if not (path / name).exists() and any(fnmatch.fnmatch(name, p) for p in patterns):
            raise FileNotFoundError(
                f"{path / name}: this is a link to a file that does not exist; copy the model "
                "again with `cp -L`, or load it by its hub id"
            )


def _refuse_gguf_folder(source: Source, names: list[str]) -> None:
    if files := sorted(name for name in names if name.lower().endswith(".gguf")):
        others = f" (or {', '.join(files[1:6])}{', ...' * (len(files) > 6)})" if files[1:] else ""
        raise FileNotFoundError(
            f"{source}: holds GGUF files and no safetensors, so name the file to load, as in "
            f"{os.path.join(source, files[0])}{others}"
        )


def gguf_files(source: Source, *, first_only: bool = False) -> list[Path]:
    """A GGUF file, local or `owner/name/file.gguf` on the hub; all its shards if it is split."""
    path = Path(source).expanduser()
    names = _shard_names(path.name)[: 1 if first_only else None]
    if not path.parent.is_dir():
        repository, inside = "/".join(path.parts[:2]), Path(*path.parent.parts[2:])
        if not isinstance(source, str) or len(path.parts) < 3 or not _HUB_ID.fullmatch(repository):
            raise FileNotFoundError(f"{source}: no such file")
        patterns = [glob.escape((inside / name).as_posix()) for name in names]
        path = _download(repository, patterns)[0] / inside / path.name
    files = [path.with_name(name) for name in names]
    for file in files:
        if not file.is_file():
            what = "no such file" if len(names) == 1 else f"the shard {file.name} is missing"
            raise FileNotFoundError(f"{source}: {what}")
    return files


def _shard_names(name: str) -> list[str]:
    split = _GGUF_SPLIT.fullmatch(name)
    if split is None or int(split[2]) == 0:
        return [name]
    if int(split[2]) > _MAX_SHARDS:
        raise ValueError(f"{name}: {int(split[2])} shards are over the limit of {_MAX_SHARDS}")
    return [f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" for i in range(int(split[2]))]


def _download(repository: str, patterns: Sequence[str]) -> tuple[Path, list[str]]:
    from jaxkernels.models._formats import hub  # slow to import, and local files do not need it

    return hub.download(repository, patterns)


def first_line(error: BaseException) -> str:
    """Fit to quote: short, and with no control characters, though a file may have put them in."""
    line = str(error).strip().partition("\n")[0][:400] or type(error).__name__
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def read_start(path: Path, size: int) -> bytes:
    """Up to `size` bytes of a file, which must not be what a failed download left in its place."""
    with path.open("rb") as file:
        data = file.read(max(size, len(_LFS_POINTER)))
    if data.startswith(_LFS_POINTER):
        raise ValueError(
            f"{path}: this is a git-LFS pointer, not the file itself; run `git lfs pull` in its "
            "folder, or load the model by its hub id"
        )
    if path.suffix != ".jinja" and data[:16].lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError(
            f"{path}: this is a web page, not the file itself; download it from an address with "
            "/resolve/ in place of /blob/, or load the model by its hub id"
        )
    return data[:size]


def check_safetensors(path: Path) -> None:
    """What the safetensors library would report obscurely, or spend minutes on."""
    size = int.from_bytes(read_start(path, 8), "little")
    if size > _MAX_SAFETENSORS_HEADER:
        raise ValueError(
            f"{path}: truncated or corrupt safetensors file (its header claims {size} bytes, over "
            f"the limit of {_MAX_SAFETENSORS_HEADER >> 20} MiB)"
        )


def _read_whole(path: Path, limit: int) -> bytes:
    data = read_start(path, limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path}: too large; the limit for this file is {limit >> 20} MiB")
    return data


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark."""
    try:
        return _read_whole(path, _MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error})") from None


def read_json(
    path: Path, *, optional: bool = False, limit: int = _MAX_TEXT_BYTES
) -> dict[str, Any]:
    try:
        data = _read_whole(path, limit)
    except FileNotFoundError:
        if optional:
            return {}
        inner = (f for at in ("*", "snapshots/*") for f in path.parent.glob(f"{at}/{path.name}"))
        hint = next((f"; did you mean {file.parent}?" for file in sorted(inner)), "")
        raise FileNotFoundError(f"{path.parent}: {path.name} is missing{hint}") from None
    try:
        value = json.loads(data)  # which takes UTF-8 and UTF-16, and a byte-order mark
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{path}: not valid JSON ({first_line(error)})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, got a {type(value).__name__}")
    return value
