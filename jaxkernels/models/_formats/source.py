"""From what the user typed to files on disk."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GGUF_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def is_gguf(source: Source) -> bool:
    path = Path(source).expanduser()
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def folder(source: Source, patterns: Sequence[str]) -> Path:
    """A local folder, or the hub's copy of a repository with the files that match `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise FileNotFoundError(
            f"{source}: no such folder or file, and not a hub id of the form owner/name"
        )
    return _download(source, patterns)


def gguf_files(source: Source, *, first_only: bool = False) -> list[Path]:
    """A GGUF file, local or `owner/name/file.gguf` on the hub; all its shards if it is split."""
    path = Path(source).expanduser()
    names = _shard_names(path.name)[: 1 if first_only else None]
    if not path.parent.is_dir():
        repository, inside = "/".join(path.parts[:2]), Path(*path.parent.parts[2:])
        if not isinstance(source, str) or len(path.parts) < 3 or not _HUB_ID.fullmatch(repository):
            raise FileNotFoundError(f"{source}: no such file")
        patterns = [(inside / name).as_posix() for name in names]
        path = _download(repository, patterns) / inside / path.name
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
    return [f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" for i in range(int(split[2]))]


def _download(repository: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub
    import huggingface_hub.utils

    class ShownIfSlow(huggingface_hub.utils.tqdm):
        def __init__(self, *args: Any, **options: Any):
            super().__init__(*args, **options | {"delay": 1, "leave": False})

    try:
        options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": ShownIfSlow}
        return Path(huggingface_hub.snapshot_download(repository, **options))
    # The errors are those of the hub's HTTP library, which differs between its versions.
    except Exception as error:
        raise OSError(
            f"{repository}: not a local path, and not available from the Hugging Face hub "
            f"({first_line(error)})"
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ending."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error})") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # which takes UTF-8 and UTF-16, and a byte-order mark
    except FileNotFoundError:
        if optional:
            return {}
        raise FileNotFoundError(f"{path.parent}: {path.name} is missing") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, got a {type(value).__name__}")
    return value
