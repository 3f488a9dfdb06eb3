"""DeepSeek-V4's query and cache ops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench.harness import Row, micros, normal, of_copy
from bench.rope import CONTEXT, plain_rotate
from bench.timing import on_gpu

HEADS, PAGE_SIZE = 64, 64


def rotation(tokens: int) -> tuple[jax.Array, jax.Array]:
    return jnp.arange(tokens) % CONTEXT, jax.lax.complex(
        *jnp.split(jk.rope_table(64, CONTEXT), 2, 1)
    )


def rotate_tail(x: jax.Array, positions: jax.Array, table: jax.Array) -> jax.Array:
    turns = table[positions]
    tail = plain_rotate(x[..., -64:], turns.real, turns.imag, interleaved=True)
    return jnp.concatenate([x[..., :-64], tail], -1)


def plain_q_norm_rope(q: jax.Array, positions: jax.Array, table: jax.Array) -> jax.Array:
    wide = q.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return rotate_tail(normed, positions, table).astype(q.dtype)


def plain_indexer_q(q: jax.Array, weights: jax.Array, positions: Any, table: Any) -> Any:
    """The transform is a matrix product here, which XLA runs faster than butterflies."""
    index = np.arange(128)
    signs = jnp.asarray((-1.0) ** np.bitwise_count(index[:, None] & index), q.dtype)
    y = jnp.dot(rotate_tail(q, positions, table), signs, preferred_element_type=jnp.float32)
    scale = jnp.maximum(jnp.abs(y).max(-1) * 128**-0.5, 1e-4) / 448
    y *= 128**-0.5 / scale[..., None]
    return jnp.clip(y, -448, 448).astype(jnp.float8_e4m3fn), weights * scale


def gradient(function: Any) -> Any:
    return lambda grad, q, *rest: jax.vjp(lambda q: function(q, *rest), q)[1](grad)


def rows() -> Iterator[Row]:
    gpu = on_gpu()
    queries, indexed, stored = (4096, 16384, 65536) if gpu else (128, 512, 8192)

    def q_arguments() -> tuple[Any, ...]:
        return normal(queries, HEADS, 512), *rotation(queries)

    yield Row(
        f"dsv4.q_norm_rope {queries}",
        q_arguments,
        jk.dsv4.q_norm_rope,
        {"XLA": plain_q_norm_rope},
        micros(195) if gpu else None,
    )
    yield Row(
        f"dsv4.q_norm_rope backward {queries}",
        lambda: (normal(queries, HEADS, 512), *q_arguments()),
        gradient(jk.dsv4.q_norm_rope),
        {"XLA": gradient(plain_q_norm_rope)},
    )
    yield Row(
        f"dsv4.indexer_q {indexed}",
        lambda: (normal(indexed, HEADS, 128), normal(indexed, HEADS), *rotation(indexed)),
        jk.dsv4.indexer_q,
        {"XLA": plain_indexer_q},
        micros(175) if gpu else None,
    )
    yield Row(
        f"dsv4.k_norm_rope_store {stored}",
        lambda: (
            jk.dsv4.empty_cache(stored // PAGE_SIZE, PAGE_SIZE),
            normal(stored, 512),
            normal(512),
            *rotation(stored),
            jnp.arange(stored),
        ),
        jk.dsv4.k_norm_rope_store,
        {"XLA": partial(jk.dsv4.k_norm_rope_store, implementation="reference")},
        of_copy(0.7) if gpu else None,
        bytes=stored * (1024 + 584),
        donate=0,
    )
