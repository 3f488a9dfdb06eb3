"""The GPU kernels that a decode step of `generate` launches, as CUPTI counts them."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bench import model, timing
from bench.harness import Peers, SelfTimedRow
from jaxkernels import models

DEPTHS, STEPS = (2, 3), model.STEPS_A_CALL


@dataclasses.dataclass
class Launches:
    name: str
    a_layer: float
    others: float  # in each step

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return f"{self.name:<44} {self.a_layer:g} a layer, and {self.others:g} more a step"


def prepare(
    name: str, config: models.Config, qtype: str, batch: int, context: int, _: Peers
) -> Callable[[], Launches]:
    """A step is what a longer text adds, and a layer what a deeper model adds to that."""
    prompts, calls = np.zeros((batch, context), np.int32), []
    for depth in DEPTHS:
        short = dataclasses.replace(config, num_layers=depth, vocab_size=1024)
        calls.append(partial(models.generate, model.stand_in(short, qtype), prompts, stop_ids=()))

    def a_step(generate: Callable[..., Any]) -> float:
        runs = (partial(generate, max_new_tokens=1 + count * STEPS) for count in (1, 2))
        shorter, longer = (len(timing.launches(run)) for run in runs)
        return (longer - shorter) / STEPS

    def measure() -> Launches:
        shallow, deep = map(a_step, calls)
        if not 0 < shallow < deep:
            raise RuntimeError(f"CUPTI saw {shallow:g} and {deep:g} kernels a step")
        return Launches(name, deep - shallow, shallow - DEPTHS[0] * (deep - shallow))

    timing.attach_profiler()
    for generate in calls:
        generate(max_new_tokens=1 + STEPS)
    return measure


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        for label, config, qtype, batch in (
            ("Qwen3-0.6B", model.QWEN3_06B, "bf16", 1),
            ("Qwen3-0.6B", model.QWEN3_06B, "bf16", 32),
            ("Qwen3-8B", model.QWEN3_8B, "Q4_K", 1),
        ):
            name = f"launches: {label} {qtype} decode {batch}×1024"
            yield SelfTimedRow(name, partial(prepare, name, config, qtype, batch, 1024))
