"""The RoPE family, and its backward passes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench import flash_infer
from bench.harness import Row, Target, micros, normal, of_copy, size_of
from bench.rms_norm import plain_rms_norm
from bench.timing import on_gpu

HEADS, KV_HEADS, HEAD_DIM, CONTEXT = 32, 8, 128, 4096
SECTION = (24, 20, 20)
IN_FLASHINFER = {
    "rope": flash_infer.rope,
    "rope interleaved": partial(flash_infer.rope, interleaved=True),
    "qk_norm_rope": flash_infer.rope,
}


def plain_rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    """`cos` and `sin` are `[tokens, D/2]`."""
    cos, sin, wide = cos[:, None], sin[:, None], x.astype(jnp.float32)
    a, b = (wide[..., ::2], wide[..., 1::2]) if interleaved else jnp.split(wide, 2, -1)
    turned = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    return jnp.stack(turned, -1).reshape(x.shape) if interleaved else jnp.concatenate(turned, -1)


def plain_rope(q: Any, k: Any, positions: Any, table: Any, interleaved: bool = False) -> Any:
    rows = table[positions]
    if positions.ndim == 2:
        pair = jnp.arange(HEAD_DIM) % (HEAD_DIM // 2)
        axis = jnp.where(pair < 3 * SECTION[1], pair % 3, 0)
        rows = jnp.where(axis == 0, rows[0], jnp.where(axis == 1, rows[1], rows[2]))
    return tuple(plain_rotate(x, *jnp.split(rows, 2, -1), interleaved) for x in (q, k))


def plain_qk_norm_rope(q: Any, k: Any, positions: Any, table: Any, *weights: Any) -> Any:
    q, k = map(plain_rms_norm, (q, k), weights)
    return plain_rope(q, k, positions, table)


def backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def gradients(grads: Any, q: Any, k: Any, positions: Any, table: Any, *weights: Any) -> Any:
        pull_back = jax.vjp(lambda q, k, w: function(q, k, positions, table, *w), q, k, weights)[1]
        return pull_back(grads)

    return gradients


def heads(tokens: int, dtype: Any) -> tuple[jax.Array, ...]:
    return tuple(normal(tokens, n, HEAD_DIM, dtype=dtype) for n in (HEADS, KV_HEADS))


def rotation(tokens: int, mrope: bool = False) -> tuple[jax.Array, jax.Array]:
    time = jnp.arange(tokens) % CONTEXT
    positions = jnp.stack([time, time // 64, time % 64]) if mrope else time
    return positions, jk.rope_table(HEAD_DIM, CONTEXT)


def op_rows(tokens: int, dtype: str, targets: dict[str, Target]) -> Iterator[Row]:
    def plain(mrope: bool = False) -> tuple[Any, ...]:
        return *heads(tokens, dtype), *rotation(tokens, mrope)

    def normed() -> tuple[Any, ...]:
        return *plain(), normal(HEAD_DIM), normal(HEAD_DIM)

    def row(name: str, arguments: Any, ours: Any, xla: Any, passes: int = 2) -> Row:
        size = passes * size_of(jax.eval_shape(partial(heads, tokens, dtype)))
        label, foreign = f"{name} {tokens} {dtype}", flash_infer.peer(IN_FLASHINFER.get(name))
        return Row(label, arguments, ours, {"XLA": xla}, targets.get(name), size, foreign=foreign)

    yield row("rope", plain, jk.rope, plain_rope)
    adjacent = (partial(function, interleaved=True) for function in (jk.rope, plain_rope))
    yield row("rope interleaved", plain, *adjacent)
    mrope = partial(jk.rope, mrope_section=SECTION, mrope_interleaved=True)
    yield row("rope M-RoPE", partial(plain, True), mrope, plain_rope)
    yield row("qk_norm_rope", normed, jk.qk_norm_rope, plain_qk_norm_rope)
    for name, arguments, ours, xla, passes in (
        ("rope backward", plain, jk.rope, plain_rope, 2),
        ("qk_norm_rope backward", normed, jk.qk_norm_rope, plain_qk_norm_rope, 3),
    ):
        with_grads = partial(lambda rest: (heads(tokens, dtype), *rest()), arguments)
        yield row(name, with_grads, backward(ours), backward(xla), passes)


def plain_to_cache(qkv: Any, positions: Any, table: Any, cache: Any, slots: Any, norm: Any) -> Any:
    """XLA would transpose the whole cache to scatter along an inner axis, so it is seen as rows."""
    q, k, v = jnp.split(qkv.reshape(len(qkv), -1, HEAD_DIM), [HEADS, HEADS + KV_HEADS], axis=1)
    q, k = plain_qk_norm_rope(q, k, positions, table, norm, norm)

    def store(pages: jax.Array, new: jax.Array) -> jax.Array:
        rows = pages.reshape(-1, HEAD_DIM)
        places = slots[:, None] + jnp.arange(KV_HEADS) * (len(rows) // KV_HEADS)
        return set_rows(rows, places, new).reshape(pages.shape)

    return q, jk.KVCache(store(cache.k, k), store(cache.v, v))


def set_rows(rows: jax.Array, places: jax.Array, new: jax.Array) -> jax.Array:
    """A scatter with no checks and no atomics."""
    trusted = {"mode": "promise_in_bounds", "unique_indices": True, "wrap_negative_indices": False}
    return rows.at[places].set(new, **trusted)


def to_cache_row(tokens: int) -> Row:
    def arguments() -> tuple[Any, ...]:
        qkv = normal(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        cache = jk.KVCache.zeros(tokens // 16, 16, KV_HEADS, HEAD_DIM)
        return qkv, *rotation(tokens), cache, jnp.arange(tokens), normal(HEAD_DIM)

    def ours(*args: Any) -> Any:
        return jk.rope_qkv_to_cache(*args[:-1], num_heads=HEADS, qk_norm=(args[-1],) * 2)

    size = 4 * tokens * (HEADS + 2 * KV_HEADS) * HEAD_DIM
    return Row(
        f"rope_qkv_to_cache {tokens}", arguments, ours, {"XLA": plain_to_cache}, None, size, 3
    )


def rows() -> Iterator[Row]:
    forward = ("rope", "rope interleaved", "rope M-RoPE", "qk_norm_rope")
    if on_gpu():
        targets = dict(zip(forward, map(micros, (120, 120, 125, 120)), strict=True))
        yield from op_rows(16384, "bfloat16", {**targets, "qk_norm_rope backward": micros(215)})
        tiny = op_rows(16, "bfloat16", {"qk_norm_rope": micros(2.0, memory_bound=False)})
        yield from (row for row in tiny if row.target)
        yield from map(to_cache_row, (16384, 16))
    else:
        targets = dict(zip(forward, map(of_copy, (0.65, 0.65, 0.65, 0.55)), strict=True))
        yield from op_rows(1024, "bfloat16", targets)
        yield from op_rows(1024, "float32", dict.fromkeys(forward, of_copy(0.75)))
        yield to_cache_row(1024)
