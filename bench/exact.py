"""What `exact=True` costs a whole model, by the wall clock, with random weights."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from bench import attention, rollout, timing, training
from bench.harness import Peers, Result, SelfTimedRow, faster_than, size_of
from bench.model import QWEN3_06B, SMOLLM2_135M, filled, random_model, stand_in
from jaxkernels import models

WITHOUT = "without exact"


def exact(model: models.Decoder) -> models.Decoder:
    """With the same weights."""
    copy = nnx.clone(model)
    copy.exact = True
    return copy


def rollouts(name: str, work: rollout.Work, _: Peers) -> Callable[[], Result]:
    # Not quite the model of `rollout`, whose first call would otherwise have nothing to compile.
    config = dataclasses.replace(work.config, max_positions=work.config.max_positions + 1)
    usual = random_model(config)
    both = [partial(work.run, model) for model in (exact(usual), usual)]
    for run in both:
        run()

    def measure() -> Result:
        (seconds, groups), (usual_seconds, usual_groups) = map(rollout.timed, both)
        if error := work.error(exact(usual), groups):
            raise AssertionError(f"the log-probs are {error:.2g} from the trainer's")
        # Other bits draw other tokens, and so other lengths.
        size, usual_size = (work.bytes_read(usual, each) for each in (groups, usual_groups))
        baselines = {WITHOUT: usual_seconds + timing.copy_seconds(size) * (1 - usual_size / size)}
        return Result(name, seconds, {}, size, error, baselines, tokens=work.tokens(groups))

    return measure


def training_step(
    name: str, config: models.Config, rows: int, segments: tuple[int, ...], _: Peers
) -> Callable[[], Result]:
    """The loss is made from `model.logprobs`, as in reinforcement learning."""
    blank = stand_in(config)
    tokens = np.random.default_rng(0).integers(
        config.vocab_size, size=(rows, sum(segments)), dtype="i"
    )
    batch = jax.device_put((tokens, attention.segment_ids(rows, segments)))

    def step_of(model: models.Decoder) -> training.Step:
        graph = nnx.graphdef(model)

        def loss(params: Any, rest: Any, tokens: jax.Array, ids: jax.Array) -> jax.Array:
            return -nnx.merge(graph, params, rest).logprobs(tokens, segment_ids=ids).mean()

        return training.Step(training.ours(model)._replace(loss=loss), blank, batch)

    with ThreadPoolExecutor() as threads:
        steps = list(threads.map(step_of, (exact(blank), blank)))

    def measure() -> Result:
        model = filled(blank)
        runs, (ours, theirs) = zip(*(step.start(model) for step in steps), strict=True)
        if not (error := float(np.abs(ours / theirs - 1).max())) < 0.02:
            raise AssertionError(f"the loss or the gradient's norm is off by {error:.2g}")
        turns = [list(map(training.seconds_a_step, runs)) for _ in range(training.TURNS)]
        seconds, usual = map(statistics.median, zip(*turns, strict=True))
        size = 2 * size_of(runs[0].args[0])
        return Result(name, seconds, {}, size, error, {WITHOUT: usual}, tokens=tokens.size)

    return measure


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        label, config, batch, segments = "Qwen3-0.6B", QWEN3_06B, 4, (1500, 548)
    else:
        label, batch, segments = "SmolLM2, 4 layers,", 1, (188, 68)
        config = dataclasses.replace(SMOLLM2_135M, num_layers=4)

    def within(factor: float) -> Any:
        return faster_than(WITHOUT, 1 / factor) if timing.on_gpu() else None

    work = rollout.usual_work()
    name = f"exact {work.name}"
    yield SelfTimedRow(name, partial(rollouts, name, work), within(1.15), gigabytes=20)
    name = f"exact {label} training step {batch}×{sum(segments)}"
    row = partial(training_step, name, config, batch, segments)
    yield SelfTimedRow(name, row, within(1.10), gigabytes=30)
