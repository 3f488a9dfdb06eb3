"""The GGUF container. `gguf.GGUFReader` takes seconds over a vocabulary, and trusts the header."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from jaxkernels.models._config import Settings
from jaxkernels.models._formats.source import first_line

# Far more keys or tensors than any model has, and few enough to walk through in a moment.
_MAX_ENTRIES = 1 << 14
# struct's code for each of GGUFValueType's numbers. Those of strings and arrays are left blank.
_CODES = "BbHhIif?  Qqd"


class StoredTensor(NamedTuple):
    name: str
    qtype: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order
    data: np.ndarray  # uint8 `[..., row bytes]`, a view of the mapped file


def read(path: Path) -> tuple[Settings, list[StoredTensor]]:
    """A file's metadata and its tensors."""
    with path.open("rb") as file:
        header = file.read(24)
    if len(header) < 24 or header[:4] != b"GGUF":
        raise ValueError(f"{path}: not a GGUF file (for safetensors, give the model's folder)")
    version, num_tensors, num_keys = struct.unpack("<IQQ", header[4:])
    if version not in (2, 3):
        raise ValueError(f"{path}: expected little-endian GGUF version 2 or 3, got {version}")
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise ValueError(
            f"{path}: corrupt GGUF file: its header claims {num_tensors} tensors and "
            f"{num_keys} keys"
        )
    cursor = _Cursor(np.memmap(path, mode="r").data, len(header))
    try:
        values = cursor.named(num_keys, lambda: cursor.value(cursor.number("I")))
        entries = cursor.named(num_tensors, cursor.tensor_entry)
        alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r:.60}")
        start = -(-cursor.offset // alignment) * alignment
        tensors = [cursor.tensor(name, start, *entry) for name, entry in entries.items()]
    except ValueError as error:
        raise ValueError(f"{path}: cannot read this GGUF file: {first_line(error)}") from None
    return Settings(values, path), tensors


class _Cursor:
    """Reads forwards, and never past the end."""

    def __init__(self, data: memoryview, offset: int):
        self.data, self.offset = data, offset

    def take(self, size: int, what: str = "its header") -> memoryview:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise ValueError(
                f"it is truncated or corrupt: {what} ends at byte {self.offset} of {len(self.data)}"
            )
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

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self.values(self.number("I"), self.number("Q"))
        return self.values(kind, 1)[0]

    def named(self, count: int, read_one: Any) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            if (name := self.text()) in found:
                raise ValueError(f"it holds {name!r:.60} twice")
            found[name] = read_one()
        return found

    def tensor_entry(self) -> tuple[list[int], int, int]:
        return self.numbers("Q", self.number("I"))[::-1], self.number("I"), self.number("Q")

    def tensor(self, name: str, start: int, shape: list[int], kind: int, at: int) -> StoredTensor:
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(f"tensor {name} has unknown type {kind}")
        qtype = GGMLQuantizationType(kind)
        block_size, block_bytes = GGML_QUANT_SIZES[qtype]
        if not 1 <= len(shape) <= 4 or 0 in shape or shape[-1] % block_size:
            raise ValueError(f"tensor {name} has impossible shape {shape!r:.60}")
        self.offset = start + at
        data = self.take(math.prod(shape) // block_size * block_bytes, f"tensor {name}")
        rows = np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1)
        return StoredTensor(name, qtype, tuple(shape), rows)
