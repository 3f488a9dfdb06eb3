"""Batched generation: the host's side, which lays out pages and keeps the device busy."""

import collections
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import Dtype

from jaxkernels._core import Checker
from jaxkernels.arrays.kv_cache import FP8_DTYPES
from jaxkernels.models._config import Config
from jaxkernels.models._decoder import Decoder
from jaxkernels.models._engine.steps import NO_TOKEN, PAGE_SIZE, Chunk, Request, Sampling, steps_for
from jaxkernels.nnx._attention import warn_if_fp8_is_too_coarse
from jaxkernels.ops.sample import checked_option

_check = Checker("generate")

_MIN_CHUNK = 16
_MIN_PAGES = 64  # for each sequence, so that short conversations all share one program
_MIN_STOP_IDS = 8
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 2048  # the tokens of a prefill call
_TOKENS_A_SEQUENCE = 16  # and for so many of them, it has room for one sequence
# Dispatching a call's several hundred arguments can take as long as a GPU's step, and a fifth of a
# small model's on a CPU. A large one there gains little, and its text would come in bursts.
_STEPS_A_CALL, _LARGE_ON_CPU = 4, 2**29


def generate(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: Any = 0.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: int = 0,
    stop_ids: Iterable[int] | None = None,
    cache_dtype: Dtype | None = None,
) -> list[list[int]]:
    """Continue each prompt, a list of ids of any length. Returns the new ids of each.

    A sequence ends with a stop token, which is included; after `max_new_tokens`; or when it fills
    the model's context. `stop_ids=None` is the model's end tokens. The sampling options are those
    of `sample`. `cache_dtype` may be an FP8 type.
    """
    # Copied as they come, since an iterator may fill one buffer again and again.
    prompts = [copy.copy(prompt) for prompt in prompts]
    results: list[list[int]] = [[] for _ in prompts]
    for tokens in stream(
        model,
        prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop_ids=stop_ids,
        cache_dtype=cache_dtype,
    ):
        for result, token in zip(results, tokens, strict=True):
            if token is not None:
                result.append(token)
    return results


def stream(
    model: Decoder,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    temperature: Any = 0.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: int = 0,
    stop_ids: Iterable[int] | None = None,
    cache_dtype: Dtype | None = None,
) -> Iterator[list[int | None]]:
    """`generate`, a step at a time: each sequence's new id, or `None` once it has ended."""
    config = model.config
    rows = [_checked_prompt(prompt, index, config) for index, prompt in enumerate(prompts)]
    max_new_tokens = _check.integer("max_new_tokens", max_new_tokens, minimum=0)
    options = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    sampling = _checked_sampling(len(rows), seed, options)
    stops = _checked_stops(config.stop_ids if stop_ids is None else stop_ids)
    cache_dtype = model.dtype if cache_dtype is None else _check.dtype("cache_dtype", cache_dtype)
    if cache_dtype not in (model.dtype, *FP8_DTYPES):
        _check.fail("cache_dtype", f"be FP8 or the model's {model.dtype}", cache_dtype, TypeError)
    if not rows or max_new_tokens == 0:
        return iter(())
    warn_if_fp8_is_too_coarse(model, cache_dtype)

    stops = [token for token in stops if 0 <= token < config.vocab_size]
    stops += [NO_TOKEN] * (max(len(stops), _MIN_STOP_IDS) - len(stops))
    max_lengths = np.array([min(len(row) + max_new_tokens, config.max_positions) for row in rows])
    block_tables, num_pages = _allocate_pages(max_lengths, config.max_positions)
    request = Request(block_tables, _int32(max_lengths), _int32(stops), sampling)
    return _run(model, rows, request, num_pages, cache_dtype)


def _run(
    model: Decoder, prompts: list[np.ndarray], request: Request, num_pages: int, cache_dtype: Dtype
) -> Iterator[list[int | None]]:
    steps, weights = steps_for(model)
    on_device = steps.put(request)
    on_cpu = steps.platform == "cpu"
    chunk_size = _CPU_CHUNK if on_cpu else _ACCELERATOR_CHUNK
    is_slow = on_cpu and sum(weight.nbytes for weight in weights) > _LARGE_ON_CPU
    steps_a_call = 1 if is_slow else _STEPS_A_CALL

    def call(program: Any, *args: Any) -> Any:
        # The model's own mesh, or none, whatever the caller has set. Never across a yield, where
        # the caller would inherit it.
        with jax.set_mesh(steps.mesh):
            return program(*args)

    state = call(steps.start, weights, len(prompts), num_pages, jnp.dtype(cache_dtype))
    for chunk in _chunks(prompts, request.block_tables, chunk_size):
        state, first = call(steps.prefill, weights, state, on_device, steps.put(chunk))

    remaining = request.max_lengths - [len(prompt) for prompt in prompts]
    in_flight = collections.deque([first])
    while True:
        for tokens in np.asarray(in_flight.popleft()):
            yield [None if token == NO_TOKEN else token for token in tokens.tolist()]
            ended = (tokens[:, None] == request.stop_ids).any(axis=1)
            remaining = np.where(ended, 0, remaining - 1)
            if remaining.max() <= 0:
                return
        # A call is queued behind the one being read, so an accelerator never waits for the host.
        # A CPU may run it at once, which would only hold back the tokens before it.
        while len(in_flight) < min(1 if on_cpu else 2, remaining.max() / steps_a_call):
            state, emitted = call(steps.decode, weights, state, on_device, steps_a_call)
            emitted.copy_to_host_async()
            in_flight.append(emitted)


