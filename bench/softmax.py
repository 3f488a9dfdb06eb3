"""Softmax over a vocabulary, and over causal attention scores."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench.harness import Row, micros, normal
from bench.rms_norm import backward
from bench.timing import on_gpu

VOCABULARY = 151_936


def logits(rows: int, copies: int = 1) -> list[jax.Array]:
    return [normal(rows, VOCABULARY, dtype=jnp.float32) for _ in range(copies)]


def plain_causal(x: jax.Array) -> jax.Array:
    mask = jnp.tri(x.shape[-1], dtype=bool)
    return jax.nn.softmax(x.astype(jnp.float32) * 0.125, where=mask).astype(x.dtype)


def rows() -> Iterator[Row]:
    peers, label = {"XLA": jax.nn.softmax}, f"×{VOCABULARY} float32"
    yield Row(f"softmax 1{label}", partial(logits, 1), jk.softmax, peers)
    target = micros(36) if on_gpu() else None
    yield Row(f"softmax 64{label}", partial(logits, 64), jk.softmax, peers, target)
    peers = {"XLA": backward(jax.nn.softmax)}
    yield Row(f"softmax backward 64{label}", partial(logits, 64, 2), backward(jk.softmax), peers)
    heads = 32 if on_gpu() else 2
    yield Row(
        f"softmax causal {heads}×2048×2048 bfloat16",
        lambda: [normal(heads, 2048, 2048)],
        partial(jk.softmax, scale=0.125, causal=True),
        {"XLA": plain_causal},
    )
