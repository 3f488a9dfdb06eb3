"""The gated activation, and its backward pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench import flash_infer
from bench.harness import Row, micros, normal, of_copy
from bench.rms_norm import backward
from bench.timing import on_gpu


def plain_swiglu(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return (jax.nn.silu(gate) * up).astype(x.dtype)


def arguments(tokens: int, widths: list[int], dtype: Any) -> list[jax.Array]:
    return [normal(tokens, width, dtype=dtype) for width in widths]


def rows() -> Iterator[Row]:
    if on_gpu():
        tokens, width, targets = 16384, 14336, {"bfloat16": micros(465)}
    else:
        tokens, width, targets = 1024, 4096, {"bfloat16": of_copy(0.5), "float32": of_copy(0.65)}
    for dtype, target in targets.items():
        label = f"{tokens}×{width} {dtype}"
        packed = partial(arguments, tokens, [2 * width], dtype)
        peers, foreign = {"XLA": plain_swiglu}, flash_infer.peer(flash_infer.swiglu)
        yield Row(f"swiglu {label}", packed, jk.swiglu, peers, target, foreign=foreign)
        both = partial(arguments, tokens, [width, 2 * width], dtype)
        peers = {"XLA": backward(plain_swiglu)}
        yield Row(f"swiglu backward {label}", both, backward(jk.swiglu), peers)