def _checked_prompt(prompt: Sequence[int], index: int, config: Config) -> np.ndarray:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"generate: prompts must be a list of lists of token ids; prompt {index} is "
            f"{prompt!r:.40}"
        )
    if ids.size == 0:
        raise ValueError(f"generate: prompt {index} is empty; it needs at least one token")
    if ids.size >= config.max_positions:
        raise ValueError(
            f"generate: prompt {index} has {ids.size} tokens, which leaves no room in the model's "
            f"context of {config.max_positions}"
        )
    if (bad := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(
            f"generate: prompt {index} holds id {bad[0]}, outside the model's vocabulary of "
            f"{config.vocab_size}"
        )
    return ids.astype(np.int32)  # a copy, since the caller may reuse its buffer


def _checked_stops(stop_ids: Iterable[int]) -> list[int]:
    if not isinstance(stop_ids, Iterable):
        _check.fail("stop_ids", "be a list of token ids", repr(stop_ids), TypeError)
    ids = stop_ids.tolist() if isinstance(stop_ids, jax.Array) else stop_ids
    return [_check.integer("stop_ids", token, minimum=NO_TOKEN) for token in ids]


def _checked_sampling(sequences: int, seed: int, options: dict[str, Any]) -> Sampling | None:
    """None if greedy. The options are traced later, where `sample` would clamp a bad one."""
    seed = _check.integer("seed", seed, minimum=-(2**63))
    arrays = {}
    for name, value in options.items():
        given = np.asarray(value)
        expected = f"be one value, or one for each of the {sequences} prompts"
        _check.that(given.shape in ((), (sequences,)), name, expected, f"shape {given.shape}")
        values = [checked_option(_check, name, item) for item in given.ravel().tolist()]
        dtype = np.int32 if name == "top_k" else np.float32
        arrays[name] = np.array(values, dtype).reshape(given.shape)
    return Sampling(np.uint32(seed % 2**32), **arrays) if arrays["temperature"].any() else None


def _int32(values: Any) -> np.ndarray:
    return np.asarray(values, np.int32)


def _bucket(size: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12...: few shapes to compile, and at most a third is padding."""
    power = 1 << (int(size) - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _allocate_pages(max_lengths: np.ndarray, max_positions: int) -> tuple[np.ndarray, int]:
    """Block tables that give each sequence consecutive pages, and the size of the cache."""
    counts = -(-max_lengths // PAGE_SIZE)
    least = min(_MIN_PAGES, -(-max_positions // PAGE_SIZE))
    columns = np.arange(_bucket(max(counts.max(), least)))
    firsts = np.cumsum(counts) - counts
    tables = np.where(columns < counts[:, None], firsts[:, None] + columns, -1)
    # A large batch of short sequences should not pay for the minimum many times over.
    return _int32(tables), _bucket(max(counts.sum(), least * min(len(counts), 4)))


def _chunks(prompts: list[np.ndarray], block_tables: np.ndarray, limit: int) -> Iterator[Chunk]:
    lengths = np.array([len(prompt) for prompt in prompts])
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    tokens = np.concatenate(prompts)
    owners = np.repeat(np.arange(len(prompts)), lengths)
    positions = np.arange(bounds[-1]) - bounds[owners]
    slots = block_tables[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    sequences = min(len(prompts), max(limit // _TOKENS_A_SEQUENCE, 1))
    start = 0
    while start < bounds[-1]:
        first = min(owners[start], len(prompts) - sequences)
        edges = bounds[first : first + sequences + 1]
        end = min(start + limit, int(edges[-1]))
        padding = (0, max(_MIN_CHUNK, 1 << (end - start - 1).bit_length()) - (end - start))
        yield Chunk(
            tokens=_int32(np.pad(tokens[start:end], padding)),
            positions=_int32(np.pad(positions[start:end], padding)),
            slots=_int32(np.pad(slots[start:end], padding, constant_values=-1)),
            query_starts=_int32(np.clip(edges, start, end) - start),
            context_lens=_int32(np.clip(end - edges[:-1], 0, np.diff(edges))),
            completes=(start < edges[1:]) & (edges[1:] <= end),
            first=_int32(first),
        )
        start = end
