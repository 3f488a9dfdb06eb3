"""Sampling with filters, against a sort."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench import flash_infer
from bench.harness import Row, faster_than, micros
from bench.softmax import VOCABULARY, logits
from bench.timing import on_gpu


def keep_top_p(falling: jax.Array, x: jax.Array) -> jax.Array:
    p = jax.nn.softmax(falling)
    least = jnp.where(jnp.cumsum(p, -1) - p < 0.9, falling, jnp.inf).min(-1, keepdims=True)
    return jnp.where(x >= least, x, -jnp.inf)


def plain_top_p(key: jax.Array, x: jax.Array) -> jax.Array:
    return jax.random.categorical(key, keep_top_p(-jnp.sort(-x), x))


def plain_top_k(key: jax.Array, x: jax.Array) -> jax.Array:
    falling, ids = jax.lax.top_k(x, 50)
    return jnp.take_along_axis(
        ids, jax.random.categorical(key, keep_top_p(falling, falling))[:, None], -1
    )


@partial(jax.jit, static_argnums=0)
def outside(top_k: int, ids: jax.Array, _: jax.Array, x: jax.Array) -> jax.Array:
    """Draws differ, so the error is how far past top-p 0.9 of the top k the worst of them lies."""
    likelier = x > jnp.take_along_axis(x, ids.reshape(-1, 1), -1)
    kept = x >= jax.lax.top_k(x, top_k)[0][:, -1:] if top_k else None
    return jnp.maximum(jnp.sum(jax.nn.softmax(x, where=kept), -1, where=likelier).max() - 0.9, 0)


def arguments(batch: int) -> list[jax.Array]:
    return [jax.random.key(0), *logits(batch)]


def rows() -> Iterator[Row]:
    if on_gpu():
        targets = {1: micros(25, memory_bound=False), 64: micros(90, memory_bound=False)}
    else:
        targets = {1: faster_than("XLA", 40)}
    for batch, target in targets.items():
        shape, inputs = f"{batch}×{VOCABULARY} float32", partial(arguments, batch)
        row = partial(Row, bytes=4 * batch * VOCABULARY, tolerance=1e-3)
        ours = partial(jk.sample, top_p=0.9)
        options = {"error": partial(outside, 0), "foreign": flash_infer.peer(flash_infer.top_p)}
        yield row(f"sample top-p {shape}", inputs, ours, {"XLA": plain_top_p}, target, **options)
        ours, error = partial(ours, top_k=50), partial(outside, 50)
        yield row(f"sample top-k, top-p {shape}", inputs, ours, {"XLA": plain_top_k}, error=error)
