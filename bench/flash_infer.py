"""FlashInfer as a peer on NVIDIA GPUs, if it is installed, through PyTorch on copies of our data.

It compiles each kernel on first use, which takes minutes. Dependent launches are off, since a
kernel that starts early and waits would be counted twice in a sum of kernel times.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench.timing import on_gpu

Call = Callable[[], Any]


def peer(prepare: Callable[..., Call] | None) -> dict[str, Callable[..., Call]]:
    """For `Row.foreign`. `prepare` takes the `flashinfer` module, then the row's arguments."""
    if prepare is None or not on_gpu() or not importlib.util.find_spec("flashinfer"):
        return {}

    def make(*args: Any) -> Call:
        import flashinfer
        import torch

        torch.cuda.empty_cache()
        call = prepare(flashinfer, *args)

        def finished() -> Any:
            result = call()
            torch.cuda.synchronize()
            return result

        return finished

    return {"FlashInfer": make}


def _tensors(*arrays: Any) -> list[Any]:
    import torch

    return [torch.from_dlpack(jax.device_put(x).block_until_ready()).clone() for x in arrays]


def rope(fi: Any, *args: Any, interleaved: bool = False) -> Call:
    """With norm weights, this is two norms and then RoPE."""
    q, k, positions, table, *weights = _tensors(*args)

    def call() -> Any:
        heads = [q, k]
        for i, weight in enumerate(weights):
            heads[i] = fi.rmsnorm(heads[i], weight, enable_pdl=False)
        return fi.apply_rope_with_cos_sin_cache(
            positions, *heads, q.shape[-1], table, is_neox=not interleaved
        )

    return call


def rms_norm(fi: Any, *args: Any) -> Call:
    return functools.partial(fi.rmsnorm, *_tensors(*args), enable_pdl=False)


def add_rms_norm(fi: Any, *args: Any) -> Call:
    x, residual, weight = _tensors(*args)

    def call() -> Any:
        fi.fused_add_rmsnorm(x, residual, weight, enable_pdl=False)  # in place
        return x, residual

    return call


def swiglu(fi: Any, *args: Any) -> Call:
    return functools.partial(fi.silu_and_mul, *_tensors(*args), enable_pdl=False)


def top_p(fi: Any, _: Any, logits: Any) -> Call:
    (x,) = _tensors(logits)
    sampling = fi.sampling
    return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(x, enable_pdl=False), 0.9)


def _attention(
    wrapper: Any, starts: list[Any], q: Any, tables: Any, lengths: Any, pages: Any, **options: Any
) -> Call:
    """Planning happens on the host, once for a batch, and is not timed."""
    import torch

    _, page_size, kv_heads, dim = pages[0].shape
    tables, lengths = np.asarray(tables), np.asarray(lengths)
    counts = -(-lengths // page_size)
    used = tables[np.arange(tables.shape[1]) < counts[:, None]]
    lists = *starts, np.cumsum([0, *counts]), used, (lengths - 1) % page_size + 1
    q, k, v, *lists = _tensors(q, *pages, *(x.astype(np.int32) for x in lists))
    planned = wrapper(torch.zeros(256 << 20, dtype=torch.uint8, device=q.device), "NHD")
    planned.plan(*lists, q.shape[1], kv_heads, dim, page_size, q_data_type=q.dtype, **options)
    return lambda: planned.run(q, (k, v), enable_pdl=False)


def decode(fi: Any, q: Any, _: Any, *rest: Any) -> Call:
    """On tensor cores, which FlashInfer advises for grouped queries."""
    wrapper = functools.partial(fi.BatchDecodeWithPagedKVCacheWrapper, use_tensor_cores=True)
    return _attention(wrapper, [], q, *rest)


def prefill(fi: Any, q: Any, _: Any, tables: Any, *rest: Any) -> Call:
    starts = np.arange(len(tables) + 1) * (len(q) // len(tables))
    wrapper = fi.BatchPrefillWithPagedKVCacheWrapper
    return _attention(wrapper, [starts], q, tables, *rest, causal=True)
