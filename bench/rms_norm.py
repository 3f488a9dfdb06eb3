"""The norms, and their backward passes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench import flash_infer
from bench.harness import Row, micros, normal, of_copy
from bench.timing import on_gpu

WIDTH = 4096


def plain_rms_norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (wide * scale * weight).astype(x.dtype)


def plain_add_rms_norm(x: jax.Array, residual: jax.Array, weight: jax.Array) -> Any:
    return plain_rms_norm(x + residual, weight), x + residual


def backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """From the cotangent and the primals to the gradients. The forward pass is dead code."""
    return lambda cotangent, *primals: jax.vjp(function, *primals)[1](cotangent)


def arguments(matrices: int, tokens: int, dtype: Any) -> list[jax.Array]:
    return [*(normal(tokens, WIDTH, dtype=dtype) for _ in range(matrices)), normal(WIDTH)]


def rows() -> Iterator[Row]:
    if on_gpu():
        tokens, sizes = 16384, [(jnp.bfloat16, micros(94), micros(186), micros(160))]
    else:
        tokens = 1024
        sizes = [
            (jnp.bfloat16, of_copy(0.65), None, None),
            (jnp.float32, of_copy(0.75), None, None),
        ]
    for dtype, norm, add, back in sizes:
        one, two = (partial(arguments, n, tokens, dtype) for n in (1, 2))
        label = f"{tokens}×{WIDTH} {jnp.dtype(dtype)}"
        peers, foreign = {"XLA": plain_rms_norm}, flash_infer.peer(flash_infer.rms_norm)
        yield Row(f"rms_norm {label}", one, jk.rms_norm, peers, norm, foreign=foreign)
        peers, foreign = {"XLA": plain_add_rms_norm}, flash_infer.peer(flash_infer.add_rms_norm)
        yield Row(f"add_rms_norm {label}", two, jk.add_rms_norm, peers, add, foreign=foreign)
        peers = {"XLA": backward(plain_rms_norm)}
        yield Row(f"rms_norm backward {label}", two, backward(jk.rms_norm), peers, back)
