"""The loss of a language model's head, with its gradients."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench.harness import Row, Target, faster_than, micros, normal
from bench.timing import on_gpu


def plain_logprobs(x: jax.Array, weight: jax.Array, targets: jax.Array, dtype: Any) -> jax.Array:
    logits = (x.astype(dtype) @ weight.astype(dtype).T).astype(jnp.float32)
    return jnp.take_along_axis(logits, targets[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1)


def jla_cross_entropy(x: jax.Array, weight: jax.Array, targets: jax.Array) -> jax.Array:
    from jla.ops.cross_entropy import linear_cross_entropy

    result = linear_cross_entropy(x, weight, targets, impl="mosaic_gpu")
    return result.loss_sum / result.num_valid


def liger(x: jax.Array, weight: jax.Array, targets: jax.Array) -> Callable[[], Any]:
    import torch
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as loss

    x, weight = (torch.from_dlpack(array).requires_grad_() for array in (x, weight))
    targets, chunks = torch.from_dlpack(targets).long(), 16384 // x.shape[1]

    def run() -> Any:
        value = loss(x, weight, targets, chunk_mem_const=chunks)
        return value.detach(), tuple(torch.autograd.grad(value, (x, weight)))

    return run


def row(kind: str, tokens: int, width: int, vocabulary: int, target: Target | None) -> Row:
    def make() -> list[jax.Array]:
        targets = jax.random.randint(jax.random.key(0), (tokens,), 0, vocabulary)
        return [normal(tokens, width), normal(vocabulary, width) * width**-0.5, targets]

    def timed(logprobs: Callable[..., jax.Array]) -> Callable[..., Any]:
        if kind == "linear_logprobs":
            return logprobs
        reduce = (lambda values: -values.mean()) if is_mean else (lambda v: jnp.sin(v).mean())
        return jax.value_and_grad(lambda *args: reduce(logprobs(*args)), (0, 1))

    is_mean, foreign = kind.startswith("linear_cross_entropy"), {}
    dtypes = ["bfloat16"] if on_gpu() else ["bfloat16", "float32"]
    peers = {f"XLA, in {dtype}": timed(partial(plain_logprobs, dtype=dtype)) for dtype in dtypes}
    if is_mean and on_gpu() and importlib.util.find_spec("jla"):
        peers["JLA"] = jax.value_and_grad(jla_cross_entropy, (0, 1))
    if is_mean and on_gpu() and importlib.util.find_spec("liger_kernel"):
        foreign["Liger"] = liger
    ours = (
        jax.value_and_grad(jk.linear_cross_entropy, (0, 1))
        if is_mean
        else timed(jk.linear_logprobs)
    )
    name = f"{kind} {tokens}×{width}→{vocabulary}"
    return Row(name, make, ours, peers, target, foreign=foreign, tolerance=5e-2)


def rows() -> Iterator[Row]:
    mean, forward, both = (
        "linear_cross_entropy and backward",
        "linear_logprobs",
        "linear_logprobs and backward",
    )
    if not on_gpu():
        yield row(mean, 1024, 576, 49152, faster_than("XLA", 1))
        yield row(forward, 1024, 576, 49152, None)
        yield row(both, 1024, 576, 49152, None)
        return
    for kind, width, milliseconds in (
        *((mean, 1024, 25), (mean, 4096, None)),
        *((forward, 1024, 8.5), (forward, 4096, 30), (both, 1024, 32), (both, 4096, 125)),
    ):
        limit = micros(1e3 * milliseconds, memory_bound=False) if milliseconds else None
        yield row(kind, 16384, width, 151936, limit or faster_than("Liger", 1))
