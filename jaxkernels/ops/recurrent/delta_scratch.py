"""The sizes of the working memory that the gated delta rule's kernels take."""

import math
from typing import Any

import jax

from jaxkernels._core import CONSTANTS, Shaped
from jaxkernels.ops.attention.shared import cpu_workers, floats

MAX_KEY_DIM = 128


def _gpu_chunk(values: Shaped) -> int:
    """The tokens in a GPU's chunk, which has half as many in float32."""
    return CONSTANTS["delta_chunk"] * 2 // values.dtype.itemsize


def _matrices(backend: str, values: Shaped, heads: int, tokens: int, sequences: int) -> Any:
    """A GPU's room for two triangles and eight vectors for each chunk of each head."""
    if backend == "cpu" or not sequences:
        return {}
    chunk = _gpu_chunk(values)
    chunks = tokens // chunk + 1 + sequences  # Each sequence may end in a partial one.
    each = chunk * (chunk + 16) * values.dtype.itemsize + 32 * chunk + 256
    return {"matrices": jax.ShapeDtypeStruct((heads * chunks * each,), "u1")}


def forward(backend: str, v: Shaped, **_: Any) -> Any:
    return _matrices(backend, v, v.shape[-2], math.prod(v.shape[:-2]), math.prod(v.shape[:-3]))


def step(backend: str, states: Shaped, query_starts: Shaped | None, **arrays: Any) -> Any:
    """Without `query_starts` each sequence has one token, and there are no chunks."""
    values = arrays["qkv" if "qkv" in arrays else "v"]
    sequences = 0 if query_starts is None else query_starts.shape[0]
    return _matrices(backend, values, states.shape[1], values.shape[0], sequences)


def backward(backend: str, k: Shaped, v: Shaped, **_: Any) -> Any:
    """For the state at each chunk."""
    *batch, tokens, heads, value_dim = v.shape
    group = CONSTANTS["delta_cpu_columns" if backend == "cpu" else "delta_gpu_columns"]
    columns = -(-value_dim // group) * group
    if backend == "cpu":  # Each thread has one key head at a time, and room to align it.
        workers = jax.core.min_dim(cpu_workers(), math.prod(batch) * k.shape[-2])
        chunks = tokens // CONSTANTS["delta_chunk"] + 2
        states = heads // k.shape[-2] * chunks * columns * MAX_KEY_DIM
        return {"scratch": floats(workers * (states + CONSTANTS["delta_cpu_task_bytes"] // 4) + 16)}
    # A GPU keeps its gradient too, and two values for each token, all in the activations' type.
    chunk, parts = _gpu_chunk(v), 1 if backend == "cuda" else 2
    size = math.prod(batch) * heads * -(-tokens // chunk) * columns * (parts * MAX_KEY_DIM + chunk)
    return {"scratch": floats(size * v.dtype.itemsize // 2), **forward(backend, v)}
