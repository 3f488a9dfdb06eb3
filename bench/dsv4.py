"""DeepSeek-V4's query and cache ops, and its sparse attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench.harness import Row, micros, normal, of_copy
from bench.rms_norm import plain_rms_norm
from bench.rope import CONTEXT, plain_rotate, set_rows
from bench.timing import on_gpu

HEADS, PAGE_SIZE = 64, 64
ROW, SCALES = 576, 8  # a token's bytes: FP8 and bfloat16 values, and the FP8 groups' exponents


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


def places(cache: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of the slots' values, in a cache cut into runs of ROW bytes, and their scales, in SCALES."""
    page, offset = jnp.divmod(slots, PAGE_SIZE)
    start = page * cache.shape[1]
    return start // ROW + offset, (start + PAGE_SIZE * ROW) // SCALES + offset


def plain_store(word: Any, cache: Any, kv: Any, weight: Any, *rest: Any) -> jax.Array:
    """Scatters whole rows, in words of the given type."""
    positions, table, slots = rest
    y = rotate_tail(plain_rms_norm(kv.astype(jnp.float32), weight)[:, None], positions, table)[:, 0]
    groups = y[:, :-64].reshape(len(y), -1, 64)
    exponents = jnp.ceil(jnp.log2(jnp.maximum(jnp.abs(groups).max(-1), 1e-4) / 448))
    fp8 = (groups * jnp.exp2(-exponents)[..., None]).astype(jnp.float8_e4m3fn).reshape(len(y), -1)
    values = jnp.concatenate([fp8.view(word), y[:, -64:].astype(jnp.bfloat16).view(word)], axis=1)
    scales = jnp.pad((exponents + 127).astype(jnp.uint8), ((0, 0), (0, 1))).view(word)
    words = cache.view(word)
    for at, new in zip(places(cache, slots), (values, scales), strict=True):
        words = set_rows(words.reshape(-1, new.shape[1]), at, new)
    return words.reshape(len(cache), -1).view(jnp.uint8)


def sparse_arguments(tokens: int, slots: int) -> list[Any]:
    count, table = tokens * slots, jk.rope_table(64, 1)
    empty = jk.dsv4.empty_cache(count // PAGE_SIZE, PAGE_SIZE)
    cache = jk.dsv4.k_norm_rope_store(empty, normal(count, 512), None, 0, table, jnp.arange(count))
    indices = np.random.default_rng(0).permutation(count).reshape(tokens, slots)
    return [normal(tokens, HEADS, 512), cache, jnp.asarray(indices)]


def plain_sparse_attention(q: jax.Array, cache: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers whole rows, and decodes them once for both products."""
    values, exponents = (
        cache.reshape(-1, size).at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for size, at in zip((ROW, SCALES), places(cache, indices), strict=True)
    )
    scales = (exponents[..., :7, None].astype(jnp.uint16) << 7).view(jnp.bfloat16)
    groups = values[..., :448].view(jnp.float8_e4m3fn).reshape(*indices.shape, 7, 64)
    decoded = (groups.astype(jnp.bfloat16) * scales).reshape(*indices.shape, 448)
    rows = jnp.concatenate([decoded, values[..., 448:].view(jnp.bfloat16)], axis=-1)
    scores = jnp.einsum("thd,tkd->thk", q, rows, preferred_element_type=jnp.float32)
    return jnp.einsum("thk,tkd->thd", jax.nn.softmax(scores * 512**-0.5).astype(q.dtype), rows)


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
        {f"XLA, in {word}": partial(plain_store, word) for word in ("uint8", "uint32")},
        of_copy(0.7) if gpu else None,
        bytes=stored * (1024 + 584),
        donate=0,
    )
    tokens = 128 if gpu else 8
    yield Row(
        f"dsv4.sparse_attention {tokens}×{HEADS}×640",
        partial(sparse_arguments, tokens, 640),
        jk.dsv4.sparse_attention,
        {"XLA": plain_sparse_attention},
        micros(70, memory_bound=False) if gpu else None,
    )
