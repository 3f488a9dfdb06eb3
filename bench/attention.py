"""Paged decode and prefill, dense attention, and DeepSeek-V4's sparse attention."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench import flash_infer
from bench.harness import Row, Target, faster_than, micros, normal
from bench.timing import on_gpu

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
SCALE = DIM**-0.5


def paged_arguments(
    lengths: Sequence[int], layout: str, dtype: Any = jnp.bfloat16, queries: int = 1
) -> list[Any]:
    """q, a cache of shuffled pages, tables, lengths, and that cache as cuDNN takes it."""
    counts = np.array(lengths) // PAGE
    pages = int(counts.sum())
    tables = np.zeros((len(lengths), counts.max()), np.int32)
    tables[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(pages)
    k, v = (normal(pages, PAGE, KV_HEADS, DIM).astype(dtype) for _ in "kv")
    stored = k, v
    if layout == "heads_first":
        stored = k.transpose(2, 0, 1, 3), v.transpose(2, 0, 1, 3)
    elif layout == "split":
        runs = k.reshape(pages, PAGE, KV_HEADS, -1, 16 // k.itemsize)
        stored = runs.transpose(0, 2, 3, 1, 4), v.transpose(0, 2, 3, 1)
    q = normal(len(lengths) * queries, HEADS, DIM)
    return [q, jk.KVCache(*stored, layout=layout), jnp.asarray(tables), jnp.array(lengths), (k, v)]


def decode(q: Any, cache: Any, tables: Any, lengths: Any, _: Any) -> Any:
    return jk.paged_attention(q, cache, tables, lengths)


def gather_decode(q: Any, _: Any, tables: Any, lengths: Any, pages: Any) -> Any:
    k, v = (x[tables].reshape(len(q), -1, KV_HEADS, DIM).astype(q.dtype) for x in pages)
    return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lengths)[:, 0]


def cudnn_decode(q: Any, _: Any, tables: Any, lengths: Any, pages: Any) -> Any:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # It has no public name.

    table = tables[:, None, :, None]
    ones, mask = jnp.ones_like(lengths), cudnn.MaskType.PADDING
    return cudnn.paged_attention(
        q[:, None], *pages, ones, lengths, table, table, scale=SCALE, mask_type=mask
    )[:, 0]


def decode_row(
    label: str,
    lengths: Sequence[int],
    target: Target | None,
    layout: str = "heads_first",
    dtype: Any = jnp.bfloat16,
) -> Row:
    peers: dict[str, Callable[..., Any]] = {"XLA": gather_decode}
    if on_gpu() and dtype == jnp.bfloat16 and len(set(lengths)) == 1:
        peers["cuDNN"] = cudnn_decode
    size = 2 * sum(lengths) * KV_HEADS * DIM * jnp.dtype(dtype).itemsize
    arguments = partial(paged_arguments, lengths, layout, dtype)
    comparable = dtype == jnp.bfloat16 and layout != "split"
    foreign = flash_infer.peer(flash_infer.decode if comparable else None)
    return Row(f"decode {label} {layout}", arguments, decode, peers, target, size, foreign=foreign)


def prefill(q: Any, cache: Any, tables: Any, lengths: Any, _: Any) -> Any:
    starts = np.arange(len(tables) + 1) * (len(q) // len(tables))
    return jk.paged_attention(q, cache, tables, lengths, query_starts=starts)


def gather_prefill(q: Any, _: Any, tables: Any, lengths: Any, pages: Any) -> Any:
    k, v = (x[tables].reshape(len(tables), -1, KV_HEADS, DIM).astype(q.dtype) for x in pages)
    return plain_attention(q.reshape(len(tables), -1, HEADS, DIM), k, v).reshape(q.shape)


def plain_attention(q: Any, k: Any, v: Any) -> Any:
    implementation: Any = "cudnn" if on_gpu() else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)


def dense_arguments(batch: int, length: int) -> list[Any]:
    return [normal(batch, length, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def both_passes(attention: Callable[..., Any]) -> Callable[..., Any]:
    return lambda q, k, v: jax.vjp(attention, q, k, v)[1](q)


def sparse_arguments(tokens: int, heads: int, slots: int) -> list[Any]:
    count, table = tokens * slots, jk.rope_table(64, 1)
    cache = jk.dsv4.k_norm_rope_store(
        jk.dsv4.empty_cache(count // 64, 64), normal(count, 512), None, 0, table, jnp.arange(count)
    )
    indices = np.random.default_rng(0).permutation(count).reshape(tokens, slots)
    return [normal(tokens, heads, 512), cache, jnp.asarray(indices)]


def gather_sparse(q: Any, cache: Any, indices: Any) -> Any:
    rows = jk.dsv4.read_cache(cache, indices, implementation="reference")[:, :, None]
    return jax.nn.dot_product_attention(q[:, None], rows, rows)[:, 0]


def rows() -> Iterator[Row]:
    if on_gpu():
        near_cudnn = faster_than("cuDNN", 1 / 1.02)
        yield decode_row("1×1024", [1024], micros(8, memory_bound=False))
        yield decode_row("1×32768", [32768], micros(53))
        yield decode_row("8×4096", [4096] * 8, micros(53))
        yield decode_row("64×4096", [4096] * 64, near_cudnn)
        yield decode_row("64×4096", [4096] * 64, near_cudnn, "tokens_first")
        yield decode_row("64×4096", [4096] * 64, faster_than("cuDNN", 1 / 1.5), "split")
        yield decode_row("256×1024", [1024] * 256, near_cudnn)
        yield decode_row("64×4096 FP8", [4096] * 64, micros(205), dtype=jnp.float8_e4m3fn)
        yield decode_row("64×4096 FP8", [4096] * 64, None, "split", jnp.float8_e4m3fn)
        yield decode_row("63×512 + 32768", [512] * 63 + [32768], micros(115))
        batch, length, tokens, peer = 4, 2048, 128, "cuDNN"
        teraflops = 270 if os.environ.get("JAXKERNELS_GPU_ISA") == "portable" else 425
        limit = 2 * batch * HEADS * length**2 * DIM / teraflops / 1e6
        targets = [micros(limit, memory_bound=False), near_cudnn, micros(70, memory_bound=False)]
    else:
        yield decode_row("8×2048", [2048] * 8, faster_than("XLA", 6))
        yield decode_row("8×2048", [2048] * 8, None, "split")
        batch, length, tokens, peer, targets = 1, 1024, 8, "XLA", [None] * 3

    label = f"{batch}×{length}"
    for layout, target in (("heads_first", targets[0]), ("split", None)):
        paged = partial(paged_arguments, [length] * batch, layout, queries=length)
        peers = {f"gather + {peer}": gather_prefill}
        foreign = flash_infer.peer(None if layout == "split" else flash_infer.prefill)
        yield Row(f"prefill {label} {layout}", paged, prefill, peers, target, foreign=foreign)
    dense = partial(dense_arguments, batch, length)
    yield Row(f"attention {label}", dense, jk.attention, {peer: plain_attention}, targets[1])
    peers = {peer: both_passes(plain_attention)}
    yield Row(f"attention {label} and backward", dense, both_passes(jk.attention), peers)
    yield Row(
        f"dsv4.sparse_attention {tokens}×64×640",
        partial(sparse_arguments, tokens, 64, 640),
        jk.dsv4.sparse_attention,
        {"XLA": gather_sparse},
        targets[2],
    )
