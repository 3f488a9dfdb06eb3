"""The GGUF container. `gguf.GGUFReader` takes seconds over a vocabulary, and trusts the header."""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.source import first_line, read_start

# Limits, which the manual states. The largest real headers have about 2,000 tensors, and 1.3
# million array items in 16 MB.
_MAX_ENTRIES = 1 << 14
_MAX_ITEMS = 1 << 22
_MAX_HEADER_BYTES = 128 << 20
# struct's code for each of GGUFValueType's numbers. Those of strings and arrays are left blank.
_CODES = "BbHhIif?  Qqd"


class StoredTensor(NamedTuple):
    name: str
    qtype: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order
    data: np.ndarray  # uint8 `[..., row bytes]`, a view of the mapped file


def read(path: Path) -> tuple[Settings, list[StoredTensor]]:
    """A file's metadata and its tensors."""
    start = read_start(path, 24)
    if len(start) < 24 or start[:4] != b"GGUF":
        raise ValueError(f"{path}: not a GGUF file (for safetensors, give the model's folder)")
    version, num_tensors, num_keys = struct.unpack("<IQQ", start[4:])
    if version not in (2, 3):
        raise ValueError(f"{path}: expected little-endian GGUF version 2 or 3, got {version}")
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise ValueError(
            f"{path}: corrupt GGUF file: its header claims {num_tensors} tensors and "
            f"{num_keys} keys, and the limit for each is {_MAX_ENTRIES}"
        )
    size = min(path.stat().st_size, _MAX_HEADER_BYTES)
    header = _Header(np.memmap(path, mode="r", shape=size).data, len(start))
    try:
        values = header.named(num_keys, header.value)
        entries = header.named(num_tensors, header.tensor_entry)
        alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r:.60}")
        file, first = np.memmap(path, mode="r").data, -(-header.offset // alignment) * alignment
        tensors = [_tensor(file, name, first, *entry) for name, entry in entries.items()]
        if sum(tensor.data.size for tensor in tensors) > len(file):
            raise ValueError("its tensors overlap, and together are larger than the file")
    except ValueError as error:
        raise ValueError(f"{path}: cannot read this GGUF file: {first_line(error)}") from None
    return Settings(values, path), tensors


class _Header:
    """Reads forwards, and never past the end or a limit."""

    def __init__(self, data: memoryview, offset: int):
        self.data, self.offset, self.items = data, offset, 0

    def take(self, size: int) -> memoryview:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            end = f"of {len(self.data)}"
            if self.offset > _MAX_HEADER_BYTES:
                end = f"and the limit is {_MAX_HEADER_BYTES >> 20} MiB"
            raise ValueError(f"truncated or corrupt: the header reaches byte {self.offset} {end}")
        return self.data[start : self.offset]

    def numbers(self, code: str, count: int) -> list[Any]:
        return np.frombuffer(self.take(struct.calcsize(code) * count), f"<{code}").tolist()

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return str(self.take(int.from_bytes(self.take(8), "little")), "utf-8")

    def values(self, kind: int, count: int) -> list[Any]:
        if GGUFValueType(kind) == GGUFValueType.ARRAY:
            raise ValueError("nested arrays are not supported")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return self.numbers(_CODES[kind], count)

    def value(self) -> Any:
        if (kind := self.number("I")) != GGUFValueType.ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.number("I"), self.number("Q")
        self.items += count
        if self.items > _MAX_ITEMS:
            raise ValueError(
                f"truncated or corrupt: an array claims {count} items, and the limit for all "
                f"arrays together is {_MAX_ITEMS}"
            )
        return self.values(kind, count)

    def tensor_entry(self) -> tuple[list[int], int, int]:
        if not 1 <= (rank := self.number("I")) <= 4:
            raise ValueError(f"impossible shape of {rank} axes")
        return self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q")

    def named(self, count: int, read_one: Callable[[], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            name = self.text()
            if len(name) > 256 or not name.isprintable():  # Errors quote names as they are.
                raise ValueError(f"it holds the impossible name {name!r:.60}")
            if name in found:
                raise ValueError(f"it holds {name!r:.60} twice")
            try:
                found[name] = read_one()
            except ValueError as error:
                raise ValueError(f"at {name!r:.60}: {error}") from None
        return found


def _tensor(
    file: memoryview, name: str, first: int, shape: list[int], kind: int, offset: int
) -> StoredTensor:
    if kind not in GGML_QUANT_SIZES:
        raise ValueError(f"tensor {name} has unknown type {kind}")
    qtype = GGMLQuantizationType(kind)
    block_size, block_bytes = GGML_QUANT_SIZES[qtype]
    if 0 in shape or shape[-1] % block_size:
        raise ValueError(f"tensor {name} has impossible shape {shape!r:.60}")
    start = first + offset
    end = start + math.prod(shape) // block_size * block_bytes
    if end > len(file):
        raise ValueError(f"truncated or corrupt: tensor {name} ends at byte {end} of {len(file)}")
    rows = np.frombuffer(file[start:end], np.uint8).reshape(*shape[:-1], -1)
    return StoredTensor(name, qtype, tuple(shape), rows)
