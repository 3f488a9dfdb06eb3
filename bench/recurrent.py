"""The gated delta rule and the causal convolution, at the sizes of Qwen3.5."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench.harness import Row, Target, faster_than, micros, normal, of_copy, on_h100
from bench.timing import on_gpu

HEADS, DIM, CHUNK = 32, 128, 64
CHANNELS, TAPS = 8192, 4


def tokens(*shape: int) -> list[jax.Array]:
    """q, k, v, g and beta."""
    q, k = (normal(*shape, HEADS, DIM) * DIM**-0.5 for _ in "qk")
    g, beta = (normal(*shape, HEADS, dtype=jnp.float32) for _ in "gb")
    return [q, k, normal(*shape, HEADS, DIM), -jax.nn.softplus(g) / 16, jax.nn.sigmoid(beta)]


def solve(lower: jax.Array, sides: jax.Array) -> jax.Array:
    """`(1 + L)⁻¹ sides`. On a CPU, two batches of LAPACK's solves can deadlock."""
    if on_gpu():
        return jax.scipy.linalg.solve_triangular(lower, sides, lower=True, unit_diagonal=True)
    inverse = jnp.eye(CHUNK).reshape((1,) * (lower.ndim - 2) + (CHUNK, CHUNK)) - lower
    for _ in range(CHUNK.bit_length() - 2):  # (1 − L)(1 + L²)(1 + L⁴) ...
        lower = lower @ lower
        inverse += inverse @ lower
    return inverse @ sides


def chunked(dtype: Any, *arguments: jax.Array) -> jax.Array:
    """Each chunk's writes come from one triangular solve, and a scan carries the state."""
    batch, length = arguments[0].shape[:2]
    q, k, v, g, beta = (
        x.reshape(batch, -1, CHUNK, *x.shape[2:]).swapaxes(2, 3).swapaxes(0, 1) for x in arguments
    )

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)

    total, lower = g.cumsum(-1)[..., None], jnp.tri(CHUNK, dtype=bool)
    decay, beta = jnp.exp(jnp.where(lower, total - total.mT, -jnp.inf)), beta[..., None]
    sides = jnp.concatenate([v, k * jnp.exp(total)], -1) * beta
    solved = solve(jnp.tril(dot(k, k.mT) * decay * beta, -1), sides)

    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        q, k, scores, solved, total = chunk
        written, last = solved[..., :DIM] - dot(solved[..., DIM:], state), total[..., -1:, :]
        out = dot(q, state) * jnp.exp(total) + dot(scores, written)
        return state * jnp.exp(last) + dot((k * jnp.exp(last - total)).mT, written), out

    chunks = q, k, dot(q, k.mT) * decay, solved, total
    out = jax.lax.scan(step, jnp.zeros((batch, HEADS, DIM, DIM), jnp.float32), chunks)[1]
    out = out.swapaxes(0, 1).swapaxes(2, 3).reshape(batch, length, HEADS, DIM)
    return (out * DIM**-0.5).astype(v.dtype)


def jla(q: Any, k: Any, v: Any, g: Any, beta: Any) -> jax.Array:
    ops = importlib.import_module("jla.ops")
    return ops.linear_attention("gated_deltanet", q, k, v, g=g, beta=beta)[0]


def fla(name: str, *arguments: jax.Array) -> Callable[[], Any]:
    import torch

    function = getattr(importlib.import_module("fla.ops.gated_delta_rule"), name)
    q, k, v, g, beta, *states = map(torch.from_dlpack, arguments)
    if not states:
        return lambda: function(q, k, v, g=g, beta=beta)[0]
    q, k, v, g, beta = (x[:, None] for x in (q, k, v, g, beta))
    options = {"initial_state": states[0].clone(), "output_final_state": True}
    return lambda: function(q, k, v, g=g, beta=beta, **options)


def fla_peer(name: str) -> dict[str, Any]:
    return {"FLA": partial(fla, name)} if on_gpu() and importlib.util.find_spec("fla") else {}


