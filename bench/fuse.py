"""Decoding in a loop of one's own on `model.step`, under `jk.fuse`, against `generate`."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from bench import model as whole
from bench import timing
from bench.harness import Peers, Result, SelfTimedRow, faster_than
from jaxkernels import blocks, models
from jaxkernels.nnx import PagedCache

PAGE = 16


class Loop:
    """One sequence. Weights and caches are flat lists, which `jit` takes fastest."""

    def __init__(self, blank: models.Decoder, prompt: np.ndarray):
        self.prompt, self.pages = prompt, (len(prompt) + 128) // PAGE
        self.graph, *states = self._split(blank)
        self.trees = [jax.tree.structure(state) for state in states]
        caches, self.weights = map(jax.tree.leaves, states)
        self.prefill = timing.compiled(self._prefill, [self.weights, caches], 1, tuned=False)

    def _split(self, model: models.Decoder) -> Any:
        model = nnx.clone(model)
        model.init_cache(self.pages, PAGE)
        return nnx.split(model, PagedCache, ...)

    def _step(self, weights: Any, caches: Any, tokens: Any, positions: Any, pages: Any) -> Any:
        states = map(jax.tree.unflatten, self.trees, (caches, weights))
        model = nnx.merge(self.graph, *states)
        logits = model.step(tokens, positions, pages)
        return jax.tree.leaves(nnx.state(model, PagedCache)), jk.argmax(logits)

    def _prefill(self, weights: Any, caches: Any) -> Any:
        positions, length = jnp.arange(len(self.prompt)), jnp.array([len(self.prompt)])
        pages = blocks.Pages(
            positions, jnp.arange(self.pages)[None], length, jnp.pad(length, (1, 0))
        )
        return *self._step(weights, caches, jnp.asarray(self.prompt), positions, pages), length

    def compile(self, fused: bool) -> jax.stages.Compiled:
        def steps(weights: Any, state: Any) -> Any:
            def step(state: Any, _: None) -> Any:
                caches, tokens, positions = state
                pages = blocks.Pages(positions, jnp.arange(self.pages)[None], positions + 1)
                run = jk.fuse(self._step) if fused else self._step
                caches, tokens = run(weights, caches, tokens, positions, pages)
                return (caches, tokens, positions + 1), tokens

            return jax.lax.scan(step, state, length=whole.STEPS_A_CALL)

        return timing.compiled(steps, [self.weights, self.prefill.out_info], donate=1)

    def run(self, model: models.Decoder, program: jax.stages.Compiled) -> tuple[float, np.ndarray]:
        """The seconds of a step, and the first call's ids."""
        caches, weights = map(jax.tree.leaves, self._split(model)[1:])
        state = self.prefill(weights, jax.tree.map(jnp.copy, caches))

        def call() -> jax.Array:
            nonlocal state
            state, ids = program(weights, state)
            return ids

        first = np.asarray(call())
        return whole.seconds_a_step(whole.in_flight(call)), first


def prepare(name: str, config: models.Config, context: int, peers: Peers) -> Callable[[], Result]:
    blank = whole.stand_in(config)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(1, context), dtype="i")
    loop = Loop(blank, prompts[0])
    with ThreadPoolExecutor() as threads:
        fused = threads.submit(loop.compile, True)
        apart = peers.each(functools.partial(threads.submit, loop.compile), {"unfused": False})
        peers.each(
            lambda ours: ours.first_ids("decode", 2), {"generate": whole.Ours(blank, prompts)}
        )
        program, apart = fused.result(), peers.each(Future.result, apart)

    def measure() -> Result:
        model = whole.filled(blank)
        seconds, ids = loop.run(model, program)
        result = Result(name, seconds, {}, whole.bytes_read(model, context), None, tokens=1)
        generate = {"generate": whole.Ours(model, prompts)}
        result.baselines = peers.each(lambda ours: whole.seconds_a_step(ours.decode()), generate)
        for label, (seconds, expected) in peers.each(lambda p: loop.run(model, p), apart).items():
            result.baselines[label], result.error = seconds, float(np.mean(ids != expected))
            if result.error:
                raise AssertionError(f"fused, the ids are {ids.ravel()}, not {expected.ravel()}")
        return result

    return measure


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        name = "Qwen3-0.6B bf16 decode 1×1024, own loop"
        target = faster_than("generate", 1 / 1.05)
        row = functools.partial(prepare, name, whole.QWEN3_06B, 1024)
        yield SelfTimedRow(name, row, target, gigabytes=4)
