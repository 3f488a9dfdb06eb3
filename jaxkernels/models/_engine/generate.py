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
    """One sampled continuation of a prompt, as `rollout` returns it.

    Args:
      ids: the new tokens, as a list, with any stop token that ended them.
      logprobs: a float32 NumPy array, with the log-probability of each.
      stopped: whether a stop token ended them, and not a limit on their number.

    >>> from jaxkernels import models
    >>> completion = models.Completion([7, 2], np.float32([-1.5, -0.25]), stopped=True)
    >>> print(completion.logprobs.sum())  # of the whole continuation
    -1.75
    """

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
    """Samples continuations to train on. Returns a list of `samples` `Completion`s for each prompt.

    The arguments are those of `generate`, but `temperature` is 1 by default. The log-probs are what
    `Decoder.logprobs` gives: at `temperature`, or at 1 where that is 0, and before `top_k`, `top_p`
    and `min_p`. The two agree to rounding, or to the bit for a model with `exact=True`.

    >>> from jaxkernels import models
    >>> model = models.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> groups = models.rollout(model, [[3, 1], [4]], max_new_tokens=8, samples=3)  # doctest: +SKIP
    >>> [len(group) for group in groups]  # doctest: +SKIP
    [3, 3]
    >>> ids, logprobs, stopped = groups[0][0]  # doctest: +SKIP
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
    """Continues each prompt, and returns a list of the new ids of each.

    A sequence ends with a stop token, which is included; after `max_new_tokens`; or when it fills
    the model's context.

    Args:
      prompts: any number of lists of ids, of any lengths.
      max_new_tokens: one number, or one for each prompt.
      temperature: 0 takes the most likely token. It, `top_k`, `top_p` and `min_p` are as in
        `sample`, and each may be one for each prompt.
      seed: an integer or a JAX key. With one for each prompt, a sequence's random numbers do not
        depend on the other prompts.
      stop_ids: the stop tokens. `None` is the model's own, and `()` is none.
      cache_dtype: an FP8 type makes the cache smaller.
      samples: continue each prompt this many times. Its results follow one another in the list.
      cache_tokens: the most tokens that the cache holds. Sequences that do not fit wait their turn.
        By default it is what the work needs, within the device's free memory.
      progress: show a bar.

    >>> from jaxkernels import models
    >>> source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> model, tokenizer = models.load(source), models.load_tokenizer(source)  # doctest: +SKIP
    >>> prompt = tokenizer.encode("The capital of France is")  # doctest: +SKIP
    >>> (ids,) = models.generate(model, [prompt], max_new_tokens=2)  # doctest: +SKIP
    >>> tokenizer.decode(ids)  # doctest: +SKIP
    ' Paris.'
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
    """`generate`, with the same arguments, as an iterator that gives the tokens as they come.

    Each item is a list with the next id of every sequence, or `None` for one that has ended.

    >>> from jaxkernels import models
    >>> source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> model, tokenizer = models.load(source), models.load_tokenizer(source)  # doctest: +SKIP
    >>> prompt = tokenizer.encode("The capital of France is")  # doctest: +SKIP
    >>> steps = models.stream(model, [prompt], max_new_tokens=2)  # doctest: +SKIP
    >>> list(tokenizer.decode_stream(ids[0] for ids in steps))  # doctest: +SKIP
    [' Paris', '.']
    """
    request = checked_request("stream", **locals())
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
