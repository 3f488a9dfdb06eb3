"""Each kernel checked against plain JAX and timed beside it, on built-in input."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from jaxkernels._demo import baselines

_HEADS, _KV_HEADS, _HEAD_DIM, _WIDTH, _VOCAB, _PAGE_SIZE = 32, 8, 128, 4096, 151_936, 16
_CPU_TOKENS, _GPU_TOKENS = 512, 4096
_TIMING_SECONDS = 0.3


class _Case(NamedTuple):
    name: str
    description: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    plain: Callable[..., Any] | None = None  # The op's reference, if that is how one would do it.
    plain_args: tuple[Any, ...] | None = None  # If plain JAX would store them otherwise.


def compare_kernels() -> Iterator[str]:
    """The lines of a table, as each is measured."""
    on_cpu = jax.default_backend() == "cpu"
    yield f"{'kernel':<22}{'input':<40}{'plain JAX':>12}{'ours':>12}{'speed-up':>10}{'error':>8}"
    for case in _cases(_CPU_TOKENS if on_cpu else _GPU_TOKENS):
        baseline = case.plain or partial(case.op, implementation="reference")
        args = case.plain_args or case.args
        expected, plain = _run(baseline, args)
        if on_cpu and any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(args)):
            plain = min(plain, _run(baseline, jax.tree.map(_widened, args))[1])
        result, ours = _run(case.op, case.args)
        # Draws need only share a distribution.
        error = "" if case.name == "sample" else f"{_relative_error(result, expected):.0e}"
        yield (
            f"{case.name:<22}{case.description:<40}{plain * 1e3:>9.3f} ms{ours * 1e3:>9.3f} ms"
            f"{plain / ours:>9.1f}x{error:>8}"
        )
    yield ""
    yield "Inputs are bfloat16 unless marked, and the error is relative to plain JAX's result."
    yield "Plain JAX is jitted, and has unquantised weights and a cache without pages."
    if on_cpu:
        yield "Its time is the better of bfloat16 and float32."
    yield "linear_cross_entropy is there to save memory: it never holds all the logits."


def _cases(tokens: int) -> Iterator[_Case]:
    rng = np.random.default_rng(0)
    for cases in (_row_cases, _attention_cases, _product_cases, _delta_cases, _logit_cases):
        yield from cases(rng, tokens)


def _normal(
    rng: np.random.Generator, *shape: int, scale: float = 1.0, dtype: Any = jnp.bfloat16
) -> jax.Array:
    return jax.device_put((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def _row_cases(rng: np.random.Generator, tokens: int) -> Iterator[_Case]:
    x, residual, weight = (*(_normal(rng, tokens, _WIDTH) for _ in "xr"), _normal(rng, _WIDTH))
    rows = f"{tokens} x {_WIDTH}"
    yield _Case("rms_norm", rows, jk.rms_norm, (x, weight))
    yield _Case("add_rms_norm", rows, jk.add_rms_norm, (x, residual, weight))
    yield _Case("swiglu", rows, jk.swiglu, (x,))


def _attention_cases(rng: np.random.Generator, tokens: int) -> Iterator[_Case]:
    q, k, v = (_normal(rng, tokens, heads, _HEAD_DIM) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))
    rotation = (q, k, jnp.arange(tokens), jk.rope_table(_HEAD_DIM, tokens))
    heads = f"{tokens} tokens, {_HEADS}+{_KV_HEADS} heads of {_HEAD_DIM}"
    yield _Case("rope", heads, jk.rope, rotation)
    norms = _normal(rng, _HEAD_DIM), _normal(rng, _HEAD_DIM)
    yield _Case("qk_norm_rope", heads, jk.qk_norm_rope, (*rotation, *norms))
    yield _Case("attention", heads, jk.attention, (q, k, v), baselines.attention)

    lengths = [tokens * sixteenths // 16 for sixteenths in (8, 5, 3)]
    packed = partial(jk.attention, segment_ids=np.repeat([0, 1, 2], lengths))
    apart = partial(baselines.packed_attention, lengths)
    description = "the same in 3 documents, with gradients"
    yield _Case("attention", description, _trained(packed), (q, k, v), _trained(apart))

    sequences, pages = 8, tokens // _PAGE_SIZE
    shape = (_KV_HEADS, sequences * pages, _PAGE_SIZE, _HEAD_DIM)
    tables = jnp.asarray(rng.permutation(sequences * pages).reshape(sequences, pages), jnp.int32)
    stored, queries = [_normal(rng, *shape) for _ in "kv"], q[:sequences]
    paged = (queries, jk.KVCache(*stored), tables, jnp.full(sequences, tokens))
    dense = (queries, *(x[:, tables].reshape(_KV_HEADS, sequences, tokens, -1) for x in stored))
    description = f"decode, {sequences} x {tokens} tokens"
    yield _Case("paged_attention", description, jk.paged_attention, paged, baselines.decode, dense)


def _product_cases(rng: np.random.Generator, tokens: int) -> Iterator[_Case]:
    x, matrix = _normal(rng, 1, _WIDTH), _normal(rng, _WIDTH, _WIDTH)
    for qtype in ("Q8_0", "Q4_0"):
        weight, description = jk.quantize(matrix, qtype), f"1 x {_WIDTH} -> {_WIDTH}, {qtype}"
        dense = x, jk.dequantize(weight, jnp.bfloat16)
        yield _Case("linear", description, jk.linear, (x, weight), baselines.linear, dense)

    experts, width, features = 16, _WIDTH // 4, _WIDTH // 8
    x = _normal(rng, tokens, width)
    gate_up = _normal(rng, experts, 2 * features, width, scale=width**-0.5)
    down = _normal(rng, experts, width, features, scale=features**-0.5)
    weights, ids = jk.route(_normal(rng, tokens, experts), 2)
    args, transposed = (x, gate_up, down, ids, weights), (x, gate_up.mT, down.mT, ids, weights)
    padded = partial(baselines.experts, int(np.bincount(np.ravel(ids)).max()))  # to the busiest
    description = f"{tokens} x {width}, 2 of {experts} experts of {features}"
    yield _Case("experts", description, jk.experts, args, padded, transposed)

    vocab = 8 * tokens
    head = x, _normal(rng, vocab, width, scale=width**-0.5), jnp.asarray(rng.choice(vocab, tokens))
    ours, plain = (
        jax.value_and_grad(loss, (0, 1))
        for loss in (jk.linear_cross_entropy, baselines.cross_entropy)
    )
    description = f"{tokens} x {width} -> {vocab}, with gradients"
    yield _Case("linear_cross_entropy", description, ours, head, plain)


def _delta_cases(rng: np.random.Generator, tokens: int) -> Iterator[_Case]:
    shape = tokens, _HEADS, _HEAD_DIM
    q, k = (_normal(rng, *shape, scale=_HEAD_DIM**-0.5) for _ in "qk")
    g, beta = (jnp.asarray(rng.random(shape[:2], np.float32)) for _ in "gb")
    args = q, k, _normal(rng, *shape), -g / 8, beta
    description = f"{tokens} tokens, {_HEADS} heads of {_HEAD_DIM}"
    yield _Case("gated_delta_rule", description, jk.gated_delta_rule, args, baselines.delta_rule)


def _logit_cases(rng: np.random.Generator, tokens: int) -> Iterator[_Case]:
    logits, vocab = _normal(rng, 4, _VOCAB, dtype=jnp.float32), f"4 x {_VOCAB}, float32"
    yield _Case("softmax", vocab, jk.softmax, (logits,), jax.nn.softmax)
    yield _Case("argmax", vocab, jk.argmax, (logits,), partial(jnp.argmax, axis=-1))
    ours, plain = (partial(sample, top_p=0.9) for sample in (jk.sample, baselines.sample))
    description = f"1 x {_VOCAB}, float32, top-p 0.9"
    yield _Case("sample", description, ours, (jax.random.key(0), logits[:1]), plain)


def _trained(attention: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Gives the result and its gradients. The queries stand for the result's cotangent."""

    def run(q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(q)

    return run


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x


def _run(op: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, float]:
    """The result, and the seconds of the best of two to ten calls."""
    compiled = jax.jit(op)
    result = jax.block_until_ready(compiled(*args))
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 10 and sum(seconds) < _TIMING_SECONDS):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def _relative_error(result: Any, expected: Any) -> float:
    """The largest among the arrays of a result."""
    ours, theirs = (
        [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(tree)]
        for tree in (result, expected)
    )
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)]
    return float(np.max(errors))
