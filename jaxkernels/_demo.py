"""Each kernel beside its plain JAX reference, on built-in input."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk

_HEADS, _KV_HEADS, _HEAD_DIM, _WIDTH, _VOCAB, _PAGE_SIZE = 32, 8, 128, 4096, 151_936, 16


def compare_kernels() -> Iterator[str]:
    """The lines of a table, as each is measured."""
    yield f"{'kernel':<20}{'input':<34}{'plain JAX':>12}{'ours':>12}{'speed-up':>10}{'error':>9}"
    for name, description, op, args in _cases(512 if jax.default_backend() == "cpu" else 4096):
        expected, plain = _run(functools.partial(op, implementation="reference"), args)
        result, ours = _run(op, args)
        # Draws need only share a distribution.
        error = "" if name == "sample" else f"{_relative_error(result, expected):.0e}"
        yield (
            f"{name:<20}{description:<34}{plain * 1e3:>9.3f} ms{ours * 1e3:>9.3f} ms"
            f"{plain / ours:>9.1f}x{error:>9}"
        )


def _cases(tokens: int) -> Iterator[tuple[str, str, Callable[..., Any], tuple[Any, ...]]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        return jax.device_put(rng.standard_normal(shape, np.float32).astype(dtype))

    x, weight = normal(tokens, _WIDTH), normal(_WIDTH)
    rows = f"{tokens} x {_WIDTH}, bf16"
    yield "rms_norm", rows, jk.rms_norm, (x, weight)
    yield "add_rms_norm", rows, jk.add_rms_norm, (x, normal(tokens, _WIDTH), weight)
    yield "swiglu", rows, jk.swiglu, (x,)

    q = normal(tokens, _HEADS, _HEAD_DIM)
    k, v = (normal(tokens, _KV_HEADS, _HEAD_DIM) for _ in range(2))
    rotation = (q, k, jnp.arange(tokens), jk.rope_table(_HEAD_DIM, tokens))
    heads = f"{tokens} tokens, {_HEADS}+{_KV_HEADS} heads of {_HEAD_DIM}"
    yield "rope", heads, jk.rope, rotation
    yield "qk_norm_rope", heads, jk.qk_norm_rope, (*rotation, normal(_HEAD_DIM), normal(_HEAD_DIM))
    yield "attention", heads, jk.attention, (q, k, v)

    sequences, pages = 8, tokens // _PAGE_SIZE
    shape = (_KV_HEADS, sequences * pages, _PAGE_SIZE, _HEAD_DIM)
    tables = jnp.asarray(rng.permutation(sequences * pages).reshape(sequences, pages), jnp.int32)
    cache, lengths = jk.KVCache(normal(*shape), normal(*shape)), jnp.full(sequences, tokens)
    decode = (q[:sequences], cache, tables, lengths)
    yield "paged_attention", f"decode, {sequences} x {tokens} tokens", jk.paged_attention, decode

    matrix = normal(_WIDTH, _WIDTH)
    for qtype in ("Q8_0", "Q4_0"):
        product = (x[:1], jk.quantize(matrix, qtype))
        yield "linear", f"1 x {_WIDTH} -> {_WIDTH}, {qtype}", jk.linear, product

    logits, vocab = normal(4, _VOCAB, dtype=jnp.float32), f"4 x {_VOCAB}, float32"
    yield "softmax", vocab, jk.softmax, (logits,)
    yield "argmax", vocab, jk.argmax, (logits,)
    top_p = functools.partial(jk.sample, top_p=0.9)
    yield "sample", f"1 x {_VOCAB}, top-p 0.9", top_p, (jax.random.key(0), logits[:1])


def _run(op: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, float]:
    """The result, and the seconds of the best of a few calls."""
    compiled = jax.jit(op)
    result = jax.block_until_ready(compiled(*args))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def _relative_error(result: Any, expected: Any) -> float:
    ours, theirs = (
        np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (result, expected)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
