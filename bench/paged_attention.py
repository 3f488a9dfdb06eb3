"""Paged decode and prefill."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from bench import flash_infer
from bench.attention import PORTABLE
from bench.harness import Row, Target, faster_than, micros, normal, of_copy, on_h100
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


def gathered(pages: Any, tables: Any, dtype: Any) -> list[jax.Array]:
    """K and V, `[sequences, tokens, heads, D]`."""
    rows = (x.at[tables].get(mode="promise_in_bounds") for x in pages)
    return [x.reshape(len(tables), -1, KV_HEADS, DIM).astype(dtype) for x in rows]


def gather_decode(
    known: Sequence[int], q: Any, _: Any, tables: Any, lengths: Any, pages: Any
) -> Any:
    """Sequences of one length go together, so that none is padded to the longest."""
    parts, start = [], 0
    for length, alike in itertools.groupby(known):
        rows = slice(start, start := start + len(list(alike)))
        k, v = gathered(pages, tables[rows, : length // PAGE], q.dtype)
        visible = {"key_value_seq_lengths": lengths[rows]}
        parts.append(jax.nn.dot_product_attention(q[rows, None], k, v, **visible)[:, 0])
    return jnp.concatenate(parts)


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
    peers: dict[str, Callable[..., Any]] = {"XLA": partial(gather_decode, lengths)}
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
    queries, (k, v) = q.reshape(len(tables), -1, HEADS, DIM), gathered(pages, tables, q.dtype)
    count, keys = queries.shape[1], k.shape[1]
    if count < keys:
        options = {"mask": jnp.tri(count, keys, keys - count, dtype=bool)}
    else:
        options = {"is_causal": True, "implementation": "cudnn" if on_gpu() else "xla"}
    return jax.nn.dot_product_attention(queries, k, v, **options).reshape(q.shape)


def prefill_row(
    batch: int, length: int, layout: str, teraflops: int | None = None, portable: bool = False
) -> Row:
    flops = 2 * batch * HEADS * length**2 * DIM
    return Row(
        f"prefill {batch}×{length} {layout}{', portable kernel' * portable}",
        partial(paged_arguments, [length] * batch, layout, queries=length),
        prefill,
        {"cuDNN, after a gather" if on_gpu() else "XLA": gather_prefill},
        teraflops and micros(flops / teraflops / 1e6, memory_bound=False),
        bytes=4 * batch * length * (HEADS + KV_HEADS) * DIM,
        foreign=flash_infer.peer(None if layout == "split" else flash_infer.prefill),
        environment=PORTABLE if portable else {},
    )


def few_queries_row(queries: int, length: int, target: Target | None) -> Row:
    """As in speculative decoding, or in the last chunk of a prompt."""
    name, size = f"{queries} queries on 1×{length} heads_first", 4 * length * KV_HEADS * DIM
    arguments = partial(paged_arguments, [length], "heads_first", queries=queries)
    return Row(name, arguments, prefill, {"XLA": gather_prefill}, target, size)


def latent_row(batch: int, length: int, heads: int, target: Target | None) -> Row:
    """A decode step of DeepSeek-V3."""
    dim, value_dim, scale, pages = 576, 512, 192**-0.5, batch * length // PAGE

    def make() -> list[Any]:
        tables = np.random.default_rng(0).permutation(pages).reshape(batch, -1)
        cache = jk.LatentCache(normal(pages, PAGE, dim), value_dim=value_dim)
        return [normal(batch, heads, dim), cache, jnp.asarray(tables), jnp.full(batch, length)]

    def plain(dtype: Any, q: Any, cache: Any, tables: Any, lengths: Any) -> jax.Array:
        rows = cache.rows.at[tables].get(mode="promise_in_bounds").astype(dtype)
        rows = rows.reshape(batch, length, dim)
        scores = jnp.matmul(q.astype(dtype), rows.mT, preferred_element_type=jnp.float32) * scale
        weights = jax.nn.softmax(
            scores, where=jnp.arange(length)[None, None] < lengths[:, None, None]
        )
        return (weights.astype(dtype) @ rows[..., :value_dim]).astype(q.dtype)

    dtypes = ["bfloat16"] if on_gpu() else ["bfloat16", "float32"]
    peers = {f"XLA, in {dtype}": partial(plain, dtype) for dtype in dtypes}
    name, ours = (
        f"latent decode {batch}×{length}, {heads} heads",
        partial(jk.paged_attention, scale=scale),
    )
    return Row(name, make, ours, peers, target, 2 * batch * length * dim)


def rows() -> Iterator[Row]:
    if not on_gpu():
        yield decode_row("8×2048", [2048] * 8, faster_than("XLA", 6))
        yield decode_row("8×2048", [2048] * 8, None, "split")
        yield few_queries_row(4, 8192, None)
        yield latent_row(8, 2048, 16, faster_than("XLA", 3))
        yield from (prefill_row(1, 1024, layout) for layout in ("heads_first", "split"))
        return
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
    yield few_queries_row(4, 65536, of_copy(1 / 1.3)._replace(goal="within 1.3× of a copy"))
    yield few_queries_row(32, 65536, None)
    yield latent_row(64, 4096, 16, on_h100(112))
    yield latent_row(64, 4096, 128, micros(150, memory_bound=False))
    yield prefill_row(4, 2048, "heads_first", 425)
    yield prefill_row(4, 2048, "split")
    yield prefill_row(4, 2048, "heads_first", 270, portable=True)
