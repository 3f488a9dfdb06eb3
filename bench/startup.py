"""From starting `jaxkernels generate` to its first text, if its default model is on disk."""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from bench import timing
from bench.harness import Result, SelfTimedRow, Target, unprepared
from jaxkernels.cli import DEFAULT_MODEL

COMMAND = ["-m", "jaxkernels", "generate", "--max-new-tokens=16", "What is the capital of France?"]


def _first_text(environment: dict[str, str]) -> float:
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *COMMAND], env=environment, bufsize=0, **pipes) as child:
        text = child.stdout.read(1)
        seconds = time.perf_counter() - start
        rest, errors = child.communicate()
    if b"Paris" not in text + rest:
        raise AssertionError(f"it wrote {text + rest!r}, and {errors[-200:]!r}")
    return seconds


@functools.cache
def _two_runs() -> list[float]:
    """The first finds the compilation cache empty."""
    from huggingface_hub.constants import HF_HUB_CACHE

    with tempfile.TemporaryDirectory() as cache:
        settings = {"XDG_CACHE_HOME": cache, "HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
        environment = os.environ | settings
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        return [_first_text(environment) for _ in range(2)]


def measure(name: str, run: int, weights: str) -> Result:
    return Result(name, _two_runs()[run], {}, os.path.getsize(weights), 0)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu() or not importlib.util.find_spec("huggingface_hub"):
        return
    from huggingface_hub import try_to_load_from_cache

    if isinstance(weights := try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str):
        for run, (label, limit) in enumerate((("first", 15), ("second", 6))):
            name = f"start-up, {label} run"
            target = Target(lambda _, limit=limit: limit)
            yield SelfTimedRow(name, unprepared(measure, name, run, weights), target)
