"""Writes a model's files into a folder: all of them, or none."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from jaxkernels._core import Checker
from jaxkernels.models._formats.source import Source


def on_host(array: Any) -> np.ndarray:
    """The whole of an array, in every process. They must all ask for it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


class Writer:
    """Files go to a hidden folder, and move into place when the `with` block ends well.

    `marker` is the file without which nothing loads. It and those that match `patterns` are what
    an earlier save left. Of several processes, the first writes.
    """

    def __init__(
        self, caller: str, folder: Source, marker: str, patterns: Sequence[str], overwrite: bool
    ):
        self.folder, self.marker = Path(folder).expanduser().resolve(), marker
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{caller}: {folder} is a file; name a folder")
        self.old = [path for name in (marker, *patterns) for path in sorted(self.folder.glob(name))]
        if not Checker(caller).flag("overwrite", overwrite) and self.old:
            raise FileExistsError(
                f"{caller}: {folder} already holds {self.old[0].name}; name another folder, or "
                "pass overwrite=True"
            )
        self.writes = jax.process_index() == 0

    def __enter__(self) -> "Writer":
        _wait_for_processes("checked")
        if self.writes:
            place = next(
                parent for parent in (*self.folder.parents, self.folder) if parent.is_dir()
            )
            # Beside the folder, so that even a killed process leaves nothing in it.
            if self.folder.is_dir() and (self.folder.is_mount() or not os.access(place, os.W_OK)):
                place = self.folder
            self.scratch = Path(
                tempfile.mkdtemp(prefix=f".{self.folder.name:.99}.part-", dir=place)
            )
            (self.scratch / "new").mkdir()
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self.writes:
            try:
                if kind is None:
                    self._move_into_place()
            finally:
                shutil.rmtree(self.scratch / "new", ignore_errors=True)
                if not any(self.scratch.iterdir()):  # Else it holds the only copy of old files.
                    self.scratch.rmdir()
        if kind is None:
            _wait_for_processes("written")

    def json(self, name: str, value: Any) -> None:
        if self.writes:
            (self.scratch / "new" / name).write_text(json.dumps(value, indent=2) + "\n", "utf-8")

    def safetensors(self, name: str, tensors: Mapping[str, np.ndarray]) -> None:
        if self.writes:
            contiguous = {key: np.ascontiguousarray(array) for key, array in tensors.items()}
            path = self.scratch / "new" / name
            safetensors.numpy.save_file(contiguous, path, {"format": "pt"})
            path.chmod(path.parent.stat().st_mode & 0o666)  # which the library may leave private

    def _move_into_place(self) -> None:
        new = sorted((self.scratch / "new").iterdir(), key=lambda path: path.name == self.marker)
        for path in new:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.scratch / "new", self.folder)
            return
        # The old marker leaves first and the new one comes last, so no mixture can be loaded.
        aside = [(path, self.scratch / f"old-{path.name}") for path in self.old]
        moves, done = aside + [(path, self.folder / path.name) for path in new], 0
        try:
            for source, target in moves:
                done += 1
                os.replace(source, target)
        except BaseException:
            for source, target in reversed(moves[:done]):
                if not os.path.lexists(source):
                    os.replace(target, source)
            raise
        for _, path in aside:
            path.unlink()


def _wait_for_processes(stage: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"jaxkernels: {stage}")
