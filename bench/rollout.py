"""Rollouts with random weights, by the wall clock. Stop tokens give their lengths a long tail."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from bench import timing
from bench.harness import Peers, Result, SelfTimedRow, Target, faster_than, of_copy, on_h100
from bench.model import QWEN3_06B, SMOLLM2_135M, bytes_read, random_model
from jaxkernels import models

SAMPLES = 8
Groups = list[list[models.Completion]]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def _lengths(groups: Groups) -> np.ndarray:
    return np.array([[len(completion.ids) for completion in group] for group in groups])


@dataclasses.dataclass(frozen=True)
class Work:
    label: str
    config: models.Config
    shape: tuple[int, int]  # of the prompts
    mean: int  # One id in so many stops a sequence.
    most: int

    @property
    def name(self) -> str:
        count, length = self.shape
        return f"{self.label} rollouts {count}×{length}, {SAMPLES} samples of up to {self.most}"

    @property
    def prompts(self) -> np.ndarray:
        return np.random.default_rng(0).integers(self.config.vocab_size, size=self.shape)

    def run(self, model: models.Decoder) -> Groups:
        stop_ids = range(0, self.config.vocab_size, self.mean)
        options: Any = {"max_new_tokens": self.most, "cache_tokens": 131072, "stop_ids": stop_ids}
        return models.rollout(model, self.prompts, samples=SAMPLES, **options)

    def error(self, model: models.Decoder, groups: Groups) -> float:
        """The mean distance from the trainer's log-probs, over the first prompt's samples."""
        start, rows = self.shape[1], np.zeros((SAMPLES, self.shape[1] + self.most), np.int32)
        for row, (ids, *_) in zip(rows, groups[0], strict=True):
            row[: start + len(ids)] = [*self.prompts[0], *ids]
        trained = np.asarray(jax.jit(models.Decoder.logprobs)(model, rows))[:, start:]
        pairs = zip(trained, groups[0], strict=True)
        return float(
            np.abs(np.concatenate([t[: len(c.ids)] - c.logprobs for t, c in pairs])).mean()
        )

    def tokens(self, groups: Groups) -> int:
        return int(_lengths(groups).sum())

    def bytes_read(self, model: models.Decoder, groups: Groups) -> int:
        """If each step reads the weights, and a prompt's pages once for all its samples."""
        lengths, weights = _lengths(groups), bytes_read(model, 0)
        cached = (lengths * (lengths - 1) // 2).sum() + self.shape[1] * (lengths.max(1) - 1).sum()
        return int(weights * (lengths.max() - 1) + (bytes_read(model, 1) - weights) * cached)


def usual_work() -> Work:
    if timing.on_gpu():
        return Work("Qwen3-0.6B", QWEN3_06B, (32, 512), 512, 1024)
    return Work(
        "SmolLM2-135M", dataclasses.replace(SMOLLM2_135M, max_positions=1024), (4, 256), 64, 256
    )


def prepare(work: Work, _: Peers) -> Callable[[], Result]:
    model = random_model(work.config)
    first, groups = timed(partial(work.run, model))
    if not (error := work.error(model, groups)) < 0.05:
        raise AssertionError(f"the log-probs are {error:.2g} from the trainer's")

    def measure() -> Result:
        seconds, groups = timed(partial(work.run, model))
        baselines = {"the first call": first}
        if (
            not timing.on_gpu()
        ):  # With no two prompts alike, and no row that leaves before the last.
            lengths = _lengths(groups)
            size = lengths.size, work.shape[1]
            distinct = np.random.default_rng(1).integers(work.config.vocab_size, size=size)
            fixed = partial(models.generate, model, temperature=1.0, stop_ids=())
            fixed(distinct[:, :16], max_new_tokens=2)
            baselines["a fixed batch"], _ = timed(
                partial(fixed, distinct, max_new_tokens=lengths.max())
            )
        read, tokens = work.bytes_read(model, groups), work.tokens(groups)
        return Result(work.name, seconds, {}, read, error, baselines, tokens=tokens)

    return measure


def rows() -> Iterator[SelfTimedRow]:
    def row(work: Work, target: Target) -> SelfTimedRow:
        return SelfTimedRow(work.name, partial(prepare, work), target, 20)

    if timing.on_gpu():
        yield row(usual_work(), on_h100(3.8e6))
        yield row(dataclasses.replace(usual_work(), most=4096), of_copy(1 / 1.6))
    else:
        yield row(usual_work(), faster_than("a fixed batch", 2.5))