def with_gradients(function: Callable[..., jax.Array], *arguments: jax.Array) -> Any:
    """The last argument is the result's gradient."""
    out, pull_back = jax.vjp(function, *arguments[:-1])
    return out, pull_back(arguments[-1])


def delta_row(batch: int, length: int, target: Target | None, trains: bool = False) -> Row:
    dtypes = ["bfloat16"] if on_gpu() else ["bfloat16", "float32"]
    peers: dict[str, Any] = {f"XLA, in {dtype}": partial(chunked, dtype) for dtype in dtypes}
    if on_gpu() and importlib.util.find_spec("jla"):
        peers["JLA"] = jla
    name, make = f"gated_delta_rule {batch}×{length}", partial(tokens, batch, length)
    if not trains:
        foreign = fla_peer("chunk_gated_delta_rule")
        return Row(name, make, jk.gated_delta_rule, peers, target, foreign=foreign)
    return Row(
        f"{name} and backward",
        lambda: [*make(), normal(batch, length, HEADS, DIM)],
        partial(with_gradients, jk.gated_delta_rule),
        {name: partial(with_gradients, peer) for name, peer in peers.items()},
        target,
        tolerance=4e-2,
    )


def step_row(sequences: int, target: Target | None) -> Row:
    def ours(*arguments: jax.Array) -> Any:
        return jk.gated_delta_rule_step(*arguments, jnp.arange(sequences), jnp.full(sequences, 9))

    def plain(q: Any, k: Any, v: Any, g: Any, beta: Any, states: jax.Array) -> Any:
        states = states * jnp.exp(g)[..., None, None]
        written = beta[..., None] * (v - (states * k[..., None]).sum(-2))
        states += k[..., None] * written[..., None, :]
        return ((states * q[..., None]).sum(-2) * DIM**-0.5).astype(v.dtype), states

    def make() -> list[jax.Array]:
        return [*tokens(sequences), normal(sequences, HEADS, DIM, DIM, dtype=jnp.float32)]

    name, foreign = (
        f"gated_delta_rule_step {sequences}",
        fla_peer("fused_recurrent_gated_delta_rule"),
    )
    return Row(name, make, ours, {"XLA": plain}, target, donate=5, foreign=foreign)


def conv_row(batch: int, length: int, target: Target | None, backward: bool = False) -> Row:
    def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
        padded = jnp.pad(x.astype(jnp.float32), ((0, 0), (TAPS - 1, 0), (0, 0)))
        total = sum(padded[:, j : j + length] * weight[None, None, :, j] for j in range(TAPS))
        return jax.nn.silu(total).astype(x.dtype)

    def make() -> list[jax.Array]:
        shape = batch, length, CHANNELS
        return [normal(*shape), normal(CHANNELS, TAPS), *[normal(*shape)] * backward]

    def timed(function: Callable[..., jax.Array]) -> Callable[..., Any]:
        return (
            (lambda *arguments: with_gradients(function, *arguments)[1]) if backward else function
        )

    name = f"causal_conv1d {batch}×{length}×{CHANNELS}" + " backward" * backward
    ours = partial(jk.causal_conv1d, activation="silu")
    return Row(name, make, timed(ours), {"XLA": timed(plain)}, target)


def rows() -> Iterator[Row]:
    if not on_gpu():
        yield delta_row(1, 1024, faster_than("XLA", 3))
        yield delta_row(1, 1024, None, trains=True)
        yield step_row(16, faster_than("XLA", 3))
        yield from (conv_row(1, 1024, None, backward) for backward in (False, True))
        return
    yield delta_row(4, 4096, micros(400, memory_bound=False))
    yield delta_row(4, 4096, micros(1580, memory_bound=False), trains=True)
    yield step_row(1, None)
    yield step_row(256, on_h100(378))
    yield conv_row(4, 4096, of_copy(0.85))
    yield conv_row(4, 4096, of_copy(0.7), backward=True)
