"""The GGUF container: `gguf`'s reader, made quick on vocabularies and wary of the header."""

import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from jaxkernels.models._config import Settings
from jaxkernels.models._source import first_line

# Far more keys or tensors than any model has, and few enough to walk through in a moment.
_MAX_ENTRIES = 1 << 14


def read(path: Path) -> tuple[Settings, list[gguf.ReaderTensor]]:
    """A file's metadata, and its tensors as views of the mapped file."""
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
    try:
        reader = _Reader(path)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path}: cannot read this GGUF file: {first_line(error)}") from None
    return Settings(values, path), reader.tensors


class _Reader(gguf.GGUFReader):
    """Overrides only to add speed and checks: the base class alone gives the same results."""

    def _check_holds(self, end: int, what: str) -> None:
        if end > self.data.size:
            raise ValueError(
                f"it is truncated or corrupt: {what} ends at byte {end} of {self.data.size}"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_holds(offset + np.dtype(dtype).itemsize * int(count), "its header")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        # The base class builds several NumPy views an element: seconds, for a vocabulary.
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count = int(self._get(orig_offs + 4, np.uint64)[0])
        types, offset = [GGUFValueType.ARRAY, item_type], orig_offs + 12
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("nested arrays are not supported")
        if item_type != GGUFValueType.STRING:
            values = self._get(offset, self.gguf_scalar_to_np[item_type], count)
            return 12 + values.nbytes, [values], [0], types

        self._check_holds(offset + 8 * count, "its header")
        data, strings = self.data.data, []
        for _ in range(count):
            start = offset + 8
            offset = start + int.from_bytes(data[offset:start], "little")
            self._check_holds(offset, "its header")
            strings.append(data[start:offset])
        return offset - orig_offs, strings, list(range(count)), types

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            dims, (raw_type,), (offset,) = (part.tolist() for part in field.parts[3:])
            if raw_type not in gguf.GGML_QUANT_SIZES:
                raise ValueError(f"tensor {field.name} has unknown type {raw_type}")
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[raw_type]
            if not 1 <= len(dims) <= 4 or 0 in dims or dims[0] % block_size:
                raise ValueError(f"tensor {field.name} has impossible shape {dims[::-1]!r:.60}")
            size = math.prod(dims) // block_size * block_bytes
            self._check_holds(int(start_offs) + offset + size, f"tensor {field.name}")
        super()._build_tensors(int(start_offs), fields)
