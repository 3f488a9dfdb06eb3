"""Rollouts with random weights, by the wall clock. Stop tokens give their lengths a long tail."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bench import timing
from bench.harness import Result, SelfTimedRow, Target, faster_than, micros, of_copy, unprepared
from bench.model import QWEN3_06B, SMOLLM2_135M, bytes_read, random_model
from jaxkernels import models

SAMPLES = 8


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def measure(
    name: str, config: models.Config, shape: tuple[int, int], mean: int, **options: Any
) -> Result:
    """One id in `mean` stops a sequence."""
    model, rng = random_model(config), np.random.default_rng(0)
    prompts, stop_ids = (
        rng.integers(config.vocab_size, size=shape),
        range(0, config.vocab_size, mean),
    )
    call = partial(models.rollout, model, prompts, samples=SAMPLES, stop_ids=stop_ids, **options)
    first, _ = timed(call)
    seconds, groups = timed(call)

    ids, logprobs, _ = groups[0][0]
    trained = model.logprobs(np.append(prompts[0], ids))[shape[1] :]
    if not (error := float(np.abs(trained - logprobs).mean())) < 0.05:
        raise AssertionError(f"the log-probs are {error:.2g} from the trainer's")

    lengths = np.array([len(completion.ids) for group in groups for completion in group])
    steps = range(1, lengths.max())
    size = sum(bytes_read(model, (lengths > step).sum() * (shape[1] + step)) for step in steps)
    baselines = {"the first call": first}
    if not timing.on_gpu():  # With no two prompts alike, and no row that leaves before the last.
        distinct = rng.integers(config.vocab_size, size=(len(lengths), shape[1]))
        fixed = partial(models.generate, model, temperature=1.0, stop_ids=())
        fixed(distinct[:, :16], max_new_tokens=2)
        baselines["a fixed batch"] = timed(partial(fixed, distinct, max_new_tokens=lengths.max()))[
            0
        ]
    return Result(name, seconds, {}, int(size), error, baselines, tokens=int(lengths.sum()))


def rows() -> Iterator[SelfTimedRow]:
    def row(label: str, config: Any, shape: Any, mean: int, most: int, target: Target) -> Any:
        name = f"{label} rollouts {shape[0]}×{shape[1]}, {SAMPLES} samples of up to {most}"
        options = {"max_new_tokens": most, "cache_tokens": 131072}
        return SelfTimedRow(
            name, unprepared(measure, name, config, shape, mean, **options), target, 20
        )

    if timing.on_gpu():
        yield row("Qwen3-0.6B", QWEN3_06B, (32, 512), 512, 1024, micros(3.8e6))
        yield row("Qwen3-0.6B", QWEN3_06B, (32, 512), 512, 4096, of_copy(1 / 1.6))
    else:
        config = dataclasses.replace(SMOLLM2_135M, max_positions=1024)
        yield row("SmolLM2-135M", config, (4, 256), 64, 256, faster_than("a fixed batch", 2.5))
