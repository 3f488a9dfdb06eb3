"""Checkpoints as llama.cpp saves them."""

from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from jaxkernels.models._formats import gguf_file
from jaxkernels.models._formats import source as _source
from jaxkernels.models._formats.gguf_file import StoredTensor
from jaxkernels.models._formats.settings import Settings
from jaxkernels.models._formats.tensor import Tensor

_DENSE = {"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


def read(source: _source.Source) -> tuple[Settings, dict[str, Tensor]]:
    """The metadata and the tensors of a file, or of all the shards of a split one."""
    settings, stored = _read_shards(_source.gguf_files(source))
    tensors = {name: _describe(tensor, settings.origin) for name, tensor in stored.items()}
    types = {tensor.qtype.name for tensor in stored.values() if len(tensor.shape) > 1}
    if decoded := types - _DENSE.keys() - set(jk.QuantizedTensor.QTYPES):
        settings.warnings.append(
            f"{settings.origin}: there is no kernel for {', '.join(sorted(decoded))}, so tensors "
            "of such types are loaded dense, which takes more memory"
        )
    return settings, tensors


def _read_shards(files: list[Path]) -> tuple[Settings, dict[str, StoredTensor]]:
    shards = [gguf_file.read(file) for file in files]
    stored = {}
    for index, (settings, tensors) in enumerate(shards):
        number = settings.get("split.no", int, 0)
        count = settings.get("split.count", int, 0) or 1
        if (number, count) != (index, len(files)):
            raise ValueError(
                f"{settings.origin}: holds shard {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, with the other shards beside it"
            )
        for tensor in tensors:
            if tensor.name in stored:
                raise ValueError(f"{settings.origin}: tensor {tensor.name} is in two shards")
            stored[tensor.name] = tensor
    return shards[0][0], stored


def _describe(tensor: StoredTensor, origin: object) -> Tensor:
    name, kind, shape, data = tensor
    if dtype := _DENSE.get(kind.name):
        return Tensor(name, shape, lambda: data.view(dtype).copy(), dtype)
    if kind.name in jk.QuantizedTensor.QTYPES and len(shape) in (2, 3):
        return Tensor(name, shape, lambda: data, qtype=kind.name)
    try:
        gguf.quants.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise ValueError(f"{origin}: tensor {name} has unsupported type {kind.name}") from None
    return Tensor(name, shape, lambda: gguf.quants.dequantize(data, kind))
