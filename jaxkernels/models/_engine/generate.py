"""`rollout`, `generate` and `stream`: three ways to read the results of one engine."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.typing import Dtype

from jaxkernels.models._decoder import Decoder
from jaxkernels.models._engine.request import Request, checked_request
from jaxkernels.models._engine.runner import run


class Completion(NamedTuple):
    """The new `ids`; their float32 `logprobs`; and whether a stop token ended them."""

    ids: list[int]
    logprobs: np.ndarray
    stopped: bool


def rollout(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: Any,
    samples: int = 1,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = 0,
    stop_ids: Iterable[int] | None = None,
    cache_dtype: Dtype | None = None,
    cache_tokens: int | None = None,
    progress: bool = False,
) -> list[list[Completion]]:
    """For each prompt, `samples` completions with their log-probs, to train on.

    The log-probs are those of `Decoder.logprobs`: at `temperature`, or at 1 where that is 0, and
    before `top_k`, `top_p` and `min_p`. The other arguments are those of `generate`.
    """
    request = checked_request("rollout", **locals())
    collections.deque(run(model, request, for_training=True), maxlen=0)
    done = [Completion(s.ids, np.array(s.logprobs, "f"), s.stopped) for s in request.sequences]
    return [done[first : first + samples] for first in range(0, len(done), samples)]


def generate(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: Any,
    temperature: Any = 0.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = 0,
    stop_ids: Iterable[int] | None = None,
    cache_dtype: Dtype | None = None,
    samples: int = 1,
    cache_tokens: int | None = None,
    progress: bool = False,
) -> list[list[int]]:
    """Continue each prompt, a list of ids of any length. Returns the new ids of each.

    A sequence ends with a stop token, which is included; after `max_new_tokens`; or when it fills
    the model's context. `stop_ids=None` is the model's end tokens. The sampling options are those
    of `sample`. `cache_dtype` may be an FP8 type.

    Args:
      max_new_tokens: one number, or one for each prompt.
      seed: an integer or a JAX key, or one for each prompt.
      samples: continue each prompt this many times. Its results follow one another in the list.
      cache_tokens: the most tokens that the cache holds. Sequences that do not fit wait their turn.
        By default it is what the work needs, within the device's free memory.
      progress: show a bar.
    """
    request = checked_request("generate", **locals())
    collections.deque(run(model, request), maxlen=0)
    return [sequence.ids for sequence in request.sequences]


def stream(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: Any,
    temperature: Any = 0.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = 0,
    stop_ids: Iterable[int] | None = None,
    cache_dtype: Dtype | None = None,
    samples: int = 1,
    cache_tokens: int | None = None,
    progress: bool = False,
) -> Iterator[list[int | None]]:
    """`generate`, a step at a time: each sequence's new id, or `None` once it has ended."""
    request = checked_request("generate", **locals())
    return _by_step(request, run(model, request))


def _by_step(request: Request, calls: Iterator[None]) -> Iterator[list[int | None]]:
    """A step is ready once every sequence has got that far, or has ended."""
    sequences, step, ready = request.sequences, 0, 0
    for _ in calls:
        while len(sequences[ready].ids) > step or sequences[ready].is_done:
            ready = (ready + 1) % len(sequences)
            if not ready:
                ids = [s.ids[step] if step < len(s.ids) else None for s in sequences]
                if all(token is None for token in ids):
                    return
                yield ids
                step += 1
