"""One AdamW step of a whole model in bfloat16, by the wall clock, and the memory that it takes."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from bench import plain_decoder, timing
from bench.harness import Result, SelfTimedRow, faster_than, size_of
from bench.model import QWEN3_06B, SMOLLM2_135M, random_model
from jaxkernels import models

OPTIMIZER = optax.adamw(1e-5)
STEPS = 10


def _compile(
    logits_of: Callable[..., jax.Array], params: Any, constants: Any, tokens: jax.Array
) -> timing.Repeated:
    def step(state: Any, constants: Any, tokens: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = logits_of(params, constants, tokens[:, :-1]).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

        params, moments = state
        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        squares = [jnp.sum(jnp.square(g.astype(jnp.float32))) for g in jax.tree.leaves(gradients)]
        return value, jnp.sqrt(sum(squares)), (optax.apply_updates(params, updates), moments)

    return timing.Repeated(step, [(params, OPTIMIZER.init(params)), constants, tokens], donate=0)


def _gigabytes(step: timing.Repeated) -> float:
    memory = step.compiled.memory_analysis()
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9


def _seconds_a_step(step: timing.Repeated) -> float:
    """As in a training loop, the host prepares a step while the device runs the one before."""
    state, *constants = step.args
    start = time.perf_counter()
    for _ in range(STEPS):
        *_, state = step.compiled(state, *constants)
    step.args[0] = jax.block_until_ready(state)
    return (time.perf_counter() - start) / STEPS


def measure(name: str, config: models.Config, batch: int, length: int) -> Result:
    model = random_model(config)
    tokens = jax.random.randint(jax.random.key(0), (batch, length + 1), 0, config.vocab_size)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    ours = _compile(lambda p, rest, x: nnx.merge(graph, p, rest)(x), params, rest, tokens)
    plain = _compile(
        lambda p, table, x: plain_decoder.forward(config, p, table, x)[0],
        plain_decoder.weights_of(model, jnp.bfloat16, train=True),
        model.rope.table[...],
        tokens,
    )
    error = max(abs(float(a / b) - 1) for a, b in zip(ours()[:2], plain()[:2], strict=True))
    if not error < 0.02:
        raise AssertionError(f"{name}: the loss or the gradient's norm is off by {error:.2g}")
    name += f", {_gigabytes(ours):.2f} GB against {_gigabytes(plain):.2f}"
    floor = timing.copy_seconds(6 * size_of(params))  # weights and two moments, in and out
    # They take turns, since a GPU slows as it nears its power limit.
    turns = [[_seconds_a_step(step) for step in (ours, plain)] for _ in range(3)]
    seconds, peer = map(statistics.median, zip(*turns, strict=True))
    return Result(name, seconds, {"XLA": peer}, floor, error)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        name, case, target = "Qwen3-0.6B", (QWEN3_06B, 4, 2048), faster_than("XLA", 1.05)
    else:
        config = dataclasses.replace(SMOLLM2_135M, num_layers=4)
        name, case, target = "SmolLM2, 4 layers,", (config, 1, 256), None
    name += f" training step {case[1]}×{case[2]}"
    yield SelfTimedRow(name, functools.partial(measure, name, *case), target)
